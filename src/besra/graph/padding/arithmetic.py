"""Padding rules for arithmetic. Most layers compute the padding too; a reduction first neutralizes it."""

import math
from dataclasses import replace

import numpy as np

from besra.graph import operators as ops
from besra.graph.graph import Pin
from besra.graph.operator import Operator
from besra.graph.operators.checks import normalize_axis
from besra.graph.operators.regions import RoiPool
from besra.graph.padding.context import (
    PaddedTensor,
    Padder,
    PaddingRules,
    broadcast_lengths,
    get_dtype_range,
    replace_axis,
    require_equal_lengths,
)
from besra.graph.padding.shapes import get_axes
from besra.graph.rewrite import decline_unless


def _get_pins(*tensors: PaddedTensor | None) -> list[Pin | None]:
    return [x.pin if x else None for x in tensors]


def _require_static(*tensors: PaddedTensor | None) -> None:
    decline_unless(not any(x and x.dynamic_axes for x in tensors), "its parameters have a dynamic axis")


def _pad_elementwise(padder: Padder, op: Operator, *inputs: PaddedTensor) -> PaddedTensor:
    return padder.add_padded(broadcast_lengths(*(x.lengths for x in inputs)), op, *_get_pins(*inputs))


def _pad_cast_like(padder: Padder, op: ops.CastLike, x: PaddedTensor, like: PaddedTensor) -> PaddedTensor:
    return padder.add_padded(x.lengths, ops.Cast(like.dtype), x.pin)


def _pad_quantization(
    padder: Padder, op: ops.Quantisation, x: PaddedTensor, *parameters: PaddedTensor | None
) -> PaddedTensor:
    _require_static(*parameters)
    is_per_axis = any(parameter and parameter.pin.tensor.size > 1 for parameter in parameters)
    decline_unless(not is_per_axis or op.axis % x.rank not in x.dynamic_axes, "its axis is dynamic")
    return padder.add_padded(x.lengths, op, *_get_pins(x, *parameters))


def _pad_batch(
    padder: Padder, op: Operator, x: PaddedTensor, *parameters: PaddedTensor | None
) -> PaddedTensor:
    """The rule for an operator that computes each entry of its first axis independently."""
    _require_static(*parameters)
    decline_unless(x.dynamic_axes == [0], "only its batch axis may be dynamic")
    pin = padder.add(op, *_get_pins(x, *parameters))
    return padder.reshape(pin, (x.lengths[0], *pin.shape[1:]))


def _pad_resize(
    padder: Padder,
    op: ops.Resize,
    x: PaddedTensor,
    scales: PaddedTensor | None = None,
    sizes: PaddedTensor | None = None,
) -> PaddedTensor:
    if sizes and sizes.pin.tensor.size == 4:
        batch_size, *others = padder.get_element_list(sizes)
        is_valid = batch_size == x.lengths[0] and all(isinstance(size, int) for size in others)
        decline_unless(is_valid, "sizes must keep the batch size, and otherwise be constant")
        sizes = PaddedTensor.from_static(padder.add_constant(np.array([x.pin.shape[0], *others])))
    return _pad_batch(padder, op, x, scales, sizes)


def _pad_regions(padder: Padder, op: Operator, x: PaddedTensor, *regions: PaddedTensor) -> PaddedTensor:
    op.infer_shapes(x.pin.tensor, *(tensor.pin.tensor for tensor in regions))
    _require_static(x)
    require_equal_lengths(tensor.lengths[:1] for tensor in regions)
    decline_unless(all(tensor.dynamic_axes in ([], [0]) for tensor in regions), "a region's size is dynamic")
    # Zeros are a valid image index and an empty region, which takes few samples.
    boxes, *others = (padder.mask_untaken_branch(padder.fill_padding(tensor, 0)) for tensor in regions)
    pin = padder.add(op, x.pin, padder.hint_length(boxes, count := regions[0].lengths[0]), *others)
    return padder.reshape(pin, (count, *pin.shape[1:]))


def _pad_matmul(padder: Padder, op: ops.MatMul, a: PaddedTensor, b: PaddedTensor) -> PaddedTensor:
    require_equal_lengths([a.lengths[-1:], b.lengths[-2:][:1]])
    batch_lengths = broadcast_lengths(a.lengths[:-2], b.lengths[:-2])
    if a.rank == b.rank == 2:
        left = padder.hint_length(padder.fill_padding(a, 0, [1]), a.lengths[0])
    else:  # without a hint, a kernel may add valid rows to their neighbors, as Strassen's algorithm does
        left = padder.fill_padding(a, 0)
    right = padder.fill_padding(b, 0, [max(0, b.rank - 2)])
    return padder.add_padded((*batch_lengths, *a.lengths[-2:-1], *b.lengths[1:][-1:]), op, left, right)


def _pad_reduction(padder: Padder, op: ops.Reduce, x: PaddedTensor) -> PaddedTensor:
    axes, (lowest, highest) = op.get_reduced_axes(x.rank), get_dtype_range(x.dtype)
    lengths = [
        1 if axis in axes else n for axis, n in enumerate(x.lengths) if op.keepdims or axis not in axes
    ]
    if isinstance(op, ops.ReduceMean) and {*axes} & {*x.dynamic_axes}:
        count = padder.add_length(padder.multiply_all([x.lengths[axis] for axis in axes]))
        total = _pad_reduction(padder, ops.ReduceSum(axes, op.keepdims), x)
        return padder.add_padded(lengths, ops.Div(), total.pin, padder.add(ops.Cast(x.dtype), count))
    identity = {ops.ReduceMax: lowest, ops.ReduceMin: highest, ops.ReduceProd: 1}.get(type(op), 0)
    return padder.add_padded(lengths, op, padder.fill_padding(x, identity, axes))


def _pad_reduce_along(
    padder: Padder, op: ops.ReduceAlong, x: PaddedTensor, axes: PaddedTensor
) -> PaddedTensor:
    if not (reduced := tuple(get_axes(axes, x.rank))) and op.noop_with_empty_axes:
        return x
    return _pad_reduction(padder, replace(op.reduction, axes=reduced or None), x)


def _pad_arg_extreme(padder: Padder, op: ops.ArgExtreme, x: PaddedTensor) -> PaddedTensor:
    axis = normalize_axis(op.axis, x.rank)
    decline_unless(not (op.select_last_index and axis in x.dynamic_axes), "a tie would select the padding")
    filled = padder.fill_padding(x, get_dtype_range(x.dtype)[isinstance(op, ops.ArgMin)], [axis])
    indices = padder.add_padded(replace_axis(x.lengths, axis, *[1] * op.keepdims), op, filled)
    if axis not in x.dynamic_axes:
        return indices
    # The kernel prefers the padding to NaN.
    is_valid = padder.add(ops.Less(), indices.pin, padder.add_length(x.lengths[axis]))
    return PaddedTensor(padder.add(ops.Where(), is_valid, indices.pin, np.int64(0)), indices.lengths)


def _pad_softmax(padder: Padder, op: ops.Softmax | ops.LogSoftmax, x: PaddedTensor) -> PaddedTensor:
    softmax = op if isinstance(op, ops.Softmax) else ops.Softmax(op.axis)
    op.infer_shapes(x.pin.tensor)
    return padder.add_padded(
        x.lengths, op, padder.fill_padding(x, -math.inf, softmax.get_reduced_axes(x.rank))
    )


def _pad_cumulative_sum(padder: Padder, op: ops.CumSum, x: PaddedTensor, axis: PaddedTensor) -> PaddedTensor:
    return padder.add_padded(x.lengths, op, padder.fill_padding(x, 0, get_axes(axis, x.rank)), axis.pin)


def _pad_layer_norm(
    padder: Padder, op: ops.LayerNormalization, x: PaddedTensor, *parameters: PaddedTensor | None
) -> PaddedTensor:
    _require_static(*parameters)
    first_axis = normalize_axis(op.axis, x.rank)
    decline_unless(all(axis < first_axis for axis in x.dynamic_axes), "a normalized axis is dynamic")
    lengths = broadcast_lengths(x.lengths, *(parameter.lengths for parameter in parameters if parameter))
    return padder.add_padded(lengths, op, *_get_pins(x, *parameters))


def _pad_trilu(padder: Padder, op: ops.Trilu, x: PaddedTensor, k: PaddedTensor | None = None) -> PaddedTensor:
    _require_static(k)
    return padder.add_padded(x.lengths, op, *_get_pins(x, k))


_ELEMENTWISE = ops.Unary, ops.Binary, ops.Predicate, ops.Where, ops.Cast
_BATCHED = ops.Window, ops.BatchNormalization, ops.GroupNormalization, ops.LRN, ops.DepthToSpace

ARITHMETIC_RULES: PaddingRules = {
    **dict.fromkeys(_ELEMENTWISE, _pad_elementwise),
    **dict.fromkeys(_BATCHED, _pad_batch),
    ops.CastLike: _pad_cast_like,
    ops.QuantizeLinear: _pad_quantization,
    ops.DequantizeLinear: _pad_quantization,
    ops.Resize: _pad_resize,
    ops.RoiAlign: _pad_regions,
    RoiPool: _pad_regions,
    ops.MatMul: _pad_matmul,
    ops.Reduce: _pad_reduction,
    ops.ReduceAlong: _pad_reduce_along,
    ops.ArgExtreme: _pad_arg_extreme,
    ops.Softmax: _pad_softmax,
    ops.LogSoftmax: _pad_softmax,
    ops.CumSum: _pad_cumulative_sum,
    ops.LayerNormalization: _pad_layer_norm,
    ops.Trilu: _pad_trilu,
}
