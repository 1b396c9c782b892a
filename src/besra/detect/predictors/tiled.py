"""Sliced inference for large images: predict on the full image and on overlapping tiles, then merge."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from numbers import Integral

import numpy as np

from besra.detect.predictors import HostTiming, Predictor
from besra.detect.predictors.tile_merging import TileMerger
from besra.detect.recipe import parse_fraction
from besra.detections import Detections
from besra.errors import require
from besra.graph import Array
from besra.media.frames import Frame
from besra.runtime.plan import LayerInfo

_MIN_TILE_SIZE = 32


class TiledPredictor(Predictor):
    def __init__(self, inner: Predictor, tile_size: int, overlap: float) -> None:
        require(
            isinstance(tile_size, Integral) and tile_size >= _MIN_TILE_SIZE,
            f"tile must be a number of pixels from {_MIN_TILE_SIZE} up, not {tile_size!r}",
        )
        parse_fraction("tile_overlap", overlap)
        require(overlap <= 0.9, f"tile_overlap must be at most 0.9, not {overlap}")
        self._inner, self._tile_size, self._overlap = inner, int(tile_size), overlap
        self.recipe, self.origins, self.class_ids = inner.recipe, inner.origins, inner.class_ids
        self.options, self.workspace_bytes = inner.options, inner.workspace_bytes

    def profile(self, frame: Frame, runs: int) -> list[tuple[LayerInfo, float]]:
        """Each row is the sum over the full image and its tiles."""
        tiles = self._list_tiles(frame)
        frames = [frame, *map(frame.crop, tiles.tolist())]
        profiles = [self._inner.profile(x, runs) for x in frames]
        rows = [(row[0][0], sum(seconds for _, seconds in row)) for row in zip(*profiles, strict=True)]
        rows = [(layer._replace(flops=layer.flops * len(frames)), seconds) for layer, seconds in rows]
        full_image, *parts = self._inner.predict_batch(frames)
        merge = partial(self._merge_tiles, full_image, tiles, parts)
        return [*rows, HostTiming.measure("merge tiles", "Python", merge, runs)]

    def predict(self, frame: Frame) -> Detections:
        full_image, tiles = self._inner.predict(frame), self._list_tiles(frame)
        return self._merge_tiles(
            full_image, tiles, self._inner.predict_batch(map(frame.crop, tiles.tolist()))
        )

    def _list_tiles(self, frame: Frame) -> Array:
        """Return the corners of each tile. A frame that fits into one has none."""
        width, height = frame.layout.size
        if max(width, height) <= self._tile_size:
            return np.empty((0, 4), int)
        spans = product(self._split_axis(height), self._split_axis(width))
        return np.array([(left, top, right, bottom) for (top, bottom), (left, right) in spans])

    def _merge_tiles(self, full_image: Detections, tiles: Array, results: Iterable[Detections]) -> Detections:
        if not len(tiles):
            return full_image
        parts, tiles = [full_image, *results], np.vstack([(0, 0, *full_image.image_size), tiles])
        merged = TileMerger(parts, tiles, self._tile_size, self.options.agnostic).merge(self.recipe.iou or 0)
        is_truncated = any(x.is_truncated or len(x) >= self.options.box_limit for x in parts)
        return replace(merged[: self.options.box_limit], is_truncated=is_truncated)

    def _split_axis(self, length: int) -> Iterator[tuple[int, int]]:
        """Yield evenly spaced (start, stop) ranges with at least the requested overlap."""
        last_start = max(0, length - self._tile_size)
        count = 1 + math.ceil(last_start / self._tile_size / (1 - self._overlap))
        for start in np.linspace(0, last_start, count).round().astype(int):
            yield start, min(length, start + self._tile_size)
