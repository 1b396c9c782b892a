"""Resizing and padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import require
from besra.graph.graph import Pin
from besra.graph.operator import FLOAT, Array, Composite, Operator, Shape, TensorInfo
from besra.graph.operators import checks
from besra.graph.operators.elementwise import Mul
from besra.graph.operators.movement import Gather
from besra.graph.operators.reductions import ReduceSum
from besra.graph.reference.resize import Taps, compute_axis_taps, compute_cubic_taps

RESIZE_MODES = ("nearest", "linear")
COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
)
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "opset_10")
PAD_MODES = ("constant", "reflect", "edge", "wrap")
_MAX_CUBIC_LENGTH = 2**18  # computing the taps takes about 200 bytes for each output row and column


@dataclass(frozen=True)
class Resize(Operator):
    """Resizes height and width. `scales` or `sizes` lists all four axes, or only those two.

    >>> rows, columns = Resize("linear").compute_taps((1, 1, 2, 2), None, np.array([2, 4]))
    >>> columns.low.tolist(), columns.high.tolist(), columns.weight.tolist()
    ([0, 0, 0, 1], [1, 1, 1, 1], [0.0, 0.25, 0.75, 0.0])
    """

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    """One of ONNX's modes, or "opset_10": floor when upsampling and ceil when downsampling."""

    def infer_shapes(
        self, x: TensorInfo, scales: TensorInfo | None = None, sizes: TensorInfo | None = None
    ) -> TensorInfo:
        checks.require_float32(None if self.mode == "nearest" and checks.is_8bit(x) else x, scales)
        checks.require_nchw(x.shape)
        checks.require_choice("mode", self.mode, RESIZE_MODES)
        checks.require_choice("coordinate mode", self.coordinate_transformation_mode, COORDINATE_MODES)
        checks.require_choice("nearest_mode", self.nearest_mode, NEAREST_MODES)
        lengths, _ = _resolve_output_size(
            x.shape,
            checks.get_constant(scales, "scales") if scales else None,
            checks.get_constant_ints(sizes, "sizes") if sizes else None,
        )
        checks.require_nchw(shape := (*x.shape[:2], *lengths))  # which bounds the size of the taps
        return TensorInfo(shape, x.dtype)

    def compute_taps(self, x_shape: Shape, scales: Array | None, sizes: Array | None) -> tuple[Taps, Taps]:
        """Return the interpolation taps of the output rows and of the output columns."""
        lengths, factors = _resolve_output_size(x_shape, scales, sizes)
        modes = self.mode, self.coordinate_transformation_mode, self.nearest_mode
        rows, columns = (compute_axis_taps(x_shape[2 + i], lengths[i], factors[i], *modes) for i in (0, 1))
        return rows, columns

    def run_reference(self, x: Array, scales: Array | None = None, sizes: Array | None = None) -> Array:
        rows, columns = self.compute_taps(x.shape, scales, sizes)
        if self.mode == "nearest":
            return x[..., rows.low[:, None], columns.low]
        return _interpolate_last_axis(_interpolate_last_axis(x, columns).mT, rows).mT


@dataclass(frozen=True)
class CubicResize(Composite):
    """ONNX's Resize in cubic mode, as a weighted sum of four gathered columns, and then of four rows."""

    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False

    def expand(self, add: Any, x: Pin, scales: Pin | None = None, sizes: Pin | None = None) -> Pin:
        mode = self.coordinate_transformation_mode
        Resize("linear", mode).infer_shapes(x.tensor, scales and scales.tensor, sizes and sizes.tensor)
        lengths, factors = _resolve_output_size(x.shape, scales and scales.value, sizes and sizes.value)
        problem = f"a cubic resize to {list(lengths)} is too large"
        require(
            max(lengths) <= _MAX_CUBIC_LENGTH, f"{problem}; the maximum for each axis is {_MAX_CUBIC_LENGTH}"
        )
        for axis in (3, 2):
            geometry = x.shape[axis], lengths[axis - 2], factors[axis - 2], mode
            indices, weights = compute_cubic_taps(*geometry, self.cubic_coeff_a, self.exclude_outside)
            products = add(Mul(), add(Gather(axis), x, indices), weights if axis == 3 else weights[..., None])
            x = add(ReduceSum((axis + 1,), keepdims=False), products)
        return x


def _resolve_output_size(x_shape: Shape, scales: Array | None, sizes: Array | None) -> tuple[Shape, Array]:
    """Return the output's (height, width), and the scale of each."""
    operands = [values for values in (scales, sizes) if values is not None]
    require(len(operands) == 1, "exactly one of scales and sizes is required")
    (values,) = operands
    subject = f"{'scales' if sizes is None else 'sizes'} {values.tolist()}"
    require(values.shape in [(2,), (4,)], f"{subject} must be one number for each axis")
    source = np.array(x_shape[-len(values) :], FLOAT)
    factors = values if sizes is None else values.astype(FLOAT) / source
    lengths = np.floor(source * factors) if sizes is None else values
    require(np.all(factors[:-2] == 1), f"{subject} resize the batch or channels of {list(x_shape)}")
    require(np.all(np.isfinite(lengths) & (lengths >= 1)), f"{subject} are invalid for input {list(x_shape)}")
    return checks.validate_shape(map(int, lengths[-2:])), factors[-2:]


def _interpolate_last_axis(x: Array, taps: Taps) -> Array:
    return x[..., taps.low] * (1 - taps.weight) + x[..., taps.high] * taps.weight


@dataclass(frozen=True)
class Pad(Operator):
    """`pads` lists the padding before each axis, then the padding after each. A negative value crops."""

    mode: str = "constant"

    def get_pad_widths(self, rank: int, pads: Array, axes: Array | None = None) -> list[tuple[int, int]]:
        """Return the (before, after) padding of every axis."""
        padded = range(rank) if axes is None else checks.normalize_axes(checks.to_ints(axes), rank)
        values, count = checks.to_ints(pads), len(padded)
        require(len(values) == 2 * count, f"pads {values} must be two numbers for each of {count} axes")
        widths = {axis: (values[index], values[count + index]) for index, axis in enumerate(padded)}
        return [widths.get(axis, (0, 0)) for axis in range(rank)]

    def infer_shapes(
        self, x: TensorInfo, pads: TensorInfo, value: TensorInfo | None = None, axes: TensorInfo | None = None
    ) -> TensorInfo:
        checks.require_choice("mode", self.mode, PAD_MODES)
        require(x.shape, "cannot pad a scalar")
        if value:
            checks.require_same_dtype(x, value)
            fill = checks.get_constant(value, "value")
            require(fill.size == 1, f"the fill must be one value, not {fill.size}")
        constant_axes = checks.get_constant_ints(axes, "axes") if axes else None
        widths = self.get_pad_widths(len(x.shape), checks.get_constant_ints(pads, "pads"), constant_axes)
        # Every mode but "constant" needs an element to copy.
        min_length = 0 if self.mode == "constant" else 1
        shape = []
        for size, (before, after) in zip(x.shape, widths, strict=True):
            cropped = size + min(before, 0) + min(after, 0)
            require(cropped >= min_length, f"pads {widths} crop too many elements of {list(x.shape)}")
            shape.append(before + size + after)
        return TensorInfo(checks.validate_shape(shape), x.dtype)

    def run_reference(
        self, x: Array, pads: Array, value: Array | None = None, axes: Array | None = None
    ) -> Array:
        widths = np.array(self.get_pad_widths(x.ndim, pads, axes))
        crops = np.maximum(-widths, 0)
        cropped = x[tuple(map(slice, crops[:, 0], x.shape - crops[:, 1]))]
        options = {"constant_values": value.item()} if value is not None and self.mode == "constant" else {}
        return np.pad(cropped, np.maximum(widths, 0), self.mode, **options)  # type: ignore[call-overload]
