"""MatMul and attention on tensor cores, at the edges of their tiles, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from besra.compiler.gpu import attention, matmul
from besra.compiler.gpu.mma_tiles import WARP_TILES
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedAttention, FusedMatMul
from besra.jit.mma import select_mma_shape
from tests.support.engine import GraphBuilder
from tests.support.tensor_cores import (
    TOLERANCES,
    assert_matches_reference,
    create_untuned_graph,
    list_kernels,
)

pytestmark = pytest.mark.any_device


@pytest.fixture
def net():
    return create_untuned_graph()


def add_attention(
    net: GraphBuilder, query_count, key_count, query_channels, value_channels, *bias, **options
):
    shapes = (query_count, query_channels), (key_count, query_channels), (key_count, value_channels)
    operands = (net.add_random_input(2, 3, *shape) for shape in shapes)
    net.add(FusedAttention(query_channels**-0.5, **options), *operands, *bias)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("tile", WARP_TILES, ids=lambda tile: "-".join(map(str, tile)))
@pytest.mark.slow_on_gpu("4-2-", "4-1-1", "2-2-", "fp32")
def test_each_tile_handles_partial_rows_columns_and_steps(net: GraphBuilder, tile, precision):
    net.options = replace(net.options, warp_tile_index=WARP_TILES.index(tile))
    operands = net.add_random_input(2, 67, 420), net.sample_normal(420, 36) / 20, net.sample_normal(36)
    net.add(FusedMatMul((ops.Relu(),)), *operands, net.add_random_input(2, 67, 36))
    assert list_kernels(net, precision) == ["multiply_mma"]
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("tile", WARP_TILES, ids=lambda tile: "-".join(map(str, tile)))
@pytest.mark.slow_on_gpu
def test_each_tile_handles_a_batch_of_unaligned_run_time_operands(net: GraphBuilder, tile, precision):
    net.options = replace(net.options, warp_tile_index=WARP_TILES.index(tile))
    net.add(ops.MatMul(), net.add_random_input(3, 5, 37), net.add_random_input(3, 37, 19))
    assert list_kernels(net, precision) == ["multiply_mma"]
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.slow_on_gpu
def test_transposed_sliced_and_broadcast_operands_are_read_in_place(net: GraphBuilder, precision):
    x, swap = net.add_random_input(2, 40, 24), ops.Transpose((0, 2, 1))
    net.add(ops.MatMul(), x, net.add(swap, x))
    net.add(ops.MatMul(), net.add(swap, x), x)
    net.add(ops.MatMul(), net.sample_normal(17, 40), x)
    net.add(ops.MatMul(), net.add_slice(x, 2, 1, 21), net.sample_normal(20, 16))  # misaligned by one element
    net.add(FusedMatMul(), x, net.sample_normal(24, 17), net.add_random_input(17))
    assert list_kernels(net, precision) == ["multiply_mma"] * 5
    assert_matches_reference(net, precision)


@pytest.mark.slow_on_gpu
def test_a_narrow_product_keeps_float32_accuracy_in_half_precision(net: GraphBuilder):
    boxes = 1000 * abs(net.sample_normal(50, 4))
    to_corners = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    net.add(ops.MatMul(), net.add_array_input(boxes), to_corners)
    (actual,) = net.run(precision="half").values()
    np.testing.assert_allclose(actual, boxes @ to_corners, atol=1e-3)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.slow_on_gpu("fp32", "1")
def test_attention_with_partial_tiles_of_queries_keys_and_channels(net: GraphBuilder, index, precision):
    net.options = replace(net.options, alternative_index=index)
    add_attention(net, 17, 150, 20, 28)
    add_attention(net, 1, 1, 4, 4)  # three of four splits have no key
    assert list_kernels(net, precision).count("attend_mma") == 2
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.slow_on_gpu
def test_attention_with_wide_unaligned_heads_and_masks(net: GraphBuilder, index, precision):
    net.options = replace(net.options, alternative_index=index)
    mask = net.sample_normal(70, 66)
    mask[:64, 0] = mask[5:, 1] = mask[:, 2] = -np.inf
    add_attention(net, 66, 70, 37, 71, mask, replaces_nan=True)
    add_attention(net, 5, 9, 129, 8)  # too wide, so it uses the portable kernels
    assert list_kernels(net, precision).count("attend_mma") == 1
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.slow_on_gpu
def test_turing_uses_different_instructions(net: GraphBuilder, monkeypatch, precision):
    for module in (attention, matmul):
        monkeypatch.setattr(module, "select_mma_shape", lambda _, is_half: select_mma_shape(75, is_half))
    net.add(ops.MatMul(), net.add_random_input(9, 40), net.sample_normal(40, 20))
    add_attention(net, 17, 40, 20, 28)
    assert_matches_reference(net, precision)
