"""Layers that change a feature map's spatial size. All but Crop come from forks."""

import numpy as np

from besra.errors import require
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, PendingOp, translates
from besra.formats.protobuf_schema import RestrictedField
from besra.graph import operators as ops
from besra.graph.operators.checks import MAX_LENGTH
from besra.graph.operators.darknet import Reorg
from besra.graph.operators.regions import Crop

INTERP = {"height": 0, "width": 0, "zoom_factor": int, "shrink_factor": int, "pad_beg": 0, "pad_end": 0}


@translates("Crop", crop_param={"axis": 2, "offset": [int]})
def translate_crop(layer: CaffeLayer, x: Blob, target: Blob) -> Blob:
    axis = x.resolve_axis(layer.param.axis)
    return x.apply(Crop(axis, layer.param.offset or (0,)), target, dims=(*x.dims[:axis], *target.dims[axis:]))


@translates("Interp", interp_param=INTERP)
def translate_interp(layer: CaffeLayer, x: Blob, target: Blob | None = None) -> Blob:
    """Translate DeepLab's and PSPNet's bilinear resize, with aligned corners."""
    param = layer.param
    factors = [param.shrink_factor, param.zoom_factor]
    pads = param.pad_beg, param.pad_end
    require(max(pads) <= 0, f"pad_beg and pad_end crop, so they must not be positive, got {pads}")
    if any(pads):
        bounds = np.array([[-param.pad_beg] * 2, [param.pad_end or MAX_LENGTH] * 2, [2, 3]])
        x = x.apply(ops.Slice(), *bounds)
    size: PendingOp | np.ndarray
    if target:
        size = PendingOp(ops.ShapeOf(2), [target])
    elif factors != [None, None]:
        shrink, zoom = (1 if factor is None else factor for factor in factors)
        require(min(shrink, zoom) > 0, f"shrink_factor {shrink} and zoom_factor {zoom} must be positive")
        # The factors scale the intervals between pixels: (size - 1) / shrink * zoom + 1.
        size = PendingOp(ops.ShapeOf(2), [x])
        for op, number in [(ops.Sub(), 1), (ops.Div(), shrink), (ops.Mul(), zoom), (ops.Add(), 1)]:
            size = PendingOp(op, [size, np.int64(number)])
    else:
        size = np.array([param.height, param.width])
        require(size.min() > 0, "set zoom_factor, shrink_factor, or a positive height and width")
    return x.apply(ops.Resize("linear", "align_corners"), None, size, dims=(*x.dims[:2], None, None))


@translates("Upsample", upsample_param={"scale": 0.0})
def translate_upsample(layer: CaffeLayer, x: Blob) -> Blob:
    """Translate the YOLO forks' layer. They disagree on the default scale, so it must be set."""
    layer.require_positive("scale")
    op = ops.Resize("nearest", "asymmetric", "floor")
    scales = np.full(2, layer.param.scale, np.float32)
    return x.apply(op, scales, dims=(*x.dims[:2], None, None))


@translates("Reorg", reorg_param={"stride": 0, "reverse": RestrictedField(False, allowed=(False,))})
def translate_reorg(layer: CaffeLayer, x: Blob) -> Blob:
    stride = layer.param.stride
    layer.require_positive("stride")
    return x.apply(Reorg(stride), dims=(x.dims[0], x.channels and x.channels * stride**2, None, None))
