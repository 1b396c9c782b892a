"""Validation and normalization of the arrays that a caller passes to a network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from besra.devices.dlpack import from_dlpack, is_on_cuda
from besra.errors import Error, require
from besra.graph import FLOAT, Array, InputSpec, Shape

SCALE_SUFFIX, SHIFT_SUFFIX = "\0scale", "\0shift"
"""Appended to an input's name, they name the plan inputs that normalize it."""
_FLOAT_INPUT_DTYPES = (FLOAT, np.dtype(np.float16), np.dtype(np.uint8))


class InputSignature(NamedTuple):
    """The properties of one input that a plan is specialized for."""

    name: str
    shape: Shape
    dtype: str
    is_normalized: bool


def validate_input(name: str, data: ArrayLike, spec: InputSpec) -> Array:
    """Return `data` as an array whose dtype and rank match `spec`."""
    try:
        array = from_dlpack(data) if is_on_cuda(data) else np.asarray(data)
    except ValueError:
        raise Error(f"input {name!r} is a ragged sequence; pass one array") from None
    except (TypeError, BufferError) as error:
        raise Error(f"input {name!r} must be an array on the CPU or on CUDA: {error}") from None
    allowed = _FLOAT_INPUT_DTYPES if spec.dtype == FLOAT else (spec.dtype,)
    if array.dtype not in allowed:
        choices = " or ".join(map(str, allowed))
        raise Error(f"input {name!r} is {array.dtype}, but must be {choices}; use .astype(np.{spec.dtype})")
    require(array.size, f"input {name!r} is empty, with shape {list(array.shape)}; pass a non-empty array")
    if spec.shape is not None and array.ndim != len(spec.shape):
        expected = format_shape(spec.shape)
        raise Error(f"input {name!r} has shape {list(array.shape)}, but the model takes {expected}")
    return array


def compute_normalization(shape: Shape, mean: Any, scale: Any) -> dict[str, Array]:
    """Return the operands of `x * scale + shift` by suffix, or none if that is the identity."""
    try:
        with np.errstate(over="ignore"):
            means, factor = np.array(mean, FLOAT).ravel(), np.array(scale, FLOAT).reshape(())
        if factor == 1 and not means.any():  # the common case
            return {}
        np.asarray_chkfinite(np.append(means, factor))
    except (TypeError, ValueError, OverflowError):
        raise Error(f"mean must be finite numbers and scale one number, not {mean!r} and {scale!r}") from None
    channels = shape[1] if len(shape) > 1 else 1
    is_valid = len(means) in (1, channels) or (max(len(means), channels) <= 4 and not means[channels:].any())
    require(is_valid, f"the array has {channels} channels, but the mean has {len(means)} values")
    means = means if len(means) == 1 else np.pad(means, (0, 4))[:channels]
    shift = np.broadcast_to(-means * factor, channels).reshape(get_channel_shape(shape))
    return {SCALE_SUFFIX: factor, SHIFT_SUFFIX: shift}


def get_channel_shape(shape: Shape) -> Shape:
    return shape[1:2] + (1,) * (len(shape) - 2)


def format_shape(declared: Sequence[int | None]) -> str:
    return str([length or "any" for length in declared])
