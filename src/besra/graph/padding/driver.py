"""Copies a graph, and applies the padding rules to the layers that have a dynamic input or output."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from besra.errors import Error, error_context, require
from besra.graph import operators as ops
from besra.graph.custom import PythonLayer
from besra.graph.graph import Graph, Layer, Pin
from besra.graph.operator import TensorInfo
from besra.graph.operators.padding import ForgetShape, PadAxis, PadToShape, UnpadAxis
from besra.graph.padding.arithmetic import ARITHMETIC_RULES
from besra.graph.padding.context import (
    MAX_SYMBOLIC_ELEMENTS,
    PaddedTensor,
    Padder,
    PaddingRules,
    get_capacities,
)
from besra.graph.padding.indexing import INDEXING_RULES
from besra.graph.padding.movement import MOVEMENT_RULES
from besra.graph.padding.nms import pad_non_max_suppression
from besra.graph.padding.shapes import SHAPE_RULES, create_symbolic_tensor, evaluate_symbolically
from besra.graph.rewrite import RuleDeclined, decline_unless

_logger = logging.getLogger("besra.graph.passes")


class _Unbounded(NamedTuple):
    """A tensor whose shape has no static bound. `pin` computes it in NumPy, and `reason` names the cause."""

    pin: Pin
    reason: str


_Copy: TypeAlias = PaddedTensor | Pin | _Unbounded
"""A `Pin` is a copy that needs no rule: it is static, or its operator declares a dynamic axis."""


def pad_dynamic_shapes(graph: Graph) -> Graph:
    """Return a graph with the outputs of the static `graph`, in which every layer that can be bounded is."""
    if all(layer.tensors and not isinstance(layer.op, PadToShape) for layer in graph.get_required_layers()):
        return graph
    padder, copies = _copy_graph(graph, list(graph.outputs.values()))
    for name, copy in zip(graph.outputs, copies, strict=True):
        padder.layer_name = name
        padder.graph.output(name, _remove_padding(padder, copy))
    return padder.graph


def infer_capacities(graph: Graph, pins: Sequence[Pin]) -> list[TensorInfo]:
    """Return the type, the largest possible shape and the first dynamic axis of each of `pins`."""
    tensors = []
    for copy in _copy_graph(graph, pins)[1]:
        if isinstance(copy, _Unbounded):
            with error_context(graph.source):
                raise Error(f"{copy.reason}, so the shapes after it have no static bound")
        if isinstance(copy, Pin):
            tensors.append(copy.tensor)
        else:
            axis = min(copy.dynamic_axes, default=None)
            tensors.append(TensorInfo(copy.pin.shape, copy.dtype, dynamic_axis=axis))
    return tensors


def _copy_graph(graph: Graph, pins: Sequence[Pin]) -> tuple[Padder, list[_Copy]]:
    padder = Padder(Graph(graph.source, graph.metadata))
    inputs = {graph.get_input_pin(name): name for name in graph.inputs}
    bindings = {pin: padder.graph.add_static_input(name, pin.tensor) for pin, name in inputs.items()}
    return padder, _copy_layers(padder, graph, pins, bindings)


def _copy_layers(
    padder: Padder, graph: Graph, pins: Sequence[Pin], inputs: Mapping[Pin, _Copy]
) -> list[_Copy]:
    copies = dict(inputs)

    def get_copy(pin: Pin) -> _Copy:
        return copies[pin] if pin.value is None else padder.add_constant(pin.value)

    for layer in graph.get_required_layers(pins):
        padder.layer_name = layer.name
        outputs = _copy_layer(padder, layer, [pin and get_copy(pin) for pin in layer.slots])
        copies.update(zip(layer.outputs, outputs, strict=True))
    return list(map(get_copy, pins))


def _copy_layer(padder: Padder, layer: Layer, inputs: Sequence[_Copy | None]) -> Sequence[_Copy]:
    reason = next((x.reason for x in inputs if isinstance(x, _Unbounded)), None)
    if not reason:
        try:
            return _pad_layer(padder, layer, [x for x in inputs if not isinstance(x, _Unbounded)])
        except (RuleDeclined, Error) as error:  # if the layer is invalid, its reference raises the error
            _logger.debug("pad_dynamic_shapes declined %r: %s", layer, str(error))
            reason = f"{layer}: {error}"
    require(not isinstance(layer.op, PadToShape), reason)
    slots = [x and padder.graph.add(ForgetShape(), _remove_padding(padder, x)) for x in inputs]
    added = padder.graph.add(layer.op, *slots, name=layer.name).layer
    return [_Unbounded(pin, reason) for pin in added.outputs]


def _pad_layer(padder: Padder, layer: Layer, inputs: Sequence[PaddedTensor | Pin | None]) -> Sequence[_Copy]:
    op = layer.op
    is_static = not any(isinstance(x, PaddedTensor) and x.dynamic_axes for x in inputs)
    needs_rule = isinstance(op, PadToShape) or (padder.branch_condition and _may_raise_error(layer))
    if is_static and not needs_rule and (copies := _copy_static_layer(padder, layer, inputs)):
        return copies
    rule = next((_RULES[base] for base in type(op).__mro__ if base in _RULES), None)
    if not rule:
        raise RuleDeclined("the operator does not support a dynamic axis")
    results = rule(padder, op, *(padder.import_tensor(x) if isinstance(x, Pin) else x for x in inputs))
    outputs = [results] if isinstance(results, PaddedTensor) else results
    # No kernel computes a tensor that is always empty.
    return [x if x.pin.tensor.size else padder.expand(np.zeros((), x.dtype), x.lengths) for x in outputs]


def _may_raise_error(layer: Layer) -> bool:
    """Return whether `layer` can fail for some values, as those of a branch that is not taken may be."""
    if type(layer.op) in INDEXING_RULES:
        return any(indices.value is None for indices in layer.inputs[1:2])
    return isinstance(layer.op, ops.RoiAlign | ops.If | PythonLayer)


def _copy_static_layer(
    padder: Padder, layer: Layer, inputs: Sequence[PaddedTensor | Pin | None]
) -> Sequence[_Copy]:
    """Return the copies of the layer's outputs, or [] if their shapes depend on the data."""
    try:
        slots = (x.pin if isinstance(x, PaddedTensor) else x for x in inputs)
        added = padder.graph.add(layer.op, *slots, name=layer.name).layer
    except Error:  # an input that determines a shape is not a constant
        return []
    if not added.tensors:
        return []
    is_symbolic = any(isinstance(x, PaddedTensor) and x.elements is not None for x in inputs)
    result = added.tensors[0]
    if is_symbolic and result.dtype.kind in "ib" and result.size <= MAX_SYMBOLIC_ELEMENTS:
        with suppress(RuleDeclined, Error):
            tensors = [padder.import_tensor(x) if isinstance(x, Pin) else x for x in inputs]
            results = evaluate_symbolically(padder, layer.op, tensors)
            return [create_symbolic_tensor(padder, x, result.dtype) for x in results]
    return added.outputs


def _remove_padding(padder: Padder, x: _Copy) -> Pin:
    """Return a pin with the exact shape of `x`. A plan's output can have one dynamic axis."""
    if not isinstance(x, PaddedTensor):
        return x if isinstance(x, Pin) else x.pin
    pin = x.pin
    for axis in x.dynamic_axes:
        pin = padder.add(UnpadAxis(axis), pin, padder.add_count(x.lengths[axis]))
    return pin


def _pad_if(padder: Padder, op: ops.If, condition: PaddedTensor, *inputs: PaddedTensor) -> list[PaddedTensor]:
    """Run both branches, and select the results of one."""
    decline_unless(not condition.dynamic_axes, "the condition has a dynamic axis")
    is_true = padder.add(ops.Cast(np.dtype(bool)), padder.reshape(condition.pin, []).pin)
    if is_true.value is not None:
        return _inline_branch(padder, op.then_branch if is_true.value else op.else_branch, inputs)
    then_results = _inline_branch(padder, op.then_branch, inputs, is_true)
    else_results = _inline_branch(padder, op.else_branch, inputs, padder.add(ops.Not(), is_true))
    return [_select_tensor(padder, is_true, *pair) for pair in zip(then_results, else_results, strict=True)]


def _inline_branch(
    padder: Padder, branch: Graph, inputs: Sequence[PaddedTensor], condition: Pin | None = None
) -> list[PaddedTensor]:
    name, outer = padder.layer_name, padder.branch_condition
    if condition:
        padder.branch_condition = padder.add(ops.And(), outer, condition) if outer else condition
    try:
        bindings = dict(zip(map(branch.get_input_pin, branch.inputs), inputs, strict=True))
        copies = _copy_layers(padder, branch, list(branch.outputs.values()), bindings)
    finally:
        padder.layer_name, padder.branch_condition = name, outer
    results = []
    for copy in copies:
        if isinstance(copy, _Unbounded):
            raise RuleDeclined(copy.reason)
        results.append(padder.import_tensor(copy) if isinstance(copy, Pin) else copy)
    return results


def _select_tensor(padder: Padder, condition: Pin, a: PaddedTensor, b: PaddedTensor) -> PaddedTensor:
    decline_unless((a.rank, a.dtype) == (b.rank, b.dtype), "the branches differ in rank or type")
    is_true = padder.import_boolean(condition)
    lengths = [padder.select(is_true, *pair) for pair in zip(a.lengths, b.lengths, strict=True)]
    shape = get_capacities(lengths)

    def extend(x: PaddedTensor) -> Pin:
        pin = x.pin
        for axis, capacity in enumerate(shape):
            if capacity != pin.shape[axis]:
                pin = padder.add(PadAxis(axis, capacity), pin, padder.add_length(x.lengths[axis]))
        return pin

    if a.pin.tensor.size and b.pin.tensor.size:
        return padder.add_padded(lengths, ops.Where(), condition, extend(a), extend(b))
    larger = max(a, b, key=lambda x: x.pin.tensor.size)
    return padder.expand(extend(larger) if larger.pin.tensor.size else np.zeros((), a.dtype), lengths)


_RULES: PaddingRules = {
    **ARITHMETIC_RULES,
    **INDEXING_RULES,
    **MOVEMENT_RULES,
    **SHAPE_RULES,
    ops.NonMaxSuppression: pad_non_max_suppression,
    ops.If: _pad_if,
}
