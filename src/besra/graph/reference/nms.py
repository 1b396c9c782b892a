"""Reference implementation of greedy non-maximum suppression (NMS), Soft-NMS and Fast NMS."""

import math
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from besra.graph.operator import FLOAT, Array
from besra.graph.reference.iou import BoxConvention, BoxType, iou

NmsMethod: TypeAlias = Literal["hard", "linear", "gaussian", "original"]
NMS_METHODS: tuple[NmsMethod, ...] = get_args(NmsMethod)

NmsAlgorithm: TypeAlias = NmsMethod | Literal["fast"]
"""Fast NMS (Bolya et al., 2019) is hard NMS in which a suppressed box still suppresses lower scores."""


def choose_oriented_algorithm(method: NmsMethod) -> NmsAlgorithm:
    """Return what a detector's `method` means for oriented boxes, where Ultralytics' hard NMS is Fast NMS."""
    return "fast" if method == "hard" else method


class NmsParameters(NamedTuple):
    """`Nms` takes these as a float64 input, so that one plan serves any values."""

    iou_threshold: float
    max_detections: float = math.inf
    sigma: float = 0.5
    min_score: float = 0.0


def to_float32(threshold: float) -> float:
    """Round `threshold` to float32, in which scores are compared. It overflows to infinity."""
    with np.errstate(over="ignore"):
        return float(np.float32(threshold))


def run_nms(
    boxes: Array,
    scores: Array,
    class_ids: Array,
    parameters: NmsParameters,
    method: NmsAlgorithm,
    convention: BoxConvention = "continuous",
    box_type: BoxType = "axis_aligned",
) -> tuple[Array, Array]:
    """Return the kept indices and their final scores, best first. Ties go to the lower index."""
    threshold, sigma, min_score = boxes.dtype.type(parameters.iou_threshold), *np.array(parameters[2:], FLOAT)
    scores, pending, kept = scores.copy(), np.flatnonzero(~np.isnan(scores)), list[int]()
    is_suppressed = np.zeros(len(scores), bool)
    while len(pending) and len(kept) < parameters.max_detections:
        best = pending[scores[pending].argmax()]
        if not is_suppressed[best]:
            kept.append(best)
        pending = pending[pending != best]
        neighbors = pending[class_ids[pending] == class_ids[best]]
        ious = iou(boxes[best], boxes[neighbors], convention, box_type)
        if method in ("hard", "fast"):
            is_suppressed[neighbors] |= ious > threshold
        else:
            u = ious.astype(FLOAT)
            decay = 1 - u if method == "linear" else 0
            weights = np.exp(-u * u / sigma) if method == "gaussian" else np.where(ious > threshold, decay, 1)
            scores[neighbors] *= weights
            is_suppressed[neighbors] = ~(scores[neighbors] >= min_score)
        if method != "fast":
            pending = pending[~is_suppressed[pending]]
    return np.array(kept, np.int64), scores[kept]
