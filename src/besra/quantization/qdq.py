"""Inserts QuantizeLinear and DequantizeLinear (QDQ) in front of a graph's convolutions and linear layers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv, ScaleShift
from besra.graph.passes import channels, fusion
from besra.graph.rewrite import Replacement, Rewriter, rewrite_graph
from besra.kernels.cpu.mac import MAX_PAIR_SUM


class ActivationRange(NamedTuple):
    """The calibrated statistics of a layer's input."""

    low: float
    high: float
    means: Array
    """For a convolution, the mean of each channel, by which its bias corrects the weights' rounding."""


def fold_weights(graph: Graph) -> Graph:
    """Fold batch norm and space-to-depth into the weights, since folding changes their rounding."""
    canonical = rewrite_graph(graph, fusion.canonicalize_conv, fusion.canonicalize_scale_shift)
    return rewrite_graph(canonical, fusion.fold_scale_shift, channels.fold_space_to_depth)


def find_quantizable_layers(graph: Graph) -> list[Layer]:
    """Return the dense convolutions and linear layers. Depthwise ones would lose most, and gain no speed."""

    def is_quantizable(layer: Layer) -> bool:
        if isinstance(layer.op, FusedConv):
            return layer.op.conv.group == 1 and layer.inputs[1].shape[1] > 1
        if type(layer.op) is not ops.MatMul or not layer.tensors or layer.inputs[1].value is None:
            return False
        return (
            len(layer.inputs[1].shape) == 2 and layer.tensors[0].dtype == FLOAT and layer.tensors[0].size > 0
        )

    return list(filter(is_quantizable, graph.get_required_layers()))


def insert_qdq(graph: Graph, ranges: Mapping[str, ActivationRange]) -> Graph:
    """Convert a folded graph back to standard operators, with the layers in `ranges` in 8 bits."""

    def quantize_layer(rewriter: Rewriter, layer: Layer) -> Replacement:
        add = rewriter.make_adder(layer.name)
        match layer.op:
            case ScaleShift():
                x, scale, shift = layer.inputs
                x = x if (np.asarray(scale.value) == 1).all() else add(ops.Mul(), x, scale)
                return add(ops.Add(), x, shift) if np.any(shift.value) else x
            case FusedConv(conv) if statistics := ranges.get(layer.name):
                filters, bias = (np.asarray(pin.value) for pin in layer.inputs[1:])
                quantized, scales = _quantize_filters(filters)
                mean_error = (filters - quantized * scales[:, None, None, None]).sum(
                    (2, 3)
                ) @ statistics.means
                weights = add(ops.DequantizeLinear(0), quantized, scales, np.zeros(len(scales), np.int8))
                x = _quantize_activation(rewriter, layer.inputs[0], statistics)
                return add(conv, x, weights, (bias + mean_error).astype(FLOAT))
            case ops.MatMul() if layer.name in ranges and (matrix := layer.inputs[1].value) is not None:
                quantized, scales = _quantize_filters(matrix.T)
                weights = add(ops.DequantizeLinear(1), quantized.T, scales, np.zeros(len(scales), np.int8))
                return add(
                    layer.op, _quantize_activation(rewriter, layer.inputs[0], ranges[layer.name]), weights
                )
            case FusedConv(conv):
                return add(conv, *layer.inputs)
        return None

    return rewrite_graph(graph, quantize_layer)


def _quantize_activation(graph: Rewriter, x: Pin, statistics: ActivationRange) -> Pin:
    if x not in graph.merged:  # several layers may share this input
        low, high = min(statistics.low, 0), max(statistics.high, 0)
        scale = np.float32((high - low) / 255 or 1)
        add, parameters = graph.make_adder(x.layer.name), (scale, np.uint8(round(-low / scale)))
        graph.merged[x] = add(ops.DequantizeLinear(), add(ops.QuantizeLinear(), x, *parameters), *parameters)
    return graph.merged[x]


def _quantize_filters(filters: Array) -> tuple[Array, Array]:
    """Return `filters`, of [output, input, ...], in int8, and the scale of each.

    No two weights of a tap can saturate x86's PMADDUBSW, whichever channels a runtime pairs.
    """
    ordered = np.sort(filters, 1)
    pair_sums = np.maximum(ordered[:, -2:].clip(min=0).sum(1), -ordered[:, :2].clip(max=0).sum(1))
    limit = MAX_PAIR_SUM - 1  # both weights may round up
    scales = (pair_sums.reshape(len(filters), -1).max(1) / limit).clip(np.finfo(FLOAT).tiny)
    return np.rint(filters.T / scales).T.astype(np.int8), scales
