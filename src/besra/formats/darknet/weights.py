"""A weights file: a short header, then raw float32 values. Only the cfg determines each layer's offset."""

import math
import struct

import numpy as np

from besra.errors import Error, error_context, require
from besra.graph import Array, Shape
from besra.support.files import LoadedFile

MISMATCH = "use the cfg that these weights were trained with"

EPSILON = 1e-6
"""What batch norm adds to each variance. Published files have tiny negative ones, such as -7e-44."""

_VERSION_LIMIT = 2000
"""Far above any real version, and far below what the first bytes of another file type decode to."""


class DarknetWeights:
    """Reads the values sequentially. Past the end of the file, it only counts the bytes requested."""

    def __init__(self, file: LoadedFile | None) -> None:
        self._file = file
        self._content = file.content if file else b""
        self._offset = 0
        """The byte offset after the values that have been requested so far."""
        self.transposed = False
        """Whether the matrices of [connected] layers are [inputs, outputs], as in the oldest files."""
        if file:
            with error_context(file):
                self._read_header()
        self._last_layer = "the header"
        self._error: str | None = None

    def _read_header(self) -> None:
        require(len(self._content) >= 16, "the file is truncated inside its header; download it again")
        major, minor = struct.unpack_from("<II", self._content)
        require(max(major, minor) < _VERSION_LIMIT, "the header is not Darknet's; pass the .weights file")
        self.transposed = max(major, minor) > 1000
        # The count of images seen grew from 32 bits to 64 in version 0.2.
        self._offset = 20 if major * 10 + minor >= 2 and not self.transposed else 16

    def take(self, layer: str, *shapes: Shape) -> list[Array]:
        """Return the next arrays, of these shapes, or an empty list if the file is too short."""
        start, sizes = self._offset, list(map(math.prod, shapes))
        self._offset += 4 * sum(sizes)
        if start <= len(self._content):
            self._last_layer = layer
        if self._offset > len(self._content):
            return []
        parts = np.split(np.frombuffer(self._content, "<f4", sum(sizes), start), np.cumsum(sizes[:-1]))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def take_statistics(self, layer: str, channels: int) -> list[Array]:
        """Return a batch norm's scales, means and variances. Negative variances reveal a wrong offset."""
        statistics = self.take(layer, *[(channels,)] * 3)
        if statistics and (statistics[2] <= -EPSILON).any():
            self._error = self._error or f"the variances of {layer} are negative"
        return statistics

    def verify_consumed(self, cfg: LoadedFile) -> None:
        """Raise `Error` unless the layers consumed exactly the file's values, and those were valid."""
        if not self._file:
            return
        size, layer = len(self._content), self._last_layer
        sizes = f"the file has {size:,} bytes, but {cfg} needs {self._offset:,}"
        detail = f", and {self._error}" if self._error else ""
        with error_context(self._file):
            if size < self._offset:
                remedy = MISMATCH if detail else f"download it again if it is truncated, or else {MISMATCH}"
                raise Error(f"{sizes}: the data ends in {layer}{detail}; {remedy}")
            require(size == self._offset, f"{sizes}: data remains after {layer}{detail}; {MISMATCH}")
            require(not detail, f"the file does not match {cfg}: {self._error}; {MISMATCH}")
