"""Reference implementation of intersection over union (IoU).

A box without a finite, positive area (empty, inverted, infinite or NaN) has an IoU of 0 with every box.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from besra.corners import compute_corners
from besra.graph.operator import Array

BoxType: TypeAlias = Literal["axis_aligned", "rotated", "gaussian", "point"]
"""What a row holds, and how two rows overlap.

- "axis_aligned": (x1, y1, x2, y2), with the IoU of a `BoxConvention`.
- "rotated": (x, y, width, height, cosine, sine) as from `encode_angles`, with the IoU of the polygons.
- "gaussian": (x, y, width, height, radians clockwise), with `compute_prob_iou`.
- "point": (x, y, radius). The IoU is 1 if the distance is less than the radius, and otherwise 0.
"""
COLUMN_COUNTS: dict[BoxType, int] = {"axis_aligned": 4, "rotated": 6, "gaussian": 5, "point": 3}

PROB_IOU_EPSILON = 1e-7
"""The Bhattacharyya coefficient at which ProbIoU reaches 0, so that distant boxes do not overlap."""


@dataclass(frozen=True)
class DistanceIou:
    """Darknet's DIoU of continuous axis-aligned boxes: IoU minus a penalty, clamped at 0."""

    exponent: float = 0.6

    def compute_penalty(self, box: Any, others: Any) -> Any:
        """Return (squared center distance / squared diagonal of the enclosing box) ** exponent.

        `box` is [1, 4] and `others` is [N, 4]. The exporter traces this.
        """
        offsets = (others[:, :2] + others[:, 2:] - box[:, :2] - box[:, 2:]) / 2
        enclosing = np.maximum(others[:, 2:], box[:, 2:]) - np.minimum(others[:, :2], box[:, :2])
        return ((offsets * offsets).sum(1) / (enclosing * enclosing).sum(1)) ** self.exponent


BoxConvention: TypeAlias = Literal["continuous", "inclusive", "legacy"] | DistanceIou
"""How an axis-aligned box's width is defined, and likewise its height.

"continuous" is x2 - x1. "inclusive" adds 1 unless x2 < x1, as in SSD. "legacy" always adds 1, as in Caffe2.
"""


def iou(
    box: Array, others: Array, convention: BoxConvention = "continuous", box_type: BoxType = "axis_aligned"
) -> Array:
    """Return the IoU of `box` with each of `others`."""
    if box_type == "point":
        return (((others[:, :2] - box[:2]) ** 2).sum(1) < box[2] ** 2).astype(box.dtype)
    if box_type == "gaussian":
        ratio = compute_prob_iou(box, others)[:, 0]
        return np.where(ratio > 0, ratio, 0)
    if box_type == "rotated":
        area, areas = box[2:4].clip(0).prod(), others[:, 2:4].clip(0).prod(1)
        polygon = _to_polygon(box)
        intersection = np.array([compute_clipped_area(polygon, _to_polygon(x)) for x in others], box.dtype)
    else:
        area = _compute_area(box[:2], box[2:], convention)
        areas = _compute_area(others[:, :2], others[:, 2:], convention)
        low, high = np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])
        intersection = _compute_area(low, high, convention)
    ratio = intersection / (area + areas - intersection)
    if isinstance(convention, DistanceIou):
        ratio = ratio - convention.compute_penalty(box[None], others)
    return np.where((ratio > 0) & (area > 0) & (areas > 0), ratio, 0)


def compute_prob_iou(boxes: Any, others: Any) -> Any:
    """Return ProbIoU (Llerena et al., 2021) as [..., 1], for xywhr boxes of [..., 5] that broadcast.

    It is 1 minus the Hellinger distance of two Gaussians, each with the mean and covariance of a box. For
    distant or degenerate boxes, the result is at most 0, or NaN. The exporter traces this.

    The determinant and the quadratic form are sums of squares along the boxes' own axes. From the entries of
    the covariance matrices, they would lose all precision for thin boxes.
    """
    x1, y1, width1, height1, angle1 = (boxes[..., i : i + 1] for i in range(5))
    x2, y2, width2, height2, angle2 = (others[..., i : i + 1] for i in range(5))
    cos1, sin1, cos2, sin2 = np.cos(angle1), np.sin(angle1), np.cos(angle2), np.sin(angle2)
    dx, dy = x2 - x1, y2 - y1

    def compute_quadratic_form(width: Any, height: Any, cos: Any, sin: Any) -> Any:
        return (height * (dx * cos + dy * sin)) ** 2 + (width * (dy * cos - dx * sin)) ** 2

    parallel = (width1**2 + width2**2) * (height1**2 + height2**2) * (cos1 * cos2 + sin1 * sin2) ** 2
    perpendicular = (width1**2 + height2**2) * (height1**2 + width2**2) * (sin1 * cos2 - cos1 * sin2) ** 2
    determinant = parallel + perpendicular
    form1 = compute_quadratic_form(width1, height1, cos1, sin1)
    form2 = compute_quadratic_form(width2, height2, cos2, sin2)
    area1, area2 = (np.maximum(w, 0) * np.maximum(h, 0) for w, h in [(width1, height1), (width2, height2)])
    coefficient = 2 * np.sqrt(area1 * area2 / determinant) * np.exp(-3 * (form1 + form2) / determinant)
    coefficient = np.minimum(coefficient, 1)
    # This equals 1 - sqrt(1 - coefficient + epsilon), without the cancellation near 0.
    return (coefficient - PROB_IOU_EPSILON) / (1 + np.sqrt(1 - coefficient + PROB_IOU_EPSILON))


def encode_angles(rotated: Array) -> Array:
    """Replace the angle in (x, y, width, height, degrees counterclockwise) with its cosine and sine."""
    with np.errstate(invalid="ignore"):
        radians = np.radians(rotated[:, 4:], dtype=np.float64)
        return np.hstack([rotated[:, :4], np.cos(radians), np.sin(radians)], dtype=rotated.dtype)


def _to_polygon(box: Array) -> list[complex]:
    return [complex(x, y) for x, y in compute_corners(box.astype(np.float64))]


def _compute_area(low: Array, high: Array, convention: BoxConvention) -> Array:
    lengths = high - low + (convention in ("inclusive", "legacy"))
    return np.where(high < low if convention == "inclusive" else lengths < 0, 0, lengths).prod(axis=-1)


def compute_clipped_area(clip_polygon: list[complex], polygon: list[complex]) -> float:
    """Return the signed area of `polygon` inside the convex `clip_polygon` (Sutherland-Hodgman)."""

    def cross(a: complex, b: complex) -> float:
        return (a.conjugate() * b).imag

    def get_edges(points: list[complex]) -> list[tuple[complex, complex]]:
        return list(zip(points, points[1:] + points[:1], strict=True))

    for start, stop in get_edges(clip_polygon):
        clipped = []
        for a, b in get_edges(polygon):
            distance_a, distance_b = cross(stop - start, a - start), cross(stop - start, b - start)
            clipped += [a] * (distance_a >= 0)
            if distance_a * distance_b < 0:
                clipped.append(a + (b - a) * distance_a / (distance_a - distance_b))
        polygon = clipped
    return sum(cross(a - clip_polygon[0], b - clip_polygon[0]) for a, b in get_edges(polygon)) / 2
