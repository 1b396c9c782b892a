"""Parses the nodes of a GraphDef, in binary or text format."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError, Message

from besra.errors import Error, error_context, require
from besra.formats.diagnostics import require_text, require_utf8
from besra.formats.protobuf_schema import EnumField, Schema, create_message, parse_text
from besra.graph import FLOAT, Array
from besra.graph.graph import check_constant_size
from besra.support.files import LoadedFile

_TYPE_NAMES = """
    DT_INVALID DT_FLOAT DT_DOUBLE DT_INT32 DT_UINT8 DT_INT16 DT_INT8 DT_STRING DT_COMPLEX64 DT_INT64 DT_BOOL
    DT_QINT8 DT_QUINT8 DT_QINT32 DT_BFLOAT16 DT_QINT16 DT_QUINT16 DT_UINT16 DT_COMPLEX128 DT_HALF DT_RESOURCE
    """
_DTYPES = {1: "f4", 2: "f8", 3: "i4", 4: "u1", 5: "i2", 6: "i1", 9: "i8", 10: "?", 12: "u1", 19: "f2"}
_VALUE_FIELDS = ("float_val", "double_val", "int_val", "int64_val", "bool_val")

_TYPE = EnumField(_TYPE_NAMES)
_SHAPE: Schema = {"dim=2": [{"size": np.int64}]}
_TENSOR: Schema = {
    "dtype=1": _TYPE,
    "tensor_shape=2": _SHAPE,
    "tensor_content=4": bytes,
    "float_val=5": [np.float32],
    "double_val=6": [float],
    "int_val=7": [int],
    "int64_val=10": [np.int64],
    "bool_val=11": [bool],
    "half_val=13": [int],
}
_ATTRIBUTE: Schema = {
    "list=1": {"s=2": [bytes], "i=3": [np.int64], "f=4": [np.float32], "b=5": [bool]},
    "s=2": bytes,
    "i=3": np.int64,
    "f=4": np.float32,
    "b=5": bool,
    "type=6": _TYPE,
    "shape=7": _SHAPE,
    "tensor=8": _TENSOR,
}
_NODE: Schema = {"name": "", "op": "", "input": [str], "attr=5": [{"key": "", "value": _ATTRIBUTE}]}
GRAPH_DEF: Schema = {"node": [_NODE]}

_IGNORED_ATTRIBUTES = frozenset(
    """
    T U N SrcT Tidx Tshape Tdim Tperm Tlen Tmultiples Tpaddings Tblock_shape Tcrops Tindices Tparams Taxis
    Index index_type Truncate use_cudnn_on_gpu validate_indices exponential_avg_factor
    grad_a grad_b grad_x grad_y
    """.split()  # noqa: SIM905
)
"""Types and counts that the inputs imply, and settings for training or for an implementation."""


class TensorId(NamedTuple):
    """One output of one node."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


@dataclass(frozen=True)
class TfNode:
    name: str
    op: str
    inputs: tuple[TensorId, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    """Values from a file are decoded lazily, since only those of the nodes that run must be valid."""

    def decode_attributes(self) -> dict[str, Any]:
        values = {name: self.decode_attribute(name) for name in self.attributes}
        return {name: value for name, value in values.items() if value is not None}

    def decode_attribute(self, name: str) -> Any:
        value = self.attributes.get(name)
        return _decode_attribute(value) if isinstance(value, Message) else value

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"


NodeMap: TypeAlias = dict[str, TfNode]


def read_pb(file: LoadedFile) -> NodeMap:
    message = create_message(GRAPH_DEF)
    with error_context(file):
        is_saved_model = file.content[:3] == b"\x08\x01\x12"
        require(not is_saved_model, "the file is a SavedModel; freeze it, or convert it to ONNX or TFLite")
        try:
            message.ParseFromString(file.content)
        except DecodeError:
            raise Error("the file is truncated or not a frozen graph; download or export it again") from None
        return _parse_nodes(message)


def read_pbtxt(file: LoadedFile) -> NodeMap:
    with error_context(file):
        require_text(file.text, "pbtxt")
        return _parse_nodes(parse_text(file.text, GRAPH_DEF))


def _parse_nodes(message: Any) -> NodeMap:
    require(message.node, "the file has no nodes; pass a frozen graph, and the pbtxt generated from it")
    return {node.name: _parse_node(node) for node in message.node}


def _parse_node(message: Any) -> TfNode:
    require_utf8([message.name, message.op, *message.input, *(x.key for x in message.attr)])
    inputs = [name for name in message.input if not name.startswith("^")]  # skip control dependencies
    attributes = {
        x.key: x.value for x in message.attr if x.key not in _IGNORED_ATTRIBUTES and x.key[:1] != "_"
    }
    return TfNode(message.name, message.op, tuple(map(_parse_tensor_id, inputs)), attributes)


def _parse_tensor_id(name: str) -> TensorId:
    node, _, output = name.rpartition(":")
    return TensorId(node, int(output)) if node and output.isdecimal() and len(output) < 10 else TensorId(name)


def _decode_attribute(message: Any) -> Any:
    for descriptor, value in message.ListFields():
        match descriptor.name:
            case "list":
                return tuple(item for _, items in value.ListFields() for item in items)
            case "s":
                return value.decode(errors="replace")
            case "type":
                return _promote_dtype(_decode_dtype(value))
            case "shape":
                return tuple(axis.size if axis.size > 0 else None for axis in value.dim)
            case "tensor":
                array = _decode_tensor(value)
                return array.astype(_promote_dtype(array.dtype), copy=False)
        return value
    return None


def _decode_dtype(number: int) -> np.dtype[Any]:
    require(number in _DTYPES, f"type {_TYPE_NAMES.split()[number]} is unsupported; export with float32")
    return np.dtype(_DTYPES[number])


def _promote_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A float16 graph runs in float32, from its inputs to its outputs."""
    return FLOAT if dtype == np.float16 else dtype


def _decode_tensor(message: Any) -> Array:
    dtype, content = _decode_dtype(message.dtype), message.tensor_content
    shape = [axis.size for axis in message.tensor_shape.dim]
    size = math.prod(shape)
    check_constant_size(shape, len(content))
    if content:
        require(len(content) == size * dtype.itemsize, f"{len(content)} bytes do not match shape {shape}")
        return np.frombuffer(content, dtype).reshape(shape)
    repeated = [value for name in _VALUE_FIELDS for value in getattr(message, name)]
    float16_values = np.array(message.half_val).astype(np.uint16).view(np.float16)
    values = np.array(repeated or float16_values).astype(dtype)
    require(len(values) <= size, f"{len(values)} values are too many for shape {shape}")
    # The last value is repeated to fill the tensor.
    return np.pad(values, (0, size - len(values)), "edge" if len(values) else "constant").reshape(shape)


def find_ancestors(nodes: NodeMap, targets: list[str]) -> list[TfNode]:
    """Return `targets` and the nodes that they depend on, in topological order."""
    ordered: NodeMap = {}
    stack, visited = targets[::-1], set()
    cause = "the frozen graph is incomplete, or the pbtxt belongs to another one"
    while stack:
        node = nodes[stack[-1]]
        unresolved = [source.node for source in node.inputs if source.node not in ordered]
        if node.name in visited or not unresolved:  # a cycle is rejected later, by its operators or its order
            ordered.setdefault(stack.pop(), node)
            continue
        for name in unresolved:
            require(name in nodes, f"{node}: input {name!r} is missing; {cause}")
        visited.add(node.name)
        stack += [name for name in unresolved[::-1] if name not in visited]
    return list(ordered.values())
