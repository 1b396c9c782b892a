"""The CPU device, which compiles stages into a command buffer and interprets that on a thread pool."""

import time
import weakref
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from besra.devices.cpu.command_buffer import TICKS, encode_program, iterate_call_offsets
from besra.devices.cpu.compiler import compile_in_parallel, compile_kernel, load_kernel, prepare_call
from besra.devices.cpu.interpreter import run_stages
from besra.devices.cpu.thread_pool import MAX_THREADS, Mailboxes, count_allowed_cpus, pool, thread_state
from besra.devices.interface import Program, Stage, Symbol
from besra.errors import require
from besra.jit import Call, KernelSpecialization
from besra.jit.target import Target, select_target

ALIGNMENT = 64
"""A cache line, and the widest vector."""

_MAX_DEFAULT_THREADS = 16  # a detector's feature maps have too few rows to keep more threads busy


def _get_address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]  # `array.ctypes` runs Python code


class Cpu:
    name = "cpu"
    shares_host_memory = True
    max_batch_bytes = 0

    def __init__(self, threads: int | None = None) -> None:
        is_valid = threads is None or (isinstance(threads, Integral) and 1 <= threads <= MAX_THREADS)
        require(is_valid, f"threads must be an integer from 1 to {MAX_THREADS}, not {threads!r}")
        self.target = select_target()
        self.threads = int(threads or min(count_allowed_cpus(), _MAX_DEFAULT_THREADS))

    @staticmethod
    def allocate(size: int) -> NDArray[np.uint8]:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        start = -_get_address(memory) % ALIGNMENT
        return memory[start : start + size]

    def compile(self, stages: Sequence[Stage], flush_denormals: bool) -> Program:
        specializations = dict.fromkeys(x.specialization for stage in stages for task in stage for x in task)
        compile_in_parallel(self._compile_kernel, specializations, min(self.threads, count_allowed_cpus()))
        return encode_program(stages, self._compile_kernel, flush_denormals)

    def _compile_kernel(self, specialization: KernelSpecialization) -> tuple[str, bytes]:
        return compile_kernel(specialization, self.target)

    def run_once(self, calls: Sequence[Call], write_only: Sequence[NDArray[Any]] = ()) -> None:
        if (task_count := min(len(calls), self.threads)) > 1:
            stage = [calls[index::task_count] for index in range(task_count)]
            launcher = self.create_launcher(encode_program([stage], self._compile_kernel, False))
            launcher.prepare_launch(0, 1)()  # `launcher` keeps the command buffer alive
        else:
            for call in calls:
                prepare_call(call, self.target)()

    def create_launcher(self, program: Program) -> "CpuLauncher":
        return CpuLauncher(program, self.target, self.threads)


class CpuLauncher:
    def __init__(self, program: Program, target: Target, threads: int) -> None:
        self._target, self._threads = target, min(threads, count_allowed_cpus())
        self._commands = program.commands.copy()
        self._relocations = {name: (x, program.commands[x]) for name, x in program.relocations.items()}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._last_bound: dict[str, weakref.ref[NDArray[Any]] | None] = {}
        """Read-only arrays, which later calls are likely to bind again."""
        self._values: dict[str, int] = {}
        for name, object_file in program.code.items():
            self.bind_value(name, load_kernel(name, object_file.tobytes()))
        self._private_mailboxes = Mailboxes(threads)  # no worker polls them, so the caller runs every task

    def bind_value(self, symbol: str, value: int) -> None:
        if self._values.get(symbol) != value and symbol in self._relocations:
            offsets, addends = self._relocations[symbol]
            self._commands[offsets] = addends + value
            self._values[symbol] = value

    def reserve(self, symbol: str, size: int) -> None:
        self.bind_array(symbol, Cpu.allocate(size))

    def bind_array(self, symbol: str, array: NDArray[Any]) -> None:
        self._arrays[symbol] = array
        # NumPy refuses to resize an array that has a weak reference, so its address cannot change.
        if not (reference := self._last_bound.pop(symbol, None)) or reference() is not array:
            self.bind_value(symbol, _get_address(array))
            reference = None if array.flags.writeable else weakref.ref(array)
        self._last_bound[symbol] = reference  # last, in case of a KeyboardInterrupt

    bind_constant = bind_array

    def select_batch(self, batch_size: int) -> Sequence["CpuLauncher"]:
        assert batch_size == 1
        return (self,)

    def unbind(self, symbols: Sequence[str]) -> None:
        for symbol in symbols:
            self._arrays.pop(symbol, None)

    def read(self, start: Symbol, shape: tuple[int, ...], dtype: str, like: Any = None) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self._arrays[start.name], start.offset)

    def write(self, start: Symbol, array: NDArray[Any]) -> None:
        self.read(start, array.shape, array.dtype.str)[...] = array

    def prepare_launch(
        self, first_stage: int, stop_stage: int, results: Sequence[str] = ()
    ) -> Callable[[], None]:
        max_task_count = int(self._commands[self._commands[first_stage:stop_stage]].max(initial=1))
        worker_count = min(max_task_count, self._threads) - 1
        run_serial = self._prepare_interpreter(first_stage, stop_stage, self._private_mailboxes)
        run_parallel = self._prepare_interpreter(first_stage, stop_stage, pool.mailboxes)

        def run_on_pool() -> None:
            if thread_state.is_pool_disabled or not pool.lock.acquire(blocking=False):
                return run_serial()
            try:
                pool.wake_workers(worker_count, self._target)
                return run_parallel()
            finally:
                pool.lock.release()

        return run_on_pool if worker_count else run_serial

    def profile(self, first_stage: int, stop_stage: int) -> NDArray[np.float64]:
        run = self._prepare_interpreter(first_stage, stop_stage, self._private_mailboxes, timed=True)
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        words = self._commands.tolist()
        ticks = [words[offset + TICKS] for offset in iterate_call_offsets(words, first_stage, stop_stage)]
        return np.array(ticks) * (seconds / max(1, sum(ticks)))

    def _prepare_interpreter(
        self, first_stage: int, stop_stage: int, mailboxes: Mailboxes, timed: bool = False
    ) -> Callable[[], None]:
        address = self._commands.ctypes.data
        call = run_stages(address, address, first_stage, stop_stage, mailboxes.address, timed)
        return prepare_call(call, self._target)
