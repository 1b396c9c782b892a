"""Compares a quantized detector's results with the original's."""

import math
from typing import Any, NamedTuple

import numpy as np

from besra.detections import Detections
from besra.graph import Array
from besra.masks import CroppedMasks
from besra.ops.geometry import box_iou
from besra.ops.matching import compute_iou_matrix, get_box_sizes, match_greedily

_MIN_WEIGHT = 1e-6  # for a box whose keypoints all have a confidence of 0


class QuantizationReport(NamedTuple):
    images: int
    in_int8: list[str]
    in_float: list[str]
    """The layers that were too sensitive."""
    boxes: int
    """The original's detections in the images, at `Detector`'s default confidence."""
    found_again: int
    """Those that match a box of the quantized model, with the same class and an IoU of 0.5."""
    new_boxes: int
    overlap: float
    """The mean IoU of the matches. For oriented boxes it is that of their polygons."""
    score_change: float
    """The mean absolute change in their scores."""
    mask_iou: float | None = None
    """The mean IoU of their masks, where the model has any."""
    keypoint_error: float | None = None
    """The mean shift of their keypoints as a fraction of the box's diagonal, weighted by any confidences."""
    speedup: float = math.nan
    """The original's time over the quantized model's on this machine, from the first image to its boxes."""


def build_report(
    pairs: list[tuple[Detections, Detections]],
    in_int8: list[str],
    in_float: list[str],
    speedup: float = math.nan,
) -> QuantizationReport:
    """Summarize `pairs`, each of which has the original and the quantized model's detections in one image."""
    pairs = [(_drop_empty_boxes(before), _drop_empty_boxes(after)) for before, after in pairs]
    per_image = [_compare_matches(before, after) for before, after in pairs]
    metrics = {name: np.concatenate([x[name] for x in per_image]) for name in per_image[0]}
    means: dict[str, Any] = {name: float(x.mean()) if len(x) else math.nan for name, x in metrics.items()}
    match_count = len(metrics["overlap"])
    return QuantizationReport(
        images=len(pairs),
        in_int8=in_int8,
        in_float=in_float,
        boxes=sum(len(before) for before, _ in pairs),
        found_again=match_count,
        new_boxes=sum(len(after) for _, after in pairs) - match_count,
        speedup=speedup,
        **means,
    )


def _drop_empty_boxes(detections: Detections) -> Detections:
    """A box of zero area, such as one clipped at the image's edge, has an IoU of 0 even with itself."""
    sizes = get_box_sizes(detections.xyxy) if detections.xywhr is None else detections.xywhr[:, 2:4]
    return detections[(sizes > 0).all(1)]


def _compare_matches(before: Detections, after: Detections) -> dict[str, Array]:
    """Return the value of each of the report's means for each matched box."""
    ious = _compute_box_ious(before, after) * (before.class_id[:, None] == after.class_id)
    rows, columns = match_greedily(ious)
    before, after = before[rows], after[columns]
    metrics = {"overlap": ious[rows, columns], "score_change": abs(after.confidence - before.confidence)}
    if before.cropped_masks is not None and after.cropped_masks is not None:
        metrics["mask_iou"] = _compute_mask_ious(before.cropped_masks, after.cropped_masks)
    if before.keypoints is not None and after.keypoints is not None:
        shifts = np.linalg.norm(after.keypoints - before.keypoints, axis=2)
        confidence = before.keypoint_confidence
        weights = np.ones_like(shifts) if confidence is None else confidence + _MIN_WEIGHT
        diagonals = np.linalg.norm(get_box_sizes(before.xyxy), axis=1)
        metrics["keypoint_error"] = np.average(shifts, 1, weights) / diagonals
    return metrics


def _compute_box_ious(before: Detections, after: Detections) -> Array:
    if before.xywhr is None or after.xywhr is None:
        return compute_iou_matrix(before.xyxy, after.xyxy)
    to_degrees = np.array([1, 1, 1, 1, -180 / math.pi])  # counterclockwise
    return box_iou(before.xywhr * to_degrees, after.xywhr * to_degrees, "cxcywhr", threads=1)


def _compute_mask_ious(masks: CroppedMasks, others: CroppedMasks) -> Array:
    """Return the IoU of each mask with the one at the same index. For two empty masks it is 1."""
    ious = np.ones(len(masks))
    for index in range(len(masks)):
        pair = CroppedMasks.concatenate([masks[index], others[index]])
        origin, stop = pair.bounds[:, :2].min(0), pair.bounds[:, 2:].max(0)
        pixels = pair.translate(*-origin).to_dense(tuple(stop - origin))
        if union := pixels.any(0).sum():
            ious[index] = pixels.all(0).sum() / union
    return ious
