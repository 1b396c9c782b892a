"""Quantized layers in uint8 and int8, compared with ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from besra import export
from besra.graph import operators as ops
from tests.fuzz.random_graphs import QuantizedGraph, assert_mean_error_is_small
from tests.support.engine import GraphBuilder

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("target", "poisoned_memory")]

SCALE = 0.04


def get_kernel_names(net: GraphBuilder):
    return {name.rpartition("_")[0] for name in net.build_plan().program.code}


def assert_within_one_quantum(net: GraphBuilder, threads=(1, 3)):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(export.to_onnx(net).SerializeToString(), options)
    (expected,) = session.run(None, net.data)
    for thread_count in threads:
        (actual,) = net.run(thread_count).values()
        errors = abs(actual - expected) / SCALE
        assert errors.max() < 1.01 and errors.mean() < 0.02 and expected.std() > 5 * SCALE


@pytest.mark.parametrize("zero_point", [np.uint8(0), np.uint8(117), np.int8(-9)], ids=str)
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "group", "dilation"),
    [
        (21, 1, 1, 1, 1),
        (21, 3, 1, 1, 1),
        (21, 3, 2, 1, 1),
        (6, 3, 1, 1, 4),
        (3, 3, 2, 1, 1),
        (42, 3, 1, 2, 1),
        (42, 3, 1, 42, 1),
    ],
)
@pytest.mark.slow_on_gpu("-21-3-", "-42-3-")
def test_quantized_convolution(zero_point, channels, kernel, stride, group, dilation):
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=bool(zero_point))
    x = net.add_fake_quantize(
        (net.add_blocked_input if channels > 4 else net.add_random_input)(1, channels, 11, 19),
        SCALE,
        zero_point,
    )
    net.add_fake_quantize(net.add_quantized_conv(x, 42, kernel, stride, group, dilation), SCALE)
    assert_within_one_quantum(net)


def test_weights_that_exceed_int8_after_their_zero_point_do_not_saturate():
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=True)
    x = net.add_fake_quantize(
        net.add(ops.MaxPool((1, 1)), net.add_array_input(np.full((1, 32, 3, 9), 99, np.float32))),
        1 / 255,
        np.uint8(0),
    )
    integers = net.random.choice(np.uint8([0, 1, 254, 255]), (20, 32, 1, 1))
    for zero_point in (0, 128, 255):
        net.add(
            ops.Conv(), x, net.add(ops.DequantizeLinear(), integers, np.float32(0.013), np.uint8(zero_point))
        )
    net.check_outputs()


def test_feature_maps_stay_quantized_through_an_entire_block(target):
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=True)
    net.override_costs(spill_cycles_per_byte=1e6)

    def add_quantized_conv(x, output_count, kernel=1):
        return net.add_fake_quantize(net.add_quantized_conv(x, output_count, kernel), SCALE)

    x = add_quantized_conv(net.add_fake_quantize(net.add_random_input(1, 3, 40, 30), SCALE), 32, 3)
    x = net.add_fake_quantize(net.add(ops.Add(), x, add_quantized_conv(x, 32, 3)), SCALE)
    bypass, branch = net.add_split(
        net.add_fake_quantize(net.add(ops.MaxPool((3, 3), strides=(2, 2), pads=(1, 1, 1, 1)), x), SCALE)
    )
    x = net.add_fake_quantize(
        net.add_shuffle(net.add(ops.Concat(1), bypass, add_quantized_conv(branch, 16))), SCALE
    )
    net.add_fake_quantize(net.add_quantized_conv(net.add_resize(x, 40, 30), 9), SCALE)
    # Only the output is dequantized.
    assert [x.name for x in net.build_plan().layers if x.operator == "FakeQuantize"] == [
        net.build_plan().layers[0].name
    ]
    (expected,) = net.evaluate({net.get_input_pin("x0"): net.data["x0"]}, list(net.outputs.values()))
    (actual,) = net.run(2).values()
    assert abs(actual - expected).mean() < 0.02 * SCALE


def test_a_swish_with_a_quantized_sigmoid_fuses_into_its_convolution():
    net = GraphBuilder()
    x = net.add_fake_quantize(
        net.add_quantized_conv(net.add_fake_quantize(net.add_blocked_input(1, 20, 9, 9), SCALE), 20), SCALE
    )
    net.add_fake_quantize(
        net.add(ops.Mul(), x, net.add_fake_quantize(net.add(ops.Sigmoid(), x), 1 / 255, np.uint8(0))), SCALE
    )
    assert net.build_plan().layers[-1].operator == "Conv 1x1+FakeQuantize+Gated+FakeQuantize"
    assert_within_one_quantum(net)


@pytest.mark.parametrize(("channels", "group"), [(3, 1), (20, 1), (20, 20)])
@pytest.mark.slow_on_gpu("opencl-3-1")
def test_dynamic_quantization(device, channels, group):
    net = GraphBuilder()
    x = (
        net.add(ops.Concat(1), *(net.add_blocked_input(1, 10, 12, 17) for _ in "ab"))
        if channels > 4
        else net.add_random_input(1, 3, 12, 17)
    )
    integers, _, zero_point = net.add(ops.DynamicQuantizeLinear(), x).layer.outputs
    weights = net.random.integers(0, 256, (20, channels // group, 3, 3), np.uint8)
    product = ops.IntegerProduct(ops.Conv(group, pads=(1, 1, 1, 1)))
    net.output("y", net.add(product, integers, weights, zero_point, np.uint8(120)))
    assert not net.build_plan().host_calls
    if device == "cpu":  # a GPU computes in floats
        conv_kernel = "convolve_gemm" if group == 1 else "slide_window"
        assert {"write_quant_params", conv_kernel} <= get_kernel_names(net)
    net.check_outputs(tolerance=0)


def test_weights_that_are_nearly_on_a_grid_are_not_quantized():
    net, weights = GraphBuilder(), np.full((16, 64, 1, 1), 9e-4, np.float32)
    weights[:, 0] = 1
    net.add(ops.Conv(), net.add_fake_quantize(net.add_blocked_input(1, 64, 3, 5)), weights)
    net.check_outputs()


def test_ties_round_to_even_for_any_zero_point():
    net = GraphBuilder()
    x = net.add_fake_quantize(net.add_blocked_input(1, 16, 8, 8), 0.125, np.uint8(117))
    net.add_fake_quantize(net.add(ops.AveragePool((2, 1)), x), 0.125, np.uint8(117))
    net.check_outputs(tolerance=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow("baseline")
@pytest.mark.slow_on_gpu("-1", "-2", "-3")
def test_random_graphs(target, seed):
    assert_mean_error_is_small(QuantizedGraph(100 * target.lanes + seed), threads=2)
