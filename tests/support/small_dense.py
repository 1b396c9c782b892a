"""Tiny PicoDets, RTMDets, SCRFDs and RetinaFaces with random weights, and their near misses."""

import numpy as np

from tests.support.onnx_cases import GraphInput, make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, STRIDES, OnnxDetectorBuilder

PICODET_STRIDES = (*STRIDES, 64)
NMS_IOU = 0.3
# (output channels, input channels per group, kernel size) of the first convolutions
ESNET = ((24, 3, 3), (24, 1, 3), (8, 24, 1))
LCNET = ((8, 3, 3), (8, 1, 3), (16, 8, 1), (16, 1, 3))
CSPNEXT = ((4, 3, 3), (4, 4, 3), (8, 4, 3))
RESNET_50 = ((64, 3, 7), (64, 64, 1), (64, 64, 3))


def get_points(strides, offset, anchors_per_cell=1):
    """Return the position in pixels and the stride of each anchor."""
    cells = [(x, y, n) for n in strides for y in range(INPUT_SIZE // n) for x in range(INPUT_SIZE // n)]
    table = np.float32(cells).repeat(anchors_per_cell, 0)
    return (table[:, :2] + np.float32(offset)) * table[:, 2:], table[:, 2:]


class DenseBuilder(OnnxDetectorBuilder):
    """Builds a model that starts with `stem`, with `activation` after its first convolution."""

    def __init__(self, stem, activation="Identity", input_range=1, has_squeeze_excitation=False):
        self.nodes, self.operands = [], {"image": GraphInput(sample_normal(1, 3, INPUT_SIZE, INPUT_SIZE))}
        self.family, self.features, self.channels = "dense", "image", 3
        for index, (outputs, inputs, size) in enumerate(stem):
            scale = np.float32(size * inputs**0.5 * (1 if index else input_range))
            weights = sample_normal(outputs, inputs, size, size, seed=index) / scale
            x = self("Conv", self.features, weights, group=self.channels // inputs, pads=[size // 2] * 4)
            bounds = [np.float32(0), np.float32(6)] if activation == "Clip" else []
            self.features, self.channels = x if index else self(activation, x, *bounds), outputs
        if has_squeeze_excitation:
            gate = self("HardSigmoid", self("GlobalAveragePool", self.features))
            self.features = self("Mul", self.features, gate)

    def add_branch(self, channels, stride, bias=0):
        weights = sample_normal(channels, self.channels, 1, 1, seed=len(self.nodes))
        biases = np.full(channels, bias, np.float32)
        return self(
            "Conv", self.features, weights / np.float32(self.channels**0.5), biases, strides=[stride] * 2
        )

    def flatten(self, x, *shape):
        return self("Reshape", self("Transpose", x, perm=[0, 2, 3, 1]), make_ints(*shape))

    def join_levels(self, feature_maps, width):
        return self("Concat", *(self.flatten(x, 1, -1, width) for x in feature_maps), axis=1)

    def add_corners(self, points, distances):
        before, after = self.add_split(distances, 2, 2)
        return self("Concat", self("Sub", points, before), self("Add", points, after), axis=2)


def build_picodet(
    output="raw",
    stem=LCNET,
    activation="HardSwish",
    is_aligned=True,
    class_count=3,
    strides=PICODET_STRIDES,
    offset=0.5,
):
    """`output` is "raw", "decoded" or "nms", as PaddleDetection's export options select."""
    net = DenseBuilder(stem, activation, has_squeeze_excitation=True)
    scores = [net("Sigmoid", net.add_branch(class_count, n, -1)) for n in strides]
    if is_aligned:
        alignments = [net("Sigmoid", net.add_branch(1, n, -1)) for n in strides]
        scores = [net("Sqrt", net("Mul", x, y)) for x, y in zip(scores, alignments, strict=True)]
    logits = [net.add_branch(32, n) for n in strides]
    if output == "raw":
        rows = [net.flatten(x, 1, -1, class_count) for x in scores]
        return net.to_files(*rows, *(net.flatten(x, 1, -1, 32) for x in logits))

    points, steps = get_points(strides, offset)
    bins = net("Softmax", net("Reshape", net.join_levels(logits, 32), make_ints(-1, 8)))
    distances = net("Reshape", net("MatMul", bins, np.arange(8, dtype=np.float32)), make_ints(1, -1, 4))
    boxes = net("Mul", net.add_corners(points / steps, distances), steps)
    scores = net("Transpose", net.join_levels(scores, class_count), perm=[0, 2, 1])
    if output == "decoded":
        return net.to_files(boxes, scores)

    net.operands["scale_factor"] = GraphInput(np.ones((1, 2), np.float32))
    boxes = net("Div", boxes, net("Gather", "scale_factor", make_ints(1, 0, 1, 0), axis=1))
    kept = net("NonMaxSuppression", boxes, scores, make_ints(1000), make_floats(NMS_IOU), make_floats(0.025))
    classes, anchors = (net("Gather", kept, make_ints(column), axis=1) for column in (1, 2))
    pairs = net("Add", net("Mul", classes, make_ints(len(points))), anchors)
    kept_scores = net("Gather", net("Reshape", scores, make_ints(-1)), pairs)
    kept_boxes = net("Reshape", net("Gather", boxes, anchors, axis=1), make_ints(-1, 4))
    rows = net("Concat", net("Cast", classes, to=1), kept_scores, kept_boxes, axis=1)
    return net.to_files(rows, net("Shape", rows))


def build_rtmdet(output="raw", activation="Identity", class_count=3, stem=CSPNEXT, offset=0):
    """`output` is "raw", "decoded", or either "in cells": without the product by the stride."""
    net, is_in_cells = DenseBuilder(stem, has_squeeze_excitation=True), output.endswith("in cells")
    logits = [net.add_branch(class_count, n, -1) for n in STRIDES]
    distances = [net(activation, net.add_branch(4, n, 0 if activation == "Exp" else 3)) for n in STRIDES]
    if not is_in_cells:
        distances = [net("Mul", x, np.float32(n)) for x, n in zip(distances, STRIDES, strict=True)]
    if output.startswith("raw"):
        return net.to_files(*logits, *distances)
    (points, steps), rows = get_points(STRIDES, offset), net.join_levels(distances, 4)
    boxes = net.add_corners(points, net("Mul", rows, steps) if is_in_cells else rows)
    return net.to_files(boxes, net("Sigmoid", net.join_levels(logits, class_count)))


def build_scrfd(
    widths=(4, 10), batch=(1,), class_count=1, strides=STRIDES, anchor_count=2, activation="Sigmoid"
):
    net = DenseBuilder(CSPNEXT)

    def add_outputs(width, bias):
        return [
            net.flatten(net.add_branch(width * anchor_count, n, bias), *batch, -1, width) for n in strides
        ]

    scores = [net(activation, x) for x in add_outputs(class_count, -1)]
    return net.to_files(*scores, *(x for width in widths for x in add_outputs(width, 3)))


def build_retinaface(stem=LCNET, widths=(4, 2, 10), strides=STRIDES, anchor_count=2, activation="Softmax"):
    net = DenseBuilder(stem, input_range=128)
    boxes, logits, keypoints = (
        net.join_levels([net.add_branch(width * anchor_count, n) for n in strides], width) for width in widths
    )
    return net.to_files(boxes, net(activation, logits), keypoints)


def build_decoded_ultraface(variances):
    net, lengths = OnnxDetectorBuilder("ultraface"), ((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))
    levels = list(zip(PICODET_STRIDES, lengths, strict=True))
    points = np.vstack([get_points([n], 0.5, len(x))[0] for n, x in levels]) / INPUT_SIZE
    sizes = np.concatenate([np.tile(x, (INPUT_SIZE // n) ** 2) for n, x in levels])
    sizes = np.float32(np.minimum(sizes / INPUT_SIZE, 1))[:, None]
    offsets, logits = (net.add_all_rows(width, PICODET_STRIDES, map(len, lengths)) for width in (4, 2))
    shifts, log_scales = net.add_split(offsets, 2, 2)
    centers = net("Add", net("Mul", shifts, sizes * np.float32(variances[0])), points)
    radii = net("Mul", net("Exp", net("Mul", log_scales, np.float32(variances[1]))), sizes / 2)
    boxes = net("Concat", net("Sub", centers, radii), net("Add", centers, radii), axis=2)
    return net.to_files(net("Softmax", logits), boxes)


def build_mediapipe_detector(keypoint_count, strides, anchor_counts):
    net = DenseBuilder(LCNET)
    return net.to_files(*(net.add_all_rows(n, strides, anchor_counts) for n in (4 + 2 * keypoint_count, 1)))


def build_small_dense_detectors():
    """Return each detector's files, keyed by the name of its head and an optional variant."""
    return {
        "nanodet picodet": build_picodet(),
        "nanodet picodet nms": build_picodet("nms"),
        "rtmdet": build_rtmdet(activation="Exp"),
        "rtmdet decoded": build_rtmdet("decoded"),
        "scrfd": build_scrfd(),
        "retinaface": build_retinaface(),
    }
