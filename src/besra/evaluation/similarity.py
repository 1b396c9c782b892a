"""The metrics, which differ in how they measure the similarity of a detection and a labeled object."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from besra.datasets import LabeledObject
from besra.datasets.dataset import Rle
from besra.detections import Detections
from besra.errors import Error, error_context, import_optional, require
from besra.evaluation.library import build_evaluator
from besra.evaluation.polygon_iou import compute_polygon_ious
from besra.graph import Array

MetricName: TypeAlias = Literal["box", "mask", "keypoint", "rotated"]

_COORDINATE_DECIMALS = 2  # as in a results file, on which other tools then compute the same AP
_COCO_KEYPOINT_COUNT = 17
_AREA_PER_BOX_AREA = 0.53  # CrowdPose's and Ultralytics' estimate, for labels without an area


class BoxMetric:
    """The IoU of axis-aligned boxes. Each other metric overrides what differs."""

    name: MetricName = "box"
    coco_limit: int | None = 100
    """How many detections COCO counts per class and image."""

    def check_labels(self, objects: Sequence[LabeledObject]) -> str | None:
        """Return why this metric cannot be computed for the dataset's `objects`, if it cannot."""
        return None

    def is_scored(self, labeled: LabeledObject) -> bool:
        """Return whether the object counts as a true positive or a false negative."""
        return not labeled.is_ignored

    def compute_similarities(
        self, detections: Detections, objects: list[LabeledObject], scales: Array
    ) -> Array:
        """Return [detections, objects]. `scales` converts the objects' (x, y) to pixels."""
        boxes = _to_xywh(detections.xyxy.astype(float).round(_COORDINATE_DECIMALS))
        return _compute_coco_ious(boxes, _scale_boxes(objects, scales), objects)


class MaskMetric(BoxMetric):
    """The IoU of masks, which is computed on their run-length encodings."""

    name = "mask"

    def check_labels(self, objects: Sequence[LabeledObject]) -> str | None:
        if all(map(_is_quadrilateral, objects)):
            message = "every polygon has four points, as an oriented box does; they are scored as masks"
            warnings.warn(message, stacklevel=4)
        return _describe_missing("mask", [x for x in objects if not (x.polygons or x.rle)], len(objects))

    def compute_similarities(
        self, detections: Detections, objects: list[LabeledObject], scales: Array
    ) -> Array:
        masks, size = detections.cropped_masks, detections.image_size
        assert masks is not None
        labeled_masks = [_encode_mask(x, scales, size) for x in objects]
        labeled_bounds = _import_mask_library().toBbox(labeled_masks)
        ious = _compute_coco_ious(_to_xywh(masks.bounds.astype(float)), labeled_bounds, objects)
        if len(rows := np.flatnonzero(ious.any(1))):  # encoding dominates the time, so skip disjoint masks
            ious[rows] = _compute_coco_ious(masks[rows].to_rle(size), labeled_masks, objects)
        return ious


class KeypointMetric(BoxMetric):
    """COCO's object keypoint similarity (OKS)."""

    name = "keypoint"
    coco_limit = 20

    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = sigmas

    def check_labels(self, objects: Sequence[LabeledObject]) -> str | None:
        if any(map(self.is_scored, objects)):
            return None
        return "no object has labeled keypoints (YOLO labels need `kpt_shape` in their YAML file)"

    def is_scored(self, labeled: LabeledObject) -> bool:
        return labeled.keypoint_count > 0 and not labeled.is_ignored

    def compute_similarities(
        self, detections: Detections, objects: list[LabeledObject], scales: Array
    ) -> Array:
        assert detections.keypoints is not None
        count = detections.keypoints.shape[1]
        ground_truth = []
        for labeled, box in zip(objects, _scale_boxes(objects, scales).tolist(), strict=True):
            keypoints = np.zeros((count, 3)) if labeled.keypoints is None else labeled.keypoints
            if len(keypoints) != count:
                message = f"the object has {len(keypoints)} keypoints, but the model predicts {count}"
                raise Error(f"{labeled.location}: {message}; use the dataset that the model was trained for")
            area = labeled.area * scales.prod() if labeled.area else _AREA_PER_BOX_AREA * box[2] * box[3]
            ground_truth.append({"keypoints": (keypoints * [*scales, 1]).ravel(), "bbox": box, "area": area})
        points = detections.keypoints.astype(float).round(_COORDINATE_DECIMALS)
        points[~np.isfinite(points).all(2)] = 0  # as in a results file; an OKS of NaN would match any object
        # Equal scores keep the rows in order, and OKS does not read a detection's visibility.
        predictions = [{"keypoints": x.ravel(), "score": 0} for x in np.insert(points, 2, 1, axis=2)]
        evaluator = build_evaluator([ground_truth], [predictions], len(predictions), "keypoints")
        if self._sigmas or count != _COCO_KEYPOINT_COUNT:  # 1 / count is Ultralytics' default
            evaluator.params.kpt_oks_sigmas = np.array(self._sigmas or [1 / count] * count)
        evaluator.evaluate()
        (similarities,) = evaluator.ious.values()
        return similarities


class RotatedMetric(BoxMetric):
    """The exact IoU of an oriented box and a labeled quadrilateral, as in DOTA."""

    name = "rotated"
    coco_limit = None

    def check_labels(self, objects: Sequence[LabeledObject]) -> str | None:
        missing = [x for x in objects if not _is_quadrilateral(x)]
        return _describe_missing("polygon of four points", missing, len(objects))

    def compute_similarities(
        self, detections: Detections, objects: list[LabeledObject], scales: Array
    ) -> Array:
        quadrilaterals = np.array([x.polygons[0] for x in objects]) * scales
        corners = detections.corners.astype(float).round(_COORDINATE_DECIMALS)
        is_crowd = np.array([x.is_crowd for x in objects])
        return compute_polygon_ious(corners, quadrilaterals, is_crowd)


def _describe_missing(shape_name: str, missing: Sequence[LabeledObject], object_count: int) -> str | None:
    if not missing:
        return None
    return f"{len(missing)} of {object_count} objects have no {shape_name} (the first: {missing[0].location})"


def _is_quadrilateral(labeled: LabeledObject) -> bool:
    return [len(x) for x in labeled.polygons] == [4]


def _to_xywh(xyxy: Array) -> Array:
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])


def _scale_boxes(objects: list[LabeledObject], scales: Array) -> Array:
    return _to_xywh(np.array([x.box for x in objects]) * np.tile(scales, 2))


def _import_mask_library() -> Any:
    return import_optional("faster_coco_eval.core.mask", "eval")


def _compute_coco_ious(
    detected: Array | list[Rle], labeled: Array | list[Rle], objects: list[LabeledObject]
) -> Array:
    """Compare xywh boxes, or masks. For a crowd, the denominator is the detection's area."""
    return _import_mask_library().iou(detected, labeled, [int(x.is_crowd) for x in objects])


def _encode_mask(labeled: LabeledObject, scales: Array, image_size: tuple[int, int]) -> Rle:
    library = _import_mask_library()
    width, height = image_size
    with error_context(labeled.location):
        if rle := labeled.rle:
            message = f"the mask's size is {rle['size']}, but the image's is {[height, width]}"
            require(rle["size"] == [height, width], f"{message}; evaluate on the images that were labeled")
            return rle if isinstance(rle["counts"], str) else library.frPyObjects(rle, height, width)
        polygons = [x * scales for x in labeled.polygons]
        # Rasterization takes memory in proportion to the perimeter.
        is_near = all((abs(x) <= 2 * max(image_size)).all() for x in polygons)
        require(is_near, f"the polygon lies far outside the {width}x{height} image; correct its coordinates")
        return library.merge(library.frPyObjects([x.ravel().tolist() for x in polygons], height, width))
