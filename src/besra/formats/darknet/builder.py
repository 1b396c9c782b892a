"""The state that section translators share: the graph so far, the weights, and OpenCV's layer names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from besra.errors import require
from besra.formats.darknet.cfg import Section
from besra.formats.darknet.weights import DarknetWeights
from besra.graph import Array, Operator
from besra.graph import operators as ops
from besra.graph.graph import Graph, Operand, Pin
from besra.graph.operators.darknet import MissingWeights


@dataclass(frozen=True)
class DarknetTensor:
    """A section's output, with its shape at the declared input size, which sizes [connected] weights."""

    pin: Pin
    channels: int
    height: int
    width: int
    is_flat: bool = False
    """Whether it is [batch, channels], as after a [connected] layer."""
    is_head: bool = False
    """Whether it is the output of [yolo] or [region], which no layer can consume."""


class DarknetBuilder:
    def __init__(self, graph: Graph, image: DarknetTensor, weights: DarknetWeights) -> None:
        self.graph, self.image, self.weights = graph, image, weights
        self.tensors: list[DarknetTensor] = []
        """The output of each section so far."""
        self.name_index = 0
        """The suffix of OpenCV's layer names: the section's index, until a grouped [route] uses several."""

    def make_name(self, stem: str) -> str:
        return f"{stem}_{self.name_index}"

    def add_layer(
        self, x: DarknetTensor, stem: str, op: Operator, *others: Operand, **sizes: int
    ) -> DarknetTensor:
        """Add a layer that OpenCV also has. `sizes` are the fields of `x` that it changes."""
        return replace(x, pin=self.graph.add(op, x.pin, *others, name=self.make_name(stem)), **sizes)  # type: ignore[arg-type]

    def add_aux(self, x: DarknetTensor, stem: str, op: Operator, *others: Operand) -> DarknetTensor:
        """Add an auxiliary layer, which computes part of one of OpenCV's."""
        name = f"{self.make_name(stem)}:{type(op).__name__}"
        return replace(x, pin=self.graph.add(op, x.pin, *others, name=name))

    def add_weighted(
        self, x: DarknetTensor, stem: str, op: Operator, weights: Sequence[Array]
    ) -> DarknetTensor:
        return self.add_layer(x, stem, op if weights else MissingWeights(op), *weights)

    def to_4d(self, x: DarknetTensor) -> DarknetTensor:
        if not x.is_flat:
            return x
        return replace(self.add_aux(x, "image", ops.Unsqueeze(), np.array([2, 3])), is_flat=False)

    def get_sources(self, section: Section, key: str) -> list[DarknetTensor]:
        """Return the outputs of the sections that option `key` lists. Negative indices are relative."""
        indices, count = section.get_ints(key), len(self.tensors)
        for index in indices:
            require(-count <= index < count, f"{key} names layer {index}, but only {count} precede this one")
            require(not self.tensors[index].is_head, f"{key} names layer {index}, which is a detection head")
        return [self.to_4d(self.tensors[index]) for index in indices]
