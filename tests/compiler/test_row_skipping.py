"""Rows that a frame does not need are skipped, without changing any detection."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from besra.compiler.cpu import backend, blank_rows
from besra.graph import operators as ops
from besra.runtime import plan_cache
from tests.fuzz.random_graphs import LetterboxedGraph
from tests.support.detectors import REFERENCE_DETECTIONS, to_rows
from tests.support.engine import EAGER_FUSION, TEST_OPTIONS, set_default_options

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture
def open_detector(shared, monkeypatch):
    """A function that compiles a detector. It sets the default options, as `Detector` takes none."""
    monkeypatch.setattr(plan_cache, "read_plan", lambda *_: None)
    monkeypatch.setattr(plan_cache, "write_plan", lambda *_: None)

    def open_with_options(name, skip_rows, **keywords):
        set_default_options(monkeypatch, replace(TEST_OPTIONS, skip_rows=skip_rows))
        return REFERENCE_DETECTIONS[name].open_detector(shared, **keywords)

    return open_with_options


@pytest.mark.parametrize(
    ("name", "threads", "confidence"),
    [
        *[("yolox", 1, 0.3), ("yolox", 3, 0.001), ("yolov8n", 2, 0.1), ("yunet", 1, 0.01)],
        *[("yolov3-tiny", 1, 0.1), ("res10", 2, 0.1), ("nanodet", 1, 0.2)],
    ],
)
@pytest.mark.slow("yolov8n", "yolov3-tiny", "res10")
def test_row_skipping_changes_no_detection(shared, open_detector, name, threads, confidence):
    """The frames differ in shape, so the rows that one skips hold stale values from the previous one."""
    keywords = {"threads": threads, "confidence": confidence, "max_detections": 20}
    skipping, dense = (open_detector(name, skip_rows, **keywords) for skip_rows in (True, False))
    image = Image.open(shared / "images/photos" / REFERENCE_DETECTIONS[name].image_name)
    for size in [(640, 360), (300, 500), (640, 200), (640, 400), (640, 361)]:
        actual, expected = to_rows(skipping(frame := image.resize(size))), to_rows(dense(frame))
        assert len(expected) and actual.shape == expected.shape
        # A blank row lacks the rounding error that it would get from the rest of its Winograd tile.
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_blank_rows_do_not_depend_on_the_thread_count_or_the_previous_frame(shared, open_detector):
    first, second = (open_detector("yolox", True, threads=n, confidence=0.05) for n in (1, 3))
    image = Image.open(shared / "images/photos/dog.jpg")
    for size in [(416, 130), (416, 277), (416, 1), (416, 415)]:
        second(image.rotate(90).resize((size[0], 416 - size[1])))
        assert to_rows(first(frame := image.resize(size))).tolist() == to_rows(second(frame)).tolist()


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_after_a_letterbox(seed):
    net = LetterboxedGraph(seed)
    net.override_costs(**EAGER_FUSION if seed % 2 else {})
    net.check_outputs(threads=[1 + seed % 3], tolerance=1e-4)


@pytest.mark.parametrize("total_bytes", [0, 40_000])
def test_maps_beyond_the_memory_limit_compute_all_rows(monkeypatch, total_bytes):
    """The limits exclude the image, and all maps after it."""
    monkeypatch.setattr(blank_rows, "_MAX_TOTAL_BYTES", total_bytes)
    LetterboxedGraph(0).check_outputs(threads=[1], tolerance=1e-4)


def test_a_scale_from_the_whole_frame_leaves_no_row_blank():
    net = LetterboxedGraph(0)
    x = net.maps[0]
    net.output("gated", net.add_conv(net.add(ops.Mul(), x, net.add(ops.ReduceMean((2, 3)), x)), 20, 3))
    net.check_outputs(threads=[1], tolerance=1e-4)


def test_the_box_branches_and_the_first_layers_have_skip_conditions(open_detector, monkeypatch):
    steps, create_scheduler = [], backend.CpuScheduler
    monkeypatch.setattr(
        backend, "CpuScheduler", lambda x, *rest: steps.extend(x) or create_scheduler(x, *rest)
    )
    open_detector("yolov8n", skip_rows=True)
    head_layers = {step.layer.name for step in steps if step.skip_condition and not step.blank_rows}
    assert len(head_layers) == 9 and all("/model.22/cv2." in name for name in head_layers)
    assert {"image", "/model.0/conv/Conv", "/model.5/conv/Conv"} <= {
        x.layer.name for x in steps if x.blank_rows
    }
