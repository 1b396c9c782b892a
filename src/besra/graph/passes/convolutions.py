"""Rules that reduce the number of multiplications in convolutions."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from besra.graph import FLOAT, Array, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.detections import GatherAttributes
from besra.graph.operators.fused import FusedConv
from besra.graph.operators.heads import DecodeBoxes
from besra.graph.rewrite import Replacement, Rewriter, RuleDeclined, decline_unless

_MAX_LANES = 16


def merge_linear_convs(graph: Rewriter, layer: Layer) -> Replacement:
    """pointwise(conv(x, w1), w2) = conv(x, w2 @ w1), if no activation is between them."""
    if not _is_plain_conv(layer) or not _is_linear_conv(first := layer.inputs[0].layer):
        return None
    assert isinstance(layer.op, FusedConv) and isinstance(first.op, FusedConv)
    y, weights, bias = layer.inputs
    if not layer.op.conv.resolve_geometry(y.shape, weights.shape[2:]).is_pointwise:
        return None
    decline_unless(graph.has_single_use(y), "the first convolution has a second consumer")
    x, first_weights, first_bias = first.inputs
    (output_count, inner_count), depth = weights.shape[:2], math.prod(first_weights.shape[1:])
    separate_cost = depth * _count_vectors(inner_count) + inner_count * _count_vectors(output_count)
    decline_unless(
        depth * _count_vectors(output_count) < separate_cost, "the two are a cheaper factorization"
    )
    matrix = np.asarray(weights.value, float)[:, :, 0, 0]
    with np.errstate(all="ignore"):
        merged_weights = np.tensordot(matrix, np.asarray(first_weights.value), 1).astype(FLOAT)
        merged_bias = (matrix @ first_bias.value + bias.value).astype(FLOAT)
    _decline_unless_finite(merged_weights, merged_bias)
    return graph.add(replace(layer.op, conv=first.op.conv), x, merged_weights, merged_bias, name=layer.name)


def _decline_unless_finite(*arrays: Array) -> None:
    """Reordering the arithmetic would spread an infinity or a NaN to outputs that do not depend on it."""
    decline_unless(all(np.isfinite(array).all() for array in arrays), "a weight or a bias is not finite")


def fuse_parallel_convs(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(x, w1), conv(x, w2) = split(conv(x, concat(w1, w2))), so that the outputs share vectors."""
    if _get_fusion_key(graph.source_layer) and graph.source_layer not in graph.merged:
        convs = graph.get_layers_with_same_key(_get_fusion_key)
        if len(convs) == 1:
            return None
        counts = [conv.inputs[1].shape[0] for conv in convs]
        saves_vectors = _count_vectors(sum(counts)) < sum(map(_count_vectors, counts))
        decline_unless(saves_vectors, "the fused output channels would need as many vectors")
        _merge_convs(graph, layer, convs)
    return graph.merged.get(graph.source_layer)


def fuse_wide_parallel_convs(graph: Rewriter, layer: Layer) -> Replacement:
    """Like `fuse_parallel_convs`, for outputs that already fill their vectors. It saves a GPU's launches."""
    is_candidate = _get_wide_fusion_key(graph.source_layer) and graph.source_layer not in graph.merged
    if is_candidate and len(convs := graph.get_layers_with_same_key(_get_wide_fusion_key)) > 1:
        _merge_convs(graph, layer, convs)
    return graph.merged.get(graph.source_layer)


def _merge_convs(graph: Rewriter, layer: Layer, convs: list[Layer]) -> None:
    weights = np.concatenate([np.asarray(conv.inputs[1].value) for conv in convs])
    biases = np.concatenate([np.asarray(conv.inputs[2].value) for conv in convs])
    fused = graph.add(layer.op, layer.inputs[0], weights, biases, name=layer.name)
    counts = [conv.inputs[1].shape[0] for conv in convs]
    for conv, channels in zip(convs, _partition_channels(counts), strict=True):
        graph.merged[conv] = graph.add(ops.Gather(axis=1), fused, channels, name=conv.name)


def _get_fusion_key(layer: Layer, fills_vectors: bool = False) -> Hashable:
    """Return what parallel convolutions must have in common, or None if `layer` is not a candidate."""
    if not _is_plain_conv(layer):
        return None
    x, weights, _ = layer.inputs
    return (layer.op, x, weights.shape[1:]) if (weights.shape[0] % _MAX_LANES == 0) == fills_vectors else None


def _get_wide_fusion_key(layer: Layer) -> Hashable:
    return _get_fusion_key(layer, fills_vectors=True)


def _is_plain_conv(layer: Layer) -> bool:
    """Return whether `layer` is a convolution without groups or a residual."""
    return isinstance(layer.op, FusedConv) and layer.op.conv.group == 1 and len(layer.inputs) == 3


def _is_linear_conv(layer: Layer) -> bool:
    """Return whether `layer` is a plain convolution without an activation."""
    return isinstance(op := layer.op, FusedConv) and _is_plain_conv(layer) and op == FusedConv(op.conv)


def _count_vectors(channel_count: int) -> int:
    return math.ceil(channel_count / _MAX_LANES)


def _partition_channels(counts: list[int]) -> list[Array]:
    """Return consecutive ranges of channel indices, with the lengths `counts`."""
    return np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])


def subtract_background_logits(graph: Rewriter, layer: Layer) -> Replacement:
    """softmax(background, x)[1] = sigmoid(x - background), which halves the logits of a one-class head."""
    if not isinstance(op := layer.op, DecodeBoxes) or layer.inputs[1].tensor.size > 1:
        return None
    if op.score_transform.classes != "softmax" or not op.score_transform.has_background:
        return None

    def subtract(logits: Pin) -> Pin:
        conv = _get_source_conv(logits)
        if not conv or not _is_linear_conv(conv) or conv.tensors[0].shape != logits.shape:
            raise RuleDeclined("the logits are not the output of a convolution of their own")
        channels = np.asarray(logits.layer.inputs[1].value)
        weights, bias = (np.asarray(x.value)[channels] for x in conv.inputs[1:])
        _decline_unless_finite(weights, bias)
        differences = (x[1::2] - x[::2] for x in (weights, bias))
        return graph.add(conv.op, conv.inputs[0], *differences, name=conv.name)

    levels = [x._replace(classes=subtract(x.classes)) for x in op.group_levels(layer.inputs[3:])]
    op = replace(op, score_transform=replace(op.score_transform, classes="sigmoid", has_background=False))
    tensors = [x for level in levels for x in level.present]
    return graph.add(op, *layer.inputs[:3], *tensors, name=layer.name).layer.outputs


def factor_narrow_conv(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(x) = the sum over its taps of shift(pointwise(x)), which is known as kn2row.

    With few outputs, the taps fill the vectors, and only their products are shifted instead of all of x.
    """
    if not isinstance(fused := layer.op, FusedConv) or fused.conv.group > 1 or fused.conv.strides != (1, 1):
        return None
    x, weights, *rest = layer.inputs
    output_count, input_count, *kernel = weights.shape
    tap_count = math.prod(kernel)
    product_count = tap_count * output_count
    if tap_count == 1 or product_count > 4 * _MAX_LANES or input_count < 2 * _MAX_LANES:
        return None
    _decline_unless_finite(np.asarray(weights.value))
    add, zeros = graph.make_adder(layer.name), np.zeros(product_count, FLOAT)
    filters = np.moveaxis(np.asarray(weights.value), 1, -1).reshape(product_count, input_count, 1, 1)
    products = add(FusedConv(ops.Conv()), x, filters, zeros)
    shifts = np.tile(np.eye(tap_count, dtype=FLOAT), (output_count, 1)).reshape(-1, 1, *kernel)
    shifted = add(FusedConv(replace(fused.conv, group=product_count)), products, shifts, zeros)
    sums = np.eye(output_count, dtype=FLOAT).repeat(tap_count, 1)[..., None, None]
    return add(replace(fused, conv=ops.Conv()), shifted, sums, *rest)


def split_score_conv(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(x, w)[:, channels] = conv(x, w[channels]), applied to the scores that a head thresholds first.

    The other channels are then computed only for cells that have a score above the threshold.
    """
    if not isinstance(layer.op, DecodeBoxes):
        return None
    tensors, shares_conv = [], False
    for level in layer.op.group_levels(layer.inputs[3:]):
        scores = level.objectness or level.classes
        conv = _get_source_conv(scores)
        others = [x for x in level.present if conv and x != scores and _get_source_conv(x) == conv]
        shares_conv |= bool(others)
        channel_count = sum(x.shape[1] for x in [scores, *others])
        is_profitable = _count_vectors(scores.shape[1]) < _count_vectors(channel_count)
        separated = _extract_conv(graph, [scores]) | _extract_conv(graph, others) if is_profitable else {}
        tensors += [separated.get(x, x) for x in level.present]
    if not shares_conv:
        return None
    decline_unless(tensors != layer.inputs[3:], "too few channels share a convolution with the scores")
    return graph.add(layer.op, *layer.inputs[:3], *tensors, name=layer.name).layer.outputs


def split_attribute_conv(graph: Rewriter, layer: Layer) -> Replacement:
    """The same for mask coefficients that share a convolution with the boxes, as they are needed later."""
    if not isinstance(layer.op, GatherAttributes):
        return None

    def separate(x: Pin) -> Pin:
        conv = _get_source_conv(x)
        is_profitable = conv and conv.tensors[0].shape[1] - x.shape[1] >= 2 * _MAX_LANES
        return _extract_conv(graph, [x])[x] if is_profitable else x

    levels = list(map(separate, layer.inputs[3:]))
    if levels == layer.inputs[3:]:
        return None
    return graph.add(layer.op, *layer.inputs[:3], *levels, name=layer.name).layer.outputs


def _get_source_conv(x: Pin) -> Layer | None:
    """Return the plain convolution from which `x` gathers channels, if there is one."""
    if x.op != ops.Gather(axis=1):
        return None
    source, channels = x.layer.inputs
    return source.layer if channels.value is not None and _is_plain_conv(source.layer) else None


def _extract_conv(graph: Rewriter, gathers: list[Pin]) -> dict[Pin, Pin]:
    """Add a convolution that computes only the channels of `gathers`, and return their replacements."""
    source = gathers[0].layer.inputs[0].layer
    channels = np.concatenate([np.asarray(x.layer.inputs[1].value) for x in gathers])
    weights, bias = (np.asarray(x.value)[channels] for x in source.inputs[1:])
    add = graph.make_adder(source.name)
    conv = add(source.op, source.inputs[0], weights, bias)
    ranges = _partition_channels([x.shape[1] for x in gathers])
    return {x: add(ops.Gather(axis=1), conv, indices) for x, indices in zip(gathers, ranges, strict=True)}


def move_conv_before_resize(graph: Rewriter, layer: Layer) -> Replacement:
    """conv(concat(resize(a), b)) = resize(conv(a)) + conv(b), for a pointwise convolution."""
    if not isinstance(fused := layer.op, FusedConv):
        return None
    x, weights, bias, *_ = layer.inputs
    parts = x.layer.inputs if isinstance(x.op, ops.Concat) and x.op.axis in (1, -3) else []
    if len(parts) < 2 or not any(isinstance(part.op, ops.Resize) for part in parts):
        return None
    decline_unless(_is_plain_conv(layer), "the convolution has groups or a residual")
    is_pointwise = fused.conv.resolve_geometry(x.shape, weights.shape[2:]).is_pointwise
    decline_unless(is_pointwise, "the convolution is not pointwise")
    upsampled = [index for index, part in enumerate(parts) if _is_profitable_upsampling(part)]
    decline_unless(upsampled, "the resized input has too few channels, or is enlarged too little")
    index, add = upsampled[0], graph.make_adder(layer.name)
    resize, others = parts[index].layer, parts[:index] + parts[index + 1 :]
    source, matrix = resize.inputs[0], np.asarray(weights.value)
    channels = sum(part.shape[1] for part in parts[:index]) + np.arange(source.shape[1])
    projected = add(FusedConv(fused.conv), source, matrix[:, channels], np.zeros(len(matrix), FLOAT))
    # Only the spatial scales or sizes, since the channel count has changed.
    resize_operands = [x and np.asarray(x.value)[-2:] for x in resize.slots[1:]]
    residual = graph.add(resize.op, projected, *resize_operands, name=resize.name)
    operands = add(ops.Concat(1), *others), np.delete(matrix, channels, 1), bias, residual
    return add(FusedConv(fused.conv, after_residual=fused.before_residual), *operands)


def _is_profitable_upsampling(x: Pin) -> bool:
    if not isinstance(x.op, ops.Resize):
        return False
    source = x.layer.inputs[0]
    return source.shape[1] >= 2 * _MAX_LANES and x.tensor.size >= 2 * source.tensor.size
