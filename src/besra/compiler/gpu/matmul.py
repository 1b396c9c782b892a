"""Matrix products on a GPU: the portable kernel, and the tensor-core tiles that may replace it."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from besra.compiler.gpu.context import VECTOR_BYTES
from besra.compiler.gpu.conv_portable import choose_block_tile
from besra.compiler.gpu.mma_tiles import GemmSize, list_warp_tiles
from besra.compiler.gpu.mma_weights import pack_mma_weights
from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.matmul import get_batched_matrices
from besra.compiler.lowering.padding import get_length_hint
from besra.compiler.memory_planner import Address
from besra.compiler.steps import Alternatives, OutputLocations
from besra.compiler.views import StridedView
from besra.graph import FLOAT, Layer
from besra.graph.operators import MatMul, Unary
from besra.graph.operators.fused import FusedMatMul
from besra.jit import Call
from besra.jit.mma import MmaShape, select_mma_shape
from besra.kernels.arithmetic import parameterize_epilogue
from besra.kernels.gpu.gemm import BLOCK_WIDTH, multiply_tiles
from besra.kernels.gpu.matmul_mma import multiply_mma
from besra.kernels.gpu.matrices import ALIGNED_LANES, ProductOutput, StridedMatrices
from besra.kernels.gpu.mma_gemm import MmaWeights, WarpTile, count_steps

_MIN_HALF_PRECISION_WIDTH = 16
"""A product with less depth or fewer columns keeps float32's accuracy. It is cheap, and may compute boxes."""


def describe_matrices(x: StridedView, uses_vectors: bool = True) -> StridedMatrices:
    """Return the kernel operand for [outer, inner, row, column]."""
    strides = [stride for size, stride in zip(x.shape[:3], x.strides, strict=False) if size > 1]
    has_whole_vectors = x.strides[3] == 1 and math.gcd(*strides, x.shape[3]) % ALIGNED_LANES == 0
    is_aligned = uses_vectors and has_whole_vectors and x.address.offset % VECTOR_BYTES == 0
    (outer, inner, row, column), (row_count, column_count) = x.strides, x.shape[2:]
    return StridedMatrices(x.address, outer, inner, row, column, row_count, column_count, is_aligned)


def transpose_matrices(x: StridedView) -> StridedView:
    return x.transpose((0, 1, 3, 2))


class MatrixProduct(NamedTuple):
    """result = activations(left @ right + bias) + residual, for [outer, inner, row, column]."""

    left: StridedView
    right: StridedView
    result: StridedView
    bias: StridedView | None = None
    activations: tuple[Unary, ...] = ()
    residual: StridedView | None = None
    valid_row_count: Address | None = None

    def describe_output(self, lowering: Lowering, uses_vectors: bool) -> ProductOutput:
        column_count, describe = self.result.shape[3], partial(describe_matrices, uses_vectors=uses_vectors)
        bias = self.bias or lowering.add_constant_tensor(np.zeros(column_count, FLOAT))
        residual = describe(self.residual) if self.residual else None
        activations = parameterize_epilogue(self.activations, lowering.target)
        return ProductOutput(
            describe(bias.broadcast_to((1, 1, 1, column_count))), activations, residual, describe(self.result)
        )

    def emit_portable(self, lowering: Lowering) -> Call:
        outer_count, inner_count, row_count, column_count = self.result.shape
        matrix_count = outer_count * inner_count
        tile = choose_block_tile(lowering.target, matrix_count * row_count, column_count)
        left, right = (describe_matrices(x, uses_vectors=False) for x in (self.left, self.right))
        output = self.describe_output(lowering, uses_vectors=False)
        call = multiply_tiles(left, right, output, self.valid_row_count, matrix_count, inner_count, tile)
        row_tile_count = matrix_count * math.ceil(row_count / BLOCK_WIDTH / tile.pixels)
        return call._replace(
            block_count=row_tile_count * math.ceil(column_count / BLOCK_WIDTH / tile.vectors)
        )


def lower_matmul(lowering: Lowering, layer: Layer, op: MatMul) -> RuleResult:
    a, b = (x.broadcast_to((1, *x.shape)) for x in get_batched_matrices(lowering, layer))
    result = StridedView.allocate((*a.shape[:3], b.shape[3]))
    bias, residual = [*map(lowering.get_strided, layer.inputs[2:]), None, None][:2]
    activations = op.activations if isinstance(op, FusedMatMul) else ()
    residual = residual and lowering.reshape(residual, result.shape)
    hint = get_length_hint(lowering, layer.inputs[0])
    product = MatrixProduct(a, b, result, bias, activations, residual, hint)
    step = lowering.add_step(1, lambda *_: [product.emit_portable(lowering)], cycles=0)
    is_half = lowering.target.is_half_precision and min(b.shape[2:]) >= _MIN_HALF_PRECISION_WIDTH
    if shape := select_mma_shape(lowering.target.compute_capability, is_half):
        step.alternatives = _list_alternatives(lowering, layer, product, shape)
    return lowering.reshape(result, layer.tensors[0].shape)


def _list_alternatives(
    lowering: Lowering, layer: Layer, product: MatrixProduct, shape: MmaShape
) -> Alternatives:
    (_, matrix_count, row_count, depth), column_count = product.left.shape, product.result.shape[3]
    size = GemmSize(row_count, column_count, count_steps(depth, shape), matrix_count)
    weights = layer.inputs[1].value if matrix_count == 1 else None
    left, transposed = map(describe_matrices, (product.left, transpose_matrices(product.right)))
    output = product.describe_output(lowering, uses_vectors=True)

    def emit_calls(tile: WarpTile) -> list[Call]:
        right: MmaWeights | StridedMatrices = transposed
        if weights is not None:
            right = pack_mma_weights(lowering, weights.reshape(1, depth, column_count).mT, tile, shape)
        counts = product.valid_row_count, matrix_count, size.step_count
        call = multiply_mma(left, right, output, *counts, size.create_grid(tile), shape)
        return [call._replace(block_count=size.count_blocks(tile))]

    tiles = list_warp_tiles(lowering, size)
    operands = left, transposed, output.bias, output.residual, output.target
    layouts = [x and (x.row_stride, x.column_stride, x.is_aligned) for x in operands]
    key = size, depth, tiles, layer.op, layouts, weights is None, product.valid_row_count is None
    locations = OutputLocations.from_rows(product.result)
    return Alternatives(key, [partial(emit_calls, x) for x in tiles], locations, product.valid_row_count)
