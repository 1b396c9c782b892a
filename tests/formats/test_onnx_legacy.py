"""ONNX before opset 7, and irregular nodes, against ONNX Runtime's results for their modern equivalents."""

import numpy as np
import pytest
from onnx import TensorProto

import besra
from besra.formats import read_model
from tests.support.onnx_cases import (
    assert_matches,
    make_floats,
    make_input,
    make_ints,
    make_op_case,
    make_weights,
    run_onnx_runtime,
    save_model,
)
from tests.support.reference import compute_reference_outputs

X, MATRIX = make_input(2, 3, 4, 4), make_input(2, 3)
VECTOR, PLANE, WEIGHTS = make_weights(3), make_weights(3, 4), make_weights(3, 3)
STATISTICS = [np.abs(make_weights(3)) for _ in range(4)]
COLUMN = VECTOR[:, None, None]

EQUIVALENT_CASES = [
    (make_op_case("Add", X, VECTOR, opset=6, broadcast=1, axis=1), make_op_case("Add", X, COLUMN)),
    (make_op_case("Div", X, PLANE, opset=1, broadcast=1, axis=1), make_op_case("Div", X, PLANE[..., None])),
    (make_op_case("Sub", X, PLANE[0], opset=6, broadcast=1), make_op_case("Sub", X, PLANE[0])),
    (make_op_case("Less", X, VECTOR, opset=6, broadcast=1, axis=1), make_op_case("Less", X, COLUMN)),
    (make_op_case("PRelu", X, VECTOR, opset=6), make_op_case("PRelu", X, COLUMN)),
    (make_op_case("Relu", X, opset=1, consumed_inputs=[0]), make_op_case("Relu", X)),
    (make_op_case("Dropout", X, opset=6, is_test=1, ratio=0.5), make_op_case("Identity", X)),
    (
        make_op_case("Gemm", MATRIX, WEIGHTS, VECTOR, opset=6, broadcast=1),
        make_op_case("Gemm", MATRIX, WEIGHTS, VECTOR),
    ),
    (
        make_op_case("BatchNormalization", X, *STATISTICS, opset=6, is_test=1),
        make_op_case("BatchNormalization", X, *STATISTICS),
    ),
    (make_op_case("Reshape", X, opset=4, shape=[0, -1]), make_op_case("Reshape", X, make_ints(0, -1))),
    (make_op_case("Concat", X, X, opset=3), make_op_case("Concat", X, X, axis=1)),
    (make_op_case("Cast", X, opset=5, to="INT32"), make_op_case("Cast", X, to=TensorProto.INT32)),
    (
        make_op_case("Pad", MATRIX, opset=1, paddings=[0, 1, 2, 0]),
        make_op_case("Pad", MATRIX, make_ints(0, 1, 2, 0)),
    ),
    (
        make_op_case("Tile", MATRIX, make_ints(3), make_ints(-1), opset=1),
        make_op_case("Tile", MATRIX, make_ints(1, 3)),
    ),
    (
        make_op_case("Upsample", X, opset=6, height_scale=2.0, width_scale=3.0, mode="bilinear"),
        make_op_case("Upsample", X, make_floats(1, 1, 2, 3), opset=9, mode="linear"),
    ),
    (make_op_case("ImageScaler", X, opset=8, bias=VECTOR.tolist()), make_op_case("Add", X, COLUMN)),
    (make_op_case("ImageScaler", X, opset=1, scale=0.5), make_op_case("Mul", X, np.float32(0.5))),
    (make_op_case("ReduceMean", X, opset=11, axes=1), make_op_case("ReduceMean", X, axes=[1])),
    (
        make_op_case("Upsample", X, opset=9, scales=[1.0, 1.0, 2.0, 2.0]),
        make_op_case("Upsample", X, make_floats(1, 1, 2, 2), opset=9),
    ),
    *(
        [make_op_case("ConvTranspose", X, make_weights(3, 2, 3, 3), strides=[2, 2], **attributes)] * 2
        for attributes in (
            {"output_shape": [8, 6]},
            {"output_shape": [10, 9]},
            {"output_shape": [8, 7], "auto_pad": "SAME_UPPER"},
        )
    ),
    [make_op_case("Einsum", make_input(3, 2, 3), equation="iji->ji")] * 2,
]


@pytest.mark.parametrize(("case", "equivalent"), EQUIVALENT_CASES, ids=[str(x) for x, _ in EQUIVALENT_CASES])
def test_node_matches_its_modern_equivalent(case, equivalent, tmp_path):
    actual = compute_reference_outputs(read_model(save_model(case.model, tmp_path)), case.inputs)
    assert_matches(actual, run_onnx_runtime(equivalent.model, equivalent.inputs))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (make_op_case("Add", X, PLANE, opset=6, broadcast=1, axis=3), r"\[3, 4\] does not fit"),
        (make_op_case("Cast", X, opset=5, to="REAL"), "'REAL' is unknown"),
        (make_op_case("Tile", X, make_ints(1, 2), make_ints(0), opset=1), "one number each"),
        (make_op_case("ImageScaler", X, opset=8, scale="2"), "'scale' has the wrong type"),
        (make_op_case("Add", X, VECTOR, opset=7, broadcast=1, axis=1), "'broadcast'. are unsupported"),
    ],
    ids=str,
)
def test_invalid_node_is_rejected(case, message, tmp_path):
    with pytest.raises(besra.Error, match=message):
        compute_reference_outputs(read_model(save_model(case.model, tmp_path)), case.inputs)
