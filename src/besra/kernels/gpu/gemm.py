"""Portable convolution and matrix multiplication, as a GEMM that is tiled in shared memory.

A block is a square of threads, pixels by output channels. For each slice of the reduction axis it loads
inputs and weights cooperatively into shared memory, and each thread accumulates its register tile from there.
Convolution is an implicit GEMM: an indirection table replaces the im2col matrix.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from besra.jit import F32Ptr, I32Ptr, I64Ptr, Int, Pointer, Value, Variable, f32, i32, i64, kernel, loop, when
from besra.jit.gpu_intrinsics import (
    BLOCK_SIZE,
    allocate_shared,
    barrier,
    block_range,
    divmod_unsigned,
    thread_index,
)
from besra.jit.intrinsics import fma, in_bounds, where
from besra.kernels.feature_map import Epilogue, FeatureMap
from besra.kernels.gemm_operands import GemmWeights, RegisterTile
from besra.kernels.gpu.matrices import ProductOutput, StridedMatrices
from besra.kernels.indexing import limit_length

BLOCK_WIDTH = math.isqrt(BLOCK_SIZE)
"""The threads along each axis of a block, and `RegisterTile.lanes`. `pixels` and `vectors` are per thread."""
_TILE_DEPTH = 16


class _SharedTile(NamedTuple):
    """[_TILE_DEPTH, width] in shared memory."""

    base: Pointer
    width: int

    def get_row(self, k: Value) -> Pointer:
        return self.base + k * self.width

    def iterate_thread_elements(self) -> Iterator[tuple[Value, Value]]:
        """Yield the (row, column) of each element that this thread loads."""
        for index in (thread_index() + offset for offset in range(0, _TILE_DEPTH * self.width, BLOCK_SIZE)):
            yield index // self.width, index % self.width


class _ThreadTile:
    """The pixels and channels of a block's tile that one thread accumulates."""

    def __init__(self, tile: RegisterTile) -> None:
        self.pixels = [thread_index() % BLOCK_WIDTH + p * BLOCK_WIDTH for p in range(tile.pixels)]
        self.channels = [thread_index() // BLOCK_WIDTH + v * BLOCK_WIDTH for v in range(tile.vectors)]

    def add_products(self, inputs: _SharedTile, weights: _SharedTile, sums: list[list[Variable]]) -> None:
        for k in loop(_TILE_DEPTH):
            row = [inputs.get_row(k)[pixel] for pixel in self.pixels]
            for channel, totals in zip(self.channels, sums, strict=True):
                weight = weights.get_row(k)[channel]
                for x, total in zip(row, totals, strict=True):
                    total.set(fma(x, weight, total))


@dataclass(frozen=True)
class ImplicitGemmInput:
    base: F32Ptr
    height: Int
    width: Int
    taps: I32Ptr | None
    """[depth, (row, column)] within the window. None if all windows are in bounds."""
    pad_top: Int
    pad_left: Int
    stride_y: Int
    stride_x: Int

    def create_loader(
        self, pixel: Value, weights: GemmWeights, target: FeatureMap
    ) -> Callable[[Value, Value], Value]:
        """Return a function from (k, mask) to input k of `pixel`, which is numbered across the batch."""
        height, width = target.height.to(i32), target.width.to(i32)
        row = pixel.to(i32) // width
        y = row % height * self.stride_y.to(i32) - self.pad_top.to(i32)
        x = pixel.to(i32) % width * self.stride_x.to(i32) - self.pad_left.to(i32)
        corner_pixel = ((row // height).to(i64) * self.height + y.to(i64)) * self.width + x.to(i64)
        corner = target.wrap_pointer(self.base) + corner_pixel * target.lanes

        def load(k: Value, mask: Value) -> Value:
            if self.taps is not None:
                mask = mask & in_bounds((y + self.taps[2 * k]).to(i64), self.height)
                mask = mask & in_bounds((x + self.taps[2 * k + 1]).to(i64), self.width)
            return corner.load(weights.offsets[k], mask=mask)

        return load


@kernel
def convolve_tiles(
    source: ImplicitGemmInput,
    weights: GemmWeights,
    epilogue: Epilogue,
    target: FeatureMap,
    pixel_count: Int,
    channel_count: Int,
    tile: RegisterTile,
) -> None:
    height, width = BLOCK_WIDTH * tile.pixels, BLOCK_WIDTH * tile.vectors
    for index in block_range(_count_tiles(pixel_count, height) * weights.panel_count):
        first_pixel, panel_index = index // weights.panel_count * height, index % weights.panel_count
        panel = weights.get_panel(panel_index, tile)

        def create_loader(row: Value) -> Callable[[Value], Value]:
            pixel = first_pixel + row.to(i64)
            load = source.create_loader(pixel, weights, target)
            return lambda k: load(where(k < weights.depth, k, 0), (k < weights.depth) & (pixel < pixel_count))

        def load_weight(k: Value, column: Value) -> Value:
            return (panel + (k + 1) * width).load(column, mask=k < weights.depth)

        for row, column, total in _multiply_tile(create_loader, load_weight, panel.load, weights.depth, tile):
            pixel, channel = first_pixel + row.to(i64), panel_index * width + column.to(i64)
            with when((pixel < pixel_count) & (channel < channel_count)):
                writer = epilogue.create_writer(target, channel // target.lanes, 0)
                writer.write(pixel * target.lanes + channel % target.lanes, total)


@kernel
def multiply_tiles(
    left: StridedMatrices,
    right: StridedMatrices,
    output: ProductOutput,
    valid_row_count: I64Ptr | None,
    matrix_count: Int,
    inner_count: Int,
    tile: RegisterTile,
) -> None:
    height, width = BLOCK_WIDTH * tile.pixels, BLOCK_WIDTH * tile.vectors
    row_tile_count = _count_tiles(limit_length(left.row_count, valid_row_count), height)
    column_tile_count = _count_tiles(right.column_count, width)
    for index in block_range(matrix_count * row_tile_count * column_tile_count):
        matrix, tile_index = divmod_unsigned(index, row_tile_count * column_tile_count)
        batch_indices = divmod_unsigned(matrix, inner_count)
        a, b = (x.select_matrix(*batch_indices) for x in (left, right))
        row_tile, column_tile = divmod_unsigned(tile_index, column_tile_count)
        y, x = row_tile * height, column_tile * width
        sums = _multiply_tile(
            lambda row: lambda k: a.load(y + row, k.to(i32)),
            lambda k, column: b.load(k.to(i32), x + column),
            lambda column: output.load_bias(x + column),
            left.column_count,
            tile,
        )
        matrix_output = output.select_matrix(*batch_indices)
        for row, column, total in sums:
            matrix_output.write_sums([(y + row, x + column, total)])


def _count_tiles(length: Value, tile_length: int) -> Value:
    return (length + (tile_length - 1)) // tile_length


def _multiply_tile(
    create_loader: Callable[[Value], Callable[[Value], Value]],
    load_weight: Callable[[Value, Value], Value],
    load_bias: Callable[[Value], Value],
    depth: Value,
    tile: RegisterTile,
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield this thread's (row, column, product + bias) in one tile. Loads must return 0 out of bounds.

    `create_loader(row)` maps k to an input of that row, and `load_weight` takes (k, column).
    """
    height, width = BLOCK_WIDTH * tile.pixels, BLOCK_WIDTH * tile.vectors
    input_tile, weight_tile = (_SharedTile(allocate_shared(f32, _TILE_DEPTH * n), n) for n in (height, width))
    thread_tile = _ThreadTile(tile)
    sums = [[Variable(load_bias(channel)) for _ in thread_tile.pixels] for channel in thread_tile.channels]
    load_input = create_loader(thread_index() % height)  # loop-invariant, as `height` divides the block size
    for start in loop(0, depth, _TILE_DEPTH):
        for row, pixel in input_tile.iterate_thread_elements():
            input_tile.get_row(row)[pixel] = load_input(start + row.to(i64))
        for row, channel in weight_tile.iterate_thread_elements():
            weight_tile.get_row(row)[channel] = load_weight(start + row.to(i64), channel)
        barrier()
        thread_tile.add_products(input_tile, weight_tile, sums)
        barrier()
    for channel, totals in zip(thread_tile.channels, sums, strict=True):
        for pixel, total in zip(thread_tile.pixels, totals, strict=True):
            yield pixel, channel, total
