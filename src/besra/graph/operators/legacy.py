"""Composite operators that only old or unusual model files need. Their expansions depend on shapes."""

from dataclasses import dataclass, replace

import numpy as np

from besra.errors import require
from besra.graph.graph import Adder, Pin
from besra.graph.operator import Composite
from besra.graph.operators.checks import get_int_list, normalize_axis, require_nchw
from besra.graph.operators.composites import add_reshape
from besra.graph.operators.elementwise import Add, Div, Mul, Sqrt, Sub
from besra.graph.operators.movement import Slice, Tile
from besra.graph.operators.reductions import ReduceMean
from besra.graph.operators.windows import ConvTranspose


@dataclass(frozen=True)
class AlignAxes(Composite):
    """Appends unit axes to `operand`, so that it broadcasts against the axes of `x` that start at `axis`."""

    axis: int

    def expand(self, add: Adder, operand: Pin, x: Pin) -> Pin:
        if operand.tensor.size == 1:
            return add_reshape(add, operand, ())
        trailing_count = len(x.shape) - normalize_axis(self.axis, len(x.shape)) - len(operand.shape)
        message = f"shape {list(operand.shape)} does not fit {list(x.shape)} from axis {self.axis}"
        require(trailing_count >= 0, message)
        return add_reshape(add, operand, operand.shape + (1,) * trailing_count)


class TileAxis(Composite):
    """Repeats `x` along one axis."""

    def expand(self, add: Adder, x: Pin, tiles: Pin, axis: Pin) -> Pin:
        values = [*get_int_list(tiles.tensor, "tiles"), *get_int_list(axis.tensor, "axis")]
        require(len(values) == 2, f"tiles and axis must be one number each, not {values}")
        is_tiled = np.arange(len(x.shape)) == normalize_axis(values[1], len(x.shape))
        return add(Tile(), x, np.where(is_tiled, values[0], 1))


@dataclass(frozen=True)
class SizedConvTranspose(Composite):
    """A transposed convolution whose pads follow from the output's (height, width)."""

    conv: ConvTranspose
    size: tuple[int, ...]

    def expand(self, add: Adder, x: Pin, weights: Pin, bias: Pin | None = None) -> Pin:
        unpadded = replace(self.conv, pads=(0, 0, 0, 0), auto_pad="NOTSET")
        excess = np.subtract(unpadded.infer_shapes(x.tensor, weights.tensor).shape[2:], self.size)
        total = excess.clip(0)
        before = total // 2 if self.conv.auto_pad == "SAME_UPPER" else total - total // 2
        pads = (*before.tolist(), *(total - before).tolist())
        output_padding = tuple((total - excess + self.conv.output_padding).tolist())
        return add(replace(unpadded, pads=pads, output_padding=output_padding), x, weights, bias)


@dataclass(frozen=True)
class CenterCrop(Composite):
    size: tuple[int, int]
    """(height, width)"""

    def expand(self, add: Adder, x: Pin) -> Pin:
        require_nchw(x.shape)
        margins = np.subtract(x.shape[2:], self.size)
        require(margins.min() >= 0, f"cannot crop {list(self.size)} from an input of {list(x.shape)}")
        return add(Slice(), x, margins // 2, margins // 2 + self.size, np.array([2, 3]))


@dataclass(frozen=True)
class BatchStandardization(Composite):
    """Normalizes each channel with the mean and variance of the batch, as batch norm does in training."""

    epsilon: float

    def expand(self, add: Adder, x: Pin) -> Pin:
        mean = ReduceMean((0, *range(2, len(x.shape))))
        centered = add(Sub(), x, add(mean, x))
        variance = add(mean, add(Mul(), centered, centered))
        return add(Div(), centered, add(Sqrt(), add(Add(), variance, np.float32(self.epsilon))))
