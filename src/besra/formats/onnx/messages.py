"""The fields of onnx.proto that the reader uses. Importing the `onnx` package can take seconds."""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from besra.formats.protobuf_schema import Schema, create_message, split_field

Proto: TypeAlias = Any
"""A message of onnx.proto."""

DATA_TYPES = """
    UNDEFINED FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64 COMPLEX64
    COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ UINT4 INT4 FLOAT4E2M1
""".split()  # noqa: SIM905
"""The names of `TensorProto.DataType`, by code."""


class AttributeType(IntEnum):
    """Each name is that of the field that holds the value."""

    f, i, s, t, g, floats, ints, strings, tensors = range(1, 10)


_ENTRY: Schema = {"key=1": str, "value=2": str}
_TENSOR: Schema = {
    "dims=1": [np.int64],
    "data_type=2": int,
    "float_data=4": [np.float32],
    "int32_data=5": [int],
    "int64_data=7": [np.int64],
    "name=8": str,
    "raw_data=9": bytes,
    "double_data=10": [float],
    "uint64_data=11": [np.int64],
    "external_data=13": [_ENTRY],
    "data_location=14": int,
}
_TENSOR_TYPE: Schema = {"elem_type=1": int, "shape=2": {"dim=1": [{"dim_value=1": np.int64}]}}
_VALUE_INFO: Schema = {"name=1": str, "type=2": {"tensor_type=1": _TENSOR_TYPE}}
_ATTRIBUTE: Schema = {
    "name=1": str,
    "f=2": np.float32,
    "i=3": np.int64,
    "s=4": bytes,
    "t=5": _TENSOR,
    "floats=7": [np.float32],
    "ints=8": [np.int64],
    "strings=9": [bytes],
    "tensors=10": [_TENSOR],
    "type=20": int,
}
_NODE: Schema = {
    "input=1": [str],
    "output=2": [str],
    "name=3": str,
    "op_type=4": str,
    "attribute=5": [_ATTRIBUTE],
    "domain=7": str,
}
_GRAPH: Schema = {
    "node=1": [_NODE],
    "initializer=5": [_TENSOR],
    "input=11": [_VALUE_INFO],
    "output=12": [_VALUE_INFO],
    "sparse_initializer=15": [bytes],
}
_ATTRIBUTE["g=6"] = _GRAPH
_MODEL: Schema = {
    "producer_name=2": str,
    "graph=7": _GRAPH,
    "opset_import=8": [{"domain=1": str, "version=2": np.int64}],
    "metadata_props=14": [_ENTRY],
}


def parse_model(content: bytes | memoryview) -> tuple[Proto, dict[int, memoryview]]:
    """Return the model, and by index its initializers' `raw_data`, as views of `content`."""
    model, views = create_message(_MODEL), {}
    for graph in split_field(memoryview(content), model, "graph"):
        for tensor in split_field(graph, model.graph, "initializer"):
            for data in split_field(tensor, model.graph.initializer.add(), "raw_data"):
                views[len(model.graph.initializer) - 1] = data
    return model, views
