"""NMS on the CPU. It groups the candidates by class, suppresses on R-trees, and then merges."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.nms import NmsProblem, ScoreSelection, SelectionWorkspace, allocate_sorter
from besra.compiler.memory_planner import allocate_buffer
from besra.compiler.steps import TaskMemory
from besra.jit import Call
from besra.kernels.cpu import nms as kernels
from besra.kernels.cpu.nms import LARGE_INPUT_THRESHOLD, SHARD_COUNT, SHARD_PADDING, ClassGroups
from besra.kernels.cpu.rtree import get_bytes_per_entry

_MIN_PARALLEL_CANDIDATES = 2**14  # fewer candidates seldom pay for waking a thread
_CYCLES_PER_CANDIDATE = 200
_TOP_K_GROWTH_FACTOR = 8


class _NmsCalls(NamedTuple):
    """A sequence of calls, of which threads can partition the suppression."""

    prologue: list[Call]
    emit_suppression: Callable[[range], Call]
    epilogue: list[Call]

    def serialize(self) -> list[Call]:
        return [*self.prologue, self.emit_suppression(range(SHARD_COUNT)), *self.epilogue]

    def add_steps(self, lowering: Lowering, candidate_count: int) -> None:
        if candidate_count < _MIN_PARALLEL_CANDIDATES:
            lowering.add_unpartitioned_step(*self.serialize())
            return
        cycles = candidate_count * _CYCLES_PER_CANDIDATE
        lowering.add_unpartitioned_step(*self.prologue)
        lowering.add_parallel_step(SHARD_COUNT, self.emit_suppression, cycles)
        lowering.add_unpartitioned_step(*self.epilogue)


def _build_calls(problem: NmsProblem) -> _NmsCalls:
    capacity, parameters, method = problem.capacity, problem.parameters, problem.method
    partition_count = SHARD_COUNT if capacity >= _MIN_PARALLEL_CANDIDATES else 1
    groups = ClassGroups(allocate_buffer(8 * capacity), allocate_buffer(4 * (capacity + 2)))
    sorter = allocate_sorter(capacity, partition_count)
    entry_count, is_large = capacity + partition_count * SHARD_PADDING, capacity > LARGE_INPUT_THRESHOLD
    trees = allocate_buffer(entry_count * get_bytes_per_entry(problem.boxes.element))
    operands = problem.boxes, groups, parameters, problem.top_k, trees, sorter
    indices, scores, count = problem.outputs
    return _NmsCalls(
        [kernels.group_by_class(problem.scores, problem.class_ids, problem.count, capacity, groups, sorter)],
        lambda shards: kernels.suppress_groups(*operands, shards.start, shards.stop, method, is_large),
        [kernels.merge_groups(groups, parameters, sorter, indices, scores, count, problem.is_per_class)],
    )


def add_nms_steps(lowering: Lowering, problem: NmsProblem) -> None:
    _build_calls(problem).add_steps(lowering, problem.capacity if problem.class_ids else 0)


def add_selection_steps(lowering: Lowering, selection: ScoreSelection) -> None:
    """Run NMS on the top k scores, and repeat with a larger k only while the result may be inexact."""
    class_count = selection.matrix.class_count - (selection.background_id >= 0)
    capacity, lanes = selection.max_rows_per_image * class_count + 1, lowering.lanes
    max_k = selection.top_k if selection.top_k and class_count == 1 else capacity  # NMS sees no others
    k_values = [int(min(max_k, 2 * selection.max_detections + 32))]
    while k_values[-1] < max_k and 2 * k_values[-1] < capacity:
        k_values.append(min(max_k, k_values[-1] * _TOP_K_GROWTH_FACTOR))

    def iterate_attempts(images: range) -> Iterator[_NmsCalls]:
        workspace, sorter = SelectionWorkspace(selection, capacity), allocate_sorter(capacity)
        prologue, emit_suppression, epilogue = _build_calls(workspace.problem)
        for image in images:
            arguments, commit = selection.get_filter_arguments(image), workspace.emit_commit(image)
            for k in k_values:
                select = kernels.select_candidates(*arguments, k, max_k, workspace.candidates, sorter, lanes)
                yield _NmsCalls([select, *prologue], emit_suppression, [*epilogue, commit])

    def emit(_: TaskMemory, images: range) -> Iterator[Call]:
        return (call for attempt in iterate_attempts(images) for call in attempt.serialize())

    image_count = selection.image_count
    if image_count == len(k_values) == 1:
        next(iterate_attempts(range(1))).add_steps(lowering, capacity)
    else:
        lowering.add_step(image_count, emit, image_count * k_values[0] * _CYCLES_PER_CANDIDATE)
