"""Gathers and scatters with data-dependent indices. A kernel checks each index, and sets an error flag."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.loops import ELEMENT_TYPES, build_loop_nests
from besra.compiler.lowering.movement import lower_movement
from besra.compiler.lowering.padding import get_length_hint
from besra.compiler.views import StridedView
from besra.graph import Layer, Shape
from besra.graph import operators as ops
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.gather_scatter import IndexedAxis, IndexedNest, gather_elements, scatter_elements

_REDUCTIONS = {"add": ops.Add(), "mul": ops.Mul(), "max": ops.Max(), "min": ops.Min()}


def lower_gather(
    lowering: Lowering, layer: Layer, op: ops.Gather | ops.GatherElements | ops.GatherND
) -> RuleResult:
    if isinstance(op, ops.Gather) and (view := lower_movement(lowering, layer, op)):
        return view
    (result,), (x, indices) = lowering.allocate_outputs(), map(lowering.get_strided, layer.inputs)
    tensors, axes = _broadcast_operands(
        lowering, op, _view_as_integers(x), indices, _view_as_integers(result)
    )
    _add_nest_step(lowering, tensors, axes, gather_elements, cycles=2 * result.size)
    return result


def lower_scatter(lowering: Lowering, layer: Layer, op: ops.ScatterElements | ops.ScatterND) -> RuleResult:
    reduction, dtype = _REDUCTIONS.get(op.reduction), layer.tensors[0].dtype
    if reduction and (dtype not in ELEMENT_TYPES or dtype in (np.float16, np.bool)):
        return None
    x, indices, updates = map(lowering.get_strided, layer.inputs)
    gather: ops.GatherND | ops.GatherElements
    if isinstance(op, ops.ScatterND):
        gather, row_axis, order = ops.GatherND(), 0, []
        indices = lowering.reshape(indices, (-1, indices.shape[-1]))
        updates = lowering.reshape(updates, (-1, *x.shape[indices.shape[1] :]))
    else:
        gather, row_axis, order = ops.GatherElements(op.axis), op.axis, updates.axis_order
    result = data = StridedView.allocate(x.shape, dtype, order)
    if not reduction:
        x, updates, data = map(_view_as_integers, (x, updates, data))
    lowering.emit_copy(x, data)
    tensors, axes = _broadcast_operands(lowering, gather, data, indices, updates)
    row_count = 1 if _has_unique_indices(layer) else updates.shape[row_axis]
    strides = [x.strides[row_axis] * x.dtype.itemsize for x in (tensors[0], tensors[-1])]
    is_first_axis = row_axis == 0 and row_count > 1 and layer.inputs[2].shape[0] == row_count
    hint = get_length_hint(lowering, layer.inputs[2]) if is_first_axis else None
    first_rows = [x.slice_axis(row_axis, 0, 1) for x in tensors] if row_count > 1 else tensors

    def emit(nest: IndexedNest, lanes: int) -> Call:
        return scatter_elements(nest, row_count, hint, strides[0], strides[1], reduction, lanes)

    _add_nest_step(lowering, first_rows, axes, emit, cycles=2 * updates.size)
    return result


def _has_unique_indices(scatter: Layer) -> bool:
    """Return whether no two updates have the same destination, as in an exported slice assignment."""
    x, indices, _ = scatter.inputs
    if not isinstance(scatter.op, ops.ScatterND) or indices.value is None:
        return False
    rows = indices.value.reshape(-1, indices.shape[-1]) % x.shape[: indices.shape[-1]]
    return len(np.unique(np.ravel_multi_index(tuple(rows.T), x.shape[: indices.shape[-1]]))) == len(rows)


def create_indexed_axis(lowering: Lowering, shape: Shape, axis: int, stride: int) -> IndexedAxis:
    message = f"indices [{{}}] are out of bounds for axis {axis} of {list(shape)}"
    return IndexedAxis(shape[axis], stride, lowering.add_error_flag(message))


def _broadcast_operands(
    lowering: Lowering,
    op: ops.Gather | ops.GatherElements | ops.GatherND,
    x: StridedView,
    indices: StridedView,
    values: StridedView,
) -> tuple[list[StridedView], tuple[IndexedAxis, ...]]:
    """Return the tensors and the axes of an `IndexedNest`, each tensor with the shape of `values`."""
    shape = values.shape
    rank = len(x.shape)
    if isinstance(op, ops.GatherND):
        depth = indices.shape[-1]
        indexed, start = range(op.batch_dims, op.batch_dims + depth), 0
        columns = [indices.slice_axis(-1, i, i + 1) for i in range(depth)]
        columns = [lowering.reshape(column, indices.shape[:-1]) for column in columns]
    else:
        axis = op.axis % rank
        indexed, start, columns = range(axis, axis + 1), axis * isinstance(op, ops.Gather), [indices]
    zeros = (0,) * len(shape)
    strides = x.strides[: indexed.start], zeros[: len(shape) - rank + len(indexed)], x.strides[indexed.stop :]
    data = replace(x, shape=shape, strides=sum(strides, ()))
    columns = [
        replace(column, shape=shape, strides=(*zeros[:start], *column.strides, *zeros)[: len(shape)])
        for column in columns
    ]
    axes = tuple(create_indexed_axis(lowering, x.shape, axis, x.strides[axis]) for axis in indexed)
    return [values, data, *columns], axes


def _add_nest_step(
    lowering: Lowering,
    tensors: Sequence[StridedView],
    axes: tuple[IndexedAxis, ...],
    emit: Callable[[IndexedNest, int], Call],
    cycles: float,
) -> None:
    def emit_calls(parts: list[StridedView]) -> Iterator[Call]:
        for _, (data, *indices), values, sizes in build_loop_nests(ops.Identity(), parts[1:], parts[0]):
            nest = IndexedNest(values, data, tuple(indices), axes, *sizes)
            yield limit_grid(emit(nest, lowering.target.lanes), math.prod(sizes))

    lowering.add_tensor_step(tensors, emit_calls, cycles)


def _view_as_integers(x: StridedView) -> StridedView:
    """Copying needs only the size of an element, so one kernel serves all types of that size."""
    return replace(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
