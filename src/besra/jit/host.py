"""The host's target triple and CPU features, as LLVM reports them.

Loading LLVM takes a quarter of a warm start and 45 MB, so its answer is cached wherever the CPU can be
identified without it.
"""

import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numpy as np

from besra.support import disk_cache


class HostInfo(NamedTuple):
    triple: str
    features: dict[str, bool]


@cache
def get_host_info() -> HostInfo:
    if not (cpu_id := _identify_cpu()):
        return _query_llvm()
    name = disk_cache.compute_key("host", cpu_id, llvmlite.__version__, sys.platform)
    if entry := disk_cache.read_entry(name):
        return HostInfo(*json.loads(bytes(entry)))
    disk_cache.write_entry(name, json.dumps(info := _query_llvm()).encode())
    return info


def _identify_cpu() -> object:
    """Return Linux's flags of an x86 CPU, or None. NumPy's, from CPUID, tell an emulator from its host."""
    with suppress(OSError, AttributeError), Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), None)
        return flags and (flags, np._core._multiarray_umath.__cpu_features__)  # type: ignore[attr-defined]
    return None


def _query_llvm() -> HostInfo:
    import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot query this system
        features = {}
    return HostInfo(llvm.get_process_triple(), features)
