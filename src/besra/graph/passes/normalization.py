"""Rules that recover layer and RMS normalization from the arithmetic into which exporters decompose them."""

import numpy as np

from besra.graph import FLOAT, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import ChannelNormalization, RmsNormalization
from besra.graph.passes.patterns import get_scalar
from besra.graph.rewrite import Replacement, Rewriter, decline_unless


def fuse_normalization(graph: Rewriter, layer: Layer) -> Replacement:
    """x / sqrt(mean(x * x) + epsilon) = rms_norm(x), and rms_norm(x - mean(x)) = layer_norm(x)."""
    if not isinstance(layer.op, ops.Mul | ops.Div) or layer.tensors[0].dtype != FLOAT:
        return None
    is_division = isinstance(layer.op, ops.Div)
    for x, factor in [layer.inputs] if is_division else [layer.inputs, layer.inputs[::-1]]:
        base, exponent = _split_power(factor)
        if not isinstance(base.op, ops.Add) or exponent != (0.5 if is_division else -0.5):
            continue
        for mean_square, addend in (base.layer.inputs, base.layer.inputs[::-1]):
            if not isinstance(mean_square.op, ops.ReduceMean) or (epsilon := get_scalar(addend)) is None:
                continue
            if _split_power(mean_square.layer.inputs[0]) == (x, 2) and x.shape == layer.tensors[0].shape:
                return _add_normalization(graph, layer.name, x, mean_square.op, epsilon)
    return None


def _add_normalization(graph: Rewriter, name: str, x: Pin, average: ops.ReduceMean, epsilon: float) -> Pin:
    rank = len(x.shape)
    axes = average.get_reduced_axes(rank)
    is_trailing = axes and average.keepdims and axes[0] + len(axes) == rank
    decline_unless(is_trailing, "the mean is not over the last axes")
    match x.op, x.layer.inputs:
        case ops.Sub(), [source, mean] if mean.op == average and mean.layer.inputs == [source]:
            return graph.add(ops.LayerNormalization(axes[0], epsilon), source, np.float32(1), name=name)
    return graph.add(RmsNormalization(axes[0], epsilon), x, np.float32(1), name=name)


def fuse_l2_normalization(graph: Rewriter, layer: Layer) -> Replacement:
    """x / sqrt(sum(x * x) + epsilon) over the channels of each pixel, as in an SSD, is a scaled RMS norm."""
    if not isinstance(layer.op, ops.Div) or layer.tensors[0].dtype != FLOAT:
        return None
    x, (base, exponent) = layer.inputs[0], _split_power(layer.inputs[1])
    if not isinstance(base.op, ops.Add) or exponent != 0.5 or len(x.shape) != 4:
        return None
    total, epsilon = base.layer.inputs[0], get_scalar(base.layer.inputs[1])
    if epsilon is None or total.op != ops.ReduceSum((1,)) or _split_power(total.layer.inputs[0]) != (x, 2):
        return None
    decline_unless(x.tensor.size and x.shape == layer.tensors[0].shape, "x is empty or is broadcast")
    count = x.shape[1]
    decline_unless(not 0 < epsilon / count < np.finfo(FLOAT).tiny, "epsilon would be flushed to zero")
    op = ChannelNormalization(epsilon / count, subtracts_mean=False)
    return graph.add(op, x, np.full(count, count**-0.5, FLOAT), np.zeros(count, FLOAT), name=layer.name)


def _split_power(y: Pin) -> tuple[Pin, float]:
    """Return the x and the exponent for which `y` is x ** exponent."""
    match y.op, y.layer.inputs:
        case ops.Sqrt(), [x]:
            return x, 0.5
        case ops.Mul(), [x, other] if x == other:
            return x, 2
        case ops.Pow(), [x, power] if (exponent := get_scalar(power)) is not None:
            return x, exponent
        case ops.Reciprocal() | ops.Div(), [*numerators, divisor] if set(map(get_scalar, numerators)) <= {1}:
            if isinstance(divisor.op, ops.Sqrt | ops.Pow):
                x, exponent = _split_power(divisor)
                return x, -exponent
    return y, 1


def fold_normalization_constants(graph: Rewriter, layer: Layer) -> Replacement:
    """norm(x, scale, bias) * c = norm(x, scale * c, bias * c), and likewise for norm(x, scale, bias) + c."""
    if not isinstance(layer.op, ops.Mul | ops.Add):
        return None
    for y, constant in (layer.inputs, layer.inputs[::-1]):
        if not isinstance(y.op, ops.LayerNormalization) or constant.value is None:
            continue
        if len(constant.shape) > len(y.shape[y.op.axis :]) or y.shape != layer.tensors[0].shape:
            return None
        decline_unless(graph.has_single_use(y), "the normalization has a second consumer")
        add = graph.make_adder(y.layer.name)
        x, scale, bias = [*filter(None, y.layer.slots), np.float32(0)][:3]
        scale = add(layer.op, scale, constant) if isinstance(layer.op, ops.Mul) else scale
        return add(y.op, x, scale, add(layer.op, bias, constant))
    return None
