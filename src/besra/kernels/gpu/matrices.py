"""The operands of matrix products and attention on a GPU, which are read in place with any strides."""

from dataclasses import dataclass, replace
from typing import Self

from besra.graph.operators import Unary
from besra.jit import F32Ptr, Int, Value, build_vector, i32, i64, literal
from besra.kernels.arithmetic import apply_activations

ALIGNED_LANES = 4


@dataclass(frozen=True)
class StridedMatrices:
    """[outer, inner, row, column]. Indices are int32, and accesses past a row or a column are masked."""

    base: F32Ptr
    outer_stride: Int
    inner_stride: Int
    row_stride: Int
    column_stride: Int
    row_count: Int
    column_count: Int
    is_aligned: bool
    """Whether each row consists of whole, aligned vectors of `ALIGNED_LANES` consecutive elements."""

    def select_matrix(self, outer: Value, inner: Value) -> Self:
        offset = outer.to(i64) * self.outer_stride + inner.to(i64) * self.inner_stride
        return replace(self, base=self.base + offset)

    def load(self, row: Value, column: Value, lanes: int = 1) -> Value:
        """`column` must be a multiple of `lanes`, a power of 2."""
        width, scalars = min(lanes, ALIGNED_LANES) if self.is_aligned else 1, []
        for first in range(0, lanes, width):
            offset, mask = self._locate_element(row, column + first)
            vector = self.base.assume_aligned().load(offset, width, mask)
            scalars += [vector[lane] for lane in range(width)]
        return build_vector(scalars)

    def store(self, row: Value, column: Value, vector: Value) -> None:
        parts = [vector] if self.is_aligned else [vector[lane] for lane in range(vector.lanes)]
        for first, part in enumerate(parts):
            offset, mask = self._locate_element(row, column + first)
            self.base.assume_aligned().store(offset, part, mask)

    def _locate_element(self, row: Value, column: Value) -> tuple[Value, Value]:
        column_stride = 1 if self.is_aligned else self.column_stride
        offset = row.to(i64) * self.row_stride + column.to(i64) * column_stride
        return offset, (row < self.row_count.to(i32)) & (column < self.column_count.to(i32))


@dataclass(frozen=True)
class ProductOutput:
    """target = activations(product + bias) + residual"""

    bias: StridedMatrices
    """One row, for all matrices."""
    activations: tuple[Unary, ...]
    residual: StridedMatrices | None
    target: StridedMatrices

    def select_matrix(self, outer: Value, inner: Value) -> "ProductOutput":
        residual = self.residual and self.residual.select_matrix(outer, inner)
        return replace(self, residual=residual, target=self.target.select_matrix(outer, inner))

    def load_bias(self, column: Value, lanes: int = 1) -> Value:
        return self.bias.load(literal(0, i32), column, lanes)

    def write_sums(self, sums: list[tuple[Value, Value, Value]]) -> None:
        """Finish each (row, column, product + bias). All loads precede the stores, which may alias them."""
        results = []
        for row, column, total in sums:
            y = apply_activations(self.activations, total)
            results.append(
                (row, column, y + self.residual.load(row, column, y.lanes) if self.residual else y)
            )
        for result in results:
            self.target.store(*result)
