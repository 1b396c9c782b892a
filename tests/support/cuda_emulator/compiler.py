"""Compiles besra's CUDA C for the host with g++. Only the prelude's PTX changes."""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from besra.jit.preludes import PTX_FUNCTIONS

SOURCE_DIRECTORY = Path(__file__).parent
OPTIONS = ["-std=c++20", "-shared", "-fPIC", "-pipe", "-march=native", "-ffp-contract=off", "-fno-exceptions"]
# A misaligned vector access faults on a GPU, so it does here. Python has already loaded libc and libm.
KERNEL_OPTIONS = ["-O0", "-nostdlib", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
BUILD_DIRECTORY = tempfile.TemporaryDirectory(prefix="besra-emulator-")


def compile_library(text, options):
    path = Path(BUILD_DIRECTORY.name, hashlib.sha256(text.encode()).hexdigest() + ".so")
    if not path.exists():
        command = ["g++", *OPTIONS, *options, "-I", SOURCE_DIRECTORY, "-o", path, "-x", "c++", "-"]
        subprocess.run(command, input=text, text=True, check=True)
    return str(path)


@cache
def load_scheduler():
    path = compile_library('#include "scheduler.cpp"', ["-O3", "-fno-semantic-interposition"])
    run_grid = ctypes.CDLL(path, ctypes.RTLD_GLOBAL).run_grid
    run_grid.restype = ctypes.c_bool
    return run_grid


def compile_kernel(text, capability):
    """Return the path of a library with `run_thread` and `argument_count`, in place of a cubin."""
    name, parameters = re.search(r"^KERNEL\(.*?\) void (\w+)\((.*)\) \{$", text, re.MULTILINE).groups()
    types = [re.sub(r"[a-z]+[0-9]+$", "", parameter) for parameter in parameters.split(", ")]
    arguments = ", ".join(f"({type_name})arguments[{index}]" for index, type_name in enumerate(types))
    lines = [
        '#include "device.hpp"',
        text.replace(PTX_FUNCTIONS, ""),
        f'extern "C" {{ int argument_count = {len(types)}; }}',
        f'extern "C" void run_thread(const long long *arguments) {{ {name}({arguments}); }}',
    ]
    return compile_library("\n".join(lines), KERNEL_OPTIONS)
