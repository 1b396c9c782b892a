"""Allocates the buffers and constants of a graph, and collects its steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from besra.compiler.lowering.loops import LoopNest, build_loop_nests
from besra.compiler.memory_planner import Address, add_constant
from besra.compiler.options import CompileOptions
from besra.compiler.steps import EmitCalls, HostStep, Step, StepInput, TaskMemory, split_range
from besra.compiler.views import BlockedBuffer, StridedView
from besra.graph import Array, Layer, Operator, Shape
from besra.graph.operators.checks import require_nchw
from besra.jit import Call
from besra.jit.target import Target

EmitImageRows: TypeAlias = Callable[[TaskMemory, int, range], Iterable[Call]]
"""Returns the calls for an image index and a range of rows within that image."""


class StepBuilder(ABC):
    def __init__(self, target: Target, options: CompileOptions, first_layer: Layer) -> None:
        self.target, self.options = target, options
        self.dtype, self.lanes = self.get_block_format()
        self.layer = first_layer
        """The layer to which new steps are attributed."""
        self.steps: list[Step | HostStep] = []

    @abstractmethod
    def get_block_format(self) -> tuple[np.dtype[Any], int]:
        """Return the element type of unquantized feature maps, and the number of channels per block."""

    @abstractmethod
    def emit_loop_nest(self, nest: LoopNest) -> Call:
        """Return a call of the device's elementwise kernel."""

    def add_constant(self, array: Array) -> Address:
        return add_constant(array)

    def add_constant_tensor(self, array: Array) -> StridedView:
        return replace(StridedView.allocate(array.shape, array.dtype), address=self.add_constant(array))

    def allocate_outputs(self) -> list[StridedView]:
        """Allocate a contiguous tensor for each output of the current layer."""
        return [StridedView.allocate(tensor.shape, tensor.dtype) for tensor in self.layer.tensors]

    def allocate_blocked(
        self, block_count: int, shape: Shape, quant_params: Address | None = None, lanes: int = 0
    ) -> BlockedBuffer:
        require_nchw(shape)
        batch_size, _, height, width = shape
        dtype = np.dtype(np.uint8) if quant_params else self.dtype
        return BlockedBuffer(block_count, batch_size, height, width, lanes or self.lanes, dtype, quant_params)

    def add_step(self, count: int, emit: EmitCalls, cycles: float) -> Step:
        """Add a step of `count` independent work items."""
        self.steps.append(step := Step(self.layer, count, emit, cycles))
        return step

    def add_parallel_step(self, count: int, emit: Callable[[range], Call], cycles: float) -> Step:
        """Add a step that needs one call, and no scratch space, for any range of its work items."""
        return self.add_step(count, lambda _, indices: [emit(indices)], cycles)

    def add_unpartitioned_step(self, *calls: Call, inputs: Sequence[StepInput] = ()) -> Step:
        """Add a step that the scheduler does not partition."""
        step = self.add_step(1, lambda *_: calls, cycles=0)
        step.inputs = inputs
        return step

    def add_row_step(
        self,
        output: BlockedBuffer,
        inputs: Sequence[StepInput],
        emit: EmitImageRows,
        cycles_per_vector: float,
    ) -> Step:
        """Add a step that can compute any range of rows of `output`."""

        def emit_per_image(memory: TaskMemory, rows: range) -> Iterator[Call]:
            for image_rows in split_range(rows, output.height):
                image, start = divmod(image_rows.start, output.height)
                yield from emit(memory, image, range(start, start + len(image_rows)))

        vector_count = output.block_count * output.pixel_count
        step = self.add_step(output.row_count, emit_per_image, cycles_per_vector * vector_count)
        step.output, step.inputs = output, inputs
        return step

    def add_elementwise_step(self, op: Operator, sources: Sequence[StridedView], output: StridedView) -> None:
        """Add a step that applies `op` to `sources`, which are broadcast to the shape of `output`."""
        tensors = [output, *(source.broadcast_to(output.shape) for source in sources)]

        def emit(parts: list[StridedView]) -> Iterator[Call]:
            return map(self.emit_loop_nest, build_loop_nests(op, parts[1:], parts[0]))

        if output.size:
            self.add_tensor_step(tensors, emit, cycles=3 * output.size / self.target.lanes)

    def add_tensor_step(
        self,
        tensors: Sequence[StridedView],
        emit: Callable[[list[StridedView]], Iterable[Call]],
        cycles: float,
    ) -> None:
        """Add a step that can `emit` calls for corresponding slices of `tensors`, which have one shape."""
        shape = tensors[0].shape
        # Threads partition the outermost axis that is long enough to divide evenly.
        axes = [axis for axis in tensors[0].axis_order if shape[axis] >= 8]

        def emit_slices(_: TaskMemory, rows: range) -> Iterable[Call]:
            return emit([x.slice_axis(axes[0], rows.start, rows.stop) if axes else x for x in tensors])

        self.add_step(shape[axes[0]] if axes else 1, emit_slices, cycles if axes else 0)
