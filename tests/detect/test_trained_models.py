"""Each trained model in the shared directory gives its expected results, with no settings."""

import json

import numpy as np
import pytest

import besra

MODELS = {  # the family, and the tolerances for coordinates and for scores
    "deimv2-atto": ("deim", 0.05, 0.001),
    "nanodet-plus-m-320": ("nanodet-plus", 0.05, 0.001),
    "picodet-s-320": ("picodet", 0.05, 0.001),
    # The reference maps boxes back with the letterbox's unrounded scale.
    "mediapipe-face-full-range": ("blazeface", 1, 0.001),
    "retinaface-mobilenet": ("retinaface", 1, 0.001),
    "rtmdet-nano-person": ("rtmdet-nano", 0.5, 0.001),
    # LiteRT's own kernels differ from each other by a few quantization steps.
    "tflite-yolo26n-int8": ("yolo26", 2, 0.04),
    "tflite-yolov8n-int8": ("yolov8", 1, 0.04),
    # Flipping the lowest bit of 30 input values moves LiteRT's own results by 12 pixels and by 0.06.
    "efficientdet-lite0": ("tensorflow-ssd", 13, 0.07),
    "yolo11n-seg": ("yolov8", 0.05, 0.001),
    "yolo26n-seg": ("yolo26", 0.05, 0.001),
    "yolo11n-pose": ("yolov8", 0.05, 0.001),
    "yolo11n-obb": ("yolov8", 0.05, 0.001),
    "tflite-yolov8n-seg-int8": ("yolov8", 0.05, 0.04, 0.06),  # and for the mask's relative area
}
MAX_UNMATCHED = {"tflite-yolov8n-seg-int8": 1}
"""For each image. This model's scores tie, so one quantization step can make NMS keep a neighboring box."""
CONFIDENCE = 0.25
ANGLE_TOLERANCE = 0.002


def list_records(detections):
    """Return `detections` in the format of expected.json."""
    columns = {"box": detections.xyxy, "score": detections.confidence, "class_id": detections.class_id}
    columns["xywhr"], columns["keypoints"] = detections.xywhr, detections.keypoints
    if detections.keypoint_confidence is not None:
        columns["keypoints"] = np.dstack([detections.keypoints, detections.keypoint_confidence])
    if detections.mask is not None:
        columns["mask_area"] = detections.mask.sum((1, 2))
    return [
        {key: x[index] for key, x in columns.items() if x is not None} for index in range(len(detections))
    ]


def find_unmatched(records, others, pixel_tolerance, score_tolerance, area_tolerance=0.001):
    """Return the records that no other matches, except those that rounding can move below the threshold."""

    def is_match(a, b):
        tolerances = {
            "class_id": 0,
            "score": score_tolerance,
            "box": pixel_tolerance,
            "xywhr": [*[pixel_tolerance] * 4, ANGLE_TOLERANCE],
            "keypoints": [pixel_tolerance, pixel_tolerance, 0.01][: np.shape(a.get("keypoints", [0]))[-1]],
            "mask_area": 2 + area_tolerance * a.get("mask_area", 0),
        }
        keys = [key for key in tolerances if key in a or key in b]
        return all((abs(np.subtract(a[key], b[key])) <= tolerances[key]).all() for key in keys)

    certain = [x for x in records if x["score"] > CONFIDENCE + score_tolerance]
    return [x for x in certain if not any(is_match(x, other) for other in others)]


@pytest.mark.any_device
@pytest.mark.slow("yolo26n-seg", "tflite-yolov8n-seg-int8")
@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("name", MODELS)
def test_expected_results(shared, name, device):
    directory = shared / "models/trained" / name
    (path,) = (x for x in directory.iterdir() if x.suffix in (".onnx", ".tflite"))
    detector = besra.Detector(path, device=device)
    family, *tolerances = MODELS[name]
    assert detector.recipe.family == family
    for image_name, expected in json.loads((directory / "expected.json").read_text()).items():
        image = next(x for x in (directory / image_name, shared / "images/photos" / image_name) if x.exists())
        actual = list_records(detector(image))
        assert actual
        assert len(find_unmatched(expected, actual, *tolerances)) <= MAX_UNMATCHED.get(name, 0)
        assert len(find_unmatched(actual, expected, *tolerances)) <= MAX_UNMATCHED.get(name, 0)
    assert not [layer for layer, _ in detector.profile(image, runs=1) if "NumPy" in layer.operator]
