"""The families of py-faster-rcnn and torchvision, whose preprocessing is the same for any backbone."""

from functools import partial

import numpy as np

from besra.datasets.labels import COCO_WITH_GAPS, VOC
from besra.detect.heads.nms_tail import find_nms_layers, get_tail
from besra.detect.heads.tracing import evaluate_unrounded, is_convolution
from besra.detect.identification.families.family import Family
from besra.detect.recipe import Recipe
from besra.graph import FLOAT, Graph, Operator
from besra.graph import operators as ops

_PROBE_COLORS = np.eye(4, 3, -1, FLOAT)  # black, red, green and blue


def _normalizes_unit_rgb(graph: Graph) -> bool:
    """Return whether the graph subtracts a mean between 0 and 1 from each channel, and keeps their order.

    Other libraries end in the same NMS, but take pixels up to 255, or leave normalization to the caller.
    """
    (image,) = graph.layers[0].outputs
    stem = next(filter(is_convolution, graph.get_required_layers()), None)
    if not (stem and stem.tensors and image.shape[1] == stem.inputs[0].shape[1] == 3):
        return False
    images = (np.broadcast_to(color[:, None, None], image.shape) for color in _PROBE_COLORS)
    responses = [evaluate_unrounded(graph, {image: x}, stem.inputs[:1])[0][0, :, 0, 0] for x in images]
    return np.array_equal(np.sign(responses), 2 * _PROBE_COLORS - 1)


def _is_torchvision(activation: type[Operator], is_two_stage: bool, graph: Graph) -> bool:
    tail = get_tail(graph)
    return (
        len(graph.outputs) == 3
        and bool(find_nms_layers(tail))
        and any(isinstance(layer.op, activation) for layer in tail)
        and any(isinstance(layer.op, ops.RoiAlign) for layer in graph.layers) == is_two_stage
        and _normalizes_unit_rgb(graph)
    )


_CAFFE = Recipe(
    head="faster-rcnn", size=(800, 600), fit="corner", mean=(102.9801, 115.9465, 122.7717), scale=1
)
_TORCHVISION = Recipe(head="torchvision", color="rgb", mean=0, scale=1 / 255)
_COCO_BY_ID = ("unused", *COCO_WITH_GAPS)

RCNN_FAMILIES = {"faster-rcnn": Family(_CAFFE, VOC, placeholder_size=(224, 224))} | {
    name: Family(_TORCHVISION, labels, has_input_layers=True, predicate=partial(_is_torchvision, *structure))
    for name, labels, structure in [
        ("torchvision-faster-rcnn", COCO_WITH_GAPS, (ops.Softmax, True)),
        ("torchvision-ssd", COCO_WITH_GAPS, (ops.Softmax, False)),
        ("torchvision-fcos", _COCO_BY_ID, (ops.Sqrt, False)),
        ("torchvision-retinanet", _COCO_BY_ID, (ops.Sigmoid, False)),
    ]
}
