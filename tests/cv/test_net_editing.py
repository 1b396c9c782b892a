"""Call styles, blobs, added layers, shapes and costs of cv.dnn.Net, compared with OpenCV 4's."""

import inspect
import re

import cv2
import numpy as np
import pytest

import besra
from besra import cv
from besra.cv import dnn
from tests.support.caffe_models import INPUT_HEADER, format_layer, format_param_layer, write_caffemodel
from tests.support.onnx_cases import make_case, make_input, make_node
from tests.support.opencv_models import save_for_opencv
from tests.support.reference import assert_close, sample_normal
from tests.support.tensorflow_models import INPUT, format_node, write_frozen_graph

SHAPE = (1, 6, 8, 10)
BLOB = sample_normal(*SHAPE)
CONV = format_param_layer(
    "Convolution", "convolution", "num_output: 4 kernel_size: 1", tops="conv", name="conv"
)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(cv.settings, "threads", 1)


def write_caffe(directory, text, weights):
    (prototxt := directory / "net.prototxt").write_text(INPUT_HEADER + text)
    return prototxt, write_caffemodel(directory / "net.caffemodel", weights)


def write_caffe_net(directory, seed=0):
    text = CONV + format_layer("BatchNorm", bottoms="conv", tops="bn", name="bn")
    text += format_param_layer("Scale", "scale", "bias_term: true", bottoms="bn", tops="scale", name="scale")
    text += format_param_layer("InnerProduct", "inner_product", "num_output: 3", bottoms="scale", name="fc")
    shapes = {
        "conv": [(4, 6, 1, 1), (4,)],
        "bn": [(4,), (4,), (1,)],
        "scale": [(4,), (4,)],
        "fc": [(3, 320), (3,)],
    }
    return write_caffe(
        directory,
        text,
        {name: [abs(sample_normal(*x, seed=seed)) for x in blobs] for name, blobs in shapes.items()},
    )


def write_darknet_net(directory, seed=0):
    sections = "[net] width=10 height=8 channels=6 "
    sections += "[convolutional] filters=4 size=1 batch_normalize=1 activation=leaky "
    sections += "[maxpool] size=2 stride=2 [connected] output=3 activation=linear "
    (cfg := directory / "net.cfg").write_text(sections.replace(" ", "\n"))
    values = abs(sample_normal(4 * 4 + 4 * 6 + 3 + 3 * 80, seed=seed))
    (weights := directory / "net.weights").write_bytes(np.int32([0, 1, 0, 0]).tobytes() + values.tobytes())
    return cfg, weights


def write_onnx_net(directory, seed=0):
    nodes = [
        make_node("Conv", "x w b", "conv", kernel_shape=[1, 1]),
        make_node("BatchNormalization", "conv scale shift mean variance", "y"),
    ]
    vectors = dict(
        zip(["b", "scale", "shift", "mean", "variance"], abs(sample_normal(5, 4, seed=seed)), strict=True)
    )
    case = make_case(
        "net", nodes, {"x": make_input(*SHAPE), "w": sample_normal(4, 6, 1, 1, seed=seed), **vectors}
    )
    return [save_for_opencv(case.model, directory)]


def write_tensorflow_net(directory, seed=0):
    text = format_node("conv", "Conv2D", "x", "w", strides=[1, 1, 1, 1], padding="SAME") + format_node(
        "y", "Relu", "conv"
    )
    return [write_frozen_graph(directory, INPUT + text, w=sample_normal(1, 1, 6, 4, seed=seed))]


WRITERS = [write_caffe_net, write_darknet_net, write_onnx_net, write_tensorflow_net]


def read_with_both(paths):
    return [module.readNet(*map(str, paths)) for module in (dnn, cv2.dnn)]


def assert_same_structure(actual, expected):
    """Compare arrays, numbers and nested tuples of them."""
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_structure(*pair)
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "owner", ["dnn", "dnn.Net", "dnn.DetectionModel", "dnn.Image2BlobParams", "HOGDescriptor"]
)
def test_every_overload_of_opencv_binds(owner):
    """The docstrings of cv2 list its overloads. Functions that take `*args` have tests below."""
    ours, theirs = (eval(owner, vars(module)) for module in (cv, cv2))
    for name, function in inspect.getmembers(ours, inspect.isfunction):
        for overload in re.findall(rf"(?m)^{name}\((.*)\) ->", getattr(theirs, name, cv2).__doc__ or ""):
            parameters, signature = re.findall(r"\w+", overload), inspect.signature(function)
            instance = [None] * ("self" in signature.parameters)
            signature.bind(*instance, *parameters)
            signature.bind(*instance, **dict.fromkeys(parameters))


FORWARD_CALLS = [
    lambda net: net.forward(None),
    lambda net: net.forward(outputName="slice"),
    lambda net: net.forward(None, "slice"),
    lambda net: net.forward(None, None),
    lambda net: net.forward([]),
    lambda net: net.forward([BLOB.copy()], outputName="slice"),
    lambda net: net.forward(outputBlobs=None),
    lambda net: net.forward(["slice"], None),
    lambda net: net.forward(outBlobNames=np.array(["slice"])),
    lambda net: net.forwardAndRetrieve(["slice", "relu"]),
]


@pytest.fixture
def sliced_nets():
    text = format_param_layer("Slice", "slice", "slice_point: 2", tops="a b", name="slice")
    text += format_layer("ReLU", bottoms="a", name="relu")
    nets = [
        x.readNetFromCaffe(np.frombuffer((INPUT_HEADER + text).encode(), np.uint8)) for x in (dnn, cv2.dnn)
    ]
    for net in nets:
        net.enableFusion(False)
        net.setInput(BLOB)
    return nets


def test_forward_takes_every_call_style(sliced_nets):
    actual, expected = sliced_nets
    assert actual.getLayerNames() == expected.getLayerNames()
    assert actual.getUnconnectedOutLayersNames() == expected.getUnconnectedOutLayersNames()
    for call in FORWARD_CALLS:
        assert_same_structure(call(actual), call(expected))
    assert actual.getLayer(layerName="relu").type == actual.getLayer(layerId=2).type == "ReLU"


def test_an_in_place_layer_on_a_later_top_is_listed(tmp_path):
    text = format_param_layer("Slice", "slice", "slice_point: 2", tops="a b", name="slice")
    text += format_layer("Scale", bottoms="b", tops="b", name="scale")
    nets = read_with_both(write_caffe(tmp_path, text, {"scale": [sample_normal(4)]}))
    assert_same_structure(*(net.getLayer("scale").blobs for net in nets))
    assert_same_structure(*(net.getLayersShapes(SHAPE) for net in nets))


@pytest.mark.parametrize("index", [0, 1], ids=["besra", "opencv"])
def test_output_arguments_are_filled_if_they_fit(sliced_nets, index):
    module, image = (dnn, cv2.dnn)[index], np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    output, blob, restored = (np.zeros(x, np.float32) for x in [(1, 2, 8, 10), (1, 3, 2, 4), (2, 4, 3)])
    assert sliced_nets[index].forward(["relu"], [output])[0] is output
    assert (output == BLOB[:, :2].clip(0)).all()
    params = module.Image2BlobParams((1, 1, 1, 1), None)
    assert module.blobFromImageWithParams(image, blob, params) is blob
    assert module.imagesFromBlob(blob, [restored])[0] is restored and (restored == image).all()
    assert (module.blobFromImagesWithParams([image], output, params) == blob).all()


@pytest.mark.parametrize("write", WRITERS)
def test_blobs_shapes_and_costs_match_opencv(tmp_path, write):
    actual, expected = nets = read_with_both(write(tmp_path))
    assert actual.getLayerNames() == expected.getLayerNames()
    for index in range(1, len(actual.getLayerNames()) + 1):
        assert actual.getLayer(index).type == expected.getLayer(index).type
        assert_same_structure(*(net.getLayer(index).blobs for net in nets))
        assert_same_structure(*(net.getFLOPS(index, [SHAPE]) for net in nets))
    assert_same_structure(*(net.getLayersShapes(netInputShape=SHAPE) for net in nets))
    assert_same_structure(*(net.getFLOPS(netInputShapes=[SHAPE]) for net in nets))
    assert_same_structure(*(net.getMemoryConsumption(SHAPE) for net in nets))
    assert_same_structure(*(net.getMemoryConsumption(1, netInputShape=SHAPE) for net in nets))


@pytest.mark.parametrize("write", WRITERS)
def test_blobs_transfer_the_weights_of_another_net(tmp_path, write):
    actual, expected = dnn.readNet(*write(tmp_path)), cv2.dnn.readNet(*map(str, write(tmp_path, seed=1)))
    for name in expected.getLayerNames():
        for index, blob in enumerate(expected.getLayer(name).blobs):
            actual.setParam(name, index, blob)
            assert (actual.getParam(layerName=name, numParam=index) == blob).all()
    for net in (actual, expected):
        net.setInput(BLOB)
    assert_close(actual.forward(), expected.forward())


def test_an_edit_applies_after_forward_and_to_one_net_only(tmp_path):
    paths = write_onnx_net(tmp_path)
    edited, other = (dnn.readNet(*paths) for _ in range(2))
    for net in (edited, other):
        net.setInput(BLOB)
    before = edited.forward()
    edited.getParam(2, 3)[:] = 9  # a copy
    edited.setParam(2, 3, edited.getParam(2, 3) + 1)
    assert_close(edited.forward(), before + 1)
    assert_close(other.forward(), before)


def test_blobs_supply_the_weights_that_a_caffemodel_lacks(tmp_path):
    """As in OpenCV's colorization sample, which also omits the convolution's bias."""
    text = CONV + format_layer("Scale", bottoms="conv", name="scale")
    actual, expected = nets = read_with_both(write_caffe(tmp_path, text, {"unused": [BLOB]}))
    actual.setInput(BLOB)
    assert actual.getLayer("conv").blobs == ()
    with pytest.raises(besra.Error, match=r"has no weights .* set getLayer\('conv'\)\.blobs"):
        actual.forward()
    actual.getLayer("scale").blobs = []
    actual.getLayer("conv").blobs = [sample_normal(4, 6, 1, 1)]
    with pytest.raises(besra.Error, match=r"set getLayer\('scale'\)\.blobs"):
        actual.forward()
    for net in nets:
        net.getLayer(net.getLayerId("conv")).blobs = [sample_normal(4, 6, 1, 1)]
        net.getLayer(net.getLayerId("scale")).blobs = [np.full([1, 4], 2.606, np.float32)]
        net.setInput(BLOB)
    assert_close(actual.forward(), expected.forward())


def test_added_layers_match_opencv(tmp_path):
    results = []
    for net in (dnn.Net(), cv2.dnn.Net(), *read_with_both(write_onnx_net(tmp_path))):
        pooling = {"kernel_w": 3, "kernel_h": 2, "stride_w": 3, "stride_h": 2, "pool": "ave"}
        pool_id = net.addLayerToPrev("pool", "Pooling", cv2.CV_32F, pooling)
        net.addLayer("softmax", "Softmax", cv2.CV_32F, {})
        net.connect("pool", "softmax")
        unconnected = net.getUnconnectedOutLayers()
        output_id = net.registerOutput("pooled", pool_id, 0)
        net.setInput(BLOB)
        assert not net.empty()
        ids = pool_id, output_id, unconnected, net.getUnconnectedOutLayers()
        results.append((ids, net.getFLOPS(SHAPE), net.forward(["softmax", "pooled"])))
    assert_same_structure(*results[:2])
    assert_same_structure(*results[2:])


def test_an_added_layer_takes_blobs_and_several_inputs():
    net, weights = dnn.Net(), sample_normal(6, 6, 1, 1)
    net.setInputsNames(["a", "b"])
    net.addLayerToPrev("conv", "Convolution", cv2.CV_32F, {"num_output": 6, "kernel_size": 1})
    net.getLayer("conv").blobs = [weights]
    net.addLayerToPrev("sum", "Eltwise", cv2.CV_32F, {"coeff": [1, -2.0]})
    net.connect("b", "sum.1")
    net.setInput(BLOB, "a")
    net.setInput(BLOB**2, "b")
    assert_close(net.forward(), np.einsum("oi,nihw->nohw", weights.squeeze(), BLOB) - 2 * BLOB**2)


def add_and_run(net, layer_type, params, blobs=()):
    net.getLayer(net.addLayerToPrev("new", layer_type, cv2.CV_32F, params)).blobs = blobs
    net.setInput(BLOB)
    net.forward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.forward("y", "y"), r"forward takes \(outputName\) or .* not \('y', 'y'\)"),
        (lambda net: net.forward(name="y"), "not .name='y'"),
        (lambda net: net.getParam(1, 2), "numParam is 2, but the layer has 2 blobs"),
        (
            lambda net: net.setParam(1, 0, sample_normal(6, 4, 1, 1)),
            r"expected blobs of shapes \[\[4, 6, 1, 1\]",
        ),
        (lambda net: net.setParam(1, 0, None), "blob is None"),
        (
            lambda net: setattr(net.getLayer("y"), "blobs", [BLOB]),
            r"layer 'y': expected blobs of shapes \[\]",
        ),
        (lambda net: setattr(net.getLayer(1), "blobs", BLOB), "must be a list"),
        (lambda net: net.getFLOPS([1, 0, 8, 8]), "positive integers"),
        (lambda net: net.getFLOPS([SHAPE, SHAPE]), "for the 1 inputs"),
        (lambda net: net.getFLOPS(9, SHAPE), "no layer 9"),
        (lambda net: net.getLayersShapes((1, 5, 8, 8)), "take 6 channels"),
        (lambda net: net.addLayer("y", "ReLU", cv2.CV_32F, {}), "already a layer 'y'"),
        (lambda net: net.addLayer("new", "ReLU", cv2.CV_8S, {}), "must be CV_32F"),
        (lambda net: net.connect("y", "y"), "are fixed"),
        (
            lambda net: [net.addLayer("new", "ReLU", cv2.CV_32F, {}), net.setInput(BLOB)],
            "input 0 is not connected",
        ),
        (lambda net: add_and_run(net, "LSTM", {}), "layer 'new': layer type 'LSTM' is unsupported"),
        (lambda net: add_and_run(net, "ReLU", {"slope": 1}), r"\['slope'\] of ReLU are unsupported"),
        (lambda net: add_and_run(net, "Pooling", {"pool": "max }"}), "'pool' cannot be"),
        (lambda net: add_and_run(net, "ReLU", {}, [BLOB]), "takes no blobs"),
        (lambda net: add_and_run(net, "Scale", {}), "expected blobs of shapes"),
    ],
)
def test_errors_name_the_cause(tmp_path, call, message):
    with pytest.raises(besra.Error, match=message):
        call(dnn.readNet(*write_onnx_net(tmp_path)))
