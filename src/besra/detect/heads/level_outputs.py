"""Read the outputs of a model that has separate tensors for each level and branch of its head."""

from besra.detect.heads.output_layouts import split_columns
from besra.detect.heads.tracing import get_final_layers
from besra.graph import Graph, Pin
from besra.graph import operators as ops


def group_by_level(graph: Graph, branch_count: int, axis: int = -1) -> list[list[Pin]]:
    """Return the outputs of each level as [1, values, anchors, 1], from the finest level to the coarsest.

    An anchor's values are along `axis`. The list is empty unless each level has `branch_count` outputs.
    """
    levels: dict[int, list[Pin]] = {}
    for x in graph.outputs.values():
        if not (x.layer.tensors and x.tensor.size and len(x.shape) > max(axis, 0) + 1):
            return []
        levels.setdefault(x.tensor.size // x.shape[axis], []).append(x)
    if any(len(outputs) != branch_count for outputs in levels.values()):
        return []
    return [[split_columns(graph, x, axis)[0] for x in levels[n]] for n in sorted(levels, reverse=True)]


def has_activation(graph: Graph, x: Pin) -> bool:
    """Return whether a sigmoid or a softmax is between the last convolutions and `x`."""
    return any(isinstance(layer.op, ops.Sigmoid | ops.Softmax) for layer in get_final_layers(graph, [x]))
