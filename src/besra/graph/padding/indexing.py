"""Padding rules for the operators that produce or take data-dependent indices."""

import math
from collections.abc import Sequence

import numpy as np

from besra.errors import require
from besra.graph import operators as ops
from besra.graph.graph import Pin
from besra.graph.operators.checks import normalize_axis
from besra.graph.operators.indexing import INT64
from besra.graph.operators.padding import CheckLength, FindNonZero, GatherPadded, PadAxis, UnravelIndices
from besra.graph.padding.context import (
    PaddedTensor,
    Padder,
    PaddingRules,
    get_dtype_range,
    replace_axis,
    require_equal_lengths,
)
from besra.graph.padding.lengths import Length, create_length, get_lower_bound, get_upper_bound, is_at_most
from besra.graph.rewrite import decline_unless


def find_nonzero(padder: Padder, x: PaddedTensor) -> PaddedTensor:
    """Return the flat indices into `x.pin` of the valid elements that are not zero."""
    if not x.pin.tensor.size:
        return padder.expand(np.int64(0), [0])
    mask = padder.add_padded(x.lengths, ops.Cast(np.dtype(bool)), x.pin)
    indices, count = padder.add(FindNonZero(), padder.fill_padding(mask, False)).layer.outputs
    length = create_length(count, 0, indices.tensor.size)
    if isinstance(length, int):  # the input is a constant
        return padder.add_padded([length], PadAxis(0, length), indices, count)
    return PaddedTensor(indices, (length,))


def unravel_indices(padder: Padder, indices: PaddedTensor, shape: Sequence[int]) -> PaddedTensor:
    """Return the coordinates of flat `indices`, as [axis, index]."""
    lengths = len(shape), *indices.lengths
    if len(shape) == 1 or 0 in lengths:
        return padder.reshape(indices.pin, lengths)
    count = padder.add_length(*indices.lengths)
    return padder.add_padded(lengths, UnravelIndices(tuple(shape)), indices.pin, count)


def _pad_nonzero(padder: Padder, op: ops.NonZero, x: PaddedTensor) -> PaddedTensor:
    decline_unless(x.rank, "the input is a scalar")
    return unravel_indices(padder, find_nonzero(padder, x), x.pin.shape)


def _pad_top_k(padder: Padder, op: ops.TopK, x: PaddedTensor, k: PaddedTensor) -> list[PaddedTensor]:
    axis, counts = normalize_axis(op.axis, x.rank), padder.get_element_list(k)
    require(len(counts) == 1, f"k must be one integer, not {len(counts)}")
    count, length, pin = counts[0], x.lengths[axis], x.pin
    is_valid = get_lower_bound(count) >= 0 and is_at_most(count, length)
    if axis in x.dynamic_axes or not is_valid:
        limit = padder.add_length(length)
        if not is_valid:
            limit = padder.add(CheckLength("k"), padder.mask_untaken_branch(padder.add_length(count)), limit)
            count = count if isinstance(count, int) else padder.minimum(padder.maximum(count, 0), length)
        # The sort is stable and puts NaN last, so that valid entries precede the padding even in a tie.
        worst = math.nan if x.dtype.kind == "f" else get_dtype_range(x.dtype)[not op.largest]
        pin = padder.add(PadAxis(axis, pin.shape[axis]), pin, limit, np.array(worst, x.dtype))
    lengths, hinted = replace_axis(x.lengths, axis, count), padder.hint_length(pin, length, axis)
    values = padder.add_padded(lengths, op, hinted, np.array([get_upper_bound(count)]))
    return [PaddedTensor(output, lengths) for output in values.pin.layer.outputs]


def _pad_gather(padder: Padder, op: ops.Gather, x: PaddedTensor, indices: PaddedTensor) -> PaddedTensor:
    return gather_along_axis(padder, x, indices, normalize_axis(op.axis, x.rank))


def gather_along_axis(padder: Padder, x: PaddedTensor, indices: PaddedTensor, axis: int) -> PaddedTensor:
    require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
    lengths = replace_axis(x.lengths, axis, *indices.lengths)
    is_static = indices.pin.value is not None and not indices.dynamic_axes and axis not in x.dynamic_axes
    if is_static or 0 in lengths:
        return padder.add_padded(lengths, ops.Gather(axis), x.pin, indices.pin)
    if (count := _count_leading_elements(indices)) is None:
        resolved = _resolve_indices(padder, indices, x, [axis])
        return padder.add_padded(lengths, ops.Gather(axis), x.pin, resolved)
    flat = padder.reshape(padder.add(ops.Cast(INT64), indices.pin), [count]).pin
    operands = padder.add_length(x.lengths[axis]), flat, padder.mask_untaken_branch(padder.add_length(count))
    return padder.reshape(padder.add(GatherPadded(axis), x.pin, *operands), lengths)


def _count_leading_elements(x: PaddedTensor) -> "Length | None":
    """Return the number of valid elements if they precede all the padding in memory, or else None."""
    first, *others = [length for length in x.lengths if length != 1] or [1]
    static = [length for length in others if isinstance(length, int)]
    return first * math.prod(static) if static == others else None


def _resolve_indices(
    padder: Padder, indices: PaddedTensor, x: PaddedTensor, axes: Sequence[int], fill: int = 0
) -> Pin:
    """Convert `indices` along `axes` of `x` to indices along their capacities, and the padding to `fill`.

    An index that is out of bounds stays so. With several axes, the last axis of `indices` selects one.
    """
    pin = padder.add(ops.Cast(INT64), indices.pin)
    if any(x.lengths[axis] != x.pin.shape[axis] for axis in axes):
        lengths = padder.add_lengths([x.lengths[axis] for axis in axes])
        gaps = padder.add_lengths([x.pin.shape[axis] - x.lengths[axis] for axis in axes])
        shifts = padder.add(ops.Where(), padder.add(ops.Less(), pin, lengths), np.int64(0), gaps)
        is_negative = padder.add(ops.Less(), pin, np.int64(0))
        shifts = padder.add(ops.Where(), is_negative, padder.add(ops.Neg(), gaps), shifts)
        pin = padder.add(ops.Add(), pin, shifts)
    return padder.mask_untaken_branch(padder.fill_padding(PaddedTensor(pin, indices.lengths), fill), fill)


def _get_indexed_axes(x: PaddedTensor, indices: PaddedTensor, batch_rank: int) -> range:
    """Return the axes of `x` along which the last axis of `indices` holds coordinates."""
    require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
    decline_unless(indices.rank and isinstance(indices.lengths[-1], int), "the index depth is dynamic")
    axes = range(batch_rank, batch_rank + indices.pin.shape[-1])
    is_valid = 0 <= axes.start < axes.stop <= x.rank and batch_rank < indices.rank
    decline_unless(is_valid, "the indices do not match the input")
    return axes


def _pad_gather_nd(padder: Padder, op: ops.GatherND, x: PaddedTensor, indices: PaddedTensor) -> PaddedTensor:
    axes = _get_indexed_axes(x, indices, op.batch_dims)
    if axes == range(1):
        return gather_along_axis(padder, x, padder.reshape(indices.pin, indices.lengths[:-1]), 0)
    require_equal_lengths(tensor.lengths[: op.batch_dims] for tensor in (x, indices))
    lengths = *indices.lengths[:-1], *x.lengths[axes.stop :]
    return padder.add_padded(lengths, op, x.pin, _resolve_indices(padder, indices, x, axes))


def _get_element_axis(x: PaddedTensor, indices: PaddedTensor, axis: int) -> int:
    """Return the non-negative `axis`, along which alone `indices` may be longer than `x`."""
    require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
    axis = normalize_axis(axis, x.rank)
    others = (replace_axis(tensor.lengths, axis) for tensor in (indices, x))
    is_valid = indices.rank == x.rank and all(map(is_at_most, *others))
    decline_unless(is_valid, "the indices are not provably within the input's other axes")
    return axis


def _pad_gather_elements(
    padder: Padder, op: ops.GatherElements, x: PaddedTensor, indices: PaddedTensor
) -> PaddedTensor:
    axis = _get_element_axis(x, indices, op.axis)
    return padder.add_padded(indices.lengths, op, x.pin, _resolve_indices(padder, indices, x, [axis]))


def _pad_scatter_elements(
    padder: Padder, op: ops.ScatterElements, x: PaddedTensor, indices: PaddedTensor, updates: PaddedTensor
) -> PaddedTensor:
    axis = _get_element_axis(x, indices, op.axis)
    require_equal_lengths([indices.lengths, updates.lengths])
    if axis == 0 and isinstance(indices.pin.op, ops.Expand) and indices.lengths[1:] == x.lengths[1:]:
        # PyTorch scatters entire rows in this way.
        rows = indices.pin.layer.inputs[0]
        if rows.shape == (indices.pin.shape[0], *[1] * (x.rank - 1)):
            row_indices = padder.reshape(rows, [indices.lengths[0], 1])
            return _scatter(padder, ops.ScatterND(op.reduction), x, row_indices, updates, [0])
    return _scatter(padder, op, x, indices, updates, [axis])


def _pad_scatter_nd(
    padder: Padder, op: ops.ScatterND, x: PaddedTensor, indices: PaddedTensor, updates: PaddedTensor
) -> PaddedTensor:
    axes = _get_indexed_axes(x, indices, 0)
    require_equal_lengths([updates.lengths, (*indices.lengths[:-1], *x.lengths[axes.stop :])])
    return _scatter(padder, op, x, indices, updates, axes)


def _scatter(
    padder: Padder,
    op: ops.ScatterElements | ops.ScatterND,
    x: PaddedTensor,
    indices: PaddedTensor,
    updates: PaddedTensor,
    axes: Sequence[int],
) -> PaddedTensor:
    """The padding of `updates` goes to an additional last entry of `axes`, which is then removed."""
    extended = x.pin
    for axis in axes:
        length = padder.add_length(x.lengths[axis])
        extended = padder.add(PadAxis(axis, x.pin.shape[axis] + 1), extended, length)
    resolved = _resolve_indices(padder, indices, PaddedTensor(extended, x.lengths), axes, fill=-1)
    row_count = updates.lengths[0] if updates.rank else 1
    scattered = padder.add(op, extended, resolved, padder.hint_length(updates.pin, row_count))
    bounds = np.zeros(x.rank, INT64), np.array(x.pin.shape)
    return padder.add_padded(x.lengths, ops.Slice(), scattered, *bounds)


INDEXING_RULES: PaddingRules = {
    ops.NonZero: _pad_nonzero,
    ops.TopK: _pad_top_k,
    ops.Gather: _pad_gather,
    ops.GatherND: _pad_gather_nd,
    ops.GatherElements: _pad_gather_elements,
    ops.ScatterElements: _pad_scatter_elements,
    ops.ScatterND: _pad_scatter_nd,
}
