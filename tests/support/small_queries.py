"""Tiny DETRs with random weights, in the structures and export styles of the published ones."""

import numpy as np

from tests.support.onnx_cases import GraphInput, make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, OnnxDetectorBuilder

QUERY_COUNT, CLASS_COUNT, WIDTH, TOP_COUNT = 16, 3, 8, 20
STEMS = {"resnet": (7, 2), "vit": (16, 16), "swin": (4, 4), "hgnet": (3, 2)}
"""The kernel size and the stride of the first convolution."""


class DetrBuilder(OnnxDetectorBuilder):
    """`tokens` is the decoder's output, with one query for each cell of a 4x4 feature map."""

    def __init__(self, family, stem, is_deformable=False, has_pyramid=False):
        self.family, self.nodes = family, []
        self.operands = {"image": GraphInput(sample_normal(1, 3, INPUT_SIZE, INPUT_SIZE))}
        size, stride = STEMS[stem]
        weights = sample_normal(WIDTH, 3, size, size) / np.float32(size)
        x = self("Conv", "image", weights, strides=[stride] * 2, pads=[(size - stride + 1) // 2] * 4)
        if has_pyramid:
            x = self("Resize", x, "", make_floats(1, 1, 2, 2))
        window = [16 * (1 + has_pyramid) // stride] * 2
        self.features = self("MaxPool", x, kernel_shape=window, strides=window)
        tokens = self.flatten(self.features)
        attention = self("Softmax", self("MatMul", tokens, self("Transpose", tokens, perm=[0, 2, 1])))
        self.tokens = self("Add", tokens, self.add_linear(self("MatMul", attention, tokens), WIDTH))
        if is_deformable:
            grid = self("Reshape", self("Tanh", self.add_linear(self.tokens, 2)), make_ints(1, 4, 4, 2))
            self.tokens = self("Add", self.tokens, self.flatten(self("GridSample", self.features, grid)))

    def flatten(self, feature_map):
        return self("Transpose", self("Reshape", feature_map, make_ints(1, WIDTH, -1)), perm=[0, 2, 1])

    def add_linear(self, x, width):
        weights = sample_normal(WIDTH, width, seed=len(self.nodes)) / np.float32(WIDTH)
        return self("Add", self("MatMul", x, weights), sample_normal(width) / np.float32(4))

    def add_logits(self, count=CLASS_COUNT):
        return self("Identity", self.add_linear(self.tokens, count), name="logits")

    def add_boxes(self, regression):
        """Add normalized (cx, cy, width, height) boxes."""
        references = np.random.default_rng(0).uniform(0.1, 0.9, (1, QUERY_COUNT, 2)).astype(np.float32)
        if regression.endswith("bins"):
            bins = self("Reshape", self.add_linear(self.tokens, 4 * 5), make_ints(1, -1, 4, 5))
            distances = self("MatMul", self("Softmax", bins), make_floats(0, 0.05, 0.1, 0.15, 0.2))
            directions = np.tile(make_floats(-1, -1, 1, 1), (QUERY_COUNT, 1))
            if regression == "signed bins":  # a real model's distances can be negative, which inverts a box
                directions[0] *= -1
            corners = self("Add", self("Mul", distances, directions), np.tile(references, 2))
            low, high = self.add_split(corners, 2, 2)
            centers = self("Mul", self("Add", low, high), make_floats(0.5))
            return self("Concat", centers, self("Sub", high, low), axis=2, name="pred_boxes")
        deltas = self.add_linear(self.tokens, 4)
        if regression == "exp":
            shifts, sizes = self.add_split(deltas, 2, 2)
            centers = self("Add", self("Mul", shifts, make_floats(0.1)), references)
            sizes = self("Mul", self("Exp", sizes), make_floats(0.1))
            return self("Concat", centers, sizes, axis=2, name="pred_boxes")
        if regression == "reference":
            deltas = self("Add", deltas, sample_normal(1, QUERY_COUNT, 4))
        return self("Sigmoid", deltas, name="pred_boxes")

    def add_corners(self, boxes):
        centers, sizes = self.add_split(boxes, 2, 2)
        radii = self("Mul", sizes, make_floats(0.5))
        return self("Concat", self("Sub", centers, radii), self("Add", centers, radii), axis=2)

    def add_top_k(self, logits, boxes):
        """Return the boxes, scores and class ids of the top pairs of a query and a class."""
        scores = self("Flatten", self("Sigmoid", logits))
        scores, indices = self("TopK", scores, make_ints(TOP_COUNT), outputs=2)
        queries = self("Unsqueeze", self("Div", indices, make_ints(CLASS_COUNT)), make_ints(2))
        boxes = self("GatherElements", boxes, self("Tile", queries, make_ints(1, 1, 4)), axis=1)
        return boxes, scores, self("Mod", indices, make_ints(CLASS_COUNT))


def build_detr(family="detr", stem="resnet"):
    net = DetrBuilder(family, stem)
    return net.to_files(net.add_logits(CLASS_COUNT + 1), net.add_boxes("direct"))


def build_masked_detr():
    """Optimum's export, whose mask has a fixed size."""
    net = DetrBuilder("detr", "resnet")
    net.operands["pixel_mask"] = GraphInput(np.ones((1, 4, 4), np.int64))
    mask = net("Reshape", net("Cast", "pixel_mask", to=1), make_ints(1, QUERY_COUNT, 1))
    net.tokens = net("Mul", net.tokens, mask)
    return net.to_files(net.add_logits(CLASS_COUNT + 1), net.add_boxes("direct"))


def build_sigmoid_detr(
    stem="hgnet", regression="reference", has_pyramid=True, class_count=CLASS_COUNT, **metadata
):
    net = DetrBuilder("rt-detr", stem, is_deformable=True, has_pyramid=has_pyramid)
    return net.to_files(net.add_boxes(regression), net.add_logits(class_count), **metadata)


def build_postprocessed_detr(regression="bins"):
    """The authors' export of RT-DETR, D-FINE and DEIM: corners in the pixels of the original image."""
    net = DetrBuilder("rt-detr", "hgnet", is_deformable=True, has_pyramid=True)
    net.operands["orig_target_sizes"] = GraphInput(np.array([[INPUT_SIZE, INPUT_SIZE]]))
    sizes = net("Cast", net("Tile", "orig_target_sizes", make_ints(1, 2)), to=1)
    corners = net("Mul", net.add_corners(net.add_boxes(regression)), sizes)
    return net.to_files(*net.add_top_k(net.add_logits(), corners))


def build_ultralytics_rt_detr(has_top_k):
    net = DetrBuilder("rt-detr", "resnet", is_deformable=True, has_pyramid=True)
    columns = net.add_boxes("reference"), net("Sigmoid", logits := net.add_logits())
    if has_top_k:
        boxes, *others = net.add_top_k(logits, columns[0])
        columns = boxes, *(net("Unsqueeze", net("Cast", x, to=1), make_ints(2)) for x in others)
    metadata = {"author": "Ultralytics", "task": "detect", "names": "{0: 'a', 1: 'b', 2: 'c'}"}
    return net.to_files(net("Concat", *columns, axis=2), **metadata)


def build_small_detrs():
    """Return each detector's files, keyed by its head, its family and an optional variant."""
    return {
        "detr detr": build_detr(),
        "detr detr masked": build_masked_detr(),
        "detr yolos": build_detr(stem="vit"),
        "rt-detr deformable-detr": build_sigmoid_detr("resnet", has_pyramid=False),
        "rt-detr rt-detr": build_sigmoid_detr(),
        "rt-detr rt-detr four classes": build_sigmoid_detr(class_count=4),
        "rt-detr rt-detr postprocessed": build_postprocessed_detr("reference"),
        "rt-detr rt-detr ultralytics": build_ultralytics_rt_detr(has_top_k=False),
        "rt-detr rt-detr ultralytics top-k": build_ultralytics_rt_detr(has_top_k=True),
        "rt-detr d-fine postprocessed": build_postprocessed_detr(),
        "rt-detr d-fine inverted": build_sigmoid_detr(regression="signed bins"),
        "rt-detr deim-vit": build_sigmoid_detr("vit", "bins"),
        "rt-detr rf-detr": build_sigmoid_detr("vit", "exp", has_pyramid=False),
    }
