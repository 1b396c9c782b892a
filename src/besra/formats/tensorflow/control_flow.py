"""Resolves the conditionals whose predicate is constant, such as a frozen Keras learning phase."""

import numpy as np

from besra.errors import error_context
from besra.formats.tensorflow.nodes import NodeMap, TensorId, TfNode, find_ancestors

_FORWARDING_OPS = ("Identity", "PlaceholderWithDefault")


def resolve_conditionals(nodes: NodeMap, outputs: list[str]) -> tuple[NodeMap, list[str]]:
    """Return the nodes and outputs that remain without the branches that are never taken.

    A Switch forwards its data to output 1 if the predicate is true, and to output 0 otherwise. The other
    output is dead, and so is every node that reads a dead tensor. A Merge forwards its one live input.
    """
    ordered = find_ancestors(nodes, outputs)
    if not any(node.op == "Switch" for node in ordered):
        return nodes, outputs
    resolved, predicates = dict(nodes), dict[TensorId, bool]()
    dead_nodes, live_outputs = set[str](), dict[str, int]()

    def is_live(source: TensorId) -> bool:
        return source.node not in dead_nodes and live_outputs.get(source.node, source.output) == source.output

    for node in ordered:
        # A resolved Switch becomes an Identity, which has only output 0.
        inputs = tuple(TensorId(x.node) if x.node in live_outputs else x for x in node.inputs if is_live(x))
        if node.op == "Merge" and len(inputs) == 1:
            node = TfNode(node.name, "Identity", inputs)
        elif len(inputs) < len(node.inputs) and not (node.op == "Merge" and inputs):
            dead_nodes.add(node.name)
        elif node.op == "Switch" and len(inputs) == 2 and inputs[1] in predicates:
            live_outputs[node.name] = int(predicates[inputs[1]])
            node = TfNode(node.name, "Identity", inputs[:1])
        else:
            node = TfNode(node.name, node.op, inputs, node.attributes)
        resolved[node.name] = node
        if (value := _get_predicate(node, predicates)) is not None:
            predicates[TensorId(node.name)] = value
    return resolved, [name for name in outputs if name not in dead_nodes]


def _get_predicate(node: TfNode, predicates: dict[TensorId, bool]) -> bool | None:
    """Return the node's value if it is a constant boolean scalar."""
    if node.op in _FORWARDING_OPS and len(node.inputs) == 1:
        return predicates.get(node.inputs[0])
    with error_context(node):
        value = node.decode_attribute("value") if node.op == "Const" else None
    return bool(value) if isinstance(value, np.ndarray) and value.dtype == bool and not value.ndim else None
