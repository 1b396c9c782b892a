"""The tensor-core GEMM of convolution and MatMul, with output channels as rows and pixels as columns.

The order of the reduction axis is free. So 16 consecutive bytes of a pixel, loaded straight from global
memory, already are a thread's `mma` operands: there is no staging in shared memory, and L1 provides the
reuse. In each step of the reduction, thread 4 g + c of a warp loads input vector c of pixel g, and the
weights of channels 2 g and 2 g + 1 for that vector. Those channels are rows g and g + 8 of the `mma`, so the
thread ends with their sums for pixels 2 c and 2 c + 1.

At batch size 1 a layer is bound by latency, not by arithmetic. So several steps' loads are in flight at once,
several warps may split the reduction (split-K), and all that depends only on constants runs before
`wait_for_dependencies`, while the previous layer is still computing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

from besra.jit import F32Ptr, I32Ptr, Int, Value, Variable, f32, i32, literal, loop, minimum, shuffle
from besra.jit import gpu_intrinsics as gpu
from besra.jit.float16 import to_half
from besra.jit.gpu_intrinsics import WARP_SIZE, divmod_unsigned
from besra.jit.mma import MMA_COLUMNS, MMA_ROWS, MmaShape, mma

VECTOR_WORDS = 4
VECTORS_PER_STEP = 4

_TF32_DROPPED_BITS = 13


class WarpTile(NamedTuple):
    pixel_fragments: int
    """Each warp computes this many times 8 pixels."""
    channel_fragments: int
    """Each warp computes this many times 16 channels."""
    split_count: int
    """The warps that share one tile's reduction."""
    tiles_per_block: int
    """A block's tiles have the same channels, so they share the weights through L1."""
    prefetch_steps: int

    @property
    def pixel_count(self) -> int:
        return MMA_COLUMNS * self.pixel_fragments

    @property
    def channel_count(self) -> int:
        return MMA_ROWS * self.channel_fragments

    @property
    def warp_count(self) -> int:
        return self.split_count * self.tiles_per_block

    @property
    def pair_count(self) -> int:
        """Each thread accumulates this many pairs of adjacent channels."""
        return 2 * self.pixel_fragments * self.channel_fragments


@dataclass(frozen=True)
class MmaGrid:
    """A group is a convolution group, or one matrix of a batch."""

    group_count: Int
    tiles_per_group: Int
    """Along the channels."""
    tile: WarpTile


class OperandLoader(NamedTuple):
    """Loads a thread's vectors for one step, in three pipelined phases. Steps past the end must be safe."""

    load: Callable[..., list[Value]]
    """Maps a step and its indices to registers."""
    decode: Callable[[Value, list[Value]], list[Value]] = lambda _, registers: registers
    """Maps a step and its registers to vectors of words: one per pixel fragment, two per channel fragment."""
    load_indices: Callable[[Value], list[Value]] = lambda _: []
    """Reads only constants."""
    is_constant: bool = False
    precomputed: Sequence[Value] = ()
    """See `wait_for_dependencies`."""


class WarpTask:
    """This warp's part of a grid with a block for each channel tile of each `tiles_per_block` pixel tiles."""

    def __init__(self, grid: MmaGrid) -> None:
        self.tile = tile = grid.tile
        gpu.set_block_size(WARP_SIZE * tile.warp_count)
        warp, self.lane = divmod_unsigned(gpu.thread_index(), WARP_SIZE)
        self.quad, self.lane_in_quad = divmod_unsigned(self.lane, VECTORS_PER_STEP)
        self._tile_in_block, self.split = divmod_unsigned(warp, tile.split_count)
        tile_count = grid.group_count * grid.tiles_per_group
        pixel_block, self.channel_tile = divmod_unsigned(gpu.block_index(), tile_count)
        self.group, tile_in_group = divmod_unsigned(self.channel_tile, grid.tiles_per_group)
        self.first_channel = tile_in_group * tile.channel_count
        self.block_first_pixel = pixel_block * (tile.tiles_per_block * tile.pixel_count)
        self.first_pixel = self.block_first_pixel + self._tile_in_block * tile.pixel_count

    def list_input_pixels(self) -> list[Value]:
        return [self.first_pixel + self.quad + x for x in range(0, self.tile.pixel_count, MMA_COLUMNS)]

    def list_output_pairs(self) -> list[Value]:
        """Return the indices of the pairs that this warp finishes. The splits divide them evenly."""
        assert self.tile.pair_count % self.tile.split_count == 0
        return [self.split + first for first in range(0, self.tile.pair_count, self.tile.split_count)]

    def locate_pair(self, pair: Value) -> tuple[Value, Value]:
        """Return the pixel of a pair from `multiply_operands`, and its first channel within the tile."""
        index, channel_fragment = divmod_unsigned(pair, self.tile.channel_fragments)
        pixel = self.first_pixel + MMA_COLUMNS * (index >> 1) + 2 * self.lane_in_quad + (index & 1)
        return pixel, MMA_ROWS * channel_fragment + 2 * self.quad

    def exchange_pairs(self, pairs: Sequence[Value]) -> Callable[[Value | int], list[Value]]:
        """Return a function from an index into `pairs` to that pair of each split. Includes a `barrier`."""
        split_count = self.tile.split_count
        shared = gpu.allocate_shared(f32, self.tile.warp_count * len(pairs) * WARP_SIZE * 2).assume_aligned()

        def get_offset(split: Value | int, pair: Value | int) -> Value:
            warp = self._tile_in_block * split_count + split
            return ((warp * len(pairs) + pair) * WARP_SIZE + self.lane) * 2

        for index, pair in enumerate(pairs):
            shared[get_offset(self.split, index)] = pair
        gpu.barrier()
        return lambda pair: [shared.load(get_offset(split, pair), 2) for split in range(split_count)]

    def sum_splits(self, pairs: list[Value]) -> list[Value]:
        """Reduce the split-K partial sums, and return the totals of `list_output_pairs`."""
        if self.tile.split_count == 1:
            return pairs
        load_partials = self.exchange_pairs(pairs)
        return [reduce(Value.__add__, load_partials(pair)) for pair in self.list_output_pairs()]


@dataclass(frozen=True)
class MmaWeights:
    vectors: I32Ptr
    """[group, channel tile, step, channel fragment, half of the input vector, thread, word, channel]"""
    scales: F32Ptr
    """[group, channel], padded to full tiles: the factor applied to the accumulators."""

    def create_loader(self, task: WarpTask, step_count: Value) -> OperandLoader:
        vector_count, stride = 2 * task.tile.channel_fragments, WARP_SIZE * VECTOR_WORDS
        first_word = task.channel_tile * step_count * (vector_count * stride) + task.lane * VECTOR_WORDS
        thread_weights = self.vectors.assume_aligned() + first_word

        def load(step: Value) -> list[Value]:
            # Past the end, the inputs are zeros.
            step_weights = thread_weights + minimum(step, step_count - 1) * (vector_count * stride)
            return [step_weights.load(index * stride, VECTOR_WORDS) for index in range(vector_count)]

        return OperandLoader(load, is_constant=True)


def load_channel_pair(table: F32Ptr, task: WarpTask, channel: Value) -> Value:
    """Load from a table like `MmaWeights.scales`, for a `channel` within the tile."""
    return table.assume_aligned().load(task.channel_tile * task.tile.channel_count + channel, 2)


class _PipelineStage:
    """The registers of one operand, for one of the steps that are in flight."""

    def __init__(self, loader: OperandLoader, step: Value, distance: int) -> None:
        self._loader, self._distance = loader, distance
        self._indices = list(map(Variable, loader.load_indices(step)))
        self._registers: list[Variable] = []

    def load(self, step: Value) -> None:
        values = self._loader.load(step, *self._indices)
        self._registers = self._registers or [Variable(literal(0, value.type)) for value in values]
        values += self._loader.load_indices(step + self._distance)
        for variable, value in zip(self._registers + self._indices, values, strict=True):
            variable.set(value)

    def decode(self, step: Value) -> list[Value]:
        return self._loader.decode(step, [register.get() for register in self._registers])


def multiply_operands(
    inputs: OperandLoader, weights: OperandLoader, step_count: Value, task: WarpTask, shape: MmaShape
) -> list[Value]:
    """Run the reduction, and return the sums of `task.list_output_pairs`."""
    tile, loaders = task.tile, (inputs, weights)
    distance = tile.prefetch_steps * tile.split_count
    offsets = range(0, distance, tile.split_count)
    stages = {x: [_PipelineStage(loader, task.split + x, distance) for loader in loaders] for x in offsets}

    def fill_pipeline(is_constant: bool) -> None:
        for offset, operands in stages.items():
            for loader, stage in zip(loaders, operands, strict=True):
                if loader.is_constant == is_constant:
                    stage.load(task.split + offset)

    fill_pipeline(is_constant=True)
    gpu.wait_for_dependencies(*inputs.precomputed)
    fill_pipeline(is_constant=False)
    fragments = product(range(tile.channel_fragments), range(tile.pixel_fragments))
    sums = {fragment: Variable(literal(0, f32.vector(4))) for fragment in fragments}
    for first_step in loop(task.split, step_count, distance):
        for offset, operands in stages.items():
            step = first_step + offset
            columns, rows = ([split_operand(x, shape) for x in stage.decode(step)] for stage in operands)
            for (row, column), total in sums.items():
                total.set(multiply_step(rows[2 * row : 2 * row + 2], columns[column], total.get(), shape))
            for stage in operands:
                stage.load(step + distance)
    pairs = [
        shuffle([pixel % 2, pixel % 2 + 2], sums[row, pixel // 2].get())
        for pixel, row in product(range(2 * tile.pixel_fragments), range(tile.channel_fragments))
    ]
    return task.sum_splits(pairs)


def count_vector_elements(shape: MmaShape) -> int:
    return VECTOR_WORDS * (2 if shape.element == "f16" else 1)


def count_steps(depth: int, shape: MmaShape) -> int:
    return math.ceil(depth / (VECTORS_PER_STEP * count_vector_elements(shape)))


def encode_words(elements: Value, shape: MmaShape) -> Value:
    """Convert float32 `elements` to a vector of words."""
    return (to_half(elements) if shape.element == "f16" else elements).view(i32)


def interleave_rows(first: Value, second: Value) -> list[Value]:
    """Return the two vectors of a left operand, from the words of its rows g and g + 8."""
    return [shuffle([word, word + 4, word + 1, word + 5], first, second) for word in (0, 2)]


def split_operand(words: Value, shape: MmaShape) -> list[Value]:
    """Return the terms whose sum is the operand: itself in float16, or two TF32 numbers for a float32."""
    if shape.element == "f16":
        return [words]
    leading = (words + (1 << _TF32_DROPPED_BITS - 1)) & -(1 << _TF32_DROPPED_BITS)
    return [leading, (words.view(f32) - leading.view(f32)).view(i32)]


def multiply_step(rows: Sequence[list[Value]], column: list[Value], sums: Value, shape: MmaShape) -> Value:
    """Add one step's products to `sums`. The operands are terms from `split_operand`."""

    def add_product(total: Value, terms: tuple[int, int]) -> Value:
        left = [vector[terms[0]][word] for vector in rows for word in range(VECTOR_WORDS)]
        right = [column[terms[1]][word] for word in range(VECTOR_WORDS)]
        for start in range(0, VECTOR_WORDS, shape.right_register_count):
            stop = start + shape.right_register_count
            total = mma(shape, left[2 * start : 2 * stop], right[start:stop], total)
        return total

    if shape.element == "f16":
        return add_product(sums, (0, 0))
    # Three TF32 products have float32's accuracy, provided that the long sum stays outside the tensor core,
    # which truncates instead of rounding (Ootomo and Yokota, 2022).
    return sums + reduce(add_product, [(1, 0), (0, 1), (0, 0)], literal(0, sums.type))
