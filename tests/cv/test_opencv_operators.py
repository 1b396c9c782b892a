"""Operators and layouts for which OpenCV 4 departs from the file's format, and `besra.cv` follows it."""

import cv2
import numpy as np
import pytest

from besra import cv
from tests.support.caffe_models import INPUT_HEADER, format_param_layer, write_model
from tests.support.onnx_cases import GraphInput, make_floats, make_ints, make_op_case
from tests.support.opencv_models import save_for_opencv
from tests.support.reference import sample_normal
from tests.support.tensorflow_models import format_node, write_frozen_graph


def assert_equals_opencv(path, x):
    results = []
    for module in (cv, cv2):
        net = module.dnn.readNet(str(path))
        net.setInput(x)
        results.append(net.forward())
    np.testing.assert_allclose(*results, atol=1e-5, strict=True)


def write_onnx(directory, case):
    case.model.producer_name = "pytorch"
    return save_for_opencv(case.model, directory)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10), ("Resize", 13)])
@pytest.mark.parametrize("scales", [(2, 2), (1.5, 0.7)])
def test_resize_without_a_coordinate_mode(tmp_path, mode, operator, opset, scales):
    x, region = sample_normal(1, 3, 7, 14), [None] * (opset > 10)
    case = make_op_case(operator, GraphInput(x), *region, make_floats(1, 1, *scales), opset=opset, mode=mode)
    assert_equals_opencv(write_onnx(tmp_path, case), x)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners", "asymmetric"]
)
def test_resize_with_a_coordinate_mode(tmp_path, mode, coordinates):
    x = sample_normal(1, 3, 7, 14)
    for target in ([make_floats(1, 1, 2.5, 0.5)], [make_floats(), make_ints(1, 3, 1, 20)]):
        case = make_op_case(
            "Resize",
            GraphInput(x),
            make_floats(),
            *target,
            opset=11,
            mode=mode,
            coordinate_transformation_mode=coordinates,
        )
        assert_equals_opencv(write_onnx(tmp_path, case), x)


@pytest.mark.parametrize("fields", ["kernel_size: 1 stride: 2", "kernel_size: 2 stride: 5 pad_h: 1 pad_w: 0"])
def test_caffe_pooling_with_an_empty_window(tmp_path, fields):
    prototxt, _ = write_model(tmp_path, INPUT_HEADER + format_param_layer("Pooling", "pooling", fields))
    assert_equals_opencv(prototxt, sample_normal(1, 6, 8, 10))


def test_a_tensorflow_graph_without_any_layout_returns_nchw(shared):
    assert_equals_opencv(shared / "regressions/relu_only.pb", sample_normal(1, 3, 4, 6))


POOL = format_node(
    "pool", "MaxPool", "x", ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID", data_format="NHWC"
)
TENSORFLOW_GRAPHS = {
    "bias": (format_node("y", "BiasAdd", "x", "c"), [1.0, 2.0, 3.0]),
    "pad": (format_node("y", "Pad", "x", "c"), [[0, 0], [1, 1], [2, 0], [0, 0]]),
    "mean": (format_node("y", "Mean", "x", "c", keep_dims=True), [1, 2]),
    "transpose": (format_node("y", "Transpose", "x", "c"), [0, 3, 1, 2]),
    "pool and transpose": (POOL + format_node("y", "Transpose", "pool", "c"), [0, 3, 1, 2]),
    "reshape to an image": (
        POOL + format_node("r", "Reshape", "pool", "c") + format_node("y", "Sigmoid", "r"),
        [1, 3, 1, 6],
    ),
    "reshape to rows": (POOL + format_node("y", "Reshape", "pool", "c"), [1, -1, 2]),
}


@pytest.mark.parametrize("name", TENSORFLOW_GRAPHS)
def test_tensorflow_results_with_four_axes_are_nchw(tmp_path, name):
    text, constant = TENSORFLOW_GRAPHS[name]
    path = write_frozen_graph(
        tmp_path, format_node("x", "Placeholder", dtype="type: DT_FLOAT") + text, c=constant
    )
    assert_equals_opencv(path, sample_normal(1, 3, 4, 6))
