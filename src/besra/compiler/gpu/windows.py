"""Depthwise convolution, pooling and resizing on a GPU, with one thread per output vector of the batch."""

from besra.compiler.gpu.context import DepthwiseStep, GpuLowering
from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.windows import ResizeOperands, WindowOperands
from besra.compiler.steps import TaskMemory
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.gpu.depthwise_pool import MAX_UNROLLED_TAPS, WindowInput, reduce_windows
from besra.kernels.gpu.resize import resize_pixels
from besra.kernels.windows import DepthwiseReduction


def add_window_step(lowering: Lowering, operands: WindowOperands) -> None:
    assert isinstance(lowering, GpuLowering)
    arguments, output = operands.get_arguments(TaskMemory(), 0), operands.output
    source, block_count, *_, epilogue, target = arguments
    window = WindowInput(source, *arguments[2:-2])
    call = reduce_windows(window, epilogue, target, block_count, output.batch_size)
    step = lowering.add_unpartitioned_step(limit_grid(call, block_count * output.pixel_count))
    tap_count = window.y_axis.size * window.x_axis.size
    if isinstance(window.reduction, DepthwiseReduction) and tap_count <= MAX_UNROLLED_TAPS:
        lowering.depthwise_steps[output] = DepthwiseStep(step, window, epilogue)


def add_resize_step(lowering: Lowering, resize: ResizeOperands) -> None:
    call = resize_pixels(*resize.get_arguments(TaskMemory(), 0), resize.output.batch_size, resize.is_linear)
    lowering.add_unpartitioned_step(limit_grid(call, resize.output.block_count * resize.output.pixel_count))
