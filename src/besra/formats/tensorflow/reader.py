"""Selects the nodes that run, and connects their translations into a graph."""

import inspect
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from types import UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np

from besra.errors import error_context, require
from besra.formats.diagnostics import reject_unsupported
from besra.formats.tensorflow import object_detection, operators  # noqa: F401
from besra.formats.tensorflow.channels_first import (
    has_channels_first_input,
    is_channels_first,
    translate_channels_first,
)
from besra.formats.tensorflow.control_flow import resolve_conditionals
from besra.formats.tensorflow.nodes import NodeMap, TensorId, TfNode, find_ancestors, read_pb, read_pbtxt
from besra.formats.tf_operators.translation import TRANSLATIONS, TfBuilder, TfTensor
from besra.graph import Array, Graph, custom
from besra.support.files import LoadedFile

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "FusedResizeAndPadConv2D")
_NON_OUTPUT_OPS = ("Const", "Placeholder", "NoOp", "Assert")


def read_graph(pb: LoadedFile, pbtxt: LoadedFile | None) -> Graph:
    """Read a frozen graph. A `pbtxt` replaces its nodes, and takes only constants from it.

    `graph.names` holds the tensors in the file's layout. The layers of the same names compute in NCHW.
    """
    frozen = read_pb(pb)
    text = read_pbtxt(pbtxt) if pbtxt else None
    graph = Graph(str(pbtxt or pb))
    with error_context(graph.source):
        if text:
            nodes, outputs = _overlay_nodes(frozen, text), _find_outputs(text)
        elif object_detection.is_api_graph(frozen):
            nodes, outputs = object_detection.replace_loops(frozen), object_detection.OUTPUTS
        else:
            nodes, outputs = frozen, _find_outputs(frozen)
        nodes, outputs = resolve_conditionals(_remove_dropout(nodes), outputs)
        # The second traversal visits the nodes in file order, so that the layers keep that order.
        required = {node.name for node in find_ancestors(nodes, outputs)}
        ordered = _fuse_biases(find_ancestors(nodes, [name for name in nodes if name in required]))
        _check_supported(ordered)
        graph.metadata["layout"] = "NCHW" if has_channels_first_input(ordered) else "NHWC"
        _translate_nodes(ordered, outputs, TfBuilder(graph))
        require(graph.inputs, "no Placeholder leads to an output; pass a complete frozen graph")
        graph.metadata["recipe"] = json.dumps(_read_recipe(frozen, graph))
    return graph


def _overlay_nodes(frozen: NodeMap, text: NodeMap) -> NodeMap:
    """Overlay the pbtxt's nodes. As in OpenCV, inputs are float images regardless of their dtype."""
    constants = {name: node for name, node in frozen.items() if node.op != "Placeholder" and name not in text}
    for name, node in text.items():
        if node.op == "Placeholder":
            with error_context(node):
                shape = node.decode_attributes().get("shape") or (None,) * 4
            text[name] = replace(node, attributes={"shape": shape})
    return constants | text


def _remove_dropout(nodes: NodeMap) -> NodeMap:
    """As in OpenCV, a function named Dropout is an identity. Its other input is the training flag."""
    calls = [node for node in nodes.values() if node.op == "Dropout" and not custom.is_registered(node.op)]
    return nodes | {node.name: TfNode(node.name, "Identity", node.inputs[:1]) for node in calls}


def _find_outputs(nodes: NodeMap) -> list[str]:
    consumed = {source.node for node in nodes.values() for source in node.inputs}
    return [name for name, node in nodes.items() if name not in consumed and node.op not in _NON_OUTPUT_OPS]


def _fuse_biases(ordered: list[TfNode]) -> list[TfNode]:
    """Fuse each BiasAdd into the convolution of which it is the only consumer, as OpenCV does."""
    nodes = {node.name: node for node in ordered}
    use_counts = Counter(source.node for node in ordered for source in node.inputs)
    for node in ordered:
        if node.op != "BiasAdd" or len(node.inputs) != 2 or custom.is_registered(node.op):
            continue
        x, bias = node.inputs
        conv = nodes[x.node]
        with error_context(node):
            _check_attributes(node)
        has_same_layout = is_channels_first(node) == is_channels_first(conv)
        if conv.op in _CONVOLUTIONS and use_counts[conv.name] == 1 and has_same_layout:
            nodes[conv.name] = replace(conv, inputs=(*conv.inputs, bias))
            nodes[node.name] = TfNode(node.name, "Identity", (x,))
    return find_ancestors(nodes, list(nodes))


def _check_supported(nodes: list[TfNode]) -> None:
    users = defaultdict(list)
    supported = {op: inspect.signature(translate).parameters for op, translate in TRANSLATIONS.items()}
    for node in nodes:
        if custom.is_registered(node.op):
            continue
        if node.op not in supported:
            users[f"operator {node.op}"].append(node.name)
            continue
        for name in node.attributes:
            if name not in supported[node.op]:
                users[f"attribute {name} of {node.op}"].append(node.name)
    reject_unsupported(users, "Freeze the graph for inference without them, or register a custom layer.")


def _translate_nodes(nodes: list[TfNode], outputs: list[str], builder: TfBuilder) -> None:
    tensors: dict[TensorId, TfTensor] = {}
    # A custom layer has as many outputs as are consumed. Sorting puts each node's highest index last.
    consumed = sorted(source for node in nodes for source in node.inputs)
    counts = {source.node: source.output + 1 for source in consumed}
    for node in nodes:
        with error_context(node):
            missing = [str(source) for source in node.inputs if source not in tensors]
            require(not missing, f"no earlier node produces inputs {missing}; check their names")
            inputs = [tensors[source] for source in node.inputs]
            scope = builder.with_name(node.name)
            if custom.is_registered(node.op):
                output_count = counts.get(node.name, 1)
                results = scope.add_custom(node.op, inputs, node.decode_attributes(), output_count)
            elif is_channels_first(node) and inputs:
                results = translate_channels_first(scope, node.op, inputs, _check_attributes(node))
            else:
                results = scope.run_translator(TRANSLATIONS[node.op], inputs, _check_attributes(node))
            for index, y in enumerate(results):
                source = TensorId(node.name, index)
                tensors[source] = y
                scope.register_name(str(source), y)
                if node.name in outputs and not y.is_constant:
                    builder.graph.output(str(source), scope.to_nhwc(y))


def _check_attributes(node: TfNode) -> dict[str, Any]:
    """Decode the attributes, and check their types against the translator's annotations."""
    attributes = node.decode_attributes()
    parameters = inspect.signature(TRANSLATIONS[node.op]).parameters
    for name, value in attributes.items():
        is_valid = name not in parameters or _has_type(value, parameters[name].annotation)
        require(is_valid, f"attribute {name} has the wrong type; export the model again")
    return attributes


def _has_type(value: object, annotation: Any) -> bool:
    if annotation == Array:  # in newer NumPy, its origin is an alias and not a class
        return isinstance(value, np.ndarray)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return any(_has_type(value, member) for member in arguments)
    if origin in (Sequence, tuple):
        return isinstance(value, tuple) and all(_has_type(item, arguments[0]) for item in value)
    # OpenCV's pbtxt files write booleans and integer-valued floats as integers.
    return annotation is Any or isinstance(value, (origin, int) if origin in (bool, float) else origin)


def _read_recipe(frozen: NodeMap, graph: Graph) -> dict[str, Any]:
    """Return the preprocessing, which only Object Detection API graphs specify."""
    if not (size := object_detection.get_input_size(frozen)):
        return {}
    recipe: dict[str, Any] = {"size": size, "fit": "stretch", "color": "rgb"}
    recipe["interpolation"] = object_detection.get_interpolation(frozen)
    # Some pbtxt files leave the preprocessor's normalization to the caller.
    if any(layer.name.startswith("Preprocessor/") for layer in graph.get_required_layers()):
        recipe |= {"mean": 0, "scale": 1}
    return recipe
