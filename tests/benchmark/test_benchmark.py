"""besra benchmark"""

import json
import math
import textwrap
import time

import numpy as np
import onnx
import onnx.parser
import pytest

from besra.benchmark import engines, worker
from besra.benchmark.agreement import measure_error
from besra.formats import read_model
from besra.support import timing
from tests import ROOT_DIRECTORY

RELEASED_DIRECTORY = ROOT_DIRECTORY / "tests/integration/released/432bef8"
FAST = "--threads", 1, "--rounds", 1


def write_model(path, signature="(float[N,L] x) => (float[N,L] y)", body="y = Relu(x)"):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> m {signature} {{ {body} }}'), path
    )
    return path


@pytest.fixture
def install_peer(tmp_path, monkeypatch):
    """A function that makes a mock the only peer. Its argument is the body of `run(inputs)`."""

    def install(body):
        source = f"""
            import os
            from besra.benchmark.engines import LoadedEngine

            __version__ = "1.0"

            def run(inputs):
                {body}

            def load(request):
                return LoadedEngine(run, "cpu")
        """
        name = f"mock_peer_{tmp_path.name}"
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(engines, "PEERS", {name: __import__(name).load})

    return install


def run_json(run_command, *arguments):
    code, out, _ = run_command("benchmark", *arguments, *FAST, "--format", "json")
    return code, json.loads(out)


def test_a_network_with_dynamic_shapes_agrees_with_onnx_runtime(run_command, tmp_path):
    code, report = run_json(run_command, write_model(tmp_path / "m.onnx"), "--shape", "x=2x50")
    rows = {(x["engine"], x["precision"]): x for x in report["measurements"]}
    peer, ours = rows["onnxruntime", "fp32"], rows["besra", "fp32"]
    assert (code, report["threads"], report["input_shapes"]) == (0, 1, {"x": [2, 50]})
    assert ours["agrees"] and ours["relative_error"] == 0 and ("onnxruntime", "half") not in rows
    assert 0 < ours["speedup"] <= peer["seconds"] / ours["seconds"]


@pytest.mark.slow
def test_a_detector_is_timed_in_each_precision_and_from_frame_to_boxes(run_command):
    files = "yolox.onnx", "yolox.int8.onnx", "images/a.png"
    model, quantized, image = (RELEASED_DIRECTORY / name for name in files)
    code, out, _ = run_command("benchmark", model, "--int8", quantized, "--image", image, *FAST)
    rows = [tuple(line.split()[:3]) for line in out.splitlines()]
    assert code == 0 and "DISAGREE" not in out and "from the decoded image to boxes" in out
    assert {(task, x, "besra") for task in ("network", "detect") for x in ("fp32", "int8")} <= set(rows)
    assert ("network", "int8", "onnxruntime") in rows


@pytest.mark.slow
def test_peers_get_another_format_as_an_export(run_command, shared):
    weights, cfg = (shared / f"models/darknet-yolo-fastest/yolo-fastest-1.1.{x}" for x in ("weights", "cfg"))
    code, report = run_json(run_command, weights, "--config", cfg, "--size", 96, "--precision", "fp32")
    assert code == 0 and list(report["input_shapes"].values()) == [[1, 3, 96, 96]]
    assert all(x["agrees"] for x in report["measurements"])


def test_a_disagreement_is_an_error_and_gives_no_speedup(run_command, install_peer, tmp_path):
    install_peer('return {"y": inputs["x"] * 1.01}')
    arguments = write_model(tmp_path / "m.onnx"), "--shape", "x=2x50", "--precision", "fp32"
    code, out, error = run_command("benchmark", *arguments, *FAST)
    assert code == 1 and out.count("DISAGREE") == 2 and "disagree" in error and "0x " not in out


@pytest.mark.parametrize(
    ("body", "failure"), [("os._exit(7)", "ended with status 7"), ("raise KeyError('op')", "KeyError: 'op'")]
)
@pytest.mark.slow("KeyError")
def test_a_peer_that_fails_does_not_stop_the_others(run_command, install_peer, tmp_path, body, failure):
    install_peer(body)
    code, report = run_json(
        run_command, write_model(tmp_path / "m.onnx"), "--shape", "x=2x50", "--precision", "fp32"
    )
    peer, ours = report["measurements"]
    assert code == 0 and failure in peer["failure"] and peer["seconds"] is None
    assert ours["seconds"] > 0 and ours["speedup"] is ours["agrees"] is None


def test_a_turn_ends_only_once_the_threads_stop_spinning(monkeypatch):
    cpu_times = iter([0, 0.02, 0.02, 0.04, 0.04, 0.04, 9])
    monkeypatch.setattr(time, "process_time", lambda: next(cpu_times))
    worker._wait_until_idle()
    assert list(cpu_times) == [9]


def test_turns_alternate_and_the_best_counts():
    calls, times = [], iter([3, 9, 1, 8, 2, 7])
    turns = {name: lambda name=name: calls.append(name) or next(times) for name in "ab"}
    assert timing.interleave_turns(turns, 3) == {"a": 1, "b": 7} and "".join(calls) == "ababab"


def test_only_a_model_that_sorts_may_reorder_its_outputs(tmp_path):
    plain = read_model(write_model(tmp_path / "plain.onnx"))
    body = "k = Constant<value = int64[1] {3}>() y, i = TopK(x, k)"
    sorting = read_model(write_model(tmp_path / "sorting.onnx", body=body))

    def compare(graph, actual):
        return measure_error(graph, {"y": np.float32([1.5, 2, 3])}, {"y": np.float32(actual)}, "fp32")

    assert compare(plain, [1.5, 2, 3]) == compare(sorting, [3, 2, 1.5]) == 0
    assert compare(plain, [3, 2, 1.5]) > 0.5 and compare(sorting, [1.5, 3]) == 1 / 3
    assert compare(plain, [1.5, 2]) == compare(plain, [1.5, 2, np.nan]) == math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "has no fixed size"),
        (["--shape", "x=2x0"], "--shape must be"),
        (["--shape", "z=2x3"], "there is no input 'z'"),
        (["--shape", "x=99999x99999"], "too large"),
        (["--shape", "x=2x3", "--precision", "int8"], "pass a quantized file as --int8"),
        (["--int8", RELEASED_DIRECTORY / "yolox.onnx"], "is not quantized"),
        (["--image", RELEASED_DIRECTORY / "images/a.png"], "an image has 4 axes"),
        (["--rounds", 0], "--rounds must be a positive integer"),
    ],
)
def test_invalid_arguments_name_their_remedy(run_command, tmp_path, arguments, message):
    code, out, error = run_command("benchmark", write_model(tmp_path / "m.onnx"), *arguments)
    assert (code, out) == (1, "") and message in error


def test_wrong_scores_disagree_beside_large_coordinates(tmp_path):
    graph, random = read_model(write_model(tmp_path / "m.onnx")), np.random.default_rng(0)
    boxes, scores = random.uniform(0, 640, (1, 4, 500)), random.random((1, 3, 500)) ** 20
    expected, actual = ({"y": np.hstack([boxes, x])} for x in (scores, scores[:, ::-1]))
    assert measure_error(graph, expected, expected, "half") == 0
    assert measure_error(graph, expected, actual, "half") > 1


@pytest.mark.slow
def test_the_peers_also_run_in_higher_precisions_than_the_selected_one(run_command):
    model, quantized = (RELEASED_DIRECTORY / name for name in ("yolox.onnx", "yolox.int8.onnx"))
    code, report = run_json(run_command, model, "--int8", quantized, "--precision", "int8")
    rows = {(x["engine"], x["precision"]) for x in report["measurements"]}
    assert code == 0 and ("onnxruntime", "fp32") in rows and ("besra", "fp32") not in rows
