"""The formulas of the elementwise operators, for scalars and vectors, with no call to a math library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from besra.graph import Operator
from besra.graph import operators as ops
from besra.graph.operators.fused import (
    Affine,
    DynamicFakeQuantize,
    FakeQuantize,
    FusedElementwise,
    Gated,
    ScaleShift,
)
from besra.jit import Float, Operand, Value, f32, f64, i32, i64
from besra.jit.gpu_intrinsics import native_exp2, native_reciprocal
from besra.jit.intrinsics import (
    approximate_reciprocal,
    ceil,
    clamp,
    floor,
    fma,
    fraction,
    maximum,
    minimum,
    rint,
    scale_by_power,
    sqrt,
    where,
)
from besra.jit.target import Target

_LOG2_E, _LN_2 = 1 / math.log(2), math.log(2)
_MIN_NORMAL = 2.0**-126
ROUNDING_BIAS = 1.5 * 2**23
"""Adding this to a float32 rounds it half to even, and leaves the integer in the low bits."""

# Minimax polynomials for 2 ** x on [-1/2, 1/2] and [0, 1]. Their relative error is 9e-8, about one ulp.
_EXP2_COEFFICIENTS = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
_EXP2_FRACTION_COEFFICIENTS = (1.0, 0.693151312, 0.24016445, 0.0557999146, 0.00901702851, 0.00186713083)
# log2 of the normal distribution's tail on [0, 7]. The absolute error of x times that tail is 1.3e-7.
_NORMAL_TAIL_COEFFICIENTS = (
    -1,
    -1.15112768,
    -0.459001829,
    -0.0531052122,
    0.00788567118,
    -7.110104e-4,
    2.6573115e-5,
)
_EXP2_FRACTION_CUBIC = (1.0, 0.695117, 0.227645, 0.077067)  # on [0, 1], with a relative error of 9e-5


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's method. `coefficients` start with the constant term."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total


def _exp2_factors(x: Value, factor: float) -> tuple[Value, Value]:
    """Return two factors of 2 ** (x * factor), for exponents from -126. At 128 the product is infinite."""
    # Adding this rounds to an integer n, and leaves the exponent field of 2 ** n in the low bits.
    magic = 1.5 * 2**23 + 127
    shifted = fma(x, factor, magic)
    fraction = fma(x, factor, magic - shifted)
    return polynomial(fraction, _EXP2_COEFFICIENTS), (shifted.view(i32) << 23).view(f32)


def exp(x: Value) -> Value:
    # As exp(x / 2) ** 2, so that it overflows and underflows at the correct values of x.
    mantissa, scale = _exp2_factors(clamp(x, -150, 150), _LOG2_E / 2)
    root = mantissa * scale
    return root * root


def exp_nonpositive(x: Value, log2_base: float = _LOG2_E) -> Value:
    """A cheaper `exp` for x <= 0. At 2 ** -127, the exponent field of `scale` is 0, and so is the result."""
    mantissa, scale = _exp2_factors(maximum(-127 / log2_base, x), log2_base)
    return mantissa * scale


def _expm1(x: Value) -> Value:
    near_zero = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 7)])
    return where(abs(x) < 0.25, near_zero, exp(x) - 1)


def _sigmoid_denominator(x: Value) -> Value:
    # 1 + exp(-x) must overflow to infinity, or the swish of a large negative x would not be zero.
    return fma(*_exp2_factors(clamp(x, -89, 87), -_LOG2_E), 1)


def sigmoid(x: Value) -> Value:
    return 1 / _sigmoid_denominator(x)


def tanh(x: Value) -> Value:
    near_zero = x * polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315))
    return where(abs(x) < 0.2, near_zero, 2 / _sigmoid_denominator(x + x) - 1)


def log(x: Value) -> Value:
    # x = m * 2 ** e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
    exponent = (x.view(i32) - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    mantissa = (x.view(i32) - (exponent << 23)).view(f32)
    result = fma(exponent.to(f32), _LN_2, _twice_atanh((mantissa - 1) / (mantissa + 1)))
    special = where(x > 1, x, where(abs(x) < _MIN_NORMAL, -math.inf, math.nan))
    return where((x >= _MIN_NORMAL) & (x < math.inf), result, special)


def _twice_atanh(x: Value) -> Value:
    """Return 2 atanh(x), for |x| <= 1/3."""
    return x * polynomial(x * x, [2 / odd for odd in range(1, 15, 2)])


def softplus(x: Value) -> Value:
    exponential = exp(-abs(x))
    return maximum(0, x) + _twice_atanh(exponential / (exponential + 2))


def mish(x: Value) -> Value:
    # tanh(log(1 + e)) = n / (n + 2), where e = exp(x) and n = e (e + 2). For x >= 20, that is 1.
    exponential = exp(minimum(20, x))
    n = exponential * (exponential + 2)
    return x * (n / (n + 2))


def _erfc_nonnegative(x: Value) -> Value:
    # Abramowitz and Stegun's 7.1.26, whose absolute error is at most 1.5e-7.
    t = 1 / fma(x, 0.3275911, 1)
    series = polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    return t * series * exp_nonpositive(-(x * x))


def erf(x: Value) -> Value:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    magnitude = 1 - _erfc_nonnegative(abs(x))
    return where(abs(x) < 0.5, x * polynomial(x * x, taylor), where(x < 0, -magnitude, magnitude))


def gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x / _sigmoid_denominator(x * fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))
    magnitude = minimum(7, abs(x))
    mantissa, scale = _exp2_factors(polynomial(magnitude, _NORMAL_TAIL_COEFFICIENTS), 1)
    return fma(-magnitude * mantissa, scale, maximum(0, x))


def sin(x: Value, phase: float = 0) -> Value:
    """Return sin(x + 2 pi * phase). Range reduction is in float64, which is accurate for |x| up to 1e9."""
    cycles = fma(x.to(f64), 1 / math.tau, phase)
    cycles = cycles - rint(cycles)
    cycles = where(abs(cycles) > 0.25, where(cycles < 0, -0.5 - cycles, 0.5 - cycles), cycles)
    angle = (cycles * math.tau).to(f32)
    return angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])


def cos(x: Value) -> Value:
    return sin(x, phase=0.25)


def power(base: Value, exponent: Value) -> Value:
    magnitude = exp(exponent * log(abs(base)))
    half = exponent * 0.5
    signed = where(rint(half) == half, magnitude, where(rint(exponent) == exponent, -magnitude, math.nan))
    return where((exponent == 0) | (base == 1), 1, where(base < 0, signed, magnitude))


def _leaky_relu(x: Value, slope: Operand) -> Value:
    is_fraction = isinstance(slope, float) and 0 < slope < 1
    return maximum(x * slope, x) if is_fraction else where(x < 0, x * slope, x)


def _fake_quantize(op: FakeQuantize, x: Value) -> Value:
    return clamp(rint(x / op.scale), op.low, op.high) * op.scale


def _select(op: ops.Where, condition: Value, a: Value, b: Value) -> Value:
    return where(condition != 0, a, b)


def _divide_integers(a: Value, b: Value) -> Value:
    """Return a / b, truncated, avoiding the CPU's traps on b = 0 and on the minimum integer divided by -1."""
    is_safe = (b > 0) | (b < -1)
    return where(is_safe, a // where(is_safe, b, 1), a * b)


def _mod(op: ops.Mod, a: Value, b: Value) -> Value:
    remainder = where(b == 0, 0, a - _divide_integers(a, b) * b)
    return remainder if op.fmod else where((remainder != 0) & ((remainder ^ b) < 0), remainder + b, remainder)


def _mod_floats(op: ops.Mod, a: Value, b: Value) -> Value:
    """Long division with 24-bit digits, in which each step is exact in float64, for any ratio of float32."""
    magnitude = abs(a).to(f64)
    for shift in range(264, -1, -24):
        divisor = abs(b).to(f64) * 2.0**shift
        magnitude = where(magnitude < divisor, magnitude, magnitude - floor(magnitude / divisor) * divisor)
    remainder = where(a < 0, -magnitude, magnitude).to(f32)
    return remainder if op.fmod else where((remainder != 0) & ((a < 0) ^ (b < 0)), remainder + b, remainder)


@dataclass(frozen=True)
class _ParameterizedFakeQuantize(FakeQuantize):
    scale: Float
    low: Float
    high: Float


@dataclass(frozen=True)
class _ParameterizedAffine(Affine):
    scale: Float
    shift: Float


@dataclass(frozen=True)
class _Requantize(ops.Unary):
    """`FakeQuantize` of a sum, whose rounding error is larger than that of using the scale's reciprocal."""

    inverse_scale: Float
    scale: Float
    low: Float
    high: Float


def quantize_biased(x: Operand, inverse_scale: Value, low: Value, high: Value) -> Value:
    """Return the bits of ROUNDING_BIAS + clamp(round(x * inverse_scale), low, high).

    The bounds are positive floats, so an integer comparison works, and has a quarter of the latency.
    """
    bounds = ((bound + ROUNDING_BIAS).view(i32) for bound in (low, high))
    return clamp(fma(x, inverse_scale, ROUNDING_BIAS).view(i32), *bounds)


def _requantize(op: _Requantize, x: Value) -> Value:
    return (quantize_biased(x, op.inverse_scale, op.low, op.high).view(f32) - ROUNDING_BIAS) * op.scale


class NativeSwish(ops.Swish):
    """Swish by CUDA's special function units, in a quarter of the instructions."""


@dataclass(frozen=True)
class Avx512Swish(ops.Swish):
    """Swish by AVX-512's instructions for exponents, which need no clamping."""

    is_half_precision: bool
    """Allows a relative error of 1.5e-4, a third of float16's rounding error, to avoid the slow division."""


def exp2_avx512(x: Value, coefficients: Sequence[float] = _EXP2_FRACTION_COEFFICIENTS) -> Value:
    return scale_by_power(polynomial(fraction(x), coefficients), x)


def _swish_avx512(op: Avx512Swish, x: Value) -> Value:
    coefficients = _EXP2_FRACTION_CUBIC if op.is_half_precision else _EXP2_FRACTION_COEFFICIENTS
    denominator = 1 + exp2_avx512(x * -_LOG2_E, coefficients)
    return x * approximate_reciprocal(denominator) if op.is_half_precision else x / denominator


_Op = TypeVar("_Op", bound=Operator)


def parameterize_quantization(op: _Op) -> _Op | FakeQuantize | Gated:
    """Pass the quantization parameters of `op` at run time, so that layers share a specialization."""
    if isinstance(op, Gated):
        return Gated(tuple(map(parameterize_quantization, op.gate)))
    return _ParameterizedFakeQuantize(op.scale, op.low, op.high) if isinstance(op, FakeQuantize) else op


def parameterize_epilogue(activations: Sequence[ops.Unary], target: Target) -> tuple[ops.Unary, ...]:
    """Return the activations of a convolution or a matrix product, with run-time parameters."""

    def parameterize(op: ops.Unary) -> ops.Unary:
        match op:
            case Affine(scale, shift):
                return _ParameterizedAffine(scale, shift)
            case FakeQuantize(scale, low, high) if op.is_8bit:
                return _Requantize(1 / scale, scale, low, high)
            case Gated(gate):
                return Gated(parameterize_epilogue(gate, target))
            case ops.Swish() if target.name == "avx512":
                return Avx512Swish(target.is_half_precision)
        return parameterize_quantization(op)

    return tuple(map(parameterize, activations))


_COMMON_FORMULAS: dict[type[Operator], Callable[..., Value]] = {
    ops.Identity: lambda op, x: x,
    ops.Cast: lambda op, x: x != 0 if op.to.kind == "b" else x,
    ops.Neg: lambda op, x: -x,
    ops.Sign: lambda op, x: where(x > 0, 1, where(x < 0, -1, x)),
    ops.Relu: lambda op, x: maximum(0, x),
    ops.Add: lambda op, a, b: a + b,
    ops.Sub: lambda op, a, b: a - b,
    ops.Mul: lambda op, a, b: a * b,
    ops.Max: lambda op, a, b: where(a != a, a, maximum(a, b)),
    ops.Min: lambda op, a, b: where(a != a, a, minimum(a, b)),
    ops.Equal: lambda op, a, b: a == b,
    ops.Less: lambda op, a, b: a < b,
    ops.LessOrEqual: lambda op, a, b: a <= b,
    ops.Greater: lambda op, a, b: a > b,
    ops.GreaterOrEqual: lambda op, a, b: a >= b,
    ops.Where: _select,
}

INTEGER_FORMULAS: dict[type[Operator], Callable[..., Value]] = {
    **_COMMON_FORMULAS,
    ops.Div: lambda op, a, b: _divide_integers(a, b),
    ops.Mod: _mod,
    ops.Abs: lambda op, x: maximum(x, -x),
    ops.Clip: lambda op, x: clamp(x, *(int(min(max(v, -(2**63)), 2**63 - 1)) for v in (op.min, op.max))),
    ops.And: lambda op, a, b: a & b,
    ops.Or: lambda op, a, b: a | b,
    ops.Xor: lambda op, a, b: a ^ b,
    ops.Not: lambda op, x: x == 0,
}
"""These compute in int64. Booleans are 0 and 1."""

FORMULAS: dict[type[Operator], Callable[..., Value]] = {
    **_COMMON_FORMULAS,
    ops.Erf: lambda op, x: erf(x),
    ops.Gelu: lambda op, x: gelu(x, op.approximate),
    ops.Sin: lambda op, x: sin(x),
    ops.Cos: lambda op, x: cos(x),
    ops.IsNaN: lambda op, x: x != x,
    **dict.fromkeys([FakeQuantize, _ParameterizedFakeQuantize], _fake_quantize),
    _Requantize: _requantize,
    **dict.fromkeys([Affine, _ParameterizedAffine], lambda op, x: fma(x, op.scale, op.shift)),
    DynamicFakeQuantize: lambda op, x, scale, zero_point: clamp(
        rint(x / scale), -zero_point, 255 - zero_point
    ),
    Gated: lambda op, x: x * apply_activations(op.gate, x),
    ops.LeakyRelu: lambda op, x: _leaky_relu(x, op.alpha),
    ops.Elu: lambda op, x: where(x < 0, _expm1(x) * op.alpha, x),
    ops.Clip: lambda op, x: clamp(x, op.min, op.max),
    ops.Sigmoid: lambda op, x: sigmoid(x),
    ops.Swish: lambda op, x: x / _sigmoid_denominator(x),
    Avx512Swish: _swish_avx512,
    NativeSwish: lambda op, x: x * native_reciprocal(1 + native_exp2(x * -_LOG2_E)),
    ops.HardSigmoid: lambda op, x: clamp(fma(x, op.alpha, op.beta), 0, 1),
    ops.HardSwish: lambda op, x: x * apply_operator(ops.HardSigmoid(1 / 6, 0.5), x),
    ops.Softplus: lambda op, x: softplus(x),
    ops.Mish: lambda op, x: mish(x),
    ops.Round: lambda op, x: rint(x),
    ops.Tanh: lambda op, x: tanh(x),
    ops.Exp: lambda op, x: exp(x),
    ops.Log: lambda op, x: log(x),
    ops.Sqrt: lambda op, x: sqrt(x),
    ops.Reciprocal: lambda op, x: 1 / x,
    ops.Abs: lambda op, x: abs(x),
    ops.Floor: lambda op, x: floor(x),
    ops.Ceil: lambda op, x: ceil(x),
    ops.Div: lambda op, a, b: a / b,
    ops.Mod: _mod_floats,
    ops.Pow: lambda op, a, b: power(a, b),
    ops.PRelu: lambda op, x, slope: _leaky_relu(x, slope),
    FusedElementwise: lambda op, *inputs: op.fold(apply_operator, inputs),
    ScaleShift: lambda op, x, scale, shift: fma(x, scale, shift),
}
"""The elementwise operators that have kernels."""


def apply_operator(op: Operator, *operands: Any) -> Value:
    formulas = INTEGER_FORMULAS if operands[0].type.element == i64 else FORMULAS
    return formulas[type(op)](op, *operands)


def apply_activations(activations: Sequence[Operator], x: Value) -> Value:
    for activation in activations:
        x = apply_operator(activation, x)
    return x
