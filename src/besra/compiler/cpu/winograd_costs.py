"""The cost model that chooses between direct and Winograd convolution, and the Winograd tiling."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.conv_inputs import get_run_length
from besra.compiler.cpu.register_tiling import choose_tile
from besra.compiler.cpu.weight_packing import estimate_16bit_cycles, get_fma_cycles, is_integer_valued
from besra.compiler.cpu.winograd_schedule import count_matrices
from besra.compiler.options import CostModel
from besra.graph import Array
from besra.graph.operators.windows import Geometry
from besra.jit.target import Target
from besra.kernels.cpu.winograd import get_tile_heights
from besra.kernels.cpu.winograd_transforms import WinogradScheme
from besra.kernels.gemm_operands import RegisterTile

_CHUNK_CAPACITIES = 24, 32, 50  # in tiles
_LARGE_WEIGHT_BYTES = 2**24  # doubles the size penalty, as such layers determine a model's peak memory
_DUPLICATE_PENALTY = 3  # the factor on the cost of a tiling that stores shared weights once more
_NEW_KERNEL_PENALTY = 1.05  # likewise for schemes that no earlier layer has, which add compile time
_L3_FETCH_FRACTION = 0.7  # of the cost of DRAM
_UNROLL = 2  # more would only add compile time
_BLOCK_BYTES = 8192  # of weights; L1 also holds the next block, the inputs and the sums
_MIN_BLOCK_DEPTH, _MAX_BLOCK_DEPTH = 32, 64

# Limits on the product of both axes' `error_gain`. The first keeps errors under 1e-5 of the largest output.
_MAX_ERROR_GAIN, _MAX_16BIT_ERROR_GAIN = 47, 10


class WinogradTiling(NamedTuple):
    cycles: float
    y_scheme: WinogradScheme
    x_scheme: WinogradScheme
    tile_row_count: int
    """The number of rows of tiles to compute together."""
    chunk_size: int
    """The maximum number of tiles in the panel."""
    weight_bytes: int
    panel_bytes: int
    register_tile: RegisterTile
    is_16bit: bool
    is_lazy: bool
    """Whether the GEMM transforms the weights along x, so that they take a half to a third of the memory."""
    block_depth: int
    """The number of rows of a weight panel to multiply at a time."""

    @property
    def weight_format(self) -> tuple[Hashable, ...]:
        return self.y_scheme, self.x_scheme, self.register_tile, self.is_16bit, self.is_lazy


def choose_winograd(lowering: CpuLowering, geometry: Geometry, weights: Array) -> WinogradTiling | None:
    """Return the cheapest tiling, or None if direct convolution is cheaper."""
    if geometry.kernel == (1, 1) or is_integer_valued(weights):
        return None
    sizes = *weights.shape[:2], get_run_length(lowering.get_blocked(lowering.layer.inputs[0]))
    convolution = _Convolution(lowering.target, lowering.options.cost_model, geometry, *sizes)
    # The levels of a feature pyramid often share their weights. One filter suffices to recognize those.
    formats = lowering.winograd_formats[weights[0].tobytes()]
    known_schemes = {x[:2] for stored in lowering.winograd_formats.values() for x in stored}

    def get_cycles(tiling: WinogradTiling) -> float:
        cycles = tiling.cycles * (1 if tiling.weight_format[:2] in known_schemes else _NEW_KERNEL_PENALTY)
        return cycles * (_DUPLICATE_PENALTY if formats and tiling.weight_format not in formats else 1)

    best = min(_get_tilings(convolution), key=get_cycles, default=None)
    if not best or get_cycles(best) >= convolution.estimate_direct_cycles():
        return None
    formats.add(best.weight_format)
    return best


@lru_cache(maxsize=64)
def _get_tilings(convolution: "_Convolution") -> list[WinogradTiling]:
    return sorted(convolution.list_tilings())


class _GemmVariant(NamedTuple):
    """One way to multiply the points."""

    tile: RegisterTile
    tap_count: int = 1
    """Above 1 for lazily transformed weights."""
    is_16bit: bool = False

    @property
    def row_bytes(self) -> int:
        return 4 * self.tap_count * self.tile.vectors * self.tile.lanes

    def choose_block_depth(self, input_count: int) -> int:
        """Return the rows in a block of weights, such that all blocks are about equal."""
        depth = input_count // self.tile.depth_lanes
        target_depth = min(max(_BLOCK_BYTES // self.row_bytes, _MIN_BLOCK_DEPTH), _MAX_BLOCK_DEPTH)
        return _UNROLL * math.ceil(depth / max(1, round(depth / target_depth)) / _UNROLL)


@dataclass(frozen=True)
class _Convolution:
    target: Target
    costs: CostModel
    geometry: Geometry
    output_count: int
    input_count: int
    run_length: int

    def estimate_direct_cycles(self) -> float:
        tap_count, pixel_count = math.prod(self.geometry.kernel), math.prod(self.geometry.output)
        cycles = tap_count * self._estimate_gemm_cycles(next(self._list_gemms()), pixel_count)
        weight_bytes = 4 * tap_count * self.input_count * self.output_count
        cycles = max(cycles, weight_bytes * self.costs.memory_cycles_per_byte)
        cycles += tap_count * pixel_count * self._count_blocks(self.input_count) * self.costs.im2col_cycles
        return cycles + self._get_size_penalty(weight_bytes)

    def list_tilings(self) -> Iterator[WinogradTiling]:
        def list_schemes(size: int, stride: int, dilation: int) -> list[WinogradScheme]:
            tile_sizes = (count * dilation for count in self.costs.winograd_tile_sizes)
            schemes = (WinogradScheme(tile_size, size, stride, dilation) for tile_size in tile_sizes)
            return [scheme for scheme in schemes if scheme.is_supported]

        kernel, strides, dilations, _, (height, width) = self.geometry
        y_schemes, x_schemes = map(list_schemes, kernel, strides, dilations)
        for gemm, y, x in product(self._list_gemms(), y_schemes, x_schemes):
            # Each pair of schemes has its own kernels, and oblong tiles gain little for plain convolutions.
            is_allowed = y == x or y[1:] != x[1:] or x.dilation > 1 or gemm.tap_count > 1
            max_gain = _MAX_16BIT_ERROR_GAIN if gemm.is_16bit else _MAX_ERROR_GAIN
            if is_allowed and y.error_gain * x.error_gain <= max_gain:
                counts = math.ceil(height / y.tile_size), math.ceil(width / x.tile_size)
                for chunks in {_balance_chunks(*counts, capacity) for capacity in _CHUNK_CAPACITIES}:
                    yield self._create_tiling(gemm, y, x, math.prod(counts), *chunks)

    def _list_gemms(self) -> Iterator[_GemmVariant]:
        target, depth = self.target, self.input_count
        tile = choose_tile(target, self.output_count, False, depth, self.run_length)
        yield _GemmVariant(tile._replace(unroll=min(_UNROLL, tile.unroll)))
        if target.is_half_precision:
            yield _GemmVariant(choose_tile(target, self.output_count, is_16bit=True), is_16bit=True)
        if self.geometry.strides[1] == 1 and (tap_count := self.geometry.kernel[1]) > 1:
            # Besides the accumulators: two rows of weights, a term, the root and the broadcast input.
            height, unroll = target.register_count // 2 - 4, math.gcd(_UNROLL, self.run_length)
            yield _GemmVariant(RegisterTile(height, 2, target.lanes, unroll=unroll), tap_count)

    def _get_size_penalty(self, weight_bytes: int) -> float:
        """It is higher for narrow vectors, with which memory traffic does not limit the size of a tile."""
        vector_count = weight_bytes / (4 * self.target.lanes)
        cycles_per_vector = self.costs.size_penalty_cycles * (3 if self.target.lanes < 16 else 1)
        return vector_count * cycles_per_vector * (1 + weight_bytes / _LARGE_WEIGHT_BYTES)

    def _count_blocks(self, channel_count: int) -> int:
        return math.ceil(channel_count / self.target.lanes)

    def _count_panels(self, tile: RegisterTile) -> int:
        return math.ceil(self._count_blocks(self.output_count) / tile.block_count)

    def _estimate_gemm_cycles(self, gemm: _GemmVariant, row_count: int) -> float:
        """Return the cost of one point's GEMM for `row_count` tiles, with its operands in the cache."""
        tile, depth = gemm.tile, self.input_count / gemm.tile.depth_lanes
        pass_count = math.ceil(row_count / tile.pixels)
        height = max(get_tile_heights(tile)[0], row_count / pass_count)
        if gemm.is_16bit:
            cycles = estimate_16bit_cycles(self.target, np.arange(self.input_count), self.output_count)
            return 1.25 * pass_count * height * cycles
        # In units of an FMA. The loads of inputs and of weights may be the limit.
        load_cost = 1.6 * (height + gemm.tap_count * tile.vectors) + 5 * (gemm.tap_count > 1)
        row_cost = 1.5 + max(load_cost, (height + gemm.tap_count - 1) * tile.vectors)
        store_cost = 5 * height * tile.vectors * math.ceil(depth / gemm.choose_block_depth(self.input_count))
        pass_cycles = (depth * row_cost + store_cost) * get_fma_cycles(self.target)
        return self._count_panels(tile) * pass_count * pass_cycles

    def _create_tiling(
        self,
        gemm: _GemmVariant,
        y: WinogradScheme,
        x: WinogradScheme,
        tile_count: int,
        tile_rows: int,
        chunk_size: int,
    ) -> WinogradTiling:
        costs, vector_bytes, is_lazy = self.costs, 4 * self.target.lanes, gemm.tap_count > 1
        point_count = y.point_count * x.point_count
        matrix_count = count_matrices(y) * (1 if is_lazy else count_matrices(x))
        depth = self.input_count // (2 if gemm.is_16bit else gemm.tile.depth_lanes)
        weight_bytes = matrix_count * self._count_panels(gemm.tile) * depth * gemm.row_bytes
        input_vectors = point_count * self._count_blocks(self.input_count)
        sum_vectors = y.sum_count * x.sum_count * self._count_blocks(self.output_count)
        panel_bytes = chunk_size * max(input_vectors, sum_vectors) * vector_bytes

        # Weights that overflow L2 are fetched for each chunk, and evict the panel. A fetch overlaps only with
        # the GEMMs of one matrix, which may be those of several points.
        gemm_cycles, cache_bytes = self._estimate_gemm_cycles(gemm, chunk_size), self.target.l2_cache_bytes
        miss_ratio = min(max(0, 2 * (weight_bytes + 2 * panel_bytes) / cache_bytes - 2), 1)
        overlap_cycles = gemm_cycles * (matrix_count if y.stride * x.stride > 1 else point_count)
        fetch_cycles = weight_bytes * costs.memory_cycles_per_byte
        refetch_cycles = (
            fetch_cycles * miss_ratio * (1 if weight_bytes > 2 * cache_bytes else _L3_FETCH_FRACTION)
        )
        chunk_count = max(1, tile_count / chunk_size)
        cycles = max(0, fetch_cycles - overlap_cycles)
        cycles += (chunk_count - 1) * max(0, refetch_cycles - overlap_cycles)
        cycles += chunk_count * (point_count * gemm_cycles + weight_bytes * costs.stream_cycles_per_byte)

        spill_cycles = (2 * miss_ratio + 2 * panel_bytes / cache_bytes) * costs.stream_cycles_per_byte
        vector_cycles = costs.transform_cycles * (y.sum_count + x.sum_count) + vector_bytes * spill_cycles
        cycles += tile_count * (input_vectors + sum_vectors) * vector_cycles
        cycles += self._get_size_penalty(weight_bytes)
        sizes = tile_rows, chunk_size, weight_bytes, panel_bytes
        block_depth = gemm.choose_block_depth(self.input_count)
        return WinogradTiling(cycles, y, x, *sizes, gemm.tile, gemm.is_16bit, is_lazy, block_depth)


def _balance_chunks(row_count: int, row_size: int, capacity: int) -> tuple[int, int]:
    """Return how many rows of `row_size` tiles nearly fill `capacity`, and a balanced chunk size."""
    group_count = row_count // min(row_count, math.ceil(0.8 * capacity / row_size))
    tile_row_count = math.ceil(row_count / group_count)
    tile_count = tile_row_count * row_size
    return tile_row_count, math.ceil(tile_count / math.ceil(tile_count / capacity))
