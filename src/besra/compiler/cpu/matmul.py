"""Matrix products on the CPU."""

import math

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.gemm_algorithms import is_16bit_fastest
from besra.compiler.cpu.int8_costs import prefers_int8_product
from besra.compiler.cpu.packed_gemm import lower_packed_matmul
from besra.compiler.cpu.register_tiling import choose_tile
from besra.compiler.cpu.weight_packing import prefers_16bit, recover_integers
from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.matmul import get_batched_matrices, make_rows_contiguous
from besra.compiler.lowering.padding import get_length_hint
from besra.compiler.views import StridedView
from besra.graph import FLOAT, Layer, Shape
from besra.graph.operators import MatMul
from besra.graph.operators.fused import FusedMatMul
from besra.graph.operators.padding import HintLength
from besra.jit import Call
from besra.jit.target import Target
from besra.kernels.arithmetic import parameterize_epilogue
from besra.kernels.cpu.matmul import multiply_matrices
from besra.kernels.gemm_operands import (
    BatchedMatrix,
    GemmWeights,
    MatrixEpilogue,
    RegisterTile,
    pack_weight_panels,
)

_MIN_CONVERTED_SIZE = 32  # rows and depth; a smaller product does not pay for changing the layout
_MIN_PACKED_ROWS = 128  # with fewer, smaller weights gain more than fewer multiplications
_MAX_TILE_ROWS = 8  # each needs an address register, and x86 has few
_L2_BYTES_PER_DEPTH = 2048  # two panels of weights and a chunk of inputs, with half of L2 to spare


def prefers_convolution(target: Target, layer: Layer) -> bool:
    """Return whether a product with constant weights gains from the int8 or 16-bit convolution kernels."""
    a, filters = layer.inputs[0], np.asarray(layer.inputs[1].value).T
    (output_count, depth), row_count = filters.shape, math.prod(a.shape[:-1])
    if isinstance(a.op, HintLength) or min(row_count, depth) < _MIN_CONVERTED_SIZE:
        return False
    may_be_quantized = recover_integers(filters[:1])  # one filter rules out a float layer, at little cost
    if may_be_quantized and prefers_int8_product(target, filters):
        return True
    if is_16bit_fastest(target, depth, output_count):
        return True
    return row_count < _MIN_PACKED_ROWS and prefers_16bit(target, np.arange(depth), output_count, row_count)


def lower_matmul(lowering: CpuLowering, layer: Layer, op: MatMul) -> RuleResult:
    if isinstance(op, FusedMatMul) and (result := lower_packed_matmul(lowering, layer, op)):
        return result
    a, b = get_batched_matrices(lowering, layer)
    batch_size, row_count, depth = a.shape
    tile = choose_tile(lowering.target, b.shape[2])
    tile = tile._replace(pixels=min(tile.pixels, row_count, _MAX_TILE_ROWS))
    arguments, result = _build_gemm_arguments(lowering, layer, make_rows_contiguous(lowering, a), b, tile)
    max_depth = lowering.target.l2_cache_bytes // _L2_BYTES_PER_DEPTH
    block_depth = math.ceil(depth / math.ceil(depth / max_depth))
    has_partial_panel = b.shape[2] % (tile.vectors * tile.lanes) > 0
    valid_row_count = get_length_hint(lowering, layer.inputs[0])

    def emit(rows: range) -> Call:
        tiling = block_depth, tile, has_partial_panel
        return multiply_matrices(*arguments, valid_row_count, rows.start, rows.stop, *tiling)

    cycles = result.size * depth / 2 / tile.lanes
    lowering.add_parallel_step(batch_size * row_count, emit, cycles).row_alignment = tile.pixels
    return result


def _build_gemm_arguments(
    lowering: Lowering, layer: Layer, a: StridedView, b: StridedView, tile: RegisterTile
) -> tuple[tuple[BatchedMatrix, GemmWeights, int, MatrixEpilogue, BatchedMatrix], StridedView]:
    """Pack B for `tile`. Return the kernel's leading arguments, and the result."""
    packed, depth = _pack_matrices(lowering, layer, b, tile), a.shape[2]
    result = StridedView.allocate((*a.shape[:2], b.shape[2]))
    offsets = lowering.add_constant((np.arange(depth) * a.strides[2]).astype(np.int32))
    right = GemmWeights(packed.address, packed.shape[1], offsets, depth)
    epilogue = _build_epilogue(lowering, layer, result.shape)
    arguments = _to_batched_matrix(a), right, packed.strides[0], epilogue, _to_batched_matrix(result)
    return arguments, lowering.reshape(result, layer.tensors[0].shape)


def _to_batched_matrix(x: StridedView) -> BatchedMatrix:
    """Return the kernel operand for [batch, row, column]."""
    return BatchedMatrix(x.address, x.strides[0], x.strides[1], *x.shape[1:])


def _build_epilogue(lowering: Lowering, layer: Layer, shape: Shape) -> MatrixEpilogue:
    activations = parameterize_epilogue(
        layer.op.activations if isinstance(layer.op, FusedMatMul) else (), lowering.target
    )
    if not layer.inputs[3:]:
        return MatrixEpilogue(activations, None)
    residual = make_rows_contiguous(lowering, lowering.reshape(lowering.get_strided(layer.inputs[3]), shape))
    return MatrixEpilogue(activations, _to_batched_matrix(residual))


def _pack_matrices(lowering: Lowering, layer: Layer, b: StridedView, tile: RegisterTile) -> StridedView:
    """Return B as [batch, panel, 1 + depth, column in the panel], with the bias in each panel's first row."""
    batch_size, depth, column_count = b.shape
    panel_width = tile.vectors * tile.lanes
    weights, *bias = [pin.value for pin in layer.inputs[1:3]]
    zeros = np.zeros(column_count, FLOAT)
    biases = bias[0] if bias else zeros
    if weights is not None and biases is not None and batch_size == 1:
        filters = np.column_stack([biases, weights.reshape(depth, column_count).T])
        return lowering.add_constant_tensor(pack_weight_panels(filters, tile)[None])
    packed = StridedView.allocate((batch_size, math.ceil(column_count / panel_width), 1 + depth, panel_width))
    bias_row = lowering.get_strided(layer.inputs[2]) if bias else lowering.add_constant_tensor(zeros)
    _copy_to_panels(lowering, bias_row.broadcast_to(b.slice_axis(1, 0, 1).shape), packed.slice_axis(2, 0, 1))
    _copy_to_panels(lowering, b, packed.slice_axis(2, 1))
    return packed


def _copy_to_panels(lowering: Lowering, matrices: StridedView, panels: StridedView) -> None:
    panel_width = panels.shape[3]
    full_count, remainder = divmod(matrices.shape[2], panel_width)
    for first, count, width in [(0, full_count, panel_width), (full_count, 1, remainder)]:
        if count and width:
            source = matrices.slice_axis(2, first * panel_width, first * panel_width + count * width)
            destination = panels.slice_axis(1, first, first + count).slice_axis(3, 0, width)
            lowering.emit_copy(source.split_axis(2, width).transpose((0, 2, 1, 3)), destination)
