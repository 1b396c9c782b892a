"""The trained detectors in the shared directory, with one reference detection for each."""

from typing import NamedTuple

import numpy as np

import besra
from tests.support.caffe_models import MODELS


class ReferenceDetection(NamedTuple):
    files: tuple[str, ...]
    family: str
    image_name: str
    label: str
    score: float
    box: list[int]
    count_above: tuple[float, int] | None = None
    """A confidence threshold, and the expected number of boxes above it."""
    tolerances: tuple[float, float] = (1.5, 0.011)
    """For coordinates and for the score, since the reference values are rounded."""

    def open_detector(self, shared, **keywords):
        return besra.Detector(*(shared / name for name in self.files), **keywords)


def get_onnx_files(name):
    return (f"models/onnx-{name}.onnx",)


def get_darknet_files(directory, name):
    return f"models/darknet-{directory}/{name}.weights", f"models/darknet-{directory}/{name}.cfg"


FACE_DETECTOR = "models/tf-face/opencv_face_detector_uint8.pb", "models/tf-face/opencv_face_detector.pbtxt"
SSDLITE = (
    "models/tf-ssdlite-person/frozen_inference_graph.pb",
    "models/tf-ssdlite-person/graph.generated.pbtxt",
)
BLAZEFACE = ("models/tflite-blazeface/face_detection_short_range.tflite",)
MOBILENET = ("models/tflite-ssd-mobilenet/coco_ssd_mobilenet_v1_1.0_quant_2018_06_29.tflite",)

LITERT_TOLERANCES = 3.5, 0.012  # the difference between its XNNPACK and its reference kernels

REFERENCE_DETECTIONS = {
    "yolo-fastest": ReferenceDetection(
        get_darknet_files("yolo-fastest", "yolo-fastest-1.1"),
        "darknet",
        "dog.jpg",
        "car",
        0.9,
        [454, 76, 685, 180],
    ),
    "yolov3-tiny": ReferenceDetection(
        get_darknet_files("yolov3-tiny", "yolov3-tiny"),
        "darknet",
        "dog.jpg",
        "dog",
        0.83,
        [124, 219, 382, 518],
    ),
    "tf-face": ReferenceDetection(
        FACE_DETECTOR, "res10", "faces_2.jpg", "face", 1.0, [302, 94, 406, 233], (0.5, 4)
    ),
    "tf-ssdlite": ReferenceDetection(SSDLITE, "tensorflow-ssd", "person.jpg", "1", 1.0, [183, 101, 275, 381]),
    "tf-ssdlite alone": ReferenceDetection(
        SSDLITE[:1], "tensorflow-ssd", "person.jpg", "1", 1.0, [183, 101, 275, 381]
    ),
    "blazeface": ReferenceDetection(
        BLAZEFACE, "blazeface", "faces_2.jpg", "face", 0.91, [292, 117, 434, 261], (0.5, 4)
    ),
    "tflite-ssd": ReferenceDetection(
        MOBILENET,
        "tensorflow-ssd",
        "dog.jpg",
        "bicycle",
        0.73,
        [136, 117, 572, 434],
        tolerances=LITERT_TOLERANCES,
    ),
    "res10": ReferenceDetection(
        MODELS["res10"], "res10", "faces_2.jpg", "face", 1.0, [302, 94, 406, 233], (0.5, 4)
    ),
    "libfacedetection": ReferenceDetection(
        MODELS["libfacedetection"],
        "libfacedetection",
        "faces_1.jpg",
        "face",
        0.92,
        [376, 171, 398, 203],
        (0.5, 35),
    ),
    "caffe-ultraface": ReferenceDetection(
        MODELS["ultraface"], "ultraface", "faces_1.jpg", "face", 1.0, [251, 55, 273, 84], (0.7, 46)
    ),
    "ultraface": ReferenceDetection(
        get_onnx_files("ultraface/version-RFB-320"),
        "ultraface",
        "faces_1.jpg",
        "face",
        1.0,
        [251, 55, 273, 84],
        (0.7, 46),
    ),
    "fastestdet": ReferenceDetection(
        get_onnx_files("fastestdet/FastestDet"), "fastestdet", "dog.jpg", "dog", 0.81, [126, 201, 334, 536]
    ),
    "nanodet": ReferenceDetection(
        get_onnx_files("nanodet/nanodet_m_320"), "nanodet", "dog.jpg", "bicycle", 0.62, [134, 161, 567, 443]
    ),
    "yolox": ReferenceDetection(
        get_onnx_files("yolox/yolox_nano"), "yolox", "dog.jpg", "dog", 0.86, [133, 207, 326, 543]
    ),
    "yunet": ReferenceDetection(
        get_onnx_files("yunet/face_detection_yunet_2023mar"),
        "yunet",
        "faces_1.jpg",
        "face",
        0.93,
        [186, 204, 211, 237],
        (0.6, 52),
    ),
    "yolov8n": ReferenceDetection(
        get_onnx_files("ultralytics/yolov8n"), "yolov8", "dog.jpg", "dog", 0.96, [132, 218, 307, 541]
    ),
}


def to_rows(detections):
    return np.column_stack([detections.xyxy, detections.confidence, detections.class_id])


def assert_same_detections(detections, expected):
    """Assert the same boxes in the same order."""
    expected = to_rows(expected) if isinstance(expected, besra.Detections) else expected
    assert len(expected) > 0
    np.testing.assert_allclose(to_rows(detections)[:, :4], expected[:, :4], atol=0.05)
    np.testing.assert_allclose(to_rows(detections)[:, 4:], expected[:, 4:], atol=1e-4)
