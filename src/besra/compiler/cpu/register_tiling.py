"""Chooses the register tile of the CPU's GEMM micro-kernel."""

import math

from besra.jit.target import Target
from besra.kernels.gemm_operands import RegisterTile

_MAX_UNROLL = 4
_MAX_VECTORS = 5
# Costs in FMA instructions, measured on Skylake.
_LOAD_COST = 1.4  # of a load, where the load ports are the limit
_OVERLAPPED_LOAD_COST = 0.15
_LANE_ADDITION_COST = 3  # two shuffles and an addition


def choose_tile(
    target: Target,
    output_count: int,
    is_int8: bool = False,
    depth: int = 1,
    run_length: int = 1,
    is_16bit: bool = False,
) -> RegisterTile:
    """Return the tile that fits the registers, and minimizes the cost of unused lanes and of loads.

    The `depth` inputs of a pixel are adjacent in memory in runs of `run_length`.
    """

    def create_tile(vector_count: int, depth_lanes: int) -> RegisterTile:
        # Besides the accumulators: one row of weights, the broadcast input and, without FMA, a product.
        reserved = vector_count + 1 + (target.name == "baseline")
        if is_int8 and not target.int8_dot:  # PMADDUBSW's product and a vector of ones, or else the odd bytes
            reserved = vector_count + 3 + vector_count * (target.architecture != "x86")
        reserved += is_16bit and not target.int8_dot and target.name == "avx2"  # PMADDWD's product
        pixel_count = min(16, max(1, (target.register_count - reserved) // vector_count), 24 // vector_count)
        unroll = math.gcd(_MAX_UNROLL, run_length // depth_lanes)
        return RegisterTile(pixel_count, vector_count, target.lanes, depth_lanes, unroll)

    def count_vectors(depth_lanes: int) -> int:
        return math.ceil(output_count * depth_lanes / target.lanes)

    def estimate_cost(tile: RegisterTile) -> float:
        weight_loads = tile.vectors / tile.pixels  # they count twice, as they come from a slower cache
        fma_cost = tile.vectors + _OVERLAPPED_LOAD_COST * (1 + 2 * weight_loads)
        cost = depth / tile.depth_lanes * max(fma_cost, _LOAD_COST * (1 + weight_loads))
        for level in range(1, tile.depth_lanes.bit_length()):
            cost += _LANE_ADDITION_COST * math.ceil(tile.vectors / 2**level)
        return math.ceil(count_vectors(tile.depth_lanes) / tile.vectors) * cost

    tiles = [create_tile(vector_count, 1) for vector_count in range(1, _MAX_VECTORS + 1)]
    # With several lanes per channel, the outputs must fit one panel, which may then end within a block.
    lane_counts = [
        n for n in (2, 4) if not is_int8 and run_length % n == 0 and count_vectors(n) <= _MAX_VECTORS
    ]
    return min(tiles + [create_tile(count_vectors(n), n) for n in lane_counts], key=estimate_cost)
