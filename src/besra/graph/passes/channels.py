"""Rules for chains of reshapes, transposes and slices.

Exporters emit many different patterns for a channel shuffle or a space-to-depth. Instead of matching each,
these rules evaluate the chain on an array of indices, and inspect the resulting permutation.
"""

from dataclasses import replace

import numpy as np

from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv
from besra.graph.rewrite import Replacement, Rewriter, decline_unless

# Tracing allocates about 12 bytes per element, before the memory planner can apply its limit.
_MAX_TRACED_ELEMENTS = 2**26


def canonicalize_channel_gather(graph: Rewriter, layer: Layer) -> Replacement:
    """chain(x) = x[:, channels], for a chain through other ranks that only selects and permutes channels."""
    if not _is_static_movement(layer) or len(layer.outputs) > 1:
        return None
    x, y = layer.inputs[0], layer.outputs[0]
    if len(x.shape) == 4 or len(y.shape) != 4:
        return None
    while len(x.shape) != 4 and _is_static_movement(x.layer):
        x = x.layer.inputs[0]
    if len(x.shape) != 4 or (x.shape[0], *x.shape[2:]) != (y.shape[0], *y.shape[2:]) or not y.tensor.size:
        return None
    indices, moved = trace_indices(graph, x, y)
    channels = np.unravel_index(moved[0, :, 0, 0], x.shape)[1]
    decline_unless(np.array_equal(moved, indices[:, channels]), "the chain also permutes pixels or images")
    return graph.add(ops.Gather(axis=1), x, channels, name=layer.name)


def fold_space_to_depth(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(space_to_depth(x, 2)) = conv(x), with twice the kernel size, strides and pads."""
    if not isinstance(fused := layer.op, FusedConv):
        return None
    stacked, weights, bias = layer.inputs
    batch, depth, height, width = stacked.shape
    parts = stacked.layer.inputs if isinstance(stacked.op, ops.Concat) else [stacked]
    x, *other_sources = set(map(find_movement_source, parts))
    if other_sources or x.shape != (batch, depth / 4, 2 * height, 2 * width):
        return None
    is_dense = fused.conv.group == 1 and fused.conv.dilations == (1, 1)
    decline_unless(is_dense, "the convolution is grouped or dilated")
    indices, moved = trace_indices(graph, x, stacked)
    _, channel, row, column = np.unravel_index(moved[0, :, 0, 0], x.shape)
    output_channels, _, rows, columns = weights.shape
    folded = np.zeros((output_channels, x.shape[1], 2 * rows, 2 * columns), FLOAT)
    for index, (c, i, j) in enumerate(zip(channel, row, column, strict=True)):
        is_phase = max(i, j) <= 1 and np.array_equal(moved[:, index], indices[:, c, i::2, j::2])
        decline_unless(is_phase, "the permutation is not a 2x2 space-to-depth")
        folded[:, c, i::2, j::2] += np.asarray(weights.value)[:, index]
    sy, sx = fused.conv.strides
    top, left, bottom, right = fused.conv.pads
    conv = ops.Conv(strides=(2 * sy, 2 * sx), pads=(2 * top, 2 * left, 2 * bottom, 2 * right))
    return graph.add(replace(fused, conv=conv), x, folded, bias, name=layer.name)


def _is_static_movement(layer: Layer) -> bool:
    """Return whether `layer` only moves the elements of its first input, independently of the data."""
    return (
        isinstance(layer.op, ops.Movement)
        and not isinstance(layer.op, ops.Concat)
        and all(pin.value is not None for pin in layer.inputs[1:])
    )


def find_movement_source(pin: Pin) -> Pin:
    """Return the start of the chain of movements that ends at `pin`."""
    while _is_static_movement(pin.layer):
        pin = pin.layer.inputs[0]
    return pin


def trace_indices(graph: Graph, x: Pin, y: Pin) -> tuple[Array, Array]:
    """Return the flat indices of `x`, and the value of `y` when they are substituted for `x`."""
    decline_unless(max(x.tensor.size, y.tensor.size) <= _MAX_TRACED_ELEMENTS, "too many elements to trace")
    indices = np.arange(x.tensor.size, dtype=np.int32).reshape(x.shape)
    return indices, graph.evaluate({x: indices}, [y])[0]
