"""The tensor-core convolution at the edges of its tiles, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from besra.compiler.gpu import conv as gpu_conv
from besra.compiler.gpu.mma_tiles import WARP_TILES
from besra.graph import operators as ops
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


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("tile", WARP_TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_each_tile_handles_partial_pixel_and_channel_tiles(net: GraphBuilder, tile, precision):
    net.options = replace(net.options, warp_tile_index=WARP_TILES.index(tile))
    net.add_conv(net.add_random_input(2, 40, 9, 11), tile.channel_count + 3, 3)
    net.add_conv(net.add_random_input(1, 8, 1, 1), 1)
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_strides_dilations_padding_and_groups(net: GraphBuilder, precision):
    x = net.add_blocked_input(2, 48, 7, 18)
    net.add_conv(x, 9, (1, 5), stride=(3, 2), pads=(2, 0, 1, 4))
    net.add_conv(x, 5, (1, 3), dilation=7)
    net.add_conv(x, 51, 3, stride=2, group=3)
    net.add_conv(x, 3, (1, 16))  # too wide for the window mask, so it uses the portable kernel
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_unused_lanes_do_not_affect_the_sums(net: GraphBuilder, precision):
    data = net.sample_normal(1, 13, 5, 6)
    data[:, [0, 12]] = np.nan
    x = net.add_slice(net.add(ops.MaxPool((1, 1)), net.add_array_input(data)), 1, 1, 12)
    y = net.add_conv(net.add(ops.Concat(1), x, net.add_blocked_input(1, 3, 5, 6), x), 11, 3)
    net.add(ops.Relu(), net.add(ops.Add(), y, x))
    assert_matches_reference(net, precision)


def test_filters_outside_the_range_of_float16(net: GraphBuilder):
    x = net.add_array_input(net.sample_normal(1, 16, 4, 4) / 1000)
    net.add(ops.Conv(), x, net.sample_normal(8, 16, 1, 1) * 1e6)
    net.add(
        ops.Conv(),
        net.add_array_input(net.sample_normal(1, 16, 4, 4) * 1e4),
        net.sample_normal(8, 16, 1, 1) * 1e-8,
    )
    assert_matches_reference(net, "half")


def test_a_long_float32_sum_has_no_bias(net: GraphBuilder):
    """Tensor cores truncate, which a sum of positive products would show."""
    x, weights = abs(net.sample_normal(1, 4096, 4, 4)), abs(net.sample_normal(8, 4096, 1, 1))
    net.add(ops.Conv(), net.add_array_input(x), weights)
    (actual,) = net.run().values()
    expected = np.einsum("nchw,oc->nohw", x, weights[..., 0, 0], dtype=np.float64)
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCES["fp32"])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_turing_uses_different_instructions(net: GraphBuilder, monkeypatch, precision):
    """Turing has m16n8k8 for float16, and no TF32."""
    monkeypatch.setattr(gpu_conv, "select_mma_shape", lambda _, is_half: select_mma_shape(75, is_half))
    net.add_conv(net.add_random_input(1, 24, 6, 7), 10, 3)
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.slow_on_gpu("fp32", "1")
def test_a_depthwise_layer_is_inlined_into_a_pointwise_one(net: GraphBuilder, index, precision):
    """The first layer has unused lanes of NaN, a partial step, and pixel tiles that span two images."""
    net.options = replace(net.options, alternative_index=index)
    data = net.sample_normal(2, 19, 5, 7)
    data[:, 0] = np.nan
    x = net.add_slice(net.add(ops.MaxPool((1, 1)), net.add_array_input(data)), 1, 1, 19)
    net.add_conv(net.add(ops.Swish(), net.add_depthwise(x)), 11)
    assert list_kernels(net, precision).count("reduce_windows") == 1  # the pooling
    assert_matches_reference(net, precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.slow_on_gpu
def test_inlined_depthwise_layers_with_strides_residuals_and_other_readers(
    net: GraphBuilder, index, precision
):
    net.options = replace(net.options, alternative_index=index)
    x = net.add_blocked_input(1, 150, 9, 6)
    net.add_conv(net.add_depthwise(x, 5, stride=2), 70)
    shared = net.add(ops.Add(), net.add_depthwise(x, dilation=2), x)
    net.add(ops.Add(), net.add_conv(shared, 150), shared)
    net.add_conv(net.add_slice(net.add_shuffle(net.add_depthwise(x)), 1, 40, 140), 9)
    assert list_kernels(net, precision).count("reduce_windows") == 2  # the pooling, and `shared`
    assert_matches_reference(net, precision)


def test_parallel_convolutions_share_a_launch(net: GraphBuilder):
    x = net.add_random_input(1, 40, 9, 11)
    net.add_conv(x, 16, 3)
    net.add_conv(x, 32, 3)
    assert list_kernels(net, "half").count("convolve_mma") == 1
    assert_matches_reference(net, "half")
