"""The dense heads of the YOLOs that are exported from PyTorch.

A *table* is one tensor with all the values of all anchors, along either of its last two axes. Mask
coefficients, keypoints or an angle may follow its class scores.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from besra.detect.heads.anchors import AnchorGenerator
from besra.detect.heads.dense import SelectorBypassHead
from besra.detect.heads.dense_outputs import find_dense_outputs
from besra.detect.heads.output_layouts import OutputLayout, pair_boxes_and_scores, split_columns
from besra.detect.heads.tracing import count_class_columns, find_prototypes
from besra.detect.recipe import Size
from besra.errors import require
from besra.graph import Graph, Pin
from besra.graph.operators.detections import KeypointCoder
from besra.graph.operators.heads import BoxCoder, HeadLevel, ScoreTransform

_CENTERS, _CORNERS = BoxCoder("centers"), BoxCoder("corners")
_KEYPOINT_TRANSFORMS = ((2.0, -0.5), (1.0, 0.0))
"""The scale and the shift of YOLOv8's `KeypointCoder`, and of YOLO26's."""


def find_yolov5_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """A table of [1, anchors, 4 + 1 + classes]. Some exports also output each level's 5-D feature map."""
    tensors = find_dense_outputs(graph).tensors
    require(
        not all(len(x.shape) == 5 and x.shape[4] > 5 for x in tensors),
        "the outputs are a YOLO's undecoded feature maps, and the file does not hold their anchors. Export "
        "it with decoding (YOLOv7: --grid), or give a recipe with a function as its head",
    )
    tables = [x for x in tensors if len(x.shape) != 5]
    return _add_box_formats(_split_task_table(graph, tables, size, 2, 4, 5), size, _CENTERS)


def find_yolov7_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """As YOLOv5's. The score of a single class is not trained, so YOLOv7 uses only the objectness.

    Its segmentation branch has YOLOv5's post-processing.
    """
    objectness_only = ScoreTransform("sigmoid", "sigmoid", exponents=(1, 0))
    return [
        x._replace(score_transform=objectness_only)
        if x.levels[0].classes.shape[1] == 1 and not x.prototypes
        else x
        for x in find_yolov5_layouts(graph, size)
    ]


def find_yolov8_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """A table of [1, 4 + classes, anchors], or its boxes and scores as two tensors."""
    tensors = find_dense_outputs(graph).tensors
    layouts = _split_task_table(graph, tensors, size, 1, 4) + pair_boxes_and_scores(graph, tensors)
    return _add_box_formats(layouts, size, _CENTERS, _CORNERS)


def find_yolov9_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """As YOLOv8's, or the last of several tables. The others are auxiliary branches for training."""
    tensors = find_dense_outputs(graph).tensors
    if len(tensors) < 2 or len({x.shape for x in tensors}) > 1:
        return find_yolov8_layouts(graph, size)
    return _add_box_formats(_split_table(graph, tensors[-1:], 1, 4), size, _CENTERS)


def find_yolo26_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, detections, 6 + extra columns], which TopK selects from YOLOv8's predictions."""
    dense = find_dense_outputs(graph)
    shapes = [x.shape if x.layer.tensors else () for x in graph.outputs.values() if x not in dense.tensors]
    is_top_k = dense.top_k and [len(shape) for shape in shapes] == [3] and shapes[0][2] >= 6
    return find_yolov8_layouts(graph, size) if is_top_k else []


def find_yolox_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """A table of [1, anchors, 4 + 1 + classes], undecoded or decoded."""
    undecoded = _split_table(graph, find_dense_outputs(graph).tensors, 2, 4, 5)
    return undecoded + _add_box_formats(undecoded, size, _CENTERS)


def _split_table(graph: Graph, tensors: Sequence[Pin], axis: int, *boundaries: int) -> list[OutputLayout]:
    """Split a table's values into boxes, any objectness, and scores. They are usually along `axis`."""
    if [len(x.shape) for x in tensors] != [3]:
        return []
    (table,), layouts = tensors, []
    is_transposed = table.shape[axis] > table.shape[3 - axis]
    for value_axis in (axis, 3 - axis) if is_transposed else (axis,):
        if table.shape[value_axis] > boundaries[-1]:
            boxes, *objectness, scores = split_columns(graph, table, value_axis, *boundaries)
            layouts.append(
                OutputLayout([HeadLevel(boxes, scores, *objectness)], must_trace=value_axis != axis)
            )
    return layouts


def _split_task_table(
    graph: Graph, tensors: Sequence[Pin], size: Size, axis: int, *boundaries: int
) -> list[OutputLayout]:
    """As `_split_table`, with a layout for each possible meaning of any columns after the class scores."""
    tables, others = ([x for x in tensors if (len(x.shape) == 3) == is_table] for is_table in (True, False))
    prototypes = find_prototypes(graph, others[0]) if [len(x.shape) for x in others] == [4] else None
    if others and not (prototypes and _spans_input(prototypes, size)):
        return []
    layouts = []
    for layout in _split_table(graph, tables, axis, *boundaries):
        (level,) = layout.levels
        if (class_count := count_class_columns(graph, level.classes)) < level.classes.shape[1]:
            classes, extras = split_columns(graph, level.classes, 1, class_count)
            levels = [level._replace(classes=classes)]
            layouts += _list_tasks(layout._replace(levels=levels), extras, prototypes)
        if not prototypes:
            layouts.append(layout)  # with extra columns, it only selects the error message
    return layouts


def _list_tasks(layout: OutputLayout, extras: Pin, prototypes: Pin | None) -> list[OutputLayout]:
    """Return `layout` with each meaning that `extras` may have."""
    (level,), width = layout.levels, extras.shape[1]
    if prototypes:
        levels = [level._replace(attributes=extras)]
        return [layout._replace(levels=levels, prototypes=prototypes)] if width == prototypes.shape[1] else []
    layout = layout._replace(must_trace=True)  # only their decoding identifies angles and keypoints
    if width == 1:
        layout = layout._replace(levels=[level._replace(angles=extras)])
        return [layout._replace(angle="sigmoid"), layout._replace(angle="radians")]
    layout = layout._replace(levels=[level._replace(attributes=extras)])
    coders = KeypointCoder(width // 3, confidence="sigmoid", clip=True), KeypointCoder(width // 2, clip=True)
    return [
        layout._replace(
            keypoint_coder=replace(coder, scale=scale, shift=shift),
            decoded_keypoints=replace(coder, confidence=coder.confidence and "none"),
        )
        for coder, (scale, shift) in product(coders, _KEYPOINT_TRANSFORMS)
        if coder.width == width
    ]


def _spans_input(feature_map: Pin, size: Size) -> bool:
    """Return whether `feature_map` has the same stride along both axes."""
    _, _, rows, columns = feature_map.shape
    return abs(size[0] * rows - size[1] * columns) < max(size)


def _add_box_formats(layouts: list[OutputLayout], size: Size, *formats: BoxCoder) -> list[OutputLayout]:
    """Return `layouts` with each format of decoded boxes, in pixels and, as in TFLite exports, normalized."""
    variants = product(layouts, formats, [(1, 1), size])
    layouts = [layout._replace(decoded_format=coder, unit=unit) for layout, coder, unit in variants]
    # Older TFLite exports normalize their boxes, but not their keypoints.
    return layouts + [
        x._replace(decoded_keypoints=replace(x.decoded_keypoints, scale=1 / size[0]))
        for x in layouts
        if x.decoded_keypoints and x.unit == size
    ]


_SIGMOID, _WITH_OBJECTNESS = ScoreTransform("sigmoid"), ScoreTransform("sigmoid", "sigmoid")
_YOLOV5 = SelectorBypassHead(
    "yolov5", BoxCoder("yolov5"), _WITH_OBJECTNESS, AnchorGenerator(step=2), find_yolov5_layouts, "learned"
)
_YOLOV8 = SelectorBypassHead(
    "yolov8", BoxCoder("distances"), _SIGMOID, AnchorGenerator(), find_yolov8_layouts
)

YOLO_HEADS = [
    _YOLOV5,
    replace(_YOLOV8, name="yolov6", find_layouts=find_yolov5_layouts),  # its objectness is a constant 1
    replace(_YOLOV5, name="yolov7", find_layouts=find_yolov7_layouts),
    _YOLOV8,
    replace(_YOLOV8, name="yolov9", find_layouts=find_yolov9_layouts),
    replace(_YOLOV8, name="yolo26", find_layouts=find_yolo26_layouts),
    SelectorBypassHead(
        "yolox", BoxCoder("offsets"), _WITH_OBJECTNESS, AnchorGenerator(offset=0), find_yolox_layouts
    ),
]
