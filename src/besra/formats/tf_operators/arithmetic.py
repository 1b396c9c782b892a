"""Activations, arithmetic, reductions and products."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.tf_operators.translation import TO_NCHW, TRANSLATIONS, TfBuilder, TfTensor, translates
from besra.graph import Composite, Operator, Pin
from besra.graph import operators as ops
from besra.graph.operators.legacy import BatchStandardization

_SAME_AS_ONNX = "Abs Ceil Elu Exp Floor Identity Log Neg Reciprocal Relu Sigmoid Softplus Sqrt Tanh"
_UNARY = {name: getattr(ops, name)() for name in _SAME_AS_ONNX.split()}
_UNARY |= {"Relu6": ops.Clip(0, 6), "StopGradient": ops.Identity()}
_BINARY = {
    **dict.fromkeys(("Add", "AddV2"), ops.Add()),
    **dict.fromkeys(("Div", "RealDiv"), ops.Div()),
    "Sub": ops.Sub(),
    "Mul": ops.Mul(),
    "Pow": ops.Pow(),
    "Maximum": ops.Max(),
    "Minimum": ops.Min(),
}
_REDUCTIONS = {"Sum": ops.ReduceSum, "Mean": ops.ReduceMean, "Max": ops.ReduceMax}


@dataclass(frozen=True)
class ChannelsFirst(Composite):
    """Converts an operand that broadcasts against NHWC to one that broadcasts against NCHW."""

    def expand(self, add: Any, x: Pin) -> Pin:
        require(len(x.shape) <= 4, f"shape {list(x.shape)} cannot be broadcast to a 4-D feature map")
        shape = (1,) * (4 - len(x.shape)) + x.shape
        return add(ops.Transpose(TO_NCHW), add(ops.Reshape(), x, np.array(shape)))


@dataclass(frozen=True)
class SwapLastAxes(Composite):
    def expand(self, add: Any, x: Pin) -> Pin:
        axes = range(len(x.shape))
        return add(ops.Transpose((*axes[:-2], *reversed(axes[-2:]))), x)


@dataclass(frozen=True)
class FloorDiv(Composite):
    def expand(self, add: Any, a: Pin, b: Pin) -> Pin:
        if a.tensor.dtype.kind == "f":
            return add(ops.Floor(), add(ops.Div(), a, b))
        return add(ops.Div(), add(ops.Sub(), a, add(ops.Mod(), a, b)), b)


def add_unary(op: Operator, builder: TfBuilder, x: TfTensor) -> TfTensor:
    return x.with_pin(builder.add(op, x.pin))


def add_binary(op: Operator, builder: TfBuilder, a: TfTensor, b: TfTensor) -> TfTensor:
    """Add a broadcasting operator. The result is NCHW if either operand is."""
    main, other = (a, b) if a.is_nchw else (b, a)
    if not other.is_constant:
        a, b = builder.check_unbatched(a), builder.check_unbatched(b)
    pins = [x.pin if x.is_nchw == main.is_nchw else builder.add_aux(ChannelsFirst(), x.pin) for x in (a, b)]
    return main.with_pin(builder.add(op, *pins))


def add_reduction(
    op_class: type[ops.Reduce], builder: TfBuilder, x: TfTensor, axes: TfTensor, *, keep_dims: bool = False
) -> TfTensor:
    file_axes = axes.get_ints("axes")
    if not file_axes:
        return add_unary(ops.Identity(), builder, x)
    pin_axes = tuple(sorted(set(map(builder.check_unbatched(x).map_axis, file_axes))))
    # If the channels or both spatial axes are reduced, the remaining axes are in the file's order.
    if keep_dims or 1 in pin_axes or {2, 3} <= set(pin_axes):
        op = op_class(pin_axes, bool(keep_dims))
        return TfTensor(builder.add(op, x.pin), x.is_nchw and bool(keep_dims))
    return TfTensor(builder.add(op_class(tuple(set(file_axes)), keepdims=False), builder.to_nhwc(x)))


TRANSLATIONS.update({name: partial(add_unary, op) for name, op in _UNARY.items()})
TRANSLATIONS.update({name: partial(add_binary, op) for name, op in _BINARY.items()})
TRANSLATIONS.update({name: partial(add_reduction, op_class) for name, op_class in _REDUCTIONS.items()})


@translates("LeakyRelu")
def add_leaky_relu(builder: TfBuilder, x: TfTensor, *, alpha: float = 0.2) -> TfTensor:
    return add_unary(ops.LeakyRelu(alpha), builder, x)


@translates("Square")
def add_square(builder: TfBuilder, x: TfTensor) -> TfTensor:
    return x.with_pin(builder.add(ops.Mul(), x.pin, x.pin))


@translates("Rsqrt")
def add_rsqrt(builder: TfBuilder, x: TfTensor) -> TfTensor:
    return x.with_pin(builder.add(ops.Reciprocal(), builder.add_aux(ops.Sqrt(), x.pin)))


@translates("SquaredDifference")
def add_squared_difference(builder: TfBuilder, a: TfTensor, b: TfTensor) -> TfTensor:
    return add_square(builder, add_binary(ops.Sub(), builder.with_name(f"{builder.name}:Sub"), a, b))


@translates("AddN")
def add_n(builder: TfBuilder, first: TfTensor, *rest: TfTensor) -> TfTensor:
    return reduce(partial(add_binary, ops.Add(), builder), rest, first)


@translates("BiasAdd")
def add_bias(builder: TfBuilder, x: TfTensor, bias: TfTensor, *, data_format: str = "NHWC") -> TfTensor:
    return add_binary(ops.Add(), builder, x, bias)


@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def add_batch_norm(
    builder: TfBuilder,
    x: TfTensor,
    *statistics: TfTensor,
    epsilon: float = 1e-4,
    is_training: bool = False,
    data_format: str = "NHWC",
) -> TfTensor:
    x = x if x.is_nchw else TfTensor(builder.to_nchw(x), is_nchw=True)
    if is_training:
        require(len(statistics) == 4, f"expected 5 inputs, got {1 + len(statistics)}")
        aux = builder.with_name(f"{builder.name}:Mul")
        y = x.with_pin(builder.add_aux(BatchStandardization(epsilon), builder.check_unbatched(x).pin))
        return add_binary(ops.Add(), builder, add_binary(ops.Mul(), aux, y, statistics[0]), statistics[1])
    return x.with_pin(builder.add(ops.BatchNormalization(epsilon), x.pin, *map(builder.to_nhwc, statistics)))


@translates("Softmax")
def add_softmax(builder: TfBuilder, x: TfTensor, *, axis: int | None = None) -> TfTensor:
    """`axis` is an OpenCV extension, so it refers to NCHW."""
    return add_unary(ops.Softmax(x.map_axis(-1) if axis is None else axis), builder, x)


@translates("L2Normalize")
def add_l2_norm(builder: TfBuilder, x: TfTensor, axes: TfTensor | None = None) -> TfTensor:
    file_axes = axes.get_ints("axes") if axes else [-1]
    squares = builder.add_aux(ops.Mul(), builder.check_unbatched(x).pin, x.pin)
    sums = builder.add_aux(ops.ReduceSum(tuple(map(x.map_axis, file_axes))), squares)
    norm = builder.add_aux(ops.Sqrt(), builder.add_aux(ops.Add(), sums, np.float32(1e-10)))
    return x.with_pin(builder.add(ops.Div(), x.pin, norm))


@translates("BatchMatMul", "BatchMatMulV2")
def add_batch_matmul(
    builder: TfBuilder, a: TfTensor, b: TfTensor, *, adj_x: bool = False, adj_y: bool = False
) -> TfTensor:
    left, right = (
        builder.add_aux(SwapLastAxes(), builder.to_nhwc(x)) if swap else builder.to_nhwc(x)
        for x, swap in [(a, adj_x), (b, adj_y)]
    )
    return TfTensor(builder.add(ops.MatMul(), left, right))


@translates("MatMul")
def add_matmul(
    builder: TfBuilder, a: TfTensor, b: TfTensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> TfTensor:
    return add_batch_matmul(builder, a, b, adj_x=transpose_a, adj_y=transpose_b)


@translates("Cast")
def add_cast(builder: TfBuilder, x: TfTensor, *, DstT: np.dtype[Any]) -> TfTensor:
    return add_unary(ops.Cast(DstT), builder, x)
