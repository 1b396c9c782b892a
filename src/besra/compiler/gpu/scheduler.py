"""The GPU scheduler: a list of launches, and the dependencies that let independent branches run concurrently.

A launch depends on an earlier one if either writes a buffer that the other accesses. The arguments that a
kernel writes are derived from its IR. Sets of launches are bit masks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from besra.compiler.memory_planner import Buffer, get_buffers
from besra.compiler.steps import HostStep, Schedule, ScheduledStage, Step
from besra.compiler.views import StridedView
from besra.devices.gpu.base import Gpu
from besra.jit import Call

_MAX_REORDER_DISTANCE = 48
"""In launches. It bounds the memory cost of concurrency, which delays the reuse of buffers."""


class PlannedLaunch(NamedTuple):
    step: Step
    call: Call
    read_set: set[Buffer]
    """The buffers that the kernel reads and does not write."""
    write_set: set[Buffer]


def plan_launch(step: Step, call: Call, device: Gpu) -> PlannedLaunch:
    accessed = {buffer for argument in call.arguments for buffer in get_buffers(argument)}
    written = {call.arguments[i].buffer for i in device.get_source(call.specialization).written_arguments}
    return PlannedLaunch(step, call, accessed - written, written)


def list_launches(steps: Sequence[Step | HostStep], device: Gpu) -> list[PlannedLaunch | HostStep]:
    """Return a launch for each call whose results are used, unlike those of a step that another inlines.

    Steps are not tiled, as a GPU has no cache to keep a fusion group in.
    """
    launches: list[PlannedLaunch | HostStep] = []
    live_buffers: set[Buffer] = set()
    for step in reversed(steps):
        if isinstance(step, HostStep):
            launches.append(step)
            live_buffers.update(x.address.buffer for x in step.operands if isinstance(x, StridedView))
            continue
        for launch in (plan_launch(step, call, device) for call in reversed(step.emit_all_rows())):
            if any(buffer in live_buffers or not buffer.is_in_arena for buffer in launch.write_set):
                launches.append(launch)
                live_buffers |= launch.read_set | launch.write_set
    return launches[::-1]


def schedule_launches(launches: Sequence[PlannedLaunch | HostStep]) -> Schedule:
    """Return one stage per launch, with `Call.dependencies` set."""
    ancestors = _find_ancestors(launches)
    stages: list[ScheduledStage] = []
    call_indices: dict[int, int] = {}  # which do not count host steps
    for index, launch in enumerate(launches):
        if isinstance(launch, HostStep):
            stages.append(launch)
            continue
        parents = tuple(call_indices[x] for x in _find_parents(ancestors, index) if x in call_indices)
        call_indices[index] = len(call_indices)
        stages.append([[(launch.step, launch.call._replace(dependencies=parents))]])
    return Schedule(stages, _find_release_indices(ancestors))


def _find_ancestors(launches: Sequence[PlannedLaunch | HostStep]) -> list[int]:
    """For each launch, return all launches that finish before it starts. A host step is a barrier."""
    ancestors: list[int] = []
    writer, readers = defaultdict[Buffer, int](int), defaultdict[Buffer, int](int)
    first_concurrent = 0
    for index, launch in enumerate(launches):
        if isinstance(launch, HostStep):
            ancestors.append((1 << index) - 1)
            first_concurrent = index + 1
            continue
        mask = (1 << max(first_concurrent, index - _MAX_REORDER_DISTANCE)) - 1
        for buffer in launch.read_set | launch.write_set:
            mask |= writer[buffer] | (readers[buffer] if buffer in launch.write_set else 0)
        ancestors.append(mask)
        for buffer in launch.read_set:
            readers[buffer] |= mask | 1 << index
        for buffer in launch.write_set:
            writer[buffer], readers[buffer] = mask | 1 << index, 0
    return ancestors


def _find_parents(ancestors: Sequence[int], index: int) -> Iterator[int]:
    """Yield the direct dependencies of a launch: the transitive reduction of `ancestors`."""
    remaining = ancestors[index]
    while remaining:
        yield (parent := remaining.bit_length() - 1)
        remaining &= ~(ancestors[parent] | 1 << parent)


def _find_release_indices(ancestors: Sequence[int]) -> list[int]:
    """For each launch, return the index from which all launches wait for it, and may reuse its memory."""
    releases = list(range(1, len(ancestors) + 1))
    for index, mask in enumerate(ancestors):
        for earlier in range(max(0, index - _MAX_REORDER_DISTANCE), index):
            if not mask >> earlier & 1:
                releases[earlier] = index + 1
    return releases
