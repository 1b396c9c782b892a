"""Precision and recall of a model on labeled images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from besra.detections import DEFAULT_CONFIDENCE, compute_detection_limit
from besra.graph import Array
from besra.hog.model import Model
from besra.hog.objects import detect_objects
from besra.hog.training.samples import TrainingImage
from besra.ops.matching import match_detections
from besra.support.console import track_progress


class HeldOutScore(NamedTuple):
    """Counts of a model's results at `DEFAULT_CONFIDENCE` and an IoU of 0.5."""

    image_count: int
    object_count: int
    detection_count: int
    correct_count: int

    @property
    def precision(self) -> float:
        return self.correct_count / max(self.detection_count, 1)

    @property
    def recall(self) -> float:
        return self.correct_count / max(self.object_count, 1)


def evaluate_model(model: Model, images: Sequence[TrainingImage], threads: int | None = None) -> HeldOutScore:
    _, is_correct = match_images(model, track_progress(images, "Testing"), DEFAULT_CONFIDENCE, threads)
    return HeldOutScore(len(images), count_objects(images), len(is_correct), int(is_correct.sum()))


def match_images(
    model: Model, images: Iterable[TrainingImage], confidence: float, threads: int | None
) -> tuple[Array, Array]:
    """Return the confidence of each detection that is not ignored, and whether it is a true positive."""
    confidences, outcomes = [], []
    for image in images:
        max_detections = compute_detection_limit(len(image.objects))
        detections = detect_objects(
            image.read_pixels(), [model], confidence, max_detections=max_detections, threads=threads
        )
        is_correct, is_counted = match_detections(detections.xyxy, image.objects, image.crowds)
        confidences.append(detections.confidence[is_counted])
        outcomes.append(is_correct[is_counted])
    return np.concatenate(confidences, dtype=float), np.concatenate(outcomes)


def count_objects(images: Iterable[TrainingImage]) -> int:
    return sum(len(image.objects) for image in images)
