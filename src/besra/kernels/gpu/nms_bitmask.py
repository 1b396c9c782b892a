"""Hard NMS with a bit mask of overlaps, as in torchvision, but in chunks so that its memory is bounded.

The candidates are merge-sorted, and processed one chunk at a time. The grid computes which boxes of a chunk
suppress which later ones, and which are suppressed by an earlier chunk. One block then scans the mask.
Fast NMS needs no mask, since a box's result does not depend on which others are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from besra.jit import F32Ptr, I32Ptr, I64Ptr, Int, Pointer, Value, Variable, i32, i64, kernel, u8
from besra.jit import gpu_intrinsics as gpu
from besra.jit.control import break_, loop, when, while_
from besra.jit.gpu_intrinsics import BLOCK_SIZE
from besra.jit.intrinsics import maximum, minimum, where
from besra.jit.values import as_value
from besra.kernels.boxes.geometry import BoxArray, bind_iou
from besra.kernels.boxes.ranking import decode_index, decode_score, encode_key
from besra.kernels.gpu.nms_per_class import NmsCandidates, decode_count, decode_float
from besra.kernels.gpu.sorting import compute_merged_rank

CHUNK_SIZE, _WORD_BITS = 4096, 64
WORDS_PER_ROW = CHUNK_SIZE // _WORD_BITS
_MAX_CLASS_COUNT = 32
_LOADS_IN_FLIGHT = 8
_ROWS_PER_THREAD = _WORD_BITS * WORDS_PER_ROW // BLOCK_SIZE


@dataclass(frozen=True)
class BitmaskChunk:
    count: I32Ptr
    keys: I64Ptr
    """The sorted keys of all chunks."""
    is_suppressed: I32Ptr
    """For each key: whether a box kept from an earlier chunk suppresses it; in Fast NMS, any earlier box."""
    mask: I64Ptr | None
    """[CHUNK_SIZE, WORDS_PER_ROW]: for each box, a bit for each later box in the chunk that it suppresses."""

    def load_mask_word(self, row: Value, column: Value, is_valid: Value) -> Value:
        return (
            as_value(0) if self.mask is None else self.mask.load(row * WORDS_PER_ROW + column, mask=is_valid)
        )


@dataclass(frozen=True)
class NmsOutputs:
    indices: I64Ptr
    scores: F32Ptr
    count: I32Ptr


@kernel
def compact_keys(
    candidates: NmsCandidates, chunk: BitmaskChunk, kept: NmsOutputs, per_class_count: I32Ptr | None
) -> None:
    """Write the keys of the valid candidates, in any order.

    With `per_class_count`, candidates of many classes are counted there instead, for `suppress_buckets`.
    """
    for _ in gpu.block_range(1):
        has_class, key_count = gpu.allocate_shared(i32, BLOCK_SIZE), gpu.allocate_shared(i32, 1)
        has_class[gpu.thread_index()] = 0
        with when(gpu.thread_index() == 0):
            key_count[0] = 0
        gpu.barrier()
        count = minimum(candidates.count[0].to(i64), candidates.capacity)
        for first in loop(gpu.thread_index().to(i64), count, BLOCK_SIZE * _LOADS_IN_FLIGHT):
            indices = [first + BLOCK_SIZE * step for step in range(_LOADS_IN_FLIGHT)]
            scores = [candidates.scores.load(index, mask=index < count) for index in indices]
            for index, score in zip(indices, scores, strict=True):
                with when((index < count) & (score == score)):
                    chunk.keys[gpu.atomic_add(key_count, 1)] = encode_key(score, index)
                    if per_class_count is not None:
                        has_class[candidates.get_class_id(index) & BLOCK_SIZE - 1] = 1
        gpu.barrier()
        is_per_class = as_value(False)
        if per_class_count is not None:
            is_per_class = gpu.block_reduce(Value.__add__, has_class[gpu.thread_index()]) > _MAX_CLASS_COUNT
        with when(gpu.thread_index() == 0):
            chunk.count[0], kept.count[0] = where(is_per_class, 0, key_count[0]), 0
            if per_class_count is not None:
                per_class_count[0] = where(is_per_class, candidates.count[0], 0)


@kernel
def merge_runs(source: I64Ptr, target: I64Ptr, run_length: Int, chunk: BitmaskChunk) -> None:
    """Run one pass of the merge sort."""
    count = chunk.count[0].to(i64)
    for i in gpu.grid_stride_range(count):
        target[compute_merged_rank(source.load, count, i, run_length)], chunk.is_suppressed[i] = source[i], 0


def _get_chunk_length(chunk: BitmaskChunk, start: Value, kept: NmsOutputs, parameters: I64Ptr) -> Value:
    """Return the length of the chunk at `start`, or 0 if the maximum count is already kept."""
    remaining = chunk.count[0].to(i64) - start
    is_required = (remaining > 0) & (kept.count[0].to(i64) < decode_count(parameters[1]))
    return where(is_required, minimum(remaining, CHUNK_SIZE), 0)


def _bind_overlap_test(
    boxes: BoxArray, candidates: NmsCandidates, parameters: I64Ptr
) -> Callable[[Value, Value], Value]:
    """Return a function that tests whether the box at an index suppresses that at another."""
    threshold = decode_float(parameters[0], boxes.element)

    def suppresses(index: Value, other: Value) -> Value:
        is_same_class = candidates.get_class_id(index) == candidates.get_class_id(other)
        return bind_iou(boxes, other, is_same_class)(index) > threshold

    return suppresses


@kernel
def mark_overlapped(
    boxes: BoxArray,
    candidates: NmsCandidates,
    chunk: BitmaskChunk,
    start: Int,
    kept: NmsOutputs,
    parameters: I64Ptr,
) -> None:
    """Fast NMS: mark each box of the chunk at `start` that any earlier box overlaps."""
    length = _get_chunk_length(chunk, start, kept, parameters)
    suppresses = _bind_overlap_test(boxes, candidates, parameters)
    for first, i in gpu.grid_stride_ndrange(minimum(start + length, WORDS_PER_ROW), length):
        index = decode_index(chunk.keys[start + i])
        for j in loop(first, start + i, WORDS_PER_ROW):
            with when(suppresses(decode_index(chunk.keys[j]), index)):
                chunk.is_suppressed[start + i] = 1
                break_()


@kernel
def compute_overlap_mask(
    boxes: BoxArray,
    candidates: NmsCandidates,
    chunk: BitmaskChunk,
    start: Int,
    kept: NmsOutputs,
    parameters: I64Ptr,
) -> None:
    assert chunk.mask is not None
    length = _get_chunk_length(chunk, start, kept, parameters)
    suppresses = _bind_overlap_test(boxes, candidates, parameters)
    # One thread for each byte of the mask, as a 64-bit word would be a long chain of dependent loads.
    for byte, i in gpu.grid_stride_ndrange((length + _WORD_BITS - 1) // _WORD_BITS * 8, length):
        with when(byte // 8 >= i // _WORD_BITS):  # only the upper triangle of words is read
            bits, index = Variable(0), decode_index(chunk.keys[start + i])
            for j in loop(maximum(8 * byte, i + 1), minimum(8 * byte + 8, length)):
                bits.set(bits | suppresses(index, decode_index(chunk.keys[start + j])).to(i64) << j % 8)
            chunk.mask.view(u8)[8 * WORDS_PER_ROW * i + byte] = bits.to(u8)
    kept_count = kept.count[0].to(i64)
    for first, i in gpu.grid_stride_ndrange(minimum(kept_count, WORDS_PER_ROW), length):
        for j in loop(first, kept_count, WORDS_PER_ROW):
            with when(suppresses(kept.indices[j], decode_index(chunk.keys[start + i]))):
                chunk.is_suppressed[start + i] = 1


def _resolve_rows(candidates: Value, diagonal: Pointer, max_count: Value) -> Value:
    """Run greedy NMS among 64 rows. Return the bits of `candidates` that are kept."""
    remaining, kept = Variable(candidates), Variable(0)
    with while_(lambda: (remaining != 0) & (gpu.popcount(kept) < max_count)):
        lowest_bit = remaining & -remaining
        kept.set(kept | lowest_bit)
        remaining.set(remaining & ~(lowest_bit | diagonal[gpu.popcount(lowest_bit - 1)]))
    return kept.get()


@kernel
def scan_overlap_mask(chunk: BitmaskChunk, start: Int, kept: NmsOutputs, parameters: I64Ptr) -> None:
    """Resolve 64 rows at a time from their diagonal word, then merge the kept rows' other words.

    A thread accumulates one column of words, over `_ROWS_PER_THREAD` of each 64 rows.
    """
    for _ in gpu.block_range(1):
        length, max_count = _get_chunk_length(chunk, start, kept, parameters), decode_count(parameters[1])
        thread, word_count = gpu.thread_index().to(i64), (length + _WORD_BITS - 1) // _WORD_BITS
        column, row_group = thread % WORDS_PER_ROW, thread // WORDS_PER_ROW
        thread_rows = [row_group * _ROWS_PER_THREAD + index for index in range(_ROWS_PER_THREAD)]
        diagonal, partials, resolved = (gpu.allocate_shared(i64, n) for n in (BLOCK_SIZE, BLOCK_SIZE, 1))
        count, suppressed = Variable(kept.count[0].to(i64)), Variable(0)
        for row in thread_rows:
            is_valid = column * _WORD_BITS + row < length
            is_suppressed = chunk.is_suppressed.load(start + column * _WORD_BITS + row, mask=is_valid)
            suppressed.set(suppressed | where(is_valid, is_suppressed, 1).to(i64) << row)

        def load_row(word: Value) -> list[Value]:
            row = word * _WORD_BITS + thread
            is_valid = (thread < _WORD_BITS) & (row < length)
            return [chunk.load_mask_word(row, word, is_valid), chunk.keys.load(start + row, mask=is_valid)]

        next_diagonal, next_key = map(Variable, load_row(as_value(0)))
        for word in loop(word_count):
            diagonal[thread], partials[thread] = next_diagonal, suppressed
            gpu.barrier()
            key, first_position = next_key.get(), count.get()
            for variable, value in zip((next_diagonal, next_key), load_row(word + 1), strict=True):
                variable.set(value)
            with when(thread == 0):
                remaining = ~reduce(or_, (partials[word + i] for i in range(0, BLOCK_SIZE, WORDS_PER_ROW)))
                resolved[0] = _resolve_rows(remaining, diagonal, max_count - count)
            gpu.barrier()
            kept_rows = resolved[0]
            count += gpu.popcount(kept_rows)
            is_later = (column > word) & (column < word_count)
            for row in thread_rows:
                is_kept = is_later & (kept_rows >> row & 1 != 0)
                suppressed.set(suppressed | chunk.load_mask_word(word * _WORD_BITS + row, column, is_kept))
            with when((thread < _WORD_BITS) & (kept_rows >> thread % _WORD_BITS & 1 != 0)):
                position = first_position + gpu.popcount(kept_rows & (1 << thread) - 1)
                kept.indices[position], kept.scores[position] = decode_index(key), decode_score(key)
            gpu.barrier()
            with when(count >= max_count):
                break_()
        gpu.barrier()
        with when(thread == 0):
            kept.count[0] = count.to(i32)
