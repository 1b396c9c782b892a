"""The kernels of `DecodeMasks`. A work item is one tile, which needs no memory for intermediate results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from besra.graph.operators.masks import TILE_SIZE
from besra.jit import (
    F32Ptr,
    Float,
    I32Ptr,
    I64Ptr,
    Int,
    Pointer,
    Value,
    Variable,
    kernel,
    literal,
    loop,
    when,
)
from besra.jit.control import while_
from besra.jit.gpu_intrinsics import grid_stride_range
from besra.jit.intrinsics import (
    ceil,
    clamp,
    fma,
    iota,
    maximum,
    minimum,
    prefix_mask,
    reduce_lanes,
    to_bitmask,
    where,
)
from besra.jit.ir import f32, i32, i64
from besra.kernels.boxes.results import store_row_prefix_sum
from besra.kernels.feature_map import FeatureMap


class _PixelRange(NamedTuple):
    start: Value
    stop: Value

    def count_tiles(self) -> Value:
        return (self.stop - self.start + (TILE_SIZE - 1)) // TILE_SIZE

    def get_tile(self, index: Value) -> "_PixelRange":
        start = self.start + index * TILE_SIZE
        return _PixelRange(start, minimum(start + TILE_SIZE, self.stop))


class _AxisMap(NamedTuple):
    """From the frame's pixels to positions among the prototypes' cells."""

    slope: Value
    intercept: Value
    low: Value
    high: Value

    def get_position(self, pixel: Value) -> Value:
        return clamp(pixel.to(i32).to(f32) * self.slope + self.intercept, self.low, self.high)

    def get_cell(self, pixel: Value) -> Value:
        return self.get_position(pixel).to(i32).to(i64)

    def iterate_cells(self, pixels: _PixelRange, length: Value) -> Iterator[Value]:
        """Emit a loop over the cells that the interpolation of `pixels` reads."""
        return loop(self.get_cell(pixels.start), minimum(self.get_cell(pixels.stop - 1) + 2, length))


@dataclass(frozen=True)
class MaskBoxes:
    boxes: F32Ptr
    count: I32Ptr
    transform: F32Ptr
    x_stride: Float
    y_stride: Float
    """The size of a prototype's cell, in input pixels."""
    tile_prefix_sum: I64Ptr
    """[1 + count]: the running count of the masks' tiles."""

    def load_pixels(self, row: Value, axis: int) -> _PixelRange:
        edges = (self.boxes[4 * row + axis + i] for i in (0, 2))
        start, stop = (maximum(ceil(edge - 0.5), 0).to(i32).to(i64) for edge in edges)
        return _PixelRange(start, maximum(start, stop))

    def load_axis_map(self, axis: int, length: Value) -> _AxisMap:
        origin, scale, size = (self.transform[2 * row + axis] for row in range(3))
        stride = (self.x_stride, self.y_stride)[axis]
        slope, start = 1 / (scale * stride), origin / stride
        high = clamp(start + size * slope - 1, 0, (length - 1).to(i32).to(f32))
        return _AxisMap(slope, start + 0.5 * slope - 0.5, minimum(start, high), high)

    def find_row(self, tile: Value) -> Value:
        """Return the mask that `tile` belongs to, by binary search."""
        low, high = Variable(0), Variable(self.count[0].to(i64))
        with while_(lambda: high - low > 1):
            middle = (low + high) >> 1
            is_after = self.tile_prefix_sum[middle] <= tile
            low.set(where(is_after, middle, low))
            high.set(where(is_after, high, middle))
        return low.get()


@kernel
def count_mask_tiles(masks: MaskBoxes, first_tile: I64Ptr, page_size: Int, tile_count: I32Ptr) -> None:
    for _ in grid_stride_range(1):
        masks.tile_prefix_sum[0], total = 0, Variable(0)
        for row in loop(masks.count[0].to(i64)):
            total += masks.load_pixels(row, 0).count_tiles() * masks.load_pixels(row, 1).count_tiles()
            masks.tile_prefix_sum[row + 1] = total
        tile_count[0] = clamp(total - first_tile[0], 0, page_size).to(i32)


@kernel
def count_prototype_rows(masks: MaskBoxes, height: Int, prefix_sum: I32Ptr) -> None:
    y_map = masks.load_axis_map(1, height)
    rows = (masks.load_pixels(row, 1) for row in loop(masks.count[0].to(i64)))
    store_row_prefix_sum(prefix_sum, height, (y for x in rows for y in y_map.iterate_cells(x, height)))


@dataclass(frozen=True)
class MaskBasis:
    prototypes: tuple[FeatureMap, ...]
    """Consecutive ranges of channels, with the lengths `channel_counts`."""
    coefficients: F32Ptr
    channel_counts: tuple[int, ...]

    def compute_logit(self, row: Value, y: Value, x: Value) -> Value:
        """Return the dot product of a mask's coefficients and one cell of the prototypes."""
        lanes, weights = self.prototypes[0].lanes, self.coefficients + row * sum(self.channel_counts)
        total = Variable(_zeros(lanes))

        def accumulate(segment: FeatureMap, block: Value | int, mask: Value | None) -> None:
            cell = segment.get_row(block, y).load(x * lanes, lanes, mask)
            total.set(fma(weights.load(block * lanes, lanes, mask), cell, total))

        for segment, channel_count in zip(self.prototypes, self.channel_counts, strict=True):
            block_count, remainder = divmod(channel_count, lanes)
            for block in loop(block_count):
                accumulate(segment, block, None)
            if remainder:
                accumulate(segment, block_count, prefix_mask(remainder, lanes))
            weights = weights + channel_count
        return reduce_lanes(Value.__add__, total.get())


@dataclass(frozen=True)
class TilePage:
    """The output, of which a call computes parts [first_part, stop_part) of `part_count`."""

    words: I32Ptr
    tile_count: I32Ptr
    first_tile: I64Ptr
    first_part: Int
    stop_part: Int
    part_count: Int


@kernel
def decode_masks(masks: MaskBoxes, basis: MaskBasis, page: TilePage) -> None:
    parts = page.first_part, page.stop_part
    for index in grid_stride_range(*(page.tile_count[0].to(i64) * x // page.part_count for x in parts)):
        tile = page.first_tile[0] + index
        row = masks.find_row(tile)
        columns, rows = masks.load_pixels(row, 0), masks.load_pixels(row, 1)
        offset, tiles_per_column = tile - masks.tile_prefix_sum[row], rows.count_tiles()
        pixels = columns.get_tile(offset // tiles_per_column), rows.get_tile(offset % tiles_per_column)
        _decode_tile(masks, basis, row, *pixels, page.words + index * TILE_SIZE)


def _decode_tile(
    masks: MaskBoxes, basis: MaskBasis, row: Value, columns: _PixelRange, rows: _PixelRange, words: Pointer
) -> None:
    """Move down the tile with two rows of logits in registers, which are already resized horizontally."""
    prototypes, lanes = basis.prototypes[0], basis.prototypes[0].lanes
    x_map, y_map = masks.load_axis_map(0, prototypes.width), masks.load_axis_map(1, prototypes.height)
    first_bits = range(0, TILE_SIZE, lanes)
    positions = [x_map.get_position((columns.start + bit).to(i32) + iota(lanes)) for bit in first_bits]
    upper, lower = ([Variable(_zeros(lanes)) for _ in first_bits] for _ in range(2))
    next_cell, valid_bits = Variable(0), (literal(1, i64) << (columns.stop - columns.start)) - 1

    def load_next_row(y: Value) -> None:
        for previous, current in zip(upper, lower, strict=True):
            previous.set(current)
            current.set(_zeros(lanes))
        for x in x_map.iterate_cells(columns, prototypes.width):
            logit = basis.compute_logit(row, y, x)
            for total, position in zip(lower, positions, strict=True):  # a tent function needs no gather
                total.set(fma(maximum(1 - abs(position - x.to(i32).to(f32)), 0), logit, total))

    for i in loop(TILE_SIZE):
        word = Variable(0)
        with when(rows.start + i < rows.stop):
            cell = y_map.get_cell(rows.start + i)
            for y in loop(maximum(next_cell, cell), cell + 2):
                load_next_row(minimum(y, prototypes.height - 1))
            next_cell.set(cell + 2)
            fraction = y_map.get_position(rows.start + i) - cell.to(i32).to(f32)
            for bit, above, below in zip(first_bits, upper, lower, strict=True):
                word.set(word | to_bitmask(fma(below - above, fraction, above) > 0) << bit)
        words[i] = (word & valid_bits).to(i32)


def _zeros(lanes: int) -> Value:
    return literal(0, f32.vector(lanes))
