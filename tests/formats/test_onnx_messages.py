"""The reader's own declarations of ONNX's messages and schemas agree with the `onnx` package."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from besra import formats
from besra.formats.onnx import OPERATORS
from besra.formats.onnx.messages import DATA_TYPES, parse_model
from besra.formats.onnx.node import to_array
from besra.formats.onnx.signatures import get_attribute_type, get_signature
from besra.support.files import LoadedFile
from tests.support.engine import run_python
from tests.support.onnx_cases import make_input, make_op_case, make_weights, save_model

UNSUPPORTED_ATTRIBUTES = {"sparse_value", "value_strings"}
NEEDLESS_ATTRIBUTES = {"BatchNormalization": {"consumed_inputs"}, "Constant": {"value"}}
"""Required by the first schema, though the reader does not rely on them."""


def test_signatures_match_every_schema_version():
    schemas = [x for x in onnx.defs.get_all_schemas_with_history() if x.name in OPERATORS and not x.domain]
    assert len(schemas) > 300
    for schema in schemas:
        name, opset = schema.name, schema.since_version
        required = {key for key, x in schema.attributes.items() if x.required}
        required -= NEEDLESS_ATTRIBUTES.get(name, set())
        expected = schema.min_input, schema.max_input if schema.max_input < 100 else None, sorted(required)
        assert get_signature(name, opset) == expected, (name, opset)
        for key in schema.attributes.keys() - UNSUPPORTED_ATTRIBUTES:
            assert get_attribute_type(name, opset, key) == int(schema.attributes[key].type), (name, key)


def test_data_type_codes():
    assert [onnx.TensorProto.DataType.Name(code) for code in range(len(DATA_TYPES))] == DATA_TYPES


@pytest.mark.parametrize("is_raw", [False, True])
def test_tensors_decode_as_in_onnx(is_raw):
    values = np.array([[0, 1, -1], [-100, 2**31, 2**40 + 1]])
    arrays = [values.astype(dtype) for dtype in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")]
    arrays += [(values % 101 / -7).astype(dtype) for dtype in ("f2", "f4", "f8")] + [np.zeros((0, 2), "f4")]
    codes = [helper.np_dtype_to_tensor_dtype(x.dtype) for x in arrays]
    tensors = [
        helper.make_tensor("x", code, x.shape, x.tobytes() if is_raw else x.ravel().tolist(), is_raw)
        for code, x in zip(codes, arrays, strict=True)
    ]
    model, views = parse_model(
        helper.make_model(helper.make_graph([], "", [], [], tensors)).SerializeToString()
    )
    for index, (actual, expected) in enumerate(zip(model.graph.initializer, tensors, strict=True)):
        actual = to_array(actual, views.get(index))
        np.testing.assert_array_equal(actual, numpy_helper.to_array(expected), strict=True)


def test_the_zeros_of_an_incomplete_download_are_refused_at_their_start():
    with pytest.raises(DecodeError, match="offset 2 has the number 0"):
        parse_model(b"\x08\x07" + bytes(1000))


def test_weights_are_views_of_the_file_and_onnx_is_not_imported(tmp_path):
    path = save_model(make_op_case("Conv", make_input(1, 2, 4, 4), make_weights(3, 2, 1, 1)).model, tmp_path)
    file = LoadedFile.read(path)
    weights = formats.read_model(file).outputs["y"].layer.inputs[1].value
    assert np.shares_memory(weights, np.frombuffer(file.content, np.uint8))
    script = "import sys, besra.formats; besra.formats.read_model(sys.argv[1]); print('onnx' in sys.modules)"
    assert run_python(script, path).strip() == "False"
