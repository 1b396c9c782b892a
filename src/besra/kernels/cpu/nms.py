"""Greedy hard NMS, Soft-NMS and Fast NMS on an R-tree, for every operator that suppresses boxes.

NMS has three kernels, so that threads can share the second: `group_by_class` partitions the candidates,
`suppress_groups` runs NMS in each group, and `merge_groups` sorts the kept candidates by score.
`parameters` are the float64 values (IoU threshold, maximum count, sigma, minimum score).
"""

from dataclasses import dataclass
from functools import partial

from besra.graph.reference.nms import NmsAlgorithm
from besra.jit import F32Ptr, F64Ptr, Float, I32Ptr, I64Ptr, Int, U8Ptr, kernel
from besra.jit.control import break_, loop, when, while_
from besra.jit.intrinsics import iota, iterate_active_lanes, load_acquire, minimum, where
from besra.jit.ir import f32, f64, i32, i64, u32
from besra.jit.values import Pointer, Value, Variable, literal
from besra.kernels.boxes import ranking
from besra.kernels.boxes.geometry import BoxArray
from besra.kernels.boxes.ranking import EMPTY_KEY, KeySorter, decode_index, decode_score, encode_key, pack_key
from besra.kernels.boxes.score_matrix import PENDING, ScoreMatrix, SizeFilter, TopKCandidates
from besra.kernels.cpu.rtree import FANOUT, RTree, get_bytes_per_entry
from besra.kernels.elementwise import iterate_vectors

LARGE_INPUT_THRESHOLD = 2**17
"""With more candidates than this, the tree exceeds the cache, and best-first order becomes slow."""
SHARD_COUNT = 64
"""The number of parts into which threads can divide the groups."""
SHARD_PADDING = 3 * FANOUT
"""The extra entries in each shard's workspace, as not all of a tree's nodes are full."""


@dataclass(frozen=True)
class ClassGroups:
    keys: I64Ptr
    starts: I32Ptr
    """The group count, then each group's start index in `keys`, then the last group's stop index."""


@kernel
def group_by_class(
    scores: F32Ptr,
    class_ids: I32Ptr | None,
    count: I32Ptr,
    capacity: Int,
    groups: ClassGroups,
    sorter: KeySorter,
) -> None:
    """Entries with a NaN score are ignored."""
    keys, starts, key_count = groups.keys, groups.starts, Variable(0)
    for i in loop(minimum(count[0].to(i64), capacity)):
        keys[key_count] = encode_key(scores[i], i) if class_ids is None else pack_key(class_ids[i], i)
        key_count += (scores[i] == scores[i]).to(i64)
    group_count = Variable((key_count > 0).to(i64))
    starts[1] = 0
    if class_ids is not None:
        sorter.sort(keys, key_count.get(), upper_only=True)
        previous = Variable(keys[0] >> 32)
        for i in loop(key_count):
            class_id, index = keys[i] >> 32, decode_index(keys[i])
            keys[i], starts[1 + group_count] = encode_key(scores[index], index), i.to(i32)
            group_count += (class_id != previous).to(i64)
            previous.set(class_id)
    starts[0], starts[1 + group_count] = group_count.to(i32), key_count.to(i32)


@kernel
def suppress_groups(
    boxes: BoxArray,
    groups: ClassGroups,
    parameters: F64Ptr,
    top_k: Int | None,
    workspace: U8Ptr,
    sorter: KeySorter,
    start_shard: Int,
    stop_shard: Int,
    method: NmsAlgorithm,
    is_large: bool,
) -> None:
    """Move each group's kept keys to its start, sorted, and terminated by `EMPTY_KEY` unless all are kept."""
    group_count = groups.starts[0].to(i64)
    counters = sorter.counters + start_shard * ranking.RADIX
    total = groups.starts[1 + group_count].to(i64)
    threshold = literal(0, boxes.element) if method == "gaussian" else parameters[0].to(boxes.element)
    boxes = boxes.bind_threshold(threshold)
    for index in loop(group_count):
        start, stop = groups.starts[1 + index].to(i64), groups.starts[2 + index].to(i64)
        with when((start * SHARD_COUNT >= start_shard * total) & (start * SHARD_COUNT < stop_shard * total)):
            keys, count = groups.keys + start, stop - start
            group_sorter = KeySorter(sorter.scratch + start, counters)
            if top_k is not None:
                with when(count > top_k):
                    group_sorter.sort(keys, count)
            memory = workspace + (start + start_shard * SHARD_PADDING) * get_bytes_per_entry(boxes.element)
            tree = RTree(boxes, threshold, memory, count if top_k is None else minimum(count, top_k))
            if method == "fast":
                kept_count = _run_fast_nms(tree, keys, group_sorter, parameters)
            else:
                kept_count = _run_greedy_nms(tree, keys, group_sorter, parameters, method, is_large)
            with when(kept_count < count):
                keys[kept_count] = EMPTY_KEY


def _load_max_count(parameters: Pointer) -> Value:
    return load_acquire(parameters + 1)  # another thread sets it to 0 to cancel


def _run_fast_nms(tree: RTree, keys: Pointer, sorter: KeySorter, parameters: Pointer) -> Value:
    """Replace `keys`, whose indices ascend, with those that no better key overlaps. Return their count."""
    sorter.sort(keys, tree.count, upper_only=True)
    tree.build_tree(keys, sorter)
    tree.write_leaf_indices(leaves := sorter.scratch)
    position, count = Variable(0), Variable(0)
    with while_(lambda: (count.to(f64) < _load_max_count(parameters)) & (position < tree.count)):
        keys[count] = key = keys[position]
        count += (~tree.has_better_neighbor(key, leaves[position])).to(i64)
        position += 1
    return count.get()


def _run_greedy_nms(
    tree: RTree, keys: Pointer, sorter: KeySorter, parameters: Pointer, method: NmsAlgorithm, is_large: bool
) -> Value:
    """Write the kept keys to `keys`, and return their count."""
    tree.build_tree(keys, sorter)
    load_max_count = partial(_load_max_count, parameters)
    sigma = parameters[2].to(f32)
    min_score = parameters[3].to(f32)
    count = Variable(0)

    decay = partial(ranking.decay_keys, method=method, sigma=sigma, min_score=min_score)
    if is_large and method == "hard":
        with when((tree.count > LARGE_INPUT_THRESHOLD) & (load_max_count() > LARGE_INPUT_THRESHOLD)):
            for key in tree.iterate_kept(sorter.scratch, is_running=lambda: load_max_count() > 0):
                keys[count] = key
                count += 1
            sorter.sort(keys, count.get())
            count.set(minimum(count.to(f64), load_max_count()).to(i64))
    with while_(lambda: (count.to(f64) < load_max_count()) & (tree.get_best_key() != EMPTY_KEY)):
        keys[count] = best = tree.get_best_key()
        # After the first kept box, `min_score` applies to all candidates, even those that never decay.
        tree.suppress_neighbors(best, (count == 0) & (method != "hard"), decay)
        count += 1
    return count.get()


@kernel
def merge_groups(
    groups: ClassGroups,
    parameters: F64Ptr,
    sorter: KeySorter,
    indices: I64Ptr,
    scores: F32Ptr,
    count: I32Ptr,
    is_per_class: bool,
) -> None:
    """With `is_per_class`, the groups are only concatenated."""
    keys = groups.keys
    group_count = groups.starts[0].to(i64)
    kept_count = Variable(0)
    for index in loop(group_count):
        for i in loop(groups.starts[1 + index].to(i64), groups.starts[2 + index].to(i64)):
            with when(keys[i] == EMPTY_KEY):
                break_()
            keys[kept_count] = keys[i]
            kept_count += 1
    if not is_per_class:
        with when(group_count > 1):
            sorter.sort(keys, kept_count.get())
        is_truncated = kept_count.to(f64) > parameters[1]
        kept_count.set(where(is_truncated, parameters[1].to(i64), kept_count))
    for i in loop(kept_count):
        indices[i], scores[i] = decode_index(keys[i]), decode_score(keys[i])
    count[0] = kept_count.to(i32)


@kernel
def select_candidates(
    matrix: ScoreMatrix,
    image: Int,
    background_id: Int,
    threshold: Float,
    size_filter: SizeFilter | None,
    k: Int,
    max_k: Int,
    result: TopKCandidates,
    sorter: KeySorter,
    lanes: int,
) -> None:
    """Select the best candidates in `matrix` for NMS, truncating them to `k` whenever they exceed 2 * k.

    Candidates after the best `max_k` cannot change the result, so they do not count as excluded.
    """
    first_row, row_count = matrix.get_row_range(image)
    row_count = where(matrix.kept_counts[image] == PENDING, row_count, 0)
    scores = matrix.scores + first_row * matrix.class_count
    class_count = matrix.class_count.to(i32)
    keys, count, cutoff_key = result.keys + 1, Variable(0), Variable(EMPTY_KEY)
    min_score = Variable(threshold)
    class_ids = Variable(iota(lanes) % class_count)
    for start, mask in iterate_vectors(0, row_count * matrix.class_count, lanes):
        vector = scores.load(start, lanes, mask)
        passes = (vector > threshold) & (vector >= min_score) & (class_ids != background_id.to(i32))
        for lane in iterate_active_lanes(passes if mask is None else passes & mask):
            row = ((start + lane).to(u32) // class_count.to(u32)).to(i64)  # a 64-bit division is far slower
            class_id = start + lane - row * matrix.class_count
            keys[count] = key = encode_key(scores[start + lane], class_id * row_count + row)
            box = matrix.boxes.load_box(first_row, row, class_id) if size_filter else None
            is_valid = size_filter.accepts_box(box) if size_filter and box else True
            count += ((key < cutoff_key) & is_valid).to(i64)
        with when(count > 2 * k):
            sorter.sort(keys, count.get())
            count.set(k)
            cutoff_key.set(keys[k])
            min_score.set(decode_score(cutoff_key))
        class_ids += lanes % class_count
        class_ids.set(where(class_ids >= class_count, class_ids - class_count, class_ids))

    for i in loop(count):
        keys[i] = decode_index(keys[i]) << 32
    sorter.sort(keys, count.get(), upper_only=True)
    for i in loop(count):
        keys[i] = index = keys[i] >> 32
        class_id = (index.to(u32) // row_count.to(u32)).to(i64)
        row = index - class_id * row_count
        matrix.boxes.load_box(first_row, row, class_id).store(result.boxes + 4 * i)
        result.scores[i] = scores[row * matrix.class_count + class_id]
        result.class_ids[i] = class_id.to(i32)
    result.keys[0], result.count[0] = where(k < max_k, cutoff_key, EMPTY_KEY), count.to(i32)
