"""Elementwise operators on strided tensors, including broadcasts, copies, transposes and casts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from besra.graph import Operator
from besra.jit import Int, Pointer, Type, U8Ptr, Value, f32, i32, i64, loop, u16, when
from besra.jit.float16 import from_half, to_half
from besra.jit.intrinsics import iota, prefix_mask
from besra.kernels.arithmetic import apply_operator

OUTER_AXIS_COUNT = 3


@dataclass(frozen=True)
class StridedOperand:
    """A tensor's strides, in elements, for a nest of three outer loops and one inner loop."""

    base: U8Ptr
    stride0: Int
    stride1: Int
    stride2: Int
    inner_stride: Int
    inner_access: Literal["contiguous", "broadcast", "strided"]
    element: Type = f32
    """u16 denotes the bits of a float16."""

    def get_row(self, i: Value, j: Value, k: Value) -> Pointer:
        return self.base.view(self.element) + (i * self.stride0 + j * self.stride1 + k * self.stride2)

    def load(self, row: Pointer, x: Value, lanes: int, mask: Value | None) -> Value:
        if self.inner_access == "strided":
            raw = (row + x * self.inner_stride).gather(iota(lanes) * self.inner_stride.to(i32), mask)
        else:
            raw = row.load(x, lanes, mask) if self.inner_access == "contiguous" else row[0].splat(lanes)
        return from_half(raw) if self.element == u16 else raw

    def cast_result(self, result: Value) -> Value:
        if self.element == u16:
            return to_half(result)
        # Convert through int32, so that a float outside a narrow type's range wraps as in NumPy.
        return (result.to(i32) if self.element.bits < 32 else result).to(self.element)


def iterate_vectors(start: Value | int, stop: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Yield (offset, mask) for a vectorized loop over [start, stop): unmasked, then for the masked tail."""
    tail_start = stop - ((stop - start) & (lanes - 1))
    for x in loop(start, tail_start, lanes):
        yield x, None
    with when(tail_start < stop):
        yield tail_start, prefix_mask(stop - tail_start, lanes)


def compute_vector(
    op: Operator,
    sources: Sequence[StridedOperand],
    target: StridedOperand,
    outer: Sequence[Value],
    x: Value,
    lanes: int,
    mask: Value | None,
) -> None:
    """Compute and store the vector of `target` at the indices `outer` and the inner offset `x`."""
    compute_type = f32 if any(operand.element in (f32, u16) for operand in (*sources, target)) else i64
    operands = [source.load(source.get_row(*outer), x, lanes, mask).to(compute_type) for source in sources]
    target.get_row(*outer).store(x, target.cast_result(apply_operator(op, *operands)), mask)
