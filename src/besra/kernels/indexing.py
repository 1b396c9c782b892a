"""Helpers for kernels that work along one axis, and GridSample."""

from dataclasses import dataclass

from besra.graph.operators import GridSample
from besra.jit import F32Ptr, Float, Int, Operand, Pointer, Type, U8Ptr, Value, i64, kernel, loop
from besra.jit.gpu_intrinsics import grid_stride_range
from besra.jit.intrinsics import clamp, floor, fma, in_bounds, iota, maximum, minimum, rint, where
from besra.kernels.elementwise import iterate_vectors


@dataclass(frozen=True)
class AxisView:
    """A tensor as [outer, axis, inner]. Strides count elements."""

    base: U8Ptr
    outer_stride: Int
    stride: Int
    inner_stride: Int
    element: Type

    def get_pointer(self, outer: Operand, index: Operand, inner: Operand) -> Pointer:
        offset = self.outer_stride * outer + self.stride * index + self.inner_stride * inner
        return self.base.view(self.element) + offset


def limit_length(capacity: Value, hint: Pointer | None) -> Value:
    """Return the number of entries of a padded axis to process. See `HintLength`."""
    return capacity if hint is None else clamp(hint[0], 0, capacity)


@dataclass(frozen=True)
class GridSampleAxis:
    """One spatial axis of the input. A grid value g is the pixel coordinate g * scale + center."""

    length: Int
    stride: Int
    scale: Float
    center: Float

    def compute_taps(self, grid_value: Value, op: GridSample) -> list[tuple[Value, Value]]:
        """Return two pairs of (offset, weight). An out-of-bounds pixel gets (0, 0)."""
        margin = 2 * (op.padding_mode == "zeros")
        last = (self.length - 1).to(grid_value.type)
        x = grid_value * self.scale + self.center
        if op.padding_mode == "reflection":  # a triangle wave between the edges, at center -+ scale
            period = maximum(4 * self.scale, 1)
            phase = x - self.center + self.scale
            x = self.center + self.scale - abs(phase - floor(phase / period) * period - 2 * self.scale)
        x = minimum(maximum(x, -margin), last + margin)  # never NaN
        x = rint(x) if op.mode == "nearest" else x
        low, fraction = floor(x).to(i64), x - floor(x)
        taps = []
        for pixel, weight in [(low, 1 - fraction), (low + 1, fraction)]:
            is_valid = in_bounds(pixel, self.length)
            taps.append((where(is_valid, pixel, 0) * self.stride, where(is_valid, weight, 0)))
        return taps


@kernel
def sample_grid(
    op: GridSample,
    images: F32Ptr,
    image_stride: Int,
    y_axis: GridSampleAxis,
    x_axis: GridSampleAxis,
    channel_count: Int,
    grid: AxisView,
    point_count: Int,
    target: F32Ptr,
    start: Int,
    stop: Int,
    lanes: int,
) -> None:
    """Sample the vectors of points [start, stop), which are numbered across the images.

    `images` and `target` are channels-last, and `grid` is [image, point, (x, y)]. The taps are computed with
    one point in each lane, and are then applied with one channel in each lane.
    """
    vectors_per_image = (point_count + lanes - 1) // lanes
    for index in grid_stride_range(start, stop):
        image, first = index // vectors_per_image, index % vectors_per_image * lanes
        count = minimum(lanes, point_count - first)
        points = minimum(iota(lanes, i64), count - 1) * grid.stride
        rows = y_axis.compute_taps(grid.get_pointer(image, first, 1).gather(points), op)
        columns = x_axis.compute_taps(grid.get_pointer(image, first, 0).gather(points), op)
        taps = [(y + x, y_weight * x_weight) for y, y_weight in rows for x, x_weight in columns]
        for lane in loop(count):
            corners = [
                (images + (image * image_stride + offsets[lane]), weights[lane]) for offsets, weights in taps
            ]
            result = target + (image * point_count + first + lane) * channel_count
            for channel, mask in iterate_vectors(0, channel_count, lanes):
                total = corners[0][0].load(channel, lanes, mask) * corners[0][1]
                for pixel, weight in corners[1:]:
                    total = fma(pixel.load(channel, lanes, mask), weight, total)
                result.store(channel, total, mask)
