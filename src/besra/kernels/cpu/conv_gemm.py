"""Convolution as GEMM, with a micro-kernel that keeps a register tile of mr pixels x nr output channels.

For each k, the micro-kernel broadcasts one input of each pixel and multiplies it by a row of packed weights.
The inputs are read directly, or from an im2col panel, through an indirection table of offsets. So
concatenated, sliced and shuffled channels need no copy, and the code is independent of the channel count,
the window and the map size: a network needs only a few kernel specializations.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import TypeAlias

from besra.jit import F32Ptr, Int, Operand, Pointer, Value, Variable, kernel, loop, when
from besra.jit.control import interleave
from besra.jit.intrinsics import clamp, in_bounds, minimum, prefetch, shuffle, where
from besra.kernels.feature_map import Epilogue, FeatureMap
from besra.kernels.gemm_operands import GemmWeights, RegisterTile
from besra.kernels.row_skipping import PixelRuns
from besra.support.integers import next_power_of_two

CACHE_LINE_FLOATS = 16

PrefetchAddress: TypeAlias = Callable[[Value, Pointer], Pointer] | None
"""Maps the micro-kernel's iteration k, and the address of its inputs, to an address to prefetch."""


@dataclass(frozen=True)
class DirectInput:
    """Inputs that are read without packing. The last tile reads past the end, and discards those results."""

    base: F32Ptr
    chunk_stride: Int
    pixel_stride: int

    def prepare_chunk(self, chunk_index: Value, offset: Value, first_pixel: Value, count: Value) -> Pointer:
        return self.base + (chunk_index * self.chunk_stride + offset * self.pixel_stride)

    def get_prefetch_address(self, tile: RegisterTile) -> PrefetchAddress:
        """Prefetch the next tile: each iteration over a channel block's lanes requests one of its pixels."""
        if self.pixel_stride != tile.lanes:
            return None
        pixel_mask = min(tile.lanes, next_power_of_two(tile.pixels)) - 1
        return lambda k, inputs: inputs + ((k & pixel_mask) + tile.pixels) * self.pixel_stride


@dataclass(frozen=True)
class Im2Col:
    """Packs the windows of a chunk, with their padding, into a panel of [channel block, tap, pixel, lane].

    The copy is amortized over all output channels.
    """

    image: FeatureMap
    block_count: Int
    panel: F32Ptr
    tap_stride: Int
    zeros: F32Ptr
    output_width: Int
    first_y: Int
    """The origin of the first window, which is negative if there is padding."""
    first_x: Int
    kernel_height: Int
    kernel_width: Int
    stride_y: Int
    stride_x: Int
    dilation_y: Int
    dilation_x: Int
    copy_lanes: int
    """With stride 1, the 32-bit words to copy at a time if a pixel is smaller than a vector. Otherwise 0."""

    @property
    def pixel_stride(self) -> int:
        return self.image.lanes

    def prepare_chunk(self, chunk_index: Value, offset: Value, first_pixel: Value, count: Value) -> Pointer:
        for y in loop(first_pixel // self.output_width, (first_pixel + count - 1) // self.output_width + 1):
            row_offset = y * self.output_width - first_pixel
            start = where(row_offset < 0, -row_offset, 0)
            stop = minimum(self.output_width, count - row_offset)
            self._copy_row(self.panel + row_offset * self.pixel_stride, y, start, stop)
        return self.panel

    def get_prefetch_address(self, tile: RegisterTile) -> PrefetchAddress:
        return None

    def _copy_row(self, panel: Pointer, y: Value, start: Value, stop: Value) -> None:
        image, lanes, tap = self.image, self.pixel_stride, Variable(0)
        for block in loop(self.block_count):
            for i in loop(self.kernel_height):
                image_y = self.first_y + y * self.stride_y + i * self.dilation_y
                row = image.get_row(block, image_y)
                width = where(in_bounds(image_y, image.height), image.width, 0)
                for j in loop(self.kernel_width):
                    target, shift = panel + tap * self.tap_stride, self.first_x + j * self.dilation_x
                    if self.copy_lanes:
                        self._copy_run(target, row + shift * lanes, start, stop, -shift, width - shift)
                    else:
                        for x in loop(start, stop):
                            image_x = x * self.stride_x + shift
                            source = where(in_bounds(image_x, width), row + image_x * lanes, self.zeros)
                            target[x * lanes] = source.load(0, lanes)
                    tap += 1

    def _copy_run(
        self, target: Pointer, source: Pointer, start: Value, stop: Value, low: Value, high: Value
    ) -> None:
        """Copy the pixels in [low, high), and zero the others. The last vector may overrun both buffers."""
        copy_start = clamp(low, start, stop)
        copy_stop = clamp(high, start, stop)
        zeros = self.zeros.load(0, self.pixel_stride)
        for offset in loop(copy_start * self.pixel_stride, copy_stop * self.pixel_stride, self.copy_lanes):
            target[offset] = source.load(offset, self.copy_lanes)
        for padding in ((start, copy_start), (copy_stop, stop)):
            for x in loop(*padding):
                target[x * self.pixel_stride] = zeros


class WeightStream:
    """Prefetches the next panel of weights, in equal parts during the tiles of `pixel_count` pixels."""

    def __init__(
        self, tile: RegisterTile, pixel_count: Value, row_size: int = 0, repeats: Operand = 1
    ) -> None:
        """The tiles run `repeats` times on each panel, whose rows have `row_size` words, or by default nr."""
        self.pass_count = (pixel_count + tile.pixels - 1) // tile.pixels
        part_count = self.pass_count * repeats
        part_width = ((row_size or tile.vectors * tile.lanes) + part_count - 1) // part_count
        self._stride = minimum(part_width, CACHE_LINE_FLOATS)

    def get_prefetch_address(self, next_panel: Pointer, depth: Value, pass_index: Value) -> PrefetchAddress:
        base = next_panel + pass_index * self._stride * depth
        return lambda k, _: base + k * self._stride


@kernel
def convolve_gemm(
    source: DirectInput | Im2Col,
    weights: GemmWeights,
    epilogue: Epilogue,
    target: FeatureMap,
    y: Int,
    pixel_count: Int,
    runs: PixelRuns,
    chunk_size: Int,
    tile: RegisterTile,
) -> None:
    """Compute those of the `pixel_count` pixels from the start of row `y` that are in `runs`."""
    for chunk_index, offset, first_pixel, count in _iterate_chunks(
        runs, y * target.width, pixel_count, chunk_size
    ):
        chunk = source.prepare_chunk(chunk_index, offset, first_pixel, count)
        inputs, stride = weights.mac.prepare_inputs(chunk, source.pixel_stride, count, tile.lanes)
        next_inputs = source.get_prefetch_address(tile) if inputs is chunk else None
        stream = WeightStream(tile, count)
        for n in loop(weights.panel_count):
            blocks = [n * tile.block_count + index for index in range(tile.block_count)]
            writers = [epilogue.create_writer(target, block, y) for block in blocks]
            # After the last panel of the last chunk, the constant pool continues with the next layer.
            wraps = (n + 1 == weights.panel_count) & (first_pixel + count < pixel_count)
            upcoming = weights.get_panel(where(wraps, 0, n + 1), tile)
            for x in loop(0, count, tile.pixels):
                prefetches = (
                    next_inputs,
                    stream.get_prefetch_address(upcoming, weights.depth, x // tile.pixels),
                )
                sums = emit_microkernel(inputs + x * stride, stride, weights, n, tile, *prefetches)
                for pixel, vectors in enumerate(sums):
                    with when(count - x > pixel):
                        for writer, total in interleave(zip(writers, vectors, strict=True)):
                            writer.write(first_pixel + x + pixel, total)


def _iterate_chunks(runs: PixelRuns, origin: Value, pixel_count: Value, size: Value) -> Iterator[list[Value]]:
    """Yield the parts of `runs` in each cache block: its index, their offset in it, start and length."""
    index = Variable(0)
    for start in loop(0, pixel_count, size):
        for first_pixel, count in runs.intersect(origin, start, minimum(start + size, pixel_count)):
            yield [index.get(), first_pixel - start, first_pixel, count]
        index += 1


def emit_microkernel(
    inputs: Pointer,
    pixel_stride: int | Value,
    weights: GemmWeights,
    panel_index: Operand,
    tile: RegisterTile,
    *prefetch_addresses: PrefetchAddress,
) -> list[list[Value]]:
    """Emit the reduction of one register tile over k. Return its accumulators as [pixel, vector]."""
    mac, panel = weights.mac, weights.get_panel(panel_index, tile)
    headers = [partial(weights.load_vector, panel, vector=v, tile=tile) for v in range(tile.vectors)]
    load_row = weights.create_row_loader(panel, tile)
    initial = list(map(mac.get_initial_value, headers))
    sums = [list(map(Variable, initial)) for _ in range(tile.pixels)]
    for first_k in loop(0, weights.depth, tile.unroll):
        run = inputs + weights.offsets[first_k * tile.depth_lanes]
        for step in range(tile.unroll):
            k, column = first_k + step, run + step * tile.depth_lanes
            row = load_row(k + mac.header_rows)
            if step % 2 == 0:  # more prefetches would cost more instruction slots than they save
                for get_address in filter(None, prefetch_addresses):
                    prefetch(get_address(k, column))
            for pixel, totals in enumerate(sums):
                word = _load_words(column + pixel * pixel_stride, tile)
                for total, weight in zip(totals, row, strict=True):
                    total.set(mac.add_product(total, word, weight))
    finalizers = list(map(mac.create_finalizer, headers))
    results = [
        [finalize(x, inputs + pixel * pixel_stride) for finalize, x in zip(finalizers, totals, strict=True)]
        for pixel, totals in enumerate(sums)
    ]
    return [_add_adjacent_lanes(vectors, tile.depth_lanes) for vectors in results]


def _load_words(address: Pointer, tile: RegisterTile) -> Value:
    """Load one word, or a vector that repeats `depth_lanes` words. Either takes one broadcast instruction."""
    words = address.load(0, tile.depth_lanes)
    return words if words.lanes == 1 else shuffle([i % words.lanes for i in range(tile.lanes)], words)


def _add_adjacent_lanes(vectors: list[Value], count: int) -> list[Value]:
    """Return the sum of each `count` lanes of the concatenated `vectors`, padded to entire vectors."""
    if count == 1:
        return vectors
    even, odd = (range(first, 2 * vectors[0].lanes, 2) for first in (0, 1))
    pairs = zip_longest(vectors[::2], vectors[1::2])
    return _add_adjacent_lanes([shuffle(even, *pair) + shuffle(odd, *pair) for pair in pairs], count // 2)
