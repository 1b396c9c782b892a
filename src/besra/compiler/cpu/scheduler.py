"""The CPU scheduler: depth-first fusion of steps, and partitioning of their rows among threads.

Run one after another, large layers would pass every feature map through the outer caches. So consecutive
steps form a fusion group, in which each step computes a row tile just before the next one needs it.
A feature map that only the group reads becomes a small ring buffer of rows, which stays in L2.

Each thread runs the entire group on its own range of rows, with no barrier between the steps.
The cost is that the halo rows at the boundary of two ranges are computed twice.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain

from besra.compiler.cpu.row_skipping import emit_tile
from besra.compiler.options import CostModel
from besra.compiler.steps import (
    Consumer,
    ConsumerTable,
    HostStep,
    Schedule,
    ScheduledStage,
    ScheduledTask,
    Step,
    TaskMemory,
    find_consumers,
    split_range,
)
from besra.compiler.views import BlockedBuffer
from besra.devices import Device
from besra.support.integers import next_power_of_two


def get_tile_size(step: Step, costs: CostModel) -> int:
    """Return the rows that `step` computes per call. The default is even, as kernels unroll by 2."""
    assert step.output
    return step.row_tile_size or 2 * math.ceil(costs.row_tile_pixels / 2 / step.output.width)


def _count_required_rows(use: Consumer, output_row_count: int) -> int:
    """Return how many input rows a tile of `output_row_count` rows in the middle of the output needs."""
    start = max(0, (use.step.row_count - output_row_count) // 2)
    return len(use.input.get_required_rows(range(start, min(use.step.row_count, start + output_row_count))))


def _count_halo_rows(use: Consumer, output_halo: float) -> float:
    scale = use.input.storage.row_count / use.step.row_count
    return output_halo * scale + max(0, _count_required_rows(use, 1) - scale)


def _count_channel_parts(step: Step, task_count: int) -> int:
    """Each part of the channels repeats the work on the inputs, so rows come first if they divide evenly."""
    divisors = [n for n in range(1, min(step.channel_block_count, task_count) + 1) if task_count % n == 0]
    unit_count = math.ceil(step.row_count / step.row_alignment)
    for count in [] if step.skip_condition else divisors:
        row_parts = task_count // count
        if unit_count % row_parts == 0 and row_parts * step.row_tile_size <= unit_count * step.row_alignment:
            return count
    return divisors[-1]


class CpuScheduler:
    def __init__(self, steps: Sequence[Step | HostStep], device: Device, costs: CostModel) -> None:
        self._steps, self._costs = steps, costs
        self._thread_count, self._target = device.threads, device.target
        self._consumers = find_consumers(step for step in steps if isinstance(step, Step))

    def build_schedule(self, check_memory: Callable[[int], None]) -> Schedule:
        groups = self._find_fusion_groups()
        check_memory(self._count_peak_bytes(groups))  # before an oversized network's many calls are built
        stages: list[ScheduledStage] = []
        for group in groups:
            stages += [group] if isinstance(group, HostStep) else self._build_stages(group)
        cycles = sum(step.cycles for step in self._steps if isinstance(step, Step))
        is_long_running = cycles > self._costs.max_task_cycles * self._thread_count
        return Schedule(stages, range(1, len(stages) + 1), is_long_running)

    def _find_fusion_groups(self) -> list[list[Step] | HostStep]:
        """Return the partition into fusion groups that saves the most cycles, by dynamic programming."""
        best: list[tuple[float, list[Step] | HostStep]] = [(0.0, [])]  # each prefix's saving and last group
        for stop, last in enumerate(self._steps, 1):
            candidates = [(best[-1][0], last if isinstance(last, HostStep) else [last])]
            for saving, group in self._iterate_groups_ending_at(stop):
                candidates.append((best[stop - len(group)][0] + saving, group))
            best.append(max(candidates, key=lambda candidate: candidate[0]))
        groups, stop = [], len(self._steps)
        while stop:
            groups.append(last_group := best[stop][1])
            stop -= 1 if isinstance(last_group, HostStep) else len(last_group)
        return groups[::-1]

    def _count_peak_bytes(self, groups: Sequence[list[Step] | HostStep]) -> int:
        """Return the peak size of the live feature maps that cannot be ring buffers."""
        native_groups = [group for group in groups if isinstance(group, list)]
        group_indices = {step: index for index, group in enumerate(native_groups) for step in group}
        changes = [0] * (len(native_groups) + 1)
        for step, index in group_indices.items():
            if step.output and not self._is_internal(step, native_groups[index]):
                last_index = max([index, *(group_indices[use.step] for use in self._consumers[step.output])])
                changes[index] += step.output.buffer.size
                changes[last_index + 1] -= step.output.buffer.size
        return max(accumulate(changes))

    def _iterate_groups_ending_at(self, stop: int) -> Iterator[tuple[float, list[Step]]]:
        """Yield the cycles saved per thread, and the group, for each group that fits L2, shortest first."""
        costs, thread_count, cache_bytes = self._costs, self._thread_count, self._target.l2_cache_bytes
        group: list[Step] = []
        halos: dict[Step, float] = {}  # rows that two adjacent threads both compute
        saving, footprint = 0.0, 0
        for step in reversed(self._steps[max(0, stop - costs.max_fusion_group_size) : stop]):
            if isinstance(step, HostStep) or not (output := step.output) or output.batch_size > 1:
                return
            uses = self._add_halo(step, halos)
            group.insert(0, step)
            footprint += step.weight_bytes
            if self._is_internal(step, group):
                live_rows = [_count_required_rows(use, get_tile_size(use.step, costs)) for use in uses]
                ring_size = next_power_of_two(max(live_rows, default=1))
                footprint += output.allocate_rows(min(output.row_count, ring_size)).size
                thread_bytes = output.buffer.size / thread_count
                saving += thread_bytes * costs.spill_cycles_per_byte * min(1, 2 * thread_bytes / cache_bytes)
            if footprint + max(member.scratch_bytes for member in group) > 0.75 * cache_bytes:
                return
            saving -= costs.row_tile_cycles * (step.row_count / get_tile_size(step, costs) / thread_count)
            if thread_count > 1:
                halo_cycles = (0.5 if thread_count == 2 else 1) * step.cycles * halos[step] / step.row_count
                saving += costs.barrier_cycles * (len(group) > 1) - halo_cycles
            if len(group) > 1:
                yield saving, group.copy()

    def _add_halo(self, step: Step, halos: dict[Step, float]) -> list[Consumer]:
        """Add `step` to the `halos` of the later steps in its group, and return its uses among those."""
        uses = [use for use in self._consumers[step.output] if use.step in halos]
        halos[step] = max((_count_halo_rows(use, halos[use.step]) for use in uses), default=0)
        return uses

    def _is_internal(self, step: Step, group: Sequence[Step]) -> bool:
        """Return whether only steps of `group` read the output of `step`."""
        return step.can_use_ring and all(use.step in group for use in self._consumers[step.output])

    def _build_stages(self, group: list[Step]) -> Iterator[list[ScheduledTask]]:
        """Yield one stage, or several if a task would exceed `max_task_cycles`."""
        sinks = [step for step in group if len(group) == 1 or not self._is_internal(step, group)]
        cycles, costs = sum(step.cycles for step in group), self._costs
        task_limits = [x.channel_block_count * math.ceil(x.row_count / x.row_alignment) for x in sinks]
        max_tasks = max(task_limits, default=0)
        thread_count = max(1, min(self._thread_count, int(cycles // costs.min_task_cycles), max_tasks))
        stage_count = min(math.ceil(cycles / thread_count / costs.max_task_cycles), max_tasks // thread_count)
        task_count = max(1, stage_count) * thread_count
        part_count = task_count * (2 if self._prefers_cyclic_partition(group, task_count, max_tasks) else 1)
        parts = [self._build_task(group, sinks, index, part_count) for index in range(part_count)]
        for first in range(0, task_count, thread_count):
            yield [list(chain(*parts[first + i :: task_count])) for i in range(thread_count)]

    def _prefers_cyclic_partition(self, group: list[Step], task_count: int, max_tasks: int) -> bool:
        """Skipped rows are contiguous, so tasks with two distant ranges each are balanced better."""
        halos: dict[Step, float] = {}
        for step in reversed(group):
            self._add_halo(step, halos)
        halo_cycles = task_count * sum(x.cycles * halos[x] / x.row_count for x in group)
        skippable_cycles = sum(x.cycles for x in group if x.skip_condition and x.channel_block_count == 1)
        return 1 < task_count <= max_tasks // 8 and halo_cycles < 0.1 * skippable_cycles

    def _build_task(self, group: list[Step], sinks: list[Step], index: int, count: int) -> ScheduledTask:
        """Return task `index` of `count`. Tasks partition the rows, and an unfused step's channel blocks."""
        channel_parts = _count_channel_parts(group[0], count) if len(group) == 1 else 1
        row_part, channel_part = divmod(index, channel_parts)
        sink_rows = {x: rows for x in sinks if (rows := x.partition_rows(row_part, count // channel_parts))}
        tiles, ring_sizes = list(sink_rows.items()), dict[BlockedBuffer, int]()
        if len(group) > 1:
            tiles, ring_sizes = _FusionSimulator(group, self._consumers, sink_rows, self._costs).simulate()
        memory, task = TaskMemory(ring_sizes, (channel_part, channel_parts)), ScheduledTask()
        for step, rows in tiles:
            needs_tiling = step.skip_condition and not step.pixel_runs and len(tiles) == 1
            for tile in split_range(rows, get_tile_size(step, self._costs)) if needs_tiling else [rows]:
                task += [(step, x) for x in emit_tile(step, memory, tile)]
        return task


class _FusionSimulator:
    """Simulates one task of a fusion group, to find the order of its row tiles and its ring buffer sizes."""

    def __init__(
        self, group: list[Step], consumers: ConsumerTable, sink_rows: dict[Step, range], costs: CostModel
    ) -> None:
        self._sinks, self._costs = list(sink_rows), costs
        self._producers = {step.output: step for step in group}
        self._uses = {step: [use for use in consumers[step.output] if use.step in group] for step in group}
        self._pending: dict[Step, range] = {}
        for step in reversed(group):
            ranges = [rows for rows in [sink_rows.get(step), *self._get_live_rows(step)] if rows]
            starts, stops = [rows.start for rows in ranges], [rows.stop for rows in ranges]
            self._pending[step] = range(min(starts, default=0), max(stops, default=0))
        self._tiles: list[tuple[Step, range]] = []
        self._max_live_rows = {step: 1 for step in group if step not in sink_rows}

    def simulate(self) -> tuple[list[tuple[Step, range]], dict[BlockedBuffer, int]]:
        while unfinished := [step for step in self._sinks if self._pending[step]]:
            step = min(unfinished, key=lambda step: self._pending[step].start / step.row_count)
            row_count = 1 if step.row_tile_size else get_tile_size(step, self._costs)
            self._compute_rows(step, self._pending[step].start + row_count)
        # Even a ring buffer as large as its feature map is private, so threads never share its cache lines.
        live_rows = self._max_live_rows.items()
        return self._tiles, {step.output: next_power_of_two(n) for step, n in live_rows if step.output}

    def _get_live_rows(self, step: Step) -> list[range]:
        """Return the output rows of `step` that each unfinished consumer still needs."""
        return [x.input.get_required_rows(rows) for x in self._uses[step] if (rows := self._pending[x.step])]

    def _compute_rows(self, step: Step, stop: int) -> None:
        """Schedule the pending rows of `step` before `stop`, each tile after the input rows that it needs."""
        while (pending := self._pending[step]) and pending.start < stop:
            end = pending.start - pending.start % step.row_alignment + get_tile_size(step, self._costs)
            rows = pending[: (end if step.row_tile_size else min(end, stop)) - pending.start]
            for step_input in step.inputs:
                if step_input.storage in self._producers and (required := step_input.get_required_rows(rows)):
                    self._compute_rows(self._producers[step_input.storage], required.stop)
            if step in self._max_live_rows:
                oldest = min([rows.start, *(live.start for live in self._get_live_rows(step) if live)])
                self._max_live_rows[step] = max(self._max_live_rows[step], rows.stop - oldest)
            self._tiles.append((step, rows))
            self._pending[step] = self._pending[step][len(rows) :]
