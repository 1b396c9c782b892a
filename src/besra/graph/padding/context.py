"""The context that padding rules receive. It adds the layers that compute lengths and that fill padding."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from besra.graph import operators as ops
from besra.graph.graph import Graph, Operand, Pin
from besra.graph.operator import Array, Operator, Shape
from besra.graph.operators.indexing import INT64
from besra.graph.operators.nms import COUNT_TENSOR
from besra.graph.operators.padding import HintLength, PadAxis
from besra.graph.padding.lengths import (
    Length,
    LinearExpression,
    create_length,
    get_lower_bound,
    get_upper_bound,
    is_at_most,
)
from besra.graph.rewrite import RuleDeclined, decline_unless

MAX_PADDED_ELEMENTS = 2**26
"""Per tensor. Above this, the worst case would waste too much memory and time on a typical input."""
MAX_SYMBOLIC_ELEMENTS = 64
"""The size of the largest tensor that may hold a shape, or `Pad`'s two numbers for each axis."""

Lengths: TypeAlias = tuple[Length, ...]


class PaddedTensor(NamedTuple):
    pin: Pin
    """Its static shape is the upper bounds of `lengths`."""
    lengths: Lengths
    elements: Array | None = None
    """For a tensor that is computed from shapes, its elements as an object array of `Length`."""

    @classmethod
    def from_static(cls, pin: Pin) -> "PaddedTensor":
        return cls(pin, pin.shape)

    @property
    def rank(self) -> int:
        return len(self.lengths)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pin.tensor.dtype

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.lengths) if not isinstance(length, int)]


PaddingRules: TypeAlias = dict[type[Operator], Callable[..., PaddedTensor | list[PaddedTensor]]]
"""A rule's arguments are the `Padder`, the operator and its inputs. It may raise `RuleDeclined`."""


def get_capacities(lengths: Sequence[Length]) -> Shape:
    """Return the static shape of a tensor with `lengths`."""
    decline_unless(min(map(get_lower_bound, lengths), default=0) >= 0, "a length may be negative")
    shape = tuple(map(get_upper_bound, lengths))
    decline_unless(math.prod(filter(None, shape)) <= MAX_PADDED_ELEMENTS, "its capacity is too large")
    return shape


def replace_axis(lengths: Lengths, axis: int, *replacement: Length) -> Lengths:
    return (*lengths[:axis], *replacement, *lengths[axis + 1 :])


def require_equal_lengths(shapes: Iterable[Lengths]) -> None:
    decline_unless(len(set(shapes)) <= 1, "the lengths of its inputs are not provably equal")


def broadcast_lengths(*shapes: Lengths) -> Lengths:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        lengths = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        require_equal_lengths((length,) for length in lengths)
        result.append(lengths.pop() if lengths else 1)
    return tuple(result)


def get_dtype_range(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)


class Padder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.layer_name = graph, ""
        self.branch_condition: Pin | None = None
        """Inside an `If`, a boolean scalar: whether the branch is taken. If not, it must raise no error."""
        self._layers: dict[Hashable, Pin] = {}
        self._comparisons: dict[Length, tuple[Length, Length]] = {}
        """For each result of `is_less` and its negation, the smaller and the larger length if it is 1."""

    def add(self, op: Operator, *inputs: Operand) -> Pin:
        """Add a layer unless an equal one exists, so that equal computations give equal lengths."""
        slots = tuple(self.add_constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs)
        if (op, slots) not in self._layers:
            self._layers[op, slots] = self.graph.add(op, *slots, name=self.layer_name)
        return self._layers[op, slots]

    def add_constant(self, value: Array | np.generic) -> Pin:
        is_small = value.size <= MAX_SYMBOLIC_ELEMENTS
        key = (value.dtype, value.shape, value.tobytes()) if is_small else id(value)
        if key not in self._layers:
            self._layers[key] = self.graph.add_constant(value)
        return self._layers[key]

    def add_padded(self, lengths: Sequence[Length], op: Operator, *inputs: Operand) -> PaddedTensor:
        """Add a layer whose first output has `lengths`."""
        shape, pin = get_capacities(lengths), self.add(op, *inputs)
        assert pin.shape == shape, f"{pin.layer} has shape {pin.shape}, but the capacities are {shape}"
        return PaddedTensor(pin, tuple(lengths))

    def import_tensor(self, pin: Pin, max_length: int | None = None) -> PaddedTensor:
        """Describe a static `pin`, or one whose operator declares a dynamic axis of at most `max_length`."""
        if (axis := pin.tensor.dynamic_axis) is None:
            return PaddedTensor.from_static(pin)
        count = self.reshape(self.add(ops.Cast(INT64), pin.layer.outputs[-1]), []).pin
        capacity = pin.shape[axis] if max_length is None else max_length
        lengths = replace_axis(pin.shape, axis, create_length(count, 0, capacity))
        return self.add_padded(lengths, PadAxis(axis, capacity), pin, count)

    def reshape(self, x: Pin, lengths: Sequence[Length]) -> PaddedTensor:
        shape = get_capacities(lengths)
        return PaddedTensor(x if x.shape == shape else ops.add_reshape(self.add, x, shape), tuple(lengths))

    def expand(self, x: Operand, lengths: Sequence[Length]) -> PaddedTensor:
        return self.add_padded(lengths, ops.Expand(), x, np.array(get_capacities(lengths), INT64))

    def fill_padding(self, x: PaddedTensor, fill: Any, axes: Iterable[int] | None = None) -> Pin:
        """Return `x` with `fill` in the padding of `axes`, or of all axes."""
        pin, value = x.pin, np.array(fill, x.dtype)
        for axis in x.dynamic_axes if axes is None else sorted({*axes} & {*x.dynamic_axes}):
            pin = self.add(PadAxis(axis, pin.shape[axis]), pin, self.add_length(x.lengths[axis]), value)
        return pin

    def hint_length(self, pin: Pin, length: Length, axis: int = 0) -> Pin:
        """Return `pin` for a costly layer that may skip the entries of `axis` after `length`."""
        return pin if isinstance(length, int) else self.add(HintLength(axis), pin, self.add_length(length))

    def mask_untaken_branch(self, x: Pin, fill: int = 0) -> Pin:
        """Return `x`, or `fill` if the current branch is not taken."""
        condition = self.branch_condition
        return self.add(ops.Where(), condition, x, np.array(fill, x.tensor.dtype)) if condition else x

    # Lengths

    def get_elements(self, x: PaddedTensor) -> Array:
        """Return the elements of a small integer or boolean tensor, as an object array of `Length`."""
        if x.elements is not None:
            return x.elements
        is_valid = x.dtype.kind in "ib" and not x.dynamic_axes and x.pin.tensor.size <= MAX_SYMBOLIC_ELEMENTS
        decline_unless(is_valid, "an input that determines a shape is not a short list of integers")
        if x.pin.value is not None:
            return x.pin.value.astype(INT64).astype(object)
        flat = self.reshape(self.add(ops.Cast(INT64), x.pin), [x.pin.tensor.size]).pin
        pins = (self.add(ops.Gather(), flat, np.int64(index)) for index in range(flat.tensor.size))
        elements = [create_length(pin, *get_dtype_range(x.dtype)) for pin in pins]
        return np.array(elements, object).reshape(x.pin.shape)

    def get_element_list(self, x: PaddedTensor) -> list[Length]:
        return self.get_elements(x).ravel().tolist()

    def add_length(self, length: Length) -> Pin:
        """Return an int64 scalar with the value of `length`."""
        is_in_range = get_lower_bound(length) >= -(2**63) and get_upper_bound(length) < 2**63
        decline_unless(is_in_range, "a length may overflow int64")
        if isinstance(length, int):
            return self.add_constant(np.int64(length))
        total, *others = (
            x.pin if factor == 1 else self.add(ops.Mul(), x.pin, self.add_length(factor))
            for x, factor in length.terms
        )
        for addend in [*others, self.add_length(length.offset)] if length.offset else others:
            total = self.add(ops.Add(), total, addend)
        return total

    def add_lengths(self, lengths: Sequence[Length]) -> Pin:
        """Return an int64 list with the values of `lengths`."""
        first, *others = (self.reshape(self.add_length(length), [1]).pin for length in lengths)
        return self.add(ops.Concat(0), first, *others) if others else first

    def add_count(self, length: Length) -> Pin:
        """Return `length` as a `COUNT_TENSOR`."""
        return self.reshape(self.add(ops.Cast(COUNT_TENSOR.dtype), self.add_length(length)), [1]).pin

    def minimum(self, a: Length, b: Length) -> Length:
        if is_at_most(a, b) or is_at_most(b, a):
            return a if is_at_most(a, b) else b
        pin = self.add(ops.Min(), *sorted(map(self.add_length, (a, b))))
        return create_length(
            pin, min(map(get_lower_bound, (a, b))), min(map(get_upper_bound, (a, b))), (a, b)
        )

    def maximum(self, a: Length, b: Length) -> Length:
        if is_at_most(a, b) or is_at_most(b, a):
            return b if is_at_most(a, b) else a
        pin = self.add(ops.Max(), *sorted(map(self.add_length, (a, b))))
        return create_length(pin, max(map(get_lower_bound, (a, b))), max(map(get_upper_bound, (a, b))))

    def multiply(self, a: Length, b: Length) -> Length:
        if isinstance(a, int):
            return b * a
        if isinstance(b, int):
            return a * b
        bounds = get_lower_bound, get_upper_bound
        products = [first(a) * second(b) for first in bounds for second in bounds]
        pin = self.add(ops.Mul(), *sorted(map(self.add_length, (a, b))))
        return create_length(pin, min(products), max(products))

    def multiply_all(self, lengths: Sequence[Length]) -> Length:
        return reduce(self.multiply, lengths) if lengths else 1

    def divide(self, a: Length, b: Length) -> Length:
        """Return a // b, for a non-negative `a` and a positive constant `b`."""
        low, high = get_lower_bound(a), get_upper_bound(a)
        if isinstance(b, LinearExpression) or b <= 0 or low < 0:
            raise RuleDeclined("a division of lengths has a variable divisor or a negative operand")
        if b == 1:
            return a
        return create_length(self.add(ops.Div(), self.add_length(a), self.add_length(b)), low // b, high // b)

    def count_steps(self, distance: Length, step: int) -> Length:
        """Return the length of `range(0, distance, step)`."""
        distance = self.maximum(distance * (1 if step > 0 else -1), 0)
        return self.divide(distance + (abs(step) - 1), abs(step))

    def is_less(self, a: Length, b: Length) -> Length:
        """Return 1 if a < b, and otherwise 0."""
        if is_at_most(a + 1, b) or is_at_most(b, a):
            return int(is_at_most(a + 1, b))
        result = self.import_boolean(self.add(ops.Less(), self.add_length(a), self.add_length(b)))
        self._comparisons |= {result: (a, b), 1 - result: (b, a)}
        return result

    def import_boolean(self, pin: Pin) -> Length:
        """Return the single element of the boolean `pin`, as 0 or 1."""
        return create_length(self.add(ops.Cast(INT64), self.reshape(pin, []).pin), 0, 1)

    def select(self, condition: Length, a: Length, b: Length) -> Length:
        """Return `a` if `condition` is 1, and `b` if it is 0."""
        if a == b or isinstance(condition, int):
            return a if condition else b
        # MMDeploy spells a minimum in this way, and its bound is tighter than that of either choice.
        if (ordered := self._comparisons.get(condition)) in ((a, b), (b, a)):
            return self.minimum(a, b) if ordered == (a, b) else self.maximum(a, b)
        is_true = self.add(ops.Cast(np.dtype(bool)), self.add_length(condition))
        pin = self.add(ops.Where(), is_true, self.add_length(a), self.add_length(b))
        return create_length(pin, min(map(get_lower_bound, (a, b))), max(map(get_upper_bound, (a, b))))
