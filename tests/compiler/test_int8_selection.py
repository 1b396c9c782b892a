"""The CPU's choice between int8 and float32, and the rewrites that make fake quantization cheap."""

from dataclasses import replace

import numpy as np
import pytest

from besra.compiler.cpu.int8_costs import get_output_quantization, select_byte_storage
from besra.compiler.cpu.weight_packing import count_int8_words
from besra.graph import operators as ops
from besra.graph.passes import optimize_graph
from besra.jit import target as targets
from tests.fuzz.random_graphs import assert_mean_error_is_small
from tests.support.engine import GraphBuilder
from tests.support.reference import compute_reference_outputs

pytestmark = pytest.mark.usefixtures("poisoned_memory")

TARGETS = {x.name: x for x in reversed(targets._TARGETS) if x.architecture == "x86" or x.name == "neon"}
TARGETS["vnni"] = TARGETS["avx512"]._replace(int8_dot="vnni")


def add_integer_conv(net: GraphBuilder, x, output_count, kernel=1, limit=64):
    """Add a convolution whose weights are multiples of a power of two, up to `limit` times that."""
    integers = net.random.integers(-limit, limit + 1, (output_count, x.shape[1], kernel, kernel))
    integers[:, 0, 0, 0] = limit
    return net.add(ops.Conv(pads=(kernel // 2,) * 4), x, np.float32(integers / 1024))


def describe_layers(net: GraphBuilder):
    """Return the operators after optimization, once the optimized graph has given the original's results."""
    graph = optimize_graph(net.to_static_graph())
    expected, actual = (compute_reference_outputs(x, net.data) for x in (net, graph))
    assert all(abs(actual[name] - x).mean() < 1e-3 * x.std() for name, x in expected.items())
    return [layer.operator for layer in net.build_plan().layers]


@pytest.mark.parametrize(
    ("kernel", "limit", "int8_targets"),
    [
        (1, 64, {"vnni", "avx512", "avx2", "baseline"}),
        (1, 127, {"vnni", "baseline"}),  # PMADDUBSW would need each word twice
        (3, 64, {"vnni"}),  # Winograd is faster than PMADDUBSW
    ],
)
def test_a_convolution_gets_bytes_only_where_int8_is_faster(kernel, limit, int8_targets):
    net = GraphBuilder()
    add_integer_conv(net, net.add_fake_quantize(net.add_blocked_input(1, 64, 80, 80)), 64, kernel, limit)
    graph = optimize_graph(net.to_static_graph())

    def stores_bytes(target):
        layers = select_byte_storage(graph, target).get_required_layers()
        return any(op.stores_bytes for op in filter(None, map(get_output_quantization, layers)))

    assert {name for name, target in TARGETS.items() if stores_bytes(target)} == int8_targets


@pytest.mark.parametrize("pair", [(64, 64), (127, 1), (127, 2), (-128, -128), (255, 255), (127, -128)])
def test_pairs_of_products_never_saturate(target, pair):
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=True)
    pixels = np.float32([255, 255, 0, 255] * 4).reshape(1, 16, 1, 1)
    x = net.add_fake_quantize(net.add(ops.MaxPool((1, 1)), net.add_array_input(pixels)), 1, np.uint8(0))
    integers = np.tile([*pair, 1, -1], (16, 4)).reshape(16, 16, 1, 1)
    net.add(ops.Conv(), x, np.float32(integers))
    net.check_outputs(threads=[1], tolerance=0)
    assert (count_int8_words(integers, TARGETS["avx2"]) == 4) == (abs(sum(pair)) <= 128)


def test_the_quantization_of_a_concat_fuses_into_its_producers():
    net = GraphBuilder()
    x = net.add_blocked_input(1, 16, 6, 6)
    upsampled = net.add_resize(net.add_conv(x, 16, stride=2), 6, 6)
    add_integer_conv(net, net.add_fake_quantize(net.add(ops.Concat(1), net.add_conv(x, 16), upsampled)), 16)
    assert "FakeQuantize" not in describe_layers(net)


@pytest.mark.parametrize(
    ("before", "zero_point", "after", "epilogue"),
    [
        (ops.Relu(), 0, ops.Identity(), "+FakeQuantize"),
        (ops.Clip(0, 6), 0, ops.Identity(), "+FakeQuantize"),
        (ops.Clip(0, 1), 0, ops.Identity(), "+Clip+FakeQuantize"),
        (ops.Relu(), 9, ops.Identity(), "+Relu+FakeQuantize"),
        (ops.Identity(), 200, ops.Relu(), "+FakeQuantize"),
    ],
)
def test_quantization_absorbs_a_redundant_clip(before, zero_point, after, epilogue):
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=True)
    x = net.add(before, net.add_conv(net.add_blocked_input(1, 16, 4, 4), 16))
    net.add(after, net.add_fake_quantize(x, 6 / 255, np.uint8(zero_point)))
    assert describe_layers(net)[-1] == f"Conv 1x1{epilogue}"
    net.check_outputs(threads=[1], tolerance=0.02)


@pytest.mark.parametrize("force_int8", [False, True])
def test_adds_and_average_pools_need_no_conversion(force_int8):
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=force_int8)
    x = net.add_fake_quantize(net.add_conv(net.add_blocked_input(1, 20, 9, 9), 20))
    y = net.add_fake_quantize(add_integer_conv(net, x, 20), 0.03)
    total = net.add_fake_quantize(net.add(ops.Add(), x, y), 0.0713)
    pooled = net.add_fake_quantize(net.add(ops.AveragePool((3, 3), strides=(2, 2)), total), 0.0217)
    net.add(ops.Concat(1), net.add(ops.MaxPool((3, 3), strides=(2, 2)), y), pooled)
    operators = describe_layers(net)
    assert {"Depthwise 1x1+Add+FakeQuantize", "Depthwise 3x3/2+FakeQuantize"} <= set(operators)
    assert "FakeQuantize" not in operators
    assert_mean_error_is_small(net, threads=2)
