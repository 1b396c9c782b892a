"""Heads against other programs' decoding, keypoints, and heads that are functions."""

import cv2
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import besra
from besra import Recipe
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections, to_rows
from tests.support.onnx_cases import run_onnx_runtime

pytestmark = [pytest.mark.any_device, pytest.mark.slow_on_gpu]


@pytest.fixture(scope="module")
def square_image(shared):
    return cv2.resize(cv2.imread(str(shared / "images/photos/dog.jpg")), (640, 640))


def run_opencv_nms(table, confidence, iou):
    """Apply OpenCV's NMS to rows of (cx, cy, width, height, class scores...)."""
    scores, classes = table[:, 4:].max(1), table[:, 4:].argmax(1)
    xywh = besra.ops.box_convert(table[:, :4], "cxcywh", "xywh").astype(float)
    kept = cv2.dnn.NMSBoxesBatched(xywh, scores, classes, confidence, iou)
    return np.column_stack([besra.ops.box_convert(xywh, "xywh", "xyxy").clip(0, 640), scores, classes])[kept]


def test_yolov5_in_float16(shared, device, square_image):
    path = shared / "models/onnx-ultralytics/yolov5n.fp16.onnx"
    detector = besra.Detector(path, device=device)
    (output,) = run_onnx_runtime(
        path, {"images": np.float16(cv2.dnn.blobFromImage(square_image, 1 / 255, swapRB=True))}
    )["output0"]
    expected = run_opencv_nms(
        np.float32(np.hstack([output[:, :4], output[:, 5:] * output[:, 4:5]])), 0.25, 0.45
    )
    assert detector.recipe.family == "yolov5" and len(expected) > 2
    assert (
        abs(to_rows(detector(square_image)) - expected) < [1.5] * 4 + [0.01, 0.5]
    ).all()  # ONNX Runtime rounds to float16
    assert (
        "dog" in besra.Detector(path, device=device, size=(512, 384))(shared / "images/photos/dog.jpg").label
    )


def test_yolo26_matches_its_exported_rows_without_running_top_k(shared, device, square_image):
    path = shared / "models/onnx-ultralytics/yolo26n.untrained.onnx"
    detector = besra.Detector(path, device=device, confidence=0, max_detections=20)
    blob = square_image.transpose(2, 0, 1)[None, ::-1]
    (table,) = besra.load(path, device=device).run(blob, scale=1 / 255)["output0"]
    assert (detector.recipe.head, detector.recipe.iou) == ("yolo26", 1)
    assert_same_detections(detector(square_image), np.hstack([table[:20, :4].clip(0, 640), table[:20, 4:]]))
    detector = besra.Detector(path, device=device, recipe=Recipe(family="yolo26", head="rows"), confidence=0)
    assert_same_detections(detector(square_image)[0], table[:1].clip(0, 640))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("yolov8n", "yolov8n.dynamic-int8.onnx"),
        ("fastestdet", "FastestDet.qdq.onnx"),
        ("yunet", "face_detection_yunet_2023mar_int8.onnx"),
        ("yunet", "yunet_n_dynamic.onnx"),
    ],
)
@pytest.mark.slow("dynamic-int8")
def test_other_exports_of_a_model_detect_the_same_object(shared, device, name, file):
    reference = REFERENCE_DETECTIONS[name]
    detector = besra.Detector((shared / reference.files[0]).with_name(file), device=device)
    detections = detector(shared / "images/photos" / reference.image_name)
    overlaps = besra.ops.box_iou(detections.xyxy, [reference.box])[:, 0]
    assert (detector.recipe.family, detections.label[overlaps.argmax()]) == (
        reference.family,
        reference.label,
    )
    assert overlaps.max() > 0.8


def test_darknet_keeps_the_low_scores_that_opencv_zeroes(shared, device):
    detector = REFERENCE_DETECTIONS["yolo-fastest"].open_detector(
        shared, device=device, confidence=0.05, size=(416, 256)
    )
    detections = detector(shared / "images/photos/dog.jpg")
    assert 0.05 < detections.confidence.min() < 0.1


def test_yunet_keypoints_match_opencv(shared, device):
    image = cv2.resize(cv2.imread(str(shared / "images/photos/faces_2.jpg")), (640, 640))
    opencv_detector = cv2.FaceDetectorYN.create(
        str(shared / REFERENCE_DETECTIONS["yunet"].files[0]), "", (640, 640), 0.6
    )
    _, faces = opencv_detector.detect(image)
    upscaled = cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    detections = REFERENCE_DETECTIONS["yunet"].open_detector(shared, device=device, confidence=0.6)(upscaled)
    np.testing.assert_allclose(detections.keypoints, 2 * faces[:, 4:14].reshape(-1, 5, 2), atol=0.01)
    assert (
        detections[1:].keypoints.shape == (len(faces) - 1, 5, 2)
        and len(detections.records()[0]["keypoints"]) == 5
    )


def test_blazeface_decodes_litert_outputs_as_mediapipe_describes(shared, device):
    """MediaPipe centers the image between black bars."""
    reference, image = (
        REFERENCE_DETECTIONS["blazeface"],
        cv2.imread(str(shared / "images/photos/faces_2.jpg")),
    )
    detections, interpreter = (
        reference.open_detector(shared, device=device)(image),
        Interpreter(str(shared / reference.files[0])),
    )
    height = round(len(image) / 8)
    top, inverse_scale = (128 - height) // 2, [8, len(image) / height]
    pixels = np.pad(cv2.resize(image, (128, height)), [(top, 128 - height - top), (0, 0), (0, 0)])
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.float32(pixels[None, ..., ::-1] / 127.5 - 1))
    interpreter.invoke()
    offsets, logits = (interpreter.get_tensor(x["index"])[0] for x in interpreter.get_output_details())
    centers = [
        (x + s / 2, y + s / 2)
        for s, n in [(8, 2), (16, 6)]
        for y in range(0, 128, s)
        for x in range(0, 128, s)
        for _ in range(n)
    ]
    best = logits.argmax()
    np.testing.assert_allclose(
        detections.keypoints[0],
        (offsets[best, 4:].reshape(6, 2) + centers[best] - [0, top]) * inverse_scale,
        atol=0.01,
    )
    center, size = (
        (offsets[best, :2] + centers[best] - [0, top]) * inverse_scale,
        offsets[best, 2:4] * inverse_scale,
    )
    expected = [*center - size / 2, *center + size / 2, 100 / (1 + np.exp(-logits.max()))]
    np.testing.assert_allclose([*detections.xyxy[0], 100 * detections.confidence[0]], expected, atol=0.01)
    np.testing.assert_allclose(expected, [*reference.box, 100 * reference.score], atol=0.5)


def decode_yolov8(outputs, size):
    table = outputs["output0"][0].T
    assert size == (640, 640)
    return (
        besra.ops.box_convert(table[:, :4], "cxcywh", "xyxy"),
        table[:, 4:].max(1),
        table[:, 4:].argmax(1),
        table[:, None, :2],
    )


@pytest.mark.parametrize(
    "options", [{}, {"classes": "dog"}, {"nms": "gaussian", "agnostic": True, "max_detections": 4}]
)
def test_a_head_can_be_a_function(shared, device, options):
    image = shared / "images/photos/dog.jpg"
    recipe = Recipe(family="yolov8", head=decode_yolov8)
    detections = REFERENCE_DETECTIONS["yolov8n"].open_detector(
        shared, device=device, recipe=recipe, **options
    )(image)
    assert_same_detections(
        detections, REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, device=device, **options)(image)
    )
    np.testing.assert_allclose(
        detections.keypoints[:, 0], detections.xyxy.reshape(-1, 2, 2).mean(1), atol=0.01
    )


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return boxes"),
        (([[0, 0, 1]], [1], [0]), "must return boxes"),
        (([[0, 0, 1, 1]], [1], [80]), "beyond its 80 labels"),
    ],
)
def test_invalid_head_result_is_rejected(shared, device, square_image, result, message):
    recipe = Recipe(family="yolov8", head=lambda *_: result)
    with pytest.raises(besra.Error, match=message):
        REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, device=device, recipe=recipe)(square_image)
