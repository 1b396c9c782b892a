"""Round-trip `DetectionOutput` and `Proposal` through ONNX, which can express them only as slow subgraphs.

The metadata of an exported file holds each layer's attributes and tensor names. Restoring the layers before
any head is matched lets a head match the file like the original.
"""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from besra.errors import Error
from besra.formats.tf_operators.ssd import BestClassOutput
from besra.graph import Graph, Layer, Operator, Pin
from besra.graph.operators import DetectionOutput
from besra.graph.operators.regions import Proposal

_OPERATORS: dict[str, type[Operator]] = {"proposal": Proposal, "detection_output": DetectionOutput}
"""By metadata key, in execution order."""
_RECORDED_HEADS = ("ssd", "faster-rcnn")


def find_recorded_layers(graph: Graph, head: Any) -> dict[str, Layer]:
    """Return the layers that `head` needs to match the exported `graph`, by metadata key."""
    layers = graph.get_required_layers() if head in _RECORDED_HEADS else []
    return {key: x for x in layers for key, op_type in _OPERATORS.items() if isinstance(x.op, op_type)}


def serialize_layer(key: str, layer: Layer, tensor_names: Mapping[Pin, str]) -> str:
    record = _convert_attributes(key, vars(layer.op))
    record["best_class_only"] = isinstance(layer.op, BestClassOutput)
    record["inputs"] = [tensor_names[pin] for pin in layer.inputs]
    record["outputs"] = [tensor_names[pin] for pin in layer.outputs]
    return json.dumps(record)


def restore_layers(graph: Graph) -> Graph:
    """Return `graph` with the recorded layers instead of their subgraphs, unless its tensors were renamed."""
    for key in _OPERATORS:
        graph = _restore_layer(graph, key) if key in graph.metadata else graph
    return graph


def _convert_attributes(key: str, values: Mapping[str, Any]) -> dict[str, Any]:
    types: dict[str, Any] = {field.name: field.type for field in fields(_OPERATORS[key])}
    return {
        name: tuple(map(float, values[name])) if convert == tuple[float, ...] else convert(values[name])
        for name, convert in types.items()
    }


def _restore_layer(graph: Graph, key: str) -> Graph:
    try:
        record = json.loads(graph.metadata[key])
        op_type = BestClassOutput if record["best_class_only"] else _OPERATORS[key]
        op = op_type(**_convert_attributes(key, record))
        inputs = [graph.names.get(name) for name in record["inputs"]]
        first, second = map(graph.names.get, record["outputs"])
        recipe = json.loads(graph.metadata["recipe"]) | {}
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise Error(f"the metadata's {key} or recipe is malformed; export the model again") from None
    if not (first and all(inputs)):
        return graph
    if recipe.get("head") not in _RECORDED_HEADS:  # an SSD's names the head that reads the subgraph's rows
        recipe["head"] = "ssd"

    copy = Graph(graph.source, graph.metadata | {"recipe": json.dumps(recipe)})
    del copy.metadata[key]
    pin_map = {graph.get_input_pin(name): copy.input(name, **vars(x)) for name, x in graph.inputs.items()}
    layer = copy.add(op, *copy.copy_subgraph(graph, list(filter(None, inputs)), pin_map), name=key).layer
    # Layers that are already copied must not be copied again for the outputs.
    pin_map |= {graph.names[name]: pin for name, pin in copy.names.items()}
    pin_map |= {old: new for old, new in zip((first, second), layer.outputs, strict=True) if old}
    outputs = copy.copy_subgraph(graph, list(graph.outputs.values()), pin_map)
    for name, pin in zip(graph.outputs, outputs, strict=True):
        copy.output(name, pin)
    return copy
