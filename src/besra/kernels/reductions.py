"""Reductions, softmax and layer normalization. A row is a contiguous run along the reduced axis."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from besra.graph import operators as ops
from besra.jit import F32Ptr, Float, Int, Value, Variable, f32, i64, kernel, literal, loop, when
from besra.jit import gpu_intrinsics as gpu
from besra.jit.intrinsics import fma, maximum, minimum, prefix_mask, reduce_lanes, sqrt, where
from besra.kernels.arithmetic import exp_nonpositive
from besra.kernels.elementwise import iterate_vectors

_VectorLoader: TypeAlias = Callable[[Value, Value | None], Value]

_REDUCERS: dict[type[ops.Reduce], tuple[Callable[[Value, Value], Value], float]] = {
    ops.ReduceSum: (Value.__add__, 0),
    ops.ReduceMean: (Value.__add__, 0),
    ops.ReduceProd: (Value.__mul__, 1),
    ops.ReduceMax: (maximum, -math.inf),
    ops.ReduceMin: (minimum, math.inf),
}
"""The binary operation of each reduction, and its identity element."""


class RowLayout(NamedTuple):
    """How the elements of a row are distributed: over a vector's lanes, or over adjacent GPU threads."""

    lanes: int
    thread_count: int = 1
    has_shuffles: bool = False

    def iterate_rows(self, count: Value, length: Value) -> Iterator[tuple[Value, Value]]:
        """Yield (row, length). All threads of a block reach its barriers, so rows past `count` are empty."""
        if self.thread_count == 1:
            yield from ((row, length) for row in gpu.grid_stride_range(count))
            return
        rows_per_block = gpu.BLOCK_SIZE // self.thread_count
        for block in gpu.block_range((count + rows_per_block - 1) // rows_per_block):
            row = block * rows_per_block + (gpu.thread_index() // self.thread_count).to(i64)
            yield row, where(row < count, length, 0)

    def iterate_elements(self, length: Value) -> Iterator[tuple[Value, Value | None]]:
        """Yield (offset, mask) for each vector of a row that this thread processes."""
        if self.thread_count == 1:
            return iterate_vectors(0, length, self.lanes)
        first = (gpu.thread_index() % self.thread_count).to(i64)
        return ((x, None) for x in loop(first, length, self.thread_count))

    def reduce_partials(self, combine: Callable[[Value, Value], Value], partials: Value) -> Value:
        total = reduce_lanes(combine, partials)
        return gpu.reduce_threads(combine, total, self.thread_count, self.has_shuffles)


def _reduce_row(op: ops.Reduce, load: _VectorLoader, length: Value, layout: RowLayout) -> Value:
    """Reduce the vectors `load(offset, mask)` to a scalar."""
    combine, identity = _REDUCERS[type(op)]
    total = Variable(literal(identity, f32.vector(layout.lanes)))
    for x, mask in layout.iterate_elements(length):
        combined = combine(total, load(x, mask))
        total.set(combined if mask is None else where(mask, combined, total))
    return _finalize(op, layout.reduce_partials(combine, total.get()), length)


def _finalize(op: ops.Reduce, total: Value, length: Value) -> Value:
    return total / length.to(f32) if isinstance(op, ops.ReduceMean) else total


def _create_loader(row: F32Ptr, lanes: int) -> _VectorLoader:
    return lambda x, mask: row.load(x, lanes, mask)


@kernel
def reduce_rows(
    op: ops.Reduce,
    source: F32Ptr,
    stride: Int,
    target: F32Ptr,
    count: Int,
    row_length: Int,
    layout: RowLayout,
) -> None:
    for i, length in layout.iterate_rows(count, row_length):
        total = _reduce_row(op, _create_loader(source + i * stride, layout.lanes), length, layout)
        with when(i < count):
            target[i] = total


@kernel
def reduce_columns(
    op: ops.Reduce,
    source: F32Ptr,
    outer_stride: Int,
    axis_stride: Int,
    target: F32Ptr,
    count: Int,
    length: Int,
    width: Int,
    lanes: int,
) -> None:
    """Reduce the middle axis of [count, length, width], with one column in each lane."""
    combine, identity = _REDUCERS[type(op)]
    vectors_per_row = (width + lanes - 1) // lanes
    for index in gpu.grid_stride_range(count * vectors_per_row):
        i, x = index // vectors_per_row, index % vectors_per_row * lanes
        total = Variable(literal(identity, f32.vector(lanes)))
        mask = prefix_mask(width - x, lanes)
        for j in loop(length):
            total.set(combine(total, source.load(i * outer_stride + j * axis_stride + x, lanes, mask)))
        target.store(i * width + x, _finalize(op, total, length), mask)


@kernel
def softmax_rows(
    source: F32Ptr,
    stride: Int,
    target: F32Ptr,
    count: Int,
    row_length: Int,
    layout: RowLayout,
    replaces_nan: bool = False,
) -> None:
    """With `replaces_nan`, a row whose softmax is NaN becomes zeros."""
    lanes = layout.lanes
    for i, length in layout.iterate_rows(count, row_length):
        load = _create_loader(source + i * stride, lanes)
        result = target + i * length
        row_max = _reduce_row(ops.ReduceMax(), load, length, layout)
        # The tail stays in a register, because a load after a masked store stalls store forwarding.
        sums, tail = (Variable(literal(0, f32.vector(lanes))) for _ in range(2))
        for x, mask in layout.iterate_elements(length):
            exponentials = exp_nonpositive(load(x, mask) - row_max)
            if mask is None:
                result.store(x, exponentials)
                sums += exponentials
            else:
                tail.set(where(mask, exponentials, 0))
        inverse_sum = 1 / layout.reduce_partials(Value.__add__, sums + tail)
        for x, mask in layout.iterate_elements(length):
            y = (result.load(x, lanes) if mask is None else tail) * inverse_sum
            result.store(x, where(inverse_sum > 0, y, 0) if replaces_nan else y, mask)


@kernel
def normalize_rows(
    source: F32Ptr,
    stride: Int,
    scale: F32Ptr,
    bias: F32Ptr,
    epsilon: Float,
    target: F32Ptr,
    count: Int,
    row_length: Int,
    is_centered: bool,
    layout: RowLayout,
) -> None:
    lanes = layout.lanes
    for i, length in layout.iterate_rows(count, row_length):
        load = _create_loader(source + i * stride, lanes)
        mean = _reduce_row(ops.ReduceMean(), load, length, layout) if is_centered else literal(0, f32)
        inverse_std = 1 / sqrt(_compute_variance(load, mean, length, layout) + epsilon)
        for x, mask in layout.iterate_elements(length):
            normalized = (load(x, mask) - mean) * inverse_std
            y = fma(normalized, scale.load(x, lanes, mask), bias.load(x, lanes, mask))
            target.store(i * length + x, y, mask)


def _compute_variance(load: _VectorLoader, mean: Value, length: Value, layout: RowLayout) -> Value:
    """Use a second pass, as E[x ** 2] - mean ** 2 cancels catastrophically if `mean` is large."""

    def load_squares(x: Value, mask: Value | None) -> Value:
        centered = load(x, mask) - mean
        return centered * centered

    return _reduce_row(ops.ReduceMean(), load_squares, length, layout)
