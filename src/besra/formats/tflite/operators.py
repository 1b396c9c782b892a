"""TFLite's builtin operators. Most are TensorFlow's, with their options in a table."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from besra.errors import require
from besra.formats.tf_operators import arithmetic, conv_pool, movement, ssd
from besra.formats.tf_operators.translation import TRANSLATIONS, TfBuilder, TfTensor, TfTranslator
from besra.formats.tflite.flatbuffer import FlatBufferTable, get_item
from besra.graph import FLOAT
from besra.graph import operators as ops
from besra.graph.operators.nms import INT32
from besra.graph.operators.padding import PadToShape

POST_PROCESS = "TFLite_Detection_PostProcess"
ACTIVATIONS = {1: ops.Relu(), 2: ops.Clip(-1, 1), 3: ops.Clip(0, 6), 4: ops.Tanh()}
_PADDINGS = ("SAME", "VALID")
_POST_PROCESS_COUNTS = ("num_classes", "max_detections", "max_classes_per_detection", "detections_per_class")
_BOX_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


class TfliteBuiltin(NamedTuple):
    translate: TfTranslator
    fields: str = ""
    """The options in schema order, as name:struct_code. "_" is an option that does not affect results."""

    def read_options(self, table: FlatBufferTable) -> dict[str, Any]:
        options = {}
        for number, field in enumerate(self.fields.split()):
            name, _, code = field.partition(":")
            if code == "[]":
                options[name] = table.get_vector(number, "i").tolist()
            elif code:
                options[name] = table.get_scalar(number, code, default=int(name.startswith("dilation")))
        if "padding" in options:
            options["padding"] = get_item(_PADDINGS, options["padding"])
        return options


def _get_conv_weights_shape(weights: TfTensor) -> tuple[int, ...]:
    shape = weights.get_constant("weights").shape
    require(len(shape) == 4 and all(shape), f"weights must be non-empty and 4-D, got {list(shape)}")
    return shape


def _get_window(options: dict[str, Any]) -> dict[str, Any]:
    return conv_pool.get_window_options((options["stride_h"], options["stride_w"]), options["padding"])


def _add_conv(
    depthwise: bool,
    builder: TfBuilder,
    x: TfTensor,
    weights: TfTensor,
    bias: TfTensor | None = None,
    *,
    in_channels: int,
    **options: Any,
) -> TfTensor:
    """`weights` is OHWI or, with `depthwise`, [1, height, width, outputs]."""
    perm = (3, 0, 1, 2) if depthwise else (0, 3, 1, 2)
    kernel = builder.add_aux(ops.Transpose(perm), builder.to_nhwc(weights))
    group = in_channels // _get_conv_weights_shape(weights)[0 if depthwise else 3]
    op = ops.Conv(group, dilations=(options["dilation_h"], options["dilation_w"]), **_get_window(options))
    return conv_pool.add_conv2d(builder, op, x, kernel, bias)


def _add_conv_transpose(
    builder: TfBuilder,
    shape: TfTensor,
    weights: TfTensor,
    x: TfTensor,
    bias: TfTensor | None = None,
    *,
    padding: str,
    stride_w: int,
    stride_h: int,
) -> TfTensor:
    kernel = TfTensor(builder.add_aux(ops.Transpose((1, 2, 0, 3)), builder.to_nhwc(weights)))
    strides = (1, stride_h, stride_w, 1)
    return conv_pool.add_conv_transpose(builder, shape, kernel, x, bias, strides=strides, padding=padding)


def _add_pool(op_class: type[ops.Pool], builder: TfBuilder, x: TfTensor, **options: Any) -> TfTensor:
    return builder.add_nchw(op_class((options["height"], options["width"]), **_get_window(options)), x)


def _add_fully_connected(
    builder: TfBuilder,
    x: TfTensor,
    weights: TfTensor,
    bias: TfTensor | None = None,
    *,
    shuffled: int,
    keep_dims: bool,
) -> TfTensor:
    require(not shuffled, "shuffled weights are unsupported; convert the model again")
    if not keep_dims:
        width = builder.add_aux(ops.Gather(), builder.add_aux(ops.ShapeOf(), weights.pin), np.array([1]))
        shape = builder.add_aux(ops.Concat(0), np.array([-1]), width)
        x = TfTensor(builder.add_aux(ops.Reshape(), builder.to_nhwc(x), shape))
    y = arithmetic.add_matmul(builder, x, weights, transpose_b=True)
    return TfTensor(builder.add_aux(ops.Add(), y.pin, bias.pin)) if bias else y


def _add_reshape(
    builder: TfBuilder, x: TfTensor, shape: TfTensor | None = None, *, new_shape: list[int], batch_size: int
) -> TfTensor:
    """Converters hard-code a batch size of 1. Copying that axis from the input allows any batch size."""
    if shape and not shape.is_constant:
        return movement.add_shape_op(ops.Reshape(), builder, x, shape)
    lengths = shape.get_ints("shape") if shape else list(new_shape)
    if batch_size == 1 and len(lengths) > 1 and lengths[0] == 1:
        lengths[0] = 0
    return movement.add_shape_op(ops.Reshape(), builder, x, builder.add_constant(np.array(lengths, np.int64)))


def _add_softmax(builder: TfBuilder, x: TfTensor, *, beta: float) -> TfTensor:
    if beta != 1:
        x = x.with_pin(builder.add_aux(ops.Mul(), x.pin, np.float32(beta)))
    return arithmetic.add_softmax(builder, x)


def _add_gather(builder: TfBuilder, x: TfTensor, ids: TfTensor, *, axis: int, batch_dims: int) -> TfTensor:
    return movement.add_gather(builder, x, ids, builder.add_constant(np.int64(axis)), batch_dims=batch_dims)


def _add_gather_nd(builder: TfBuilder, x: TfTensor, indices: TfTensor) -> TfTensor:
    return TfTensor(builder.add(ops.GatherND(), builder.to_nhwc(x), builder.to_int64(indices)))


def _add_top_k(builder: TfBuilder, x: TfTensor, k: TfTensor, *, index_type: np.dtype[Any]) -> list[TfTensor]:
    count = builder.add_aux(ops.Reshape(), builder.to_int64(k), np.array([1]))
    values, indices = builder.add(ops.TopK(), builder.to_nhwc(x), count).layer.outputs
    return [TfTensor(values), TfTensor(builder.add_aux(ops.Cast(index_type), indices))]


def _add_nms_v5(
    builder: TfBuilder,
    boxes: TfTensor,
    scores: TfTensor,
    max_output_size: TfTensor,
    iou_threshold: TfTensor,
    score_threshold: TfTensor,
    soft_nms_sigma: TfTensor | None = None,
) -> list[TfTensor]:
    """Return the kept indices and scores, each padded with zeros to `max_output_size`, and their count."""
    is_soft = soft_nms_sigma and soft_nms_sigma.get_constant("soft_nms_sigma").any()
    require(not is_soft, "Soft-NMS is unsupported; export the model with a soft_nms_sigma of 0")
    capacity, iou = max_output_size.get_int("max_output_size"), iou_threshold.get_constant("iou_threshold")
    require(capacity > 0, f"max_output_size must be positive, got {capacity}")
    rows = builder.add(
        ops.NonMaxSuppression(),
        builder.add_aux(ops.Unsqueeze(), builder.to_nhwc(boxes), np.array([0])),
        builder.add_aux(ops.Unsqueeze(), builder.to_nhwc(scores), np.array([0, 1])),
        np.array([capacity]),
        np.where(iou > 0, np.nextafter(iou, -1), -1),  # an IoU that equals the threshold suppresses
        score_threshold.pin,
    )
    indices = builder.add_aux(ops.Gather(axis=1), rows, np.int64(2))
    kept_scores = builder.add_aux(ops.Gather(), scores.pin, indices)
    count = builder.add_aux(ops.Gather(), builder.add_aux(ops.ShapeOf(), indices), np.int64(0))
    indices, count = (builder.add_aux(ops.Cast(INT32), x) for x in (indices, count))
    return [
        TfTensor(builder.add_aux(PadToShape((capacity,), INT32), indices)),
        TfTensor(builder.add_aux(PadToShape((capacity,), FLOAT), kept_scores)),
        TfTensor(count),
    ]


def _add_nms_v4(builder: TfBuilder, *inputs: TfTensor) -> list[TfTensor]:
    indices, _, count = builder.run_translator(_add_nms_v5, inputs, {})
    return [indices, count]


def _add_arg_max(builder: TfBuilder, x: TfTensor, axis: TfTensor, *, index_type: np.dtype[Any]) -> TfTensor:
    indices = builder.add(ops.ArgMax(axis.get_int("axis"), keepdims=False), builder.to_nhwc(x))
    return TfTensor(builder.add_aux(ops.Cast(index_type), indices))


def _add_not_equal(builder: TfBuilder, a: TfTensor, b: TfTensor) -> TfTensor:
    is_equal = arithmetic.add_binary(ops.Equal(), builder, a, b)
    return is_equal.with_pin(builder.add_aux(ops.Not(), is_equal.pin))


def _add_any(builder: TfBuilder, x: TfTensor, axes: TfTensor, *, keep_dims: bool) -> TfTensor:
    numbers = x.with_pin(builder.add_aux(ops.Cast(FLOAT), x.pin))
    count = arithmetic.add_reduction(ops.ReduceSum, builder, numbers, axes, keep_dims=keep_dims)
    return count.with_pin(builder.add_aux(ops.Greater(), count.pin, np.float32(0)))


def _add_gelu(builder: TfBuilder, x: TfTensor, *, approximate: bool) -> TfTensor:
    return arithmetic.add_unary(ops.Gelu("tanh" if approximate else "none"), builder, x)


def _add_embedding_lookup(builder: TfBuilder, ids: TfTensor, table: TfTensor) -> TfTensor:
    return _add_gather(builder, table, ids, axis=0, batch_dims=0)


def _add_select(
    builder: TfBuilder, condition: TfTensor, a: TfTensor, b: TfTensor, *, row_rank: int = 0
) -> TfTensor:
    """With a `row_rank`, `condition` is a vector that selects along the first axis."""
    mask = builder.to_nhwc(condition)
    if row_rank:
        mask = builder.add_aux(ops.Unsqueeze(), mask, np.arange(row_rank) + 1)
    return TfTensor(builder.add(ops.Where(), mask, builder.to_nhwc(a), builder.to_nhwc(b)))


def _add_mirror_pad(builder: TfBuilder, x: TfTensor, paddings: TfTensor, *, mode: int) -> TfTensor:
    return movement.add_mirror_pad(builder, x, paddings, mode=get_item(("REFLECT", "SYMMETRIC"), mode))


def _add_strided_slice(
    builder: TfBuilder,
    x: TfTensor,
    begin: TfTensor,
    end: TfTensor,
    strides: TfTensor,
    *,
    offset: bool,
    **masks: int,
) -> TfTensor:
    end = TfTensor(builder.add_aux(ops.Add(), begin.pin, end.pin)) if offset else end
    return movement.add_strided_slice(builder, x, begin, end, strides, **masks)


def add_post_process(
    builder: TfBuilder,
    offsets: TfTensor,
    scores: TfTensor,
    anchors: TfTensor,
    *,
    score_count: int,
    **options: Any,
) -> list[TfTensor]:
    """Add the post-processor. Its anchors are (y, x, height, width), and keypoints may follow each box's
    four offsets. Class IDs start at 0, after any background class.
    """
    options.setdefault("detections_per_class", 100)
    for name in _POST_PROCESS_COUNTS:
        require(isinstance(options.get(name), int), f"option {name} must be an integer")
    for name in ("nms_iou_threshold", "nms_score_threshold", *_BOX_SCALES):
        require(isinstance(options.get(name), int | float), f"option {name} must be a number")
    boxes = anchors.get_constant("anchors")
    require(boxes.shape[1:] == (4,), f"anchors must have shape [N, 4], got {list(boxes.shape)}")
    classes, max_detections = options["num_classes"], options["max_detections"]
    is_regular = options.get("use_regular_nms", False)
    remedy = "is unsupported; export the model with the default"
    require(options["max_classes_per_detection"] == 1, f"max_classes_per_detection over 1 {remedy}")
    is_uncapped = not is_regular or options["detections_per_class"] >= max_detections
    require(is_uncapped, f"detections_per_class below max_detections {remedy}")
    first = score_count - classes
    require(first in (0, 1), f"got {score_count} scores per box, but num_classes is {classes}")

    def slice_columns(x: TfTensor, start: int, end: int) -> TfTensor:
        return TfTensor(builder.add_aux(ops.Slice(), builder.to_nhwc(x), *np.array([[start], [end], [-1]])))

    centers, sizes = np.split(boxes, 2, axis=-1)
    corners = np.hstack([centers - sizes / 2, centers + sizes / 2])
    return ssd.add_detections(
        builder,
        ops.DetectionOutput if is_regular else ssd.BestClassOutput,
        (
            slice_columns(offsets, 0, 4),
            slice_columns(scores, first, score_count),
            builder.add_constant(corners),
        ),
        [options[name] for name in _BOX_SCALES],
        ssd.UnpackDetections(max_detections),
        num_classes=classes,
        background_label_id=-1,
        nms_threshold=options["nms_iou_threshold"],
        # A score that equals the threshold passes.
        confidence_threshold=float(np.nextafter(np.float32(options["nms_score_threshold"]), -1)),
    )


_STRIDES = "padding:B stride_w:i stride_h:i"
_ACTIVATION = "activation:b"
_CONV = f"{_ACTIVATION} dilation_w:i dilation_h:i"
_POOL = f"{_STRIDES} width:i height:i {_ACTIVATION}"
_RESIZE = "align_corners:? half_pixel_centers:?"
_MASKS = "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"

BUILTINS = {
    "ABS": TfliteBuiltin(TRANSLATIONS["Abs"]),
    "ADD": TfliteBuiltin(TRANSLATIONS["Add"], _ACTIVATION),
    "ADD_N": TfliteBuiltin(arithmetic.add_n),
    "ARG_MAX": TfliteBuiltin(_add_arg_max),
    "AVERAGE_POOL_2D": TfliteBuiltin(partial(_add_pool, ops.AveragePool), _POOL),
    "BATCH_MATMUL": TfliteBuiltin(arithmetic.add_batch_matmul, "adj_x:? adj_y:?"),
    "BATCH_TO_SPACE_ND": TfliteBuiltin(conv_pool.add_batch_to_space),
    "BROADCAST_TO": TfliteBuiltin(TRANSLATIONS["BroadcastTo"]),
    "CAST": TfliteBuiltin(TRANSLATIONS["Cast"]),
    "CEIL": TfliteBuiltin(TRANSLATIONS["Ceil"]),
    "CONCATENATION": TfliteBuiltin(movement.add_concat, f"axis:i {_ACTIVATION}"),
    "CONV_2D": TfliteBuiltin(partial(_add_conv, False), f"{_STRIDES} {_CONV}"),
    "COS": TfliteBuiltin(partial(arithmetic.add_unary, ops.Cos())),
    "DENSIFY": TfliteBuiltin(TRANSLATIONS["Identity"]),
    "DEPTHWISE_CONV_2D": TfliteBuiltin(partial(_add_conv, True), f"{_STRIDES} _ {_CONV}"),
    "DEPTH_TO_SPACE": TfliteBuiltin(TRANSLATIONS["DepthToSpace"], "block_size:i"),
    "DEQUANTIZE": TfliteBuiltin(TRANSLATIONS["Cast"]),
    "DIV": TfliteBuiltin(TRANSLATIONS["Div"], _ACTIVATION),
    "ELU": TfliteBuiltin(TRANSLATIONS["Elu"]),
    "EMBEDDING_LOOKUP": TfliteBuiltin(_add_embedding_lookup),
    "EQUAL": TfliteBuiltin(partial(arithmetic.add_binary, ops.Equal())),
    "EXP": TfliteBuiltin(TRANSLATIONS["Exp"]),
    "EXPAND_DIMS": TfliteBuiltin(movement.add_expand_dims),
    "FILL": TfliteBuiltin(movement.add_fill),
    "FLOOR": TfliteBuiltin(TRANSLATIONS["Floor"]),
    "FLOOR_DIV": TfliteBuiltin(partial(arithmetic.add_binary, arithmetic.FloorDiv())),
    "FLOOR_MOD": TfliteBuiltin(partial(arithmetic.add_binary, ops.Mod())),
    "FULLY_CONNECTED": TfliteBuiltin(_add_fully_connected, f"{_ACTIVATION} shuffled:b keep_dims:?"),
    "GATHER": TfliteBuiltin(_add_gather, "axis:i batch_dims:i"),
    "GATHER_ND": TfliteBuiltin(_add_gather_nd),
    "GELU": TfliteBuiltin(_add_gelu, "approximate:?"),
    "GREATER": TfliteBuiltin(partial(arithmetic.add_binary, ops.Greater())),
    "GREATER_EQUAL": TfliteBuiltin(partial(arithmetic.add_binary, ops.GreaterOrEqual())),
    "HARD_SWISH": TfliteBuiltin(partial(arithmetic.add_unary, ops.HardSwish())),
    "L2_NORMALIZATION": TfliteBuiltin(arithmetic.add_l2_norm, _ACTIVATION),
    "LEAKY_RELU": TfliteBuiltin(arithmetic.add_leaky_relu, "alpha:f"),
    "LESS": TfliteBuiltin(partial(arithmetic.add_binary, ops.Less())),
    "LESS_EQUAL": TfliteBuiltin(partial(arithmetic.add_binary, ops.LessOrEqual())),
    "LOG": TfliteBuiltin(TRANSLATIONS["Log"]),
    "LOGICAL_AND": TfliteBuiltin(partial(arithmetic.add_binary, ops.And())),
    "LOGICAL_NOT": TfliteBuiltin(partial(arithmetic.add_unary, ops.Not())),
    "LOGICAL_OR": TfliteBuiltin(partial(arithmetic.add_binary, ops.Or())),
    "LOGISTIC": TfliteBuiltin(TRANSLATIONS["Sigmoid"]),
    "MAXIMUM": TfliteBuiltin(TRANSLATIONS["Maximum"]),
    "MAX_POOL_2D": TfliteBuiltin(partial(_add_pool, ops.MaxPool), _POOL),
    "MEAN": TfliteBuiltin(TRANSLATIONS["Mean"], "keep_dims:?"),
    "MINIMUM": TfliteBuiltin(TRANSLATIONS["Minimum"]),
    "MIRROR_PAD": TfliteBuiltin(_add_mirror_pad, "mode:B"),
    "MUL": TfliteBuiltin(TRANSLATIONS["Mul"], _ACTIVATION),
    "NEG": TfliteBuiltin(TRANSLATIONS["Neg"]),
    "NON_MAX_SUPPRESSION_V4": TfliteBuiltin(_add_nms_v4),
    "NON_MAX_SUPPRESSION_V5": TfliteBuiltin(_add_nms_v5),
    "NOT_EQUAL": TfliteBuiltin(_add_not_equal),
    "PACK": TfliteBuiltin(movement.add_pack, "_ axis:i"),
    "PAD": TfliteBuiltin(movement.add_pad),
    "PADV2": TfliteBuiltin(movement.add_pad),
    "POW": TfliteBuiltin(TRANSLATIONS["Pow"]),
    "PRELU": TfliteBuiltin(partial(arithmetic.add_binary, ops.PRelu())),
    "QUANTIZE": TfliteBuiltin(TRANSLATIONS["Identity"]),
    "RANGE": TfliteBuiltin(movement.add_range),
    "REDUCE_ANY": TfliteBuiltin(_add_any, "keep_dims:?"),
    "REDUCE_MAX": TfliteBuiltin(TRANSLATIONS["Max"], "keep_dims:?"),
    "RELU": TfliteBuiltin(TRANSLATIONS["Relu"]),
    "RELU6": TfliteBuiltin(TRANSLATIONS["Relu6"]),
    "RELU_0_TO_1": TfliteBuiltin(partial(arithmetic.add_unary, ops.Clip(0, 1))),
    "RELU_N1_TO_1": TfliteBuiltin(partial(arithmetic.add_unary, ops.Clip(-1, 1))),
    "RESHAPE": TfliteBuiltin(_add_reshape, "new_shape:[]"),
    "RESIZE_BILINEAR": TfliteBuiltin(TRANSLATIONS["ResizeBilinear"], f"_ _ {_RESIZE}"),
    "RESIZE_NEAREST_NEIGHBOR": TfliteBuiltin(TRANSLATIONS["ResizeNearestNeighbor"], _RESIZE),
    "RSQRT": TfliteBuiltin(arithmetic.add_rsqrt),
    "SELECT": TfliteBuiltin(_add_select),
    "SELECT_V2": TfliteBuiltin(_add_select),
    "SHAPE": TfliteBuiltin(TRANSLATIONS["Shape"]),
    "SIGN": TfliteBuiltin(partial(arithmetic.add_unary, ops.Sign())),
    "SIN": TfliteBuiltin(partial(arithmetic.add_unary, ops.Sin())),
    "SLICE": TfliteBuiltin(movement.add_slice),
    "SOFTMAX": TfliteBuiltin(_add_softmax, "beta:f"),
    "SPACE_TO_BATCH_ND": TfliteBuiltin(conv_pool.add_space_to_batch),
    "SPACE_TO_DEPTH": TfliteBuiltin(TRANSLATIONS["SpaceToDepth"], "block_size:i"),
    "SPLIT": TfliteBuiltin(movement.add_split, "num_split:i"),
    "SPLIT_V": TfliteBuiltin(movement.add_split_v, "num_split:i"),
    "SQRT": TfliteBuiltin(TRANSLATIONS["Sqrt"]),
    "SQUARE": TfliteBuiltin(arithmetic.add_square),
    "SQUARED_DIFFERENCE": TfliteBuiltin(arithmetic.add_squared_difference),
    "SQUEEZE": TfliteBuiltin(movement.add_squeeze, "squeeze_dims:[]"),
    "STRIDED_SLICE": TfliteBuiltin(_add_strided_slice, _MASKS),
    "SUB": TfliteBuiltin(TRANSLATIONS["Sub"], _ACTIVATION),
    "SUM": TfliteBuiltin(TRANSLATIONS["Sum"], "keep_dims:?"),
    "TANH": TfliteBuiltin(TRANSLATIONS["Tanh"]),
    "TILE": TfliteBuiltin(TRANSLATIONS["Tile"]),
    "TOPK_V2": TfliteBuiltin(_add_top_k),
    "TRANSPOSE": TfliteBuiltin(movement.add_transpose),
    "TRANSPOSE_CONV": TfliteBuiltin(_add_conv_transpose, f"{_STRIDES} {_ACTIVATION}"),
    "UNPACK": TfliteBuiltin(movement.add_unpack, "num:i axis:i"),
}
