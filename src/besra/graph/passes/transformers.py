"""Fusion rules for transformer layers."""

from dataclasses import replace

import numpy as np

from besra.graph import FLOAT, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import MAX_FUSED_ACTIVATIONS, FusedMatMul
from besra.graph.rewrite import Replacement, Rewriter, RuleDeclined, decline_unless

_GELU_LAYER_COUNT = 5  # divide, erf, add and two multiplications
_TEST_VALUES = np.linspace(-6, 6, 25, dtype=FLOAT)


def fuse_gelu(graph: Rewriter, layer: Layer) -> Replacement:
    """x / 2 * (1 + erf(x / sqrt(2))) = gelu(x). Any operand order matches, as the check is numerical."""
    y = layer.outputs[0]
    if not isinstance(layer.op, ops.Mul) or not (x := _find_erf_argument(y, depth=3)):
        return None
    subgraph = graph.get_required_layers([y], [x])
    if len(subgraph) > _GELU_LAYER_COUNT or x.shape != y.shape or x.tensor.dtype != FLOAT:
        return None
    for member in subgraph:
        if not isinstance(member.op, ops.Add | ops.Mul | ops.Div | ops.Erf):
            return None
        operands = [pin.value for pin in member.inputs if pin != x and pin.layer not in subgraph]
        are_scalars = all(c is not None and c.size <= 1 for c in operands)
        decline_unless(are_scalars, "an operand is not a scalar constant")
    (actual,) = graph.evaluate({x: _TEST_VALUES}, [y])
    is_gelu = np.allclose(actual, ops.Gelu().run_reference(_TEST_VALUES), rtol=1e-6, atol=1e-6)
    decline_unless(is_gelu, "the subgraph's values differ from GELU's")
    return graph.add(ops.Gelu(), x, name=layer.name)


def _find_erf_argument(pin: Pin, depth: int) -> Pin | None:
    """Return the x of an erf(x * constant) at most `depth` layers before `pin`."""
    if isinstance(pin.op, ops.Erf):
        return next((x for x in pin.layer.inputs[0].layer.inputs if x.value is None), None)
    arguments = (_find_erf_argument(x, depth - 1) for x in pin.layer.inputs if depth)
    return next(filter(None, arguments), None)


def fuse_matmul_bias(graph: Rewriter, layer: Layer) -> Replacement:
    """matmul(a, b) + bias = matmul(a, b) with the addition in its epilogue."""
    if not isinstance(layer.op, ops.Add) or ops.MatMul not in (type(x.op) for x in layer.inputs):
        return None
    reason = "the addend is not a bias vector for the columns of a matrix"
    for product, bias in (layer.inputs, layer.inputs[::-1]):
        if type(product.op) is not ops.MatMul:
            continue
        a, b = product.layer.inputs
        if len(b.shape) == 2 and bias.shape == b.shape[1:]:
            if graph.has_single_use(product):
                return graph.add(FusedMatMul(), a, b, bias, name=product.layer.name)
            reason = "the product has a second consumer"
    raise RuleDeclined(reason)


def canonicalize_matmul(graph: Rewriter, layer: Layer) -> Replacement:
    """matmul(a, weights) = matmul(a, weights) + 0, which is the form that the rules below match."""
    if type(layer.op) is not ops.MatMul or layer.inputs[1].value is None or len(layer.inputs[1].shape) != 2:
        return None
    return graph.add(FusedMatMul(), *layer.inputs, np.zeros(layer.inputs[1].shape[1], FLOAT), name=layer.name)


def fold_matmul_scale(graph: Rewriter, layer: Layer) -> Replacement:
    """(a @ b + bias) * scale = a @ (b * scale) + bias * scale, for a constant scale of each column."""
    if not isinstance(layer.op, ops.Mul):
        return None
    for product, scale in (layer.inputs, layer.inputs[::-1]):
        if product.op != FusedMatMul() or scale.value is None or scale.shape != product.shape[-1:]:
            continue
        a, b, bias = product.layer.inputs
        decline_unless(graph.has_single_use(product), "the product has a second consumer")
        decline_unless(b.value is not None and bias.value is not None, "weights or bias are not constant")
        folded = scale.value * b.value, scale.value * bias.value
        return graph.add(product.op, a, *folded, name=product.layer.name)
    return None


def fuse_matmul_activation(graph: Rewriter, layer: Layer) -> Replacement:
    """activation(matmul(a, b) + bias) = matmul(a, b) with the activation appended to its epilogue."""
    if not isinstance(layer.op, ops.Unary) or not isinstance(fused := layer.inputs[0].op, FusedMatMul):
        return None
    (x,) = layer.inputs
    decline_unless(graph.has_single_use(x), "the product has a second consumer")
    decline_unless(len(fused.activations) < MAX_FUSED_ACTIVATIONS, "the epilogue is full")
    decline_unless(len(x.layer.inputs) == 3, "the product has a residual")
    fused = replace(fused, activations=(*fused.activations, layer.op))
    return graph.add(fused, *x.layer.inputs, name=x.layer.name)


def fuse_matmul_residual(graph: Rewriter, layer: Layer) -> Replacement:
    """(matmul(a, b) + bias) + residual = matmul(a, b) with both additions in its epilogue."""
    if not isinstance(layer.op, ops.Add):
        return None
    later, earlier = sorted(layer.inputs, reverse=True)
    for product, residual in ((later, earlier), (earlier, later)):
        if isinstance(product.op, FusedMatMul) and len(product.layer.inputs) == 3:
            decline_unless(product.shape == residual.shape, "the addition broadcasts")
            decline_unless(graph.has_single_use(product), "the product has a second consumer")
            return graph.add(product.op, *product.layer.inputs, residual, name=product.layer.name)
    return None
