"""Tiny RF-DETRs for segmentation, with random weights."""

import numpy as np
from onnx import TensorProto

from tests.support.onnx_cases import make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.small_queries import QUERY_COUNT, WIDTH, DetrBuilder

MASK_SHAPE = (12, 16)
VARIANTS = ("matmul", "einsum", "probabilities", "gathers")
"""Older releases of RF-DETR export an einsum. Its TFLite files have gathers instead of GridSample."""


class MaskDetrBuilder(DetrBuilder):
    """`pixels` is the output of one block of RF-DETR's segmentation head."""

    def __init__(self, has_grid_sample=True):
        super().__init__("rt-detr", "vit", is_deformable=has_grid_sample)
        if not has_grid_sample:
            positions = self("Mul", self("Tanh", self.add_linear(self.tokens, 1)), make_floats(8))
            indices = self("Cast", self("Floor", self("Squeeze", positions)), to=TensorProto.INT64)
            samples = self("Gather", self.flatten(self.features), indices, axis=1)
            self.tokens = self("Add", self.tokens, samples)
        self.boxes, self.logits = self.add_boxes("exp"), self.add_logits()
        x = self("Resize", self.features, "", "", make_ints(1, WIDTH, *MASK_SHAPE), mode="linear")
        y = self("Conv", x, sample_normal(WIDTH, 1, 3, 3), group=WIDTH, pads=[1] * 4)
        y = self("Transpose", y, perm=[0, 2, 3, 1])
        y = self("LayerNormalization", y, sample_normal(WIDTH), sample_normal(WIDTH, seed=1))
        y = self("Tanh", self.add_linear(y, WIDTH))
        self.pixels = self("Add", self("Transpose", y, perm=[0, 3, 1, 2]), x)

    def add_factors(self, kernel_size=1):
        """Return the query features and the feature map."""
        weights = sample_normal(WIDTH, WIDTH, kernel_size, kernel_size) / np.float32(WIDTH * kernel_size)
        feature_map = self("Conv", self.pixels, weights, sample_normal(WIDTH), pads=[kernel_size // 2] * 4)
        return self.add_linear(self.tokens, WIDTH), feature_map

    def add_product(self, queries, feature_map):
        product = self("MatMul", queries, self("Reshape", feature_map, make_ints(1, WIDTH, -1)))
        return self("Reshape", product, make_ints(1, QUERY_COUNT, *MASK_SHAPE))

    def add_bias(self, product):
        return self("Add", product, make_floats(-1.5), name="masks")


def build_mask_detr(variant="matmul", **metadata):
    """Each variant has a tensor "masks" with the logits."""
    net = MaskDetrBuilder(has_grid_sample=variant != "gathers")
    queries, feature_map = net.add_factors(kernel_size=3 if variant == "einsum" else 1)
    if variant == "einsum":
        masks = net.add_bias(net("Einsum", feature_map, queries, equation="bchw,bnc->bnhw"))
    elif variant == "probabilities":
        masks = net("Sigmoid", net("Identity", net.add_product(queries, net.pixels), name="masks"))
    else:
        masks = net.add_bias(net.add_product(queries, feature_map))
    return net.to_files(net.boxes, net.logits, masks, **metadata)


def build_small_mask_detrs():
    """Return each detector's files, keyed by its head, its family and its variant."""
    return {f"rt-detr rf-detr masks {x}": build_mask_detr(x) for x in ("matmul", "einsum")}
