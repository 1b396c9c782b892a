"""Connects an ONNX file's nodes into a graph.

`translations` converts one node to layers. This module traverses the file, and continues past an
unsupported node, so that a single error lists every problem.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np
from google.protobuf.message import DecodeError

from besra.errors import Error, error_context, require
from besra.formats.diagnostics import require_utf8
from besra.formats.onnx.external_data import load_external_data
from besra.formats.onnx.legacy import LEGACY_TRANSLATIONS, repair_node, upgrade_node
from besra.formats.onnx.messages import DATA_TYPES, Proto, parse_model
from besra.formats.onnx.node import STANDARD_DOMAINS, OnnxNode, get_promoted, is_float16, to_array, to_dtype
from besra.formats.onnx.quantized import QUANTIZED_TRANSLATIONS
from besra.formats.onnx.signatures import check_node
from besra.formats.onnx.translations import TRANSLATIONS
from besra.graph import Graph, Pin, custom
from besra.graph import operators as ops
from besra.graph.graph import MAX_LAYERS
from besra.support.files import LoadedFile

_FLOAT16 = DATA_TYPES.index("FLOAT16")
_PLACEHOLDER = "\0placeholder"
_DAMAGED = "the file is truncated, damaged or not ONNX; download or export it again"


def read_graph(file: LoadedFile) -> Graph:
    with error_context(file):
        try:
            model, views = parse_model(file.content)
        except DecodeError:
            raise Error(_DAMAGED) from None
        load_external_data(model.graph, file, views)
        graph = _build_graph(model, views)
    graph.source = str(file)
    return graph


def _build_graph(model: Proto, views: Mapping[int, memoryview]) -> Graph:
    require(model.graph.output and model.opset_import, _DAMAGED)
    require(
        model.producer_name != "besra" or all(node.op_type != "Loop" for node in model.graph.node),
        "the model was exported with --detector, and only other runtimes run its Loop; "
        "give the original model, or export that without --detector",
    )
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    require_utf8([*metadata, *metadata.values()])
    graph = Graph(metadata=metadata)
    _populate_graph(graph, model.graph, get_opset(model), views)
    for value in model.graph.output:
        pin = graph.names[value.name]
        if value.type.tensor_type.elem_type == _FLOAT16 and not is_float16(graph, pin):
            pin = graph.add(ops.Cast(np.dtype(np.float16)), pin, name=f"{value.name}/float16")
        graph.output(value.name, pin)
    return graph


def _populate_graph(graph: Graph, source: Proto, opset: int, views: Mapping[int, memoryview] = {}) -> None:
    """`views` has the data that is not in the initializers themselves, by their index."""
    require(len(source.node) <= MAX_LAYERS, f"the network has over {MAX_LAYERS} layers and constants")
    require_utf8(_iterate_names(source))
    require(not source.sparse_initializer, "sparse initializers are unsupported; export them as dense")
    for index, tensor in enumerate(source.initializer):
        with error_context(f"tensor {tensor.name!r}"):
            graph.names[tensor.name] = graph.add_constant(to_array(tensor, views.get(index)), tensor.name)
    initializers = set(graph.names)
    for value in source.input:
        if value.name not in initializers:
            _declare_input(graph, value)
    _add_nodes(graph, source.node, opset)
    for value in source.output:
        require(value.name in graph.names, f"no node produces output {value.name!r}; export the model again")


def _iterate_names(source: Proto) -> Iterator[object]:
    for node in source.node:
        yield from (node.op_type, node.name, *node.output)
    yield from (tensor.name for tensor in source.initializer)
    yield from (value.name for value in source.input)


def get_opset(model: Proto) -> int:
    opset = max((x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), default=0)
    require(opset > 0, "the model declares no version of ONNX's operator set; export it again")
    return opset


def _declare_input(graph: Graph, value: Proto) -> None:
    declared = value.type.tensor_type
    with error_context(f"input {value.name!r}"):
        dtype = to_dtype(declared.elem_type)
    # Exporters write a dynamic axis as a name, as 0 or as -1.
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in declared.shape.dim]
    graph.input(value.name, shape if declared.HasField("shape") else None, dtype=dtype)


def _add_nodes(graph: Graph, protos: Iterable[Proto], opset: int) -> None:
    rejected: dict[str, list[OnnxNode]] = defaultdict(list)
    for proto in _toposort(protos, graph.names):
        node = OnnxNode(proto, graph, opset)
        try:
            pins = _translate_node(node)
        except Error as error:
            rejected[str(error).removeprefix(f"{node}: ")].append(node)
            # Placeholder outputs let the later nodes be checked too.
            placeholder = graph.names.get(_PLACEHOLDER) or graph.input(_PLACEHOLDER)
            pins = [placeholder] * len(proto.output)
        graph.names |= {name: pin for name, pin in zip(proto.output, pins, strict=False) if name}
    require(not rejected, _format_report(rejected))


def _translate_node(node: OnnxNode) -> list[Pin]:
    """Add the node's layers to its graph, and return its outputs."""
    if custom.is_registered(node.proto.op_type):
        return _add_custom(node).layer.outputs
    remedy = "export the model without it, or supply it with besra.register_layer"
    require(node.type in OPERATORS, f"unsupported operator; {remedy}")
    repair_node(node)
    check_node(node.proto, node.type, node.opset)
    upgrade_node(node)
    pins = OPERATORS[node.type](node)
    outputs = pins.layer.outputs if isinstance(pins, Pin) else pins
    unhandled = list(node.pending_attrs)
    require(not unhandled, f"attributes {unhandled} are unsupported; export the model without them")
    extra = [name for name in node.proto.output[len(outputs) :] if name]
    # Old exporters list Dropout's mask output even if it is unused.
    require(not extra or node.type == "Dropout", "only the first output is supported; export no others")
    return outputs


def _add_custom(node: OnnxNode) -> Pin:
    """Add a custom layer. As in OpenCV, constant inputs become its blobs."""
    params = {name: node.peek_attr(name) for name in node.pending_attrs}
    blobs = [x.value for x in node.inputs if x and x.value is not None]
    inputs = [x for x in node.inputs if x and x.value is None]
    op = custom.make_custom_operator(node.proto.op_type, params, blobs, len(node.proto.output))
    return node.add(op, *inputs)


def _add_if(node: OnnxNode) -> Pin:
    outer = {name: get_promoted(node.graph, name) for name in _find_captures(node.proto)}
    branches = [_build_branch(node, name, outer) for name in ("then_branch", "else_branch")]
    captured = [pin for pin in outer.values() if pin.value is None]
    return node.add(ops.If(*branches), *node.inputs, *captured)


def _build_branch(node: OnnxNode, attribute: str, outer: dict[str, Pin]) -> Graph:
    source, graph = node.pop_attr(attribute), Graph()
    is_valid = len(source.output) == len(node.proto.output)
    require(is_valid and not source.input, f"{attribute} does not match the node; export the model again")
    for name, pin in outer.items():
        graph.names[name] = graph.input(name) if pin.value is None else graph.add_constant(pin.value)
    _populate_graph(graph, source, node.opset)
    for index, pin in enumerate([get_promoted(graph, value.name) for value in source.output]):
        graph.output(str(index), pin)
    return graph


def _find_captures(proto: Proto) -> list[str]:
    """Return the names that the node's subgraphs capture from the outer scope."""
    names = []
    for source in (attribute.g for attribute in proto.attribute if attribute.HasField("g")):
        local = {"", *(value.name for value in source.input), *(tensor.name for tensor in source.initializer)}
        local |= {name for node in source.node for name in node.output}
        used = [name for node in source.node for name in (*node.input, *_find_captures(node))]
        names += [name for name in (*used, *(value.name for value in source.output)) if name not in local]
    return names


OPERATORS = TRANSLATIONS | QUANTIZED_TRANSLATIONS | LEGACY_TRANSLATIONS | {"If": _add_if}
"""The translator of every supported operator."""


def _toposort(protos: Iterable[Proto], defined: Container[str]) -> Iterator[Proto]:
    """Yield each node once its inputs are in `defined`, which the caller extends. Files may be unsorted."""
    pending = deque((proto, iter([*proto.input, *_find_captures(proto)])) for proto in protos)
    blocked = defaultdict(list)
    while pending:
        proto, unchecked = entry = pending.popleft()
        if missing := next((name for name in unchecked if name and name not in defined), None):
            blocked[missing].append(entry)
            continue
        yield proto
        pending.extend(entry for name in proto.output if name in defined for entry in blocked.pop(name, ()))
    for name, entries in blocked.items():
        proto, _ = entries[0]
        raise Error(f"{proto.op_type} {proto.name!r}: input {name!r} has no producer; export the model again")


def _format_report(rejected: dict[str, list[OnnxNode]]) -> str:
    """Return one line for each reason, naming the first node of each type that it applies to."""
    lines = []
    for reason, nodes in rejected.items():
        by_type = defaultdict(list)
        for node in nodes:
            by_type[node.type].append(node)
        labels = [f"{x} (and {len(rest)} more)" if rest else str(x) for x, *rest in by_type.values()]
        lines.append(f"{', '.join(labels)}: {reason}")
    return lines[0] if len(lines) == 1 else "\n  ".join(["several nodes are unsupported:", *lines])
