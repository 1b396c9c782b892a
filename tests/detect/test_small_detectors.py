"""Every head on a tiny model, and detectors whose graphs or outputs are invalid."""

import json

import numpy as np
import onnx
import pytest

import besra
from besra import Recipe
from besra.export import to_onnx
from tests.support.detectors import assert_same_detections
from tests.support.onnx_cases import assert_matches, make_ints, run_onnx_runtime
from tests.support.reference import sample_normal
from tests.support.small_detectors import STRIDES, OnnxDetectorBuilder, build_small_detectors, write_files

FRAME = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return build_small_detectors(tmp_path_factory.mktemp("small"))


def open_detector(directory, files, **options):
    paths, keywords = write_files(directory, files)
    return besra.Detector(*paths, threads=1, **keywords, **options)


def test_each_model_is_identified_and_detects_boxes(models, tmp_path):
    for name, files in models.items():
        detector = open_detector(tmp_path, files)
        assert detector.recipe.head == name.split()[0] and len(detector(FRAME)), name


@pytest.mark.parametrize("name", ["ssd caffe", "ssd fast", "ssd tensorflow"])
def test_exported_ssd_has_its_detection_output_restored(models, tmp_path, name):
    original, exported = (
        open_detector(tmp_path, models[x], confidence=0.1) for x in (name, f"{name} exported")
    )
    assert exported.recipe == original.recipe
    assert_same_detections(exported(FRAME), original(FRAME))
    assert not [layer for layer, _ in exported.profile(FRAME, runs=1) if "NumPy" in layer.operator]

    path = tmp_path / "model.onnx"
    inputs = {key: sample_normal(*x.shape).astype(x.dtype) for key, x in besra.load(path).inputs.items()}
    reexported = to_onnx(path)
    assert_matches(run_onnx_runtime(reexported, inputs), run_onnx_runtime(path, inputs))
    assert_same_detections(
        open_detector(tmp_path, {"model.onnx": reexported.SerializeToString()}, confidence=0.1)(FRAME),
        original(FRAME),
    )


def test_an_exported_ssd_whose_tensors_were_renamed_is_read_by_its_rows(models, tmp_path):
    model = onnx.ModelProto.FromString(models["ssd caffe exported"]["model.onnx"])
    renamed = onnx.compose.add_prefix(model, "new/")
    detections, expected = (
        open_detector(tmp_path, x) for x in ({"model.onnx": renamed.SerializeToString()}, models["ssd-rows"])
    )
    assert detections.recipe.head == "ssd-rows"
    assert_same_detections(detections(FRAME), expected(FRAME))


def test_nan_boxes_are_dropped(models, tmp_path):
    assert len(open_detector(tmp_path, models["nanodet"], confidence=0)(FRAME))
    model = onnx.ModelProto.FromString(models["nanodet"]["model.onnx"])
    for bias in (x for x in model.graph.initializer if x.dims == [32]):
        bias.raw_data = np.full(32, np.nan, np.float32).tobytes()
    assert not len(open_detector(tmp_path, {"model.onnx": model.SerializeToString()}, confidence=0)(FRAME))


def test_nan_boxes_of_a_dense_head_do_not_hide_truncation(models, tmp_path):
    model = onnx.ModelProto.FromString(models["nanodet"]["model.onnx"])
    bias = next(x for x in model.graph.initializer if x.dims == [32])  # the boxes of one level
    bias.raw_data = np.full(32, np.nan, np.float32).tobytes()
    files = {"model.onnx": model.SerializeToString()}
    complete = open_detector(tmp_path, files, confidence=0)(FRAME)
    with pytest.warns(besra.TruncationWarning):
        truncated = open_detector(tmp_path, files, confidence=0, max_detections=len(complete) - 1)(FRAME)
    assert_same_detections(truncated, complete[:-1])


def test_nan_box_or_keypoint_does_not_affect_other_boxes(models, tmp_path):
    def return_nan_boxes(outputs, size):
        boxes = [[1, 1, 9, 9], [np.nan, 1, 9, 9], [11, 11, 19, 19]]
        return boxes, [0.9, 0.8, 0.7], [0, 0, -1], [[[2, np.nan]], [[3, 3]], [[4, 4]]]

    (path := tmp_path / "model.onnx").write_bytes(models["nanodet"]["model.onnx"])
    first = besra.Detector(path, recipe=besra.Recipe(head=return_nan_boxes, size=64, mean=0, scale=1))
    detections = besra.Detector(path, recipe=first.recipe)(FRAME)
    assert detections.confidence.tolist() == pytest.approx([0.9, 0.7])
    assert detections.records()[0]["keypoints"][0][1] is None


def test_trailing_background_keeps_its_label_index(models, tmp_path):
    files = dict(models["ssd caffe"])
    files["net.prototxt"] = files["net.prototxt"].replace(b"label_id: 0", b"label_id: 2")
    assert open_detector(tmp_path, files, labels=["cat", "dog", "none"]).recipe.labels == (
        "cat",
        "dog",
        "none",
    )
    assert open_detector(tmp_path, models["ultraface"], labels=["none", "face"]).recipe.labels == ("face",)


def build_yunet_variant(keypoint_op, widths):
    net = OnnxDetectorBuilder("yunet")
    for stride, width in zip(STRIDES, widths, strict=True):
        branches = {
            "cls": ("Sigmoid", width),
            "obj": ("Sigmoid", 1),
            "bbox": ("Identity", 4),
            "kps": (keypoint_op, 10),
        }
        for branch, (op, channel_count) in branches.items():
            net(op, net.add_rows(channel_count, stride), name=f"{branch}_{stride}")
    return net.to_files(*(f"{branch}_{stride}" for branch in branches for stride in STRIDES))


@pytest.mark.parametrize(("keypoint_op", "widths"), [("Sigmoid", (1, 1, 1)), ("Identity", (1, 2, 1))])
def test_outputs_that_only_resemble_a_known_head_are_rejected(tmp_path, keypoint_op, widths):
    with pytest.raises(besra.Error, match="no known detector"):
        open_detector(tmp_path, build_yunet_variant(keypoint_op, widths))


def decode_cells(outputs, size):
    (rows,) = outputs["rows"]
    return rows[:, :4], rows[:, 4], np.zeros(len(rows))


def test_a_function_is_needed_again_after_export(tmp_path):
    net = OnnxDetectorBuilder("yolox")
    net("Slice", net.add_all_rows(7), make_ints(0), make_ints(5), make_ints(2), name="rows")
    recipe, files = Recipe(head=decode_cells, mean=0, scale=0.1), net.to_files("rows")
    detections = open_detector(tmp_path, files, recipe=recipe)(FRAME)
    with pytest.raises(besra.Error, match="head must be one of"):
        open_detector(tmp_path, files, recipe=Recipe(head="function", mean=0, scale=0.1))
    exported = to_onnx(tmp_path / "model.onnx", recipe=recipe)
    assert "head" not in json.loads(exported.metadata_props[0].value)
    files = {"model.onnx": exported.SerializeToString()}
    assert_same_detections(
        open_detector(tmp_path, files, recipe=Recipe(head=decode_cells))(FRAME), detections
    )


@pytest.mark.parametrize(("class_id", "message"), [(-1, "beyond its 2 labels"), (1e30, "integer class ids")])
def test_invalid_class_ids_from_a_function_are_rejected(models, tmp_path, class_id, message):
    recipe = Recipe(head=lambda *_: ([[0, 0, 9, 9]], [1], [class_id]), mean=0, scale=1, labels=["a", "b"])
    with pytest.raises(besra.Error, match=message):
        open_detector(tmp_path, models["yolox"], recipe=recipe)(FRAME)


def test_tiles_respect_an_iou_of_zero(models, tmp_path):
    """Each tile detects a box at its center, and the boxes of adjacent tiles overlap slightly."""
    recipe = Recipe(head=lambda *_: ([[4, 4, 60, 60]], [1], [0]), mean=0, scale=1)
    detections = open_detector(tmp_path, models["yolox"], recipe=recipe, tile=64, iou=0)(
        np.tile(FRAME, (1, 2, 1))
    )
    assert len(detections) == 1
