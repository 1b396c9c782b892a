"""A detector in host applications (threads, processes, signals), and the cache that they share."""

import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from besra.jit.target import get_supported_targets
from tests.support.detectors import REFERENCE_DETECTIONS, to_rows
from tests.support.engine import run_python

DETECT_SCRIPT = "import besra, sys; print(besra.Detector(sys.argv[1])(sys.argv[2]).xyxy[0].round())"


@pytest.fixture
def dynamic_model_files(shared):
    return shared / "models/onnx-yunet/yunet_n_dynamic.onnx", shared / "images/photos/faces_2.jpg"


@pytest.fixture
def small_model_files(shared):
    return shared / REFERENCE_DETECTIONS["ultraface"].files[0], shared / "images/photos/faces_2.jpg"


def test_eight_threads_get_the_serial_results(shared):
    detector, image = (
        REFERENCE_DETECTIONS["yolox"].open_detector(shared),
        Image.open(shared / "images/photos/dog.jpg"),
    )
    frames = [np.asarray(image.resize((300 + 20 * index, 400))) for index in range(24)] * 3
    with ThreadPoolExecutor(8) as threads:
        actual = [to_rows(x).tolist() for x in threads.map(detector, frames)]
    assert actual == [to_rows(detector(x)).tolist() for x in frames]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_detector_can_be_sent_to_other_processes(small_model_files, method):
    script = """
        import besra, multiprocessing, sys
        detector = besra.Detector(sys.argv[1])
        expected = detector(sys.argv[2]).records()
        with multiprocessing.get_context(sys.argv[3]).Pool(2) as pool:
            results = pool.map(detector, [sys.argv[2]] * 4)
            print(bool(expected) and all(x.records() == expected for x in results))
    """
    assert run_python(script, *small_model_files, method) == "True\n"


def test_idle_workers_use_no_cpu(small_model_files):
    script = """
        import besra, sys, time
        besra.Detector(sys.argv[1], threads=2)(sys.argv[2])
        time.sleep(0.2)
        start = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - start)
    """
    assert float(run_python(script, *small_model_files)) < 0.02


@pytest.mark.linux
def test_sigint_ends_a_program_with_a_busy_daemon_thread(small_model_files):
    script = """if True:
        import besra, sys, threading
        detector = besra.Detector(sys.argv[1])
        threading.Thread(target=lambda: all(detector(sys.argv[2]) for _ in iter(int, 1)), daemon=True).start()
        while True:
            print(len(detector(sys.argv[2])), flush=True)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, *small_model_files], **pipes) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=20)[1] and child.returncode == -signal.SIGINT


@pytest.mark.linux
def test_signals_are_handled_during_a_long_run():
    """Signals that arrive during one native call are coalesced, and handled after it."""
    script = """
        import besra, signal
        from besra.graph import Graph, operators as ops

        graph = Graph()
        graph.add(ops.MatMul(), x := graph.input("x", (4096, 4096)), x)
        network, handled = besra.load(graph, threads=1), []
        inputs, _ = network.example_inputs(), network.workspace_bytes  # which compiles it
        signal.signal(signal.SIGVTALRM, lambda *_: handled.append(1))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
        network.run(inputs)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(len(handled))
    """
    assert int(run_python(script)) > 4


@pytest.mark.linux
@pytest.mark.parametrize(
    "statement",
    [
        "network.run(np.zeros((1, 3, 32 * (1 + n % 14), 32 * (1 + n // 14)), 'f'))",
        "besra.Detector(model, size=320)(image)",
    ],
)
@pytest.mark.slow("network.run")
def test_memory_is_flat_over_two_hundred_shapes_or_loads(dynamic_model_files, tmp_path, statement):
    script = f"""
        import besra, numpy as np, resource, sys
        model, image = sys.argv[1:]
        network = besra.load(model)
        for n in range(199, -1, -1):
            {statement}
            if n in (150, 0):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    early_peak, late_peak = map(int, run_python(script, *dynamic_model_files).split())
    assert late_peak < 1.1 * early_peak


@pytest.mark.linux
def test_the_cache_survives_a_kill_and_simultaneous_first_runs(small_model_files, tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(cache := tmp_path / "cache"))
    kill = "import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9); "
    assert subprocess.run(
        [sys.executable, "-c", kill + DETECT_SCRIPT, *small_model_files]
    ).returncode == -9 and any(cache.iterdir())
    with ThreadPoolExecutor(3) as threads:
        assert (
            len(
                {
                    *threads.map(lambda _: run_python(DETECT_SCRIPT, *small_model_files), range(3)),
                    run_python(DETECT_SCRIPT, *small_model_files),
                }
            )
            == 1
        )


@pytest.mark.linux
@pytest.mark.slow
def test_a_full_disk_and_another_cpu_cost_only_time(small_model_files, tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep bytecode that the limit has cut
    file_size_limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (2000, 2000)); "
    results = {
        run_python(file_size_limit + DETECT_SCRIPT, *small_model_files),
        run_python(DETECT_SCRIPT, *small_model_files),
    }
    before = set(tmp_path.iterdir())
    monkeypatch.setenv("BESRA_ISA", list(get_supported_targets())[-1])
    assert len(results | {run_python(DETECT_SCRIPT, *small_model_files)}) == 1
    assert set(tmp_path.iterdir()) > before or len(get_supported_targets()) == 1


@pytest.mark.linux
def test_code_in_the_object_format_of_macos_loads_and_runs(small_model_files, tmp_path, monkeypatch):
    """A kernel takes one pointer and calls no library, so it runs here too."""
    expected = run_python(DETECT_SCRIPT, *small_model_files)
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    macos_prelude = """
import llvmlite.binding as llvm
machine = llvm.get_process_triple().split("-")[0]
llvm.get_process_triple = lambda: f"{machine}-apple-darwin23"
"""
    assert run_python(macos_prelude + DETECT_SCRIPT, *small_model_files) == expected
