"""The YOLO exporters' layouts give the boxes of ONNX Runtime and LiteRT, and near misses are rejected."""

import cv2
import numpy as np
import onnx
import pytest

import besra
from besra import Recipe
from besra.export import to_onnx
from tests.support.detectors import assert_same_detections, to_rows
from tests.support.onnx_cases import make_floats, make_ints, run_onnx_runtime
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, STRIDES, ULTRALYTICS, write_files
from tests.support.small_yolo import (
    CENTERS_TO_CORNERS,
    CLASS_COUNT,
    NMS_CONFIDENCE,
    NMS_IOU,
    YoloBuilder,
    build_small_yolos,
    build_tflite_yolov5,
)
from tests.support.tflite_models import run_litert

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
RGB_BLOB = cv2.dnn.blobFromImage(FRAME, 1 / 255, swapRB=True)
CONFIDENCE = 0.25


@pytest.fixture
def open_files(tmp_path):
    def open_detector(files, **keywords):
        keywords.setdefault("confidence", CONFIDENCE)
        return besra.Detector(*write_files(tmp_path, files)[0], threads=1, **keywords)

    return open_detector


@pytest.fixture
def net():
    return YoloBuilder()


def evaluate_outputs(net, *names):
    model = onnx.ModelProto.FromString(net.to_files(*names)["model.onnx"])
    return list(run_onnx_runtime(model, {"image": RGB_BLOB}).values())


def clip_boxes(rows):
    return np.hstack([rows[:, :4].clip(0, INPUT_SIZE), rows[:, 4:]])


def run_opencv_nms(centers, scores, iou):
    best, classes = scores.max(1), scores.argmax(1)
    xywh = np.hstack([centers[:, :2] - centers[:, 2:] / 2, centers[:, 2:]]).astype(float)
    kept = cv2.dnn.NMSBoxesBatched(xywh, best, classes, CONFIDENCE, iou)
    return clip_boxes(np.column_stack([centers @ CENTERS_TO_CORNERS, best, classes])[kept])


def assert_same_rows(actual, expected, pixel_tolerance, score_tolerance):
    """Assert the same detections in any order, since quantized scores tie."""
    differences = abs(actual[:, None] - expected) / [*[pixel_tolerance] * 4, score_tolerance, 0.5]
    assert len(actual) == len(expected) > 5
    assert differences.max(2).min(0).max() <= 1


def decode_table(table):
    """Return the detections in rows of (box, objectness, scores)."""
    return run_opencv_nms(table[:, :4], table[:, 5:] * table[:, 4:5], 0.45)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("family", "add_backbone", "add_table"),
    [
        ("yolov5", None, YoloBuilder.add_anchor_table),
        ("yolov5", None, lambda net: net.add_anchor_table(is_in_place=True)),
        ("yolov6", None, YoloBuilder.add_yolov6_table),
        ("yolov6-v1", YoloBuilder.add_repvgg_blocks, YoloBuilder.add_offset_table),
        ("yolov7", YoloBuilder.add_elan_blocks, YoloBuilder.add_anchor_table),
    ],
)
def test_table_with_objectness(open_files, net, family, add_backbone, add_table, is_transposed):
    if add_backbone:
        add_backbone(net)
    table = add_table(net)
    detector = open_files(net.to_files(net.transpose(table) if is_transposed else table))
    assert detector.recipe.family == family
    assert_same_detections(detector(FRAME), decode_table(evaluate_outputs(net, table)[0][0]))


@pytest.mark.parametrize("is_decoded", [False, True])
def test_transposed_yolox(open_files, net, is_decoded):
    boxes, logits = net.add_split(net.add_all_rows(5 + CLASS_COUNT), 4, 1 + CLASS_COUNT)
    table = net.add_offset_table() if is_decoded else net.join(boxes, net("Sigmoid", logits))
    expected = open_files(net.to_files(table))(FRAME)
    detector = open_files(net.to_files(net.transpose(table)))
    assert (detector.recipe.family, detector.recipe.color) == ("yolox", "bgr")
    assert_same_detections(detector(FRAME), expected)


@pytest.mark.parametrize("strides", [(4, *STRIDES), (*STRIDES, 64)], ids=["P2", "P6"])
def test_a_fourth_level(open_files, strides):
    net = YoloBuilder(strides)
    table = net.add_yolov6_table()
    detections = open_files(net.to_files(table))(FRAME)
    assert_same_detections(detections, decode_table(evaluate_outputs(net, table)[0][0]))


def select_best_classes(net, boxes, scores):
    """As DeepStream-Yolo and Qualcomm's AI Hub export it."""
    corners = net("MatMul", boxes, CENTERS_TO_CORNERS)
    return corners, net("ReduceMax", scores, axes=[2]), net("Cast", net("ArgMax", scores, axis=2), to=1)


YOLOV8_LAYOUTS = {
    "transposed": lambda net, boxes, scores: [net.join(boxes, scores)],
    "separate": lambda net, boxes, scores: [net.transpose(boxes), net.transpose(scores)],
    "scores first": lambda net, boxes, scores: [scores, boxes],
    "best classes": select_best_classes,
    "best classes in one": lambda net, *tensors: [net.join(*select_best_classes(net, *tensors))],
}


@pytest.mark.parametrize("class_count", [2, 4])  # as many columns as a finished row, or as a box
@pytest.mark.parametrize("layout", YOLOV8_LAYOUTS)
def test_yolov8_in_other_layouts(open_files, net, layout, class_count):
    tensors = net.add_distance_boxes(), net.add_scores(class_count)
    detector = open_files(net.to_files(*YOLOV8_LAYOUTS[layout](net, *tensors)))
    (boxes,), (scores,) = evaluate_outputs(net, *tensors)
    assert detector.recipe.family == "yolov8"
    assert_same_detections(detector(FRAME), run_opencv_nms(boxes, scores, 0.7))


@pytest.mark.parametrize("layout", ["transposed", "separate"])
def test_other_bins_in_another_layout_do_not_show_the_family(open_files, net, layout):
    """PP-YOLOE and YOLO-NAS have 17 bins and YOLOv8's decoding, but other preprocessing."""
    files = net.to_files(*YOLOV8_LAYOUTS[layout](net, net.add_distance_boxes(17), net.add_scores()))
    with pytest.raises(besra.Error, match="no known detector"):
        open_files(files)
    with pytest.raises(besra.Error, match="the family is unknown"):
        open_files(files, recipe=Recipe(head="yolov8"))
    assert len(open_files(files, recipe=Recipe(family="yolov8"))(FRAME))


@pytest.mark.parametrize("layout", YOLOV8_LAYOUTS)
def test_another_layout_is_verified_even_if_the_head_is_named(open_files, net, layout):
    outputs = YOLOV8_LAYOUTS[layout](net, net.add_distance_boxes(offset=0), net.add_scores())
    with pytest.raises(besra.Error, match="not those of a yolov8 head"):
        open_files(net.to_files(*outputs), recipe=Recipe(family="yolov8"))


@pytest.mark.parametrize("table_count", [1, 2])
def test_yolov9_reads_its_last_table(open_files, net, table_count):
    net.add_smoothing()
    tables = [net.transpose(net.join(net.add_distance_boxes(), net.add_scores())) for _ in range(table_count)]
    detector, ((table,),) = open_files(net.to_files(*tables)), evaluate_outputs(net, tables[-1])
    assert detector.recipe.family == "yolov9"
    assert_same_detections(detector(FRAME), run_opencv_nms(table[:4].T, table[4:].T, 0.45))
    assert open_files(net.to_files(tables[-1], **ULTRALYTICS | {"names": "None"})).recipe.iou == 0.7


@pytest.mark.parametrize(
    ("family", "class_count", "class_offset"),
    [
        ("yolov6", CLASS_COUNT, None),
        ("yolov7", CLASS_COUNT, 640),
        ("yolov7", CLASS_COUNT, 0),
        ("yolov7", 1, 640),
    ],
)
def test_end_to_end_export(open_files, net, family, class_count, class_offset):
    if family == "yolov7":
        net.add_elan_blocks()
    table = net.add_anchor_table(class_count) if family == "yolov7" else net.add_yolov6_table()
    rows = net.add_nms_rows(table, class_count, class_offset)
    detector, (expected,) = (
        open_files(net.to_files(rows), confidence=NMS_CONFIDENCE),
        evaluate_outputs(net, rows),
    )
    recipe = detector.recipe
    assert (recipe.family, recipe.iou, bool(recipe.agnostic)) == (family, NMS_IOU, class_offset == 0)
    expected = expected[np.argsort(-expected[:, 6])][:, [1, 2, 3, 4, 6, 5]]
    assert_same_detections(detector(FRAME), clip_boxes(expected))


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_yolo26_lists_a_box_under_several_classes(open_files, net, device):
    rows = net.add_top_k_rows()
    ((expected,),) = evaluate_outputs(net, rows)
    assert len(np.unique(expected[:, :4], axis=0)) < len(expected)
    detector = open_files(net.to_files(rows), device=device)
    assert detector.recipe.family == "yolo26"
    assert_same_detections(detector(FRAME)[: len(expected)], clip_boxes(expected))


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_tflite_yolov5(open_files, tmp_path, dtype):
    detector = open_files(build_tflite_yolov5(tmp_path, dtype))
    assert detector.recipe.family == "yolov5"
    scale, zero_point = (1, 0) if dtype == "float32" else (1 / 256, np.iinfo(dtype).min)
    pixels = FRAME[None, ..., ::-1] / (255 if dtype == "float32" else 1) + zero_point
    ((table,),) = run_litert(tmp_path / "model.tflite", pixels.astype(dtype)).values()
    table = (np.float32(table) - zero_point) * scale
    table[:, :4] *= INPUT_SIZE
    # A box's center and its size may each differ from LiteRT's by one quantization level.
    tolerances = (0.05, 1e-4) if dtype == "float32" else (1.5 * INPUT_SIZE / 255, 1 / 255)
    assert_same_rows(to_rows(detector(FRAME)), decode_table(table), *tolerances)


def test_quantized_decoding_is_verified_too(open_files, tmp_path):
    with pytest.raises(besra.Error, match="no known detector"):
        open_files(build_tflite_yolov5(tmp_path, "int8", offset=0))


def add_mask_prototypes(net):
    return [net.add_top_k_rows(), net.add_feature_map(4, 4)]


def add_query_decoder(net):
    """An encoder's memory has the shape of a table, and a TopK reads it."""
    memory = net.add_all_rows(8)
    _, indices = net("TopK", net("ReduceMax", memory, axes=[2]), make_ints(9), axis=1, outputs=2)
    queries = net("GatherElements", memory, net("Tile", indices, make_ints(1, 1, 8)), axis=1)
    return [net("MatMul", net("MatMul", queries, sample_normal(8, 32)), sample_normal(32, 6))]


def add_keypoints_before_nms(net):
    table = net.join(net.add_anchor_table(), net.add_all_rows(2))
    return [net.add_nms_rows(table, CLASS_COUNT + 2, 640)]


NEAR_MISSES = {
    "objectness of 0.5": lambda net: [net.add_yolov6_table(objectness=0.5)],
    "predicted objectness": lambda net: [
        net.join(net.add_distance_boxes(), net.add_scores(1), net.add_scores())
    ],
    "transposed with angle": lambda net: [
        net.join(net.add_distance_boxes(), net.add_scores(), net.add_scores(1))
    ],
    "separate with angle": lambda net: [net.add_distance_boxes(), net.add_scores(), net.add_scores(1)],
    "two tasks": lambda net: [
        net.transpose(net.join(net.add_distance_boxes(), net.add_scores())) for _ in "ab"
    ],
    "top-k with angle": lambda net: [net.add_top_k_rows(net.add_scores(1))],
    "top-k with prototypes": add_mask_prototypes,
    "nms with keypoints": add_keypoints_before_nms,
    "query decoder": add_query_decoder,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_rejected(open_files, net, name):
    with pytest.raises(besra.Error, match=r"no known detector|data-dependent"):
        open_files(net.to_files(*NEAR_MISSES[name](net)))


@pytest.mark.parametrize("family", ["yolov8", "yolo26", "yolox"])
@pytest.mark.parametrize("name", ["transposed with angle", "top-k with angle", "query decoder"])
def test_near_miss_is_rejected_even_if_the_family_is_named(open_files, net, name, family):
    with pytest.raises(besra.Error, match=r"not those of a|extra columns"):
        open_files(net.to_files(*NEAR_MISSES[name](net)), recipe=Recipe(family=family))


def test_undecoded_feature_maps_lack_their_anchors(open_files, net):
    def add_level(stride):
        shape = make_ints(1, 3, 8, INPUT_SIZE // stride, -1)
        return net("Transpose", net("Reshape", net.add_feature_map(24, stride), shape), perm=[0, 1, 3, 4, 2])

    with pytest.raises(besra.Error, match=r"does not hold their anchors.*--grid"):
        open_files(net.to_files(*map(add_level, STRIDES)))


def test_class_scores_from_text_embeddings_are_read_from_the_outputs(open_files, net):
    """YOLO-World's scores are products with embeddings, which cannot be traced."""
    logits = net("Mul", net("MatMul", net.add_all_rows(40), sample_normal(40, 2)), make_floats(0.1))
    tensors = net.add_distance_boxes(), net("Sigmoid", logits)
    detector = open_files(net.to_files(net.transpose(net.join(*tensors)), **ULTRALYTICS))
    (boxes,), (scores,) = evaluate_outputs(net, *tensors)
    assert_same_detections(detector(FRAME), run_opencv_nms(boxes, scores, 0.7))


def test_exports_give_the_same_detections(open_files, tmp_path):
    for files in build_small_yolos(tmp_path).values():
        expected, (paths, _) = open_files(files)(FRAME), write_files(tmp_path, files)
        outputs = run_onnx_runtime(to_onnx(*paths, detector=True, confidence=CONFIDENCE), {"image": FRAME})
        actual = besra.Detections(*outputs.values(), (INPUT_SIZE, INPUT_SIZE))
        assert_same_rows(to_rows(actual), to_rows(expected), 0.05, 1e-4)
        exported = {"exported.onnx": to_onnx(*paths).SerializeToString()}
        assert_same_detections(open_files(exported)(FRAME), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::besra.TruncationWarning")
def test_quantized_models_keep_their_family(open_files, tmp_path):
    cv2.imwrite(str(image := tmp_path / "image.png"), FRAME)
    detectors = build_small_yolos(tmp_path)
    del detectors["yolov5 tflite"]  # already quantized
    for files in detectors.values():
        original = open_files(files)
        besra.quantize(tmp_path / "model.onnx", images=[image], output=tmp_path / "int8.onnx", tolerance=1)
        quantized = besra.Detector(tmp_path / "int8.onnx", confidence=CONFIDENCE, threads=1)
        assert quantized.recipe == original.recipe
        assert besra.ops.box_iou(original(FRAME).xyxy[:5], quantized(FRAME).xyxy).max(1).mean() > 0.8


def test_constants_that_were_rounded_to_float16_are_recognized(net, open_files):
    """TFLite's float16 exports have normalized anchors, which are inexact."""
    boxes, scores = net.add_distance_boxes(), net.add_scores()
    expected = open_files(net.to_files(net.transpose(net.join(boxes, scores))))(FRAME)
    rounded = net("Mul", boxes, make_floats((1 + 2**-10) / INPUT_SIZE))
    assert_same_detections(
        open_files(net.to_files(net.transpose(net.join(rounded, scores))))(FRAME), expected
    )
