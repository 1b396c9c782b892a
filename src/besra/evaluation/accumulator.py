"""Collect one metric's similarities image by image, and have the library match and accumulate them.

No detection's geometry outlives its image, so masks and keypoints take no more memory than boxes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from besra.datasets import LabeledObject
from besra.detections import Detections
from besra.evaluation.library import CocoAnnotation, build_evaluator
from besra.evaluation.metrics import ClassScore, Evaluation
from besra.evaluation.similarity import BoxMetric
from besra.graph import Array
from besra.ops.matching import MATCH_IOU

_IOU_50_INDEX, _IOU_75_INDEX = 0, 5  # in COCO's IoU thresholds
_SCORE_DECIMALS = 5  # as in a results file, on which other tools then compute the same AP


class _Comparison(NamedTuple):
    """The detections, by descending score, and the objects of one class in one image."""

    confidence: Array
    objects: list[LabeledObject]
    similarities: Array
    """[detections, objects]"""


class MetricAccumulator:
    def __init__(self, metric: BoxMetric) -> None:
        self._metric = metric
        self._comparisons: dict[int, dict[int, _Comparison]] = defaultdict(dict)  # by category and image rank
        self._image_count = 0

    def add_image(
        self,
        rank: int,
        detections: Detections,
        rows: Mapping[int, list[int]],
        objects: Mapping[int, list[LabeledObject]],
        scales: Array,
    ) -> None:
        """`rows` and `objects` are by category id. `rank` orders the images, for ties between scores."""
        self._image_count += 1
        for category in rows.keys() | objects.keys():
            class_rows, class_objects = rows.get(category, []), objects.get(category, [])
            similarities = np.empty(0)
            if class_rows and class_objects:
                similarities = self._metric.compute_similarities(
                    detections[class_rows], class_objects, scales
                )
            comparison = _Comparison(detections.confidence[class_rows], class_objects, similarities)
            self._comparisons[category][rank] = comparison

    def compute_evaluation(
        self, names: Mapping[int, str], threshold: float, follows_coco: bool
    ) -> Evaluation:
        """AP counts every detection, unless `follows_coco` applies COCO's limit per class and image."""
        limit = self._choose_limit() if follows_coco else None
        classes, ap_by_iou = [], []
        for category, name in names.items():
            images = [comparison for _, comparison in sorted(self._comparisons[category].items())]
            if object_count := sum(self._metric.is_scored(x) for image in images for x in image.objects):
                counts = [len(x.confidence[:limit]) for x in images]
                curves = self._match(images, counts)["precision"][:, :, 0, 0, 0]  # [IoU threshold, recall]
                true_positives, false_positives = self._count_positives(images, threshold)
                ap_by_iou.append(curves.mean(1))
                score = ClassScore(
                    label=name,
                    objects=object_count,
                    ap=float(curves.mean()),
                    ap50=float(curves[_IOU_50_INDEX].mean()),
                    precision=true_positives / max(1, true_positives + false_positives),
                    recall=true_positives / object_count,
                    curve=curves[_IOU_50_INDEX],
                    category_id=category,
                )
                classes.append(score)
        means = np.mean(ap_by_iou, 0)
        map50, map75 = means[[_IOU_50_INDEX, _IOU_75_INDEX]].tolist()
        return Evaluation(
            self._image_count, threshold, float(means.mean()), map50, map75, classes, self._metric.name
        )

    def _choose_limit(self) -> int | None:
        """Return COCO's limit, unless it is too low to find every object."""
        limit = self._metric.coco_limit
        comparisons = (x for images in self._comparisons.values() for x in images.values())
        max_object_count = max(sum(map(self._metric.is_scored, x.objects)) for x in comparisons)
        return limit if limit and max_object_count <= limit else None

    def _count_positives(self, images: list[_Comparison], threshold: float) -> tuple[int, int]:
        """Count the true and false positives above `threshold`. A match with an ignored object is neither."""
        counts = [int((x.confidence.astype(float) > threshold).sum()) for x in images]
        is_scored = [self._metric.is_scored(x) for image in images for x in image.objects]
        pairs = self._match(images, counts, [MATCH_IOU])["matched"]  # as "{detection id}_{object id}"
        return sum(is_scored[int(x.partition("_")[2]) - 1] for x in pairs), sum(counts) - len(pairs)

    def _match(self, images: list[_Comparison], counts: list[int], thresholds: Sequence[float] = ()) -> Any:
        """Return the library's results for the first `counts` detections of each image."""
        ground_truth = [list(map(self._build_annotation, x.objects)) for x in images]
        scores = (x.confidence[:n].astype(float) for x, n in zip(images, counts, strict=True))
        predictions = [
            [{"area": 1, "score": x} for x in row.round(_SCORE_DECIMALS).tolist()] for row in scores
        ]
        evaluator = build_evaluator(ground_truth, predictions, max(1, *counts))
        evaluator.computeIoU = lambda index, _: images[index].similarities[: counts[index]]
        if thresholds:
            evaluator.params.iouThrs = np.array(thresholds)
        evaluator.evaluate()
        evaluator.accumulate()
        return evaluator.eval

    def _build_annotation(self, labeled: LabeledObject) -> CocoAnnotation:
        """The library ignores an object whose area is out of range, and lets a crowd match repeatedly."""
        return {"area": 1 if self._metric.is_scored(labeled) else -1, "iscrowd": int(labeled.is_ignored)}
