"""Devices compile kernels, allocate memory and launch programs. They do not depend on graphs."""

import copy
import re
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from besra.devices.cpu import Cpu
from besra.devices.interface import Device, Program, Symbol, replace_arrays_with_symbols
from besra.errors import Error, import_optional, require

__all__ = ["Cpu", "Device", "Program", "Symbol", "list_gpus", "open_device", "replace_arrays_with_symbols"]

_GPU_KINDS = ("cuda", "opencl")


def open_device(name: str = "cpu", precision: str = "fp32", threads: int | None = None) -> Device:
    """Return the device `name`, such as "cuda:1". `threads` applies only to the CPU."""
    device = _create_device(*parse_device_name(name), threads)
    require(
        precision in ("fp32", "half"),
        f"precision {precision!r} is unknown; use 'fp32' or 'half', or for int8 run `besra quantize`",
    )
    if precision == "half" and (device.target.is_gpu or device.target.native_16bit_type):
        device = copy.copy(device)
        device.target = device.target._replace(is_half_precision=True)
    elif precision == "half":
        warnings.warn("this CPU has no 16-bit arithmetic that is faster, so besra uses fp32", stacklevel=3)
    return device


def list_gpus() -> dict[str, str]:
    """Return the description of each available GPU by device name."""
    gpus_by_name: dict[str, str] = {}
    for kind in _GPU_KINDS:
        with suppress(Error):
            gpus_by_name |= {f"{kind}:{i}": x for i, x in enumerate(_import_driver(kind).describe_devices())}
    return gpus_by_name


def parse_device_name(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|cuda|opencl)(?::(\d{1,4}))?", str(name))
    if not match or (match[1] == "cpu" and int(match[2] or 0)):
        raise Error(f"device {name!r} is unknown; use cpu, cuda or opencl, with an optional :index")
    return match[1], int(match[2] or 0)


def _create_device(kind: str, index: int, threads: int | None) -> Device:
    return Cpu(threads) if kind == "cpu" else _open_gpu(kind, index)


@cache
def _open_gpu(kind: str, index: int) -> Device:
    module = _import_driver(kind)
    names = module.describe_devices()
    require(names, f"there is no {kind} device; {module.INSTALL_HINT}")
    require(index < len(names), f"there is no {kind}:{index}; the devices, from 0, are {', '.join(names)}")
    return (module.CudaDevice if kind == "cuda" else module.OpenClDevice)(index)


def _import_driver(kind: str) -> Any:
    return import_optional(f"besra.devices.gpu.{kind}", kind)
