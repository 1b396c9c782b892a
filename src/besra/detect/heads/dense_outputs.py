"""Find a model's dense predictions: its outputs, or the operands of the NMS, TopK or ArgMax that it ends in.

The detector bypasses those selectors, so that `confidence` and `max_detections` replace their parameters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from besra.detect.heads.nms_tail import read_iou_threshold
from besra.detect.heads.tracing import get_final_layers, is_convolution, is_linear_layer
from besra.detect.recipe import Recipe
from besra.graph import Graph, Layer, Pin
from besra.graph import operators as ops


class DenseOutputs(NamedTuple):
    tensors: list[Pin]
    """Empty if the graph has no dense predictions. They include any mask prototypes."""
    nms: Layer | None = None
    """A NonMaxSuppression or, for rotated boxes, the comparison of all their overlaps with a threshold."""
    top_k: Layer | None = None
    """The last TopK, if there is no NMS."""

    @property
    def _has_matrix_nms(self) -> bool:
        return self.nms is not None and not isinstance(self.nms.op, ops.NonMaxSuppression)

    @property
    def is_multi_label(self) -> bool:
        """Whether the graph selects among all scores, and not only each anchor's highest."""
        scores = self.nms.inputs[1] if self.nms else self.top_k and self.top_k.inputs[0]
        if not scores or self._has_matrix_nms:
            return False
        while scores not in self.tensors and scores.layer.inputs and not isinstance(scores.op, ops.ReduceMax):
            scores = scores.layer.inputs[0]
        return not isinstance(scores.op, ops.ReduceMax)

    def read_nms_recipe(self, graph: Graph) -> Recipe:
        if not self.nms:
            return Recipe()
        # NMS on each anchor's highest score is per class only if the boxes are offset by their class id.
        box_layers = graph.get_required_layers(self.nms.inputs[:1], self.tensors)
        has_offsets = any(map(_is_class_selector, box_layers))
        is_agnostic = not self.is_multi_label and (not has_offsets or any(map(_is_zero_product, box_layers)))
        iou = _read_threshold(self.nms) if self._has_matrix_nms else read_iou_threshold(self.nms)
        return Recipe(iou=iou, agnostic=is_agnostic or None)


def find_dense_outputs(graph: Graph) -> DenseOutputs:
    outputs = list(graph.outputs.values())
    bypassed: set[Layer] = set()
    for layer in get_final_layers(graph, outputs):
        if _is_selector(layer) or any(pin.layer in bypassed for pin in layer.inputs):
            bypassed.add(layer)
    operands = dict.fromkeys([*outputs, *(pin for layer in sorted(bypassed) for pin in layer.inputs)])
    tensors = [pin for pin in operands if pin.layer not in bypassed and pin.value is None]
    if bypassed:
        prototypes = [x for x in outputs if x in tensors and x.layer.tensors and len(x.shape) == 4]
        table = _find_table(graph, [x for x in tensors if x not in prototypes])
        tensors = table + prototypes if table else tensors
    nms_layers = [x for x in bypassed if isinstance(x.op, ops.NonMaxSuppression) or _is_matrix_nms(graph, x)]
    # The selectors of a DETR or a two-stage model feed further layers with weights.
    has_decoder = any(map(is_linear_layer, graph.get_required_layers(outputs, tensors)))
    if has_decoder or len(nms_layers) > 1 or not all(pin.layer.tensors for pin in tensors):
        return DenseOutputs([])
    if nms_layers:
        return DenseOutputs(tensors, nms=nms_layers[0])
    return DenseOutputs(tensors, top_k=max((x for x in bypassed if isinstance(x.op, ops.TopK)), default=None))


def _is_selector(layer: Layer) -> bool:
    if isinstance(layer.op, ops.ReduceMax):  # with more axes, it is part of a softmax over distance bins
        return bool(layer.tensors) and len(layer.inputs[0].shape) == 3
    return isinstance(layer.op, ops.NonMaxSuppression | ops.NonZero | ops.TopK | ops.ArgMax)


def _is_class_selector(layer: Layer) -> bool:
    """An ArgMax with one result selects an anchor."""
    return isinstance(layer.op, ops.ArgMax) and not any(x.size == 1 for x in layer.tensors)


def _is_matrix_nms(graph: Graph, layer: Layer) -> bool:
    """Ultralytics compares the ProbIoU of all pairs of rotated boxes, for which it takes a logarithm."""
    if not isinstance(layer.op, ops.Greater | ops.GreaterOrEqual) or _read_threshold(layer) is None:
        return False
    return any(isinstance(x.op, ops.Log) for x in get_final_layers(graph, layer.inputs))


def _read_threshold(comparison: Layer) -> float | None:
    value = comparison.inputs[1].value
    return round(value.item(), 6) if value is not None and value.size == 1 and 0 < value <= 1 else None


def _find_table(graph: Graph, pins: Sequence[Pin]) -> list[Pin]:
    """Return the last concatenation of boxes and activated scores from which `pins` are computed, if any."""
    for layer in reversed(get_final_layers(graph, pins)):
        shape = layer.tensors[0].shape if layer.tensors else ()
        if isinstance(layer.op, ops.Concat) and len(shape) == 3 and min(shape[1:]) > 4:
            later_layers = graph.get_required_layers(pins, layer.outputs)
            if not any(is_convolution(x) or isinstance(x.op, ops.Sigmoid) for x in later_layers):
                return layer.outputs
    return []


def _is_zero_product(layer: Layer) -> bool:
    """YOLOv7 makes its NMS class-agnostic with an offset of 0 per class."""
    constants = [pin.value for pin in layer.inputs if pin.value is not None]
    return isinstance(layer.op, ops.Mul) and not all(map(np.any, constants))
