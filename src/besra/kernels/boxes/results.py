"""The kernels after NMS: they gather the kept candidates, and map their boxes and keypoints to the frame."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from besra.graph.operators.detections import KeypointCoder
from besra.graph.operators.heads import ANCHOR_WIDTH
from besra.jit import F32Ptr, I32Ptr, I64Ptr, Int, Pointer, Value, clamp, i64, kernel, loop, when
from besra.jit.gpu_intrinsics import grid_stride_ndrange, grid_stride_range
from besra.jit.intrinsics import build_vector, in_bounds, shuffle, sqrt
from besra.kernels.arithmetic import cos, sin
from besra.kernels.boxes.decode_boxes import HeadOperand, apply_activation


@dataclass(frozen=True)
class KeptCandidates:
    points: F32Ptr
    class_ids: I32Ptr
    indices: I64Ptr
    count: I32Ptr
    transform: F32Ptr
    """[(origin, scale, frame size), (x, y)]: from the network's input to the frame."""
    class_id_map: I64Ptr

    def iterate_rows(self, class_ids: Pointer, count: Pointer) -> Iterator[tuple[Value, Value]]:
        """Yield each output row and its candidate, and store the class ids and the count."""
        for row in grid_stride_range(_copy_count(self.count, count)):
            index = self.indices[row]
            class_ids[row] = self.class_id_map[self.class_ids[index]]
            yield row, index


@kernel
def gather_detections(
    kept: KeptCandidates, point_count: Int, points: F32Ptr, class_ids: I64Ptr, count: I32Ptr, clip: bool
) -> None:
    for row, index in kept.iterate_rows(class_ids, count):
        for i in loop(point_count):
            point = kept.points.load(2 * (index * point_count + i), 2)
            points[2 * (row * point_count + i)] = _map_to_frame(point, kept.transform, clip)


@kernel
def gather_rotated_detections(kept: KeptCandidates, boxes: F32Ptr, class_ids: I64Ptr, count: I32Ptr) -> None:
    for row, index in kept.iterate_rows(class_ids, count):
        source, target = kept.points + 5 * index, boxes + 5 * row
        direction = _compute_direction(source[4])
        target[0], target[4] = _map_to_frame(source.load(0, 2), kept.transform, clip=False), source[4]
        for i, axis in enumerate((direction, shuffle((1, 0), direction))):
            scaled = axis * kept.transform.load(2, 2)
            target[2 + i] = source[2 + i] * sqrt(scaled[0] * scaled[0] + scaled[1] * scaled[1])


@kernel
def enclose_rotated_boxes(boxes: F32Ptr, box_count: I32Ptr, corners: F32Ptr, count: I32Ptr) -> None:
    for row in grid_stride_range(_copy_count(box_count, count)):
        center, size = (boxes.load(5 * row + i, 2) for i in (0, 2))
        direction = abs(_compute_direction(boxes[5 * row + 4]))
        extent = (size * direction[0] + shuffle((1, 0), size) * direction[1]) * 0.5
        corners[4 * row], corners[4 * row + 2] = center - extent, center + extent


@dataclass(frozen=True)
class KeptAnchors:
    """The anchors of the kept candidates, and the range of anchors in one pyramid level."""

    anchor_indices: I32Ptr
    indices: I64Ptr
    count: I32Ptr
    first_anchor: Int
    height: Int
    width: Int
    anchors_per_cell: Int

    def locate_anchor(self, row: Value) -> Iterator[tuple[Value, Value]]:
        """Yield the cell of the anchor of `row`, and its index there, if it is in this level."""
        anchor = self.anchor_indices[self.indices[row]].to(i64) - self.first_anchor
        with when(in_bounds(anchor, self.height * self.width * self.anchors_per_cell)):
            yield anchor // self.anchors_per_cell, anchor % self.anchors_per_cell


@kernel
def count_anchor_rows(kept: KeptAnchors, prefix_sum: I32Ptr) -> None:
    cells = (cell for row in loop(kept.count[0].to(i64)) for cell, _ in kept.locate_anchor(row))
    store_row_prefix_sum(prefix_sum, kept.height, (cell // kept.width for cell in cells))


@kernel
def gather_attributes(
    kept: KeptAnchors, source: HeadOperand, values: F32Ptr, anchor_indices: I32Ptr, count: I32Ptr
) -> None:
    for row, column in grid_stride_ndrange(_copy_count(kept.count, count), source.width):
        for cell, index in kept.locate_anchor(row):
            values[row * source.width + column] = source.get_values(cell, index)[column]
            with when(column == 0):
                anchor_indices[row] = kept.anchor_indices[kept.indices[row]]


@dataclass(frozen=True)
class KeypointOperands:
    values: F32Ptr
    anchor_indices: I32Ptr
    count: I32Ptr
    anchors: F32Ptr
    transform: F32Ptr


@kernel
def decode_keypoints(
    source: KeypointOperands, points: F32Ptr, confidence: F32Ptr | None, count: I32Ptr, coder: KeypointCoder
) -> None:
    for row, i in grid_stride_ndrange(_copy_count(source.count, count), coder.count):
        anchor = source.anchors + source.anchor_indices[row].to(i64) * ANCHOR_WIDTH
        index = row * coder.count + i
        t = source.values + index * coder.row_shape[1]
        point = (t.load(0, 2) * coder.scale + coder.shift) * anchor.load(2, 2) + anchor.load(0, 2)
        points[2 * index] = _map_to_frame(point, source.transform, coder.clip)
        if coder.confidence and confidence is not None:
            confidence[index] = apply_activation(coder.confidence, t[2])


def store_row_prefix_sum(prefix_sum: Pointer, height: Value, active_rows: Iterable[Value]) -> None:
    """Store the running count of `active_rows`, which may repeat, in any order. It needs a single thread."""
    for y in loop(height + 1):
        prefix_sum[y] = 0
    for y in active_rows:
        prefix_sum[y + 1] = 1
    for y in loop(height):
        prefix_sum[y + 1] = prefix_sum[y + 1] + prefix_sum[y]


def _compute_direction(angle: Value) -> Value:
    """Return the vector (cos, sin)."""
    return build_vector([cos(angle), sin(angle)])


def _map_to_frame(point: Value, transform: Pointer, clip: bool) -> Value:
    origin, scale, size = (transform.load(2 * row, 2) for row in range(3))
    mapped = (point - origin) * scale
    return clamp(mapped, 0, size) if clip else mapped


def _copy_count(source: Pointer, target: Pointer) -> Value:
    for _ in grid_stride_range(1):
        target[0] = source[0]
    return source[0].to(i64)
