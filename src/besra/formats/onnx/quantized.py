"""Quantized operators. Each QLinear one becomes DequantizeLinear, its float operator, and QuantizeLinear."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from besra.errors import require
from besra.formats.onnx.node import OnnxNode, to_dtype
from besra.formats.onnx.translations import TRANSLATIONS, OnnxTranslator, add_direct, make_conv
from besra.graph import Pin
from besra.graph import operators as ops
from besra.graph.graph import Operand
from besra.graph.operators.quantization import get_quantization_axes


def _add_quantize(node: OnnxNode) -> Pin:
    node.ignore_attrs("saturate")  # Applies only to 8-bit floats.
    node.require_attr("block_size", 0)
    node.require_attr("precision", 0)
    code, zero_point = node.pop_attr("output_dtype"), node.get_input(2)
    zero: Operand = np.zeros((), to_dtype(code)) if code and not zero_point else zero_point
    return node.add(ops.QuantizeLinear(node.pop_attr("axis", 1)), *node.inputs[:2], zero)


def _add_dequantize(node: OnnxNode) -> Pin:
    node.require_attr("block_size", 0)
    if code := node.pop_attr("output_dtype"):
        to_dtype(code)  # Only validate the type: float16 is computed in float32.
    return add_direct(ops.DequantizeLinear, node)


def _add_conv_integer(node: OnnxNode) -> Pin:
    return node.add(ops.IntegerProduct(make_conv(ops.Conv, node)), *node.inputs)


def _dequantize_input(node: OnnxNode, first: int, axis: int = 1) -> Pin:
    """Dequantize input `first`, whose scale and zero point are the next two inputs."""
    return node.add(ops.DequantizeLinear(axis), *node.inputs[first : first + 3], suffix=f"input {first}")


def _dequantize_bias(node: OnnxNode, index: int, scale: Pin) -> Pin | None:
    bias = node.get_input(index)
    return bias and node.add(ops.DequantizeLinear(-1), bias, scale, suffix="bias")


def _add_float_op(node: OnnxNode, op_type: str, inputs: Sequence[Pin | None], scale_index: int) -> Pin:
    scale, zero_point = node.get_input(scale_index), node.get_input(scale_index + 1)
    require(op_type == "Gemm" or scale, "the output scale is missing; quantize the model again")
    require(not scale or zero_point, "the output zero point is missing; quantize the model again")
    node.inputs = list(inputs)
    y = TRANSLATIONS[op_type](node)
    assert isinstance(y, Pin)
    return node.add(ops.QuantizeLinear(), y, scale, zero_point, suffix="result") if scale else y


def _add_qlinear(op_type: str, arity: int, node: OnnxNode) -> Pin:
    node.require_attr("channels_last", 0)
    node.opset = node.pop_attr("opset", node.opset)  # QLinearSoftmax specifies the version of Softmax.
    inputs = [_dequantize_input(node, 3 * index) for index in range(arity)]
    return _add_float_op(node, op_type, inputs, 3 * arity)


def _add_qlinear_product(product: ops.Conv | ops.MatMul, node: OnnxNode) -> Pin:
    a_axis, b_axis = get_quantization_axes(product)
    inputs: list[Pin | None] = [_dequantize_input(node, 0, a_axis), _dequantize_input(node, 3, b_axis)]
    if node.get_input(8):
        scale = node.add(ops.Mul(), node.get_input(1), node.get_input(4), suffix="scale")
        inputs.append(_dequantize_bias(node, 8, scale))
    return _add_float_op(node, type(product).__name__, inputs, 6)


def _add_qgemm(node: OnnxNode) -> Pin:
    inputs = [_dequantize_input(node, 0), _dequantize_input(node, 3, 0 if node.peek_attr("transB") else 1)]
    scale = node.add(ops.Mul(), node.get_input(1), node.get_input(4), suffix="scale")
    scale = node.add(ops.Mul(), scale, np.float32(node.peek_attr("alpha", 1)), suffix="scale")
    return _add_float_op(node, "Gemm", [*inputs, _dequantize_bias(node, 6, scale)], 7)


def _add_qlinear_concat(node: OnnxNode) -> Pin:
    require("axis" in node.pending_attrs, "attribute 'axis' is missing; quantize the model again")
    inputs = [_dequantize_input(node, first) for first in range(2, len(node.inputs), 3)]
    return _add_float_op(node, "Concat", inputs, 0)


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_MICROSOFT: dict[str, Callable[[OnnxNode], Pin]] = {
    **{f"QLinear{op_type}": partial(_add_qlinear, op_type, 1) for op_type in _UNARY},
    **{f"QLinear{op_type}": partial(_add_qlinear, op_type, 2) for op_type in ("Add", "Mul")},
    "DequantizeLinear": _add_dequantize,
    "QGemm": _add_qgemm,
    "QLinearConcat": _add_qlinear_concat,
    "QuantizeLinear": _add_quantize,
}

QUANTIZED_TRANSLATIONS: dict[str, OnnxTranslator] = {
    "ConvInteger": _add_conv_integer,
    "DequantizeLinear": _add_dequantize,
    "DynamicQuantizeLinear": partial(add_direct, ops.DynamicQuantizeLinear),
    "MatMulInteger": lambda node: node.add(ops.IntegerProduct(ops.MatMul()), *node.inputs),
    "QLinearConv": partial(_add_qlinear_product, ops.Conv()),
    "QLinearMatMul": partial(_add_qlinear_product, ops.MatMul()),
    "QuantizeLinear": _add_quantize,
    **{f"com.microsoft.{name}": translator for name, translator in _MICROSOFT.items()},
}
