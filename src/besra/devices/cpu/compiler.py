"""Compiles kernels to machine code with LLVM, and loads that code into the process.

LLVM is imported on first use, since a warm start may not need it.
"""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from typing import Any

import llvmlite

from besra.devices.cpu.command_buffer import encode_arguments
from besra.devices.cpu.elf_loader import load_elf_object
from besra.jit import Call, KernelSpecialization
from besra.jit.codegen_llvm import generate_llvm_ir
from besra.jit.host import get_host_info
from besra.jit.target import Target
from besra.support import disk_cache

_PLACEHOLDER = "KERNEL"
# On Windows, kernels call the system's stack probe, and COFF objects share their constants. Both can be
# beyond the range of a 32-bit displacement. llvmlite's default there is ELF with 64-bit addresses.
_CODE_MODEL = {} if os.name == "nt" else {"reloc": "pic", "codemodel": "small"}
_MAX_WORKERS = 6  # tracing holds the GIL, and is a sixth of the work
_CONCURRENT_FUNCTIONS = ("LLVMPY_RunNewFunctionPassManager", "LLVMPY_TargetMachineEmitToMemory")
"""llvmlite's functions that take most of the time, and access only the context and machine that they get."""


class _LlvmState:
    """The LLVM objects that only one thread at a time may use."""

    def __init__(self) -> None:
        self.get_context = cache(lambda: _import_llvm().create_context())
        self.get_target_machine = cache(lambda features: _create_target_machine(features))


class _WorkerState(threading.local):
    is_active = False
    llvm = _LlvmState()
    """Each worker of `compile_in_parallel` has its own. The other threads share one, under a lock."""


class _WorkerExemptLock:
    """Wraps a lock that the workers of `compile_in_parallel` need not acquire."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if not _worker.is_active:
            self._lock.__enter__()

    def __exit__(self, *exception: object) -> None:
        if not _worker.is_active:
            self._lock.__exit__(*exception)


_worker = _WorkerState()
_compile_lock, _load_lock = threading.RLock(), threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a call
    for _lock in (_compile_lock, _load_lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_addresses: dict[str, int] = {}


def generate_source(specialization: KernelSpecialization, target: Target) -> str:
    return generate_llvm_ir(_PLACEHOLDER, specialization.trace(), target.architecture)


@cache
def compile_kernel(specialization: KernelSpecialization, target: Target) -> tuple[str, bytes]:
    """Return the kernel's name and its object file."""
    text = generate_source(specialization, target)
    toolchain = _CODE_MODEL, llvmlite.__version__, get_host_info().triple
    name = f"{specialization.function.__name__}_{disk_cache.compute_key(text, target, *toolchain)}"
    if cached := disk_cache.read_entry(name):
        return name, bytes(cached)
    with (
        _WorkerExemptLock(_compile_lock),
        optimize_module(text.replace(_PLACEHOLDER, name), target) as module,
    ):
        object_file = _get_target_machine(target).emit_object(module)
    disk_cache.write_entry(name, object_file)
    return name, object_file


def compile_in_parallel(
    compile_one: Callable[[KernelSpecialization], object],
    specializations: Collection[KernelSpecialization],
    thread_count: int,
) -> None:
    """Call `compile_one`, which must cache its results, ahead of time on up to `thread_count` threads.

    The caller compiles whatever remains after a failure, and so gets the exception.
    """
    if (worker_count := min(thread_count, len(specializations), _MAX_WORKERS)) < 2:
        return
    pending, is_finishing = deque(specializations), threading.Event()

    def run_worker() -> None:
        _worker.is_active, _worker.llvm = True, _LlvmState()
        with suppress(Exception):  # including the IndexError of the empty queue
            while True:
                compile_one(pending.popleft())
        is_finishing.set()

    # ThreadPoolExecutor would deadlock with a fork, which holds its lock while it waits for `_compile_lock`.
    workers = [threading.Thread(target=run_worker, name=f"besra-compiler-{i}") for i in range(worker_count)]
    with _compile_lock:
        try:
            with suppress(RuntimeError):  # the process is at its thread limit
                for worker in workers:
                    worker.start()
                is_finishing.wait()  # an interrupted `join` could not be repeated
        finally:
            pending.clear()
            for worker in filter(threading.Thread.is_alive, workers):
                worker.join()


def optimize_module(text: str, target: Target) -> Any:
    llvm, machine = _import_llvm(), _get_target_machine(target)
    module = llvm.parse_assembly(text, _worker.llvm.get_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # past this point, invalid IR would abort the process
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = False  # kernels unroll explicitly
    passes = llvm.create_pass_builder(machine, tuning)
    # The module pipeline adds inlining and vectorization, which kernels do not need, at 1.4 times the cost.
    passes.getFunctionPassManager().run(next(module.functions), passes)
    return module


def load_kernel(name: str, object_file: bytes) -> int:
    """Return the kernel's address. Kernels are never unloaded, as they are few and small."""
    with _load_lock:
        if name not in _addresses:
            if loaded := load_elf_object(object_file):
                memory, _addresses[name] = loaded
                leak_reference(memory)
            else:
                _get_engine().add_object_file(_import_llvm().ObjectFileRef.from_data(object_file))
                _get_engine().finalize_object()
                _addresses[name] = _get_engine().get_function_address(name)
        return _addresses[name]


@cache
def _get_entry_point(specialization: KernelSpecialization, target: Target) -> Callable[[Any], None]:
    """Return the kernel as a function of its argument array. It runs without the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load_kernel(*compile_kernel(specialization, target)))


def prepare_call(call: Call, target: Target) -> Callable[[], None]:
    """Return a function that runs `call` on the calling thread. Its array arguments must stay alive."""
    words = encode_arguments(call)
    return partial(_get_entry_point(call.specialization, target), (ctypes.c_int64 * len(words))(*words))


def leak_reference(memory: object) -> None:
    """Never free `memory`: a worker may still be in a kernel while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))


@cache
def _import_llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # llvmlite serializes all calls, although LLVM is thread-safe across contexts.
    with suppress(AttributeError):  # if its private lock changes, compilation is merely serial
        for function in (getattr(llvm.ffi.lib, name) for name in _CONCURRENT_FUNCTIONS):
            function._lock = _WorkerExemptLock(function._lock)
    return llvm


def _create_target_machine(features: str = "") -> Any:
    host = _import_llvm().Target.from_triple(get_host_info().triple)
    return host.create_target_machine(features=features, opt=2, jit=True, **_CODE_MODEL)


def _get_target_machine(target: Target) -> Any:
    return _worker.llvm.get_target_machine(target.features)


@cache
def _get_engine() -> Any:
    llvm = _import_llvm()
    # llvmlite's memory manager keeps a kernel beside its constants, as the small code model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(), use_lmm=True)
    leak_reference(engine)
    return engine
