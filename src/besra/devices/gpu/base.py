"""The part of the `Device` protocol that CUDA and OpenCL share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from besra.devices.gpu.driver import GpuDriver
from besra.devices.gpu.launcher import GpuLauncher
from besra.devices.interface import Program, Symbol, replace_arrays_with_symbols
from besra.jit import Call

_MAX_BATCH_BYTES = 2**30
_BATCH_MEMORY_FRACTION = 1 / 16


class Gpu(GpuDriver):
    threads = 1
    shares_host_memory = False

    @property
    def max_batch_bytes(self) -> int:
        return min(_MAX_BATCH_BYTES, int(self.limits.buffer_bytes * _BATCH_MEMORY_FRACTION))

    @staticmethod
    def allocate(size: int) -> NDArray[np.uint8]:
        return np.zeros(size, np.uint8)

    def create_launcher(self, program: Program) -> GpuLauncher:
        return GpuLauncher(program, self)

    def run_once(self, calls: Sequence[Call], write_only: Sequence[NDArray[Any]] = ()) -> None:
        calls, arrays = replace_arrays_with_symbols(calls)
        launcher = self.create_launcher(self.compile([[calls]], flush_denormals=False))
        for name, array in arrays.items():
            launcher.reserve(name, array.nbytes)
            if not any(array is x for x in write_only):
                launcher.write(Symbol(name), array)
        launcher.prepare_launch(0, 1)()
        written = {x.arguments[i] for x in calls for i in self.get_source(x.specialization).written_arguments}
        for symbol in written:
            launcher.read_into(symbol, arrays[symbol.name])
