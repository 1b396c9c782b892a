"""TopK of long rows: each block selects from a chunk by a radix select, and a merge sort orders the top k."""

from collections.abc import Callable
from dataclasses import dataclass

from besra.jit import (
    I64Ptr,
    Int,
    Value,
    Variable,
    break_,
    clamp,
    i32,
    i64,
    kernel,
    literal,
    loop,
    minimum,
    when,
    where,
)
from besra.jit import gpu_intrinsics as gpu
from besra.kernels.boxes.ranking import EMPTY_KEY, pack_key
from besra.kernels.gpu.sorting import compute_merged_rank
from besra.kernels.top_k import TopKRows


@dataclass(frozen=True)
class KeyRows:
    """The candidates of each row after `round_count` rounds, which keep k of each `chunk_size`."""

    rows: TopKRows
    keys: I64Ptr | None
    """[row, capacity], or None before the first round."""
    capacity: Int
    chunk_size: Int
    round_count: Int

    def count_keys(self) -> Value:
        """Return the number of valid keys in a row. They are a prefix, as only the last chunk is partial."""
        count, k = Variable(self.rows.remove_padding().length), self.rows.k
        for _ in loop(self.round_count):
            count.set(count // self.chunk_size * k + minimum(count % self.chunk_size, k))
        return count.get()

    def create_loader(self, row: Value) -> Callable[[Value], Value]:
        if self.keys is not None:
            return (self.keys + row * self.capacity).load
        rows, digits = self.rows, self.rows.digits
        first = digits.get_pointer(row // rows.inner_size, 0, row % rows.inner_size)
        return lambda index: pack_key(rows.to_priority(first[index * digits.stride]), index)


@kernel
def select_keys(source: KeyRows, row_count: Int, chunk_count: Int, target: I64Ptr) -> None:
    """Copy the top k keys of each chunk, in any order, to `target`, which is [row, chunk, k]."""
    k, key_count = source.rows.k, gpu.allocate_shared(i32, 1)
    for task in gpu.block_range(row_count * chunk_count):
        load_key, start = source.create_loader(task // chunk_count), task % chunk_count * source.chunk_size
        length = clamp(source.count_keys() - start, 0, source.chunk_size)
        with when(gpu.thread_index() == 0):
            key_count[0] = 0
        gpu.barrier()
        max_key = select_kth_key(lambda index: load_key(start + index), length, k)
        for index in gpu.block_stride_range(length):
            with when((key := load_key(start + index)) <= max_key):
                (target + task * k)[gpu.atomic_add(key_count, 1)] = key
        gpu.barrier()


@kernel
def sort_keys(source: KeyRows, row_count: Int, run_length: Int, target: I64Ptr | None) -> None:
    """Run one pass of the merge sort. The last pass has no `target`, and stores the results."""
    rows, key_count = source.rows, source.count_keys()
    for row, slot in gpu.grid_stride_ndrange(row_count, key_count):
        load_key = source.create_loader(row)
        rank = compute_merged_rank(load_key, key_count, slot, run_length)
        if target is not None:
            target[row * source.capacity + rank] = load_key(slot)
        else:
            with when(rank < rows.k):
                rows.store_result(row // rows.inner_size, rank, row % rows.inner_size, load_key(slot))


def select_kth_key(load_key: Callable[[Value], Value], count: Value, k: Value) -> Value:
    """Return an inclusive upper bound of exactly `k` keys, bit by bit, or `EMPTY_KEY` if count <= k."""
    bound = Variable(where(count > k, -EMPTY_KEY - 1, EMPTY_KEY))
    for step in loop(where(count > k, 64, 0)):
        pivot, local_count = bound + (literal(1, i64) << 63 - step), Variable(0)
        for i in gpu.block_stride_range(count):
            local_count += (load_key(i) < pivot).to(i64)
        total = gpu.block_reduce(Value.__add__, local_count.get())
        bound.set(where(total < k, pivot, where(total == k, pivot - 1, bound)))
        with when(total == k):
            break_()
    return bound.get()
