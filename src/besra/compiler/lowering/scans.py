"""CumSum and the reductions of integers."""

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.indexing import flatten_around, get_axis_view
from besra.compiler.lowering.loops import ELEMENT_TYPES
from besra.compiler.lowering.reductions import lower_reduction
from besra.graph import Layer
from besra.graph import operators as ops
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.scans import accumulate_sums, reduce_integers


def lower_cum_sum(lowering: Lowering, layer: Layer, op: ops.CumSum) -> RuleResult:
    if (dtype := layer.tensors[0].dtype) not in ELEMENT_TYPES or dtype == np.float16:
        return None
    (result,), axis = lowering.allocate_outputs(), np.asarray(layer.inputs[1].value).item()
    views = [flatten_around(lowering, x, axis) for x in (lowering.get_strided(layer.inputs[0]), result)]
    x, y = (get_axis_view(view.slice_axis(1, -1, None, -1) if op.reverse else view) for view in views)
    outer_size, length, inner_size = views[0].shape

    def emit(rows: range) -> Call:
        call = accumulate_sums(x, y, rows.start, rows.stop, length, inner_size, op.exclusive)
        return limit_grid(call, outer_size * inner_size)

    lowering.add_parallel_step(outer_size, emit, cycles=4 * result.size)
    return result


def lower_any_reduction(lowering: Lowering, layer: Layer, op: ops.Reduce) -> RuleResult:
    if (dtype := layer.tensors[0].dtype) not in ELEMENT_TYPES or dtype.kind == "f":
        return lower_reduction(lowering, layer, op)
    (result,), source = lowering.allocate_outputs(), lowering.get_strided(layer.inputs[0])
    axes = op.get_reduced_axes(len(source.shape))
    order, length = sorted(range(len(source.shape)), key=axes.__contains__), source.size // result.size
    x = get_axis_view(lowering.reshape(source.transpose(order), (result.size, length, 1)))
    y = get_axis_view(lowering.reshape(result, (result.size, 1, 1)))

    def emit(rows: range) -> Call:
        return limit_grid(reduce_integers(x, y, rows.start, rows.stop, length, type(op)()), result.size)

    lowering.add_parallel_step(result.size, emit, cycles=2 * source.size)
    return result
