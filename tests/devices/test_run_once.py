"""`Device.run_once`, which launches kernels on arrays without a plan."""

import weakref

import numpy as np
import pytest

from besra.devices import Cpu, cpu, open_device
from besra.jit import F32Ptr, Int, kernel
from besra.jit.gpu_intrinsics import grid_stride_range

pytestmark = pytest.mark.any_device


@kernel
def accumulate(source: F32Ptr, total: F32Ptr, count: Int) -> None:
    for index in grid_stride_range(count):
        total[index] = total[index] + source[index]


@pytest.mark.parametrize("call_count", [0, 1, 2, 7])
def test_results_are_written_to_the_arguments(device, call_count):
    opened = open_device(device, threads=2)
    source, totals = np.arange(5, dtype=np.float32), np.ones((call_count, 5), np.float32)
    opened.run_once([accumulate(source, total, len(source)) for total in totals])
    assert totals.tolist() == [[1, 2, 3, 4, 5]] * call_count
    assert source.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.cpu_only
def test_the_command_buffer_outlives_a_launch_without_workers(monkeypatch):
    is_alive = []

    def prepare_interpreter(launcher, *_):
        reference = weakref.ref(launcher)
        return lambda: is_alive.append(reference() is not None)

    monkeypatch.setattr(cpu, "count_allowed_cpus", lambda: 1)
    monkeypatch.setattr(cpu.CpuLauncher, "_prepare_interpreter", prepare_interpreter)
    array = np.zeros(1, np.float32)
    Cpu(threads=2).run_once([accumulate(array, array, 0)] * 2)
    assert is_alive == [True]
