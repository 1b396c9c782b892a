"""Symbolic evaluation of shape arithmetic, so that the shapes that a model computes keep their bounds."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from besra.graph import operators as ops
from besra.graph.operator import Array, Operator
from besra.graph.operators.checks import get_constant, get_int_list, normalize_axis
from besra.graph.operators.indexing import INT64
from besra.graph.padding.context import (
    PaddedTensor,
    Padder,
    PaddingRules,
    get_capacities,
    get_dtype_range,
)
from besra.graph.padding.lengths import Length, get_lower_bound, get_upper_bound, is_at_most
from besra.graph.rewrite import RuleDeclined, decline_unless


def create_symbolic_tensor(padder: Padder, elements: Array, dtype: np.dtype[Any]) -> PaddedTensor:
    """Return a tensor of `elements`, which is a constant if all of them are."""
    low, high = get_dtype_range(dtype)
    is_in_range = all(low <= get_lower_bound(n) and get_upper_bound(n) <= high for n in elements.flat)
    decline_unless(is_in_range, "the arithmetic may overflow")
    if all(isinstance(n, int) for n in elements.flat):
        return PaddedTensor.from_static(padder.add_constant(elements.astype(dtype)))
    pin = padder.add(ops.Cast(dtype), padder.add_lengths(elements.ravel().tolist()))
    return padder.reshape(pin, elements.shape)._replace(elements=elements)


def evaluate_symbolically(padder: Padder, op: Operator, inputs: Sequence[Any]) -> list[Array]:
    """Return the elements of each output of `op`, whose static `inputs` are integers or booleans."""
    match op:
        case ops.Concat():
            return list(op.evaluate(*map(padder.get_elements, inputs)))
        case ops.Movement():
            operands = (x and get_constant(x.pin.tensor, "indices") for x in inputs[1:])
            results = op.evaluate(padder.get_elements(inputs[0]), *operands)
            return [result.astype(object) for result in results]
        case ops.Identity() | ops.Cast():
            return [padder.get_elements(inputs[0])]
        case ops.Reduce() if type(op) in _REDUCTIONS:
            combine, x = _get_function(padder, _REDUCTIONS[type(op)]()), padder.get_elements(inputs[0])
            decline_unless(x.ndim == 1 and x.size, "only a list of lengths is reduced symbolically")
            return [np.array([reduce(combine, x)] if op.keepdims else reduce(combine, x), object)]
    function = np.frompyfunc(_get_function(padder, op), len(inputs), 1)
    return [np.asarray(function(*map(padder.get_elements, inputs)), object)]


_REDUCTIONS: dict[type[Operator], type[Operator]] = {
    ops.ReduceSum: ops.Add,
    ops.ReduceProd: ops.Mul,
    ops.ReduceMin: ops.Min,
    ops.ReduceMax: ops.Max,
}


def _get_function(padder: Padder, op: Operator) -> Callable[..., Length]:
    functions: dict[type[Operator], Callable[..., Length]] = {
        ops.Add: operator.add,
        ops.Sub: operator.sub,
        ops.Neg: lambda x: x * -1,
        ops.Mul: padder.multiply,
        ops.Div: padder.divide,
        ops.Min: padder.minimum,
        ops.Max: padder.maximum,
        ops.Where: padder.select,
        ops.Less: padder.is_less,
        ops.Greater: lambda a, b: padder.is_less(b, a),
        ops.LessOrEqual: lambda a, b: 1 - padder.is_less(b, a),
        ops.GreaterOrEqual: lambda a, b: 1 - padder.is_less(a, b),
        ops.Equal: _is_equal,
    }
    decline_unless(type(op) in functions, "the operator has no symbolic evaluation")
    return functions[type(op)]


def _is_equal(a: Length, b: Length) -> int:
    is_decided = a == b or is_at_most(a + 1, b) or is_at_most(b + 1, a)
    decline_unless(is_decided, "the bounds do not decide the comparison")
    return int(a == b)


def _pad_shape_of(padder: Padder, op: ops.ShapeOf, x: PaddedTensor) -> PaddedTensor:
    return create_symbolic_tensor(padder, np.array(x.lengths[op.start : op.end], object), INT64)


def _pad_constant_of_shape(padder: Padder, op: ops.ConstantOfShape, shape: PaddedTensor) -> PaddedTensor:
    return padder.expand(np.full((), op.value, op.dtype), padder.get_element_list(shape))


def _pad_range(padder: Padder, op: ops.Range, *bounds: PaddedTensor) -> PaddedTensor:
    decline_unless(all(x.pin.tensor.size == 1 for x in bounds), "start, limit and delta must be scalars")
    start, stop, step = (padder.get_elements(x).item() for x in bounds)
    if not isinstance(step, int) or not step:
        raise RuleDeclined("delta is zero or depends on the data")
    indices = create_range(padder, start, padder.count_steps(stop - start, step), step)
    return padder.add_padded(indices.lengths, ops.Cast(bounds[0].dtype), indices.pin)


def create_range(padder: Padder, start: Length, count: Length, step: int) -> PaddedTensor:
    """Return `count` int64 values from `start`."""
    offsets = np.arange(*get_capacities([count]), dtype=INT64) * step
    return padder.add_padded([count], ops.Add(), offsets, padder.add_length(start))


def get_axes(axes: PaddedTensor, rank: int) -> list[int]:
    """Return the non-negative values of an input that lists axes, which must be a constant."""
    return [normalize_axis(axis, rank) for axis in get_int_list(axes.pin.tensor, "axes")]


SHAPE_RULES: PaddingRules = {
    ops.ShapeOf: _pad_shape_of,
    ops.ConstantOfShape: _pad_constant_of_shape,
    ops.Range: _pad_range,
}
