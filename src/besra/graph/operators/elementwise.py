"""Elementwise operators."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from besra.errors import Error, require
from besra.graph.operator import Array, Operator, TensorInfo
from besra.graph.operators.checks import broadcast_shapes, require_same_dtype

# Sets of NumPy's `dtype.kind` letters.
FLOAT_KINDS = "f"
NUMERIC_KINDS = "fiu"
ALL_KINDS = "fiub"


def require_kind(x: TensorInfo, kinds: str) -> None:
    if x.dtype.kind not in kinds:
        raise Error(f"the operator cannot take {x.dtype}; cast its input to float32")


class Unary(Operator):
    """One input, and an output of the same shape and type."""

    kinds: ClassVar[str] = FLOAT_KINDS
    ufunc: ClassVar[Any]  # the reference, unless a subclass overrides `run_reference`

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        require_kind(x, self.kinds)
        return TensorInfo(x.shape, x.dtype)

    def run_reference(self, x: Array) -> Array:
        return self.ufunc(x)


class Identity(Unary):
    kinds = ALL_KINDS

    def run_reference(self, x: Array) -> Array:
        return x


class Relu(Unary):
    kinds = NUMERIC_KINDS

    def run_reference(self, x: Array) -> Array:
        return np.maximum(x, 0)


@dataclass(frozen=True)
class LeakyRelu(Unary):
    alpha: float = 0.01

    def run_reference(self, x: Array) -> Array:
        return np.where(x < 0, x * x.dtype.type(self.alpha), x)


@dataclass(frozen=True)
class Elu(Unary):
    alpha: float = 1.0

    def run_reference(self, x: Array) -> Array:
        return np.where(x < 0, np.expm1(x) * x.dtype.type(self.alpha), x)


@dataclass(frozen=True)
class Clip(Unary):
    """Where `min` exceeds `max`, every element becomes `max`."""

    kinds = NUMERIC_KINDS
    min: float = -math.inf
    max: float = math.inf

    def run_reference(self, x: Array) -> Array:
        # Integer types cannot hold the infinite defaults.
        if self.min > -math.inf:
            x = np.maximum(x, np.array(self.min).astype(x.dtype))
        if self.max < math.inf:
            x = np.minimum(x, np.array(self.max).astype(x.dtype))
        return x


class Sigmoid(Unary):
    def run_reference(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))


class Swish(Unary):
    """Also called SiLU."""

    def run_reference(self, x: Array) -> Array:
        return x * Sigmoid().run_reference(x)


@dataclass(frozen=True)
class HardSigmoid(Unary):
    alpha: float = 0.2
    beta: float = 0.5

    def run_reference(self, x: Array) -> Array:
        return np.clip(x * x.dtype.type(self.alpha) + x.dtype.type(self.beta), 0, 1)


class HardSwish(Unary):
    def run_reference(self, x: Array) -> Array:
        return x * HardSigmoid(1 / 6, 0.5).run_reference(x)


class Softplus(Unary):
    def run_reference(self, x: Array) -> Array:
        return np.logaddexp(x, 0)


class Mish(Unary):
    def run_reference(self, x: Array) -> Array:
        return x * np.tanh(Softplus().run_reference(x))


class Erf(Unary):
    def run_reference(self, x: Array) -> Array:
        return np.vectorize(math.erf, [x.dtype])(x)


@dataclass(frozen=True)
class Gelu(Unary):
    approximate: str = "none"
    """Or "tanh"."""

    def run_reference(self, x: Array) -> Array:
        if self.approximate == "tanh":
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + Erf().run_reference(x / math.sqrt(2)))


class Sin(Unary):
    ufunc = np.sin


class Cos(Unary):
    ufunc = np.cos


class Round(Unary):
    """Rounds half to even."""

    ufunc = np.rint


class Sign(Unary):
    kinds, ufunc = NUMERIC_KINDS, np.sign


class Tanh(Unary):
    ufunc = np.tanh


class Exp(Unary):
    ufunc = np.exp


class Log(Unary):
    ufunc = np.log


class Sqrt(Unary):
    ufunc = np.sqrt


class Reciprocal(Unary):
    def run_reference(self, x: Array) -> Array:
        return 1 / x


class Neg(Unary):
    kinds, ufunc = NUMERIC_KINDS, np.negative


class Abs(Unary):
    kinds, ufunc = NUMERIC_KINDS, np.abs


class Floor(Unary):
    ufunc = np.floor


class Ceil(Unary):
    ufunc = np.ceil


@dataclass(frozen=True)
class Cast(Operator):
    """Floats become integers by truncation."""

    to: np.dtype[Any]

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        dtype = np.dtype(self.to)
        require({x.dtype.kind, dtype.kind} <= set(ALL_KINDS), f"cannot cast {x.dtype} to {dtype}")
        return TensorInfo(x.shape, dtype)

    def run_reference(self, x: Array) -> Array:
        return x.astype(self.to)


class Binary(Operator):
    """Two inputs of one type, broadcast as in NumPy."""

    def infer_shapes(self, a: TensorInfo, b: TensorInfo) -> TensorInfo:
        require_same_dtype(a, b)
        require_kind(a, NUMERIC_KINDS)
        return TensorInfo(broadcast_shapes(a.shape, b.shape), a.dtype)


class Add(Binary):
    def run_reference(self, a: Array, b: Array) -> Array:
        return a + b


class Sub(Binary):
    def run_reference(self, a: Array, b: Array) -> Array:
        return a - b


class Mul(Binary):
    def run_reference(self, a: Array, b: Array) -> Array:
        return a * b


class Div(Binary):
    """Integer division truncates toward zero, as in C."""

    def run_reference(self, a: Array, b: Array) -> Array:
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@dataclass(frozen=True)
class Mod(Binary):
    fmod: bool = False
    """The remainder has the dividend's sign, as in C, and not the divisor's."""

    def run_reference(self, a: Array, b: Array) -> Array:
        return np.fmod(a, b) if self.fmod else np.mod(a, b)


class Pow(Binary):
    """The exponent's type may differ from the base's."""

    def infer_shapes(self, a: TensorInfo, b: TensorInfo) -> TensorInfo:
        require_kind(b, NUMERIC_KINDS)
        return super().infer_shapes(a, TensorInfo(b.shape, a.dtype))

    def run_reference(self, a: Array, b: Array) -> Array:
        return np.float_power(a, b).astype(a.dtype)


class Max(Binary):
    def run_reference(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)


class Min(Binary):
    def run_reference(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)


class PRelu(Binary):
    def infer_shapes(self, x: TensorInfo, slope: TensorInfo) -> TensorInfo:
        y = super().infer_shapes(x, slope)
        require(y.shape == x.shape, f"slope {list(slope.shape)} does not broadcast to {list(x.shape)}")
        return y

    def run_reference(self, x: Array, slope: Array) -> Array:
        return np.where(x < 0, x * slope, x)


class Where(Operator):
    def infer_shapes(self, condition: TensorInfo, a: TensorInfo, b: TensorInfo) -> TensorInfo:
        require(condition.dtype.kind == "b", f"condition must be bool, not {condition.dtype}")
        require_same_dtype(a, b)
        return TensorInfo(broadcast_shapes(condition.shape, a.shape, b.shape), a.dtype)

    def run_reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)
