"""The DETR families, against ONNX Runtime's logits and boxes with the published decoding."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import besra
from besra import Recipe
from besra.detect.identification.model_info import identify_model
from besra.export import to_onnx
from besra.formats import read_model
from tests.support import small_queries
from tests.support.detectors import assert_same_detections
from tests.support.onnx_cases import make_floats, make_ints, run_onnx_runtime
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, write_files
from tests.support.small_queries import DetrBuilder

MODELS = small_queries.build_small_detrs()
FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
IMAGENET_FAMILIES = {"detr", "yolos", "deformable-detr", "deim-vit", "rf-detr"}


def save_model(directory, files):
    (path,), _ = write_files(directory, files)
    return path


def compute_expected_rows(name, confidence):
    head, family = name.split()[:2]
    model = onnx.ModelProto.FromString(MODELS[name]["model.onnx"])
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, ["logits", "pred_boxes"]))
    pixels = FRAME[..., ::-1] / 255
    if family in IMAGENET_FAMILIES:
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    shapes = {x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in model.graph.input}
    inputs = {key: np.ones(shape, np.int64) for key, shape in shapes.items()}
    inputs["image"] = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    (logits,), (boxes,) = run_onnx_runtime(model, inputs).values()
    scores = 1 / (1 + np.exp(-logits))
    if head == "detr":
        scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
        scores *= scores == scores.max(1, keepdims=True)
    queries, class_ids = np.nonzero(scores > confidence)
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]).clip(0, 1)
    rows = np.column_stack([corners[queries] * INPUT_SIZE, scores[queries, class_ids], class_ids])
    return rows[np.argsort(-rows[:, 4], kind="stable")]


@pytest.mark.any_device
@pytest.mark.slow_on_gpu("yolos", "rt-detr rt-detr", "deformable", "deim", "rf-detr", "masked", "inverted")
@pytest.mark.parametrize("name", MODELS)
def test_family_is_identified_and_decoded_natively_without_nms(name, tmp_path, device):
    detector = besra.Detector(save_model(tmp_path, MODELS[name]), device=device, threads=1)
    assert [detector.recipe.head, detector.recipe.family] == name.split()[:2]
    assert_same_detections(detector(FRAME), compute_expected_rows(name, 0.25))
    operators = [layer.operator for layer, _ in detector.profile(FRAME, runs=1)]
    assert not [x for x in operators if "NumPy" in x or "Nms" in x]


def test_options_apply_to_every_pair_of_a_query_and_a_class(tmp_path):
    name = "rt-detr d-fine postprocessed"
    path, expected = save_model(tmp_path, MODELS[name]), compute_expected_rows(name, 0)
    assert len(expected) > small_queries.TOP_COUNT
    assert_same_detections(besra.Detector(path, confidence=0)(FRAME), expected)
    assert_same_detections(
        besra.Detector(path, confidence=0, classes=1)(FRAME), expected[expected[:, 5] == 1]
    )
    assert besra.Detector(path, confidence=1)(FRAME).xyxy.shape == (0, 4)
    with pytest.warns(besra.TruncationWarning):
        assert_same_detections(besra.Detector(path, confidence=0, max_detections=5)(FRAME), expected[:5])
    # Each query's classes share one box, so class-agnostic NMS keeps only the best of them.
    suppressed = besra.Detector(path, confidence=0, iou=0.99, agnostic=True)(FRAME)
    assert len(suppressed) == small_queries.QUERY_COUNT


@pytest.mark.parametrize("name", ["detr detr masked", "rt-detr d-fine postprocessed"])
@pytest.mark.parametrize("options", [{}, {"iou": 0.1, "classes": [0, 2]}])
def test_exported_detector_gives_the_same_boxes(name, options, tmp_path):
    path = save_model(tmp_path, MODELS[name])
    outputs = run_onnx_runtime(to_onnx(path, detector=True, **options), {"image": FRAME})
    assert_same_detections(besra.Detector(path, **options)(FRAME), np.column_stack(list(outputs.values())))


@pytest.mark.parametrize("name", ["detr detr masked", "rt-detr d-fine postprocessed"])
def test_exported_network_keeps_its_inputs_and_its_recipe(name, tmp_path):
    exported = to_onnx(save_model(tmp_path, MODELS[name]))
    assert len(exported.graph.input) == 2
    detector = besra.Detector(save_model(tmp_path, {"model.onnx": exported.SerializeToString()}))
    assert_same_detections(detector(FRAME), compute_expected_rows(name, 0.25))


def test_rf_detr_metadata_gives_the_labels_and_the_normalization(tmp_path):
    def identify(**changes):
        values = {"task": "detect", "pixel_scale": 1 / 255, "means": [0.5] * 3, "stds": [0.25] * 3}
        values |= {"num_classes": 2, "class_id_to_name": {"0": "cat", "1": "dog"}} | changes
        files = small_queries.build_sigmoid_detr("vit", "exp", rfdetr_inference=json.dumps(values))
        return identify_model(read_model(save_model(tmp_path, files)), Recipe()).recipe

    recipe = identify()
    assert recipe.labels == ("cat", "dog", "unused")
    assert (recipe.mean[0], recipe.scale[0]) == pytest.approx((127.5, 4 / 255))
    with pytest.raises(besra.Error, match="the task 'keypoints' is unsupported"):
        identify(task="keypoints")
    with pytest.raises(besra.Error, match="rfdetr_inference is malformed"):
        identify(stds=None)


def build_near_miss(kind):
    net = DetrBuilder("rt-detr", "hgnet", is_deformable=True, has_pyramid=True)
    boxes, logits = net.add_boxes("reference"), net.add_logits()
    outputs = {
        "unnormalized boxes": lambda: (net.add_linear(net.tokens, 4), logits),
        "boxes in pixels": lambda: (
            net("Mul", net("Exp", net.add_linear(net.tokens, 4)), make_floats(64)),
            logits,
        ),
        "two score branches": lambda: (boxes, logits, net.add_linear(net.tokens, 5)),
        "one score row": lambda: (boxes, net("Gather", logits, make_ints(0, 1), axis=1)),
        "probabilities": lambda: (boxes, net("Exp", net("LogSoftmax", logits))),
        "top scores": lambda: (boxes, net("Sigmoid", net("ReduceMax", logits, axes=[2]))),
        "softmax over queries": lambda: (boxes, net("Softmax", logits, axis=1)),
        "scores like boxes": lambda: (net("Sigmoid", net.add_linear(net.tokens, 4)), boxes),
        "masks": lambda: (boxes, logits, net("Conv", net.features, np.ones((16, 8, 1, 1), np.float32))),
    }
    return net.to_files(*outputs[kind]())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (build_near_miss("unnormalized boxes"), "no known detector"),
        (build_near_miss("boxes in pixels"), "no known detector"),
        (build_near_miss("two score branches"), "no known detector"),
        (build_near_miss("one score row"), "no known detector"),
        (build_near_miss("probabilities"), "no known detector"),
        (build_near_miss("top scores"), "no known detector"),
        (build_near_miss("softmax over queries"), "no known detector"),
        (build_near_miss("scores like boxes"), "no known detector"),
        (build_near_miss("masks"), "holds neither boxes, nor logits"),
        (small_queries.build_sigmoid_detr("swin"), "the family is unknown.*mean and scale"),
        (small_queries.build_detr(stem="hgnet"), "the head is detr, but the family is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_near_miss_is_refused(files, message, tmp_path):
    with pytest.raises(besra.Error, match=message):
        besra.Detector(save_model(tmp_path, files))


def test_quantized_model_keeps_its_family_and_its_boxes(tmp_path):
    net = DetrBuilder("rt-detr", "hgnet", is_deformable=True, has_pyramid=True)
    wide = net("Relu", net("Conv", net.features, sample_normal(64, 8, 1, 1) / np.float32(8)))
    features = net("Conv", wide, sample_normal(64, 64, 1, 1) / np.float32(8))
    net.tokens = net(
        "Add",
        net.tokens,
        net.flatten(net("ReduceMean", net("Reshape", features, make_ints(1, 8, 8, 16)), axes=[1])),
    )
    path = save_model(tmp_path, net.to_files(net.add_boxes("reference"), net.add_logits()))
    Image.fromarray(FRAME).save(image := tmp_path / "frame.png")
    report = besra.quantize(path, images=[image], output=tmp_path / "int8.onnx", threads=1)
    original, quantized = (besra.Detector(x, confidence=0) for x in (path, tmp_path / "int8.onnx"))
    assert report.in_int8 and quantized.recipe == original.recipe
    np.testing.assert_allclose(quantized(image).confidence, original(image).confidence, atol=0.01)
