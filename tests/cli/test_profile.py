"""`besra profile` accounts for all of a call's time."""

import re
import time

import numpy as np
import pytest

import besra
from besra.cli.profile import _apportion_call
from besra.detect.predictors import HostTiming
from besra.runtime.plan import LayerInfo
from tests.support.small_detectors import build_yolox, write_files

HEAD_SECONDS = 0.005


@pytest.fixture
def small_model(tmp_path):
    return write_files(tmp_path, build_yolox())[0][0]


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_the_rows_sum_to_the_call(run_command, small_model, device):
    status, output, _ = run_command("profile", small_model, "--runs", 2, "--threads", 1, "--device", device)
    rows = re.findall(r"^(.+?)  .* (\d+\.\d{3}) ", output, re.MULTILINE)
    names, (*parts, total) = [name for name, _ in rows], [float(ms) for _, ms in rows]
    assert (status, names[-3:]) == (0, ["inputs and results", "other overhead", "one call"])
    assert sum(parts) == pytest.approx(total, abs=0.0005 * len(rows))
    assert f"One call takes {total:.3f} ms" in output


def test_a_head_function_its_second_plan_and_every_tile_are_timed(small_model):
    def find_box(outputs, size):
        time.sleep(HEAD_SECONDS)
        return [[1, 1, 9, 9]], [0.9], [0]

    recipe = besra.Recipe(head=find_box, mean=0, scale=1)
    detector = besra.Detector(small_model, recipe=recipe, tile=64, tile_overlap=0, threads=1)
    seconds = {layer.name: x for layer, x in detector.profile(np.zeros((64, 128), np.uint8), runs=2)}
    assert list(seconds)[-4:] == ["head function", "threshold and NMS", "inputs and results", "merge tiles"]
    assert seconds["head function"] >= 3 * HEAD_SECONDS > seconds["threshold and NMS"] > 0


@pytest.mark.parametrize(
    ("call_seconds", "expected"),
    [(12, ([6, 2, 1, 1], 2)), (6, ([3, 1, 1, 1], 0)), (1, ([0, 0, 0.5, 0.5], 0))],
)
def test_only_native_layers_are_scaled_to_a_parallel_call(call_seconds, expected):
    steps = [(LayerInfo("", name, (), 0), x) for name, x in [("Conv", 6), ("Nms", 2), ("Pad in NumPy", 1)]]
    assert _apportion_call([*steps, (HostTiming("", "Python", (), 0), 1)], call_seconds) == expected
