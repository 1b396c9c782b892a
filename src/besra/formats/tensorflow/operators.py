"""Operators without a TFLite counterpart: constants, quantized weights, and OpenCV's extensions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.tf_operators.arithmetic import add_binary
from besra.formats.tf_operators.movement import add_mirror_pad
from besra.formats.tf_operators.translation import TRANSLATIONS, TfBuilder, TfTensor, translates
from besra.graph import FLOAT, Array
from besra.graph import operators as ops
from besra.graph.graph import MAX_PINS

_INT64 = np.dtype(np.int64)


@translates("Const")
def add_constant(builder: TfBuilder, *, value: Array, dtype: Any = None) -> TfTensor:
    return builder.add_constant(value)


@translates("Placeholder")
def add_placeholder(
    builder: TfBuilder,
    *,
    dtype: np.dtype[Any] = FLOAT,
    shape: tuple[int | None, ...] = (),
    data_format: str = "NHWC",
) -> TfTensor:
    return builder.add_input(shape or None, dtype)


@translates("PlaceholderWithDefault")
def forward_default(builder: TfBuilder, x: TfTensor, *, dtype: Any = None, shape: Any = None) -> TfTensor:
    return x


@translates("IdentityN")
def forward_inputs(builder: TfBuilder, *inputs: TfTensor) -> list[TfTensor]:
    """Keras inserts an IdentityN wherever it has a custom gradient, as after swish."""
    return list(inputs)


@translates("ClipByValue")
def add_clip_by_value(builder: TfBuilder, x: TfTensor, low: TfTensor, high: TfTensor) -> TfTensor:
    capped = add_binary(ops.Min(), builder.with_name(f"{builder.name}:Min"), x, high)
    return add_binary(ops.Max(), builder, capped, low)


def _add_arg_extreme(
    op_class: type[ops.ArgExtreme],
    builder: TfBuilder,
    x: TfTensor,
    axis: TfTensor,
    *,
    output_type: np.dtype[Any] = _INT64,
) -> TfTensor:
    indices = builder.add_aux(op_class(axis.get_int("axis"), keepdims=False), builder.to_nhwc(x))
    return TfTensor(builder.add(ops.Cast(output_type), indices))


translates("ArgMax")(partial(_add_arg_extreme, ops.ArgMax))
translates("ArgMin")(partial(_add_arg_extreme, ops.ArgMin))


@translates("FusedResizeAndPadConv2D")
def add_resize_pad_conv(
    builder: TfBuilder,
    x: TfTensor,
    size: TfTensor,
    paddings: TfTensor,
    weights: TfTensor,
    bias: TfTensor | None = None,
    *,
    mode: str,
    strides: Sequence[int],
    padding: str,
    resize_align_corners: bool = False,
) -> TfTensor:
    """TensorFlow's optimize_for_inference writes this in place of a convolution after a resize."""
    aux = builder.with_name(f"{builder.name}:input")
    (x,) = aux.run_translator(
        TRANSLATIONS["ResizeBilinear"], [x, size], {"align_corners": resize_align_corners}
    )
    if any(paddings.get_ints("paddings")):
        x = add_mirror_pad(aux, x, paddings, mode=mode)
    (y,) = builder.run_translator(
        TRANSLATIONS["Conv2D"], [x, weights, bias], {"strides": strides, "padding": padding}
    )
    return y


@translates("Dequantize")
def add_dequantize(
    builder: TfBuilder,
    x: TfTensor,
    low: TfTensor,
    high: TfTensor,
    *,
    mode: str = "MIN_COMBINED",
    axis: int = -1,
    narrow_range: bool = False,  # applies only to mode SCALED
    dtype: np.dtype[Any] = FLOAT,
) -> TfTensor:
    """The 256 codes span [`low`, `high`]. MIN_FIRST shifts them so that zero is exactly representable."""
    codes = x.get_constant("input")
    is_supported = mode in ("MIN_FIRST", "MIN_COMBINED") and axis == -1 and codes.dtype == np.uint8
    require(is_supported, "only uint8 with one range, in the modes MIN_FIRST and MIN_COMBINED, is supported")
    bounds = [bound.get_constant("range") for bound in (low, high)]
    require(all(bound.size for bound in bounds), "min_range or max_range is empty; export the model again")
    minimum, maximum = (float(bound.flat[0]) for bound in bounds)
    scale = (maximum - minimum) / 255
    if mode == "MIN_FIRST" and scale:
        minimum = np.rint(minimum / scale) * scale
    return builder.add_constant((codes * scale + minimum).astype(dtype))


@translates("PriorBox")
def add_prior_box(
    builder: TfBuilder,
    feature: TfTensor,
    image: TfTensor,
    *,
    min_size: Any = (),
    max_size: Any = (),
    aspect_ratio: Any = (),
    width: Any = (),
    height: Any = (),
    variance: Any = 0.1,
    offset_w: Any = (),
    offset_h: Any = (),
    offset: float = 0.5,
    step: float | None = None,
    step_w: float | None = None,
    step_h: float | None = None,
    flip: bool = True,
    clip: bool = True,
    normalized_bbox: bool = True,
) -> TfTensor:
    op = ops.PriorBox(
        min_size=_to_floats(min_size),
        max_size=_to_floats(max_size),
        aspect_ratio=_to_floats(aspect_ratio),
        width=_to_floats(width),
        height=_to_floats(height),
        variance=_to_floats(variance),
        offset_w=_to_floats(offset_w),
        offset_h=_to_floats(offset_h),
        offset=offset,
        step_w=step_w or step or None,
        step_h=step_h or step or None,
        flip=flip,
        clip=clip,
        normalized_bbox=normalized_bbox,
    )
    return TfTensor(builder.add(op, builder.to_nchw(feature), builder.to_nchw(image)))


def _to_floats(values: Any) -> tuple[float, ...]:
    """Convert a number, a list or a tensor."""
    numbers = np.ravel(values)
    require(numbers.dtype.kind in "fiu" and numbers.size <= MAX_PINS, "sizes must be short lists of numbers")
    return tuple(map(float, numbers))


@translates("DetectionOutput")
def add_detection_output(
    builder: TfBuilder,
    loc: TfTensor,
    conf: TfTensor,
    priors: TfTensor,
    image: TfTensor | None = None,
    *,
    num_classes: int,
    share_location: bool,
    background_label_id: int,
    nms_threshold: float,
    keep_top_k: int,
    code_type: str = "CORNER",
    top_k: int = -1,
    confidence_threshold: float = 0.0,
    normalized_bbox: bool = True,
    variance_encoded_in_target: bool = False,
    loc_pred_transposed: bool = False,
    clip: bool = False,
    group_by_classes: bool = False,
) -> TfTensor:
    op = ops.DetectionOutput(
        num_classes=num_classes,
        share_location=share_location,
        background_label_id=background_label_id,
        nms_threshold=nms_threshold,
        keep_top_k=keep_top_k,
        code_type=code_type,
        top_k=top_k,
        confidence_threshold=confidence_threshold,
        normalized_bbox=normalized_bbox,
        variance_encoded_in_target=variance_encoded_in_target,
        loc_pred_transposed=loc_pred_transposed,
        clip=clip,
        group_by_classes=group_by_classes,
    )
    inputs = [builder.to_nhwc(x) for x in (loc, conf, priors)]
    if image:
        inputs.append(builder.to_nchw(image))
    return TfTensor(builder.add(op, *inputs))
