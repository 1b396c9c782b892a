"""The fusions of transformer layers against the NumPy references of the layers that they replace."""

from itertools import product

import numpy as np
import pytest

from besra.graph import operators as ops
from besra.graph.operators.padding import HintLength
from besra.graph.passes import optimize_graph
from besra.kernels.cpu.attention import KEY_BLOCK_SIZE
from tests.support.engine import GraphBuilder

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SWAP_HEADS, SWAP_LAST = ops.Transpose((0, 2, 1, 3)), ops.Transpose((0, 1, 3, 2))


@pytest.fixture
def net():
    return GraphBuilder()


def check_plan(net, threads=(1, 3)):
    """Check the outputs, and return the operators that the plan runs."""
    plan = net.build_plan()
    assert not plan.host_calls
    net.check_outputs(threads)
    return [layer.operator for layer in plan.layers]


def list_operators(net):
    return [type(x.op).__name__ for x in optimize_graph(net.to_static_graph()).get_required_layers()]


def add_heads(net, token_count, channel_count=8):
    """Add [batch, head, token, channel], stored with the heads of a token adjacent."""
    return net.add(SWAP_HEADS, net.add_random_input(2, token_count, 3, channel_count))


def add_scores(net, query_count=11, key_count=13, channel_count=8):
    queries, keys = (add_heads(net, count, channel_count) for count in (query_count, key_count))
    return net.add(ops.MatMul(), net.add(ops.Mul(), queries, np.float32(0.5)), net.add(SWAP_LAST, keys))


def add_weighted_values(net, weights, channel_count=8):
    return net.add(ops.MatMul(), weights, add_heads(net, weights.shape[-1], channel_count))


def add_linear(net, x, column_count):
    weights = net.sample_normal(x.shape[-1], column_count) / x.shape[-1] ** 0.5
    return net.add(ops.Add(), net.add(ops.MatMul(), x, weights), net.sample_normal(column_count))


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_attention_at_tile_boundaries(net, target):
    lanes = target.lanes
    sizes = [
        (1, 1, 1, 8),
        (2 * lanes, KEY_BLOCK_SIZE, lanes, 16),
        (3 * lanes + 1, KEY_BLOCK_SIZE + 1, 17, 24),
    ]
    for query_count, key_count, query_channels, value_channels in [*sizes, (3, 150, 5, 13)]:
        scores = add_scores(net, query_count, key_count, query_channels)
        add_weighted_values(net, net.add(ops.Softmax(), scores), value_channels)
    assert check_plan(net).count("FusedAttention") == 4


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_attention_with_biases_that_broadcast(net):
    for shape in [(2, 3, 20, 70), (3, 20, 70), (20, 70), (2, 1, 1, 70), (70,), (20, 1), ()]:
        scores = net.add(ops.Div(), add_scores(net, 20, 70), np.float32(3))
        biased = net.add(ops.Add(), net.add_random_input(*shape), scores)
        add_weighted_values(net, net.add(ops.Softmax(), biased))
    assert check_plan(net).count("FusedAttention") == 7


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_attention_with_masked_blocks_and_queries(net):
    mask = np.zeros((11, 2 * KEY_BLOCK_SIZE), np.float32)
    mask[0, :KEY_BLOCK_SIZE] = mask[1, KEY_BLOCK_SIZE:] = mask[2] = -np.inf
    mask[3] = np.finfo(np.float32).min
    weights = net.add(ops.Softmax(), net.add(ops.Add(), add_scores(net, *mask.shape), mask))
    add_weighted_values(net, net.add(ops.Where(), net.add(ops.IsNaN(), weights), np.float32(0), weights))
    assert check_plan(net).count("FusedAttention") == 1


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_attention_with_scores_far_from_zero(net):
    scores = net.add(ops.Add(), add_scores(net, 11, 200), np.linspace(-400, -200, 200, dtype=np.float32))
    add_weighted_values(net, net.add(ops.Softmax(), scores))
    net.check_outputs(threads=[1], tolerance=1e-4)  # the scores themselves are rounded to 1.5e-5


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_attention_in_each_exporters_form(net):
    net.add(ops.Attention(3, 3), *(net.add_random_input(2, 9, 24) for _ in range(3)))
    transposed = net.add(SWAP_LAST, net.add(ops.Softmax(), add_scores(net)))
    net.add(ops.MatMul(), net.add_random_input(2, 3, 8, 13), transposed)
    flat_scores = net.add(ops.MatMul(), net.add_random_input(6, 11, 8), net.add_random_input(6, 8, 13))
    masked = net.add(
        ops.Add(), net.add_reshape(flat_scores, 2, 3, 11, 13), net.add_random_input(2, 1, 11, 13)
    )
    weights = net.add(ops.Softmax(), net.add_reshape(masked, 6, 11, 13))
    net.add(ops.MatMul(), weights, net.add_random_input(6, 13, 8))
    assert check_plan(net).count("FusedAttention") == 3


def test_near_misses_of_attention_are_not_fused(net):
    add_weighted_values(net, net.add(ops.Softmax(-2), add_scores(net)))
    add_weighted_values(net, net.add(ops.Softmax(), net.add(ops.Relu(), add_scores(net))))
    net.add(ops.MatMul(), net.add(ops.Softmax(), add_scores(net)), net.add_random_input(3, 13, 8))
    add_weighted_values(net, weights := net.add(ops.Softmax(), add_scores(net)))
    net.add(ops.Neg(), weights)
    assert "FusedAttention" not in check_plan(net, threads=[1])


def add_deformable_attention(net, sample, channel_count, point_counts, is_stacked=False):
    samples = []
    for level, count in enumerate(point_counts):
        y = net.add(
            sample,
            net.add_random_input(3, channel_count, 7 - level, 5),
            net.add_random_input(3, 19, count, 2),
        )
        samples.append(net.add(ops.Unsqueeze(), y, np.array([-2])) if is_stacked else y)
    stacked = net.add_reshape(net.add(ops.Concat(3), *samples), 3, channel_count, 19, -1)
    weighted = net.add(ops.Mul(), stacked, net.add_random_input(3, 1, 19, sum(point_counts)))
    net.add(ops.ReduceSum((-1,), keepdims=False), weighted)


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_deformable_attention(net, target):
    add_deformable_attention(net, ops.GridSample(), target.lanes + 1, [3, 1, 2])
    add_deformable_attention(net, ops.GridSample(), 2 * target.lanes, [2, 2], is_stacked=True)
    add_deformable_attention(net, ops.GridSample("nearest", "border", align_corners=True), 3, [4])
    assert check_plan(net).count("WeightedGridSample") == 6


@pytest.mark.any_device
def test_scale_and_residual_join_the_matrix_product(net, target):
    x = net.add_random_input(2, 37, 24)
    scaled = net.add(ops.Mul(), add_linear(net, x, 24), net.sample_normal(24))
    y = net.add(ops.Relu(), net.add(ops.Add(), x, scaled))
    transposed = net.add(ops.Transpose((0, 2, 1)), net.add_random_input(2, 24, 37))
    net.add(ops.Add(), net.add(ops.MatMul(), y, net.sample_normal(24, 24)), transposed)
    assert check_plan(net) == ["FusedMatMul", "Relu", "FusedMatMul"]


def add_decomposed_norm(net, x, is_centered, axes=(-1,), power=2):
    average = ops.ReduceMean(axes)
    x = net.add(ops.Sub(), x, net.add(average, x)) if is_centered else x
    mean_square = net.add(average, net.add(ops.Pow(), x, np.float32(power)))
    deviation = net.add(ops.Sqrt(), net.add(ops.Add(), mean_square, np.float32(0.1)))
    if is_centered:
        return net.add(ops.Div(), x, deviation)
    return net.add(ops.Mul(), net.add(ops.Div(), np.float32(1), deviation), x)


@pytest.mark.any_device
def test_decomposed_normalizations(net):
    for is_centered in (True, False):
        y = add_decomposed_norm(net, net.add_random_input(2, 5, 21), is_centered)
        net.add(ops.Add(), net.sample_normal(21), net.add(ops.Mul(), y, net.sample_normal(21)))
    add_decomposed_norm(net, net.add_random_input(2, 5, 21), is_centered=True, axes=(1, 2))
    assert check_plan(net) == ["LayerNormalization", "RmsNormalization", "LayerNormalization"]


def test_near_misses_of_normalization_are_not_fused(net):
    x = net.add_random_input(5, 5, 5)
    add_decomposed_norm(net, x, is_centered=True, axes=(1,))
    add_decomposed_norm(net, x, is_centered=False, power=4)
    assert not any("Normalization" in name for name in list_operators(net))


def add_row_gather(net, indices):
    x = add_linear(net, net.add(ops.Relu(), add_linear(net, net.add_random_input(2, 40, 8), 8)), 4)
    anchored = net.add(ops.Add(), x, net.sample_normal(40, 4))
    net.add(
        ops.GatherElements(1), anchored, net.add(ops.Expand(), net.add_array_input(indices), np.array([4]))
    )


@pytest.mark.any_device
@pytest.mark.parametrize(("index_columns", "row_count"), [(1, 5), (4, 40)])
def test_rows_are_gathered_before_row_wise_layers(net, index_columns, row_count):
    add_row_gather(net, net.random.integers(-40, 40, (2, 5, index_columns)))
    products = [layer for layer in net.build_plan().layers if layer.operator == "FusedMatMul"]
    assert [layer.shape[1] for layer in products] == [row_count] * 2
    net.check_outputs(threads=[1])


@pytest.mark.any_device
def test_scalar_affine_and_padding_after_a_convolution(net):
    x = net.add(ops.Relu(), net.add_conv(net.add_random_input(1, 8, 9, 9), 20))
    x = net.add(ops.Add(), net.add(ops.Mul(), x, np.float32([0.7])), np.float32([-2]))
    net.add(ops.MaxPool((2, 2)), net.add(ops.Pad(), x, np.array([0, 0, 2, 0, 0, 0, 1, 3])))
    assert check_plan(net) == ["Conv 1x1+Relu+Affine", "Depthwise 1x1", "MaxPool"]


def test_product_in_several_blocks_of_depth_and_chunks_of_rows(net, target):
    depth = target.l2_cache_bytes // 1000
    y = net.add(ops.Relu(), add_linear(net, net.add_random_input(301, depth), 37))
    net.add(ops.Add(), y, net.add_random_input(301, 37))
    assert check_plan(net) == ["FusedMatMul"]


def test_transposes_around_the_vector_width(net, target):
    for height, width in product((target.lanes - 1, target.lanes, 3 * target.lanes + 1), repeat=2):
        net.add(ops.Transpose((3, 0, 2, 1)), net.add_random_input(2, height, 3, width))
    net.check_outputs(threads=(1, 3), tolerance=0)


@pytest.mark.any_device
@pytest.mark.parametrize("length", [0, 71, 1000])
def test_product_computes_the_rows_before_the_length_hint(net, length):
    x, weights = net.add_random_input(150, 24), net.sample_normal(24, 24)
    net.add(ops.MatMul(), net.add(HintLength(), x, net.add_array_input(np.array(length))), weights, name="y")
    np.testing.assert_allclose(net.run(threads=3)["y"][:length], net.data["x0"][:length] @ weights, atol=1e-5)
