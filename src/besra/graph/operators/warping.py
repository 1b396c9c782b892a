"""Operators that sample a feature map at data-dependent coordinates."""

import math
from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators import checks
from besra.graph.operators.indexing import require_in_bounds

GRID_MODES = ("linear", "nearest")
GRID_PADDING_MODES = ("zeros", "border", "reflection")
MAX_ROI_SAMPLES = 1 << 14  # along one axis of a region


@dataclass(frozen=True)
class GridSample(Operator):
    """Samples [N, C, H, W] at a grid [N, h, w, 2] of (x, y) coordinates, normalized to [-1, 1]."""

    mode: str = "linear"
    padding_mode: str = "zeros"
    align_corners: bool = False

    def infer_shapes(self, x: TensorInfo, grid: TensorInfo) -> TensorInfo:
        checks.require_choice("mode", self.mode, GRID_MODES)
        checks.require_choice("padding_mode", self.padding_mode, GRID_PADDING_MODES)
        checks.require_float32(x, grid)
        checks.require_nchw(x.shape)
        checks.require_shape(grid, (x.shape[0], *(*grid.shape, 0, 0, 0)[1:3], 2), "grid")
        return TensorInfo((*x.shape[:2], *grid.shape[1:3]))

    def get_pixel_transform(self, length: int) -> tuple[float, float]:
        """Return the scale and offset that map a normalized coordinate to pixels along one axis."""
        return (length - self.align_corners) / 2, (length - 1) / 2

    def run_reference(self, x: Array, grid: Array) -> Array:
        y = np.zeros((len(x), *grid.shape[1:3], x.shape[1]), FLOAT)
        images = np.arange(len(x))[:, None, None]
        height, width = x.shape[2:]
        for row, row_weight in self._compute_taps(grid[..., 1], height):
            for column, column_weight in self._compute_taps(grid[..., 0], width):
                y += x[images, :, row, column] * (row_weight * column_weight)[..., None]
        return y.transpose(0, 3, 1, 2)

    def _compute_taps(self, normalized: Array, length: int) -> list[tuple[Array, Array]]:
        scale, center = self.get_pixel_transform(length)
        position = normalized * scale + center
        if self.padding_mode == "reflection" and scale:
            position = center + scale - abs((position - center + scale) % (4 * scale) - 2 * scale)
        position = position.clip(*((-2, length + 1) if self.padding_mode == "zeros" else (0, length - 1)))
        return _get_linear_taps(np.rint(position) if self.mode == "nearest" else position, length)


@dataclass(frozen=True)
class RoiAlign(Operator):
    """Pools bilinear samples from each region [x1, y1, x2, y2] of the image that `batch_indices` selects."""

    coordinate_transformation_mode: str = "half_pixel"
    mode: str = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    """The number of samples along each axis of a bin, or 0 for about one per pixel."""
    spatial_scale: float = 1.0

    def infer_shapes(self, x: TensorInfo, rois: TensorInfo, batch_indices: TensorInfo) -> TensorInfo:
        checks.require_choice("mode", self.mode, ("avg", "max"))
        modes = ("half_pixel", "output_half_pixel")
        checks.require_choice("coordinate_transformation_mode", self.coordinate_transformation_mode, modes)
        checks.require_float32(x, rois)
        checks.require_nchw(x.shape)
        require(batch_indices.dtype.kind == "i", f"batch_indices must be integers, not {batch_indices.dtype}")
        checks.require_shape(batch_indices, (batch_indices.size,), "batch_indices")
        checks.require_shape(rois, (batch_indices.size, 4), "rois")
        size = self.output_height, self.output_width
        require(min(size) > 0, f"output_height and output_width must be positive, not {size}")
        return TensorInfo(checks.validate_shape((batch_indices.size, x.shape[1], *size)))

    def run_reference(self, x: Array, rois: Array, batch_indices: Array) -> Array:
        y = np.zeros((len(rois), x.shape[1], self.output_height, self.output_width), FLOAT)
        images = require_in_bounds(batch_indices, x.shape, 0)
        for pooled, image, (x1, y1, x2, y2) in zip(y, images, rois * self.spatial_scale, strict=True):
            rows = self._compute_taps(y1, y2, self.output_height, x.shape[2])
            columns = self._compute_taps(x1, x2, self.output_width, x.shape[3])
            # [corner, channel, bin row, sample row, bin column, sample column]
            terms = [
                x[image][:, row[..., None, None], column] * (row_weight[..., None, None] * column_weight)
                for row, row_weight in rows
                for column, column_weight in columns
            ]
            if terms[0].size:
                pooled[:] = np.max(terms, (0, 3, 5)) if self.mode == "max" else np.sum(terms, 0).mean((2, 4))
        return y

    def _compute_taps(self, start: float, end: float, bins: int, length: int) -> list[tuple[Array, Array]]:
        is_half_pixel = self.coordinate_transformation_mode == "half_pixel"
        bin_size = (end - start if is_half_pixel else max(end - start, 1)) / bins
        ratio = self.sampling_ratio if self.sampling_ratio > 0 else bin_size
        require(abs(ratio) * bins <= MAX_ROI_SAMPLES, f"the region from {start} to {end} is too large")
        samples = max(0, math.ceil(ratio))
        steps = np.arange(bins, dtype=FLOAT)[:, None] + (np.arange(samples, dtype=FLOAT) + 0.5) / samples
        position = start - 0.5 * is_half_pixel + steps * bin_size
        is_valid = (position >= -1) & (position <= length)
        taps = _get_linear_taps(position.clip(0, length - 1), length)
        return [(index, weight * is_valid) for index, weight in taps]


def _get_linear_taps(position: Array, length: int) -> list[tuple[Array, Array]]:
    """Return the two pixels around each coordinate, with weights that are zero outside the map."""
    low = np.floor(position)
    return [
        (pixel.astype(int).clip(0, length - 1), weight * ((pixel >= 0) & (pixel < length)))
        for pixel, weight in ((low, 1 - (position - low)), (low + 1, position - low))
    ]
