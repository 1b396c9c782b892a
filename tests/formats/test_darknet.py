"""The Darknet reader, against OpenCV 4 and, where that lacks a layer, against Darknet's formulas."""

import json
import re
import struct
from functools import partial

import cv2
import numpy as np
import pytest

import besra
from besra.errors import Error
from besra.formats import read_model
from besra.formats.darknet.layers import ACTIVATIONS
from besra.graph.operators.darknet import Region
from besra.support.files import LoadedFile
from tests.support.darknet_models import (
    CONV,
    NET,
    OPENCV_CASES,
    YOLO,
    write_cfg,
    write_random_weights,
    write_weights,
)
from tests.support.reference import assert_close, sample_normal

MODELS = {
    "yolo-fastest": "models/darknet-yolo-fastest/yolo-fastest-1.1",
    "yolov3-tiny": "models/darknet-yolov3-tiny/yolov3-tiny",
}
ARCHITECTURES = ["yolov2-tiny-voc", "yolov2", "yolov3", "yolov4-tiny", "yolov4", "yolov4x-mish"]


def get_model_paths(shared, name):
    return [shared / f"{MODELS[name]}.{suffix}" for suffix in ("cfg", "weights")]


@pytest.fixture
def write_files(tmp_path):
    return lambda text: write_random_weights(write_cfg(tmp_path, text), tmp_path)


def run_opencv(cfg, weights, x):
    """Run OpenCV with thresh=0, so that no score is zeroed. In [region], its NMS still zeroes some."""
    text = re.sub(r"(?m)^thresh.*", "", cfg.read_text())
    text = re.sub(r"\[(yolo|region)\]", r"\g<0>\nthresh=0", text)
    net = cv2.dnn.readNetFromDarknet(np.frombuffer(text.encode(), np.uint8), np.fromfile(weights, np.uint8))
    net.enableWinograd(False)
    net.setInput(cv2.Mat(x, wrap_channels=False))
    names = net.getUnconnectedOutLayersNames()
    return dict(zip(names, net.forward(names), strict=True))


def assert_equals_opencv(actual, paths, x):
    expected = run_opencv(*paths, x)
    assert list(actual) == list(expected)
    for name, rows in actual.items():
        if name == "detection_out":
            assert np.count_nonzero(expected[name][..., 5:]) > rows[..., 5:].size / 10
            rows = np.where(expected[name] == 0, 0, rows)
        # Compare column groups separately, so that large box sizes cannot mask an error in small scores.
        for columns in np.s_[:2, 2:4, 4:5, 5:] if re.match("yolo|detection", name) else [np.s_[:]]:
            assert_close(rows[..., columns], expected[name][..., columns])


# Complete models


@pytest.mark.parametrize(("size", "batch"), [(None, 1), ((96, 160), 2)], ids=["declared", "resized batch"])
@pytest.mark.parametrize("name", MODELS)
def test_trained_models_equal_opencv(shared, name, size, batch):
    net = besra.load(*get_model_paths(shared, name), threads=1)
    images = [cv2.imread(str(shared / f"images/photos/{stem}.jpg")) for stem in ("dog", "person")[:batch]]
    x = cv2.dnn.blobFromImages(images, 1 / 255, size or net.inputs["data"].shape[:1:-1], swapRB=True)
    assert_equals_opencv(net.run(x), get_model_paths(shared, name), x)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow("yolov3", "yolov4x", "yolov4]", "[yolov2]")
def test_architectures_with_random_weights_equal_opencv(shared, tmp_path, name):
    paths = write_random_weights(shared / f"architectures/darknet/{name}.cfg", tmp_path)
    x = sample_normal(1, 3, 64, 96)
    assert_equals_opencv(besra.load(*paths, threads=1).run(x), paths, x)
    paths[1].unlink()  # up to 400 MB


def test_layer_names_match_opencv_without_weights(shared):
    for cfg in [*shared.glob("architectures/darknet/*.cfg"), *shared.glob("models/*/*.cfg")]:
        names = [layer.name for layer in read_model(cfg).layers if layer.slots]
        assert names == list(cv2.dnn.readNetFromDarknet(str(cfg)).getLayerNames())


def test_cfg_without_weights_loads_but_does_not_run(shared):
    net = besra.load(get_model_paths(shared, "yolov3-tiny")[0])
    assert net.outputs == ["yolo_16", "yolo_23"]
    with pytest.raises(Error, match=r"yolov3-tiny.cfg: .*'conv_0'.*pass the .weights file too"):
        net.run(sample_normal(1, 3, 32, 32))


def test_recipe_and_heads_are_read_from_cfg(shared):
    graph = read_model(shared / "architectures/darknet/yolov4x-mish.cfg")
    recipe = besra.Recipe(**json.loads(graph.metadata["recipe"]))
    nms = {"nms_metric": "diou", "diou_exponent": 0.6}
    assert recipe == besra.Recipe(
        size=640, fit="letterbox", fill=128, color="rgb", mean=0, scale=1 / 255, **nms
    )
    anchors = (12, 16), (19, 36), (40, 28)
    first, *_ = graph.outputs.values()
    assert first.op == Region(classes=80, anchors=anchors, scale_x_y=2, new_coords=True)
    assert (
        json.loads(read_model(*get_model_paths(shared, "yolo-fastest")).metadata["recipe"])["fit"]
        == "stretch"
    )


# Single layers


@pytest.mark.parametrize("case", OPENCV_CASES)
def test_layers_equal_opencv(write_files, run_model, case):
    batch = 1 if "scale_channels" in OPENCV_CASES[case] else 2  # there, OpenCV fails on a batch
    paths, x = write_files(NET + OPENCV_CASES[case]), sample_normal(batch, 4, 8, 10)
    assert_equals_opencv(run_model(paths, {"data": x}), paths, x)


def compute_softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def normalize_channels(x):
    return x / (x.sum(1, keepdims=True) + 1e-4)


FORMULAS = {
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "loggy": lambda x: 2 / (1 + np.exp(-x)) - 1,
    "relu": lambda x: x * (x > 0),
    "relu6": lambda x: x.clip(0, 6),
    "leaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "revleaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "relie": lambda x: np.where(x > 0, x, 0.01 * x),
    "ramp": lambda x: x * (x > 0) + 0.1 * x,
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "selu": lambda x: 1.0507 * np.where(x < 0, 1.6732 * np.expm1(x), x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(0.797885 * x + 0.035677 * x**3)),
    "tanh": np.tanh,
    "hardtan": lambda x: x.clip(-1, 1),
    "lhtan": lambda x: np.select([x < 0, x > 1], [0.001 * x, 0.001 * (x - 1) + 1], x),
    "plse": lambda x: np.select([x < -4, x > 4], [0.01 * (x + 4), 0.01 * (x - 4) + 1], x / 8 + 0.5),
    "stair": lambda x: x // 2 + (x // 1 % 2) * (x % 1),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard_mish": lambda x: np.select([x > 0, x > -2], [x, x * x / 2 + x]),
    "normalize_channels": lambda x: normalize_channels(x.clip(0)),
    "normalize_channels_softmax": lambda x: normalize_channels(np.exp(x)),
    "normalize_channels_softmax_maxval": lambda x: normalize_channels(np.exp(x - x.max(1, keepdims=True))),
}
FORMULA_CASES = {f"[shortcut] from=0 beta=0 activation={name}": FORMULAS[name] for name in ACTIVATIONS} | {
    "[upsample] scale=3": lambda x: 3 * x.repeat(2, 2).repeat(2, 3),
    "[shortcut] from=0,0": lambda x: 3 * x,
    "[maxpool] size=1 stride=2 [shortcut] from=0": lambda x: 2 * x[..., ::2, ::2],
    "[maxpool] size=1 stride_x=2": lambda x: x[..., ::2],
    "[local_avgpool] stride=2": lambda x: x.reshape(2, 4, 4, 2, 5, 2).mean((3, 5)),
    "[reorg3d] stride=2": lambda x: np.hstack([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)]),
    "[route] layers=0 groups=4 [scale_channels] from=0 scale_wh=1": lambda x: x * x[:, :1],
    "[softmax] temperature=2": lambda x: compute_softmax(x / 2, (1, 2, 3)),
    "[softmax] spatial=1": lambda x: compute_softmax(x, 1),
}


@pytest.mark.parametrize("text", FORMULA_CASES)
def test_layers_equal_their_formulas(tmp_path, text):
    x = 4 * sample_normal(2, 4, 8, 10)
    (y,) = besra.load(write_cfg(tmp_path, f"{NET} [dropout] {text}"), threads=1).run(x).values()
    assert_close(y, FORMULA_CASES[text](x))


def test_dilation_scales_padding(tmp_path):
    cfg = write_cfg(tmp_path, f"{NET} [conv] filters=4 groups=4 size=3 pad=1 dilation=2 activation=linear")
    corner, x = np.tile(np.eye(9)[0], 4), sample_normal(1, 4, 8, 10)
    y = besra.load(cfg, write_weights(tmp_path, np.ones(4), corner)).run(x)["conv_0"]
    assert_close(y, 1 + np.pad(x, [(0, 0), (0, 0), (2, 0), (2, 0)])[..., :8, :10])


@pytest.mark.parametrize("version", [(0, 1), (1001, 0)], ids=["short header", "transposed"])
def test_connected_layer_stores_statistics_after_weights(tmp_path, version):
    text = "[connected] output=3 batch_normalize=1 activation=linear [upsample] stride=1"
    matrix, x, (bias, scale, mean, variance) = (
        sample_normal(3, 320),
        sample_normal(2, 4, 8, 10),
        abs(sample_normal(4, 3)),
    )
    arrays = bias, matrix.T if version[0] else matrix, scale, mean, variance
    weights = write_weights(tmp_path, *arrays, header=struct.pack("<4i", *version, 0, 0))
    y = besra.load(write_cfg(tmp_path, NET + text), weights).run(x)["upsample_1"]
    assert_close(y[..., 0, 0], (x.reshape(2, -1) @ matrix.T - mean) / np.sqrt(variance + 1e-6) * scale + bias)


# File encodings and invalid files

CFG_VARIANTS = {
    "a comment like a prototxt": lambda text: "# Converted from: layer { type: Convolution }\n" + text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": partial(re.sub, "\n", "\r\n"),
    "CR": partial(re.sub, "\n", "\r"),
    "comments": partial(re.sub, "\n", " # a=1 [note]\n; b\n\n"),
    "spaces": partial(re.sub, "[=,]", " \t\\g<0> "),
    "upper case": str.upper,
    "trailing comma": partial(re.sub, "5,6", "5,6,"),
    "repeated key": partial(re.sub, "classes=2", "classes=2\nclasses=80"),
}


@pytest.mark.parametrize("variant", CFG_VARIANTS)
def test_cfg_encodings_and_syntax_variants(write_files, tmp_path, variant):
    cfg, weights = write_files(NET + YOLO + "mask=0,1")
    edited = LoadedFile(tmp_path / "NET.CFG", CFG_VARIANTS[variant](cfg.read_text()).encode())
    expected, graph = read_model(cfg, weights), read_model(weights, edited)
    assert (str(graph), graph.inputs, graph.metadata) == (str(expected), expected.inputs, expected.metadata)


def get_read_error(*paths):
    with pytest.raises(Error) as caught:
        read_model(*paths)
    return str(caught.value)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:10], "truncated inside its header"),
        (
            lambda data: data[:1000],
            r"1,000 bytes, .*1.1.cfg needs 1,384,268: the data ends in layer 'conv_0'",
        ),
        (lambda data: data[:-1], r"ends in layer 'conv_129' \(line \d+\); download it again"),
        (lambda data: data + bytes(4), "data remains after layer 'conv_129'.*use the cfg that"),
        (lambda data: data[:20] + data[60:] + bytes(40), "does not match .*layer 'conv_0'.* negative"),
        (lambda data: b"person\nbicycle\ncar\n", "the header is not Darknet's"),
    ],
)
def test_invalid_weights_are_rejected_at_load(shared, tmp_path, corrupt, message):
    cfg, weights = get_model_paths(shared, "yolo-fastest")
    changed = LoadedFile(tmp_path / "changed.weights", corrupt(weights.read_bytes()))
    assert re.match(f".*changed.weights: .*{message}", get_read_error(cfg, changed))


def test_one_error_lists_all_unsupported_features(tmp_path):
    text = NET + "[lstm] " * 4 + "[conv] xnor=1 binary=0 activation=odd [region] tree=9k.tree"
    assert get_read_error(write_cfg(tmp_path, text)).splitlines()[1:-1] == [
        "  [lstm], from line 5, 6, 7 and 1 more",
        "  activation=odd, from line 9",
        "  xnor=1 in [convolutional], from line 9",
        "  tree=9k.tree in [region], from line 13",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NET, "the file has no layers"),
        (CONV, r"the first section must be \[net\]"),
        (NET + "[convol", "line 5: .*truncated"),
        ("[net] width=0 [dropout]", r"\[net\] at line 1: width must be an integer >= 1, got '0'"),
        (
            NET + "[conv] filters=many",
            r"\[convolutional\] at line 5: filters must be comma-separated numbers",
        ),
        (NET + "[conv] filters=6 groups=3", "groups=3 must divide both"),
        (NET + CONV + "[route]", "add a line `layers=`"),
        (NET + CONV + "[route] layers=-2", "names layer -2, but only 1 precede this one"),
        (NET + CONV + "[route] layers=0 groups=2 group_id=2", "group_id must be less than"),
        (NET + YOLO + "mask=0,1,2", "must have filters=21, got 14"),
        (NET + YOLO + "mask=0,1 [route] layers=-1", "is a detection head"),
        (NET + YOLO + "mask=0,1 " + CONV, r"only \[route\] can follow"),
        (NET + YOLO + "mask=0,3", "must be indices below 3"),
    ],
)
def test_invalid_cfg_is_rejected_at_load(tmp_path, text, message):
    assert re.match(f".*net.cfg: .*{message}", get_read_error(write_cfg(tmp_path, text)))


def test_tiny_negative_variance_is_accepted(shared, tmp_path):
    cfg, weights = get_model_paths(shared, "yolo-fastest")
    values = np.fromfile(weights, np.float32)
    values[5 + 3 * 8] = -7e-44  # after the header and the first layer's 8 biases, scales and means
    values.tofile(changed := tmp_path / "changed.weights")
    opencv_net, x = cv2.dnn.readNet(str(changed), str(cfg)), sample_normal(1, 3, 32, 32)
    opencv_net.setInput(x)
    assert_close(besra.load(cfg, changed).run(x, "leaky_1")["leaky_1"], opencv_net.forward("leaky_1"))
