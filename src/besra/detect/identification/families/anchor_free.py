"""The anchor-free families other than the YOLOs."""

from dataclasses import replace
from functools import partial
from types import UnionType

from besra.datasets.labels import COCO
from besra.detect.identification.families.family import Family
from besra.detect.recipe import Recipe
from besra.graph import Graph, Layer
from besra.graph import operators as ops

_SHUFFLENET_V2 = ((24, 3, 3), (24, 1, 3), (None, 24, 1))
_LCNET = ((None, 3, 3), (None, 1, 3), (None, None, 1), (None, 1, 3))
_NANODET = Recipe(
    size=320, mean=(103.53, 116.28, 123.675), scale=(1 / 57.375, 1 / 57.12, 1 / 58.395), iou=0.6
)
_PICODET = Family(
    replace(_NANODET, head="nanodet", color="rgb", mean=_NANODET.mean[::-1], scale=_NANODET.scale[::-1]),
    COCO,
    has_squeeze_excitation=True,
    level_count=4,
)


def _get_convolutions(graph: Graph) -> list[Layer]:
    return [layer for layer in graph.layers if isinstance(layer.op, ops.Conv)]


def _has_stem_activation(operator_types: UnionType | type, graph: Graph) -> bool:
    """Return whether the last operator before the second convolution is one of `operator_types`."""
    for layer in _get_convolutions(graph)[1:2]:
        pin = layer.inputs[0]
        while isinstance(pin.op, ops.QuantizeLinear | ops.DequantizeLinear | ops.Identity | ops.Pad):
            pin = pin.layer.inputs[0]
        return isinstance(pin.op, operator_types)
    return False


def _is_cspnext(graph: Graph) -> bool:
    """Its stem is three 3x3 convolutions, of which the last doubles the channels."""
    shapes = [layer.inputs[1].shape for layer in _get_convolutions(graph)[:3]]
    return any(shapes == [(n, 3, 3, 3), (n, n, 3, 3), (2 * n, n, 3, 3)] for n, *_ in shapes[:1])


_RTMDET = Family(
    replace(_NANODET, head="rtmdet", size=640, fit="corner", color="bgr", iou=0.65),
    COCO,
    has_squeeze_excitation=True,
    predicate=_is_cspnext,
)

ANCHOR_FREE_FAMILIES = {
    "nanodet": Family(
        replace(_NANODET, head="nanodet", fit="letterbox", fill=0),
        COCO,
        _SHUFFLENET_V2,
        has_squeeze_excitation=False,
        level_count=3,
    ),
    "nanodet-plus": Family(
        replace(_NANODET, head="nanodet-plus"), COCO, _SHUFFLENET_V2, has_squeeze_excitation=False
    ),
    "picodet": _PICODET._replace(stem=_SHUFFLENET_V2),  # ESNet is ShuffleNetV2 with squeeze-and-excitation
    "picodet-lcnet": _PICODET._replace(  # with hard swish, which exporters may expand
        stem=_LCNET, predicate=partial(_has_stem_activation, ops.HardSwish | ops.Mul | ops.Div)
    ),
    "picodet-npu": _PICODET._replace(  # with ReLU6
        recipe=replace(_PICODET.recipe, size=416, mean=0, scale=1 / 255),
        stem=_LCNET,
        predicate=partial(_has_stem_activation, ops.Clip),
    ),
    "rtmdet-nano": _RTMDET._replace(recipe=replace(_RTMDET.recipe, size=320, iou=0.6), stem=((8, 3, 3),)),
    "rtmdet": _RTMDET,
    "fastestdet": Family(Recipe(head="fastestdet", size=352, mean=0, scale=1 / 255), COCO, _SHUFFLENET_V2),
}
