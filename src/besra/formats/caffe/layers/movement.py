"""Data-movement layers, which do no arithmetic."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from besra.errors import require
from besra.formats.caffe.caffemodel import PartialShape
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, PendingOp, translates
from besra.graph import operators as ops
from besra.graph.operators.checks import MAX_LENGTH


@translates("Split")
def translate_split(layer: CaffeLayer, x: Blob) -> list[Blob]:
    return [x.apply(ops.Identity())] * layer.top_count


@translates("Silence")
def translate_silence(_: CaffeLayer, *_bottoms: Blob) -> list[Blob]:
    return []


@translates("Concat", concat_param={"axis": 1, "concat_dim": int})
def translate_concat(layer: CaffeLayer, first: Blob, *rest: Blob) -> Blob:
    axis = first.resolve_axis(layer.param.axis if layer.param.concat_dim is None else layer.param.concat_dim)
    lengths = [x.dims[x.resolve_axis(axis)] for x in (first, *rest)]
    total = sum(filter(None, lengths)) if all(lengths) else None
    return first.apply(ops.Concat(axis), *rest, dims=replace_dim(first, axis, total))


@translates("Slice", slice_param={"axis": 1, "slice_dim": int, "slice_point": [int]})
def translate_slice(layer: CaffeLayer, x: Blob) -> list[Blob]:
    param, parts = layer.param, layer.top_count
    axis = x.resolve_axis(param.axis if param.slice_dim is None else param.slice_dim)
    length, points = x.dims[axis], list(param.slice_point)
    if not points:
        require(parts and (length or 0) % parts == 0, f"axis {axis} must divide evenly among {parts} tops")
        pending = PendingOp(ops.Split(axis, parts), [x])
        dims = replace_dim(x, axis, length and length // parts)
        return [Blob(pending, dims, index) for index in range(parts)]
    require(len(points) == parts - 1, f"{parts} tops need {parts - 1} slice_point values, got {len(points)}")
    tops = []
    for start, end in pairwise([0, *points, length or MAX_LENGTH]):
        require(start < end, f"slice_point {points} must be increasing and within axis {axis}")
        dims = replace_dim(x, axis, None if end == MAX_LENGTH else end - start)
        tops.append(x.apply(ops.Slice(), *np.array([[start], [end], [axis]], np.int64), dims=dims))
    return tops


def replace_dim(x: Blob, axis: int, length: int | None) -> PartialShape:
    return (*x.dims[:axis], length, *x.dims[axis + 1 :])


@translates("Tile", tile_param={"axis": 1, "tiles": 0})
def translate_tile(layer: CaffeLayer, x: Blob) -> Blob:
    axis, count = x.resolve_axis(layer.param.axis), layer.param.tiles
    layer.require_positive("tiles")
    repeats = np.where(np.arange(x.rank) == axis, count, 1)
    length = x.dims[axis]
    return x.apply(ops.Tile(), repeats, dims=replace_dim(x, axis, length and length * count))


@translates("ShuffleChannel", shuffle_channel_param={"group": 1})
def translate_shuffle_channel(layer: CaffeLayer, x: Blob) -> Blob:
    return x.apply(ops.ChannelShuffle(layer.param.group))


@translates("Permute", permute_param={"order": [int]})
def translate_permute(layer: CaffeLayer, x: Blob) -> Blob:
    leading = [x.resolve_axis(axis) for axis in layer.param.order]
    require(len(set(leading)) == len(leading), f"order {leading} lists an axis twice")
    order = (*leading, *(axis for axis in range(x.rank) if axis not in leading))
    return x.apply(ops.Transpose(order), dims=tuple(x.dims[axis] for axis in order))


@translates("Flatten", flatten_param={"axis": 1, "end_axis": -1})
def translate_flatten(layer: CaffeLayer, x: Blob) -> Blob:
    start, last = x.resolve_axis(layer.param.axis), x.resolve_axis(layer.param.end_axis)
    require(start <= last, f"end_axis {last} must not precede axis {start}")
    return flatten_axes(x, start, last + 1)


@translates("Reshape", reshape_param={"shape": {"dim": [int]}, "axis": 0, "num_axes": -1})
def translate_reshape(layer: CaffeLayer, x: Blob) -> Blob:
    param, lengths = layer.param, list(layer.param.shape.dim)
    # Here, axis -1 is the position after the last axis.
    start, end = get_axis_range(x, param.axis + x.rank + 1 if param.axis < 0 else param.axis, param.num_axes)
    require(
        min(lengths, default=0) >= -1 and lengths.count(-1) <= 1 and 0 not in lengths[x.rank - start :],
        f"shape {lengths} may hold sizes, at most one -1, and 0 only for an axis of the bottom",
    )
    # Converters hard-code the declared batch size where they mean any batch size.
    if start == 0 < end and lengths and lengths[0] == x.dims[0]:
        lengths[0] = 0
    return reshape_axes(x, start, end, lengths)


def get_axis_range(x: Blob, axis: int, count: int) -> tuple[int, int]:
    """Return the start and end of `count` axes from `axis`. A `count` of -1 means all remaining axes."""
    start = axis if axis == x.rank else x.resolve_axis(axis)
    end = x.rank if count == -1 else start + count
    require(start <= end <= x.rank, f"cannot take {count} axes from axis {axis} of a {x.rank}-D bottom")
    return start, end


def flatten_axes(x: Blob, start: int, end: int) -> Blob:
    merged = x.dims[start:end]
    length = math.prod(filter(None, merged)) if all(merged) else None
    return Blob(reshape_axes(x, start, end, [-1]).source, (*x.dims[:start], length, *x.dims[end:]))


def reshape_axes(x: Blob, start: int, end: int, lengths: Sequence[int]) -> Blob:
    """Replace the axes [start, end) with `lengths`, in which 0 copies a dimension and -1 is inferred."""
    prefix = np.array([0] * start + list(lengths), np.int64)
    shape = PendingOp(ops.Concat(0), [prefix, PendingOp(ops.ShapeOf(end), [x])]) if end < x.rank else prefix
    dims = (x.dims[axis] if n == 0 else None if n == -1 else n for axis, n in enumerate(prefix.tolist()))
    return x.apply(ops.Reshape(), shape, dims=(*dims, *x.dims[end:]))
