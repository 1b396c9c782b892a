"""PicoDet, RTMDet, SCRFD and RetinaFace give the boxes of their published decoding, and near misses fail."""

import cv2
import numpy as np
import onnx
import pytest

import besra
from besra.export import to_onnx
from tests.support import small_dense as small
from tests.support.detectors import to_rows
from tests.support.onnx_cases import run_onnx_runtime
from tests.support.small_dense import PICODET_STRIDES, get_points
from tests.support.small_detectors import INPUT_SIZE, STRIDES, write_files

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
IMAGENET_RGB = (FRAME[..., ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
CONFIDENCE = 0.25


@pytest.fixture
def open_files(tmp_path):
    def open_detector(files, **keywords):
        return besra.Detector(*write_files(tmp_path, files)[0], threads=1, confidence=CONFIDENCE, **keywords)

    return open_detector


def run_network(files, pixels, **inputs):
    model = onnx.ModelProto.FromString(files["model.onnx"])
    return list(
        run_onnx_runtime(model, {"image": np.float32(pixels.transpose(2, 0, 1)[None]), **inputs}).values()
    )


def stack_rows(outputs):
    return np.vstack([x.reshape(-1, x.shape[-1]) for x in outputs])


def to_corners(points, distances):
    return np.hstack([points - distances[:, :2], points + distances[:, 2:]])


def assert_detections(detections, boxes, scores, iou, keypoints=None, is_multi_label=False):
    """Compare with OpenCV's NMS on the `boxes` and the class `scores` of all anchors."""
    is_label = is_multi_label | (scores == scores.max(1, keepdims=True))
    anchors, classes = np.nonzero(is_label & (scores > CONFIDENCE))
    rows = np.column_stack([boxes[anchors], scores[anchors, classes], classes]).astype(float)
    xywh = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(xywh, rows[:, 4], classes, CONFIDENCE, iou)
    assert 1 < len(kept) < len(rows)
    np.testing.assert_allclose(to_rows(detections), rows[kept].clip(0, INPUT_SIZE), atol=1e-3)
    if keypoints is None:
        assert detections.keypoints is None
    else:
        np.testing.assert_allclose(detections.keypoints, keypoints[anchors[kept]], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "options", "pixels"),
    [
        ("picodet", {"stem": small.ESNET, "is_aligned": False}, IMAGENET_RGB),
        ("picodet-lcnet", {}, IMAGENET_RGB),
        ("picodet-lcnet", {"is_aligned": False, "class_count": 32}, IMAGENET_RGB),
        ("picodet-npu", {"activation": "Clip"}, FRAME[..., ::-1] / 255),
    ],
)
def test_picodet_without_postprocessing(open_files, family, options, pixels):
    detector = open_files(files := small.build_picodet(**options))
    outputs, (points, steps) = run_network(files, pixels), get_points(PICODET_STRIDES, 0.5)
    weights = np.exp(stack_rows(outputs[4:]).reshape(-1, 4, 8))
    distances = weights @ np.arange(8) / weights.sum(2) * steps
    assert detector.recipe.family == family
    assert_detections(detector(FRAME), to_corners(points, distances), stack_rows(outputs[:4]), 0.6)


@pytest.mark.parametrize("options", [{}, {"stem": small.ESNET, "is_aligned": False, "class_count": 4}])
def test_picodet_with_decoding(open_files, options):
    files = small.build_picodet("decoded", **options)
    boxes, scores = run_network(files, IMAGENET_RGB)
    assert_detections(open_files(files)(FRAME), boxes[0], scores[0].T, 0.6)


@pytest.mark.any_device
def test_picodet_with_nms_keeps_its_iou_and_its_labels(open_files, device):
    detector = open_files(files := small.build_picodet("nms"), device=device)
    rows, _ = run_network(files, IMAGENET_RGB, scale_factor=np.ones((1, 2), np.float32))
    rows = rows[np.argsort(-rows[:, 1])][:, [2, 3, 4, 5, 1, 0]]
    expected = rows[rows[:, 4] > CONFIDENCE]
    assert detector.recipe.iou == small.NMS_IOU and len(np.unique(expected[:, :4], axis=0)) < len(expected)
    np.testing.assert_allclose(to_rows(detector(FRAME)), expected.clip(0, INPUT_SIZE), atol=1e-3)


@pytest.mark.parametrize(("activation", "class_count"), [("Identity", 3), ("Exp", 4)])
def test_rtmdet_feature_maps(open_files, activation, class_count):
    detector = open_files(files := small.build_rtmdet("raw", activation, class_count))
    outputs = [x.transpose(0, 2, 3, 1) for x in run_network(files, IMAGENET_RGB[..., ::-1])]
    boxes = to_corners(get_points(STRIDES, 0)[0], stack_rows(outputs[3:]))
    scores = 1 / (1 + np.exp(-stack_rows(outputs[:3])))
    assert (detector.recipe.family, detector.recipe.fit) == ("rtmdet", "corner")
    assert_detections(detector(FRAME), boxes, scores, 0.65, is_multi_label=True)


@pytest.mark.parametrize("output", ["decoded", "decoded in cells"])
def test_rtmdet_with_decoding(open_files, output):
    boxes, scores = run_network(files := small.build_rtmdet(output), IMAGENET_RGB[..., ::-1])
    assert_detections(open_files(files)(FRAME), boxes[0], scores[0], 0.65, is_multi_label=True)


@pytest.mark.parametrize(
    ("widths", "batch", "class_count"), [((4, 10), (1,), 1), ((4,), (), 1), ((4, 10), (), 4)]
)
def test_scrfd(open_files, widths, batch, class_count):
    detector = open_files(files := small.build_scrfd(widths, batch, class_count))
    outputs, (points, steps) = run_network(files, (FRAME[..., ::-1] - 127.5) / 128), get_points(STRIDES, 0, 2)
    keypoints = None
    if len(widths) == 2:
        keypoints = points[:, None] + (stack_rows(outputs[6:]) * steps).reshape(-1, 5, 2)
    boxes = to_corners(points, stack_rows(outputs[3:6]) * steps)
    assert detector.recipe.labels == (("face",) if class_count == 1 else None)
    assert_detections(detector(FRAME), boxes, stack_rows(outputs[:3]), 0.4, keypoints)


@pytest.mark.parametrize(
    ("family", "stem", "activation"),
    [("retinaface", small.LCNET, "Softmax"), ("retinaface-resnet50", small.RESNET_50, "Identity")],
)
def test_retinaface_anchors_may_exceed_the_input(open_files, family, stem, activation):
    detector = open_files(small.build_retinaface(stem, activation=activation))
    (offsets,), (scores,), (landmarks,) = run_network(small.build_retinaface(stem), FRAME - [104, 117, 123])
    points, steps = get_points(STRIDES, 0.5, 2)
    sizes = steps**2 / 4 * np.resize([1, 2], steps.shape)  # 16 and 32, 64 and 128, 256 and 512
    radii = np.tile(np.exp(offsets[:, 2:] * 0.2) * sizes / 2, 2)
    boxes = to_corners(points + offsets[:, :2] * 0.1 * sizes, radii)
    keypoints = points[:, None] + (landmarks * 0.1 * sizes).reshape(-1, 5, 2)
    assert detector.recipe.family == family
    assert_detections(detector(FRAME), boxes, scores[:, 1:], 0.4, keypoints)


NEAR_MISSES = {
    "picodet with three levels": lambda: small.build_picodet(strides=STRIDES),
    "picodet with another backbone": lambda: small.build_picodet(stem=small.RESNET_50),
    "picodet with another activation": lambda: small.build_picodet(activation="Relu"),
    "picodet with points at cell corners": lambda: small.build_picodet("decoded", offset=0),
    "rtmdet cut before its strides": lambda: small.build_rtmdet("raw in cells"),
    "rtmdet with points at cell centers": lambda: small.build_rtmdet("decoded", offset=0.5),
    "rtmdet with another backbone": lambda: small.build_rtmdet(stem=small.RESNET_50),
    "scrfd with one anchor": lambda: small.build_scrfd(anchor_count=1),
    "scrfd with other strides": lambda: small.build_scrfd(strides=(4, 8, 16)),
    "scrfd with two levels": lambda: small.build_scrfd(strides=(8, 16)),
    "scrfd with four keypoints": lambda: small.build_scrfd(widths=(4, 8)),
    "scrfd with a softmax": lambda: small.build_scrfd(class_count=2, activation="Softmax"),
    "retinaface with three anchors": lambda: small.build_retinaface(anchor_count=3),
    "retinaface with other strides": lambda: small.build_retinaface(strides=(16, 32, 64)),
    "retinaface with four levels": lambda: small.build_retinaface(strides=PICODET_STRIDES),
    "retinaface with three classes": lambda: small.build_retinaface(widths=(4, 3, 10)),
    "retinaface with four keypoints": lambda: small.build_retinaface(widths=(4, 2, 8)),
    "retinaface with a sigmoid": lambda: small.build_retinaface(activation="Sigmoid"),
    "retinaface with another backbone": lambda: small.build_retinaface(small.CSPNEXT),
    "mediapipe's palm detector": lambda: small.build_mediapipe_detector(7, (8, 16), (2, 6)),
    "mediapipe's pose detector": lambda: small.build_mediapipe_detector(4, STRIDES, (2, 2, 6)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_refused(open_files, name):
    with pytest.raises(besra.Error, match="no known detector"):
        open_files(NEAR_MISSES[name]())


@pytest.mark.parametrize(("variances", "is_accepted"), [((0.1, 0.2), True), ((0.1, 0.1), False)])
def test_decoded_boxes_must_have_the_familys_variances(open_files, variances, is_accepted):
    files = small.build_decoded_ultraface(variances)
    if is_accepted:
        assert open_files(files).recipe.family == "ultraface"
    else:
        with pytest.raises(besra.Error, match="no known detector"):
            open_files(files)


SMALL_DETECTORS = small.build_small_dense_detectors()


@pytest.mark.parametrize("name", SMALL_DETECTORS)
def test_exported_models_give_the_same_boxes(open_files, tmp_path, name):
    expected = open_files(SMALL_DETECTORS[name])(FRAME)
    path = tmp_path / "model.onnx"
    outputs = run_onnx_runtime(to_onnx(path, detector=True, confidence=CONFIDENCE), {"image": FRAME})
    for key, actual in outputs.items():
        np.testing.assert_allclose(actual, getattr(expected, key), atol=1e-3)
    network = {"model.onnx": to_onnx(path).SerializeToString()}
    np.testing.assert_allclose(to_rows(open_files(network)(FRAME)), to_rows(expected), atol=1e-3)


@pytest.mark.parametrize(
    "name", [x if x == "rtmdet" else pytest.param(x, marks=pytest.mark.slow) for x in SMALL_DETECTORS]
)
def test_quantized_models_keep_their_recipe_and_top_score(open_files, tmp_path, name):
    original, output = open_files(SMALL_DETECTORS[name]), tmp_path / "int8.onnx"
    cv2.imwrite(str(image := tmp_path / "frame.png"), FRAME)
    besra.quantize(tmp_path / "model.onnx", images=[image], output=output, tolerance=0.5, threads=1)
    quantized = besra.Detector(output, threads=1, confidence=CONFIDENCE)
    assert b"QuantizeLinear" in output.read_bytes() and quantized.recipe == original.recipe
    assert quantized(FRAME).confidence[0] == pytest.approx(original(FRAME).confidence[0], abs=0.05)
