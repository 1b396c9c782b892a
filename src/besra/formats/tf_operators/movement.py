"""Data-movement operators, and those that compute shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.tf_operators.translation import TO_NCHW, TO_NHWC, TfBuilder, TfTensor, translates
from besra.graph import Composite, Operator, Pin
from besra.graph import operators as ops
from besra.graph.operators.checks import get_int_list, require_choice

_END = np.int64(2**62)
_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class StridedSlice(Composite):
    """NumPy-style indexing. Bit i of each mask applies to the i-th index."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    is_nchw: bool = False

    def expand(self, add: Any, x: Pin, begin: Pin, end: Pin, strides: Pin) -> Pin:
        bounds = [get_int_list(pin.tensor, "bounds") for pin in (begin, end, strides)]
        require(len(set(map(len, bounds))) == 1, "begin, end and strides must have the same length")
        count = len(bounds[0])
        ellipsis_rank = len(x.shape) - count + self.new_axis_mask.bit_count() + self.ellipsis_mask.bit_count()
        require(ellipsis_rank >= 0, f"{count} indices are too many for shape {list(x.shape)}")
        masks = self.new_axis_mask | self.ellipsis_mask
        is_valid = 0 <= masks < 1 << count and self.ellipsis_mask.bit_count() < 2
        require(is_valid, f"new_axis_mask or ellipsis_mask is invalid for {count} indices")
        require(not self.is_nchw or len(x.shape) == 4, f"a feature map cannot have shape {list(x.shape)}")
        slices, new_axes, shrunk_axes = [], list[int](), list[int]()
        axis = 0
        for index, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
            bit = 1 << index
            if self.ellipsis_mask & bit:
                axis += ellipsis_rank
                continue
            if self.new_axis_mask & bit:
                new_axes.append(axis + len(new_axes) - len(shrunk_axes))
                continue
            start = (0 if step > 0 else -1) if self.begin_mask & bit else start
            stop = np.sign(step) * _END if self.end_mask & bit else stop
            if self.shrink_axis_mask & bit:
                shrunk_axes.append(axis)
                stop = int(_END) if start == -1 else start + 1
                step = 1
            slices.append((start, stop, TO_NHWC[axis] if self.is_nchw else axis, step))
            axis += 1
        y = add(ops.Slice(), x, *np.array(slices).T) if slices else x
        y = add(ops.Squeeze(), y, np.array(shrunk_axes)) if shrunk_axes else y
        return add(ops.Unsqueeze(), y, np.array(new_axes)) if new_axes else y


@translates("StridedSlice")
def add_strided_slice(
    builder: TfBuilder,
    x: TfTensor,
    begin: TfTensor,
    end: TfTensor,
    strides: TfTensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> TfTensor:
    x = TfTensor(builder.to_nhwc(x)) if new_axis_mask or shrink_axis_mask else builder.check_unbatched(x)
    op = StridedSlice(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask, x.is_nchw)
    return x.with_pin(builder.add(op, x.pin, begin.pin, end.pin, strides.pin))


@translates("Slice")
def add_slice(builder: TfBuilder, x: TfTensor, begin: TfTensor, size: TfTensor) -> TfTensor:
    starts, sizes = builder.to_int64(begin), builder.to_int64(size)
    is_open_ended = builder.add_aux(ops.Equal(), sizes, np.int64(-1))
    ends = builder.add_aux(ops.Where(), is_open_ended, _END, builder.add_aux(ops.Add(), starts, sizes))
    axes = [np.array(TO_NHWC)] if builder.check_unbatched(x).is_nchw else []
    return x.with_pin(builder.add(ops.Slice(), x.pin, starts, ends, *axes))


@translates("ConcatV2")
def add_concat_v2(builder: TfBuilder, first: TfTensor, *rest: TfTensor) -> TfTensor:
    *parts, axis = first, *rest
    return add_concat(builder, *parts, axis=axis.get_int("axis"))


def add_concat(builder: TfBuilder, *parts: TfTensor, axis: int) -> TfTensor:
    if main := next((x for x in parts if x.is_nchw), None):
        return main.with_pin(builder.add(ops.Concat(main.map_axis(axis)), *map(builder.to_nchw, parts)))
    return TfTensor(builder.add(ops.Concat(axis), *(x.pin for x in parts)))


@translates("Split")
def add_split(builder: TfBuilder, axis: TfTensor, x: TfTensor, *, num_split: int) -> list[TfTensor]:
    op = ops.Split(x.map_axis(axis.get_int("axis")), num_split)
    return list(map(x.with_pin, builder.add(op, builder.check_unbatched(x).pin).layer.outputs))


@translates("SplitV")
def add_split_v(
    builder: TfBuilder, x: TfTensor, sizes: TfTensor, axis: TfTensor, *, num_split: int
) -> list[TfTensor]:
    pin_axis = x.map_axis(axis.get_int("axis"))
    declared = np.array(sizes.get_ints("sizes"))
    # A size of -1 takes the remainder.
    shape = builder.add_aux(ops.ShapeOf(), builder.check_unbatched(x).pin)
    length = builder.add_aux(ops.Gather(), shape, np.int64(pin_axis))
    remainder = builder.add_aux(ops.Sub(), length, declared.clip(0).sum())
    lengths = builder.add_aux(ops.Where(), declared < 0, remainder, declared)
    return list(map(x.with_pin, builder.add(ops.Split(pin_axis, num_split), x.pin, lengths).layer.outputs))


@translates("Pad", "PadV2")
def add_pad(builder: TfBuilder, x: TfTensor, paddings: TfTensor, fill: TfTensor | None = None) -> TfTensor:
    return _add_padding(builder, ops.Pad(), x, paddings, *([fill.pin] if fill else []))


@translates("MirrorPad")
def add_mirror_pad(builder: TfBuilder, x: TfTensor, paddings: TfTensor, *, mode: str) -> TfTensor:
    require_choice("mode", mode, ("REFLECT", "SYMMETRIC"))
    if mode == "REFLECT":
        return _add_padding(builder, ops.Pad("reflect"), x, paddings)
    width = max(paddings.get_ints("paddings"), default=0)
    require(width <= 1, f"SYMMETRIC padding supports a width of at most 1, got {width}; use REFLECT")
    return _add_padding(builder, ops.Pad("edge"), x, paddings)


def _add_padding(builder: TfBuilder, op: ops.Pad, x: TfTensor, paddings: TfTensor, *fill: Pin) -> TfTensor:
    pairs = builder.to_int64(paddings)
    if builder.check_unbatched(x).is_nchw:
        pairs = builder.add_aux(ops.Gather(), pairs, np.array(TO_NCHW))
    pads = builder.add_aux(ops.Reshape(), builder.add_aux(ops.Transpose((1, 0)), pairs), np.array([-1]))
    return x.with_pin(builder.add(op, x.pin, pads, *fill))


@translates("Transpose")
def add_transpose(builder: TfBuilder, x: TfTensor, perm: TfTensor) -> TfTensor:
    order = tuple(map(builder.check_unbatched(x).map_axis, perm.get_ints("permutation")))
    # Converters from ONNX wrap each convolution in a pair of these.
    if order in ((0, 1, 2, 3), TO_NHWC):
        return TfTensor(builder.add(ops.Identity(), x.pin), is_nchw=order == TO_NHWC)
    return TfTensor(builder.add(ops.Transpose(order), x.pin))


def add_shape_op(op: Operator, builder: TfBuilder, x: TfTensor, shape: TfTensor) -> TfTensor:
    """Add an operator whose second input has one integer for each axis in the file's layout."""
    return TfTensor(builder.add(op, builder.to_nhwc(x), builder.to_int64(shape)))


@translates("Flatten")
def add_flatten(builder: TfBuilder, x: TfTensor) -> TfTensor:
    return TfTensor(builder.add(ops.Flatten(), builder.to_nhwc(x)))


@translates("Squeeze")
def add_squeeze(builder: TfBuilder, x: TfTensor, *, squeeze_dims: Sequence[int] = ()) -> TfTensor:
    axes = [np.array(squeeze_dims, np.int64)] if len(squeeze_dims) else []
    return TfTensor(builder.add(ops.Squeeze(), builder.to_nhwc(x), *axes))


@translates("ExpandDims")
def add_expand_dims(builder: TfBuilder, x: TfTensor, axis: TfTensor) -> TfTensor:
    return TfTensor(builder.add(ops.Unsqueeze(), builder.to_nhwc(x), np.array(axis.get_ints("axis"))))


@translates("Pack")
def add_pack(builder: TfBuilder, *parts: TfTensor, axis: int = 0) -> TfTensor:
    expanded = [builder.add_aux(ops.Unsqueeze(), builder.to_nhwc(x), np.array([axis])) for x in parts]
    return TfTensor(builder.add(ops.Concat(axis), *expanded))


@translates("Unpack")
def add_unpack(builder: TfBuilder, x: TfTensor, *, num: int, axis: int = 0) -> list[TfTensor]:
    parts = builder.add(ops.Split(axis, num), builder.to_nhwc(x)).layer.outputs
    return [TfTensor(builder.add_aux(ops.Squeeze(), part, np.array([axis]))) for part in parts]


@translates("Gather", "GatherV2")
def add_gather(
    builder: TfBuilder, x: TfTensor, indices: TfTensor, axis: TfTensor | None = None, *, batch_dims: int = 0
) -> TfTensor:
    require(not batch_dims, f"batch_dims={batch_dims} is unsupported; export without post-processing")
    op = ops.Gather(axis.get_int("axis") if axis else 0)
    return TfTensor(builder.add(op, builder.to_nhwc(x), builder.to_int64(indices)))


@translates("Fill")
def add_fill(builder: TfBuilder, shape: TfTensor, value: TfTensor) -> TfTensor:
    return add_shape_op(ops.Expand(), builder, value, shape)


@translates("Range")
def add_range(builder: TfBuilder, start: TfTensor, limit: TfTensor, delta: TfTensor) -> TfTensor:
    return TfTensor(builder.add(ops.Range(), start.pin, limit.pin, delta.pin))


@translates("Shape")
def add_shape(builder: TfBuilder, x: TfTensor, *, out_type: np.dtype[Any] = _INT32) -> TfTensor:
    return TfTensor(builder.add(ops.Cast(out_type), builder.add_aux(ops.ShapeOf(), builder.to_nhwc(x))))


@translates("Rank")
def add_rank(builder: TfBuilder, x: TfTensor) -> TfTensor:
    count = builder.add_aux(ops.ShapeOf(), builder.add_aux(ops.ShapeOf(), x.pin))
    return TfTensor(builder.add(ops.Cast(_INT32), builder.add_aux(ops.Squeeze(), count)))


def _add_block_op(
    op_class: Callable[[int], Operator],
    builder: TfBuilder,
    x: TfTensor,
    *,
    block_size: int,
    data_format: str = "NHWC",
) -> TfTensor:
    return builder.add_nchw(op_class(block_size), x)


translates("BroadcastTo")(partial(add_shape_op, ops.Expand()))
translates("Reshape")(partial(add_shape_op, ops.Reshape()))
translates("Tile")(partial(add_shape_op, ops.Tile()))
translates("DepthToSpace")(partial(_add_block_op, ops.DepthToSpace))
translates("SpaceToDepth")(partial(_add_block_op, ops.SpaceToDepth))
