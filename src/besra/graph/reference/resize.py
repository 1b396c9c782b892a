"""The coordinate transformations of ONNX's Resize, for the operator and for the frame sampling tables."""

from typing import NamedTuple

import numpy as np

from besra.graph.operator import FLOAT, Array

_HALF_PLUS_EPSILON = np.float64(0.5 + 1e-6)
"""A scale such as 1.2 is inexact, so a coordinate can be slightly below an exact tie."""


class Taps(NamedTuple):
    """Along one axis, `y[i] = x[low[i]] * (1 - weight[i]) + x[high[i]] * weight[i]`."""

    low: Array
    high: Array
    weight: Array


def compute_axis_taps(
    size: int, length: int, scale: np.float32, mode: str, coordinate_mode: str, nearest_mode: str = "floor"
) -> Taps:
    """Return the taps that resize an axis of `size` elements to `length`. All indices are in bounds."""
    coordinates = np.clip(_compute_coordinates(size, length, scale, coordinate_mode), 0, size - 1)
    if mode == "nearest":
        nearest = _round_coordinates(coordinates, scale, nearest_mode).astype(np.int64)
        return Taps(nearest, nearest, np.zeros(length, FLOAT))
    low = coordinates.astype(np.int64)
    return Taps(low, np.minimum(low + 1, size - 1), (coordinates - low).astype(FLOAT))


def compute_cubic_taps(
    size: int, length: int, scale: np.float32, coordinate_mode: str, a: float, exclude_outside: bool
) -> tuple[Array, Array]:
    """Return the [length, 4] indices and weights of Keys' cubic convolution with the coefficient `a`."""
    coordinates = _compute_coordinates(size, length, scale, coordinate_mode).astype(np.float64)[:, None]
    indices = np.floor(coordinates).astype(np.int64) + np.arange(-1, 3)
    d = abs(indices - coordinates)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    if exclude_outside:
        weights *= (indices >= 0) & (indices < size)
        weights /= weights.sum(1, keepdims=True)
    return indices.clip(0, size - 1), weights.astype(FLOAT)


def _compute_coordinates(size: int, length: int, scale: np.float32, coordinate_mode: str) -> Array:
    """Return each output's input coordinate, in float32 so that ties round as in other runtimes."""
    index = np.arange(length, dtype=FLOAT)
    match coordinate_mode:
        case _ if scale == 1:
            return index
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (size - 1) / max(length - 1, 1)
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "pytorch_half_pixel" if length == 1:
            return index
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - length / (scale * size))
            return (offset + (index + 0.5) / np.float64(scale) - 0.5).astype(FLOAT)
        case _:
            return (index + 0.5) / scale - 0.5


def _round_coordinates(coordinates: Array, scale: np.float32, nearest_mode: str) -> Array:
    match nearest_mode:
        case "round_prefer_floor":
            return np.ceil(coordinates - _HALF_PLUS_EPSILON)
        case "round_prefer_ceil":
            return np.floor(coordinates + _HALF_PLUS_EPSILON)
        case "opset_10":
            return np.ceil(coordinates) if scale < 1 else np.floor(coordinates)
        case "ceil":
            return np.ceil(coordinates)
        case _:
            return np.floor(coordinates)
