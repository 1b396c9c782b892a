"""Operators with which exported models compute shapes and grids. They fold to constants in a static graph."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators import checks


@dataclass(frozen=True)
class ShapeOf(Operator):
    """ONNX's Shape: `x.shape[start:end]`."""

    reads_values = False
    start: int = 0
    end: int | None = None

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        return TensorInfo((len(x.shape[self.start : self.end]),), np.dtype(np.int64))

    def run_reference(self, x: Array) -> Array:
        return np.array(x.shape[self.start : self.end], np.int64)


@dataclass(frozen=True)
class ConstantOfShape(Operator):
    value: float = 0.0
    dtype: np.dtype[Any] = FLOAT

    def infer_shapes(self, shape: TensorInfo) -> TensorInfo:
        return TensorInfo(checks.validate_shape(checks.get_int_list(shape, "shape")), self.dtype)

    def run_reference(self, shape: Array) -> Array:
        return np.full(checks.to_ints(shape), self.value, self.dtype)


class Range(Operator):
    def infer_shapes(self, start: TensorInfo, limit: TensorInfo, delta: TensorInfo) -> TensorInfo:
        checks.require_same_dtype(start, limit, delta)
        require(
            start.dtype.kind in "fi" and start.size == limit.size == delta.size == 1,
            "start, limit and delta must be scalars",
        )
        bounds = map(checks.get_constant, (start, limit, delta), ("start", "limit", "delta"))
        return TensorInfo(checks.validate_shape([_count_steps(*bounds)]), start.dtype)

    def run_reference(self, start: Array, limit: Array, delta: Array) -> Array:
        count = _count_steps(start, limit, delta)
        return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


def _count_steps(start: Array, limit: Array, delta: Array) -> int:
    first, end, step = start.item(), limit.item(), delta.item()
    require(step and math.isfinite((end - first) / step), f"range from {first} to {end} by {step} is invalid")
    return max(0, math.ceil((end - first) / step))
