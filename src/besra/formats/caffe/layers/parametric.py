"""Layers with learned parameters, other than convolutions."""

import numpy as np

from besra.errors import require
from besra.formats.caffe.layers.movement import flatten_axes, get_axis_range, reshape_axes
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, translates
from besra.graph import Array
from besra.graph import operators as ops
from besra.graph.operators.legacy import BatchStandardization

_NVIDIA_MIN_EPSILON = 1e-5
BATCH_NORM = {"eps": 1e-5, "use_global_stats": True, "scale_bias": False}


@translates(
    "InnerProduct", inner_product_param={"num_output": 0, "bias_term": True, "axis": 1, "transpose": False}
)
def translate_inner_product(layer: CaffeLayer, x: Blob) -> Blob:
    param = layer.param
    layer.require_positive("num_output")
    rows = flatten_axes(x, x.resolve_axis(param.axis), x.rank)
    in_size, out_size = rows.dims[-1], param.num_output
    shape = (in_size, out_size) if param.transpose else (out_size, in_size)
    weights, *bias = layer.take_weights(shape, (out_size,)) if param.bias_term else layer.take_weights(shape)
    matrix = weights if param.transpose else weights.T
    y = rows.apply(ops.MatMul(), matrix, dims=(*rows.dims[:-1], out_size))
    return y.apply(ops.Add(), *bias) if bias else y


@translates("BatchNorm", batch_norm_param=BATCH_NORM)
def translate_batch_norm(layer: CaffeLayer, x: Blob) -> Blob:
    if not layer.param.use_global_stats:
        has_affine = layer.param.scale_bias or layer.caffemodel.count_blobs(layer.name) == 5
        require(not has_affine, "scale_bias needs use_global_stats; use the deploy prototxt")
        return x.apply(BatchStandardization(layer.param.eps))
    # In NVIDIA's fork, a scale_filler or bias_filler implies scale_bias, which adds two blobs.
    if layer.param.scale_bias or layer.caffemodel.count_blobs(layer.name) == 5:
        shape = (x.channels,)
        mean, variance, _unused, gain, shift = layer.take_weights(shape, shape, (), shape, shape)
        op = ops.BatchNormalization(max(layer.param.eps, _NVIDIA_MIN_EPSILON))
        return x.apply(op, gain, shift, mean, variance)
    # Caffe stores running sums, and the total weight by which to divide them.
    mean, variance, total = layer.take_weights((x.channels,), (x.channels,), ())
    factor = 1 / total if total else total
    op = ops.BatchNormalization(layer.param.eps)
    return x.apply(op, np.ones_like(mean), np.zeros_like(mean), mean * factor, variance * factor)


@translates("Scale", scale_param={"axis": 1, "num_axes": 1, "bias_term": False})
def translate_scale(layer: CaffeLayer, x: Blob, factor: Blob | None = None) -> Blob:
    factors, *bias = _get_operands(layer, x, factor, count=1 + layer.param.bias_term)
    y = x.apply(ops.Mul(), factors)
    return y.apply(ops.Add(), *bias) if bias else y


@translates("Bias", bias_param={"axis": 1, "num_axes": 1})
def translate_bias(layer: CaffeLayer, x: Blob, term: Blob | None = None) -> Blob:
    return x.apply(ops.Add(), *_get_operands(layer, x, term, count=1))


def _get_operands(layer: CaffeLayer, x: Blob, second: Blob | None, count: int) -> list[Blob | Array]:
    """Return the `second` bottom, if any, then learned blobs, all broadcast to `x` starting at `axis`."""
    rank = second.rank if second else layer.param.num_axes
    start, end = get_axis_range(x, layer.param.axis, rank) if rank else (x.rank, x.rank)
    ones = (1,) * (x.rank - end)
    weights = layer.take_weights(*[x.dims[start:end]] * (count - bool(second)))
    learned: list[Blob | Array] = [array.reshape(array.shape + ones) for array in weights]
    if not second:
        return learned
    return [reshape_axes(second, rank, rank, ones) if ones else second, *learned]


@translates("PReLU", prelu_param={"channel_shared": False})
def translate_prelu(layer: CaffeLayer, x: Blob) -> Blob:
    return x.apply(ops.PRelu(), _take_channel_weights(layer, x))


@translates("Normalize", norm_param={"across_spatial": True, "channel_shared": True, "eps": 1e-10})
def translate_normalize(layer: CaffeLayer, x: Blob) -> Blob:
    axes = tuple(range(1, x.rank)) if layer.param.across_spatial else (1,)
    squares = x.apply(ops.Mul(), x).apply(ops.ReduceSum(axes))
    norm = squares.apply(ops.Add(), np.float32(layer.param.eps)).apply(ops.Sqrt())
    return x.apply(ops.Div(), norm).apply(ops.Mul(), _take_channel_weights(layer, x))


def _take_channel_weights(layer: CaffeLayer, x: Blob) -> Array:
    if layer.param.channel_shared:
        return layer.take_weights(())[0]
    return layer.take_weights((x.channels,))[0].reshape(-1, *[1] * (x.rank - 2))
