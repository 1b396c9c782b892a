"""The TensorFlow reader against OpenCV 4."""

import json

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import besra
from besra.formats import read_model
from besra.formats.tensorflow.nodes import read_pbtxt
from besra.graph import custom
from besra.graph import operators as ops
from besra.support.files import LoadedFile
from tests.support.reference import compute_reference_outputs, sample_normal
from tests.support.tensorflow_models import INPUT, STRIDED, format_node, write_frozen_graph

FACE = "models/tf-face/opencv_face_detector_uint8.pb", "models/tf-face/opencv_face_detector.pbtxt"
PERSON = (
    "models/tf-ssdlite-person/frozen_inference_graph.pb",
    "models/tf-ssdlite-person/graph.generated.pbtxt",
)


def load_image(shared, name, size=300, mean=(0, 0, 0), rgb=False):
    """Return an NHWC batch of one image."""
    image = cv2.imread(str(shared / "images/photos" / name))
    return cv2.dnn.blobFromImage(image, 1, (size, size), mean, rgb).transpose(0, 2, 3, 1)


def run_opencv(paths, x, *names):
    net = cv2.dnn.readNetFromTensorflow(*map(str, paths))
    net.enableWinograd(False)
    net.setInput(np.ascontiguousarray(x.transpose(0, 3, 1, 2)))
    return net.forward(names or net.getUnconnectedOutLayersNames())


def sort_by_score(rows):
    rows = rows.reshape(-1, 7)
    return rows[np.argsort(-rows[:, 2], kind="stable")]


@pytest.mark.parametrize(
    ("files", "image_name", "options"),
    [
        (FACE, "faces_2.jpg", {"mean": (104, 177, 123)}),
        (FACE, "faces_2.jpg", {"size": 233}),
        (PERSON, "person.jpg", {"rgb": True}),
    ],
)
def test_real_models_with_their_pbtxt(shared, files, image_name, options):
    paths, x = [shared / name for name in files], load_image(shared, image_name, **options)
    (actual,), (expected,) = besra.load(*paths, threads=1).run(x).values(), run_opencv(paths, x)
    assert actual.shape == expected.shape and actual[0, 0, 0, 2] > 0.5
    # Low scores differ by less than the rounding error, so their order may differ.
    assert_allclose(sort_by_score(actual)[:, 2], sort_by_score(expected)[:, 2], atol=1e-5)
    assert_allclose(sort_by_score(actual)[:10], sort_by_score(expected)[:10], atol=1e-5)


def make_random_weights(pbtxt):
    """A pbtxt has no channel counts, so use 12 channels in every layer except the predictors."""
    nodes, widths, constants = read_pbtxt(LoadedFile.read(pbtxt)), {}, {}
    rng = np.random.default_rng(0)
    for x in nodes.values():
        width = widths[x.name] = widths.get(x.inputs[0].node) if x.inputs else 3
        for name in [source.node for source in x.inputs if source.node not in nodes]:
            if x.op == "Conv2D":
                anchors, size = 3 if "Predictor_0" in name else 6, 3 if width == 3 else 1
                widths[x.name] = anchors * (4 if "Encoding" in name else 91) if "Predictor" in name else 12
                value = rng.normal(0, 1.2 / size / width**0.5, (size, size, width, widths[x.name]))
            elif x.op == "DepthwiseConv2dNative":
                value = rng.normal(0, 0.4, (3, 3, width, 1))
            elif x.op == "Mean":
                value = [1, 2]
            elif name.endswith(("/x", "/y")):
                value = 3.0 if "add" in name else 1 / 6
            else:
                value = (
                    rng.uniform(0.7, 1.3, width)
                    if name.endswith(("gamma", "variance"))
                    else rng.normal(0, 0.2, width)
                )
            constants[name] = value
    return constants


@pytest.mark.parametrize(
    "name", ["ssd_mobilenet_v2_coco_2018_03_29", "ssd_mobilenet_v3_large_coco_2020_01_14"]
)
def test_architectures_with_random_weights(shared, tmp_path, name):
    """The last feature map is 2x2, since OpenCV's depthwise convolution is wrong for a 1x1 input."""
    pbtxt = shared / f"architectures/tensorflow/{name}.pbtxt"
    paths, x = (
        (write_frozen_graph(tmp_path, **make_random_weights(pbtxt)), pbtxt),
        sample_normal(1, 520, 520, 3),
    )
    names = [
        "BoxEncodingPredictor/concat",
        "ClassPredictor/concat/sigmoid",
        "PriorBox/concat",
        "detection_out",
    ]
    *actual, rows = besra.load(*paths, threads=1).run(x, names).values()
    *expected, expected_rows = run_opencv(paths, x, *names)
    for y, expected_y in zip(actual, expected, strict=True):
        assert_allclose(y.ravel(), expected_y.ravel(), atol=1e-4)
    assert_allclose(sort_by_score(rows)[:, 2], sort_by_score(expected_rows)[:, 2], atol=1e-5)


def test_frozen_graph_alone_equals_opencv_with_pbtxt(shared):
    paths, x = [shared / name for name in FACE], load_image(shared, "faces_2.jpg", mean=(104, 177, 123))
    actual = besra.load(paths[0], threads=1).run(x)
    assert list(actual) == ["mbox_loc", "mbox_conf_flatten"]
    for y, expected in zip(actual.values(), run_opencv(paths, x, *actual), strict=True):
        assert_allclose(y, expected, atol=1e-4)


def test_object_detection_graph_needs_no_pbtxt(shared):
    """The pbtxt yields only the first detection. The others, which need clipping, are TensorFlow 2.22's."""
    paths, x = [shared / name for name in PERSON], load_image(shared, "person.jpg", rgb=True)
    actual = besra.load(paths[0], threads=1).run(np.uint8(x))
    boxes, scores = actual["detection_boxes"][0], actual["detection_scores"][0]
    best = sort_by_score(*run_opencv(paths, x))[0]
    assert_allclose([*boxes[0], scores[0]], best[[4, 3, 6, 5, 2]], atol=1e-5)
    assert_allclose(
        boxes[[2, 99]], [[0.0, 0.069, 0.0337, 0.1935], [0.5673, 0.0617, 0.9865, 0.3721]], atol=1e-4
    )
    assert_allclose(scores[[2, 99]], [0.002675, 0.0002706], atol=1e-6)
    assert_array_equal(actual["detection_classes"], np.ones((1, 100)))
    assert actual["num_detections"].tolist() == [100]


def test_object_detection_graph_accepts_any_batch_size(shared):
    network = besra.load(shared / PERSON[0], threads=1)
    images = [np.uint8(load_image(shared, name, 200, rgb=True)) for name in ("dog.jpg", "person.jpg")]
    batched, per_image = network.run(np.concatenate(images)), [network.run(x) for x in images]
    assert batched["detection_scores"][1, 0] > 0.9
    for name, y in batched.items():
        assert_allclose(y, np.concatenate([result[name] for result in per_image]), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2])
def test_object_detection_graph_has_recipe(shared, count):
    graph = read_model(*(shared / name for name in PERSON[:count]))
    recipe = besra.Recipe(**json.loads(graph.metadata["recipe"]))
    assert recipe == besra.Recipe(
        size=300, fit="stretch", interpolation="linear-asymmetric", color="rgb", mean=0, scale=1
    )
    assert sum(isinstance(layer.op, ops.DetectionOutput) for layer in graph.get_required_layers()) == 1
    assert all(
        len(layer.inputs) == 3
        for layer in graph.get_required_layers()
        if layer.name.endswith("Predictor/Conv2D")
    )


@pytest.mark.parametrize(
    ("text", "constants"),
    [
        (format_node("y", "DepthwiseConv2dNative", "x", "w", **STRIDED), {"w": sample_normal(3, 2, 4, 2)}),
        (
            format_node(
                "y",
                "Conv2D",
                "x",
                "w",
                strides=[1] * 4,
                padding="EXPLICIT",
                explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
            ),
            {"w": sample_normal(3, 3, 4, 5)},
        ),
        (
            format_node("y", "Conv2DBackpropInput", "size", "w", "x", strides=[1, 2, 2, 1], padding="SAME"),
            {"w": sample_normal(3, 3, 5, 4), "size": [1, 16, 14, 5]},
        ),
        (format_node("y", "AvgPool", "x", ksize=[1, 3, 3, 1], **STRIDED), {}),
        (format_node("y", "ResizeBilinear", "x", "size", align_corners=True), {"size": [11, 9]}),
    ],
)
def test_conv_pool_and_resize_equal_opencv(tmp_path, text, constants):
    path, x = write_frozen_graph(tmp_path, INPUT + text, **constants), sample_normal(1, 8, 7, 4, seed=1)
    (expected,) = run_opencv([path], x)
    assert_allclose(
        compute_reference_outputs(read_model(path), {"x": x})["y"], expected.transpose(0, 2, 3, 1), atol=1e-5
    )


def test_dilated_conv_equals_zero_stuffed_kernel(tmp_path):
    """OpenCV ignores the dilations attribute, so it gets the equivalent dense kernel."""
    x, weights, dilated = sample_normal(1, 8, 7, 4, seed=1), sample_normal(3, 3, 4, 5), np.zeros((5, 3, 4, 5))
    dilated[::2] = weights
    text = format_node("y", "Conv2D", "x", "w", strides=[1] * 4, padding="SAME", dilations=[1, 2, 1, 1])
    actual = compute_reference_outputs(
        read_model(write_frozen_graph(tmp_path, INPUT + text, w=weights)), {"x": x}
    )["y"]
    text = format_node("y", "Conv2D", "x", "w", strides=[1] * 4, padding="SAME")
    (expected,) = run_opencv([write_frozen_graph(tmp_path, INPUT + text, w=dilated)], x)
    assert_allclose(actual, expected.transpose(0, 2, 3, 1), atol=1e-5)


def test_node_with_several_outputs(tmp_path):
    text = (
        format_node("r", "Relu", "x")
        + format_node("both", "IdentityN", "r", "x")
        + format_node("y", "Sub", "both", "both:1")
    )
    x = sample_normal(2, 3)
    assert_array_equal(
        compute_reference_outputs(read_model(write_frozen_graph(tmp_path, INPUT + text)), {"x": x})["y"],
        (-x).clip(0),
    )


def test_custom_layers_receive_nchw(tmp_path):
    class Scale:
        def __init__(self, params, blobs):
            self.factors = params["gain"] * blobs[0][:, None, None]

        def output_shapes(self, shapes):
            return shapes

        def forward(self, inputs):
            return [inputs[0] * self.factors]

    x, factors = sample_normal(1, 2, 3, 4), sample_normal(4, seed=1)
    (pbtxt := tmp_path / "model.pbtxt").write_text(INPUT + format_node("y", "Scale", "x", "factors", gain=2))
    with custom.use_registry({"Scale": Scale}):
        graph = read_model(write_frozen_graph(tmp_path, factors=factors), pbtxt)
    assert_allclose(besra.load(graph, threads=1).run(x)["y"], x * 2 * factors)


def test_pbtxt_with_bom_comment_and_crlf(shared, tmp_path):
    text = "\ufeff# faces\n\n" + (shared / FACE[1]).read_text()
    (path := tmp_path / "FACE.PBTXT").write_text(text, "utf-8", newline="\r\n")
    assert str(read_model(path, shared / FACE[0])) == str(read_model(*(shared / name for name in FACE)))


def test_one_error_lists_all_unsupported_features(tmp_path):
    text = (
        INPUT
        + format_node("a", "Erfc", "x")
        + format_node("b", "Relu", "a", slope=2)
        + format_node("c", "VariableV2")
    )
    with pytest.raises(
        besra.Error, match=r"(?s)model.pb.*Erfc in 'a'.*slope of Relu in 'b'.*VariableV2.*Freeze"
    ):
        read_model(write_frozen_graph(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_node("y", "BiasAdd", "x", "x", data_format="NCDHW"), "BiasAdd 'y': data_format NCDHW"),
        (
            format_node("c", "Conv2D", "x", "x") + format_node("y", "BiasAdd", "c", "x", data_format=3),
            "BiasAdd 'y': attribute data_format",
        ),
        (format_node("y", "MirrorPad", "x", "x", mode="WRAP"), "mode.*WRAP"),
        (format_node("y", "Relu", "x", "x"), "Relu 'y': the 2 inputs"),
        (format_node("y", "Relu", "x:1"), "no earlier node produces"),
        (
            format_node("a", "Relu", "b") + format_node("b", "Add", "a", "x") + format_node("c", "Relu", "b"),
            "no earlier node produces",
        ),
    ],
)
def test_invalid_nodes_are_rejected(tmp_path, text, message):
    with pytest.raises(besra.Error, match=message):
        read_model(write_frozen_graph(tmp_path, INPUT + text))


def test_graph_with_json_prefix_is_not_detected_as_hog(tmp_path):
    """The byte length of the first node equals the ASCII code of "{"."""
    name = "x" * 108
    path = write_frozen_graph(tmp_path, format_node(name, "Placeholder") + format_node("y", "Relu", name))
    assert path.read_bytes().startswith(b"\n{")
    assert list(read_model(path).inputs) == [name]


def test_mismatched_or_truncated_files_are_rejected(shared, tmp_path):
    with pytest.raises(besra.Error, match="the pbtxt belongs to another"):
        read_model(shared / FACE[0], shared / PERSON[1])
    (path := tmp_path / "truncated.pb").write_bytes((shared / FACE[0]).read_bytes()[:100_000])
    with pytest.raises(besra.Error, match=r"truncated\.pb: the file is truncated"):
        read_model(path, shared / FACE[1])
