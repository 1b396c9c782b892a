"""Small networks with the features of OpenCV's own test networks, compared with OpenCV 4."""

import cv2
import numpy as np
import pytest

import besra
from besra.cv import dnn
from besra.formats import read_model
from tests.support.caffe_models import format_layer, format_param_layer, write_model
from tests.support.onnx_cases import (
    make_case,
    make_floats,
    make_input,
    make_ints,
    make_node,
    make_op_case,
)
from tests.support.opencv_models import save_for_opencv
from tests.support.reference import assert_close, compute_reference_outputs, sample_normal
from tests.support.tensorflow_models import INPUT, format_node, write_frozen_graph

IMAGE = sample_normal(1, 3, 6, 8)
KERNEL, BIAS = sample_normal(3, 3, 3, 3, seed=1), sample_normal(3, seed=2)


def compute_with_references(paths, *blobs):
    """Return the last layer's output in besra.cv's graph, computed in NumPy, which needs no compilation."""
    net = dnn.readNet(*paths)
    graph, name = net.structure.get_view().graph, net.getLayerNames()[-1]
    return compute_reference_outputs(graph, dict(zip(graph.inputs, blobs, strict=True)), [name])[name]


def compute_with_opencv(paths, *blobs):
    net = cv2.dnn.readNet(*(str(path) for path in paths if path))
    net.setInputsNames(names := list(map(str, range(len(blobs)))))
    for name, blob in zip(names, blobs, strict=True):
        net.setInput(blob, name)
    return net.forward()


def assert_equals_opencv(paths, *blobs):
    assert_close(compute_with_references(paths, *blobs), compute_with_opencv(paths, *blobs))


def format_conv(source="x", data_format="NHWC", strides=(1, 1, 1, 1)):
    conv = format_node(
        "conv", "Conv2D", source, "w", strides=list(strides), padding="SAME", data_format=data_format
    )
    return conv + format_node("bias", "BiasAdd", "conv", "b", data_format=data_format)


def format_constant(name, fields):
    return format_node(name, "Const", value=f"tensor {{ {fields} }}")


def format_pool(name, op, *inputs, size=2, data_format="NHWC"):
    window = [1, size, size, 1] if data_format == "NHWC" else [1, 1, size, size]
    return format_node(
        name, op, *inputs, ksize=window, strides=window, padding="VALID", data_format=data_format
    )


TENSORFLOW_GRAPHS = {
    "nchw": format_conv(data_format="NCHW", strides=(1, 1, 2, 1))
    + format_pool("y", "MaxPool", "bias", data_format="NCHW"),
    "batch statistics": format_conv()
    + format_node("y", "FusedBatchNorm", "bias", "b", "b", "empty", "empty", is_training=True, epsilon=1e-5),
    "unpooling": format_pool("pool", "MaxPool", "x")
    + format_conv("pool")
    + format_pool("y", "MaxPoolGrad", "x", "pool", "bias"),
    "dropout": format_conv() + format_node("d", "Dropout", "bias", "b") + format_node("y", "Relu", "d"),
}


@pytest.mark.parametrize("name", TENSORFLOW_GRAPHS)
def test_tensorflow_graph_matches_opencv(tmp_path, name):
    text = (
        INPUT
        + format_constant("empty", "dtype: DT_FLOAT tensor_shape { dim { size: 0 } }")
        + TENSORFLOW_GRAPHS[name]
    )
    assert_equals_opencv([write_frozen_graph(tmp_path, text, w=KERNEL, b=BIAS)], IMAGE)


def test_unpooling_adds_overlapping_windows_at_the_first_maximum(tmp_path):
    window = {"ksize": [1, 1, 2, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
    text = format_node("pool", "MaxPool", "x", **window) + format_node(
        "y", "MaxPoolGrad", "x", "pool", "pool", **window
    )
    actual = compute_with_references(
        [write_frozen_graph(tmp_path, INPUT + text)], np.float32([[[[1, 5, 2, 2]]]])
    )
    assert actual.ravel().tolist() == [0, 10, 2, 2]


def test_float16_graph_runs_in_float32(tmp_path):
    def format_half(name, array):
        shape = " ".join(f"dim {{ size: {length} }}" for length in array.shape)
        bits = array.astype(np.float16).view(np.uint16).ravel().tolist()
        return format_constant(name, f"dtype: DT_HALF tensor_shape {{ {shape} }} half_val: {bits}")

    text = (
        format_node("x", "Placeholder", dtype="type: DT_HALF")
        + format_half("w", KERNEL)
        + format_half("b", BIAS)
    )
    path = write_frozen_graph(tmp_path, text + format_conv())
    assert_equals_opencv([path], IMAGE)
    assert read_model(path).inputs["x"].dtype == np.float32


@pytest.mark.parametrize("predicate", [False, True])
def test_a_constant_conditional_keeps_one_branch(tmp_path, predicate):
    text = INPUT + format_constant("default", f"dtype: DT_BOOL bool_val: {predicate}")
    text += format_node("phase", "PlaceholderWithDefault", "default") + format_node(
        "switch", "Switch", "x", "phase"
    )
    text += format_node("if_false", "Relu", "switch") + format_node("if_true", "Neg", "switch:1")
    text += format_node("y", "Merge", "if_false", "if_true")
    path = write_frozen_graph(tmp_path, text)
    assert_close(compute_with_references([path], IMAGE), -IMAGE if predicate else IMAGE.clip(0))
    with pytest.raises(besra.Error, match="operator Switch"):
        read_model(write_frozen_graph(tmp_path, text.replace('input: "phase"', 'input: "x"')))


@pytest.mark.parametrize(
    ("text", "compute"),
    [
        (format_node("y", "ArgMax", "x", "last"), lambda x: x.argmax(-1)),
        (format_node("y", "ArgMin", "x", "last", output_type="type: DT_INT32"), lambda x: x.argmin(-1)),
        (format_node("y", "ClipByValue", "x", "low", "high"), lambda x: x.clip(-0.5, 1)),
        (format_node("y", "BiasAdd", "x", "b", data_format="NCHW"), lambda x: x + BIAS[:, None, None]),
    ],
)
def test_tensorflow_operator_matches_numpy(tmp_path, text, compute):
    graph = read_model(write_frozen_graph(tmp_path, INPUT + text, last=-1, low=-0.5, high=1.0, b=BIAS))
    assert_close(compute_reference_outputs(graph, {"x": IMAGE})["y"], compute(IMAGE))


def test_a_fused_resize_and_convolution_matches_its_parts(tmp_path):
    constants = {"w": KERNEL, "b": BIAS, "size": [9, 10], "pads": [[0, 0], [1, 2], [2, 0], [0, 0]]}
    parts = format_node("r", "ResizeBilinear", "x", "size", align_corners=True)
    parts += format_node("p", "MirrorPad", "r", "pads", mode="REFLECT") + format_conv("p")
    options = {"mode": "REFLECT", "strides": [1, 1, 1, 1], "padding": "SAME", "resize_align_corners": True}
    fused = format_node("conv", "FusedResizeAndPadConv2D", "x", "size", "pads", "w", **options)
    fused += format_node("bias", "BiasAdd", "conv", "b")
    assert_close(
        *(
            compute_with_references([write_frozen_graph(tmp_path, INPUT + x, **constants)], IMAGE)
            for x in (fused, parts)
        )
    )


@pytest.mark.parametrize(
    ("text", "shape", "compute"),
    [
        (format_node("y", "BiasAdd", "x", "b"), (1, 3, 2, 4, 5), lambda x: x + BIAS[:, None, None, None]),
        (format_node("y", "ExpandDims", "x", "one"), (1, 3, 4, 5), lambda x: x[:, :, None]),
        (
            format_node("y", "Reshape", "x", "anchors"),
            (1, 6, 4, 5),
            lambda x: x.transpose(0, 2, 3, 1).reshape(1, 4, 5, 2, 3),
        ),
    ],
)
def test_five_axes_are_channels_first_unless_reshaped(tmp_path, text, shape, compute):
    path = write_frozen_graph(tmp_path, INPUT + text, b=BIAS, one=1, anchors=[1, 4, 5, 2, 3])
    x = sample_normal(*shape)
    assert_close(compute_with_references([path], x), compute(x))


SMALL, FLOW = sample_normal(1, 3, 3, 4, seed=3), 2 * sample_normal(1, 2, 6, 8, seed=4)
CAFFE_LAYERS = {
    "Accum": (format_layer("Accum", bottoms="x z"), SMALL),
    "Axpy": (format_layer("Axpy", bottoms="z x x2"), sample_normal(1, 3, 1, 1)),
    "Correlation": (
        format_param_layer(
            "Correlation",
            "correlation",
            "pad: 3 kernel_size: 3 max_displacement: 2 stride_1: 2 stride_2: 2",
            bottoms="x z",
        ),
        sample_normal(1, 3, 6, 8, seed=5),
    ),
    "FlowWarp": (format_layer("FlowWarp", bottoms="x z"), FLOW),
    "Resample": (format_param_layer("Resample", "resample", "type: NEAREST factor: 1", bottoms="z x"), SMALL),
}


@pytest.mark.parametrize("name", CAFFE_LAYERS)
def test_caffe_layer_matches_opencv(tmp_path, name):
    text, second = CAFFE_LAYERS[name]
    header = 'input: "x" input: "z" ' + format_layer("Sigmoid", tops="x2", name="sigmoid")
    assert_equals_opencv(write_model(tmp_path, header + text), IMAGE, second)


@pytest.mark.parametrize(
    ("text", "blobs"),
    [
        (
            format_param_layer("BatchNorm", "batch_norm", "use_global_stats: false"),
            [BIAS, BIAS**2, np.ones(1, np.float32)],
        ),
        (format_layer("DataAugmentation"), [np.zeros(1, np.float32), IMAGE, BIAS]),
    ],
    ids=["BatchNorm", "DataAugmentation"],
)
def test_caffe_batch_statistics_match_opencv(tmp_path, text, blobs):
    assert_equals_opencv(write_model(tmp_path, 'input: "x" ' + text, *blobs), IMAGE)


@pytest.mark.parametrize("noadjust", [0, 1])
def test_darknet_crop_matches_opencv(tmp_path, noadjust):
    cfg = tmp_path / "crop.cfg"
    cfg.write_text(
        f"[net]\nwidth=8\nheight=6\nchannels=3\n[crop]\ncrop_height=3\ncrop_width=4\nnoadjust={noadjust}\n"
    )
    assert_equals_opencv([cfg], IMAGE)
    assert dnn.readNet(cfg).getLayerNames() == cv2.dnn.readNet(str(cfg)).getLayerNames()


def test_a_flattened_input_may_have_any_shape(tmp_path):
    (cfg := tmp_path / "net.cfg").write_text(
        "[net]\nwidth=2\nheight=4\nchannels=3\n[connected]\noutput=2\nactivation=linear\n"
    )
    (weights := tmp_path / "net.weights").write_bytes(
        np.int32([0, 1, 0, 0]).tobytes() + sample_normal(50).tobytes()
    )
    net, x = dnn.readNet(cfg, weights), sample_normal(1, 2, 3, 4)
    net.setInput(x)
    assert_close(net.forward(), compute_with_opencv([cfg, weights], x))
    assert net.get_declared_size() == (2, 4)


X = make_input(1, 2, 3, 4)
QUANTIZED_RESIZE = [
    make_node("QuantizeLinear", "x scale zero", "q"),
    make_node("Resize", "q roi scales", "r", mode="linear", coordinate_transformation_mode="half_pixel"),
    make_node("DequantizeLinear", "r scale zero", "y"),
]
ONNX_CASES = [
    make_op_case("AveragePool", X, opset=6, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    make_op_case("Greater", X, np.int64(1)),
    make_op_case(
        "Resize",
        X,
        make_floats(),
        make_floats(),
        make_ints(1, 1, 6, 8),
        opset=11,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
    ),
    make_case(
        "quantized Resize",
        QUANTIZED_RESIZE,
        {
            "x": X,
            "scale": np.float32(0.05),
            "zero": np.uint8(100),
            "roi": make_floats(),
            "scales": make_floats(1, 1, 2, 2),
        },
        opset=12,
    ),
]


@pytest.mark.parametrize("case", ONNX_CASES, ids=str)
def test_pytorch_export_matches_opencv(tmp_path, case):
    case.model.producer_name = "pytorch"
    paths = [save_for_opencv(case.model, tmp_path)]
    assert_close(np.float32(compute_with_references(paths, X.data)), compute_with_opencv(paths, X.data))


def test_an_input_declared_as_a_scalar_takes_any_rank_and_a_vector_is_a_column(tmp_path):
    case = make_op_case("Relu", make_input())
    net, x = dnn.readNet(path := save_for_opencv(case.model, tmp_path)), sample_normal(3)
    net.setInput(x)
    assert_close(net.forward(), x.clip(0)[:, None])
    assert net.forward().shape == compute_with_opencv([path], x[:, None]).shape
