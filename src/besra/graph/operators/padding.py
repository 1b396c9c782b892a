"""Operators on padded tensors, in which an axis has a static capacity and a run-time length.

`besra.graph.padding` introduces them. A length or count is an int64 scalar. The entries of an axis after its
length are padding, and hold arbitrary values; the references write zeros there.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import require
from besra.graph.operator import Array, Operator, Shape, TensorInfo
from besra.graph.operators.checks import replace_length
from besra.graph.operators.indexing import INT64, require_in_bounds
from besra.graph.operators.nms import COUNT_TENSOR


def _take_prefix(x: Array, axis: int, length: Array) -> Array:
    return x[(slice(None),) * axis + (slice(max(0, length.item())),)]


def _pad_to_shape(x: Array, shape: Shape, fill: Array | float = 0) -> Array:
    padded, overlap = np.full(shape, fill, x.dtype), tuple(map(slice, np.minimum(x.shape, shape)))
    padded[overlap] = x[overlap]
    return padded


@dataclass(frozen=True)
class PadToShape(Operator):
    """Pads or crops the end of each axis, so that static layers can follow a data-dependent shape."""

    shape: Shape
    dtype: np.dtype[Any]
    fill: float = 0

    accepts_dynamic_axis = True

    @property
    def declared_outputs(self) -> tuple[TensorInfo, ...]:
        return (TensorInfo(self.shape, self.dtype),)

    def infer_shapes(self, x: TensorInfo) -> tuple[TensorInfo, ...]:
        is_valid = (len(x.shape), x.dtype) == (len(self.shape), self.dtype)
        require(is_valid, f"cannot pad {x.dtype} {list(x.shape)} to {self.dtype} {list(self.shape)}")
        return self.declared_outputs

    def run_reference(self, x: Array) -> Array:
        return _pad_to_shape(x, self.shape, self.fill)


@dataclass(frozen=True)
class PadAxis(Operator):
    """Keeps the first `length` entries of `axis`, and pads it to `capacity` with `fill`, or arbitrarily."""

    axis: int
    capacity: int

    accepts_dynamic_axis = True

    def infer_shapes(self, x: TensorInfo, length: TensorInfo, fill: TensorInfo | None = None) -> TensorInfo:
        return TensorInfo(replace_length(x.shape, self.axis, self.capacity), x.dtype)

    def run_reference(self, x: Array, length: Array, fill: Array | None = None) -> Array:
        shape = replace_length(x.shape, self.axis, self.capacity)
        return _pad_to_shape(_take_prefix(x, self.axis, length), shape, 0 if fill is None else fill)


@dataclass(frozen=True)
class UnpadAxis(Operator):
    """The inverse of `PadAxis`: makes `axis` the tensor's dynamic axis, with the int32 length `count`."""

    axis: int

    output_count = 2

    def infer_shapes(self, x: TensorInfo, count: TensorInfo) -> tuple[TensorInfo, ...]:
        return TensorInfo(x.shape, x.dtype, dynamic_axis=self.axis), COUNT_TENSOR

    def run_reference(self, x: Array, count: Array) -> tuple[Array, ...]:
        return _take_prefix(x, self.axis, count), count


@dataclass(frozen=True)
class HintLength(Operator):
    """An identity. Its consumer may skip the work for the entries of `axis` after `length`."""

    axis: int = 0

    def infer_shapes(self, x: TensorInfo, length: TensorInfo) -> TensorInfo:
        return TensorInfo(x.shape, x.dtype)

    def run_reference(self, x: Array, length: Array) -> Array:
        return x


class ForgetShape(Operator):
    """An identity whose output has no static shape, so that the layers after it are not compiled."""

    def infer_shapes(self, x: TensorInfo) -> tuple[()]:
        return ()

    def run_reference(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class ConcatPadded(Operator):
    """Concatenates without the padding. The inputs are n tensors, then the stop of each in the result."""

    axis: int
    capacity: int

    def infer_shapes(self, *inputs: TensorInfo) -> TensorInfo:
        return TensorInfo(replace_length(inputs[0].shape, self.axis, self.capacity), inputs[0].dtype)

    def run_reference(self, *inputs: Array) -> Array:
        lengths = np.diff([0, *inputs[len(inputs) // 2 :]])
        parts = [_take_prefix(x, self.axis, length) for x, length in zip(inputs, lengths, strict=False)]
        shape = replace_length(inputs[0].shape, self.axis, self.capacity)
        return _pad_to_shape(np.concatenate(parts, self.axis), shape)


@dataclass(frozen=True)
class GatherPadded(Operator):
    """`Gather` with the first `count` of a list of `indices`, along an axis that has `length` entries."""

    axis: int

    def infer_shapes(
        self, x: TensorInfo, length: TensorInfo, indices: TensorInfo, count: TensorInfo
    ) -> TensorInfo:
        return TensorInfo(replace_length(x.shape, self.axis, indices.size), x.dtype)

    def run_reference(self, x: Array, length: Array, indices: Array, count: Array) -> Array:
        valid = _take_prefix(x, self.axis, length)
        selected = require_in_bounds(_take_prefix(indices, 0, count), valid.shape, self.axis)
        shape = replace_length(x.shape, self.axis, indices.size)
        return _pad_to_shape(valid.take(selected, self.axis), shape)


class FindNonZero(Operator):
    """The flat indices of the true elements of a boolean tensor, in ascending order, and their count."""

    output_count = 2

    def infer_shapes(self, mask: TensorInfo) -> tuple[TensorInfo, ...]:
        return TensorInfo((mask.size,), INT64), TensorInfo((), INT64)

    def run_reference(self, mask: Array) -> tuple[Array, ...]:
        indices = np.flatnonzero(mask).astype(INT64)
        return _pad_to_shape(indices, (mask.size,)), np.array(len(indices), INT64)


@dataclass(frozen=True)
class UnravelIndices(Operator):
    """Converts the first `count` flat indices into `shape` to coordinates, as [axis, index]."""

    shape: Shape

    def infer_shapes(self, indices: TensorInfo, count: TensorInfo) -> TensorInfo:
        return TensorInfo((len(self.shape), indices.size), INT64)

    def run_reference(self, indices: Array, count: Array) -> Array:
        coordinates = np.array(np.unravel_index(_take_prefix(indices, 0, count), self.shape), INT64)
        return _pad_to_shape(coordinates, (len(self.shape), indices.size))


@dataclass(frozen=True)
class CheckLength(Operator):
    """Returns `limit`, and raises an error unless `length` is in [0, limit]."""

    parameter: str

    @property
    def message(self) -> str:
        """A format string for the invalid length."""
        return f"{self.parameter} is {{}}, which is negative or exceeds the length of the axis"

    def infer_shapes(self, length: TensorInfo, limit: TensorInfo) -> TensorInfo:
        return TensorInfo((), INT64)

    def run_reference(self, length: Array, limit: Array) -> Array:
        require(0 <= length <= limit, self.message.format(length))
        return limit


class WidenFloats(Operator):
    """Casts finite float32 values to float64, also on a device that has no float64 arithmetic."""

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        return TensorInfo(x.shape, np.dtype(np.float64))

    def run_reference(self, x: Array) -> Array:
        return x.astype(np.float64)
