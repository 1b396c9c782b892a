"""Layer or RMS normalization of each pixel of a blocked feature map."""

from collections.abc import Callable

from besra.jit import F32Ptr, Float, Int, Value, Variable, f32, kernel, literal, loop
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.jit.intrinsics import fma, prefix_mask, reduce_lanes, sqrt, where
from besra.kernels.feature_map import FeatureMap


@kernel
def normalize_channels(
    source: FeatureMap,
    target: FeatureMap,
    scale: F32Ptr,
    bias: F32Ptr,
    epsilon: Float,
    channel_count: Int,
    start_row: Int,
    stop_row: Int,
    subtracts_mean: bool,
) -> None:
    """The channels are in order. `scale` and `bias` are padded to whole blocks."""
    lanes = source.lanes
    last_block = (channel_count - 1) // lanes
    is_channel = prefix_mask(channel_count - last_block * lanes, lanes)

    def compute_mean(load: Callable[[Value], Value]) -> Value:
        total = Variable(where(is_channel, load(last_block), literal(0, f32.vector(lanes))))
        for block in loop(last_block):
            total += load(block)
        return reduce_lanes(Value.__add__, total.get()) / channel_count.to(f32)

    def normalize_pixel(y: Value, offset: Value) -> None:
        def load(block: Value) -> Value:
            return source.get_row(block, y).load(offset, lanes)

        def load_square(block: Value) -> Value:
            centered = load(block) - mean
            return centered * centered

        mean = compute_mean(load) if subtracts_mean else 0.0
        inverse_std = 1 / sqrt(compute_mean(load_square) + epsilon)
        for block in loop(last_block + 1):
            parameters = scale.load(block * lanes, lanes), bias.load(block * lanes, lanes)
            target.get_row(block, y)[offset] = fma((load(block) - mean) * inverse_std, *parameters)

    for row, x in grid_stride_ndrange(stop_row - start_row, source.width):
        normalize_pixel(start_row + row, x * lanes)
