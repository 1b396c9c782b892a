"""GEMM on packed inputs, by algorithms that need fewer multiplications than the definition.

One kernel packs a chunk of pixels, and another multiplies it by the weights and stores the results. Both are
parameterized by the algorithm, and serve feature maps and row-major matrices alike.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from besra.graph import Array
from besra.jit import F32Ptr, Int, Pointer, Value, Variable, f32, i32, kernel, literal, loop, when
from besra.jit.control import interleave
from besra.jit.intrinsics import (
    clamp,
    fma,
    in_bounds,
    maximum,
    minimum,
    prefetch,
    prefix_mask,
    reduce_lanes,
    where,
)
from besra.kernels.elementwise import iterate_vectors
from besra.kernels.feature_map import Epilogue, FeatureMap, repeat_last_pixel
from besra.kernels.gemm_operands import RegisterTile

Vectors: TypeAlias = Sequence[Sequence[Value]]
"""[pixel, channel block]"""

_PREFETCH_DISTANCE = 16  # in vectors of input, or in pixels of output
_EXPONENT_MASK = 0x7F800000
_MAX_ROW_SCALE = 2.0**126  # its reciprocal is a normal float32


@dataclass(frozen=True)
class PixelChunk:
    """`count` groups of adjacent pixels from (y, x), in row-major order. A matrix is one row of pixels.

    No group spans two rows, so a result does not depend on how rows are partitioned or skipped.
    """

    y: Int
    x: Int
    count: Int
    width: Int


class _GroupCursor:
    def __init__(self, chunk: PixelChunk, group_size: int) -> None:
        self._y, self._x = Variable(chunk.y), Variable(chunk.x)
        self._width, self._group_size = chunk.width, group_size

    def take_group(self) -> tuple[Value, list[Value]]:
        """Return the y and the xs of the next group. A partial group repeats its last pixel."""
        y, x = self._y.get(), self._x.get()
        is_last = x + self._group_size >= self._width
        self._y.set(where(is_last, y + 1, y))
        self._x.set(where(is_last, 0, x + self._group_size))
        return y, [minimum(x + i, self._width - 1) for i in range(self._group_size)]


class _InputPixel(NamedTuple):
    first_block: Pointer
    block_stride: Value
    factor: Value | None


@dataclass(frozen=True)
class WindowTap:
    """One element of each pixel's window. Outside `image` it is 0."""

    image: FeatureMap
    pixel_stride: Int
    zeros: F32Ptr
    first_y: Int = 0
    first_x: Int = 0
    stride_y: Int = 1
    stride_x: Int = 1
    row_scales: F32Ptr | None = None
    """For a matrix: the divisor of each row. A row whose divisor is NaN is read as 0."""

    def locate_pixel(self, y: Value, x: Value) -> _InputPixel:
        """Return the input of the output pixel (y, x)."""
        image, y, x = self.image, self.first_y + y * self.stride_y, self.first_x + x * self.stride_x
        is_inside = in_bounds(y, image.height) & in_bounds(x, image.width)
        factor = None if self.row_scales is None else maximum(1 / self.row_scales[x], 0)
        is_inside = is_inside if factor is None else is_inside & (factor > 0)
        address = where(is_inside, image.get_row(0, y) + x * self.pixel_stride, self.zeros)
        return _InputPixel(address, where(is_inside, image.block_stride, 0), factor)


@dataclass(frozen=True)
class InputPanel:
    """The packed inputs of a chunk. Their depth is divided into slabs of a few channel blocks."""

    base: F32Ptr
    slab_count: Int
    tile_count: Int


@dataclass(frozen=True)
class PartialSums:
    """[tile, product, group in the tile, vector], for one panel of weights. With `is_first`, all are 0."""

    base: F32Ptr
    is_first: Int

    def locate_tile(self, index: Value, tile: RegisterTile) -> Pointer:
        return self.base + index * (tile.pixels * tile.vectors * tile.lanes)

    @contextmanager
    def accumulate(self, index: Value, tile: RegisterTile) -> Iterator[list[list[Variable]]]:
        """Load a register tile as [group, vector], and store it at the end of the block."""
        address = self.locate_tile(index, tile)
        zero = literal(0, f32.vector(tile.lanes))
        sums = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.pixels)]
        totals = [total for row in sums for total in row]
        with when(self.is_first == 0):
            for vector, total in enumerate(totals):
                total.set(address.load(vector * tile.lanes, tile.lanes))
        yield sums
        for vector, total in enumerate(totals):
            address[vector * tile.lanes] = total


class GemmAlgorithm(Protocol):
    split_count: ClassVar[int]
    """It divides the pixels, the depth and the outputs into this many parts. A group has a pixel of each."""
    product_count: ClassVar[int]
    """It computes this many products of parts."""

    @property
    def tile(self) -> RegisterTile: ...

    @property
    def slab_depth(self) -> int: ...

    @property
    def slab_words(self) -> int:
        """The size of a group's slab in the panel."""

    def combine_weights(self, weights: Array) -> list[Array]:
        """Return the weights of each product, from [part of the depth, part of the outputs, ...]."""

    def pack_slab(self, inputs: Vectors, panel: InputPanel, slab: Value, group: Value) -> None: ...

    def multiply_panel(self, panel: InputPanel, weights: Pointer, sums: PartialSums) -> Iterator[Value]:
        """Add to `sums`, and yield the index of each finished tile. Prefetch the next weights."""

    def combine_products(self, products: Sequence[Value]) -> Vectors:
        """Return the results of a group, for `split_count` consecutive blocks of outputs."""


@kernel
def compute_row_scales(
    matrix: F32Ptr, depth: Int, gains: F32Ptr, start_row: Int, stop_row: Int, scales: F32Ptr, lanes: int
) -> None:
    """Write a power of two near the largest magnitude in each row times `gains`, or NaN if not finite.

    Rows are unrelated tokens or images. Once scaled, they can be added without loss to the smaller one.
    """
    for row in loop(start_row, stop_row):
        exponents = Variable(literal(0, i32.vector(lanes)))
        for k, mask in iterate_vectors(0, depth, lanes):
            x = matrix.load(row * depth + k, lanes, mask) * gains.load(k, lanes)
            exponents.set(maximum(exponents, x.view(i32) & _EXPONENT_MASK))
        power = reduce_lanes(maximum, exponents.get()).view(f32)
        scales[row] = where(power < math.inf, clamp(power, 1 / _MAX_ROW_SCALE, _MAX_ROW_SCALE), math.nan)


@kernel
def pack_inputs(
    source: WindowTap,
    gains: F32Ptr | None,
    chunk: PixelChunk,
    panel: InputPanel,
    first_slab: Int,
    channel_count: Int,
    has_partial_slab: bool,
    is_row_major: bool,
    algorithm: GemmAlgorithm,
) -> None:
    """Pack `channel_count` channels of `source`, times `gains`, into the slabs from `first_slab`."""
    lanes = algorithm.tile.lanes
    block_count, slab_count = algorithm.slab_depth // lanes, (channel_count - 1) // algorithm.slab_depth + 1

    def iterate_groups() -> Iterator[tuple[Value, list[_InputPixel]]]:
        cursor = _GroupCursor(chunk, algorithm.split_count)
        for group in loop(chunk.count):
            y, xs = cursor.take_group()
            yield group, [source.locate_pixel(y, x) for x in xs]

    def load_input(pixel: _InputPixel, block: Value) -> Value:
        address = pixel.first_block + block * pixel.block_stride
        prefetch(address + _PREFETCH_DISTANCE * lanes)
        x = address.load(
            0, lanes, prefix_mask(channel_count - block * lanes, lanes) if has_partial_slab else None
        )
        x = x if gains is None else x * gains.load(block * lanes, lanes)
        return x if pixel.factor is None else x * pixel.factor

    if is_row_major:  # either way, the inner loop reads sequentially
        iterations = ((slab, *group) for group in iterate_groups() for slab in loop(slab_count))
    else:
        iterations = ((slab, *group) for slab in loop(slab_count) for group in iterate_groups())
    for slab, group, pixels in iterations:
        inputs = [[load_input(pixel, slab * block_count + i) for i in range(block_count)] for pixel in pixels]
        algorithm.pack_slab(inputs, panel, first_slab + slab, group)


@dataclass(frozen=True)
class GemmOutput:
    """Stores epilogue(sum * scale + bias). `pixel_step` is the distance between pixels, in vectors."""

    target: FeatureMap
    epilogue: Epilogue
    pixel_step: Int
    block_count: Int
    scales: F32Ptr
    biases: F32Ptr
    row_scales: F32Ptr | None
    """For a matrix: a further scale for each row."""

    def store_group(self, y: Value, xs: Sequence[Value], first_block: Value, sums: Vectors) -> None:
        lanes, valid_count = self.target.lanes, self.target.width - xs[0]
        results = [
            (x, first_block + i, total)
            for i, totals in enumerate(zip(*sums, strict=True))
            for x, total in zip(xs, repeat_last_pixel(totals, valid_count), strict=True)
        ]
        for x, block, total in interleave(results):
            writer = self.epilogue.create_writer(self.target, block, y)
            for row in filter(None, (writer.target, writer.residual)):
                prefetch(row + (x + _PREFETCH_DISTANCE) * self.pixel_step * lanes, level=2)
            scale, bias = (values.load(block * lanes, lanes) for values in (self.scales, self.biases))
            scale = scale if self.row_scales is None else scale * self.row_scales[x]
            writer.write(x * self.pixel_step, fma(total, scale, bias))


@kernel
def multiply_packed(
    panel: InputPanel,
    chunk: PixelChunk,
    weights: F32Ptr,
    sums: PartialSums,
    sums_stride: Int,
    is_last: Int,
    output: GemmOutput,
    algorithm: GemmAlgorithm,
) -> None:
    """Add the product of `panel` and each panel of `weights` to `sums`. With `is_last`, store the results."""
    tile, split_count, product_count = algorithm.tile, algorithm.split_count, algorithm.product_count
    width, vector_count = tile.vectors * tile.lanes, output.block_count // split_count
    row_count = panel.slab_count * (algorithm.slab_depth // split_count * product_count)
    for n in loop((vector_count + tile.vectors - 1) // tile.vectors):
        panel_sums = replace(sums, base=sums.base + n * sums_stride)
        cursor = _GroupCursor(chunk, split_count)
        for index in algorithm.multiply_panel(panel, weights + n * row_count * width, panel_sums):
            tiles = [panel_sums.locate_tile(index * product_count + i, tile) for i in range(product_count)]
            for group in loop(
                where(is_last != 0, minimum(tile.pixels, chunk.count - index * tile.pixels), 0)
            ):
                y, xs = cursor.take_group()
                for vector in loop(minimum(tile.vectors, vector_count - n * tile.vectors)):
                    products = [x.load(group * width + vector * tile.lanes, tile.lanes) for x in tiles]
                    results = algorithm.combine_products(products)
                    output.store_group(y, xs, (n * tile.vectors + vector) * split_count, results)
