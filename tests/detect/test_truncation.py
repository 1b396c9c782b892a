"""Reaching max_detections is reported, and staying within it is not."""

import json
import warnings

import numpy as np
import pytest

import besra
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections


@pytest.fixture
def image_path(shared):
    return shared / "images/photos/faces_1.jpg"


@pytest.mark.parametrize(
    ("model", "options"),
    [("ultraface", {}), ("ultraface", {"nms": "gaussian"}), ("ultraface", {"tile": 400}), (None, {})],
    ids=["network", "soft", "tiled", "hog"],
)
def test_flag_and_warning_appear_exactly_when_a_box_is_dropped(shared, image_path, model, options):
    def detect_up_to(max_detections):
        if model:
            return REFERENCE_DETECTIONS[model].open_detector(
                shared, max_detections=max_detections, **options
            )(image_path)
        return besra.Detector(max_detections=max_detections)(shared / "images/photos/street_pedestrians.png")

    with warnings.catch_warnings(action="error", category=besra.TruncationWarning):
        complete = detect_up_to(10_000)
        at_limit = detect_up_to(len(complete))
    with pytest.warns(besra.TruncationWarning, match=f"more than {len(complete) - 1} objects"):
        truncated = detect_up_to(len(complete) - 1)
    assert (complete.is_truncated, at_limit.is_truncated, truncated.is_truncated) == (False, False, True)
    assert_same_detections(at_limit, complete)
    assert_same_detections(truncated, complete[:-1])


def test_a_truncated_tile_is_reported_when_merging_leaves_few_boxes():
    def predict_near_duplicates(outputs, size):
        count = 3 if next(iter(outputs.values())).min() > 0 else 0
        return [[10 + n, 10, 60 + n, 60] for n in range(count)], [0.9] * count, [0] * count

    graph, image = besra.Graph(), np.zeros((100, 180, 3), np.uint8)
    graph.add(besra.graph.operators.Relu(), graph.input("x", (1, 3, 100, 100)))
    image[:, :100] = 255
    recipe = besra.Recipe(head=predict_near_duplicates, mean=0, scale=1, iou=1)
    with pytest.warns(besra.TruncationWarning):
        detections = besra.Detector(graph, recipe=recipe, tile=100, max_detections=2)(image)
    assert len(detections) == 1 and detections.is_truncated


def test_batches_and_streams_report_truncation(shared, image_path):
    detector = REFERENCE_DETECTIONS["ultraface"].open_detector(shared, max_detections=5)
    blank = np.zeros((64, 64, 3), np.uint8)
    with pytest.warns(besra.TruncationWarning):
        assert [x.is_truncated for x in detector([blank, image_path])] == [False, True]
    with pytest.warns(besra.TruncationWarning, match=r"faces_1\.jpg has more than 5") as records:
        assert [(len(x), x.is_truncated) for x in detector.stream([image_path] * 2)] == [(5, True)] * 2
    assert len(records) == 1


@pytest.mark.parametrize("format", ["table", "jsonl", "csv", "coco"])
def test_command_reports_truncation(run_command, shared, image_path, format):
    flags = [
        "--model",
        shared / REFERENCE_DETECTIONS["ultraface"].files[0],
        "--format",
        format,
        "--max-detections",
        5,
    ]
    status, output, errors = run_command("detect", image_path, *flags)
    assert status == 0 and errors.count("\n") == 1
    assert errors.startswith(f"besra: warning: {image_path} has more than 5 objects")
    if format == "jsonl":
        assert json.loads(output)["is_truncated"] is True
    if format == "table":
        assert "5 objects, and more" in output


@pytest.mark.filterwarnings("ignore::besra.TruncationWarning")
@pytest.mark.parametrize("max_detections", [1, 2, 3, 4])
def test_nan_boxes_do_not_count_towards_the_limit(max_detections):
    def predict_nan_boxes_first(outputs, size):
        boxes = [[np.nan, 0, 9, 9]] * 2 + [[x, 0, x + 9, 9] for x in (0, 10, 20)]
        return boxes, [0.9, 0.8, 0.7, 0.6, 0.5], [0] * 5

    graph, image = besra.Graph(), np.zeros((32, 32, 3), np.uint8)
    graph.add(besra.graph.operators.Relu(), graph.input("x", (1, 3, 32, 32)))
    recipe = besra.Recipe(head=predict_nan_boxes_first, mean=0, scale=1)
    detector = besra.Detector(graph, recipe=recipe, max_detections=max_detections)
    for detections in [detector(image), *detector([image] * 3)]:
        assert detections.xyxy[:, 0].tolist() == [0, 10, 20][:max_detections]
        assert detections.is_truncated == (max_detections < 3)
