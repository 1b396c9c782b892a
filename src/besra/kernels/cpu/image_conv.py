"""The convolution of a planar image with few channels: direct, or by Winograd's algorithm along y only.

Both kernels read the image in place, and slide a window along its rows. So one broadcast input serves every
window that contains it, whereas a GEMM with few output channels is limited by its broadcasts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from besra.jit import F32Ptr, Int, Operand, Pointer, Value, Variable, i32, kernel, loop, u32, when
from besra.jit.control import interleave
from besra.jit.intrinsics import clamp, fma, in_bounds, iota, maximum, minimum, prefetch, where
from besra.kernels.cpu.conv_gemm import CACHE_LINE_FLOATS
from besra.kernels.cpu.preprocess import PlanarImage
from besra.kernels.cpu.winograd_transforms import WinogradScheme, transform_pixels, transform_sums
from besra.kernels.feature_map import Epilogue, EpilogueWriter, FeatureMap
from besra.kernels.gemm_operands import RegisterTile

_INTERLEAVED_STORES = 4


class ImageTiling(NamedTuple):
    y_scheme: WinogradScheme
    kernel_width: int
    stride_x: int
    channel_count: int
    tile: RegisterTile

    @property
    def is_direct(self) -> bool:
        return self.y_scheme.tile_size == 1

    @property
    def column_count(self) -> int:
        """The number of input columns of a register tile."""
        return (self.tile.pixels - 1) * self.stride_x + self.kernel_width

    @property
    def row_size(self) -> int:
        """`column_count`, padded to entire vectors."""
        return self.column_count + -self.column_count % self.tile.lanes

    @property
    def sum_stride(self) -> int:
        return self.tile.vectors * self.tile.pixels * self.tile.lanes

    @property
    def scratch_offsets(self) -> tuple[int, int, int]:
        """Of Winograd's points [point, channel, column], sums [sum, vector, pixel, lane] and a spare row."""
        sums = self.y_scheme.point_count * self.channel_count * self.row_size
        return 0, sums, sums + self.y_scheme.sum_count * self.sum_stride

    def get_scratch_size(self, output_width: int) -> int:
        return self.row_size if self.is_direct else self.scratch_offsets[-1] + output_width * self.tile.lanes


@dataclass(frozen=True)
class ImageConv:
    """The operands of both kernels."""

    image: PlanarImage
    pad_top: Int
    pad_left: Int
    weights: F32Ptr
    """[panel, row, vector, lane]. Each sum has a row of initial values, then [input row, channel, tap]."""
    epilogue: Epilogue
    target: FeatureMap
    block_count: Int
    tiling: ImageTiling

    def iterate_tiles(self) -> Iterator[tuple[Value, Value]]:
        """Yield the first output and input column of each register tile. The last two tiles may overlap."""
        tiling = self.tiling
        for start in loop(0, self.target.width, tiling.tile.pixels):
            x = minimum(start, self.target.width - tiling.tile.pixels)
            yield x, x * tiling.stride_x - self.pad_left

    def load_padded(self, row: Pointer, x: Value) -> Value:
        """Load a vector from column `x` of an image row, with zeros outside the image."""
        lanes = self.tiling.tile.lanes
        return row.load(x, lanes, (iota(lanes) + x.to(i32)).view(u32) < self.image.planes.width.to(u32))

    def load_weights(self, row: Operand) -> list[Value]:
        tile = self.tiling.tile
        first = self.weights + row * tile.vectors * tile.lanes
        return [first.load(v * tile.lanes, tile.lanes) for v in range(tile.vectors)]

    def create_accumulators(self, weight_row: Value) -> list[list[Variable]]:
        """Return a register tile as [pixel, vector], with the initial values in `weight_row`."""
        initial = self.load_weights(weight_row)
        return [list(map(Variable, initial)) for _ in range(self.tiling.tile.pixels)]

    def accumulate_row(
        self, totals: Sequence[Sequence[Variable]], inputs: Pointer, weight_row: Value
    ) -> None:
        """Add the products of one input row. Each phase of the stride has its taps in registers in turn."""
        stride, tap_count = self.tiling.stride_x, self.tiling.kernel_width
        for phase in range(stride):
            taps = [self.load_weights(weight_row + tap) for tap in range(phase, tap_count, stride)]
            for column in range(len(totals) + len(taps) - 1):
                value = inputs[column * stride + phase]
                for age, weights in enumerate(taps):
                    if 0 <= column - age < len(totals):
                        for total, weight in zip(totals[column - age], weights, strict=True):
                            total.set(fma(value, weight, total))


@kernel
def convolve_image(conv: ImageConv, scratch: F32Ptr, start_row: Int, stop_row: Int) -> None:
    """Convolve directly. Rows of padding are skipped."""
    (height, _), tiling = conv.image.size, conv.tiling
    tile, scheme = tiling.tile, tiling.y_scheme
    stores = list(product(range(tile.pixels), range(tile.vectors)))
    for y in loop(start_row, stop_row):
        top = y * scheme.stride - conv.pad_top
        for panel in loop(conv.block_count // tile.vectors):
            blocks = [panel * tile.vectors + v for v in range(tile.vectors)]
            writers = [conv.epilogue.create_writer(conv.target, block, y) for block in blocks]
            bias_row = panel * (1 + scheme.kernel_size * tiling.channel_count * tiling.kernel_width)
            for x, left in conv.iterate_tiles():
                totals = conv.create_accumulators(bias_row)
                for i in loop(maximum(-top, 0), minimum(height - top, scheme.kernel_size)):
                    for channel in loop(tiling.channel_count):
                        inputs = _fetch_columns(conv, conv.image.get_row(channel, top + i), left, scratch)
                        weight_row = bias_row + 1 + (i * tiling.channel_count + channel) * tiling.kernel_width
                        conv.accumulate_row(totals, inputs, weight_row)
                for first in range(0, len(stores), _INTERLEAVED_STORES):
                    for pixel, v in interleave(stores[first : first + _INTERLEAVED_STORES]):
                        writers[v].write(x + pixel, totals[pixel][v])


def _fetch_columns(conv: ImageConv, row: Pointer, x: Value, scratch: Pointer) -> Pointer:
    """Return a tile's inputs: in place or, if they include padding, as a copy. Prefetch the next tile's."""
    tiling = conv.tiling
    has_padding = (x < 0) | (x + tiling.column_count > conv.image.planes.width)
    with when(has_padding):
        for column in range(0, tiling.row_size, tiling.tile.lanes):
            scratch[column] = conv.load_padded(row, x + column)
    for column in range(0, tiling.row_size, CACHE_LINE_FLOATS):
        prefetch(row + x + tiling.row_size + column)
    return where(has_padding, scratch, row + x)


@kernel
def convolve_image_winograd(
    conv: ImageConv, scratch: F32Ptr, zero_row: F32Ptr, start_row: Int, stop_row: Int
) -> None:
    """Each register tile passes through both transforms in L1. Along y, neither needs a shuffle."""
    (height, _), tiling = conv.image.size, conv.tiling
    scheme, tile = tiling.y_scheme, tiling.tile
    points, sums, discarded_row = (scratch + offset for offset in tiling.scratch_offsets)

    def get_input_row(channel: int, y: Value) -> Pointer:
        return where(in_bounds(y, height), conv.image.get_row(channel, y), zero_row)

    def create_writer(block: Value, y: Value) -> EpilogueWriter:
        """Discard a row outside the range without a branch, which would prevent interleaving."""
        clamped = clamp(y, start_row, stop_row - 1)
        writer = conv.epilogue.create_writer(conv.target, block, clamped)
        return replace(writer, target=where(clamped == y, writer.target, discarded_row))

    for y in loop(start_row - start_row % scheme.tile_size, stop_row, scheme.tile_size):
        ys = [y * scheme.stride - conv.pad_top + i for i in range(scheme.point_count)]
        planes = [[get_input_row(channel, i) for i in ys] for channel in range(tiling.channel_count)]
        for x, left in conv.iterate_tiles():
            _transform_rows(conv, planes, left, points)
            weight_row = Variable(0)
            for first_block in loop(0, conv.block_count, tile.vectors):
                _multiply_points(conv, points, weight_row, sums)
                for v in loop(tile.vectors):
                    writers = [create_writer(first_block + v, y + i) for i in range(scheme.tile_size)]
                    _write_outputs(tiling, sums + v * tile.pixels * tile.lanes, writers, x)


def _transform_rows(conv: ImageConv, planes: Sequence[Sequence[Pointer]], x: Value, points: Pointer) -> None:
    tiling = conv.tiling
    for column in loop(0, tiling.row_size, tiling.tile.lanes):
        for channel, rows in enumerate(planes):
            pixels = [conv.load_padded(row, x + column) for row in rows]
            for index, point in enumerate(transform_pixels(tiling.y_scheme, pixels)):
                (points + column)[(index * len(planes) + channel) * tiling.row_size] = point


def _multiply_points(conv: ImageConv, points: Pointer, weight_row: Variable, sums: Pointer) -> None:
    """Store the sums for the panel of weights at `weight_row`, and advance that to the next panel."""
    tiling = conv.tiling
    scheme, tile = tiling.y_scheme, tiling.tile
    for index in loop(scheme.sum_count):
        totals = conv.create_accumulators(weight_row)
        weight_row += 1
        # A sum has one point of each phase of the stride.
        start, stop = index * scheme.stride, minimum((index + 1) * scheme.stride, scheme.point_count)
        for row in loop(start * tiling.channel_count, stop * tiling.channel_count):
            conv.accumulate_row(totals, points + row * tiling.row_size, weight_row)
            weight_row += tiling.kernel_width
        for pixel, v in product(range(tile.pixels), range(tile.vectors)):
            (sums + index * tiling.sum_stride)[(v * tile.pixels + pixel) * tile.lanes] = totals[pixel][v]


def _write_outputs(tiling: ImageTiling, sums: Pointer, writers: Sequence[EpilogueWriter], x: Value) -> None:
    scheme, lanes = tiling.y_scheme, tiling.tile.lanes
    for pixel in loop(tiling.tile.pixels):
        totals = [(sums + pixel * lanes).load(i * tiling.sum_stride, lanes) for i in range(scheme.sum_count)]
        for writer, result in interleave(zip(writers, transform_sums(scheme, totals), strict=True)):
            writer.write(x + pixel, result)
