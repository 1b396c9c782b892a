"""Attention and deformable attention on a GPU."""

import math
from functools import partial
from typing import NamedTuple

from besra.compiler.gpu.matmul import MatrixProduct, describe_matrices, transpose_matrices
from besra.compiler.gpu.mma_tiles import GemmSize
from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.indexing import get_axis_view
from besra.compiler.lowering.reductions import choose_row_layout
from besra.compiler.steps import Alternatives, OutputLocations
from besra.compiler.views import StridedView
from besra.graph import Layer, Pin
from besra.graph.operators.fused import Affine, FusedAttention, WeightedGridSample
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.jit.mma import MMA_ROWS, MmaShape, select_mma_shape
from besra.kernels.gpu.attention_mma import CHANNEL_CHUNK_SIZE, attend_mma
from besra.kernels.gpu.deformable import sum_point_samples
from besra.kernels.gpu.mma_gemm import WarpTile, count_steps
from besra.kernels.indexing import GridSampleAxis
from besra.kernels.reductions import softmax_rows

_MAX_QUERY_CHANNELS = 128  # a warp keeps its queries in registers
_WARPS_PER_BLOCK = 4


class _AttentionOperands(NamedTuple):
    """Each is [batch, head, row, column]."""

    queries: StridedView
    keys: StridedView
    values: StridedView
    bias: StridedView | None
    """[..., query, key]"""
    result: StridedView


def lower_attention(lowering: Lowering, layer: Layer, op: FusedAttention) -> RuleResult:
    *batch_shape, query_count, value_channels = layer.tensors[0].shape
    heads = math.prod(batch_shape[:-1]), math.prod(batch_shape[-1:])
    key_count, query_channels = layer.inputs[1].shape[-2:]

    def get_operand(pin: Pin, matrix_shape: tuple[int, ...]) -> StridedView:
        x = lowering.get_strided(pin).broadcast_to((*batch_shape, *matrix_shape))
        return lowering.reshape(x, (*heads, *matrix_shape))

    queries, keys, values = (get_operand(pin, pin.shape[-2:]) for pin in layer.inputs[:3])
    biases = (transpose_matrices(get_operand(pin, (key_count, query_count))) for pin in layer.inputs[3:])
    # With the heads of a token adjacent, the output projection reads them in place.
    result = StridedView.allocate((*heads, query_count, value_channels), order=(0, 2, 1, 3))
    operands = _AttentionOperands(queries, keys, values, next(biases, None), result)
    step = lowering.add_step(1, lambda *_: _emit_portable(lowering, op, operands), cycles=0)

    shape = select_mma_shape(lowering.target.compute_capability, lowering.target.is_half_precision)
    if shape and query_channels <= _MAX_QUERY_CHANNELS:
        has_spare_registers = query_channels <= _MAX_QUERY_CHANNELS // 2
        chunk_count = 2 if has_spare_registers and value_channels > CHANNEL_CHUNK_SIZE else 1
        fragment_count = chunk_count * CHANNEL_CHUNK_SIZE // MMA_ROWS
        tiles = [WarpTile(2, fragment_count, n, _WARPS_PER_BLOCK // n, 1) for n in (_WARPS_PER_BLOCK, 1)]
        key = op, [x and (x.shape, x.strides, describe_matrices(x).is_aligned) for x in operands]
        emitters = [partial(_emit_fused, op, operands, tile, shape) for tile in tiles]
        step.alternatives = Alternatives(key, emitters, OutputLocations.from_rows(result))
    return lowering.reshape(result, layer.tensors[0].shape)


def _emit_portable(lowering: Lowering, op: FusedAttention, operands: _AttentionOperands) -> list[Call]:
    queries, keys, values, bias, result = operands
    row_count, key_count = math.prod(queries.shape[:3]), keys.shape[2]
    scores, weights = (StridedView.allocate((*queries.shape[:3], key_count)) for _ in range(2))
    layout = choose_row_layout(lowering.target, key_count)
    rows = scores.address, key_count, weights.address, row_count, key_count
    scaling = (Affine(op.scale, 0),)
    return [
        MatrixProduct(queries, transpose_matrices(keys), scores, None, scaling, bias).emit_portable(lowering),
        limit_grid(softmax_rows(*rows, layout, op.replaces_nan), row_count * layout.thread_count),
        MatrixProduct(weights, values, result).emit_portable(lowering),
    ]


def _emit_fused(
    op: FusedAttention, operands: _AttentionOperands, tile: WarpTile, shape: MmaShape
) -> list[Call]:
    batch_size, head_count, query_count, value_channels = operands.result.shape
    step_count = count_steps(operands.queries.shape[3], shape)
    size = GemmSize(query_count, value_channels, step_count, batch_size * head_count)
    queries, keys, values, target = map(describe_matrices, (*operands[:3], operands.result))
    bias = describe_matrices(operands.bias, uses_vectors=False) if operands.bias else None
    options = op.scale, op.replaces_nan, step_count, size.create_grid(tile), shape
    call = attend_mma(queries, keys, values, bias, target, head_count, *options)
    return [call._replace(block_count=size.count_blocks(tile))]


def lower_weighted_grid_sample(lowering: Lowering, layer: Layer, op: WeightedGridSample) -> RuleResult:
    x, grid, weights, *addends = map(lowering.get_strided, layer.inputs)
    image_count, channel_count, query_count = shape = layer.tensors[0].shape
    points_shape = image_count, query_count, weights.shape[3]
    y_axis, x_axis = (
        GridSampleAxis(x.shape[axis], x.strides[axis], *op.sample.get_pixel_transform(x.shape[axis]))
        for axis in (2, 3)
    )
    per_point = grid.slice_axis(3, 0, 1), grid.slice_axis(3, 1), weights
    grid_x, grid_y, point_weights = (get_axis_view(lowering.reshape(y, points_shape)) for y in per_point)
    # The images are attention heads. With those of a query adjacent, the projection reads them in place.
    result = StridedView.allocate(shape, order=(2, 0, 1))
    target, *partial_sums = (get_axis_view(y.transpose((0, 2, 1))) for y in (result, *addends))
    source = x.address, x.strides[0], x.strides[1], y_axis, x_axis
    operands = grid_x, grid_y, point_weights, next(iter(partial_sums), None), target
    call = sum_point_samples(
        op.sample, *source, *operands, image_count, query_count, channel_count, points_shape[2]
    )
    lowering.add_unpartitioned_step(limit_grid(call, result.size))
    return result
