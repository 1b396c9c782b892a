"""Convolution, pooling and resizing, all of which run in NCHW."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.tf_operators.translation import TRANSLATIONS, TfBuilder, TfTensor, translates
from besra.graph import FLOAT, Composite, Pin
from besra.graph import operators as ops
from besra.graph.graph import check_constant_size
from besra.graph.operators.checks import get_int_list, require_choice, require_shape
from besra.graph.operators.windows import Pair

_ONES = (1, 1, 1, 1)


@dataclass(frozen=True)
class ConvTransposeTo(Composite):
    """The gradient of convolution `forward` with respect to its input, which has the NHWC `shape`."""

    forward: ops.Conv

    def expand(self, add: Any, x: Pin, shape: Pin, weights: Pin, bias: Pin | None = None) -> Pin:
        size = _get_hw(get_int_list(shape.tensor, "output shape"), "output shape")
        kernel, strides, _, pads, source = self.forward.resolve_geometry((1, 1, *size), weights.shape[2:])
        require(source == x.shape[2:], f"output size {size} is inconsistent with input {list(x.shape)}")
        extent = (np.array(source) - 1) * strides + kernel - pads[:2] - pads[2:]
        op = ops.ConvTranspose(strides=strides, pads=pads, output_padding=tuple((size - extent).tolist()))
        return add(op, x, weights, *([bias] if bias else []))


@dataclass(frozen=True)
class MaxUnpool(Composite):
    """The gradient of `pool`: adds each value of `y` at the first maximum of its window in `x`."""

    pool: ops.MaxPool

    def expand(self, add: Any, x: Pin, maxima: Pin, y: Pin) -> Pin:
        kernel, strides, _, pads, source = self.pool.resolve_geometry(x.shape, self.pool.kernel_shape)
        channels, tap_count = x.shape[1], math.prod(kernel)
        require_shape(y.tensor, (*x.shape[:2], *source), "gradient")
        check_constant_size((channels, tap_count, tap_count), 0)
        padded = add(ops.Pad(), x, np.array([0, 0, *pads[:2], 0, 0, *pads[2:]]), np.float32(-np.inf))
        taps, spans = [], (np.array(source) - 1) * strides + 1
        for offset in np.ndindex(kernel):
            values = add(ops.Slice(), padded, *np.array([offset, offset + spans, (2, 3), strides]))
            routed = add(ops.Where(), add(ops.Equal(), values, maxima), y, np.float32(0))
            taps.append(add(ops.Unsqueeze(), routed, np.array([2])))
            y = add(ops.Sub(), y, routed)  # a later tie gets nothing
        stacked = add(ops.Reshape(), add(ops.Concat(2), *taps), np.array([0, -1, *source]))
        one_hot = np.tile(np.eye(tap_count, dtype=FLOAT), (channels, 1)).reshape(-1, 1, *kernel)
        remainder = tuple((x.shape[2:] - (spans - 1 + kernel - pads[:2] - pads[2:])).tolist())
        op = ops.ConvTranspose(channels, strides=strides, pads=pads, output_padding=remainder)
        return add(op, stacked, one_hot)


@dataclass(frozen=True)
class ResizeTo(Composite):
    """Resizes to a constant size, or expands to an identity if the input already has that size."""

    resize: ops.Resize

    def expand(self, add: Any, x: Pin, size: Pin) -> Pin:
        shape = (*x.shape[:2], *get_int_list(size.tensor, "size"))
        return add(ops.Identity(), x) if shape == x.shape else add(self.resize, x, None, np.array(shape))


def _get_hw(values: Sequence[int], name: str) -> Pair:
    require(len(values) == 4, f"{name} must have 4 values, got {list(values)}")
    return values[1], values[2]


def _check_hw(values: Sequence[int], name: str) -> Pair:
    pair = _get_hw(values, name)
    require(values[0] == values[3] == 1, f"{name} {list(values)} must be 1 for the batch and channels")
    return pair


def get_window_options(strides: Pair, padding: str, explicit: Sequence[int] = ()) -> dict[str, Any]:
    """Return the keywords of a `Window` operator. SAME puts an odd padding pixel at the end."""
    require_choice("padding", padding, ("SAME", "VALID", "EXPLICIT"))
    if padding == "EXPLICIT":
        pads = _get_hw(explicit[::2], "paddings before") + _get_hw(explicit[1::2], "paddings after")
        return {"strides": strides, "pads": pads}
    return {"strides": strides, "auto_pad": "SAME_UPPER" if padding == "SAME" else "NOTSET"}


def add_conv2d(
    builder: TfBuilder, op: ops.Conv, x: TfTensor, weights: Pin, bias: TfTensor | None
) -> TfTensor:
    """Add a convolution with OIHW `weights`, dilated by any deferred SpaceToBatchND."""
    if x.block_shape != (1, 1):
        is_default = op == ops.Conv(op.group)
        require(is_default, "padding must be VALID, and strides and dilations 1, after SpaceToBatchND")
        op = replace(op, dilations=(x.block_shape[0], x.block_shape[1]))
    source = x.pin if x.is_nchw else builder.to_nchw(x)
    return replace(x, pin=builder.add(op, source, weights, *([bias.pin] if bias else [])), is_nchw=True)


def _add_conv(
    depthwise: bool,
    builder: TfBuilder,
    x: TfTensor,
    weights: TfTensor,
    bias: TfTensor | None = None,
    *,
    strides: Sequence[int],
    padding: str,
    dilations: Sequence[int] = _ONES,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    loc_pred_transposed: bool = False,
) -> TfTensor:
    """`weights` is HWIO. With `depthwise`, its last axis is the channel multiplier."""
    kernel = weights.get_constant("weights")
    require(kernel.ndim == 4 and kernel.size, f"weights must be non-empty and 4-D, got {list(kernel.shape)}")
    group = kernel.shape[2] if depthwise else 1
    kernel = kernel.reshape(*kernel.shape[:2], kernel.shape[2] // group, -1).transpose(3, 2, 0, 1)
    pin = builder.add_constant(np.ascontiguousarray(kernel)).pin
    if loc_pred_transposed:  # OpenCV's extension, which swaps (y, x) offsets to (x, y)
        swapped = np.arange(len(kernel)) ^ 1
        pin = builder.add_aux(ops.Gather(), pin, swapped)
        bias = bias and TfTensor(builder.add_aux(ops.Gather(), bias.pin, swapped))
    options = get_window_options(_check_hw(strides, "strides"), padding, explicit_paddings)
    op = ops.Conv(group, dilations=_check_hw(dilations, "dilations"), **options)
    return add_conv2d(builder, op, x, pin, bias)


def _add_pool(
    op_class: type[ops.Pool],
    builder: TfBuilder,
    x: TfTensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> TfTensor:
    options = get_window_options(_check_hw(strides, "strides"), padding, explicit_paddings)
    return builder.add_nchw(op_class(_check_hw(ksize, "ksize"), **options), x)


def _add_resize(
    mode: str,
    builder: TfBuilder,
    x: TfTensor,
    size: TfTensor,
    factor_x: TfTensor | None = None,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> TfTensor:
    """In OpenCV's pbtxt files, two scale factors may replace the size."""
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    op = ops.Resize(mode, coordinates, "floor" if coordinates == "asymmetric" else "round_prefer_ceil")
    if factor_x:
        factors = [factor.get_constant("factors") for factor in (size, factor_x)]
        require(all(factor.size for factor in factors), "a scale factor is empty; export the model again")
        scales = np.array([1, 1, *(factor.flat[0] for factor in factors)], FLOAT)
        return builder.add_nchw(op, x, scales)
    return builder.add_nchw(ResizeTo(op), x, size.pin)


TRANSLATIONS.update(
    Conv2D=partial(_add_conv, False),
    DepthwiseConv2dNative=partial(_add_conv, True),
    MaxPool=partial(_add_pool, ops.MaxPool),
    AvgPool=partial(_add_pool, ops.AveragePool),
    ResizeBilinear=partial(_add_resize, "linear"),
    ResizeNearestNeighbor=partial(_add_resize, "nearest"),
)


@translates("Conv2DBackpropInput")
def add_conv_transpose(
    builder: TfBuilder,
    shape: TfTensor,
    weights: TfTensor,
    x: TfTensor,
    bias: TfTensor | None = None,
    *,
    strides: Sequence[int],
    padding: str,
    dilations: Sequence[int] = _ONES,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> TfTensor:
    """`weights` is HWOI."""
    require(tuple(dilations) == _ONES, f"dilations must all be 1, got {list(dilations)}")
    options = get_window_options(_check_hw(strides, "strides"), padding, explicit_paddings)
    kernel = builder.add_aux(ops.Transpose((3, 2, 0, 1)), builder.to_nhwc(weights))
    op = ConvTransposeTo(ops.Conv(**options))
    return builder.add_nchw(op, x, shape.pin, kernel, bias.pin if bias else None)


@translates("MaxPoolGrad")
def add_max_unpool(
    builder: TfBuilder,
    x: TfTensor,
    maxima: TfTensor,
    y: TfTensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> TfTensor:
    options = get_window_options(_check_hw(strides, "strides"), padding, explicit_paddings)
    op = MaxUnpool(ops.MaxPool(_check_hw(ksize, "ksize"), **options))
    return builder.add_nchw(op, x, builder.to_nchw(maxima), builder.to_nchw(y))


@translates("SpaceToBatchND")
def add_space_to_batch(builder: TfBuilder, x: TfTensor, blocks: TfTensor, paddings: TfTensor) -> TfTensor:
    """TensorFlow 1 writes a dilated convolution as SpaceToBatchND, convolution and BatchToSpaceND."""
    block_shape = tuple(blocks.get_ints("block_shape"))
    require(len(block_shape) == 2, f"block_shape must have 2 values, got {list(block_shape)}")
    padded = builder.add(ops.Pad(), builder.to_nchw(x), _convert_pads(builder, paddings))
    return TfTensor(padded, is_nchw=True, block_shape=block_shape)


@translates("BatchToSpaceND")
def add_batch_to_space(
    builder: TfBuilder, x: TfTensor, blocks: TfTensor | None = None, crops: TfTensor | None = None
) -> TfTensor:
    """OpenCV's pbtxt files may omit the block shape and the crops."""
    matches = x.is_nchw and (blocks is None or tuple(blocks.get_ints("block_shape")) == x.block_shape)
    require(matches, "no earlier SpaceToBatchND has the same block_shape; export the model again")
    if crops is None or (crops.is_constant and not any(crops.get_ints("crops"))):
        return TfTensor(builder.add(ops.Identity(), x.pin), is_nchw=True)
    pads = builder.add_aux(ops.Neg(), _convert_pads(builder, crops))
    return TfTensor(builder.add(ops.Pad(), x.pin, pads), is_nchw=True)


def _convert_pads(builder: TfBuilder, pairs: TfTensor) -> Pin:
    """Convert [[top, bottom], [left, right]] to the NCHW pads that `Pad` takes."""
    columns = builder.add_aux(ops.Transpose((1, 0)), builder.to_int64(pairs))
    padded = builder.add_aux(ops.Pad(), columns, np.array([0, 2, 0, 0]))
    return builder.add_aux(ops.Reshape(), padded, np.array([-1]))
