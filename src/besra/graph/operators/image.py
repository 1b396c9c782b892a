"""Fused preprocessing from a frame to the network input, driven by the tables of `graph.sampling`."""

from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators.checks import require_shape
from besra.graph.operators.windows import Pads
from besra.graph.sampling import LUMA, LUMA_BITS, PADDING_WEIGHT, WEIGHT_BITS


@dataclass(frozen=True)
class ImageInput(Operator):
    """Resizes, letterboxes, reorders channels and applies x * scale + shift. The output is [1, C, H, W].

    With a single scale, the output is grayscale.
    """

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    fill: int = 0
    margin: Pads = (0, 0, 0, 0)
    """Zero padding around the output, so that the first convolution needs no pads."""
    letterbox: bool = False
    """Whether to expect rows of letterbox padding, which later layers can skip."""

    def infer_shapes(
        self, frame: TensorInfo, rows: TensorInfo, columns: TensorInfo, pixel: TensorInfo
    ) -> TensorInfo:
        require(len(self.scale) == len(self.shift) in (1, 3), "scale and shift must both have 1 or 3 values")
        require_shape(pixel, (6,), "pixel")
        top, left, bottom, right = self.margin
        return TensorInfo((1, len(self.scale), top + rows.shape[1] + bottom, left + columns.shape[1] + right))

    def run_reference(self, frame: Array, rows: Array, columns: Array, pixel: Array) -> Array:
        left_offsets = pixel[2:5, None, None] + columns[0]

        def interpolate_x(row_offsets: Array) -> Array:
            offsets = left_offsets + row_offsets[:, None]
            left, right = (frame.take(offsets + step, mode="clip").astype(np.int64) for step in (0, pixel[1]))
            return left * columns[1] + right * columns[2]

        (upper, lower), (upper_weight, lower_weight) = map(interpolate_x, rows[:2]), rows[2:, :, None]
        if fraction_bits := pixel[5]:
            total = upper * upper_weight + lower * lower_weight
            blend = ((total >> 2 * WEIGHT_BITS - fraction_bits - 1) + 1) >> 1
        else:
            blend = (((upper >> 4) * upper_weight >> 16) + ((lower >> 4) * lower_weight >> 16) + 2) >> 2
        is_padding = (lower_weight == PADDING_WEIGHT) | (columns[2] == PADDING_WEIGHT)
        image = np.where(is_padding, self.fill << fraction_bits, blend)
        if len(self.scale) == 1:
            image = np.tensordot(LUMA, image, 1)[None] + 2 ** (LUMA_BITS - 1) >> LUMA_BITS
        scale, shift = np.array([self.scale, self.shift], FLOAT)[..., None, None]
        top, left, bottom, right = self.margin
        normalized = (image / 2**fraction_bits).astype(FLOAT) * scale + shift
        return np.pad(normalized, [(0, 0), (top, bottom), (left, right)])[None]
