"""Nodes with `data_format` NCHW, which run as their NHWC equivalents with the layouts relabeled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import error_context, require
from besra.formats.tensorflow.nodes import TfNode
from besra.formats.tf_operators.translation import TO_NHWC, TRANSLATIONS, TfBuilder, TfTensor
from besra.graph import Composite, Pin
from besra.graph import operators as ops
from besra.graph.operators.checks import require_nchw

_PER_AXIS_ATTRIBUTES = {"strides": 1, "dilations": 1, "ksize": 1, "explicit_paddings": 2}
"""The number of values that each attribute has for one axis."""

_FEATURE_MAP_INPUTS = {"Conv2DBackpropInput": (2,), "MaxPoolGrad": (0, 1, 2)}
"""The indices of the inputs that are feature maps, where those are not just the first."""


@dataclass(frozen=True)
class RequireFeatureMap(Composite):
    """An identity that rejects any rank but 4."""

    def expand(self, add: Any, x: Pin) -> Pin:
        require_nchw(x.shape)
        return add(ops.Identity(), x)


def is_channels_first(node: TfNode) -> bool:
    with error_context(node):
        data_format = node.decode_attribute("data_format")
    return isinstance(data_format, str) and data_format == "NCHW"


def has_channels_first_input(nodes: list[TfNode]) -> bool:
    """Return whether a Placeholder reaches an NCHW node with its axes in order. `nodes` are sorted."""
    untransposed: set[str] = set()
    for node in nodes:
        reads_input = any(source.node in untransposed for source in node.inputs)
        if reads_input and is_channels_first(node):
            return True
        if node.op == "Placeholder" or (reads_input and node.op not in ("Transpose", "Reshape")):
            untransposed.add(node.name)
    return False


def translate_channels_first(
    builder: TfBuilder, op_type: str, inputs: list[TfTensor], attributes: dict[str, Any]
) -> list[TfTensor]:
    attributes = attributes | {"data_format": "NHWC"}
    for name, count in _PER_AXIS_ATTRIBUTES.items():
        if values := attributes.get(name):
            require(len(values) == 4 * count, f"{name} must have {4 * count} values, got {list(values)}")
            attributes[name] = tuple(np.reshape(values, (4, count))[list(TO_NHWC)].ravel().tolist())
    operands = [
        TfTensor(builder.add_aux(RequireFeatureMap(), builder.to_nhwc(x)), is_nchw=True)
        if index in _FEATURE_MAP_INPUTS.get(op_type, (0,))
        else x
        for index, x in enumerate(inputs)
    ]
    if op_type == "Conv2DBackpropInput" and inputs:  # the first input is the output's shape
        operands[0] = TfTensor(builder.add_aux(ops.Gather(), inputs[0].pin, np.array(TO_NHWC)))
    return [TfTensor(y.pin) for y in builder.run_translator(TRANSLATIONS[op_type], operands, attributes)]
