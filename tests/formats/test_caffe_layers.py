"""Each type of Caffe layer, run through the operators' NumPy references and through the engine."""

import cv2
import numpy as np
import pytest

import besra
from besra.formats import read_model
from tests.support.caffe_cases import FORMULA_CASES, OPENCV_CASES
from tests.support.caffe_models import INPUT_HEADER, format_layer, format_param_layer, run_opencv, write_model
from tests.support.reference import assert_close, compute_reference_outputs, sample_normal


@pytest.mark.parametrize("case", OPENCV_CASES)
def test_layers_equal_opencv_at_an_undeclared_size_and_batch(tmp_path, run_model, case):
    text, *shapes = OPENCV_CASES[case]
    paths = write_model(
        tmp_path,
        INPUT_HEADER + text,
        *(sample_normal(*shape, seed=seed) for seed, shape in enumerate(shapes, 1)),
    )
    inputs = {"x": 4 * sample_normal(2, 6, 12, 7)}
    actual = run_model(paths, inputs)
    assert_close(actual["y"], run_opencv(*paths, inputs, ["y"])["y"])


@pytest.mark.parametrize("case", FORMULA_CASES)
def test_layers_equal_their_formulas(tmp_path, run_model, case):
    text, shapes, formula = FORMULA_CASES[case]
    x, weights = sample_normal(2, 6, 8, 10), [sample_normal(*shape, seed=1) for shape in shapes]
    actual = run_model(write_model(tmp_path, INPUT_HEADER + text, *weights), {"x": x})["y"]
    assert_close(actual, formula(x, *weights))


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (format_param_layer("Concat", "concat", "concat_dim: 0", bottoms="x x"), lambda x: np.vstack([x, x])),
        (
            format_param_layer("Reshape", "reshape", "shape { dim: -1 dim: 10 }", tops="rows", name="rows")
            + format_param_layer("Reshape", "reshape", "shape { dim: 1 dim: -1 }", bottoms="rows"),
            lambda x: x.reshape(1, -1),
        ),
    ],
    ids=["concat_dim", "a leading 1 that is not the batch"],
)
def test_cross_batch_layers_run_per_image_if_the_declared_batch_is_one(tmp_path, text, formula):
    paths, x = write_model(tmp_path, INPUT_HEADER + text), sample_normal(2, 6, 8, 10)
    assert_close(compute_reference_outputs(read_model(*paths), {"x": x})["y"], formula(x))
    assert_close(besra.load(*paths).run(x)["y"], np.vstack([formula(image[None]) for image in x]))


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (format_layer("Split", tops="a b c"), lambda x: [x, x, x]),
        (format_layer("Slice", tops="a b c"), lambda x: np.split(x, 3, axis=1)),
        (
            format_param_layer("Slice", "slice", "slice_point: [1, 5]", tops="a b c"),
            lambda x: np.split(x, [1, 5], axis=1),
        ),
        (
            format_param_layer("Slice", "slice", "slice_dim: 3 slice_point: 4", tops="a b"),
            lambda x: np.split(x, [4], -1),
        ),
    ],
    ids=["split", "equal slices", "slices of channels", "slices of columns"],
)
def test_layers_with_several_tops(tmp_path, run_model, text, formula):
    x = sample_normal(2, 6, 3, 15)
    tops = run_model(write_model(tmp_path, INPUT_HEADER + text), {"x": x})
    np.testing.assert_equal(list(tops.values()), formula(x))


def test_ssd_layers_use_caffe_defaults_and_opencv_extensions(tmp_path):
    text = format_param_layer(
        "PriorBox", "prior_box", "min_size: 4 img_size: 30 step: 8", bottoms="x x", tops="priors"
    )
    options = "num_classes: 2 nms_param { top_k: 7 } normalized_bbox: false clip: true"
    text += format_param_layer("DetectionOutput", "detection_output", options, bottoms="x x priors x")
    graph = read_model(*write_model(tmp_path, INPUT_HEADER + text))
    priors, detection_output = graph.get_pin("priors").op, graph.get_pin("y").op
    assert (priors.clip, priors.variance, priors.img_w, priors.step_h) == (False, (0.1,), 30, 8)
    assert (
        detection_output.code_type,
        detection_output.nms_threshold,
        detection_output.top_k,
        detection_output.keep_top_k,
    ) == ("CORNER", 0.3, 7, -1)
    assert (
        detection_output.normalized_bbox,
        detection_output.clip,
        len(graph.get_pin("y").layer.inputs),
    ) == (
        False,
        True,
        4,
    )


def test_nvidia_batch_norm_equals_opencv(shared, run_model):
    paths = [shared / f"regressions/nvidia_batch_norm.{suffix}" for suffix in ("prototxt", "caffemodel")]
    opencv_net, x = cv2.dnn.readNet(*map(str, paths)), sample_normal(1, 2, 3, 3)
    opencv_net.setInput(x)
    assert_close(run_model(paths, {"x": x})["norm"], opencv_net.forward())


@pytest.mark.parametrize("fields", ["scale_bias: true", 'scale_filler { type: "constant" value: 1 }'])
def test_nvidia_batch_norm_ignores_third_blob_and_clamps_eps(tmp_path, run_model, fields):
    (mean, variance, gain, shift), x = abs(sample_normal(4, 6, 1, 1)) * 1e-4, sample_normal(1, 6, 8, 10)
    text = INPUT_HEADER + format_param_layer("BatchNorm", "batch_norm", f"eps: 1e-9 {fields}")
    paths = write_model(tmp_path, text, mean, variance, [7], gain, shift)
    assert_close(run_model(paths, {"x": x})["y"], (x - mean) / np.sqrt(variance + 1e-5) * gain + shift)


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(
    "fields",
    [
        "kernel_size: 1 stride: 2",
        "kernel_size: 1 stride: 3",
        "kernel_size: 2 stride: 5",
        "kernel_size: 2 stride: 4 pad: 1",
    ],
)
def test_pooling_keeps_a_window_outside_the_image_as_caffe_does(tmp_path, run_model, method, fields):
    """OpenCV matches Caffe's shapes and means. Its maximum of an empty window is 0; Caffe's is -FLT_MAX."""
    prototxt, _ = write_model(
        tmp_path, INPUT_HEADER + format_param_layer("Pooling", "pooling", f"pool: {method} {fields}")
    )
    opencv_net, x = cv2.dnn.readNet(str(prototxt)), sample_normal(1, 6, 8, 10)
    opencv_net.setInput(x)
    expected = opencv_net.forward()
    if method == "MAX":
        expected[expected == 0] = np.finfo(np.float32).min
    np.testing.assert_allclose(run_model([prototxt], {"x": x})["y"], expected, atol=1e-6, strict=True)
