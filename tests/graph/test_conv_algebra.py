"""The rules that remove arithmetic from convolutions apply only where that is exact and cheaper."""

import numpy as np
import pytest

from besra.graph import FLOAT
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv
from besra.graph.operators.heads import ANCHOR_WIDTH, BoxCoder, DecodeBoxes, ScoreTransform
from besra.graph.passes import optimize_graph
from besra.graph.passes.channel_order import group_channels_by_reader
from tests.support.engine import GraphBuilder
from tests.support.reference import assert_close, compute_reference_outputs


@pytest.fixture
def net():
    return GraphBuilder()


@pytest.fixture
def x(net):
    return net.add_random_input(1, 32, 6, 10)


def optimize_and_verify(net):
    """Check that the passes preserve the results, and return the layers."""
    graph = optimize_graph(net.to_static_graph())
    actual = compute_reference_outputs(graph, net.data)
    for name, expected in compute_reference_outputs(net, net.data).items():
        assert_close(actual[name], expected)
    return graph.get_required_layers()


def list_filter_shapes(net):
    return [layer.inputs[1].shape for layer in optimize_and_verify(net) if isinstance(layer.op, FusedConv)]


def test_linear_convolutions_merge(net, x):
    net.add(ops.Relu(), net.add_conv(net.add_conv(net.add_conv(x, 40, 3, stride=2), 40), 20))
    assert list_filter_shapes(net) == [(20, 32, 3, 3)]


@pytest.mark.parametrize(
    "add_layers",
    [
        pytest.param(lambda net, x: net.add_conv(net.add_conv(x, 4), 64), id="bottleneck"),
        pytest.param(lambda net, x: net.add_conv(net.add(ops.Relu(), net.add_conv(x, 32)), 32), id="relu"),
        pytest.param(lambda net, x: net.add_conv(net.add_conv(x, 32), 32, pads=(1, 0, 0, 0)), id="padding"),
        pytest.param(
            lambda net, x: net.add(ops.Mul(), y := net.add_conv(x, 32), net.add_conv(y, 32)), id="shared"
        ),
    ],
)
def test_other_convolutions_do_not_merge(net, x, add_layers):
    add_layers(net, x)
    assert len(list_filter_shapes(net)) == 2


def test_convolutions_do_not_merge_if_their_weights_would_overflow(net):
    x = net.add_array_input(net.sample_normal(1, 32, 2, 2) * 1e-30)
    y = net.add(ops.Conv(), x, net.sample_normal(32, 32, 1, 1) * 1e30)
    net.add(ops.Conv(), y, net.sample_normal(8, 32, 1, 1) * 1e10)
    assert len(list_filter_shapes(net)) == 2


def add_separable_block(net, x, first_scale, last_scale, activation, bias=0.0):
    """The scales multiply the weights into and out of 3 of 20 inner channels. `bias` is added to those."""
    is_scaled = np.isin(np.arange(20), [0, 7, 19])
    first, last = (np.where(is_scaled, scale, 1).astype(FLOAT) for scale in (first_scale, last_scale))
    weights = net.sample_normal(20, 32, 1, 1) * first[:, None, None, None]
    y = net.add(activation, net.add(ops.Conv(), x, weights, (first + bias * is_scaled).astype(FLOAT)))
    y = net.add(ops.Conv(20, pads=(1,) * 4), y, net.sample_normal(20, 1, 3, 3), first)
    return net.add(ops.Conv(), y, net.sample_normal(16, 20, 1, 1) * last[:, None, None])


@pytest.mark.parametrize(
    ("first_scale", "last_scale", "activation", "bias", "channel_count"),
    [
        (0, 1, ops.Relu(), 0, 17),
        (1, 0, ops.Clip(0, 6), 0, 17),
        (1e-8, 1e-8, ops.LeakyRelu(0.1), 0, 17),
        (1e-15, 1e15, ops.Relu(), 0, 20),
        (1e15, 1e-15, ops.Relu(), 0, 20),
        (1e-5, 1, ops.Relu(), 0, 20),
        (0, 1, ops.Relu(), 1, 20),
        (0, 1, ops.Sigmoid(), 0, 20),
    ],
)
def test_only_negligible_channels_are_pruned(
    net, x, first_scale, last_scale, activation, bias, channel_count
):
    add_separable_block(net, x, first_scale, last_scale, activation, bias)
    assert [shape[0] for shape in list_filter_shapes(net)] == [channel_count, channel_count, 16]


def test_a_huge_clipped_channel_does_not_make_the_others_negligible(net, x):
    add_separable_block(net, x, 1e13, 1, ops.Clip(0, 6))
    assert [shape[0] for shape in list_filter_shapes(net)] == [20, 20, 16]


def test_the_only_path_to_a_small_output_is_not_pruned(net, x):
    y = net.add(ops.Relu(), net.add_conv(x, 2))
    net.add(ops.Conv(), y, np.diag(np.array([1, 1e-20], FLOAT))[..., None, None])
    assert list_filter_shapes(net) == [(2, 32, 1, 1), (2, 2, 1, 1)]


@pytest.mark.parametrize("is_shared", [False, True])
def test_batch_norm_folds_into_a_sum_of_convolutions(net, x, is_shared):
    shortcut = net.add_conv(x, 16)
    gain, bias, mean, variance = net.sample_normal(4, 16)
    total = net.add(ops.Add(), net.add_conv(x, 16, 3), shortcut)
    y = net.add(ops.BatchNormalization(), total, gain, bias, mean, 1 + variance**2)
    net.add(ops.Mul(), y, shortcut if is_shared else y)
    assert len(optimize_and_verify(net)) == 3 + is_shared


@pytest.mark.any_device
@pytest.mark.parametrize("axis", [1, 2])
def test_l2_normalization_of_channels_is_one_layer(net, axis):
    x = net.add_blocked_input(1, 20, 3, 5)
    total = net.add(ops.ReduceSum((axis,)), net.add(ops.Mul(), x, x))
    y = net.add(ops.Div(), x, net.add(ops.Sqrt(), net.add(ops.Add(), total, np.float32(0.5))))
    net.add(ops.Mul(), y, net.sample_normal(20, 1, 1))
    assert (len(optimize_and_verify(net)) == 2) == (axis == 1)
    net.check_outputs(threads=[1])


@pytest.mark.parametrize(
    ("channel_count", "epsilon", "exponent_rank"), [(0, 0.5, 0), (3, 0.5, 5), (20, 2e-38, 0)]
)
def test_other_l2_normalizations_are_not_fused(net, x, channel_count, epsilon, exponent_rank):
    x = net.add_slice(x, 1, 0, channel_count)
    total = net.add(ops.Add(), net.add(ops.ReduceSum((1,)), net.add(ops.Mul(), x, x)), np.float32(epsilon))
    net.add(ops.Div(), x, net.add(ops.Pow(), total, np.full((1,) * exponent_rank, 0.5, FLOAT)))
    assert optimize_graph(net.to_static_graph()).get_required_layers()[-1].op == ops.Div()


def test_a_nan_in_a_narrow_filter_stays_in_its_channel(net, x):
    weights = net.sample_normal(3, 32, 3, 3)
    weights[0, 0, 0, 0] = np.nan
    net.add(ops.Conv(), x, weights)
    (y,) = compute_reference_outputs(optimize_graph(net.to_static_graph()), net.data).values()
    assert np.isnan(y).any((0, 2, 3)).tolist() == [True, False, False]


@pytest.mark.parametrize(("kernel", "options"), [(3, {"dilation": 2}), ((2, 5), {"pads": (3, 0, 1, 2)})])
def test_a_narrow_convolution_is_factored(net, x, kernel, options):
    y = net.add(ops.Relu(), net.add_conv(x, 5, kernel, **options))
    net.add(ops.Add(), y, net.add_random_input(*y.shape))
    first, _, last = list_filter_shapes(net)
    assert first[1:] == (32, 1, 1) and last == (5, first[0], 1, 1)


@pytest.mark.parametrize(("has_activation", "logit_count"), [(False, 3), (True, 6)])
def test_a_softmax_of_two_logits_needs_only_their_difference(net, x, has_activation, logit_count):
    logits = net.add_conv(x, 6)
    logits = net.add(ops.Relu(), logits) if has_activation else logits
    heads = (
        net.add_random_input(1, 12, 6, 10),
        net.add(ops.Gather(axis=1), logits, np.array([3, 0, 4, 1, 5, 2])),
    )
    op = DecodeBoxes(BoxCoder("corners"), ScoreTransform("softmax", has_background=True), (10, 6))
    decoder = net.add(
        op, np.float32(0.6), np.ones(1, np.uint8), net.sample_normal(180, ANCHOR_WIDTH), *heads
    ).layer
    for index, pin in enumerate(decoder.outputs):
        net.output(f"y{index}", pin)
    assert list_filter_shapes(net) == [(logit_count, 32, 1, 1)]


def test_interleaved_channels_are_grouped_by_reader(net, x):
    y = net.add(ops.Concat(1), x, net.add_conv(x, 32))
    even, odd = (net.add(ops.Gather(axis=1), y, np.arange(first, 64, 2)) for first in (0, 1))
    net.add_depthwise(net.add(ops.Concat(1), odd, net.add_conv(even, 8)))
    graph = group_channels_by_reader(optimize_graph(net.to_static_graph()))
    permutation = next(layer for layer in graph.get_required_layers() if isinstance(layer.op, ops.Gather))
    assert permutation.inputs[1].value[::2].tolist() == list(range(16))
    net.check_outputs(threads=[1])
