"""The post-processing of OpenCV's Region layer, which zeroes class scores after decoding."""

import numpy as np

from besra import ops
from besra.cv import settings
from besra.graph import Array


def zero_scores(output: Array, threshold: float, iou: float) -> None:
    """Zero the scores up to `threshold`, and if `iou` is positive, those that per-class NMS suppresses."""
    for rows in output.reshape(-1, *output.shape[-2:]):
        # A class score never exceeds the objectness, so only a few rows are candidates.
        candidate_rows = np.flatnonzero(rows[:, 4] > threshold)
        candidates = rows[candidate_rows]
        indices, class_ids = np.nonzero(candidates[:, 5:] > threshold)
        scores = candidates[indices, 5 + class_ids]
        if iou > 0:
            corners = ops.box_convert(candidates[indices, :4], "cxcywh", "xyxy")
            kept = ops.batched_nms(corners, scores, class_ids, iou, threads=settings.threads)
            indices, class_ids, scores = indices[kept], class_ids[kept], scores[kept]
        rows[:, 5:] = 0
        rows[candidate_rows[indices], 5 + class_ids] = scores
