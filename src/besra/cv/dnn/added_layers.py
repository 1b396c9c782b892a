"""The layers of `Net.addLayer`. OpenCV's types and parameters are Caffe's, so Caffe's reader builds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from besra.cv.dnn.caffe_quirks import read_caffe
from besra.errors import require
from besra.formats.caffe.layers import TRANSLATIONS, normalize_type
from besra.formats.protobuf_schema import Schema
from besra.graph import Array, Composite, Graph, Operator, Pin, Shape, custom
from besra.graph.operators.composites import inline_branch
from besra.support.files import LoadedFile

_CAFFE_TYPES = {"identity": "split"}
_DEFAULT_PARAMS = {"softmax": {"axis": -1}}
"""OpenCV's defaults, where they differ from Caffe's."""


@dataclass(frozen=True, eq=False)
class PrototxtLayer(Composite):
    """A Caffe layer with one top, which is translated once its bottoms' shapes are known."""

    fields: str
    """The layer's type and its `*_param` message, as prototxt."""
    blobs: Sequence[Array]

    __eq__, __hash__ = object.__eq__, object.__hash__

    def expand(self, add: Any, *inputs: Pin) -> list[Pin]:
        return inline_branch(add, self.translate([x.shape for x in inputs]), inputs)

    def translate(self, shapes: Sequence[Shape]) -> Graph:
        """Return a graph of this layer alone, for bottoms of these shapes."""
        inputs = "".join(f'input: "{i}" input_shape {{ dim: {list(x)} }} ' for i, x in enumerate(shapes))
        bottoms = "".join(f'bottom: "{i}" ' for i in range(len(shapes)))
        text = f'{inputs} layer {{ {bottoms} top: "top" {self.fields} }}'
        graph, layers = read_caffe(LoadedFile(Path("params"), text.encode()), None, {"": self.blobs})
        require(layers[""].blobs or not self.blobs, "the layer takes no blobs")
        return graph


def make_layer_operator(type_name: str, params: Mapping[str, Any], blobs: Sequence[Array]) -> Operator:
    if custom.is_registered(type_name):
        return custom.make_custom_operator(type_name, dict(params), blobs, 1)
    caffe_type = _CAFFE_TYPES.get(normalize_type(type_name), normalize_type(type_name))
    remedy = "use one of Caffe's, or supply it with dnn_registerLayer"
    require(caffe_type in TRANSLATIONS, f"layer type {type_name!r} is unsupported; {remedy}")
    params = {**_DEFAULT_PARAMS.get(caffe_type, {}), **params}
    schema = TRANSLATIONS[caffe_type].param_schema
    unsupported = [name for name in params if not _format_fields(schema, {name: params[name]})]
    require(not unsupported, f"the parameters {unsupported} of {type_name} are unsupported")
    return PrototxtLayer(f'type: "{caffe_type}" {_format_fields(schema, params)}', blobs)


def _format_fields(schema: Schema, params: Mapping[str, Any]) -> str:
    """Format the `params` that `schema` declares. OpenCV's are flat, where Caffe nests messages."""
    fields = []
    for name, declared in schema.items():
        if isinstance(declared, dict):
            fields += [f"{name} {{ {inner} }}"] if (inner := _format_fields(declared, params)) else []
        elif name in params:
            fields += [f"{name}: {_format_value(name, x)}" for x in np.ravel(params[name]).tolist()]
    return " ".join(fields)


def _format_value(name: str, value: object) -> str:
    """A string is the name of an enum value, in any case."""
    is_enum = isinstance(value, str) and value.isidentifier()
    require(is_enum or isinstance(value, int | float), f"parameter {name!r} cannot be {value!r}")
    return str(value).upper() if is_enum else str(value)
