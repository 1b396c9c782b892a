"""Removes the channels that weight decay or pruning has left without an effect."""

from dataclasses import replace

import numpy as np

from besra.graph import Array, Layer
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv
from besra.graph.rewrite import Replacement, Rewriter, decline_unless

_MAX_RELATIVE_GAIN = 2.0**-32  # float32 rounds at 2 ** -24


def prune_channels(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(depthwise(conv(x))) without the inner channels whose effect is below float32's rounding error.

    The chain may have any number of depthwise convolutions.
    """
    is_dense_conv = isinstance(layer.op, FusedConv) and layer.op.conv.group == 1
    if not is_dense_conv or not (chain := _find_chain(graph, layer)):
        return None
    with np.errstate(all="ignore"):
        is_kept = ~_find_negligible_channels(chain, layer)
    if is_kept.all() or not is_kept.any():
        return None
    x = chain[0].inputs[0]
    for link in chain:
        op = link.op
        assert isinstance(op, FusedConv)
        conv = op.conv if link is chain[0] else replace(op.conv, group=int(is_kept.sum()))
        constants = (np.asarray(pin.value)[is_kept] for pin in link.inputs[1:])
        x = graph.add(replace(op, conv=conv), x, *constants, name=link.name)
    _, weights, *rest = layer.inputs
    return graph.add(layer.op, x, np.asarray(weights.value)[:, is_kept], *rest, name=layer.name)


def _find_chain(graph: Rewriter, consumer: Layer) -> list[Layer]:
    """Return a convolution and the depthwise ones from it to `consumer`, if nothing else reads them."""
    chain, x = list[Layer](), consumer.inputs[0]
    while isinstance(op := x.op, FusedConv) and len(x.layer.inputs) == 3 and graph.has_single_use(x):
        if not all(map(_never_amplifies, op.before_residual + op.after_residual)):
            break
        chain.insert(0, x.layer)
        if op.conv.group == 1:
            return chain
        x = x.layer.inputs[0]
        if not op.conv.group == x.shape[1] == chain[0].tensors[0].shape[1]:
            break
    return []


def _never_amplifies(activation: ops.Unary) -> bool:
    """Return whether |activation(x)| <= |x|."""
    if isinstance(activation, ops.LeakyRelu):
        return abs(activation.alpha) <= 1
    if isinstance(activation, ops.Clip):
        return activation.min <= 0 <= activation.max
    return isinstance(activation, ops.Relu | ops.Swish | ops.HardSwish | ops.Mish | ops.Gelu)


def _find_negligible_channels(chain: list[Layer], consumer: Layer) -> Array:
    """Return a mask of the channels that together carry a negligible part of every input to every output.

    A path's gain is the product of its weights' magnitudes, so the scale of a channel does not matter.
    The biases count as one more input.
    """
    input_gains, biases = _sum_magnitudes(chain[0]), abs(np.asarray(chain[0].inputs[2].value, float))
    for link in chain[1:]:
        factors = _sum_magnitudes(link)
        input_gains *= factors
        biases = biases * factors[:, 0] + abs(np.asarray(link.inputs[2].value))
    input_gains, output_gains = np.column_stack([input_gains, biases]), _sum_magnitudes(consumer)
    gains = input_gains.max(1) * output_gains.max(0)
    # A gain is only an upper bound: a huge channel may be clipped or rectified, and leave only the others.
    is_negligible = gains < _MAX_RELATIVE_GAIN * np.minimum(gains.max(), 1)
    if is_negligible.any():
        part, rest = (output_gains[:, mask] @ input_gains[mask] for mask in (is_negligible, ~is_negligible))
        decline_unless((part <= _MAX_RELATIVE_GAIN * rest).all(), "an input or output has only small weights")
    return is_negligible


def _sum_magnitudes(conv: Layer) -> Array:
    """Return the L1 norm of each window of weights, as float64 [output, input]."""
    return abs(np.asarray(conv.inputs[1].value)).sum((2, 3), float)
