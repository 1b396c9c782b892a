"""Two-stage detectors and detectors with their own NMS: torchvision's, MMDeploy's and Caffe's."""

import json

import cv2
import numpy as np
import pytest

import besra
from besra import Recipe
from besra.export import to_onnx
from tests.support import small_rcnn
from tests.support.caffe_cases import FASTER_RCNN_POSTPROCESSING, FASTER_RCNN_PROTOTXT, write_narrow_model
from tests.support.caffe_models import format_layer, run_opencv
from tests.support.detectors import assert_same_detections, to_rows
from tests.support.onnx_cases import make_floats, run_onnx_runtime
from tests.support.small_detectors import INPUT_SIZE, write_files
from tests.support.small_rcnn import (
    BOX_LIMIT,
    SCORE_THRESHOLD,
    build_caffe_faster_rcnn,
    build_mmdeploy,
    build_torchvision,
)

pytestmark = pytest.mark.filterwarnings("ignore::besra.TruncationWarning")

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
RGB_BLOB = cv2.dnn.blobFromImage(FRAME, 1 / 255, swapRB=True)
CAFFE_MEAN = (102.9801, 115.9465, 122.7717)


@pytest.fixture
def open_model(tmp_path, device):
    def open_detector(files, **options):
        paths, keywords = write_files(tmp_path, files)
        return besra.Detector(*paths, threads=1, device=device, **keywords | options)

    return open_detector


def select_rows(boxes, scores, class_ids, confidence=0.25, size=(INPUT_SIZE, INPUT_SIZE)):
    rows = np.column_stack([boxes.clip(0, size * 2), scores, class_ids])[scores > confidence]
    return rows[np.argsort(-rows[:, 4], kind="stable")]


def assert_same_set(detections, expected):
    """Regions that pool the same cells have equal scores, so their order is unspecified."""
    actual = to_rows(detections)
    assert len(actual) == len(expected) > 0
    differences = abs(actual[:, None] - expected) / [0.05, 0.05, 0.05, 0.05, 1e-4, 0.5]
    assert max(differences.max(2).min(axis).max() for axis in (0, 1)) < 1


def assert_is_native(detector):
    assert not [layer for layer, _ in detector.profile(FRAME, runs=1) if "NumPy" in layer.operator]


# torchvision


@pytest.mark.any_device
@pytest.mark.slow("fcos")
@pytest.mark.parametrize("kind", ["ssd", "retinanet", "fcos", "faster-rcnn"])
@pytest.mark.slow_on_gpu("ssd", "fcos", "retinanet", "faster-rcnn")
def test_torchvision_equals_onnx_runtime(open_model, kind):
    is_batched = kind != "retinanet"
    files = build_torchvision(kind, is_batched=is_batched)
    outputs = run_onnx_runtime(files["model.onnx"], {"image": RGB_BLOB if is_batched else RGB_BLOB[0]})
    detector = open_model(files, max_detections=BOX_LIMIT)
    assert (detector.recipe.family, detector.recipe.iou) == (f"torchvision-{kind}", 0.55)
    assert_same_detections(
        detector(FRAME), select_rows(outputs["boxes"], outputs["scores"], outputs["labels"])
    )
    assert_is_native(detector)


def test_an_image_without_proposals_has_no_detections(open_model):
    """ONNX Runtime fails here, in a reshape of an empty tensor."""
    assert not len(open_model(build_torchvision("faster-rcnn", objectness_factor=0))(FRAME))


def test_options_replace_those_in_a_torchvision_graph(open_model):
    files = build_torchvision("ssd")
    detections = open_model(files, confidence=0.001, iou=0.9)(FRAME)
    assert len(detections) > BOX_LIMIT
    assert detections.confidence.min() < SCORE_THRESHOLD
    selected = open_model(files, confidence=0.001, iou=0.9, classes="dog", labels=["cat", "dog"])(FRAME)
    assert_same_detections(selected, detections[detections.class_id == 2])
    assert not len(open_model(files, confidence=1)(FRAME))


@pytest.mark.parametrize(
    "options", [{"is_agnostic": True}, {"box_order": (1, 0, 3, 2)}, {"label_offset": 1}], ids=str
)
def test_a_tail_that_differs_from_torchvision_is_rejected(open_model, options):
    with pytest.raises(besra.Error, match=r"data-dependent shapes.*give a recipe with its head"):
        open_model(build_torchvision("retinanet", **options))


@pytest.mark.parametrize("mean", [make_floats(103.5, 116.3, 123.7), make_floats(0, 0, 0)], ids=str)
def test_torchvision_tail_with_other_normalization_needs_mean_and_scale(open_model, mean):
    files = build_torchvision("retinanet", mean=mean)
    with pytest.raises(
        besra.Error, match=r"the head is torchvision, but the family is unknown.*mean and scale"
    ):
        open_model(files)


def test_torchvision_model_of_a_fixed_size_rejects_another(open_model):
    with pytest.raises(besra.Error, match="omit size, or export the model with that size"):
        open_model(build_torchvision("ssd"), size=96)


# MMDeploy


def run_mmdeploy(files, blob):
    (dets,), (labels,) = run_onnx_runtime(files["model.onnx"], {"image": blob}).values()
    return select_rows(dets[:, :4], dets[:, 4], labels)


def test_rtmdet_is_read_before_mmdeploy_nms(open_model):
    files = build_mmdeploy()
    detector = open_model(files, max_detections=BOX_LIMIT)
    assert (detector.recipe.family, detector.recipe.iou) == ("rtmdet", 0.65)
    blob = (FRAME - make_floats(103.53, 116.28, 123.675)) / make_floats(57.375, 57.12, 58.395)
    assert_same_detections(detector(FRAME), run_mmdeploy(files, blob.transpose(2, 0, 1)[None]))
    assert len(open_model(files)(FRAME)) > BOX_LIMIT


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_mmdeploy_model_of_another_family_runs_its_own_nms(open_model):
    files = build_mmdeploy(is_cspnext=False)
    with pytest.raises(besra.Error, match=r"the head is mmdeploy, but the family is unknown.*mean and scale"):
        open_model(files)
    detector = open_model(files, recipe=Recipe(mean=128, scale=0.02))
    detections = detector(FRAME)
    assert_same_detections(
        detections, run_mmdeploy(files, cv2.dnn.blobFromImage(FRAME, 0.02, mean=[128] * 3))
    )
    assert detections.is_truncated
    assert_is_native(detector)


def test_mmdeploy_outputs_with_other_columns_are_rejected(open_model):
    with pytest.raises(besra.Error, match="data-dependent shapes"):
        open_model(build_mmdeploy(is_cspnext=False, score_column=0), recipe=Recipe(mean=0, scale=1))


# Caffe


def create_caffe_inputs(frame):
    blob = cv2.dnn.blobFromImage(frame.astype(np.float32), mean=CAFFE_MEAN)
    return {"data": blob, "im_info": np.float32([[*frame.shape[:2], 1]])}


def decode_like_py_faster_rcnn(rois, offsets, probabilities):
    extents = (rois[:, 3:] - rois[:, 1:3] + 1)[:, None]
    offsets = offsets.reshape(len(rois), -1, 4)
    centers, radii = (
        rois[:, None, 1:3] + (offsets[..., :2] + 0.5) * extents,
        np.exp(offsets[..., 2:]) * extents / 2,
    )
    boxes, rows = np.dstack([centers - radii, centers + radii]).clip(0, INPUT_SIZE - 1), []
    for class_id, scores in list(enumerate(probabilities.reshape(len(rois), -1).T))[1:]:
        corners = boxes[:, min(class_id, boxes.shape[1] - 1)]
        rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2] + 1])
        kept = cv2.dnn.NMSBoxes(rectangles.tolist(), (scores * rois.any(1)).tolist(), 0.25, 0.3)
        rows += [(*corners[index], scores[index], class_id) for index in kept]
    return np.array(rows)


@pytest.mark.any_device
@pytest.mark.slow_on_gpu("12")
@pytest.mark.parametrize("box_width", [12, 8])
def test_caffe_faster_rcnn_and_rfcn_equal_opencv(open_model, tmp_path, box_width):
    files = build_caffe_faster_rcnn(tmp_path, box_width=box_width)
    paths, names = write_files(tmp_path, files)[0], ["rois", "bbox_pred", "cls_prob"]
    expected = decode_like_py_faster_rcnn(*run_opencv(*paths, create_caffe_inputs(FRAME), names).values())
    detector = open_model(files)
    assert detector.recipe.family == "faster-rcnn"
    assert_same_set(detector(FRAME), expected)
    assert_is_native(detector)


def assert_equals_detection_output(detector, paths, frame, confidence=0.25):
    rows = run_opencv(*paths, create_caffe_inputs(frame), ["detection_out"])["detection_out"][0, 0]
    expected = select_rows(rows[:, 3:], rows[:, 2], rows[:, 1], confidence, frame.shape[1::-1])
    assert_same_set(detector(frame), expected)


def test_caffe_faster_rcnn_with_detection_output_equals_opencv(open_model, tmp_path):
    files = build_caffe_faster_rcnn(tmp_path, has_detection_output=True)
    assert_equals_detection_output(open_model(files), write_files(tmp_path, files)[0], FRAME)


@pytest.mark.slow
def test_published_faster_rcnn_equals_opencv(shared, tmp_path):
    paths = write_narrow_model(shared / FASTER_RCNN_PROTOTXT, tmp_path, FASTER_RCNN_POSTPROCESSING)
    frame = np.random.default_rng(0).normal(CAFFE_MEAN, 1.5, (96, 128, 3)).round().astype(np.uint8)
    detector = besra.Detector(*paths, size=(128, 96), confidence=0.01, max_detections=20, threads=1)
    assert detector.recipe.labels[12] == "dog"
    assert_equals_detection_output(detector, paths, frame, confidence=0.01)


def test_unused_proposals_give_no_boxes(open_model, tmp_path):
    files = build_caffe_faster_rcnn(tmp_path, "Python")
    rois = besra.load(*write_files(tmp_path, files)[0]).run(create_caffe_inputs(FRAME), ["rois"])["rois"]
    region_count = rois.any(1).sum()
    assert 0 < region_count < len(rois)
    assert len(open_model(files, confidence=0, iou=1, max_detections=999)(FRAME)) == 2 * region_count


def test_caffe_placeholder_size_is_replaced(tmp_path):
    paths = write_files(tmp_path, build_caffe_faster_rcnn(tmp_path, size=224))[0]
    (metadata,) = (x.value for x in to_onnx(*paths).metadata_props if x.key == "recipe")
    assert json.loads(metadata)["size"] == [800, 600]


@pytest.mark.parametrize(
    ("options", "old", "new"),
    [
        ({"box_width": 15}, "", ""),  # rotated boxes
        ({}, '"Softmax"', '"Sigmoid"'),
        ({}, "input:", format_layer("ReLU", bottoms="data", tops="masks", name="masks") + "input:"),
        ({"has_detection_output": True}, "CENTER_SIZE", "CORNER"),
        ({"has_detection_output": True}, "normalized_bbox: false", ""),
    ],
)
def test_other_two_stage_networks_are_rejected(open_model, tmp_path, options, old, new):
    files = build_caffe_faster_rcnn(tmp_path, **options)
    files["net.prototxt"] = files["net.prototxt"].replace(old.encode(), new.encode(), 1)
    with pytest.raises(besra.Error, match=r"no known detector|the priors depend on the image"):
        open_model(files)


# Export and quantization


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return small_rcnn.build_small_rcnn_detectors(tmp_path_factory.mktemp("rcnn"))


EXPORTED = ["torchvision ssd", "torchvision faster-rcnn", "rtmdet mmdeploy", "mmdeploy", "faster-rcnn opencv"]


@pytest.mark.slow("ssd", "mmdeploy")
@pytest.mark.parametrize("name", EXPORTED)
def test_exports_give_the_same_boxes(open_model, models, tmp_path, name):
    original = open_model(models[name])
    expected, (paths, keywords) = to_rows(original(FRAME)), write_files(tmp_path, models[name])
    outputs = run_onnx_runtime(to_onnx(*paths, detector=True, **keywords), {"image": FRAME})
    assert_same_set(besra.Detections(**outputs, image_size=FRAME.shape[:2]), expected)
    exported = open_model({"exported.onnx": to_onnx(*paths, **keywords).SerializeToString()})
    assert exported.recipe == original.recipe
    assert_same_set(exported(FRAME), expected)
    assert_is_native(exported)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_quantized_model_is_identified(open_model, models, tmp_path, name):
    paths, keywords = write_files(tmp_path, models[name])
    cv2.imwrite(str(image := tmp_path / "frame.png"), FRAME)
    besra.quantize(*paths, images=[image], output=tmp_path / "int8.onnx", tolerance=1, **keywords)
    quantized = besra.Detector(tmp_path / "int8.onnx")
    assert quantized.recipe == open_model(models[name]).recipe
    assert len(quantized(FRAME))
