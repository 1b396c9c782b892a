"""Recipes, and the identification of heads and families."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import besra
from besra import Recipe
from besra.graph import operators as ops
from tests.support.caffe_models import ARCHITECTURES, write_random_caffemodel
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections, to_rows


@pytest.fixture
def dog(shared):
    return shared / "images/photos/dog.jpg"


def save_modified_model(shared, tmp_path, name, nodes=(), constants=(), outputs=(), metadata=None):
    """Save a reference model under another name, with `nodes` after its output, which is named "old"."""
    model = onnx.load(shared / REFERENCE_DETECTIONS[name].files[0])
    if nodes:
        model.graph.node.extend([helper.make_node("Identity", [model.graph.output[0].name], ["old"]), *nodes])
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(v), k) for k, v in dict(constants).items()
        )
        del model.graph.output[:]
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    if metadata is not None:
        del model.metadata_props[:]
        helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "renamed.bin")
    return tmp_path / "renamed.bin"


def test_each_value_reports_its_origin(shared):
    origins = REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, iou=0.5).origins
    expected = {
        "iou": "caller",
        "labels": "metadata",
        "family": "graph",
        "scale": "family",
        "fill": "default",
    }
    assert {key: origins[key] for key in expected} == expected


def test_a_family_needs_neither_the_name_nor_the_metadata(shared, tmp_path, dog):
    detections = besra.Detector(save_modified_model(shared, tmp_path, "yolov8n", metadata={}))(dog)
    assert_same_detections(detections, REFERENCE_DETECTIONS["yolov8n"].open_detector(shared)(dog))
    assert detections.label[0] == "dog"


def test_yolo11_matches_the_decoding_in_its_graph(shared):
    path = shared / "models/onnx-ultralytics/yolo11n.untrained.onnx"
    image = np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)
    detections = besra.Detector(path, confidence=0, iou=1, max_detections=8400)(image)
    (output,) = besra.load(path).run(image.transpose(2, 0, 1)[None, ::-1], scale=1 / 255)["output0"]
    boxes = np.vstack([output[:2] - output[2:4] / 2, output[:2] + output[2:4] / 2]).clip(0, 640)
    np.testing.assert_allclose(np.sort(detections.xyxy, 0), np.sort(boxes.T, 0), atol=0.01)
    np.testing.assert_allclose(detections.confidence, np.sort(output[4:].max(0))[::-1], atol=1e-6)


def test_yolox_that_decodes_its_boxes_is_identified(shared, tmp_path, dog):
    cells = np.float32([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)])
    nodes = [
        helper.make_node("Split", ["old"], ["xy", "wh", "rest"], axis=2, split=[2, 2, 81]),
        helper.make_node("Add", ["xy", "cells"], ["shifted"]),
        helper.make_node("Exp", ["wh"], ["scaled"]),
        helper.make_node("Concat", ["shifted", "scaled"], ["units"], axis=2),
        helper.make_node("Mul", ["units", "strides"], ["pixels"]),
        helper.make_node("Concat", ["pixels", "rest"], ["new"], axis=2),
    ]
    path = save_modified_model(
        shared, tmp_path, "yolox", nodes, {"cells": cells[:, :2], "strides": cells[:, 2:]}, ["new"]
    )
    assert_same_detections(
        besra.Detector(path)(dog), REFERENCE_DETECTIONS["yolox"].open_detector(shared)(dog)
    )


def test_untraceable_head_matches_only_if_it_is_named(shared, tmp_path, dog):
    path = save_modified_model(
        shared, tmp_path, "yolov8n", [helper.make_node("Abs", ["old"], ["new"])], outputs=["new"], metadata={}
    )
    with pytest.raises(
        besra.Error, match=r"renamed.bin: .*\[1, 84, 8400\].*no known detector.*give a recipe"
    ):
        besra.Detector(path)
    assert_same_detections(
        besra.Detector(path, recipe=Recipe(family="yolov8"))(dog),
        REFERENCE_DETECTIONS["yolov8n"].open_detector(shared)(dog),
    )
    with pytest.raises(besra.Error, match="not those of a yunet head"):
        besra.Detector(path, recipe=Recipe(head="yunet"))


@pytest.mark.parametrize("recipe", [None, Recipe(family="yolov8")])
@pytest.mark.parametrize(("extra_count", "outputs"), [(1, ["new"]), (51, ["new"]), (32, ["new", "extra"])])
def test_angles_keypoints_and_masks_are_never_classes(shared, tmp_path, recipe, extra_count, outputs):
    nodes = [
        helper.make_node("Gather", ["old", "indices"], ["selected"], axis=1),
        helper.make_node("Add", ["selected", "selected"], ["extra"]),
        helper.make_node("Concat", ["old", "extra"], ["new"], axis=1),
    ]
    path = save_modified_model(
        shared, tmp_path, "yolov8n", nodes, {"indices": np.arange(4, 4 + extra_count)}, outputs, metadata={}
    )
    with pytest.raises(besra.Error, match=r"no known detector|extra columns|not those of a"):
        besra.Detector(path, recipe=recipe)


def test_keypoints_that_are_decoded_in_four_dimensions_are_never_classes(shared, tmp_path):
    """Ultralytics exports them in this form, in which they resemble another feature map."""
    nodes = [
        helper.make_node("Gather", ["old", "points"], ["selected"], axis=1),
        helper.make_node("Add", ["selected", "selected"], ["decoded"]),
        helper.make_node("Reshape", ["decoded", "flat"], ["extra"]),
        helper.make_node("Concat", ["old", "extra"], ["new"], axis=1),
    ]
    constants = {"points": np.arange(4, 55).reshape(17, 3), "flat": [1, 51, -1]}
    path = save_modified_model(shared, tmp_path, "yolov8n", nodes, constants, ["new"], metadata={})
    with pytest.raises(besra.Error, match="extra columns after its class scores"):
        besra.Detector(path, recipe=Recipe(family="yolov8"))


@pytest.mark.parametrize(
    ("family", "strides", "offset"), [("nanodet", (8, 16, 32), 0.5), ("nanodet-plus", (8, 16, 32, 64), 0)]
)
def test_nanodet_plus_measures_from_the_corners_of_its_cells(family, strides, offset):
    """Every cell predicts a box that extends one stride in each direction."""
    graph, scores, bins = besra.Graph(), [3, -3], [0, 50, 0, 0, 0, 0, 0, 0]

    def add_conv(x, out_channels, in_channels, kernel_size, *bias, **options):
        weights = np.zeros((out_channels, in_channels, kernel_size, kernel_size), np.float32)
        return graph.add(ops.Conv(pads=(kernel_size // 2,) * 4, **options), x, weights, *bias)

    x = add_conv(
        add_conv(add_conv(graph.input("image", (1, 3, 128, 128)), 24, 3, 3), 24, 1, 3, group=24), 8, 24, 1
    )
    feature_maps = [add_conv(x, 34, 8, 1, np.float32(scores + 4 * bins), strides=(n, n)) for n in strides]
    concatenated = graph.add(
        ops.Concat(2), *(graph.add(ops.Reshape(), x, np.array([1, 34, -1])) for x in feature_maps)
    )
    logits, boxes = graph.add(ops.Split(1, 2), concatenated, np.array([2, 32])).layer.outputs
    concatenated = graph.add(ops.Concat(1), graph.add(ops.Sigmoid(), logits), boxes)
    graph.output("output", graph.add(ops.Transpose((0, 2, 1)), concatenated))
    detector = besra.Detector(graph, iou=1, max_detections=1000)
    lefts = detector(np.zeros((128, 128, 3), np.uint8)).xyxy[:, 0]
    expected = np.concatenate([np.tile((np.arange(128 // n) + offset - 1) * n, 128 // n) for n in strides])
    assert detector.recipe.family == family
    np.testing.assert_allclose(np.sort(lefts), np.sort(expected.clip(0)), atol=0.01)


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_another_task_in_the_metadata_is_rejected(shared, tmp_path, task):
    with pytest.raises(besra.Error, match=f"task is '{task}'"):
        besra.Detector(save_modified_model(shared, tmp_path, "yolov8n", metadata={"task": task}))


def test_ssd_architectures_are_identified_or_require_a_recipe(shared, tmp_path):
    def open_ssd(name, **keywords):
        prototxt = shared / ARCHITECTURES[name].prototxt
        return besra.Detector(
            write_random_caffemodel(prototxt, tmp_path / "w.caffemodel"), prototxt, **keywords
        )

    recipe = open_ssd("mobilenet-ssd").recipe
    assert (recipe.mean, recipe.labels[0], recipe.labels[15]) == ((127.5,), "background", "person")
    with pytest.raises(besra.Error, match=r"family is unknown.*mean and scale"):
        open_ssd("shufflenet-ssd")
    assert open_ssd("shufflenet-ssd", recipe=Recipe(mean=0, scale=1)).recipe.family is None


@pytest.mark.parametrize(
    ("code", "shared_location", "background", "is_pixels"),
    list(itertools.product(["CORNER", "CENTER_SIZE"], [True, False], [0, 2, -1], [True, False])),
)
def test_ssd_head_matches_its_detection_output_layer(code, shared_location, background, is_pixels):
    """With a softmax and a threshold of one half, a prior has at most one class in both results."""
    rng, graph = np.random.default_rng(1), besra.Graph()
    image = graph.input("image", (1, 3, 40, 60))

    def add_branch(width, gain):
        weights = rng.normal(0, gain, (2 * width, 3, 5, 5)).astype(np.float32)
        cells = graph.add(ops.Conv(strides=(5, 5)), image, weights)
        return cells, graph.add(
            ops.Reshape(), graph.add(ops.Transpose((0, 2, 3, 1)), cells), np.array([1, -1, width])
        )

    (cells, loc), (_, logits) = add_branch(4 if shared_location else 16, 0.1), add_branch(4, 0.4)
    sizes = ops.PriorBox(
        min_size=(12, 20), variance=(0.1, 0.1, 0.2, 0.2 + 0.1 * is_pixels), normalized_bbox=not is_pixels
    )
    head = ops.DetectionOutput(
        num_classes=4,
        share_location=shared_location,
        background_label_id=background,
        code_type=code,
        nms_threshold=0.3,
        keep_top_k=-1,
        confidence_threshold=0.5,
        normalized_bbox=not is_pixels,
        loc_pred_transposed=background == 2,
        clip=True,
    )
    conf = graph.add(ops.Softmax(), logits)
    graph.output("detections", graph.add(head, loc, conf, graph.add(sizes, cells, image), image))
    image_array = rng.integers(0, 256, (40, 60, 3), np.uint8)
    expected = besra.load(graph).run(image_array.transpose(2, 0, 1)[None], mean=128, scale=1 / 64)[
        "detections"
    ][0, 0]
    expected[:, 3:] *= 1 if is_pixels else [60, 40] * 2
    detections = besra.Detector(graph, recipe=Recipe(mean=128, scale=1 / 64), confidence=0.5)(image_array)
    assert_same_detections(detections, expected[:, [3, 4, 5, 6, 2, 1]])


@pytest.mark.parametrize(("newline", "prefix"), [("\n", ""), ("\r\n", "\ufeff"), ("\r", "# faces\r\r")])
def test_recipe_and_labels_load_with_any_line_ending_or_bom(shared, tmp_path, newline, prefix):
    (tmp_path / "names.txt").write_text(f"{prefix} visage {newline}{newline}", "utf-8", newline="")
    lines = ["version = 1", 'labels = "names.txt"', "size = [400, 320]", 'fit = "Letterbox"', "iou = 0.4"]
    (tmp_path / "recipe.toml").write_text(prefix + newline.join(lines), "utf-8", newline="")
    detector = REFERENCE_DETECTIONS["res10"].open_detector(
        shared, recipe=tmp_path / "recipe.toml", iou=0.2, confidence=0.5
    )
    assert (detector.recipe.size, detector.recipe.fit, detector.recipe.iou) == ((400, 320), "letterbox", 0.2)
    detections = detector(shared / "images/photos/faces_2.jpg")
    assert (detections.label, set(to_rows(detections)[:, 5])) == (["visage"] * 4, {1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("std = 2", r"no \['std'\]; its keys are family"),
        ("mean = [1, 2]", "mean must be one number"),
        ('scale = "1/255"', "scale must be one number"),
        ('fit = "crop"', "one of stretch"),
        ("labels = 3", "labels must be names"),
        ("version = 2", "upgrade besra"),
        ("size 3", "not TOML"),
        pytest.param("size = " + "[" * 5000, "not TOML", id="deep"),
        pytest.param("size = " + "9" * 5000, "not TOML", id="long"),
        pytest.param("iou = 0x" + "f" * 5000, "not a huge number", id="huge"),
        ("scale = 1e300", "scale must be one number"),
        ('labels = "~nobody-has-this-name/a"', "no such file"),
    ],
)
def test_invalid_recipe_is_rejected(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(besra.Error, match=f"recipe.toml: .*{message}"):
        Recipe.load(tmp_path / "recipe.toml")


def return_three_boxes(outputs, size):
    return [[0, 0, 2, 2], [3, 3, 5, 5], [6, 6, 8, 8]], [0.9, 0.8, 0.7], [0, 1, 700]


def build_dynamic_size_graph():
    graph = besra.Graph()
    graph.output("y", graph.add(ops.Relu(), graph.input("image", (1, 3, None, None))))
    return graph


def test_function_without_labels_selects_classes_by_id():
    def detect_labels(classes):
        recipe = Recipe(head=return_three_boxes, size=8, mean=0, scale=1)
        return besra.Detector(build_dynamic_size_graph(), recipe=recipe, classes=classes)(
            np.zeros((8, 8), np.uint8)
        ).label

    assert (detect_labels(1), detect_labels(["700", 0]), detect_labels([])) == (["1"], ["0", "700"], [])
    with pytest.raises(besra.Error, match="no class 'dog'; give labels"):
        detect_labels("dog")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mean": 0, "scale": 1}, "no fixed size; give one"),
        ({"size": 8, "color": "rgb"}, "a function, .* with mean and scale, and fit unless that is stretch$"),
    ],
)
def test_error_lists_only_the_missing_recipe_keys(values, message):
    with pytest.raises(besra.Error, match=message):
        besra.Detector(build_dynamic_size_graph(), recipe=Recipe(head=return_three_boxes, **values))


@pytest.mark.parametrize("keypoint_count", [0, 2])
def test_a_function_may_return_any_number_of_boxes(keypoint_count):
    def decode_outputs(outputs, size):
        indices = np.arange(box_count)
        boxes = np.tile([1, 2, 3, 4], (box_count, 1))
        return boxes, (indices + 1) / 4096, -indices, np.full((box_count, keypoint_count, 2), 5)

    recipe = Recipe(head=decode_outputs, size=8, mean=0, scale=1)
    detector = besra.Detector(
        build_dynamic_size_graph(), recipe=recipe, confidence=2 / 4096, max_detections=4096
    )
    for box_count in (0, 1024, 1025, 3):
        detections = detector(np.zeros((16, 16), np.uint8))
        assert detections.class_id.tolist() == list(range(1 - box_count, -1))
        assert detections.keypoints.shape == (len(detections), keypoint_count, 2)
        assert (detections.xyxy == [2, 4, 6, 8]).all() and (detections.keypoints == 10).all()
