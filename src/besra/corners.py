"""The corners of rotated boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_corners(rotated: NDArray[Any]) -> NDArray[Any]:
    """Return [..., corner, (x, y)], clockwise from the unrotated box's top left corner.

    A row of `rotated` is the center, width and height, and the cosine and sine of a counterclockwise angle.
    """
    x, y, width, height, cos, sin = np.moveaxis(rotated[..., None], -2, 0)
    signs = np.asarray([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]], like=rotated)
    dx, dy = width * signs[0], height * signs[1]
    return np.stack([x + dx * cos + dy * sin, y - dx * sin + dy * cos], axis=-1)


def compute_xywhr_corners(xywhr: NDArray[Any]) -> NDArray[Any]:
    """Return `compute_corners` for [N, 5], whose last column is a clockwise angle in radians."""
    angles = xywhr[:, 4:]
    return compute_corners(np.hstack([xywhr[:, :4], np.cos(angles), -np.sin(angles)]))
