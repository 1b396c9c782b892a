"""The anchor-free dense heads other than the YOLOs'."""

import math
from dataclasses import replace

import numpy as np

from besra.detect.heads.anchors import AnchorGenerator
from besra.detect.heads.dense import DenseHead, SelectorBypassHead
from besra.detect.heads.dense_outputs import find_dense_outputs
from besra.detect.heads.level_outputs import group_by_level, has_activation
from besra.detect.heads.mmdeploy import find_mmdeploy_predictions
from besra.detect.heads.output_layouts import (
    OutputLayout,
    find_single_output,
    pair_boxes_and_scores,
    split_columns,
)
from besra.detect.heads.protocol import HeadMatch, has_static_outputs
from besra.detect.heads.tracing import get_final_layers
from besra.detect.heads.variants import HeadVariants
from besra.detect.recipe import Size
from besra.graph import Graph, Pin
from besra.graph import operators as ops
from besra.graph.operators.heads import BoxCoder, HeadLevel, ScoreTransform

_MULTI_LABEL = ScoreTransform("sigmoid", is_multi_label=True)
_RTMDET_STRIDES = (8, 16, 32, 64)


def find_fastestdet_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, 1 + 4 + classes, rows, columns]"""
    slices = [split_columns(graph, x, 1, 1, 5) for x in find_single_output(graph, 4, 1, 6)]
    return [OutputLayout([HeadLevel(boxes, scores, objectness)]) for objectness, boxes, scores in slices]


def find_nanodet_plus_layouts(graph: Graph, size: Size, is_plus: bool = True) -> list[OutputLayout]:
    """[1, anchors, classes + 4 * 8 bins]. Only a fourth level identifies Plus, whose anchors are shifted."""
    plus_anchor_count = sum(math.ceil(size[0] / n) * math.ceil(size[1] / n) for n in (8, 16, 32, 64))
    outputs = [x for x in find_single_output(graph, 3, 2, 33) if (x.shape[1] == plus_anchor_count) == is_plus]
    slices = [split_columns(graph, x, 2, x.shape[2] - 32) for x in outputs]
    return [OutputLayout([HeadLevel(boxes, scores)]) for scores, boxes in slices]


def find_nanodet_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, anchors, classes] and [1, anchors, 4 * bins] for each level or in one output; or decoded boxes."""
    pairs = group_by_level(graph, 2)
    layouts = [OutputLayout([HeadLevel(*pair[::order]) for pair in pairs]) for order in (-1, 1)]
    layouts += find_nanodet_plus_layouts(graph, size, is_plus=False) if has_static_outputs(graph) else []
    layouts += find_decoded_layouts(graph, size)
    return [_read_aligned_scores(graph, layout) for layout in layouts if layout.is_regular]


def _read_aligned_scores(graph: Graph, layout: OutputLayout) -> OutputLayout:
    """PicoDet v2's score is sqrt(class probability * alignment probability), which is read as it is."""
    if not any(isinstance(x.op, ops.Sqrt) for x in get_final_layers(graph, [layout.levels[0].classes])):
        return layout
    is_multi_label = find_dense_outputs(graph).is_multi_label
    return layout._replace(score_transform=ScoreTransform("none", is_multi_label=is_multi_label))


def find_decoded_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """Corners in pixels and scores, as two outputs or as the operands of an NMS."""
    outputs = find_dense_outputs(graph)
    return _read_corners(graph, outputs.nms.inputs[:2] if outputs.nms else outputs.tensors)


def _read_corners(graph: Graph, tensors: list[Pin]) -> list[OutputLayout]:
    layouts = pair_boxes_and_scores(graph, tensors)
    return [layout._replace(decoded_format=BoxCoder("corners")) for layout in layouts]


def find_rtmdet_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """Logits or scores, and distances in pixels, for each level with channels first or last; or decoded."""
    layouts = find_decoded_layouts(graph, size)
    for axis in (1, -1):
        pairs, levels = group_by_level(graph, 2, axis), []
        for pair, stride in zip(pairs, _RTMDET_STRIDES, strict=False):
            levels += [HeadLevel(x, y) for x, y in (pair, pair[::-1]) if _is_in_pixels(graph, x, stride)]
        if levels and len(levels) == len(pairs):
            layouts.append(OutputLayout(levels, is_activated=has_activation(graph, levels[0].classes)))
    return layouts


def _is_in_pixels(graph: Graph, distances: Pin, stride: int) -> bool:
    """Without the product by `stride`, the graph shows neither the unit nor whether it is a logarithm."""
    products = [layer for layer in get_final_layers(graph, [distances]) if isinstance(layer.op, ops.Mul)]
    has_stride = any(np.all(pin.value == stride) for layer in products for pin in layer.inputs)
    return has_stride and distances.shape[1] == 4


class RtmdetHead(DenseHead):
    """Reads the predictions before MMDeploy's NMS, if the graph has that."""

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        if not (embedded_nms := find_mmdeploy_predictions(graph)):
            return super().match(graph, size, is_named)
        tensors, recipe = embedded_nms
        bypass = replace(self, find_layouts=lambda graph, size: _read_corners(graph, tensors))
        match = bypass.match_layouts(graph, size, is_named)
        return match and replace(match, head=self, recipe=recipe)


_RTMDET_IN_CELLS = RtmdetHead(
    "rtmdet", BoxCoder("distances"), _MULTI_LABEL, AnchorGenerator(offset=0), find_decoded_layouts
)

ANCHOR_FREE_HEADS = [
    SelectorBypassHead(
        "nanodet", BoxCoder("distances"), ScoreTransform("sigmoid"), AnchorGenerator(), find_nanodet_layouts
    ),
    DenseHead(
        "nanodet-plus",
        BoxCoder("distances"),
        _MULTI_LABEL,
        AnchorGenerator((8, 16, 32, 64), offset=0),
        find_nanodet_plus_layouts,
    ),
    DenseHead(
        "fastestdet",
        BoxCoder("tanh_sigmoid"),
        ScoreTransform("softmax", "sigmoid", (0.6, 0.4)),
        AnchorGenerator((16,), offset=0, spans_input=True, spanned_sizes=()),
        find_fastestdet_layouts,
    ),
    HeadVariants(
        # MMDetection multiplies each feature map by its stride. MMYOLO does so only while decoding.
        replace(
            _RTMDET_IN_CELLS,
            anchor_generator=AnchorGenerator(offset=0, sizes=[[(1, 1)]]),
            find_layouts=find_rtmdet_layouts,
        ),
        _RTMDET_IN_CELLS,
    ),
]
