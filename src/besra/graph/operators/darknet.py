"""Darknet-specific layers, as composite operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import Error, require
from besra.graph import operators as ops
from besra.graph.graph import Adder, Pin, check_constant_size
from besra.graph.operator import FLOAT, Composite, Operator, TensorInfo
from besra.graph.operators.checks import make_mismatch_error, require_nchw


@dataclass(frozen=True, kw_only=True)
class Region(Composite):
    """A [yolo] or [region] section: decodes a feature map of [B, anchors * (5 + classes), H, W].

    There is a row for each cell and anchor, with the anchor varying fastest. It holds the center and size
    as fractions of the image, the objectness, and each class's probability times the objectness. As in
    OpenCV, the result is [rows, 5 + classes] for one image and [B, rows, 5 + classes] for more.
    """

    classes: int
    anchors: tuple[tuple[float, float], ...]
    """The (width, height) of each, in pixels of the network's input unless `anchors_in_cells`."""
    anchors_in_cells: bool = False
    softmax: bool = False
    """Whether the class scores use a softmax instead of independent sigmoids."""
    scale_x_y: float = 1.0
    """The range of a box center, in cells."""
    new_coords: bool = False
    """Whether the sigmoid is already applied to the input, and sizes are (2t)^2 anchors, not exp(t)."""
    thresh: float = 0.2
    """With `nms_threshold`, used by OpenCV's postprocessing to zero class scores. This layer ignores both."""
    nms_threshold: float = 0.0

    def expand(self, add: Adder, x: Pin, image: Pin) -> Pin:
        require_nchw(x.shape)
        require_nchw(image.shape)
        batch, channels, height, width = x.shape
        length = 5 + self.classes
        expected = len(self.anchors) * length
        require(channels == expected, f"the anchors and classes need {expected} channels, not {channels}")
        check_constant_size((height, width, len(self.anchors), 2), source_size=0)
        shape = np.array([batch, -1, length] if batch > 1 else [-1, length])
        rows = add(ops.Reshape(), add(ops.Transpose((0, 2, 3, 1)), x), shape)
        parts = add(ops.Split(-1, 4), rows, np.array([2, 2, 1, self.classes]))
        offsets, sizes, objectness, classes = parts.layer.outputs
        if not self.new_coords:
            offsets, objectness = add(ops.Sigmoid(), offsets), add(ops.Sigmoid(), objectness)
            classes = add(ops.Softmax(-1) if self.softmax else ops.Sigmoid(), classes)
        centers = self._decode_centers(add, offsets, width, height)
        extent = (x if self.anchors_in_cells else image).shape[:1:-1]
        anchors = np.divide(self.anchors, extent).astype(FLOAT)
        sizes = self._decode_sizes(add, sizes, np.tile(anchors, (height * width, 1)))
        return add(ops.Concat(-1), centers, sizes, objectness, add(ops.Mul(), classes, objectness))

    def _decode_centers(self, add: Adder, offsets: Pin, width: int, height: int) -> Pin:
        bias = (self.scale_x_y - 1) / 2
        origins = np.empty((height, width, len(self.anchors), 2), FLOAT)
        origins[..., 0] = (np.arange(width)[:, None] - bias) / width
        origins[..., 1] = (np.arange(height)[:, None, None] - bias) / height
        scale = np.array([self.scale_x_y / width, self.scale_x_y / height], FLOAT)
        return add(ops.Add(), add(ops.Mul(), offsets, scale), origins.reshape(-1, 2))

    def _decode_sizes(self, add: Adder, sizes: Pin, anchors: np.ndarray) -> Pin:
        if self.new_coords:
            return add(ops.Mul(), add(ops.Mul(), sizes, sizes), 4 * anchors)
        return add(ops.Mul(), add(ops.Exp(), sizes), anchors)


@dataclass(frozen=True)
class Reorg(Composite):
    """YOLOv2's space-to-depth, which first reinterprets its input as a larger map with fewer channels."""

    stride: int

    def expand(self, add: Adder, x: Pin) -> Pin:
        require_nchw(x.shape)
        batch, channels, height, width = x.shape
        stride = self.stride
        require(
            stride > 0 and channels % stride**2 == height % stride == width % stride == 0,
            f"input {list(x.shape)} does not divide into blocks of {stride}x{stride}",
        )
        reinterpreted = add(ops.Reshape(), x, np.array([batch, -1, height * stride, width * stride]))
        stacked = add(ops.SpaceToDepth(stride), reinterpreted)
        return add(ops.Reshape(), stacked, np.array([batch, -1, height // stride, width // stride]))


@dataclass(frozen=True)
class Shortcut(Composite):
    """alpha * x + beta * other, on their common channels. A larger `other` is subsampled."""

    alpha: float = 1.0
    beta: float = 1.0

    def expand(self, add: Adder, x: Pin, *others: Pin) -> Pin:
        require_nchw(x.shape)
        channels = x.shape[1]
        for other in others:
            require_nchw(other.shape)
            if self.alpha != 1:
                factors = np.where(np.arange(channels) < other.shape[1], self.alpha, 1)
                x = add(ops.Mul(), x, factors.astype(FLOAT)[:, None, None])
            x = add(ops.Add(), x, _add_mul(add, self._match_shape(add, other, x), self.beta))
        return x

    def _match_shape(self, add: Adder, other: Pin, x: Pin) -> Pin:
        _, channels, height, width = x.shape
        stride = other.shape[3] // x.shape[3]
        is_compatible = other.shape[2] // height == stride > 1 or other.shape[2:] == x.shape[2:]
        if not is_compatible:
            raise make_mismatch_error(f"cannot add shape {list(other.shape)} to {list(x.shape)}")
        if stride > 1 or other.shape[1] > channels:
            ends = [channels, height * stride, width * stride]
            other = add(ops.Slice(), other, *np.array([[0, 0, 0], ends, [1, 2, 3], [1, stride, stride]]))
        if missing := channels - other.shape[1]:
            other = add(ops.Pad(), other, np.array([0, 0, 0, 0, 0, missing, 0, 0]))
        return other


@dataclass(frozen=True)
class CompositeActivation(Composite):
    """One of `COMPOSITE_ACTIVATIONS`, which have no equivalent single operator."""

    name: str

    def expand(self, add: Adder, x: Pin) -> Pin:
        return COMPOSITE_ACTIVATIONS[self.name](add, x)


def _add_mul(add: Adder, x: Pin, factor: float) -> Pin:
    return x if factor == 1 else add(ops.Mul(), x, np.float32(factor))


def _add_leaky_ramp(add: Adder, x: Pin, low: float, high: float, inner: float, outer: float) -> Pin:
    """Add the piecewise linear function through 0 with slope `inner` in [low, high], else `outer`."""
    return add(ops.Add(), _add_mul(add, x, outer), _add_mul(add, add(ops.Clip(low, high), x), inner - outer))


def _add_gelu(add: Adder, x: Pin) -> Pin:
    """Add the tanh approximation of GELU, where (1 + tanh(u)) / 2 is sigmoid(2u)."""
    rate = add(ops.Add(), _add_mul(add, add(ops.Mul(), x, x), 2 * 0.035677), np.float32(2 * 0.797885))
    return add(ops.Mul(), x, add(ops.Sigmoid(), add(ops.Mul(), x, rate)))


def _add_stair(add: Adder, x: Pin) -> Pin:
    """Add the function that is constant from each even integer to the next odd one, and then has slope 1."""
    step = add(ops.Floor(), _add_mul(add, x, 0.5))
    rise = add(ops.Sub(), add(ops.Sub(), x, _add_mul(add, step, 2)), np.float32(1))
    return add(ops.Add(), step, add(ops.Relu(), rise))


def _normalize_channels(add: Adder, x: Pin) -> Pin:
    """Divide by the sum over the channels."""
    return add(ops.Div(), x, add(ops.Add(), add(ops.ReduceSum((1,)), x), np.float32(1e-4)))


def _add_stable_softmax(add: Adder, x: Pin) -> Pin:
    return _normalize_channels(add, add(ops.Exp(), add(ops.Sub(), x, add(ops.ReduceMax((1,)), x))))


COMPOSITE_ACTIVATIONS: dict[str, Callable[[Adder, Pin], Pin]] = {
    "loggy": lambda add, x: add(ops.Tanh(), _add_mul(add, x, 0.5)),
    "selu": lambda add, x: _add_mul(add, add(ops.Elu(1.6732), x), 1.0507),
    "gelu": _add_gelu,
    "hard_mish": lambda add, x: add(ops.Mul(), x, add(ops.HardSigmoid(0.5, 1.0), x)),
    "ramp": lambda add, x: _add_mul(add, add(ops.LeakyRelu(0.1 / 1.1), x), 1.1),
    "lhtan": lambda add, x: _add_leaky_ramp(add, x, 0.0, 1.0, inner=1, outer=0.001),
    "plse": lambda add, x: add(ops.Add(), _add_leaky_ramp(add, x, -4.0, 4.0, 0.125, 0.01), np.float32(0.5)),
    "stair": _add_stair,
    "normalize_channels": lambda add, x: _normalize_channels(add, add(ops.Relu(), x)),
    "normalize_channels_softmax": lambda add, x: _normalize_channels(add, add(ops.Exp(), x)),
    "normalize_channels_softmax_maxval": _add_stable_softmax,
}


@dataclass(frozen=True)
class MissingWeights(Operator):
    """A placeholder for a layer whose weights file is missing: the graph can be listed, but not run."""

    op: Operator

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        return self.run_reference(x)

    def run_reference(self, x: Any) -> Any:
        raise Error("the layer needs weights, and a cfg file has none; pass the .weights file too")
