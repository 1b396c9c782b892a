"""The operands of GEMM on every device: the register tile, packed weights and batched matrices.

The M axis is pixels (or matrix rows), N is output channels, and the reduction axis K is called depth.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from besra.graph import Array
from besra.graph.operators import Unary
from besra.jit import F32Ptr, I32Ptr, Int, Operand, Pointer, Value
from besra.jit.intrinsics import fma
from besra.kernels.arithmetic import apply_activations

HeaderLoader: TypeAlias = Callable[[int], Value]
"""Loads a row of a weight panel's header, for one vector of output channels."""


@dataclass(frozen=True)
class Fp32Mac:
    """The float32 multiply-accumulate strategy, and the base of the others. Header row 0 is the bias."""

    header_rows = 1

    def prepare_inputs(self, inputs: Pointer, stride: int, count: Value, lanes: int) -> tuple[Pointer, int]:
        """Return the address of `count` pixels in this strategy's input format, and their stride."""
        return inputs, stride

    def get_initial_value(self, header: HeaderLoader) -> Value:
        return header(0)

    def add_product(self, total: Value, word: Value, weights: Value) -> Value:
        return fma(word, weights, total)

    def create_finalizer(self, header: HeaderLoader) -> Callable[[Value, Pointer], Value]:
        """Return a function from an accumulator and its pixel's address to the float32 result."""
        return lambda total, _: total


class RegisterTile(NamedTuple):
    """The mr x nr accumulators of a micro-kernel, with mr = pixels and nr = vectors * lanes."""

    pixels: int
    vectors: int
    lanes: int
    depth_lanes: int = 1
    """The adjacent lanes that share an output channel, each for a different k. They are added at the end."""
    unroll: int = 1
    """The iterations over k that share one entry of the offset table, as their inputs are adjacent."""

    @property
    def block_count(self) -> int:
        """The number of channel blocks that a panel computes."""
        return -(-self.vectors // self.depth_lanes)


@dataclass(frozen=True)
class GemmWeights:
    weights: F32Ptr
    """[panel, row, vector, lane]: each panel of nr output channels has a header, then `depth` weight rows."""
    panel_count: Int
    offsets: I32Ptr
    """[depth]: the indirection table, with each input's offset from its pixel's address."""
    depth: Int
    mac: Fp32Mac = field(default_factory=Fp32Mac)

    def get_panel(self, index: Operand, tile: RegisterTile) -> Pointer:
        return self.weights + index * ((self.depth + self.mac.header_rows) * (tile.vectors * tile.lanes))

    def load_vector(self, panel: Pointer, row: Operand, vector: int, tile: RegisterTile) -> Value:
        return (panel + row * (tile.vectors * tile.lanes)).load(vector * tile.lanes, tile.lanes)

    def create_row_loader(self, panel: Pointer, tile: RegisterTile) -> Callable[[Value], list[Value]]:
        """Return a function that loads a row of weights. It must be called for each row in order."""
        return lambda row: [self.load_vector(panel, row, vector, tile) for vector in range(tile.vectors)]


def pack_weight_panels(weights: Array, tile: RegisterTile) -> Array:
    """Repack [output channel, row] as [panel, row, nr], padding the last panel with zeros."""
    width = tile.vectors * tile.lanes
    return np.pad(weights, [(0, -len(weights) % width), (0, 0)]).reshape(-1, width, weights.shape[1]).mT


@dataclass(frozen=True)
class BatchedMatrix:
    """A result's columns are contiguous. A left operand's columns are at `GemmWeights.offsets`."""

    base: F32Ptr
    matrix_stride: Int
    row_stride: Int
    row_count: Int
    column_count: Int

    def get_row(self, matrix: Value, row: Value) -> Pointer:
        return self.base + (matrix * self.matrix_stride + row * self.row_stride)


@dataclass(frozen=True)
class MatrixEpilogue:
    """The operations fused into the store of a matrix product: activations(accumulator) + residual."""

    activations: tuple[Unary, ...]
    residual: BatchedMatrix | None

    def apply_to(
        self, total: Value, matrix: Value, row: Value, column: Value, mask: Value | None = None
    ) -> Value:
        total = apply_activations(self.activations, total)
        if self.residual is None:
            return total
        return total + self.residual.get_row(matrix, row).load(column, total.lanes, mask)
