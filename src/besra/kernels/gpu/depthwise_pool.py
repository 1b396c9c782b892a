"""Depthwise convolution and pooling, with one thread for each output pixel of a channel block."""

from collections.abc import Iterable
from dataclasses import dataclass

from besra.jit import F32Ptr, Int, Value, Variable, kernel, loop
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.jit.intrinsics import in_bounds, where
from besra.kernels.feature_map import Epilogue, FeatureMap
from besra.kernels.windows import DepthwiseReduction, MaxReduction, MeanReduction, WindowAxis

MAX_UNROLLED_TAPS = 25
"""A larger window loops over its columns, which keeps the code small."""


@dataclass(frozen=True)
class WindowInput:
    source: FeatureMap
    padding: F32Ptr
    pad_top: Int
    pad_left: Int
    y_axis: WindowAxis
    x_axis: WindowAxis
    reduction: DepthwiseReduction | MaxReduction | MeanReduction

    def reduce(self, channel_block: Value, image: Value, y: Value, x: Value, output_width: Value) -> Value:
        """Return one output vector, before the epilogue."""
        source, y_axis, x_axis, reduction = self.source, self.y_axis, self.x_axis, self.reduction
        lanes, is_max = source.lanes, isinstance(reduction, MaxReduction)
        initial, update = reduction.create_accumulator(channel_block, y_axis.size, x_axis.size, lanes)
        total = Variable(initial)
        ys = [y * y_axis.stride - self.pad_top + i * y_axis.dilation for i in range(y_axis.size)]
        is_unrolled = y_axis.size * x_axis.size <= MAX_UNROLLED_TAPS
        columns: Iterable[Value | int] = range(x_axis.size) if is_unrolled else loop(x_axis.size)
        for j in columns:
            image_x, column = x * x_axis.stride - self.pad_left + j * x_axis.dilation, []
            for image_y in ys:
                mask = in_bounds(image_y, source.height) & in_bounds(image_x, source.width)
                row = source.get_row(channel_block, image * source.height + image_y)
                pixel = row.load(image_x * lanes, lanes, mask)
                # A masked load returns zeros, which is the correct padding except for max pooling.
                column.append(where(mask, pixel, self.padding[0]) if is_max else pixel)
            total.set(update(total.get(), column, j))
        return reduction.finalize(total.get(), y * output_width + x)


@kernel
def reduce_windows(
    window: WindowInput, epilogue: Epilogue, target: FeatureMap, channel_block_count: Int, batch_size: Int
) -> None:
    shape = channel_block_count, batch_size, target.height, target.width
    for channel_block, image, y, x in grid_stride_ndrange(*shape):
        total = window.reduce(channel_block, image, y, x, target.width)
        epilogue.create_writer(target, channel_block, image * target.height + y).write(x, total)
