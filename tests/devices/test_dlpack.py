"""The check that a device array is on the requested device."""

import numpy as np
import pytest

import besra
from besra.devices.dlpack import move_to_common_device


class MockCudaArray:
    def __init__(self, index):
        self.index = index

    def __dlpack_device__(self):
        return 2, self.index

    def __array_function__(self, function, types, arguments, keywords):
        return self


@pytest.mark.parametrize(("device", "index"), [("cuda", 0), ("cuda:0", 0), ("cuda:00", 0), ("cuda:01", 1)])
def test_every_spelling_of_the_device_is_accepted(device, index):
    array = MockCudaArray(index)
    assert move_to_common_device(device, array, np.zeros(1), None) == (array, array, None)


@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda:10", "opencl:1"])
def test_another_device_is_rejected(device):
    with pytest.raises(besra.Error, match="pass device='cuda:1'"):
        move_to_common_device(device, MockCudaArray(1))
