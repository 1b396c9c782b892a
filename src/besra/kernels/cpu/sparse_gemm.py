"""GEMM that skips the zeros of its input, such as those after a ReLU.

A register tile has few pixels and many outputs. It visits only the channels that are nonzero in one of its
pixels, by the set bits of a mask. It needs more weights per multiplication than a dense tile, so all tiles
use one slab of weights in turn, while that is in L1.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from besra.graph import Array
from besra.jit import Pointer, Value, i64, loop, when
from besra.jit.intrinsics import iterate_set_bits, prefetch, to_bitmask, where
from besra.kernels.cpu.conv_gemm import CACHE_LINE_FLOATS
from besra.kernels.cpu.matmul import add_outer_product
from besra.kernels.cpu.packed_gemm import InputPanel, PartialSums, Vectors
from besra.kernels.gemm_operands import RegisterTile


@dataclass(frozen=True)
class ZeroSkipping:
    """The panel is [slab, pixel, channel], followed by a bitmask of nonzeros for each slab and pixel."""

    tile: RegisterTile

    split_count: ClassVar[int] = 1
    product_count: ClassVar[int] = 1
    slab_depth: ClassVar[int] = 64
    slab_words: ClassVar[int] = slab_depth + slab_depth // 32

    def combine_weights(self, weights: Array) -> list[Array]:
        return [weights[0, 0]]

    def pack_slab(self, inputs: Vectors, panel: InputPanel, slab: Value, group: Value) -> None:
        (vectors,), lanes = inputs, self.tile.lanes
        index = slab * panel.tile_count * self.tile.pixels + group
        for block, x in enumerate(vectors):
            panel.base[index * self.slab_depth + block * lanes] = x
        masks = (to_bitmask(x != 0) << block * lanes for block, x in enumerate(vectors))
        self._locate_masks(panel)[index] = reduce(operator.or_, masks)

    def multiply_panel(self, panel: InputPanel, weights: Pointer, sums: PartialSums) -> Iterator[Value]:
        tile, depth, width = self.tile, self.slab_depth, self.tile.vectors * self.tile.lanes
        part_size = (panel.tile_count + depth * width - 1) // panel.tile_count
        for slab in loop(panel.slab_count):
            matrix = weights + slab * depth * width
            slab_sums = replace(sums, is_first=where(slab == 0, sums.is_first, 0))
            for index in loop(panel.tile_count):
                for offset in loop(index * part_size, (index + 1) * part_size, CACHE_LINE_FLOATS):
                    prefetch(matrix + depth * width + offset, level=2)
                position = (slab * panel.tile_count + index) * tile.pixels
                inputs, masks = panel.base + position * depth, self._locate_masks(panel) + position
                with slab_sums.accumulate(index, tile) as totals:
                    for k in iterate_set_bits(reduce(operator.or_, (masks[i] for i in range(tile.pixels)))):
                        scalars = [inputs + k + pixel * depth for pixel in range(tile.pixels)]
                        add_outer_product(totals, scalars, matrix + k * width)
                with when(slab + 1 == panel.slab_count):
                    yield index

    def combine_products(self, products: Sequence[Value]) -> Vectors:
        return [products]

    def _locate_masks(self, panel: InputPanel) -> Pointer:
        return (panel.base + panel.slab_count * panel.tile_count * (self.tile.pixels * self.slab_depth)).view(
            i64
        )
