"""Elementwise operators with boolean outputs."""

from typing import Any, ClassVar

import numpy as np

from besra.graph.operator import Array, Operator, TensorInfo
from besra.graph.operators.checks import broadcast_shapes, require_same_dtype
from besra.graph.operators.elementwise import ALL_KINDS, FLOAT_KINDS, NUMERIC_KINDS, require_kind


class Predicate(Operator):
    """The inputs have one type, and broadcast as in NumPy."""

    kinds: ClassVar[str] = NUMERIC_KINDS
    ufunc: ClassVar[Any]

    def infer_shapes(self, *xs: TensorInfo) -> TensorInfo:
        require_same_dtype(*xs)
        require_kind(xs[0], self.kinds)
        return TensorInfo(broadcast_shapes(*(x.shape for x in xs)), np.dtype(bool))


class UnaryPredicate(Predicate):
    def run_reference(self, x: Array) -> Array:
        return self.ufunc(x)


class BinaryPredicate(Predicate):
    def run_reference(self, a: Array, b: Array) -> Array:
        return self.ufunc(a, b)


class Equal(BinaryPredicate):
    kinds, ufunc = ALL_KINDS, np.equal


class Less(BinaryPredicate):
    ufunc = np.less


class LessOrEqual(BinaryPredicate):
    ufunc = np.less_equal


class Greater(BinaryPredicate):
    ufunc = np.greater


class GreaterOrEqual(BinaryPredicate):
    ufunc = np.greater_equal


class And(BinaryPredicate):
    kinds, ufunc = "b", np.logical_and


class Or(BinaryPredicate):
    kinds, ufunc = "b", np.logical_or


class Xor(BinaryPredicate):
    kinds, ufunc = "b", np.logical_xor


class Not(UnaryPredicate):
    kinds, ufunc = "b", np.logical_not


class IsNaN(UnaryPredicate):
    kinds, ufunc = FLOAT_KINDS, np.isnan
