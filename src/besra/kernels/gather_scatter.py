"""Gathers and scatters. They differ from an elementwise copy only in the offsets that their indices add."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from besra.graph import Operator
from besra.jit import I64Ptr, Int, Pointer, Value, f32, i64, kernel, loop, when
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.jit.intrinsics import in_bounds, minimum, where
from besra.kernels.arithmetic import apply_operator
from besra.kernels.elementwise import StridedOperand, iterate_vectors
from besra.kernels.indexing import limit_length


@dataclass(frozen=True)
class IndexedAxis:
    """An axis whose coordinate is data-dependent."""

    length: Int
    stride: Int
    error_flag: I64Ptr

    def compute_offset(self, index: Value) -> Value:
        """A negative `index` counts from the end. One out of bounds sets the error flag, and selects 0."""
        index = index.to(i64)
        coordinate = where(index < 0, index + self.length, index)
        is_valid = in_bounds(coordinate, self.length)
        with when(~is_valid):
            self.error_flag[0] = index  # which is not 0, as the axis is not empty
        return where(is_valid, coordinate, 0) * self.stride


@dataclass(frozen=True)
class IndexedNest:
    """A loop nest over `values`, the result of a gather or the updates of a scatter."""

    values: StridedOperand
    data: StridedOperand
    """The indexed tensor, with a stride of 0 in place of each of `axes`."""
    indices: tuple[StridedOperand, ...]
    axes: tuple[IndexedAxis, ...]
    size0: Int
    size1: Int
    size2: Int
    inner_size: Int

    def iterate_pointers(self, lanes: int) -> Iterator[tuple[Pointer, Pointer, int, Value | None]]:
        """Yield corresponding pointers into `values` and `data`, with the lanes and mask to access."""
        is_run = all(x.inner_access == "broadcast" for x in self.indices)
        is_vectorized = is_run and self.data.inner_access == "contiguous"
        strip_size = lanes * lanes  # amortizes the divisions of the outer loop, and is 1 on a GPU
        strip_count = (self.inner_size + strip_size - 1) // strip_size
        for *outer, strip in grid_stride_ndrange(self.size0, self.size1, self.size2, strip_count):
            start = strip * strip_size
            count = minimum(strip_size, self.inner_size - start)
            if is_vectorized:
                values, data = self._locate(outer, start)
                for x, mask in iterate_vectors(0, count, lanes):
                    yield values + x, data + x, lanes, mask
            else:
                for x in loop(count):
                    yield *self._locate(outer, start + x), 1, None

    def _locate(self, outer: list[Value], x: Value) -> tuple[Pointer, Pointer]:
        operands = self.values, self.data, *self.indices
        values, data, *indices = (operand.get_row(*outer) + x * operand.inner_stride for operand in operands)
        for axis, index in zip(self.axes, indices, strict=True):
            data += axis.compute_offset(index[0])
        return values, data


@kernel
def gather_elements(nest: IndexedNest, lanes: int) -> None:
    for result, source, lane_count, mask in nest.iterate_pointers(lanes):
        result.store(0, source.load(0, lane_count, mask), mask)


@kernel
def scatter_elements(
    nest: IndexedNest,
    row_count: Int,
    length_hint: I64Ptr | None,
    value_bytes: Int,
    index_bytes: Int,
    reduction: Operator | None,
    lanes: int,
) -> None:
    """Apply `row_count` rows of updates in order. `nest` is the first; the `*_bytes` are row strides.

    Only updates at the same position in their rows can have the same destination. One thread applies all of
    those, so the result is deterministic without atomics.
    """
    for row in loop(limit_length(row_count, length_hint)):
        values = replace(nest.values, base=nest.values.base + row * value_bytes)
        indices = tuple(replace(x, base=x.base + row * index_bytes) for x in nest.indices)
        for source, result, lane_count, mask in replace(
            nest, values=values, indices=indices
        ).iterate_pointers(lanes):
            update = source.load(0, lane_count, mask)
            if reduction:
                operands = result.load(0, lane_count, mask), update
                update = apply_operator(
                    reduction, *(x.to(f32 if result.element == f32 else i64) for x in operands)
                )
            result.store(0, update.to(result.element), mask)
