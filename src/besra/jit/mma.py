"""Tensor cores: PTX's warp-level `mma.sync`, which adds a [16, k] x [k, 8] product to float32 accumulators.

In units of 32-bit registers, all shapes have the same fragment layout. Thread 4 g + c of the warp holds
word c + 4 i of

- rows g and g + 8 of the left operand, in registers 2 i and 2 i + 1;
- column g of the right operand, in register i.

Its four accumulators are columns 2 c and 2 c + 1 of row g, followed by those of row g + 8.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from besra.jit.ir import Op, f32
from besra.jit.values import Value, emit

MMA_ROWS, MMA_COLUMNS = 16, 8


class MmaShape(NamedTuple):
    element: Literal["f16", "tf32"]
    k: int
    min_capability: int
    """The compute capability that introduced it, such as 80 for 8.0."""

    @property
    def right_register_count(self) -> int:
        """Registers per thread for the right operand. The left operand takes twice as many."""
        return self.k // (8 if self.element == "f16" else 4)

    @property
    def name(self) -> str:
        return f"mma_m16n8k{self.k}_{self.element}"


MMA_SHAPES = (MmaShape("f16", 16, 80), MmaShape("tf32", 8, 80), MmaShape("f16", 8, 75))
"""For each element type, the fastest comes first."""


def select_mma_shape(capability: int, is_half: bool) -> MmaShape | None:
    element = "f16" if is_half else "tf32"
    return next((x for x in MMA_SHAPES if x.element == element and x.min_capability <= capability), None)


def mma(shape: MmaShape, left: Sequence[Value], right: Sequence[Value], accumulators: Value) -> Value:
    """Return `accumulators + left @ right`, for uint32 operands. Every thread of the warp must execute it."""
    assert len(left) == 2 * len(right) == 2 * shape.right_register_count
    return Value(emit(Op.MMA, f32.vector(4), *left, *right, accumulators, attribute=shape))
