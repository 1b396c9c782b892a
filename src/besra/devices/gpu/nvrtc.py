"""Compiles CUDA C with NVRTC, through the disk cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import nvrtc

from besra.errors import Error
from besra.support import disk_cache


def compile_cuda(text: str, capability: int) -> bytes:
    """Return a cubin or, for a GPU that is newer than NVRTC, PTX for the driver to compile."""
    key = disk_cache.compute_key("cuda", text, capability)
    if (cached := disk_cache.read_entry(key)) is not None:
        return bytes(cached)
    try:
        (architectures,) = _check_status(nvrtc.nvrtcGetSupportedArchs())
    except RuntimeError as error:  # the bindings load the library at their first call
        raise Error(
            f"NVRTC is missing; install besra's cuda extra: pip install '.[cuda]' ({error})"
        ) from None
    if capability < min(architectures):
        raise Error(
            f"the GPU has compute capability {capability / 10}, and this NVRTC needs at least "
            f"{min(architectures) / 10}; use besra's cuda extra, which has CUDA 12, or device='opencl'"
        )
    is_native = capability in architectures
    architecture = f"{'sm' if is_native else 'compute'}_{max(x for x in architectures if x <= capability)}"
    with compile_program(text, [f"-arch={architecture}"]) as program:
        if is_native:
            image = read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        else:
            image = read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    disk_cache.write_entry(key, image)
    return image


@contextmanager
def compile_program(text: str, options: Sequence[str]) -> Iterator[Any]:
    # Only fma() may fuse, so that IoUs round as on the CPU. Warnings of unused variables would bury errors.
    arguments = [*map(str.encode, options), b"--fmad=false", b"--disable-warnings"]
    (program,) = _check_status(nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        if status:
            log = read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log.decode()}")
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def read_output(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytes(*_check_status(get_size(program)))
    _check_status(get_content(program, content))  # the bindings write into the bytes object
    return content


def _check_status(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise Error(f"NVRTC failed with {result[0].name}")
    return result[1:]
