"""A GPU program with its buffers.

The batch is the second axis of every grid. A buffer has one copy for each image, and a pointer argument has
the stride between those, which is 0 for constants. So any program runs a batch of any size.
"""

import itertools
import json
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from besra.devices.gpu.driver import GpuDriver, Launch, require_same_process
from besra.devices.interface import ImageMemory, Program, Symbol
from besra.errors import Error, require
from besra.jit.codegen_c import KernelSource
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.gpu.prefixes import VECTOR_BYTES, BufferPrefix, pack_prefixes
from besra.support.integers import next_power_of_two

_MAX_BUFFER_BYTES = 2**33  # kernels use 32-bit element indices
_ALIGNMENT = 256
_PACKED = "packed results"
_MIN_PREFIX_BYTES = 2**14  # 1,024 boxes; a copy of this size takes no longer than one of a few bytes
_MAX_PREFIX_BYTES = 2**20
_MAX_PREFIX_COUNT = 32  # each is an argument of one kernel


class _DeviceBuffer(NamedTuple):
    handle: Any
    stride: int
    """The bytes of each image's copy."""
    copy_count: int
    """0 for a constant, which all images share."""


class _Recording(NamedTuple):
    enqueue: Callable[[], None]
    prefixes: dict[str, NDArray[np.uint8]]
    """The host copies that it makes, as [image, byte]. They are valid once the queue is synchronized."""


class GpuLauncher:
    """Binds each symbol to a device buffer, which never shrinks."""

    def __init__(self, program: Program, device: GpuDriver) -> None:
        require_same_process(device.dialect)
        self._device, self._queue, self._batch_size = device, device.create_queue(), 1
        self._sources: dict[str, KernelSource] = {}
        self._stages = self._load_program(program)
        self._buffers: dict[str, _DeviceBuffer] = {}
        self._read_only_arrays: dict[str, dict[int, NDArray[Any]]] = {}
        """The immutable array that each image's copy of a symbol holds, if any."""
        self._recordings: dict[tuple[Any, ...], _Recording] = {}
        self._prefix_bytes: dict[str, int] = {}
        """What reads of a symbol have needed, where that exceeds the minimum."""
        self._prefetched: dict[str, NDArray[np.uint8]] = {}
        self._host_memory = np.empty(0, np.uint8)

    def select_batch(self, batch_size: int) -> Sequence[ImageMemory]:
        self._batch_size = batch_size
        for symbol, buffer in list(self._buffers.items()):
            if 0 < buffer.copy_count < batch_size:
                self.reserve(symbol, buffer.stride)
        return [_ImageCopy(self, index) for index in range(batch_size)]

    def reserve(self, symbol: str, size: int) -> None:
        require_same_process(self._device.dialect)
        _, stride, copy_count = self._buffers.get(symbol, (None, 0, 0))
        if stride >= size and copy_count >= self._batch_size:
            return
        stride = max(stride, _ALIGNMENT * math.ceil(max(size, 1) / _ALIGNMENT))
        total, limit = stride * self._batch_size, min(self._device.limits.buffer_bytes, _MAX_BUFFER_BYTES)
        if total > limit:
            raise Error(
                f"a buffer needs {total >> 20} MiB, but {self._device.description} allows {limit >> 20}; "
                "use a smaller input or batch"
            )
        self._queue.synchronize()
        self._recordings.clear()
        self._read_only_arrays[symbol] = {}
        self._buffers[symbol] = _DeviceBuffer(self._queue.allocate(total), stride, self._batch_size)

    def bind_array(self, symbol: str, array: NDArray[Any], image: int = 0) -> None:
        if self._read_only_arrays.get(symbol, {}).get(image) is not array:
            self.reserve(symbol, array.nbytes)
            self._read_only_arrays[symbol].pop(image, None)
            self.write(Symbol(symbol), array, image)
            if isinstance(array, np.ndarray) and array.flags.owndata and not array.flags.writeable:
                self._read_only_arrays[symbol][image] = array

    def bind_constant(self, symbol: str, array: NDArray[Any]) -> None:
        constants = self._device.constants
        if id(array) not in constants:
            self.bind_array(symbol, array)
            self._queue.synchronize()
            constants[id(array)] = self._buffers[symbol]._replace(stride=0, copy_count=0)
            weakref.finalize(array, constants.pop, id(array), None)
        self._buffers[symbol] = constants[id(array)]

    def unbind(self, symbols: Sequence[str]) -> None:
        """Do nothing, as the caller's arrays were copied."""

    def write(self, start: Symbol, array: NDArray[Any], image: int = 0) -> None:
        require_same_process(self._device.dialect)
        self._prefetched.pop(start.name, None)
        if array.size:
            self._queue.upload(*self._locate(start, image), array.ravel().view(np.uint8))

    def read(
        self, start: Symbol, shape: tuple[int, ...], dtype: str, like: Any = None, image: int = 0
    ) -> NDArray[Any]:
        if like is None and (prefixes := self._prefetched.get(start.name)) is not None:
            end = start.offset + math.prod(shape) * np.dtype(dtype).itemsize
            if end <= prefixes.shape[1]:
                self._queue.synchronize()
                return np.ndarray(shape, dtype, prefixes[image], start.offset).copy()
            if self._prefix_bytes.get(start.name, 0) < end <= _MAX_PREFIX_BYTES:
                self._prefix_bytes[start.name] = next_power_of_two(end)
                self._queue.synchronize()
                self._recordings.clear()
        try:
            result = np.empty(shape, dtype, like=like)
        except MemoryError as error:
            raise Error(f"out of memory for the result; use a smaller input or batch ({error})") from None
        self.read_into(start, result, image)
        return result

    def read_into(self, start: Symbol, array: NDArray[Any], image: int = 0) -> None:
        """Overwrite `array`, which is on the host or on the device."""
        require(array.flags.c_contiguous, "an array that a GPU kernel writes must be contiguous")
        if array.size:
            self._queue.download(*self._locate(start, image), array.ravel().view(np.uint8))
            self._queue.synchronize()

    def prepare_launch(
        self, first_stage: int, stop_stage: int, results: Sequence[str] = ()
    ) -> Callable[[], None]:
        stages, symbols = (first_stage, stop_stage), tuple(results[:_MAX_PREFIX_COUNT])

        def launch() -> None:
            require_same_process(self._device.dialect)
            if (key := (stages, symbols, self._batch_size)) not in self._recordings:
                self._recordings[key] = self._record_launches(self._get_launches(*stages), symbols)
            enqueue, prefixes = self._recordings[key]
            self._prefetched = dict(prefixes)
            enqueue()

        return launch

    def synchronize(self) -> None:
        self._queue.synchronize()

    def profile(self, first_stage: int, stop_stage: int) -> NDArray[np.float64]:
        """Each time includes the overhead of one launch and one synchronization."""
        self._prefetched.clear()
        seconds = []
        for launch in self._get_launches(first_stage, stop_stage):
            run, _ = self._record_launches([launch._replace(dependencies=[])], symbols=())
            self._queue.synchronize()
            start = time.perf_counter()
            run()
            self._queue.synchronize()
            seconds.append(time.perf_counter() - start)
        return np.array(seconds)

    def _locate(self, start: Symbol, image: int) -> tuple[Any, int]:
        handle, stride, _ = self._buffers[start.name]
        return handle, image * stride + start.offset

    def _load_program(self, program: Program) -> list[list[Launch]]:
        sources = {name: KernelSource(*json.loads(x.tobytes())) for name, x in program.code.items()}
        self._device.build_kernels(sources)
        self._sources |= sources
        return [[Launch(*x) for x in stage] for stage in json.loads(program.commands.tobytes())]

    def _get_launches(self, first_stage: int, stop_stage: int) -> list[Launch]:
        """Launches of earlier stages precede these in the queue, so dependencies on them are dropped."""
        first = sum(map(len, self._stages[:first_stage]))
        launches = itertools.chain(*self._stages[first_stage:stop_stage])
        return [x._replace(dependencies=[i - first for i in x.dependencies if i >= first]) for x in launches]

    def _record_launches(self, launches: list[Launch], symbols: Sequence[str]) -> _Recording:
        """After `launches`, pack the first bytes of `symbols` into one buffer, and download that."""
        queue, batch_size = self._queue, self._batch_size
        if not symbols:
            return _Recording(queue.record_launches(list(map(self._link_launch, launches)), batch_size), {})
        sizes = [min(self._buffers[x].stride, self._prefix_bytes.get(x, _MIN_PREFIX_BYTES)) for x in symbols]
        self.reserve(_PACKED, sum(sizes))
        packing = self._create_packing_launch(symbols, sizes)
        sinks = set(range(len(launches))).difference(*(launch.dependencies for launch in launches))
        run, _ = self._record_launches([*launches, packing._replace(dependencies=sorted(sinks))], symbols=())

        handle, stride, _ = self._buffers[_PACKED]
        if len(self._host_memory) < batch_size * stride:
            self._host_memory = queue.allocate_host(batch_size * stride)
        host_copy = self._host_memory[: batch_size * stride]

        def enqueue() -> None:
            run()
            queue.download(handle, 0, host_copy)

        prefixes = np.split(host_copy.reshape(batch_size, stride), np.cumsum(sizes), axis=1)
        return _Recording(enqueue, dict(zip(symbols, prefixes, strict=False)))

    def _create_packing_launch(self, symbols: Sequence[str], sizes: Sequence[int]) -> Launch:
        prefixes = tuple(
            BufferPrefix(Symbol(x), n // VECTOR_BYTES) for x, n in zip(symbols, sizes, strict=True)
        )
        call = limit_grid(pack_prefixes(prefixes, Symbol(_PACKED)), max(sizes) // VECTOR_BYTES)
        program = self._device.compile([[[call]]], flush_denormals=False)
        return self._load_program(program)[0][0]

    def _link_launch(self, launch: Launch) -> Launch:
        source, arguments = self._sources[launch.kernel], list[Any]()
        for argument, is_pointer in zip(launch.arguments, source.pointer_flags, strict=True):
            if is_pointer:
                handle, stride, _ = self._buffers[argument[0]]
                arguments += [handle, np.int64(stride), np.int64(argument[1])]
            else:
                arguments.append(np.int64(argument))
        block_count = launch.block_count
        if source.is_grid_stride:  # the images share the multiprocessors
            block_count = min(block_count, math.ceil(self._device.resident_block_count / self._batch_size))
        kernel = self._device.kernels[launch.kernel]()
        return launch._replace(kernel=kernel, block_count=block_count, arguments=arguments)


class _ImageCopy(NamedTuple):
    """One image's copy of each buffer."""

    launcher: GpuLauncher
    image: int

    def bind_array(self, symbol: str, array: NDArray[Any]) -> None:
        self.launcher.bind_array(symbol, array, self.image)

    def read(self, start: Symbol, shape: tuple[int, ...], dtype: str, like: Any = None) -> NDArray[Any]:
        return self.launcher.read(start, shape, dtype, like, self.image)

    def write(self, start: Symbol, array: NDArray[Any]) -> None:
        self.launcher.write(start, array, self.image)
