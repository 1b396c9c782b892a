"""The ONNX features that current detectors need: quantization, attention, If, and data-dependent shapes."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import besra
from besra import formats
from besra.devices import open_device
from besra.graph.passes import optimize_graph
from besra.network.planning import build_plan
from tests.support.device import get_test_device
from tests.support.onnx_cases import (
    GraphInput,
    assert_matches,
    make_case,
    make_floats,
    make_input,
    make_ints,
    make_node,
    make_op_case,
    make_weights,
    run_onnx_runtime,
    save_model,
)
from tests.support.transformer import make_transformer

pytestmark = pytest.mark.any_device

_rng = np.random.default_rng(0)


def read_static_graph(path, inputs):
    return formats.read_model(path).specialise({name: x.shape for name, x in inputs.items()})


def load_network(path, threads=1):
    return besra.load(path, device=get_test_device(), threads=threads)


def plan_graph(graph):
    return build_plan(graph, open_device(get_test_device(), threads=1))


def check_case(case, directory, threads=1):
    """Compare the engine with ONNX Runtime, and return the graph with static shapes."""
    path = save_model(case.model, directory)
    assert_matches(load_network(path, threads).run(case.inputs), run_onnx_runtime(case.model, case.inputs))
    return read_static_graph(path, case.inputs)


def check_native_case(case, directory, threads=1):
    """Also require that no layer falls back to NumPy, and return the plan's operator names."""
    plan = plan_graph(check_case(case, directory, threads))
    assert not (plan.host_calls or plan.dynamic_subgraph)
    return [layer.operator for layer in plan.layers]


def make_codes(*shape, dtype=np.uint8):
    return _rng.integers(0, 100, shape).astype(dtype)


def make_microsoft_case(op_type, *operands, opset=None, **attributes):
    case = make_op_case(op_type, *operands, domain="com.microsoft", **attributes)
    case.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    case.model.graph.node[0].attribute.extend([helper.make_attribute("opset", opset)] if opset else [])
    return case


# Float sums are exact with these input scales, and the output scale avoids rounding ties.
INPUT_QUANT, OUTPUT_QUANT = (np.float32(1 / 16), np.uint8(40)), (np.float32(0.3719), np.uint8(99))
IMAGE, PER_CHANNEL = GraphInput(make_codes(1, 3, 6, 7)), (make_floats(1 / 32, 1 / 64), np.int8([0, 0]))
BIAS, MATRIX = np.int32([500, -700]), GraphInput(make_codes(5, 9))
SIGNED, DIVISORS = (
    GraphInput(make_ints(7, -7, 7, -7, 0, 2**40 + 1)),
    GraphInput(make_ints(2, 2, -2, -1, 5, 3)),
)
NATIVE_CASES = [
    make_op_case(
        "QLinearConv",
        IMAGE,
        *INPUT_QUANT,
        make_codes(2, 3, 3, 3, dtype=np.int8),
        *PER_CHANNEL,
        *OUTPUT_QUANT,
        BIAS,
        pads=[1] * 4,
    ),
    make_op_case(
        "QLinearMatMul", MATRIX, *INPUT_QUANT, make_codes(9, 2, dtype=np.int8), *PER_CHANNEL, *OUTPUT_QUANT
    ),
    make_microsoft_case(
        "QGemm",
        MATRIX,
        *INPUT_QUANT,
        make_codes(2, 9, dtype=np.int8),
        *PER_CHANNEL,
        BIAS,
        *OUTPUT_QUANT,
        transB=1,
        alpha=0.5,
    ),
    make_microsoft_case("QGemm", MATRIX, *INPUT_QUANT, make_codes(9, 2, dtype=np.int8), *PER_CHANNEL, BIAS),
    *(
        make_microsoft_case(op_type, IMAGE, *INPUT_QUANT, make_codes(3, 1, 1), *INPUT_QUANT, *OUTPUT_QUANT)
        for op_type in ("QLinearAdd", "QLinearMul")
    ),
    *(
        make_microsoft_case(op_type, IMAGE, *INPUT_QUANT, *OUTPUT_QUANT)
        for op_type in ("QLinearSigmoid", "QLinearGlobalAveragePool")
    ),
    make_microsoft_case("QLinearLeakyRelu", IMAGE, *INPUT_QUANT, *OUTPUT_QUANT, alpha=0.25),
    make_microsoft_case("QLinearAveragePool", IMAGE, *INPUT_QUANT, *OUTPUT_QUANT, kernel_shape=[2, 2]),
    make_microsoft_case(
        "QLinearSoftmax", MATRIX, *INPUT_QUANT, np.float32(1 / 256), np.uint8(0), axis=-1, opset=13
    ),
    make_microsoft_case("QLinearConcat", *OUTPUT_QUANT, IMAGE, *INPUT_QUANT, IMAGE, *OUTPUT_QUANT, axis=1),
    make_op_case("MaxPool", IMAGE, kernel_shape=[2, 2]),
    make_op_case("Resize", IMAGE, None, make_floats(1, 1, 2, 2)),
    *(make_op_case(op_type, SIGNED, DIVISORS) for op_type in ("Div", "Mod", "Mul", "Less")),
    *(
        make_op_case(op_type, GraphInput(np.linspace(-9, 9, 999, dtype=np.float32)))
        for op_type in ("Erf", "Sin", "Cos")
    ),
    make_op_case("LayerNormalization", make_input(2, 3, 37), make_weights(37), axis=1),
    make_op_case(
        "TopK", GraphInput(make_codes(3, 90, 2, dtype=np.float32)), make_ints(20), axis=1, outputs=2
    ),
    make_op_case("GridSample", make_input(2, 19, 4, 5), make_input(2, 3, 6, 2)),
    make_op_case("Einsum", make_input(2, 5, 7), make_input(2, 7, 3, 4), equation="bqc,bchw->bqhw"),
    make_op_case(
        "Einsum", make_input(2, 1, 5), make_input(1, 3, 5), make_input(5, 4), equation="...i,...i,ij"
    ),
]


@pytest.mark.parametrize("case", NATIVE_CASES, ids=str)
def test_operator_runs_natively(case, tmp_path, poisoned_memory):
    check_native_case(case, tmp_path, threads=2)


def test_casts_to_float16_round_as_numpy_does(tmp_path):
    values = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate(
        [values, -(values[1:] + values[:-1]) / 2, make_floats(65519, 65520, 1e9, -np.inf, np.nan)]
    )
    path = save_model(make_op_case("Cast", GraphInput(x), to=TensorProto.FLOAT16).model, tmp_path)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            load_network(path, threads=None).run(x)["y"], x.astype(np.float16), strict=True
        )


def test_quantization_across_data_movement_fuses_into_conv(tmp_path):
    nodes = [
        make_node("Conv", "x w", "a"),
        make_node("QuantizeLinear", "a scale zero", "b"),
        make_node("MaxPool", "b", "c", kernel_shape=[2, 2]),
        make_node("Concat", "c c", "d", axis=1),
        make_node("DequantizeLinear", "d scale zero", "y"),
    ]
    operands = {"x": GraphInput(IMAGE.data / np.float32(64)), "w": make_codes(4, 3, 1, 1) / np.float32(4)}
    case = make_case("net", nodes, operands | {"scale": OUTPUT_QUANT[0], "zero": OUTPUT_QUANT[1]})
    assert check_native_case(case, tmp_path)[:2] == ["Conv 1x1+FakeQuantize", "MaxPool"]


def load_blob(shared, size, divisor):
    return cv2.dnn.blobFromImage(
        cv2.imread(str(shared / "images/photos/faces_1.jpg")), 1 / divisor, (size, size)
    )


@pytest.mark.parametrize(
    ("file", "size", "divisor"),
    [
        ("onnx-fastestdet/FastestDet.qdq.onnx", 352, 255),
        ("onnx-ultralytics/yolov8n.dynamic-int8.onnx", 640, 255),
        ("onnx-yunet/face_detection_yunet_2023mar_int8.onnx", 640, 1),
    ],
)
@pytest.mark.slow_on_gpu
@pytest.mark.slow("dynamic-int8")
def test_quantized_model_matches_onnx_runtime_within_input_sensitivity(shared, file, size, divisor):
    """One different rounding propagates, so the tolerance is the effect of changing a few pixels by 1."""
    path, x = shared / "models" / file, load_blob(shared, size, divisor)
    net = load_network(path)
    (name,) = net.inputs
    perturbed = x - (_rng.random(x.shape) < 1e-3) * np.float32(1 / divisor)
    results = [net.run(x), run_onnx_runtime(path, {name: x}), run_onnx_runtime(path, {name: perturbed})]
    actual, expected, expected_perturbed = (
        np.concatenate(list(result.values()), axis=None) for result in results
    )
    assert np.linalg.norm(actual - expected) < 1.5 * np.linalg.norm(expected_perturbed - expected)
    assert not plan_graph(read_static_graph(path, {name: x})).host_calls


@pytest.mark.slow_on_gpu
@pytest.mark.slow
def test_end_to_end_yolo_top_k_matches_reference(shared):
    """The untrained scores are nearly tied, so check the top-k selection from besra's own scores."""
    path = shared / "models/onnx-ultralytics/yolo26n.untrained.onnx"
    inputs = {"images": load_blob(shared, 640, 255)}
    graph = read_static_graph(path, inputs)
    rows = next(name for name, pin in graph.names.items() if pin.shape == (1, 8400, 84))
    actual, model = load_network(path).run(inputs, ["output0", rows]), onnx.load(path)
    model.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(rows))
    assert_matches({rows: actual[rows]}, run_onnx_runtime(model, inputs), tolerance=1e-4)
    (selected,) = graph.evaluate({graph.get_pin(rows): actual[rows]}, [graph.get_pin("output0")])
    np.testing.assert_array_equal(actual["output0"], selected)
    assert not plan_graph(graph).host_calls


def test_transformer_runs_natively(tmp_path, target, poisoned_memory):
    case = make_transformer(width=72, heads=3, map_size=7, queries=13, decoders=1)
    check_native_case(case, tmp_path, threads=2)
    assert (
        str(optimize_graph(read_static_graph(tmp_path / "model.onnx", case.inputs))).count(
            "FusedMatMul(activations=(Gelu"
        )
        == 2
    )


def test_unbounded_indices_are_range_checked(tmp_path):
    case = make_op_case("GatherElements", make_input(3), GraphInput(make_ints(0, 3)))
    with pytest.raises(besra.Error, match=r"indices \[3\] are out of bounds"):
        load_network(save_model(case.model, tmp_path), threads=None).run(case.inputs)


@pytest.mark.parametrize("min_score", [0.5, 99])
def test_layers_after_nms_and_nonzero(tmp_path, min_score):
    nodes = [
        make_node("Sigmoid", "logits", "scores"),
        make_node("NonMaxSuppression", "boxes scores limit iou min_score", "rows"),
        make_node("Gather", "rows two", "kept", axis=1),
        make_node("Gather", "boxes kept", "y", axis=1),
        make_node("Shape", "y", "shape"),
        make_node("Greater", "scores min_score", "passing"),
        make_node("NonZero", "passing", "indices"),
    ]
    operands = {
        "boxes": make_input(1, 50, 4),
        "logits": make_input(1, 3, 50),
        "limit": make_ints(9),
        "two": np.int64(2),
    }
    limits = {"iou": make_floats(0.3), "min_score": make_floats(min_score)}
    check_case(make_case("net", nodes, operands | limits, ["y", "shape", "indices", "scores"]), tmp_path)


def make_branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info(nodes[-1].output[0])])


def test_if_with_shape_dependent_condition_runs_natively(tmp_path):
    nodes = [
        make_node("Size", "x", "size"),
        make_node("Equal", "size one", "is_single"),
        make_node(
            "If",
            "is_single",
            "y",
            then_branch=make_branch(make_node("Neg", "x", "a")),
            else_branch=make_branch(make_node("Mul", "x x", "b")),
        ),
    ]
    for length, operator in [(1, "Neg"), (5, "Mul")]:
        assert operator in check_native_case(
            make_case("net", nodes, {"x": make_input(length), "one": make_ints(1)}), tmp_path
        )


@pytest.mark.parametrize("condition", [True, False])
def test_if_with_data_dependent_condition_may_change_shape(tmp_path, condition):
    branches = {
        "then_branch": make_branch(make_node("Neg", "x", "a")),
        "else_branch": make_branch(make_node("Size", "x", "n"), make_node("Cast", "n", "b", to=1)),
    }
    nodes = [make_node("If", "condition", "selected", **branches), make_node("Abs", "selected", "y")]
    check_case(
        make_case("net", nodes, {"x": make_input(3), "condition": GraphInput(np.array(condition))}), tmp_path
    )
