"""Feature maps in the blocked NCHWc layout, and the fused epilogue that stores into them.

A channel block has `lanes` channels and is stored as [row, column, lane], so each of its pixels is one
aligned vector. Kernels compute in float32; typed pointers convert from and to float16 or uint8 storage.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from besra.graph.operators import Unary
from besra.jit import F32Ptr, Int, Operand, Pointer, Type, Value, Variable, f32, i32, literal, u8, u16, when
from besra.jit.float16 import from_half, to_half
from besra.jit.intrinsics import where
from besra.kernels.arithmetic import apply_activations, quantize_biased


class Float16Pointer(Pointer):
    """A pointer to float16 that loads and stores float32."""

    def load(self, offset: Operand, lanes: int = 1, mask: Value | None = None) -> Value:
        return from_half(super().load(offset, lanes, mask))

    def store(self, offset: Operand, value: Operand, mask: Value | None = None) -> None:
        super().store(offset, to_half(value if isinstance(value, Value) else literal(value, f32)), mask)

    def gather(self, offsets: Value, mask: Value | None = None, type: Type | None = None) -> Value:
        return from_half(super().gather(offsets, mask, type))


def get_float_pointer(base: Pointer, is_half: bool) -> Pointer:
    """Return a pointer that loads and stores float32, whether the memory holds float32 or float16."""
    return Float16Pointer(base.view(u16).node) if is_half else base


QUANT_SCALE, QUANT_INVERSE_SCALE, QUANT_MIN, QUANT_MAX, QUANT_ZERO_BYTES, QUANT_PARAMS_LENGTH = *range(5), 8
"""Indices into `quant_params`. A byte q represents (q + min) * scale. The tail repeats the zero point."""


class QuantizedPointer(Pointer):
    """A pointer to affinely quantized uint8 that dequantizes on load and quantizes on store."""

    def __init__(self, base: Pointer, params: Pointer) -> None:
        super().__init__(base.view(u8).node)
        self._scale, self._inverse_scale = params[QUANT_SCALE], params[QUANT_INVERSE_SCALE]
        self._min, self._max = params[QUANT_MIN], params[QUANT_MAX]

    def load(self, offset: Operand, lanes: int = 1, mask: Value | None = None) -> Value:
        return (super().load(offset, lanes, mask).to(i32).to(f32) + self._min) * self._scale

    def store(self, offset: Operand, value: Operand, mask: Value | None = None) -> None:
        super().store(offset, self.quantize(value).to(u8), mask)

    def quantize(self, value: Operand) -> Value:
        """Return an int32 whose low byte is the quantized `value`."""
        return quantize_biased(value, self._inverse_scale, self._min, self._max) - self._min.to(i32)


@dataclass(frozen=True)
class FeatureMap:
    """Channel blocks that are addressed by row, so that each may be a ring buffer of its latest rows."""

    base: F32Ptr
    block_stride: Int
    height: Int
    width: Int
    ring_mask: Int
    """Row y is stored at y & ring_mask. The mask is -1 for a fully materialized map."""
    lanes: int
    is_half: bool = False
    quant_params: F32Ptr | None = None

    def wrap_pointer(self, base: Pointer) -> Pointer:
        """Return a pointer that accesses `base` with this map's storage type."""
        if self.quant_params is None:
            return get_float_pointer(base, self.is_half).assume_aligned()
        return QuantizedPointer(base, self.quant_params)

    def get_row_offset(self, y: Operand) -> Value:
        return (self.ring_mask & y) * self.width * self.lanes

    def get_row(self, block: Operand, y: Operand) -> Pointer:
        return self.wrap_pointer(self.base) + (self.block_stride * block + self.get_row_offset(y))


@dataclass(frozen=True)
class Epilogue:
    """The operations fused into the store of an accumulator: after(before(accumulator) + residual)."""

    before: tuple[Unary, ...] = ()
    residual: FeatureMap | None = None
    after: tuple[Unary, ...] = ()

    def create_writer(self, target: FeatureMap, block: Operand, y: Operand) -> "EpilogueWriter":
        row = target.get_row(block, y)
        return EpilogueWriter(self, row, self.residual.get_row(block, y) if self.residual else None)


@dataclass(frozen=True)
class EpilogueWriter:
    """An epilogue bound to one row of one channel block."""

    epilogue: Epilogue
    target: Pointer
    residual: Pointer | None

    def apply_epilogue(self, x: Operand, total: Value, mask: Value | None = None) -> Value:
        """Return the value that `write` would store. Outside `mask`, the residual is not loaded."""
        total = apply_activations(self.epilogue.before, total)
        if self.residual is not None:
            total = total + self.residual.load(x * total.lanes, total.lanes, mask)
        return apply_activations(self.epilogue.after, total)

    def write(self, x: Operand, total: Value) -> None:
        self.target[x * total.lanes] = self.apply_epilogue(x, total)


def repeat_last_pixel(totals: Sequence[Value], valid_count: Value) -> list[Value]:
    """Return `totals` with those from `valid_count` on replaced by the last valid one.

    A partial tile can then store them all in the row's last pixel, which another thread may be reading.
    """
    results = [Variable(total) for total in totals]
    with when(valid_count < len(totals)):
        for index in range(1, len(totals)):
            results[index].set(where(index < valid_count, totals[index], results[index - 1]))
    return [result.get() for result in results]
