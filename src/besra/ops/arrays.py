"""Validation and conversion of users' arguments."""

import math
import operator
from typing import Any

import numpy as np

from besra.devices.dlpack import from_dlpack, is_on_cuda, is_packed
from besra.errors import Error
from besra.graph import FLOAT, Array, Shape
from besra.graph.operators.nms import MAX_CANDIDATES

DOUBLE = np.dtype(np.float64)


def as_array(value: Any, name: str) -> Array:
    """Convert `value` to a real-valued array, without a copy if possible."""
    if type(value) is np.ndarray and (value.dtype is FLOAT or value.dtype.kind in "fiub"):
        return value
    try:
        if is_on_cuda(value):
            array = from_dlpack(value)
        elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"{name} must be an array of numbers on the CPU or on CUDA: {error}") from None
    if array.dtype.kind not in "fiub":
        raise Error(f"{name} must be real numbers, not {array.dtype}")
    return array


def as_number(value: Any, name: str) -> float:
    """Accept infinity but not NaN, which as a threshold would silently pass nothing or everything."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise Error(f"{name} cannot be {value!r}; pass a number")
    return number


def as_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Error(f"{name} must be an integer, not {value!r}") from None


def as_boxes(value: Any, name: str, columns: int) -> Array:
    """Check the shape and the number of boxes, without copying them."""
    boxes = as_array(value, name)
    if boxes.ndim == 2 and boxes.shape[1] == columns:
        if len(boxes) > MAX_CANDIDATES:
            raise Error(f"{name} has over {MAX_CANDIDATES} boxes; drop those with low scores first")
        return boxes
    if boxes.shape == (0,):
        return boxes.reshape(0, columns)
    raise Error(f"{name} must have shape [N, {columns}], not {list(boxes.shape)}")


def as_pixel_coordinates(value: Any, name: str, columns: int) -> Array:
    """Return int64 [N, columns]. Fractions are rejected, since they may be normalized coordinates."""
    array = as_boxes(value, name, columns).astype(DOUBLE)
    is_valid = (abs(array) < 2**31) & (array == np.rint(array))
    if not is_valid.all():
        raise Error(f"{name} must be integer pixel coordinates under 2**31, not {array[~is_valid][0]}")
    return array.astype(np.int64)


def allocate_result(shape: Shape, dtype: np.dtype[Any], like: Any = None) -> Array:
    try:
        return np.empty(shape, dtype, like=like)
    except MemoryError:
        raise Error(f"there is not enough memory for a result of shape {list(shape)}") from None


def choose_float_dtype(boxes: Array) -> np.dtype[Any]:
    """Return float32 if that represents `boxes` exactly, and otherwise float64."""
    return FLOAT if boxes.dtype is FLOAT or boxes.dtype.char == "f" or boxes.itemsize < 4 else DOUBLE


def as_float32(value: Any, name: str) -> Array:
    """Return a contiguous, aligned float32 array, which kernels can read in place."""
    array = as_array(value, name)
    if array.dtype == FLOAT and is_packed(array):
        return array
    with np.errstate(over="ignore"):
        return array.astype(FLOAT, order="C")
