"""The types and the registry that layer translators use.

A translator takes the layer and its bottoms, and returns its tops as expressions over them. These are
added to the graph only once complete, so that the last operator can carry the layer's name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from besra.errors import require
from besra.formats.caffe.caffemodel import Caffemodel, PartialShape
from besra.formats.protobuf_schema import FieldValues, Schema
from besra.graph import Array, Operator, Pin
from besra.graph.operators.checks import normalize_axis

BlobOperand: TypeAlias = "Blob | PendingOp | Array | np.generic | None"


@dataclass(frozen=True, eq=False)
class PendingOp:
    """An operator and its inputs, not yet in the graph."""

    op: Operator
    operands: Sequence[BlobOperand]


@dataclass(frozen=True)
class Blob:
    """A tensor, either in the graph or still to be added."""

    source: Pin | PendingOp
    dims: PartialShape
    """The dimensions that are the same for images of any size, at the declared batch size."""
    output_index: int = 0

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def channels(self) -> int | None:
        return self.dims[self.resolve_axis(1)]

    def resolve_axis(self, axis: int) -> int:
        """Return `axis` as a non-negative index."""
        return normalize_axis(axis, self.rank)

    def apply(self, op: Operator, *others: BlobOperand, dims: PartialShape | None = None) -> "Blob":
        """Return `op` applied to this blob and `others`. `dims` defaults to this blob's."""
        return Blob(PendingOp(op, (self, *others)), self.dims if dims is None else dims)


@dataclass(frozen=True)
class CaffeLayer:
    """A layer of the prototxt, as passed to its translator."""

    name: str
    param: FieldValues
    """The fields of its `*_param` message, such as `pooling_param`."""
    top_count: int
    caffemodel: Caffemodel

    def take_weights(self, *shapes: PartialShape) -> list[Array]:
        """Return all of the layer's learned blobs, which must have these shapes."""
        return self.caffemodel.take(self.name, shapes) if shapes else []

    def require_positive(self, *field_names: str) -> None:
        for name in field_names:
            value = getattr(self.param, name)
            require(value > 0, f"{name} must be positive, got {value}")


TranslateLayer: TypeAlias = Callable[..., Blob | list[Blob]]
T = TypeVar("T", bound=TranslateLayer)


@dataclass(frozen=True)
class CaffeTranslator:
    translate: TranslateLayer
    param_schema: Schema
    """The name and schema of the layer type's `*_param` message, if it has one."""


TRANSLATIONS: dict[str, CaffeTranslator] = {}


def translates(*types: str, **param_schema: Schema) -> Callable[[T], T]:
    """Register a translator and the fields that it supports. A layer that sets others is rejected."""

    def register(translate: T) -> T:
        for name in types:
            TRANSLATIONS[normalize_type(name)] = CaffeTranslator(translate, param_schema)
        return translate

    return register


def normalize_type(type_name: str) -> str:
    """Map InnerProduct and the V1 format's INNER_PRODUCT to the same key."""
    return type_name.replace("_", "").lower()
