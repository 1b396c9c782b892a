"""Instance masks from prototypes: a mask is where a linear combination of the prototypes is positive.

A mask is computed only for the frame's pixels whose centers are inside its box, as tiles of 32 by 32 bits. A
tile is 32 words, one for each row. A mask's tiles are in column-major order, and follow the previous mask's.
"""

from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators.checks import require_float32, require_nchw
from besra.graph.operators.nms import COUNT_TENSOR, INT32

TILE_SIZE = 32
TILES_PER_PAGE = 2**17
"""16 MiB, for boxes that cover a 4K frame 16 times."""


def compute_mask_bounds(boxes: Array) -> Array:
    """Return the range of pixels whose centers are in each of `boxes`, which are clipped to the frame."""
    bounds = np.fmax(np.ceil(boxes - FLOAT.type(0.5)), 0).astype(np.int64)  # a NaN becomes 0
    return np.hstack([bounds[:, :2], np.maximum(bounds[:, 2:], bounds[:, :2])])


def count_tiles(bounds: Array) -> Array:
    """Return the number of columns and rows of tiles in each of `bounds`."""
    return (bounds[:, 2:] - bounds[:, :2] + (TILE_SIZE - 1)) // TILE_SIZE


@dataclass(frozen=True)
class DecodeMasks(Operator):
    """Outputs one page of tiles, from `first_tile` on, and their number.

    The prototypes span the network's input, and are sampled bilinearly, but never in its padding.
    On the CPU, the layers before them run only near the rows that the boxes cover.
    """

    input_size: tuple[int, int]
    page_size: int = TILES_PER_PAGE

    accepts_dynamic_axis = True
    output_count = 2

    def infer_shapes(
        self,
        boxes: TensorInfo,
        coefficients: TensorInfo,
        count: TensorInfo,
        prototypes: TensorInfo,
        transform: TensorInfo,
        first_tile: TensorInfo,
    ) -> tuple[TensorInfo, ...]:
        require_float32(boxes, coefficients, prototypes)
        require_nchw(prototypes.shape)
        require(
            prototypes.size and prototypes.shape[:2] == (1, coefficients.shape[1]),
            f"prototypes of {list(prototypes.shape)} do not match {coefficients.shape[1]} mask coefficients",
        )
        return TensorInfo((self.page_size, TILE_SIZE), INT32, dynamic_axis=0), COUNT_TENSOR

    def run_reference(
        self,
        boxes: Array,
        coefficients: Array,
        count: Array,
        prototypes: Array,
        transform: Array,
        first_tile: Array,
    ) -> tuple[Array, ...]:
        bounds, words = compute_mask_bounds(boxes[: count.item()]), [np.empty(0, INT32)]
        for box, weights in zip(bounds, coefficients, strict=False):
            columns, rows = (
                self.build_resize_matrix(
                    np.arange(*box[axis::2]), axis, prototypes.shape[3 - axis], transform
                )
                for axis in (0, 1)
            )
            mask = rows @ np.tensordot(weights, prototypes[0], 1) @ columns.T > 0
            padded = np.pad(mask, [(0, -length % TILE_SIZE) for length in mask.shape])
            words.append(np.packbits(padded, axis=1, bitorder="little").view(INT32).T.ravel())
        tiles = np.concatenate(words).reshape(-1, TILE_SIZE)[first_tile.item() :][: self.page_size]
        return tiles, np.array([len(tiles)], INT32)

    def build_resize_matrix(self, pixels: Array, axis: int, length: int, transform: Array) -> Array:
        """Return the weight of each of the `length` prototype cells in `pixels` of the frame's `axis`."""
        (origin, scale, size), stride = transform[axis::2], self.input_size[axis] / length
        centers = np.minimum(np.maximum((pixels + 0.5) / scale, stride / 2), size / scale - stride / 2)
        positions = ((origin + centers) / stride - 0.5).clip(0, length - 1)
        return np.maximum(0, 1 - abs(positions[:, None] - np.arange(length))).astype(FLOAT)
