"""Evaluation on datasets with known metrics."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import besra
from besra.datasets import Dataset
from besra.datasets.labels import COCO as COCO_LABELS
from besra.datasets.labels import COCO_IDS, COCO_WITH_GAPS, DARKNET_COCO
from besra.evaluation.class_matching import match_classes
from tests.support.detectors import REFERENCE_DETECTIONS

IMAGE_SIZE = 400


def build_grid(count):
    """Return disjoint boxes as xywh."""
    return np.array([[10 * (index % 40), 10 * (index // 40), 8, 8] for index in range(count)], float)


def build_detector(boxes, class_ids, labels=None, **keywords):
    """Return a graph and keywords for a detector that outputs the xywh `boxes`, by descending score."""

    def predict(outputs, size):
        return besra.ops.box_convert(boxes, "xywh", "xyxy"), np.linspace(0.9, 0.5, len(boxes)), class_ids

    graph = besra.Graph()
    graph.add(besra.graph.operators.Relu(), graph.input("x", (1, 3, IMAGE_SIZE, IMAGE_SIZE)))
    recipe = besra.Recipe(head=predict, mean=0, scale=1, labels=labels)
    return graph, {"recipe": recipe, "confidence": 0.25} | keywords


def write_coco(directory, boxes, category_ids, names):
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE)).save(directory / "1.png")
    annotations = [
        {"id": index, "image_id": 1, "category_id": category_id, "bbox": box, "area": 64, "iscrowd": 0}
        for index, (box, category_id) in enumerate(zip(boxes.tolist(), category_ids, strict=True), 1)
    ]
    categories = [{"id": category_id, "name": name} for category_id, name in names.items()]
    content = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "annotations": annotations,
        "categories": categories,
    }
    (path := directory / "labels.json").write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["A+", "A-"], ["A+", "A-"]),
        (["1.5", "15"], ["1.5", "15"]),
        (["1-5", "1 5"], ["1-5", "1 5"]),
        (["a", "A"], ["a", "A"]),
        (["+", "-"], ["+", "-"]),
        (["hot dog", "hotdog"], ["hot dog", "hotdog"]),
        (["1", "0"], ["1", "0"]),
        (["Traffic_Light", "tv/monitor"], ["traffic light", "tvmonitor"]),
        (["caf\xe9", "class 1"], ["cafe\u0301", "class_1"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_similar_names_stay_separate_classes(tmp_path, labels, names):
    path = write_coco(tmp_path, build_grid(2), [1, 0], {1: names[0], 0: names[1]})
    graph, keywords = build_detector(build_grid(2), [0, 1], labels)
    scores = besra.evaluate(graph, path, **keywords)
    assert [x.ap for x in scores.classes] == pytest.approx([1, 1])


def test_a_similar_name_does_not_match_a_missing_class(tmp_path):
    path = write_coco(tmp_path, build_grid(2), [1, 2], {1: "A-", 2: "B"})
    graph, keywords = build_detector(build_grid(2), [0, 1], ["A+", "B"])
    with pytest.warns(UserWarning, match="lacks these classes, so they score 0: 'A-'"):
        assert [x.ap for x in besra.evaluate(graph, path, **keywords).classes] == pytest.approx([0, 1])


@pytest.mark.parametrize(("labels", "class_ids"), [(["crane"], [0, 0]), (["crane", "crane"], [0, 1])])
def test_categories_with_duplicate_names(tmp_path, labels, class_ids):
    path = write_coco(tmp_path, build_grid(2), [3, 7], {3: "crane", 7: "crane"})
    graph, keywords = build_detector(build_grid(2), class_ids, labels)
    scores = besra.evaluate(graph, path, **keywords)
    assert scores.map == pytest.approx(1) and len(scores.classes) == len(labels)


def test_a_threshold_that_cannot_be_bypassed_is_reported(tmp_path):
    path = write_coco(tmp_path, build_grid(2), [0, 0], {0: "face"})
    graph, keywords = build_detector(build_grid(2), [0, 0], ["face"])
    with pytest.warns(UserWarning, match="no box scored below 0.500"):
        besra.evaluate(graph, path, recipe=keywords["recipe"])


def test_coco_classes_match_by_name_before_position():
    names = dict(zip(COCO_IDS, COCO_LABELS, strict=True)) | {1: "bicycle", 2: "person"}
    dataset = Dataset([], names, [])
    categories = match_classes(DARKNET_COCO, range(80), dataset).categories
    assert list(map(categories.get, range(80))) == [2, 1, *COCO_IDS[2:]]
    with_gaps = match_classes(COCO_WITH_GAPS, range(90), Dataset([], dict(enumerate(DARKNET_COCO)), []))
    assert [with_gaps.categories[x - 1] for x in COCO_IDS] == list(range(80))
    unlabeled = match_classes(None, range(80), dataset).categories
    assert list(unlabeled.values()) == COCO_IDS


def test_classes_limits_the_mean_to_those_classes(run_command, shared, tmp_path):
    coco128 = shared / "images/coco128"
    for path in sorted((coco128 / "images").iterdir())[:8]:
        shutil.copy(path, tmp_path)
        shutil.copy(coco128 / "labels" / f"{path.stem}.txt", tmp_path)
    (tmp_path / "classes.txt").write_text("\n".join(COCO_LABELS))
    model = shared / REFERENCE_DETECTIONS["yolox"].files[0]
    expected = besra.evaluate(model, tmp_path, max_detections=10_000).classes[0]
    status, output, errors = run_command("eval", tmp_path, "--model", model, "--classes", "person")
    assert (status, errors, expected.label) == (0, "", "person") and expected.ap > 0.1
    assert f"mAP {expected.ap:.3f}, mAP50 {expected.ap50:.3f}" in output and "chair" not in output
    with pytest.raises(besra.Error, match="no objects of the selected classes"):
        besra.evaluate(model, tmp_path, classes="zebra")


@pytest.mark.parametrize("limit", [{}, {"max_detections": 5000}])
@pytest.mark.filterwarnings("error")
def test_exact_predictions_for_a_dense_image_have_map_1(tmp_path, limit):
    boxes = build_grid(1334)
    path = write_coco(tmp_path, boxes, [1] * len(boxes), {1: "face"})
    graph, keywords = build_detector(boxes, [0] * len(boxes), ["face"], **limit)
    scores = besra.evaluate(graph, path, **keywords)
    assert (scores.map, scores.classes[0].recall) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("object_count", "max_detections", "coco_limit"), [(60, 300, 100), (60, 400, 400), (400, 300, 300)]
)
def test_limits_agree_with_pycocotools(tmp_path, recwarn, object_count, max_detections, coco_limit):
    boxes = build_grid(400)
    objects = np.random.default_rng(0).permutation(boxes)[:object_count]
    path = write_coco(tmp_path, objects, [0] * object_count, {0: "face"})
    graph, keywords = build_detector(boxes, [0] * len(boxes), ["face"], max_detections=max_detections)
    actual = besra.evaluate(graph, path, **keywords).map
    assert [x.category for x in recwarn] == [besra.TruncationWarning] * (max_detections < len(boxes))
    besra.save(besra.Detector(graph, **keywords), tmp_path / "1.png", tmp_path / "results.json")
    reference = COCOeval(
        ground_truth := COCO(path), ground_truth.loadRes(str(tmp_path / "results.json")), "bbox"
    )
    reference.params.maxDets = [coco_limit]
    reference.evaluate()
    reference.accumulate()
    assert actual == pytest.approx(reference.eval["precision"][:, :, 0, 0, 0].mean())
