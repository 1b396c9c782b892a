"""The head of Caffe's Faster R-CNN and R-FCN, which classifies and refines each region of a `Proposal`."""

from typing import NamedTuple

import numpy as np

from besra.detect.heads.nms_tail import evaluate_tail
from besra.detect.heads.protocol import BoxList, Head, HeadMatch, has_static_outputs
from besra.detect.heads.ssd import find_detection_output
from besra.detect.recipe import Recipe, Size
from besra.graph import FLOAT, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.regions import Proposal, RoiPool

_IOU_THRESHOLD = 0.3


class _SecondStage(NamedTuple):
    scores: Pin
    """[regions, classes] after a reshape. Class 0 is the background."""
    offsets: Pin
    """[regions, sets, 4] likewise, with one set, or one for the background and one for all or each class."""
    iou: float = _IOU_THRESHOLD
    is_clipped: bool = True


class FasterRcnnHead(Head):
    name = "faster-rcnn"

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        sources = {x.inputs[1] for x in graph.get_required_layers() if isinstance(x.op, RoiPool)}
        if not (len(sources) == 1 and isinstance((rois := sources.pop()).op, Proposal)):
            return None
        if not has_static_outputs(graph):
            return None
        layer = find_detection_output(graph)
        if not (stage := _read_detection_output(graph, layer, rois) if layer else _read_outputs(graph, rois)):
            return None
        class_count = stage.scores.tensor.size // rois.shape[0]
        return HeadMatch(
            self,
            box_list=_add_decoding(graph, rois, stage, size),
            class_ids=range(1, class_count),
            iou_convention="inclusive",
            recipe=Recipe(iou=stage.iou),
        )


def _read_outputs(graph: Graph, rois: Pin) -> _SecondStage | None:
    """Read the original's `cls_prob` and `bbox_pred`."""
    outputs = [pin for pin in graph.outputs.values() if pin.layer is not rois.layer]
    if len(outputs) != 2 or any(pin.shape[:1] != rois.shape[:1] for pin in outputs):
        return None
    offsets, scores = sorted(outputs, key=_is_class_softmax)
    class_count, width = (pin.tensor.size // rois.shape[0] for pin in (scores, offsets))
    is_linear = not isinstance(_skip_reshapes(offsets).op, ops.Unary | ops.Softmax)
    is_valid = _is_class_softmax(scores) and is_linear and width in (8, 4 * class_count)
    return _SecondStage(scores, offsets) if is_valid else None


def _is_class_softmax(pin: Pin) -> bool:
    pin = _skip_reshapes(pin)
    return isinstance(pin.op, ops.Softmax) and 1 < pin.shape[pin.op.axis] == pin.tensor.size // pin.shape[0]


def _skip_reshapes(pin: Pin) -> Pin:
    while isinstance(pin.op, ops.Reshaping | ops.Identity):
        pin = pin.layer.inputs[0]
    return pin


def _read_detection_output(graph: Graph, layer: Layer, rois: Pin) -> _SecondStage | None:
    """Read the layer that OpenCV's files end in, if it decodes as the original does."""
    op, (offsets, scores, priors) = layer.op, layer.inputs[:3]
    assert isinstance(op, ops.DetectionOutput)
    regions = np.arange(rois.tensor.size, dtype=FLOAT).reshape(rois.shape)
    results = evaluate_tail(graph, {rois: regions}, [priors])
    is_original = (
        op.is_center_size
        and op.variance_encoded_in_target
        and not (op.normalized_bbox or op.loc_pred_transposed or op.background_label_id)
        and op.num_classes > 1
        and results is not None
        and np.array_equal(results[0].ravel(), regions[:, 1:].ravel())
    )
    return _SecondStage(scores, offsets, min(1, op.nms_threshold), op.clip) if is_original else None


def _add_decoding(graph: Graph, rois: Pin, stage: _SecondStage, size: Size) -> BoxList:
    """Add a box for each pair of a region and a foreground class."""
    add, region_count = graph.make_adder("regions"), rois.shape[0]

    def reshape(x: Pin, *shape: int) -> Pin:
        return add(ops.Reshape(), x, np.array(shape))

    def drop_background(x: Pin) -> Pin:
        return add(ops.Gather(1), x, np.arange(x.shape[1] > 1, x.shape[1]))

    corners = reshape(rois, region_count, 1, 5)
    low, high = (add(ops.Gather(2), corners, np.array(columns)) for columns in ([1, 2], [3, 4]))
    extents = add(ops.Add(), add(ops.Sub(), high, low), np.float32(1))
    offsets = drop_background(reshape(stage.offsets, region_count, -1, 4))
    shifts, log_scales = add(ops.Split(2, 2), offsets).layer.outputs
    centers = add(ops.Add(), add(ops.Mul(), add(ops.Add(), shifts, np.float32(0.5)), extents), low)
    radii = add(ops.Mul(), add(ops.Exp(), log_scales), add(ops.Mul(), extents, np.float32(0.5)))
    boxes = add(ops.Concat(2), add(ops.Sub(), centers, radii), add(ops.Add(), centers, radii))
    if stage.is_clipped:
        boxes = add(ops.Relu(), add(ops.Min(), boxes, np.array(size * 2, FLOAT) - 1))

    scores = drop_background(reshape(stage.scores, region_count, -1))
    is_region = add(ops.Greater(), Pin(rois.layer, 1), np.float32(0))  # the others are padding
    scores = add(ops.Where(), is_region, scores, np.float32(np.nan))
    boxes = add(ops.Expand(), boxes, np.array([*scores.shape, 4]))
    class_ids = np.tile(np.arange(scores.shape[1]) + 1, region_count)
    return BoxList(reshape(boxes, -1, 4), reshape(scores, -1), graph.add_constant(class_ids))
