"""Center-size decoding, and the IoU of axis-aligned boxes, rotated boxes and points (scalars or vectors)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self, TypeAlias

from besra.graph.reference.iou import BoxConvention, DistanceIou
from besra.jit import Operand, Pointer, Type, U8Ptr, Value, clamp, f32, i32, literal, maximum, minimum, where
from besra.kernels.arithmetic import power
from besra.kernels.transposition import load_transposed

XyPair: TypeAlias = Sequence[Value]

SAFETY_FACTOR = 0.999
"""Keeps a bound conservative despite rounding."""


class Box(NamedTuple):
    x1: Value
    y1: Value
    x2: Value
    y2: Value

    @classmethod
    def load(cls, pointer: Pointer) -> "Box":
        return cls(*(pointer[index] for index in range(4)))

    @classmethod
    def from_center(cls, center: XyPair, size: XyPair) -> "Box":
        x, y = center
        half_width, half_height = (length * 0.5 for length in size)
        return cls(x - half_width, y - half_height, x + half_width, y + half_height)

    def store(self, pointer: Pointer) -> None:
        for index, coordinate in enumerate(self):
            pointer[index] = coordinate

    def clip(self, max_x: Operand, max_y: Operand) -> "Box":
        return Box(*(clamp(x, 0, limit) for x, limit in zip(self, [max_x, max_y] * 2, strict=True)))

    def intersect(self, other: "Box") -> "Box":
        return Box(*map(maximum, self[:2], other[:2]), *map(minimum, self[2:], other[2:]))

    def shrink(self, x_margin: Value, y_margin: Value) -> "Box":
        return Box(self.x1 + x_margin, self.y1 + y_margin, self.x2 - x_margin, self.y2 - y_margin)

    def area(self, convention: BoxConvention) -> Value:
        def get_length(difference: Value) -> Value:
            if convention == "inclusive":
                return where(difference < 0, 0, difference + 1)
            return maximum(0, difference + 1 if convention == "legacy" else difference)

        return get_length(self.x2 - self.x1) * get_length(self.y2 - self.y1)


def shift_point(center: XyPair, shift: XyPair, step: XyPair) -> list[Value]:
    return [c + t * s for c, t, s in zip(center, shift, step, strict=True)]


def decode_center_size(center: XyPair, shift: XyPair, step: XyPair, scale: XyPair, size: XyPair) -> Box:
    """Decode a box of a dense head or of `DetectionOutput`. `BoxCoder` has the formulas."""
    center = shift_point(center, shift, step)
    return Box.from_center(center, [x * length for x, length in zip(scale, size, strict=True)])


class Bounds(NamedTuple):
    """A box that intersects those of all the shapes that a shape overlaps, and the shape's own area."""

    box: Box
    area: Value

    @property
    def is_valid(self) -> Value:
        return (self.area > 0) & (self.area < math.inf)


def _compute_iou(intersection: Value, a: Bounds, b: Bounds, convention: BoxConvention) -> Value:
    """Return the IoU, minus the distance penalty for DIoU. It is 0 if either shape is degenerate."""
    ratio = intersection / (a.area + b.area - intersection)
    if isinstance(convention, DistanceIou):
        ratio = ratio - _compute_distance_penalty(a.box, b.box, convention.exponent)
    return where(ratio > 0, ratio, 0)


def _compute_distance_penalty(a: Box, b: Box, exponent: float) -> Value:
    dx, dy = ((a[axis] + a[axis + 2] - b[axis] - b[axis + 2]) * 0.5 for axis in (0, 1))
    width, height = (maximum(a[axis + 2], b[axis + 2]) - minimum(a[axis], b[axis]) for axis in (0, 1))
    ratio = (dx * dx + dy * dy) / (width * width + height * height)
    return power(ratio.to(f32), literal(exponent, f32)).to(ratio.type)


@dataclass(frozen=True)
class BoxArray(ABC):
    """The rows of one `BoxType`."""

    base: U8Ptr
    element: Type
    convention: BoxConvention
    column_count: ClassVar[int]

    @abstractmethod
    def load_bounds(self, index: Value, mask: Value | None = None) -> Bounds: ...

    @abstractmethod
    def compute_iou(self, index: Value, query: Bounds, indices: Value, others: Bounds, mask: Value) -> Value:
        """Return the IoU of row `index` with the rows `indices`, given their bounds. Only `mask` is valid."""

    def bind_threshold(self, threshold: Value) -> Self:
        """Return these rows, with bounds that serve a search for IoUs above `threshold`."""
        return self

    def may_overlap(self, query: Bounds, others: Bounds, threshold: Value) -> Value:
        """Return False where the bounds rule out an IoU above `threshold`."""
        intersection = others.box.intersect(query.box).area(self.convention)
        return intersection > self.get_min_area_ratio(threshold) * maximum(others.area, query.area)

    def get_min_area_ratio(self, threshold: Value) -> Value:
        """Return a lower bound of the ratio of the areas of two shapes with an IoU above `threshold`."""
        return threshold * SAFETY_FACTOR

    def get_core(self, bounds: Bounds, threshold: Value) -> Box:
        """Shrink `bounds` as far as possible, such that shapes with an IoU above `threshold` still meet.

        Their intersection has at least `threshold` times their mean area, and at most either's height.
        """
        box, area = bounds.box, bounds.area * (threshold * (SAFETY_FACTOR / 2))
        return box.shrink(area / (box.y2 - box.y1), area / (box.x2 - box.x1))

    def get_row(self, index: Value) -> Pointer:
        return self.base.view(self.element) + index * self.column_count

    def _load_columns(self, index: Value, mask: Value | None = None) -> list[Value]:
        rows, width = self.base.view(self.element), self.column_count
        if index.lanes == 1:
            return [rows[index * width + column] for column in range(width)]
        offsets = (index if mask is None else where(mask, index, 0)) * width
        if width < 4:
            return [(rows + column).gather(offsets) for column in range(width)]
        pointers = [rows + offsets[lane] for lane in range(index.lanes)]
        last_columns = load_transposed([pointer + (width - 4) for pointer in pointers])
        return [*(load_transposed(pointers)[: width - 4] if width > 4 else []), *last_columns]


class AxisAlignedBoxes(BoxArray):
    """Rows of (x1, y1, x2, y2)."""

    column_count = 4

    def load_bounds(self, index: Value, mask: Value | None = None) -> Bounds:
        box = Box(*self._load_columns(index, mask))
        return Bounds(box, box.area(self.convention))

    def compute_iou(self, index: Value, query: Bounds, indices: Value, others: Bounds, mask: Value) -> Value:
        intersection = others.box.intersect(query.box).area(self.convention)
        return _compute_iou(intersection, query, others, self.convention)

    def get_core(self, bounds: Bounds, threshold: Value) -> Box:
        """The intersection's width exceeds threshold / (1 + threshold) times the sum of the two widths."""
        box, fraction = bounds.box, threshold * SAFETY_FACTOR / (1 + threshold)
        extra = 1 if self.convention in ("inclusive", "legacy") else 0  # half of it extends each side
        return box.shrink(
            *((box[i + 2] - box[i] + extra) * fraction - extra / 2 / SAFETY_FACTOR for i in (0, 1))
        )


class RotatedBoxes(BoxArray):
    """Rows of (x, y, width, height, cosine, sine). The width axis has the direction (cosine, -sine)."""

    column_count = 6

    def load_bounds(self, index: Value, mask: Value | None = None) -> Bounds:
        x, y, width, height, cos, sin = self._load_columns(index, mask)
        size = [self._get_extent(width * cos, height * sin), self._get_extent(width * sin, height * cos)]
        is_finite = abs(x + y + cos) < math.inf
        return Bounds(Box.from_center((x, y), size), where(is_finite & (width > 0), width * height, 0))

    def compute_iou(self, index: Value, query: Bounds, indices: Value, others: Bounds, mask: Value) -> Value:
        return _compute_iou(self._compute_intersection(index, indices, mask), query, others, self.convention)

    def _get_extent(self, width: Value, height: Value) -> Value:
        """Return the length of the bounds along an axis, from the projections of two sides on it."""
        return abs(width) + abs(height)

    def _compute_intersection(self, index: Value, others: Value, mask: Value) -> Value:
        """Integrate x dy along each of `others`, clamped to box `index` in its frame (Green's theorem).

        Unlike polygon clipping, this has no special cases, not even for coincident edges.
        """
        x0, y0, width0, height0, cos0, sin0 = self._load_columns(index)
        x, y, width, height, cos, sin = self._load_columns(others, mask)

        def rotate(dx: Value, dy: Value) -> tuple[Value, Value]:
            return dx * cos0 - dy * sin0, dx * sin0 + dy * cos0

        cx, cy = rotate(x - x0, y - y0)
        cos, sin = rotate(cos, -sin)
        offsets = [(width * i, height * j) for i, j in [(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]]
        corners = [(cx + u * cos - v * sin, cy + u * sin + v * cos) for u, v in offsets]
        edges = [_integrate_edge(*corners[i - 1], *corners[i], width0 * 0.5, height0 * 0.5) for i in range(4)]
        area = minimum(sum(edges[1:], edges[0]), minimum(width * height, width0 * height0))
        return where(mask & (area > width0 * height0 * 1e-6), area, 0)  # a smaller area is rounding error


class CenterPoints(BoxArray):
    """Rows of (x, y, distance). The IoU of two points is 1 if they are closer than that, and otherwise 0."""

    column_count = 3

    def load_bounds(self, index: Value, mask: Value | None = None) -> Bounds:
        x, y, distance = self._load_columns(index, mask)
        box = Box.from_center((x, y), [distance + 1] * 2)
        return Bounds(box, box.area(self.convention))

    def compute_iou(self, index: Value, query: Bounds, indices: Value, others: Bounds, mask: Value) -> Value:
        x0, y0, distance = self._load_columns(index)
        x, y, _ = self._load_columns(indices, mask)
        return ((x - x0) * (x - x0) + (y - y0) * (y - y0) < distance * distance).to(i32).to(self.element)


def bind_iou(boxes: BoxArray, indices: Value, mask: Value) -> Callable[[Value], Value]:
    """Load the boxes at `indices`, and return a function from another box's index to its IoU with each."""
    others = boxes.load_bounds(indices, mask)

    def compute_iou(index: Value) -> Value:
        query = boxes.load_bounds(index)
        is_valid = mask & others.is_valid & query.is_valid
        return where(is_valid, boxes.compute_iou(index, query, indices, others, is_valid), 0)

    return compute_iou


def _integrate_edge(xa: Value, ya: Value, xb: Value, yb: Value, max_x: Value, max_y: Value) -> Value:
    """Integrate x dy from (xa, ya) to (xb, yb), clamped to |x| <= max_x and |y| <= max_y."""

    def clip_segment(start: Value, stop: Value, limit: Value) -> tuple[Value, Value]:
        """Return the range of t in [0, 1] for which start + t * (stop - start) is in [-limit, limit]."""
        low, high = (minimum(maximum((edge - start) / (stop - start), 0), 1) for edge in (-limit, limit))
        return minimum(low, high), maximum(low, high)

    start, stop = (xa + (xb - xa) * t for t in clip_segment(ya, yb, max_y))
    first, last = clamp(start, -max_x, max_x), clamp(stop, -max_x, max_x)
    t_enter, t_exit = clip_segment(start, stop, max_x)
    mean = last + (first - last) * (t_enter + t_exit) * 0.5
    return mean * (clamp(yb, -max_y, max_y) - clamp(ya, -max_y, max_y))
