"""A rule that selects rows before the layers that compute each row independently, and not after them."""

import numpy as np

from besra.graph import Layer, Pin
from besra.graph import operators as ops
from besra.graph.passes.channels import find_movement_source, trace_indices
from besra.graph.rewrite import Replacement, Rewriter, decline_unless

_MAX_DEPTH = 32  # layers that a gather moves past, which bounds the recursion


def hoist_row_gather(graph: Rewriter, layer: Layer) -> Replacement:
    """f(x)[rows] = f(x[rows]), for a row-wise f. DETRs regress a box per anchor, and keep the top few."""
    if not isinstance(op := layer.op, ops.GatherElements):
        return None
    source, indices = layer.inputs
    rank, rows = len(source.shape), find_movement_source(indices)
    if rank < 2 or op.axis % rank != rank - 2 or not _is_row_wise(graph, source):
        return None
    *batch_shape, row_count, column_count = indices.shape
    is_row_gather = (*batch_shape, source.shape[-2], column_count) == source.shape and rows.value is None
    decline_unless(is_row_gather, "the indices are constant, or select part of each row")
    decline_unless(0 < 2 * row_count <= source.shape[-2], "the gather keeps most rows")
    _, moved = trace_indices(graph, rows, indices)
    decline_unless(moved.size and (moved == moved[..., :1]).all(), "the indices differ between columns")
    add = graph.make_adder(layer.name)
    row_indices = add(ops.Slice(), indices, *np.array([[0], [1], [-1]]))

    def gather_rows(x: Pin, depth: int) -> Pin:
        if x.shape[-2:-1] in ((), (1,)):
            return x
        if depth < _MAX_DEPTH and _is_row_wise(graph, x):
            count = 1 if isinstance(x.op, ops.MatMul) else len(x.layer.inputs)
            operands = [gather_rows(operand, depth + 1) for operand in x.layer.inputs[:count]]
            return graph.add(x.op, *operands, *x.layer.inputs[count:], name=x.layer.name)
        x = add(ops.Expand(), x, np.array([*batch_shape, *x.shape[-2:]]))
        return add(op, x, add(ops.Expand(), row_indices, np.array([x.shape[-1]])))

    return gather_rows(source, 0)


def _is_row_wise(graph: Rewriter, y: Pin) -> bool:
    """Return whether `y` has no other consumer, and each of its rows depends on one row of the inputs."""
    if y.value is not None or not graph.has_single_use(y):
        return False
    if isinstance(y.op, ops.MatMul):
        return len(y.layer.inputs[1].shape) == 2
    return isinstance(y.op, ops.Unary | ops.Binary)
