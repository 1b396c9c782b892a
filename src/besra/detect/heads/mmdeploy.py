"""MMDeploy's NMS, which outputs `dets`, whose rows are (x1, y1, x2, y2, score) in pixels, and `labels`."""

from dataclasses import dataclass, replace

import numpy as np

from besra.detect.heads.final_boxes import Decoder, FinalBoxesHead, decode_labeled_rows
from besra.detect.heads.nms_tail import (
    NmsProbe,
    evaluate_tail,
    find_nms_layers,
    get_tail,
    read_iou_threshold,
)
from besra.detect.heads.protocol import HeadMatch
from besra.detect.recipe import Recipe, Size
from besra.graph import FLOAT, Graph, Pin
from besra.graph import operators as ops


@dataclass
class MmdeployHead(FinalBoxesHead):
    """Runs the model's own NMS. Unless that is verified, as after a dense head, the head must be named."""

    name: str = "mmdeploy"
    decode: Decoder = decode_labeled_rows

    is_self_describing = True

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        if not (match := super().match(graph, size, is_named or bool(find_mmdeploy_predictions(graph)))):
            return None
        nms_layers = find_nms_layers(get_tail(graph))
        return replace(match, recipe=Recipe(iou=read_iou_threshold(nms_layers[-1]) if nms_layers else None))


def find_mmdeploy_predictions(graph: Graph) -> tuple[list[Pin], Recipe] | None:
    """Return the boxes [1, anchors, 4] and scores [1, anchors, classes], and the IoU.

    Return None unless the outputs, `dets` and `labels`, are the result of per-class NMS on those.
    """
    nms_layers = find_nms_layers(graph.get_required_layers())
    if not (len(graph.outputs) == 2 and len(nms_layers) == 1 and nms_layers[0] in graph.layers):
        return None
    iou = read_iou_threshold(nms_layers[0])
    boxes, scores = (_skip_top_k(pin) for pin in nms_layers[0].inputs[:2])
    if not (boxes and scores and iou is not None and boxes.shape == (*scores.shape[:2], 4)):
        return None
    probe = NmsProbe(range(scores.shape[2]), iou)
    if boxes.shape[1] < len(probe.boxes):
        return None
    feeds, rows = {pin: np.zeros(pin.shape, FLOAT) for pin in (boxes, scores)}, np.arange(len(probe.boxes))
    feeds[boxes][0, rows], feeds[scores][0, rows, probe.class_ids] = probe.boxes, probe.scores
    if not (results := evaluate_tail(graph, feeds, list(graph.outputs.values()))):
        return None
    dets, labels = results
    if dets.shape != (*labels.shape, 5):
        return None
    is_box = dets[..., 4] > 0  # the other rows are padding
    is_nms = probe.is_reproduced(dets[is_box, :4], dets[is_box, 4], labels[is_box])
    return ([boxes, scores], Recipe(iou=iou)) if is_nms else None


def _skip_top_k(pin: Pin) -> Pin | None:
    """Return the tensor of 3 axes whose rows `pin` selects and transposes, if it is static."""
    while isinstance(pin.op, ops.Reshaping | ops.Gather | ops.Transpose | ops.Identity):
        pin = pin.layer.inputs[0]
    return pin if pin.layer.tensors and len(pin.shape) == 3 and pin.tensor.size else None
