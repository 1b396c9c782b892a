"""Convolution and pooling."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from besra.errors import require
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, translates
from besra.formats.protobuf_schema import EnumField, FieldValues, RestrictedField, Schema
from besra.graph import FLOAT, Composite, Pin
from besra.graph import operators as ops

T = TypeVar("T")

PER_AXIS: Schema = dict.fromkeys(["kernel_h", "kernel_w", "stride_h", "stride_w", "pad_h", "pad_w"], int)
CONVOLUTION: Schema = PER_AXIS | {
    "num_output": 0,
    "bias_term": True,
    "group": int,
    "kernel_size": [int],
    "stride": [int],
    "pad": [int],
    "dilation": [int],
    "axis": RestrictedField(1, allowed=(1,)),
}
POOLING: Schema = PER_AXIS | {
    "pool": RestrictedField(EnumField("MAX AVE STOCHASTIC", "MAX"), allowed=("MAX", "AVE")),
    "kernel_size": [int],
    "stride": [int],
    "pad": [int],
    "global_pooling": False,
    "round_mode": EnumField("CEIL FLOOR", "CEIL"),
    "ceil_mode": True,  # The forks' name for round_mode.
}


@translates("Convolution", convolution_param=CONVOLUTION)
def translate_convolution(layer: CaffeLayer, x: Blob, *rest: Blob) -> list[Blob]:
    return _apply_conv(layer, [x, *rest], ops.Conv, default_group=1)


@translates("DepthwiseConvolution", "ConvolutionDepthwise", "DepthwiseConv", convolution_param=CONVOLUTION)
def translate_depthwise(layer: CaffeLayer, x: Blob, *rest: Blob) -> list[Blob]:
    return _apply_conv(layer, [x, *rest], ops.Conv, default_group=x.channels or layer.param.num_output)


@translates("Deconvolution", convolution_param=CONVOLUTION)
def translate_deconvolution(layer: CaffeLayer, x: Blob, *rest: Blob) -> list[Blob]:
    return _apply_conv(layer, [x, *rest], ops.ConvTranspose, default_group=1)


def _apply_conv(
    layer: CaffeLayer, bottoms: list[Blob], op_class: type[ops.Conv | ops.ConvTranspose], default_group: int
) -> list[Blob]:
    """Apply the same filters to each bottom."""
    param, x = layer.param, bottoms[0]
    c_in, c_out = x.channels, param.num_output
    group = default_group if param.group is None else param.group
    require(x.rank == 4, f"only 2-D convolution is supported: the bottom must have 4 axes, got {x.rank}")
    layer.require_positive("num_output")
    require(
        group > 0 and c_out % group == 0 and (c_in or 0) % group == 0,
        f"group {group} must divide both num_output {c_out} and the bottom's {c_in or 'input'} channels",
    )
    filters = (c_out, c_in and c_in // group) if op_class is ops.Conv else (c_in, c_out // group)
    shape = (*filters, *_get_kernel_shape(param))
    weights = layer.take_weights(shape, (c_out,)) if param.bias_term else layer.take_weights(shape)
    op = op_class(
        group,
        strides=get_height_width(param, "stride", default=1),
        dilations=get_height_width(param, "dilation", default=1),
        pads=get_height_width(param, "pad", default=0) * 2,
    )
    return [bottom.apply(op, *weights, dims=(x.dims[0], c_out, None, None)) for bottom in bottoms]


@dataclass(frozen=True)
class SparsePool(Composite):
    """Pooling in ceil mode, with a stride larger than its kernel.

    Without padding, Caffe keeps a last window that starts outside the image, where ONNX drops it.
    """

    pool: ops.Pool
    matches_opencv: bool = False
    """OpenCV returns 0 for the maximum of an empty window, and checks each axis's padding separately."""

    def expand(self, add: Any, x: Pin) -> Pin:
        pool, y = self.pool, add(self.pool, x)
        fills = {}
        for axis in (0, 1):
            size, start = x.shape[2 + axis], y.shape[2 + axis] * pool.strides[axis]
            is_padded = pool.pads[axis] if self.matches_opencv else any(pool.pads)
            if is_padded or start - pool.strides[axis] + pool.kernel_shape[axis] >= size:
                continue
            if isinstance(pool, ops.MaxPool):
                fills[axis] = 0.0 if self.matches_opencv else float(np.finfo(FLOAT).min)
            else:  # The sum, 0, is divided by an area with an extent of size - start.
                fills[axis] = np.nan if start == size else 0.0
        for axis in sorted(fills, key=lambda axis: np.isnan(fills[axis])):  # NaN last, to fill the corner
            y = add(ops.Pad(), y, np.eye(8, dtype=np.int64)[6 + axis], np.float32(fills[axis]))
        return y


@translates("Pooling", pooling_param=POOLING)
def translate_pooling(layer: CaffeLayer, x: Blob) -> Blob:
    param = layer.param
    strides = get_height_width(param, "stride", default=1)
    pads = get_height_width(param, "pad", default=0) * 2
    if param.global_pooling:
        require(strides == (1, 1) and not any(pads), "global_pooling takes no stride or pad; remove them")
        require(
            not (param.kernel_size or param.kernel_h or param.kernel_w),
            "global_pooling takes no kernel size; remove one or the other",
        )
        reduction = ops.ReduceMax if param.pool == "MAX" else ops.ReduceMean
        return x.apply(reduction((2, 3), rank=4), dims=(*x.dims[:2], 1, 1))
    kernel = _get_kernel_shape(param)
    ceil = param.ceil_mode and param.round_mode == "CEIL"
    if param.pool == "MAX":
        op: ops.Pool = ops.MaxPool(kernel, ceil, strides=strides, pads=pads)
    else:
        op = ops.AveragePool(kernel, ceil, count_include_pad=True, strides=strides, pads=pads)
    is_sparse = ceil and (strides[0] > kernel[0] or strides[1] > kernel[1])
    return x.apply(SparsePool(op) if is_sparse else op, dims=(*x.dims[:2], None, None))


def _get_kernel_shape(param: FieldValues) -> tuple[int, int]:
    kernel = get_height_width(param, "kernel_size", default=0)
    require(min(kernel) > 0, f"kernel_size, or kernel_h and kernel_w, must be positive, got {kernel}")
    return kernel


def get_height_width(param: FieldValues, name: str, default: T) -> tuple[T, T]:
    """Return (height, width) from one or two values of field `name`, or from its _h and _w fields."""
    stem, values = name.removesuffix("_size"), getattr(param, name)
    height, width = (getattr(param, f"{stem}_{suffix}", None) for suffix in "hw")
    require(len(values) <= 2, f"{name} has {len(values)} values, but only 2-D windows are supported")
    if values:
        require(height is None and width is None, f"set {name}, or {stem}_h and {stem}_w, but not both")
        return values[0], values[-1]
    return default if height is None else height, default if width is None else width
