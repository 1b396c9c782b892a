"""TopK on a GPU."""

import math
from dataclasses import replace

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.top_k import add_insertion_step, prefers_insertion
from besra.compiler.memory_planner import allocate_buffer
from besra.jit.gpu_intrinsics import BLOCK_SIZE, limit_grid
from besra.kernels.gpu.sorting import MERGE_FAN_IN
from besra.kernels.gpu.top_k import KeyRows, select_keys, sort_keys
from besra.kernels.top_k import TopKRows

_MIN_CHUNK_SIZE = 8 * BLOCK_SIZE
_MIN_REDUCTION_FACTOR = 8


def add_top_k_step(lowering: Lowering, rows: TopKRows, outer_size: int) -> None:
    """Select the top k of each chunk of a row, repeat that until few remain, and sort those."""
    if prefers_insertion(rows, outer_size):
        add_insertion_step(lowering, rows, outer_size)
        return
    row_count, chunk_size = outer_size * rows.inner_size, max(_MIN_CHUNK_SIZE, _MIN_REDUCTION_FACTOR * rows.k)
    source, calls = KeyRows(rows, None, rows.length, chunk_size, round_count=0), []
    while source.capacity > max(BLOCK_SIZE, 2 * rows.k):
        chunk_count = math.ceil(source.capacity / chunk_size)
        keys = allocate_buffer(8 * row_count * chunk_count * rows.k)
        call = select_keys(source, row_count, chunk_count, keys)
        calls.append(call._replace(block_count=row_count * chunk_count))
        source = KeyRows(rows, keys, chunk_count * rows.k, chunk_size, len(calls))
    key_count, run_length = row_count * source.capacity, 1
    while run_length * MERGE_FAN_IN < source.capacity:
        keys = allocate_buffer(8 * key_count)
        calls.append(limit_grid(sort_keys(source, row_count, run_length, keys), key_count))
        source, run_length = replace(source, keys=keys), run_length * MERGE_FAN_IN
    calls.append(limit_grid(sort_keys(source, row_count, run_length, None), key_count))
    lowering.add_unpartitioned_step(*calls)
