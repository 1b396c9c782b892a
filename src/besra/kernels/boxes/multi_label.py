"""The kernel of a multi-label `DecodeBoxes`, in which each (anchor, class) pair can be a candidate.

A first pass counts a tile's candidates, and a second stores them. If they exceed the tile's capacity, the
first pass repeats in a binary search for the sort key that admits exactly that many, so the scores need no
memory. On a GPU, a block takes a tile, and each of its threads a few consecutive cells.
"""

import math
from collections.abc import Iterator

from besra.graph.operators.heads import CELLS_PER_TILE
from besra.jit import Value, Variable, break_, f32, i32, i64, kernel, literal, loop, when
from besra.jit import gpu_intrinsics as gpu
from besra.jit.intrinsics import iterate_active_lanes, minimum, prefix_mask, reduce_lanes, where
from besra.kernels.boxes.decode_boxes import LevelDecoder
from besra.kernels.boxes.ranking import decode_score, encode_key

_KEY_BITS = 64


@kernel
def decode_all_classes(decoder: LevelDecoder) -> None:
    """Append each (anchor, class) pair of a level that scores above the threshold and fits in its tile."""
    level, slot = decoder.level, decoder.load_first_slot()
    cell_count, capacity = level.height * level.width, CELLS_PER_TILE * level.anchors_per_cell
    cells_per_thread = CELLS_PER_TILE if level.is_compacted else CELLS_PER_TILE // gpu.BLOCK_SIZE
    tile_count = (cell_count + CELLS_PER_TILE - 1) // CELLS_PER_TILE
    for tile in loop(tile_count) if level.is_compacted else gpu.block_range(tile_count):
        thread = 0 if level.is_compacted else gpu.thread_index().to(i64)
        start = tile * CELLS_PER_TILE + thread * cells_per_thread
        cells = start, minimum(start + cells_per_thread, cell_count)
        key_limit, count = _find_key_limit(decoder, cells, capacity)
        if not level.is_compacted:
            first_slot = level.first_slot + tile * capacity
            for i in gpu.block_stride_range(minimum(capacity, level.slot_count - tile * capacity)):
                decoder.clear_slot(first_slot + i)
            slot.set(first_slot + _sum_previous_threads(count))
        stop_slot = slot + count
        with when(count > 0):
            for cell, index, class_ids, scores, mask in _iterate_candidates(decoder, cells, key_limit):
                for lane in iterate_active_lanes(mask):
                    with when(slot < stop_slot):  # a compiler may round the scores of this pass differently
                        decoder.store_candidate(slot, cell, index, class_ids[lane], scores[lane])
                        slot += 1
    decoder.store_count(slot)


def _find_key_limit(
    decoder: LevelDecoder, cells: tuple[Value, Value], capacity: Value
) -> tuple[Value, Value]:
    """Return the exclusive upper bound of the keys that the tile keeps, and how many this thread keeps."""
    low = Variable(encode_key(literal(math.inf, f32), literal(0, i64)))
    high = Variable(encode_key(decoder.threshold[0], literal(0, i64)))
    limit, count = Variable(high.get()), Variable(0)
    for step in loop(1 + _KEY_BITS):
        counts = Variable(literal(0, i32.vector(decoder.lanes)))
        for *_, mask in _iterate_candidates(decoder, cells, limit.get()):
            counts += mask.to(i32)
        count.set(reduce_lanes(Value.__add__, counts.get()).to(i64))
        total = count.get() if decoder.level.is_compacted else gpu.block_reduce(Value.__add__, count.get())
        with when((total == capacity) | (total < capacity) & (step == 0)):
            break_()
        low.set(where(total < capacity, limit, low))
        high.set(where(total < capacity, high, limit))
        limit.set((low & high) + ((low ^ high) >> 1))  # their mean, without overflow
    return limit.get(), count.get()


def _iterate_candidates(
    decoder: LevelDecoder, cells: tuple[Value, Value], key_limit: Value
) -> Iterator[tuple[Value, Value, Value, Value, Value]]:
    """Yield an anchor's cell and index, and vectors of its class indices, scores and candidate flags."""
    level, width, lanes = decoder.level, decoder.classes.width, decoder.lanes
    first_class, min_score = int(decoder.transform.has_background), decoder.threshold[0]
    for cell, index in decoder.iterate_anchors(level.iterate_cells(*cells), decode_score(key_limit)):
        values, compute_scores = decoder.classes.get_values(cell, index), decoder.create_scorer(cell, index)
        first_pair = (cell % CELLS_PER_TILE * level.anchors_per_cell + index) * width
        for class_ids, logits in values.iterate_vectors(first_class, width, lanes):
            is_valid = prefix_mask(width - first_class - class_ids[0].to(i64), lanes)
            is_selected = is_valid & (decoder.class_mask.load(class_ids[0].to(i64), lanes, is_valid) != 0)
            scores = compute_scores(logits)
            is_within_limit = encode_key(scores, first_pair + class_ids.to(i64)) < key_limit
            yield cell, index, class_ids, scores, is_selected & (scores > min_score) & is_within_limit


def _sum_previous_threads(count: Value) -> Value:
    """Return the exclusive prefix sum of `count` over the block, where it is positive. Includes a barrier."""
    counts, total = gpu.allocate_shared(i32, gpu.BLOCK_SIZE), Variable(0, i32)
    counts[gpu.thread_index()] = count.to(i32)
    gpu.barrier()
    for thread in loop(where(count > 0, gpu.thread_index(), 0)):
        total += counts[thread]
    gpu.barrier()
    return total.to(i64)
