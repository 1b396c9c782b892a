"""Each rule applies where it is valid, declines where it is not, and preserves the results."""

import numpy as np
import pytest

from besra.graph import operators as ops
from besra.graph.operators.darknet import CompositeActivation, Reorg
from besra.graph.passes import iterate_passes, optimize_graph
from tests.support.engine import GraphBuilder
from tests.support.reference import assert_close, compute_reference_outputs

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture
def net():
    return GraphBuilder()


@pytest.fixture
def x(net):
    return net.add_random_input(1, 8, 6, 10)


def compile_and_verify(net):
    """Check that every pass and the compiled plan preserve the results, and return the plan's operators."""
    expected = compute_reference_outputs(net, net.data)
    for stage in iterate_passes(net.to_static_graph()):
        for name, actual in compute_reference_outputs(stage, net.data).items():
            assert_close(actual, expected[name])
    net.check_outputs(threads=[2])
    plan = net.build_plan()
    assert not plan.host_calls
    return [layer.operator for layer in plan.layers]


def add_batch_norm(net, x):
    gain, bias, mean, variance = net.sample_normal(4, x.shape[1])
    return net.add(ops.BatchNormalization(), x, gain, bias, mean, 1 + variance**2)


def add_pad(net, x, value=0, channels=0):
    return net.add(ops.Pad(), x, np.array([0, channels, 1, 0, 0, 0, 1, 2]), np.float32(value))


def test_identities_and_constant_arithmetic_are_eliminated(net, x):
    identity = net.add(ops.Cast(np.dtype(np.float32)), net.add(ops.Identity(), x))
    net.add(ops.Conv(), identity, net.add(ops.Tanh(), net.sample_normal(4, 8, 1, 1)))
    assert compile_and_verify(net) == ["Conv 1x1"]


def test_batch_norm_and_per_channel_arithmetic_fold_into_the_weights(net, x):
    y = add_batch_norm(net, net.add_conv(x, 5, 3))
    for op in (ops.Mul(), ops.Add(), ops.Sub(), ops.Div()):
        y = net.add(op, y, net.sample_normal(5, 1, 1))
    assert compile_and_verify(net) == ["Conv 3x3"]


def test_consecutive_batch_norms_are_folded(net, x):
    add_batch_norm(net, add_batch_norm(net, x))
    assert compile_and_verify(net) == ["ScaleShift"]


@pytest.mark.parametrize("shape", [(10,), (6, 1), (2, 1, 1, 1)])
def test_arithmetic_along_other_axes_is_not_folded(net, x, shape):
    net.add(ops.Mul(), net.add_conv(x, 10), net.sample_normal(*shape))
    assert compile_and_verify(net) == ["Conv 1x1", "Mul"]


def test_batch_norm_does_not_fold_across_an_activation(net, x):
    add_batch_norm(net, net.add(ops.Relu(), net.add_conv(x, 5)))
    assert compile_and_verify(net) == ["Conv 1x1+Relu", "ScaleShift"]


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (ops.Sigmoid(), ["Conv 1x1+Swish"]),
        (ops.HardSigmoid(1 / 6), ["Conv 1x1+HardSwish"]),
        (ops.HardSigmoid(0.2), ["Conv 1x1", "HardSigmoid", "Mul"]),
    ],
)
def test_swish_is_fused(net, x, gate, expected):
    y = net.add_conv(x, 5)
    net.add(ops.Mul(), net.add(gate, y), y)
    assert compile_and_verify(net) == expected


def test_activations_and_a_residual_fuse_into_the_convolution(net, x):
    net.add(ops.Tanh(), net.add(ops.Add(), x, net.add(ops.Relu(), net.add_depthwise(x))))
    assert compile_and_verify(net) == ["Depthwise 3x3+Relu+Add+Tanh"]


def test_number_of_fused_activations_is_limited(net, x):
    y = net.add_conv(x, 4)
    for _ in range(10):
        y = net.add(ops.Neg(), y)
    assert compile_and_verify(net) == ["Conv 1x1" + 8 * "+Neg", "Neg", "Neg"]


def test_broadcasting_add_is_not_fused_as_a_residual(net, x):
    net.add(ops.Add(), net.add_conv(x, 1), x)
    assert compile_and_verify(net) == ["Conv 1x1", "Add"]


def test_nothing_fuses_into_a_convolution_with_several_consumers(net, x):
    net.output("plain", y := net.add_conv(x, 8))
    net.output("normalized", add_batch_norm(net, y))
    net.output("rectified", net.add(ops.Relu(), net.add(ops.Identity(), y)))
    net.output("sum", net.add(ops.Add(), y, x))
    assert compile_and_verify(net) == ["Conv 1x1", "ScaleShift", "Relu", "Add"]


def test_zero_padding_folds_into_the_window(net, x):
    net.add_conv(add_pad(net, x), 4, 3)
    net.add(ops.AveragePool((3, 3)), add_pad(net, x))
    assert compile_and_verify(net) == ["Conv 3x3", "AveragePool"]


@pytest.mark.parametrize("options", [{"value": 1}, {"channels": 2}])
def test_other_padding_is_not_folded(net, x, options):
    net.add_conv(add_pad(net, x, **options), 4, 3)
    assert compile_and_verify(net) == ["Pad", "Conv 3x3"]


def test_split_concat_and_shuffle_are_zero_copy(net, x):
    bypass, branch = net.add_split(net.add_conv(x, 20))
    shuffled = net.add_shuffle(net.add(ops.Concat(1), bypass, net.add_conv(branch, 10)))
    net.add_conv(net.add_slice(net.add(ops.ChannelShuffle(4), shuffled), 1, 3, 17, 2), 4)
    assert compile_and_verify(net) == ["Conv 1x1"] * 3
    # One call per convolution, and one each to reorder the input and the output.
    assert len(net.build_plan().call_layer_indices) == 5


def test_reshape_chain_that_permutes_pixels_is_not_a_channel_gather(net, x):
    grouped = net.add_reshape(net.add_conv(x, 4), 1, 4, 6, 2, 5)
    net.add_conv(net.add_reshape(net.add(ops.Transpose((0, 1, 2, 4, 3)), grouped), 1, 4, 6, 10), 4)
    assert "Reshape" in compile_and_verify(net)


def test_space_to_depth_folds_into_a_larger_convolution(net):
    x = net.add_random_input(1, 3, 8, 12)
    phases = [net.add_slice(net.add_slice(x, 2, i, 99, 2), 3, j, 99, 2) for j in (0, 1) for i in (0, 1)]
    net.add_conv(net.add(ops.Concat(1), *phases), 5, 3)
    net.add_conv(net.add(ops.SpaceToDepth(2), x), 5)
    assert compile_and_verify(net) == ["Conv 6x6/2", "Conv 2x2/2"]


@pytest.mark.parametrize(("channel_count", "size"), [(32, 2), (19, 3)])
def test_upsampling_between_convolutions_stays_blocked(net, x, channel_count, size):
    weights = net.sample_normal(8, channel_count, size, size), net.sample_normal(channel_count)
    net.add_conv(net.add(ops.ConvTranspose(strides=(size, size)), x, *weights), 8, 3)
    net.add_conv(net.add(ops.DepthToSpace(size, "CRD"), net.add_conv(x, channel_count * size**2)), 8, 3)
    assert set(compile_and_verify(net)) == {"Conv 1x1", "DepthToSpace", "Conv 3x3"}


def test_uncommon_operators_are_expanded(net, x):
    net.add(ops.LRN(3), x)
    net.add(ops.ConvTranspose(strides=(2, 2)), x, net.sample_normal(8, 3, 3, 3))
    net.add(ops.Tile(), x, np.array([1, 2, 1, 3]))
    assert not {"LRN", "ConvTranspose", "Tile"} & set(compile_and_verify(net))


@pytest.mark.parametrize("keep", [(), [Reorg], {Reorg, CompositeActivation}])
def test_composites_in_keep_are_not_expanded(net, x, keep):
    net.output("y", net.add(CompositeActivation("selu"), net.add(Reorg(2), net.add_conv(x, 4))))
    optimized = optimize_graph(net.to_static_graph(), keep=keep)
    assert {type(layer.op) for layer in optimized.get_required_layers()} & {
        Reorg,
        CompositeActivation,
    } == set(keep)
    assert_close(
        compute_reference_outputs(optimized, net.data)["y"], compute_reference_outputs(net, net.data)["y"]
    )


def test_fused_layer_keeps_the_name_of_its_convolution(net, x):
    net.add(ops.Relu(), add_batch_norm(net, net.add_conv(x, 4, name="stem")))
    assert [layer.name for layer in net.build_plan().layers] == ["stem"]


def test_parallel_convolutions_with_few_channels_are_fused(net, x):
    for outputs, kernel in [(1, 1), (4, 1), (16, 1), (10, 1), (4, 3)]:
        net.add_conv(x, outputs, kernel)
    net.add(ops.Relu(), net.add_conv(x, 2))
    assert sorted(x for x in compile_and_verify(net) if "Conv" in x) == [
        "Conv 1x1",
        "Conv 1x1",
        "Conv 1x1+Relu",
        "Conv 3x3",
    ]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_pointwise_convolution_moves_before_upsampling(net, x, mode):
    upsampled = net.add(ops.Resize(mode), net.add_blocked_input(1, 40, 3, 5), None, np.array([1, 40, 6, 10]))
    net.add(ops.Relu(), net.add_conv(net.add(ops.Concat(1), x, upsampled, x), 7))
    assert [x for x in compile_and_verify(net) if x not in ("MaxPool", "Concat")] == [
        "Conv 1x1",
        "Resize",
        "Conv 1x1+Add+Relu",
    ]
