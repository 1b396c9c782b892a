"""The head of torchvision's detectors: SSD, SSDlite, RetinaNet, FCOS and Faster R-CNN.

Their graphs normalize and resize the image, list the candidates in a way of their own, and end alike: in NMS
of one list of boxes, scores and labels, a limit, and the inverse of the resize. The head reads that list.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from besra.detect.heads import nms_tail
from besra.detect.heads.protocol import BoxList, CallerLimits, Head, HeadMatch
from besra.detect.heads.tracing import is_convolution
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Recipe, Size
from besra.errors import require
from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.padding import infer_capacities


@dataclass(frozen=True, kw_only=True)
class _CandidateMatch(HeadMatch):
    candidates: BoxList
    """The operands of the model's NMS. They have a dynamic axis, and the boxes are in resized pixels."""
    box_scale: Array
    thresholds: list[Pin]
    """The constants that `confidence` replaces."""

    def add_box_list(
        self, graph: Graph, image: Pin, input_spec: ImageInputSpec, limits: CallerLimits
    ) -> BoxList:
        require(
            input_spec.declared_size in (None, (image.shape[3], image.shape[2])),
            "the graph scales its boxes to the input size that it declares; "
            "omit size, or export the model with that size or with dynamic axes",
        )
        source, match = self.match_again(image, input_spec)
        assert isinstance(match, _CandidateMatch)
        confidence = graph.add(ops.Squeeze(), limits.confidence, name="threshold")
        overrides = dict.fromkeys(match.thresholds, confidence)
        copies = input_spec.copy_layers(graph, image, source, match.candidates.tensors, overrides)
        boxes, scores, class_ids = nms_tail.pad_to_capacity(graph, list(copies.values()))
        return BoxList(graph.add(ops.Mul(), boxes, match.box_scale, name="candidates"), scores, class_ids)


class TorchvisionHead(Head):
    name = "torchvision"
    is_self_describing = True

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        if len(graph.outputs) != 3:
            return None
        tail = nms_tail.get_tail(graph)
        iou_thresholds = list(map(nms_tail.read_iou_threshold, nms_tail.find_nms_layers(tail)))
        if len(iou_thresholds) != 1 or (iou := iou_thresholds[0]) is None:
            return None
        if not (resized := _find_resized_size(graph, size)):
            return None
        box_scale = np.tile(np.divide(size, resized), 2).astype(FLOAT)
        for outputs in permutations(graph.outputs.values()):
            if not (candidates := _find_candidates(tail, *outputs)):
                continue
            score_pins = _trace_scores(candidates.scores)
            class_ids = _read_class_ids(graph, score_pins)
            if not (class_ids and _is_nms(graph, candidates, outputs, class_ids, iou, box_scale)):
                continue
            filters = [x for x in tail if isinstance(x.op, ops.Greater) and x.inputs[0] in score_pins]
            constants = nms_tail.select_exclusive_constants(graph, (x.inputs[1] for x in filters))
            return _CandidateMatch(
                self,
                class_ids=class_ids,
                recipe=Recipe(size=resized, iou=iou),
                candidates=candidates,
                box_scale=box_scale,
                thresholds=[pin for pin in constants if pin.tensor.size == 1],
            )
        return None


def _find_resized_size(graph: Graph, size: Size) -> Size | None:
    """Return the size of the image inside the graph, without its padding, if that is static."""
    stem = next(filter(is_convolution, graph.get_required_layers()), None)
    if not (stem and stem.tensors):
        return None
    resizes = [x for x in graph.get_required_layers(stem.inputs[:1]) if isinstance(x.op, ops.Resize)]
    return (resizes[-1].tensors[0].shape[-1], resizes[-1].tensors[0].shape[-2]) if resizes else size


def _find_candidates(tail: list[Layer], boxes: Pin, scores: Pin, labels: Pin) -> BoxList | None:
    """Return the three tensors that are gathered with the same indices, of which two give the outputs."""
    scores, labels = _skip_identities(scores), _skip_identities(labels)
    if not isinstance(scores.op, ops.Gather):
        return None
    indices = scores.layer.inputs[1]
    gathers = [x for x in tail if isinstance(x.op, ops.Gather) and x.inputs[1] == indices]
    others = [x for x in gathers if x not in (scores.layer, labels.layer)]
    if (len(gathers), len(others)) != (3, 1):
        return None
    return BoxList(*(layer.inputs[0] for layer in (*others, scores.layer, labels.layer)))


def _skip_identities(pin: Pin) -> Pin:
    while isinstance(pin.op, ops.Identity):
        pin = pin.layer.inputs[0]
    return pin


def _trace_scores(scores: Pin) -> set[Pin]:
    """Return the tensors whose elements become `scores`, back to the activations."""
    pending, pins = [scores], set()
    while pending:
        if (pin := pending.pop()) in pins or pin.value is not None:
            continue
        pins.add(pin)
        if isinstance(pin.op, ops.Concat | ops.Mul):  # FCOS's score is sqrt(class * centerness)
            pending += pin.layer.inputs
        elif isinstance(pin.op, ops.Movement | ops.GatherND | ops.TopK | ops.Sqrt | ops.Identity):
            pending.append(pin.layer.inputs[0])
    return pins


def _read_class_ids(graph: Graph, score_pins: set[Pin]) -> range:
    """A softmax has the background at index 0. With sigmoids, that index is a class like any other."""
    activations = sorted(pin for pin in score_pins if isinstance(pin.op, ops.Softmax | ops.Sigmoid))
    if not activations:
        return range(0)
    shapes = [tensor.shape for tensor in infer_capacities(graph, activations)]
    return range(isinstance(activations[0].op, ops.Softmax), max(x[-1] if x[1:] else 0 for x in shapes))


def _is_nms(
    graph: Graph, candidates: BoxList, outputs: tuple[Pin, ...], class_ids: range, iou: float, scale: Array
) -> bool:
    probe = nms_tail.NmsProbe(class_ids, iou)
    values: list[Array] = [probe.boxes / scale, probe.scores, probe.class_ids]
    feeds = dict(zip(candidates.tensors, values, strict=True))
    results = nms_tail.evaluate_tail(graph, feeds, outputs)
    return results is not None and probe.is_reproduced(*results)
