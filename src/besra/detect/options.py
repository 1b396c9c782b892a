"""The caller's options for thresholding, class selection and NMS."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from besra.detect.recipe import Recipe, parse_fraction
from besra.detections import DEFAULT_CONFIDENCE, DEFAULT_MAX_DETECTIONS
from besra.errors import Error, require
from besra.graph import Array
from besra.graph.reference.nms import NMS_METHODS, NmsMethod
from besra.support.validation import as_list, require_positive_int


class PostprocessOptions(NamedTuple):
    confidence: float
    max_detections: int
    nms: NmsMethod
    agnostic: bool
    selected_ids: tuple[int, ...] | None
    """The class ids that `classes` selects, or None for all."""

    @property
    def box_limit(self) -> int:
        """The maximum number of boxes that a predictor returns. The extra one reveals truncation."""
        return self.max_detections + 1

    def get_top_k(self, recipe: Recipe) -> int | None:
        """Return how many top scores to take if no box suppresses another. Low limits share one plan."""
        needs_nms = self.nms != "hard" or recipe.iou != 1
        return None if needs_nms else max(self.box_limit, DEFAULT_MAX_DETECTIONS + 1)

    def get_class_mask(self, class_ids: Array) -> Array:
        """Return whether each of `class_ids` is selected."""
        is_unfiltered = self.selected_ids is None
        return np.ones(len(class_ids), bool) if is_unfiltered else np.isin(class_ids, self.selected_ids or ())


def parse_postprocess_options(
    class_ids: Array,
    recipe: Recipe,
    confidence: float = DEFAULT_CONFIDENCE,
    classes: Any = None,
    max_detections: int = DEFAULT_MAX_DETECTIONS,
    nms: NmsMethod = "hard",
    agnostic: bool | None = None,
) -> PostprocessOptions:
    """Validate `Detector`'s keywords for a model with `class_ids`, which is empty if they are unknown."""
    require_positive_int("max_detections", max_detections)
    require(nms in NMS_METHODS, f"nms must be one of {', '.join(NMS_METHODS)}, not {nms!r}")
    confidence = parse_fraction("confidence", confidence)
    is_agnostic = bool(recipe.agnostic if agnostic is None else agnostic)
    if classes is not None:
        matches = [_find_class(x, class_ids.tolist(), recipe.labels) for x in as_list(classes)]
        classes = tuple(class_id for match in matches for class_id in match)
    return PostprocessOptions(confidence, int(max_detections), nms, is_agnostic, classes)


def _find_class(name_or_id: Any, class_ids: list[int], labels: Sequence[str] | None) -> list[int]:
    """Return the matching class ids. Several classes may have the same label."""
    key = str(name_or_id).strip().casefold()
    if not class_ids:
        message = f"the model has no labels, so no class {name_or_id!r}; give labels, or class ids from 0"
        require(key.isdecimal(), message)
        return [int(key)]
    matches_by_name = [i for i in class_ids if labels and labels[i].casefold() == key]
    if matches := matches_by_name or [i for i in class_ids if str(i) == key]:
        return matches
    listing = ", ".join(f"{i} {labels[i]}" if labels else str(i) for i in class_ids)
    raise Error(f"the model has no class {name_or_id!r}; its classes are {listing}")
