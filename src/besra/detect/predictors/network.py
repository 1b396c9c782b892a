"""Prediction with a network: one native call from a frame to its detections."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import isfinite
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from besra.detect.class_filter import create_class_factors
from besra.detect.label_files import NamesFile
from besra.detect.letterbox import compute_letterbox
from besra.detect.options import PostprocessOptions, parse_postprocess_options
from besra.detect.predictors import HostTiming, Predictor
from besra.detect.recipe import Recipe
from besra.detect.truncation import reaches_fixed_limit
from besra.detections import Detections, wrap_valid_fields
from besra.devices import Device
from besra.errors import Error
from besra.graph import FLOAT, Array
from besra.graph.reference.nms import NmsParameters
from besra.graph.sampling import FrameLayout
from besra.media.frames import Frame
from besra.network.model_source import ModelSource
from besra.runtime.executor import Executor
from besra.runtime.plan import LayerInfo
from besra.support.memory import pause_garbage_collection

if TYPE_CHECKING:
    from besra.detect.graph_builder import DetectorGraphBuilder

_LAYOUT_CACHE_SIZE = 32
_MAX_BOX_LIMIT = 2**31 - 1
_OUT_OF_MEMORY = "there is not enough memory to run the detector; use a smaller size or fewer threads"


class NetworkPredictor(Predictor):
    """Holds no reference to `model` or its graph, since the plan has a copy of the weights.

    Function-level imports keep identification and the compiler out of a warm start.
    """

    def __init__(
        self,
        model: ModelSource,
        overrides: Recipe,
        names_files: Sequence[NamesFile],
        device: Device,
        **options: Any,
    ) -> None:
        builder, is_user_function = None, callable(overrides.head)
        metadata_key = _remove_function(overrides), is_user_function, names_files
        if (metadata := model.load_metadata(metadata_key)) is None:
            builder = _create_builder(model, overrides, names_files)
            model.store_metadata(metadata_key, metadata := _serialize_model_info(builder))
        self.recipe = Recipe(**metadata["recipe"] | ({"head": overrides.head} if is_user_function else {}))
        self.origins, self.class_ids = metadata["origins"], np.array(metadata["class_ids"], np.int64)
        self.options = parse_postprocess_options(self.class_ids, self.recipe, **options)

        nms = self.options.nms, self.options.agnostic, self.options.get_top_k(self.recipe)
        plan_key = replace(_remove_function(self.recipe), labels=None, iou=None), *nms
        if (plan := model.load_plan(plan_key, device)) is None:
            from besra.network.planning import build_plan

            builder = builder or _create_builder(model, overrides, names_files)
            model.store_plan(plan_key, device, plan := build_plan(builder.build_graph(*nms), device))
        self.workspace_bytes = plan.arena_bytes
        self._executor = Executor(plan, device, has_host_outputs=True)
        self._shares_host_memory, self.has_batches = device.shares_host_memory, bool(device.max_batch_bytes)
        create_inputs = partial(_create_constant_inputs, self.recipe, self.options, self.class_ids)
        self._get_constant_inputs = lru_cache(_LAYOUT_CACHE_SIZE)(create_inputs)

        self._fixed_limits, self._postprocessor = metadata["fixed_limits"], None
        if metadata["has_function"]:
            from besra.detect.predictors.function_postprocessor import FunctionPostprocessor

            function = overrides.head
            if not is_user_function:  # the plan has NumPy layers, so this is no warm start
                function = (builder or _create_builder(model, overrides, names_files)).head_match.function
            self._postprocessor = FunctionPostprocessor(function, self.recipe, self.options, device.threads)

    def predict(self, frame: Frame) -> Detections:
        try:
            return self._create_detections(frame, self._executor.run(self._get_inputs(frame)))
        except MemoryError as error:
            raise Error(_OUT_OF_MEMORY) from error

    def predict_batch(self, frames: Iterable[Frame]) -> Iterator[Detections]:
        pending = deque[Frame]()

        def submit_frame(frame: Frame) -> dict[str, Array]:
            pending.append(frame)
            return self._get_inputs(frame)

        try:
            for outputs in self._executor.run_pipelined(map(submit_frame, frames)):
                yield self._create_detections(pending.popleft(), outputs)
        except MemoryError as error:
            raise Error(_OUT_OF_MEMORY) from error

    def profile(self, frame: Frame, runs: int) -> list[tuple[LayerInfo, float]]:
        inputs = self._get_inputs(frame)
        rows, outputs = self._executor.profile(inputs, runs), self._executor.run(inputs)
        if postprocessor := self._postprocessor:
            decode = partial(postprocessor.call_function, outputs)
            select = partial(postprocessor.select_boxes, decode(), inputs)
            rows.append(HostTiming.measure("head function", "Python", decode, runs))
            rows.append(HostTiming.measure("threshold and NMS", "second plan", select, runs))
            outputs = select()

        def convert_arrays() -> None:
            self._get_inputs(frame)
            self._wrap_arrays(frame, outputs)

        return [*rows, HostTiming.measure("inputs and results", "Python", convert_arrays, runs)]

    def _get_inputs(self, frame: Frame, limit_factor: int = 1) -> dict[str, Array]:
        pixels, layout = frame if self._shares_host_memory else frame.to_contiguous()
        return self._get_constant_inputs(layout, limit_factor) | {"frame": pixels}

    def _wrap_arrays(self, frame: Frame, outputs: dict[str, Array], limit_factor: int = 1) -> Detections:
        def compute_page(first_tile: int) -> Array:
            page = {"first_mask_tile": np.array([first_tile], np.int64)}
            return self._executor.run(self._get_inputs(frame, limit_factor) | page)["mask_tiles"]

        arrays, labels = cast("dict[str, Any]", outputs.copy()), self.recipe.labels or ()
        if "mask_tiles" in arrays:
            from besra.detect.mask_tiles import read_masks  # imports every operator

            arrays["cropped_masks"] = read_masks(arrays["xyxy"], arrays.pop("mask_tiles"), compute_page)
        passing_ids = arrays.pop("passing_ids", None)
        is_truncated = passing_ids is not None and reaches_fixed_limit(passing_ids, self._fixed_limits)
        arrays |= {"image_size": frame.layout.size, "labels": labels, "is_truncated": is_truncated}
        return wrap_valid_fields(arrays)

    def _create_detections(
        self, frame: Frame, outputs: dict[str, Array], limit_factor: int = 1
    ) -> Detections:
        if self._postprocessor:
            outputs = self._postprocessor.run(outputs, self._get_constant_inputs(frame.layout, limit_factor))
        detections = self._wrap_arrays(frame, outputs, limit_factor)
        # A plan evicts NumPy's code from the CPU's caches, and then a ufunc costs more than these lists.
        values = detections.xyxy.ravel().tolist() + detections.confidence.tolist()
        if limit_factor == 1 and isfinite(sum(values)):
            return detections
        is_finite = np.isfinite(detections.xyxy.sum(1) + detections.confidence)
        box_limit = self.options.box_limit
        if len(detections) < limit_factor * box_limit or is_finite.sum() >= box_limit:
            return detections[is_finite][:box_limit]
        # Non-finite boxes may have displaced valid ones. With no limit, every candidate would get a mask.
        outputs = self._executor.run(self._get_inputs(frame, 2 * limit_factor))
        return self._create_detections(frame, outputs, 2 * limit_factor)


@pause_garbage_collection()
def _create_builder(
    model: ModelSource, overrides: Recipe, names_files: Sequence[NamesFile]
) -> "DetectorGraphBuilder":
    from besra.detect.graph_builder import DetectorGraphBuilder

    return DetectorGraphBuilder(model.graph, overrides, names_files)


def _serialize_model_info(builder: "DetectorGraphBuilder") -> dict[str, Any]:
    """Return the JSON that a warm start needs."""
    return {
        "recipe": _remove_function(builder.recipe).to_dict(),
        "origins": builder.origins,
        "class_ids": builder.class_ids,
        "has_function": bool(builder.head_match.function),
        "fixed_limits": list(builder.head_match.fixed_limits),
    }


def _remove_function(recipe: Recipe) -> Recipe:
    """Return a recipe that can be serialized and used in a cache key."""
    return replace(recipe, head="function") if callable(recipe.head) else recipe


def _create_constant_inputs(
    recipe: Recipe, options: PostprocessOptions, class_ids: Array, layout: FrameLayout, limit_factor: int
) -> dict[str, Array]:
    """Return the inputs that are equal for all frames of `layout`. `limit_factor` scales `box_limit`."""
    tables, transform = compute_letterbox(recipe, layout)
    box_limit = min(limit_factor * options.box_limit, _MAX_BOX_LIMIT)
    nms_parameters = NmsParameters(recipe.iou or 0, box_limit, min_score=options.confidence)
    inputs: dict[str, Array] = {
        **tables._asdict(),
        "confidence": np.array([options.confidence], FLOAT),
        "box_limit": np.array([box_limit], np.int64),
        "class_mask": options.get_class_mask(class_ids).astype(np.uint8),
        "class_factors": create_class_factors(options, class_ids),
        "nms_parameters": np.array(nms_parameters, float),
        "inverse_transform": transform,
        "first_mask_tile": np.zeros(1, np.int64),
        # Darknet measures DIoU's distances in fractions of the image's width and height.
        "diou_scale": np.tile(transform[2:4] / transform[4:], 2),
    }
    for array in inputs.values():
        array.flags.writeable = False  # so that a GPU uploads it only once
    return inputs
