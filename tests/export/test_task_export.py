"""Exports of segmentation, pose and oriented-box models, compared with `Detector`."""

import cv2
import numpy as np
import pytest

import besra
from besra.export import to_onnx
from tests.support.exported_detectors import assert_same_fields, run_exported_detector
from tests.support.onnx_cases import save_model
from tests.support.small_detectors import write_files
from tests.support.small_query_masks import build_mask_detr
from tests.support.small_tasks import build_small_tasks, build_task_model

pytestmark = pytest.mark.filterwarnings("ignore::besra.TruncationWarning")

FRAME = np.random.default_rng(0).integers(0, 256, (44, 64, 3), np.uint8).repeat(3, 0).repeat(3, 1)
"""ONNX's resize and ours both letterbox it exactly."""
SMALL_MODELS = build_small_tasks() | {"rf-detr segment": build_mask_detr()}
TRAINED_MODELS = {
    "yolo11n-seg/yolo11n-seg.onnx": "images/photos/dog.jpg",
    "yolo26n-seg/yolo26n-seg.onnx": "images/photos/dog.jpg",
    "yolo11n-pose/yolo11n-pose.onnx": "images/photos/street_pedestrians.png",
    "yolo11n-obb/yolo11n-obb.onnx": "models/trained/yolo11n-obb/aerial.jpg",
}


def write_model(directory, files):
    write_files(directory, files)
    return directory / "model.onnx"


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.slow("yolov5", "yolo26 segment", "yolo26 pose", "yolov8 obb")
def test_both_exports_of_a_small_model_give_its_detections(tmp_path, name):
    path = write_model(tmp_path, SMALL_MODELS[name])
    options = {"recipe": besra.Recipe(fit="letterbox"), "confidence": 0.1, "max_detections": 30}
    original = besra.Detector(path, threads=1, **options)
    expected = original(FRAME)
    assert len(expected) > 5
    for confidence, detections in [(0.1, expected), (1, expected[:0])]:
        exported = to_onnx(path, detector=True, **options | {"confidence": confidence})
        assert_same_fields(run_exported_detector(exported, FRAME), detections)

    network = besra.Detector(save_model(to_onnx(path), tmp_path), threads=1, **options)
    assert network.recipe == original.recipe
    assert_same_fields(network(FRAME), expected)


@pytest.mark.parametrize(
    ("head", "options"), [("yolov8", {}), ("yolo26", {"agnostic": True}), ("yolo26", {"classes": [1]})]
)
def test_oriented_boxes_are_suppressed_as_the_options_say(tmp_path, head, options):
    path = write_model(tmp_path, build_task_model("obb", head))
    options = {"confidence": 0.1, "iou": 0.3, **options}
    actual = run_exported_detector(to_onnx(path, detector=True, **options), FRAME)
    assert_same_fields(actual, besra.Detector(path, threads=1, **options)(FRAME))
    assert 0 < len(actual) < len(besra.Detector(path, threads=1, **options | {"iou": 1})(FRAME))


def test_distance_iou_is_refused_for_oriented_boxes(tmp_path):
    path = write_model(tmp_path, SMALL_MODELS["yolov8 obb"])
    with pytest.raises(besra.Error, match="needs axis-aligned boxes"):
        to_onnx(path, detector=True, recipe=besra.Recipe(nms_metric="diou"))


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_the_task_detect_exports_only_boxes(tmp_path, task):
    path = write_model(tmp_path, build_task_model(task))
    exported = to_onnx(path, detector=True, recipe=besra.Recipe(task="detect"))
    assert [x.name for x in exported.graph.output] == ["xyxy", "confidence", "class_id"]


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_detector_refuses_an_end_to_end_export(tmp_path, task):
    exported = to_onnx(write_model(tmp_path, build_task_model(task)), detector=True)
    with pytest.raises(besra.Error, match="export that without --detector"):
        besra.Detector(save_model(exported, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED_MODELS)
def test_both_exports_of_a_trained_model_give_its_detections(shared, tmp_path, name):
    original = besra.Detector(path := shared / "models/trained" / name, threads=1)
    width = original.recipe.size[0]
    image = cv2.resize(cv2.imread(shared / TRAINED_MODELS[name]), (width, width * 5 // 8))
    expected = original(image := image.repeat(3, 0).repeat(3, 1))
    assert len(expected) > 1
    assert_same_fields(run_exported_detector(to_onnx(path, detector=True), image), expected)
    network = besra.Detector(save_model(to_onnx(path), tmp_path), threads=1)
    assert network.recipe == original.recipe
    assert_same_fields(network(image), expected)


@pytest.mark.slow
def test_both_exports_of_a_tflite_model_keep_its_masks(shared, tmp_path):
    original = besra.Detector(
        path := shared / "models/trained/tflite-yolov8n-seg-int8/yolov8n-seg_int8.tflite"
    )
    expected = original(image := cv2.imread(shared / "images/photos/dog.jpg"))
    network = besra.Detector(save_model(to_onnx(path), tmp_path), threads=1)
    assert network.recipe == original.recipe
    assert_same_fields(network(image), expected)
    # Runtimes round differently in int8, so only the best masks are compared.
    masks, best = run_exported_detector(to_onnx(path, detector=True), image).mask, expected[:2].mask[:, None]
    assert ((masks & best).sum((2, 3)) / (masks | best).sum((2, 3))).max(1).min() > 0.9
