"""Rewrite a graph that was exported for a fixed batch size above 1 into one for a single image.

The graph is copied layer by layer, to compute the first image's part of each tensor. A tensor's batch axis is
the one that is shorter in the copy. A reshape may merge it with others, as in [tokens * batch, features].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from besra.errors import Error, require
from besra.graph import Graph, Layer, Pin, Shape, TensorInfo
from besra.graph import operators as ops
from besra.graph.graph import Operand

_ALIGNED_OPS = ops.Binary | ops.BinaryPredicate | ops.Where | ops.MatMul | ops.Concat | ops.GatherElements
"""The operators whose operands share the batch axis."""


def remove_fixed_batch(source: Graph, input_names: Sequence[str]) -> Graph:
    declared = [source.inputs[name].shape or (None,) for name in input_names]
    batch_size = max(shape[0] or 1 for shape in declared)
    try:
        require(all(all(shape[1:]) for shape in declared), "the other axes are not fixed")
        shapes = [(batch_size, *(length or 1 for length in shape[1:])) for shape in declared]
        return _copy_for_one_image(source.specialise(dict(zip(input_names, shapes, strict=True))), batch_size)
    except Error as error:
        problem = f"the model has a batch size of {batch_size}, and cannot run on one image ({error})"
        raise Error(f"{problem}; export it with 1") from None


class _BatchAxis(NamedTuple):
    axis: int
    """Negative, since broadcasting aligns the last axes."""
    outer_length: int
    """The length of the part of the axis that varies more slowly than the batch index."""


def _copy_for_one_image(batched: Graph, batch_size: int) -> Graph:
    graph, copies, outer_lengths = (
        Graph(batched.source, batched.metadata),
        dict[Pin, Pin](),
        dict[Layer, int](),
    )
    for name in batched.inputs:
        pin = batched.get_input_pin(name)
        copies[pin] = graph.add_static_input(name, TensorInfo((1, *pin.shape[1:]), pin.tensor.dtype))
    for layer in batched.get_required_layers():
        operands: list[Operand] = [pin and copies.get(pin, pin.value) for pin in layer.slots]
        if layer.tensors:
            data = next(pin for pin in layer.inputs if pin.value is None)
            axis = int(np.argmax(np.not_equal(data.shape, copies[data].shape))) - len(data.shape)
            batch_axis = _BatchAxis(axis, outer_lengths.get(data.layer, 1))
            outer_lengths[layer] = _adapt_operands(layer, operands, data.shape, batch_axis, batch_size)
        copy = graph.add(layer.op, *operands, name=layer.name).layer
        for old, new in zip(layer.tensors, copy.tensors, strict=False):
            is_reduced = old.size == new.size * batch_size and len(old.shape) == len(new.shape)
            _require_independent(is_reduced or old.dynamic_axis is not None, layer)
        copies.update(zip(layer.outputs, copy.outputs, strict=True))
    for name, pin in batched.outputs.items():
        graph.output(name, copies[pin] if pin.value is None else graph.add_constant(pin.value))
    return graph


def _adapt_operands(
    layer: Layer, operands: list[Operand], data_shape: Shape, batch_axis: _BatchAxis, batch_size: int
) -> int:
    """Remove the batch from the constants in `operands`, and return the `outer_length` of the output."""
    (axis, outer_length), op, shape = batch_axis, layer.op, list(layer.tensors[0].shape)
    if isinstance(op, ops.Reshaping):
        outer_size = math.prod(data_shape[:axis]) * outer_length
        sizes = np.cumprod([1, *shape])
        axis = int(np.argmax(sizes > outer_size)) - 1
        _require_independent(
            outer_size % sizes[axis] == 0 == sizes[axis + 1] % (outer_size * batch_size), layer
        )
        outer_length = outer_size // int(sizes[axis])
    if isinstance(op, ops.Reshape | ops.Expand) or (isinstance(op, ops.Resize) and any(layer.slots[2:])):
        shape[axis] //= batch_size
        operands[-1] = np.array(shape)
    elif isinstance(op, ops.Softmax | ops.LogSoftmax):
        _require_independent((op.axis - axis) % len(shape), layer)
    elif isinstance(op, _ALIGNED_OPS) and not (isinstance(op, ops.MatMul) and axis >= -2):
        first_image = np.arange(data_shape[axis]).reshape(outer_length, batch_size, -1)[:, 0].ravel()
        for slot, pin in enumerate(layer.inputs):
            if pin.value is not None and len(pin.shape) >= -axis and pin.shape[axis] == data_shape[axis]:
                operands[slot] = pin.value.take(first_image, axis)
    return outer_length


def _require_independent(condition: object, layer: Layer) -> None:
    require(condition, f"{layer} combines the images of a batch")
