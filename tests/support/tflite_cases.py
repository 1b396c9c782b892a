"""Small TFLite models, mostly of one operator."""

import numpy as np
from ai_edge_litert import schema_py_generated as s

from besra.formats.tflite.operators import POST_PROCESS
from tests.support.reference import sample_normal
from tests.support.tflite_models import TfliteModelBuilder

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3
X, SHAPE = 0, (1, 7, 6, 4)
"""The index and shape of the input in each of the cases."""

PADS = [[0, 0], [1, 2], [2, 0], [0, 1]]

UNARY = "FLOOR CEIL LOGISTIC RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 TANH EXP NEG ABS ELU SQUARE HARD_SWISH"
CASES = [
    *[(name, [X], None) for name in [*UNARY.split(), "LOG", "SQRT", "RSQRT"]],
    *[(name, [X, sample_normal(6, 1)], None) for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "POW")],
    ("ADD", [X, sample_normal(4)], s.AddOptionsT(RELU)),
    ("SUB", [sample_normal(7, 1, 4), X], s.SubOptionsT(RELU6)),
    ("MUL", [X, X], s.MulOptionsT(2)),
    ("DIV", [X, np.float32(3)], s.DivOptionsT()),
    ("ADD_N", [X, X, sample_normal(*SHAPE)], None),
    ("PRELU", [X, sample_normal(1, 1, 4)], None),
    ("LEAKY_RELU", [X], s.LeakyReluOptionsT(0.1)),
    ("SOFTMAX", [X], s.SoftmaxOptionsT(0.5)),
    ("L2_NORMALIZATION", [X], s.L2NormOptionsT()),
    ("CONV_2D", [X, sample_normal(5, 3, 2, 4), sample_normal(5)], s.Conv2DOptionsT(SAME, 1, 2, RELU6)),
    ("CONV_2D", [X, sample_normal(6, 3, 3, 2), sample_normal(6)], s.Conv2DOptionsT(VALID, 1, 1, 0, 1, 2)),
    (
        "DEPTHWISE_CONV_2D",
        [X, sample_normal(1, 3, 3, 8), sample_normal(8)],
        s.DepthwiseConv2DOptionsT(SAME, 2, 2, 2, RELU),
    ),
    (
        "TRANSPOSE_CONV",
        [[1, 14, 11, 3], sample_normal(3, 3, 3, 4), X, sample_normal(3)],
        s.TransposeConvOptionsT(SAME, 2, 2),
    ),
    ("TRANSPOSE_CONV", [[1, 15, 13, 3], sample_normal(3, 2, 3, 4), X], s.TransposeConvOptionsT(VALID, 2, 2)),
    ("MAX_POOL_2D", [X], s.Pool2DOptionsT(SAME, 2, 1, 3, 2)),
    ("AVERAGE_POOL_2D", [X], s.Pool2DOptionsT(SAME, 2, 2, 3, 3)),
    ("FULLY_CONNECTED", [X, sample_normal(5, 24), sample_normal(5)], s.FullyConnectedOptionsT(RELU)),
    ("FULLY_CONNECTED", [X, sample_normal(5, 4), -1], s.FullyConnectedOptionsT(keepNumDims=True)),
    ("BATCH_MATMUL", [X, X], s.BatchMatMulOptionsT(adjY=True)),
    *[("MEAN", [X, axes], s.ReducerOptionsT()) for axes in ([1, 2], [-1], [1], [0], [0, 2])],
    ("SUM", [X, [1]], s.ReducerOptionsT(True)),
    ("REDUCE_MAX", [X, [3, 2]], s.ReducerOptionsT()),
    *[
        (name, [X, size], options(*flags))
        for name, options in [
            ("RESIZE_BILINEAR", s.ResizeBilinearOptionsT),
            ("RESIZE_NEAREST_NEIGHBOR", s.ResizeNearestNeighborOptionsT),
        ]
        for flags in [(False, False), (True, False), (False, True)]
        for size in ([13, 12], [7, 4])
    ],
    ("CONCATENATION", [X, sample_normal(1, 7, 6, 2), X], s.ConcatenationOptionsT(-1)),
    ("RESHAPE", [X, [1, -1, 8]], None),
    ("RESHAPE", [X], s.ReshapeOptionsT([6, 28])),
    *[("TRANSPOSE", [X, order], None) for order in ([0, 3, 1, 2], [0, 1, 2, 3], [0, 2, 3, 1], [2, 1, 0, 3])],
    ("PAD", [X, PADS], None),
    ("PADV2", [X, PADS, np.float32(2)], None),
    ("MIRROR_PAD", [X, PADS], s.MirrorPadOptionsT(0)),
    ("MIRROR_PAD", [X, [[0, 0], [1, 1], [1, 0], [0, 0]]], s.MirrorPadOptionsT(1)),
    ("SLICE", [X, [0, 1, 2, 1], [-1, 3, -1, 2]], None),
    ("STRIDED_SLICE", [X, [0, 1, 5, 1], [1, 0, 0, 3], [1, 2, -2, 1]], s.StridedSliceOptionsT(0, 6)),
    ("STRIDED_SLICE", [X, [0, 2], [0, 4], [1, 1]], s.StridedSliceOptionsT(ellipsisMask=1)),
    ("STRIDED_SLICE", [X, [0, -1, 0, 1], [1, 0, 0, 4], [1] * 4], s.StridedSliceOptionsT(0, 0, 0, 4, 2)),
    ("SPLIT", [np.int32(3), X], s.SplitOptionsT(2)),
    ("SPLIT_V", [X, [2, -1], np.int32(1)], s.SplitVOptionsT(2)),
    ("UNPACK", [X], s.UnpackOptionsT(4, -1)),
    ("PACK", [X, X], s.PackOptionsT(2, 3)),
    ("SQUEEZE", [X], s.SqueezeOptionsT([0])),
    ("EXPAND_DIMS", [X, [-1]], None),
    ("GATHER", [X, [3, 0]], s.GatherOptionsT(2)),
    ("TILE", [X, [1, 2, 1, 3]], None),
    ("BROADCAST_TO", [X, [2, 7, 6, 4]], None),
    ("DEPTH_TO_SPACE", [X], s.DepthToSpaceOptionsT(2)),
    ("SIN", [X], None),
    ("COS", [X], None),
    *[(name, [X, np.float32([0.7, -0.3, 2, -5])], None) for name in ("FLOOR_DIV", "FLOOR_MOD")],
    *[("GELU", [X], s.GeluOptionsT(approximate)) for approximate in (False, True)],
    ("EMBEDDING_LOOKUP", [[0, 0], X], None),
    *[("GATHER_ND", [X, indices], None) for indices in ([[0, 6], [0, 2]], [[[0, 1, 5, 3], [0, 6, 0, 1]]])],
]


def write_post_processor(directory, background=1, **options):
    model, rng = TfliteModelBuilder(), np.random.default_rng(0)
    anchors = np.float32(np.hstack([rng.uniform(0, 1, (60, 2)), rng.uniform(0.3, 0.6, (60, 2))]))
    inputs = [model.add_input((1, 60, 6)), model.add_input((1, 60, 3 + background)), anchors]
    defaults = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 3}
    defaults |= {"max_detections": 12, "max_classes_per_detection": 1, "nms_iou_threshold": 0.3}
    model.add_operator(
        POST_PROCESS, inputs, [model.add_tensor() for _ in range(4)], custom=defaults | options
    )
    return model.save(directory)
