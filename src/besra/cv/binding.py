"""Conversions of arguments and results that follow OpenCV's Python binding."""

import inspect
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from itertools import chain, repeat
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from besra.errors import Error, require
from besra.graph import Array
from besra.media.frames import MAX_IMAGE_DIMENSION
from besra.ops.arrays import as_array
from besra.support.validation import is_nonstring_iterable

ArrayResult: TypeAlias = Array | tuple[()]
Size: TypeAlias = tuple[int, int]
Overload: TypeAlias = Mapping[str, Callable[[Any], bool]]
"""A predicate for each parameter, which receives None for an omitted argument."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def apply_defaults(function: _Function) -> _Function:
    """Decorate `function` to treat a None argument as omitted, as the binding does."""
    parameters = inspect.signature(function).parameters
    defaults = {name: None if x.default is x.empty else x.default for name, x in parameters.items()}

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        positional_defaults = [*defaults.values(), *args]  # the call itself rejects extra arguments
        return function(
            *[default if x is None else x for x, default in zip(args, positional_defaults, strict=False)],
            **{name: defaults.get(name) if x is None else x for name, x in kwargs.items()},
        )

    return cast(_Function, wrapper)


def to_result(values: Any, dtype: Any) -> ArrayResult:
    """Return `values` as an array, or an empty tuple if there are none."""
    return np.asarray(values, dtype) if len(values) else ()


def to_mat(array: Array, is_row: bool = False) -> Array:
    """Return `array` with the two axes that a cv::Mat has at least. A vector is a column by default."""
    return array if array.ndim > 1 else array.reshape((1, -1) if is_row else (-1, 1))


def store_result(result: Array, destination: Any) -> Array:
    """Return `destination` filled with `result` if it has the same shape and type, or else `result`."""
    is_writable = isinstance(destination, np.ndarray) and destination.flags.writeable
    if not is_writable or (destination.shape, destination.dtype) != (result.shape, result.dtype):
        return result
    destination[...] = result
    return destination


def store_results(results: Sequence[Array], destinations: Any) -> tuple[Array, ...]:
    """Apply `store_result` to an output argument that is a list of arrays."""
    arrays = destinations if isinstance(destinations, list | tuple) else ()
    return tuple(map(store_result, results, chain(arrays, repeat(None))))


def bind_overload(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], *overloads: Overload
) -> dict[str, Any]:
    """Return the arguments by name, for the first overload that accepts them."""
    for parameters in overloads:
        arguments = dict(zip(parameters, args, strict=False), **kwargs)
        is_bound = len(arguments) == len(args) + len(kwargs) and arguments.keys() <= parameters.keys()
        if is_bound and all(accepts(arguments.get(key)) for key, accepts in parameters.items()):
            return arguments
    signatures = " or ".join(f"({', '.join(parameters)})" for parameters in overloads)
    values = [*map(reprlib.repr, args), *(f"{key}={reprlib.repr(x)}" for key, x in kwargs.items())]
    raise Error(f"{name} takes {signatures}, not ({', '.join(values)})")


def fit_blobs(blobs: Sequence[Array], shapes: Sequence[Sequence[int | None]]) -> list[Array]:
    """Return `blobs` in `shapes`, from which only unit axes may differ. An omitted bias becomes zeros."""
    expected = [[-1 if length is None else length for length in shape] for shape in shapes]
    omitted = [np.zeros(np.abs(expected[1]), np.float32)] if (len(blobs), len(shapes)) == (1, 2) else []
    with suppress(ValueError):
        fitted = [blob.reshape(shape) for blob, shape in zip([*blobs, *omitted], expected, strict=True)]
        if all(a.squeeze().shape == b.squeeze().shape for a, b in zip(blobs, fitted, strict=False)):
            return fitted
    raise Error(f"expected blobs of shapes {expected}, not {[list(blob.shape) for blob in blobs]}")


def as_scalar(value: Any, name: str) -> tuple[float, ...]:
    """Return a cv::Scalar: four numbers, padded with zeros, so a single number applies only to channel 0."""
    if value is None:
        return 0.0, 0.0, 0.0, 0.0
    numbers = as_array(value, name).ravel().tolist()
    if len(numbers) > 4 or not sum(map(abs, numbers)) <= _FLOAT32_MAX:
        raise Error(f"{name} must be at most 4 finite numbers, not {reprlib.repr(numbers)}")
    return (*map(float, numbers), 0.0, 0.0, 0.0, 0.0)[:4]


def as_pair(value: Any, name: str) -> Size:
    """Return (width, height), or (0, 0) for None."""
    try:
        width, height = (0, 0) if value is None else map(operator.index, value)
    except (TypeError, ValueError):
        raise Error(f"{name} must be two integers, (width, height), not {value!r}") from None
    return width, height


def as_size(value: Any) -> Size:
    """Return a valid image size, or (0, 0), which means unspecified."""
    size = as_pair(value, "size")
    if any(size) and not 0 < min(size) <= max(size) <= MAX_IMAGE_DIMENSION:
        raise Error(f"size must be positive, and at most {MAX_IMAGE_DIMENSION}, not {size}")
    return size


def as_shapes(value: Any, name: str) -> list[tuple[int, ...]]:
    """Return the shapes in `value`, which is one shape or a list of them."""
    try:
        shapes = value if np.iterable(value[0]) else [value]
        shapes = [tuple(map(operator.index, shape)) for shape in shapes]
        if min(map(min, shapes)) > 0:
            return shapes
    except (TypeError, ValueError, LookupError):
        pass
    raise Error(f"{name} must be a shape of positive integers, or a list of such shapes, not {value!r}")


def as_names(value: Any, name: str) -> tuple[str, ...]:
    is_list = is_nonstring_iterable(value)
    names = tuple(value) if is_list else ()
    if not is_list or not all(isinstance(x, str) for x in names):
        raise Error(f"{name} must be a list of names, not {value!r}")
    return tuple(map(str, names))  # NumPy strings have a different repr


def as_mat(value: Any, name: str) -> Array:
    require(value is not None, f"{name} is None; check that its file or frame was read")
    array = as_array(value.get() if type(value).__name__ == "UMat" else value, name)
    require(isinstance(array, np.ndarray), f"{name} is in GPU memory; copy it to the host")
    return array
