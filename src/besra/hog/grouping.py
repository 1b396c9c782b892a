"""OpenCV's two methods of merging the windows around an object. Rectangles are (x, y, width, height)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from besra.devices import Cpu
from besra.errors import Error
from besra.graph import Array
from besra.kernels.boxes.grouping import cluster_rectangles, mark_nested
from besra.ops.arrays import as_array, as_integer, as_number, as_pixel_coordinates

_BANDWIDTH = np.array([8, 16, math.log(1.3)])  # in x, y and the logarithm of the scale
_MAX_COORDINATES = np.array([2**30, 2**30, 10])
_TOLERANCE = 1e-5
_MAX_ITERATIONS = 100
_PAIRS_PER_BATCH = 2**16


class RectangleGroups(NamedTuple):
    rectangles: Array
    members: Array
    """The number of rectangles in each group."""
    scores: Array
    """The maximum score in each group."""


def group_rectangles(
    rectangles: ArrayLike, threshold: int = 2, eps: float = 0.2, scores: ArrayLike | None = None
) -> RectangleGroups:
    """Return the mean of each cluster of more than `threshold` rectangles, unless inside a stronger one.

    Two rectangles are connected if no edges differ by more than `eps` times their size. Clusters are the
    connected components, ordered by their first members.
    """
    boxes = as_pixel_coordinates(rectangles, "rectangles", 4)
    box_scores = np.zeros(len(boxes)) if scores is None else as_array(scores, "scores")
    threshold = as_integer(threshold, "the group threshold")
    tolerance = np.array([as_number(eps, "eps")])
    if box_scores.shape != boxes.shape[:1]:
        raise Error(f"there are {len(boxes)} rectangles, but scores has shape {list(box_scores.shape)}")
    if threshold <= 0 or not len(boxes):
        return RectangleGroups(boxes, np.ones(len(boxes), np.int64), box_scores)
    order, edges = _sort_by_x(boxes)
    cpu, parents = Cpu(threads=1), np.arange(len(boxes))
    cpu.run_once([cluster_rectangles(edges, len(edges), tolerance, parents)])

    # Sort the rectangles by cluster, and find where each cluster starts.
    by_cluster = order[np.lexsort((order, parents))]
    members = np.bincount(parents)
    members = members[members > 0]
    starts = members.cumsum() - members
    means = np.rint(np.add.reduceat(boxes[by_cluster], starts) * (1 / members)[:, None]).astype(np.int64)

    candidates = np.flatnonzero(members > threshold)
    order, edges = _sort_by_x(means[candidates])
    is_contained = np.zeros(len(candidates), np.int64)
    cpu.run_once([mark_nested(edges, members[candidates[order]], len(edges), tolerance, is_contained)])
    kept = candidates[order[is_contained == 0]]
    kept = kept[np.argsort(by_cluster[starts[kept]])]
    max_scores = np.maximum.reduceat(box_scores[by_cluster], starts)
    return RectangleGroups(means[kept], members[kept], max_scores[kept])


def _sort_by_x(rectangles: Array) -> tuple[Array, Array]:
    """Return the indices that sort `rectangles` by x, and their float64 xyxy edges in that order."""
    order = np.argsort(rectangles[:, 0])
    corners, sizes = rectangles[order, :2], rectangles[order, 2:]
    return order, np.hstack([corners, corners + sizes]).astype(float, order="C")


def group_by_mean_shift(
    rectangles: Array, scores: Array, scales: Array, window: tuple[int, int]
) -> tuple[Array, Array]:
    """Return a rectangle and the density at each mode of the hits over position and scale (Dalal)."""
    hits = np.column_stack([np.rint(rectangles[:, :2] + rectangles[:, 2:] / 2), np.log(scales)])
    bandwidths = _get_bandwidths(hits)
    masses = scores / np.sqrt(bandwidths.sum(1))
    precisions = bandwidths**-2.0

    def evaluate_kernels(points: Array) -> Array:
        """Return the weighted Gaussian kernel of each hit at each point, as [point, hit]."""
        distances = sum((points[:, i, None] - hits[:, i]) ** 2 * precisions[:, i] for i in range(3))
        return masses * np.exp(distances * -0.5)

    def shift_points(points: Array) -> Array:
        weights = evaluate_kernels(points)
        return weights @ (hits / bandwidths) / (weights @ (1 / bandwidths))

    def find_modes(starts: Array) -> Array:
        points = shift_points(starts)
        active = np.arange(len(points))
        for _ in range(_MAX_ITERATIONS):
            previous = points[active]
            points[active] = shift_points(previous)
            active = active[_compute_squared_distance(points[active], previous) > _TOLERANCE]
            if not len(active):
                break
        return points

    modes = np.empty((0, 3))
    for starts in np.array_split(hits, 1 + len(hits) ** 2 // _PAIRS_PER_BATCH):
        with np.errstate(all="ignore"):  # negative scores can cancel out, which makes a point diverge
            points = find_modes(starts)
            for point in points[(abs(points) < _MAX_COORDINATES).all(1)]:
                if not (_compute_squared_distance(point, modes) < 1).any():
                    modes = np.vstack([modes, point])
    sizes = (np.exp(modes[:, 2:]) * window).astype(np.int64)
    densities = np.array([evaluate_kernels(mode[None]).sum() for mode in modes])
    return np.hstack([(modes[:, :2] - sizes // 2).astype(np.int64), sizes]), densities


def _get_bandwidths(points: Array) -> Array:
    return _BANDWIDTH * np.exp(points[:, 2:] * [1, 1, 0])


def _compute_squared_distance(points: Array, centers: Array) -> Array:
    return (((points - centers) / _get_bandwidths(centers)) ** 2).sum(1)
