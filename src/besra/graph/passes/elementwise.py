"""Fuses trees of elementwise layers, so that their intermediate results stay in registers.

The rule is not in `PASSES`: a back end applies it last, as it hides the layers from all other rules.
"""

from collections.abc import Collection

from besra.graph import FLOAT, Graph, Layer, Operator, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FakeQuantize, FusedElementwise, ScaleShift
from besra.graph.rewrite import Replacement, Rewriter, rewrite_graph

_MIN_SIZE = 2**14  # elements; each tree needs its own kernel, whose compile time a small tensor never repays
_MAX_OPERATOR_COUNT = 8
_MAX_INPUT_COUNT = 6  # each needs an address register


def fuse_elementwise_layers(graph: Graph, supported: Collection[type[Operator]]) -> Graph:
    """`supported` has the operators for which there are formulas."""

    def is_fusible(layer: Layer) -> bool:
        is_elementwise = isinstance(layer.op, ops.Unary | ops.Binary | ScaleShift | FusedElementwise)
        # A quantized result may be stored as bytes.
        if not is_elementwise or isinstance(layer.op, FakeQuantize) or type(layer.op) not in supported:
            return False
        is_float = all(pin.tensor.dtype == FLOAT for pin in layer.inputs)
        return is_float and layer.tensors[0].size >= _MIN_SIZE

    def list_producers(layer: Layer) -> list[Pin]:
        """A broadcast input is not included, as it would be computed repeatedly."""
        inputs = layer.inputs if layer.tensors and is_fusible(layer) else []
        return [x for x in inputs if x.shape == layer.tensors[0].shape and is_fusible(x.layer)]

    def fuse_producers(graph: Rewriter, layer: Layer) -> Replacement:
        """f(g(x), y) = (f o g)(x, y), if nothing else reads g(x)."""
        fused = layer
        for x in filter(graph.has_single_use, list_producers(layer)):
            op, inputs = _inline_producer(fused, x)
            if len(op.operators) <= _MAX_OPERATOR_COUNT and len(inputs) <= _MAX_INPUT_COUNT:
                fused = graph.add(op, *inputs, name=layer.name).layer
        return fused.outputs

    can_match = any(map(list_producers, graph.layers))  # each pass copies the graph
    return rewrite_graph(graph, fuse_producers) if can_match else graph


def _inline_producer(consumer: Layer, x: Pin) -> tuple[FusedElementwise, list[Pin]]:
    """Return an operator that computes `x` and then `consumer`, and its inputs."""
    inputs = [pin for pin in dict.fromkeys(x.layer.inputs + consumer.inputs) if pin != x]
    indices = {pin: index for index, pin in enumerate(inputs)}
    operators, operands = list[Operator](), list[tuple[int, ...]]()
    for layer in (x.layer, consumer):
        op = layer.op
        tree = (
            op
            if isinstance(op, FusedElementwise)
            else FusedElementwise((op,), (tuple(range(len(layer.inputs))),))
        )
        first = len(inputs) + len(operators)
        renumbered = [*map(indices.__getitem__, layer.inputs), *range(first, first + len(tree.operators))]
        operators += tree.operators
        operands += [tuple(renumbered[index] for index in row) for row in tree.operands]
        indices[layer.outputs[0]] = renumbered[-1]
    return FusedElementwise(tuple(operators), tuple(operands)), inputs
