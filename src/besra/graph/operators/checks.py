"""Validation shared by the operators' shape inference. Kernels do not check again what passes here."""

from collections.abc import Collection, Iterable
from operator import le

import numpy as np

from besra.errors import Error, ShapeMismatchError, require
from besra.graph.operator import FLOAT, MAX_RANK, Array, Shape, TensorInfo

MAX_LENGTH = 2**31 - 1
"""The maximum length of an axis. It also bounds empty tensors, which pass any limit on the element count."""

MAX_NCHW_SHAPE = (2**17, 2**20, 2**24, 2**24)
"""Bounds the size of a plan, which has entries for each image, channel and row tile."""


def make_mismatch_error(message: str) -> ShapeMismatchError:
    """Return the error for shapes that may be compatible at another network input size."""
    return ShapeMismatchError(f"{message}; the model may need another input size")


def require_float32(*tensors: TensorInfo | None) -> None:
    for tensor in filter(None, tensors):
        if tensor.dtype != FLOAT:  # formatting a dtype is slow, and this runs for each layer of each pass
            raise Error(f"the operator takes float32, not {tensor.dtype}")


def is_8bit(tensor: TensorInfo) -> bool:
    """Return whether `tensor` is uint8 or int8, the types that quantized models pool and resize."""
    return tensor.dtype in (np.uint8, np.int8)


def require_same_dtype(*tensors: TensorInfo) -> None:
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise Error(f"the inputs must have one type, not {[str(tensor.dtype) for tensor in tensors]}")


def require_nchw(shape: Shape) -> None:
    require(
        len(shape) == 4 and all(shape),
        f"the input must be [batch, channels, height, width], none of them 0, not {list(shape)}",
    )
    require(
        all(map(le, shape, MAX_NCHW_SHAPE)),
        f"a feature map of {list(shape)} is too large; the maximum for each axis is {list(MAX_NCHW_SHAPE)}",
    )


def require_shape(tensor: TensorInfo, shape: Shape, name: str) -> None:
    require(tensor.shape == shape, f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"{name} {value!r} is unsupported; use {' or '.join(map(str, choices))}")


def get_constant(tensor: TensorInfo, name: str) -> Array:
    """Return the value of the input `name`, which must be known at compile time."""
    if tensor.value is None:
        raise Error(f"input {name!r} depends on the data; it must be computed from constants and input sizes")
    return tensor.value


def get_constant_ints(tensor: TensorInfo, name: str) -> Array:
    """Return the constant value of an input that lists sizes, indices or axes."""
    require(
        tensor.dtype.kind == "i" and len(tensor.shape) <= 1,
        f"input {name!r} must be a list of integers, not {tensor.dtype} of shape {list(tensor.shape)}",
    )
    return get_constant(tensor, name)


def get_int_list(tensor: TensorInfo, name: str) -> list[int]:
    return to_ints(get_constant_ints(tensor, name))


def to_ints(values: Array) -> list[int]:
    """Convert `values` to Python integers, which cannot overflow."""
    return np.ravel(values).tolist()


def validate_shape(lengths: Iterable[int]) -> Shape:
    """Return `lengths`, which come from a model file, as a shape within the limits."""
    shape = tuple(lengths)
    require(len(shape) <= MAX_RANK, f"the output would have {len(shape)} axes; the maximum is {MAX_RANK}")
    require(all(0 <= n <= MAX_LENGTH for n in shape), f"the output cannot have shape {list(shape)}")
    return shape


def normalize_axis(axis: int, rank: int) -> int:
    """Validate `axis`, and convert it to a non-negative index."""
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of {rank} axes")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Apply `normalize_axis` to each of `axes`, in order, and reject duplicates."""
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    require(len(set(normalized)) == len(normalized), f"an axis is listed twice in {list(normalized)}")
    return normalized


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*map(validate_shape, shapes))
    except ValueError:
        description = " and ".join(str(list(shape)) for shape in shapes)
        raise make_mismatch_error(f"shapes {description} cannot be broadcast together") from None


def replace_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
