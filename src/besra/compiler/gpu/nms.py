"""NMS on a GPU. It has two algorithms: sort and bitmask, or one block per bucket of classes."""

from collections.abc import Iterator
from dataclasses import replace

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.nms import NmsProblem, ScoreSelection, SelectionWorkspace
from besra.compiler.memory_planner import allocate_buffer
from besra.jit import Call
from besra.jit.gpu_intrinsics import BLOCK_SIZE, limit_grid
from besra.kernels.gpu import nms_bitmask, nms_per_class
from besra.kernels.gpu.nms_bitmask import CHUNK_SIZE, WORDS_PER_ROW
from besra.kernels.gpu.nms_per_class import ClassBuckets, NmsCandidates
from besra.kernels.gpu.sorting import MERGE_FAN_IN

_MAX_BITMASK_ONLY_CAPACITY = 8 * CHUNK_SIZE
"""Up to this size, comparing the class IDs of all pairs costs less than launching both algorithms."""
_DEFAULT_BUCKET_COUNT = 128  # thread blocks, for class IDs that may be any integers


def add_nms_steps(lowering: Lowering, problem: NmsProblem) -> None:
    lowering.add_unpartitioned_step(*_emit_nms(problem))


def add_selection_steps(lowering: Lowering, selection: ScoreSelection) -> None:
    workspace = SelectionWorkspace(selection, selection.max_rows_per_image * selection.matrix.class_count + 1)
    nms_calls = list(_emit_nms(workspace.problem))
    for image in range(selection.image_count):
        arguments = selection.get_filter_arguments(image)
        select = nms_per_class.select_all_candidates(*arguments, workspace.candidates)
        lowering.add_unpartitioned_step(select, *nms_calls, workspace.emit_commit(image))


def _emit_nms(problem: NmsProblem) -> Iterator[Call]:
    """If both algorithms apply, both are launched: the class IDs select one, and the other gets no work."""
    boxes, capacity, parameters = problem.boxes, problem.capacity, problem.parameters
    candidates = NmsCandidates(problem.scores, problem.class_ids, problem.count, capacity)
    is_fast = problem.method == "fast"
    if problem.method not in ("hard", "fast") or problem.top_k is not None or problem.is_per_class:
        yield from _emit_per_class_nms(problem, candidates)
        return
    kept, run_length = nms_bitmask.NmsOutputs(*problem.outputs), 1
    keys, scratch_keys = allocate_buffer(8 * capacity), allocate_buffer(8 * capacity)
    masks = None if is_fast else allocate_buffer(8 * WORDS_PER_ROW * min(capacity, CHUNK_SIZE))
    chunks = nms_bitmask.BitmaskChunk(allocate_buffer(4), keys, allocate_buffer(4 * capacity), masks)
    launches_both = problem.class_ids and not is_fast and capacity > _MAX_BITMASK_ONLY_CAPACITY
    per_class_count = allocate_buffer(4) if launches_both else None
    yield limit_grid(nms_bitmask.compact_keys(candidates, chunks, kept, per_class_count), BLOCK_SIZE)
    while run_length < max(capacity, 2):
        yield limit_grid(nms_bitmask.merge_runs(keys, scratch_keys, run_length, chunks), capacity)
        keys, scratch_keys, run_length = scratch_keys, keys, run_length * MERGE_FAN_IN
    if per_class_count:
        yield from _emit_per_class_nms(problem, replace(candidates, count=per_class_count))
    chunks = replace(chunks, keys=keys)
    find_overlaps = nms_bitmask.mark_overlapped if is_fast else nms_bitmask.compute_overlap_mask
    for first in range(0, capacity, CHUNK_SIZE):
        size = min(CHUNK_SIZE, capacity - first)
        call = find_overlaps(boxes, candidates, chunks, first, kept, parameters)
        yield limit_grid(call, size * max(WORDS_PER_ROW, 0 if is_fast else size // 8))
        yield limit_grid(nms_bitmask.scan_overlap_mask(chunks, first, kept, parameters), BLOCK_SIZE)


def _emit_per_class_nms(problem: NmsProblem, candidates: NmsCandidates) -> Iterator[Call]:
    capacity, parameters, (indices, scores, count) = problem.capacity, problem.parameters, problem.outputs
    bucket_count = (problem.class_count or _DEFAULT_BUCKET_COUNT) if problem.class_ids else 1
    keys, kept_keys, spans = (allocate_buffer(8 * n) for n in (capacity, capacity, bucket_count))
    buckets = ClassBuckets(bucket_count, keys, kept_keys, spans)
    operands = problem.boxes, candidates, buckets, parameters
    call = nms_per_class.suppress_buckets(*operands, problem.top_k, problem.method)
    yield call._replace(block_count=bucket_count)
    merge = nms_per_class.merge_buckets(buckets, parameters, indices, scores, count, problem.is_per_class)
    yield limit_grid(merge, capacity)
