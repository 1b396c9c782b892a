"""Convolution and pooling: sliding windows over [batch, channels, height, width].

All padding and rounding arithmetic is in `Window.resolve_geometry`, which the compiler uses too.

>>> MaxPool((3, 3), strides=(2, 2), auto_pad="SAME_UPPER").resolve_geometry((1, 8, 10, 11), (3, 3))
Geometry(kernel=(3, 3), strides=(2, 2), dilations=(1, 1), pads=(0, 1, 1, 1), output=(5, 6))
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, Shape, TensorInfo
from besra.graph.operators.checks import is_8bit, require_choice, require_float32, require_nchw, require_shape

Pair: TypeAlias = tuple[int, int]
"""(height, width)"""

Pads: TypeAlias = tuple[int, int, int, int]
"""(top, left, bottom, right)"""

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

MAX_WINDOW_ATTRIBUTE = 2**15
"""The maximum kernel size, stride, dilation or pad, so that the product of any two fits a 32-bit index."""

_MAX_PADDED_PIXELS, _MAX_PADDING_RATIO = 2**16, 16
"""A padded input may have this many pixels, or this multiple of its unpadded size. They bound the work."""


class Geometry(NamedTuple):
    """A window's attributes, resolved for one input size.

    Output row `y` reads input rows `y * stride - top + i * dilation`, for each row `i` of the kernel.
    With `ceil_mode` the last window can extend beyond the padding. A transposed convolution swaps the
    roles of input and output.
    """

    kernel: Pair
    strides: Pair
    dilations: Pair
    pads: Pads
    output: Pair

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.strides == (1, 1) and not any(self.pads)


@dataclass(frozen=True, kw_only=True)
class Window(Operator):
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    pads: Pads = (0, 0, 0, 0)
    auto_pad: str = "NOTSET"
    """VALID is no padding. SAME yields size / stride outputs; an odd pixel goes last (UPPER) or first."""

    def resolve_geometry(self, image_shape: Shape, kernel_hw: Sequence[int]) -> Geometry:
        """Validate the attributes, and resolve them for an input of [batch, channels, height, width]."""
        require_nchw(image_shape)
        _require_attribute("kernel", kernel_hw, count=2, minimum=1)
        _require_attribute("strides", self.strides, count=2, minimum=1)
        _require_attribute("dilations", self.dilations, count=2, minimum=1)
        _require_attribute("pads", self.pads, count=4, minimum=0)
        require_choice("auto_pad", self.auto_pad, AUTO_PADS)
        require(self.auto_pad == "NOTSET" or not any(self.pads), "both pads and auto_pad are set; remove one")
        (top, bottom, height), (left, right, width) = (
            self._resolve_axis(axis, image_shape[2 + axis], (kernel_hw[axis] - 1) * self.dilations[axis] + 1)
            for axis in (0, 1)
        )
        require(
            height > 0 and width > 0,
            f"an input of {list(image_shape)} is too small for the {kernel_hw[0]}x{kernel_hw[1]} window",
        )
        rows, columns = image_shape[2:]
        padded = (top + rows + bottom) * (left + columns + right)
        require(
            padded <= max(_MAX_PADDED_PIXELS, _MAX_PADDING_RATIO * rows * columns),
            f"pads {[top, left, bottom, right]} are too large for an input of {list(image_shape)}",
        )
        kernel = (kernel_hw[0], kernel_hw[1])
        return Geometry(kernel, self.strides, self.dilations, (top, left, bottom, right), (height, width))

    def _resolve_axis(self, axis: int, size: int, span: int) -> tuple[int, int, int]:
        """Return the padding before and after one axis, and the output's length."""
        stride = self.strides[axis]
        before, after = self._resolve_pads(axis, same_total=max(0, span - 1 - (size - 1) % stride))
        return before, after, (before + size + after - span) // stride + 1

    def _resolve_pads(self, axis: int, same_total: int) -> Pair:
        """Return the padding before and after one axis, where `same_total` is the sum that SAME requires."""
        if not self.auto_pad.startswith("SAME"):
            return self.pads[axis], self.pads[axis + 2]
        before = same_total // 2 if self.auto_pad == "SAME_UPPER" else same_total - same_total // 2
        return before, same_total - before


@dataclass(frozen=True)
class Conv(Window):
    """Weights are [output channels, input channels / group, height, width]."""

    group: int = 1

    def infer_shapes(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None = None) -> TensorInfo:
        _require_weights(x, weights, bias, self.group)
        geometry = self.resolve_geometry(x.shape, weights.shape[2:])
        _require_channels(x, weights, bias, inputs=weights.shape[1] * self.group, outputs=weights.shape[0])
        return TensorInfo((x.shape[0], weights.shape[0], *geometry.output))

    def run_reference(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        geometry = self.resolve_geometry(x.shape, weights.shape[2:])
        patches = np.stack(_gather_taps(x, geometry, fill=0), axis=2)
        depth = weights[0].size
        y = weights.reshape(self.group, -1, depth) @ patches.reshape(len(x), self.group, depth, -1)
        return _add_bias(y.reshape(len(x), -1, *geometry.output), bias)


@dataclass(frozen=True)
class ConvTranspose(Window):
    """Weights are [input channels, output channels / group, height, width]. Pads crop the output."""

    group: int = 1
    output_padding: Pair = (0, 0)
    """Rows and columns added at the bottom and right."""

    def infer_shapes(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None = None) -> TensorInfo:
        _require_weights(x, weights, bias, self.group)
        _require_attribute("output_padding", self.output_padding, count=2, minimum=0)
        geometry = self.resolve_geometry(x.shape, weights.shape[2:])
        channels = weights.shape[1] * self.group
        _require_channels(x, weights, bias, inputs=weights.shape[0], outputs=channels)
        return TensorInfo((x.shape[0], channels, *geometry.output))

    def run_reference(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        geometry = self.resolve_geometry(x.shape, weights.shape[2:])
        top, left, bottom, right = geometry.pads
        height, width = geometry.output
        batch, depth = len(x), len(weights) // self.group
        products = weights.reshape(self.group, depth, -1).mT @ x.reshape(batch, self.group, depth, -1)
        products = products.reshape(batch, weights.shape[1] * self.group, -1, *x.shape[2:])
        y = np.zeros((*products.shape[:2], top + height + bottom, left + width + right), x.dtype)
        for tap, (rows, columns) in enumerate(_iterate_taps(geometry, x.shape[2:])):
            y[..., rows, columns] += products[:, :, tap]
        return _add_bias(y[..., top : top + height, left : left + width], bias)

    def _resolve_axis(self, axis: int, size: int, span: int) -> tuple[int, int, int]:
        stride = self.strides[axis]
        uncropped = (size - 1) * stride + span + self.output_padding[axis]
        before, after = self._resolve_pads(axis, same_total=uncropped - size * stride)
        require(min(before, after) >= 0, "auto_pad needs a kernel as large as the stride; use explicit pads")
        return before, after, uncropped - before - after


@dataclass(frozen=True)
class Pool(Window):
    kernel_shape: Pair
    ceil_mode: bool = False
    """Keeps a last, partial window, unless it would start after the image."""

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        if not (isinstance(self, MaxPool) and is_8bit(x)):
            require_float32(x)
        geometry = self.resolve_geometry(x.shape, self.kernel_shape)
        require(
            all(_count_taps_in_range(geometry, axis, 0, x.shape[2 + axis]).all() for axis in (0, 1)),
            f"with pads {list(geometry.pads)}, some windows contain only padding",
        )
        return TensorInfo((*x.shape[:2], *geometry.output), x.dtype)

    def _resolve_axis(self, axis: int, size: int, span: int) -> tuple[int, int, int]:
        before, after, length = super()._resolve_axis(axis, size, span)
        stride = self.strides[axis]
        if self.ceil_mode:
            length = math.ceil((before + size + after - span) / stride) + 1
            if (length - 1) * stride >= before + size:
                length -= 1
        return before, after, length


class MaxPool(Pool):
    def run_reference(self, x: Array) -> Array:
        geometry = self.resolve_geometry(x.shape, self.kernel_shape)
        return reduce(np.maximum, _gather_taps(x.astype(FLOAT), geometry, fill=-np.inf)).astype(x.dtype)


@dataclass(frozen=True)
class AveragePool(Pool):
    count_include_pad: bool = False

    def compute_divisors(self, image_shape: Shape) -> Array:
        """Return the number of pixels that each window averages, as float32 [height, width].

        The part of a window that extends beyond the padding never counts.
        """
        geometry = self.resolve_geometry(image_shape, self.kernel_shape)
        top, left, bottom, right = geometry.pads if self.count_include_pad else (0, 0, 0, 0)
        rows = _count_taps_in_range(geometry, 0, -top, image_shape[2] + bottom)
        columns = _count_taps_in_range(geometry, 1, -left, image_shape[3] + right)
        return np.outer(rows, columns).astype(FLOAT)

    def run_reference(self, x: Array) -> Array:
        geometry = self.resolve_geometry(x.shape, self.kernel_shape)
        return reduce(np.add, _gather_taps(x, geometry, fill=0)) / self.compute_divisors(x.shape)


def _require_attribute(name: str, values: Sequence[int], count: int, minimum: int) -> None:
    require(
        len(values) == count and all(minimum <= value <= MAX_WINDOW_ATTRIBUTE for value in values),
        f"{name} must be {count} numbers from {minimum} to {MAX_WINDOW_ATTRIBUTE}, not {list(values)}",
    )


def _require_weights(x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None, group: int) -> None:
    require_float32(x, weights, bias)
    shape = list(weights.shape)
    require(len(shape) == 4 and all(shape), f"only 2-D convolution is supported, not weights of {shape}")
    require(group > 0 and shape[0] % group == 0, f"weights of {shape} do not divide into {group} groups")


def _require_channels(
    x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None, inputs: int, outputs: int
) -> None:
    require(
        x.shape[1] == inputs,
        f"weights {list(weights.shape)} take {inputs} channels, but the input is {list(x.shape)}",
    )
    if bias:
        require_shape(bias, (outputs,), "bias")


def _add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias[:, None, None]


def _iterate_taps(geometry: Geometry, windows: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield, for each kernel position, the rows and columns of the padded input that it reads."""

    def get_slice(axis: int, position: int) -> slice:
        first = position * geometry.dilations[axis]
        stride = geometry.strides[axis]
        return slice(first, first + windows[axis] * stride, stride)

    for row, column in np.ndindex(geometry.kernel):
        yield get_slice(0, row), get_slice(1, column)


def _gather_taps(x: Array, geometry: Geometry, fill: float) -> list[Array]:
    """Return, for each kernel position, the input value at that position of every window (im2col)."""
    top, left, bottom, right = geometry.pads
    # With ceil_mode, the last window can extend beyond the padding.
    extent = (np.array(geometry.output) - 1) * geometry.strides + 1
    extent += (np.array(geometry.kernel) - 1) * geometry.dilations
    pad_bottom, pad_right = np.maximum(extent - (top, left) - x.shape[2:], (bottom, right))
    padded = np.pad(x, [(0, 0), (0, 0), (top, pad_bottom), (left, pad_right)], constant_values=fill)
    return [padded[..., rows, columns] for rows, columns in _iterate_taps(geometry, geometry.output)]


def _count_taps_in_range(geometry: Geometry, axis: int, start: int, stop: int) -> Array:
    """Count, for each window along `axis`, the kernel positions in the input range [start, stop)."""
    origins = np.arange(geometry.output[axis]) * geometry.strides[axis] - geometry.pads[axis]
    offsets = np.arange(geometry.kernel[axis]) * geometry.dilations[axis]
    return np.searchsorted(offsets, stop - origins) - np.searchsorted(offsets, start - origins)
