"""The kernels of Winograd convolution: an input transform, a GEMM for each point, and an output transform.

All three use one panel of [slot, channel block, tile, lane]. A slot holds the inputs of a point, and later
the sums of another, which thus overwrite cache lines that were just read. A transform makes a pass along
each axis of a tile. These are loops, so the code is short for any tile size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from besra.jit import F32Ptr, I32Ptr, Int, Operand, Pointer, Value, Variable, f32, kernel, literal
from besra.jit.control import else_, interleave, loop, when
from besra.jit.intrinsics import fma, in_bounds, maximum, minimum, prefetch, where
from besra.kernels.cpu.conv_gemm import CACHE_LINE_FLOATS, WeightStream, emit_microkernel
from besra.kernels.cpu.winograd_transforms import WinogradScheme, transform_pixels, transform_sums
from besra.kernels.feature_map import Epilogue, FeatureMap, repeat_last_pixel
from besra.kernels.gemm_operands import Fp32Mac, GemmWeights, HeaderLoader, RegisterTile
from besra.kernels.row_skipping import ActiveRows

_PREFETCH_PIXELS = 10


@dataclass(frozen=True)
class TileChunk:
    """A range of a feature map's tiles, which are numbered in row-major order, for a range of its rows."""

    start_tile: Int
    stop_tile: Int
    tiles_per_row: Int
    tile_height: Int
    active_rows: ActiveRows
    start_row: Int
    stop_row: Int

    def trim(self) -> "TileChunk":
        """Drop the leading and trailing rows that this frame does not need, which may leave no tile."""
        start_row, stop_row = self.active_rows.trim(self.start_row, self.stop_row)
        start_tile = maximum(self.start_tile, start_row // self.tile_height * self.tiles_per_row)
        stop_tile = minimum(self.stop_tile, ((stop_row - 1) // self.tile_height + 1) * self.tiles_per_row)
        return replace(
            self, start_tile=start_tile, stop_tile=stop_tile, start_row=start_row, stop_row=stop_row
        )

    def iterate_tile_rows(self) -> Iterator[tuple[Value, Iterator[tuple[Value, Value]]]]:
        """Yield each row of tiles, with a loop that yields their columns and their indices in the chunk."""
        width = self.tiles_per_row

        def iterate_tiles(origin: Value) -> Iterator[tuple[Value, Value]]:
            for tile in loop(maximum(self.start_tile, origin), minimum(self.stop_tile, origin + width)):
                yield tile - origin, tile - self.start_tile

        for row in loop(self.start_tile // width, (self.stop_tile + width - 1) // width):
            yield row, iterate_tiles(row * width)


@dataclass(frozen=True)
class WinogradPanel:
    base: F32Ptr
    slot_offsets: I32Ptr
    """[y, x]: the slot of each point, or of each sum."""
    block_stride: Int
    block_count: Int
    scratch: F32Ptr
    """[x, y, lane]: one tile between the two passes of a transform."""
    y_scheme: WinogradScheme
    x_scheme: WinogradScheme

    def locate_vector(self, point: Value, block: Value, tile: Value, lanes: int) -> Pointer:
        """Also prefetch the next tile's vector, as a CPU does not track a stream for each slot."""
        address = self.base + (block * self.block_stride + tile * lanes) + self.slot_offsets[point]
        prefetch(address + max(lanes, CACHE_LINE_FLOATS))
        return address


@kernel
def transform_inputs(
    source: FeatureMap, padding: F32Ptr, pad_top: Int, pad_left: Int, panel: WinogradPanel, chunk: TileChunk
) -> None:
    """`padding` is read instead of an out-of-bounds row."""
    y_scheme, x_scheme, lanes, chunk = panel.y_scheme, panel.x_scheme, source.lanes, chunk.trim()
    height, width = y_scheme.point_count, x_scheme.point_count
    for block in loop(panel.block_count):
        for tile_y, tiles in chunk.iterate_tile_rows():
            ys = [tile_y * (y_scheme.tile_size * y_scheme.stride) - pad_top + i for i in range(height)]
            rows = [where(in_bounds(y, source.height), source.get_row(block, y), padding) for y in ys]
            for tile_x, tile in tiles:
                for j in loop(width):
                    x = tile_x * (x_scheme.tile_size * x_scheme.stride) - pad_left + j
                    column = panel.scratch + j * (height * lanes)
                    with when(in_bounds(x, source.width)):
                        pixels = [row.load(x * lanes, lanes) for row in rows]
                        for row in rows:
                            prefetch(row + (x + _PREFETCH_PIXELS) * lanes)
                        for i, point in enumerate(transform_pixels(y_scheme, pixels)):
                            column[i * lanes] = point
                    with else_():
                        for i in range(height):
                            column[i * lanes] = literal(0, f32.vector(lanes))
                for y in loop(height):
                    pixels = [panel.scratch.load((j * height + y) * lanes, lanes) for j in range(width)]
                    for index, point in enumerate(transform_pixels(x_scheme, pixels)):
                        panel.locate_vector(y * width + index, block, tile, lanes)[0] = point


@kernel
def transform_outputs(
    panel: WinogradPanel, biases: F32Ptr, epilogue: Epilogue, target: FeatureMap, chunk: TileChunk
) -> None:
    y_scheme, x_scheme, lanes, chunk = panel.y_scheme, panel.x_scheme, target.lanes, chunk.trim()
    height, width = y_scheme.tile_size, x_scheme.sum_count
    for block in loop(panel.block_count):
        bias = biases.load(block * lanes, lanes)
        for tile_y, tiles in chunk.iterate_tile_rows():
            top = tile_y * height
            for tile_x, tile in tiles:
                for x in loop(width):
                    indices = [i * width + x for i in range(y_scheme.sum_count)]
                    sums = [panel.locate_vector(i, block, tile, lanes).load(0, lanes) for i in indices]
                    for i, total in enumerate(transform_sums(y_scheme, sums)):
                        panel.scratch[(x * height + i) * lanes] = total
                left = tile_x * x_scheme.tile_size
                xs = [minimum(left + j, target.width - 1) for j in range(x_scheme.tile_size)]
                for y in loop(maximum(top, chunk.start_row), minimum(top + height, chunk.stop_row)):
                    writer = epilogue.create_writer(target, block, y)
                    sums = [panel.scratch.load((j * height + y - top) * lanes, lanes) for j in range(width)]
                    totals = repeat_last_pixel(transform_sums(x_scheme, sums), target.width - left)
                    for x, total in interleave(zip(xs, totals, strict=True)):
                        writer.write(x, total + bias)
                        prefetch(writer.target + (x + x_scheme.tile_size) * lanes)


@dataclass(frozen=True)
class UnbiasedMac(Fp32Mac):
    """Float32 without a header, so that a GEMM can start at any k."""

    header_rows = 0

    def get_initial_value(self, header: HeaderLoader) -> Value:
        return literal(0, header(0).type)


class PointGemm(NamedTuple):
    """A row of int32 in `PointGemms.table`. Offsets are in words."""

    inputs: Int
    sums: Int
    accumulates: Int
    """Whether the sums already hold the products of another phase."""
    matrix: Int
    first_tap: Int
    """The offset of the constant term in a row of `_PolynomialWeights`."""
    tap_stride: Int
    root: Int
    """The bits of a float32."""


@dataclass(frozen=True)
class PointGemms:
    table: I32Ptr
    """`count` rows, and one more for prefetching."""
    count: Int
    group_size: Int
    """This many consecutive GEMMs share a matrix, of which each block stays in L1 for all of them."""
    block_depth: Int
    tap_count: int
    """Above 1, the matrices are transformed only along y, and have this many taps along x."""

    def load_row(self, index: Value) -> PointGemm:
        width = len(PointGemm._fields)
        return PointGemm(*(self.table[index * width + i] for i in range(width)))


@dataclass(frozen=True, kw_only=True)
class _PolynomialWeights(GemmWeights):
    """Panels of [k, tap, vector, lane], which the micro-kernel transforms along x by Horner's rule."""

    gemm: PointGemm
    tap_count: int

    def load_vector(self, panel: Pointer, row: Operand, vector: int, tile: RegisterTile) -> Value:
        taps = [panel + (self.gemm.first_tap + i * self.gemm.tap_stride) for i in range(self.tap_count)]
        total = super().load_vector(taps.pop(), row * self.tap_count, vector, tile)
        for tap in reversed(taps):
            term = super().load_vector(tap, row * self.tap_count, vector, tile)
            total = fma(total, self.gemm.root.view(f32), term)
        return total

    def create_row_loader(self, panel: Pointer, tile: RegisterTile) -> Callable[[Value], list[Value]]:
        """Transform one row ahead to hide the latency of Horner's rule. That reads past the last row."""
        upcoming = [Variable(self.load_vector(panel, 0, vector, tile)) for vector in range(tile.vectors)]

        def load_row(row: Value) -> list[Value]:
            current = [variable.get() for variable in upcoming]
            for vector, variable in interleave(enumerate(upcoming)):
                variable.set(self.load_vector(panel, row + 1, vector, tile))
            return current

        return load_row


def get_tile_heights(tile: RegisterTile) -> list[int]:
    """Return the values of mr to generate. Together they cover most tile counts with little waste."""
    return sorted({math.ceil(tile.pixels * fraction) for fraction in (2 / 3, 5 / 6, 1)})


@kernel
def multiply_points(
    panel: F32Ptr,
    block_stride: Int,
    chunk: TileChunk,
    weights: GemmWeights,
    gemms: PointGemms,
    tile: RegisterTile,
) -> None:
    """Run each point's GEMM, in blocks of weights. The next block is prefetched during the current one."""
    chunk, lanes, mac = chunk.trim(), tile.lanes, weights.mac
    tile_count, row_size = chunk.stop_tile - chunk.start_tile, gemms.tap_count * tile.vectors * lanes
    stream = WeightStream(tile, maximum(tile_count, 1), row_size, gemms.group_size)
    for group in loop(0, where(tile_count > 0, gemms.count, 0), gemms.group_size):
        first, following = gemms.load_row(group), gemms.load_row(group + gemms.group_size)
        inputs, stride = mac.prepare_inputs(panel + first.inputs, lanes, tile_count, lanes)
        matrices = weights.weights + first.matrix, weights.weights + following.matrix
        for n, k, base, depth, next_base in _iterate_blocks(weights, *matrices, row_size, gemms.block_depth):
            for index in loop(gemms.group_size):
                gemm = gemms.load_row(group + index)
                block = GemmWeights(base, 1, weights.offsets + k * tile.depth_lanes, depth, mac)
                if gemms.tap_count > 1:
                    block = _PolynomialWeights(**vars(block), gemm=gemm, tap_count=gemms.tap_count)
                for pass_index, start, pass_tile in _iterate_passes(tile_count, stream.pass_count, tile):
                    source = inputs + (gemm.inputs - first.inputs) + start * stride
                    upcoming = stream.get_prefetch_address(
                        next_base, depth, index * stream.pass_count + pass_index
                    )
                    sums = emit_microkernel(source, stride, block, 0, pass_tile, upcoming)
                    target = panel + gemm.sums + (n * tile.block_count * block_stride + start * lanes)
                    _store_sums(sums, target, block_stride, (gemm.accumulates != 0) | (k > 0))


def _iterate_blocks(
    weights: GemmWeights, matrix: Pointer, next_matrix: Pointer, row_size: int, block_depth: Value
) -> Iterator[tuple[Value, Value, Pointer, Value, Pointer]]:
    """Yield the panel index, first k, address and depth of each block of `matrix`, and the next's address."""
    header_rows = weights.mac.header_rows
    for n in loop(weights.panel_count):
        for k in loop(0, weights.depth, block_depth):
            base = matrix + (n * (header_rows + weights.depth) + k) * row_size
            depth = minimum(block_depth, weights.depth - k)
            is_last = (n + 1 == weights.panel_count) & (k + depth == weights.depth)
            yield n, k, base, depth, where(is_last, next_matrix, base + (header_rows + depth) * row_size)


def _iterate_passes(
    tile_count: Value, pass_count: Value, tile: RegisterTile
) -> Iterator[tuple[Value, Value, RegisterTile]]:
    """Yield each pass's index, first tile and register tile, with the smallest mr that suffices for the rest.

    So a panel needs padding of as many tiles as the smallest of `get_tile_heights`.
    """
    start = Variable(0)
    for index in loop(pass_count):
        tiles_left, passes_left = tile_count - start, pass_count - index
        for smaller, height in pairwise([-tile.pixels, *get_tile_heights(tile)]):
            with when((tiles_left > smaller * passes_left) & (tiles_left <= height * passes_left)):
                yield index, start.get(), tile._replace(pixels=height)
                start += height


def _store_sums(sums: list[list[Value]], target: Pointer, block_stride: Value, accumulates: Value) -> None:
    """Store `sums`, which is [tile, channel block], or add them to `target`."""
    results = [
        (target + block * block_stride + index * total.lanes, Variable(total))
        for index, totals in enumerate(sums)
        for block, total in enumerate(totals)
    ]
    with when(accumulates):
        for address, total in results:
            total += address.load(0, total.lanes)
    for address, total in results:
        address[0] = total.get()
