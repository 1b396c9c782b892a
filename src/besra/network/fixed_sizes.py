"""Rejects an input size that a model's hard-coded priors or reshapes match only by coincidence.

A model for 320x240 has as many priors as 240x320 needs, so every shape rule passes and every box is wrong.
"""

from collections.abc import Mapping, Sequence

from besra.errors import Error
from besra.graph import Graph, Layer, Pin, Shape, TensorInfo
from besra.graph import operators as ops

# A multiple of every common stride, so that layers round as at the declared size, but of no common size.
_PROBE_INCREMENT = 17 * 128
_PRIOR_CONSUMERS = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.DetectionOutput)
_RESHAPES = (ops.Reshape, ops.Flatten, ops.Concat)


def require_matching_size(graph: Graph, shapes: Mapping[str, Shape], outputs: Sequence[str] | None) -> None:
    """Raise `Error` if `shapes`, which pass the shape rules, would put results at the wrong coordinates."""
    declared_shapes, probe_shapes = dict(shapes), dict(shapes)
    for name, shape in shapes.items():
        declared = graph.inputs[name].shape
        if declared and len(declared) == len(shape):
            lengths = [(fixed or n, n) for fixed, n in zip(declared[1:], shape[1:], strict=True)]
            declared_shapes[name] = (shape[0], *(expected for expected, _ in lengths))
            probe_shapes[name] = (shape[0], *(n + _PROBE_INCREMENT * (n != actual) for n, actual in lengths))
    pins = list(graph.outputs.values() if outputs is None else map(graph.get_pin, outputs))
    if declared_shapes == shapes or _infer_layers(graph, probe_shapes, pins) is not None:
        return
    expected_layers, actual_layers = (_infer_layers(graph, x, pins) or [] for x in (declared_shapes, shapes))
    for expected, actual in zip(expected_layers, actual_layers, strict=False):
        if _reads_priors(actual) or _hides_shape_change(expected, actual):
            raise Error(
                f"{actual} has priors or positions that are built in for one input size; "
                "use the size that the model declares, or export the model for this size"
            )


def _infer_layers(graph: Graph, shapes: Mapping[str, Shape], pins: Sequence[Pin]) -> list[Layer] | None:
    """Return a copy of each layer that `pins` require, with inferred shapes, or None if inference fails."""
    static_graph, layers, copies = Graph(), [], dict[Pin, Pin]()
    try:
        for name, shape in shapes.items():
            tensor = TensorInfo(shape, graph.inputs[name].dtype)
            copies[graph.get_input_pin(name)] = static_graph.add_static_input(name, tensor)
        for layer in graph.get_required_layers(pins):
            operands = [pin and copies.get(pin, pin.value) for pin in layer.slots]
            layers.append(static_graph.add(layer.op, *operands, name=layer.name).layer)
            copies.update(zip(layer.outputs, layers[-1].outputs, strict=True))
    except Error:
        return None
    return layers


def _reads_priors(layer: Layer) -> bool:
    """Return whether `layer` combines data with a constant table. A bias varies along one axis only."""
    constants = [pin.value for pin in layer.inputs if pin.value is not None]
    is_consumer = isinstance(layer.op, _PRIOR_CONSUMERS) and len(constants) < len(layer.inputs)
    return is_consumer and any(constant.squeeze().ndim > 1 for constant in constants)


def _hides_shape_change(expected: Layer, actual: Layer) -> bool:
    """Return whether a reshape has other input shapes than at the declared size, but the same output."""
    if not (isinstance(actual.op, _RESHAPES) and actual.tensors and expected.tensors):
        return False
    is_changed = any(a.shape != b.shape for a, b in zip(expected.inputs, actual.inputs, strict=True))
    return is_changed and expected.tensors[0].shape[1:] == actual.tensors[0].shape[1:]
