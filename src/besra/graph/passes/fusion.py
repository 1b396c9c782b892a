"""Rules that fold or fuse the operators before and after a convolution into it."""

from dataclasses import replace

import numpy as np

from besra.graph import FLOAT, Array, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import (
    MAX_FUSED_ACTIVATIONS,
    Affine,
    ChannelNormalization,
    FakeQuantize,
    FusedConv,
    Gated,
    ScaleShift,
)
from besra.graph.operators.image import ImageInput
from besra.graph.operators.windows import Pads
from besra.graph.rewrite import Replacement, Rewriter, RuleDeclined, decline_unless

_ONE, _ZERO = np.float32(1), np.float32(0)


def canonicalize_conv(graph: Rewriter, layer: Layer) -> Replacement:
    """Conv = FusedConv with explicit pads and a bias, which is the form that the other rules match."""
    if not isinstance(layer.op, ops.Conv):
        return None
    decline_unless(all(pin.value is not None for pin in layer.inputs[1:]), "weights or bias are not constant")
    x, weights, *rest = layer.inputs
    pads = layer.op.resolve_geometry(x.shape, weights.shape[2:]).pads
    conv = replace(layer.op, pads=pads, auto_pad="NOTSET")
    bias = rest[0] if rest else np.zeros(weights.shape[0], FLOAT)
    return graph.add(FusedConv(conv), x, weights, bias, name=layer.name)


def fuse_swish(graph: Rewriter, layer: Layer) -> Replacement:
    """x * sigmoid(x) = swish(x), and likewise for hard swish and for a fake-quantized gate."""
    if not isinstance(layer.op, ops.Mul):
        return None
    for x, gate in (layer.inputs, layer.inputs[::-1]):
        match gate.op, gate.layer.inputs:
            case ops.Sigmoid(), [source] if source == x:
                return graph.add(ops.Swish(), x, name=layer.name)
            case ops.HardSigmoid(alpha, beta), [source] if source == x:
                decline_unless(np.allclose((alpha, beta), (1 / 6, 0.5)), "alpha and beta are not 1/6 and 1/2")
                return graph.add(ops.HardSwish(), x, name=layer.name)
            case FakeQuantize() as last, [y] if isinstance(y.op, ops.Unary) and y.layer.inputs == [x]:
                return graph.add(Gated((y.op, last)), x, name=layer.name)
    return None


def canonicalize_scale_shift(graph: Rewriter, layer: Layer) -> Replacement:
    """batch_norm(x), x * c, x + c, x - c or x / c = x * scale + shift, for per-channel constants."""
    if layer.tensors[0].dtype != FLOAT:
        return None
    match layer.op, [pin if pin.value is None else pin.value for pin in layer.inputs]:
        case ops.BatchNormalization(epsilon), [Pin() as x, *rest]:
            decline_unless(all(isinstance(a, np.ndarray) for a in rest), "the parameters are not constant")
            gain, bias, mean, variance = np.array(rest, np.float64).reshape(4, -1, *[1] * (len(x.shape) - 2))
            with np.errstate(all="ignore"):
                factor = gain / np.sqrt(variance + epsilon)
                scale = factor.astype(FLOAT)
                shift = (bias - mean * factor).astype(FLOAT)
            return graph.add(ScaleShift(), x, scale, shift, name=layer.name)
        case ops.Mul(), [Pin() as x, np.ndarray() as c] | [np.ndarray() as c, Pin() as x]:
            scale, shift = c, np.asarray(_ZERO)
        case ops.Add(), [Pin() as x, np.ndarray() as c] | [np.ndarray() as c, Pin() as x]:
            scale, shift = np.asarray(_ONE), c
        case ops.Sub(), [Pin() as x, np.ndarray() as c]:
            scale, shift = np.asarray(_ONE), -c
        case ops.Div(), [Pin() as x, np.ndarray() as c]:
            decline_unless((abs(c) > 1e-30).all(), "the divisor is too close to zero to invert")
            scale, shift = 1 / c, np.asarray(_ZERO)
        case _:
            return None
    decline_unless(_is_per_channel(c, x), "the constant is not per channel of an NCHW tensor")
    return graph.add(ScaleShift(), x, scale, shift, name=layer.name)


def fold_scale_shift(graph: Rewriter, layer: Layer) -> Replacement:
    """(w * x + b) * scale + shift = (w * scale) * x + (b * scale + shift), also for a sum of convolutions."""
    if not isinstance(layer.op, ScaleShift):
        return None
    x = layer.inputs[0]
    is_sum = isinstance(x.op, ops.Add) and all(
        isinstance(y.op, FusedConv) and y.shape == x.shape for y in x.layer.inputs
    )
    if not is_sum and not isinstance(x.op, FusedConv | ChannelNormalization | ScaleShift | ImageInput):
        return None
    terms = x.layer.inputs if is_sum else [x]
    decline_unless(all(map(graph.has_single_use, [x, *terms])), "the producer has a second consumer")
    scale, shift = _get_channel_constants(layer)
    first = _add_scaled_layer(graph, terms[0].layer, scale, shift)
    if not is_sum:
        return first
    second = _add_scaled_layer(graph, terms[1].layer, scale, np.zeros_like(shift))
    return graph.add(x.op, first, second, name=x.layer.name)


def _add_scaled_layer(graph: Rewriter, layer: Layer, scale: Array, shift: Array) -> Pin:
    """Add a copy of `layer` that outputs y * scale + shift instead of y."""
    if isinstance(op := layer.op, ImageInput):
        scales, shifts = (scale * op.scale).tolist(), (scale * op.shift + shift).tolist()
        image = replace(op, scale=tuple(scales), shift=tuple(shifts))
        return graph.add(image, *layer.inputs, name=layer.name)
    source, weights, bias = layer.inputs
    if isinstance(op, ScaleShift):
        inner_scale, inner_shift = _get_channel_constants(layer)
        folded = [(inner_scale * scale)[:, None, None], (inner_shift * scale + shift)[:, None, None]]
    else:
        folded = [
            weights.value * scale.reshape(-1, *[1] * (len(weights.shape) - 1)),
            bias.value * scale + shift,
        ]
    return graph.add(op, source, *folded, name=layer.name)


def fold_padding(graph: Rewriter, layer: Layer) -> Replacement:
    """window(pad(x, zeros)) = window(x) with larger pads, for a convolution or an average pool."""
    window = layer.op.conv if isinstance(layer.op, FusedConv) else layer.op
    if not isinstance(window, ops.Conv | ops.AveragePool):
        return None
    if not isinstance((pad := layer.inputs[0]).op, ops.Pad):
        return None
    x, added = pad.layer.inputs[0], _get_spatial_pads(pad.layer)
    decline_unless(window.auto_pad == "NOTSET", "the window uses auto_pad")
    total = tuple(a + b for a, b in zip(window.pads, added, strict=True))
    padded = replace(window, pads=total)  # type: ignore[arg-type]
    if isinstance(padded, ops.Conv):
        op = replace(layer.op, conv=padded) if isinstance(layer.op, FusedConv) else padded
        return graph.add(op, x, *layer.slots[1:], name=layer.name)
    is_plain = not (padded.ceil_mode or any(window.pads)) and padded.dilations == (1, 1)
    decline_unless(is_plain, "the pool has pads, dilations or ceil_mode")
    decline_unless(max(added) < min(padded.kernel_shape), "a window could contain only padding")
    return graph.add(replace(padded, count_include_pad=True), x, name=layer.name)


def convert_pad_to_conv(graph: Rewriter, layer: Layer) -> Replacement:
    """pad(conv(x)) = a padded depthwise convolution by 1, which keeps the layout and joins fusion groups."""
    if not isinstance(layer.op, ops.Pad) or not isinstance((x := layer.inputs[0]).op, FusedConv):
        return None
    if any(pin.value is None for pin in layer.inputs[1:]):
        return None
    count = x.shape[1]
    identity = FusedConv(ops.Conv(count, pads=_get_spatial_pads(layer)))
    decline_unless(layer.tensors[0].size <= 2 * x.tensor.size, "the output is mostly padding")
    return graph.add(identity, x, np.ones((count, 1, 1, 1), FLOAT), np.zeros(count, FLOAT), name=layer.name)


def _get_spatial_pads(pad: Layer) -> Pads:
    """Return the zeros that a `Pad` adds around the images of an NCHW tensor, or decline."""
    pads, value, axes = [pin and pin.value for pin in [*pad.slots[1:], None, None][:3]]
    decline_unless(pad.op == ops.Pad() and not np.any(value), "the padding is not zeros")
    batch, channels, (top, bottom), (left, right) = ops.Pad().get_pad_widths(4, np.asarray(pads), axes)
    added = (top, left, bottom, right)
    decline_unless(not any(batch + channels) and min(added) >= 0, "Pad crops, or pads a non-spatial axis")
    return added


def fuse_activation(graph: Rewriter, layer: Layer) -> Replacement:
    """activation(conv(x)) = conv(x) with the activation appended to its epilogue."""
    if not layer.inputs or not isinstance(fused := (x := layer.inputs[0]).op, FusedConv):
        return None
    if not (activation := _get_activation(layer)):
        return None
    decline_unless(graph.has_single_use(x), "the convolution has a second consumer")
    activation_count = len(fused.before_residual + fused.after_residual)
    decline_unless(activation_count < MAX_FUSED_ACTIVATIONS, "the epilogue is full")
    if len(x.layer.inputs) == 4:
        fused = replace(fused, after_residual=(*fused.after_residual, activation))
    else:
        fused = replace(fused, before_residual=(*fused.before_residual, activation))
    return graph.add(fused, *x.layer.inputs, name=x.layer.name)


def _get_activation(layer: Layer) -> ops.Unary | None:
    """Return the unary operator that `layer` applies to its first input, if there is one."""
    if isinstance(layer.op, ScaleShift):
        scale, shift = (np.unique([] if pin.value is None else pin.value) for pin in layer.inputs[1:])
        return Affine(scale.item(), shift.item()) if scale.size == shift.size == 1 else None
    return layer.op if isinstance(layer.op, ops.Unary) else None


def fuse_residual(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(x) + residual = conv(x) with the addition in its epilogue. The later operand is tried first."""
    if not isinstance(layer.op, ops.Add) or not any(isinstance(x.op, FusedConv) for x in layer.inputs):
        return None
    later, earlier = sorted(layer.inputs, reverse=True)
    decline_unless(later.shape == earlier.shape, "the addition broadcasts")
    reason = "the convolution already has a residual"
    for x, residual in ((later, earlier), (earlier, later)):
        if isinstance(x.op, FusedConv) and len(x.layer.inputs) == 3:
            if graph.has_single_use(x):
                return graph.add(x.op, *x.layer.inputs, residual, name=x.layer.name)
            reason = "the convolution has a second consumer"
    raise RuleDeclined(reason)


def move_padding_into_image(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(image, pads) = conv(pad(image)), where `ImageInput` writes the padding as its margin."""
    if not isinstance(fused := layer.op, FusedConv) or not any(fused.conv.pads):
        return None
    source, *rest = layer.inputs
    x = source.layer.inputs[0] if isinstance(source.op, FakeQuantize) else source  # which preserves zeros
    if not isinstance(image := x.op, ImageInput):
        return None
    decline_unless(all(map(graph.has_single_use, (x, source))), "the image has a second consumer")
    padded = graph.add(replace(image, margin=fused.conv.pads), *x.layer.inputs, name=x.layer.name)
    padded = padded if x == source else graph.add(source.op, padded, name=source.layer.name)
    unpadded_conv = replace(fused, conv=replace(fused.conv, pads=(0, 0, 0, 0)))
    return graph.add(unpadded_conv, padded, *rest, name=layer.name)


def _is_per_channel(constant: Array, x: Pin) -> bool:
    shape = (1,) * (4 - constant.ndim) + constant.shape
    return len(x.shape) == 4 and shape in ((1, 1, 1, 1), (1, x.shape[1], 1, 1))


def _get_channel_constants(layer: Layer) -> tuple[Array, Array]:
    """Return the scale and shift of a `ScaleShift` as per-channel vectors, or decline."""
    x, *operands = layer.inputs
    values = [pin.value for pin in operands if pin.value is not None and _is_per_channel(pin.value, x)]
    decline_unless(len(values) == 2, "a scale or shift is not a per-channel constant")
    scale, shift = (np.broadcast_to(value.ravel(), x.shape[1]) for value in values)
    return scale, shift
