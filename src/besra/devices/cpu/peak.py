"""A core's peak arithmetic throughput, against which profiles are compared."""

import timeit

import numpy as np

from besra.devices.cpu.compiler import prepare_call
from besra.jit.target import Target
from besra.kernels.cpu.peak import FMA_CHAIN_COUNT, run_fma_chains

_ITERATIONS = 500_000


def measure_peak_flops(target: Target) -> float:
    """Return the float32 operations per second of one core."""
    operands = np.full(target.lanes, 0.5, np.float32)
    run = prepare_call(run_fma_chains(operands, _ITERATIONS, target.lanes), target)
    seconds = min(timeit.repeat(run, setup=lambda: operands.fill(0.5), number=1, repeat=20))
    return 2 * target.lanes * FMA_CHAIN_COUNT * _ITERATIONS / seconds
