"""Protobuf schemas declared as dicts, so that a reader lists only the fields that it reads.

A field is declared by its default, or by its type if it has none. A list marks it as repeated, and
a dict is a nested message. The binary format needs field numbers, which follow the name: "blobs=7".

>>> schema = {"axis": 1, "group": int, "pool": EnumField("MAX AVE", "MAX"), "shape": {"dim": [int]}}
>>> read_fields(parse_text("pool: AVE shape { dim: 2 dim: 3 }", schema), schema)
namespace(axis=1, group=None, pool='AVE', shape=namespace(dim=(2, 3)))
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from besra.errors import Error

Schema: TypeAlias = dict[str, Any]
FieldValues: TypeAlias = SimpleNamespace

_MAX_VARINT_BYTES = 10
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 3: 0, 4: 0, 5: 4}
"""The bytes that follow a tag, for the wire types that have no varint."""
_SCALAR_TYPES = {
    bool: FieldDescriptorProto.TYPE_BOOL,
    int: FieldDescriptorProto.TYPE_INT32,
    float: FieldDescriptorProto.TYPE_DOUBLE,
    np.int64: FieldDescriptorProto.TYPE_INT64,
    np.float32: FieldDescriptorProto.TYPE_FLOAT,
    str: FieldDescriptorProto.TYPE_STRING,
    bytes: FieldDescriptorProto.TYPE_BYTES,
}


@dataclass(frozen=True)
class EnumField:
    """An enum field, whose values are read as their names."""

    names: str
    default: str | None = None
    first_number: int = 0


@dataclass(frozen=True)
class RestrictedField:
    """A field of which the reader supports only some values."""

    element_type: Any
    allowed: tuple[Any, ...]


def create_message(schema: Schema) -> Any:
    """Return an empty message with this schema, for protobuf to parse into."""
    file = FileDescriptorProto(name="declared.proto")
    _fill_descriptor(file.message_type.add(name="Net"), ".Net", schema, {})
    pool = DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return GetMessageClass(pool.FindMessageTypeByName("Net"))()


def split_field(content: memoryview, message: Message, name: str) -> list[memoryview]:
    """Merge `content` into `message`, except for the length-delimited field `name`. Return its values.

    They are views of `content`, whereas protobuf copies every value, and again on each access.
    """
    expected_tag = message.DESCRIPTOR.fields_by_name[name].number << 3 | _LENGTH_DELIMITED
    values, merged_offset, offset = [], 0, 0
    while offset < len(content):
        tag, start = _read_varint(content, offset)
        if not tag >> 3:  # otherwise, the zeros of an incomplete download would take minutes to skip
            raise DecodeError(f"the field at offset {offset} has the number 0")
        if tag & 7 in _FIXED_SIZES:
            length = _FIXED_SIZES[tag & 7]
        else:
            value, start = _read_varint(content, start)
            length = value if tag & 7 == _LENGTH_DELIMITED else 0
        if tag == expected_tag and start + length <= len(content):
            message.MergeFromString(content[merged_offset:offset].tobytes())
            values.append(content[start : start + length])
            merged_offset = start + length
        offset = start + length
    message.MergeFromString(content[merged_offset:].tobytes())
    return values


def _read_varint(content: memoryview, offset: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(content[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError(f"the varint at offset {offset} is truncated or too long")


def parse_text(text: str, schema: Schema) -> Any:
    """Parse a message in protobuf's text format, skipping the fields that `schema` does not declare."""
    remedy = "correct the line, or download the file again if it is truncated"
    try:
        return text_format.Parse(text, create_message(schema), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise Error(f"line {str(error).rstrip('.')}; {remedy}") from None
    except ValueError as error:
        raise Error(f"a value is out of range for its field ({error}); {remedy}") from None
    except RecursionError:
        raise Error("the messages are nested too deeply; check the braces") from None


def read_fields(message: Any, schema: Schema) -> FieldValues:
    """Return the fields as Python values: tuples where repeated, and the default or None where absent."""
    values = SimpleNamespace()
    for key, declared in schema.items():
        name = key.partition("=")[0]
        element_type, value = _get_element_type(declared), getattr(message, name)
        if isinstance(declared, list):
            value = tuple(_read_value(item, element_type) for item in value)
        elif isinstance(element_type, dict) or message.HasField(name):
            value = _read_value(value, element_type)
        elif isinstance(element_type, EnumField):
            value = element_type.default
        else:
            value = None if isinstance(element_type, type) else element_type
        setattr(values, name, value)
    return values


def _read_value(value: Any, element_type: Any) -> Any:
    if isinstance(element_type, EnumField):
        return element_type.names.split()[value - element_type.first_number]
    return read_fields(value, element_type) if isinstance(element_type, dict) else value


def _get_element_type(declared: Any) -> Any:
    """Return the declaration of a single value of the field."""
    if isinstance(declared, RestrictedField):
        return declared.element_type
    return declared[0] if isinstance(declared, list) else declared


def _fill_descriptor(
    message: DescriptorProto, scope: str, schema: Schema, type_names: dict[int, str]
) -> None:
    """`type_names` has the messages declared so far, by their schema's id, so schemas may be recursive."""
    for position, (key, declared) in enumerate(schema.items(), start=1):
        name, _, number = key.partition("=")
        field = message.field.add(name=name, number=int(number or position))
        field.label = field.LABEL_REPEATED if isinstance(declared, list) else field.LABEL_OPTIONAL
        element_type, type_name = _get_element_type(declared), name.title().replace("_", "")
        if isinstance(element_type, dict):
            field.type = field.TYPE_MESSAGE
            is_new = id(element_type) not in type_names
            field.type_name = type_names.setdefault(id(element_type), f"{scope}.{type_name}")
            if is_new:
                nested = message.nested_type.add(name=type_name)
                _fill_descriptor(nested, field.type_name, element_type, type_names)
        elif isinstance(element_type, EnumField):
            field.type, field.type_name = field.TYPE_ENUM, f"{scope}.{type_name}"
            enum = message.enum_type.add(name=type_name)
            for value, label in enumerate(element_type.names.split(), start=element_type.first_number):
                enum.value.add(name=label, number=value)
        else:
            field.type = _SCALAR_TYPES[element_type if isinstance(element_type, type) else type(element_type)]
