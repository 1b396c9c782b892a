"""A size that matches a model's hard-coded priors or reshapes only by coincidence is rejected."""

import numpy as np
import pytest

import besra
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.formats import read_model
from besra.graph import TensorInfo
from besra.graph import operators as ops


@pytest.mark.parametrize(
    ("file", "height", "width"),
    [
        ("onnx-ultraface/version-RFB-320.onnx", 320, 240),
        ("onnx-ultraface/version-RFB-320.onnx", 233, 313),
        ("onnx-ultralytics/yolov8n.onnx", 320, 1280),
    ],
)
def test_a_size_with_the_same_prior_count_is_rejected(shared, file, height, width):
    with pytest.raises(besra.Error, match=r"built in for one input size.*declares \[1, 3, "):
        besra.load(shared / "models" / file).run(np.zeros((1, 3, height, width), np.float32))


def build_graph(reshape=None, constant_shape=(1,)):
    graph = besra.Graph()
    y = graph.add(ops.MaxPool((2, 2), True, strides=(2, 2)), graph.input("x", (1, 2, 8, 12)), name="pool")
    y = graph.add(ops.Reshape(), y, np.array(reshape)) if reshape else y
    graph.output("y", graph.add(ops.Add(), y, np.ones(constant_shape, np.float32)))
    return graph


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"reshape": [1, 2, 4, 6]}, (12, 8)),
        ({"reshape": [-1, 2, 4, 6]}, (8, 24)),
        ({"reshape": [1, 2, -1], "constant_shape": (2, 24)}, (12, 8)),
        ({"constant_shape": (4, 6)}, (7, 11)),
    ],
)
def test_only_the_layers_before_a_hard_coded_size_accept_another_size(options, size):
    network, x = besra.load(build_graph(**options)), np.zeros((1, 2, *size), np.float32)
    with pytest.raises(besra.Error, match="built in for one input size"):
        network.run(x)
    assert network.run(x, "pool")["pool"].shape[2] == (size[0] + 1) // 2


@pytest.mark.parametrize(
    ("options", "size"),
    [({"reshape": [1, -1, 2]}, (12, 8)), ({"reshape": [1, 48], "constant_shape": (48,)}, (7, 11))],
)
def test_a_size_that_preserves_coordinates_is_accepted(options, size):
    assert (besra.load(build_graph(**options)).run(np.zeros((1, 2, *size), np.float32))["y"] == 1).all()


def test_a_head_function_and_an_export_reject_a_mismatched_size(shared):
    model = shared / "models/onnx-ultraface/version-RFB-320.onnx"
    recipe = besra.Recipe(head=lambda *_: ([], [], []), mean=127, scale=1 / 128)
    with pytest.raises(besra.Error, match="built in for one input size"):
        besra.Detector(model, recipe=recipe, size=(240, 320))
    with pytest.raises(besra.Error, match="built in for one input size"):
        besra.export.to_onnx(model, size=(240, 320))


@pytest.mark.parametrize(
    ("size", "expected_center"), [((313, 233), [288, 224]), ((130, 70), [160, 96]), ((320, 240), [288, 210])]
)
def test_anchors_are_one_stride_apart_at_an_unpublished_size(shared, size, expected_center):
    builder = DetectorGraphBuilder(
        read_model(shared / "models/onnx-ultraface/version-RFB-320.onnx"), besra.Recipe(size=size)
    )
    graph = besra.Graph()
    image = graph.add_static_input("image", TensorInfo((1, 3, *size[::-1])))
    assert builder.add_predictions(graph, image).anchors[-1, :2].tolist() == expected_center
