"""ONNX's nodes, tensors and types as Python values."""

from contextlib import suppress
from typing import Any

import numpy as np

from besra.errors import Error, require
from besra.formats.onnx.messages import DATA_TYPES, AttributeType, Proto
from besra.graph import FLOAT, Array, Graph, Operator, Pin
from besra.graph.graph import Operand
from besra.graph.operators import Cast

STANDARD_DOMAINS = ("", "ai.onnx")

_DTYPES = {"FLOAT16": "<f2", "FLOAT": "<f4", "DOUBLE": "<f8", "BOOL": "?"} | {
    f"{sign}INT{8 * size}": f"<{kind}{size}"
    for sign, kind in (("", "i"), ("U", "u"))
    for size in (1, 2, 4, 8)
}
_DATA_FIELDS = {"f4": "float_data", "f8": "double_data", "i8": "int64_data"}
_DATA_FIELDS |= dict.fromkeys(["u4", "u8"], "uint64_data")
"""The field for a tensor's values without `raw_data`. For the other dtypes, `int32_data` has their bits."""


def to_dtype(code: int) -> np.dtype[Any]:
    name = DATA_TYPES[code] if 0 <= code < len(DATA_TYPES) else str(code)
    require(name in _DTYPES, f"data type {name} is unsupported; export the model in float32")
    return np.dtype(_DTYPES[name])


def to_array(tensor: Proto, raw_data: bytes | memoryview | None = None) -> Array:
    """`raw_data` replaces the tensor's field, and the result is a view of it."""
    dtype, shape = to_dtype(tensor.data_type), list(tensor.dims)
    raw_data = tensor.raw_data if raw_data is None else raw_data
    with suppress(ValueError):
        values = np.frombuffer(raw_data, dtype) if raw_data else _read_typed_field(tensor, dtype)
        if min(shape, default=0) >= 0:
            return values.reshape(shape)
    raise Error(f"the data is not {dtype} of shape {shape}; export the model again")


def _read_typed_field(tensor: Proto, dtype: np.dtype[Any]) -> Array:
    values = getattr(tensor, _DATA_FIELDS.get(dtype.str[1:], "int32_data"))
    if dtype in (np.float32, np.float64):
        return np.array(values, dtype)
    return np.array(values, np.int64).astype(f"u{dtype.itemsize}").view(dtype)


def is_float16(graph: Graph, pin: Pin) -> bool:
    """Check only inputs, casts and constants: their consumers get float32, so nothing else is float16."""
    if pin.layer.id == 0:
        return list(graph.inputs.values())[pin.output].dtype == np.float16
    if isinstance(pin.op, Cast):
        return pin.op.to == np.float16
    return pin.value is not None and pin.value.dtype == np.float16


def get_promoted(graph: Graph, name: str) -> Pin:
    """Return the tensor `name`, cast to float32 if it is float16."""
    pin = graph.names[name]
    return graph.add(Cast(FLOAT), pin, name=f"{name}/float32") if is_float16(graph, pin) else pin


class OnnxNode:
    """A node that is being translated. `pending_attrs` holds the attributes that are not yet handled."""

    def __init__(self, proto: Proto, graph: Graph, opset: int) -> None:
        if proto.domain in STANDARD_DOMAINS:
            proto.ClearField("domain")
        self.proto, self.graph, self.opset = proto, graph, opset
        self.type = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
        self.name: str = proto.name or next(iter(proto.output), "")
        self.inputs = [get_promoted(graph, name) if name else None for name in proto.input]
        self.pending_attrs = {attribute.name: attribute for attribute in proto.attribute}

    def __str__(self) -> str:
        return f"{self.type} {self.name!r}"

    def peek_attr(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value without marking it as handled."""
        return _decode_attribute(self.pending_attrs[name]) if name in self.pending_attrs else default

    def pop_attr(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value and mark it as handled. The caller must implement its effect."""
        return _decode_attribute(self.pending_attrs.pop(name)) if name in self.pending_attrs else default

    def require_attr(self, name: str, allowed: object) -> None:
        """Reject the attribute unless it is absent or has the one `allowed` value."""
        value = self.pop_attr(name, allowed)
        remedy = f"export the model with {name}={allowed!r}"
        require(value == allowed, f"{name}={value!r} is unsupported; {remedy}")

    def ignore_attrs(self, *names: str) -> None:
        """Discard attributes that cannot change the result."""
        for name in names:
            self.pending_attrs.pop(name, None)

    def get_input(self, index: int) -> Pin | None:
        """Return an optional input. Exporters omit one with an empty name or an empty constant."""
        pin = self.inputs[index] if index < len(self.inputs) else None
        return None if pin and pin.value is not None and pin.value.size == 0 else pin

    def get_operand(self, index: int, attribute: str, dtype: type = np.int64) -> Operand:
        """Return input `index`, or the `attribute` that it was in older opsets."""
        pin = self.get_input(index)
        value = None if pin else self.pop_attr(attribute)
        return pin if value is None else np.array(value, dtype)

    def has_runtime_input(self, *indices: int) -> bool:
        """Return whether any of these inputs is present and not constant."""
        return any(pin and pin.value is None for pin in map(self.get_input, indices))

    def get_constant(self, index: int, name: str) -> Any:
        """Return a number or tuple that is either attribute `name` or the constant input `index`."""
        pin = self.get_input(index)
        if pin is None:
            return self.pop_attr(name)
        if pin.value is None:
            raise Error(f"input {name!r} is computed at run time; export it as a constant")
        return tuple(pin.value.ravel().tolist()) if pin.value.ndim else pin.value.item()

    def add(self, op: Operator, *inputs: Operand, suffix: str = "") -> Pin:
        """Add the layer that carries the node's name or, with a `suffix`, an auxiliary one."""
        name = f"{self.name}/{suffix}" if suffix else self.name
        return self.graph.add(op, *inputs, name=name)


def _decode_attribute(attribute: Proto) -> Any:
    if isinstance(attribute, int | str | tuple):  # an upgraded node's attribute is already a Python value
        return attribute
    match attribute.type:
        case AttributeType.f | AttributeType.i | AttributeType.g:
            return getattr(attribute, AttributeType(attribute.type).name)
        case AttributeType.s:
            return attribute.s.decode(errors="replace")
        case AttributeType.t:
            return to_array(attribute.t)
        case AttributeType.floats | AttributeType.ints | AttributeType.strings:
            return tuple(getattr(attribute, AttributeType(attribute.type).name))
        case AttributeType.tensors:
            return tuple(map(to_array, attribute.tensors))
    raise Error(f"attribute {attribute.name!r} has an unsupported type; export the model without it")
