"""OpenCV's view of a graph: layers under OpenCV's names, with NCHW inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from besra.cv.binding import to_mat
from besra.cv.dnn.caffe_quirks import CaffeLayerInfo, read_caffe
from besra.cv.dnn.layer_types import get_layer_type
from besra.cv.dnn.weights import BlobsByLayer, find_weight_slots
from besra.formats import arrange_files, read_model
from besra.graph import FLOAT, Array, Composite, Graph, Layer, Operator, Pin
from besra.graph import operators as ops
from besra.graph.custom import PythonLayer
from besra.graph.operator import Constant
from besra.graph.operators.darknet import Region
from besra.support.files import LoadedFile

_TO_NCHW, _TO_NHWC = ops.Transpose((0, 3, 1, 2)), ops.Transpose((0, 2, 3, 1))


class LayerDescription(NamedTuple):
    """One of OpenCV's layers, which may be several in the graph."""

    type: str
    op: Operator
    """The operator that computes the first output."""
    inputs: list[str]
    outputs: list[str]
    blobs: Sequence[Array]


class OpenCvView(NamedTuple):
    graph: Graph
    layers: dict[str, LayerDescription]
    layer_metadata: dict[str, Any]
    """What a warm start needs, as JSON:

    - `types` and `sources`: each layer's type, and its name in the files' graph;
    - `inputs`: the declared shapes;
    - `outputs`, and those of them that OpenCV has `registered`, which remain outputs when layers are added;
    - `tops`: the tensor names of each layer with several outputs;
    - `regions`: each Region's thresholds;
    - `missing`: an error message for each layer without weights.
    """

    def append_layer(self, name: str, layer: LayerDescription) -> None:
        self.graph.names[name] = self.graph.add(layer.op, *map(self.graph.get_pin, layer.inputs), name=name)
        self.layers[name] = layer


@dataclass(frozen=True)
class MoveChannels(Composite):
    """Moves the channel axis of a tensor with one of `ranks`, and passes any other tensor through."""

    to_front: bool
    ranks: tuple[int, ...] = (4, 5)

    def expand(self, add: Any, x: Pin) -> Pin:
        rank = len(x.shape)
        order = (0, rank - 1, *range(1, rank - 1)) if self.to_front else (0, *range(2, rank), 1)
        return add(ops.Transpose(order) if rank in self.ranks else ops.Identity(), x)


def make_empty_view(input_count: int) -> OpenCvView:
    graph = Graph()
    for index in range(input_count):
        graph.input(f"input {index}")
    return OpenCvView(graph, {}, {})


def read_view(files: Sequence[LoadedFile], overrides: BlobsByLayer) -> OpenCvView:
    """Parse `files`. `overrides` replaces blobs, by the names of the layers in the files' graph."""
    format_name, first, rest = arrange_files(files)
    if format_name == "caffe":
        graph, caffe_layers = read_caffe(first, rest[0], overrides)
    else:
        graph, caffe_layers = read_model(*files), {}
    if format_name == "onnx":
        from besra.cv.dnn.onnx_quirks import apply_onnx_quirks

        apply_onnx_quirks(graph, first)
    listed, outputs = _list_layers_and_outputs(graph, format_name)
    names = file_pins = graph.names | graph.outputs | listed
    if _is_nhwc(graph):  # the reader keeps feature maps in NCHW, and adds a transpose for each named one
        names = {name: pin.layer.inputs[0] if pin.op == _TO_NHWC else pin for name, pin in names.items()}
    sources = {name: names[name].layer.name for name in listed}
    listed_names = {source: name for name, source in sources.items()}
    layers = _describe_layers(
        graph, format_name, {x: names[x] for x in listed}, names, caffe_layers, overrides
    )
    registered = outputs if format_name == "onnx" else []
    layer_metadata = {
        "types": {name: layer.type for name, layer in layers.items()} | dict.fromkeys(registered, "Identity"),
        "sources": list(sources.values()),
        "inputs": {name: _get_blob_shape(graph, name) for name in graph.inputs},
        "outputs": outputs,
        "registered": registered,
        "tops": {name: layer.outputs for name, layer in layers.items() if len(layer.outputs) > 1},
        "regions": {
            name: (x.op.thresh, x.op.nms_threshold) for name, x in layers.items() if isinstance(x.op, Region)
        },
        "missing": {
            listed_names.get(name, name): f"{graph.source}: layer {name!r}: {layer.missing_weights_message}"
            for name, layer in reversed(caffe_layers.items())
            if layer.missing_weights_message
        },
    }
    ranks = _find_channels_last_ranks(graph) if format_name == "tensorflow" and _is_nhwc(graph) else {}
    moved = {name: ranks[pin] for name, pin in names.items() if pin in ranks and file_pins[name] == pin}
    return OpenCvView(_rebuild_graph(graph, names, outputs, moved), layers, layer_metadata)


def _describe_layers(
    graph: Graph,
    format_name: str,
    listed: dict[str, Pin],
    names: dict[str, Pin],
    caffe_layers: dict[str, CaffeLayerInfo],
    overrides: BlobsByLayer,
) -> dict[str, LayerDescription]:
    """Describe the `listed` layers, and apply the `overrides` that Caffe's reader has not."""
    tensor_names = {pin: name for name, pin in names.items()}
    producers = {graph.get_input_pin(name): name for name in graph.inputs}
    layers = {}
    for name, pin in listed.items():
        if pin in producers:  # a second name, such as an ONNX output's
            layers[name] = LayerDescription("Identity", ops.Identity(), [producers[pin]], [name], ())
            continue
        members = graph.get_required_layers([pin], producers)
        inputs = _find_producers(pin.layer, producers)
        if caffe_layer := caffe_layers.get(pin.layer.name):
            layer_type = get_layer_type(pin.op, members, format_name, caffe_layer.type)
            others = {top: _skip_in_place_layers(names[top], pin.layer) for top in caffe_layer.tops[1:]}
            blobs = [to_mat(blob, layer_type == "InnerProduct") for blob in caffe_layer.blobs]
        else:
            layer_type = get_layer_type(pin.op, members, format_name)
            siblings = pin.layer.outputs[1:] if pin.op.exposes_all_outputs and not pin.output else []
            others = {tensor_names[x]: x for x in siblings if x in tensor_names}
            slots = find_weight_slots(members, format_name)
            for slot, blob in zip(slots, overrides.get(pin.layer.name, ()), strict=False):
                slot.set_blob(graph, blob)
            blobs = [slot.get_blob() for slot in slots]
        producers |= {x: other for other, x in others.items()} | {pin: name}
        inputs = inputs if layer_type.endswith("Eltwise") else list(dict.fromkeys(inputs))
        layers[name] = LayerDescription(layer_type, pin.op, inputs, [name, *others], blobs)
    return layers


def _skip_in_place_layers(pin: Pin, producer: Layer) -> Pin:
    """Return a top of the Caffe layer `producer`, where `pin` is the last value of that blob."""
    while pin.layer > producer and pin.layer.inputs and not pin.layer.name.startswith(f"{producer.name}:"):
        pin = pin.layer.inputs[0]
    return pin


def _find_producers(last: Layer, producers: dict[Pin, str]) -> list[str]:
    """Return the names of the nearest `producers` that `last` depends on, in the order of its inputs."""
    names, visited, pending = [], set(), last.inputs[::-1]
    while pending:
        pin = pending.pop()
        if pin in producers:
            names.append(producers[pin])
        elif pin.value is None and pin.layer not in visited:
            visited.add(pin.layer)
            pending += pin.layer.inputs[::-1]
    return names


def _find_channels_last_ranks(graph: Graph) -> dict[Pin, tuple[int, ...]]:
    """Return the pins that derive from inputs or feature maps, with the ranks at which they end in channels.

    The reader leaves these in the file's layout, as after a Reshape or an input of unknown rank.
    """
    ranks: dict[Pin, tuple[int, ...]] = dict.fromkeys(map(graph.get_input_pin, graph.inputs), (4, 5))
    for layer in graph.layers:
        op, inherited = layer.op, [ranks[pin] for pin in layer.inputs if pin in ranks]
        if op == _TO_NHWC or (isinstance(op, ops.Reduce) and not op.keepdims):
            inherited = [(4, 5)]
        elif isinstance(op, ops.Transpose | ops.Window | ops.DetectionOutput | PythonLayer):
            continue
        if inherited:  # OpenCV never transposes a 5-D Reshape, such as YOLO's [N, H, W, anchors, values]
            ranks |= dict.fromkeys(layer.outputs, (4,) if isinstance(op, ops.Reshape) else min(inherited))
    return ranks


def _list_layers_and_outputs(graph: Graph, format_name: str) -> tuple[dict[str, Pin], list[str]]:
    layers = _LAYER_LISTERS.get(format_name, _list_by_tensor)(graph)
    output_layers = {pin.layer for pin in graph.outputs.values()}
    if format_name == "onnx":
        return layers, sorted(graph.outputs)
    detection_layers = [layer for layer in graph.layers if isinstance(layer.op, ops.DetectionOutput)]
    if _is_nhwc(graph) and len(detection_layers) == 1 and detection_layers[0] not in output_layers:
        # OpenCV exposes one DetectionOutput instead of the SSD post-processor's several outputs.
        name = next(iter(graph.outputs)) if format_name == "tflite" else "detection_out"
        earlier = {name: pin for name, pin in layers.items() if pin.layer < detection_layers[0]}
        return earlier | {name: Pin(detection_layers[0], 0)}, [name]
    listed = {pin.layer for pin in layers.values()}
    # The later tops of a Caffe Slice are auxiliary layers of the first.
    listed |= {
        layer for layer in output_layers if layer.name.rpartition(":")[0] in layers and format_name == "caffe"
    }
    layers |= {name: pin for name, pin in graph.outputs.items() if pin.layer not in listed}
    return layers, [name for name, pin in layers.items() if pin.layer in output_layers]


def _is_nhwc(graph: Graph) -> bool:
    return graph.metadata.get("layout") == "NHWC"


def _rebuild_graph(
    graph: Graph, names: dict[str, Pin], outputs: list[str], moved: dict[str, tuple[int, ...]]
) -> Graph:
    """`moved` has the tensors whose channels move to the front, each with the ranks at which they do."""
    view = Graph(graph.source)
    replacements: dict[Pin, Pin] = {}
    for name in graph.inputs:
        replacements |= _add_input(view, graph, name)
    view.names |= dict(zip(names, view.copy_subgraph(graph, list(names.values()), replacements), strict=True))
    for name, ranks in moved.items():
        view.names[name] = view.add(MoveChannels(to_front=True, ranks=ranks), view.names[name])
    for name in outputs:
        view.output(name, view.names[name])
    return view


def _get_blob_shape(graph: Graph, name: str) -> tuple[int | None, ...] | None:
    """Return the declared shape of input `name`, with the channels first."""
    shape = graph.inputs[name].shape
    return (
        (shape[0], shape[-1], *shape[1:-1]) if _is_nhwc(graph) and shape and len(shape) in (4, 5) else shape
    )


def _add_input(view: Graph, graph: Graph, name: str) -> dict[Pin, Pin]:
    """Declare input `name` as a float32 NCHW blob. Return the replacements for the pins of `graph`."""
    spec = graph.inputs[name]
    pin = graph.get_input_pin(name)
    x = view.input(name)
    shape = _get_blob_shape(graph, name)
    consumers = [layer.op for layer in graph.get_required_layers() if pin in layer.inputs]
    reshapes = (ops.Flatten, ops.Reshape) if _is_nhwc(graph) else ops.Flatten
    if shape and consumers and all(isinstance(op, reshapes) for op in consumers):
        # Only the batch size and the number of elements matter.
        shape = (shape[0], *[None] * len(shape[1:])) if any(shape) else None
    view.inputs[name] = replace(spec, shape=shape, dtype=FLOAT)
    x = x if spec.dtype == FLOAT else view.add(ops.Cast(spec.dtype), x)
    if not _is_nhwc(graph):
        return {pin: x}
    nchw_pins = [Pin(layer, 0) for layer in graph.layers if layer.op == _TO_NCHW and layer.inputs == [pin]]
    return {pin: view.add(MoveChannels(to_front=False), x)} | dict.fromkeys(nchw_pins, x)


def _get_compute_layers(graph: Graph) -> list[Layer]:
    return [layer for layer in graph.layers[1:] if not isinstance(layer.op, Constant)]


def _list_by_layer(graph: Graph) -> dict[str, Pin]:
    """List by layer name. Skip the auxiliary layers of a reader, whose names contain a colon."""
    return {layer.name: Pin(layer, 0) for layer in _get_compute_layers(graph) if ":" not in layer.name}


def _list_by_tensor(graph: Graph) -> dict[str, Pin]:
    return {
        name: pin
        for name, pin in sorted(graph.names.items(), key=lambda item: item[1])
        if pin.layer.id and not pin.output and pin.value is None
    }


def _list_caffe_layers(graph: Graph) -> dict[str, Pin]:
    """A convolution is listed under the name of its top blob, which later in-place layers have rebound."""
    tops = {pin: name for name, pin in graph.names.items()}
    for layer in reversed(_get_compute_layers(graph)):
        if layer.inputs and (top := tops.get(Pin(layer, 0))):
            tops.setdefault(layer.inputs[0], top)
    layers = _list_by_layer(graph)
    renamed = {name: tops.get(pin, name) for name, pin in layers.items() if isinstance(pin.op, ops.Conv)}
    return {name if renamed.get(name, name) in layers else renamed[name]: pin for name, pin in layers.items()}


def _list_onnx_layers(graph: Graph) -> dict[str, Pin]:
    """List the nodes, then one layer per output. An unnamed node takes the name of its output."""
    layers = {}
    for tensor, pin in _list_by_tensor(graph).items():
        prefix = "onnx_node_output_0" if pin.layer.name == tensor else "onnx_node"
        layers[f"{prefix}!{pin.layer.name}"] = pin
    return layers | graph.outputs


_LAYER_LISTERS = {"caffe": _list_caffe_layers, "darknet": _list_by_layer, "onnx": _list_onnx_layers}
