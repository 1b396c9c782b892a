"""Converts a model's files to an ONNX model."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from besra.detect.detector import build_recipe_overrides
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.heads.exported_layers import find_recorded_layers, restore_layers, serialize_layer
from besra.detect.label_files import NamesFile, find_names_files
from besra.detect.model_inputs import is_channels_last
from besra.detect.options import parse_postprocess_options
from besra.detect.recipe import FORMAT_VERSION, Recipe
from besra.errors import Error, error_context, require
from besra.export.detector import write_detector
from besra.export.fields import OUTPUT_NAMES
from besra.export.layers import write_layers
from besra.export.preprocessing import INPUT_NAME
from besra.export.producer import PRODUCER_NAME
from besra.export.writer import OPSET, OnnxWriter, ValueInfo
from besra.graph import FLOAT, Graph, Pin, Shape, TensorInfo
from besra.graph.padding import infer_capacities
from besra.network.fixed_sizes import require_matching_size
from besra.network.model_source import ModelSource
from besra.support.files import PathName
from besra.zoo import get_default_confidence

_IR_VERSION = 9
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, less a margin for the nodes
_DETECTOR_OPTIONS = {"confidence", "classes", "max_detections", "nms", "agnostic"}
_EXPORTED_HEADS = {"ssd": "ssd-rows", "darknet": "darknet-rows"}


def to_onnx(
    model: PathName | Graph,
    config: PathName | None = None,
    *,
    detector: bool = False,
    recipe: Recipe | PathName | None = None,
    labels: Any = None,
    size: Any = None,
    iou: float | None = None,
    **options: Any,
) -> onnx.ModelProto:
    """Export the network, with the file's inputs and outputs, at one input size and a batch of one.

    With `detector`, the model takes a uint8 BGR image of [height, width, 3] and outputs the arrays of
    `Detections`. The other keywords are those of `Detector`.
    """
    source, overrides = ModelSource(model, config), build_recipe_overrides(recipe, labels, size, iou)
    if detector and options.get("confidence") is None:
        options["confidence"] = get_default_confidence(model)
    return write_model(source, overrides, find_names_files(source.files), detector, **options)


def write_model(
    source: ModelSource,
    overrides: Recipe,
    names_files: Sequence[NamesFile],
    detector: bool = False,
    transform: Callable[[Graph], Graph] | None = None,
    **options: Any,
) -> onnx.ModelProto:
    """Build the ONNX model. `transform` rewrites the static graph before it is written."""
    unknown = sorted(options.keys() - _DETECTOR_OPTIONS)
    require(not unknown, f"an exported model takes no {' or '.join(unknown)}")
    require(detector or not options, f"{' and '.join(options)} can be exported only as part of a detector")
    with error_context(source.name):
        graph = restore_layers(source.graph)
        if detector:
            return _export_detector(DetectorGraphBuilder(graph, overrides, names_files), options)
        try:
            recipe = DetectorGraphBuilder(graph, overrides, names_files).recipe
        except Error:
            # A network that is no known detector is still exported, unless recipe values were passed.
            if replace(overrides, size=None).to_dict():
                raise
            recipe = None
        static_graph = graph.specialise(shapes := resolve_input_shapes(graph, (recipe or overrides).size, {}))
        require_matching_size(graph, shapes, None)
        return export_network(graph, transform(static_graph) if transform else static_graph, recipe)


def _export_detector(builder: DetectorGraphBuilder, options: dict[str, Any]) -> onnx.ModelProto:
    writer = OnnxWriter([INPUT_NAME, *OUTPUT_NAMES])
    recipe = builder.recipe
    postprocess_options = parse_postprocess_options(np.array(builder.class_ids), recipe, **options)
    outputs = write_detector(writer, builder, postprocess_options)
    image = ValueInfo(INPUT_NAME, np.uint8, ["height", "width", 3])
    return _assemble_model(writer, {INPUT_NAME: image}, outputs, {"labels": json.dumps(recipe.labels)})


def export_network(graph: Graph, static_graph: Graph, recipe: Recipe | None) -> onnx.ModelProto:
    writer = OnnxWriter([*static_graph.inputs, *static_graph.outputs])
    inputs = {name: ValueInfo(name, x.dtype, x.shape or ()) for name, x in static_graph.inputs.items()}
    recorded = find_recorded_layers(static_graph, recipe and recipe.head)
    pins = [*static_graph.outputs.values(), *(pin for x in recorded.values() for pin in x.inputs + x.outputs)]
    normalized = {name: _write_normalization(writer, graph, name) for name in inputs}
    tensors = write_layers(writer, static_graph, normalized, pins)
    outputs = _describe_outputs(static_graph, tensors)
    metadata = {"recipe": _serialize_recipe(recipe, len(outputs))} if recipe else {}
    metadata |= {key: serialize_layer(key, layer, tensors) for key, layer in recorded.items()}
    return _assemble_model(writer, inputs, outputs, metadata)


def _assemble_model(
    writer: OnnxWriter, inputs: dict[str, ValueInfo], outputs: dict[str, ValueInfo], metadata: dict[str, str]
) -> onnx.ModelProto:
    size = sum(x.ByteSize() for x in writer.initializers)
    require(size < _MAX_WEIGHT_BYTES, f"the weights have {size >> 20} MiB, over ONNX's limit of 2 GiB")
    for name, value in outputs.items():
        if name != value.tensor:
            writer.add_named_node("Identity", [value.tensor], [name])
    used = {name for node in writer.nodes for name in node.input}
    constants = [x for x in writer.initializers if x.name in used]
    graph_inputs, graph_outputs = _declare_values(inputs), _declare_values(outputs)
    body = helper.make_graph(writer.nodes, "besra", graph_inputs, graph_outputs, constants)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, ir_version=_IR_VERSION, opset_imports=opsets, producer_name=PRODUCER_NAME)
    helper.set_model_props(model, metadata)
    _check_model(model)
    return model


def _check_model(model: onnx.ModelProto) -> None:
    """Run ONNX's checker, as some supported types, such as 16-bit quantization, need a newer opset."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"ONNX's opset {OPSET} cannot express the model: {str(error).strip()}") from None


def resolve_input_shapes(
    graph: Graph, size: tuple[int, int] | None, overrides: Mapping[str, Shape]
) -> dict[str, Shape]:
    """Return a static shape for each required input: that in `overrides`, or one for images of `size`."""
    names, shapes = graph.get_required_inputs(list(graph.outputs.values())), dict(overrides)
    for name in overrides:
        require(name in names, f"there is no input {name!r}; the inputs are {names}")
    for name in (x for x in names if x not in overrides):
        declared = graph.inputs[name].shape
        shape = list((1, 3, None, None) if declared is None else declared)
        if len(shape) == 4 and size:
            first = 1 if is_channels_last(graph, shape) else 2
            shape[first : first + 2] = size[::-1]
            shape[1:] = [length or 3 for length in shape[1:]]  # an image's channels
        elif len(shape) == 3 and size:  # an image without a batch axis, or its mask
            shape[1:] = [length or default for length, default in zip(shape[1:], size[::-1], strict=True)]
        require(all(shape[1:]), f"input {name!r} has no fixed size; pass size (--size)")
        shapes[name] = tuple(length or 1 for length in shape)
    return shapes


def _write_normalization(writer: OnnxWriter, graph: Graph, name: str) -> str:
    spec = graph.inputs[name]
    if spec.scale == 1 and not any(spec.mean):
        return name
    mean = np.array(spec.mean, FLOAT).reshape(-1, *[1] * (len(spec.shape or range(4)) - 2))
    return writer("Mul", writer("Sub", name, mean), float(spec.scale))


def _describe_outputs(graph: Graph, tensors: dict[Pin, str]) -> dict[str, ValueInfo]:
    dynamic = [pin for pin in graph.outputs.values() if not pin.layer.tensors]
    try:
        samples = dict(zip(dynamic, infer_capacities(graph, dynamic), strict=True))
    except Error:
        samples = dict(zip(dynamic, _evaluate_on_zeros(graph, dynamic), strict=True))
    values = {}
    for name, pin in graph.outputs.items():
        if pin in samples:
            values[name] = ValueInfo(tensors[pin], samples[pin].dtype, [None] * len(samples[pin].shape))
        else:
            values[name] = ValueInfo(tensors[pin], pin.tensor.dtype, _get_dimensions(pin.tensor))
    return values


def _evaluate_on_zeros(graph: Graph, pins: list[Pin]) -> list[TensorInfo]:
    """Return samples of tensors whose shapes have no static bound, which show their rank and type."""
    dynamic_layers = [layer for layer in graph.get_required_layers(pins) if not layer.tensors]
    sources = {pin for layer in dynamic_layers for pin in layer.inputs}
    zeros = {
        pin: np.zeros([n or 0 for n in _get_dimensions(pin.tensor)], pin.tensor.dtype)
        for pin in sources
        if pin.layer.tensors and pin.value is None
    }
    return list(map(TensorInfo.from_array, graph.evaluate(zeros, pins)))


def _get_dimensions(tensor: TensorInfo) -> list[int | None]:
    return [None if axis == tensor.dynamic_axis else n for axis, n in enumerate(tensor.shape)]


def _declare_values(values: dict[str, ValueInfo]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (_, dtype, shape) in values.items()
    ]


def _serialize_recipe(recipe: Recipe, output_count: int) -> str:
    """Serialize the recipe with which `Detector` reads the exported file."""
    head = None if callable(recipe.head) else _EXPORTED_HEADS.get(recipe.head, recipe.head)
    head = "tensorflow-lists" if head == "ssd-rows" and output_count == 4 else head
    return json.dumps({"version": FORMAT_VERSION} | replace(recipe, head=head).to_dict())
