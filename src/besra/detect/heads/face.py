"""The dense heads of face detectors."""

from dataclasses import replace
from functools import partial

from besra.detect.heads.anchors import AnchorGenerator
from besra.detect.heads.dense import DenseHead
from besra.detect.heads.level_outputs import group_by_level, has_activation
from besra.detect.heads.output_layouts import OutputLayout, split_columns
from besra.detect.heads.variants import HeadVariants
from besra.detect.recipe import Size
from besra.graph import Graph
from besra.graph.operators.detections import KeypointCoder
from besra.graph.operators.heads import BoxCoder, HeadLevel, ScoreTransform


def find_yunet_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, anchors, values] for each branch and stride, by name."""
    names = [[f"{branch}_{stride}" for branch in ("bbox", "cls", "obj", "kps")] for stride in (8, 16, 32)]
    if not all(name in graph.outputs and graph.outputs[name].shape for level in names for name in level):
        return []
    levels = [[split_columns(graph, graph.outputs[name], -1)[0] for name in level] for level in names]
    return [OutputLayout([HeadLevel(*level[:3])._replace(attributes=level[3]) for level in levels])]


def find_ultraface_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, anchors, 4] and [1, anchors, 2], with the boxes as offsets or as normalized corners."""
    outputs = sorted(graph.outputs.values(), key=lambda x: x.shape[2:], reverse=True)
    if [x.shape[2:] for x in outputs] != [(4,), (2,)]:
        return []
    level = HeadLevel(*(split_columns(graph, x, 2)[0] for x in outputs))
    return [OutputLayout([level]), OutputLayout([level], BoxCoder("corners"), size)]


def find_blazeface_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, anchors, 4 + 2 * 6 keypoints] and logits of [1, anchors, 1]."""
    outputs = sorted(graph.outputs.values(), key=lambda x: x.shape[2:], reverse=True)
    if [x.shape[2:] for x in outputs] != [(16,), (1,)]:
        return []
    boxes, keypoints = split_columns(graph, outputs[0], 2, 4)
    (logits,) = split_columns(graph, outputs[1], 2)
    return [OutputLayout([HeadLevel(boxes, logits, attributes=keypoints)], is_activated=False)]


def find_retinaface_layouts(graph: Graph, size: Size) -> list[OutputLayout]:
    """[1, anchors, 4], [1, anchors, 2] with or without its softmax, and [1, anchors, 2 * 5 keypoints]."""
    levels = [sorted(level, key=lambda x: x.shape) for level in group_by_level(graph, 3)]
    if [[x.shape[1] for x in level] for level in levels] != [[2, 4, 10]]:
        return []
    ((scores, boxes, keypoints),) = levels
    level = HeadLevel(boxes, scores, attributes=keypoints)
    return [OutputLayout([level], is_activated=has_activation(graph, scores))]


def find_scrfd_layouts(graph: Graph, size: Size, widths: tuple[int, ...] = (4,)) -> list[OutputLayout]:
    """For each level, scores of [anchors, classes] and [anchors, `widths`], with or without a batch axis."""
    levels = []
    for outputs in group_by_level(graph, 1 + len(widths)):
        scores = [x for x in outputs if has_activation(graph, x)]
        offsets = sorted((x for x in outputs if x not in scores), key=lambda x: x.shape)
        if tuple(x.shape[1] for x in offsets) != widths:
            return []
        levels.append(HeadLevel(offsets[0], scores[0], None, None, *offsets[1:]))
    return [OutputLayout(levels)] if len(levels) > 1 else []  # concatenated, they resemble RetinaFace's


_SCRFD = DenseHead(
    "scrfd",
    BoxCoder("distances"),
    ScoreTransform("sigmoid"),
    AnchorGenerator(offset=0, lengths={stride: (stride, stride) for stride in (8, 16, 32)}),
    find_scrfd_layouts,
)

FACE_HEADS = [
    DenseHead(
        "yunet",
        BoxCoder("offsets"),
        ScoreTransform("sigmoid", "sigmoid", (0.5, 0.5)),
        AnchorGenerator(offset=0),
        find_yunet_layouts,
        keypoint_coder=KeypointCoder(5),
    ),
    DenseHead(
        "ultraface",
        BoxCoder("offsets", variances=(0.1, 0.2)),
        ScoreTransform("softmax", has_background=True),
        AnchorGenerator(
            (8, 16, 32, 64),
            lengths={8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)},
            clips_sizes=True,
            spans_input=True,
            # The sizes of upstream's fd_config.py. Its MNN and Caffe programs use the strides at any size.
            spanned_sizes=[(width, width * 3 // 4) for width in (128, 160, 320, 480, 640, 1280)],
        ),
        find_ultraface_layouts,
    ),
    DenseHead(
        "blazeface",
        BoxCoder("centers"),
        ScoreTransform("sigmoid"),
        AnchorGenerator((8, 16), sizes=[[(1, 1)] * 2, [(1, 1)] * 6], spans_input=True),
        find_blazeface_layouts,
        "pixel",
        KeypointCoder(6),
    ),
    DenseHead(
        "retinaface",
        BoxCoder("offsets", variances=(0.1, 0.2)),
        ScoreTransform("softmax", has_background=True),
        AnchorGenerator(lengths={8: (16, 32), 16: (64, 128), 32: (256, 512)}),
        find_retinaface_layouts,
        keypoint_coder=KeypointCoder(5, scale=0.1),
    ),
    HeadVariants(
        _SCRFD,
        replace(
            _SCRFD,
            keypoint_coder=KeypointCoder(5),
            find_layouts=partial(find_scrfd_layouts, widths=(4, 10)),
        ),
    ),
]
