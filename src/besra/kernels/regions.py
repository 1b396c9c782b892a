"""RoI max pooling and position-sensitive RoI pooling. It is channels-last, to compute bin bounds once."""

import math
from dataclasses import dataclass

from besra.jit import F32Ptr, Float, I64Ptr, Int, Pointer, Value, Variable, f32, i64, kernel, literal, loop
from besra.jit.gpu_intrinsics import grid_stride_range
from besra.jit.intrinsics import ceil, floor, maximum, minimum, prefix_mask, where
from besra.kernels.indexing import limit_length


@dataclass(frozen=True)
class RoiFeatures:
    """[image, bin, row, column, channel]. If the bins share their channels, `bin_stride` is 0."""

    base: F32Ptr
    batch_size: Int
    image_stride: Int
    bin_stride: Int
    height: Int
    width: Int
    channel_count: Int


@dataclass(frozen=True)
class RoiBins:
    row_count: Int
    column_count: Int
    spatial_scale: Float
    position_sensitive: bool
    """True for `PSRoiPool`, False for `MaxRoiPool`."""

    def get_bounds(self, roi: Pointer, index: Value, count: Value, size: Value) -> tuple[Value, Value]:
        """Return the start and stop of bin `index` along one axis, clamped to [0, size] for any `roi`."""
        first, last, scale = roi[0], roi[2], self.spatial_scale
        if self.position_sensitive:
            start = _round(first) * scale
            step = maximum(_round(last + 1) * scale - start, 0.1) / count.to(f32)
            low = floor(start + index.to(f32) * step)
            high = ceil(start + (index + 1).to(f32) * step)
        else:
            start = _round(first * scale)
            step = maximum(_round(last * scale) - start + 1, 1) / count.to(f32)
            low = start + floor(index.to(f32) * step)
            high = start + ceil((index + 1).to(f32) * step)
        return _clamp_index(low, size), _clamp_index(high, size)


def _round(x: Value) -> Value:
    return where(x < 0, ceil(x - 0.5), floor(x + 0.5))


def _clamp_index(x: Value, max_index: Value) -> Value:
    """Convert `x` to an integer in [0, max_index]. NaN becomes 0."""
    return minimum(minimum(maximum(x, 0), max_index.to(f32)).to(i64), max_index)


@kernel
def pool_rois(
    source: RoiFeatures,
    bins: RoiBins,
    rois: F32Ptr,
    target: F32Ptr,
    start: Int,
    stop: Int,
    length_hint: I64Ptr | None,
    lanes: int,
) -> None:
    """Pool the rows [start, stop) of (image, x1, y1, x2, y2) into `target`, which is [roi, bin, channel]."""
    is_mean, bin_count = bins.position_sensitive, bins.row_count * bins.column_count
    for i in grid_stride_range(start * bin_count, limit_length(stop, length_hint) * bin_count):
        roi, index = rois + i // bin_count * 5, i % bin_count
        top, bottom = bins.get_bounds(roi + 2, index // bins.column_count, bins.row_count, source.height)
        left, right = bins.get_bounds(roi + 1, index % bins.column_count, bins.column_count, source.width)
        image = _clamp_index(roi[0], source.batch_size - 1)
        is_valid = (roi[0] >= 0) & (roi[0] < source.batch_size.to(f32)) & (top < bottom) & (left < right)
        pixels = source.base + (image * source.image_stride + index * source.bin_stride)
        for channel in loop(0, source.channel_count, lanes):
            mask = prefix_mask(source.channel_count - channel, lanes)
            total = Variable(literal(0 if is_mean else -math.inf, f32).splat(lanes))
            for y in loop(top, bottom):
                for x in loop(left, right):
                    pixel = pixels.load((y * source.width + x) * source.channel_count + channel, lanes, mask)
                    total.set(total + pixel if is_mean else maximum(total, pixel))
            result = total / ((bottom - top) * (right - left)).to(f32) if is_mean else total.get()
            target.store(i * source.channel_count + channel, where(is_valid, result, 0), mask)
