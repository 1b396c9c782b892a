"""Sliding-window prediction with HOG models, which share one image pyramid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from besra import hog
from besra.detect.options import parse_postprocess_options
from besra.detect.predictors import HostTiming, Predictor
from besra.detect.recipe import Recipe, resolve_recipe
from besra.detections import Detections
from besra.devices import Device
from besra.errors import require
from besra.hog.objects import DEFAULT_IOU, DEFAULT_SIZE, detect_objects
from besra.media.frames import Frame
from besra.runtime.plan import LayerInfo
from besra.support.files import LoadedFile

_DEFAULTS = Recipe(task="detect", size=DEFAULT_SIZE, color="bgr", iou=DEFAULT_IOU)


class HogPredictor(Predictor):
    """Each model is one class. With no models, it uses the built-in people detector."""

    workspace_bytes = 0

    def __init__(
        self, models: Sequence[hog.Model | LoadedFile], overrides: Recipe, device: Device, **options: Any
    ) -> None:
        loaded = [x if isinstance(x, hog.Model) else hog.Model.load(x) for x in models]
        self._models = loaded or [replace(hog.people(), window_stride=4)]
        self._device = device
        require(all(model.weights is not None for model in self._models), "a HOG model has no weights")
        unused_keys = sorted(overrides.to_dict().keys() - {"task", "size", "labels", "iou", "agnostic"})
        require(not unused_keys, f"a HOG model takes no {' or '.join(unused_keys)} from a recipe")
        require(
            overrides.task in (None, "detect"), f"a HOG model supports only 'detect', not {overrides.task!r}"
        )
        labels = [model.label or str(index) for index, model in enumerate(self._models)]
        recipes = {"default": _DEFAULTS, "model": Recipe(head="hog", labels=labels), "caller": overrides}
        self.recipe, self.origins = resolve_recipe(recipes)
        count = len(self.recipe.labels)
        require(count == len(labels), f"there are {len(labels)} HOG models, but {count} labels")
        self.class_ids = np.arange(count)
        self.options = parse_postprocess_options(self.class_ids, self.recipe, **options)
        self._selected_ids = self.class_ids[self.options.get_class_mask(self.class_ids)]

    def predict(self, frame: Frame) -> Detections:
        options, recipe = self.options, self.recipe
        models = [self._models[index] for index in self._selected_ids]
        detections = detect_objects(
            frame.as_bgr(),
            models or self._models[:1],  # if no class is selected, any model yields the empty result
            options.confidence,
            recipe.size,
            recipe.iou or 0,
            max_detections=options.box_limit if models else 0,
            nms=options.nms,
            agnostic=options.agnostic,
            device=self._device.name,
            threads=self._device.threads,
        )
        return replace(detections, class_id=self._selected_ids[detections.class_id], labels=recipe.labels)

    def profile(self, frame: Frame, runs: int) -> list[tuple[LayerInfo, float]]:
        """Return a single entry, since the HOG stages are fused row by row."""
        return [HostTiming.measure("hog", "HOG", partial(self.predict, frame), runs)]
