"""Masks, poses and oriented boxes agree with ONNX Runtime and LiteRT, and near misses are rejected."""

import cv2
import numpy as np
import onnx
import pytest

import besra
from besra import Recipe
from besra.detect.identification.model_info import identify_model
from besra.formats import read_model
from tests.support.onnx_cases import make_floats, make_ints, run_onnx_runtime
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, write_files
from tests.support.small_tasks import (
    COEFFICIENT_COUNT,
    KEYPOINT_SHAPE,
    TFLITE_SCALE,
    TaskBuilder,
    build_task_model,
    build_tflite_task_model,
    create_metadata,
)
from tests.support.small_yolo import CENTERS_TO_CORNERS, CLASS_COUNT, NMS_IOU
from tests.support.tflite_models import run_litert

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
TASKS = ["segment", "pose", "obb"]


@pytest.fixture
def open_files(tmp_path):
    def open_detector(files, **keywords):
        """By default, the detector returns every anchor."""
        keywords = {"confidence": 0, "iou": 1, "threads": 1} | keywords
        return besra.Detector(*write_files(tmp_path, files)[0], **keywords)

    return open_detector


@pytest.fixture
def identify(tmp_path):
    def identify_files(files, **keys):
        """Return the recipe, without compiling the model."""
        return identify_model(read_model(*write_files(tmp_path, files)[0]), Recipe(**keys)).recipe

    return identify_files


@pytest.fixture
def net():
    return TaskBuilder()


def run_onnx(files):
    model = onnx.ModelProto.FromString(files["model.onnx"])
    blob = cv2.dnn.blobFromImage(FRAME, 1 / 255, swapRB=True)
    return [x[0] for x in run_onnx_runtime(model, {"image": blob}).values()]


def select_rows(table, task, class_count=CLASS_COUNT):
    """Convert a table of [anchors, values] to YOLO26's rows of (box, score, class, extras)."""
    boxes, scores, extras = np.split(table, [4, 4 + class_count], axis=1)
    boxes = boxes if task == "obb" else boxes @ CENTERS_TO_CORNERS
    rows = np.column_stack([boxes, scores.max(1), scores.argmax(1), extras])
    return rows[np.argsort(-rows[:, 4], kind="stable")]


def decode_masks(rows, prototypes):
    """As Ultralytics' retina_masks."""
    logits = np.array([cv2.resize(x, FRAME.shape[:2]) for x in np.tensordot(rows[:, 6:], prototypes, 1)])
    centers = np.arange(INPUT_SIZE) + 0.5
    is_inside = (centers >= rows[:, :2, None]) & (centers < rows[:, 2:4, None])
    return (logits > 0) & is_inside[:, 0, None] & is_inside[:, 1, :, None]


def assert_matches_rows(detections, task, rows, prototypes=None, pixel_tolerance=0.01, tolerance=1e-4):
    assert len(detections) == len(rows) > 5
    np.testing.assert_allclose(detections.confidence, rows[:, 4], atol=tolerance)
    np.testing.assert_array_equal(detections.class_id, rows[:, 5])
    assert (detections.mask is None, detections.keypoints is None, detections.xywhr is None) == tuple(
        task != other for other in TASKS
    )
    if task == "obb":
        np.testing.assert_allclose(detections.xywhr[:, :4], rows[:, :4], atol=pixel_tolerance)
        np.testing.assert_allclose(detections.xywhr[:, 4], rows[:, 6], atol=tolerance)
        return
    np.testing.assert_allclose(detections.xyxy, rows[:, :4].clip(0, INPUT_SIZE), atol=pixel_tolerance)
    if task == "segment":
        masks = decode_masks(rows, prototypes)
        assert masks.any() and (detections.mask != masks).sum() <= 10 * tolerance * masks.sum()
    if task == "pose":
        points = rows[:, 6:].reshape(*detections.keypoints.shape[:2], -1)
        expected = points[..., :2].clip(0, INPUT_SIZE)
        np.testing.assert_allclose(detections.keypoints, expected, atol=pixel_tolerance)
        if points.shape[2] == 3:
            np.testing.assert_allclose(detections.keypoint_confidence, points[..., 2], atol=tolerance)
        else:
            assert detections.keypoint_confidence is None


@pytest.mark.any_device
@pytest.mark.parametrize("task", TASKS)
def test_yolov8(open_files, task, device):
    files = build_task_model(task)
    detector, (table, *prototypes) = open_files(files, device=device), run_onnx(files)
    assert (detector.recipe.family, detector.recipe.task) == ("yolov8", task)
    assert_matches_rows(detector(FRAME), task, select_rows(table.T, task), *prototypes)

    empty = open_files(files, device=device, confidence=1)(FRAME)
    arrays = {
        "segment": [empty.mask],
        "pose": [empty.keypoints, empty.keypoint_confidence],
        "obb": [empty.xywhr],
    }
    shapes = {"segment": [(0, INPUT_SIZE, INPUT_SIZE)], "pose": [(0, 5, 2), (0, 5)], "obb": [(0, 5)]}
    assert [x.shape for x in arrays[task]] == shapes[task]


@pytest.mark.slow("segment")
@pytest.mark.parametrize("task", TASKS)
def test_yolo26_without_metadata(open_files, net, task):
    files = net.to_files(*net.add_yolo26_outputs(task))
    detector, (rows, *prototypes) = open_files(files, iou=None), run_onnx(files)
    assert (detector.recipe.family, detector.recipe.task) == ("yolo26", task)
    assert_matches_rows(detector(FRAME)[: len(rows)], task, rows, *prototypes)


def test_yolov5_segmentation(open_files):
    files = build_task_model("segment", "yolov5")
    detector, (table, prototypes) = open_files(files), run_onnx(files)
    table[:, 5 : 5 + CLASS_COUNT] *= table[:, 4:5]
    assert (detector.recipe.family, detector.recipe.task) == ("yolov5", "segment")
    assert_matches_rows(
        detector(FRAME), "segment", select_rows(np.delete(table, 4, 1), "segment"), prototypes
    )


@pytest.mark.parametrize("shape", [(3, 2), pytest.param((2, 3), marks=pytest.mark.slow)])
def test_the_decoding_shows_the_keypoint_shape(open_files, net, shape):
    table = net.join(net.add_distance_boxes(), net.add_scores(1), net.add_keypoints(shape))
    files = net.to_files(net.transpose(table))
    detections = open_files(files)(FRAME)
    assert detections.keypoints.shape[1] == shape[0]
    assert_matches_rows(detections, "pose", select_rows(run_onnx(files)[0].T, "pose", 1))


@pytest.mark.slow("segment-False", "pose-True")
@pytest.mark.parametrize(
    ("task", "is_quantized", "keypoint_unit"),
    [("segment", False, 1), ("segment", True, 1), ("pose", True, 1), ("pose", False, INPUT_SIZE)],
)
def test_tflite(open_files, tmp_path, task, is_quantized, keypoint_unit):
    detector = open_files(build_tflite_task_model(tmp_path, task, is_quantized, keypoint_unit))
    outputs = run_litert(tmp_path / "model.tflite", np.float32(FRAME[None, ..., ::-1] / 255)).values()
    table, *prototypes = (np.moveaxis(x[0], -1, 0) for x in outputs)
    rows = select_rows(table, task)
    rows[:, :4] *= INPUT_SIZE
    if task == "pose":
        rows[:, 6:] *= np.resize([INPUT_SIZE / keypoint_unit] * 2 + [1], np.prod(KEYPOINT_SHAPE))
    tolerances = (1.5 * INPUT_SIZE * TFLITE_SCALE + 0.01, 1.01 * TFLITE_SCALE) if is_quantized else ()
    # Quantized scores tie, so the order may differ.
    detections = detector(FRAME)
    indices = abs(detections.xyxy[:, None] - rows[:, :4].clip(0, INPUT_SIZE)).sum(2).argmin(1)
    assert sorted(indices) == list(range(len(rows)))
    assert_matches_rows(detections, task, rows[indices], *prototypes or [None], *tolerances)


@pytest.mark.slow
def test_prototypes_with_as_many_channels_as_rows_may_have_their_channels_last(open_files, net):
    width = INPUT_SIZE // 4
    table = net.transpose(net.join(net.add_distance_boxes(), net.add_scores(), net.add_coefficients(width)))
    prototypes = net.add_prototypes(width)
    detector = open_files(net.to_files(net("Transpose", prototypes, perm=[0, 2, 3, 1]), table))
    table, prototypes = run_onnx(net.to_files(table, prototypes))
    assert_matches_rows(detector(FRAME), "segment", select_rows(table.T, "segment"), prototypes)


@pytest.mark.slow
def test_masks_with_scores_from_text_embeddings(open_files, net):
    """YOLOE's scores cannot be traced, so its outputs are read."""
    logits = net("Mul", net("MatMul", net.add_all_rows(40), sample_normal(40, CLASS_COUNT)), make_floats(0.1))
    table = net.transpose(net.join(net.add_distance_boxes(), net("Sigmoid", logits), net.add_coefficients()))
    files = net.to_files(table, net.add_prototypes(), **create_metadata("segment"))
    expected, prototypes = run_onnx(files)
    assert_matches_rows(open_files(files)(FRAME), "segment", select_rows(expected.T, "segment"), prototypes)
    with pytest.raises(besra.Error, match="extra columns"):
        open_files(net.to_files(table, **create_metadata("segment")))


@pytest.mark.slow
def test_another_size(open_files):
    """Black columns equal the stem's padding, so a wider input only adds anchors."""
    files = build_task_model("segment")
    expected, detector = open_files(files)(FRAME), open_files(files, size=(96, 64))
    actual = detector(np.pad(FRAME, [(0, 0), (0, 32), (0, 0)], constant_values=0))
    expected = expected[expected.xyxy[:, 2] < INPUT_SIZE - 4]
    indices = abs(expected.xyxy[:, None] - actual.xyxy).max(2).argmin(1)
    assert len(expected) > 5
    np.testing.assert_allclose(actual.xyxy[indices], expected.xyxy, atol=0.01)
    assert (actual.mask[indices, :, :INPUT_SIZE] != expected.mask).sum() <= 5


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["half", "int8"])
@pytest.mark.parametrize("task", TASKS)
def test_lower_precision(open_files, tmp_path, task, precision):
    files = build_task_model(task)
    expected = open_files(files)(FRAME)
    if precision == "int8":
        cv2.imwrite(str(image := tmp_path / "image.png"), FRAME)
        besra.quantize(tmp_path / "model.onnx", images=[image], output=tmp_path / "int8.onnx", tolerance=1)
        files = {"model.onnx": (tmp_path / "int8.onnx").read_bytes()}
    actual = open_files(files, precision="half" if precision == "half" else "fp32")(FRAME)
    actual = actual[abs(expected.xyxy[:, None] - actual.xyxy).sum(2).argmin(1)]
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1)
    if task == "segment":
        assert (actual.mask != expected.mask).sum() < 0.03 * expected.mask.sum()
    elif task == "pose":
        np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=1)
    else:
        np.testing.assert_allclose(actual.xywhr[:, 4], expected.xywhr[:, 4], atol=0.02)


def test_an_angle_that_is_wrapped_by_a_quantization(identify, net):
    angles, quantization = net.add_angles(None), (np.float32(1), np.int8(0))
    turns = net("QuantizeLinear", net("Div", angles, make_floats(2 * np.pi)), *quantization)
    offsets = net("Mul", net("DequantizeLinear", turns, *quantization), make_floats(2 * np.pi))
    boxes = net.add_rotated_boxes(net("Sub", angles, offsets))
    assert identify(net.to_files(add_table(net, angles, boxes))).task == "obb"


def test_prototypes_beside_an_nms_are_kept(identify, net):
    boxes, coefficients = net.add_branches("segment")
    table = net.join(boxes, net.add_scores(), coefficients)
    boxes, scores, _ = net.add_split(table, 4, CLASS_COUNT, COEFFICIENT_COUNT)
    limits = make_ints(9), make_floats(NMS_IOU)
    kept = net("NonMaxSuppression", boxes, net.transpose(scores), *limits, center_point_box=1)
    rows = net("GatherND", table, net("Gather", kept, make_ints(0, 2), axis=1))
    recipe = identify(net.to_files(rows, net.add_prototypes()))
    assert (recipe.task, recipe.iou) == ("segment", NMS_IOU)


@pytest.mark.parametrize("is_agnostic", [False, True])
def test_the_threshold_of_a_rotated_nms_becomes_the_default(identify, net, is_agnostic):
    """It has the structure of Ultralytics' export, with a simpler overlap."""
    boxes, angles = net.add_branches("obb")
    table = net.join(boxes, net.add_scores(), angles)
    x, _, scores, _ = net.add_split(table, 1, 3, CLASS_COUNT, 1)
    order = net("TopK", net("ReduceMax", scores, axes=[2]), make_ints(9), axis=1, outputs=2)[1]
    x = x if is_agnostic else net("Add", x, net("Cast", net("ArgMax", scores, axis=2), to=1))
    x = net("GatherElements", x, order, axis=1)
    is_duplicate = net("Greater", net("Log", net("Div", x, net.transpose(x))), make_floats(NMS_IOU))
    recipe = identify(net.to_files(net("NonZero", is_duplicate)))
    assert (recipe.family, recipe.task, recipe.iou) == ("yolov8", "obb", NMS_IOU)
    assert bool(recipe.agnostic) == is_agnostic


@pytest.mark.slow("pose")
@pytest.mark.parametrize("task", ["segment", "pose"])
def test_the_task_detect_computes_only_boxes(open_files, task):
    files = build_task_model(task)
    detectors = open_files(files), open_files(files, recipe=Recipe(task="detect"))
    assert detectors[1].recipe.task == "detect"
    assert_matches_rows(detectors[1](FRAME), "detect", select_rows(run_onnx(files)[0].T, "detect"))
    operators = [[layer.operator for layer, _ in x.profile(FRAME, runs=1)] for x in detectors]
    conv_counts = [sum("Conv" in name for name in names) for names in operators]
    assert conv_counts[1] < conv_counts[0] and not any("Attributes" in name for name in operators[1])


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("segment", {"task": "pose"}, "supports only 'segment' and 'detect'"),
        ("obb", {"task": "detect"}, "supports only 'obb'"),
        ("obb", {"fit": "stretch"}, "would shear"),
        ("pose", {"task": "classify"}, "task must be one of detect, segment, pose, obb"),
    ],
)
def test_invalid_recipe(identify, task, keys, message):
    with pytest.raises(besra.Error, match=message):
        identify(build_task_model(task), **keys)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"task": "detect"}, "the task is 'detect', but the graph's is 'pose'"),
        ({"task": "classify"}, "the task is 'classify'; export a model for one of"),
        ({"kpt_shape": "[17, 3]"}, r"the graph's keypoints are \[5, 3\]"),
        ({"names": str(list("abcdefghijklmnopqr"))}, "has 3 classes, but there are 18 labels"),
    ],
)
def test_metadata_that_disagrees_with_the_graph(identify, net, metadata, message):
    with pytest.raises(besra.Error, match=message):
        identify(net.to_files(*net.add_yolov8_outputs("pose"), **create_metadata("pose") | metadata))


def test_default_labels(identify, net):
    people = net.join(net.add_distance_boxes(), net.add_scores(1), net.add_keypoints((17, 3)))
    assert identify(net.to_files(net.transpose(people))).labels == ("person",)
    assert identify(net.to_files(*net.add_yolov8_outputs("pose", 1))).labels is None
    assert identify(net.to_files(*net.add_yolov8_outputs("obb", 15))).labels[9] == "large vehicle"
    assert identify(net.to_files(*net.add_yolov8_outputs("segment", 80))).labels[16] == "dog"


def add_table(net, extras, boxes=None):
    return net.transpose(net.join(boxes or net.add_distance_boxes(), net.add_scores(), extras))


def add_rotated_table(net, shift):
    angles = net.add_angles(shift)
    return add_table(net, angles, net.add_rotated_boxes(angles))


NEAR_MISSES = {
    "pose with other anchors": lambda net: [add_table(net, net.add_keypoints(offset=0.5))],
    "pose with another activation": lambda net: [add_table(net, net.add_keypoints(activation="Identity"))],
    "obb with another range": lambda net: [add_rotated_table(net, shift=0.26)],
    "obb with unrotated distances": lambda net: [add_table(net, net.add_angles())],
    "segment without prototypes": lambda net: net.add_yolov8_outputs("segment")[:1],
    "segment with other prototypes": lambda net: [
        add_table(net, net.add_coefficients(4)),
        net.add_prototypes(),
    ],
    "segment with top-k and no prototypes": lambda net: net.add_yolo26_outputs("segment")[:1],
}


@pytest.mark.slow("top-k", "another activation", "unrotated")
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_rejected(identify, net, name):
    outputs = NEAR_MISSES[name](net)
    with pytest.raises(besra.Error, match=r"extra columns|no known detector"):
        identify(net.to_files(*outputs, **create_metadata(name.split()[0])))
    with pytest.raises(besra.Error, match=r"extra columns|not those of a"):
        identify(net.to_files(*outputs), family="yolov8", task="detect")


ELEMENTWISE_TAILS = {
    "clip": lambda net, table: net("Clip", table, np.float32(-1e4), np.float32(1e4)),
    "nan_to_num": lambda net, table: net("Where", net("IsNaN", table), np.float32(0), table),
}


@pytest.mark.parametrize(
    ("family", "tail"), [("yolov8", "clip"), ("yolov8", "nan_to_num"), ("yolov5", "clip")]
)
def test_extra_columns_before_an_elementwise_layer_are_never_classes(identify, net, family, tail):
    table, *_ = net.add_yolov5_outputs() if family == "yolov5" else net.add_yolov8_outputs("obb")
    with pytest.raises(besra.Error, match="extra columns"):
        identify(net.to_files(ELEMENTWISE_TAILS[tail](net, table)), family=family)


def test_finished_rows_with_extra_columns_are_rejected(open_files, net):
    with pytest.raises(besra.Error, match=r"rows"):
        open_files(net.to_files(*net.add_yolo26_outputs("obb")), recipe=Recipe(family="yolo26", head="rows"))


@pytest.mark.parametrize("head", ["yolov5", "yolox"])
def test_coefficients_from_the_convolution_of_the_scores_are_never_classes(identify, net, head):
    with pytest.raises(besra.Error, match="extra columns"):
        identify(net.to_files(net.add_yolov5_outputs()[0]), head=head)
