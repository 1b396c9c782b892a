"""Layers written in Python, with besra's protocol and with OpenCV's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import besra
from besra import cv
from besra.graph import Graph, custom
from besra.graph.operators import Add, Relu
from tests.support.caffe_models import format_layer, write_model
from tests.support.reference import sample_normal

INPUT_PROTOTXT = 'input: "x" input_shape { dim: 1 dim: 2 dim: 3 dim: 4 }\n'
X = sample_normal(1, 2, 3, 4)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(custom, "_registrations", {})


def make_add_layer(addend):
    """Return a layer class that implements both protocols."""

    class AddLayer:
        def __init__(self, params, blobs):
            self.total = addend + params.get("addend", 0) + sum(blob.sum() for blob in blobs)

        def output_shapes(self, shapes):
            return shapes

        getMemoryShapes = output_shapes

        def forward(self, inputs):
            return [inputs[0] + self.total]

    return AddLayer


def run_network(net):
    return net.run(X)["y"]


def test_function_runs_between_native_layers_on_a_copy_of_its_input():
    def double_and_split(x):
        x *= 2
        return tuple(np.split(x, 2, axis=1))

    graph = Graph()
    x = graph.add(Relu(), graph.input("x"))
    op = custom.python_function(
        double_and_split, lambda shape: [(shape[0], shape[1] // 2, *shape[2:])] * 2, outputs=2
    )
    graph.output("y", graph.add(Add(), graph.add(Add(), *graph.add(op, x).layer.outputs), x))
    positive = X.clip(0)
    expected = 2 * positive.sum(1, keepdims=True) + positive
    np.testing.assert_allclose(run_network(besra.load(graph, threads=1)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "shapes", "error", "message"),
    [
        (
            np.ravel,
            None,
            besra.Error,
            r"'custom': output_shapes returned \[\(1, 2, 3, 4\)\], but .* \[\(24,\)\]",
        ),
        (np.ravel, lambda _: 24, besra.Error, "'custom': output_shapes must return a list of 1 shapes"),
        (np.ravel, lambda _: (-1,), besra.Error, "'custom': output_shapes must return a list of 1 shapes"),
        (lambda _: 1 / 0, None, ZeroDivisionError, "division"),
    ],
)
def test_error_names_the_faulty_layer(function, shapes, error, message):
    graph = Graph()
    graph.output("y", graph.add(custom.python_function(function, shapes), graph.input("x"), name="custom"))
    with pytest.raises(error, match=message):
        run_network(besra.load(graph, threads=1))


@pytest.mark.parametrize("register", [besra.register_layer, cv.dnn_registerLayer])
def test_registration_rejects_a_class_without_the_methods(register):
    with pytest.raises(besra.Error, match="is not a layer class; pass a class with the methods"):
        register("Custom", dict)


def test_layer_receives_params_and_blobs(tmp_path):
    files = write_model(
        tmp_path, INPUT_PROTOTXT + format_layer("Custom", "custom_param { addend: 2 }"), np.float32([3, 4])
    )
    with pytest.raises(besra.Error, match="Custom"):
        besra.load(*files)
    besra.register_layer("Custom", make_add_layer(1))
    assert (run_network(besra.load(*files, threads=1)) == X + 10).all()


def test_registration_bypasses_the_cache_and_does_not_affect_loaded_networks(tmp_path):
    def load():
        return besra.load(*files, threads=1)

    files = write_model(tmp_path, INPUT_PROTOTXT + format_layer("ReLU"))
    assert (run_network(load()) == X.clip(0)).all()
    unparsed = load()
    for addend in (1, 2):
        besra.register_layer("ReLU", make_add_layer(addend))
        assert (run_network(load()) == X + addend).all()
    assert (unparsed.run(X[..., :2])["y"] == X[..., :2].clip(0)).all()
    for expected in (X + 1, X.clip(0), X.clip(0)):
        besra.unregister_layer("ReLU")
        assert (run_network(load()) == expected).all()


def test_layer_may_store_its_shapes_while_threads_share_it(tmp_path):
    class AddWidthLayer(make_add_layer(0)):
        def output_shapes(self, shapes):
            self.total = shapes[0][-1]
            return shapes

    besra.register_layer("Custom", AddWidthLayer)
    net, widths = (
        besra.load(*write_model(tmp_path, INPUT_PROTOTXT + format_layer("Custom")), threads=1),
        [2, 3, 4] * 20,
    )
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: net.run(np.zeros_like(X[..., :n]))["y"].max(), widths)) == widths


@pytest.mark.parametrize("type_name", ["Custom", "ReLU"])
def test_opencvs_layers_may_be_registered_after_loading_and_twice(tmp_path, type_name):
    net = cv.dnn.readNetFromCaffe(*write_model(tmp_path, INPUT_PROTOTXT + format_layer(type_name)))
    cv.dnn_registerLayer(type_name, make_add_layer(1))
    net.setInput(X)
    cv.dnn_registerLayer(type_name, make_add_layer(2))
    assert (net.forward() == X + 2).all() and net.getLayer("it").type == type_name
    cv.dnn_unregisterLayer(type_name)
    assert (net.forward() == X + 2).all()


def test_unregistered_layer_is_rejected_at_first_use(tmp_path):
    net = cv.dnn.readNetFromCaffe(*write_model(tmp_path, INPUT_PROTOTXT + format_layer("Custom")))
    with pytest.raises(besra.Error, match="Custom"):
        net.setInput(X)
