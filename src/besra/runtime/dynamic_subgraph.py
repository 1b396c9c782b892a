"""The end of a network, from the first layer whose shapes `besra.graph.padding` cannot bound.

A plan has static shapes, so it stops there. Each call infers the shapes of the remaining layers and runs
their NumPy references.
"""

from collections.abc import Mapping

import numpy as np

from besra.graph import Array, Graph


class DynamicSubgraph:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        operands = {pin for layer in graph.get_required_layers() if not layer.tensors for pin in layer.inputs}
        static_pins = [pin for pin in sorted({*operands, *graph.outputs.values()}) if pin.layer.tensors]
        self._inputs = {str(i): pin for i, pin in enumerate(static_pins) if pin.value is None}

    def build_static_prefix(self) -> Graph:
        """Return the part of the graph with static shapes. Its outputs are the inputs of `run`."""
        graph, prefix = self._graph, Graph(self._graph.source)
        inputs = {name: graph.get_input_pin(name) for name in graph.inputs}
        replacements = {pin: prefix.add_static_input(name, pin.tensor) for name, pin in inputs.items()}
        copies = prefix.copy_subgraph(graph, list(self._inputs.values()), replacements)
        for name, pin in zip(self._inputs, copies, strict=True):
            prefix.output(name, pin)
        return prefix

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        # With constant inputs, each layer is validated and constant-folded as it is added.
        folded, outputs = Graph(), self._graph.outputs
        replacements = {pin: folded.add_constant(arrays[name]) for name, pin in self._inputs.items()}
        results = folded.copy_subgraph(self._graph, list(outputs.values()), replacements)
        return {name: np.array(pin.value) for name, pin in zip(outputs, results, strict=True)}
