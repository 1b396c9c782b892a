"""A TFLite file's tensors: their types, their quantization, and the data of constants."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.tflite.enums import TYPE_NAMES
from besra.formats.tflite.flatbuffer import DAMAGED, FlatBufferTable, get_item, guard_access
from besra.graph.graph import check_constant_size
from besra.graph.operator import MAX_RANK, Array, Shape

TYPES = {0: "f4", 1: "f2", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 9: "i1", 10: "f8"}
_INDEX_TYPES = {1: "i4", 2: "u2", 3: "u1"}


@dataclass(frozen=True)
class TfliteQuantization:
    """real = (value - zero_point) * scale, per tensor or per channel along `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int

    def get_operands(self, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        scale = np.array(self.scale, np.float32).squeeze()
        return scale, np.resize(np.array(self.zero_point or 0, dtype), scale.shape)


class TfliteTensor:
    def __init__(self, table: FlatBufferTable, index: int, buffers: list[memoryview]) -> None:
        self.name = table.get_string(3) or str(index)
        self.shape: Shape = tuple(table.get_vector(0, "i").tolist())
        self._type = table.get_scalar(1, "b")
        self._data = get_item(buffers, table.get_scalar(2, "I"))
        self._quantization = table.get_table(4)
        self._sparsity = table.get_table(6)
        signature = table.get_vector(7, "i").tolist() or self.shape
        self.declared_shape = tuple(length if length > 0 else None for length in signature)

    @property
    def unsupported_feature(self) -> str | None:
        if self._type not in TYPES:
            return f"tensor type {TYPE_NAMES.get(self._type, self._type)}"
        return "blockwise or custom quantization" if self._quantization.get_scalar(4, "B") else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """A float16 graph runs in float32, from its inputs to its outputs."""
        return np.dtype(np.float32 if np.dtype(TYPES[self._type]) == np.float16 else TYPES[self._type])

    @property
    def quantization(self) -> TfliteQuantization | None:
        scale = tuple(self._quantization.get_vector(2, "f").tolist())
        zero_point = tuple(self._quantization.get_vector(3, "q").tolist())
        if self.dtype.kind not in "iu" or not any(scale):
            return None
        limits = np.iinfo(self.dtype)
        require(all(limits.min <= value <= limits.max for value in zero_point), DAMAGED)
        # Old converters set a bias's axis to that of its weights.
        axis = self._quantization.get_scalar(6, "i") if len(scale) > 1 and len(self.shape) > 1 else 0
        return TfliteQuantization(scale, zero_point, axis)

    @property
    def is_constant(self) -> bool:
        return bool(self._data or self._sparsity.get_tables(2)) or 0 in self.shape

    @guard_access()
    def read_data(self) -> Array:
        values = np.frombuffer(self._data, TYPES[self._type]).astype(self.dtype, copy=False)
        if self._sparsity.get_tables(2):
            return _densify(values, self.shape, self._sparsity)
        return values.reshape(self.shape)


def _is_sparse(level: FlatBufferTable) -> bool:
    return bool(level.get_scalar(0, "b"))


def _read_indices(level: FlatBufferTable, field: int) -> Array:
    """Read a union, which occupies two fields: its type, then its value."""
    code = _INDEX_TYPES[level.get_scalar(field, "B")]
    return level.get_table(field + 1).get_vector(0, code).astype(np.int64)


def _densify(values: Array, shape: Shape, sparsity: FlatBufferTable) -> Array:
    """Expand a sparse tensor. `values` are the leaves of a tree with a level per axis and block axis.

    On a dense level, every node has all its children. A sparse level lists them, as in CSR.
    """
    check_constant_size(shape, values.size)
    order = sparsity.get_vector(0, "i").tolist()
    blocked_axes = sparsity.get_vector(1, "i")
    levels = sparsity.get_tables(2)
    require(len(levels) <= MAX_RANK, f"a sparse tensor has {len(levels)} levels; the limit is {MAX_RANK}")
    paths = np.zeros((1, 0), np.int64)
    for level in levels:
        if _is_sparse(level):
            counts: Any = np.diff(_read_indices(level, 2))
            indices = _read_indices(level, 4)
            total = np.broadcast_to(counts, len(paths)).sum()
            require(total == len(indices), f"a sparse level needs {total} indices, got {len(indices)}")
        else:
            counts = level.get_scalar(1, "i")
            # Each node has a value below it, or an entry in a later level's segments.
            limit = max([values.size, *(len(_read_indices(x, 2)) for x in levels if _is_sparse(x))])
            require(len(paths) * counts <= limit, "a sparse tensor's layout is larger than its data")
            counts = counts if len(paths) else 0
            indices = np.tile(np.arange(counts), len(paths))
        paths = np.column_stack([np.repeat(paths, counts, axis=0), indices])
    coords = list(paths.T[np.argsort(order)])
    for inner, axis in enumerate(blocked_axes, start=len(shape)):
        coords[axis] = coords[axis] * levels[order.index(inner)].get_scalar(1, "i") + coords[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coords[: len(shape)])] = values
    return dense
