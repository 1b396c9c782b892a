"""Intrinsic functions of the kernel language."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

from besra.jit.control import while_
from besra.jit.ir import Op, Type, i16, i32, i64, u8, u64
from besra.jit.values import Operand, Pointer, Value, Variable, as_value, emit, literal, unify_types


@overload
def where(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer: ...
@overload
def where(condition: Value, if_true: Operand, if_false: Operand) -> Value: ...
def where(condition: Value, if_true: "Operand | Pointer", if_false: "Operand | Pointer") -> Value | Pointer:
    if isinstance(if_true, Pointer) or isinstance(if_false, Pointer):
        assert isinstance(if_true, Pointer) and isinstance(if_false, Pointer)
        return if_true.with_address(emit(Op.SELECT, if_true.type, condition, if_true, if_false))
    operands = [x.splat(max(x.lanes, condition.lanes)) for x in unify_types(if_true, if_false)]
    return Value(emit(Op.SELECT, operands[0].type, condition, *operands))


def maximum(a: Operand, b: Operand) -> Value:
    """Return the larger operand, or `b` if either is NaN."""
    a, b = unify_types(a, b)
    return where(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the smaller operand, or `b` if either is NaN."""
    a, b = unify_types(a, b)
    return where(a < b, a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    """Clamp `x` to [low, high], propagating NaN."""
    return minimum(high, maximum(low, x))


def in_bounds(index: Value, size: Operand) -> Value:
    """Test 0 <= index < size with one unsigned comparison."""
    return index.view(u64) < as_value(size).view(u64)


def _define_intrinsic(op: Op) -> Callable[..., Value]:
    def function(*operands: Operand) -> Value:
        values = unify_types(*operands)
        return Value(emit(op, values[0].type, *values))

    return function


fma = _define_intrinsic(Op.FMULADD)
"""a * b + c, fused if the device supports it. No other arithmetic is ever fused or reassociated."""
sqrt, floor, ceil, rint = map(_define_intrinsic, (Op.SQRT, Op.FLOOR, Op.CEIL, Op.RINT))

# These take 16 float32 lanes and need AVX-512.
fraction = _define_intrinsic(Op.FRACTION)
"""x - floor(x), or 0 for an infinity."""
scale_by_power = _define_intrinsic(Op.SCALE_BY_POWER)
"""x * 2 ** floor(exponent), for any float exponent."""
approximate_reciprocal = _define_intrinsic(Op.APPROXIMATE_RECIPROCAL)
"""1 / x, with a relative error of up to 2 ** -14."""


def iota(lanes: int, type: Type = i32) -> Value:
    return literal(range(lanes), type)


def prefix_mask(count: Operand, lanes: int) -> Value:
    """Return a mask in which the first `count` lanes are active."""
    return iota(lanes) < as_value(count).to(i32)


def shuffle(indices: Sequence[int], first: Value, second: Value | None = None) -> Value:
    """Select the lanes at `indices` from the concatenation of `first` and `second`."""
    second = first if second is None else second
    return Value(emit(Op.SHUFFLE, first.type.vector(len(indices)), first, second, attribute=tuple(indices)))


def build_vector(scalars: Sequence[Value]) -> Value:
    return Value(emit(Op.BUILD_VECTOR, scalars[0].type.vector(len(scalars)), *scalars))


def concatenate_vectors(parts: Sequence[Value]) -> Value:
    """Join a power of two of scalars, or of vectors of equal length."""
    if parts[0].lanes == 1:
        return build_vector(parts)
    while len(parts) > 1:
        parts = [shuffle(range(2 * a.lanes), a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def shuffle_bytes(table: Value, indices: Value) -> Value:
    """Look `indices` up in `table` within each 16-byte group, like PSHUFB. Both are native-width vectors.

    An index must be below 16, or at least 128 for a zero.
    """
    return Value(emit(Op.SHUFFLE_BYTES, table.type, table, indices))


def dot_int16(a: Value, b: Value) -> Value:
    """Multiply the two int16 in each int32 lane and add the products, like x86's PMADDWD."""
    products = a.view(i16).to(i32) * b.view(i16).to(i32)
    even, odd = (shuffle(range(first, products.lanes, 2), products) for first in (0, 1))
    return even + odd


def multiply_high(a: Value, b: Value) -> Value:
    """Return a * b >> 16 for int32 operands in [0, 2**15), which is one PMULHW on x86."""
    a, b = unify_types(a, b)
    return Value(emit(Op.MULTIPLY_HIGH, a.type, a, b)) if a.lanes > 1 else a * b >> 16


def dot_int8(accumulator: Value, a: Value, b: Value) -> Value:
    """Add the dot product of each int32 lane's four bytes to `accumulator`. Requires `Target.int8_dot`.

    The bytes of `b` are signed. Those of `a` are unsigned on x86, and signed on Arm.
    """
    return Value(emit(Op.DOT_INT8, accumulator.type, accumulator, a.view(u8), b.view(u8)))


def dot_int8_pairs(a: Value, b: Value) -> Value:
    """Like `dot_int8` without an accumulator, on any x86. Each pair's sum saturates to int16 (PMADDUBSW)."""
    return Value(emit(Op.DOT_INT8, a.type, a.view(u8), b.view(u8)))


def reduce_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Reduce the lanes of `vector` to a scalar by repeated halving."""
    while (half := vector.lanes // 2) > 1:
        vector = combine(shuffle(range(half), vector), shuffle(range(half, 2 * half), vector))
    return combine(vector[0], vector[1]) if vector.lanes == 2 else vector


def to_bitmask(mask: Value) -> Value:
    """Return an integer whose bit i is lane i of `mask`."""
    return mask.view(Type("uint", mask.lanes)).to(i64)


def any_lane(mask: Value) -> Value:
    return to_bitmask(mask) != 0


def iterate_active_lanes(mask: Value) -> Iterator[Value]:
    """Emit a loop over the indices of the active lanes of `mask`."""
    return iterate_set_bits(to_bitmask(mask))


def iterate_set_bits(bitmask: Value) -> Iterator[Value]:
    """Emit a loop over the indices of the set bits of an int64, in ascending order."""
    bits = Variable(bitmask)
    with while_(lambda: bits != 0):
        yield Value(emit(Op.CTTZ, i64, bits))
        bits.set(bits & (bits - 1))


def prefetch(pointer: Pointer, level: int = 1) -> None:
    """Prefetch the cache line at `pointer`, which need not be a valid address, into L1 or L2."""
    emit(Op.PREFETCH, None, pointer, attribute=4 - level)  # LLVM's locality


# Intrinsics for the CPU's thread pool


def int_to_pointer(type: Type, address: Value) -> Pointer:
    return Pointer(emit(Op.INT_TO_POINTER, type.pointer_type, address))


def call_kernel(function: Value, arguments: Pointer) -> None:
    """Call the kernel at the address `function`."""
    emit(Op.CALL, None, function, arguments)


def load_acquire(pointer: Pointer) -> Value:
    """Load atomically with acquire ordering: writes before the matching `store_release` become visible."""
    return Value(emit(Op.LOAD_ACQUIRE, pointer.element, pointer))


def store_release(pointer: Pointer, value: Operand) -> None:
    emit(Op.STORE_RELEASE, None, pointer, as_value(value, pointer.element))


def atomic_exchange(pointer: Pointer, value: Operand) -> Value:
    """Store `value` atomically, and return the previous value."""
    return Value(emit(Op.ATOMIC_EXCHANGE, pointer.element, pointer, as_value(value, pointer.element)))


def read_cycle_counter() -> Value:
    """Read a counter that increases at a constant but unknown rate."""
    return Value(emit(Op.READ_CYCLE_COUNTER, i64))


def pause() -> None:
    """Hint to the CPU that this is a spin-wait loop."""
    emit(Op.PAUSE)


def flush_denormals(enable: Value) -> Value:
    """Return the thread's floating-point mode, then turn flush-to-zero on if `enable` is true."""
    return Value(emit(Op.FLUSH_DENORMALS, i64, enable))


def restore_float_mode(mode: Value) -> None:
    emit(Op.SET_FLOAT_MODE, None, mode)
