"""Scan plans: the regions of an image pyramid to scan, and the tables that sample them from the frame."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from besra.graph import Array
from besra.graph.sampling import PADDING_WEIGHT, FixedPointTaps, FrameLayout, SamplingTables, build_tables

BORDER_MODES = ("replicate", "constant", "mirror", "undefined")

_WEIGHT_SCALE = 256  # the fixed-point interpolation weight of 1.0
_MAX_LANES = 16


class OutputGrid(NamedTuple):
    """The positions at which an output stage has results. `size` and `step` are (x, y) in pixels."""

    size: tuple[int, int]
    """The area that one result covers."""
    step: tuple[int, int]
    value_count: int = 1
    """Values per result."""


class ScanRegions(NamedTuple):
    """Rectangles in pyramid levels. Each field has the shape [region, (x, y)]."""

    level_size: Array
    origin: Array
    """In the level. A region may extend beyond its level."""
    size: Array
    owned_size: Array
    """Results that start at or beyond this offset belong to another region."""


class ScanPlan(NamedTuple):
    """The kernel's inputs for one frame layout."""

    sampling: SamplingTables
    records: Array
    """Per region: its first column and row in `sampling`; its width and height; and per grid, the offset
    of its results and their row and column counts."""
    regions: ScanRegions
    result_counts: Array
    """[grid, region, (columns, rows)]"""
    result_offsets: Array
    """[grid count * region count + 1]: where each pair's results start, followed by the total."""


def compute_pyramid_scales(
    size: tuple[int, int], window: Sequence[int], factor: float, max_levels: int, first_scale: float = 1.0
) -> tuple[float, ...]:
    """Return `first_scale`, and each further scale at which `window` fits in the image."""
    scales = [first_scale]
    while len(scales) < max_levels and factor > 1:
        if (compute_level_sizes(size, [scales[-1] * factor]) < window).any():
            break
        scales.append(scales[-1] * factor)
    return tuple(scales)


def compute_level_sizes(size: tuple[int, int], scales: Sequence[float]) -> Array:
    return np.rint(np.divide(size, np.array(scales)[:, None])).astype(np.int64).clip(1)


def split_levels(
    level_sizes: Array, padding: Sequence[int], grids: Sequence[OutputGrid], threads: int
) -> tuple[ScanRegions, Array]:
    """Return horizontal strips that cover the padded levels, and the index of each strip's level."""
    sizes = level_sizes + 2 * np.array(padding)
    overlap = max(grid.size[1] for grid in grids) - 1  # rows that adjacent strips share
    row_alignment = math.lcm(*(grid.step[1] for grid in grids))
    areas = sizes.prod(1)
    # Split a level if it is well over one thread's workload, but not into strips that are mostly overlap.
    max_strip_counts = 1 + sizes[:, 1] // (2 * overlap + 64)
    thread_counts = np.ceil(areas / areas.sum() * threads - 0.3).clip(1, max_strip_counts)
    heights = np.ceil(sizes[:, 1] / thread_counts / row_alignment).astype(int) * row_alignment
    strip_counts = -(-sizes[:, 1] // heights)
    levels = np.repeat(np.arange(len(sizes)), strip_counts)
    tops = _concatenate_ranges(strip_counts) * heights[levels]
    owned_sizes = np.column_stack([sizes[:, 0], heights])[levels]
    origins = np.column_stack([np.zeros_like(tops), tops])
    strip_sizes = np.minimum(sizes[levels] - origins, owned_sizes + np.array([0, overlap]))
    return ScanRegions(level_sizes[levels], origins - padding, strip_sizes, owned_sizes), levels


def build_scan_plan(
    layout: FrameLayout, regions: ScanRegions, grids: list[OutputGrid], border: str
) -> ScanPlan:
    max_indices = [np.minimum(regions.size - x.size, regions.owned_size - 1) // x.step for x in grids]
    counts = (np.array(max_indices) + 1).clip(0)
    lengths = counts.prod(2) * [[grid.value_count] for grid in grids]
    offsets = np.cumsum([0, *lengths.ravel().tolist()])
    spans = regions.size + 2  # a gradient needs a one-pixel halo
    spans[:, 0] += -spans[:, 0] % _MAX_LANES  # so that no vector covers both edges of the frame
    extents = np.dstack([offsets[:-1].reshape(lengths.shape), counts[..., ::-1]]).transpose(1, 0, 2)
    is_empty = ~lengths.any(0)[:, None]
    records = np.hstack([spans.cumsum(0) - spans, regions.size * ~is_empty, extents.reshape(len(spans), -1)])
    axes = zip(layout.size, regions.level_size.T, regions.origin.T - 1, spans.T, strict=True)
    sampling = build_tables(layout, *(_compute_taps(*axis, border) for axis in axes))
    return ScanPlan(sampling, np.ascontiguousarray(records), regions, counts, offsets)


def _compute_taps(
    frame_length: int, level_lengths: Array, starts: Array, counts: Array, border: str
) -> FixedPointTaps:
    """Return the taps of OpenCV's INTER_LINEAR_EXACT on one axis. The border applies to the resized level."""
    lengths = level_lengths.repeat(counts)
    indices = _concatenate_ranges(counts) + starts.repeat(counts)
    if border == "mirror":
        indices = lengths - 1 - abs(indices % np.maximum(2 * lengths - 2, 1) - (lengths - 1))
    clamped = indices.clip(0, lengths - 1)
    positions = ((clamped + 0.5) * (1 / (lengths / frame_length)) - 0.5).clip(0, frame_length - 1)
    first = positions.astype(np.int64)
    weight = np.rint((positions - first) * _WEIGHT_SCALE).astype(np.int64)
    is_fill = (clamped != indices) & (border == "constant")
    return FixedPointTaps(first, np.where(is_fill, PADDING_WEIGHT, [_WEIGHT_SCALE - weight, weight]))


def _concatenate_ranges(counts: Array) -> Array:
    """Concatenate `range(count)` for each of `counts`."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
