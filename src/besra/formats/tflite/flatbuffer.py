"""FlatBuffers tables, read by field number so that no generated schema is needed."""

import struct
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from flatbuffers import flexbuffers, table

from besra.errors import Error, require
from besra.graph import Array

DAMAGED = "the file is truncated or damaged; download or export it again"
_MAX_DEPTH = 32

T = TypeVar("T")


@contextmanager
def guard_access() -> Iterator[None]:
    """Report an out-of-range offset or index as a damaged file: FlatBuffers are only checked on access.

    Wrap only the access itself, or a bug in the reader would be reported as damage.
    """
    try:
        yield
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise Error(DAMAGED) from error


def get_item(items: Sequence[T], index: int) -> T:
    """Return `items[index]` for an index from the file, where a negative one is invalid."""
    require(0 <= index < len(items), DAMAGED)
    return items[index]


class FlatBufferTable:
    @guard_access()
    def __init__(self, content: bytes | memoryview, reference: int = 0) -> None:
        """Open the table that the offset at byte `reference` points to. The one at 0 points to the root."""
        self._content = content
        self._table = table.Table(content, reference + struct.unpack_from("<I", content, reference)[0])

    @guard_access()
    def get_scalar(self, field: int, code: str, default: Any = 0) -> Any:
        """`code` is a format character of the `struct` module."""
        offset = self._get_offset(field)
        position = self._table.Pos + offset
        return struct.unpack_from(f"<{code}", self._content, position)[0] if offset else default

    @guard_access()
    def get_vector(self, field: int, code: str) -> Array:
        if not (offset := self._get_offset(field)):
            return np.empty(0, code)
        return np.frombuffer(self._content, code, self._table.VectorLen(offset), self._table.Vector(offset))

    def get_string(self, field: int) -> str:
        return self.get_vector(field, "B").tobytes().decode(errors="replace")

    def get_table(self, field: int) -> "FlatBufferTable":
        """Return a nested table, or an empty one if the field is absent."""
        offset = self._get_offset(field)
        return FlatBufferTable(self._content, self._table.Pos + offset) if offset else _EMPTY

    def get_tables(self, field: int) -> list["FlatBufferTable"]:
        count = len(self.get_vector(field, "I"))
        start = count and self._table.Vector(self._get_offset(field))
        return [FlatBufferTable(self._content, start + 4 * index) for index in range(count)]

    @guard_access()
    def _get_offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)


_EMPTY = FlatBufferTable(struct.pack("<IHHi", 8, 4, 4, 4))
"""A root offset, an empty vtable, and a table that refers to that vtable."""


@guard_access()
def parse_flexbuffer(packed: bytes) -> dict[str, Any]:
    """Decode a FlexBuffer map, within a budget: shared references could expand a few bytes without limit."""
    budget = 4 * len(packed)

    def consume_budget(amount: int, depth: int) -> None:
        nonlocal budget
        budget -= 1 + amount
        require(budget >= 0 and depth <= _MAX_DEPTH, "the options are damaged; export the model again")

    def decode_vector(vector: Any, depth: int) -> list[Any]:
        return [decode_value(vector[index], depth) for index in range(len(vector))]

    def decode_value(item: Any, depth: int) -> Any:
        if item.IsMap:
            keys = list(item.AsMap.Keys.Value)
            consume_budget(len(keys), depth)
            return dict(zip(keys, decode_vector(item.AsMap.Values, depth + 1), strict=True))
        if item.IsVector:
            consume_budget(0, depth)
            return decode_vector(item.AsVector, depth + 1)
        scalar = item.Value
        consume_budget(len(scalar) if isinstance(scalar, Sized) else 0, depth)
        return scalar

    return dict(decode_value(flexbuffers.GetRoot(packed), 0))
