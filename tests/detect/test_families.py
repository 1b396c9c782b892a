"""Each family is decoded as its authors decode it, and models that only resemble one are rejected."""

import json
import zipfile

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import besra
from besra import Recipe
from besra.detect.heads.nms_tail import find_fixed_limits
from besra.detect.image_input import ImageInputSpec
from besra.export import to_onnx
from besra.formats import read_model
from tests.support import darknet_models as darknet
from tests.support import small_detectors
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections, to_rows
from tests.support.onnx_cases import make_floats, make_ints, run_onnx_runtime
from tests.support.small_detectors import INPUT_SIZE, STRIDES, ULTRALYTICS, OnnxDetectorBuilder
from tests.support.tflite_models import TfliteModelBuilder, run_litert

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
RGB_BLOB = cv2.dnn.blobFromImage(FRAME, 1 / 255, swapRB=True)


@pytest.fixture
def open_model(tmp_path):
    """Return a function that opens an ONNX model, or the files of a small detector."""

    def open_detector(model, **keywords):
        files = model if isinstance(model, dict) else {"model.onnx": model.SerializeToString()}
        return besra.Detector(*small_detectors.write_files(tmp_path, files)[0], threads=1, **keywords)

    return open_detector


def parse_model(files):
    return onnx.ModelProto.FromString(files["model.onnx"])


def add_steps(model, name, steps, is_input=False):
    """Apply each (operator, constants, attributes) to the model's input or output, and keep its `name`."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["inner" if x == name else x for x in names]
    source, target = (name, "inner") if is_input else ("inner", name)
    tensors = [source, *(f"step{index}" for index in range(1, len(steps))), target]
    nodes = []
    for index, (kind, constants, attributes) in enumerate(steps):
        operands = [numpy_helper.from_array(x, f"operand{index}.{i}") for i, x in enumerate(constants)]
        model.graph.initializer.extend(operands)
        inputs = [tensors[index], *(x.name for x in operands)]
        nodes.append(helper.make_node(kind, inputs, [tensors[index + 1]], **attributes))
    nodes = [*nodes, *model.graph.node] if is_input else [*model.graph.node, *nodes]
    model.graph.CopyFrom(
        helper.make_graph(nodes, "net", model.graph.input, model.graph.output, model.graph.initializer)
    )
    return model


def make_query_rows(**metadata):
    """[1, queries, 6] of (cx, cy, w, h, score, class) in fractions, as RT-DETR gives them."""
    net = OnnxDetectorBuilder("yolo26")
    boxes, scores = net.add_split(net("Sigmoid", net.add_rows(6, 8)), 4, 2)
    scores, indices = net("TopK", net("ReduceMax", scores, axes=[2]), make_ints(9), axis=1, outputs=2)
    boxes = net("GatherElements", boxes, net("Tile", indices, make_ints(1, 1, 4)), axis=1)
    return net.to_files(net("Concat", boxes, scores, net("Round", scores), axis=2), **ULTRALYTICS | metadata)


@pytest.mark.parametrize("recipe", [None, Recipe(family="yolo26")])
@pytest.mark.parametrize("metadata", [{"head": "RTDETRDecoder"}, {"end2end": "True"}])
def test_six_columns_do_not_make_a_yolo26(open_model, metadata, recipe):
    with pytest.raises(besra.Error, match=r"no known detector|not those of a yolo26 head"):
        open_model(make_query_rows(**metadata), recipe=recipe)


def make_yolov8_with_nms(is_agnostic):
    """As Ultralytics exports `nms=True`: a threshold of 0.6, then NMS on boxes offset by their class."""
    net = OnnxDetectorBuilder("yolov8")
    boxes = net("Concat", *small_detectors.add_corners(net, net.add_all_rows(4)), axis=2)
    parts = [net("Transpose", x, perm=[0, 2, 1]) for x in (boxes, net("Sigmoid", net.add_all_rows(2)))]
    boxes, scores = net.add_split(net("Transpose", net("Concat", *parts, axis=1), perm=[0, 2, 1]), 4, 2)
    scores, classes = net("ReduceMax", scores, axes=[2]), net("Cast", net("ArgMax", scores, axis=2), to=1)
    passing = net("NonZero", net("Reshape", net("Greater", scores, make_floats(0.6)), make_ints(-1)))
    passing = net("Reshape", passing, make_ints(-1))
    boxes, scores, classes = (net("Gather", x, passing, axis=1) for x in (boxes, scores, classes))
    nms_boxes = boxes if is_agnostic else net("Add", boxes, net("Mul", classes, make_floats(1000)))
    kept = net(
        "NonMaxSuppression",
        nms_boxes,
        net("Transpose", scores, perm=[0, 2, 1]),
        make_ints(99),
        make_floats(0.2),
    )
    table = net("Concat", boxes, scores, classes, axis=2)
    model = parse_model(
        net.to_files(net("Gather", table, net("Gather", kept, np.int64(2), axis=1), axis=1), **ULTRALYTICS)
    )
    for tensor in (x for x in model.graph.initializer if x.dims in ([4], [2]) and x.data_type == 1):
        # These biases give positive distances, and each class some boxes.
        tensor.CopyFrom(
            numpy_helper.from_array(
                make_floats(2, 2, 2, 2) if tensor.dims == [4] else make_floats(0, 0), tensor.name
            )
        )
    return model


@pytest.mark.parametrize("is_agnostic", [False, True])
def test_confidence_replaces_the_threshold_of_an_nms_in_the_graph(open_model, is_agnostic):
    model = make_yolov8_with_nms(is_agnostic)
    (threshold,) = (x for x in model.graph.initializer if x.raw_data == make_floats(0.6).tobytes())
    detector = open_model(model, confidence=0.3)
    ((exported_rows,),) = run_onnx_runtime(model, {"image": RGB_BLOB}).values()
    threshold.raw_data = make_floats(0.3).tobytes()
    ((expected,),) = run_onnx_runtime(model, {"image": RGB_BLOB}).values()
    assert len(expected) > len(exported_rows)
    assert (detector.recipe.iou, bool(detector.recipe.agnostic)) == (0.2, is_agnostic)
    assert_same_detections(detector(FRAME), np.hstack([expected[:, :4].clip(0, INPUT_SIZE), expected[:, 4:]]))


def test_confidence_lowers_the_threshold_of_any_nms_in_the_graph(open_model):
    model = parse_model(small_detectors.build_embedded_nms())
    (nms,) = (node for node in model.graph.node if node.op_type == "NonMaxSuppression")
    ((expected,),) = run_onnx_runtime(model, {"image": RGB_BLOB}).values()
    model.graph.initializer.append(numpy_helper.from_array(make_floats(0.99), "score_threshold"))
    nms.input.append("score_threshold")
    assert not next(iter(run_onnx_runtime(model, {"image": RGB_BLOB}).values())).size
    detector = open_model(model, recipe=Recipe(family="yolo26", head="rows"), confidence=0.01)
    np.testing.assert_allclose(detector(FRAME).confidence[: len(expected)], expected[:, 4], atol=1e-4)


@pytest.mark.filterwarnings("ignore::besra.TruncationWarning")
def test_max_detections_raises_the_limit_of_any_nms_in_the_graph(open_model):
    files, recipe = small_detectors.build_embedded_nms(), Recipe(family="yolo26", head="rows")
    detections = open_model(files, recipe=recipe, confidence=0.01, max_detections=12)(FRAME)
    assert (len(detections), detections.is_truncated) == (12, True)  # the file's limit is 9


@pytest.mark.filterwarnings("ignore::besra.TruncationWarning")
def test_result_that_reaches_a_top_k_limit_is_truncated(open_model):
    files, recipe = small_detectors.build_yolo26(), Recipe(family="yolo26", head="rows")
    detections = open_model(files, recipe=recipe, confidence=0)(FRAME)
    assert len(detections) < 300
    assert detections.is_truncated
    assert not open_model(files, recipe=recipe, confidence=detections.confidence[2])(FRAME).is_truncated


def test_mmdeploy_box_limits_are_detected(shared):
    (path,) = (shared / "models/trained/rtmdet-nano-person").glob("*.onnx")
    assert find_fixed_limits(read_model(path)) == [100, 200, 5000]


DIVIDE = "Div", [make_floats(255)], {}
SWAP_COLORS = "Gather", [make_ints(2, 1, 0)], {"axis": 1}


@pytest.mark.parametrize("recipe", [None, Recipe(family="yolov8")])
@pytest.mark.parametrize(
    "steps",
    [
        [DIVIDE],
        [("Mul", [make_floats(1 / 255)], {})],
        [SWAP_COLORS],
        [SWAP_COLORS, DIVIDE],
        [("Conv", [np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1) / 255], {})],
    ],
)
def test_preprocessing_in_the_graph_is_not_repeated(open_model, steps, recipe):
    expected = open_model(small_detectors.build_yolov8())(FRAME)
    model = add_steps(parse_model(small_detectors.build_yolov8()), "image", steps, is_input=True)
    assert_same_detections(open_model(model, recipe=recipe)(FRAME), expected)


def test_other_arithmetic_on_the_input_needs_a_recipe(open_model):
    expected = open_model(small_detectors.build_yolov8())(FRAME)
    model = add_steps(
        parse_model(small_detectors.build_yolov8()), "image", [("Mul", [make_floats(2)], {})], is_input=True
    )
    with pytest.raises(besra.Error, match=r"transforms the input.*give a recipe with the mean and scale"):
        open_model(model)
    assert_same_detections(open_model(model, recipe=Recipe(mean=0, scale=1 / 510))(FRAME), expected)


@pytest.mark.parametrize(("scale", "zero_point"), [(1 / 255, -128), (0.01866, -14)])
def test_a_quantized_input_gets_the_familys_range(open_model, scale, zero_point):
    expected = open_model(small_detectors.build_yolov8())(FRAME)
    steps = [("DequantizeLinear", [np.float32(scale), np.int8(zero_point)], {})]
    model = add_steps(parse_model(small_detectors.build_yolov8()), "image", steps, is_input=True)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT8
    assert_same_detections(open_model(model)(FRAME), expected)


@pytest.mark.parametrize("box_scale", [1, 1 / INPUT_SIZE, 1 / 8])
def test_the_unit_of_boxes_that_cannot_be_traced_is_measured(open_model, box_scale):
    expected = open_model(small_detectors.build_yolov8())(FRAME)
    model = parse_model(small_detectors.build_yolov8())
    steps = [("Mul", [make_floats(*[box_scale] * 4, 1, 1)[:, None]], {})]
    model = add_steps(model, model.graph.output[0].name, steps)
    if box_scale == 1 / 8:
        with pytest.raises(besra.Error, match="not those of a yolov8 head"):
            open_model(model, recipe=Recipe(family="yolov8"))
    else:
        assert_same_detections(open_model(model, recipe=Recipe(family="yolov8"))(FRAME), expected)


def test_anchors_in_another_order_are_rejected(open_model):
    """The rows of an undecoded head must be ordered by level, row and column."""
    net = OnnxDetectorBuilder("blazeface")

    def shuffle_pixels(width):
        cells = net("Reshape", net.add_feature_map(4 * width, 8), make_ints(1, 2, 2, width, 8, 8))
        return net("Reshape", net("Transpose", cells, perm=[0, 4, 1, 5, 2, 3]), make_ints(1, -1, width))

    with pytest.raises(besra.Error, match="no known detector"):
        open_model(net.to_files(shuffle_pixels(16), shuffle_pixels(1)))


def test_a_fourth_level_on_nanodets_backbone_is_no_nanodet(open_model):
    net, strides = OnnxDetectorBuilder("nanodet"), (*STRIDES, 64)
    files = net.to_files(
        *(net("Sigmoid", net.add_rows(2, n)) for n in strides), *(net.add_rows(32, n) for n in strides)
    )
    with pytest.raises(besra.Error, match="no known detector"):
        open_model(files)


@pytest.mark.parametrize(("shape", "channels_last"), [((1, 3, 8, 6), False), ((1, 8, 6, 3), True)])
def test_a_tflite_input_may_have_its_channels_first(tmp_path, shape, channels_last):
    model, inputs = TfliteModelBuilder(), []
    model.add_operator("RELU", [model.add_input(shape)])

    def record_input(outputs, size):
        inputs.extend(outputs.values())
        return [], [], []

    path, frame = model.save(tmp_path), FRAME[:8, :6]
    besra.Detector(path, recipe=Recipe(head=record_input, color="bgr", mean=0, scale=1))(frame)
    assert ImageInputSpec.from_graph(read_model(path)).declared_size == (6, 8)
    np.testing.assert_array_equal(inputs[0][0], frame if channels_last else frame.transpose(2, 0, 1))


@pytest.mark.parametrize(("name", "dump"), [("metadata.json", json.dumps), ("temp_meta.txt", repr)])
def test_ultralytics_metadata_is_read_from_a_tflite_file(tmp_path, name, dump):
    model = TfliteModelBuilder()
    model.add_operator("RELU", [model.add_input((1, 8, 8, 3))])
    with zipfile.ZipFile(path := model.save(tmp_path), "a") as archive:
        archive.writestr(name, dump({"task": "detect", "names": {0: "cat", 1: "dog"}}))
    recipe = Recipe(head=lambda *_: ([], [], []), mean=0, scale=1)
    assert besra.Detector(path, recipe=recipe).recipe.labels == ("cat", "dog")


def test_a_tflite_ssd_suppresses_across_classes_as_litert_does(shared):
    reference = REFERENCE_DETECTIONS["tflite-ssd"]
    image = cv2.resize(cv2.imread(str(shared / "images/photos/dog.jpg")), (300, 300))
    _, _, scores, _ = run_litert(shared / reference.files[0], image[None, ..., ::-1]).values()
    actual, per_class = (
        reference.open_detector(shared, confidence=0.5, agnostic=x)(image) for x in (None, False)
    )
    np.testing.assert_allclose(actual.confidence, scores[scores > 0.5], atol=4 / 256)
    assert (len(actual), len(per_class)) == (4, 6)


@pytest.mark.parametrize("name", ["tf-ssdlite", "tf-ssdlite alone"])
def test_a_tensorflow_ssd_resizes_as_its_graph_does(shared, name):
    # From a TensorFlow session on the frozen graph.
    tensorflow_scores = [0.960, 0.517, 0.499, 0.450, 0.423, 0.403, 0.402]
    detections = REFERENCE_DETECTIONS[name].open_detector(shared)(
        shared / "images/photos/street_pedestrians.png"
    )
    np.testing.assert_allclose(detections.confidence, tensorflow_scores, atol=0.002)


def test_greedynms_keeps_the_boxes_that_darknet_keeps(shared):
    """`darknet detector test -thresh 0.1` finds 34 people in this image."""
    image = cv2.resize(cv2.imread(str(shared / "images/photos/faces_1.jpg")), (320, 320))
    options = [{}, {"recipe": Recipe(iou=0.45, nms_metric="diou")}, {"iou": 0.45}]
    counts = [
        len(REFERENCE_DETECTIONS["yolo-fastest"].open_detector(shared, confidence=0.1, **x)(image))
        for x in options
    ]
    assert counts == [34, 34, 29]


def suppress_like_darknet(detections, image_size, threshold, exponent):
    """Return the indices that DIoU NMS keeps, with boxes as fractions of the image."""
    boxes = detections.xyxy.astype(float) / np.tile(image_size, 2)
    overlaps, kept = besra.ops.box_iou(boxes, boxes), []

    def get_diou(i, j):
        distance = np.linalg.norm(boxes[i].reshape(2, 2).mean(0) - boxes[j].reshape(2, 2).mean(0))
        diagonal = np.linalg.norm(np.ptp(boxes[[i, j]].reshape(4, 2), axis=0))
        return overlaps[i, j] - (distance / diagonal) ** (2 * exponent)

    for i, class_id in enumerate(detections.class_id):
        if all(get_diou(i, j) <= threshold for j in kept if detections.class_id[j] == class_id):
            kept.append(i)
    return kept


@pytest.mark.any_device
@pytest.mark.parametrize(("kind", "exponent"), [("diounms", 0.9), ("greedynms", 0.6), ("default", np.inf)])
def test_nms_kind_holds_in_the_detector_and_its_exports(tmp_path, device, kind, exponent):
    text = "[net] width=64 height=64 letter_box=1 "
    text += "[convolutional] filters=14 size=3 stride=4 pad=1 activation=linear "
    cfg = darknet.write_cfg(
        tmp_path, f"{text}[yolo] num=2 anchors=9,12,12,9 classes=2 nms_kind={kind} beta_nms=0.9"
    )
    paths, frame = darknet.write_random_weights(cfg, tmp_path), FRAME[:40]
    (tmp_path / "exported.onnx").write_bytes(to_onnx(*paths).SerializeToString())
    (candidates,) = (
        besra.load(*paths, device=device)
        .run(np.pad(RGB_BLOB[:, :, :40], [(0, 0), (0, 0), (12, 12), (0, 0)], constant_values=128 / 255))
        .values()
    )
    candidates = candidates[np.argsort(-candidates[:, 5:].max(1))[:120]]
    boxes = besra.ops.box_convert(candidates[:, :4], "cxcywh", "xyxy") * INPUT_SIZE - [0, 12, 0, 12]
    unclipped = besra.Detections(
        boxes, candidates[:, 5:].max(1), candidates[:, 5:].argmax(1), (INPUT_SIZE, 40)
    )
    expected = to_rows(
        unclipped[:-1][suppress_like_darknet(unclipped[:-1], (INPUT_SIZE, 40), 0.45, exponent)]
    )
    assert (len(expected) > len(suppress_like_darknet(unclipped[:-1], (INPUT_SIZE, 40), 0.45, np.inf))) == (
        kind != "default"
    )
    expected[:, :4] = expected[:, :4].clip(0, [INPUT_SIZE, 40] * 2)
    options = {"confidence": float(unclipped.confidence[-2:].mean())}
    assert_same_detections(besra.Detector(*paths, device=device, **options)(frame), expected)
    assert_same_detections(
        besra.Detector(tmp_path / "exported.onnx", device=device, **options)(frame), expected
    )
    outputs = run_onnx_runtime(to_onnx(*paths, detector=True, **options), {"image": frame})
    assert_same_detections(besra.Detections(*outputs.values(), (INPUT_SIZE, 40)), expected)
