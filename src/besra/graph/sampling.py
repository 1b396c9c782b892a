"""The sampling tables with which `ImageInput` reads a frame of any size and memory layout.

The operator is independent of the frame. `build_input_tables` computes, once per frame size, the source
byte offsets and weights of each input row and column. So a new size needs new tables, but no new plan.
The default arithmetic is bit-identical to OpenCV's INTER_LINEAR on 8-bit images.
"""

from typing import NamedTuple

import numpy as np

from besra.graph.operator import FLOAT, Array
from besra.graph.reference.resize import compute_axis_taps

WEIGHT_BITS = 11
"""The number of fractional bits of the fixed-point interpolation weights."""
PADDING_WEIGHT = -1
"""The sentinel weight of a row or column outside the image, which is set to the fill value."""
FETCH_BYTES = 8
"""Two adjacent pixels may be loaded as one 64-bit word, so a frame's row must have this many bytes."""
LUMA, LUMA_BITS = (9798, 19235, 3735), 15
"""The fixed-point weights of red, green and blue in grayscale: ITU-R BT.601, rounded as in OpenCV."""


INTERPOLATIONS = {
    "linear": ("linear", "half_pixel"),
    "linear-half-pixel": ("linear", "half_pixel"),
    "linear-asymmetric": ("linear", "asymmetric"),
    "linear-align-corners": ("linear", "align_corners"),
    "nearest-half-pixel": ("nearest", "half_pixel", "round_prefer_ceil"),
    "nearest-asymmetric": ("nearest", "asymmetric", "floor"),
    "nearest-align-corners": ("nearest", "align_corners", "round_prefer_ceil"),
}
"""The attributes of the equivalent `Resize`. "linear" is OpenCV's mode, and the others are TensorFlow's."""
FRACTION_BITS = 8
"""TensorFlow resizes in floats, so its modes keep this many fractional bits. OpenCV rounds to bytes."""


class FrameLayout(NamedTuple):
    """The memory layout of a frame."""

    size: tuple[int, int]
    """(width, height)"""
    strides: tuple[int, int]
    """The pixel stride and the row stride, in bytes."""
    channel_offsets: tuple[int, ...]
    """The byte offset within a pixel of each of the three selected channels."""

    def to_contiguous(self) -> "FrameLayout":
        """Return the layout of a contiguous copy."""
        pixel_stride = 3 if any(self.channel_offsets) else 1
        return self._replace(strides=(pixel_stride, pixel_stride * self.size[0]))


class SamplingTables(NamedTuple):
    rows: Array
    """int64 [4, height]: the offsets of the upper and the lower row, and their weights."""
    columns: Array
    """int32 [3, width]: the offset of the left pixel, and the weights of it and the next."""
    pixel: Array
    """int64 [5]: the offset of the frame's end, the pixel stride, and the offset of each channel.

    For `ImageInput` a sixth value follows: the number of fractional bits in a resized pixel.
    """


class FixedPointTaps(NamedTuple):
    """Along one axis: the index of the first of two adjacent pixels, and the fixed-point weights of both."""

    first: Array
    weights: Array

    @classmethod
    def from_fraction(cls, first: Array, fraction: Array) -> "FixedPointTaps":
        return cls(first, np.rint(np.stack([1 - fraction, fraction]) * 2**WEIGHT_BITS).astype(np.int64))


class ResizeAxis(NamedTuple):
    """One axis of a resize: the image is scaled by `scale`, and `length` pixels are taken from `start`."""

    scale: float
    start: int
    length: int

    def compute_neighbors(self, last: int | None) -> tuple[Array, Array]:
        """Return each output's first source pixel and the second one's weight, clamped to `last` if set."""
        coordinates = ((np.arange(self.length) + (self.start + 0.5)) * (1 / self.scale) - 0.5).astype(FLOAT)
        coordinates = coordinates if last is None else coordinates.clip(0, last)
        return np.floor(coordinates).astype(np.int64), coordinates - np.floor(coordinates)


class ImageRect(NamedTuple):
    """The rectangle of the network input that the resized image covers."""

    left: int
    top: int
    width: int
    height: int


def build_tables(layout: FrameLayout, x_taps: FixedPointTaps, y_taps: FixedPointTaps) -> SamplingTables:
    (width, height), (pixel_stride, row_stride), channel_offsets = layout
    lower = y_taps.first + (y_taps.weights[1] != 0)  # a row of weight 0 need not be fetched from memory
    rows = np.vstack([np.clip([y_taps.first, lower], 0, height - 1) * row_stride, y_taps.weights])
    columns = np.vstack([x_taps.first * pixel_stride, x_taps.weights], dtype=np.int32)
    end = max(0, (height - 1) * row_stride) + (width - 1) * pixel_stride + max(channel_offsets) + 1
    return SamplingTables(rows, columns, np.array([end, pixel_stride, *channel_offsets], np.int64))


def build_input_tables(
    layout: FrameLayout, input_size: tuple[int, int], placement: ImageRect, interpolation: str = "linear"
) -> SamplingTables:
    """Build the tables that resize a frame into `placement` in a network input of (width, height)."""

    def compute_taps(axis: int) -> FixedPointTaps:
        size, before, length = layout.size[axis], placement[axis], placement[2 + axis]
        if interpolation == "linear":
            # OpenCV blends two rows even beyond the border, which affects the rounding.
            last = None if axis else size - 1
            first, fraction = ResizeAxis(length / size, 0, length).compute_neighbors(last)
        else:
            scale = np.float32(length) / np.float32(size)
            first, _, fraction = compute_axis_taps(size, length, scale, *INTERPOLATIONS[interpolation])
        padding = before, input_size[axis] - before - length
        weights = FixedPointTaps.from_fraction(first, fraction).weights
        weights = np.pad(weights, [(0, 0), padding], constant_values=PADDING_WEIGHT)
        return FixedPointTaps(np.pad(first, padding, "edge"), weights)

    rows, columns, pixel = build_tables(layout, compute_taps(0), compute_taps(1))
    return SamplingTables(rows, columns, np.append(pixel, 0 if interpolation == "linear" else FRACTION_BITS))
