"""Kernels that loop to a run-time length. They clamp it to the capacity, so that it overruns no buffer."""

from collections.abc import Iterator
from dataclasses import dataclass

from besra.jit import (
    I32Ptr,
    I64Ptr,
    Int,
    Pointer,
    Type,
    U8Ptr,
    Value,
    Variable,
    i32,
    i64,
    kernel,
    loop,
    u32,
    when,
    while_,
)
from besra.jit.gpu_intrinsics import grid_stride_ndrange, grid_stride_range
from besra.jit.intrinsics import clamp, in_bounds, minimum, prefix_mask, reduce_lanes, where
from besra.kernels.elementwise import iterate_vectors
from besra.kernels.gather_scatter import IndexedAxis


def _mask_tail(count: Value, lanes: int) -> Value | None:
    return prefix_mask(count, lanes) if lanes > 1 else None


@dataclass(frozen=True)
class PaddedArray:
    """A contiguous tensor as [outer, capacity, inner]."""

    base: U8Ptr
    outer_size: Int
    capacity: Int
    inner_size: Int
    element: Type

    def get_entry(self, outer: Value, index: Value | int) -> Pointer:
        return self.base.view(self.element) + (outer * self.capacity + index) * self.inner_size

    def load_length(self, length: Pointer) -> Value:
        return clamp(length[0], 0, self.capacity)

    def iterate_vectors(self, length: Value, lanes: int) -> Iterator[tuple[Value, Value, Value | None]]:
        """Yield (outer index, offset, mask) for each vector of `length` consecutive entries."""
        size = length * self.inner_size
        for outer in loop(self.outer_size):
            for vector in grid_stride_range((size + lanes - 1) // lanes):
                yield outer, vector * lanes, _mask_tail(size - vector * lanes, lanes)


@kernel
def copy_entries(source: PaddedArray, target: PaddedArray, start: I64Ptr, stop: I64Ptr, lanes: int) -> None:
    """Copy the leading entries of `source` to the entries [start, stop) of `target`."""
    first = target.load_length(start)
    length = minimum(target.load_length(stop) - first, source.capacity)
    for outer, offset, mask in target.iterate_vectors(length, lanes):
        vector = source.get_entry(outer, 0).load(offset, lanes, mask)
        target.get_entry(outer, first).store(offset, vector, mask)


@kernel
def fill_entries(target: PaddedArray, start: I64Ptr, fill: U8Ptr, lanes: int) -> None:
    first, vector = target.load_length(start), fill.view(target.element)[0].splat(lanes)
    for outer, offset, mask in target.iterate_vectors(target.capacity - first, lanes):
        target.get_entry(outer, first).store(offset, vector, mask)


@kernel
def gather_entries(
    source: PaddedArray,
    length: I64Ptr,
    indices: I64Ptr,
    count: I64Ptr,
    target: PaddedArray,
    index_flag: I64Ptr,
    empty_flag: I64Ptr,
    lanes: int,
) -> None:
    """An error flag cannot hold the index 0, so `empty_flag` reports a gather from an axis of length 0."""
    axis = IndexedAxis(source.load_length(length), source.inner_size, index_flag)
    with when(axis.length == 0):
        empty_flag[0] = count[0]
    vector_count = (source.inner_size + lanes - 1) // lanes
    for outer, index, vector in grid_stride_ndrange(
        source.outer_size, target.load_length(count), vector_count
    ):
        offset, mask = vector * lanes, _mask_tail(source.inner_size - vector * lanes, lanes)
        entry = source.get_entry(outer, 0) + axis.compute_offset(indices[index])
        target.get_entry(outer, index).store(offset, entry.load(offset, lanes, mask), mask)


@dataclass(frozen=True)
class MaskChunks:
    """A boolean tensor in chunks, for stream compaction in three passes: count, prefix sum and write."""

    mask: U8Ptr
    size: Int
    chunk_size: Int
    chunk_count: Int
    starts: I32Ptr
    """[chunk_count + 1]: the number of true elements before each chunk."""

    def get_range(self, chunk: Value) -> tuple[Value, Value]:
        return chunk * self.chunk_size, minimum((chunk + 1) * self.chunk_size, self.size)


@kernel
def count_true_elements(chunks: MaskChunks, lanes: int) -> None:
    for chunk in grid_stride_range(chunks.chunk_count):
        counts = Variable(0, i32.vector(lanes))
        for offset, mask in iterate_vectors(*chunks.get_range(chunk), lanes):
            counts += (chunks.mask.load(offset, lanes, mask) != 0).to(i32)
        chunks.starts[chunk + 1] = reduce_lanes(Value.__add__, counts.get())


@kernel
def sum_chunk_counts(chunks: MaskChunks, count: I64Ptr) -> None:
    total = Variable(0, i32)
    chunks.starts[0] = 0
    for chunk in loop(chunks.chunk_count):
        total += chunks.starts[chunk + 1]
        chunks.starts[chunk + 1] = total
    count[0] = total.to(i64)


@kernel
def write_true_indices(chunks: MaskChunks, indices: I64Ptr) -> None:
    """Branch-free: each index is stored, and overwritten by the next one unless its element is true."""
    for chunk in grid_stride_range(chunks.chunk_count):
        position, stop = Variable(chunks.starts[chunk].to(i64)), chunks.starts[chunk + 1].to(i64)
        index = Variable(chunk * chunks.chunk_size)
        with while_(lambda: position < stop):
            indices[position] = index
            position += (chunks.mask[index] != 0).to(i64)
            index += 1


@kernel
def unravel_flat_indices(
    indices: I64Ptr, count: I64Ptr, capacity: Int, shape: I32Ptr, coordinates: I64Ptr, rank: int
) -> None:
    for index in grid_stride_range(clamp(count[0], 0, capacity)):
        quotient = indices[index].to(u32)
        for axis in reversed(range(rank)):
            coordinates[axis * capacity + index] = (quotient % shape[axis].view(u32)).to(i64)
            quotient = quotient // shape[axis].view(u32)


@kernel
def check_length(length: I64Ptr, limit: I64Ptr, result: I64Ptr, error_flag: I64Ptr) -> None:
    result[0] = limit[0]
    with when(~in_bounds(length[0], limit[0] + 1)):
        error_flag[0] = length[0]


@kernel
def widen_floats(source: I32Ptr, target: I64Ptr, count: Int) -> None:
    """Convert the bits of float32 values to those of float64. Subnormal values become 0."""
    for index in grid_stride_range(count):
        bits = source[index].to(i64)
        magnitude = bits & 2**31 - 1
        target[index] = where(magnitude < 2**23, 0, (magnitude << 29) + (1023 - 127 << 52)) | bits >> 63 << 63
