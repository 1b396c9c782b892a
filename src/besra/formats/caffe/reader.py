"""Connects the translated layers into a graph, by the names of their bottoms and tops."""

import inspect
from dataclasses import replace

from besra.errors import Error, error_context, require
from besra.formats.caffe.caffemodel import Caffemodel
from besra.formats.caffe.layers import TRANSLATIONS, Blob, CaffeLayer, PendingOp, normalize_type
from besra.formats.caffe.prototxt import LayerSpec, Prototxt, read_prototxt
from besra.graph import Graph, Pin
from besra.graph.custom import make_custom_operator
from besra.graph.operators import Identity
from besra.support.files import LoadedFile


def read_graph(prototxt: LoadedFile, caffemodel: LoadedFile | None) -> Graph:
    """Read the inference network, for inputs of any size. Its outputs are the tops without a consumer.

    `graph.names` holds the blobs. With in-place layers, a blob is the last layer's result, and
    the earlier results are named after their layers.
    """
    with error_context(prototxt):
        net = read_prototxt(prototxt.text)
    return build_graph(net, Caffemodel(caffemodel), str(prototxt))


def build_graph(net: Prototxt, weights: Caffemodel, source: str) -> Graph:
    """Translate a parsed prototxt. `source` names it in error messages."""
    graph = Graph(source, {"name": net.name})
    with error_context(source):
        blobs = {name: _add_input(graph, name, shape) for name, shape in net.inputs}
        unconsumed: dict[str, Pin] = {}
        for spec in _retype_faceboxes_priors(net.layers):
            with error_context(spec):
                tops = _translate_layer(spec, blobs, weights)
            for name in spec.bottoms:
                unconsumed.pop(name, None)
            for name, top, pin in zip(spec.tops, tops, _add_tops(graph, spec.name, tops), strict=True):
                blobs[name] = Blob(pin, top.dims)
                unconsumed[name] = graph.names[name] = pin
        require(unconsumed, "the network has no output blob; pass the complete deploy prototxt")
    for name, pin in unconsumed.items():
        graph.output(name, pin)
    return graph


def _add_input(graph: Graph, name: str, shape: tuple[int, ...]) -> Blob:
    declared = tuple(length if length > 0 else None for length in shape)
    # Only batch and channels are the same at every input size. An input without a shape is assumed 4-D.
    dims = tuple(length if axis < 2 else None for axis, length in enumerate(declared)) or (None,) * 4
    return Blob(graph.input(name, declared or None), dims)


def _retype_faceboxes_priors(layers: list[LayerSpec]) -> list[LayerSpec]:
    """Detect the FaceBoxes fork, which changed PriorBox but kept its name. It predicts 21 boxes per
    cell from the sizes 32, 64 and 128, where any other Caffe would have 3 priors.
    """
    built_in = [x for x in layers if not x.is_custom]
    heads = {x.bottoms[:1] for x in built_in if x.type == "Convolution" and x.param.num_output == 21 * 4}
    if not any(
        x.type == "PriorBox"
        and x.bottoms[:1] in heads
        and x.param.min_size == (32, 64, 128)
        and not (x.param.max_size or x.param.aspect_ratio or x.param.offset_w)
        for x in built_in
    ):
        return layers
    return [replace(x, type="FaceBoxesPriorBox") if x.type == "PriorBox" else x for x in layers]


def _translate_layer(spec: LayerSpec, blobs: dict[str, Blob], weights: Caffemodel) -> list[Blob]:
    for name in spec.bottoms:
        require(name in blobs, f"bottom {name!r} is neither an input nor an earlier top; check the name")
    bottoms = [blobs[name] for name in spec.bottoms]
    if spec.is_custom:
        return _translate_custom(spec, bottoms, weights)
    translate = TRANSLATIONS[normalize_type(spec.type)].translate
    layer = CaffeLayer(spec.name, spec.param, len(spec.tops), weights)
    try:
        bound = inspect.signature(translate).bind(layer, *bottoms)
    except TypeError:
        raise Error(f"the layer type cannot take {len(bottoms)} bottoms; check the bottom fields") from None
    result = translate(*bound.args)
    tops = result if isinstance(result, list) else [result]
    require(len(tops) == len(spec.tops), f"expected {len(tops)} tops, got {len(spec.tops)}; check the tops")
    return tops


def _translate_custom(spec: LayerSpec, bottoms: list[Blob], weights: Caffemodel) -> list[Blob]:
    """Only a custom layer knows its tops' shapes, so assume that they have the first bottom's rank."""
    op = make_custom_operator(spec.type, vars(spec.param), weights.take_unchecked(spec.name), len(spec.tops))
    pending = PendingOp(op, bottoms)
    dims = (None,) * (bottoms[0].rank if bottoms else 4)
    return [Blob(pending, dims, index) for index in range(len(spec.tops))]


def _add_tops(graph: Graph, name: str, tops: list[Blob]) -> list[Pin]:
    """Add one layer's operators. The first top's is named `name`, and the others "name:Operator"."""
    added: dict[PendingOp, Pin] = {}

    def add_op(pending: PendingOp, name_in_graph: str | None = None) -> Pin:
        if pending not in added:
            inputs = [get_pin(x) if isinstance(x, Blob | PendingOp) else x for x in pending.operands]
            name_in_graph = name_in_graph or f"{name}:{type(pending.op).__name__}"
            added[pending] = graph.add(pending.op, *inputs, name=name_in_graph)
        return added[pending]

    def get_pin(x: Blob | PendingOp) -> Pin:
        if isinstance(x, PendingOp):
            return add_op(x)
        return x.source if isinstance(x.source, Pin) else Pin(add_op(x.source).layer, x.output_index)

    # A no-op layer must still be addressable by name.
    tops = [top.apply(Identity()) if isinstance(top.source, Pin) else top for top in tops]
    if tops and isinstance(tops[0].source, PendingOp):
        add_op(tops[0].source, name)
    return [get_pin(top) for top in tops]
