"""Softmax on the CPU."""

import math

from besra.compiler.lowering import reductions
from besra.compiler.lowering.context import Lowering, RuleResult
from besra.graph import Layer
from besra.graph import operators as ops
from besra.jit import Call
from besra.kernels.cpu.softmax import softmax_short_rows

_MIN_ROW_COUNT = 1024  # fewer rows do not pay for compiling a kernel for their length


def lower_softmax(lowering: Lowering, layer: Layer, op: ops.Softmax) -> RuleResult:
    x, lanes = lowering.get_strided(layer.inputs[0]), lowering.lanes
    axes = op.get_reduced_axes(len(x.shape))
    length = math.prod(x.shape[axis] for axis in axes)
    if length > lanes or x.size // length < _MIN_ROW_COUNT:
        return reductions.lower_softmax(lowering, layer, op)
    matrix, result = reductions.move_axes_last(lowering, x, axes, x.shape)

    def emit(rows: range) -> Call:
        source = matrix.slice_axis(0, rows.start, rows.stop)
        output = result.address.advance_words(rows.start * length)
        return softmax_short_rows(source.address, source.strides[0], output, len(rows), length, lanes)

    lowering.add_parallel_step(matrix.shape[0], emit, cycles=(4 + length) * matrix.shape[0])
    return result
