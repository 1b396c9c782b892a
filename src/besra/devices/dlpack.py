"""Device arrays: CUDA arrays of other libraries, which enter through DLPack and stay on the GPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from besra.devices import parse_device_name
from besra.errors import Error, import_optional, require

_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_on_cuda(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES


def is_packed(array: Any) -> bool:
    """Return whether kernels can read `array` in place. Device arrays are copied, so need no alignment."""
    return array.flags.c_contiguous and (not isinstance(array, np.ndarray) or array.flags.aligned)


def from_dlpack(value: Any) -> Any:
    """Wrap a CUDA array, without a copy, as a CuPy array, which NumPy's functions accept too."""
    cupy, index = import_optional("cupy", "cuda"), value.__dlpack_device__()[1]
    require(index == cupy.cuda.get_device_id(), f"an array is on cuda:{index}; make that the current device")
    try:
        return cupy.from_dlpack(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"CuPy cannot import an array through DLPack: {error}") from None


def import_array(value: Any, device: str) -> Any:
    """Wrap any library's array without a copy: for NumPy, or for CuPy if it is on `device`."""
    if is_on_cuda(value):
        return move_to_common_device(device, from_dlpack(value))[0]
    try:
        return np.from_dlpack(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise Error(f"NumPy cannot import an array through DLPack; copy it to the CPU ({error})") from None


def find_device_array(arrays: Iterable[Any]) -> Any:
    return next((x for x in arrays if x is not None and not isinstance(x, np.ndarray)), None)


def move_to_common_device(device: str, *arrays: Any) -> tuple[Any, ...]:
    """If one of `arrays` is on a GPU, which must be `device`, upload the others to it."""
    if (like := find_device_array(arrays)) is None:
        return arrays
    actual = f"cuda:{like.__dlpack_device__()[1]}"
    if parse_device_name(device) != parse_device_name(actual):
        raise Error(f"an array is on {actual}, not {device}; pass device={actual!r}, or copy it to the CPU")
    return tuple(x if x is None else np.asarray(x, like=like) for x in arrays)
