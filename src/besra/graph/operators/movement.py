"""Data movement operators, which copy elements and do no arithmetic.

Their references accept any type. Applied to an array of indices, they return each element's source index:

>>> ChannelShuffle(2).run_reference(np.arange(6).reshape(1, 6, 1, 1)).ravel().tolist()
[0, 3, 1, 4, 2, 5]
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

from besra.errors import require
from besra.graph.operator import Array, Operator, Shape, TensorInfo
from besra.graph.operators import checks
from besra.graph.operators.indexing import require_in_bounds

DEPTH_TO_SPACE_MODES = ("DCR", "CRD")


class Movement(Operator):
    """Every output element is a copy of an element of the first input (for `Concat`, of any input)."""


class Reshaping(Movement):
    """A movement that preserves the element order, so that only the shape changes."""


@dataclass(frozen=True)
class Reshape(Reshaping):
    """In `shape`, -1 is inferred from the size, and 0 copies the input's length unless `allowzero`."""

    allowzero: bool = False

    def infer_shapes(self, x: TensorInfo, shape: TensorInfo) -> TensorInfo:
        return TensorInfo(self._get_output_shape(x.shape, checks.get_constant_ints(shape, "shape")), x.dtype)

    def run_reference(self, x: Array, shape: Array) -> Array:
        return x.reshape(self._get_output_shape(x.shape, shape))

    def _get_output_shape(self, x_shape: Shape, shape: Array) -> Shape:
        lengths, size = checks.to_ints(shape), math.prod(x_shape)
        mismatch = f"{list(x_shape)} cannot be reshaped to {lengths}"
        if not self.allowzero:
            if 0 in lengths[len(x_shape) :]:
                raise checks.make_mismatch_error(mismatch)
            lengths = [length or x_shape[axis] for axis, length in enumerate(lengths)]
        if lengths.count(-1) == 1 and 0 not in lengths:
            lengths[lengths.index(-1)] = size // -math.prod(lengths)
        if math.prod(lengths) != size:
            raise checks.make_mismatch_error(mismatch)
        return checks.validate_shape(lengths)


@dataclass(frozen=True)
class Flatten(Reshaping):
    """Reshapes to a matrix, whose rows combine the axes before `axis`."""

    axis: int = 1

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        if self.axis != len(x.shape):
            checks.normalize_axis(self.axis, len(x.shape))
        return TensorInfo(self._get_output_shape(x.shape), x.dtype)

    def run_reference(self, x: Array) -> Array:
        return x.reshape(self._get_output_shape(x.shape))

    def _get_output_shape(self, x_shape: Shape) -> Shape:
        return math.prod(x_shape[: self.axis]), math.prod(x_shape[self.axis :])


class Squeeze(Reshaping):
    """Removes the listed axes, or every axis of length 1."""

    def infer_shapes(self, x: TensorInfo, axes: TensorInfo | None = None) -> TensorInfo:
        if axes is None:
            return TensorInfo(tuple(length for length in x.shape if length != 1), x.dtype)
        removed = checks.normalize_axes(checks.get_int_list(axes, "axes"), len(x.shape))
        require(
            all(x.shape[axis] == 1 for axis in removed),
            f"axes {list(removed)} of {list(x.shape)} must have length 1",
        )
        return TensorInfo(tuple(n for axis, n in enumerate(x.shape) if axis not in removed), x.dtype)

    def run_reference(self, x: Array, axes: Array | None = None) -> Array:
        return np.squeeze(x, None if axes is None else tuple(checks.to_ints(axes)))


class Unsqueeze(Reshaping):
    """Inserts axes of length 1 at the listed indices of the output shape."""

    def infer_shapes(self, x: TensorInfo, axes: TensorInfo) -> TensorInfo:
        shape = list(x.shape)
        for axis in sorted(checks.normalize_axes(checks.get_int_list(axes, "axes"), len(shape) + axes.size)):
            shape.insert(axis, 1)
        return TensorInfo(checks.validate_shape(shape), x.dtype)

    def run_reference(self, x: Array, axes: Array) -> Array:
        return np.expand_dims(x, checks.to_ints(axes))


@dataclass(frozen=True)
class Transpose(Movement):
    perm: tuple[int, ...] | None = None
    """The input axis for each output axis. None reverses the axes."""

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        axes = list(range(len(x.shape)))
        perm = axes[::-1] if self.perm is None else list(self.perm)
        require(sorted(perm) == axes, f"perm {perm} is not a permutation of the axes of {list(x.shape)}")
        return TensorInfo(tuple(x.shape[axis] for axis in perm), x.dtype)

    def run_reference(self, x: Array) -> Array:
        return x.transpose(self.perm)


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer_shapes(self, *xs: TensorInfo) -> TensorInfo:
        require(xs, "at least one input is required")
        checks.require_same_dtype(*xs)
        axis = checks.normalize_axis(self.axis, len(xs[0].shape))
        if len({(len(x.shape), checks.replace_length(x.shape, axis, 0)) for x in xs}) > 1:
            shapes = [list(x.shape) for x in xs]
            raise checks.make_mismatch_error(f"shapes {shapes} may differ only along axis {axis}")
        length = sum(x.shape[axis] for x in xs)
        return TensorInfo(checks.replace_length(xs[0].shape, axis, length), xs[0].dtype)

    def run_reference(self, *xs: Array) -> Array:
        return np.concatenate(xs, self.axis)


@dataclass(frozen=True)
class Split(Movement):
    """Without `sizes` the parts are equal, except that the last may be shorter."""

    axis: int
    parts: int

    @property
    def output_count(self) -> int:
        return self.parts

    def infer_shapes(self, x: TensorInfo, sizes: TensorInfo | None = None) -> tuple[TensorInfo, ...]:
        require(self.parts > 0, f"parts must be positive, not {self.parts}")
        axis = checks.normalize_axis(self.axis, len(x.shape))
        constant_sizes = checks.get_constant_ints(sizes, "sizes") if sizes else None
        lengths = self._get_lengths(x.shape[axis], constant_sizes)
        require(
            len(lengths) == self.parts and min(lengths) >= 0 and sum(lengths) == x.shape[axis],
            f"axis {axis} of {list(x.shape)} cannot be split into {self.parts} parts of {lengths}",
        )
        return tuple(TensorInfo(checks.replace_length(x.shape, axis, length), x.dtype) for length in lengths)

    def run_reference(self, x: Array, sizes: Array | None = None) -> tuple[Array, ...]:
        boundaries = accumulate(self._get_lengths(x.shape[self.axis], sizes)[:-1])
        return tuple(np.split(x, list(boundaries), self.axis))

    def _get_lengths(self, total: int, sizes: Array | None) -> list[int]:
        if sizes is not None:
            return checks.to_ints(sizes)
        leading = [math.ceil(total / self.parts)] * (self.parts - 1)
        return [*leading, total - sum(leading)]


class Slice(Movement):
    def get_slices(
        self, shape: Shape, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
    ) -> tuple[slice, ...]:
        """Return a slice for every axis, with an explicit start and step. A stop of -1 becomes None."""
        count = starts.size
        sliced = checks.normalize_axes(range(count) if axes is None else checks.to_ints(axes), len(shape))
        strides = [1] * count if steps is None else checks.to_ints(steps)
        require(count == ends.size == len(sliced) == len(strides), "the bound lists differ in length")
        require(all(strides), f"steps cannot be 0, but are {strides}")
        slices = [slice(0, length, 1) for length in shape]
        for axis, start, end, step in zip(sliced, *map(checks.to_ints, (starts, ends)), strides, strict=True):
            slices[axis] = _clamp_slice(start, end, step, shape[axis])
        return tuple(slices)

    def infer_shapes(
        self,
        x: TensorInfo,
        starts: TensorInfo,
        ends: TensorInfo,
        axes: TensorInfo | None = None,
        steps: TensorInfo | None = None,
    ) -> TensorInfo | tuple[()]:
        constant_axes = checks.get_constant_ints(axes, "axes") if axes else None
        constant_steps = checks.get_constant_ints(steps, "steps") if steps else None
        if starts.value is None or ends.value is None:
            return ()
        bounds = checks.get_constant_ints(starts, "starts"), checks.get_constant_ints(ends, "ends")
        slices = self.get_slices(x.shape, *bounds, constant_axes, constant_steps)
        return TensorInfo(tuple(len(range(n)[s]) for n, s in zip(x.shape, slices, strict=True)), x.dtype)

    def run_reference(
        self, x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
    ) -> Array:
        return x[self.get_slices(x.shape, starts, ends, axes, steps)]


def _clamp_slice(start: int, end: int, step: int, length: int) -> slice:
    # Unlike Python, ONNX clamps a start before the axis to index 0 even if the step is negative.
    indices = range(length)[max(start, -length) : end : step]
    if len(indices) <= 1:
        first = indices[0] if indices else 0
        return slice(first, first + len(indices), 1)
    return slice(indices.start, None if indices.stop < 0 else indices.stop, step)


@dataclass(frozen=True)
class Gather(Movement):
    """The shape of `indices` replaces `axis`. A negative index counts from the end."""

    axis: int = 0

    def infer_shapes(self, x: TensorInfo, indices: TensorInfo) -> TensorInfo:
        require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
        axis = checks.normalize_axis(self.axis, len(x.shape))
        if indices.value is not None:
            require_in_bounds(indices.value, x.shape, self.axis)
        shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
        return TensorInfo(checks.validate_shape(shape), x.dtype)

    def run_reference(self, x: Array, indices: Array) -> Array:
        require_in_bounds(indices, x.shape, self.axis)
        return np.take(x, indices, self.axis)


class Expand(Movement):
    """Broadcasts the input against `shape`."""

    def infer_shapes(self, x: TensorInfo, shape: TensorInfo) -> TensorInfo:
        lengths = tuple(checks.get_int_list(shape, "shape"))
        return TensorInfo(checks.broadcast_shapes(x.shape, lengths), x.dtype)

    def run_reference(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, checks.broadcast_shapes(x.shape, tuple(checks.to_ints(shape)))).copy()


class Tile(Movement):
    def infer_shapes(self, x: TensorInfo, repeats: TensorInfo) -> TensorInfo:
        counts = checks.get_int_list(repeats, "repeats")
        require(
            len(counts) == len(x.shape) and all(count >= 0 for count in counts),
            f"repeats {counts} must be one count for each axis of {list(x.shape)}",
        )
        return TensorInfo(checks.validate_shape(map(mul, x.shape, counts)), x.dtype)

    def run_reference(self, x: Array, repeats: Array) -> Array:
        return np.tile(x, checks.to_ints(repeats))


@dataclass(frozen=True)
class ChannelShuffle(Movement):
    """Interleaves the channels of `group` equal groups, as in ShuffleNet."""

    group: int = 1

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        checks.require_nchw(x.shape)
        require(
            self.group > 0 and x.shape[1] % self.group == 0,
            f"{x.shape[1]} channels do not divide into {self.group} groups",
        )
        return TensorInfo(x.shape, x.dtype)

    def run_reference(self, x: Array) -> Array:
        return x.reshape(len(x), self.group, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


@dataclass(frozen=True)
class DepthToSpace(Movement):
    """Rearranges channels into square blocks of pixels."""

    blocksize: int
    mode: str = "DCR"
    """The index within the block varies slowest (DCR) or fastest (CRD) along the input's channels."""

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        checks.require_nchw(x.shape)
        checks.require_choice("mode", self.mode, DEPTH_TO_SPACE_MODES)
        batch, channels, height, width = x.shape
        block = self.blocksize
        require(
            block > 0 and channels % block**2 == 0,
            f"{channels} channels do not divide into blocks of {block}x{block}",
        )
        return TensorInfo((batch, channels // block**2, height * block, width * block), x.dtype)

    def run_reference(self, x: Array) -> Array:
        batch, _, height, width = x.shape
        block = self.blocksize
        if self.mode == "DCR":
            x = ChannelShuffle(block**2).run_reference(x)
        blocks = x.reshape(batch, -1, block, block, height, width)
        return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, height * block, width * block)


@dataclass(frozen=True)
class SpaceToDepth(Movement):
    """The inverse of `DepthToSpace` in DCR order."""

    blocksize: int

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        checks.require_nchw(x.shape)
        batch, channels, height, width = x.shape
        block = self.blocksize
        require(
            block > 0 and height % block == 0 and width % block == 0,
            f"input {list(x.shape)} does not divide into blocks of {block}x{block}",
        )
        return TensorInfo((batch, channels * block**2, height // block, width // block), x.dtype)

    def run_reference(self, x: Array) -> Array:
        batch, channels, height, width = x.shape
        block = self.blocksize
        blocks = x.reshape(batch, channels, height // block, block, width // block, block)
        return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // block, width // block)
