"""Greedy hard NMS and Soft-NMS, with one block for each bucket of classes (class_id modulo the bucket count).

Nothing is sorted: a block reduction finds the best key, each thread decays its part of the other keys, and
this repeats. Classes that collide in a bucket do not suppress each other.
"""

from dataclasses import dataclass

from besra.graph.reference.nms import NmsAlgorithm
from besra.jit import F32Ptr, Float, I32Ptr, I64Ptr, Int, Value, Variable, kernel, literal
from besra.jit import gpu_intrinsics as gpu
from besra.jit.control import loop, when, while_
from besra.jit.intrinsics import clamp, minimum, where
from besra.jit.ir import Type, f32, i32, i64, u32
from besra.kernels.boxes.geometry import BoxArray, bind_iou
from besra.kernels.boxes.ranking import EMPTY_KEY, decay_keys, decode_index, decode_score, encode_key
from besra.kernels.boxes.score_matrix import ScoreMatrix, SizeFilter, TopKCandidates
from besra.kernels.gpu.sorting import find_lower_bound
from besra.kernels.gpu.top_k import select_kth_key


@dataclass(frozen=True)
class ClassBuckets:
    count: Int
    keys: I64Ptr
    kept_keys: I64Ptr
    """Each bucket's kept keys, sorted, from the same start index as its `keys`."""
    spans: I32Ptr
    """[bucket, (start, kept count)]"""


@dataclass(frozen=True)
class NmsCandidates:
    """Entries with a NaN score are ignored."""

    scores: F32Ptr
    class_ids: I32Ptr | None
    count: I32Ptr
    capacity: Int

    def get_class_id(self, index: Value) -> Value:
        return literal(0, i32) if self.class_ids is None else self.class_ids[index]

    def fill_bucket(self, buckets: ClassBuckets, bucket: Value) -> tuple[Value, Value]:
        """Write the keys of `bucket`, in any order. Return their start index and their count."""
        count = minimum(self.count[0].to(i64), self.capacity)
        preceding_count = Variable(0)
        key_count = gpu.allocate_shared(i32, 1)

        def get_bucket(index: Value) -> Value:
            remainder = (self.get_class_id(index).view(u32) % buckets.count.to(u32)).to(i64)
            return where(self.scores[index] == self.scores[index], remainder, buckets.count)

        for i in gpu.block_stride_range(count):
            preceding_count += (get_bucket(i) < bucket).to(i64)
        with when(gpu.thread_index() == 0):
            key_count[0] = 0
        start, local_count = gpu.block_reduce(Value.__add__, preceding_count.get()), Variable(0)
        for i in gpu.block_stride_range(count):
            with when(get_bucket(i) == bucket):
                buckets.keys[start + gpu.atomic_add(key_count, 1).to(i64)] = encode_key(self.scores[i], i)
                local_count += 1
        return start, gpu.block_reduce(Value.__add__, local_count.get())


@kernel
def suppress_buckets(
    boxes: BoxArray,
    candidates: NmsCandidates,
    buckets: ClassBuckets,
    parameters: I64Ptr,
    top_k: Int | None,
    method: NmsAlgorithm,
) -> None:
    """With `top_k`, no two classes may share a bucket."""
    element = boxes.element
    threshold = literal(0, element) if method == "gaussian" else decode_float(parameters[0], element)
    max_count = decode_count(parameters[1])
    sigma = decode_float(parameters[2], f32)
    min_score = decode_float(parameters[3], f32)
    for bucket in gpu.block_range(buckets.count):
        start, count = candidates.fill_bucket(buckets, bucket)
        keys = buckets.keys + start
        kept_count = Variable(0)
        local_best = Variable(EMPTY_KEY)
        max_key = literal(EMPTY_KEY, i64) if top_k is None else select_kth_key(keys.load, count, top_k)
        for i in gpu.block_stride_range(count):
            keys[i] = where(keys[i] > max_key, EMPTY_KEY, keys[i])
            local_best.set(minimum(local_best, keys[i]))
        best = Variable(gpu.block_reduce(minimum, local_best.get()))
        with while_(lambda: (kept_count < max_count) & (best != EMPTY_KEY)):
            with when(gpu.thread_index() == 0):
                buckets.kept_keys[start + kept_count] = best
            local_best.set(EMPTY_KEY)
            for i in gpu.block_stride_range(count):
                key = Variable(where(keys[i] == best, EMPTY_KEY, keys[i]))
                with when(key != EMPTY_KEY):
                    best_index, index = decode_index(best), decode_index(key)
                    with when(candidates.get_class_id(index) == candidates.get_class_id(best_index)):
                        iou = bind_iou(boxes, index, key != EMPTY_KEY)(best_index)
                        key.set(decay_keys(key.get(), iou, iou > threshold, method, sigma, min_score))
                keys[i] = key
                local_best.set(minimum(local_best, key))
            best.set(gpu.block_reduce(minimum, local_best.get()))
            kept_count += 1
        with when(gpu.thread_index() == 0):
            buckets.spans[2 * bucket], buckets.spans[2 * bucket + 1] = start.to(i32), kept_count.to(i32)
        gpu.barrier()


@kernel
def merge_buckets(
    buckets: ClassBuckets,
    parameters: I64Ptr,
    indices: I64Ptr,
    scores: F32Ptr,
    count: I32Ptr,
    is_per_class: bool,
) -> None:
    """Merge the kept keys of all buckets. A key's rank is the sum of its ranks in the buckets.

    With `is_per_class`, the buckets are only concatenated.
    """
    total = Variable(0)
    for bucket in loop(buckets.count):
        total += buckets.spans[2 * bucket + 1].to(i64)
    max_count = total.get() if is_per_class else decode_count(parameters[1])
    for index in gpu.grid_stride_range(total):
        key, offset = Variable(EMPTY_KEY), Variable(0)
        for bucket in loop(buckets.count):
            start, length = (buckets.spans[2 * bucket + field].to(i64) for field in (0, 1))
            with when((index >= offset) & (index < offset + length)):
                key.set(buckets.kept_keys[start + index - offset])
            offset += length
        rank = Variable(index if is_per_class else 0)
        for bucket in loop(0 if is_per_class else buckets.count):
            start, length = (buckets.spans[2 * bucket + field].to(i64) for field in (0, 1))
            rank += find_lower_bound((buckets.kept_keys + start).load, length, key.get())
        with when(rank < max_count):
            indices[rank], scores[rank] = decode_index(key), decode_score(key)
    for _ in gpu.grid_stride_range(1):
        count[0] = minimum(total, max_count).to(i32)


@kernel
def select_all_candidates(
    matrix: ScoreMatrix,
    image: Int,
    background_id: Int,
    threshold: Float,
    size_filter: SizeFilter | None,
    result: TopKCandidates,
) -> None:
    """Write every entry of `matrix` to `result`, without compaction. A rejected entry gets a NaN score."""
    first_row, row_count = matrix.get_row_range(image)
    for class_id, row in gpu.grid_stride_ndrange(matrix.class_count, row_count):
        index = class_id * row_count + row
        score = matrix.scores[(first_row + row) * matrix.class_count + class_id]
        passes = Variable((score > threshold) & (class_id != background_id))
        with when(passes):
            (box := matrix.boxes.load_box(first_row, row, class_id)).store(result.boxes + 4 * index)
            passes.set(size_filter is None or size_filter.accepts_box(box))
        result.keys[1 + index], result.class_ids[index] = index, class_id.to(i32)
        result.scores[index] = where(passes, score, float("nan"))
    for _ in gpu.grid_stride_range(1):
        result.keys[0] = EMPTY_KEY
        result.count[0] = (row_count * matrix.class_count).to(i32)


def decode_float(bits: Value, element: Type) -> Value:
    """Convert the `bits` of a float64 to `element` in integer arithmetic, as many GPUs lack float64."""
    if element != f32:
        return bits.view(element)
    rebiased = (bits & 2**63 - 1) - (1023 - 127 << 52)
    rounded = clamp(rebiased + (2**28 - 1) + (rebiased >> 29 & 1) >> 29, 0, 0x7F800000)
    return (rounded | bits >> 63 << 31).to(i32).view(f32)


def decode_count(bits: Value) -> Value:
    """Convert the `bits` of a non-negative integer-valued float64 to int64, saturating at about 2 ** 40."""
    exponent = minimum((bits >> 52) - 1023, 40)
    return where(exponent < 0, 0, (bits & 2**52 - 1 | 2**52) >> 52 - clamp(exponent, 0, 40))
