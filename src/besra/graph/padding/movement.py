"""Padding rules for the operators that move data to static locations."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from besra.graph import operators as ops
from besra.graph.operators.checks import get_int_list, normalize_axis, require_same_dtype
from besra.graph.operators.padding import ConcatPadded, PadAxis, PadToShape
from besra.graph.padding.context import (
    PaddedTensor,
    Padder,
    PaddingRules,
    broadcast_lengths,
    replace_axis,
    require_equal_lengths,
)
from besra.graph.padding.indexing import gather_along_axis
from besra.graph.padding.lengths import Length, divide_exactly, get_upper_bound
from besra.graph.padding.shapes import create_range, get_axes
from besra.graph.rewrite import RuleDeclined, decline_unless


def _pad_transpose(padder: Padder, op: ops.Transpose, x: PaddedTensor) -> PaddedTensor:
    pin = padder.add(op, x.pin)
    return PaddedTensor(pin, tuple(x.lengths[axis] for axis in op.perm or range(x.rank)[::-1]))


def _pad_squeeze(
    padder: Padder, op: ops.Squeeze, x: PaddedTensor, axes: PaddedTensor | None = None
) -> PaddedTensor:
    if not axes:
        raise RuleDeclined("without axes, the rank depends on whether a length is 1")
    removed = get_axes(axes, x.rank)
    decline_unless(all(x.lengths[axis] == 1 for axis in removed), "an axis may not have length 1")
    return padder.add_padded(
        [n for axis, n in enumerate(x.lengths) if axis not in removed], op, x.pin, axes.pin
    )


def _pad_unsqueeze(padder: Padder, op: ops.Unsqueeze, x: PaddedTensor, axes: PaddedTensor) -> PaddedTensor:
    lengths = list(x.lengths)
    for axis in sorted(get_axes(axes, x.rank + axes.pin.tensor.size)):
        lengths.insert(axis, 1)
    return padder.add_padded(lengths, op, x.pin, axes.pin)


def _pad_flatten(padder: Padder, op: ops.Flatten, x: PaddedTensor) -> PaddedTensor:
    axis = op.axis if op.axis == x.rank else normalize_axis(op.axis, x.rank)
    return _reshape(padder, x, [padder.multiply_all(part) for part in (x.lengths[:axis], x.lengths[axis:])])


def _pad_reshape(padder: Padder, op: ops.Reshape, x: PaddedTensor, shape: PaddedTensor) -> PaddedTensor:
    lengths = padder.get_element_list(shape)
    if not op.allowzero:
        decline_unless(0 not in lengths[x.rank :], "the shape copies an axis that the input lacks")
        lengths = [length or x.lengths[axis] for axis, length in enumerate(lengths)]
    if -1 in lengths:
        size, known = (padder.multiply_all(part) for part in (x.lengths, lengths))
        if (quotient := divide_exactly(size, known * -1)) is None:
            raise RuleDeclined("the length that -1 stands for is not provably an integer")
        lengths[lengths.index(-1)] = quotient
    return _reshape(padder, x, lengths)


def _reshape(padder: Padder, x: PaddedTensor, lengths: Sequence[Length]) -> PaddedTensor:
    """A reshape keeps the padding in place if it does not change the runs of valid elements."""
    match _group_axes(x.lengths), _group_axes(lengths):
        case source, target if source == target:
            return padder.reshape(x.pin, lengths)
        case [int(run_count), run], [int(outer_size), _] if outer_size and run_count % outer_size == 0:
            runs = padder.reshape(x.pin, [outer_size, run_count // outer_size, run]).pin
            parts = padder.add(ops.Split(1, runs.shape[1]), runs).layer.outputs
            merged = concatenate(padder, [PaddedTensor(pin, (outer_size, 1, run)) for pin in parts], 2)
            if _group_axes(merged.lengths) == _group_axes(lengths):
                return padder.reshape(merged.pin, lengths)
    raise RuleDeclined("the reshape splits a dynamic axis, or its size is not provably unchanged")


def _group_axes(lengths: Sequence[Length]) -> list[Length]:
    """Return the size before the first dynamic axis, and the size from each dynamic axis to the next."""
    sizes: list[Length] = [1]
    for length in lengths:
        sizes.append(sizes.pop() * length if isinstance(length, int) else length)
    return sizes


def _pad_expand(padder: Padder, op: ops.Expand, x: PaddedTensor, shape: PaddedTensor) -> PaddedTensor:
    return padder.expand(x.pin, broadcast_lengths(x.lengths, tuple(padder.get_element_list(shape))))


def _pad_tile(padder: Padder, op: ops.Tile, x: PaddedTensor, repeats: PaddedTensor) -> PaddedTensor:
    counts = padder.get_element_list(repeats)
    decline_unless(len(counts) == x.rank, "repeats must have one count for each axis")
    pairs = list(zip(counts, x.lengths, strict=True))
    spread = padder.reshape(x.pin, [n for length in x.lengths for n in (1, length)])
    tiled = padder.expand(spread.pin, [n for pair in pairs for n in pair])
    return _reshape(padder, tiled, [padder.multiply(*pair) for pair in pairs])


def _pad_concat(padder: Padder, op: ops.Concat, *parts: PaddedTensor) -> PaddedTensor:
    return concatenate(padder, parts, normalize_axis(op.axis, parts[0].rank))


def concatenate(padder: Padder, parts: Sequence[PaddedTensor], axis: int) -> PaddedTensor:
    require_same_dtype(*(x.pin.tensor for x in parts))
    require_equal_lengths((x.rank, *replace_axis(x.lengths, axis)) for x in parts)
    parts = [x for x in parts if x.lengths[axis] != 0] or parts[:1]
    stops: list[Length] = list(accumulate(x.lengths[axis] for x in parts))
    lengths, pins = replace_axis(parts[0].lengths, axis, stops[-1]), [x.pin for x in parts]
    if len(parts) == 1:
        return parts[0]
    if all(axis not in x.dynamic_axes for x in parts[:-1]):
        return padder.add_padded(lengths, ops.Concat(axis), *pins)
    op = ConcatPadded(axis, get_upper_bound(stops[-1]))
    return padder.add_padded(lengths, op, *pins, *map(padder.add_length, stops))


def _pad_slice(
    padder: Padder,
    op: ops.Slice,
    x: PaddedTensor,
    starts: PaddedTensor,
    ends: PaddedTensor,
    axes: PaddedTensor | None = None,
    steps: PaddedTensor | None = None,
) -> PaddedTensor:
    first, last = padder.get_element_list(starts), padder.get_element_list(ends)
    sliced = get_axes(axes, x.rank) if axes else list(range(x.rank))[: len(first)]
    strides = get_int_list(steps.pin.tensor, "steps") if steps else [1] * len(first)
    is_valid = len(first) == len(last) == len(sliced) == len(set(sliced)) == len(strides) and all(strides)
    decline_unless(is_valid, "the bounds are invalid")
    for axis, start, end, step in zip(sliced, first, last, strides, strict=True):
        length, is_reversed = x.lengths[axis], int(step < 0)
        start, end = (_wrap_negative(padder, index, length) for index in (start, end))
        start, end = padder.maximum(start, 0), padder.maximum(end, -is_reversed)
        if is_reversed:
            start = padder.minimum(start, length - 1)
        count = padder.count_steps((end if is_reversed else padder.minimum(end, length)) - start, step)
        x = _take_range(padder, x, axis, start, padder.minimum(count, x.pin.shape[axis]), step)
    return x


def _wrap_negative(padder: Padder, index: Length, length: Length) -> Length:
    # Exporters write an open end as the limit of int64, at which arithmetic would overflow.
    limit = get_upper_bound(length) + 1
    index = padder.maximum(padder.minimum(index, limit), -limit)
    return padder.select(padder.is_less(index, 0), index + length, index)


def _take_range(
    padder: Padder, x: PaddedTensor, axis: int, start: Length, count: Length, step: int = 1
) -> PaddedTensor:
    """Return `count` entries of `axis` from `start`, all of which must be valid."""
    capacity = get_upper_bound(count)
    if isinstance(start, int) and capacity <= len(range(x.pin.shape[axis])[start::step]) and step > 0:
        bounds = np.array([[start], [start + max(0, (capacity - 1) * step + 1)], [axis], [step]])
        return padder.add_padded(replace_axis(x.lengths, axis, count), ops.Slice(), x.pin, *bounds)
    return gather_along_axis(padder, x, create_range(padder, start, count, step), axis)


def _pad_split(
    padder: Padder, op: ops.Split, x: PaddedTensor, sizes: PaddedTensor | None = None
) -> list[PaddedTensor]:
    axis = normalize_axis(op.axis, x.rank)
    if axis not in x.dynamic_axes and not (sizes and sizes.pin.value is None):
        pins = padder.add(op, x.pin, sizes and sizes.pin).layer.outputs
        return [PaddedTensor(pin, replace_axis(x.lengths, axis, pin.shape[axis])) for pin in pins]
    counts = padder.get_element_list(sizes) if sizes else []
    starts: list[Length] = [0, *accumulate(counts)]
    is_valid = len(counts) == op.parts and starts[-1] == x.lengths[axis]
    decline_unless(is_valid, "the sizes do not provably add up to the length of the axis")
    return [_take_range(padder, x, axis, start, stop - start) for start, stop in pairwise(starts)]


def _pad_pad(
    padder: Padder,
    op: ops.Pad,
    x: PaddedTensor,
    pads: PaddedTensor,
    value: PaddedTensor | None = None,
    axes: PaddedTensor | None = None,
) -> PaddedTensor:
    padded, widths = get_axes(axes, x.rank) if axes else range(x.rank), padder.get_element_list(pads)
    decline_unless(len(widths) == 2 * len(padded), "pads must have two numbers for each axis")
    sides = [side for side in zip(padded, widths, widths[len(padded) :], strict=False) if side[1:] != (0, 0)]
    if pads.pin.value is not None and not any(axis in x.dynamic_axes for axis, _, _ in sides):
        pin = padder.add(op, x.pin, pads.pin, value and value.pin, axes and axes.pin)
        return PaddedTensor(
            pin, tuple(n if i in x.dynamic_axes else pin.shape[i] for i, n in enumerate(x.lengths))
        )
    decline_unless(op.mode == "constant", "a dynamic axis supports only the mode 'constant'")
    fill = padder.reshape(value.pin, []).pin if value else np.zeros((), x.dtype)
    for axis, before, after in sides:
        first, last = (padder.expand(fill, replace_axis(x.lengths, axis, n)) for n in (before, after))
        x = concatenate(padder, [first, x, last], axis)
    return x


def _pad_to_shape(padder: Padder, op: PadToShape, x: PaddedTensor) -> PaddedTensor:
    op.infer_shapes(x.pin.tensor)
    pin, fill = x.pin, np.array(op.fill, op.dtype)
    if not pin.tensor.size:
        return padder.expand(fill, op.shape)
    for axis, (length, capacity) in enumerate(zip(x.lengths, op.shape, strict=True)):
        if length != capacity:
            pin = padder.add(PadAxis(axis, capacity), pin, padder.add_length(length), fill)
    return PaddedTensor.from_static(pin)


MOVEMENT_RULES: PaddingRules = {
    ops.Transpose: _pad_transpose,
    ops.Squeeze: _pad_squeeze,
    ops.Unsqueeze: _pad_unsqueeze,
    ops.Flatten: _pad_flatten,
    ops.Reshape: _pad_reshape,
    ops.Expand: _pad_expand,
    ops.Tile: _pad_tile,
    ops.Concat: _pad_concat,
    ops.Slice: _pad_slice,
    ops.Split: _pad_split,
    ops.Pad: _pad_pad,
    PadToShape: _pad_to_shape,
}
