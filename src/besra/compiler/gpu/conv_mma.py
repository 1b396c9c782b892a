"""Convolution on tensor cores: the order of the reduction, and the tables that describe it."""

import math
from typing import NamedTuple

import numpy as np

from besra.compiler.gpu.context import VECTOR_BYTES, DepthwiseStep
from besra.compiler.gpu.conv_portable import GpuConv
from besra.compiler.gpu.mma_tiles import GemmSize
from besra.compiler.gpu.mma_weights import pack_mma_weights
from besra.compiler.lowering.context import Lowering
from besra.compiler.memory_planner import Address, OffsetTable
from besra.compiler.steps import TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView
from besra.graph import FLOAT, Array
from besra.graph.operators import Swish
from besra.graph.operators.windows import Geometry
from besra.jit import Call
from besra.jit.mma import MmaShape
from besra.kernels.arithmetic import NativeSwish
from besra.kernels.feature_map import Epilogue
from besra.kernels.gpu import conv_mma as kernels
from besra.kernels.gpu.conv_mma import DepthwiseInput, MmaInput, MmaReductionAxis, convolve_mma
from besra.kernels.gpu.mma_gemm import VECTORS_PER_STEP, WarpTile


class _MmaReduction(NamedTuple):
    """One group's reduction axis, as a sequence of 16-byte input vectors."""

    sources: list[BlockedBuffer]
    offsets: Array
    """In vectors, from the window's corner in the first channel block of the vector's source."""
    window_bits: Array
    used_lanes: Array
    """bool [vector, lane]"""
    weights: Array
    """[output, vector, lane]"""


class MmaConv:
    """The operands of one layer that do not depend on the warp tile."""

    def __init__(self, lowering: Lowering, conv: GpuConv, shape: MmaShape) -> None:
        self._lowering, self._conv, self._shape = lowering, conv, shape
        reductions = [
            _order_reduction(conv.get_group_input(group), filters, conv.geometry)
            for group, filters in enumerate(conv.filters)
        ]
        step_count = max(math.ceil(len(x.offsets) / VECTORS_PER_STEP) for x in reductions)
        self._reductions = [_pad_reduction(x, step_count * VECTORS_PER_STEP) for x in reductions]
        group_count, output_count = conv.biases.shape
        self.size = GemmSize(conv.output.pixel_count, output_count, step_count, group_count)
        self.axis = MmaReductionAxis(step_count, _build_lane_masks(lowering, self._reductions))

    def describe_input(self) -> MmaInput:
        origin, geometry = Address(self._reductions[0].sources[0].buffer), self._conv.geometry
        window = *self._conv.source.shape[2:], *geometry.pads[:2], *geometry.strides
        return MmaInput(origin, _build_tap_table(origin, self._reductions), *window)

    def describe_depthwise_input(self, depthwise: DepthwiseStep) -> DepthwiseInput:
        """The layer must be pointwise, with one group, and read only the output of `depthwise`."""
        (reduction,), storage = self._reductions, self._conv.source.first_storage
        channel_blocks = reduction.offsets * storage.lanes // storage.get_block_stride(storage.row_count)
        table = self._lowering.add_constant(channel_blocks.astype(np.int32))
        return DepthwiseInput(depthwise.window, _use_native_swish(depthwise.epilogue), table)

    def emit_calls(self, source: MmaInput | DepthwiseInput, tile: WarpTile) -> list[Call]:
        lowering, conv, size, memory = self._lowering, self._conv, self.size, TaskMemory()
        filters = np.stack([x.weights.reshape(size.channel_count, -1) for x in self._reductions])
        weights = pack_mma_weights(lowering, filters, tile, self._shape)
        biases = lowering.add_constant(
            np.pad(conv.biases, [(0, 0), (0, -size.channel_count % tile.channel_count)])
        )
        epilogue, output = _use_native_swish(conv.epilogue.build(memory)), memory.get_feature_map(conv.output)
        counts = size.pixel_count, conv.output.block_count // size.group_count * conv.output.lanes
        grid = size.create_grid(tile)
        call = convolve_mma(source, self.axis, weights, biases, epilogue, output, *counts, grid, self._shape)
        return [call._replace(block_count=size.count_blocks(tile))]


def _use_native_swish(epilogue: Epilogue) -> Epilogue:
    before, after = (
        tuple(NativeSwish() if op == Swish() else op for op in activations)
        for activations in (epilogue.before, epilogue.after)
    )
    return Epilogue(before, epilogue.residual, after)


def _order_reduction(x: BlockedView, filters: Array, geometry: Geometry) -> _MmaReduction:
    """Let a step read four channel blocks at one tap. Their other taps follow directly, and hit in L1."""
    lanes, width = x.first_storage.lanes, x.shape[3]
    block_indices: dict[tuple[BlockedBuffer, int], int] = {}
    channel_blocks = [block_indices.setdefault((s, i // lanes), len(block_indices)) for s, i in x.locations]
    channel_lanes = [slot % lanes for _, slot in x.locations]
    window = np.array(list(np.ndindex(geometry.kernel))) * geometry.dilations
    weights = np.zeros((len(block_indices), lanes, len(filters), len(window)), FLOAT)
    # A channel that occurs twice in the input gets the sum of its weights.
    by_channel = filters.reshape(*filters.shape[:2], -1).swapaxes(0, 1)
    np.add.at(weights, (channel_blocks, channel_lanes), by_channel)
    used_lanes = np.zeros((len(block_indices), lanes), bool)
    used_lanes[channel_blocks, channel_lanes] = True

    blocks, taps = np.indices((len(block_indices), len(window))).reshape(2, -1)
    order = np.lexsort((blocks, taps, blocks // VECTORS_PER_STEP))
    blocks, taps = blocks[order], taps[order]
    sources = [storage for storage, _ in block_indices]
    starts = np.array([storage.get_channel_offset(i * lanes) // lanes for storage, i in block_indices])
    rows, columns = window[taps].T
    return _MmaReduction(
        [sources[block] for block in blocks],
        starts[blocks] + rows * width + columns,
        1 << rows | 1 << columns + kernels.COLUMN_BITS_SHIFT,
        used_lanes[blocks],
        weights[blocks, :, :, taps].transpose(2, 0, 1),
    )


def _pad_reduction(reduction: _MmaReduction, vector_count: int) -> _MmaReduction:
    """The padding repeats the first vector with zero weights, for a source that ignores the window bits."""
    padding = 0, vector_count - len(reduction.offsets)
    return _MmaReduction(
        reduction.sources + reduction.sources[:1] * padding[1],
        np.pad(reduction.offsets, padding, constant_values=reduction.offsets[0]),
        np.pad(reduction.window_bits, padding, constant_values=kernels.PADDING_TAP),
        np.concatenate([reduction.used_lanes, reduction.used_lanes[:1].repeat(padding[1], 0)]),
        np.pad(reduction.weights, [(0, 0), padding, (0, 0)]),
    )


def _build_tap_table(origin: Address, reductions: list[_MmaReduction]) -> OffsetTable:
    """Interleave the offsets with the window bits, whose base is `origin` so that linking keeps them."""
    bases: list[Address] = []
    for reduction in reductions:
        bases += [address for storage in reduction.sources for address in (Address(storage.buffer), origin)]
    entries = np.concatenate([np.column_stack([x.offsets, x.window_bits]).ravel() for x in reductions])
    return OffsetTable.from_entries(origin, bases, entries, VECTOR_BYTES)


def _build_lane_masks(lowering: Lowering, reductions: list[_MmaReduction]) -> Address | None:
    used_lanes = np.stack([reduction.used_lanes for reduction in reductions])
    lane_type = f"i{lowering.dtype.itemsize}"
    return None if used_lanes.all() else lowering.add_constant(-used_lanes.astype(lane_type))
