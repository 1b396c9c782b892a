"""Depthwise convolution, pooling and resizing on the CPU."""

import math
from collections.abc import Iterator
from functools import partial

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.windows import ResizeOperands, WindowOperands, get_window_axes
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import BlockedBuffer
from besra.graph.operators.windows import Geometry
from besra.jit import Call
from besra.kernels.cpu.depthwise_pool import slide_window
from besra.kernels.cpu.resize import resize_rows

_MAX_UNROLLED_TAPS = 250  # a 5x5 window; larger ones gain too little for their compile time


def create_window_input(storage: BlockedBuffer, geometry: Geometry, row_alignment: int = 1) -> StepInput:
    """Describe the input of a window operator that computes `row_alignment` output rows at a time."""
    return StepInput(storage, partial(_get_receptive_range, geometry, 0), row_alignment)


def _get_receptive_range(geometry: Geometry, axis_index: int, outputs: range) -> range:
    axis, pad = get_window_axes(geometry)[axis_index], geometry.pads[axis_index]
    return range(outputs.start * axis.stride - pad, (outputs.stop - 1) * axis.stride - pad + axis.extent)


def add_window_step(lowering: Lowering, window: WindowOperands) -> None:
    y_axis, x_axis = get_window_axes(window.geometry)
    # Two rows at once hide the latency of the accumulation, if their windows leave registers for weights.
    window_count = math.ceil(x_axis.extent / x_axis.stride)
    row_unroll = 2 if 2 * window_count < lowering.target.register_count * 0.7 else 1
    unrolled_size = window_count * row_unroll * y_axis.size * x_axis.size
    unroll = row_unroll, window_count if unrolled_size <= _MAX_UNROLLED_TAPS else 1

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        scratch_row = memory.allocate_scratch(window.output.row_size * window.output.dtype.itemsize)
        yield slide_window(*window.get_arguments(memory, image), rows.start, rows.stop, scratch_row, *unroll)

    source = create_window_input(window.input, window.geometry)
    inputs = [source._replace(receptive_columns=partial(_get_receptive_range, window.geometry, 1))]
    cycles_per_vector = y_axis.size * x_axis.size * 0.6 + window.epilogue.cycles
    lowering.add_row_step(window.output, inputs + window.epilogue.inputs, emit, cycles_per_vector)


def add_resize_step(lowering: Lowering, operands: ResizeOperands) -> None:
    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        yield resize_rows(*operands.get_arguments(memory, image), rows.start, rows.stop, operands.is_linear)

    lowering.add_row_step(operands.output, [operands.input], emit, cycles_per_vector=3)
