"""Fused operators, which only the optimization passes create."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from besra.errors import require
from besra.graph.operator import Array, Operator, TensorInfo
from besra.graph.operators.checks import broadcast_shapes, require_float32, require_shape
from besra.graph.operators.elementwise import Unary
from besra.graph.operators.reductions import LayerNormalization, MatMul, Softmax
from besra.graph.operators.warping import GridSample
from besra.graph.operators.windows import Conv

_Value = TypeVar("_Value")

MAX_FUSED_ACTIVATIONS = 8
"""Per layer. A kernel inlines their code once for each accumulator."""


class ScaleShift(Operator):
    """x * scale + shift: the canonical form of batch normalization, bias layers and input normalization."""

    def infer_shapes(self, x: TensorInfo, scale: TensorInfo, shift: TensorInfo) -> TensorInfo:
        require_float32(x, scale, shift)
        shape = broadcast_shapes(x.shape, scale.shape, shift.shape)
        require(shape == x.shape, f"scale {scale.shape} or shift {shift.shape} is larger than x {x.shape}")
        return TensorInfo(shape)

    def run_reference(self, x: Array, scale: Array, shift: Array) -> Array:
        return x * scale + shift


@dataclass(frozen=True)
class FusedConv(Operator):
    """after_residual(before_residual(conv(x)) + residual), where both are chains of activations."""

    conv: Conv
    before_residual: tuple[Unary, ...] = ()
    after_residual: tuple[Unary, ...] = ()
    has_unrelated_pixels: bool = False
    """Whether the pixels are the rows of a matrix, so that no algorithm may add one to its neighbor."""

    def drop_last_activation(self) -> "FusedConv":
        if self.after_residual:
            return replace(self, after_residual=self.after_residual[:-1])
        return replace(self, before_residual=self.before_residual[:-1])

    def infer_shapes(
        self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo, residual: TensorInfo | None = None
    ) -> TensorInfo:
        y = self.conv.infer_shapes(x, weights, bias)
        if residual:
            require_shape(residual, y.shape, "residual")
        return y

    def run_reference(self, x: Array, weights: Array, bias: Array, residual: Array | None = None) -> Array:
        y = _apply_activations(self.before_residual, self.conv.run_reference(x, weights, bias))
        return _apply_activations(self.after_residual, y if residual is None else y + residual)


@dataclass(frozen=True)
class FusedMatMul(MatMul):
    """activations(a @ b + bias) + residual, where `activations` is a chain."""

    activations: tuple[Unary, ...] = ()

    def infer_shapes(
        self, a: TensorInfo, b: TensorInfo, bias: TensorInfo | None = None, residual: TensorInfo | None = None
    ) -> TensorInfo:
        y = super().infer_shapes(a, b)
        if bias:
            require_shape(bias, b.shape[-1:], "bias")
        if residual:
            require_shape(residual, y.shape, "residual")
        return y

    def run_reference(
        self, a: Array, b: Array, bias: Array | None = None, residual: Array | None = None
    ) -> Array:
        y = _apply_activations(self.activations, a @ b if bias is None else a @ b + bias)
        return y if residual is None else y + residual


@dataclass(frozen=True)
class FusedAttention(Operator):
    """softmax(scale * queries @ keys.mT + bias.mT) @ values, for operands of [..., token, channel]."""

    scale: float = 1.0
    replaces_nan: bool = False
    """Whether a softmax of NaN, as for a query whose keys are all masked, becomes 0."""

    def infer_shapes(
        self, queries: TensorInfo, keys: TensorInfo, values: TensorInfo, bias: TensorInfo | None = None
    ) -> TensorInfo:
        require_float32(queries, keys, values, bias)
        require_shape(keys, (*queries.shape[:-2], values.shape[-2], queries.shape[-1]), "keys")
        require_shape(values, (*keys.shape[:-1], values.shape[-1]), "values")
        return TensorInfo((*queries.shape[:-1], values.shape[-1]))

    def run_reference(self, queries: Array, keys: Array, values: Array, bias: Array | None = None) -> Array:
        scores = queries * np.float32(self.scale) @ keys.mT
        weights = Softmax().run_reference(scores if bias is None else scores + bias.mT)
        return (np.nan_to_num(weights) if self.replaces_nan else weights) @ values


@dataclass(frozen=True)
class WeightedGridSample(Operator):
    """addend + sum(sample(x, grid) * weights) over the last axis: one level of deformable attention."""

    sample: GridSample

    def infer_shapes(
        self, x: TensorInfo, grid: TensorInfo, weights: TensorInfo, addend: TensorInfo | None = None
    ) -> TensorInfo:
        batch_size, channel_count, query_count, point_count = self.sample.infer_shapes(x, grid).shape
        require_shape(weights, (batch_size, 1, query_count, point_count), "weights")
        return TensorInfo((batch_size, channel_count, query_count))

    def run_reference(self, x: Array, grid: Array, weights: Array, addend: Array | None = None) -> Array:
        y = (self.sample.run_reference(x, grid) * weights).sum(-1)
        return y if addend is None else y + addend


@dataclass(frozen=True)
class FusedElementwise(Operator):
    """A sequence of elementwise operators on float32, of which the last one computes the output."""

    operators: tuple[Operator, ...]
    operands: tuple[tuple[int, ...], ...]
    """Each operator's inputs, as indices into the layer's inputs followed by the operators' results."""

    def infer_shapes(self, *inputs: TensorInfo) -> TensorInfo:
        require_float32(*inputs)
        return TensorInfo(broadcast_shapes(*(x.shape for x in inputs)))

    def run_reference(self, *inputs: Array) -> Array:
        return self.fold(lambda op, *operands: op.evaluate(*operands)[0], inputs)

    def fold(self, apply: Callable[..., _Value], inputs: Sequence[_Value]) -> _Value:
        """Return the output, where `apply(operator, *operands)` computes one operator."""
        values = list(inputs)
        for op, indices in zip(self.operators, self.operands, strict=True):
            values.append(apply(op, *(values[index] for index in indices)))
        return values[-1]


class RmsNormalization(LayerNormalization):
    """Divides by the root mean square, without subtracting the mean."""

    def run_reference(self, x: Array, scale: Array, bias: Array | None = None) -> Array:
        mean_square = (x * x).mean(tuple(range(x.ndim)[self.axis :]), keepdims=True)
        y = x / np.sqrt(mean_square + self.epsilon) * scale
        return y if bias is None else y + bias


@dataclass(frozen=True)
class ChannelNormalization(Operator):
    """Layer or RMS normalization over the channels of each pixel of an NCHW tensor."""

    epsilon: float
    subtracts_mean: bool = True

    def infer_shapes(self, x: TensorInfo, scale: TensorInfo, bias: TensorInfo) -> TensorInfo:
        require_float32(x, scale, bias)
        return TensorInfo(x.shape)

    def run_reference(self, x: Array, scale: Array, bias: Array) -> Array:
        op_type = LayerNormalization if self.subtracts_mean else RmsNormalization
        y = op_type(-1, self.epsilon).run_reference(np.moveaxis(x, 1, -1), scale, bias)
        return np.moveaxis(y, -1, 1)


@dataclass(frozen=True)
class Affine(Unary):
    """x * scale + shift. Unlike `ScaleShift`, it has scalar attributes, so an epilogue can apply it."""

    scale: float
    shift: float

    def run_reference(self, x: Array) -> Array:
        return x * self.scale + self.shift


@dataclass(frozen=True)
class FakeQuantize(Unary):
    """Quantizes and dequantizes: clip(round(x / scale), low, high) * scale."""

    scale: float
    low: float
    high: float
    stores_bytes: bool = False
    """Whether the CPU stores the result as uint8, and not as rounded floats."""

    @property
    def is_8bit(self) -> bool:
        return self.high - self.low <= 255 and self.low <= 0 <= self.high and self.scale >= 2.0**-126

    def run_reference(self, x: Array) -> Array:
        return np.clip(np.rint(x / self.scale), self.low, self.high) * self.scale


@dataclass(frozen=True)
class Gated(Unary):
    """x * gate(x), where `gate` is a chain of activations. In a quantized swish it has a `FakeQuantize`."""

    gate: tuple[Unary, ...]

    def run_reference(self, x: Array) -> Array:
        return x * _apply_activations(self.gate, x)


class DynamicFakeQuantize(Operator):
    """x quantized to uint8, minus the zero point, as floats. The scale and zero point are run-time inputs."""

    def infer_shapes(self, x: TensorInfo, scale: TensorInfo, zero_point: TensorInfo) -> TensorInfo:
        require_float32(x, scale, zero_point)
        return TensorInfo(x.shape)

    def run_reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return np.clip(np.rint(x / scale), -zero_point, 255 - zero_point)


def _apply_activations(activations: tuple[Unary, ...], x: Array) -> Array:
    for activation in activations:
        (x,) = activation.evaluate(x)
    return x
