"""Models whose inputs are not just one image with a batch size of 1."""

import numpy as np
import onnx
import pytest

import besra
from besra import Graph
from besra.detect.model_inputs import reduce_to_image_input
from besra.graph import operators as ops
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections
from tests.support.reference import compute_reference_outputs, sample_normal

BATCH_SIZE = 2
IMAGES = sample_normal(BATCH_SIZE, 3, 4, 6)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("orig_target_sizes", (None, 2), [[6, 4]]),
        ("im_shape", (None, 2), [[4, 6]]),
        ("im_info", (1, 3), [[4, 6, 1]]),
        ("scale_factor", (None, 2), [[1, 1]]),
        ("pixel_mask", (None, None, None), np.ones((1, 4, 6))),
        ("pixel_mask", (None, 2, 2), np.ones((1, 2, 2))),
    ],
)
def test_auxiliary_input_describes_the_image(name, shape, expected):
    graph = Graph()
    graph.output("image_copy", graph.add(ops.Identity(), graph.input("image", (None, 3, None, None))))
    graph.output("copy", graph.add(ops.Identity(), graph.input(name, shape, dtype=np.int64)))
    actual = compute_reference_outputs(reduce_to_image_input(graph), {"image": IMAGES[:1]})["copy"]
    assert actual.dtype == np.int64 and actual.tolist() == np.asarray(expected).tolist()


def test_unknown_second_input_is_refused():
    graph = Graph()
    graph.output(
        "y", graph.add(ops.Add(), graph.input("image", (1, 3, 4, 6)), graph.input("input_ids", (1,)))
    )
    with pytest.raises(besra.Error, match=r"one image, not \['image', 'input_ids'\]"):
        reduce_to_image_input(graph)


def test_image_without_a_batch_axis_gets_one():
    graph = Graph()
    graph.output("y", graph.add(ops.Transpose((2, 1, 0)), graph.input("image", (3, 4, 6))))
    actual = compute_reference_outputs(reduce_to_image_input(graph), {"image": IMAGES[:1]})["y"]
    np.testing.assert_array_equal(actual, IMAGES[0].T)


def add_attention(add, x):
    """PyTorch's layout: [tokens, batch, features], and then the heads merged into the batch axis."""
    tokens = add(ops.Transpose((2, 0, 1)), add(ops.Reshape(), x, np.array([BATCH_SIZE, 12, -1])))
    tokens = add(ops.Add(), tokens, np.tile(sample_normal(6, 1, 12), (1, BATCH_SIZE, 1)))
    rows = add(ops.Relu(), add(ops.Reshape(), tokens, np.array([6 * BATCH_SIZE, 12])))
    heads = add(ops.Transpose((1, 0, 2)), add(ops.Reshape(), rows, np.array([6, BATCH_SIZE * 3, 4])))
    scores = add(ops.MatMul(), heads, add(ops.Transpose((0, 2, 1)), heads))
    return add(ops.Reshape(), scores, np.array([BATCH_SIZE, -1]))


def add_resize_and_class_token(add, x):
    resized = add(ops.Resize(), x, None, np.array([BATCH_SIZE, 3, 8, 12]))
    return add(ops.Concat(2), np.ones((BATCH_SIZE, 3, 1, 12), np.float32), resized)


def build_batched_graph(add_layers):
    graph = Graph()
    graph.output("y", add_layers(graph.add, graph.input("image", IMAGES.shape)))
    return graph


@pytest.mark.parametrize("add_layers", [add_attention, add_resize_and_class_token])
def test_fixed_batch_runs_on_one_image(add_layers):
    graph = build_batched_graph(add_layers)
    expected = compute_reference_outputs(graph, {"image": IMAGES})["y"]
    actual = compute_reference_outputs(reduce_to_image_input(graph), {"image": IMAGES[1:]})["y"]
    np.testing.assert_allclose(actual, expected[1:], atol=1e-5)


@pytest.mark.parametrize(
    "add_layers",
    [
        lambda add, x: add(ops.ReduceMean((0,)), x),
        lambda add, x: add(ops.Softmax(0), x),
        lambda add, x: add(ops.Gather(), x, np.array(0)),
        lambda add, x: add(ops.Reshape(), x, np.array([3, -1])),
    ],
)
def test_fixed_batch_whose_images_interact_is_refused(add_layers):
    with pytest.raises(besra.Error, match=r"batch size of 2, and cannot run on one image.*export it with 1"):
        reduce_to_image_input(build_batched_graph(add_layers))


def test_trained_model_with_a_fixed_batch_gives_the_same_boxes(shared, tmp_path):
    original_path = shared / REFERENCE_DETECTIONS["fastestdet"].files[0]
    model = onnx.load(original_path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    constants = {x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"}
    constants |= {x.name: x for x in model.graph.initializer}
    for name in {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}:
        shape = onnx.numpy_helper.to_array(constants[name]).copy()
        shape[0] *= 1 if -1 in shape else 4
        constants[name].raw_data = shape.tobytes()
    onnx.save(model, tmp_path / "batched.onnx")
    image = shared / "images/photos/dog.jpg"
    assert_same_detections(
        besra.Detector(tmp_path / "batched.onnx")(image), besra.Detector(original_path)(image)
    )
