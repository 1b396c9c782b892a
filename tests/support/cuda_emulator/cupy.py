"""The subset of CuPy that besra uses. As in CuPy, its arrays do not mix with NumPy's."""

from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def _unwrap(x):
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(x)(map(_unwrap, x)) if type(x) in (list, tuple) else x.array if isinstance(x, ndarray) else x


def _wrap(x):
    if isinstance(x, np.ndarray | np.generic):
        return _create_device_array(x)
    return tuple(map(_wrap, x)) if isinstance(x, tuple) else x


def _create_device_array(array):
    wrapper = object.__new__(ndarray)
    wrapper.array = np.asarray(array)
    return wrapper


class ndarray(NDArrayOperatorsMixin):
    def __getattr__(self, name):
        value = getattr(self.array, name if name != "ctypes" and name[0] != "_" else "missing_in_cupy")
        return (
            (lambda *x, **keywords: _wrap(value(*_unwrap(x), **keywords)))
            if callable(value)
            else _wrap(value)
        )

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, function, method, *operands, **keywords):
        return _wrap(function(*_unwrap(operands), **{name: _unwrap(x) for name, x in keywords.items()}))

    def __array_function__(self, function, types, operands, keywords):
        if function is np.asarray:
            return (
                operands[0] if isinstance(operands[0], ndarray) else _create_device_array(np.array(*operands))
            )
        return _wrap(function(*_unwrap(operands), **keywords))

    def __getitem__(self, index):
        return _wrap(self.array[_unwrap(index)])

    def __setitem__(self, index, value):
        self.array[_unwrap(index)] = _unwrap(value)

    def __len__(self):
        return len(self.array)

    def __bool__(self):
        return bool(self.array)

    def __dlpack__(self):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 2, 0

    def get(self):
        return self.array.copy()

    @property
    def data(self):
        return SimpleNamespace(ptr=self.array.ctypes.data)


def asarray(array):
    return _create_device_array(array.copy())


def empty(shape, dtype):
    return _create_device_array(np.empty(shape, dtype))


def from_dlpack(array):
    return array


cuda = SimpleNamespace(get_device_id=lambda: 0, get_current_stream=lambda: SimpleNamespace(ptr=0))
