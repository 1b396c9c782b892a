"""Maps OpenCV's back ends and targets to besra's devices."""

import warnings
from functools import cache

import numpy as np

from besra.cv.binding import ArrayResult, to_result
from besra.cv.dnn import constants
from besra.devices import list_gpus

_CPU = "cpu", "fp32"
_OPENCV_TARGETS = {
    constants.DNN_TARGET_CPU: _CPU,
    constants.DNN_TARGET_OPENCL: ("opencl:0", "fp32"),
    constants.DNN_TARGET_OPENCL_FP16: ("opencl:0", "half"),
}
_DEVICES = {
    constants.DNN_BACKEND_DEFAULT: _OPENCV_TARGETS,
    constants.DNN_BACKEND_OPENCV: _OPENCV_TARGETS,
    constants.DNN_BACKEND_CUDA: {
        constants.DNN_TARGET_CUDA: ("cuda:0", "fp32"),
        constants.DNN_TARGET_CUDA_FP16: ("cuda:0", "half"),
    },
}


def getAvailableTargets(be: int) -> ArrayResult:
    devices = _DEVICES.get(be, {})
    return to_result([target for target, (name, _) in devices.items() if _is_available(name)], np.int32)


@cache
def select_device(backend: int, target: int) -> tuple[str, str]:
    """Return a device name and a precision. The cache limits the warning to one per combination."""
    if (device := _DEVICES.get(backend, {}).get(target)) and _is_available(device[0]):
        return device
    request = f"{_get_name('DNN_BACKEND', backend)} with {_get_name('DNN_TARGET', target)}"
    warnings.warn(f"{request} is not available; besra uses the CPU", RuntimeWarning, stacklevel=3)
    return _CPU


def _is_available(name: str) -> bool:
    return name == "cpu" or name in list_gpus()


def _get_name(prefix: str, number: int) -> str:
    names = (name for name, value in vars(constants).items() if name.startswith(prefix) and value == number)
    return next(names, f"{prefix} {number!r}")
