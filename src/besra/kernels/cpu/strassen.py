"""Strassen's algorithm, which multiplies matrices of 2 x 2 blocks with 7 products instead of 8.

The blocks are interleaved: a pixel is paired with its neighbor, and a channel block with the next one. So the
inputs are summed while they are packed, and the products while they are stored. The sums of weights are
constants. A second level would triple the weights, and saves less than its sums cost.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from besra.graph import Array
from besra.jit import Pointer, Value, loop, when
from besra.jit.intrinsics import prefetch
from besra.kernels.cpu.matmul import add_outer_product
from besra.kernels.cpu.packed_gemm import InputPanel, PartialSums, Vectors
from besra.kernels.gemm_operands import RegisterTile

_MAX_UNROLLED_LANES = 8  # the loop over a wider slab would overflow the cache of decoded instructions


@dataclass(frozen=True)
class Strassen:
    """The panel is [tile, product, slab, group in the tile, lane]."""

    tile: RegisterTile

    split_count: ClassVar[int] = 2
    product_count: ClassVar[int] = 7

    @property
    def slab_depth(self) -> int:
        return self.split_count * self.tile.lanes

    @property
    def slab_words(self) -> int:
        return self.product_count * self.tile.lanes

    def combine_weights(self, weights: Array) -> list[Array]:
        (b11, b12), (b21, b22) = weights
        return [b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22]

    def pack_slab(self, inputs: Vectors, panel: InputPanel, slab: Value, group: Value) -> None:
        ((a11, a12), (a21, a22)), height, lanes = inputs, self.tile.pixels, self.tile.lanes
        for product, total in enumerate([a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22]):
            address = self._locate_slab(panel, group // height, product, slab) + group % height * lanes
            prefetch(address + 2 * height * lanes)
            address[0] = total

    def multiply_panel(self, panel: InputPanel, weights: Pointer, sums: PartialSums) -> Iterator[Value]:
        tile, lanes, width = self.tile, self.tile.lanes, self.tile.vectors * self.tile.lanes
        depth, part_width = panel.slab_count * lanes, (width + panel.tile_count - 1) // panel.tile_count
        unroll = 2 if lanes > _MAX_UNROLLED_LANES else lanes
        for product in loop(self.product_count):
            matrix = weights + product * depth * width
            for index in loop(panel.tile_count):
                upcoming = matrix + depth * (width + index * part_width)
                with sums.accumulate(index * self.product_count + product, tile) as totals:
                    for slab, k in ((i, k) for i in loop(panel.slab_count) for k in loop(0, lanes, unroll)):
                        inputs, row = self._locate_slab(panel, index, product, slab) + k, slab * lanes + k
                        for i in range(unroll):
                            if i % 2 == 0:
                                prefetch(upcoming + (row + i) * part_width, level=2)
                            scalars = [inputs + (pixel * lanes + i) for pixel in range(tile.pixels)]
                            add_outer_product(totals, scalars, matrix + (row + i) * width)
                with when(product + 1 == self.product_count):
                    yield index

    def combine_products(self, products: Sequence[Value]) -> Vectors:
        m1, m2, m3, m4, m5, m6, m7 = products
        return [[m1 + m4 - m5 + m7, m3 + m5], [m2 + m4, m1 - m2 + m3 + m6]]

    def _locate_slab(
        self, panel: InputPanel, tile_index: Value, product: Value | int, slab: Value
    ) -> Pointer:
        index = (tile_index * self.product_count + product) * panel.slab_count + slab
        return panel.base + index * (self.tile.pixels * self.tile.lanes)
