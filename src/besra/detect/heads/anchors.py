"""Anchors in the format of `DecodeBoxes`: rows of center, step and size, each as (x, y)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from besra.detect.recipe import Size
from besra.graph import FLOAT, Array
from besra.graph.operators.heads import ANCHOR_WIDTH


def create_identity_anchors(count: int, unit: Size = (1, 1)) -> Array:
    """Return anchors for boxes that are already decoded, in units of `unit` pixels."""
    return np.tile(np.array([0, 0, *unit, *unit], FLOAT), (count, 1))


def create_grid_anchors(grid: Size, stride: Array, offset: float, steps: Array, sizes: Array) -> Array:
    """Return anchors ordered by row, column and size. `offset` is that of their centers, in cells."""
    cells = np.stack(np.meshgrid(*map(np.arange, grid)), axis=-1).reshape(-1, 1, 2)
    anchors = np.dstack(np.broadcast_arrays((cells + offset) * stride, steps, sizes))
    return anchors.reshape(-1, ANCHOR_WIDTH).astype(FLOAT)


@dataclass(frozen=True)
class AnchorGenerator:
    """Derives anchors from the sizes of a head's feature maps."""

    strides: tuple[int, ...] = (8, 16, 32)
    """The defaults, for feature maps that cannot be traced."""
    offset: float = 0.5
    sizes: Sequence[Sequence[Size]] = ()
    """The anchor sizes of each level. By default, a cell has one anchor of the cell's size."""
    lengths: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Instead of `sizes`, the side of each square anchor by stride. A level of another stride has none."""
    clips_sizes: bool = False
    """Whether an anchor is at most as large as the input."""
    spans_input: bool = False
    """Whether cells divide the input evenly, rather than being a power of two wide."""
    spanned_sizes: Sequence[Size] | None = None
    """If set, `spans_input` holds only for these input sizes and the declared one. See `adapt_to_size`."""
    step: float | None = None
    """In cells. By default, an anchor's step is its size."""

    def get_default_grids(self, size: Size) -> list[Size]:
        return [(math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in self.strides]

    def adapt_to_size(self, size: Size, declared_size: Size | None) -> "AnchorGenerator":
        """Return the generator for running the model at `size`.

        With symmetric padding, features are one stride apart at any size. Anchors that divide the input
        evenly drift from them by up to one stride, which a model corrects only at its training size.
        """
        is_unchanged = self.spanned_sizes is None or size in (declared_size, *self.spanned_sizes)
        return self if is_unchanged else replace(self, spans_input=False)

    def generate_anchors(self, grids: Sequence[Size], size: Size) -> Array:
        levels, is_default = [], list(grids) == self.get_default_grids(size)
        for index, grid in enumerate(grids):
            spacing = np.divide(size, grid)
            stride = np.full(2, self.strides[index]) if is_default else 2 ** np.rint(np.log2(spacing))
            spacing = spacing if self.spans_input else stride
            if self.lengths:
                sizes = np.outer(self.lengths.get(stride.max(), ()), (1, 1))
            else:
                sizes = np.array(self.sizes[index % len(self.sizes)]) if self.sizes else spacing
            sizes = np.minimum(sizes, size) if self.clips_sizes else sizes
            steps = spacing * self.step if self.step else sizes
            levels.append(create_grid_anchors(grid, spacing, self.offset, steps, sizes))
        return np.vstack(levels)
