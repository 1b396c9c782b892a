"""OpenCV's blobFromImage: HWC pixels to CHW planes of (pixel - mean) * scale, with OpenCV's rounding."""

from dataclasses import dataclass
from itertools import product

from besra.jit import F32Ptr, I32Ptr, Int, Operand, Pointer, U8Ptr, Value, kernel, literal
from besra.jit.control import loop
from besra.jit.intrinsics import minimum, prefetch, prefix_mask, shuffle, where
from besra.jit.ir import Type, f32, i32, i64
from besra.kernels.frame_sampling import FrameTables
from besra.kernels.interpolation import lerp
from besra.kernels.transposition import load_rows, transpose_rows


@dataclass(frozen=True)
class BlobWriter:
    planes: F32Ptr
    normalization: F32Ptr
    """[(mean, scale), channel]"""
    height: Int
    width: Int
    channel_count: int

    def write(self, channel: int, y: Value, x: Operand, values: Value, mask: Value | None = None) -> None:
        mean = self.normalization[channel]
        scale = self.normalization[self.channel_count + channel]
        offset = (self.height * channel + y) * self.width + x
        self.planes.store(offset, (values.to(f32) - mean) * scale, mask)

    def write_row(self, y: Value, row: Pointer, order: tuple[int, ...], lanes: int) -> None:
        tail_start = self.width - self.width % lanes
        for x in loop(0, tail_start, lanes):
            pixels = row.load(x * self.channel_count, lanes * self.channel_count)
            for channel, offset in enumerate(order):
                self.write(channel, y, x, shuffle(range(offset, pixels.lanes, self.channel_count), pixels))
        for x in loop(tail_start, self.width):
            for channel, offset in enumerate(order):
                self.write(channel, y, x, row[x * self.channel_count + offset])


@kernel
def resize_bytes(frame: FrameTables, blob: BlobWriter, lanes: int) -> None:
    """Resize a uint8 image of one or three channels."""
    for y in loop(0, blob.height):
        sample = frame.create_sampler(y, blob.channel_count, literal(0, i32), lanes, is_exact=False)
        for x in loop(0, blob.width, lanes):
            for channel, values in enumerate(sample(x)):
                blob.write(channel, y, x, values, prefix_mask(blob.width - x, lanes))


@kernel
def split_channels(
    pixels: U8Ptr, element: Type, order: tuple[int, ...], blob: BlobWriter, lanes: int
) -> None:
    """Deinterleave contiguous `pixels` of the blob's size. `order` has each plane's offset in a pixel."""
    for y in loop(0, blob.height):
        blob.write_row(y, pixels.view(element) + y * blob.width * blob.channel_count, order, lanes)


@dataclass(frozen=True)
class BlobResizeTable:
    """The linear interpolation along one axis."""

    low: I32Ptr
    """The offset of each output's first pixel, in floats."""
    high: I32Ptr
    weights: F32Ptr
    """The weight of the high pixel."""


@kernel
def resize_floats(
    pixels: F32Ptr,
    size: Int,
    x_table: BlobResizeTable,
    y_table: BlobResizeTable,
    order: tuple[int, ...],
    blob: BlobWriter,
    lanes: int,
) -> None:
    """Resize an image of `size` contiguous floats."""
    starts = range(0, 2 * blob.channel_count, 4)  # of the loads that cover two adjacent pixels
    for y in loop(0, blob.height):
        rows, y_weight = [pixels + y_table.low[y], pixels + y_table.high[y]], y_table.weights[y]
        next_rows = [pixels + table[minimum(y + 1, blob.height - 1)] for table in (y_table.low, y_table.high)]
        would_overrun = y_table.high[y].to(i64) + x_table.low[blob.width - 1].to(i64) + 4 * len(starts) > size
        tail_start = where(would_overrun, 0, blob.width - blob.width % lanes)
        for x in loop(0, tail_start, lanes):
            offsets, columns = [x_table.low[x + lane] for lane in range(lanes)], []
            for start in starts:
                upper, lower = (load_rows([row + offset + start for offset in offsets]) for row in rows)
                columns += transpose_rows([lerp(a, b, y_weight) for a, b in zip(upper, lower, strict=True)])
            for row, offset in product(next_rows, offsets[::2]):
                prefetch(row + offset)
            is_last = x_table.low.load(x, lanes) == x_table.high.load(x, lanes)
            for channel, offset in enumerate(order):
                right = where(is_last, columns[offset], columns[blob.channel_count + offset])
                blob.write(channel, y, x, lerp(columns[offset], right, x_table.weights.load(x, lanes)))
        for x in loop(tail_start, blob.width):
            for channel, offset in enumerate(order):
                indices = x_table.low[x] + offset, x_table.high[x] + offset
                left, right = (lerp(rows[0][i], rows[1][i], y_weight) for i in indices)
                blob.write(channel, y, x, lerp(left, right, x_table.weights[x]))
