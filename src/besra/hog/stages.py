"""Builds the stage tree for a set of models, in which a stage that several models need appears once."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from besra.devices import Device
from besra.graph import FLOAT, Array
from besra.graph.sampling import FETCH_BYTES
from besra.hog.model import Model
from besra.hog.scan_plan import OutputGrid
from besra.kernels.hog.blocks import BlockStage, ScoreStage
from besra.kernels.hog.gradients import GradientStage, Orientation
from besra.kernels.hog.histograms import MAX_BAND_HEIGHT, HistogramStage, PatchAxis
from besra.kernels.hog.stage import CopyStage, HogStage, RowRing
from besra.support.integers import next_power_of_two

OutputKind: TypeAlias = Literal["gradients", "cells", "blocks", "blocks_by_column", "scores"]

_SCORE_ROW_UNROLL = 8  # independent accumulators: two FMA units with a latency of four cycles
_ORIENTATION_RANGES = {"degrees": 180, "bytes": 255}
"""The range that the bins cover, in each of ACL's orientation units."""


class StageTreeSpec(NamedTuple):
    models: Sequence[Model]
    """All have the same `flavour` and `gamma`."""
    output: OutputKind
    is_color: bool
    border_value: int | None
    """None unless the border is constant."""


def get_output_grid(model: Model, output: OutputKind) -> OutputGrid:
    size, step = _get_patch_geometry(model)
    match output:
        case "gradients":
            return OutputGrid((1, 1), (1, 1), 2)
        case "cells":
            return OutputGrid(size, step, model.bins * math.prod(size) // math.prod(model.cell))
        case "scores":  # every column is scored, even those at which no window starts
            return OutputGrid(model.window, (step[0], model.window_stride[1]))
    return OutputGrid(model.block, model.block_stride if model.flavour == "acl" else step, model.block_length)


def group_models(models: Iterable[Model], key: Callable[[Model], Hashable]) -> list[list[Model]]:
    groups = defaultdict(list)
    for model in models:
        groups[key(model)].append(model)
    return list(groups.values())


class StageTreeBuilder:
    """Builds stage trees for regions of up to `max_width` pixels, in frames of `max_row_bytes` per row."""

    def __init__(self, spec: StageTreeSpec, max_width: int, max_row_bytes: int, device: Device) -> None:
        self._spec, self._max_width, self._max_row_bytes, self._device = (
            spec,
            max_width,
            max_row_bytes,
            device,
        )
        self._lanes = device.target.lanes
        self._orientations = tuple(dict.fromkeys(map(_get_orientation_unit, spec.models)))

    def build_tree(self) -> GradientStage:
        models = self._spec.models
        groups = group_models(models, lambda m: (m.signed, m.cell, m.bins, m.sigma, _get_patch_geometry(m)))
        consumers: list[HogStage]
        if self._spec.output == "gradients":
            consumers = [self._build_copy(channel_count=2)]
        else:
            consumers = list(map(self._build_histograms, groups))
        return GradientStage(
            blends=self._create_ring(1, 1, self._max_row_bytes // 2 + FETCH_BYTES),
            result=self._create_ring(MAX_BAND_HEIGHT, 1 + len(self._orientations), self._max_width + 2),
            pixels=self._create_ring(2, 3, self._max_width + 2),
            fill=self._spec.border_value,
            consumers=tuple(consumers),
            orientations=self._orientations,
            is_color=self._spec.is_color,
            gamma=models[0].gamma,
        )

    def _build_histograms(self, models: list[Model]) -> HistogramStage:
        model, unit = models[0], _get_orientation_unit(models[0])
        size, step = _get_patch_geometry(model)
        x, y = (PatchAxis(size[axis], size[axis] // model.cell[axis], step[axis]) for axis in (0, 1))
        row_count = max(m.block[1] for m in models) // size[1]
        channel_count = x.cell_count * y.cell_count * model.bins
        result = self._create_ring(row_count, channel_count, self._max_width // step[0])
        consumers: list[HogStage]
        if self._spec.output == "cells":
            consumers = [self._build_copy(result.channel_count)]
        else:
            consumers = [self._build_blocks(group, result) for group in group_models(models, _get_block_key)]
        padded_width = self._max_width + step[0] * self._lanes
        return HistogramStage(
            orientation_channel=1 + self._orientations.index(unit),
            bin_scale=model.bins / _ORIENTATION_RANGES.get(unit, math.pi * (1 + model.signed)),
            bin_offset=0.5 if model.flavour == "acl" else -0.5,
            bin_count=model.bins,
            y_weights=np.pad(_compute_spatial_weights(model, axis=1), [(0, -y.size % y.stride), (0, 0)]),
            x_weights=_compute_spatial_weights(model, axis=0),
            sums=self._create_ring(y.overlap_count, y.cell_count * (model.bins + 1), padded_width),
            result=result,
            consumers=tuple(consumers),
            x_axis=x,
            y_axis=y,
        )

    def _build_blocks(self, models: list[Model], source: RowRing) -> BlockStage:
        model = models[0]
        size, step = _get_patch_geometry(model)
        block_step = get_output_grid(model, "blocks").step
        width, height = model.block[0] // size[0], model.block[1] // size[1]
        channels = range(source.channel_count)
        indices = [(y, channel, x) for y in range(height) for x in range(width) for channel in channels]
        scorers = list(map(self._build_scores, models)) if self._spec.output == "scores" else []
        consumers: Sequence[HogStage] = scorers or [self._build_copy(len(indices), block_step[0] // step[0])]
        row_count = max((scorer.required_row_count for scorer in scorers), default=1)
        return BlockStage(
            source_coordinates=np.array(indices, np.int64),
            height=height,
            width=width,
            row_stride=block_step[1] // step[1],
            clip_threshold=model.l2hys_threshold if model.norm == "l2hys" else None,
            result=self._create_ring(row_count, len(indices), self._max_width // step[0]),
            consumers=tuple(consumers),
            is_l1=model.norm == "l1",
        )

    def _build_scores(self, model: Model) -> ScoreStage:
        columns, rows = model.blocks
        if model.flavour == "opencv":
            weights_by_column = model.weights[:-1].reshape(columns, rows, -1)
        else:
            weights_by_column = model.weights[:-1].reshape(rows, columns, -1).swapaxes(0, 1)
        _, (column_step, _) = _get_patch_geometry(model)
        row_step = get_output_grid(model, "blocks").step[1]
        return ScoreStage(
            output_index=self._spec.models.index(model),
            weights=weights_by_column.transpose(2, 0, 1).copy(),
            bias=float(model.weights[-1]),
            block_columns=columns,
            column_dilation=model.block_stride[0] // column_step,
            block_rows=rows,
            row_dilation=model.block_stride[1] // row_step,
            row_stride=model.window_stride[1] // row_step,
            row_unroll=_SCORE_ROW_UNROLL,
        )

    def _build_copy(self, channel_count: int, column_stride: int = 1) -> CopyStage:
        is_column_major = self._spec.output == "blocks_by_column"
        return CopyStage(0, channel_count, column_stride, is_column_major)  # it is the only output

    def _create_ring(self, row_count: int, channel_count: int, column_count: int) -> RowRing:
        row_count = next_power_of_two(row_count)  # so that a bit mask wraps the row index
        pitch = (column_count // 16 + 2 | 1) * 16  # an odd number of cache lines avoids cache set conflicts
        memory = self._device.allocate(4 * (16 + row_count * channel_count * pitch))[4 * 16 :]
        return RowRing(memory, pitch, int(channel_count), row_count - 1)


def _get_patch_geometry(model: Model) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the size and step of the area that one histogram covers: a cell in ACL, a block in OpenCV."""
    if model.flavour == "acl":
        return model.cell, model.cell
    x_step, y_step = map(math.gcd, model.block_stride, model.window_stride)
    return model.block, (x_step, y_step)


def _get_block_key(model: Model) -> Hashable:
    """Return a key that is equal for models with common histograms that can also share their blocks."""
    threshold = model.norm == "l2hys" and model.l2hys_threshold
    return model.block, get_output_grid(model, "blocks").step, model.norm, threshold


def _get_orientation_unit(model: Model) -> Orientation:
    return "radians" if model.flavour == "opencv" else "bytes" if model.signed else "degrees"


def _compute_spatial_weights(model: Model, axis: int) -> Array:
    """Return the weight of each pixel's vote in each cell of a patch, as [pixel, cell]."""
    if model.flavour == "acl":
        return np.ones((model.cell[axis], 1), FLOAT)
    pixels = np.arange(model.block[axis])[:, None]
    gaussian = np.exp(-((pixels - model.block[axis] / 2) ** 2) / (2 * model.block_sigma**2))
    bilinear = 1 - abs((pixels + 0.5) / model.cell[axis] - 0.5 - np.arange(model.cells[axis]))
    return (gaussian * bilinear.clip(0)).astype(FLOAT)
