"""What CUDA and OpenCL must each provide, and the compilation of programs, which they share.

A GPU program is a list of launches for each stage, stored as JSON.
"""

import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from besra.devices.interface import Program, Stage, Symbol
from besra.errors import Error, require
from besra.jit import Call, KernelSpecialization
from besra.jit.codegen_c import KernelSource, generate_c_source
from besra.jit.gpu_intrinsics import BLOCK_SIZE
from besra.jit.preludes import Dialect
from besra.jit.target import Target
from besra.support import disk_cache

_PLACEHOLDER = "NAME_OF_THE_KERNEL"
_RESIDENT_BLOCKS = 8  # per multiprocessor

_driver_process_ids: dict[Dialect, int] = {}


class DeviceLimits(NamedTuple):
    multiprocessor_count: int
    block_size: int
    shared_bytes: int
    buffer_bytes: int
    has_float64: bool


class Launch(NamedTuple):
    """A program stores kernel names and symbols. Linking replaces them with handles and buffers."""

    kernel: Any
    block_count: int
    arguments: list[Any]
    dependencies: Sequence[int]
    """The indices of the earlier launches that it must wait for."""
    block_size: int


class CommandQueue(Protocol):
    """An in-order command queue. It is not thread-safe."""

    def allocate(self, size: int) -> Any: ...

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        """Return host memory to which `download` need not block."""
        return np.empty(size, np.uint8)

    def upload(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Start a copy to the device. Host `data` may be modified as soon as this returns."""

    def download(self, buffer: Any, offset: int, destination: NDArray[np.uint8]) -> None:
        """Start a copy from the device, which is complete after `synchronize`."""

    def record_launches(self, launches: Sequence[Launch], batch_size: int) -> Callable[[], None]:
        """Return a function that enqueues `launches`, with `batch_size` as the second axis of each grid."""

    def synchronize(self) -> None: ...


def require_same_process(dialect: Dialect) -> None:
    """Reject a driver that a parent process initialized: its threads do not survive a fork, so calls hang."""
    if _driver_process_ids.setdefault(dialect, os.getpid()) != os.getpid():
        raise Error(
            f"the {dialect} driver was initialized before this process was forked, and cannot be used in it; "
            "start workers with multiprocessing's 'spawn' method, or open the device only after the fork"
        )


@cache
def generate_source(specialization: KernelSpecialization, dialect: Dialect) -> tuple[str, KernelSource]:
    """Return a kernel's name, which includes a digest of its text, and its source."""
    source = generate_c_source(_PLACEHOLDER, specialization.trace(), dialect)
    name = f"{specialization.function.__name__}_{disk_cache.compute_key(source.text)[:16]}"
    return name, source._replace(text=source.text.replace(_PLACEHOLDER, name))


class GpuDriver(ABC):
    """Compiles kernels, and creates queues."""

    dialect: Dialect

    def __init__(self, name: str, description: str, limits: DeviceLimits, capability: int = 0) -> None:
        self.name, self.description, self.limits = name, description, limits
        message = f"{description} allows {limits.block_size} threads per block; besra needs {BLOCK_SIZE}"
        require(limits.block_size >= BLOCK_SIZE, message)
        target = Target(
            self.dialect, "other", lanes=1, register_count=64, l2_cache_bytes=0, compute_capability=capability
        )
        self.target = target._replace(multiprocessor_count=limits.multiprocessor_count)
        self.resident_block_count = limits.multiprocessor_count * _RESIDENT_BLOCKS
        self.kernels: dict[str, Callable[[], Any]] = {}
        """For each compiled kernel, a function that returns a handle for one launch."""
        self.constants: dict[int, Any] = {}
        """The device's copy of each immutable array that launchers share, by its `id`."""

    @abstractmethod
    def create_queue(self) -> CommandQueue: ...

    @abstractmethod
    def _compile_kernel(self, name: str, text: str) -> Callable[[], Any]:
        """Compile `text`, and return a function that creates a handle of kernel `name` for one launch."""

    def get_source(self, specialization: KernelSpecialization) -> KernelSource:
        return generate_source(specialization, self.dialect)[1]

    def compile(self, stages: Sequence[Stage], flush_denormals: bool) -> Program:
        """Ignore `flush_denormals`, as denormals do not slow a GPU down."""
        sources: dict[str, KernelSource] = {}
        indices = itertools.count()

        def describe_launch(call: Call) -> Launch:
            name, source = generate_source(call.specialization, self.dialect)
            sources[name], index = source, next(indices)
            arguments = [x if isinstance(x, Symbol) else int(x) for x in call.arguments]
            previous = [index - 1] if index else []
            dependencies = previous if call.dependencies is None else call.dependencies
            block_count = self._choose_block_count(call, source)
            return Launch(name, block_count, arguments, dependencies, source.block_size)

        launches = [[describe_launch(call) for task in stage for call in task] for stage in stages]
        return Program({name: _encode_json(x) for name, x in sources.items()}, _encode_json(launches), {})

    def _choose_block_count(self, call: Call, source: KernelSource) -> int:
        if not source.is_grid_stride:
            return call.block_count or 1
        return min(call.block_count or self.resident_block_count, self.resident_block_count)

    def build_specializations(self, specializations: Iterable[KernelSpecialization]) -> None:
        self.build_kernels(dict(generate_source(x, self.dialect) for x in specializations))

    def build_kernels(self, sources: Mapping[str, KernelSource]) -> None:
        """Compile the `sources` that `kernels` lacks, in parallel, as the compilers release the GIL."""
        missing = {name: source for name, source in sources.items() if name not in self.kernels}
        for source in missing.values():
            if source.uses_float64 and not self.limits.has_float64:
                raise Error(f"{self.description} does not support float64; pass float32 arrays")
            if source.shared_bytes > self.limits.shared_bytes:
                raise Error(f"{self.description} has under {source.shared_bytes} bytes of shared memory")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            factories = pool.map(self._compile_kernel, missing, [source.text for source in missing.values()])
            self.kernels.update(zip(missing, factories, strict=True))


def _encode_json(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
