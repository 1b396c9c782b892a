"""Convert a mask to one polygon, for formats that have neither holes nor several parts."""

import numpy as np

from besra.devices import Cpu
from besra.graph import Array
from besra.kernels.cpu.contours import SCAN_LANES, trace_contours

_MIN_VERTEX_COUNT = 3


def trace_polygon(mask: Array) -> Array:
    """Return [N, (x, y)]: a closed path through the boundary pixels of the boolean `mask`.

    It includes those pixels, as OpenCV's `findContours` and `fillPoly` do. A pair of coincident edges joins
    each hole and each further part to the rest, so the even-odd rule restores them.
    """
    if not mask.any():
        return np.empty((0, 2))
    polygon, *others = sorted(_find_contours(mask), key=len, reverse=True)
    for contour in others:
        polygon = _join_contours(polygon, contour)
    polygon = np.resize(polygon, max(len(polygon), _MIN_VERTEX_COUNT))  # a pixel or a line repeats a vertex
    return np.column_stack([polygon.real, polygon.imag])


def _find_contours(mask: Array) -> list[Array]:
    """Return, as x + iy, the pixels at which each outer or inner contour changes direction."""
    height, pitch = (length + 2 for length in mask.shape)
    size = height * pitch
    pixels = np.zeros(size + SCAN_LANES, np.uint8)
    pixels[:size].reshape(height, pitch)[1:-1, 1:-1] = mask.view(np.uint8)
    vertices, ranges = np.empty(2 * size, np.int64), np.empty(size, np.int64)  # enough for a checkerboard
    Cpu(threads=1).run_once([trace_contours(pixels, size, pitch, vertices, ranges)])
    starts, stops = ranges[1 : 1 + 2 * ranges[0]].reshape(-1, 2).T.tolist()
    y, x = np.divmod(vertices[: stops[-1]], pitch)
    points = (x - 1) + (y - 1) * 1j
    return [points[start:stop] for start, stop in zip(starts, stops, strict=True)]


def _join_contours(polygon: Array, contour: Array) -> Array:
    """Splice `contour` into `polygon`, between two vertices that are close to each other."""
    index = abs(polygon - contour[0]).argmin()
    start = abs(contour - polygon[index]).argmin()
    index = abs(polygon - contour[start]).argmin()
    return np.concatenate([polygon[: index + 1], contour[start:], contour[: start + 1], polygon[index:]])
