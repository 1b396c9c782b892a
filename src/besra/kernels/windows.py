"""Depthwise convolution, max pooling and average pooling as reductions of a window, one column at a time.

The schedules are in `cpu.depthwise_pool` and `gpu.depthwise_pool`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from besra.jit import F32Ptr, Value, f32, fma, literal, maximum


class WindowAxis(NamedTuple):
    size: int
    stride: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1


class WindowAccumulator(NamedTuple):
    initial: Value
    update: Callable[[Value, Sequence[Value], int | Value], Value]
    """Maps (total, the pixels of one window column, that column's index) to the new total."""


@dataclass(frozen=True)
class DepthwiseReduction:
    weights: F32Ptr
    """[channel block, 1 + height * width, lane]: the bias, then the weights."""

    def create_accumulator(self, block: Value, height: int, width: int, lanes: int) -> WindowAccumulator:
        base = self.weights.assume_aligned() + block * ((1 + height * width) * lanes)
        bias, *weights = [base.load(tap * lanes, lanes) for tap in range(1 + height * width)]

        def update(total: Value, column: Sequence[Value], j: int | Value) -> Value:
            for i, x in enumerate(column):
                tap = i * width + j
                weight = weights[tap] if isinstance(tap, int) else base.load((1 + tap) * lanes, lanes)
                total = fma(x, weight, total)
            return total

        return WindowAccumulator(bias, update)

    def finalize(self, total: Value, pixel: Value) -> Value:
        return total


@dataclass(frozen=True)
class MaxReduction:
    def create_accumulator(self, block: Value, height: int, width: int, lanes: int) -> WindowAccumulator:
        initial = literal(-math.inf, f32.vector(lanes))
        return WindowAccumulator(initial, lambda total, column, _: maximum(total, reduce(maximum, column)))

    def finalize(self, total: Value, pixel: Value) -> Value:
        return total


@dataclass(frozen=True)
class MeanReduction:
    inverse_counts: F32Ptr
    """[output row, output column]: the reciprocal of the number of pixels that the window averages."""

    def create_accumulator(self, block: Value, height: int, width: int, lanes: int) -> WindowAccumulator:
        return WindowAccumulator(literal(0, f32.vector(lanes)), lambda total, column, _: total + sum(column))

    def finalize(self, total: Value, pixel: Value) -> Value:
        return total * self.inverse_counts[pixel]
