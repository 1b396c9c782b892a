"""Selects the layers to quantize: those that save time, less those that cost most accuracy for it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from besra.compiler.cpu.int8_costs import estimate_int8_gain
from besra.graph import Layer
from besra.graph.operators.fused import FusedConv
from besra.jit.target import Target

_REFERENCE_TARGETS = [Target("avx512", "x86", 16, 32, 2**20, int8_dot=x) for x in ("vnni", "")]
"""The CPUs on which int8 gains most and least. They are fixed, so the file does not depend on the machine."""
_MIN_RELIABLE_FRACTION = 0.2  # of a group's error; a smaller difference is mostly the error of additivity
_QUANTIZE_SLOTS = 12  # per input vector

_Group: TypeAlias = tuple[str, ...]


def estimate_savings(layer: Layer) -> float:
    """Return the issue slots that quantizing `layer` saves, on average over the reference CPUs."""
    x, weights = layer.inputs[:2]
    input_count, *kernel = weights.shape[1:] if isinstance(layer.op, FusedConv) else weights.shape[:1]
    word_count = math.ceil(input_count / 4) * math.prod(kernel)

    def estimate_net_gain(target: Target) -> float:
        quantize_slots = _QUANTIZE_SLOTS * x.tensor.size / target.lanes
        return max(0, estimate_int8_gain(layer, target, word_count)) - quantize_slots

    return sum(map(estimate_net_gain, _REFERENCE_TARGETS)) / len(_REFERENCE_TARGETS)


def select_layers(
    savings: Mapping[str, float],
    measure_error: Callable[[Sequence[str]], float],
    budget: float,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> list[str]:
    """Return the layers to quantize, whose errors, which are roughly additive, sum to at most `budget`.

    Few layers cause most of the error, and each measurement compiles and runs the network. So this uses
    adaptive group testing: it bisects the group with the most error per saving, or drops a single layer.
    """
    errors: dict[_Group, float] = {tuple(savings): measure_error(list(savings))} if savings else {}

    def get_ratio(group: _Group) -> float:
        return errors[group] / sum(savings[name] for name in group)

    dropped = {}
    for _ in progress([*savings, *savings]):  # a tree has fewer nodes than twice its leaves
        if sum(errors.values()) <= budget:
            break
        error = errors.pop(group := max(errors, key=get_ratio))
        if len(group) == 1:
            dropped[group] = error
            continue
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        errors[first] = measure_error(first)
        remainder = error - errors[first]
        errors[second] = remainder if remainder > _MIN_RELIABLE_FRACTION * error else measure_error(second)
    for group, error in reversed(dropped.items()):  # the last one may have freed more than was needed
        if sum(errors.values()) + error <= budget:
            errors[group] = error
    return [name for name in savings if any(name in group for group in errors)]
