"""The stage tree on a GPU: one kernel launch per stage."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from besra.devices import Device, Symbol, replace_arrays_with_symbols
from besra.graph import Array
from besra.hog.scan_plan import ScanPlan
from besra.hog.stages import StageTreeBuilder, StageTreeSpec
from besra.jit import Call
from besra.kernels.frame_sampling import FrameTables
from besra.kernels.gpu import hog as kernels
from besra.kernels.gpu.hog import ReceptiveField, RegionTable
from besra.kernels.hog.blocks import BlockStage, ScoreStage
from besra.kernels.hog.histograms import HistogramStage
from besra.kernels.hog.stage import RowRing
from besra.media.frames import Frame

_MAX_ACCUMULATORS = 36  # in one thread's registers: 9 bins of 2x2 cells
_PIXELS, _RESULTS = Symbol("pixels"), Symbol("results")
_COUNT, _INDICES, _SCORES = Symbol("count"), Symbol("indices"), Symbol("scores")


class _GpuStageTreeBuilder(StageTreeBuilder):
    """Creates ring buffers as symbols without memory or pitch."""

    _ring_count = 0

    def _create_ring(self, row_count: int, channel_count: int, column_count: int) -> RowRing:
        self._ring_count += 1
        return RowRing(Symbol(f"ring {self._ring_count}"), 0, int(channel_count), -1)


class GpuWorkspace:
    """Buffers and launches for one plan, on packed frames. With `min_score`, they also select scores."""

    def __init__(self, spec: StageTreeSpec, device: Device, plan: ScanPlan, min_score: float | None) -> None:
        self._plan, self._min_score = plan, min_score
        size = self._result_size = int(plan.result_offsets[-1])
        pixel_offsets = np.cumsum([0, *plan.records[:, 2:4].prod(1)], dtype=np.int64)
        self._pixel_count = int(pixel_offsets[-1])
        self._buffer_bytes = {_RESULTS.name: 4 * size}
        region_count, record_length = plan.records.shape
        self._regions = RegionTable(plan.records, record_length, region_count, pixel_offsets, _RESULTS)
        rows, columns, pixel = plan.sampling
        frame = FrameTables(_PIXELS, rows, columns, pixel, rows.shape[1], columns.shape[1])
        root, spacing = _GpuStageTreeBuilder(spec, 0, 0, device).build_tree(), ReceptiveField(1, 1, 1, 1)
        calls = [
            kernels.compute_gradients(frame, self._regions, replace(root, consumers=()), spacing),
            *self._emit_consumers(root, spacing),
        ]
        if min_score is not None:
            calls.append(kernels.compact_scores(_RESULTS, size, min_score, _COUNT, _INDICES, _SCORES))
            self._buffer_bytes |= {_INDICES.name: 4 * size, _SCORES.name: 4 * size}

        min_bytes = {x.name: 4 for call in calls for x in call.arguments if isinstance(x, Symbol)}
        calls, arrays = replace_arrays_with_symbols(calls)
        self._launcher = device.create_launcher(device.compile([[calls]], flush_denormals=True))
        for name, byte_count in (min_bytes | self._buffer_bytes).items():
            self._launcher.reserve(name, byte_count)
        for name, array in arrays.items():
            self._launcher.bind_array(name, array)
        self._launch = self._launcher.prepare_launch(0, 1)

    def can_run(self, plan: ScanPlan, min_score: float | None) -> bool:
        return plan is self._plan and min_score == self._min_score

    def run(self, frame: Frame, plan: ScanPlan) -> Array:
        self._launcher.bind_array(_PIXELS.name, frame.to_contiguous().pixels)
        self._launch()
        return self._launcher.read(_RESULTS, (self._result_size,), "f4")

    def select_scores(self, frame: Frame, plan: ScanPlan, min_score: float) -> tuple[Array, Array]:
        self._launcher.bind_array(_PIXELS.name, frame.to_contiguous().pixels)
        self._launcher.write(_COUNT, np.zeros(1, np.int32))
        self._launch()
        shape = (self._launcher.read(_COUNT, (), "i4").item(),)
        indices = self._launcher.read(_INDICES, shape, "i4")
        scores = self._launcher.read(_SCORES, shape, "f4")
        order = indices.argsort()
        return indices[order].astype(np.int64), scores[order]

    def _emit_consumers(self, producer: Any, spacing: ReceptiveField) -> Iterator[Call]:
        """Yield the calls of all stages downstream of `producer`, whose results have `spacing`."""
        ring, regions = producer.result, self._regions
        position_count = self._pixel_count // (spacing.stride_x * spacing.stride_y)
        self._buffer_bytes[ring.base.name] = 4 * ring.channel_count * position_count
        for stage in producer.consumers:
            if isinstance(stage, HistogramStage):
                x, y = stage.x_axis, stage.y_axis
                output = ReceptiveField(x.size, y.size, x.stride, y.stride)
                max_bins_per_pass = max(1, _MAX_ACCUMULATORS // (x.cell_count * y.cell_count))
                histograms = replace(stage, consumers=(), bin_unroll=min(stage.bin_count, max_bins_per_pass))
                yield kernels.compute_histograms(regions, ring, spacing, histograms, output)
            elif isinstance(stage, BlockStage):
                width = spacing.width + (stage.width - 1) * spacing.stride_x
                height = spacing.height + (stage.height - 1) * spacing.stride_y
                output = ReceptiveField(width, height, spacing.stride_x, spacing.stride_y * stage.row_stride)
                yield kernels.normalize_blocks(regions, ring, spacing, replace(stage, consumers=()), output)
            else:
                leaf = replace(stage, row_unroll=1) if isinstance(stage, ScoreStage) else stage
                yield kernels.write_outputs(regions, ring, spacing, leaf)
                continue
            yield from self._emit_consumers(stage, output)
