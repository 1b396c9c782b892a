"""Convert the tiles that `DecodeMasks` outputs to `CroppedMasks`."""

from collections.abc import Callable

import numpy as np

from besra.graph import Array
from besra.graph.operators.masks import TILE_SIZE, compute_mask_bounds, count_tiles
from besra.masks import CroppedMasks


def read_masks(boxes: Array, first_page: Array, compute_page: Callable[[int], Array]) -> CroppedMasks:
    """`compute_page` returns the tiles from an index on. It is called only if the masks exceed one page."""
    bounds, tiles = compute_mask_bounds(boxes), first_page
    tile_counts = count_tiles(bounds)
    if (total := int(tile_counts.prod(1).sum())) > len(first_page):
        tiles = np.empty((total, TILE_SIZE), first_page.dtype)
        for start in range(0, total, len(first_page)):
            tiles[start : start + len(first_page)] = compute_page(start) if start else first_page
    words, bitmaps, start = tiles.view(np.uint32), [], 0
    for (columns, rows), (_, top, _, bottom) in zip(tile_counts.tolist(), bounds.tolist(), strict=True):
        strips = words[start : (start := start + columns * rows)].reshape(columns, rows * TILE_SIZE)
        bitmaps.append(strips.T[: bottom - top])
    return CroppedMasks(bounds, bitmaps)
