"""Rules that decompose uncommon operators into common ones, so that they need no kernels."""

import math
from collections.abc import Collection

import numpy as np

from besra.graph import FLOAT, Composite, Operator
from besra.graph import operators as ops
from besra.graph.graph import Graph, Layer, expand_composite
from besra.graph.rewrite import Replacement, Rewriter, decline_unless, rewrite_graph

# Above these limits, the expansion's weights would be almost all zeros, so the NumPy reference runs instead.
_MAX_LRN_CHANNELS = 4096
_MAX_WEIGHT_GROWTH = 64


def expand_composites(graph: Graph, keep: Collection[type[Operator]]) -> Graph:
    """Replace each composite operator with its expansion, unless it is an instance of a type in `keep`."""

    def expand_layer(graph: Rewriter, layer: Layer) -> Replacement:
        if not isinstance(op := layer.op, Composite):
            return None
        decline_unless(not isinstance(op, tuple(keep)), "the operator's type is in keep")
        return expand_composite(graph, op, layer.slots, layer.name)

    return rewrite_graph(graph, expand_layer)


def remove_identity(graph: Rewriter, layer: Layer) -> Replacement:
    """identity(x) = cast(x, x.dtype) = concat(x) = pad(x, 0) = resize(x, x.shape) = x"""
    x = layer.inputs[0]
    match layer.op, [pin and pin.value for pin in layer.slots[1:]]:
        case ops.Cast(dtype), _:
            is_identity = x.tensor.dtype == dtype
        case ops.Pad(), [pads, *_]:
            is_identity = not np.any(pads)
        case ops.Resize(_, coordinate_mode), [None, _]:  # with sizes, so the scales are exact
            is_identity = layer.tensors[0].shape == x.shape and coordinate_mode != "tf_half_pixel_for_nn"
        case op, others:
            is_identity = isinstance(op, ops.Identity | ops.Concat) and not others
    return x if is_identity else None


def expand_lrn(graph: Rewriter, layer: Layer) -> Replacement:
    """lrn(x) = x * conv(x * x) ** -beta, where the pointwise convolution's weights are a band matrix."""
    if not isinstance(op := layer.op, ops.LRN):
        return None
    (x,), add = layer.inputs, graph.make_adder(layer.name)
    decline_unless(x.shape[1] <= _MAX_LRN_CHANNELS, "too many channels for a band matrix")
    channels = np.arange(x.shape[1])
    distance = channels - channels[:, None]
    band = (distance >= -((op.size - 1) // 2)) & (distance <= op.size // 2)
    weights = (band * op.alpha / op.size).astype(FLOAT)
    bias = np.full(len(band), op.bias, FLOAT)
    sums = add(ops.Conv(), add(ops.Mul(), x, x), weights[..., None, None], bias)
    return add(ops.Mul(), x, add(ops.Pow(), sums, np.float32(-op.beta)))


def expand_conv_transpose(graph: Rewriter, layer: Layer) -> Replacement:
    """y[s * i + r] = sum over j of x[i - j] * w[s * j + r]: a sub-pixel convolution, with phases r."""
    if not isinstance(op := layer.op, ops.ConvTranspose):
        return None
    x, weights, *bias = layer.inputs
    decline_unless(all(pin.value is not None for pin in layer.inputs[1:]), "weights or bias are not constant")
    geometry, add = op.resolve_geometry(x.shape, weights.shape[2:]), graph.make_adder(layer.name)
    sy, sx = op.strides
    dy, dx = op.dilations
    top, left, _, _ = geometry.pads
    input_channels, group_outputs, height, width = weights.shape
    ty, tx = math.ceil(((height - 1) * dy + 1) / sy), math.ceil(((width - 1) * dx + 1) / sx)
    decline_unless(ty * sy * tx * sx <= _MAX_WEIGHT_GROWTH * height * width, "the weights are too sparse")

    dilated = np.zeros((input_channels, group_outputs, ty * sy, tx * sx), FLOAT)
    dilated[..., : height * dy : dy, : width * dx : dx] = weights.value
    phases = dilated.reshape(op.group, -1, group_outputs, ty, sy, tx, sx)[:, :, :, ::-1, :, ::-1]
    phases = phases.transpose(0, 2, 4, 6, 1, 3, 5).reshape(-1, input_channels // op.group, ty, tx)
    biases = [np.repeat(np.asarray(pin.value), sy * sx) for pin in bias]
    is_depth_to_space = sy == sx and op.group == 1
    if is_depth_to_space:  # with each phase's channels together, it moves whole vectors
        order = np.arange(len(phases)).reshape(-1, sy * sx).T.ravel()
        phases, biases = phases[order], [x[order] for x in biases]

    bottom, right = top + geometry.output[0], left + geometry.output[1]
    end_pads = max(0, math.ceil(bottom / sy) - x.shape[2]), max(0, math.ceil(right / sx) - x.shape[3])
    y = add(ops.Conv(op.group, pads=(ty - 1, tx - 1, *end_pads)), x, phases, *biases)
    batch, _, rows, columns = y.shape
    if is_depth_to_space:
        y = add(ops.DepthToSpace(sy), y)
    else:
        y = add(ops.Reshape(), y, np.array([batch, -1, sy, sx, rows, columns]))
        y = add(ops.Transpose((0, 1, 4, 2, 5, 3)), y)
        y = add(ops.Reshape(), y, np.array([batch, -1, rows * sy, columns * sx]))
    return add(ops.Slice(), y, *np.array([[top, left], [bottom, right], [2, 3]]))


def expand_tile(graph: Rewriter, layer: Layer) -> Replacement:
    """tile(x) = reshape(expand(unsqueeze(x))), which broadcasts along a new axis before each axis of x."""
    if not isinstance(layer.op, ops.Tile):
        return None
    decline_unless(layer.tensors[0].size, "the output is empty")
    (x, repeats), add = layer.inputs, graph.make_adder(layer.name)
    unsqueezed = add(ops.Unsqueeze(), x, np.arange(len(x.shape)) * 2)
    tiled = add(ops.Expand(), unsqueezed, np.column_stack([np.asarray(repeats.value), x.shape]).ravel())
    return add(ops.Reshape(), tiled, np.array(layer.tensors[0].shape))


def expand_arg_min_max(graph: Rewriter, layer: Layer) -> Replacement:
    """argmax(x) = top_k(x, 1).indices, and likewise for argmin."""
    if not isinstance(op := layer.op, ops.ArgMax | ops.ArgMin):
        return None
    (x,), add = layer.inputs, graph.make_adder(layer.name)
    length = x.shape[op.axis]
    if op.select_last_index:  # TopK selects the first of equal elements
        x = add(ops.Slice(), x, *np.array([[-1], [-length - 1], [op.axis], [-1]]))
    _, index = add(ops.TopK(op.axis, isinstance(op, ops.ArgMax)), x, np.array([1])).layer.outputs
    if op.select_last_index:
        index = add(ops.Sub(), np.int64(length - 1), index)
    return index if op.keepdims else add(ops.Squeeze(), index, np.array([op.axis]))
