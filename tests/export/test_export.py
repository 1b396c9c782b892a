"""Exported models, verified by ONNX's checker and by ONNX Runtime."""

import cv2
import numpy as np
import onnx
import pytest

import besra
from besra.export import to_onnx
from besra.graph import operators as ops
from tests.support.caffe_cases import FASTER_RCNN_POSTPROCESSING, FASTER_RCNN_PROTOTXT, write_narrow_model
from tests.support.caffe_models import ARCHITECTURES, write_random_caffemodel
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections
from tests.support.onnx_cases import (
    CASES,
    GraphInput,
    assert_matches,
    make_case,
    make_floats,
    make_input,
    make_ints,
    make_node,
    make_op_case,
    run_onnx_runtime,
    save_model,
)
from tests.support.reference import assert_close, sample_normal


def check_model(model):
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} <= {""}
    return model


# A declared length of 0 means a dynamic axis, so those models have no fixed size.
@pytest.mark.parametrize("case", [x for x in CASES if all(y.size for y in x.inputs.values())], ids=str)
def test_every_reader_case_round_trips(case, tmp_path):
    exported = check_model(to_onnx(save_model(case.model, tmp_path)))
    inputs = {value.name: case.inputs[value.name] for value in exported.graph.input}
    assert_matches(run_onnx_runtime(exported, inputs), run_onnx_runtime(case.model, case.inputs))


@pytest.mark.parametrize("name", REFERENCE_DETECTIONS)
def test_exported_detector_returns_the_same_boxes(shared, name):
    reference = REFERENCE_DETECTIONS[name]
    # This int8 model's logits for the dog and for a cat are within one quantization step.
    image_name = "person.jpg" if name == "tflite-ssd" else reference.image_name
    image = cv2.imread(str(shared / "images/photos" / image_name))
    actual = reference.open_detector(shared, confidence=0.4)(image)
    exported_outputs = run_onnx_runtime(
        check_model(to_onnx(*(shared / x for x in reference.files), detector=True, confidence=0.35)),
        {"image": image},
    )
    # The two resize with different arithmetic, so some pixels differ by one level.
    ious = besra.ops.box_iou(actual.xyxy, exported_outputs["xyxy"]) * (
        actual.class_id[:, None] == exported_outputs["class_id"]
    )
    matches = ious.argmax(1)
    assert np.quantile(ious.max(1), 0.1) > 0.9 and (np.diff(exported_outputs["confidence"]) <= 0).all()
    assert np.median(abs(exported_outputs["confidence"][matches] - actual.confidence)) < 0.02
    assert (exported_outputs["confidence"] > 0.45).sum() <= len(actual) + 1
    assert ("keypoints" in exported_outputs) == (actual.keypoints is not None)
    assert (
        actual.keypoints is None
        or np.median(abs(exported_outputs["keypoints"][matches] - actual.keypoints)) < 0.5
    )


@pytest.mark.parametrize(
    "settings", [{"classes": ["car", "dog"]}, {"agnostic": True}, {"max_detections": 2, "iou": 0.9}]
)
def test_options_match_exactly_without_resizing(shared, settings):
    image = cv2.resize(cv2.imread(str(shared / "images/photos/dog.jpg")), (640, 480))
    exported_outputs = run_onnx_runtime(
        to_onnx(shared / REFERENCE_DETECTIONS["yolov8n"].files[0], detector=True, confidence=0.1, **settings),
        {"image": image},
    )
    assert_same_detections(
        REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, confidence=0.1, **settings)(image),
        np.column_stack(list(exported_outputs.values())),
    )


@pytest.mark.parametrize(
    "name", ["res10", "caffe-ultraface", "yolo-fastest", "yolox", "tf-face", "blazeface"]
)
@pytest.mark.slow("tf-face", "yolo-fastest")
def test_a_network_keeps_its_outputs_and_its_recipe(shared, tmp_path, name):
    reference = REFERENCE_DETECTIONS[name]
    files, image_path = [shared / x for x in reference.files], shared / "images/photos" / reference.image_name
    exported, net = check_model(to_onnx(*files)), besra.load(*files)
    ((key, spec),) = ((x.name, x.type.tensor_type.shape.dim) for x in exported.graph.input)
    inputs = {key: sample_normal(*(axis.dim_value for axis in spec))}
    for besra_outputs, exported_outputs in zip(
        net.run(inputs).items(), run_onnx_runtime(exported, inputs).items(), strict=True
    ):
        assert besra_outputs[0] == exported_outputs[0]
        assert_close(*(np.sort(x[1], axis=None) for x in (besra_outputs, exported_outputs)))  # boxes can tie
    actual = besra.Detector(save_model(exported, tmp_path), confidence=0.5)(image_path)
    assert_same_detections(actual, reference.open_detector(shared, confidence=0.5)(image_path))
    assert reference.label in actual.label


def test_an_ssd_of_another_architecture(shared, tmp_path):
    prototxt = shared / ARCHITECTURES["shufflenet-ssd"].prototxt
    files, inputs = (
        (prototxt, write_random_caffemodel(prototxt, tmp_path / "w.caffemodel")),
        {"data": sample_normal(1, 3, 300, 300)},
    )
    besra_outputs, exported_outputs = (
        x["detection_out"][..., 2]
        for x in (besra.load(*files).run(inputs), run_onnx_runtime(check_model(to_onnx(*files)), inputs))
    )
    assert_close(exported_outputs, besra_outputs)


@pytest.mark.parametrize("seed", range(24))
def test_detection_output_with_random_options(seed):
    random, graph = np.random.default_rng(seed), besra.Graph()
    flags = [
        "share_location",
        "normalized_bbox",
        "variance_encoded_in_target",
        "loc_pred_transposed",
        "clip",
        "group_by_classes",
    ]
    op = ops.DetectionOutput(
        num_classes=4,
        background_label_id=int(random.integers(-1, 4)),
        code_type=str(random.choice(["CORNER", "CENTER_SIZE"])),
        nms_threshold=0.3,
        keep_top_k=int(random.choice([-1, 7, 200])),
        top_k=int(random.choice([-1, 9])),
        confidence_threshold=float(random.choice([0.3, 2], p=[0.9, 0.1])),
        **{name: bool(random.integers(2)) for name in flags},
    )
    image = np.zeros((1, 3, 60, 80), np.float32)
    priors = ops.PriorBox(min_size=(25,), normalized_bbox=op.normalized_bbox).run_reference(
        image[..., :6, :7], image
    )
    inputs = {
        "loc": sample_normal(1, 42 * (4 if op.share_location else 16)) / 30,
        "conf": random.random((1, 42 * 4), np.float32),
    }
    graph.output(
        "rows", graph.add(op, *(graph.input(name, x.shape) for name, x in inputs.items()), priors, image)
    )
    np.testing.assert_allclose(
        run_onnx_runtime(check_model(to_onnx(graph)), inputs)["rows"],
        besra.load(graph).run(inputs)["rows"],
        atol=1e-4,
        strict=True,
    )


def test_export_command(run_command, shared, tmp_path):
    def run(*arguments):
        status, _, stderr = run_command("export", *arguments)
        return status, stderr

    weights, cfg = (shared / x for x in REFERENCE_DETECTIONS["yolo-fastest"].files)
    assert run(weights, tmp_path / "a.onnx", "--config", cfg, "--size", "256x192") == (0, "")
    assert besra.load(tmp_path / "a.onnx").example_inputs().popitem()[1].shape == (1, 3, 192, 256)
    assert run(weights, tmp_path / "b.onnx", "--config", cfg, "--detector", "--classes", "dog") == (0, "")
    assert "is an input" in run(tmp_path / "a.onnx", tmp_path / "a.onnx")[1]
    assert "must end in .onnx" in run(cfg, weights)[1]
    assert (
        "only as part of a detector" in run(tmp_path / "a.onnx", tmp_path / "c.onnx", "--confidence", 0.5)[1]
    )
    with pytest.raises(besra.Error, match="no Soft-NMS"):
        to_onnx(weights, cfg, detector=True, nms="linear")
    assert not (tmp_path / "c.onnx").exists()


def test_a_scalar_input_and_narrow_indices(tmp_path):
    nodes = [make_node("GatherND", "x at", "rows"), make_node("Mul", "rows factor", "y")]
    operands = {
        "x": make_input(4, 3),
        "at": np.int32([[2], [0]]),
        "factor": GraphInput(np.array(2, np.float32)),
    }
    case = make_case("net", nodes, operands)
    exported = check_model(to_onnx(save_model(case.model, tmp_path)))
    np.testing.assert_array_equal(run_onnx_runtime(exported, case.inputs)["y"], 2 * case.inputs["x"][[2, 0]])


@pytest.mark.parametrize("min_score", [0.5, 99])
def test_layers_after_a_threshold(tmp_path, min_score):
    nodes = [
        make_node("Greater", "scores min_score", "passing"),
        make_node("NonZero", "passing", "indices"),
        make_node("Transpose", "indices", "at"),
        make_node("GatherND", "boxes at", "kept"),
        make_node("Clip", "kept low", "clipped"),
        make_node("Split", "clipped", "first second", axis=1),
        make_node("ReduceMax", "second", "y", axes=[1]),
        make_node("Softmax", "first", "probabilities"),
        make_node("Shape", "kept", "shape"),
        make_node("ConstantOfShape", "shape", "zeros"),
    ]
    operands = {
        "boxes": make_input(50, 4),
        "scores": make_input(50),
        "min_score": make_floats(min_score),
        "low": np.float32(-1),
    }
    case = make_case("net", nodes, operands, ["y", "probabilities", "indices", "zeros"])
    exported = check_model(to_onnx(save_model(case.model, tmp_path)))
    assert_matches(run_onnx_runtime(exported, case.inputs), run_onnx_runtime(case.model, case.inputs))


def append_nms(model):
    """Append the tail of an `nms=True` export to YOLOv8: [1, 300, 6], zero-padded after the boxes."""
    constants = {"max_count": make_ints(300), "iou": make_floats(0.7), "min_score": make_floats(0.25)}
    constants |= {"one": np.int64(1), "two": np.int64(2)}
    constants["to_corners"] = np.float32([[2, 0, 2, 0], [0, 2, 0, 2], [-1, 0, 1, 0], [0, -1, 0, 1]]) / 2
    constants |= {"by_anchor": make_ints(-1, 4), "pads": make_ints(0, 0), "full": make_ints(300, 6)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    model.graph.node.extend(
        [
            make_node("Split", "output0", "centers scores", axis=1, split=[4, 80]),
            make_node("Transpose", "centers", "boxes", perm=[0, 2, 1]),
            make_node(
                "NonMaxSuppression", "boxes scores max_count iou min_score", "kept", center_point_box=1
            ),
            make_node("Gather", "kept two", "anchors", axis=1),
            make_node("Gather", "kept one", "classes", axis=1),
            make_node("Reshape", "boxes by_anchor", "all"),
            make_node("Gather", "all anchors", "selected"),
            make_node("MatMul", "selected to_corners", "corners"),
            make_node("GatherND", "scores kept", "best"),
            make_node("Cast", "classes", "numbers", to=1),
            *(make_node("Unsqueeze", name, f"{name}_column", axes=[1]) for name in ("best", "numbers")),
            make_node("Concat", "corners best_column numbers_column", "rows", axis=1),
            make_node("Shape", "rows", "shape"),
            make_node("Sub", "full shape", "unused"),
            make_node("Concat", "pads unused", "padding", axis=0),
            make_node("Pad", "rows padding", "padded"),
            make_node("Unsqueeze", "padded", "y", axes=[0]),
        ]
    )
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [1, 300, 6]))
    return model


def test_an_exported_detector_is_refused_as_a_model_with_the_remedy(shared, tmp_path):
    path = save_model(to_onnx(shared / REFERENCE_DETECTIONS["yunet"].files[0], detector=True), tmp_path)
    with pytest.raises(besra.Error, match="export that without --detector"):
        besra.Detector(path)


def test_a_detector_with_built_in_nms(shared, tmp_path):
    model = append_nms(onnx.load(shared / REFERENCE_DETECTIONS["yolov8n"].files[0]))
    path, image_path = save_model(model, tmp_path), shared / "images/photos/dog.jpg"
    expected = REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, confidence=0.6)(image_path)
    for _ in ("cold", "warm"):
        assert_same_detections(besra.Detector(path, confidence=0.6)(image_path), expected)
    with pytest.raises(besra.Error, match="only its network can be exported"):
        to_onnx(path, detector=True, recipe=besra.Recipe(family="yolo26", head="rows"))
    assert_same_detections(
        besra.Detector(save_model(check_model(to_onnx(path)), tmp_path), confidence=0.6)(image_path), expected
    )
    del model.metadata_props[:]
    assert_same_detections(besra.Detector(save_model(model, tmp_path), confidence=0.6)(image_path), expected)


def test_an_integer_convolution_with_a_zero_point_for_each_filter(tmp_path):
    x, filters = (np.arange(n, dtype=np.uint8).reshape(-1, 1, 3, 3) for n in (9, 18))
    case = make_op_case("ConvInteger", GraphInput(x), filters, np.uint8(1), np.uint8([0, 7]))
    (y,) = run_onnx_runtime(to_onnx(save_model(case.model, tmp_path)), case.inputs).values()
    assert y.ravel().tolist() == ((filters.reshape(2, 9) - [[0], [7]]) @ np.arange(-1, 8)).tolist()


def test_a_type_newer_than_the_opset_is_refused(tmp_path):
    case = make_op_case("QuantizeLinear", make_input(3), np.float32(1), np.int16(0), opset=21)
    with pytest.raises(besra.Error, match="cannot express the model"):
        to_onnx(save_model(case.model, tmp_path))


@pytest.mark.slow
def test_faster_rcnn(shared, tmp_path):
    files = write_narrow_model(shared / FASTER_RCNN_PROTOTXT, tmp_path, FASTER_RCNN_POSTPROCESSING)
    inputs = {"data": sample_normal(1, 3, 96, 128), "im_info": np.float32([[96, 128, 1]])}
    besra_outputs, exported_outputs = (
        besra.load(*files).run(inputs),
        run_onnx_runtime(to_onnx(*files, size=(128, 96)), inputs),
    )
    assert list(besra_outputs) == list(exported_outputs) and besra_outputs["detection_out"].any()
    for name in besra_outputs:
        assert_close(
            *(np.sort(x[name], axis=None) for x in (besra_outputs, exported_outputs))
        )  # regions can tie


@pytest.mark.parametrize("name", ["tf-ssdlite alone", "tflite-ssd"])
def test_an_exported_tensorflow_detector_finds_the_same_best_box(shared, tmp_path, name):
    reference, path = REFERENCE_DETECTIONS[name], tmp_path / "exported.onnx"
    path.write_bytes(besra.export.to_onnx(shared / reference.files[0]).SerializeToString())
    expected, actual = (
        x(shared / "images/photos" / reference.image_name)
        for x in (reference.open_detector(shared), besra.Detector(path))
    )
    assert actual.label[0] == expected.label[0]
    np.testing.assert_allclose(actual.xyxy[0], expected.xyxy[0], atol=reference.tolerances[0])
