"""cv.dnn.Net and DetectionModel, compared with OpenCV 4's."""

import re
import warnings

import cv2
import numpy as np
import pytest

import besra
from besra import cv
from besra.cv import dnn
from besra.cv.dnn.backends import select_device
from tests.support.caffe_models import format_layer
from tests.support.reference import assert_close, sample_normal

MODELS = {
    "caffe": ("caffe-ultraface/RFB-320.prototxt", "caffe-ultraface/RFB-320.caffemodel"),
    "darknet": ("darknet-yolo-fastest/yolo-fastest-1.1.cfg", "darknet-yolo-fastest/yolo-fastest-1.1.weights"),
    "onnx": ("onnx-yunet/face_detection_yunet_2023mar.onnx",),
    "tensorflow": ("tf-face/opencv_face_detector_uint8.pb", "tf-face/opencv_face_detector.pbtxt"),
    "tflite": ("tflite-blazeface/face_detection_short_range.tflite",),
}
TWO_INPUTS = (
    'input: "a" input: "b" '
    + format_layer("Eltwise", bottoms="a b", tops="sum", name="add")
    + format_layer("ReLU", bottoms="sum", tops="sum", name="relu")
).encode()


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(cv.settings, "threads", 1)


def get_model_paths(shared, name):
    return [shared / "models" / path for path in MODELS[name]]


def read_image(shared, name):
    return cv2.imread(str(shared / "images/photos" / name))


def read_with_both(reader, *buffers):
    return [
        getattr(module, reader)(*(np.frombuffer(x, np.uint8) for x in buffers)) for module in (dnn, cv2.dnn)
    ]


@pytest.mark.parametrize(
    ("name", "scale", "size", "inner_layer"),
    [
        ("caffe", 1 / 255, (320, 240), "250"),
        ("darknet", 1 / 255, (320, 320), "leaky_1"),
        ("onnx", 1, (160, 96), "onnx_node!Relu_1"),
        ("tensorflow", 1, (300, 300), "conv1_h/Conv2D"),
        ("tflite", 1 / 255, (128, 128), "activation"),
    ],
)
def test_net_matches_opencv(shared, name, scale, size, inner_layer):
    besra_net, cv2_net = (module.readNet(*get_model_paths(shared, name)[::-1]) for module in (dnn, cv2.dnn))
    cv2_net.enableFusion(False)  # fusion overwrites intermediate outputs
    outputs, names = besra_net.getUnconnectedOutLayersNames(), besra_net.getLayerNames()
    assert outputs == cv2_net.getUnconnectedOutLayersNames()
    assert names[-1] == cv2_net.getLayerNames()[-1]
    if not name.startswith("t"):  # for TensorFlow and TFLite, OpenCV inserts additional layers
        assert names == cv2_net.getLayerNames()
    ids = besra_net.getUnconnectedOutLayers()
    assert ids.dtype == np.int32 and tuple(names[i - 1] for i in ids) == outputs
    assert besra_net.getLayer(ids[0]).name == outputs[0] and besra_net.getLayerId("absent") == -1
    assert besra_net.getLayer(inner_layer).type == cv2_net.getLayer(inner_layer).type

    for net in (besra_net, cv2_net):
        net.setInput(dnn.blobFromImage(read_image(shared, "faces_2.jpg"), scale, size))
    actual, expected = (net.forward([*outputs, inner_layer]) for net in (besra_net, cv2_net))
    assert isinstance(actual, tuple)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    ticks, layer_ticks = besra_net.getPerfProfile()
    assert layer_ticks.shape == (len(names),) and layer_ticks.sum() == pytest.approx(ticks) and ticks > 0


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("caffe", "Caffe"),
        ("darknet", "Darknet"),
        ("onnx", "ONNX"),
        ("tensorflow", "Tensorflow"),
        ("tflite", "TFLite"),
    ],
)
def test_every_reader_takes_paths_and_buffers(shared, name, reader):
    paths, read = get_model_paths(shared, name), getattr(dnn, f"readNetFrom{reader}")
    buffers = [np.fromfile(path, np.uint8) for path in paths]
    weights_first = sorted(map(bytes, buffers), key=len, reverse=True)
    nets = read(*map(str, paths)), read(*buffers), dnn.readNet(name, *weights_first)
    assert len({net.getLayerNames() for net in nets}) == 1 and not nets[0].empty()


def test_inputs_are_named_normalized_once_and_copied():
    results = []
    for net in read_with_both("readNetFromCaffe", TWO_INPUTS):
        a, b = sample_normal(1, 3, 6, 7), (sample_normal(1, 3, 6, 7, seed=1) > 0).astype(np.uint8)
        net.setInputsNames(["left", "right"])
        net.setInput(a, scalefactor=2.0, mean=(1, 2, 3))
        net.setInput(b, "right", 0.5, 4)
        before_relu = net.forward("add")
        if isinstance(net, dnn.Net):  # OpenCV would apply the mean and scale again
            assert (net.forward() == before_relu.clip(0)).all()
        net.setInput(a, "left")
        net.setInput(b, "right")
        a[:] = 0
        results.append([before_relu, net.forward()])
        assert net.getLayer(0).outputNameToIndex("right") == 1
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def test_a_model_takes_its_size_from_the_net():
    net = dnn.readNetFromCaffe(b'input: "x"' + format_layer("ReLU").encode())
    image = np.ones((9, 9, 3), np.uint8)
    with pytest.raises(besra.Error, match="call setInputSize"):
        dnn.Model(net).predict(image)
    net.setInputShape("x", (1, 3, 4, 6))
    assert dnn.Model(net).predict(image)[0].shape == (1, 3, 4, 6)
    with pytest.raises(besra.Error, match="ends in ReLU"):
        dnn.DetectionModel(net).detect(image)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.forward(), "call setInput"),
        (lambda net: net.setInput(None), "blob is None"),
        (lambda net: net.setInput(sample_normal(1, 3, 4, 5), "c"), "no input 'c'"),
        (lambda net: [net.setInput(sample_normal(1, 3, 4, 5)), net.forward()], r"no data .* \['b'\]"),
        (lambda net: [net.setInput(sample_normal(1, 3, 4, 5)), net.forward("rel")], "did you mean"),
        (lambda net: net.getLayer(3), "no layer 3"),
        (lambda _: dnn.Net().setInput(sample_normal(1)), "is empty"),
        (lambda _: dnn.readNet(""), "model is missing"),
        (lambda _: dnn.readNetFromONNX(3), "path or its bytes"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(besra.Error, match=message):
        call(dnn.readNetFromCaffe(TWO_INPUTS))


def test_none_selects_the_default():
    boxes, scores = [[0, 0, 9, 9], [1, 0, 9, 9], [20, 20, 5, 5]], [0.9, 0.8, 0.7]
    actual, expected = (x.NMSBoxes(boxes, scores, 0.1, 0.5, None, top_k=None) for x in (dnn, cv2.dnn))
    assert actual.tolist() == expected.tolist() == [0, 2]


def test_a_missing_back_end_warns_once():
    select_device.cache_clear()
    net = dnn.readNetFromCaffe(b'input: "x"' + format_layer("ReLU").encode())
    net.setPreferableBackend(dnn.DNN_BACKEND_CUDA)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA)
    net.setInput(x := sample_normal(1, 1, 2, 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (net.forward() == x.clip(0)).all() and net.forward().any()
    assert [(str(warning.message), warning.filename) for warning in caught] == [
        ("DNN_BACKEND_CUDA with DNN_TARGET_CUDA is not available; besra uses the CPU", __file__)
    ]
    assert dnn.getAvailableTargets(dnn.DNN_BACKEND_CUDA) == ()


def test_darknet_lists_layers_without_weights_and_rejects_truncated_weights(shared):
    cfg, weights = get_model_paths(shared, "darknet")
    assert dnn.readNetFromDarknet(cfg).getLayerNames() == cv2.dnn.readNetFromDarknet(cfg).getLayerNames()
    with pytest.raises(besra.Error, match=r"buffer\.weights"):
        dnn.readNetFromDarknet(cfg, weights.read_bytes()[:-400])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("section", ["[region]\nsoftmax=1\ncoords=4", "[yolo]\nmask=0,1\nthresh=0.3"])
def test_a_region_zeroes_scores_as_opencv_does(section, batch):
    cfg = "[net]\nwidth=6\nheight=6\nchannels=3\n[convolutional]\nfilters=16\nsize=1\nactivation=linear\n"
    cfg += f"{section}\nclasses=3\nnum=2\nanchors=3,3,4,2\n"
    weights = np.int32([0, 1, 0, 0]).tobytes() + (sample_normal(64) / 2).tobytes()
    nets = read_with_both("readNetFromDarknet", cfg.encode(), weights)
    for net in nets:
        net.setInput(sample_normal(batch, 3, 6, 6, seed=2))
    actual, expected = (net.forward() for net in nets)
    assert 0 < (expected[..., 5:] == 0).mean() < 1
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "params", "image", "iou", "is_agnostic"),
    [
        ("darknet", (1 / 255, (320, 320), 0, True), "dog.jpg", 0.0, False),
        ("darknet", (1 / 255, (320, 320), 0, True), "dog.jpg", 0.1, False),
        ("darknet", (1 / 255, (320, 320), 0, True, True), "dog.jpg", 0.1, True),
        ("tensorflow", (1, (300, 300), (104, 177, 123)), "faces_2.jpg", 0.0, False),
    ],
)
def test_detection_model_matches_opencv(shared, name, params, image, iou, is_agnostic):
    models = [
        module.DetectionModel(module.readNet(*get_model_paths(shared, name))) for module in (dnn, cv2.dnn)
    ]
    for model in models:
        model.setNmsAcrossClasses(is_agnostic).setInputParams(*params)
        assert model.detect(read_image(shared, image), 1.5) == ((), (), ())
    actual, expected = (model.detect(read_image(shared, image), 0.25, iou) for model in models)
    # Coordinates are truncated, so a rounding difference can shift one by a pixel.
    for actual_values, expected_values, tolerance in zip(actual, expected, (0, 1e-4, 1), strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=0, atol=tolerance, strict=True)


def test_detections_are_padded_to_keep_top_k_unless_unlimited(shared):
    prototxt, weights = (
        next((shared / "models/caffe-libfacedetection").glob(f"*.{x}")) for x in ("prototxt", "caffemodel")
    )
    unlimited = re.sub(rb"keep_top_k: *\d+", b"keep_top_k: -1", prototxt.read_bytes())
    nets = dnn.readNet(prototxt, weights), cv2.dnn.readNet(prototxt, weights), dnn.readNet(unlimited, weights)
    for net in nets:
        net.setInput(
            dnn.blobFromImages([read_image(shared, "faces_2.jpg")] * 2, 1, (320, 240), (104, 117, 123))
        )
    actual, expected, unlimited_output = (net.forward() for net in nets)
    assert_close(actual, expected)
    assert (
        unlimited_output[..., 2].all() and unlimited_output.shape[2] >= np.count_nonzero(actual[..., 2]) > 0
    )


@pytest.mark.parametrize(
    ("pattern", "image", "box"),
    [
        ("tf-ssdlite-person/*.pb", "person.jpg", [183, 100, 275, 383]),
        ("tflite-ssd-mobilenet/*.tflite", "dog.jpg", [136, 117, 572, 434]),
    ],
)
def test_an_ssd_that_opencv_cannot_load_ends_in_detections(shared, pattern, image, box):
    model = dnn.DetectionModel(*(shared / "models").glob(pattern)).setInputSize(300, 300).setInputSwapRB(True)
    boxes = model.detect(read_image(shared, image))[2]
    assert besra.ops.box_iou(besra.ops.box_convert(boxes, "xywh", "xyxy"), [box]).max() > 0.95
