"""Writes a frame or a float tensor as the zero-padded planar input of the first convolution."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from besra.jit import F32Ptr, Int, Operand, Pointer, Value, else_, f32, kernel, loop, when
from besra.jit.intrinsics import in_bounds, maximum, minimum, prefix_mask, where
from besra.kernels.feature_map import FeatureMap, QuantizedPointer
from besra.kernels.frame_sampling import NormalizedFrame


@dataclass(frozen=True)
class PlanarImage:
    """A float32 input in NCHW layout."""

    planes: FeatureMap
    row_stride: Int

    @property
    def size(self) -> tuple[Value, Value]:
        return self.planes.height, self.planes.width

    def get_row(self, channel: Operand, y: Value) -> Pointer:
        planes = self.planes
        return planes.base + (channel * planes.block_stride + (y & planes.ring_mask) * self.row_stride)

    def create_sampler(self, y: Value, channel_count: int, lanes: int) -> Callable[[Value], list[Value]]:
        rows = [self.get_row(channel, y) for channel in range(channel_count)]
        return lambda x: [row.load(x, lanes, prefix_mask(self.planes.width - x, lanes)) for row in rows]


@dataclass(frozen=True)
class QuantizedImage(PlanarImage):
    """A planar input that is quantized to uint8, with each pixel's channels packed into one 32-bit word."""

    quant_params: F32Ptr
    channel_count: int

    def create_sampler(self, y: Value, channel_count: int, lanes: int) -> Callable[[Value], list[Value]]:
        sample = super().create_sampler(y, self.channel_count, lanes)
        quantize = QuantizedPointer(self.planes.base, self.quant_params).quantize
        return lambda x: [
            reduce(or_, ((quantize(value) & 255) << 8 * c for c, value in enumerate(sample(x)))).view(f32)
        ]


@kernel
def preprocess_rows(
    source: NormalizedFrame | PlanarImage,
    zero: F32Ptr,
    target: FeatureMap,
    pad_top: Int,
    pad_left: Int,
    start_row: Int,
    stop_row: Int,
    channel_count: int,
    lanes: int,
) -> None:
    """Write one plane of `target` for each channel, with `zero[0]` as the padding around the image."""
    (height, width), padding = source.size, zero[0]
    last_x = maximum(width - lanes, 0)  # the last vector overlaps the previous one

    def fill_padding(row: Pointer, start: Operand, stop: Value) -> None:
        for x in loop(start, stop, lanes):
            row.store(x, padding, prefix_mask(stop - x, lanes))

    for y in loop(start_row, stop_row):
        rows = [target.get_row(channel, y) for channel in range(channel_count)]
        is_image = in_bounds(y - pad_top, height)
        for row in rows:
            fill_padding(row, 0, where(is_image, pad_left, 0))
            fill_padding(row, where(is_image, pad_left + width, 0), target.width)
        with when(is_image):
            sample = source.create_sampler(y - pad_top, channel_count, lanes)
            for start in loop(0, width, lanes):
                x = minimum(start, last_x)
                planes = list(zip(rows, sample(x), strict=True))
                with when(width >= lanes):  # a masked store is slow on some CPUs
                    for row, values in planes:
                        row.store(pad_left + x, values)
                with else_():
                    for row, values in planes:
                        row.store(pad_left + x, values, prefix_mask(width, lanes))
