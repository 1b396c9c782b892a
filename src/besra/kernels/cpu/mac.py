"""The multiply-accumulate (MAC) strategies that parameterize the GEMM micro-kernel by precision.

A MAC multiplies a 32-bit input word by one weight word for each output channel. A word holds one float32, two
16-bit values or four bytes; the surrounding loops treat it as a float32, so all precisions share them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from besra.jit import F32Ptr, I32Ptr, Int, Pointer, Value, Variable, f32, i32, literal, loop
from besra.jit.intrinsics import dot_int8, dot_int8_pairs, dot_int16, fma, maximum, prefetch, shuffle, where
from besra.jit.ir import f16, i16
from besra.jit.target import Int8Dot
from besra.kernels.arithmetic import ROUNDING_BIAS
from besra.kernels.feature_map import QUANT_MIN, QUANT_SCALE
from besra.kernels.gemm_operands import Fp32Mac, HeaderLoader

Int8Instruction: TypeAlias = Int8Dot | Literal["pmaddubsw"]

MAX_PAIR_SUM = 128
"""PMADDUBSW cannot saturate if two adjacent weights of the same sign sum to at most this in magnitude."""
PIXEL_UNROLL = 4
ACCUMULATOR_BITS = 31
"""A pixel's scale is stored divided by 2 ** this, so that its product with any accumulator is finite."""
_EXPONENT_MASK, _BIAS = 0x7F800000, 127
_MIN_EXPONENT = 32 << 23  # the bits of 2 ** -95, which keeps a pixel's factor finite and its scale normal


@dataclass(frozen=True)
class Int8Mac(Fp32Mac):
    """uint8 inputs and int8 weights. The header rows are the bias, the weights' scale and their sum."""

    quant_params: F32Ptr
    instruction: Int8Instruction

    header_rows = 3

    def get_initial_value(self, header: HeaderLoader) -> Value:
        return (self.quant_params[QUANT_MIN].to(i32) + 128 * (self.instruction == "sdot")) * header(2).view(
            i32
        )

    def add_product(self, total: Value, word: Value, weights: Value) -> Value:
        x, signed = word.view(i32).splat(total.lanes), weights.view(i32)
        if self.instruction == "pmaddubsw":
            return total + dot_int8_pairs(x, signed)
        if self.instruction:  # Arm's SDOT multiplies only signed bytes
            return dot_int8(total, x ^ 0x80808080 if self.instruction == "sdot" else x, signed)
        # Widen the even and the odd bytes to int16.
        even = dot_int16(x & 0x00FF00FF, (signed.view(i16) << 8 >> 8).view(i32))
        return total + even + dot_int16(x >> 8 & 0x00FF00FF, (signed.view(i16) >> 8).view(i32))

    def create_finalizer(self, header: HeaderLoader) -> Callable[[Value, Pointer], Value]:
        bias, scale = header(0), header(1) * self.quant_params[QUANT_SCALE]
        return lambda total, _: fma(total.to(f32), scale, bias)


@dataclass(frozen=True)
class Scaled16BitMac(Fp32Mac):
    """Block floating point: each pixel is scaled by a power of two to just under 2 ** `bits`, and packed.

    The weights are scaled so that no accumulator can overflow. Header row 1 is the inverse of that scale.
    """

    block_offsets: I32Ptr
    """The offset of each channel block of the input."""
    channel_scales: F32Ptr
    """[channel block, lane]: an equalization factor, whose inverse is in the weights. Unused lanes have 0."""
    block_count: Int
    panel: F32Ptr
    """[1 + channel block, pixel, word]. Index 0 holds each pixel's scale."""
    panel_stride: Int
    bits: Int
    is_float: bool
    """True for float16, False for int16."""

    header_rows = 2

    def prepare_inputs(self, inputs: Pointer, stride: int, count: Value, lanes: int) -> tuple[Pointer, int]:
        word_count = lanes // 2

        def load_pixels(first: Value, block: Value) -> list[Value]:
            row = inputs + first * stride + self.block_offsets[block]
            scales = self.channel_scales.load(block * lanes, lanes)
            return [where(scales != 0, row.load(p * stride, lanes) * scales, 0) for p in range(PIXEL_UNROLL)]

        for first in loop(0, count, PIXEL_UNROLL):
            target = self.panel + first * word_count
            exponents = [Variable(literal(_MIN_EXPONENT, i32.vector(lanes))) for _ in range(PIXEL_UNROLL)]
            for block in loop(self.block_count):
                for p, (exponent, x) in enumerate(zip(exponents, load_pixels(first, block), strict=True)):
                    row = inputs + first * stride + self.block_offsets[block]
                    prefetch(row + (p + 2 * PIXEL_UNROLL) * stride)
                    exponent.set(maximum(exponent, x.view(i32) & _EXPONENT_MASK))
            powers = [_broadcast_max(exponent.get()) for exponent in exponents]
            # 2 ** (bits - 1) / power, by subtracting exponents.
            factors = [((2 * _BIAS + self.bits - 1 << 23).to(i32) - power).view(f32) for power in powers]
            for p, power in enumerate(powers):
                target[p * word_count] = power.view(f32)[0] * 2.0**-ACCUMULATOR_BITS
            for block in loop(self.block_count):
                row = target + (block + 1) * self.panel_stride
                for p, (factor, x) in enumerate(zip(factors, load_pixels(first, block), strict=True)):
                    row[p * word_count] = self._narrow(x, factor).view(f32)
        return self.panel, word_count

    def _narrow(self, x: Value, factor: Value) -> Value:
        return (x * factor).to(f16) if self.is_float else fma(x, factor, ROUNDING_BIAS).view(i32).to(i16)

    def get_initial_value(self, header: HeaderLoader) -> Value:
        return literal(0, i32.vector(header(0).lanes))

    def add_product(self, total: Value, word: Value, weights: Value) -> Value:
        x = word.view(i32).splat(total.lanes)
        if self.is_float:
            return fma(x.view(f16), weights.view(f16), total.view(f16)).view(i32)
        return total + dot_int16(x, weights.view(i32))

    def create_finalizer(self, header: HeaderLoader) -> Callable[[Value, Pointer], Value]:
        bias, scale = header(0), header(1)
        return lambda total, pixel: fma(self._widen(total) * pixel[0], scale, bias)

    def _widen(self, total: Value) -> Value:
        if not self.is_float:
            return total.to(f32)
        even, odd = (shuffle(range(i, 2 * total.lanes, 2), total.view(f16)).to(f32) for i in (0, 1))
        return even + odd


def _broadcast_max(x: Value) -> Value:
    for bit in range(x.lanes.bit_length() - 1):
        x = maximum(x, shuffle([lane ^ 1 << bit for lane in range(x.lanes)], x))
    return x
