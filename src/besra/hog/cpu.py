"""The stage tree on the CPU: one fused kernel, which each thread runs on private ring buffers."""

from typing import NamedTuple

import numpy as np

from besra.devices import Cpu, Symbol
from besra.graph import FLOAT, Array
from besra.hog.scan_plan import ScanPlan
from besra.hog.stages import StageTreeBuilder, StageTreeSpec
from besra.kernels.cpu.hog import scan_regions
from besra.kernels.frame_sampling import FrameTables
from besra.media.frames import Frame
from besra.support.integers import next_power_of_two

_MIN_PIXELS_PER_THREAD = 2**16
_MAX_PIXELS_PER_LAUNCH = 2**25  # per thread; about 0.1 s, after which Python can handle Ctrl-C


class _Capacity(NamedTuple):
    width: int
    """Of a region, in pixels."""
    row_bytes: int
    """Of the frame."""
    task_count: int

    def merge(self, other: "_Capacity") -> "_Capacity":
        return _Capacity(*map(max, self, other))


class CpuWorkspace:
    """Buffers and code for any plan that needs no more capacity than `plan` or `previous` does."""

    def __init__(
        self, spec: StageTreeSpec, device: Cpu, plan: ScanPlan, previous: "CpuWorkspace | None"
    ) -> None:
        self._device = device
        required = self._get_requirements(plan)
        self._capacity: _Capacity = required.merge(previous._capacity) if previous else required
        width, row_bytes, task_count = self._capacity
        builder = StageTreeBuilder(spec, width, row_bytes, device)
        self._trees = [builder.build_tree() for _ in range(task_count)]  # keep the ring buffers alive
        frame = FrameTables(*map(Symbol, ("pixels", "rows", "columns", "pixel", "height", "width")))
        regions = Symbol("records"), Symbol("region_count"), plan.records.shape[1], Symbol("claimed")
        tasks = [
            [scan_regions(frame, x, *regions, Symbol("results"), device.target.lanes)] for x in self._trees
        ]
        self._launcher = device.create_launcher(device.compile([tasks, tasks[:1]], flush_denormals=True))
        self._launch_parallel = self._launcher.prepare_launch(0, 1)
        self._launch_serial = self._launcher.prepare_launch(1, 2)
        self._bind_plan(plan)

    def can_run(self, plan: ScanPlan, min_score: float | None) -> bool:
        return plan is self._plan or self._capacity.merge(self._get_requirements(plan)) == self._capacity

    def run(self, frame: Frame, plan: ScanPlan) -> Array:
        results = np.empty(plan.result_offsets[-1], FLOAT)
        if plan is not self._plan:
            self._bind_plan(plan)
        self._launcher.bind_value("pixels", frame.pixels.ctypes.data)
        self._launcher.bind_value("results", results.ctypes.data)
        for index in range(self._launch_count):  # interleaving gives each launch large and small regions
            self._claimed[index :: self._launch_count] = 0
            self._launch()
        return results

    def select_scores(self, frame: Frame, plan: ScanPlan, min_score: float) -> tuple[Array, Array]:
        scores = self.run(frame, plan)
        indices = np.flatnonzero(scores >= min_score)
        return indices, scores[indices]

    def _get_requirements(self, plan: ScanPlan) -> _Capacity:
        sizes = plan.regions.size
        max_useful_threads = 1 + int(sizes.prod(1).sum()) // _MIN_PIXELS_PER_THREAD
        width, row_bytes = int(sizes[:, 0].max()), int(plan.sampling.columns[0].max()) + 1
        task_count = min(self._device.threads, len(sizes), max_useful_threads)
        return _Capacity(width + -width % 64, next_power_of_two(row_bytes), task_count)

    def _bind_plan(self, plan: ScanPlan) -> None:
        self._plan = plan
        self._claimed = np.ones(len(plan.records), np.int64)  # a thread claims a region by setting its flag
        task_count = self._get_requirements(plan).task_count
        self._launch_count = 1 + int(plan.regions.size.prod(1).sum()) // task_count // _MAX_PIXELS_PER_LAUNCH
        self._launch = self._launch_parallel if task_count > 1 else self._launch_serial
        rows, columns, pixel = plan.sampling
        arrays = {"rows": rows, "columns": columns, "pixel": pixel, "records": plan.records}
        for name, array in [*arrays.items(), ("claimed", self._claimed)]:
            self._launcher.bind_value(name, array.ctypes.data)
        self._launcher.bind_value("height", rows.shape[1])
        self._launcher.bind_value("width", columns.shape[1])
        self._launcher.bind_value("region_count", len(plan.records))
