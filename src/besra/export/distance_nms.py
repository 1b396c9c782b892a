"""Darknet's DIoU NMS in standard ONNX. NonMaxSuppression has only IoU, so this is a Loop."""

from typing import Any

import numpy as np

from besra.export.boxes import MAX_BOX_COUNT
from besra.export.writer import OnnxWriter
from besra.graph import FLOAT
from besra.graph.reference.iou import DistanceIou
from besra.graph.reference.nms import NmsParameters


def write_distance_iou_nms(
    writer: OnnxWriter, boxes: Any, scores: Any, threshold: float, nms: NmsParameters, metric: DistanceIou
) -> tuple[str, str]:
    """Return the kept rows and scores, for boxes [N, 4] and scores [groups, N]. A box is in one group."""
    candidates = writer("Reshape", writer("NonZero", writer("Greater", scores.max(0), threshold)), [-1])
    boxes = writer.gather_rows(boxes, candidates)
    groups, best_scores = (writer("Gather", x, candidates) for x in (scores.argmax(0), scores.max(0)))

    def has_candidates(remaining_scores: str) -> str:
        padded = writer("Concat", remaining_scores, np.array([-1], FLOAT), axis=0)
        return writer("Greater", writer("ReduceMax", padded, keepdims=0), threshold)

    def keep_best_box(iteration: str, remaining: str, kept: str) -> list[Any]:
        best = writer("ArgMax", remaining)
        ious = _compute_distance_iou(writer.trace(writer("Gather", boxes, best), (1, 4)), boxes, metric)
        is_same_group = writer("Equal", groups, writer("Gather", groups, best))
        is_suppressed = writer("And", is_same_group, writer("Greater", ious, float(nms.iou_threshold)))
        remaining = writer("Where", is_suppressed, -1.0, remaining)
        remaining = writer("ScatterElements", remaining, best, np.array([-1], FLOAT))
        return [has_candidates(remaining), remaining, writer("Concat", kept, best, axis=0)]

    max_iterations, state = min(nms.max_detections, MAX_BOX_COUNT), [best_scores, np.empty(0, np.int64)]
    _, kept = writer.add_loop(max_iterations, has_candidates(best_scores), state, keep_best_box)
    return writer("Gather", candidates, kept), writer("Gather", best_scores, kept)


def _compute_distance_iou(box: Any, others: Any, metric: DistanceIou) -> Any:
    def compute_area(low: Any, high: Any) -> Any:
        sides = np.maximum(high - low, 0)
        return sides[:, :1] * sides[:, 1:]

    intersection = compute_area(np.maximum(box[:, :2], others[:, :2]), np.minimum(box[:, 2:], others[:, 2:]))
    union = compute_area(box[:, :2], box[:, 2:]) + compute_area(others[:, :2], others[:, 2:]) - intersection
    return (intersection / union).sum(1) - metric.compute_penalty(box, others)
