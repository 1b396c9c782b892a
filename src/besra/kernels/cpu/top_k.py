"""TopK of long rows: find a bound that slightly more than k elements meet, and sort only those.

Element i is in group i % (a few times k). If the best elements of k groups meet a bound, so do at least
k elements. So a binary search over the groups finds the bound, and a row is read only twice.
"""

from collections.abc import Iterator
from functools import partial

from besra.jit import I32Ptr, I64Ptr, Int, Pointer, Value, Variable, i32, i64, kernel, literal
from besra.jit.control import loop, while_
from besra.jit.intrinsics import iota, iterate_active_lanes, minimum, reduce_lanes, where
from besra.kernels.boxes.ranking import EMPTY_KEY, KeySorter, pack_key
from besra.kernels.elementwise import iterate_vectors
from besra.kernels.top_k import MAX_PRIORITY, TopKRows


@kernel
def filter_top_k(
    rows: TopKRows,
    start: Int,
    stop: Int,
    minima: I32Ptr,
    group_count: Int,
    keys: I64Ptr,
    sorter: KeySorter,
    is_contiguous: bool,
    lanes: int,
) -> None:
    """`group_count` is a multiple of `lanes`, and `keys` has capacity for a row and one more key.

    `is_contiguous` tells whether the axis stride of `rows.digits` is 1.
    """
    rows = rows.remove_padding()
    group_count = minimum(group_count, (rows.length + lanes - 1) & -lanes)
    for row in loop(start, stop):
        outer, inner = row // rows.inner_size, row % rows.inner_size
        iterate_priorities = partial(_iterate_priorities, rows, outer, inner, is_contiguous, lanes)
        for group in loop(0, group_count, lanes):
            minima[group] = literal(MAX_PRIORITY, i32.vector(lanes))
        for first in loop(0, rows.length, group_count):
            for index, priorities in iterate_priorities(first, minimum(first + group_count, rows.length)):
                minima[index - first] = minimum(priorities, minima.load(index - first, lanes))

        bound, key_count = _search_bound(minima, group_count, rows.k, lanes), Variable(0)
        for index, priorities in iterate_priorities(0, rows.length):
            for lane in iterate_active_lanes(priorities <= bound):
                keys[key_count] = pack_key(priorities[lane], index + lane)
                key_count += (index + lane < rows.length).to(i64)
        sorter.sort(keys, key_count.get(), upper_only=True)
        for rank in loop(rows.k):
            rows.store_result(outer, rank, inner, keys[rank])


@kernel
def find_top_1(rows: TopKRows, start: Int, stop: Int, lanes: int) -> None:
    """TopK for k = 1 and contiguous rows, as in an ArgMax over classes."""
    rows = rows.remove_padding()
    for row in loop(start, stop):
        outer, inner = row // rows.inner_size, row % rows.inner_size
        best_keys = Variable(literal(EMPTY_KEY, i64.vector(lanes)))
        for index, priorities in _iterate_priorities(rows, outer, inner, True, lanes, 0, rows.length):
            best_keys.set(minimum(best_keys, pack_key(priorities, iota(lanes, i64) + index)))
        for rank in loop(rows.k):
            rows.store_result(outer, rank, inner, reduce_lanes(minimum, best_keys.get()))


def _iterate_priorities(
    rows: TopKRows,
    outer: Value,
    inner: Value,
    is_contiguous: bool,
    lanes: int,
    start: Value | int,
    stop: Value,
) -> Iterator[tuple[Value, Value]]:
    """Yield (index, priorities) for the vectors of a row. Lanes after `stop` have `MAX_PRIORITY`."""
    offsets = iota(lanes) * rows.digits.stride.to(i32)
    for index, mask in iterate_vectors(start, stop, lanes):
        pointer = rows.digits.get_pointer(outer, index, inner)
        digits = pointer.load(0, lanes, mask) if is_contiguous else pointer.gather(offsets, mask)
        priorities = rows.to_priority(digits)
        yield index, priorities if mask is None else where(mask, priorities, MAX_PRIORITY)


def _search_bound(values: Pointer, count: Value, k: Value, lanes: int) -> Value:
    """Return an inclusive upper bound of at least `k` values, and of few more unless they are tied."""
    low, high, bounded_count = Variable(-(2**31)), Variable(MAX_PRIORITY), Variable(count)
    with while_(lambda: (low < high) & (bounded_count > k + (k >> 4))):
        middle, counts = low + high >> 1, Variable(literal(0, i32.vector(lanes)))
        for i in loop(0, count, lanes):
            counts += (values.load(i, lanes) <= middle.to(i32)).to(i32)
        total = reduce_lanes(Value.__add__, counts.get()).to(i64)
        low.set(where(total < k, middle + 1, low))
        high.set(where(total < k, high, middle))
        bounded_count.set(where(total < k, bounded_count, total))
    return high.to(i32)
