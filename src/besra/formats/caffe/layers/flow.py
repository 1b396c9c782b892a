"""The layers of FlowNet's fork, as OpenCV computes them."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, PendingOp, translates
from besra.formats.protobuf_schema import EnumField, RestrictedField
from besra.graph import FLOAT, Composite, Pin
from besra.graph import operators as ops
from besra.graph.operators.checks import MAX_LENGTH, require_nchw, require_shape

_MAX_CORRELATION_RADIUS = 32
"""Each displacement within the radius takes several layers."""

RESAMPLE = {
    "type": RestrictedField(EnumField("NEAREST LINEAR CUBIC AREA", "LINEAR", 1), allowed=("NEAREST",)),
    "antialias": True,  # applies only to the other types
    "factor": 1.0,
}
CORRELATION = {"pad": 0, "kernel_size": 0, "max_displacement": 0, "stride_1": 1, "stride_2": 1}
AUGMENTATION = {
    "augment_during_test": False,
    "recompute_mean": 1,
    "mean_per_pixel": RestrictedField(False, (False,)),
}


@translates("Resample", resample_param=RESAMPLE)
def translate_resample(layer: CaffeLayer, x: Blob, target: Blob | None = None) -> Blob:
    param, op = layer.param, ops.Resize("nearest", "asymmetric", "floor")
    require(param.type == "NEAREST", f"type must be NEAREST, got the default, {param.type}")
    require(param.factor == 1 if target else param.factor >= 1, f"factor {param.factor:g} is unsupported")
    operands = [None, PendingOp(ops.ShapeOf(2), [target])] if target else [np.full(2, param.factor, FLOAT)]
    return x.apply(op, *operands, dims=(*x.dims[:2], None, None))


@dataclass(frozen=True)
class ResizeAndConcat(Composite):
    """Concatenates channels at the largest height and width of the inputs, or at those of a reference."""

    has_reference: bool
    """Whether the last input only supplies the size."""

    def expand(self, add: Any, *inputs: Pin) -> Pin:
        for x in inputs:
            require_nchw(x.shape)
        parts, references = (inputs[:-1], inputs[-1:]) if self.has_reference else (inputs, inputs)
        size = np.max([x.shape[2:] for x in references], axis=0)
        return add(ops.Concat(1), *(add(ops.Resize("linear", "align_corners"), x, None, size) for x in parts))


@translates("Accum", accum_param={"have_reference": False})
def translate_accum(layer: CaffeLayer, first: Blob, second: Blob, *rest: Blob) -> Blob:
    op = ResizeAndConcat(layer.param.have_reference)
    return first.apply(op, second, *rest, dims=(first.dims[0], None, None, None))


class FlowWarp(Composite):
    """Samples each pixel at its (x, y) offset in `flow`. The result is zero outside the image."""

    def expand(self, add: Any, x: Pin, flow: Pin) -> Pin:
        require_nchw(x.shape)
        require_shape(flow.tensor, (x.shape[0], 2, *x.shape[2:]), "flow")
        size = np.array(x.shape[:1:-1], FLOAT)[:, None, None]
        positions = add(ops.Add(), flow, np.indices(x.shape[2:], FLOAT)[::-1].copy())
        grid = add(ops.Sub(), add(ops.Mul(), positions, 2 / np.maximum(size - 1, 1)), np.float32(1))
        y = add(ops.GridSample("linear", "border", True), x, add(ops.Transpose((0, 2, 3, 1)), grid))
        is_in_range = add(
            ops.And(), add(ops.GreaterOrEqual(), positions, np.float32(0)), add(ops.Less(), positions, size)
        )
        return add(ops.Mul(), y, add(ops.ReduceMin((1,)), add(ops.Cast(FLOAT), is_in_range)))


@translates("FlowWarp")
def translate_flow_warp(_: CaffeLayer, x: Blob, flow: Blob) -> Blob:
    return x.apply(FlowWarp(), flow)


@translates("Correlation", correlation_param=CORRELATION)
def translate_correlation(layer: CaffeLayer, a: Blob, b: Blob) -> Blob:
    """Each output channel is the mean product of a patch of `a` and a displaced patch of `b`."""
    param = layer.param
    layer.require_positive("kernel_size", "stride_1", "stride_2")
    radius = param.max_displacement // param.stride_2
    message = f"max_displacement / stride_2 must be from 0 to {_MAX_CORRELATION_RADIUS}, got {radius}"
    require(0 <= radius <= _MAX_CORRELATION_RADIUS, message)
    a, b = (x.apply(ops.Pad(), np.array([0, 0, param.pad, param.pad] * 2)) for x in (a, b))

    def crop_margin(x: Blob, displacement: tuple[int, ...]) -> Blob:
        starts = [offset + param.max_displacement for offset in displacement]
        ends = [offset - param.max_displacement or MAX_LENGTH for offset in displacement]
        return x.apply(ops.Slice(), *np.array([starts, ends, [2, 3]]))

    offsets, center = [index * param.stride_2 for index in range(-radius, radius + 1)], crop_margin(a, (0, 0))
    first, *rest = (
        center.apply(ops.Mul(), crop_margin(b, displacement)).apply(ops.ReduceMean((1,)))
        for displacement in product(offsets, offsets)
    )
    pool = ops.AveragePool((param.kernel_size,) * 2, strides=(param.stride_1,) * 2)
    return first.apply(ops.Concat(1), *rest).apply(pool, dims=(a.dims[0], len(offsets) ** 2, None, None))


@translates("DataAugmentation", augmentation_param=AUGMENTATION)
def translate_data_augmentation(layer: CaffeLayer, x: Blob) -> Blob:
    """Subtract each channel's mean. OpenCV recomputes it for every batch, and ignores the stored one."""
    layer.require_positive("recompute_mean")
    return x.apply(ops.Sub(), x.apply(ops.ReduceMean((0, 2, 3), rank=4)))
