"""The cost model that decides which fake-quantized feature maps the CPU stores as bytes.

A convolution multiplies in int8 if its input is stored as bytes. Otherwise it multiplies the rounded values
in float32, which allows Winograd. Costs are in issue slots: a core issues two vector FMAs per cycle.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from besra.compiler.cpu.weight_packing import (
    count_int8_words,
    get_fma_cycles,
    recover_integers,
    select_int8_instruction,
)
from besra.compiler.options import CostModel
from besra.graph import Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FakeQuantize, FusedConv
from besra.graph.passes.patterns import get_last_operator
from besra.graph.rewrite import Replacement, Rewriter, rewrite_graph
from besra.jit.target import Target

_WINOGRAD_TILE_SIZE = 4
_TRANSFORM_SLOTS = 9  # per vector and Winograd point, for the input or the output transform
_WEIGHT_WORD_SLOTS = 1  # to fetch four bytes from beyond L2, in part overlapped with arithmetic
_DENSITY = 0.6  # the relative cost of a wide float32 product that skips the zeros of a ReLU
_FINALIZE_SLOTS = 2  # per output vector, to convert and scale its int32 sums
_DEQUANTIZE_SLOTS = 4  # per vector that a layer other than an int8 convolution loads


def select_byte_storage(graph: Graph, target: Target, is_forced: bool = False) -> Graph:
    """Set `FakeQuantize.stores_bytes` wherever the consumers save time in total, or else if `is_forced`."""
    sources: dict[Pin, set[Layer]] = {}  # the quantizing layers whose values each pin holds
    groups: dict[Layer, set[Layer]] = {}  # those that are concatenated, and so need the same storage
    savings = defaultdict[Layer, float](float)
    for layer in graph.get_required_layers():
        quantized = [(index, sources[pin]) for index, pin in enumerate(layer.inputs) if pin in sources]
        if (op := get_output_quantization(layer)) and op.is_8bit:
            sources[layer.outputs[0]] = groups[layer] = {layer}
        if _keeps_storage(layer) and quantized:
            members = set[Layer]().union(*(groups[x] for _, layers in quantized for x in layers))
            if (
                len(quantized) == len(_get_data_inputs(layer))
                and len(set(map(get_output_quantization, members))) == 1
            ):
                sources |= dict.fromkeys(layer.outputs, members)
                groups |= dict.fromkeys(members, members)
                continue
        for index, layers in quantized:
            source = next(iter(layers))
            savings[source] += _estimate_saved_slots(layer, index, source, target)
    selected = {x for x, members in groups.items() if is_forced or sum(savings[y] for y in members) > 0}

    def store_bytes(rewriter: Rewriter, layer: Layer) -> Replacement:
        if rewriter.source_layer not in selected:
            return None
        return rewriter.add(_mark_as_stored(layer.op), *layer.slots, name=layer.name)

    return rewrite_graph(graph, store_bytes) if selected else graph


def _mark_as_stored(op: Any) -> Any:
    """Set `stores_bytes` in a `FakeQuantize`, or in the last activation of a `FusedConv`."""
    if isinstance(op, FakeQuantize):
        return replace(op, stores_bytes=True)
    field = "after_residual" if op.after_residual else "before_residual"
    *activations, last = getattr(op, field)
    return replace(op, **{field: (*activations, _mark_as_stored(last))})


def get_output_quantization(layer: Layer) -> FakeQuantize | None:
    """Return the `FakeQuantize` that computes the output of `layer`, even one fused into a convolution."""
    op = get_last_operator(layer) if isinstance(layer.op, FusedConv) else layer.op
    return op if isinstance(op, FakeQuantize) else None


def estimate_int8_gain(layer: Layer, target: Target, word_count: float, density: float = 1) -> float:
    """Return the slots that int8 saves in a convolution or linear layer of `word_count` words per filter.

    `density` is the fraction of its products that a direct float32 convolution cannot skip.
    """
    if isinstance(layer.op, FusedConv):
        (output_count, input_count, *kernel), strides = layer.inputs[1].shape, layer.op.conv.strides
    else:
        (input_count, output_count), kernel, strides = layer.inputs[1].shape, [1, 1], (1, 1)
    pixel_count, fma_slots = layer.tensors[0].size // output_count, 2 * get_fma_cycles(target)

    def estimate_slots(slots_per_vector: float, filter_words: float) -> float:
        vector_count = pixel_count * math.ceil(output_count / target.lanes)
        return vector_count * slots_per_vector + output_count * filter_words * _WEIGHT_WORD_SLOTS

    depth = input_count * math.prod(kernel)
    point_count = math.prod((_WINOGRAD_TILE_SIZE - 1) * s + k for s, k in zip(strides, kernel, strict=True))
    transform_slots = _TRANSFORM_SLOTS * (1 + max(input_count, target.lanes) / output_count)
    winograd_slots = point_count * (input_count * fma_slots + transform_slots) / _WINOGRAD_TILE_SIZE**2
    fp32_slots = min(
        estimate_slots(depth * fma_slots * density, depth),
        estimate_slots(winograd_slots, point_count * input_count),
    )
    return fp32_slots - estimate_slots(word_count * _get_word_slots(target) + _FINALIZE_SLOTS, word_count)


def prefers_int8_product(target: Target, filters: Array) -> bool:
    """Return whether a large matrix product by `filters`, of [output, depth], is faster in int8."""
    grid = recover_integers(filters[..., None, None])
    int8_slots = count_int8_words(grid[0], target) * _get_word_slots(target) if grid else math.inf
    return int8_slots < filters.shape[1] * 2 * get_fma_cycles(target)


def _get_word_slots(target: Target) -> float:
    """Return the cost of one product of four bytes. PMADDUBSW needs two more instructions to accumulate."""
    match select_int8_instruction(target):
        case "":
            return 6
        case "pmaddubsw":  # integer additions have a third port, except in 512-bit code
            return 2.2 if target.name == "avx2" else 3
    return 1


def _estimate_saved_slots(layer: Layer, input_index: int, source: Layer, target: Target) -> float:
    """Return the gain, which may be negative, if input `input_index` of `layer`, from `source`, is bytes."""
    is_gemm = isinstance(layer.op, FusedConv) and (layer.op.conv.group == 1 or layer.inputs[1].shape[1] > 1)
    if is_gemm and input_index == 0 and (grid := recover_integers(np.asarray(layer.inputs[1].value))):
        is_rectified = (op := get_output_quantization(source)) and op.low == 0
        is_sparse = is_rectified and min(len(grid[0]), grid[0][0].size) >= CostModel.min_sparse_size
        return estimate_int8_gain(
            layer, target, count_int8_words(grid[0], target), _DENSITY if is_sparse else 1
        )
    return -_DEQUANTIZE_SLOTS * _count_vectors(layer.inputs[input_index], target)


def _count_vectors(x: Pin, target: Target) -> float:
    if len(x.shape) != 4:
        return x.tensor.size / target.lanes
    return math.ceil(x.shape[1] / target.lanes) * math.prod((x.shape[0], *x.shape[2:]))


def _keeps_storage(layer: Layer) -> bool:
    """Return whether `layer` selects elements of a feature map without converting them."""
    is_selection = isinstance(layer.op, ops.Concat | ops.Split | ops.Slice | ops.Gather | ops.ChannelShuffle)
    is_nearest = isinstance(layer.op, ops.Resize) and layer.op.mode == "nearest"
    return is_selection or is_nearest or isinstance(layer.op, ops.MaxPool)


def _get_data_inputs(layer: Layer) -> list[Pin]:
    return layer.inputs if isinstance(layer.op, ops.Concat) else layer.inputs[:1]
