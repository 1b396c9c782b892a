"""Operators that work along entire axes: reductions, softmax and layer normalization."""

import math

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.memory_planner import Address
from besra.compiler.views import StridedView
from besra.graph import FLOAT, Layer, Shape
from besra.graph import operators as ops
from besra.graph.operators.fused import RmsNormalization
from besra.jit import Call
from besra.jit.gpu_intrinsics import BLOCK_SIZE, WARP_SIZE, limit_grid
from besra.jit.target import Target
from besra.kernels.reductions import RowLayout, normalize_rows, reduce_columns, reduce_rows, softmax_rows

_ELEMENTS_PER_THREAD = 8


def choose_row_layout(target: Target, length: int) -> RowLayout:
    """Without warp shuffles, each thread reads the partial results of all others, so fewer share a row."""
    if not target.multiprocessor_count or length <= _ELEMENTS_PER_THREAD:
        return RowLayout(target.lanes)
    has_shuffles = target.compute_capability > 0
    counts = (8, WARP_SIZE, BLOCK_SIZE) if has_shuffles else (16,)
    thread_count = next((n for n in counts if length <= n * _ELEMENTS_PER_THREAD), counts[-1])
    return RowLayout(target.lanes, thread_count, has_shuffles)


def lower_reduction(lowering: Lowering, layer: Layer, op: ops.Reduce) -> RuleResult:
    if layer.tensors[0].dtype != FLOAT:
        return None
    x, lanes = lowering.get_strided(layer.inputs[0]), lowering.target.lanes
    kind, axes = type(op)(), op.get_reduced_axes(len(x.shape))  # one kernel serves all axes
    output_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if columns := _view_as_columns(x, axes, lanes):
        result = StridedView.allocate(output_shape, order=x.axis_order)
        row_count, length, width = columns.shape

        def emit(rows: range) -> Call:
            source, output = _locate_rows(columns, rows), result.address.advance_words(rows.start * width)
            call = reduce_columns(kind, *source, columns.strides[1], output, len(rows), length, width, lanes)
            return limit_grid(call, result.size)
    else:
        matrix, result = move_axes_last(lowering, x, axes, output_shape)
        row_count, length = matrix.shape
        layout = choose_row_layout(lowering.target, length)

        def emit(rows: range) -> Call:
            output = result.address.advance_words(rows.start)
            call = reduce_rows(kind, *_locate_rows(matrix, rows), output, len(rows), length, layout)
            return limit_grid(call, row_count * layout.thread_count)

    lowering.add_parallel_step(row_count, emit, cycles=20 * row_count + 2 * x.size / lanes)
    return lowering.reshape(result, layer.tensors[0].shape)


def lower_softmax(lowering: Lowering, layer: Layer, op: ops.Softmax) -> RuleResult:
    x, lanes = lowering.get_strided(layer.inputs[0]), lowering.target.lanes
    matrix, result = move_axes_last(lowering, x, op.get_reduced_axes(len(x.shape)), x.shape)
    row_count, length = matrix.shape
    layout = choose_row_layout(lowering.target, length)

    def emit(rows: range) -> Call:
        output = result.address.advance_words(rows.start * length)
        call = softmax_rows(*_locate_rows(matrix, rows), output, len(rows), length, layout)
        return limit_grid(call, row_count * layout.thread_count)

    lowering.add_parallel_step(row_count, emit, cycles=20 * row_count + 8 * x.size / lanes)
    return result


def lower_layer_norm(lowering: Lowering, layer: Layer, op: ops.LayerNormalization) -> RuleResult:
    x, *parameters = map(lowering.get_strided, layer.inputs)
    normalized_shape, lanes = x.shape[op.axis :], lowering.target.lanes
    if any(len(parameter.shape) > len(normalized_shape) for parameter in parameters):
        return None
    parameters.append(lowering.add_constant_tensor(np.zeros(normalized_shape, FLOAT)))
    scale, bias = (lowering.make_contiguous(p.broadcast_to(normalized_shape)).address for p in parameters[:2])
    matrix, result = _flatten_to_rows(lowering, x, math.prod(normalized_shape)), StridedView.allocate(x.shape)
    row_count, length = matrix.shape
    is_centered, layout = not isinstance(op, RmsNormalization), choose_row_layout(lowering.target, length)

    def emit(rows: range) -> Call:
        source, output = _locate_rows(matrix, rows), result.address.advance_words(rows.start * length)
        call = normalize_rows(
            *source, scale, bias, op.epsilon, output, len(rows), length, is_centered, layout
        )
        return limit_grid(call, row_count * layout.thread_count)

    lowering.add_parallel_step(row_count, emit, cycles=50 * row_count + 4 * x.size / lanes)
    return result


def move_axes_last(lowering: Lowering, x: StridedView, axes: Shape, shape: Shape) -> list[StridedView]:
    """Return `x` as a matrix whose rows span `axes`, and a new tensor of `shape` with the same axis order."""
    order = sorted(x.axis_order, key=lambda axis: axis in axes)
    length = math.prod(x.shape[axis] for axis in axes)
    return [_flatten_to_rows(lowering, x.transpose(order), length), StridedView.allocate(shape, order=order)]


def _flatten_to_rows(lowering: Lowering, x: StridedView, length: int) -> StridedView:
    """Return `x` as a matrix with contiguous rows of `length` elements."""
    matrix = lowering.reshape(x, (x.size // length, length))
    return matrix if matrix.strides[1] == 1 else lowering.make_contiguous(matrix)


def _view_as_columns(x: StridedView, axes: Shape, lanes: int) -> StridedView | None:
    """Return `x` as [outer, reduced, inner], if that needs no copy and the inner axis fills a vector."""
    if len(axes) != 1:
        return None
    ordered, index = x.transpose(x.axis_order), x.axis_order.index(axes[0])
    view = ordered.try_reshape((math.prod(ordered.shape[:index]), ordered.shape[index], -1))
    return view if view and view.strides[2] == 1 and view.shape[2] >= max(lanes, 2) else None


def _locate_rows(x: StridedView, rows: range) -> tuple[Address, int]:
    """Return the address of the first of `rows`, and the row stride."""
    return x.address.advance_words(rows.start * x.strides[0]), x.strides[0]
