"""Runs the stage tree of a set of models on frames of any size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from besra.devices import Cpu, Device, open_device
from besra.errors import Error
from besra.graph import Array
from besra.graph.sampling import FrameLayout
from besra.hog.cpu import CpuWorkspace
from besra.hog.model import Model
from besra.hog.scan_plan import ScanPlan, ScanRegions, build_scan_plan, compute_level_sizes, split_levels
from besra.hog.stages import OutputKind, StageTreeSpec, get_output_grid
from besra.media.frames import Frame
from besra.support.object_pool import ObjectPool

if TYPE_CHECKING:
    from besra.hog.gpu import GpuWorkspace

_MAX_RESULT_SIZE = 2**31
_SCANNER_CACHE_SIZE, _PLAN_CACHE_SIZE = 32, 16


class Border(NamedTuple):
    mode: str
    value: int = 0


class Scanner:
    """A thread-safe scanner for models that have the same `flavour` and `gamma`."""

    def __init__(self, models: Sequence[Model], output: OutputKind, border: Border, device: Device) -> None:
        self.models, self._output, self._border, self._device = models, output, border, device
        self.grids = [get_output_grid(model, output) for model in models]
        self._pools = {is_color: ObjectPool[Any](lambda: None) for is_color in (False, True)}
        """Idle workspaces for gray and for color frames. An empty pool returns None."""
        self.plan_pyramid = lru_cache(_PLAN_CACHE_SIZE)(self._plan_pyramid)

    def _plan_pyramid(
        self, layout: FrameLayout, scales: Sequence[float], padding: Sequence[int], split: bool = True
    ) -> tuple[ScanPlan, Array]:
        """Return a plan, and the scale of each of its regions. Without `split`, each level is one region."""
        threads = self._device.threads if split else 1
        regions, levels = split_levels(compute_level_sizes(layout.size, scales), padding, self.grids, threads)
        return self.plan_regions(layout, regions), np.array(scales)[levels]

    def plan_regions(self, layout: FrameLayout, regions: ScanRegions) -> ScanPlan:
        layout = layout if self._device.shares_host_memory else layout.to_contiguous()
        return build_scan_plan(layout, regions, self.grids, self._border.mode)

    def run(self, frame: Frame, plan: ScanPlan) -> Array:
        """Return the flat results, ordered by model and then by region."""
        with self._acquire_workspace(frame, plan, None) as workspace:
            return workspace.run(frame, plan)

    def select_scores(self, frame: Frame, plan: ScanPlan, min_score: float) -> tuple[Array, Array]:
        """Return the indices and values of the results of `run` that are at least the float32 `min_score`."""
        with self._acquire_workspace(frame, plan, min_score) as workspace:
            return workspace.select_scores(frame, plan, min_score)

    @contextmanager
    def _acquire_workspace(
        self, frame: Frame, plan: ScanPlan, min_score: float | None
    ) -> Iterator["CpuWorkspace | GpuWorkspace"]:
        check_result_size(plan.result_offsets[-1])
        is_color = any(frame.layout.channel_offsets)
        workspace = self._pools[is_color].acquire()
        try:
            if not workspace or not workspace.can_run(plan, min_score):
                fill = self._border.value if self._border.mode == "constant" else None
                spec = StageTreeSpec(self.models, self._output, is_color, fill)
                if isinstance(self._device, Cpu):
                    workspace = CpuWorkspace(spec, self._device, plan, previous=workspace)
                else:
                    from besra.hog.gpu import GpuWorkspace

                    del workspace  # frees its device memory for the new one
                    workspace = GpuWorkspace(spec, self._device, plan, min_score)
            yield workspace
        except MemoryError:
            raise Error(f"not enough memory for HOG on an image of size {frame.layout.size}") from None
        self._pools[is_color].release(workspace)


@lru_cache(_SCANNER_CACHE_SIZE)
def get_scanner(
    models: tuple[Model, ...], output: OutputKind, border: Border, device: str, threads: int | None
) -> Scanner:
    return Scanner(models, output, border, open_device(device, threads=threads))


def check_result_size(size: int) -> None:
    if size > _MAX_RESULT_SIZE:
        raise Error(f"the HOG result would have {size} values; use a smaller image, or larger strides")
