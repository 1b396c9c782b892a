"""Composite ONNX operators whose expansion depends on the input shapes or types."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from besra.errors import require
from besra.graph.graph import Adder, Graph, Pin
from besra.graph.operator import Composite, Shape
from besra.graph.operators.checks import get_int_list, normalize_axis
from besra.graph.operators.elementwise import Add, Cast, Identity, Mul, Reciprocal, Sqrt, Sub
from besra.graph.operators.movement import Reshape
from besra.graph.operators.reductions import LayerNormalization, Reduce, ReduceMean


def add_reshape(add: Adder, x: Pin, shape: Shape) -> Pin:
    return add(Reshape(allowzero=True), x, np.array(shape, np.int64))


class CastLike(Composite):
    def expand(self, add: Adder, x: Pin, like: Pin) -> Pin:
        return add(Cast(like.tensor.dtype), x)


@dataclass(frozen=True)
class ReduceAlong(Composite):
    """A reduction whose axes are an input, which must fold to a constant."""

    reduction: Reduce
    noop_with_empty_axes: bool = False

    def expand(self, add: Adder, x: Pin, axes: Pin) -> Pin:
        axis_list = tuple(get_int_list(axes.tensor, "axes"))
        is_noop = self.noop_with_empty_axes and not axis_list
        return add(Identity() if is_noop else replace(self.reduction, axes=axis_list or None), x)


@dataclass(frozen=True)
class GroupNormalization(Composite):
    """The scale and bias are per channel or, as in opset 18, per group."""

    num_groups: int | None = None
    """None means one group per channel, which is instance normalization."""
    epsilon: float = 1e-5

    def expand(self, add: Adder, x: Pin, scale: Pin, bias: Pin) -> Pin:
        require(len(x.shape) >= 2, f"the input must be [batch, channels, ...], not {list(x.shape)}")
        batch, channels = x.shape[:2]
        groups = channels if self.num_groups is None else self.num_groups
        require(groups > 0 and channels % groups == 0, f"{channels} channels do not form {groups} groups")
        is_valid = scale.shape == bias.shape and scale.shape in ((channels,), (groups,))
        require(is_valid, f"scale and bias must have shape {(channels,)}, not {scale.shape} and {bias.shape}")
        grouped = add_reshape(add, x, (batch, groups, math.prod(x.shape[1:]) // groups))
        y = add(LayerNormalization(epsilon=self.epsilon), grouped, np.float32(1))
        y = add_reshape(add, y, x.shape) if scale.shape == (channels,) else y
        scale, bias = (add_reshape(add, pin, (-1, *[1] * (len(y.shape) - 2))) for pin in (scale, bias))
        return add_reshape(add, add(Add(), add(Mul(), y, scale), bias), x.shape)


@dataclass(frozen=True)
class LayerStatistics(Composite):
    """The optional outputs of ONNX's LayerNormalization: the mean and the inverse standard deviation."""

    normalisation: LayerNormalization

    output_count = 2

    def expand(self, add: Adder, x: Pin) -> list[Pin]:
        rank = len(x.shape)
        average = ReduceMean(tuple(range(normalize_axis(self.normalisation.axis, rank), rank)))
        mean = add(average, x)
        centered = add(Sub(), x, mean)
        variance = add(average, add(Mul(), centered, centered))
        deviation = add(Sqrt(), add(Add(), variance, np.float32(self.normalisation.epsilon)))
        return [mean, add(Reciprocal(), deviation)]


@dataclass(frozen=True)
class If(Composite):
    """Selects one of two subgraphs. Each receives all the inputs that follow the condition."""

    then_branch: Graph = field(repr=False)
    else_branch: Graph = field(repr=False)

    @property
    def output_count(self) -> int:
        return len(self.then_branch.outputs)

    def expand(self, add: Adder, condition: Pin, *inputs: Pin) -> list[Pin]:
        require(condition.tensor.size == 1, f"condition must be one value, not {list(condition.shape)}")
        if condition.value is None:
            return []
        return inline_branch(add, self.then_branch if condition.value.item() else self.else_branch, inputs)


def inline_branch(add: Adder, branch: Graph, inputs: Sequence[Pin]) -> list[Pin]:
    """Add the layers of `branch`, and return its outputs, or [] if any shape is data-dependent."""
    copies = dict(zip(map(branch.get_input_pin, branch.inputs), inputs, strict=True))

    def copy_pin(pin: Pin) -> Pin:
        return copies[pin] if pin.value is None else add(Identity(), pin.value)

    for layer in branch.get_required_layers():
        slots = [pin and copy_pin(pin) for pin in layer.slots]
        if isinstance(layer.op, Composite):
            results = layer.op.expand(add, *slots)
            results = [results] if isinstance(results, Pin) else results
        else:
            results = add(layer.op, *slots).layer.outputs
        if not results or not all(pin.layer.tensors for pin in results):
            return []
        copies.update(zip(layer.outputs, results, strict=True))
    return list(map(copy_pin, branch.outputs.values()))
