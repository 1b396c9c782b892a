"""The weights in a caffemodel.

The file also describes the network, but Caffe's forks number those fields differently. They all agree
on layer names and blobs, so only those are read.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from besra.errors import Error, error_context, require
from besra.formats.protobuf_schema import EnumField, FieldValues, Schema, create_message, read_fields
from besra.graph import FLOAT, Array
from besra.support.files import LoadedFile

PartialShape: TypeAlias = tuple[int | None, ...]
"""A shape, with None for a dimension that is unknown at load time."""

BLOB: Schema = {
    "shape=7": {"dim=1": [int]},
    # Legacy files have these four instead of a shape.
    "num=1": int,
    "channels=2": int,
    "height=3": int,
    "width=4": int,
    # Packed repeated numbers have the wire format of bytes, which NumPy decodes in one call.
    "data=5": [bytes],
    "double_data=8": [bytes],
    # NVIDIA's fork, and OpenCV's half-precision models.
    "raw_data_type=10": EnumField("DOUBLE FLOAT FLOAT16"),
    "raw_data=12": [bytes],
}
NET_PARAMETER: Schema = {
    "layer=100": [{"name=1": b"", "blobs=7": [BLOB]}],
    "layers=2": [{"name=4": b"", "blobs=6": [BLOB]}],
}
RAW_TYPES = {"DOUBLE": "<f8", "FLOAT": "<f4", "FLOAT16": "<f2"}

MISMATCH = "use the caffemodel that was trained with this prototxt"


class Caffemodel:
    """Supplies each layer's weights, by layer name."""

    def __init__(self, file: LoadedFile | None) -> None:
        self.path = file and file.path
        # Layers that share a name consume that name's entries in file order.
        self._queues: dict[str, list[Sequence[FieldValues]]] = defaultdict(list)
        for layer in _read_layers(file) if file else ():
            if layer.blobs:
                self._queues[layer.name.decode(errors="replace")].append(layer.blobs)

    def take(self, name: str, shapes: Sequence[PartialShape]) -> list[Array]:
        """Return the layer's weights as float32, checked against the shapes that the prototxt implies."""
        require(self.path, "the layer needs weights, and a prototxt holds none; pass the .caffemodel too")
        require(
            self._queues[name],
            f"{self.path} has no weights for the layer; {MISMATCH}, or download it again if it is truncated",
        )
        stored = self.take_unchecked(name)
        try:
            return [_match_shape(array, shape) for array, shape in zip(stored, shapes, strict=True)]
        except ValueError:
            expected, actual = _format_shapes(shapes), _format_shapes([array.shape for array in stored])
            raise Error(f"expected weights of {expected}, but {self.path} has {actual}; {MISMATCH}") from None

    def count_blobs(self, name: str) -> int:
        """Return the number of blobs that the next layer of this name would take."""
        return len(self._queues[name][0]) if self._queues[name] else 0

    def take_unchecked(self, name: str) -> list[Array]:
        """Return the layer's weights, if any, in the shapes in which they are stored."""
        with error_context(self.path):
            return [_decode_blob(blob) for blob in self._queues[name].pop(0)] if self._queues[name] else []


def _read_layers(file: LoadedFile) -> list[FieldValues]:
    message = create_message(NET_PARAMETER)
    try:
        message.ParseFromString(file.content)
    except DecodeError:
        raise Error(f"{file}: the file is truncated or not a binary caffemodel; download it again") from None
    net = read_fields(message, NET_PARAMETER)
    return [*net.layer, *net.layers]


def _decode_blob(blob: FieldValues) -> Array:
    legacy_shape = blob.num, blob.channels, blob.height, blob.width
    shape = blob.shape.dim if None in legacy_shape else legacy_shape
    if blob.raw_data:
        require(blob.raw_data_type, "raw_data_type is not floating point; save the model with float weights")
        chunks, dtype = blob.raw_data, np.dtype(RAW_TYPES[blob.raw_data_type])
    else:
        chunks = blob.double_data or blob.data
        dtype = np.dtype("<f8" if blob.double_data else "<f4")
    data = b"".join(chunks)
    require(
        all(length > 0 for length in shape) and len(data) == math.prod(shape) * dtype.itemsize,
        f"a blob of {list(shape)} holds {len(data) // dtype.itemsize} values; download the caffemodel again",
    )
    return np.frombuffer(data, dtype).astype(FLOAT, copy=False).reshape(shape)


def _match_shape(array: Array, shape: PartialShape) -> Array:
    """Add or drop axes of length 1, on which files differ. Raise ValueError for any other mismatch."""
    stored_shape = array.shape if array.ndim == len(shape) else (-1,) * len(shape)
    lengths = [stored if dim is None else dim for dim, stored in zip(shape, stored_shape, strict=True)]
    result = array.reshape(lengths)
    if result.squeeze().shape != array.squeeze().shape:
        raise ValueError
    return result


def _format_shapes(shapes: Sequence[PartialShape]) -> str:
    return " and ".join(str(list(shape)).replace("None", "any") for shape in shapes)
