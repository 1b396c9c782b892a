"""Plans in the disk cache: the constants, the other arrays, a JSON header, and the header's length.

The constants are used in place, so processes share their pages. Nothing in an entry is ever unpickled.
"""

import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from besra.devices import Program
from besra.graph import Array
from besra.runtime.plan import ErrorFlag, LayerInfo, Plan, Port
from besra.support import disk_cache

_HEADER_LENGTH_BYTES = 8


def build_key(*parts: object) -> str:
    """Return an entry name that depends on `parts` and on all the code that compiles a plan."""
    return disk_cache.compute_key(_get_code_version(), *parts)


@cache
def _get_code_version() -> str:
    modules = sorted(_stat_modules(str(Path(__file__).parents[1])))
    return disk_cache.compute_key(modules, llvmlite.__version__, sys.platform)


def _stat_modules(directory: str) -> Iterator[tuple[str, int, int]]:
    """Yield each module's name, size and modification time. `Path.rglob` takes four times as long."""
    for entry in os.scandir(directory):
        if entry.name.endswith(".py"):
            yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stat_modules(entry.path)


def write_metadata(name: str, metadata: Any) -> None:
    disk_cache.write_entry(name, json.dumps(metadata).encode())


def read_metadata(name: str) -> Any:
    entry = disk_cache.read_entry(name)
    return entry and json.loads(bytes(entry))


def write_plan(name: str, plan: Plan) -> None:
    """Store `plan`, unless it runs NumPy operators, which are Python objects."""
    if plan.host_calls or plan.dynamic_subgraph:
        return
    code, relocations = plan.program.code, plan.program.relocations
    arrays = [plan.constants, plan.call_layer_indices, plan.program.commands]
    arrays += [*code.values(), *relocations.values()]
    header = {
        "arrays": [(array.dtype.str, array.size) for array in arrays],
        "kernels": list(code),
        "symbols": list(relocations),
        "scalars": (plan.arena_bytes, plan.stage_count, plan.is_long_running),
        "ports": (plan.inputs, plan.outputs, plan.count_ports),
        "layers": plan.layers,
        "error_flags": plan.error_flags,
    }
    text = json.dumps(header).encode()
    length = len(text).to_bytes(_HEADER_LENGTH_BYTES)
    trailer = b"".join([*(array.data for array in arrays[1:]), text, length])
    disk_cache.write_entry(name, plan.constants.data, trailer)


def read_plan(name: str) -> Plan | None:
    if not (entry := disk_cache.read_entry(name)):
        return None
    header_length, offset = int.from_bytes(entry[-_HEADER_LENGTH_BYTES:]), 0
    header = json.loads(bytes(entry[:-_HEADER_LENGTH_BYTES][-header_length:]))

    def read_array(dtype: str, size: int) -> Array:
        nonlocal offset
        array = np.frombuffer(entry, dtype, size, offset)
        offset += array.nbytes
        return np.require(array, requirements=["ALIGNED"])

    arrays = (read_array(*description) for description in header["arrays"])
    constants, layer_indices, commands = next(arrays), next(arrays), next(arrays)
    code, relocations = ({name: next(arrays) for name in header[kind]} for kind in ("kernels", "symbols"))
    arena_bytes, stage_count, is_long_running = header["scalars"]
    inputs, outputs, counts = header["ports"]
    return Plan(
        program=Program(code, commands, relocations),
        constants=constants,
        arena_bytes=arena_bytes,
        stage_count=stage_count,
        is_long_running=is_long_running,
        inputs={name: _decode_port(*fields) for name, fields in inputs.items()},
        outputs={name: _decode_port(*fields) for name, fields in outputs.items()},
        count_ports=[_decode_port(*fields) for fields in counts],
        layers=[LayerInfo(name, op, tuple(shape), flops) for name, op, shape, flops in header["layers"]],
        call_layer_indices=layer_indices,
        error_flags=[ErrorFlag(*fields) for fields in header["error_flags"]],
    )


def _decode_port(symbol: str, shape: list[int], *rest: Any) -> Port:
    return Port(symbol, tuple(shape), *rest)
