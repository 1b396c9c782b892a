"""Graph construction: names, pins, outputs, specialization and constant folding."""

import numpy as np
import pytest

import besra
from besra.errors import ShapeMismatchError
from besra.graph import Graph, Pin, TensorInfo
from besra.graph.operators import (
    Add,
    Concat,
    Conv,
    DetectionOutput,
    Expand,
    Mul,
    Neg,
    Relu,
    Reshape,
    ShapeOf,
    Sigmoid,
    Split,
    TopK,
)
from besra.graph.operators.darknet import Shortcut


@pytest.fixture
def fork():
    """Two branches from `a`, one of which also uses `b`."""
    graph = Graph("fork.onnx")
    a, b = graph.input("a", (1, 2)), graph.input("b")
    trunk = graph.add(Relu(), a, name="trunk")
    graph.add(Neg(), trunk, name="left")
    graph.add(Add(), trunk, b, name="right")
    return graph


def get_names(layers):
    return [layer.name for layer in layers]


def test_input_layer_has_one_output_per_input_and_pins_sort_topologically(fork):
    pins = [fork.get_pin(name) for name in ("a", "b", "trunk", "left", "right")]
    assert [(pin.layer.id, pin.output) for pin in pins] == [(0, 0), (0, 1), (1, 0), (2, 0), (3, 0)]
    assert pins[0] < pins[1] < pins[2] < pins[3] < pins[4]


def test_duplicate_input_is_rejected(fork):
    with pytest.raises(besra.Error, match="input 'a' is declared twice"):
        fork.input("a")


def test_each_input_has_a_dtype_mean_and_scale():
    graph = Graph()
    graph.input("image", [None, 3, 8, 8], dtype="uint8", mean=[1, 2, 3], scale=0.5)
    graph.input("depth", mean=7)
    image, depth = graph.inputs.values()
    assert (image.shape, image.dtype, image.mean, image.scale) == ((None, 3, 8, 8), np.uint8, (1, 2, 3), 0.5)
    assert (depth.shape, depth.dtype, depth.mean, depth.scale) == (None, np.float32, (7,), 1)


def test_duplicate_layer_name_gets_a_suffix(fork):
    first = fork.get_pin("left")
    second = fork.add(Neg(), first, name="left")
    assert second.layer.name != "left"
    assert (fork.get_pin("left"), fork.get_pin(second.layer.name)) == (first, second)


def test_outputs_default_to_layers_without_consumers(fork):
    assert list(fork.outputs) == ["left", "right"]
    fork.add(Split(1, 2), fork.get_pin("left"), name="halves")
    assert list(fork.outputs) == ["right", "halves", "halves:1"]
    fork.output("only", fork.get_pin("trunk"))
    assert fork.outputs == {"only": fork.get_pin("trunk")}


def test_unknown_name_error_suggests_close_matches(fork):
    with pytest.raises(besra.Error, match=r"^fork.onnx: no tensor or layer is named 'trunks'.*'trunk'"):
        fork.get_pin("trunks")
    with pytest.raises(besra.Error, match=r"the outputs are \['left', 'right'\]"):
        fork.get_pin("zzz")


def test_foreign_and_invalid_pins_are_rejected(fork):
    for invalid_pin in (
        Graph().input("a"),
        Pin(fork.get_pin("trunk").layer, 1),
        Pin(fork.layers[0], -1),
        "a",
    ):
        with pytest.raises(besra.Error, match="Relu 'relu': an input is not a pin of this graph"):
            fork.add(Relu(), invalid_pin)
        with pytest.raises(besra.Error, match="output 'y' is not a pin of this graph"):
            fork.output("y", invalid_pin)
    assert get_names(fork.layers[1:]) == ["trunk", "left", "right"]


def test_inputs_must_match_the_operator_signature(fork):
    a = fork.get_pin("a")
    with pytest.raises(besra.Error, match="input 'weights' is missing"):
        fork.add(Conv(), a, None, a)
    with pytest.raises(besra.Error, match="expected 1 inputs, not 2"):
        fork.add(Relu(), a, a)
    with pytest.raises(besra.Error, match="one of the variadic inputs is missing"):
        fork.add(Concat(0), a, None)
    assert fork.add(Conv(), a, a, None).layer.inputs == [a, a]


def test_use_counts_include_slots_and_outputs(fork):
    fork.output("square", fork.add(Mul(), fork.get_pin("trunk"), fork.get_pin("trunk")))
    fork.output("trunk", fork.get_pin("trunk"))
    assert fork.count_uses() == {fork.get_pin("a"): 1, fork.get_pin("trunk"): 3, fork.get_pin("square"): 1}


def test_specialise_keeps_only_required_layers(fork):
    static_graph = fork.specialise({"a": (5, 3)}, ["left"])
    assert get_names(static_graph.get_required_layers()) == ["trunk", "left"]
    assert static_graph.get_pin("left").shape == (5, 3)
    assert fork.specialise({"a": (7,)}, ["trunk"]).get_pin("trunk").shape == (7,)
    assert not any(layer.tensors for layer in fork.layers)


def test_specialise_reports_missing_inputs_and_incompatible_shapes(fork):
    with pytest.raises(besra.Error, match=r"^fork.onnx: no data was given for the inputs \['b'\]"):
        fork.specialise({"a": (1, 2)})
    with pytest.raises(besra.Error, match=r"^fork.onnx: Add 'right': shapes \[1, 2\] and \[3\] cannot"):
        fork.specialise({"a": (1, 2), "b": (3,)})


SSD_HEAD = DetectionOutput(
    num_classes=2,
    share_location=True,
    background_label_id=0,
    code_type="CORNER",
    nms_threshold=0.5,
    keep_top_k=1,
)


@pytest.mark.parametrize(
    ("op", "constants"),
    [
        (Add(), [np.zeros(3, np.float32)]),
        (Concat(1), [np.zeros((1, 2, 3, 3), np.float32)]),
        (Reshape(), [np.array([5, -1])]),
        (TopK(), [np.array([5])]),
        (Shortcut(), [np.zeros((1, 2, 3, 3), np.float32)]),
        (SSD_HEAD, [np.zeros((1, 2), np.float32), np.zeros((1, 2, 4), np.float32)]),
    ],
)
def test_incompatible_shapes_raise_shape_mismatch_error(op, constants):
    graph = Graph("model.onnx")
    graph.add(op, graph.input("x"), *constants)
    with pytest.raises(ShapeMismatchError, match=r"^model.onnx: .*; the model may need another input size$"):
        graph.specialise({"x": (1, 2, 4, 4)})


def test_evaluation_can_start_from_an_intermediate_tensor(fork):
    left, trunk = fork.get_pin("left"), fork.get_pin("trunk")
    assert fork.evaluate({fork.get_pin("a"): np.float32([-1, 2])}, [left])[0].tolist() == [0, -2]
    assert fork.evaluate({trunk: np.float32([-1, 2])}, [left])[0].tolist() == [1, -2]
    assert get_names(fork.get_required_layers([left], boundary=[trunk])) == ["left"]


def test_constants_fold_as_they_are_added():
    graph = Graph()
    total = graph.add(Sigmoid(), graph.add(Add(), np.float32([1, -1000]), np.float32(-1)))
    assert total.value.tolist() == [0.5, 0]
    assert graph.get_required_layers([total]) == []


def test_shape_arithmetic_folds_once_sizes_are_known():
    graph = Graph()
    x = graph.input("x")
    target = graph.add(Concat(0), graph.add(ShapeOf(end=1), x), np.int64([-1]))
    graph.output("y", graph.add(Reshape(), x, target))
    assert target.value is None
    for batch in (1, 3):
        static_graph = graph.specialise({"x": (batch, 2, 4)})
        assert (get_names(static_graph.get_required_layers()), static_graph.get_pin("y").shape) == (
            ["reshape"],
            (batch, 8),
        )


def test_oversized_tensor_is_rejected_before_allocation():
    with pytest.raises(besra.Error, match=r"shape \[65536, 65536\] has over"):
        Graph().add(Expand(), np.float32([1]), np.int64([2**16, 2**16]))


def test_consumer_of_a_dynamic_axis_has_no_static_shape():
    graph = Graph()
    assert (
        graph.add(Relu(), graph.add_static_input("rows", TensorInfo((9, 7), dynamic_axis=0))).layer.tensors
        == ()
    )


def test_str_lists_one_layer_per_line(fork):
    assert str(fork.specialise({"a": (1, 2)}, ["left"])).splitlines() == [
        "1: 'trunk' = Relu() of [0] -> [1, 2]",
        "2: 'left' = Neg() of [1] -> [1, 2]",
    ]
