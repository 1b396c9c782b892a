"""Float16 conversion: native on a GPU, and in software on the CPU, which may have no instruction for it."""

from besra.jit.intrinsics import minimum, where
from besra.jit.ir import Op, f32, i32, u16
from besra.jit.values import Value, emit


def from_half(bits: Value) -> Value:
    """Convert the `bits` of a float16 to float32."""
    return Value(emit(Op.FROM_HALF, f32.vector(bits.lanes), bits, attribute=_decode_in_software))


def to_half(x: Value) -> Value:
    """Return the bits of the float16 nearest to `x`, rounding half to even."""
    return Value(emit(Op.TO_HALF, u16.vector(x.lanes), x, attribute=_encode_in_software))


def _decode_in_software(bits: Value) -> Value:
    wide = bits.to(i32)
    abs_bits = wide & 0x7FFF
    rebiased = where(abs_bits >= 0x7C00, abs_bits + ((255 - 31) << 10), abs_bits + ((127 - 15) << 10)) << 13
    magnitude = where(abs_bits < 0x400, (abs_bits.to(f32) * 2.0**-24).view(i32), rebiased)
    return (magnitude | (wide & 0x8000) << 16).view(f32)


def _encode_in_software(x: Value) -> Value:
    abs_bits = abs(x).view(i32)
    normal = (abs_bits - ((127 - 15) << 23) + 0xFFF + (abs_bits >> 13 & 1)) >> 13
    # At 0.5, the ulp of a float32 is 2 ** -24, which equals that of a denormal float16.
    denormal = (abs(x) + 0.5).view(i32) - 0x3F000000
    magnitude = where(x != x, 0x7E00, where(abs(x) < 2.0**-14, denormal, minimum(normal, 0x7C00)))
    return (magnitude | x.view(i32) >> 16 & 0x8000).to(u16)
