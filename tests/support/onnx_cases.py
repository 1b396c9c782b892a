"""Small ONNX models, mostly of one operator, with edge-case attributes and in several opsets.

Every way of running a graph is compared with ONNX Runtime on all of `CASES`:

    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_engine(case, tmp_path):
        actual = run_model(save_model(case.model, tmp_path), case.inputs)
        assert_matches(actual, run_onnx_runtime(case.model, case.inputs))
"""

import itertools
import os
from typing import NamedTuple

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

INT64_MAX = np.iinfo(np.int64).max
_rng = np.random.default_rng(0)


class OnnxCase(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]

    def __str__(self):
        return self.name


class GraphInput(NamedTuple):
    """An operand that is a graph input. Plain arrays become initializers."""

    data: np.ndarray


def make_weights(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def make_input(*shape):
    return GraphInput(make_weights(*shape) * np.float32(2))


def make_positive_input(*shape):
    return GraphInput(np.abs(make_weights(*shape)) + np.float32(0.1))


def make_ints(*values):
    return np.array(values, np.int64)


def make_floats(*values):
    return np.array(values, np.float32)


def make_node(op_type, inputs, outputs, **attributes):
    """Return a node. `inputs` and `outputs` are space-separated tensor names."""
    return helper.make_node(op_type, inputs.split(), outputs.split(), **attributes)


def make_case(name, nodes, operands, outputs=("y",), opset=17):
    inputs = {key: value.data for key, value in operands.items() if isinstance(value, GraphInput)}
    graph = helper.make_graph(
        nodes,
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for key, value in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(key) for key in outputs],
        [numpy_helper.from_array(np.asarray(v), key) for key, v in operands.items() if key not in inputs],
    )
    return OnnxCase(
        name, helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)]), inputs
    )


def make_op_case(op_type, *operands, opset=17, outputs=1, **attributes):
    """Return a case with one node, named "layer". An operand of None is an omitted input."""
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    results = ["y", *(f"y{index}" for index in range(1, outputs))]
    attrs = [f"{key}={value}" for key, value in attributes.items()]
    return make_case(
        "-".join([op_type, f"opset{opset}", *attrs]).replace(" ", ""),
        [helper.make_node(op_type, names, results, "layer", **attributes)],
        {name: operand for name, operand in zip(names, operands, strict=True) if name},
        results,
        opset,
    )


def save_model(model, directory):
    path = directory / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def run_onnx_runtime(model, inputs):
    """Return ONNX Runtime's outputs by name, for a model or its path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_matches(actual, expected, tolerance=1e-5):
    """Require equal names, shapes and types. Floats must agree to `tolerance` in relative L2 norm."""
    assert list(actual) == list(expected)
    for name, expected_value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (expected_value.shape, expected_value.dtype), name
        if expected_value.dtype.kind == "f":
            expected_value = expected_value.astype(np.float64)
            assert np.linalg.norm(actual[name] - expected_value) <= tolerance * np.linalg.norm(
                expected_value
            ), name
        else:
            np.testing.assert_array_equal(actual[name], expected_value, name)


def _generate_elementwise():
    image = (2, 5, 3, 7)
    activations = ("Sigmoid", "Tanh", "Softplus", "Elu", "HardSwish", "HardSigmoid", "Relu", "LeakyRelu")
    for op_type in ("Identity", "Exp", *activations):
        yield make_op_case(op_type, make_input(*image))
    for op_type in ("Neg", "Abs", "Floor", "Ceil"):
        yield make_op_case(op_type, make_input(3, 19))
    for op_type in ("Log", "Sqrt", "Reciprocal"):
        yield make_op_case(op_type, make_positive_input(*image))
    for op_type in activations:
        yield make_op_case(op_type, GraphInput(make_floats(-200, -89, -20, -1e-6, 0, 1e-6, 20, 89, 200)))
    yield make_op_case("Swish", make_input(*image), opset=24)
    yield make_op_case("LeakyRelu", make_input(*image), alpha=1.5)
    yield make_op_case("Elu", make_input(*image), alpha=0.3)
    yield make_op_case("HardSigmoid", make_input(*image), alpha=0.4, beta=0.25)
    yield make_op_case("Clip", make_input(*image), opset=9, min=0.0, max=1.5)
    yield make_op_case("Clip", make_input(*image), np.float32(-1))
    yield make_op_case("Clip", make_input(*image), None, np.float32(0))
    yield make_op_case("Clip", make_input(*image), np.float32(1), np.float32(-1))
    yield make_op_case("Clip", GraphInput(make_ints(-3, 2, 2**53 + 1)), np.int64(0))
    yield make_op_case("Dropout", make_input(*image), opset=9, ratio=0.5)
    yield make_op_case("Dropout", make_input(*image), np.float32(0.5), np.False_)
    yield make_op_case("Cast", make_input(4, 9), to=TensorProto.INT64)
    yield make_op_case(
        "Cast", GraphInput(np.arange(210, dtype=np.uint8).reshape(image)), to=TensorProto.FLOAT
    )
    yield make_op_case("Cast", GraphInput(make_weights(*image).astype(np.float16)), to=TensorProto.FLOAT)
    for op_type in ("Add", "Sub", "Mul", "Div", "Max", "Min"):
        yield make_op_case(op_type, make_input(*image), make_input(*image))
        yield make_op_case(op_type, make_input(*image), make_weights(5, 1, 1))
        yield make_op_case(op_type, make_weights(), make_input(*image))
        yield make_op_case(op_type, make_input(2, 1, 7), make_input(3, 1))
    yield make_op_case("Mul", make_input(*image), make_input(2, 5, 1, 1))
    yield make_op_case("Add", make_input(*image), make_weights(7))
    yield make_op_case(
        "Div", GraphInput(make_ints(7, -7, 7, -7, 6, 2**53 + 1)), make_ints(2, 2, -2, -2, -3, 1)
    )
    yield make_op_case("Pow", make_input(*image), np.float32(2))
    yield make_op_case("Pow", make_input(*image), np.int64(3))
    yield make_op_case("Pow", make_positive_input(*image), make_input(3, 7))
    yield make_op_case("PRelu", make_input(*image), make_weights(5, 1, 1))
    for op_type, count in itertools.product(("Sum", "Max", "Min"), (1, 4)):
        yield make_op_case(op_type, *(make_input(*image[index:]) for index in range(count)))
    yield make_op_case("Equal", GraphInput(make_ints(1, 2, 3)), make_ints(1, 3).reshape(2, 1))
    yield make_op_case("Where", make_weights(3, 1) > 0, make_input(3, 4), make_weights(4))


def _generate_conv_pool():
    yield make_op_case(
        "Conv",
        make_input(1, 3, 9, 11),
        make_weights(8, 3, 3, 3),
        make_weights(8),
        pads=[1, 1, 1, 1],
        strides=[2, 2],
    )
    yield make_op_case(
        "Conv", make_input(2, 17, 5, 7), make_weights(33, 17, 1, 1), make_weights(33), kernel_shape=[1, 1]
    )
    yield make_op_case(
        "Conv", make_input(1, 4, 9, 8), make_weights(5, 4, 2, 3), pads=[0, 2, 1, 0], strides=[3, 1]
    )
    yield make_op_case(
        "Conv", make_input(1, 4, 11, 12), make_weights(6, 4, 3, 3), dilations=[2, 3], pads=[2, 3, 2, 3]
    )
    yield make_op_case("Conv", make_input(2, 6, 6, 5), make_weights(9, 2, 3, 3), make_weights(9), group=3)
    yield make_op_case(
        "Conv",
        make_input(1, 19, 8, 9),
        make_weights(19, 1, 5, 5),
        make_weights(19),
        group=19,
        pads=[2, 2, 2, 2],
    )
    yield make_op_case("Conv", make_input(1, 4, 8, 9), make_weights(8, 1, 3, 3), group=4, strides=[2, 2])
    yield make_op_case(
        "Conv", make_input(1, 2, 1, 1), make_weights(3, 2, 1, 1), make_weights(3), pads=[2, 2, 2, 2]
    )
    yield make_op_case("Conv", make_input(1, 2, 5, 5), make_input(3, 2, 3, 3), make_input(3))
    for auto_pad in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        attrs = {"auto_pad": auto_pad, "strides": [2, 3]}
        yield make_op_case("Conv", make_input(1, 3, 8, 10), make_weights(4, 3, 3, 4), **attrs)
        yield make_op_case("Conv", make_input(1, 3, 8, 9), make_weights(4, 3, 1, 1), **attrs)
        yield make_op_case("ConvTranspose", make_input(1, 3, 4, 5), make_weights(3, 4, 3, 4), **attrs)
        yield make_op_case("MaxPool", make_input(1, 3, 8, 10), kernel_shape=[3, 4], **attrs)
        yield make_op_case("AveragePool", make_input(1, 3, 8, 10), kernel_shape=[3, 4], **attrs)
    yield make_op_case(
        "ConvTranspose", make_input(2, 5, 4, 3), make_weights(5, 7, 2, 2), make_weights(7), strides=[2, 2]
    )
    yield make_op_case(
        "ConvTranspose",
        make_input(1, 4, 4, 3),
        make_weights(4, 1, 4, 4),
        group=4,
        strides=[2, 2],
        pads=[1] * 4,
    )
    yield make_op_case(
        "ConvTranspose",
        *(make_input(1, 4, 4, 5), make_weights(4, 3, 3, 2), make_weights(6)),
        **{
            "group": 2,
            "strides": [2, 3],
            "dilations": [2, 1],
            "pads": [1, 0, 2, 1],
            "output_padding": [1, 2],
        },
    )
    yield make_op_case("MaxPool", make_input(1, 17, 6, 7), opset=7, kernel_shape=[5, 5], pads=[2, 2, 2, 2])
    yield make_op_case(
        "MaxPool", GraphInput(-make_positive_input(1, 2, 5, 5).data), kernel_shape=[3, 3], pads=[1, 0, 2, 1]
    )
    yield make_op_case(
        "MaxPool", make_input(1, 3, 9, 9), kernel_shape=[2, 3], dilations=[3, 2], pads=[1, 1, 1, 1]
    )
    yield make_op_case(
        "AveragePool", make_input(1, 3, 9, 9), opset=19, kernel_shape=[2, 3], dilations=[3, 2], pads=[1] * 4
    )
    partial_windows = [
        {"kernel_shape": [3, 3], "strides": [2, 2]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1]},  # One would start in the padding.
        {"kernel_shape": [7, 1], "strides": [2, 4]},
    ]
    for attrs in partial_windows:
        yield make_op_case("MaxPool", make_input(2, 3, 6, 7), opset=22, ceil_mode=1, **attrs)
        for include_pad in (0, 1):
            yield make_op_case(
                "AveragePool",
                make_input(2, 3, 6, 7),
                opset=22,
                ceil_mode=1,
                count_include_pad=include_pad,
                **attrs,
            )


def _generate_reductions():
    for shape in [(2, 5, 3, 4), (3, 5)]:
        statistics = make_weights(5), make_weights(5), make_weights(5), make_positive_input(5).data
        yield make_op_case("BatchNormalization", make_input(*shape), *statistics, epsilon=0.01, momentum=0.5)
    yield make_op_case("BatchNormalization", make_input(1, 5, 2, 2), *statistics, opset=7, spatial=1)
    yield make_op_case("LRN", make_input(2, 7, 3, 4), size=5, alpha=0.3, beta=0.6, bias=2.0)
    yield make_op_case("LRN", make_input(1, 4, 3, 4), size=3)
    for opset in (11, 13):
        yield make_op_case("Softmax", make_input(2, 3, 4, 5), opset=opset)
        for axis in (0, 1, 2, 3, -1, -2):
            yield make_op_case("Softmax", make_input(2, 3, 4, 5), opset=opset, axis=axis)
    yield make_op_case("Softmax", GraphInput(make_weights(3, 21) * 100))
    for op_type in ("ReduceSum", "ReduceMean", "ReduceMax"):
        yield make_op_case(op_type, make_input(2, 3, 4, 5), opset=11, axes=[3, 1], keepdims=0)
        yield make_op_case(op_type, make_input(2, 3, 4, 5), make_ints(-1), opset=18)
        yield make_op_case(op_type, make_input(2, 3, 4, 5), make_ints(1), opset=18)
        yield make_op_case(op_type, make_input(2, 3, 4), opset=18, keepdims=0)
    yield make_op_case("ReduceSum", make_input(2, 3), make_ints(), noop_with_empty_axes=1)
    yield make_op_case("ReduceSum", GraphInput(np.int32([[1, 2], [3, 4]])), make_ints())
    yield make_op_case("GlobalAveragePool", make_input(2, 19, 5, 3))
    yield make_op_case("GlobalMaxPool", make_input(2, 19, 5, 3))
    for a, b in [
        ((3, 4), (4, 5)),
        ((2, 1, 3, 17), (4, 17, 5)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((4,), (4,)),
    ]:
        yield make_op_case("MatMul", make_input(*a), make_input(*b))
    yield make_op_case("MatMul", make_input(2, 7, 8), make_weights(8, 3))
    yield make_op_case("Gemm", make_input(2, 9), make_weights(5, 9), make_weights(5), transB=1)
    yield make_op_case(
        "Gemm", make_input(9, 2), make_weights(9, 5), make_input(2, 1), transA=1, alpha=0.5, beta=-2.0
    )
    yield make_op_case("Gemm", make_input(2, 9), make_weights(9, 5), beta=0.5)


def _generate_resampling():
    half_pixel_modes = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for coordinates in (*half_pixel_modes, "align_corners", "asymmetric"):
        attrs = {"opset": 19, "coordinate_transformation_mode": coordinates}
        for mode in ("nearest", "linear", "cubic"):
            yield make_op_case(
                "Resize", make_input(2, 3, 5, 7), None, make_floats(1, 1, 1.7, 0.6), mode=mode, **attrs
            )
            yield make_op_case(
                "Resize", make_input(1, 3, 5, 7), None, None, make_ints(1, 3, 1, 16), mode=mode, **attrs
            )
    for coordinates in ("half_pixel", "asymmetric", "tf_half_pixel_for_nn"):
        for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
            attrs = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
            yield make_op_case(
                "Resize", make_input(1, 2, 6, 8), make_floats(), make_floats(1, 1, 2, 0.5), opset=11, **attrs
            )
    for rounding in ("round_prefer_floor", "round_prefer_ceil"):  # Ties that are inexact in float32.
        attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        yield make_op_case("Resize", make_input(1, 1, 20, 7), None, None, make_ints(1, 1, 24, 38), **attrs)
    yield make_op_case(
        "Resize",
        make_input(1, 2, 3, 4),
        make_floats(),
        make_floats(),
        make_ints(1, 2, 7, 4),
        opset=11,
        mode="linear",
    )
    cubic_attrs = {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}
    yield make_op_case("Resize", make_input(1, 2, 5, 4), None, None, make_ints(1, 2, 3, 9), **cubic_attrs)
    yield make_op_case("Resize", make_input(1, 2, 3, 4), None, None, make_ints(5, 9), opset=18, axes=[2, 3])
    for mode in ("nearest", "linear"):
        yield make_op_case("Resize", make_input(1, 2, 5, 8), make_floats(1, 1, 1.5, 0.6), opset=10, mode=mode)
        yield make_op_case("Upsample", make_input(1, 2, 3, 4), make_floats(1, 1, 2, 2.5), opset=9, mode=mode)
        yield make_op_case(
            "Upsample", make_input(1, 2, 3, 4), opset=7, mode=mode, scales=[1.0, 1.0, 3.0, 2.0]
        )
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield make_op_case(
            "Pad", make_input(1, 3, 4, 5), make_ints(0, 0, 1, 2, 0, 0, 3, 0), opset=19, mode=mode
        )
        yield make_op_case("Pad", make_input(2, 6), make_ints(0, -2, 1, 2), opset=19, mode=mode)
    yield make_op_case("Pad", make_input(1, 3, 4, 5), opset=9, pads=[0, 1, 0, 1, 0, 2, 1, 0], value=1.5)
    yield make_op_case(
        "Pad", make_input(1, 3, 4, 5), make_ints(1, -1, 2, 3), np.float32(-2), make_ints(-1, 1), opset=18
    )


def _generate_movement():
    image = (2, 6, 4, 5)
    for shape in [(0, -1, 5), (2, 2, 3, 0, 1, 4), (-1,), (2, 3, 8, 5)]:
        yield make_op_case("Reshape", make_input(*image), make_ints(*shape))
    yield make_op_case("Reshape", make_input(1, 1), make_ints())
    yield make_op_case("Reshape", make_input(0, 3), make_ints(3, 0), allowzero=1)
    for axis in (0, 1, -1, 4):
        yield make_op_case("Flatten", make_input(*image), axis=axis)
    yield make_op_case("Squeeze", make_input(1, 3, 1, 2))
    yield make_op_case("Squeeze", make_input(1, 3, 1, 2), make_ints(-2))
    yield make_op_case("Squeeze", make_input(1, 3, 1, 2), opset=11, axes=[0])
    yield make_op_case("Unsqueeze", make_input(3, 2), make_ints(-1, 0, 2))
    yield make_op_case("Unsqueeze", make_input(3, 2), opset=9, axes=[1])
    yield make_op_case("Transpose", make_input(*image))
    for perm in [(0, 2, 3, 1), (0, 3, 1, 2), (1, 0, 2, 3)]:
        yield make_op_case("Transpose", make_input(*image), perm=perm)
    yield make_op_case(
        "Concat", make_input(*image), make_weights(2, 1, 4, 5), make_input(2, 17, 4, 5), axis=1
    )
    yield make_op_case("Concat", make_input(*image), make_input(2, 6, 1, 5), axis=-2)
    yield make_op_case("Concat", make_input(2, 3), make_weights(0, 3), make_input(1, 3), axis=0)
    yield make_op_case("Split", make_input(*image), outputs=2)
    yield make_op_case("Split", make_input(*image), opset=11, outputs=2, axis=1, split=[1, 5])
    yield make_op_case("Split", make_input(*image), make_ints(2, 1, 2), outputs=3, axis=-1)
    yield make_op_case("Split", make_input(*image), opset=18, outputs=3, axis=3, num_outputs=3)
    yield make_op_case("Slice", make_input(*image), opset=9, starts=[1, -3], ends=[100, -1], axes=[1, 3])
    yield make_op_case("Slice", make_input(*image), make_ints(1, 2), make_ints(2, INT64_MAX))
    yield make_op_case(
        "Slice",
        make_input(*image),
        make_ints(1, 0),
        make_ints(INT64_MAX, INT64_MAX),
        make_ints(-1, 2),
        make_ints(2, 2),
    )
    for start, end, step in [(-1, -INT64_MAX, -1), (100, 0, -2), (-100, -200, -1), (4, 2, 1), (1, 6, 2**40)]:
        yield make_op_case(
            "Slice", make_input(*image), make_ints(start), make_ints(end), make_ints(1), make_ints(step)
        )
    yield make_op_case("Gather", make_input(*image), np.int64(-1))
    yield make_op_case("Gather", make_input(*image), make_ints(5, 0, -2, 0), axis=1)
    yield make_op_case("Gather", make_input(*image), np.int32([[0, 1], [4, 3]]), axis=-1)
    yield make_op_case("Gather", make_input(5, 3), GraphInput(make_ints(4, -5, 2)))
    yield make_op_case("Expand", make_input(3, 1), make_ints(2, 1, 4))
    yield make_op_case("Tile", make_input(1, 2, 3, 2), make_ints(2, 1, 2, 3))
    for mode in ("DCR", "CRD"):
        yield make_op_case("DepthToSpace", make_input(2, 12, 3, 2), blocksize=2, mode=mode)
    yield make_op_case("SpaceToDepth", make_input(2, 2, 6, 9), blocksize=3)


def _generate_shape_arithmetic():
    yield make_op_case("Shape", make_input(2, 3, 4))
    yield make_op_case("Shape", make_input(2, 3, 4), start=-2, end=9)
    yield make_op_case("ConstantOfShape", make_ints(2, 3))
    yield make_op_case("ConstantOfShape", make_ints(2), value=numpy_helper.from_array(make_ints(7)))._replace(
        name="Sevens"
    )
    yield make_op_case("Range", np.int64(10), np.int64(3), np.int64(-3))
    yield make_op_case("Range", np.float32(0.5), np.float32(2.6), np.float32(0.25))
    yield make_op_case("Constant", value_floats=[1.0, 2.5])
    yield make_op_case("Constant", value_int=3)
    yield make_case(
        "PyTorchView",
        [
            make_node("Shape", "x", "shape"),
            make_node("Gather", "shape zero", "batch"),
            make_node("Unsqueeze", "batch axes", "leading"),
            make_node("Concat", "leading rest", "target", axis=0),
            make_node("Reshape", "x target", "y"),
        ],
        {"x": make_input(2, 6, 2, 3), "zero": np.int64(0), "axes": make_ints(0), "rest": make_ints(-1, 4)},
    )
    yield make_case(
        "PyTorchExpand",
        [
            make_node("Equal", "sizes open", "kept"),
            make_node("Where", "kept one sizes", "target"),
            make_node("Expand", "x target", "y"),
        ],
        {"x": make_input(3, 1), "sizes": make_ints(2, -1, 4), "open": make_ints(-1), "one": make_ints(1)},
    )


CASES = [
    *_generate_elementwise(),
    *_generate_conv_pool(),
    *_generate_reductions(),
    *_generate_resampling(),
    *_generate_movement(),
    *_generate_shape_arithmetic(),
]
