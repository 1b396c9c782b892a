"""YOLO label rows, as Ultralytics' `save_txt(save_conf=True)` writes them."""

import numpy as np

from besra.detections import Detections
from besra.graph import Array

_CORNER_ORDER = [2, 1, 0, 3]  # Ultralytics goes counterclockwise from the bottom right corner
_LAST_DECIMAL = 1e-6  # Ultralytics truncates a vertex to a pixel, so it must not be rounded down


def format_yolo_labels(detections: Detections) -> str:
    """Return a line for each box: class id, its box, polygon or corners, any keypoints, and confidence.

    An empty mask has no polygon, and so gets no line.
    """
    lines = []
    columns = detections.class_id, _normalize_shapes(detections), _normalize_keypoints(detections)
    for class_id, shape, keypoints, score in zip(*columns, detections.confidence, strict=True):
        if len(shape):
            values = (*shape.ravel().tolist(), *keypoints.ravel().tolist())
            lines.append(f"{class_id}{' %.6f' * len(values) % values} {score:.5f}\n")
    return "".join(lines)


def _normalize_shapes(detections: Detections) -> Array | list[Array]:
    """Return pairs of fractions of the image size: each polygon, set of corners, or center and size."""
    size = detections.image_size
    if (masks := detections.cropped_masks) is not None:
        from besra.results.polygons import trace_polygon

        polygons = (trace_polygon(x) + origin for x, origin in zip(masks, masks.bounds[:, :2], strict=True))
        return [x / size + _LAST_DECIMAL for x in polygons]
    if detections.xywhr is not None:
        return detections.corners[:, _CORNER_ORDER] / size
    corners = detections.xyxy.reshape(-1, 2, 2) / size
    return np.stack([corners.mean(1), corners[:, 1] - corners[:, 0]], axis=1)


def _normalize_keypoints(detections: Detections) -> Array:
    """Return [N, K, (x, y) or (x, y, confidence)], clipped to the image. A non-finite keypoint is zeros."""
    if detections.keypoints is None:
        return np.empty((len(detections), 0))
    values = (detections.keypoints / detections.image_size).clip(0, 1)
    if detections.keypoint_confidence is not None:
        values = np.dstack([values, np.nan_to_num(detections.keypoint_confidence)])
    return np.where(np.isfinite(detections.keypoints).all(2, keepdims=True), values, 0)
