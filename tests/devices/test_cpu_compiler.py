"""Parallel compilation, and loading object files without LLVM."""

import os
import threading

import numpy as np
import pytest

from besra.devices import Cpu
from besra.devices.cpu import compiler
from besra.devices.cpu.elf_loader import load_elf_object
from besra.jit import F32Ptr, host, kernel
from besra.jit.target import select_target
from besra.jit.values import literal
from besra.support import disk_cache
from tests.support.engine import run_python
from tests.support.onnx_cases import make_input, make_op_case, save_model

needs_x86_linux = pytest.mark.skipif(
    not host.get_host_info().triple.startswith("x86_64-unknown-linux"),
    reason="the ELF loader is for x86 Linux",
)


@kernel
def add_constants(values: F32Ptr, constants: tuple[float, ...]) -> None:
    vector = values.load(0, len(constants))
    values.store(0, vector + literal(constants, vector.type))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path / "cache"))


def test_workers_compile_the_same_code_as_one_thread(monkeypatch):
    monkeypatch.setattr(disk_cache, "read_entry", lambda _: None)
    specializations = [add_constants(0, (0.5, 1.5, 2.5, float(i))).specialization for i in range(12)]
    actual, thread_names, target = {}, set(), select_target()

    def compile_uncached(specialization):
        thread_names.add(threading.current_thread().name)
        actual[specialization] = compiler.compile_kernel.__wrapped__(specialization, target)

    compiler.compile_in_parallel(compile_uncached, specializations, thread_count=4)
    assert len(thread_names) > 1
    assert actual == {x: compiler.compile_kernel.__wrapped__(x, target) for x in specializations}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")
def test_a_fork_or_an_interrupt_during_parallel_compilation():
    script = """
        import faulthandler, gc, os, signal, threading, time
        from besra.devices.cpu.compiler import compile_in_parallel
        from besra.support.memory import pause_garbage_collection

        faulthandler.dump_traceback_later(30, exit=True)
        has_started, is_forked, completed = threading.Event(), threading.Event(), []

        def compile_slowly(index):
            has_started.set()
            time.sleep(0.01)

        @pause_garbage_collection()
        def compile_until_forked():
            compile_in_parallel(compile_slowly, range(12), 6)
            is_forked.wait()

        (thread := threading.Thread(target=compile_until_forked)).start()
        has_started.wait()
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)
        is_forked.set()
        thread.join()

        def interrupt_once(index):
            if index == 4:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)
            completed.append(index)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            compile_in_parallel(interrupt_once, range(1000), 2)
        except KeyboardInterrupt:
            print(os.waitpid(child, 0)[1], 4 in completed, len(completed) < 1000, gc.isenabled())
    """
    assert run_python(script).split() == ["0", "True", "True", "True"]


def test_a_program_compiles_when_no_thread_can_start(monkeypatch):
    def raise_thread_limit(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", raise_thread_limit)
    values = np.zeros(2, np.float32)
    calls = [add_constants(values, (1.25, 2.25)), add_constants(values, (10.0, 20.0))]
    launcher = (device := Cpu(2)).create_launcher(device.compile([[calls]], flush_denormals=False))
    launcher.prepare_launch(0, 1)()
    assert values.tolist() == [11.25, 22.25]


@needs_x86_linux
def test_an_object_file_with_an_undefined_symbol_is_left_to_llvm():
    text = "define double @sine(double %x) { %y = call double @sin(double %x)\n ret double %y }"
    module = compiler.optimize_module(text + "\ndeclare double @sin(double)", target := select_target())
    assert load_elf_object(compiler._get_target_machine(target).emit_object(module)) is None


@needs_x86_linux
def test_a_warm_start_does_not_load_llvm(tmp_path):
    path = save_model(make_op_case("Sigmoid", make_input(1, 40)).model, tmp_path)
    script = """
        import sys, numpy, besra
        y = besra.load(sys.argv[1], threads=1).run(numpy.ones((1, 40), "f4"))["y"]
        print("llvmlite.binding" in sys.modules, abs(y - 1 / (1 + numpy.exp(-1))).max() < 1e-6)
    """
    assert [run_python(script, path).split() for _ in range(2)] == [["True", "True"], ["False", "True"]]


def test_another_cpu_does_not_get_the_cached_features(monkeypatch):
    for cpu_id, queried, expected in [("a", "avx2", "avx2"), ("b", "sse3", "sse3"), ("a", "sse3", "avx2")]:
        monkeypatch.setattr(host, "_identify_cpu", lambda cpu_id=cpu_id: cpu_id)
        monkeypatch.setattr(host, "_query_llvm", lambda name=queried: host.HostInfo("x86_64", {name: True}))
        assert host.get_host_info.__wrapped__().features == {expected: True}
