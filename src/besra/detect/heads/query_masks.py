"""A DETR's masks: the dot product of each query's features with each cell of a feature map, plus a bias.

The head reads the two factors, so that the product is computed only for the boxes that are kept.
"""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from besra.detect.heads.tracing import ROUNDING_OPS, evaluate_unrounded, get_product
from besra.graph import FLOAT, Array, Graph, Layer, Pin, TensorInfo
from besra.graph import operators as ops

_LAYOUT_OPS = ops.Reshaping | ops.Transpose | ROUNDING_OPS
_MAX_LAYOUTS = 16
_TOLERANCE = 0.01  # the random logits have a standard deviation of sqrt(C)


class MaskFactors(NamedTuple):
    coefficients: Pin
    """[queries, C], with any leading axes of length 1."""
    prototypes: Pin
    """[1, C, rows, columns]"""
    bias: float

    def add_operands(self, graph: Graph) -> tuple[Pin, Pin]:
        """Return the coefficients and the prototypes of a `BoxList`. The bias gets a channel of ones."""
        add, (features, projection) = graph.make_adder("masks"), _split_projection(self.prototypes)
        rows = add(ops.Reshape(), add(ops.Cast(FLOAT), self.coefficients), np.array([-1, len(projection)]))
        bias = np.append(np.zeros(features.shape[1], FLOAT), FLOAT.type(self.bias))
        ones = np.ones((1, 1, *features.shape[2:]), FLOAT)
        coefficients = add(ops.Add(), add(ops.MatMul(), rows, projection), bias)
        return coefficients, add(ops.Concat(1), add(ops.Cast(FLOAT), features), ones)


def is_activation_product(layer: Layer) -> bool:
    is_product = isinstance(get_product(layer), ops.MatMul | ops.Einsum) and len(layer.inputs) > 1
    return is_product and all(pin.value is None for pin in layer.inputs[:2])


def find_mask_factors(graph: Graph, masks: Pin, query_count: int) -> MaskFactors | None:
    """Return the factors of `masks`, which are logits or probabilities, if they verify on random values."""
    logits = masks
    while isinstance(logits.op, ROUNDING_OPS):
        logits = logits.layer.inputs[0]
    logits = logits.layer.inputs[0] if isinstance(logits.op, ops.Sigmoid) else logits
    products = list(filter(is_activation_product, graph.get_required_layers([logits])))
    for operands in permutations(products[-1].inputs[:2]) if products else ():
        for coefficients, prototypes in product(*map(_list_layouts, operands)):
            if not _are_compatible(logits.tensor, coefficients.tensor, prototypes.tensor, query_count):
                continue
            if (bias := _measure_bias(graph, logits, coefficients, prototypes)) is not None:
                return MaskFactors(coefficients, prototypes, bias)
    return None


def _list_layouts(pin: Pin) -> list[Pin]:
    """Return `pin`, and the earlier tensors of which it is a reshaped, transposed or rounded copy."""
    pins = [pin]
    while isinstance(pins[-1].op, _LAYOUT_OPS) and len(pins) < _MAX_LAYOUTS:
        pins.append(pins[-1].layer.inputs[0])
    return pins


def _are_compatible(logits: TensorInfo, rows: TensorInfo, prototypes: TensorInfo, query_count: int) -> bool:
    if len(prototypes.shape) != 4 or not rows.dtype.kind == prototypes.dtype.kind == "f":
        return False
    batch_size, channel_count, height, width = prototypes.shape
    return (
        batch_size == 1
        and rows.shape[-2:] == (query_count, channel_count)
        and rows.size == query_count * channel_count > 0
        and logits.size == query_count * height * width > 0
    )


def _measure_bias(graph: Graph, logits: Pin, coefficients: Pin, prototypes: Pin) -> float | None:
    """Return the constant by which `logits` exceed the product of the two factors, or None."""
    rng = np.random.default_rng(0)
    feeds = {pin: rng.standard_normal(pin.shape, FLOAT) for pin in (coefficients, prototypes)}
    layers = graph.get_required_layers([logits], feeds)
    if any(pin.layer.id == 0 for layer in layers for pin in layer.inputs):
        return None
    feeds[prototypes][..., 0, 0] = 0  # the first logit is then the bias
    actual = evaluate_unrounded(graph, feeds, [logits])[0].ravel()
    expected = np.tensordot(feeds[coefficients], feeds[prototypes][0], 1).ravel() + actual[0]
    return float(actual[0]) if np.allclose(actual, expected, rtol=0, atol=_TOLERANCE) else None


def _split_projection(prototypes: Pin) -> tuple[Pin, Array]:
    """Return the features and the matrix [weights | bias] that a pointwise convolution applies to them.

    Applied to the queries instead, the matrix costs far less. Without such a layer, it is the identity.
    """
    channel_count = prototypes.shape[1]
    while isinstance(prototypes.op, ops.Identity):
        prototypes = prototypes.layer.inputs[0]
    if isinstance(op := prototypes.op, ops.Conv) and op.group == 1:
        features, *parameters = prototypes.layer.inputs
        values = [pin.value.reshape(channel_count, -1) for pin in parameters if pin.value is not None]
        geometry = op.resolve_geometry(features.shape, parameters[0].shape[2:])
        if geometry.is_pointwise and len(values) == len(parameters):
            weights, bias, *_ = *values, np.zeros((channel_count, 1))
            return features, np.hstack([weights, bias]).astype(FLOAT)
    return prototypes, np.eye(channel_count, channel_count + 1, dtype=FLOAT)
