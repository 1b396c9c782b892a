"""The portable implicit-GEMM convolution, which runs on every GPU and is the reference for faster ones."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.conv import EpilogueBuilder
from besra.compiler.memory_planner import OffsetTable
from besra.compiler.steps import TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView
from besra.graph import Array
from besra.graph.operators.windows import Geometry
from besra.jit import Call
from besra.jit.target import Target
from besra.kernels.gemm_operands import GemmWeights, RegisterTile, pack_weight_panels
from besra.kernels.gpu.gemm import BLOCK_WIDTH, ImplicitGemmInput, convolve_tiles

_TILES = [RegisterTile(*size, BLOCK_WIDTH) for size in [(8, 4), (4, 4), (8, 2), (8, 1), (2, 2), (1, 1)]]


class GpuConv(NamedTuple):
    source: BlockedView
    filters: Array
    """[group, output, input, row, column]"""
    biases: Array
    """[group, output]"""
    geometry: Geometry
    epilogue: EpilogueBuilder
    output: BlockedBuffer

    def get_group_input(self, group: int) -> BlockedView:
        input_count = self.filters.shape[2]
        return self.source.select_channels(range(group * input_count, (group + 1) * input_count))


def choose_block_tile(target: Target, pixel_count: int, output_count: int) -> RegisterTile:
    """Trade the fewer loads per product of a large tile against the higher occupancy of a small one."""

    def estimate_cost(tile: RegisterTile) -> float:
        row_count = math.ceil(pixel_count / BLOCK_WIDTH / tile.pixels)
        column_count = math.ceil(output_count / BLOCK_WIDTH / tile.vectors)
        wave_count = math.ceil(row_count * column_count / target.multiprocessor_count)
        return wave_count * (tile.pixels * tile.vectors + 2 * (tile.pixels + tile.vectors))

    return min(_TILES, key=estimate_cost)


def emit_portable_conv(lowering: Lowering, conv: GpuConv) -> Iterator[Call]:
    x, groups, biases, geometry, builder, output = conv
    (group_count, output_count, input_count), (height, width) = groups.shape[:3], x.shape[2:]
    memory, pixel_count = TaskMemory(), output.pixel_count
    tile = choose_block_tile(lowering.target, pixel_count, output_count)

    window = np.array(list(np.ndindex(geometry.kernel)), np.int32) * np.array(geometry.dilations, np.int32)
    taps = None if geometry.is_pointwise else lowering.add_constant(np.tile(window, (input_count, 1)))
    tap_offsets = window @ (width, 1) * lowering.lanes
    for group in range(group_count):
        segments = conv.get_group_input(group).get_segments()
        bases = [memory.get_feature_map(segment.storage, segment.first_block).base for segment in segments]
        offsets = [np.add.outer(s.storage.get_channel_offset(s.slots), tap_offsets).ravel() for s in segments]
        table = OffsetTable(bases[0], list(zip(bases, offsets, strict=True)), output.dtype.itemsize)
        weights = groups[group][:, np.concatenate([s.channels for s in segments])].reshape(output_count, -1)
        packed = pack_weight_panels(np.column_stack([biases[group], weights]), tile)
        filters = GemmWeights(lowering.add_constant(packed), len(packed), table, weights.shape[1])
        source = ImplicitGemmInput(bases[0], height, width, taps, *geometry.pads[:2], *geometry.strides)
        first_block = group * output.block_count // group_count
        epilogue, result = builder.build(memory, 0, first_block), memory.get_feature_map(output, first_block)
        call = convolve_tiles(source, filters, epilogue, result, pixel_count, output_count, tile)
        yield call._replace(block_count=math.ceil(pixel_count / BLOCK_WIDTH / tile.pixels) * len(packed))
