"""Selects an algorithm of `kernels.cpu.packed_gemm` for a large product, and prepares its weights."""

import math

import numpy as np

from besra.compiler.cpu.register_tiling import choose_tile
from besra.compiler.cpu.weight_packing import (
    estimate_16bit_cycles,
    get_fma_cycles,
    is_integer_valued,
)
from besra.compiler.lowering.context import Lowering
from besra.graph import Array, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FakeQuantize, FusedConv
from besra.graph.passes.patterns import get_last_operator, skip_reshapes
from besra.jit.target import Target
from besra.kernels.cpu.packed_gemm import GemmAlgorithm
from besra.kernels.cpu.sparse_gemm import ZeroSkipping
from besra.kernels.cpu.strassen import Strassen
from besra.kernels.gemm_operands import RegisterTile

MAX_BLOCK_DEPTH = 384
"""A greater depth is cache-blocked."""
_SPARSE_TILE_VECTORS = 8  # enough FMAs per mask bit to hide their latency
_MAX_16BIT_COST = 0.75  # relative to an ordinary float32 GEMM
_MIN_SPARSE_PIXELS = 16  # fewer do not amortize loading a slab of weights
_MIN_LANES = 8  # CPUs with narrower vectors have more FMA units, and no more bandwidth per FMA
_MIN_SCALE = 2.0**-60


def choose_algorithm(lowering: Lowering, layer: Layer, filters: Array, width: int) -> GemmAlgorithm | None:
    """Return None if an ordinary GEMM is faster. `filters` is [output, depth]; a row has `width` pixels."""
    target, costs, lanes = lowering.target, lowering.options.cost_model, lowering.lanes
    (output_count, depth), x = filters.shape, layer.inputs[0]
    pixel_count, tap_count = layer.tensors[0].size // output_count, math.prod(layer.inputs[1].shape[2:])
    if is_16bit_fastest(target, depth, output_count):
        return None

    tile = RegisterTile(target.register_count // 16, _SPARSE_TILE_VECTORS, lanes)
    is_large = min(depth, output_count) >= costs.min_sparse_size and pixel_count >= _MIN_SPARSE_PIXELS
    sizes = (output_count, tile.vectors * lanes), (depth // tap_count, ZeroSkipping.slab_depth)
    has_little_padding = all(-size % multiple <= size / 4 for size, multiple in sizes)
    if is_large and has_little_padding and _is_rectified(x):
        return ZeroSkipping(tile) if np.isfinite(filters).all() else None

    if isinstance(layer.op, FusedConv) and layer.op.has_unrelated_pixels:
        return None
    # Besides the products: the sums of inputs and of outputs, a matrix's row scales, and larger weights.
    input_cost = (3 if isinstance(layer.op, FusedConv) else 4) / output_count
    sums = max(lanes, _MIN_LANES) * (input_cost + 1 / min(depth, MAX_BLOCK_DEPTH)) + 5 / pixel_count
    cost = 7 / 8 * 2 * math.ceil(width / 2) / width + costs.strassen_sum_cost * sums
    if tap_count == 1 and cost < 1:  # with more taps, Winograd saves more
        is_inexact = np.isfinite(filters).all() and not is_integer_valued(filters)
        return Strassen(choose_tile(target, math.ceil(output_count / 2))) if is_inexact else None
    return None


def is_16bit_fastest(target: Target, depth: int, output_count: int) -> bool:
    """Return whether half precision is enabled, and saves a large product more than these algorithms do."""
    fp32_cycles = depth * output_count / target.lanes * get_fma_cycles(target)
    cycles = estimate_16bit_cycles(target, np.arange(depth), output_count)
    return target.is_half_precision and cycles < _MAX_16BIT_COST * fp32_cycles


def _is_rectified(x: Pin) -> bool:
    """Return whether negative values of `x` were replaced by 0. Trained networks make most values so."""
    match get_last_operator(skip_reshapes(x, slice(0)).layer):
        case ops.Relu() | ops.Clip(min=0) | FakeQuantize(low=0):
            return True
    return False


def equilibrate_filters(filters: Array) -> tuple[Array, Array]:
    """Return a power of two for each input and each output, whose removal leaves weights of similar sizes.

    Channels that Strassen's algorithm adds then have similar magnitudes, so each keeps its precision.
    """

    def round_to_power(maxima: Array) -> Array:
        return np.asarray(np.ldexp(np.float32(0.5), np.frexp(maxima.clip(_MIN_SCALE))[1]))

    magnitudes = abs(filters)
    scales = round_to_power(magnitudes.max(1))
    magnitudes /= scales[:, None]
    return round_to_power(magnitudes.max(0)), scales


def pack_filters(filters: Array, algorithm: GemmAlgorithm) -> Array:
    """Return [panel, product, slab, row, vector, lane], with zeros in the rest of the last panel."""
    tile, count = algorithm.tile, algorithm.split_count
    padded = np.pad(filters, [(0, -len(filters) % (count * tile.vectors * tile.lanes)), (0, 0)])
    slabs = filters.shape[1] // algorithm.slab_depth, count, algorithm.slab_depth // count
    parts = padded.reshape(-1, tile.vectors, count, tile.lanes, *slabs).transpose(5, 2, 0, 4, 6, 1, 3)
    return np.stack(algorithm.combine_weights(np.ascontiguousarray(parts)), 1)
