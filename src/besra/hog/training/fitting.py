"""Fits a model by Dalal and Triggs's method: a linear SVM with hard negative mining."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from besra.detections import DEFAULT_CONFIDENCE, DEFAULT_MAX_DETECTIONS
from besra.errors import require
from besra.graph import Array
from besra.hog.model import Model
from besra.hog.objects import detect_objects, logit
from besra.hog.training.samples import TrainingImage, compute_descriptors, flip_horizontally
from besra.hog.training.scoring import count_objects, match_images
from besra.ops.matching import MATCH_IOU
from besra.support.console import track_progress

MIN_OBJECTS = 10

_MAX_DESCRIPTOR_VALUES = 2**25  # in total; with liblinear's copies, each value takes 28 bytes
_MAX_IMAGES_PER_ROUND = 1000
_MAX_NEGATIVES_PER_IMAGE = 100
_MARGIN_CONFIDENCE = 1 / (1 + math.e)  # of a score of -1, before calibration


@dataclass
class SvmFitter:
    untrained: Model
    """The model without weights."""
    images: list[TrainingImage]
    cost: float
    rng: np.random.Generator
    threads: int | None

    def fit_model(self, mirror: bool, rounds: int) -> tuple[Model, int, int]:
        """Return the model, and the numbers of positive and negative windows in its last fit."""
        # Positives, old negatives and new negatives each get a third of the memory.
        capacity = _MAX_DESCRIPTOR_VALUES // self.untrained.length // 3
        require(capacity >= 10 * MIN_OBJECTS, f"a window of {self.untrained.window} is too large to train")
        positives = self._collect_positives(capacity, mirror)
        negatives = self._collect_negatives(None, capacity, "Backgrounds")
        require(
            len(negatives) >= MIN_OBJECTS,
            "the objects fill their images, so there are too few negatives; add images without objects",
        )
        model = self._fit_svm(positives, negatives)
        for round_number in range(1, rounds + 1):
            mined = self._collect_negatives(model, capacity, f"Hard negatives {round_number}/{rounds}")
            if not len(mined):
                break
            hardest = np.argsort(-(negatives @ model.weights[:-1]))[: 2 * capacity - len(mined)]
            negatives = np.vstack([negatives[hardest], mined])
            model = self._fit_svm(positives, negatives)
        return self._calibrate_model(model), len(positives), len(negatives)

    def _collect_positives(self, capacity: int, mirror: bool) -> Array:
        candidates = [(image, image.select_positives(self.untrained)) for image in self._shuffle_images()]
        usable = [(image, boxes) for image, boxes in candidates if len(boxes)]
        count = sum(len(boxes) for _, boxes in usable)
        require(
            count >= MIN_OBJECTS,
            f"training needs {MIN_OBJECTS} objects, but only {count} of {count_objects(self.images)} "
            f"suit a window of {self.untrained.window} in size and shape; label more, or change the window",
        )
        batches = []
        remaining = capacity // 2 if mirror else capacity
        for image, boxes in track_progress(usable, "Objects"):
            if remaining > 0:
                sample = image.read_pixels(), boxes[:remaining]
                samples = [sample, flip_horizontally(*sample)] if mirror else [sample]
                batches += [compute_descriptors(*x, self.untrained, self.threads) for x in samples]
                remaining -= len(boxes)
        return np.vstack(batches)

    def _collect_negatives(self, model: Model | None, capacity: int, title: str) -> Array:
        """Return descriptors of the top false positives of `model`, or of random windows if it is None."""
        images = self._shuffle_images()[: min(capacity, _MAX_IMAGES_PER_ROUND)]
        quota = min(capacity // len(images), _MAX_NEGATIVES_PER_IMAGE)
        detect = partial(detect_objects, iou=MATCH_IOU, max_detections=DEFAULT_MAX_DETECTIONS)
        batches = []
        for image in track_progress(images, title):
            pixels = image.read_pixels()
            if model:
                detections = detect(pixels, [model], _MARGIN_CONFIDENCE, threads=self.threads)
                boxes = image.select_false_positives(detections.xyxy)[:quota]
            else:
                boxes = image.sample_negatives(self.untrained, quota, self.rng)
            batches.append(compute_descriptors(pixels, boxes, self.untrained, self.threads))
        return np.vstack(batches)

    def _fit_svm(self, positives: Array, negatives: Array) -> Model:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        # liblinear regularizes the bias like a weight, unless its constant feature is large.
        svm = LinearSVC(C=self.cost, dual=False, intercept_scaling=10, tol=1e-3)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm.fit(np.vstack([positives, negatives]), np.repeat([1, 0], [len(positives), len(negatives)]))
        return replace(self.untrained, weights=np.append(svm.coef_, svm.intercept_))

    def _calibrate_model(self, model: Model) -> Model:
        """Apply Platt scaling, with the offset that maps the best-F1 score to `DEFAULT_CONFIDENCE`."""
        from sklearn.linear_model import LogisticRegression

        images = self._shuffle_images()[:_MAX_IMAGES_PER_ROUND]
        progress = track_progress(images, "Calibrating")
        confidences, is_correct = match_images(model, progress, _MARGIN_CONFIDENCE, self.threads)
        require(is_correct.any(), "the model detects no training object; label more, or raise cost")
        order = np.argsort(-confidences)
        # Append a false positive on the SVM's margin, so that both classes are always present.
        scores = np.append(logit(confidences[order].astype(float).clip(max=1 - 1e-8)), -1)
        is_correct = np.append(is_correct[order], False)
        f1 = is_correct.cumsum() / (np.arange(1, len(scores) + 1) + count_objects(images))
        best = f1.argmax()
        threshold = scores[best : best + 2].mean()  # a midpoint, so that the best score still passes
        slope = max(LogisticRegression().fit(scores[:, None], is_correct).coef_.item(), 1)
        return replace(model, calibration=(slope, float(logit(DEFAULT_CONFIDENCE)) - slope * threshold))

    def _shuffle_images(self) -> list[TrainingImage]:
        return [self.images[index] for index in self.rng.permutation(len(self.images))]
