"""Reductions, normalizations and matrix multiplication."""

from dataclasses import dataclass, field

import numpy as np

from besra.errors import require
from besra.graph.operator import Array, Operator, TensorInfo
from besra.graph.operators import checks


@dataclass(frozen=True)
class BatchNormalization(Operator):
    """Inference mode: the statistics are inputs, with one value per channel of axis 1."""

    epsilon: float = 1e-5

    def infer_shapes(
        self, x: TensorInfo, scale: TensorInfo, bias: TensorInfo, mean: TensorInfo, variance: TensorInfo
    ) -> TensorInfo:
        checks.require_float32(x, scale, bias, mean, variance)
        require(len(x.shape) >= 2, f"the input must be [batch, channels, ...], not {list(x.shape)}")
        for name, tensor in {"scale": scale, "bias": bias, "mean": mean, "variance": variance}.items():
            checks.require_shape(tensor, x.shape[1:2], name)
        return TensorInfo(x.shape)

    def run_reference(self, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Array:
        channels_last = np.moveaxis(x, 1, -1)
        y = (channels_last - mean) * (scale / np.sqrt(variance + np.float32(self.epsilon))) + bias
        return np.moveaxis(y, -1, 1)


@dataclass(frozen=True)
class LRN(Operator):
    """Local response normalization over `size` adjacent channels."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        checks.require_float32(x)
        checks.require_nchw(x.shape)
        require(self.size > 0, f"size must be positive, not {self.size}")
        return TensorInfo(x.shape)

    def run_reference(self, x: Array) -> Array:
        before, after = (self.size - 1) // 2, self.size // 2
        squares = x * x
        sums = [squares[:, max(0, c - before) : c + after + 1].sum(axis=1) for c in range(x.shape[1])]
        divisor = (self.bias + self.alpha / self.size * np.stack(sums, axis=1)) ** self.beta
        return (x / divisor).astype(x.dtype)


@dataclass(frozen=True)
class Softmax(Operator):
    axis: int = -1
    flatten: bool = False
    """Treats `axis` and all the axes after it as one, as ONNX did before opset 13."""

    def get_reduced_axes(self, rank: int) -> tuple[int, ...]:
        """Return the adjacent axes over which the outputs sum to 1."""
        axis = checks.normalize_axis(self.axis, rank)
        return tuple(range(axis, rank)) if self.flatten else (axis,)

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        checks.require_float32(x)
        _require_nonempty_axes(x, self.get_reduced_axes(len(x.shape)))
        return TensorInfo(x.shape)

    def run_reference(self, x: Array) -> Array:
        axes = self.get_reduced_axes(x.ndim)
        exponentials = np.exp(x - x.max(axes, keepdims=True))
        return exponentials / exponentials.sum(axes, keepdims=True)


@dataclass(frozen=True)
class LogSoftmax(Operator):
    axis: int = -1

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        return Softmax(self.axis).infer_shapes(x)

    def run_reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True)
        return shifted - np.logaddexp.reduce(shifted, self.axis, keepdims=True)


@dataclass(frozen=True)
class Reduce(Operator):
    axes: tuple[int, ...] | None = None
    """None reduces all axes."""
    keepdims: bool = True
    rank: int | None = field(default=None, kw_only=True)
    """Set if `axes` are valid only for this rank, as in global pooling."""

    def get_reduced_axes(self, rank: int) -> tuple[int, ...]:
        """Return the non-negative axes, in ascending order."""
        require(self.rank in (None, rank), f"the input must have {self.rank} axes, not {rank}")
        return tuple(range(rank) if self.axes is None else sorted(checks.normalize_axes(self.axes, rank)))

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        require(x.dtype.kind in "fiu", f"the input must be numeric, not {x.dtype}")
        axes = self.get_reduced_axes(len(x.shape))
        if not isinstance(self, ReduceSum | ReduceProd):
            _require_nonempty_axes(x, axes)
        shape = [
            1 if axis in axes else n for axis, n in enumerate(x.shape) if self.keepdims or axis not in axes
        ]
        return TensorInfo(tuple(shape), x.dtype)


class ReduceSum(Reduce):
    def run_reference(self, x: Array) -> Array:
        return np.sum(x, self.get_reduced_axes(x.ndim), x.dtype, keepdims=self.keepdims)


class ReduceMean(Reduce):
    def run_reference(self, x: Array) -> Array:
        return np.mean(x, self.get_reduced_axes(x.ndim), keepdims=self.keepdims).astype(x.dtype)


class ReduceMax(Reduce):
    def run_reference(self, x: Array) -> Array:
        return np.max(x, self.get_reduced_axes(x.ndim), keepdims=self.keepdims)


class ReduceMin(Reduce):
    def run_reference(self, x: Array) -> Array:
        return np.min(x, self.get_reduced_axes(x.ndim), keepdims=self.keepdims)


class ReduceProd(Reduce):
    def run_reference(self, x: Array) -> Array:
        return np.prod(x, self.get_reduced_axes(x.ndim), x.dtype, keepdims=self.keepdims)


@dataclass(frozen=True)
class CumSum(Operator):
    exclusive: bool = False
    reverse: bool = False

    def infer_shapes(self, x: TensorInfo, axis: TensorInfo) -> TensorInfo:
        require(x.dtype.kind in "fiu", f"the input must be numeric, not {x.dtype}")
        require(axis.size == 1, f"axis must be one integer, not {axis.size}")
        checks.normalize_axis(checks.get_constant_ints(axis, "axis").item(), len(x.shape))
        return TensorInfo(x.shape, x.dtype)

    def run_reference(self, x: Array, axis: Array) -> Array:
        direction = -1 if self.reverse else 1
        values = np.moveaxis(x, axis.item(), 0)[::direction]
        sums = np.cumulative_sum(values, axis=0, dtype=x.dtype, include_initial=self.exclusive)
        return np.moveaxis(sums[: len(values)][::direction], 0, axis.item())


@dataclass(frozen=True)
class LayerNormalization(Operator):
    """Normalizes over `axis` and all the axes after it."""

    axis: int = -1
    epsilon: float = 1e-5

    def infer_shapes(self, x: TensorInfo, scale: TensorInfo, bias: TensorInfo | None = None) -> TensorInfo:
        checks.require_float32(x, scale, bias)
        _require_nonempty_axes(x, Softmax(self.axis, flatten=True).get_reduced_axes(len(x.shape)))
        is_valid = checks.broadcast_shapes(x.shape, scale.shape, (bias or scale).shape) == x.shape
        require(is_valid, f"scale and bias must broadcast to {list(x.shape)}")
        return TensorInfo(x.shape)

    def run_reference(self, x: Array, scale: Array, bias: Array | None = None) -> Array:
        axes = tuple(range(x.ndim)[self.axis :])
        y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + self.epsilon) * scale
        return y if bias is None else y + bias


class MatMul(Operator):
    """As in NumPy: leading axes broadcast, and a vector is a row on the left or a column on the right."""

    def infer_shapes(self, a: TensorInfo, b: TensorInfo) -> TensorInfo:
        # Exporters compute position embeddings in float64. Those fold, so they need no kernel.
        if not all(x.dtype == np.float64 and x.value is not None for x in (a, b)):
            checks.require_float32(a, b)
        require(
            a.shape and b.shape and a.shape[-1] == b.shape[-2:][0],
            f"matrices of {list(a.shape)} and {list(b.shape)} cannot be multiplied",
        )
        rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
        return TensorInfo((*checks.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns), a.dtype)

    def run_reference(self, a: Array, b: Array) -> Array:
        return a @ b


def _require_nonempty_axes(x: TensorInfo, axes: tuple[int, ...]) -> None:
    require(all(x.shape[axis] for axis in axes), f"cannot reduce an empty axis of {list(x.shape)}")
