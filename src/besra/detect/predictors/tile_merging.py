"""Merge the detections of overlapping tiles.

A *fragment* is a box that reaches an interior edge of its tile, so its object may continue beyond that edge.
Any other box is *complete*. Overlaps are computed in the format "cxcywhr" of `besra.ops`, in which an
axis-aligned box has an angle of 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from besra.detect.predictors.spatial_index import GridIndex
from besra.detections import Detections
from besra.graph import Array
from besra.graph.operators.detections import enclose_rotated_boxes
from besra.masks import CroppedMasks
from besra.ops import batched_nms, box_convert, box_iou, nms_rotated

_CELLS_PER_TILE_EDGE = 2
_DUPLICATE_OVERLAP = 0.5  # as IoU, and as intersection over a fragment's area
_SEAM_MARGIN = 0.01  # times the tile size: a point this near an interior edge counts as clipped
_ANGLE_STEP = 0.125  # degrees
_INWARD = np.array([1, 1, -1, -1])


class TileMerger:
    """`parts` has the detections of each of `tiles`, in that tile's coordinates. The first is the image."""

    def __init__(self, parts: Sequence[Detections], tiles: Array, tile_size: int, agnostic: bool) -> None:
        size = parts[0].image_size
        translated = (part.translate(x, y, size) for part, (x, y) in zip(parts, tiles[:, :2], strict=True))
        self._detections = detections = Detections.concatenate(translated)
        self._tiles = np.repeat(tiles, [len(x) for x in parts], axis=0)
        margins = np.where(self._tiles != (0, 0, *size), _SEAM_MARGIN * tile_size, -np.inf)
        self._interiors = self._tiles + _INWARD * margins
        self._boxes = _convert_boxes(detections.xyxy if detections.xywhr is None else detections.xywhr)
        self._bounds = detections.xyxy.clip(0, (*size, *size))  # to limit the grid cells of a huge box
        self._groups = np.zeros_like(detections.class_id) if agnostic else detections.class_id
        self._cell_size = tile_size / _CELLS_PER_TILE_EDGE

    def merge(self, iou: float) -> Detections:
        """Run NMS on the complete boxes, drop the fragments that they cover, and join the other fragments."""
        is_fragment = ((self._detections.xyxy - self._interiors) * _INWARD < 0).any(1)
        complete = self._run_nms(np.flatnonzero(~is_fragment), min(iou, _DUPLICATE_OVERLAP))
        fragments = self._drop_covered(np.flatnonzero(is_fragment), complete)
        joined = [self._join_fragments(rows) for rows in self._group_fragments(fragments)]
        merged = Detections.concatenate([self._detections[np.sort(complete)], *joined])
        return merged[np.argsort(-merged.confidence, kind="stable")]

    def _run_nms(self, rows: Array, iou: float) -> Array:
        scores, groups = self._detections.confidence[rows], self._groups[rows]
        if self._detections.xywhr is None:
            return rows[batched_nms(self._detections.xyxy[rows], scores, groups, iou)]
        return rows[nms_rotated(self._boxes[rows], scores, iou, class_ids=groups)]

    def _drop_covered(self, fragments: Array, complete: Array) -> list[int]:
        """Return the `fragments` that no `complete` box covers. Those of one tile are compared at once."""
        grid, uncovered = GridIndex(self._cell_size), []
        boxes, groups, tiles = self._boxes, self._groups, self._tiles.tolist()
        for row, bounds in zip(complete.tolist(), self._bounds[complete].tolist(), strict=True):
            grid.insert(row, bounds)
        for _, batch in groupby(fragments.tolist(), tiles.__getitem__):
            rows = np.fromiter(batch, int)
            others = grid.query(_enclose_boxes(self._bounds[rows]).tolist())
            is_same_group = groups[rows, None] == groups[others]
            areas = _compute_intersections(boxes[rows], boxes[others]).max(1, initial=0, where=is_same_group)
            is_covered = areas > _DUPLICATE_OVERLAP * _get_areas(boxes[rows])
            uncovered += rows[~is_covered].tolist()
        return uncovered

    def _group_fragments(self, fragments: list[int]) -> list[list[int]]:
        """Return the rows of each object. A fragment that matches none, but is covered by one, is dropped."""
        grid, objects = GridIndex(self._cell_size), dict[int, list[int]]()
        boxes, regions = self._boxes.copy(), self._tiles.copy()  # of each object, in the row that is its key
        for key in sorted(fragments, key=lambda row: -_get_areas(boxes[row])):
            rows, group = [key], self._groups[key].item()
            while True:
                bounds = _enclose_boxes(self._bounds[rows]).tolist()
                others = np.array([x for x in grid.query(bounds, group).tolist() if x in objects], int)
                (intersections,) = _compute_intersections(boxes[[key]], boxes[others])
                others, intersections = others[intersections > 0], intersections[intersections > 0]
                ious = _compute_shared_ious(boxes[[key, *others]], regions[[key, *others]], intersections)
                if not (ious > _DUPLICATE_OVERLAP).any():
                    break
                rows = objects.pop(others[ious.argmax()]) + rows
                boxes[key] = _convert_boxes(self._enclose_fragments(rows)[None])
                regions[key] = _enclose_boxes(self._tiles[rows])
            if not (intersections > _DUPLICATE_OVERLAP * _get_areas(boxes[key])).any():
                objects[key] = rows
                grid.insert(key, bounds, group)
        return list(objects.values())

    def _enclose_fragments(self, rows: list[int]) -> Array:
        """Return one row of `xywhr`, or of `xyxy` if there is none."""
        if (xywhr := self._detections.xywhr) is None:
            return _enclose_boxes(self._detections.xyxy[rows])
        corners = box_convert(self._boxes[rows], "cxcywhr", "xyxyxyxy")
        return _fit_rotated_box(corners.reshape(-1, 2), float(xywhr[rows[0], 4]))

    def _join_fragments(self, rows: list[int]) -> Detections:
        """Return one detection, with the class and score of the best fragment."""
        fragments = self._detections[rows]
        if len(rows) == 1:
            return fragments
        box = self._enclose_fragments(rows)[None]
        fields: dict[str, Any] = {"xyxy": box}
        if fragments.xywhr is not None:
            fields = {"xyxy": enclose_rotated_boxes(box), "xywhr": box}
        if fragments.cropped_masks is not None:
            fields["cropped_masks"] = _unite_masks(fragments.cropped_masks)
        if fragments.keypoints is not None:
            fields |= _select_keypoints(fragments, self._interiors[rows])
        return replace(fragments[fragments.confidence.argmax()], **fields)


def _convert_boxes(boxes: Array) -> Array:
    """Convert rows of `Detections.xyxy` or `Detections.xywhr` to "cxcywhr", in float64."""
    boxes = boxes.astype(np.float64)
    if boxes.shape[1] == 4:
        return np.column_stack([box_convert(boxes, "xyxy", "cxcywh"), np.zeros(len(boxes))])
    return np.column_stack([boxes[:, :4], -np.degrees(boxes[:, 4])])


def _get_areas(boxes: Array) -> Array:
    return boxes[..., 2] * boxes[..., 3]


def _enclose_boxes(xyxy: Array) -> Array:
    return np.concatenate([xyxy[:, :2].min(0), xyxy[:, 2:].max(0)])


def _compute_intersections(boxes: Array, others: Array) -> Array:
    """Return the area that each of `boxes` shares with each of `others`."""
    if not len(others):
        return np.empty((len(boxes), 0))
    ious = box_iou(boxes, others, "cxcywhr", threads=1)
    return ious / (1 + ious) * (_get_areas(boxes)[:, None] + _get_areas(others))


def _compute_shared_ious(boxes: Array, regions: Array, intersections: Array) -> Array:
    """Return the IoU of the first of `boxes` with each other one, within the overlap of their `regions`.

    Both tiles saw that overlap, so two fragments of one object coincide there, unlike those of two neighbors.
    """
    if not len(intersections):
        return intersections
    starts, ends = np.maximum(regions[0, :2], regions[1:, :2]), np.minimum(regions[0, 2:], regions[1:, 2:])
    areas = _compute_intersections(boxes, _convert_boxes(np.hstack([starts, np.maximum(starts, ends)])))
    first, second = areas[0], areas[1:].diagonal()
    shared = np.minimum(intersections, np.minimum(first, second))  # an oriented box may exceed its tile
    return np.divide(shared, first + second - shared, out=np.zeros_like(shared), where=shared > 0)


def _fit_rotated_box(points: Array, reference_angle: float) -> Array:
    """Return the xywhr of least area that contains `points`, within 45 degrees of `reference_angle`."""
    angles = reference_angle + np.radians(np.arange(-45, 45, _ANGLE_STEP))
    rotated = (points[:, 0] + 1j * points[:, 1]) * np.exp(-1j * angles[:, None])
    coordinates = np.stack([rotated.real, rotated.imag], axis=2)
    low, high = coordinates.min(1), coordinates.max(1)
    best = (high - low).prod(1).argmin()
    center = complex(*(low + high)[best] / 2) * np.exp(1j * angles[best])
    return np.array([center.real, center.imag, *(high - low)[best], angles[best]])


def _unite_masks(masks: CroppedMasks) -> CroppedMasks:
    left, top, right, bottom = _enclose_boxes(masks.bounds).tolist()
    union = np.zeros((bottom - top, right - left), bool)
    for (x1, y1, x2, y2), crop in zip(masks.translate(-left, -top).bounds.tolist(), masks, strict=True):
        union[y1:y2, x1:x2] |= crop
    return CroppedMasks.from_crops([union], [(left, top)])


def _select_keypoints(fragments: Detections, interiors: Array) -> dict[str, Array]:
    """Take each keypoint from the most confident of the fragments that have it inside their `interiors`."""
    points, confidence = fragments.keypoints, fragments.keypoint_confidence
    assert points is not None
    is_inside = ((points >= interiors[:, None, :2]) & (points <= interiors[:, None, 2:])).all(2)
    scores = np.broadcast_to(
        fragments.confidence[:, None] if confidence is None else confidence, is_inside.shape
    )
    best = np.lexsort([-scores, ~is_inside], axis=0)[:1], np.arange(points.shape[1])
    return {"keypoints": points[best]} | (
        {} if confidence is None else {"keypoint_confidence": confidence[best]}
    )
