"""Run a detector on a dataset, and score it by the metrics that suit its task."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from besra.datasets import Dataset, LabeledObject, read_dataset
from besra.detect import Detector
from besra.detect.detector import get_class_ids, get_constructor_arguments
from besra.detect.heads.registry import FINAL_HEAD_NAMES
from besra.detect.streaming import Result
from besra.detections import DEFAULT_MAX_DETECTIONS, compute_detection_limit
from besra.errors import TruncationWarning, import_optional, require
from besra.evaluation.accumulator import MetricAccumulator
from besra.evaluation.class_matching import ClassMatching, match_classes
from besra.evaluation.metrics import Evaluation
from besra.evaluation.similarity import BoxMetric, KeypointMetric, MaskMetric, RotatedMetric
from besra.media.sources import Source
from besra.ops.arrays import as_number
from besra.support.files import PathName
from besra.zoo import get_default_confidence

MAP_CONFIDENCE = 0.001
"""Low enough to cover the entire precision-recall curve."""
_COCO_MAX_OBJECTS = 100  # per image
_MIN_BUILT_IN_THRESHOLD = 0.01

ItemT = TypeVar("ItemT")


def evaluate(
    model: Any,
    data: PathName,
    *,
    images: PathName | None = None,
    threshold: float | None = None,
    progress: Callable[[Iterable[Result], list[Source]], Iterable[Result]] = lambda results, _: results,
    **keywords: Any,
) -> Evaluation:
    """Compute mAP, precision and recall on `data`: a COCO file, or a YOLO or DOTA dataset.

    They are of masks, keypoints or oriented boxes if the model and the labels have those, and the result's
    `box` then has those of the boxes.

    `images` is the image directory of COCO or DOTA labels, and `keywords` go to `Detector`.
    With `classes`, only those are scored. `max_detections` defaults to a limit that suits the image with the
    most objects. Classes are matched by name if both the model and the dataset have names.

    If `model` is a `Detector`, its `confidence` is the default `threshold`, and a copy runs with the much
    lower confidence that mAP needs.
    """
    default_threshold = get_default_confidence(model)
    if isinstance(model, Detector):
        model, detector_keywords = get_constructor_arguments(model)
        default_threshold = detector_keywords.pop("confidence")
        keywords = detector_keywords | keywords
    import_optional("faster_coco_eval", "eval")
    threshold = as_number(default_threshold if threshold is None else threshold, "threshold")
    dataset = read_dataset(data, images, "val")
    max_object_count = max(int((~image.is_crowd).sum()) for image in dataset.images)
    require(dataset.collect_class_ids(), f"{data}: the dataset has no objects")
    if keywords.get("confidence") is None:
        keywords["confidence"] = min(MAP_CONFIDENCE, max(threshold, 0))
    if keywords.get("max_detections") is None:
        keywords["max_detections"] = compute_detection_limit(max_object_count)
    max_detections = keywords["max_detections"]
    detector = Detector(model, **keywords)
    if (task := detector.recipe.task or "detect") != "detect":
        with warnings.catch_warnings(action="ignore"):  # the first read has issued them
            dataset = read_dataset(data, images, "val", task)
    matching = match_classes(detector.recipe.labels, get_class_ids(detector), dataset)
    names = _select_categories(detector, matching, dataset)
    objects = [
        _group_by_category(((matching.aliases.get(x.class_id, x.class_id), x) for x in image.objects), names)
        for image in dataset.images
    ]
    scored_objects = [x for groups in objects for group in groups.values() for x in group]
    accumulators = [MetricAccumulator(x) for x in _select_metrics(task, dataset, scored_objects)]

    sources = [Source(str(x.path), "image", Path(x.path.name)) for x in dataset.images]  # first pages only
    # COCO breaks ties between scores by image id.
    ranks = np.argsort(np.argsort([x.id for x in dataset.images])).tolist()
    truncated_count, min_score = 0, math.inf
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):  # expected at low confidence
        results = progress(detector.stream(sources), sources)
        for rank, image, groups, result in zip(ranks, dataset.images, objects, results, strict=True):
            categories = map(matching.categories.get, result.class_id.tolist())
            rows = _group_by_category(zip(categories, range(len(result)), strict=True), names)
            for accumulator in accumulators:
                accumulator.add_image(rank, result, rows, groups, image.compute_scales(result.image_size))
            truncated_count += bool(result.is_truncated and (result.confidence > threshold).all())
            if not result.is_truncated:
                min_score = float(result.confidence.min(initial=min_score))
    _warn_about_built_in_threshold(detector, min_score)
    if truncated_count:
        message = (
            f"in {truncated_count} of {len(sources)} images, max_detections={max_detections} dropped boxes "
            f"that may score above {threshold:g}, which lowers recall and mAP; raise it (--max-detections)"
        )
        warnings.warn(message, TruncationWarning, stacklevel=2)
    follows_coco = max_detections <= DEFAULT_MAX_DETECTIONS and max_object_count <= _COCO_MAX_OBJECTS
    box, *others = (x.compute_evaluation(names, threshold, follows_coco) for x in accumulators)
    return replace(others[0], _box=box) if others else box


def _group_by_category(
    pairs: Iterable[tuple[int | None, ItemT]], category_ids: Collection[int]
) -> dict[int, list[ItemT]]:
    """Group (category id, item) pairs, and omit those that are not in `category_ids`."""
    groups = defaultdict(list)
    for category_id, item in pairs:
        if category_id is not None and category_id in category_ids:
            groups[category_id].append(item)
    return groups


def _select_metrics(task: str, dataset: Dataset, objects: list[LabeledObject]) -> list[BoxMetric]:
    """Return the box metric, followed by that of `task` if the labels of `objects` allow it."""
    metrics = {
        "segment": MaskMetric(),
        "pose": KeypointMetric(dataset.keypoint_sigmas),
        "obb": RotatedMetric(),
    }
    if task not in metrics:
        return [BoxMetric()]
    if reason := metrics[task].check_labels(objects):
        warnings.warn(f"only box AP is computed, and not {metrics[task].name} AP: {reason}", stacklevel=3)
        return [BoxMetric()]
    return [BoxMetric(), metrics[task]]


def _warn_about_built_in_threshold(detector: Detector, min_score: float) -> None:
    """Only these heads get the output of the model's own post-processing; other heads bypass it."""
    head, confidence = detector.recipe.head, get_constructor_arguments(detector)[1]["confidence"]
    reads_final_boxes = callable(head) or head in FINAL_HEAD_NAMES
    if reads_final_boxes and confidence < _MIN_BUILT_IN_THRESHOLD <= min_score < math.inf:
        message = (
            f"no box scored below {min_score:.3f}, although mAP counts those above {confidence:g}; if the "
            "model has a threshold or a box limit built in, mAP is too low, so export it without them"
        )
        warnings.warn(message, stacklevel=3)


def _select_categories(detector: Detector, matching: ClassMatching, dataset: Dataset) -> dict[int, str]:
    """Return the name of each category to score, and warn about those that the model lacks."""
    present_ids = {matching.aliases.get(x, x) for x in dataset.collect_class_ids()}
    if get_constructor_arguments(detector)[1]["classes"] is not None:
        present_ids &= {matching.categories.get(x) for x in get_class_ids(detector, selected_only=True)}
        require(present_ids, "the dataset has no objects of the selected classes; change `classes`")
    elif unknown_ids := present_ids - set(matching.categories.values()):
        unknown_names = ", ".join(dataset.names[x] for x in sorted(unknown_ids))
        message = (
            f"the model lacks these classes, so they score 0: {unknown_names!r}; "
            "to exclude them, select the model's classes with `classes` (--classes)"
        )
        warnings.warn(message, stacklevel=3)
    return {category_id: dataset.names[category_id] for category_id in sorted(present_ids)}
