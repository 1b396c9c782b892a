"""Input packers, which present a convolution's input to the GEMM micro-kernel as 32-bit words."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.windows import create_window_input
from besra.compiler.lowering.context import Lowering
from besra.compiler.memory_planner import Address, OffsetTable
from besra.compiler.steps import StepInput, TaskMemory, get_row_address
from besra.compiler.views import BlockedView, ChannelSegment
from besra.graph import Array
from besra.graph.operators.windows import Geometry
from besra.kernels.cpu.conv_gemm import DirectInput, Im2Col
from besra.kernels.gemm_operands import RegisterTile

_L1_CACHE_BYTES = 32 * 1024
_MIN_CHUNK_TILES = 8  # amortize fetching a panel of weights


class PackedInput(NamedTuple):
    """The input operands of one kernel call."""

    rows: range
    source: DirectInput | Im2Col
    offsets: Address | OffsetTable
    chunk_size: int


class InputPacker(Protocol):
    weight_order: Array
    """The order in which the kernel reads a filter's weights, as flat indices of [channel, row, column]."""
    inputs: list[StepInput]

    def pack_rows(self, memory: TaskMemory, image: int, rows: range) -> Iterator[PackedInput]: ...


def get_run_length(x: BlockedView) -> int:
    """Return the largest n for which the channels of `x` divide into runs of n adjacent words."""
    lengths = []
    for segment in map(ChannelSegment.to_word_slots, x.get_segments()):
        is_block_start = segment.slots[1:] % segment.storage.words_per_pixel == 0
        is_run_start = (np.diff(segment.slots) != 1) | is_block_start
        lengths += [*(np.flatnonzero(is_run_start) + 1), len(segment.slots)]
    return math.gcd(*lengths)


def _choose_chunk_size(budget_bytes: int, pixel_bytes: int, tile: RegisterTile) -> int:
    return max(1, budget_bytes // pixel_bytes // tile.pixels) * tile.pixels


class PointwisePacker:
    """Reads the channels in place, through an offset table."""

    def __init__(self, lowering: Lowering, x: BlockedView, tile: RegisterTile) -> None:
        self._segments = [segment.to_word_slots() for segment in x.get_segments()]
        self._lanes = x.first_storage.words_per_pixel
        self.weight_order = np.concatenate([segment.channels for segment in self._segments])
        self.inputs = [StepInput.pointwise(segment.storage) for segment in self._segments]
        pixel_bytes = 4 * self._lanes * sum(segment.block_count for segment in x.get_segments())
        cache_bytes = lowering.target.l2_cache_bytes
        budget_bytes = min(
            max(cache_bytes // 8, _MIN_CHUNK_TILES * tile.pixels * pixel_bytes), cache_bytes // 3
        )
        self.chunk_size = _choose_chunk_size(budget_bytes, pixel_bytes, tile)
        self._tables: dict[object, OffsetTable] = {}

    def pack_rows(self, memory: TaskMemory, image: int, rows: range) -> Iterator[PackedInput]:
        feature_maps = [memory.get_word_map(x.storage, x.first_block, image) for x in self._segments]
        for call_rows in memory.split_at_wraparound(rows, *(x.storage for x in self._segments)):
            starts = [get_row_address(feature_map, call_rows.start) for feature_map in feature_maps]
            key = tuple((start.buffer, start.offset - starts[0].offset) for start in starts)
            if key not in self._tables:
                offsets = [
                    segment.slots // self._lanes * feature_map.block_stride + segment.slots % self._lanes
                    for segment, feature_map in zip(self._segments, feature_maps, strict=True)
                ]
                self._tables[key] = OffsetTable(starts[0], list(zip(starts, offsets, strict=True)))
            source = DirectInput(starts[0], self.chunk_size * self._lanes, self._lanes)
            yield PackedInput(call_rows, source, self._tables[key], self.chunk_size)


class Im2ColPacker:
    """Copies the window of each output pixel into a panel (im2col). The input must have one segment."""

    def __init__(
        self, lowering: CpuLowering, x: BlockedView, geometry: Geometry, tile: RegisterTile, output_count: int
    ) -> None:
        (segment,) = x.get_segments()
        self._segment, self._geometry = segment, geometry
        lanes, taps = segment.storage.words_per_pixel, np.arange(math.prod(geometry.kernel))
        block, lane = np.divmod(segment.to_word_slots().slots[:, None], lanes)
        vector_count = segment.block_count * len(taps)
        # Keep the panel in L1 if it is read only once. Otherwise the weights should stay there.
        is_single_pass = output_count <= tile.vectors * tile.lanes
        budget_bytes = _L1_CACHE_BYTES // 2 if is_single_pass else lowering.target.l2_cache_bytes // 4
        self._chunk_size = _choose_chunk_size(budget_bytes, 4 * lanes * vector_count, tile)
        self._copy_lanes = tile.lanes * (lanes < tile.lanes and geometry.strides[1] == 1)
        # An odd stride distributes the taps over the cache sets.
        self._tap_stride = ((self._chunk_size + self._copy_lanes // lanes) | 1) * lanes
        self._panel_bytes = 4 * vector_count * self._tap_stride
        offsets = ((block * len(taps) + taps) * self._tap_stride + lane).ravel()
        address_order = np.argsort(offsets)
        self.weight_order = (segment.channels[:, None] * len(taps) + taps).ravel()[address_order]
        self.inputs = [create_window_input(segment.storage, geometry)]
        self._offsets = lowering.add_constant(offsets[address_order].astype(np.int32))
        self._zero_pixel = lowering.get_zero_pixel(segment.storage.quant_params)

    def pack_rows(self, memory: TaskMemory, image: int, rows: range) -> Iterator[PackedInput]:
        kernel, strides, dilations, (top, left, _, _), (_, width) = self._geometry
        source = memory.get_word_map(self._segment.storage, self._segment.first_block, image)
        panel = memory.allocate_scratch(self._panel_bytes), self._tap_stride, self._zero_pixel
        window = rows.start * strides[0] - top, -left, *kernel, *strides, *dilations
        im2col = Im2Col(source, self._segment.block_count, *panel, width, *window, self._copy_lanes)
        yield PackedInput(rows, im2col, self._offsets, self._chunk_size)


class ImagePacker:
    """Reads the windows of an image in place. The image is already padded, and has one word per pixel."""

    def __init__(self, lowering: CpuLowering, x: BlockedView, geometry: Geometry) -> None:
        self._lowering, self._storage = lowering, x.first_storage
        self._geometry = geometry._replace(pads=(0, 0, 0, 0))
        self._blocks = [slot // storage.lanes for storage, slot in x.locations]
        self.weight_order = np.arange(x.shape[1] * math.prod(geometry.kernel))
        self.inputs = [create_window_input(self._storage, self._geometry)]
        self._tables: dict[object, Address] = {}

    def pack_rows(self, memory: TaskMemory, image: int, rows: range) -> Iterator[PackedInput]:
        kernel, strides, dilations, _, (_, width) = self._geometry
        feature_map = memory.get_word_map(self._storage, 0, image)
        mask = feature_map.ring_mask
        # In a ring buffer, the distances between the rows of a window depend on the output row.
        for call_rows in [rows] if mask == -1 else [range(y, y + 1) for y in rows]:
            ys = [(call_rows.start * strides[0] + i * dilations[0]) & mask for i in range(kernel[0])]
            key = (feature_map.block_stride, *(y - ys[0] for y in ys))
            if key not in self._tables:
                block, y, x = np.ix_(self._blocks, key[1:], range(kernel[1]))
                offsets = block * feature_map.block_stride + y * feature_map.width + x * dilations[1]
                self._tables[key] = self._lowering.add_constant(offsets.astype(np.int32))
            base = get_row_address(feature_map, ys[0])
            source = DirectInput(base, strides[0] * feature_map.width, strides[1])
            yield PackedInput(call_rows, source, self._tables[key], width)
