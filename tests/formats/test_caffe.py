"""The Caffe reader, run through the operators' NumPy references and through the engine."""

import re
from functools import partial
from itertools import product

import cv2
import numpy as np
import pytest

from besra.errors import Error
from besra.formats import read_model
from besra.formats.caffe.caffemodel import NET_PARAMETER
from besra.formats.protobuf_schema import create_message
from tests.support.caffe_cases import CONV, TANH
from tests.support.caffe_models import (
    ARCHITECTURES,
    INPUT_HEADER,
    MODELS,
    OPENCV_LAYER_TESTS,
    SSD_BLOBS,
    format_layer,
    format_param_layer,
    load_opencv_test,
    run_opencv,
    write_caffemodel,
    write_model,
    write_random_caffemodel,
)
from tests.support.reference import assert_close, compute_reference_outputs, sample_normal


@pytest.fixture
def write_files(tmp_path):
    return partial(write_model, tmp_path)


# Complete models


def load_blob(shared, name, size, mean, scale=1.0):
    return cv2.dnn.blobFromImage(cv2.imread(str(shared / "images/photos" / name)), scale, size, mean)


@pytest.mark.parametrize("name", OPENCV_LAYER_TESTS)
def test_opencv_layer_tests_pass(shared, run_model, name):
    prototxt, caffemodel, x, expected = load_opencv_test(shared, name)
    assert_close(run_model((prototxt, caffemodel), {"input": x})["output"], expected)


@pytest.mark.parametrize("size", [None, (208, 170)], ids=["declared", "resized"])
@pytest.mark.parametrize("name", MODELS)
def test_trained_models_equal_opencv(shared, run_model, name, size):
    paths = [shared / path for path in MODELS[name]]
    ((input_name, spec),) = read_model(*paths).inputs.items()
    scale = 1 / 128 if name == "ultraface" else 1
    inputs = {input_name: load_blob(shared, "faces_2.jpg", size or spec.shape[:1:-1], (104, 117, 123), scale)}
    blobs = ["boxes", "scores"] if name == "ultraface" else SSD_BLOBS
    expected = run_opencv(*paths, inputs, blobs)
    for blob, actual in run_model(paths, inputs, blobs).items():
        assert_close(actual, expected[blob])


@pytest.mark.parametrize("is_float16", [False, True], ids=["float32", "float16"])
def test_res10_detects_faces(shared, tmp_path, is_float16):
    prototxt, caffemodel = (shared / path for path in MODELS["res10"])
    if is_float16:
        cv2.dnn.shrinkCaffeModel(str(caffemodel), str(caffemodel := tmp_path / "half.caffemodel"))
    image = cv2.imread(str(shared / "images/photos/faces_2.jpg"))
    x = cv2.dnn.blobFromImage(image, 1, (300, 300), (104, 177, 123))
    rows = compute_reference_outputs(read_model(prototxt, caffemodel), {"data": x})["detection_out"][0, 0]
    assert np.count_nonzero(rows[:, 2] > 0.5) == 4
    np.testing.assert_allclose(rows[0, 3:] * (image.shape[1::-1] * 2), [302, 94, 406, 233], atol=1)


def test_batch_equals_single_images_despite_hard_coded_batch_size(shared, run_model):
    paths, x = [shared / path for path in MODELS["ultraface"]], sample_normal(3, 3, 64, 80)
    per_image = [run_model(paths, {"input": image[None]}) for image in x]
    for blob, batched in run_model(paths, {"input": x}).items():
        assert_close(batched, np.concatenate([result[blob] for result in per_image]))


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow("ssd300")
def test_architectures_with_random_weights_equal_opencv(shared, tmp_path, run_model, name):
    path, size, blobs = ARCHITECTURES[name]
    paths = shared / path, write_random_caffemodel(shared / path, tmp_path / "random.caffemodel")
    inputs = {"data": sample_normal(1, 3, *size)}
    actual = run_model(paths, inputs, SSD_BLOBS)
    for blob, expected in run_opencv(*paths, inputs, blobs).items():
        if blob == "detection_out":
            # Rounding can swap two rows whose scores nearly tie.
            assert_close(np.sort(actual[blob], axis=2), np.sort(expected, axis=2))
        else:
            assert_close(actual[blob], expected)
    assert np.count_nonzero(actual["detection_out"][..., 2]) > 10
    assert 0.2 < actual["mbox_loc"].std() < 5, "the random weights are badly scaled"


def test_faceboxes_has_the_dense_priors_of_its_fork(shared, tmp_path):
    prototxt = shared / ARCHITECTURES["faceboxes"].prototxt
    graph = read_model(prototxt, write_random_caffemodel(prototxt, tmp_path / "random.caffemodel"))
    shifts = {32: [-16, -8, 0, 8], 64: [-16, 0]}
    expected = [
        (np.array([column, row] * 2) + 0.5) * step + [x, y, x, y] + np.array([-1, -1, 1, 1]) * (size - 1) / 2
        for step, sizes in [(32, [32, 64, 128]), (64, [256]), (128, [512])]
        for row, column in np.ndindex(128 // step, 256 // step)
        for size in sizes
        for y, x in product(shifts.get(size, [0]), repeat=2)
    ]
    priors = graph.specialise({"data": (1, 3, 128, 256)}).get_pin("mbox_priorbox").value
    corners, variances = priors.reshape(2, -1, 4)
    np.testing.assert_array_equal(corners * [256, 128, 256, 128], expected)
    assert (variances == np.float32([0.1, 0.1, 0.2, 0.2])).all()


# The network's structure


@pytest.mark.parametrize(
    ("header", "shapes"),
    [
        ('input: "a" input: "b" input_dim: [1, 2, 3, 4, 5, 6, 7, 8]', [(1, 2, 3, 4), (5, 6, 7, 8)]),
        (
            'input: "a" input_shape { dim: [1, 2] } input: "b" input_shape { dim: [-1, 2] }',
            [(1, 2), (None, 2)],
        ),
        ('input: "a" input: "b"', [None, None]),
        (
            format_param_layer("Input", "input", "shape { dim: [1, 2] }", bottoms="", tops="a b"),
            [(1, 2), (1, 2)],
        ),
        (
            format_param_layer("Input", "input", "shape { dim: 1 } shape { dim: 2 }", bottoms="", tops="a b"),
            [(1,), (2,)],
        ),
        ('input: "a"' + format_layer("Input", bottoms="", tops="b"), [None, None]),
    ],
)
def test_input_declarations(write_files, header, shapes):
    graph = read_model(*write_files(header + format_layer("Eltwise", bottoms="a b")))
    assert [(name, spec.shape) for name, spec in graph.inputs.items()] == list(zip("ab", shapes, strict=True))


def test_names_and_outputs(write_files):
    text = f'name: "small" {INPUT_HEADER}' + format_param_layer("Scale", "scale", "bias_term: true")
    text += format_layer("ReLU", bottoms="y", name="relu") + format_layer(
        "Dropout", bottoms="y", tops="z", name="drop"
    )
    text += format_layer("Slice", tops="left right", name="halves") + format_layer(
        "Silence", bottoms="left", tops=""
    )
    prototxt, caffemodel = write_files(text, sample_normal(6), sample_normal(6))
    graph = read_model(prototxt, caffemodel)
    assert (graph.source, graph.metadata["name"]) == (str(prototxt), "small")
    assert [node.name for node in graph.get_required_layers()] == ["it:Mul", "it", "relu", "drop", "halves"]
    assert list(graph.outputs) == ["z", "right"]
    assert (graph.names["y"].layer.name, graph.names["right"].output) == ("relu", 1)
    results = compute_reference_outputs(graph, {"x": sample_normal(1, 6, 2, 2)}, ["it", "y"])
    assert results["it"].min() < 0 == results["y"].min()


@pytest.mark.parametrize(
    ("rules", "is_included"),
    [
        ("include { phase: TEST }", True),
        ("include { phase: TRAIN }", False),
        ("include { phase: TRAIN } include { phase: TEST }", True),
        ("exclude { phase: TRAIN }", True),
        ("exclude { phase: TEST }", False),
        ('include { stage: "deploy" min_level: 1 }', True),
        ('include { stage: "deploy" stage: "val" }', False),
        ('include { not_stage: "deploy" }', False),
        ("include { max_level: 0 }", False),
    ],
)
def test_net_state_rules_select_layers(write_files, rules, is_included):
    text = 'state { stage: "deploy" level: 1 }' + INPUT_HEADER + TANH + format_layer("ReLU", rules)
    text += format_layer(
        "SoftmaxWithLoss", "include { phase: TRAIN } loss_param { ignore_label: 1 }", tops="loss"
    )
    assert list(read_model(*write_files(text)).outputs) == (["z", "y"] if is_included else ["z"])


def test_v1_prototxt_and_caffemodel(write_files):
    text = """
        input: "x" input_dim: 1 input_dim: 6 input_dim: 8 input_dim: 10
        layers {
          name: "it" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 1 weight_decay: 0 param: "shared"
          inner_product_param { num_output: 3 }
        }
        layers { name: "relu" type: RELU bottom: "y" top: "y" }
    """
    x, weights, bias = sample_normal(2, 6, 8, 10), sample_normal(3, 480), sample_normal(3)
    paths = write_files(text, weights, bias, legacy=True)
    actual = compute_reference_outputs(read_model(*paths), {"x": x})["y"]
    assert_close(actual, np.maximum(x.reshape(2, -1) @ weights.T + bias, 0))
    assert_close(actual, run_opencv(*paths, {"x": x}, ["y"])["y"])


def test_layers_with_duplicate_names_consume_weights_in_order(write_files, tmp_path):
    prototxt, caffemodel = write_files(
        INPUT_HEADER + format_layer("Scale") + format_layer("Bias", bottoms="y"), np.full(6, 2)
    )
    # In protobuf, joining two files joins their lists.
    second = write_caffemodel(tmp_path / "second", {"it": [np.full(6, 3)]})
    caffemodel.write_bytes(caffemodel.read_bytes() + second.read_bytes())
    x = sample_normal(1, 6, 2, 2)
    assert_close(compute_reference_outputs(read_model(prototxt, caffemodel), {"x": x})["y"], 2 * x + 3)


def test_weights_in_double_precision(write_files):
    prototxt, caffemodel = write_files(INPUT_HEADER + format_layer("Bias"), np.zeros(6))
    net, x = create_message(NET_PARAMETER), np.zeros((1, 6, 1, 1), np.float32)
    net.layer.add(name=b"it").blobs.add(shape={"dim": [6]}, double_data=[np.arange(6, dtype="<f8").tobytes()])
    caffemodel.write_bytes(net.SerializeToString())
    assert compute_reference_outputs(read_model(prototxt, caffemodel), {"x": x})["y"].ravel().tolist() == [
        0,
        1,
        2,
        3,
        4,
        5,
    ]


# File encodings and invalid files

VALID_PROTOTXT = INPUT_HEADER + format_param_layer("Power", "power", "scale: 2\nshift: 1\nengine: CAFFE\n")


@pytest.mark.parametrize(
    "content",
    [
        VALID_PROTOTXT.encode("utf-8-sig"),
        VALID_PROTOTXT.replace("\n", " # note {\r\n").encode(),
        VALID_PROTOTXT.replace("\n", " # note: it\r").encode(),
        VALID_PROTOTXT.replace("\n", ";\n").encode(),
        VALID_PROTOTXT.replace('"', "'").replace("{", ": <").replace("}", ">").encode(),
        f"# 卷积层\n{VALID_PROTOTXT}".encode("gbk"),
        VALID_PROTOTXT.replace("layer {", "layer: [{").replace("} }", "} }, { type: 'Silence' }]").encode(),
    ],
    ids=["BOM", "CRLF", "CR", "semicolons", "other brackets", "GBK comment", "list of layers"],
)
def test_prototxt_encodings_and_syntax_variants(write_files, content):
    prototxt, _ = write_files(VALID_PROTOTXT)
    prototxt.write_bytes(content)
    x = sample_normal(1, 6, 2, 2)
    assert_close(compute_reference_outputs(read_model(prototxt, None), {"x": x})["y"], 2 * x + 1)


def get_read_error(prototxt, caffemodel):
    with pytest.raises(Error) as caught:
        read_model(prototxt, caffemodel)
    return str(caught.value)


def test_utf16_error_names_the_encoding(write_files):
    prototxt, _ = write_files(VALID_PROTOTXT)
    prototxt.write_text(VALID_PROTOTXT, encoding="utf-16")
    assert re.match(r".*net.prototxt: .*UTF-16.*saved as UTF-8", get_read_error(prototxt, None))


def test_one_error_lists_all_unsupported_features(write_files):
    text = "default_forward_type: FLOAT16\n" + INPUT_HEADER
    text += "".join(
        format_param_layer("SPP", "spp", "pyramid_height: 2", name=f"spp{index}") for index in range(5)
    )
    text += format_param_layer("Python", "python", "layer: 'Mine'", name="mine")
    text += format_param_layer(
        "Convolution", "convolution", "hole: 2 axis: 2 weight_filler { odd: 1 }", name="conv"
    )
    text += format_param_layer("Pooling", "pooling", "pool: STOCHASTIC", name="pool")
    text += format_param_layer("Reorg", "reorg", "reverse: true", name="reorg")
    text += format_layer("ReLU", "quantization_param { bits: 8 } power_param { scale: 2 }", name="relu")
    text += format_param_layer(
        "DetectionOutput", "detection_output", "code_type: CORNER_SIZE nms_param { eta: 0.9 }"
    )
    assert get_read_error(*write_files(text)).splitlines()[1:-1] == [
        "  field default_forward_type",
        "  layer type 'SPP' in 'spp0', 'spp1', 'spp2' and 2 more",
        "  Python layer 'Mine' in 'mine'",
        "  field convolution_param.hole in 'conv'",
        "  convolution_param.axis 2 (only 1) in 'conv'",
        "  pooling_param.pool STOCHASTIC (only MAX or AVE) in 'pool'",
        "  reorg_param.reverse True (only False) in 'reorg'",
        "  field quantization_param in 'relu'",
        "  field power_param in 'relu'",
        "  detection_output_param.code_type CORNER_SIZE (only CORNER or CENTER_SIZE) in 'it'",
        "  detection_output_param.nms_param.eta 0.9 (only 1) in 'it'",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INPUT_HEADER, "the file has no layers"),
        ('net: "train.prototxt" base_lr: 0.01', "has no layers; pass the network's deploy prototxt"),
        (VALID_PROTOTXT[:-4], "line .*truncated"),
        (VALID_PROTOTXT.replace("scale: 2", "scale: two"), "line 2:.*two"),
        (VALID_PROTOTXT.replace("shift", "scale"), 'line 3:.*multiple "scale"'),
        (VALID_PROTOTXT + "layers { type: RELU }", "mixes 'layer' with V1 'layers'"),
        ('input: "x" input_dim: 1 ' + TANH, "expected 4 input_dim per input, got 1"),
        ('input: "w"' + VALID_PROTOTXT, "1 shapes for 2 inputs"),
        (INPUT_HEADER + VALID_PROTOTXT, "input 'x' is declared twice"),
        (format_layer("Input", bottoms=""), "the network has no output blob"),
        (INPUT_HEADER + format_layer("ReLU", bottoms="w"), "ReLU 'it': bottom 'w' is neither an input"),
        (
            INPUT_HEADER + format_layer("ReLU", bottoms="x x"),
            "ReLU 'it': the layer type cannot take 2 bottoms",
        ),
        (INPUT_HEADER + format_layer("ReLU", tops="a b"), "ReLU 'it': expected 1 tops, got 2"),
        (INPUT_HEADER + format_layer("Bias"), "Bias 'it': the layer needs weights.*pass the .caffemodel too"),
        (INPUT_HEADER + format_layer("Convolution"), "num_output must be positive, got 0"),
        (
            INPUT_HEADER + format_param_layer("Convolution", "convolution", f"{CONV} group: 4"),
            "group 4 must divide",
        ),
        (
            INPUT_HEADER + format_param_layer("Convolution", "convolution", f"{CONV} kernel_h: 3"),
            "kernel_w, but not both",
        ),
        (
            INPUT_HEADER + format_param_layer("Convolution", "convolution", f"{CONV} kernel_size: [3, 3]"),
            "only 2-D",
        ),
        (INPUT_HEADER + format_layer("Pooling"), "kernel_size.* must be positive"),
        (
            INPUT_HEADER + format_param_layer("Pooling", "pooling", "global_pooling: true pad: 1"),
            "no stride or pad",
        ),
        (
            INPUT_HEADER + format_param_layer("Pooling", "pooling", "global_pooling: true kernel_size: 2"),
            "no kernel size",
        ),
        (
            INPUT_HEADER + format_param_layer("Eltwise", "eltwise", "coeff: 1", bottoms="x x"),
            "expected 2 coeff values, got 1",
        ),
        (
            INPUT_HEADER
            + format_param_layer("Eltwise", "eltwise", "operation: MAX coeff: [1, 2]", bottoms="x x"),
            "SUM only",
        ),
        (INPUT_HEADER + format_param_layer("Log", "log", "base: 1"), "base must be positive and not 1"),
        (INPUT_HEADER + format_param_layer("LRN", "lrn", "local_size: 4"), "positive and odd"),
        (INPUT_HEADER + format_layer("Interp"), "set zoom_factor"),
        (INPUT_HEADER + format_layer("Upsample"), "scale must be positive"),
        (INPUT_HEADER + format_layer("ROIPooling", bottoms="x x"), "pooled_h must be positive"),
        (INPUT_HEADER + format_param_layer("Softmax", "softmax", "axis: 4"), "no axis 4"),
        (INPUT_HEADER + format_layer("Slice", tops="a b c d"), "must divide evenly among 4 tops"),
        (INPUT_HEADER + format_param_layer("Slice", "slice", "slice_point: 6", tops="a b"), "within axis 1"),
        (INPUT_HEADER + format_param_layer("Permute", "permute", "order: [1, 1]"), "lists an axis twice"),
        (
            INPUT_HEADER + format_param_layer("Reshape", "reshape", "shape { dim: [-1, -1] }"),
            "at most one -1",
        ),
        (
            INPUT_HEADER + format_param_layer("Reshape", "reshape", "axis: 2 num_axes: 3"),
            "cannot take 3 axes from axis 2",
        ),
    ],
)
def test_invalid_prototxt_is_rejected_at_load(write_files, text, message):
    assert re.match(f".*net.prototxt: .*{message}", get_read_error(*write_files(text)))


@pytest.mark.parametrize(
    ("shapes", "actual"),
    [
        ([(12, 6, 3, 3)], "[12, 6, 3, 3];"),
        ([(12, 3, 3, 3), (12,)], "[12, 3, 3, 3] and [12];"),
        ([(6, 12, 3, 3), (12,)], "[6, 12, 3, 3] and [12];"),
    ],
)
def test_mismatched_weight_shapes_are_rejected(write_files, shapes, actual):
    prototxt, caffemodel = write_files(
        INPUT_HEADER + format_param_layer("Convolution", "convolution", CONV), *map(np.ones, shapes)
    )
    assert get_read_error(prototxt, caffemodel) == (
        f"{prototxt}: Convolution 'it': expected weights of [12, 6, 3, 3] and [12], "
        f"but {caffemodel} has {actual} use the caffemodel that was trained with this prototxt"
    )


def test_caffemodel_of_another_network_is_rejected(shared):
    message = get_read_error(shared / MODELS["res10"][0], shared / MODELS["ultraface"][1])
    assert re.search(
        r"BatchNorm 'data_bn': .*RFB-320.caffemodel has no weights for the layer; use the", message
    )


def test_truncated_caffemodel_is_rejected(write_files):
    prototxt, caffemodel = write_files(INPUT_HEADER + format_layer("Bias"), np.ones(6))
    content = caffemodel.read_bytes()
    for length in range(1, len(content)):
        caffemodel.write_bytes(content[:length])
        assert re.search(r"net.caffemodel.*truncated", get_read_error(prototxt, caffemodel))


def test_blob_with_too_few_values_is_rejected(write_files):
    prototxt, caffemodel = write_files(INPUT_HEADER + format_layer("Bias"), np.ones(6))
    net = create_message(NET_PARAMETER)
    net.layer.add(name=b"it").blobs.add(shape={"dim": [6]}, data=[bytes(20)])
    caffemodel.write_bytes(net.SerializeToString())
    assert re.search(
        r"Bias 'it': .*net.caffemodel: a blob of \[6\] holds 5", get_read_error(prototxt, caffemodel)
    )


def test_error_names_the_missing_file(write_files, tmp_path):
    prototxt, missing = write_files(VALID_PROTOTXT)[0], tmp_path / "absent"
    assert re.match(r".*absent: .*check the path", get_read_error(missing, None))
    assert re.match(r".*absent: .*check the path", get_read_error(prototxt, missing))
