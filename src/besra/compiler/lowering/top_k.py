"""TopK. Each back end has its own kernels for long rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.indexing import flatten_around, get_axis_view
from besra.compiler.lowering.loops import ELEMENT_TYPES
from besra.compiler.lowering.padding import get_length_hint
from besra.compiler.views import StridedView
from besra.graph import Layer
from besra.graph import operators as ops
from besra.graph.operators.indexing import INT64
from besra.jit import Call, Type, i32, u32
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.indexing import AxisView
from besra.kernels.top_k import TopKRows, insert_top_k

AddTopKStep: TypeAlias = Callable[[Lowering, TopKRows, int], None]
"""Its last argument is the length of the outer axis."""

_MAX_INSERTION_K = 8
_MIN_INSERTION_ROWS = 1 / 16  # for each element of a row; fewer leave lanes and GPU threads idle


def lower_top_k(add_step: AddTopKStep, lowering: Lowering, layer: Layer, op: ops.TopK) -> RuleResult:
    if (dtype := layer.tensors[0].dtype) not in ELEMENT_TYPES or dtype == np.float16:
        return None
    results = lowering.allocate_outputs()
    views = [flatten_around(lowering, x, op.axis) for x in (lowering.get_strided(layer.inputs[0]), *results)]
    if views[0].shape[0] > views[0].shape[2]:  # the lanes span the inner axis, so make it the longer one
        views = [x.transpose((2, 1, 0)) for x in views]
    outer_size, length, inner_size = shape = views[0].shape
    source, values, indices = map(get_axis_view, views)
    hint, k = get_length_hint(lowering, layer.inputs[0], op.axis), views[1].shape[1]
    rows = TopKRows(source, source, None, values, indices, length, hint, inner_size, k, op.largest)
    if dtype == INT64:  # a key holds 32 bits, so sort by the low halves, and then stably by the high halves
        by_low, order = (get_axis_view(StridedView.allocate(shape, INT64)) for _ in range(2))
        low_pass = replace(rows, digits=_get_halves(source, 0, u32), values=by_low, indices=order, k=length)
        add_step(lowering, low_pass, outer_size)
        rows = replace(rows, digits=_get_halves(by_low, 1, i32), source=by_low, source_indices=order)
    add_step(lowering, rows, outer_size)
    return results


def _get_halves(x: AxisView, half: int, element: Type) -> AxisView:
    """Return the low (0) or high (1) 32 bits of each int64."""
    return AxisView(x.base.advance_words(half), 2 * x.outer_stride, 2 * x.stride, 2 * x.inner_stride, element)


def prefers_insertion(rows: TopKRows, outer_size: int) -> bool:
    return rows.k <= _MAX_INSERTION_K and outer_size * rows.inner_size >= _MIN_INSERTION_ROWS * rows.length


def add_insertion_step(lowering: Lowering, rows: TopKRows, outer_size: int) -> None:
    row_count, lanes = outer_size * rows.inner_size, lowering.target.lanes
    is_contiguous = rows.digits.inner_stride == 1

    def emit(inner: range) -> Call:
        call = insert_top_k(rows, outer_size, inner.start, inner.stop, rows.k, is_contiguous, lanes)
        return limit_grid(call, row_count)

    step = lowering.add_parallel_step(rows.inner_size, emit, row_count * rows.length * (1 + rows.k / lanes))
    step.row_alignment = lanes
