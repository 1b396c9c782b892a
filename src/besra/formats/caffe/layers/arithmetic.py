"""Activations, reductions and other arithmetic without weights."""

import math
from functools import partial, reduce

import numpy as np

from besra.errors import require
from besra.formats.caffe.layers.movement import flatten_axes, replace_dim, reshape_axes
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, PendingOp, translates
from besra.formats.protobuf_schema import EnumField, RestrictedField, Schema
from besra.graph import FLOAT, Operator
from besra.graph import operators as ops

NORM_REGION = EnumField("ACROSS_CHANNELS WITHIN_CHANNEL", "ACROSS_CHANNELS")
LRN = {"local_size": 5, "alpha": 1.0, "beta": 0.75, "k": 1.0, "norm_region": NORM_REGION}
REDUCTION = {"operation": EnumField("SUM ASUM SUMSQ MEAN", "SUM", first_number=1), "axis": 0, "coeff": 1.0}
_ACTIVATIONS: dict[str, tuple[Operator, Schema]] = {
    "AbsVal": (ops.Abs(), {}),
    "BNLL": (ops.Softplus(), {}),
    "HardSwish": (ops.HardSwish(), {}),
    "HSwish": (ops.HardSwish(), {}),
    "Mish": (ops.Mish(), {}),
    "ReLU6": (ops.Clip(0.0, 6.0), {"relu6_param": {"negative_slope": RestrictedField(0.0, allowed=(0,))}}),
    "Sigmoid": (ops.Sigmoid(), {"sigmoid_param": {}}),
    "TanH": (ops.Tanh(), {"tanh_param": {}}),
}
"""The layer types that map to a fixed operator, each with the schema of its `*_param` message."""


def translate_activation(op: Operator, _: CaffeLayer, x: Blob) -> Blob:
    return x.apply(op)


for _type_name, (_op, _schema) in _ACTIVATIONS.items():
    translates(_type_name, **_schema)(partial(translate_activation, _op))


@translates("ReLU", relu_param={"negative_slope": 0.0})
def translate_relu(layer: CaffeLayer, x: Blob) -> Blob:
    slope = layer.param.negative_slope
    return x.apply(ops.LeakyRelu(slope) if slope else ops.Relu())


@translates("Clip", clip_param={"min": -math.inf, "max": math.inf})
def translate_clip(layer: CaffeLayer, x: Blob) -> Blob:
    return x.apply(ops.Clip(layer.param.min, layer.param.max))


@translates("ELU", elu_param={"alpha": 1.0})
def translate_elu(layer: CaffeLayer, x: Blob) -> Blob:
    return x.apply(ops.Elu(layer.param.alpha))


@translates("Swish", swish_param={"beta": 1.0})
def translate_swish(layer: CaffeLayer, x: Blob) -> Blob:
    if layer.param.beta == 1:
        return x.apply(ops.Swish())
    return x.apply(ops.Mul(), apply_affine(x, layer.param.beta).apply(ops.Sigmoid()))


@translates("Threshold", threshold_param={"threshold": 0.0})
def translate_threshold(layer: CaffeLayer, x: Blob) -> Blob:
    return x.apply(ops.Greater(), np.float32(layer.param.threshold)).apply(ops.Cast(FLOAT))


@translates("Power", power_param={"power": 1.0, "scale": 1.0, "shift": 0.0})
def translate_power(layer: CaffeLayer, x: Blob) -> Blob:
    y = apply_affine(x, layer.param.scale, layer.param.shift)
    return y if layer.param.power == 1 else y.apply(ops.Pow(), np.float32(layer.param.power))


@translates("Exp", exp_param={"base": -1.0, "scale": 1.0, "shift": 0.0})
def translate_exp(layer: CaffeLayer, x: Blob) -> Blob:
    log_base = _compute_log_base(layer.param.base)
    return apply_affine(x, log_base * layer.param.scale, log_base * layer.param.shift).apply(ops.Exp())


@translates("Log", log_param={"base": -1.0, "scale": 1.0, "shift": 0.0})
def translate_log(layer: CaffeLayer, x: Blob) -> Blob:
    natural_log = apply_affine(x, layer.param.scale, layer.param.shift).apply(ops.Log())
    return apply_affine(natural_log, 1 / _compute_log_base(layer.param.base))


def _compute_log_base(base: float) -> float:
    require(base == -1 or 0 < base != 1, f"base must be positive and not 1, or -1 for e, got {base:g}")
    return 1 if base == -1 else math.log(base)


@translates("Dropout", dropout_param={"dropout_ratio": 0.5, "scale_train": True})
def translate_dropout(layer: CaffeLayer, x: Blob) -> Blob:
    # The Fast R-CNN fork can defer the scaling to inference.
    return x if layer.param.scale_train else apply_affine(x, 1 - layer.param.dropout_ratio)


@translates("Eltwise", eltwise_param={"operation": EnumField("PROD SUM MAX", "SUM"), "coeff": [float]})
def translate_eltwise(layer: CaffeLayer, first: Blob, second: Blob, *rest: Blob) -> Blob:
    param, terms = layer.param, [first, second, *rest]
    if param.coeff:
        require(param.operation == "SUM", f"coeff applies to SUM only, not {param.operation}; remove it")
        require(len(param.coeff) == len(terms), f"expected {len(terms)} coeff values, got {len(param.coeff)}")
        terms = list(map(apply_affine, terms, param.coeff))
    op = {"PROD": ops.Mul, "SUM": ops.Add, "MAX": ops.Max}[param.operation]()
    return reduce(lambda total, term: total.apply(op, term), terms)


@translates("Axpy")
def translate_axpy(_: CaffeLayer, factors: Blob, x: Blob, y: Blob) -> Blob:
    """Translate SENet's Axpy, in which `factors` has one scale for each channel of `x`."""
    per_channel = reshape_axes(factors, 2, 2, [1] * (x.rank - 2)) if factors.rank == 2 else factors
    return x.apply(ops.Mul(), per_channel).apply(ops.Add(), y)


def apply_affine(x: Blob, scale: float, shift: float = 0) -> Blob:
    scaled = x if scale == 1 else x.apply(ops.Mul(), np.array(scale, FLOAT))
    return scaled if shift == 0 else scaled.apply(ops.Add(), np.array(shift, FLOAT))


@translates("Softmax", softmax_param={"axis": 1})
def translate_softmax(layer: CaffeLayer, x: Blob) -> Blob:
    return x.apply(ops.Softmax(x.resolve_axis(layer.param.axis)))


@translates("LRN", lrn_param=LRN)
def translate_lrn(layer: CaffeLayer, x: Blob) -> Blob:
    param, size = layer.param, layer.param.local_size
    require(size > 0 and size % 2, f"local_size must be positive and odd, got {size}")
    if param.norm_region == "ACROSS_CHANNELS":
        return x.apply(ops.LRN(size, param.alpha, param.beta, param.k))
    window = ops.AveragePool((size, size), count_include_pad=True, pads=(size // 2,) * 4)
    # With WITHIN_CHANNEL, Caffe adds 1 regardless of k.
    denominator = apply_affine(x.apply(ops.Mul(), x).apply(window), param.alpha, 1)
    return x.apply(ops.Mul(), denominator.apply(ops.Pow(), np.float32(-param.beta)))


@translates("MVN", mvn_param={"normalize_variance": True, "across_channels": False, "eps": 1e-9})
def translate_mvn(layer: CaffeLayer, x: Blob) -> Blob:
    mean = ops.ReduceMean(tuple(range(1 if layer.param.across_channels else 2, x.rank)))
    centered = x.apply(ops.Sub(), x.apply(mean))
    if not layer.param.normalize_variance:
        return centered
    deviation = centered.apply(ops.Mul(), centered).apply(mean).apply(ops.Sqrt())
    return centered.apply(ops.Div(), apply_affine(deviation, 1, layer.param.eps))


@translates("Reduction", reduction_param=REDUCTION)
def translate_reduction(layer: CaffeLayer, x: Blob) -> Blob:
    operation, axis = layer.param.operation, x.resolve_axis(layer.param.axis)
    terms = {"ASUM": x.apply(ops.Abs()), "SUMSQ": x.apply(ops.Mul(), x)}.get(operation, x)
    op_class = ops.ReduceMean if operation == "MEAN" else ops.ReduceSum
    total = terms.apply(op_class(tuple(range(axis, x.rank)), keepdims=False), dims=x.dims[:axis])
    return apply_affine(total, layer.param.coeff)


@translates("ArgMax", argmax_param={"out_max_val": False, "top_k": 1, "axis": int})
def translate_argmax(layer: CaffeLayer, x: Blob) -> Blob:
    param = layer.param
    layer.require_positive("top_k")
    if param.axis is not None:
        values, indices = _apply_top_k(x, x.resolve_axis(param.axis), param.top_k)
        return values if param.out_max_val else indices
    # Without an axis, each image yields a row of indices and, with out_max_val, a row of values.
    rows = _apply_top_k(flatten_axes(x, 1, x.rank), 1, param.top_k)
    values, indices = (reshape_axes(row, 1, 2, (1, param.top_k, *[1] * (x.rank - 3))) for row in rows)
    if not param.out_max_val:
        return indices
    return indices.apply(ops.Concat(1), values, dims=replace_dim(indices, 1, 2))


def _apply_top_k(x: Blob, axis: int, count: int) -> tuple[Blob, Blob]:
    top_k = PendingOp(ops.TopK(axis), [x, np.array([count])])
    dims = replace_dim(x, axis, count)
    return Blob(top_k, dims), Blob(top_k, dims, output_index=1).apply(ops.Cast(FLOAT))
