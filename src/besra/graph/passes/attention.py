"""Rules that recover attention from the operators into which exporters decompose it.

They are not in `PASSES`: a back end applies them last, if it has kernels for the fused operators.
"""

import numpy as np

from besra.graph import Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.graph import Adder
from besra.graph.operators.fused import FusedAttention, ScaleShift, WeightedGridSample
from besra.graph.passes.patterns import get_scalar, skip_reshapes
from besra.graph.rewrite import Replacement, Rewriter, decline_unless, rewrite_graph

_MAX_SCALE = 1e9  # so that the product of three scales is a normal float32


def fuse_attention_layers(graph: Graph) -> Graph:
    """Apply the rules below, unless neither can match: each pass copies the graph."""
    can_match = any(type(layer.op) in (ops.MatMul, ops.GridSample) for layer in graph.layers)
    return rewrite_graph(graph, fuse_attention, fuse_deformable_attention) if can_match else graph


def fuse_attention(graph: Rewriter, layer: Layer) -> Replacement:
    """softmax(q @ k.mT * scale + bias) @ v = attention(q, k, v, bias), and likewise for its transpose."""
    if type(layer.op) is not ops.MatMul or min(len(x.shape) for x in layer.inputs) < 2:
        return None
    add = graph.make_adder(layer.name)

    def transpose(x: Pin) -> Pin:
        return add(_get_matrix_transpose(x), x)

    weights, values = layer.inputs
    has_transposed_operand = values.op == _get_matrix_transpose(values)
    if is_transposed := has_transposed_operand and isinstance(values.layer.inputs[0].op, ops.Softmax):
        weights, values = values.layer.inputs[0], weights
    softmax, replaces_nan = _skip_nan_replacement(_skip_batch_reshapes(weights))
    if not isinstance(softmax.op, ops.Softmax):
        return None
    rank = len(softmax.shape)
    scores, scale, bias, batch_shape = _parse_scores(softmax.layer.inputs[0])
    if type(scores.op) is not ops.MatMul or softmax.op.get_reduced_axes(rank) != (rank - 1,):
        return None
    (queries, query_scale), (keys, key_scale) = (_split_operand_scale(add, x) for x in scores.layer.inputs)
    is_batched = queries.shape[:-2] == keys.shape[:-2] and min(len(queries.shape), len(keys.shape)) >= 2
    decline_unless(is_batched and values.shape[:-2] == weights.shape[:-2], "an operand is broadcast")
    decline_unless(all(x.tensor.size for x in (queries, keys, values)), "an operand is empty")
    is_private = graph.use_counts[softmax] <= 1 + replaces_nan and graph.has_single_use(scores)
    decline_unless(is_private, "the scores have a second consumer")

    def reshape(x: Pin, leading_shape: tuple[int, ...]) -> Pin:
        return ops.add_reshape(add, x, (*leading_shape, *x.shape[-2:]))

    operands = [queries, transpose(keys), transpose(values) if is_transposed else values]
    operands = [reshape(x, batch_shape) for x in operands]
    if bias and (bias.value is None or bias.value.any()):
        bias_shape = (1,) * (2 - len(bias.shape)) + bias.shape
        operands.append(transpose(ops.add_reshape(add, bias, bias_shape)))
    y = add(FusedAttention(scale * query_scale * key_scale, replaces_nan), *operands)
    return reshape(transpose(y) if is_transposed else y, weights.shape[:-2])


def _get_matrix_transpose(x: Pin) -> ops.Transpose:
    *batch, row, column = range(len(x.shape))
    return ops.Transpose((*batch, column, row))


def _skip_batch_reshapes(y: Pin) -> Pin:
    return skip_reshapes(y, slice(-2, None))


def _skip_nan_replacement(y: Pin) -> tuple[Pin, bool]:
    """Return x and True if `y` is where(is_nan(x), 0, x), which PyTorch exports for masked attention."""
    match y.op, y.layer.inputs:
        case ops.Where(), [condition, zero, x] if isinstance(condition.op, ops.IsNaN):
            if condition.layer.inputs == [x] and get_scalar(zero) == 0 and x.shape == y.shape:
                return x, True
    return y, False


def _parse_scores(y: Pin) -> tuple[Pin, float, Pin | None, tuple[int, ...]]:
    """Return the x, scale and bias of y = x * scale + bias, and the batch shape to which bias broadcasts."""
    y = _skip_batch_reshapes(y)
    for scaled, bias in (y.layer.inputs, y.layer.inputs[::-1]) if isinstance(y.op, ops.Add) else ():
        x, scale = _split_scale(_skip_batch_reshapes(scaled))
        if isinstance((x := _skip_batch_reshapes(x)).op, ops.MatMul) and scaled.shape == y.shape:
            return x, scale, bias, y.shape[:-2]
    x, scale = _split_scale(y)
    return _skip_batch_reshapes(x), scale, None, y.shape[:-2]


def _split_operand_scale(add: Adder, y: Pin) -> tuple[Pin, float]:
    """Like `_split_scale`, also for a scale that precedes a transpose."""
    if not isinstance(y.op, ops.Transpose):
        return _split_scale(y)
    x, scale = _split_scale(y.layer.inputs[0])
    return add(y.op, x), scale


def _split_scale(y: Pin) -> tuple[Pin, float]:
    """Return the x and the scalar constant of which `y` is the product, or else `y` and 1."""
    constants = [get_scalar(pin) for pin in y.layer.inputs]
    match y.op, constants:
        case ops.Mul() | ScaleShift(), [None, float(scale)] | [float(scale), None] | [None, float(scale), 0]:
            pass
        case ops.Div(), [None, float(divisor)] if divisor:
            scale = 1 / divisor
        case _:
            return y, 1
    x = y.layer.inputs[constants.index(None)]
    return (x, scale) if x.shape == y.shape and 1 / _MAX_SCALE < abs(scale) < _MAX_SCALE else (y, 1)


def fuse_deformable_attention(graph: Rewriter, layer: Layer) -> Replacement:
    """sum(concat(grid_sample(level) for each level) * weights, -1) = a `WeightedGridSample` per level."""
    if not isinstance(op := layer.op, ops.ReduceSum) or not isinstance(layer.inputs[0].op, ops.Mul):
        return None
    (product,) = layer.inputs
    if len(product.shape) != 4 or op.get_reduced_axes(4) != (3,) or not product.tensor.size:
        return None
    batch_size, _, query_count, point_count = product.shape
    for stacked, weights in (product.layer.inputs, product.layer.inputs[::-1]):
        samples = _find_grid_samples(stacked) if stacked.shape == product.shape else []
        if not samples:
            continue
        is_per_point = weights.shape == (batch_size, 1, query_count, point_count)
        decline_unless(is_per_point, "the weights are not per point")
        is_private = all(map(graph.has_single_use, [product, stacked, *samples]))
        decline_unless(is_private, "the samples have a second consumer")
        add, start, sums = graph.make_adder(layer.name), 0, list[Pin]()
        for sample in samples:
            assert isinstance(sample.op, ops.GridSample)
            level_weights = add(ops.Slice(), weights, *np.array([[start], [start + sample.shape[3]], [3]]))
            sums.append(add(WeightedGridSample(sample.op), *sample.layer.inputs, level_weights, *sums[-1:]))
            start += sample.shape[3]
        return ops.add_reshape(add, sums[-1], layer.tensors[0].shape)
    return None


def _find_grid_samples(y: Pin) -> list[Pin]:
    """Return the outputs of `GridSample` that `y` concatenates along its last axis, or []."""
    y = skip_reshapes(y, slice(3))
    is_stacked = isinstance(y.op, ops.Concat) and y.op.axis % len(y.shape) == 3
    parts = [skip_reshapes(x, slice(3)) for x in (y.layer.inputs if is_stacked else [y])]
    are_samples = (isinstance(x.op, ops.GridSample) and x.op.padding_mode != "reflection" for x in parts)
    return parts if all(are_samples) and all(x.tensor.size for x in parts) else []
