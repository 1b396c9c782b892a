"""Attention and deformable attention on the CPU."""

import math
from collections.abc import Iterator

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.matmul import make_rows_contiguous
from besra.compiler.steps import TaskMemory
from besra.compiler.views import NHWC, StridedView
from besra.graph import Layer, Pin
from besra.graph.operators.fused import FusedAttention, WeightedGridSample
from besra.jit import Call
from besra.jit.target import Target
from besra.kernels.cpu.attention import AttentionTile, HeadMatrices, compute_attention, count_scratch_floats
from besra.kernels.cpu.deformable import TAP_BYTES, sum_grid_samples
from besra.kernels.indexing import GridSampleAxis

_SOFTMAX_OPERATIONS = 14  # vector instructions per vector of scores


def lower_attention(lowering: Lowering, layer: Layer, op: FusedAttention) -> RuleResult:
    *batch_shape, query_count, value_channels = layer.tensors[0].shape
    heads = math.prod(batch_shape[:-1]), math.prod(batch_shape[-1:])
    key_count, query_channels = layer.inputs[1].shape[-2:]

    def describe_operand(pin: Pin, row_count: int) -> HeadMatrices:
        x = make_rows_contiguous(lowering, lowering.get_strided(pin))
        x = x.broadcast_to((*batch_shape, row_count, x.shape[-1]))
        return _to_head_matrices(lowering.reshape(x, (*heads, *x.shape[-2:])))

    row_counts = query_count, key_count, key_count, key_count
    queries, keys, values, *biases = map(describe_operand, layer.inputs, row_counts)
    operands = queries, keys, values, next(iter(biases), None)
    # With the heads of a token adjacent, the output projection reads them in place.
    result = StridedView.allocate((*heads, query_count, value_channels), order=(0, 2, 1, 3))
    target, tile = (
        _to_head_matrices(result),
        _choose_tile(lowering.target, query_count, query_channels, value_channels),
    )
    scratch_bytes = 4 * count_scratch_floats(key_count, tile)

    def emit(memory: TaskMemory, panels: range) -> Iterator[Call]:
        task = memory.allocate_scratch(scratch_bytes), panels.start, panels.stop
        yield compute_attention(*operands, target, heads[1], op.scale, op.replaces_nan, *task, tile)

    panel_count = math.prod(heads) * math.ceil(query_count / tile.width)
    vector_cycles = (query_channels + value_channels + _SOFTMAX_OPERATIONS) / 2
    lowering.add_step(panel_count, emit, cycles=panel_count * tile.vectors * key_count * vector_cycles)
    return lowering.reshape(result, layer.tensors[0].shape)


def lower_weighted_grid_sample(lowering: Lowering, layer: Layer, op: WeightedGridSample) -> RuleResult:
    x, grid, weights, *addends = map(lowering.get_strided, layer.inputs)
    batch_size, channel_count, query_count = shape = layer.tensors[0].shape
    point_count, lanes = weights.shape[3], lowering.lanes
    if x.strides[1] != 1:
        x = lowering.emit_copy(x, StridedView.allocate(x.shape, order=NHWC))
    y_axis, x_axis = (
        GridSampleAxis(x.shape[axis], x.strides[axis], *op.sample.get_pixel_transform(x.shape[axis]))
        for axis in (2, 3)
    )

    def describe_operand(x: StridedView) -> HeadMatrices:
        rows = lowering.reshape(x, (1, batch_size, query_count, x.size // batch_size // query_count))
        return _to_head_matrices(make_rows_contiguous(lowering, rows))

    # The images are attention heads. With those of a query adjacent, the projection reads them in place.
    result = StridedView.allocate(shape, order=(2, 0, 1))
    target, *partial_sums = (describe_operand(y.transpose((0, 2, 1))) for y in (result, *addends))
    source = x.address, x.strides[0], y_axis, x_axis
    operands = describe_operand(grid), describe_operand(weights), next(iter(partial_sums), None), target

    def emit(memory: TaskMemory, vectors: range) -> Iterator[Call]:
        scratch = memory.allocate_scratch(TAP_BYTES * point_count * lanes)
        yield sum_grid_samples(op.sample, *source, *operands, scratch, vectors.start, vectors.stop, lanes)

    cycles = weights.size * (10 + 6 * math.ceil(channel_count / lanes))
    lowering.add_step(batch_size * math.ceil(query_count / lanes), emit, cycles)
    return result


def _to_head_matrices(x: StridedView) -> HeadMatrices:
    (batch_stride, head_stride, row_stride, _), (_, _, row_count, column_count) = x.strides, x.shape
    strides = batch_stride, head_stride, row_stride
    return HeadMatrices(x.address, *strides, row_count, column_count, has_one_column=column_count == 1)


def _choose_tile(target: Target, query_count: int, query_channels: int, value_channels: int) -> AttentionTile:
    row_count = target.register_count // 4
    channel_count = max(n for n in range(1, row_count + 1) if value_channels % n == 0)

    def estimate_cost(tile: AttentionTile) -> float:
        return math.ceil(query_count / tile.width) * (tile.vectors + 0.5)  # the broadcasts cost half a vector

    tiles = (
        AttentionTile(row_count, channel_count, n, target.lanes, query_channels, value_channels)
        for n in (3, 2)
    )
    return min(tiles, key=estimate_cost)
