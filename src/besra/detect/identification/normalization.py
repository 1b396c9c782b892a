"""Adapt a family's preprocessing to the part of it that a graph does itself, before its first convolution."""

from itertools import product
from typing import Any

import numpy as np

from besra.detect.heads.tracing import evaluate_unrounded, is_convolution
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Recipe, Size
from besra.graph import FLOAT, Array, Graph, Pin
from besra.graph import operators as ops

_PROBE_COLORS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [64, 128, 192]], FLOAT)
_TOLERANCE = 0.01
"""As a fraction of the range of values. It allows for constants in float16 or int8."""
_MIN_QUANTIZED_SCALE = 1 / 8
"""Quantization steps per pixel value. An input with fewer was not calibrated on normalized pixels."""


def adapt_normalization(spec: ImageInputSpec, size: Size, family: Recipe) -> Recipe | None:
    """Return the changes to `family` with which the first convolution gets the values that it was trained on.

    Return None if the graph transforms its input in any other way than `family` does.
    """
    graph = spec.specialize_graph(size)
    convolution_input = _find_convolution_input(graph)
    if not convolution_input or max(len(family.mean), len(family.scale)) > spec.channel_count:
        return Recipe()
    colors = _PROBE_COLORS[:, : spec.channel_count]
    responses = np.array([_evaluate_color(spec, graph, convolution_input, color) for color in colors])
    # After a space-to-depth, the channels of one pixel are adjacent or evenly spaced.
    spacings = (1, max(1, responses.shape[1] // spec.channel_count))
    for spacing, direction in product(spacings, (1, -1)):
        actual, pixels = responses[:, ::spacing][:, : spec.channel_count], colors[:, ::direction]
        color = None if direction == 1 else (family.color or "bgr")[::-1]
        if _is_close(actual, pixels):
            mean, scale = _adapt_to_input_type(spec, family.mean[::direction], family.scale[::direction])
        elif _is_close(actual, (pixels - family.mean) * family.scale):
            mean, scale = _adapt_to_input_type(spec, (0,), (1,))
        else:
            continue
        is_unchanged = (mean, scale) == (family.mean, family.scale)
        return Recipe(color=color) if is_unchanged else Recipe(color=color, mean=mean, scale=scale)
    return None


def get_raw_recipe(spec: ImageInputSpec) -> Recipe:
    """Return the normalization that passes pixels unchanged into an 8-bit input. It is empty for others."""
    return Recipe(mean=128 * (spec.dtype.kind == "i"), scale=1) if spec.dtype.itemsize == 1 else Recipe()


def _adapt_to_input_type(spec: ImageInputSpec, mean: Any, scale: Any) -> tuple[tuple[float, ...], ...]:
    """Return the mean and scale that give the input the real values (pixel - mean) * scale."""
    raw = get_raw_recipe(spec)
    if quantization := spec.get_quantization():
        quant_scale, zero_point = quantization
        new_scale = np.divide(scale, quant_scale)
        new_mean = np.subtract(mean, zero_point / new_scale)
        is_raw = raw.scale and np.allclose(new_scale, 1, _TOLERANCE) and np.allclose(new_mean, raw.mean, 0, 1)
        if not is_raw and new_scale.min() >= _MIN_QUANTIZED_SCALE:
            return tuple(new_mean.tolist()), tuple(new_scale.tolist())
    return (raw.mean, raw.scale) if raw.scale else (mean, scale)


def _find_convolution_input(graph: Graph) -> Pin | None:
    """A convolution with at most 3 outputs counts as part of the normalization."""
    for layer in graph.get_required_layers():
        if layer.tensors and is_convolution(layer) and layer.tensors[0].shape[1] > 3:
            pin = layer.inputs[0]
            return pin.layer.inputs[0] if isinstance(pin.op, ops.DynamicQuantizeLinear) else pin
    return None


def _evaluate_color(spec: ImageInputSpec, graph: Graph, pin: Pin, color: Array) -> Array:
    """Return the channels at the center of `pin`, for an input of one color."""
    image = graph.get_input_pin(spec.name)
    pixels = np.broadcast_to(color if spec.channels_last else color[:, None, None], image.shape)
    ((feature_map,),) = evaluate_unrounded(graph, {image: pixels}, [pin])
    return feature_map[:, feature_map.shape[1] // 2, feature_map.shape[2] // 2]


def _is_close(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, _TOLERANCE * np.ptp(expected))
