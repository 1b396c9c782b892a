"""Concurrent callers, the thread pool, and fork."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import besra
from besra.devices.cpu.thread_pool import count_allowed_cpus
from tests.support.engine import GraphBuilder, run_python
from tests.support.onnx_cases import make_input, make_op_case, make_weights, save_model


@pytest.fixture
def model(tmp_path):
    """A model that is large enough to be split among threads."""
    return save_model(
        make_op_case("Conv", make_input(1, 16, 64, 64), make_weights(16, 16, 3, 3)).model, tmp_path
    )


def test_threads_share_a_network_from_its_first_run(poisoned_memory):
    builder = GraphBuilder()
    builder.add_conv(
        builder.add_depthwise(builder.add_conv(builder.add_random_input(1, 3, 40, 40), 24, 3)), 8, name="y"
    )
    images = [builder.sample_normal(1, 3, 40 + index % 3, 40) for index in range(12)]
    net, single_threaded = besra.load(builder, threads=2), besra.load(builder, threads=1)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(net.run, images * 20))
    np.testing.assert_equal(results, list(map(single_threaded.run, images)) * 20)


def test_a_run_restores_the_callers_denormal_mode(model):
    net = besra.load(model)
    net.run(net.example_inputs())
    assert (np.float32([2e-38]) / np.float32(4)).view(np.int32) > 0


SCRIPT_PRELUDE = """
    import os, sys, threading, numpy, besra

    def run_network(net):
        return net.run(numpy.ones((1, 16, 64, 64), "f4"))["y"]

    def count_workers():
        return sum(thread.name.startswith("besra") for thread in threading.enumerate())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize("cpu_count", [1, 2])
def test_the_affinity_mask_limits_the_worker_count(model, cpu_count):
    script = f"""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cpu_count}])
    for threads in (1, None, 8):
        run_network(besra.load(sys.argv[1], threads=threads))
        print(count_workers())
    """
    worker_count = str(min(cpu_count, count_allowed_cpus()) - 1)
    assert run_python(SCRIPT_PRELUDE + script, model).split() == ["0", worker_count, worker_count]


@pytest.mark.linux
def test_the_caller_runs_all_tasks_if_no_thread_can_start(model):
    script = """
    expected = run_network(besra.load(sys.argv[1], threads=1))
    threading.stack_size(2**60)
    print((run_network(besra.load(sys.argv[1], threads=2)) == expected).all(), count_workers())
    """
    assert run_python(SCRIPT_PRELUDE + script, model).split() == ["True", "0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_of_a_fork_runs_and_compiles_while_its_parent_is_busy(model):
    script = """
    import signal

    def run_until_done():
        while not done.is_set():
            run_network(net)

    net, done = besra.load(sys.argv[1], threads=2), threading.Event()
    expected, parent_worker_count = run_network(net), count_workers()
    threading.Thread(target=run_until_done).start()
    for _ in range(3):
        if not (child := os.fork()):
            signal.alarm(50)  # A child that hangs must not outlive the test.
            uint8_result = net.run(numpy.ones((1, 16, 64, 64), "u1"))["y"]
            is_equal = (run_network(net) == expected).all() and (uint8_result == expected).all()
            os._exit(0 if is_equal and count_workers() == parent_worker_count else 1)
        print(os.waitpid(child, 0)[1])
    done.set()
    print((run_network(net) == expected).all())
    """
    assert run_python(SCRIPT_PRELUDE + script, model).split() == ["0", "0", "0", "True"]


@pytest.mark.parametrize(
    ("files", "cpu_count"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_cgroup_quota_limits_the_cpu_count(tmp_path, monkeypatch, files, cpu_count):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setitem(count_allowed_cpus.__globals__, "Path", lambda _, name: tmp_path / name)
    uncached = count_allowed_cpus.__globals__["_read_cpu_quota"].__wrapped__
    monkeypatch.setitem(count_allowed_cpus.__globals__, "_read_cpu_quota", uncached)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert count_allowed_cpus() == cpu_count
