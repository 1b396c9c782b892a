"""ProbIoU of oriented boxes, and bounds for it. `graph.reference.iou.compute_prob_iou` explains the formula.

The Bhattacharyya coefficient of two boxes is at most exp(-dx^2 / (4 (var1 + var2))), for their distance and
variances along any axis. So it exceeds c only if |dx| < 2 sqrt(-log c) (sigma1 + sigma2). It is also at most
2 sqrt(area1 / area2).
"""

from dataclasses import dataclass, replace
from typing import Self

from besra.graph.reference.iou import COLUMN_COUNTS, PROB_IOU_EPSILON
from besra.jit import I32Ptr, Int, U8Ptr, Value, f32, i64, kernel, maximum, minimum, sqrt, where
from besra.jit.gpu_intrinsics import grid_stride_range
from besra.kernels import arithmetic
from besra.kernels.boxes.geometry import SAFETY_FACTOR, Bounds, Box, RotatedBoxes

_MIN_EXPONENT = -40  # its exponential is far below the epsilon, and far above the slow subnormal numbers


@dataclass(frozen=True)
class GaussianBoxes(RotatedBoxes):
    """Rotated boxes whose IoU is ProbIoU. A side of length n has the variance n^2 / 12."""

    extent_scale: Value | float = 1.0
    """The size of the bounds, relative to that of an unrotated box."""

    def bind_threshold(self, threshold: Value) -> Self:
        max_distance = -arithmetic.log(_compute_min_coefficient(threshold).to(f32))
        return replace(self, extent_scale=sqrt(max_distance * (4 / 3)).to(self.element))

    def may_overlap(self, query: Bounds, others: Bounds, threshold: Value) -> Value:
        box = others.box.intersect(query.box)  # rounding may reduce the bounds of a thin box to a line
        is_similar = others.area * self.get_min_area_ratio(threshold) <= query.area
        return (box.x1 <= box.x2) & (box.y1 <= box.y2) & is_similar & query.is_valid & others.is_valid

    def get_min_area_ratio(self, threshold: Value) -> Value:
        return _square(_compute_min_coefficient(threshold)) / 4

    def get_core(self, bounds: Bounds, threshold: Value) -> Box:
        return bounds.box

    def compute_iou(self, index: Value, query: Bounds, indices: Value, others: Bounds, mask: Value) -> Value:
        x1, y1, width1, height1, cos1, sin1 = self._load_columns(index)
        x2, y2, width2, height2, cos2, sin2 = self._load_columns(indices, mask)
        dx, dy = x2 - x1, y2 - y1

        def compute_quadratic_form(width: Value, height: Value, cos: Value, sin: Value) -> Value:
            return _sum_squares(height * (dx * cos - dy * sin), width * (dy * cos + dx * sin))

        parallel = _sum_squares(width1, width2) * _sum_squares(height1, height2)
        perpendicular = _sum_squares(width1, height2) * _sum_squares(height1, width2)
        cos, sin = cos1 * cos2 + sin1 * sin2, sin1 * cos2 - cos1 * sin2
        determinant = parallel * _square(cos) + perpendicular * _square(sin)
        form1 = compute_quadratic_form(width1, height1, cos1, sin1)
        form2 = compute_quadratic_form(width2, height2, cos2, sin2)
        exponent = maximum(_MIN_EXPONENT, -3 * (form1 + form2) / determinant)
        decay = arithmetic.exp_nonpositive(exponent.to(f32)).to(self.element)
        coefficient = minimum(1, 2 * sqrt(query.area * others.area / determinant) * decay)
        ratio = (coefficient - PROB_IOU_EPSILON) / (1 + sqrt(1 - coefficient + PROB_IOU_EPSILON))
        return where(ratio > 0, ratio, 0)

    def _get_extent(self, width: Value, height: Value) -> Value:
        return sqrt(_sum_squares(width, height)) * self.extent_scale


@kernel
def encode_radians(xywhr: U8Ptr, count: I32Ptr, capacity: Int, boxes: GaussianBoxes) -> None:
    """Fill `boxes` from the first `count` rows of `xywhr`, so that no pair needs a sine or a cosine."""
    column_count = COLUMN_COUNTS["gaussian"]
    for i in grid_stride_range(minimum(count[0].to(i64), capacity)):
        *columns, angle = (xywhr.view(boxes.element)[i * column_count + j] for j in range(column_count))
        for j, value in enumerate([*columns, arithmetic.cos(angle), -arithmetic.sin(angle)]):
            boxes.get_row(i)[j] = value.to(boxes.element)


def _compute_min_coefficient(threshold: Value) -> Value:
    """Return a lower bound of the Bhattacharyya coefficient of boxes whose ProbIoU exceeds `threshold`."""
    threshold = minimum(threshold, 1)
    return (threshold * (2 - threshold) + PROB_IOU_EPSILON) * SAFETY_FACTOR


def _square(x: Value) -> Value:
    return x * x


def _sum_squares(a: Value, b: Value) -> Value:
    return a * a + b * b
