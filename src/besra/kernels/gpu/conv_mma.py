"""Convolution as an implicit GEMM on tensor cores. An input vector is one pixel of one channel block."""

from dataclasses import dataclass
from typing import NamedTuple

from besra.jit import F32Ptr, I32Ptr, Int, Value, fma, i32, i64, kernel, maximum, minimum, where
from besra.jit.gpu_intrinsics import divmod_unsigned
from besra.jit.mma import MmaShape
from besra.kernels.feature_map import Epilogue, FeatureMap
from besra.kernels.gpu import mma_gemm
from besra.kernels.gpu.depthwise_pool import WindowInput
from besra.kernels.gpu.mma_gemm import (
    VECTOR_WORDS,
    VECTORS_PER_STEP,
    MmaGrid,
    MmaWeights,
    OperandLoader,
    WarpTask,
)

MAX_WINDOW_EXTENT = 15
"""A window's rows and columns each take the low bits of one half of a 32-bit mask."""
COLUMN_BITS_SHIFT = 16
PADDING_TAP = 1 << MAX_WINDOW_EXTENT
"""A bit that no pixel's mask has. An input vector that requires it reads as zeros."""


@dataclass(frozen=True)
class MmaReductionAxis:
    step_count: Int
    lane_masks: I32Ptr | None
    """[group, step, vector, word]: clears the lanes that are not inputs, as they may hold NaN."""

    def get_vector_index(self, task: WarpTask, step: Value) -> Value:
        """Return this thread's index into [group, step, vector]. A step past the end repeats the last."""
        step_count = self.step_count.to(i32)
        return (
            task.group * step_count + minimum(step, step_count - 1)
        ) * VECTORS_PER_STEP + task.lane_in_quad

    def load_lane_mask(self, task: WarpTask, step: Value) -> list[Value]:
        if self.lane_masks is None:
            return []
        offset = self.get_vector_index(task, step) * VECTOR_WORDS
        return [self.lane_masks.assume_aligned().load(offset, VECTOR_WORDS)]

    def apply_lane_mask(self, registers: list[Value]) -> list[Value]:
        """`registers` are the input vectors, followed by the result of `load_lane_mask`."""
        return registers if self.lane_masks is None else [x & registers[-1] for x in registers[:-1]]


def _locate_pixel(pixel: Value, target: FeatureMap) -> tuple[Value, Value, Value]:
    """Return the image, row and column of a pixel, which is numbered across the batch."""
    row, column = divmod_unsigned(pixel, target.width)
    return *divmod_unsigned(row, target.height), column


@dataclass(frozen=True)
class MmaInput:
    base: I32Ptr
    taps: I32Ptr
    """[group, step, vector, 2]: the offset from the window's corner in vectors, and the window bits."""
    height: Int
    width: Int
    pad_top: Int
    pad_left: Int
    stride_y: Int
    stride_x: Int

    def create_loader(
        self, task: WarpTask, axis: MmaReductionAxis, target: FeatureMap, pixel_count: Value, _: MmaShape
    ) -> OperandLoader:
        windows = [self._locate_window(pixel, target, pixel_count) for pixel in task.list_input_pixels()]

        def load_tap(step: Value) -> list[Value]:
            return [self.taps.assume_aligned().load(2 * axis.get_vector_index(task, step), 2)]

        def load(step: Value, tap: Value) -> list[Value]:
            required_bits = where(step < axis.step_count.to(i32), tap[1], PADDING_TAP)
            vectors = []
            for corner, mask in windows:
                offset = (corner + tap[0]).to(i64) * VECTOR_WORDS
                vectors.append(
                    self.base.assume_aligned().load(offset, VECTOR_WORDS, required_bits & ~mask == 0)
                )
            return vectors + axis.load_lane_mask(task, step)

        precomputed = [value for window in windows for value in window]
        return OperandLoader(load, lambda _, x: axis.apply_lane_mask(x), load_tap, precomputed=precomputed)

    def _locate_window(self, pixel: Value, target: FeatureMap, pixel_count: Value) -> tuple[Value, Value]:
        """Return the offset of a window's corner, and a mask of its rows and columns inside the map."""
        height, width = self.height.to(i32), self.width.to(i32)
        image, row, column = _locate_pixel(pixel, target)
        y = row * self.stride_y.to(i32) - self.pad_top.to(i32)
        x = column * self.stride_x.to(i32) - self.pad_left.to(i32)

        def get_valid_bits(start: Value, size: Value) -> Value:
            low, high = (minimum(maximum(edge - start, 0), MAX_WINDOW_EXTENT) for edge in (0, size))
            return (1 << high) - (1 << low)

        mask = get_valid_bits(y, height) | get_valid_bits(x, width) << COLUMN_BITS_SHIFT
        return (image * height + y) * width + x, where(pixel < pixel_count, mask, 0)


@dataclass(frozen=True)
class DepthwiseInput:
    """The input of a pointwise layer, computed on the fly by the depthwise layer before it."""

    window: WindowInput
    epilogue: Epilogue
    channel_blocks: I32Ptr
    """[step, vector]"""

    def create_loader(
        self, task: WarpTask, axis: MmaReductionAxis, target: FeatureMap, pixel_count: Value, shape: MmaShape
    ) -> OperandLoader:
        assert task.tile.prefetch_steps == 1, "`decode` would be called for steps past the end"
        pixels = [_locate_pixel(minimum(x, pixel_count - 1), target) for x in task.list_input_pixels()]

        def load_indices(step: Value) -> list[Value]:
            return [self.channel_blocks[axis.get_vector_index(task, step)], *axis.load_lane_mask(task, step)]

        def compute_vectors(_: Value, registers: list[Value]) -> list[Value]:
            channel_block, vectors = registers[0].to(i64), []
            for image, y, x in ([value.to(i64) for value in pixel] for pixel in pixels):
                total = self.window.reduce(channel_block, image, y, x, target.width)
                writer = self.epilogue.create_writer(target, channel_block, image * target.height + y)
                vectors.append(mma_gemm.encode_words(writer.apply_epilogue(x, total), shape))
            return axis.apply_lane_mask(vectors + registers[1:])

        precomputed = [value for pixel in pixels for value in pixel]
        return OperandLoader(load_indices, compute_vectors, is_constant=True, precomputed=precomputed)


class _ChannelPair(NamedTuple):
    """Two adjacent channels of one pixel, which one thread finishes and stores."""

    channel_block: Value
    pair_index: Value
    is_valid: Value
    scale: Value
    bias: Value


@kernel
def convolve_mma(
    source: MmaInput | DepthwiseInput,
    axis: MmaReductionAxis,
    weights: MmaWeights,
    biases: F32Ptr,
    epilogue: Epilogue,
    target: FeatureMap,
    pixel_count: Int,
    channels_per_group: Int,
    grid: MmaGrid,
    shape: MmaShape,
) -> None:
    """`biases` is laid out like `weights.scales`. `channels_per_group` fills whole channel blocks."""
    task, step_count = WarpTask(grid), axis.step_count.to(i32)
    pixel_limit, channel_limit = pixel_count.to(i32), channels_per_group.to(i32)

    def locate_output(pair: Value) -> _ChannelPair:
        pixel, channel_in_tile = task.locate_pair(pair)
        channel = task.first_channel + channel_in_tile
        channel_block, block_lane = divmod_unsigned(task.group * channel_limit + channel, target.lanes)
        scale, bias = (mma_gemm.load_channel_pair(x, task, channel_in_tile) for x in (weights.scales, biases))
        is_valid = (pixel < pixel_limit) & (channel < channel_limit)
        return _ChannelPair(channel_block, (pixel * target.lanes + block_lane) >> 1, is_valid, scale, bias)

    outputs = list(map(locate_output, task.list_output_pairs()))
    inputs = source.create_loader(task, axis, target, pixel_limit, shape)
    pairs = mma_gemm.multiply_operands(
        inputs, weights.create_loader(task, step_count), step_count, task, shape
    )
    # All residuals are loaded before any store, which the compiler must assume to alias them.
    results = []
    for output, sums in zip(outputs, pairs, strict=True):
        writer = epilogue.create_writer(target, output.channel_block.to(i64), 0)
        total = fma(sums, output.scale, output.bias)
        value = writer.apply_epilogue(output.pair_index, total, output.is_valid)
        results.append((writer.target, output, value))
    for row, output, value in results:
        row.store(2 * output.pair_index, value, output.is_valid)
