"""The NMSBoxes functions, whose boxes are (x, y, width, height)."""

from typing import Any

import numpy as np

from besra import ops
from besra.cv import settings
from besra.cv.binding import ArrayResult, apply_defaults, to_result
from besra.cv.dnn.constants import SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN, SOFT_NMSMETHOD_SOFTNMS_LINEAR
from besra.errors import Error, require
from besra.graph import Array
from besra.graph.reference.nms import NmsMethod, to_float32
from besra.ops.arrays import as_array, as_boxes, as_float32, as_integer, as_number

_SOFT_METHODS: dict[int, NmsMethod] = {
    SOFT_NMSMETHOD_SOFTNMS_LINEAR: "linear",
    SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN: "gaussian",
}


@apply_defaults
def NMSBoxes(
    bboxes: Any, scores: Any, score_threshold: float, nms_threshold: float, eta: float = 1.0, top_k: int = 0
) -> ArrayResult:
    return _run_nms(_to_xyxy(bboxes), None, scores, score_threshold, nms_threshold, eta, top_k)


@apply_defaults
def NMSBoxesBatched(
    bboxes: Any,
    scores: Any,
    class_ids: Any,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> ArrayResult:
    corners = _to_xyxy(bboxes)
    classes = as_array(class_ids, "class_ids").ravel()
    require(len(classes) == len(corners), f"there are {len(corners)} boxes but {len(classes)} class_ids")
    return _run_nms(corners, classes, scores, score_threshold, nms_threshold, eta, top_k)


@apply_defaults
def NMSBoxesRotated(
    bboxes: Any, scores: Any, score_threshold: float, nms_threshold: float, eta: float = 1.0, top_k: int = 0
) -> ArrayResult:
    """Each box is ((center x, center y), (width, height), degrees clockwise), or a cv2.RotatedRect."""
    try:
        parts = [(x.center, x.size, x.angle) if hasattr(x, "angle") else x for x in bboxes]
        boxes = as_boxes([(*center, *size, -angle) for center, size, angle in parts], "bboxes", 5)
    except (TypeError, ValueError):
        raise Error("each of bboxes must be ((x, y), (width, height), angle)") from None
    return _run_nms(boxes, None, scores, score_threshold, nms_threshold, eta, top_k, is_rotated=True)


@apply_defaults
def softNMSBoxes(
    bboxes: Any,
    scores: Any,
    score_threshold: float,
    nms_threshold: float,
    top_k: int = 0,
    sigma: float = 0.5,
    method: int = SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN,
) -> tuple[ArrayResult, ArrayResult]:
    """Return the decayed scores and the indices. Here `top_k` limits the results, not the candidates."""
    require(method in _SOFT_METHODS, f"method must be SOFTNMS_LINEAR or SOFTNMS_GAUSSIAN, not {method!r}")
    indices, decayed = ops.soft_nms(
        _to_xyxy(bboxes),
        scores,
        nms_threshold,
        method=_SOFT_METHODS[method],
        sigma=sigma,
        min_score=score_threshold,
        max_detections=as_integer(top_k, "top_k") or None,
        threads=settings.threads,
    )
    return to_result(decayed, np.float32), to_result(indices, np.int32)


def _to_xyxy(bboxes: Any) -> Array:
    corners = as_boxes(bboxes, "bboxes", 4).astype(np.float64)
    corners[:, 2:] += corners[:, :2]
    return corners


def _run_nms(
    boxes: Array,
    class_ids: Array | None,
    raw_scores: Any,
    score_threshold: float,
    nms_threshold: float,
    eta: float,
    top_k: int,
    is_rotated: bool = False,
) -> ArrayResult:
    scores = as_float32(raw_scores, "scores").ravel()
    min_score = to_float32(as_number(score_threshold, "score_threshold"))
    iou = as_number(nms_threshold, "nms_threshold")
    eta = as_number(eta, "eta")
    top_k = as_integer(top_k, "top_k")
    if len(scores) != len(boxes):
        raise Error(f"there are {len(boxes)} boxes but {len(scores)} scores")
    if not eta > 0:
        raise Error(f"eta must be positive, not {eta}")
    (active,) = (scores > min_score).nonzero()
    if top_k > 0 or eta < 1:
        active = active[np.argsort(-scores[active], kind="stable")][: top_k if top_k > 0 else None]
    kept: list[int] = []
    # Adaptive NMS: while the threshold exceeds 0.5, each kept box multiplies it by eta, for all kept boxes.
    while eta < 1 and iou > 0.5 and len(active):
        kept.append(active[0])
        active = active[1:]
        iou *= eta
        ious = ops.box_iou(boxes[kept], boxes[active], "cxcywhr" if is_rotated else "xyxy")
        is_same_class = class_ids is None or class_ids[kept, None] == class_ids[active]
        active = active[~((ious > iou) & is_same_class).any(0)]
    boxes, scores = boxes.take(active, axis=0), scores[active]
    if class_ids is None:
        rest = (ops.nms_rotated if is_rotated else ops.nms)(boxes, scores, iou, threads=settings.threads)
    else:
        rest = ops.batched_nms(boxes, scores, class_ids[active], iou, threads=settings.threads)
    return to_result(np.concatenate([kept, active[rest]]) if kept else active[rest], np.int32)
