"""The exact IoU of oriented boxes and labeled quadrilaterals, which need not be rectangles or convex."""

import numpy as np

from besra.graph import Array
from besra.graph.reference.iou import compute_clipped_area


def compute_polygon_ious(boxes: Array, quadrilaterals: Array, is_crowd: Array) -> Array:
    """Return [N, M] for corners of [N, 4, 2] and [M, 4, 2]. `boxes` are clockwise in the image.

    For a crowd, the denominator is the box's area, as in COCO.

    >>> square = np.array([[[0.0, 0], [2, 0], [2, 2], [0, 2]]])
    >>> compute_polygon_ious(square, square + 1, np.array([False])).round(3).tolist()
    [[0.143]]
    """
    quadrilaterals = _remove_self_intersections(quadrilaterals)
    box_areas, areas = _compute_signed_areas(boxes), abs(_compute_signed_areas(quadrilaterals))
    starts_before = boxes.min(1)[:, None] < quadrilaterals.max(1)
    ends_after = boxes.max(1)[:, None] > quadrilaterals.min(1)
    rows, columns = np.nonzero((starts_before & ends_after).all(2) & (box_areas > 0)[:, None])
    pairs = zip((boxes @ [1, 1j])[rows].tolist(), (quadrilaterals @ [1, 1j])[columns].tolist(), strict=True)
    intersections = np.abs([compute_clipped_area(box, quadrilateral) for box, quadrilateral in pairs])
    unions = box_areas[rows] + np.where(is_crowd[columns], 0, areas[columns] - intersections)
    ious = np.zeros((len(boxes), len(quadrilaterals)))
    ious[rows, columns] = intersections / unions
    return ious


def _compute_signed_areas(corners: Array) -> Array:
    """Return half the cross product of each quadrilateral's diagonals."""
    first, second = corners[..., 2, :] - corners[..., 0, :], corners[..., 3, :] - corners[..., 1, :]
    return (first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]) / 2


def _remove_self_intersections(quadrilaterals: Array) -> Array:
    """Reorder corners whose edges cross. Those form a convex quadrilateral, in the order of maximum area."""
    edges = (np.roll(quadrilaterals, -1, 1) - quadrilaterals) @ [1, 1j]
    turns = np.sign((edges.conj() * np.roll(edges, -1, 1)).imag)
    is_crossed = ((turns > 0).sum(1) == 2) & ((turns < 0).sum(1) == 2)
    candidates = quadrilaterals[:, [[0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]]]
    orders = np.where(is_crossed, abs(_compute_signed_areas(candidates)).argmax(1), 0)
    return candidates[np.arange(len(candidates)), orders]
