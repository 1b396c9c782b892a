"""Linear quantization: real = (integer - zero_point) * scale."""

from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph.graph import Adder, Pin
from besra.graph.operator import FLOAT, Array, Composite, Operator, Shape, TensorInfo
from besra.graph.operators.checks import normalize_axis, require_float32, require_same_dtype
from besra.graph.operators.elementwise import Cast, Clip, Div, Neg, Sub, Where
from besra.graph.operators.logic import Equal
from besra.graph.operators.reductions import MatMul, ReduceMax, ReduceMin
from besra.graph.operators.windows import Conv

UINT8 = np.dtype(np.uint8)


@dataclass(frozen=True)
class Quantisation(Operator):
    """The scale and zero point are per tensor, or per index along `axis`."""

    axis: int = 1

    def get_broadcast_shape(self, parameter: Shape, x: Shape) -> Shape:
        """Return the shape in which a scale or zero point of shape `parameter` broadcasts against `x`."""
        if parameter in ((), (1,)):
            return ()
        axis = normalize_axis(self.axis, len(x))
        require(parameter == (x[axis],), f"scales of {list(parameter)} do not match axis {axis} of {list(x)}")
        return (x[axis], *[1] * (len(x) - axis - 1))

    def _check_parameters(self, x: TensorInfo, scale: TensorInfo, zero_point: TensorInfo | None) -> None:
        require_float32(scale)
        for parameter in filter(None, (scale, zero_point)):
            self.get_broadcast_shape(parameter.shape, x.shape)

    def _align_parameter(self, parameter: Array | None, x: Array) -> Array:
        if parameter is None:
            return np.zeros((), FLOAT)
        return parameter.reshape(self.get_broadcast_shape(parameter.shape, x.shape)).astype(FLOAT)


class QuantizeLinear(Quantisation):
    """Rounds half to even, and saturates. The output has the zero point's type, or by default uint8."""

    def infer_shapes(
        self, x: TensorInfo, scale: TensorInfo, zero_point: TensorInfo | None = None
    ) -> TensorInfo:
        require_float32(x)
        self._check_parameters(x, scale, zero_point)
        dtype = zero_point.dtype if zero_point else UINT8
        require(dtype.kind in "iu" and dtype.itemsize <= 2, f"expected 8 or 16-bit integers, not {dtype}")
        return TensorInfo(x.shape, dtype)

    def run_reference(self, x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        limits = np.iinfo(UINT8 if zero_point is None else zero_point.dtype)
        quantized = np.rint(x / self._align_parameter(scale, x)) + self._align_parameter(zero_point, x)
        return np.clip(quantized, limits.min, limits.max).astype(limits.dtype)


class DequantizeLinear(Quantisation):
    def infer_shapes(
        self, x: TensorInfo, scale: TensorInfo, zero_point: TensorInfo | None = None
    ) -> TensorInfo:
        require(x.dtype.kind in "iu", f"the operator takes integers, not {x.dtype}")
        require_same_dtype(x, zero_point or x)
        self._check_parameters(x, scale, zero_point)
        return TensorInfo(x.shape)

    def run_reference(self, x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        return (x.astype(FLOAT) - self._align_parameter(zero_point, x)) * self._align_parameter(scale, x)


class DynamicQuantizeLinear(Composite):
    """Quantizes to uint8 over the data's range, extended to 0. It also outputs the scale and zero point."""

    output_count = 3

    def expand(self, add: Adder, x: Pin) -> tuple[Pin, Pin, Pin]:
        high = add(Clip(min=0), add(ReduceMax(keepdims=False), x))
        low = add(Clip(max=0), add(ReduceMin(keepdims=False), x))
        raw_scale = add(Div(), add(Sub(), high, low), np.float32(255))
        scale = add(Where(), add(Equal(), raw_scale, np.float32(0)), np.float32(1), raw_scale)
        zero_point = add(QuantizeLinear(), add(Neg(), low), scale)
        return add(QuantizeLinear(), x, scale, zero_point), scale, zero_point


@dataclass(frozen=True)
class IntegerProduct(Composite):
    """ONNX's ConvInteger or MatMulInteger. It accumulates in float32, which is exact only up to 2 ** 24."""

    product: Conv | MatMul

    def expand(self, add: Adder, a: Pin, b: Pin, a_zero: Pin | None = None, b_zero: Pin | None = None) -> Pin:
        a_axis, b_axis = get_quantization_axes(self.product)
        left = add(DequantizeLinear(a_axis), a, np.float32(1), a_zero)
        right = add(DequantizeLinear(b_axis), b, np.float32(1), b_zero)
        return add(Cast(np.dtype(np.int32)), add(self.product, left, right))


def get_quantization_axes(product: Conv | MatMul) -> tuple[int, int]:
    """Return the axis of each operand along which it may have per-axis scales and zero points."""
    return (1, 0) if isinstance(product, Conv) else (-2, -1)
