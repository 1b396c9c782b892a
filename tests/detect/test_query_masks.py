"""RF-DETR's masks, against ONNX Runtime's mask logits, resized by OpenCV as the library does."""

import json

import cv2
import numpy as np
import onnx
import pytest

import besra
from tests.support.onnx_cases import make_floats, make_ints, run_onnx_runtime
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, write_files
from tests.support.small_queries import QUERY_COUNT, WIDTH
from tests.support.small_query_masks import MASK_SHAPE, VARIANTS, MaskDetrBuilder, build_mask_detr
from tests.support.small_rcnn import build_mmdeploy, build_torchvision

IMAGE = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
FRAME = IMAGE.repeat(3, axis=0).repeat(5, axis=1)
"""A bilinear resize to the input's size gives exactly `IMAGE`."""


def save_model(directory, files):
    (path,), _ = write_files(directory, files)
    return path


def compute_mask_logits(files, detections):
    """Return the logits of each detection's mask at the size of `FRAME`, with -inf outside its box."""
    model = onnx.ModelProto.FromString(files["model.onnx"])
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, ["logits", "masks"]))
    pixels = (IMAGE[..., ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    inputs = {"image": pixels.transpose(2, 0, 1)[None].astype(np.float32)}
    (logits,), (masks,) = run_onnx_runtime(model, inputs).values()
    scores = 1 / (1 + np.exp(-logits[:, detections.class_id]))
    queries = abs(scores - detections.confidence).argmin(0)
    resized = np.array([cv2.resize(masks[query], FRAME.shape[1::-1]) for query in queries])
    y, x = np.indices(FRAME.shape[:2]) + 0.5
    left, top, right, bottom = detections.xyxy.T[..., None, None]
    return np.where((left <= x) & (x < right) & (top <= y) & (y < bottom), resized, -np.inf)


def assert_masks_match(files, detections, tolerance=1e-3):
    logits = compute_mask_logits(files, detections)
    is_certain = abs(logits) > tolerance
    np.testing.assert_array_equal(detections.mask[is_certain], logits[is_certain] > 0)
    assert 0.1 < detections.mask.sum() / np.isfinite(logits).sum() < 0.9


@pytest.mark.any_device
@pytest.mark.slow_on_gpu("einsum", "probabilities", "gathers")
@pytest.mark.parametrize("variant", VARIANTS)
def test_masks_equal_the_resized_output_inside_their_boxes(variant, tmp_path, device):
    files = build_mask_detr(variant)
    detector = besra.Detector(save_model(tmp_path, files), device=device, threads=1)
    assert (detector.recipe.family, detector.recipe.task) == ("rf-detr", "segment")
    assert_masks_match(files, detector(FRAME))
    layers = [layer for layer, _ in detector.profile(FRAME, runs=1)]
    assert not [x for x in layers if "NumPy" in x.operator or x.shape == (1, QUERY_COUNT, *MASK_SHAPE)]


def test_masks_follow_the_selected_boxes(tmp_path):
    path = save_model(tmp_path, files := build_mask_detr())
    assert_masks_match(files, besra.Detector(path, confidence=0, classes=[0, 2], iou=0.1)(FRAME))
    assert besra.Detector(path, confidence=1)(FRAME).mask.shape == (0, *FRAME.shape[:2])


def test_task_detect_omits_the_mask_branch(tmp_path):
    path = save_model(tmp_path, build_mask_detr())
    detector = besra.Detector(path, recipe=besra.Recipe(task="detect"), threads=1)
    assert detector(FRAME).mask is None
    np.testing.assert_array_equal(detector(FRAME).xyxy, besra.Detector(path, threads=1)(FRAME).xyxy)
    assert not [x for x, _ in detector.profile(FRAME, runs=1) if x.shape[2:] == MASK_SHAPE]


def test_masks_in_half_precision(tmp_path):
    path = save_model(tmp_path, files := build_mask_detr())
    assert_masks_match(files, besra.Detector(path, precision="half", threads=1)(FRAME), tolerance=0.05)


def test_metadata_and_configuration_may_name_the_task(tmp_path):
    values = {
        "task": "segment",
        "pixel_scale": 1 / 255,
        "num_classes": 2,
        "class_id_to_name": {0: "a", 1: "b"},
    }
    values |= {"means": [0.485, 0.456, 0.406], "stds": [0.229, 0.224, 0.225]}
    path = save_model(tmp_path, files := build_mask_detr(rfdetr_inference=json.dumps(values)))
    config = {"model_type": "rf_detr", "architectures": ["RfDetrForInstanceSegmentation"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    detector = besra.Detector(path)
    assert detector.recipe.labels == ("a", "b", "unused")
    assert_masks_match(files, detector(FRAME))


def build_near_misses():
    net = MaskDetrBuilder()
    queries, feature_map = net.add_factors()
    product = net.add_product(queries, feature_map)
    top_scores = net("ReduceMax", net.logits, axes=[2], keepdims=0)
    ranking = net("Squeeze", net("TopK", top_scores, make_ints(QUERY_COUNT), outputs=2)[1])
    outputs = {
        "keypoints": [net("Sigmoid", net("Relu", net.add_linear(net.tokens, 6)))],
        "convolution": [net("Conv", product, sample_normal(QUERY_COUNT, QUERY_COUNT, 1, 1))],
        "bias of each query": [net("Add", product, sample_normal(QUERY_COUNT, 1, 1))],
        "negated": [net("Mul", product, make_floats(-1))],
        "resized": [net("Resize", product, "", make_floats(1, 1, 2, 2))],
        "transposed": [net("Transpose", product, perm=[0, 1, 3, 2])],
        "third operand": [net("Add", product, net("ReduceMean", net.pixels, axes=[1]))],
        "sorted by score": [net.add_product(net("Gather", queries, ranking, axis=1), feature_map)],
        "two masks": [product, net.add_product(net.add_linear(queries, WIDTH), feature_map)],
    }
    return {kind: net.to_files(net.boxes, net.logits, *pins) for kind, pins in outputs.items()}


NEAR_MISSES = build_near_misses()


@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_unexplained_output_is_refused(kind, tmp_path):
    with pytest.raises(besra.Error, match="holds neither boxes, nor logits, nor masks"):
        besra.Detector(save_model(tmp_path, NEAR_MISSES[kind]))


@pytest.mark.parametrize(
    ("files", "head"),
    [(build_torchvision("faster-rcnn"), "torchvision"), (build_mmdeploy(), "mmdeploy")],
    ids=["torchvision", "mmdeploy"],
)
def test_masks_beside_a_models_own_nms_are_not_dropped(files, head, tmp_path):
    model = onnx.ModelProto.FromString(files["model.onnx"])
    model.graph.node.append(onnx.helper.make_node("Sigmoid", ["image"], ["masks"]))
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("masks"))
    path = save_model(tmp_path, {"model.onnx": model.SerializeToString()})
    for recipe in (besra.Recipe(), besra.Recipe(head=head, mean=0, scale=1)):
        with pytest.raises(besra.Error, match=r"data-dependent shapes|rows of 5 values and their labels"):
            besra.Detector(path, recipe=recipe)
