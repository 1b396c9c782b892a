"""Sliding-window detection with several models in one pass."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from besra.detections import Detections
from besra.errors import require
from besra.graph import FLOAT, Array
from besra.graph.reference.nms import to_float32
from besra.hog.features import align_padding, load_frame, resolve_border
from besra.hog.model import Model
from besra.hog.scan_plan import ScanPlan, compute_pyramid_scales
from besra.hog.scanner import Scanner, get_scanner
from besra.hog.stages import group_models
from besra.media.frames import ImageLike, as_frame
from besra.ops.arrays import as_integer, as_number
from besra.ops.suppression import suppress_by_distance

MAX_LEVELS = 1024

_get_pyramid_scales = lru_cache(16)(compute_pyramid_scales)


class PyramidOptions(NamedTuple):
    padding: Any = (0, 0)
    scale: float = 1
    """The ratio of the sizes of consecutive levels."""
    max_levels: int = 1
    first_scale: float = 1


class WindowHits(NamedTuple):
    """The windows of one model that pass its threshold, ordered by level, then y, then x."""

    corners: Array
    """[N, (x, y)], in the coordinates of each window's level."""
    scales: Array
    scores: Array

    def filter(self, mask: Array) -> "WindowHits":
        return WindowHits(self.corners[mask], self.scales[mask], self.scores[mask])

    def to_rectangles(self, window: tuple[int, int]) -> Array:
        """Return [N, (x, y, width, height)] in image coordinates."""
        rectangles = np.hstack([self.corners, np.broadcast_to(window, self.corners.shape)])
        return np.rint(rectangles * self.scales[:, None]).astype(np.int64)


def detect(
    image: ImageLike,
    models: Model | Sequence[Model],
    threshold: float = 0,
    nms: bool = False,
    min_distance: float = 1,
    border: str | None = None,
    border_value: int = 0,
    *,
    scale: float = 1,
    levels: int = 64,
    padding: Any = (0, 0),
    color: str = "bgr",
    device: str = "cpu",
    threads: int | None = None,
) -> Detections:
    """Return the windows that score above `threshold`, by model, then y, then x.

    `class_id` is the model's index, and `confidence` is the SVM's score. With `nms`, the order is by model
    and then by descending score, and a window is suppressed if its center is nearer than `min_distance` to a
    better window's. With `scale` above 1, an image pyramid of up to `levels` levels is scanned.
    """
    models = list(models) if isinstance(models, Iterable) else [models]
    frame = as_frame(image, color, "bgr", device)
    thresholds, pyramid = [threshold] * len(models), PyramidOptions(padding, scale, levels)
    hits = scan_image(frame.as_bgr(), models, thresholds, pyramid, device, threads, border, border_value)
    rectangles = np.vstack([x.to_rectangles(model.window) for x, model in zip(hits, models, strict=True)])
    xyxy = np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]]).astype(FLOAT)
    class_ids = np.repeat(np.arange(len(models)), [len(x.scores) for x in hits])
    labels = [model.label or str(index) for index, model in enumerate(models)]
    scores = np.concatenate([x.scores for x in hits])
    detections = Detections(xyxy, scores, class_ids, frame.layout.size, labels)
    if not nms:
        return detections
    centers = rectangles[:, :2] + rectangles[:, 2:] / 2
    kept = suppress_by_distance(centers, detections.confidence, class_ids, min_distance, device, threads)
    return detections[kept[np.argsort(class_ids[kept], kind="stable")]]


def scan_image(
    image: Array,
    models: Sequence[Model],
    thresholds: Sequence[float],
    pyramid: PyramidOptions,
    device: str = "cpu",
    threads: int | None = None,
    border: str | None = None,
    border_value: int = 0,
) -> list[WindowHits]:
    """Return each model's hits in a BGR or gray array. Models that can share gradients run in one pass."""
    are_models = models and all(isinstance(model, Model) for model in models)
    require(are_models, "models must be one besra.hog.Model or more")
    require(all(x.weights is not None for x in models), "a model has no weights, which detection needs")
    scale, levels = as_number(pyramid.scale, "scale"), as_integer(pyramid.max_levels, "levels")
    require(1 <= levels <= MAX_LEVELS, f"levels must be from 1 to {MAX_LEVELS}, not {levels}")
    thresholds = [to_float32(as_number(threshold, "threshold")) for threshold in thresholds]

    hits: dict[int, WindowHits] = {}
    unique_models, padding = dict.fromkeys(models), pyramid.padding
    for group in group_models(unique_models, lambda x: (x.flavour, x.gamma, align_padding(x, padding))):
        first = group[0]
        group_border = resolve_border(first, border, border_value)
        scanner = get_scanner(tuple(group), "scores", group_border, device, threads)
        frame = load_frame(first, image, "bgr", device)
        size = frame.layout.size
        pyramids = {x: _get_pyramid_scales(size, x.window, scale, levels, pyramid.first_scale) for x in group}
        all_scales = max(pyramids.values(), key=len)
        plan, scales = scanner.plan_pyramid(frame.layout, all_scales, align_padding(first, padding))
        indices, scores = scanner.select_scores(frame, plan, min(thresholds))
        for index, (model, threshold) in enumerate(zip(models, thresholds, strict=True)):
            if model in pyramids:
                passes = scores >= threshold if model.flavour == "opencv" else scores > threshold
                model_hits = _locate_hits(scanner, plan, model, indices[passes], scores[passes], scales)
                # Padding can fit a window into levels that only a smaller model requested.
                hits[index] = model_hits.filter(model_hits.scales <= pyramids[model][-1])
    return [hits[index] for index in range(len(models))]


def _locate_hits(
    scanner: Scanner, plan: ScanPlan, model: Model, indices: Array, scores: Array, region_scales: Array
) -> WindowHits:
    """Return the windows for those result `indices` that belong to `model`."""
    index, region_count = scanner.models.index(model), len(plan.records)
    starts = plan.result_offsets[index * region_count : (index + 1) * region_count + 1]
    is_in_range = (indices >= starts[0]) & (indices < starts[-1])
    indices, scores = indices[is_in_range], scores[is_in_range]
    region = np.searchsorted(starts, indices, "right") - 1
    row, column = np.divmod(indices - starts[region], plan.result_counts[index, region, 0])
    corners = np.column_stack([column, row]) * scanner.grids[index].step
    is_window = corners[:, 0] % model.window_stride[0] == 0  # every column was scored
    return WindowHits(corners + plan.regions.origin[region], region_scales[region], scores).filter(is_window)
