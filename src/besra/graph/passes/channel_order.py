"""Orders the output channels of each convolution by their first reader.

A ShuffleNet may send even channels to the next layer and odd ones to later layers. Each reader would then
load all channel blocks to use a few lanes of each, and a depthwise layer would also compute all of them.
"""

import numpy as np

from besra.graph import Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv
from besra.graph.rewrite import Replacement, Rewriter, rewrite_graph

_MAX_CHANNELS = 2**16  # the analysis allocates for each, before the memory planner can apply its limit


def group_channels_by_reader(graph: Graph) -> Graph:
    """conv(x, w) = conv(x, w[order])[:, inverse order], where the gather is free in the blocked layout."""
    orders = {
        pin.layer: np.argsort(readers, kind="stable")
        for pin, readers in _find_first_readers(graph).items()
        if isinstance(pin.op, FusedConv) and pin.op.conv.group == 1 and len(pin.layer.inputs) == 3
        if np.count_nonzero(np.diff(readers)) >= len(np.unique(readers))  # a reader has several ranges
    }

    def permute_filters(rewriter: Rewriter, layer: Layer) -> Replacement:
        if (order := orders.get(rewriter.source_layer)) is None:
            return None
        add, constants = rewriter.make_adder(layer.name), (np.asarray(x.value) for x in layer.inputs[1:])
        conv = add(layer.op, layer.inputs[0], *(array[order] for array in constants))
        return add(ops.Gather(axis=1), conv, np.argsort(order))

    return rewrite_graph(graph, permute_filters) if orders else graph


def _find_first_readers(graph: Graph) -> dict[Pin, Array]:
    """Return, for each channel of each feature map, the index of the first layer that computes with it."""
    readers = {pin: np.zeros(pin.shape[1], int) for pin in filter(_is_feature_map, graph.outputs.values())}
    for index, layer in reversed(list(enumerate(graph.get_required_layers()))):
        maps = list(filter(_is_feature_map, layer.inputs))
        starts = np.cumsum([0, *(pin.shape[1] for pin in maps)])
        first_readers = np.full(starts[-1], index)
        if layer.outputs[0] in readers and (channels := _get_selected_channels(layer, maps)) is not None:
            first_readers[:] = len(graph.layers)
            np.minimum.at(first_readers, channels, readers[layer.outputs[0]])
        for pin, indices in zip(maps, np.split(first_readers, starts[1:]), strict=False):
            readers[pin] = np.minimum(readers.get(pin, indices), indices)
    return readers


def _is_feature_map(pin: Pin) -> bool:
    return (
        bool(pin.layer.tensors)
        and pin.value is None
        and len(pin.shape) == 4
        and pin.shape[1] <= _MAX_CHANNELS
    )


def _get_selected_channels(layer: Layer, maps: list[Pin]) -> Array | None:
    """Return the indices of the output's channels among those of all `maps`, if `layer` only selects them."""
    if layer.op == ops.Concat(1) and maps == layer.inputs:
        return np.arange(layer.tensors[0].shape[1])
    is_gather = layer.op == ops.Gather(axis=1) and maps == layer.inputs[:1]
    return layer.inputs[1].value if is_gather else None
