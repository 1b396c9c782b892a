"""Linear layers in 16 and 8 bits, which the CPU runs as pointwise convolutions."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

from besra.compiler.cpu import matmul
from besra.graph import operators as ops
from besra.jit.target import select_target
from tests.support.engine import GraphBuilder, load_network

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(autouse=True)
def _select_baseline(monkeypatch):
    """Every CPU has this instruction set, and it prefers int8."""
    monkeypatch.setenv("BESRA_ISA", "baseline")


def add_linear(net, x, column_count):
    weights = net.sample_normal(x.shape[-1], column_count) / x.shape[-1] ** 0.5
    return net.add(ops.Add(), net.add(ops.MatMul(), x, weights), net.sample_normal(column_count))


def build_feed_forward_block():
    net = GraphBuilder()
    x = add_linear(net, net.add_random_input(2, 37, 70), 66)
    normalized = net.add(ops.LayerNormalization(), x, net.sample_normal(66), net.sample_normal(66))
    hidden = net.add(ops.Relu(), add_linear(net, net.add_reshape(normalized, 74, 66), 80))
    y = net.add(ops.Add(), net.add_reshape(add_linear(net, hidden, 66), 2, 37, 66), x)
    net.add(ops.Div(), net.sample_normal(66), net.add(ops.Exp(), y), name="quotient")
    net.add(ops.Add(), add_linear(net, y, 66), net.add_random_input(2, 37, 66), name="y")
    return net


def test_row_wise_layers_stay_in_the_layout_of_the_convolutions(monkeypatch):
    monkeypatch.setattr(matmul, "prefers_convolution", lambda *_: True)
    net = build_feed_forward_block()
    operators = {layer.operator for layer in net.build_plan().layers}
    assert {"Conv 1x1+Relu", "Conv 1x1+Add", "ChannelNormalization"} <= operators
    assert not {"FusedMatMul", "LayerNormalization"} & operators
    net.check_outputs(threads=(1, 3))


def test_half_precision_differs_slightly_from_float32():
    if not select_target().native_16bit_type:
        pytest.skip("this instruction set has no 16-bit multiplication")
    net = GraphBuilder()
    net.add(ops.Relu(), add_linear(net, net.add_random_input(2, 37, 70), 66), name="y")
    expected, actual = (net.run(1, precision)["y"] for precision in ("fp32", "half"))
    assert 0 < abs(actual - expected).max() < 2e-3 * abs(expected).max()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_quantized_products_agree_with_onnx_runtime(tmp_path, is_dynamic):
    random = np.random.default_rng(0)
    shapes = {"w0": (38, 50), "b0": (50,), "w1": (50, 20)}
    constants = [numpy_helper.from_array(random.random(s, np.float32) - 0.5, n) for n, s in shapes.items()]
    layers = [("MatMul", ["x", "w0"], "p"), ("Add", ["p", "b0"], "q"), ("Relu", ["q"], "r")]
    nodes = [helper.make_node(op, inputs, [y]) for op, inputs, y in [*layers, ("MatMul", ["r", "w1"], "y")]]
    inputs, outputs = ([helper.make_tensor_value_info(n, 1, [1, 41, k])] for n, k in (("x", 38), ("y", 20)))
    graph = helper.make_graph(nodes, "mlp", inputs, outputs, constants)
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), source)
    data = {"x": random.standard_normal((1, 41, 38), np.float32)}

    class Reader(quantization.CalibrationDataReader):
        batches = iter([data])

        def get_next(self):
            return next(self.batches, None)

    if is_dynamic:
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(source, path, Reader(), per_channel=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, data)
    network = load_network(path, threads=2)
    errors = abs(network.run(data)["y"] - expected) / abs(expected).max()
    assert errors.max() < 0.02 and np.median(errors) < 1e-6  # a value near a tie may round the other way
    assert not any("MatMul" in layer.operator for layer, _ in network.profile(data, runs=1))
