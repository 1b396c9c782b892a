"""A back end: the graph passes, the lowering rules and the scheduler for one kind of device.

The two implementations, each with its rule table, are in `cpu/backend.py` and `gpu/backend.py`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from besra.compiler.lowering.context import Lowering, LoweringRules, TensorView
from besra.compiler.lowering.fallback import lower_on_host, store_output
from besra.compiler.options import CompileOptions
from besra.compiler.steps import HostStep, Schedule, Step
from besra.compiler.views import StridedView
from besra.devices import Device
from besra.graph import Graph, Layer, Pin
from besra.graph.operator import Composite
from besra.graph.operators import Reshaping
from besra.graph.passes import optimize_graph
from besra.graph.rewrite import RewriteRule


class Backend(ABC):
    rules: ClassVar[LoweringRules]
    """A rule also serves the subclasses of its operator. A layer without a rule runs in NumPy."""
    lowering_class: ClassVar[type[Lowering]]
    skipped_rewrites: ClassVar[Collection[RewriteRule]] = ()

    def __init__(self, device: Device, options: CompileOptions) -> None:
        self.device, self.options = device, options

    def run_passes(self, graph: Graph) -> Graph:
        """Return the optimized graph, in which a composite operator stays unexpanded if it has a rule."""
        composites = [op_type for op_type in self.rules if issubclass(op_type, Composite)]
        return optimize_graph(graph, keep=composites, skip=self.skipped_rewrites)

    def lower_graph(self, graph: Graph, inputs: list[str], outputs: dict[str, Pin]) -> Lowering:
        """`inputs` has a symbol for each graph input, and `outputs` the pin to store in each symbol."""
        lowering = self.lowering_class(self.device.target, self.options, graph.layers[0])
        for symbol, pin in zip(inputs, graph.layers[0].outputs, strict=False):
            lowering.views[pin] = StridedView.allocate(pin.shape, pin.tensor.dtype, symbol=symbol)
        lowering.outputs.update(outputs.values())
        output_symbols: dict[Pin, list[str]] = defaultdict(list)
        for symbol, pin in outputs.items():
            output_symbols[pin].append(symbol)
        for layer in graph.get_required_layers():
            lowering.layer = layer
            lowering.views.update(zip(layer.outputs, self._lower_layer(lowering, layer), strict=True))
            for pin in layer.outputs:  # immediately, so that the arena can reuse their memory
                store_output(lowering, pin, output_symbols.pop(pin, []))
        for pin, symbols in output_symbols.items():  # inputs and constants
            lowering.layer = pin.layer
            store_output(lowering, pin, symbols)
        return lowering

    def _lower_layer(self, lowering: Lowering, layer: Layer) -> Sequence[TensorView]:
        rule = next((self.rules[base] for base in type(layer.op).__mro__ if base in self.rules), None)
        # The shape operand of a reshape to a scalar is an empty tensor.
        operands = [] if isinstance(layer.op, Reshaping) else layer.inputs
        is_empty = not all(pin.tensor.size for pin in operands + layer.outputs)
        results = rule(lowering, layer, layer.op) if rule and not is_empty else None
        results = results or lower_on_host(lowering, layer)
        return results if isinstance(results, Sequence) else [results]

    @abstractmethod
    def schedule_steps(self, steps: list[Step | HostStep], check_memory: Callable[[int], None]) -> Schedule:
        """`check_memory` raises if a lower bound on the arena's size in bytes exceeds the limit."""
