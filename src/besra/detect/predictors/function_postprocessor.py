"""Call a head function, and run its boxes through a second plan for thresholding, NMS and rescaling."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from besra.detect.heads.functions import HeadFunction, validate_head_result
from besra.detect.options import PostprocessOptions
from besra.detect.recipe import Recipe
from besra.devices import Cpu, Device
from besra.errors import Error
from besra.graph import Array
from besra.graph.operators.detections import map_to_frame
from besra.runtime import plan_cache
from besra.runtime.executor import Executor
from besra.support.integers import next_power_of_two

_MIN_CAPACITY = 1024
_EXECUTOR_CACHE_SIZE = 8


class FunctionPostprocessor:
    """The plan runs on the CPU, where the function's arrays are. Its capacity is a power of two."""

    def __init__(
        self, function: HeadFunction, recipe: Recipe, options: PostprocessOptions, threads: int
    ) -> None:
        self._function, self._recipe, self._options = function, recipe, options
        self._nms = options.nms, recipe.get_distance_iou() or "continuous", options.agnostic
        self._get_executor = lru_cache(_EXECUTOR_CACHE_SIZE)(partial(_load_executor, Cpu(threads=threads)))

    def run(self, outputs: dict[str, Array], constants: dict[str, Array]) -> dict[str, Array]:
        """Return the arrays of `Detections` for the model's `outputs`, and the class ids before NMS."""
        return self.select_boxes(self.call_function(outputs), constants)

    def call_function(self, outputs: dict[str, Array]) -> tuple[Any, ...]:
        return validate_head_result(self._function(outputs, self._recipe.size))

    def select_boxes(self, candidates: tuple[Any, ...], constants: dict[str, Array]) -> dict[str, Array]:
        boxes, scores, raw_ids, keypoints = candidates
        passing_ids = raw_ids[scores > constants["confidence"]]
        label_count = len(self._recipe.labels or ())
        if label_count and len(invalid_ids := passing_ids[(passing_ids < 0) | (passing_ids >= label_count)]):
            raise Error(f"the head returned class id {invalid_ids[0]}, beyond its {label_count} labels")
        class_ids, class_indices = np.unique(raw_ids, return_inverse=True)
        scores = np.where(self._options.get_class_mask(class_ids)[class_indices], scores, np.nan)

        capacity = max(_MIN_CAPACITY, next_power_of_two(len(scores)))
        executor = self._get_executor(capacity, *self._nms)
        inputs = constants | {"box_count": np.array([len(scores)], np.int32)}
        arrays = {"boxes": boxes, "scores": scores, "class_indices": class_indices, "class_ids": class_ids}
        for name, array in arrays.items():
            port = executor.plan.inputs[name]
            inputs[name] = np.zeros(port.shape, port.dtype)
            inputs[name][: len(array)] = array
        outputs = executor.run(inputs) | {"passing_ids": passing_ids}
        kept = outputs.pop("indices")
        if keypoints is not None:
            outputs["keypoints"] = map_to_frame(
                keypoints[kept, :, :2], inputs["inverse_transform"], clip=False
            )
            if keypoints.shape[2] == 3:
                outputs["keypoint_confidence"] = keypoints[kept, :, 2]
        return outputs


def _load_executor(device: Device, *graph_arguments: Any) -> Executor:
    key = plan_cache.build_key("postprocess", graph_arguments, device.target, device.threads)
    if (plan := plan_cache.read_plan(key)) is None:
        from besra.compiler.options import CompileOptions
        from besra.detect.graph_builder import build_postprocess_graph
        from besra.network.planning import build_plan

        graph = build_postprocess_graph(*graph_arguments)
        plan_cache.write_plan(key, plan := build_plan(graph, device, CompileOptions(flush_denormals=False)))
    return Executor(plan, device)
