"""The warp tiles of the tensor-core GEMM, and a cost model that shortlists them for tuning."""

import math
from typing import NamedTuple

from besra.compiler.lowering.context import Lowering
from besra.jit.mma import MMA_ROWS
from besra.jit.target import Target
from besra.kernels.gpu.mma_gemm import MmaGrid, WarpTile

WARP_TILES = [
    WarpTile(4, 2, 1, 4, 2),
    WarpTile(4, 1, 1, 4, 2),
    WarpTile(2, 2, 1, 4, 2),
    WarpTile(4, 2, 4, 1, 2),
    WarpTile(2, 2, 4, 1, 3),
    WarpTile(2, 1, 4, 1, 3),
]

_SHORTLIST_LENGTH = 3

# Estimates in cycles, not measurements. They only rank the tiles, and tuning then times the best few.
_LOAD_LATENCY_CYCLES = 400  # one batch of loads from L2
_VECTOR_LOAD_CYCLES = 8  # L1's time for one load of a warp
_EPILOGUE_CYCLES = 12  # for each pair of outputs
_PROLOGUE_CYCLES = 50
_SPLIT_REDUCTION_CYCLES = 100


class GemmSize(NamedTuple):
    pixel_count: int
    channel_count: int
    """In one group."""
    step_count: int
    group_count: int

    def count_blocks(self, tile: WarpTile) -> int:
        pixel_blocks = math.ceil(self.pixel_count / (tile.pixel_count * tile.tiles_per_block))
        return pixel_blocks * self.group_count * math.ceil(self.channel_count / tile.channel_count)

    def create_grid(self, tile: WarpTile) -> MmaGrid:
        return MmaGrid(self.group_count, math.ceil(self.channel_count / tile.channel_count), tile)


def list_warp_tiles(lowering: Lowering, size: GemmSize) -> list[WarpTile]:
    """Return the candidates, with the lowest estimated time first."""
    if (index := lowering.options.warp_tile_index) is not None:
        return [WARP_TILES[index]]
    ranked = sorted(WARP_TILES, key=lambda tile: _estimate_cycles(lowering.target, size, tile))
    return ranked[:_SHORTLIST_LENGTH]


def list_depthwise_tiles(size: GemmSize) -> list[WarpTile]:
    """Return the candidates that inline a depthwise layer. They are wide, as each channel tile repeats it."""
    channel_fragments = 2 if size.channel_count <= 2 * MMA_ROWS else 4
    split_count = 4 if size.step_count > 2 else 2
    return [
        WarpTile(1, channel_fragments, split_count, 4 // split_count, 1),
        WarpTile(4 // channel_fragments, channel_fragments, 1, 4, 1),
    ]


def _estimate_cycles(target: Target, size: GemmSize, tile: WarpTile) -> float:
    """Return the serial latency of one warp, plus the work of all warps on a multiprocessor."""
    iteration_count = math.ceil(size.step_count / tile.split_count / tile.prefetch_steps)
    warp_count = math.ceil(size.count_blocks(tile) / target.multiprocessor_count) * tile.warp_count
    load_count = (tile.pixel_fragments + 2 * tile.channel_fragments) * iteration_count * tile.prefetch_steps
    pair_count = tile.pair_count / tile.split_count
    warp_cycles = _VECTOR_LOAD_CYCLES * load_count + _EPILOGUE_CYCLES * pair_count + _PROLOGUE_CYCLES
    latency_cycles = _LOAD_LATENCY_CYCLES * iteration_count + _SPLIT_REDUCTION_CYCLES * (tile.split_count > 1)
    return latency_cycles + warp_count * warp_cycles
