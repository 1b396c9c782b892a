"""TopK on the CPU."""

from collections.abc import Iterator

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.top_k import add_insertion_step, prefers_insertion
from besra.compiler.steps import TaskMemory
from besra.jit import Call
from besra.kernels.boxes.ranking import RADIX, KeySorter
from besra.kernels.cpu.top_k import filter_top_k, find_top_1
from besra.kernels.top_k import TopKRows

_GROUPS_PER_RESULT = 4  # about 1.15 k elements then meet the bound


def add_top_k_step(lowering: Lowering, rows: TopKRows, outer_size: int) -> None:
    row_count, lanes = outer_size * rows.inner_size, lowering.target.lanes
    if rows.k == rows.digits.stride == 1 and rows.length >= lanes:
        cycles = row_count * (30 + 8 * rows.length / lanes)
        lowering.add_parallel_step(row_count, lambda x: find_top_1(rows, x.start, x.stop, lanes), cycles)
    elif prefers_insertion(rows, outer_size):
        add_insertion_step(lowering, rows, outer_size)
    else:
        _add_filter_step(lowering, rows, row_count)


def _add_filter_step(lowering: Lowering, rows: TopKRows, row_count: int) -> None:
    lanes, key_words = lowering.target.lanes, 2 * (rows.length + 1)
    group_count = -(-min(_GROUPS_PER_RESULT * rows.k, rows.length) // lanes) * lanes

    def emit(memory: TaskMemory, indices: range) -> Iterator[Call]:
        minima = memory.allocate_scratch(4 * (group_count + 2 * key_words + RADIX))
        keys, scratch, counters = (minima.advance_words(group_count + i * key_words) for i in range(3))
        workspace = minima, group_count, keys, KeySorter(scratch, counters)
        yield filter_top_k(rows, indices.start, indices.stop, *workspace, rows.digits.stride == 1, lanes)

    lowering.add_step(row_count, emit, cycles=row_count * (rows.length + 60 * rows.k))
