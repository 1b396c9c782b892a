"""Rules that convert a quantized model to a float graph with fake quantization.

A quantize-dequantize (QDQ) pair is a `FakeQuantize`, which fuses into the preceding convolution. So each
QuantizeLinear is sunk past the operators that only select elements, until it cancels a DequantizeLinear.
The CPU stores fake-quantized tensors as 8-bit integers where multiplying those is faster.
"""

from dataclasses import replace

import numpy as np

from besra.graph import FLOAT, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import DynamicFakeQuantize, FakeQuantize, FusedConv
from besra.graph.rewrite import Replacement, Rewriter, decline_unless

_MAX_POOL_SIZE = 7  # per axis; a convolution has a weight for each tap


def is_quantized(graph: Graph) -> bool:
    """Return whether the model quantizes activations, and not only its stored weights."""
    quantizing = ops.QuantizeLinear | ops.DynamicQuantizeLinear | ops.IntegerProduct
    return any(isinstance(layer.op, quantizing) for layer in graph.get_required_layers())


def insert_fake_quantize(graph: Rewriter, layer: Layer) -> Replacement:
    """quantize(x) = quantize(fake_quantize(x)). The next two rules depend on this one."""
    if not isinstance(layer.op, ops.QuantizeLinear):
        return None
    fake_quantize = _make_fake_quantize(layer)
    x, *parameters = layer.inputs
    rounded = x if _is_fake_quantized(x, fake_quantize) else graph.add(fake_quantize, x, name=layer.name)
    return graph.add(layer.op, rounded, *parameters, name=layer.name)


def sink_quantize(graph: Rewriter, layer: Layer) -> Replacement:
    """select(quantize(x)) = quantize(select(x)), for an operator that only selects elements."""
    sources = _get_selection_sources(layer)
    if not sources or not all(isinstance(x.op, ops.QuantizeLinear) for x in sources):
        return None
    quantizations = {(_make_fake_quantize(x.layer), x.tensor.dtype) for x in sources}
    decline_unless(len(quantizations) == 1, "the inputs have different quantization parameters")
    add, quantize = graph.make_adder(layer.name), sources[0].layer
    selection = add(layer.op, *(x.layer.inputs[0] for x in sources), *layer.slots[len(sources) :])
    return [add(quantize.op, y, *quantize.inputs[1:]) for y in selection.layer.outputs]


def cancel_quantize_dequantize(graph: Rewriter, layer: Layer) -> Replacement:
    """dequantize(quantize(x)) = x, for a fake-quantized x."""
    if not isinstance(layer.op, ops.DequantizeLinear):
        return None
    if not isinstance((source := layer.inputs[0].layer).op, ops.QuantizeLinear):
        return None
    is_inverse = _make_fake_quantize(source) == _make_fake_quantize(layer)
    decline_unless(is_inverse, "the pair has different quantization parameters")
    return source.inputs[0]


def fuse_dynamic_quantize(graph: Rewriter, layer: Layer) -> Replacement:
    """dequantize(quantize(x, scale, zero), 1, zero) = DynamicFakeQuantize(x, scale, zero)"""
    if layer.op != ops.DequantizeLinear() or not isinstance(layer.inputs[0].op, ops.QuantizeLinear):
        return None
    quantized, unit_scale, *zero_point = layer.inputs
    if not np.array_equal(np.asarray(unit_scale.value), 1):
        return None
    x, scale, *source_zero_point = quantized.layer.inputs
    decline_unless(zero_point == source_zero_point, "the pair has different zero points")
    is_scalar = [pin.shape for pin in (scale, *zero_point)] == [(), ()]
    decline_unless(is_scalar and quantized.tensor.dtype == np.uint8, "the pair is not per-tensor uint8")
    if quantized not in graph.merged:  # several products may share this input
        add = graph.make_adder(quantized.layer.name)
        graph.merged[quantized] = add(DynamicFakeQuantize(), x, scale, add(ops.Cast(FLOAT), *zero_point))
    return graph.merged[quantized]


def remove_int32_round_trip(graph: Rewriter, layer: Layer) -> Replacement:
    """float(int32(product(x, w))) = product(x, w), for integer-valued x and w."""
    if layer.op != ops.Cast(FLOAT) or layer.inputs[0].op != ops.Cast(np.dtype(np.int32)):
        return None
    sums = layer.inputs[0].layer.inputs[0]
    match sums.op, sums.layer.inputs:
        case ops.Conv() | ops.MatMul(), [x, weights] if isinstance(x.op, DynamicFakeQuantize):
            is_integer_valued = weights.value is not None and not (weights.value % 1).any()
            decline_unless(is_integer_valued, "the weights are not integer constants")
            return sums
    return None


def expand_quantization(graph: Rewriter, layer: Layer) -> Replacement:
    """quantize(x) = clip(round(x / scale) + zero), and dequantize(x) = (x - zero) * scale."""
    if not isinstance(op := layer.op, ops.Quantisation):
        return None
    x, *parameters = layer.inputs
    add = graph.make_adder(layer.name)
    shapes = [np.array(op.get_broadcast_shape(pin.shape, x.shape), np.int64) for pin in parameters]
    floats = (add(ops.Cast(FLOAT), pin) for pin in parameters)
    scale, *zero_point = (add(ops.Reshape(), pin, shape) for pin, shape in zip(floats, shapes, strict=True))
    if isinstance(op, ops.DequantizeLinear):
        y = add(ops.Cast(FLOAT), x)
        return add(ops.Mul(), add(ops.Sub(), y, *zero_point) if zero_point else y, scale)
    y = add(ops.Round(), add(ops.Div(), x, scale))
    limits = np.iinfo(layer.tensors[0].dtype)
    y = add(ops.Add(), y, *zero_point) if zero_point else y
    return add(ops.Cast(limits.dtype), add(ops.Clip(limits.min, limits.max), y))


def hoist_fake_quantize(graph: Rewriter, layer: Layer) -> Replacement:
    """fake_quantize(concat(a, resize(b))) = concat(fake_quantize(a), resize(fake_quantize(b))).

    It can then fuse into the producers, and a convolution can move before the resize.
    """
    if not isinstance(op := layer.op, FakeQuantize):
        return None

    def add_quantized(x: Pin) -> Pin:
        is_hoistable = len(x.shape) == 4 and isinstance(x.op, ops.Concat | ops.Resize)
        if not (sources := _get_selection_sources(x.layer) if is_hoistable else []):
            return graph.add(op, x, name=layer.name)
        return graph.add(x.op, *map(quantize, sources), *x.layer.slots[len(sources) :], name=x.layer.name)

    def quantize(x: Pin) -> Pin:
        if (x, op) not in graph.merged:
            graph.merged[x, op] = x if _is_fake_quantized(x, op) else add_quantized(x)
        return graph.merged[x, op]

    return quantize(layer.inputs[0])


def absorb_clip(graph: Rewriter, layer: Layer) -> Replacement:
    """relu(fake_quantize(x)) narrows its range, and fake_quantize(clip(x)) needs no clip outside of that."""
    match layer.op, layer.inputs and layer.inputs[0].op:
        case ops.Relu(), FakeQuantize(high=high) as inner if high >= 0:
            decline_unless(graph.has_single_use(layer.inputs[0]), "the quantization has a second consumer")
            op = replace(inner, low=max(0.0, inner.low))
        case FakeQuantize() as op, (ops.Relu() | ops.Clip()) as clip:
            extremes = np.array([-np.inf, np.inf], FLOAT)
            with np.errstate(over="ignore"):
                is_redundant = op.run_reference(clip.run_reference(extremes)) == op.run_reference(extremes)
            decline_unless(is_redundant.all(), "the clip is narrower than the quantized range")
            decline_unless(graph.has_single_use(layer.inputs[0]), "the clip has a second consumer")
        case _:
            return None
    return graph.add(op, layer.inputs[0].layer.inputs[0], name=layer.name)


def fuse_add_or_pool(graph: Rewriter, layer: Layer) -> Replacement:
    """fake_quantize(a + b) or of an average pool = a depthwise convolution, which loads and stores bytes."""
    if not isinstance(layer.op, FakeQuantize) or not isinstance(
        (y := layer.inputs[0]).op, ops.Add | ops.AveragePool
    ):
        return None
    (x, *residual), conv, taps = y.layer.inputs, ops.Conv(), np.ones((1, 1), FLOAT)
    decline_unless(graph.has_single_use(y), "the producer has a second consumer")
    decline_unless(all(map(_is_feature_map, y.layer.inputs)), "an operand does not come from a convolution")
    if isinstance(pool := y.op, ops.AveragePool):
        geometry, divisors = pool.resolve_geometry(x.shape, pool.kernel_shape), pool.compute_divisors(x.shape)
        is_uniform = divisors.min() == divisors.max() and max(geometry.kernel) <= _MAX_POOL_SIZE
        decline_unless(is_uniform and not pool.ceil_mode, "the windows are large, or differ in size")
        conv = ops.Conv(strides=geometry.strides, dilations=geometry.dilations, pads=geometry.pads)
        taps = np.full(geometry.kernel, 1 / divisors.max(), FLOAT)
    decline_unless(all(pin.shape == x.shape for pin in residual), "the addition broadcasts")
    count = x.shape[1]
    op = FusedConv(replace(conv, group=count), after_residual=(layer.op,))
    weights, bias = np.tile(taps, (count, 1, 1, 1)), np.zeros(count, FLOAT)
    return graph.add(op, x, weights, bias, *residual, name=y.layer.name)


def promote_to_float(graph: Rewriter, layer: Layer) -> Replacement:
    """op(x) = cast(op(float(x))) for 8-bit x, since the MaxPool and Resize kernels accept only floats."""
    if not isinstance(layer.op, ops.MaxPool | ops.Resize) or (dtype := layer.tensors[0].dtype) == FLOAT:
        return None
    add = graph.make_adder(layer.name)
    return add(ops.Cast(dtype), add(layer.op, add(ops.Cast(FLOAT), layer.inputs[0]), *layer.slots[1:]))


def _make_fake_quantize(layer: Layer) -> FakeQuantize:
    """Return the `FakeQuantize` with the parameters of a QuantizeLinear or DequantizeLinear, or decline."""
    values = [pin.value.item() for pin in layer.inputs[1:] if pin.value is not None and pin.value.size == 1]
    decline_unless(len(values) == len(layer.inputs) - 1, "the quantization is dynamic or per-axis")
    scale, zero_point = [*values, 0][:2]
    decline_unless(0 < scale < np.inf, "the scale is not positive and finite")
    quantized = layer.outputs[0] if isinstance(layer.op, ops.QuantizeLinear) else layer.inputs[0]
    limits = np.iinfo(quantized.tensor.dtype)
    return FakeQuantize(scale, float(limits.min - zero_point), float(limits.max - zero_point))


def _get_selection_sources(layer: Layer) -> list[Pin]:
    """Return the inputs from which `layer` copies every output element, or [] if it computes new values."""
    match layer.op:
        case ops.Concat():
            return layer.inputs
        case ops.Movement() | ops.MaxPool() | ops.Identity() | ops.Resize(mode="nearest"):
            return layer.inputs[:1]
    return []


def _is_feature_map(x: Pin) -> bool:
    """Return whether `x` has channels of a convolution, and so is likely to be in the blocked layout."""
    while sources := _get_selection_sources(x.layer):
        if isinstance(x.op, ops.Transpose | ops.Reshaping) or len(x.shape) != 4 or not x.tensor.size:
            return False
        x = sources[0]
    return isinstance(x.op, FusedConv) and x.shape[1] > 1


def _is_fake_quantized(x: Pin, fake_quantize: FakeQuantize) -> bool:
    """Return whether every element of `x` is copied from an output of `fake_quantize`."""
    pending, visited = [x], {x}
    while pending:
        if (pin := pending.pop()).op != fake_quantize:
            if not (sources := set(_get_selection_sources(pin.layer))):
                return False
            pending += sources - visited
            visited |= sources
    return True
