"""Compares the outputs of two engines."""

import math
from itertools import starmap

import numpy as np

from besra.benchmark.engines import Tensors
from besra.graph import Array, Graph
from besra.graph import operators as ops

TOLERANCES = {"fp32": 1e-3, "half": 0.2, "int8": 0.2}
"""The largest relative error of an output that counts as agreement."""
_SORTING_OPERATORS = ops.TopK | ops.NonMaxSuppression | ops.DetectionOutput | ops.BoxWithNMSLimit
"""After these, a rounding error may reorder or drop rows."""
_MIN_NORM = 0.1  # so that rounding noise in an output of nearly zeros is no disagreement
_MIN_ANCHOR_COUNT = 100  # fewer values may all be in [0, 1] by chance


def measure_error(graph: Graph, expected: Tensors, actual: Tensors, precision: str) -> float:
    """Return the largest relative L2 error of the outputs of `graph`. It is infinite for a missing output."""
    if not all(name in expected and name in actual for name in graph.outputs):
        return math.inf
    pairs = [(expected[name].astype(float), actual[name].astype(float)) for name in graph.outputs]
    if not any(isinstance(layer.op, _SORTING_OPERATORS) for layer in graph.get_required_layers()):
        return max(*starmap(_compare_arrays, pairs), *starmap(_compare_probabilities, pairs))
    if precision != "fp32":  # it selects other rows among near ties, and their ids have no distance
        pairs = [pair for pair in pairs if (pair[0] != pair[0].round()).any()] or pairs
    return max(starmap(_compare_sorted, pairs))


def _compare_arrays(expected: Array, actual: Array) -> float:
    if expected.size != actual.size or expected.squeeze().shape != actual.squeeze().shape:
        return math.inf
    expected, actual = expected.ravel(), actual.ravel()
    is_finite = np.isfinite(expected)
    if not np.array_equal(expected[~is_finite], actual[~is_finite], equal_nan=True):
        return math.inf
    expected, actual = expected[is_finite], actual[is_finite]
    error = np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + _MIN_NORM)
    return math.inf if np.isnan(error) else float(error)


def _compare_probabilities(expected: Array, actual: Array) -> float:
    """Compare only the fields in [0, 1] of an [anchor, field] matrix, as coordinates dominate its norm."""
    anchor_count = max(expected.shape, default=0)
    if expected.ndim > 3 or expected.size != actual.size or anchor_count < _MIN_ANCHOR_COUNT:
        return 0
    is_in_range, anchor_axis = (expected >= 0) & (expected <= 1), expected.shape.index(anchor_count)
    mask = np.broadcast_to(is_in_range.all(anchor_axis, keepdims=True), expected.shape)
    return _compare_arrays(expected[mask], actual.reshape(expected.shape)[mask])


def _compare_sorted(expected: Array, actual: Array) -> float:
    """Compare the distributions of the values. A difference in their count is an error too."""
    count, max_count = sorted((expected.size, actual.size))
    quantiles = (
        np.sort(x, None)[np.linspace(0, x.size - 1, count).round().astype(int)] for x in (expected, actual)
    )
    return max(_compare_arrays(*quantiles), (max_count - count) / max(1, max_count))
