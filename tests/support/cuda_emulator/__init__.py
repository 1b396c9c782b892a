"""Runs besra's CUDA device, host code and generated CUDA C alike, without a GPU. It needs g++ 12 or later.

It provides no timings, and cannot detect races between blocks or with a dependent launch that starts early.
"""

import sys

from besra.compiler.gpu import tuning
from besra.devices.gpu import cuda
from tests.support.cuda_emulator import compiler, cupy, driver


def install(monkeypatch):
    """Make `device="cuda"` open the emulator."""
    monkeypatch.setattr(cuda, "driver", driver)
    monkeypatch.setattr(cuda, "compile_cuda", compiler.compile_kernel)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(tuning, "tune_steps", lambda steps, _: tuning.select_alternatives(steps))
