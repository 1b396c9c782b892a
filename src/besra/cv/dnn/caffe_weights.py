"""A caffemodel whose blobs a program can list, replace, or supply where the file has none."""

from collections.abc import Sequence

import numpy as np

from besra.cv.binding import fit_blobs
from besra.cv.dnn.weights import BlobsByLayer
from besra.errors import Error
from besra.formats.caffe.caffemodel import Caffemodel, PartialShape
from besra.graph import Array
from besra.graph.graph import check_constant_size
from besra.support.files import LoadedFile


class EditableCaffemodel(Caffemodel):
    def __init__(self, file: LoadedFile | None, overrides: BlobsByLayer) -> None:
        super().__init__(file)
        self._overrides = dict(overrides)
        self.blobs: dict[str, list[Array]] = {}
        """The blobs that each layer has taken, in the shapes in which they are stored."""
        self.missing: dict[str, str] = {}
        """An error message for each layer that has taken placeholders, since it has no blobs."""

    def take(self, name: str, shapes: Sequence[PartialShape]) -> list[Array]:
        if name in self._overrides:
            return fit_blobs(self.take_unchecked(name), shapes)
        has_blobs = self.count_blobs(name)
        try:
            return super().take(name, shapes)
        except Error as error:
            if has_blobs:
                raise
            self.missing[name] = str(error)
        return [_make_placeholder([length or 1 for length in shape]) for shape in shapes]

    def count_blobs(self, name: str) -> int:
        return len(self._overrides[name]) if name in self._overrides else super().count_blobs(name)

    def take_unchecked(self, name: str) -> list[Array]:
        stored = super().take_unchecked(name)
        blobs = list(self._overrides.pop(name, stored))
        self.blobs.setdefault(name, blobs)
        return blobs


def _make_placeholder(shape: list[int]) -> Array:
    check_constant_size(shape, 0)
    return np.broadcast_to(np.float32(1), shape)
