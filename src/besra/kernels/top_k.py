"""The operands and sort keys of TopK, and its kernel for a small k. See `boxes.ranking` for the keys."""

from dataclasses import dataclass, replace

from besra.jit import I64Ptr, Int, Operand, Value, Variable, f32, i32, i64, kernel, literal, loop, u32, when
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.jit.intrinsics import iota, maximum, minimum, prefix_mask, where
from besra.kernels.boxes.ranking import EMPTY_KEY, decode_index, pack_key, to_ordered_int
from besra.kernels.indexing import AxisView, limit_length

MAX_PRIORITY = 2**31 - 1


@dataclass(frozen=True)
class TopKRows:
    """A row is the elements along the axis, for one `outer` and one `inner` index."""

    digits: AxisView
    """What to sort by, of at most 32 bits: the elements of `source`, or one half of each."""
    source: AxisView
    source_indices: AxisView | None
    """The index to output for each element, if that is not its index in `source`."""
    values: AxisView
    indices: AxisView
    length: Int
    length_hint: I64Ptr | None
    inner_size: Int
    k: Int
    is_largest: bool

    def remove_padding(self) -> "TopKRows":
        length = limit_length(self.length, self.length_hint)
        return replace(self, length=length, length_hint=None, k=minimum(self.k, length))

    def to_priority(self, digit: Value) -> Value:
        """Return the upper half of a key: an int32 that ascends in the output's order, with NaN last."""
        if digit.type.element == f32:
            ordered = to_ordered_int(digit)
            return where(digit != digit, MAX_PRIORITY, ~ordered if self.is_largest else ordered)
        ordered = digit.to(i32) ^ -(2**31) if digit.type.element == u32 else digit.to(i32)
        return ~ordered if self.is_largest else ordered

    def store_result(self, outer: Value, rank: Operand, inner: Value, key: Value) -> None:
        index = decode_index(key)
        self.values.get_pointer(outer, rank, inner)[0] = self.source.get_pointer(outer, index, inner)[0]
        if self.source_indices:
            index = self.source_indices.get_pointer(outer, index, inner)[0]
        self.indices.get_pointer(outer, rank, inner)[0] = index


@kernel
def insert_top_k(
    rows: TopKRows, outer_size: Int, start: Int, stop: Int, k: int, is_contiguous: bool, lanes: int
) -> None:
    """Insertion sort into `k` registers, with one row in each lane, for the inner range [start, stop).

    `is_contiguous` tells whether the inner stride of `rows.digits` is 1.
    """
    rows = rows.remove_padding()
    for outer, vector in grid_stride_ndrange(outer_size, (stop - start + lanes - 1) // lanes):
        inner = start + vector * lanes
        mask, strides = prefix_mask(stop - inner, lanes), iota(lanes) * rows.digits.inner_stride.to(i32)
        best_keys = [Variable(literal(EMPTY_KEY, i64.vector(lanes))) for _ in range(k)]
        for index in loop(rows.length):
            pointer = rows.digits.get_pointer(outer, index, inner)
            digits = pointer.load(0, lanes, mask) if is_contiguous else pointer.gather(strides, mask)
            key = pack_key(rows.to_priority(digits), index)
            for best in best_keys:
                smaller, key = minimum(best, key), maximum(best, key)
                best.set(smaller)
        for lane in loop(minimum(lanes, stop - inner)):
            for rank, best in enumerate(best_keys):
                with when(rank < rows.k):
                    rows.store_result(outer, rank, inner + lane, best[lane])
