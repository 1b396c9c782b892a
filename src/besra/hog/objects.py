"""Converts HOG windows to the objects that `Detector` reports: margins, confidences and NMS."""

from collections.abc import Sequence

import numpy as np

from besra.detections import Detections
from besra.graph import FLOAT, Array
from besra.graph.reference.nms import NmsMethod
from besra.hog.detection import PyramidOptions, scan_image
from besra.hog.model import Model
from besra.ops.suppression import suppress_boxes

DEFAULT_SIZE = (1024, 1024)
DEFAULT_IOU = 0.3

_PYRAMID_SCALE = 1.1
_MAX_LEVELS = 256
_MAX_UPSCALE = 2


def detect_objects(
    image: Array,
    models: Sequence[Model],
    confidence: float,
    size: tuple[int, int] = DEFAULT_SIZE,
    iou: float = DEFAULT_IOU,
    max_detections: int | None = None,
    nms: NmsMethod = "hard",
    agnostic: bool = False,
    device: str = "cpu",
    threads: int | None = None,
) -> Detections:
    """Detect in a BGR or gray array. The first pyramid level fits into `size`, but is upscaled at most 2x."""
    height, width = image.shape[:2]
    first_scale = max(width / size[0], height / size[1], 1 / _MAX_UPSCALE)
    min_logit = float(logit(confidence))
    thresholds = [(min_logit - b) / a for a, b in (model.calibration for model in models)]
    # Padding allows objects to touch the image's edge.
    padding = np.max([model.margin for model in models], axis=0).tolist()
    pyramid = PyramidOptions(padding, _PYRAMID_SCALE, _MAX_LEVELS, first_scale)
    hits = scan_image(image, models, thresholds, pyramid, device, threads)

    boxes, logits = [], []
    for model, (corners, scales, scores) in zip(models, hits, strict=True):
        object_boxes = np.hstack([corners + model.margin, corners + model.window - model.margin])
        boxes.append(object_boxes * scales[:, None])
        logits.append(np.polyval(model.calibration, scores))
    xyxy = np.vstack(boxes).astype(FLOAT)
    log_odds = np.concatenate(logits)
    confidences = np.exp(-np.logaddexp(0, -log_odds)).astype(FLOAT)
    class_ids = np.repeat(np.arange(len(models)), list(map(len, logits)))
    nms_scores = log_odds if nms == "hard" else confidences  # high confidences all round to 1
    groups = np.zeros_like(class_ids) if agnostic else class_ids
    kept, decayed = suppress_boxes(
        xyxy, nms_scores, groups, nms, iou, confidence, max_detections, device, threads
    )
    clipped = xyxy[kept].clip(0, np.array([width, height] * 2, FLOAT))
    confidences = confidences[kept] if nms == "hard" else decayed
    return Detections(clipped, confidences, class_ids[kept], (width, height))


def logit(probability: float | Array) -> Array:
    """Return the log-odds, which are infinite for 0 and 1."""
    with np.errstate(divide="ignore"):
        return np.log(np.divide(probability, 1 - probability))
