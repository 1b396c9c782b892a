"""The heads of the DETRs, whose decoder predicts one box and a row of class logits for each query.

Exporters append various decodings and top-k selections. The head ignores those, and reads the logits and the
normalized (cx, cy, width, height) boxes that all of them start from. It identifies the two tensors by
evaluating the layers after the last linear ones on random values. A third output must hold masks.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from besra.detect.heads.nms_tail import find_nms_layers
from besra.detect.heads.protocol import BoxList, Head, HeadMatch, has_static_outputs
from besra.detect.heads.query_masks import MaskFactors, find_mask_factors, is_activation_product
from besra.detect.heads.tracing import ROUNDING_OPS, evaluate_unrounded, get_product, is_convolution
from besra.detect.recipe import Recipe, Size
from besra.errors import require
from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops

_COPY_OPS = ops.Reshaping | ROUNDING_OPS
_CENTERS_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], FLOAT)


class QueryTensors(NamedTuple):
    logits: Pin
    boxes: Pin
    activation: Literal["sigmoid", "softmax"]
    """The graph's own, if it has one. Otherwise softmax, unless the boxes have reference points."""
    masks: MaskFactors | None


@dataclass
class QueryHead(Head):
    name: str
    activation: Literal["sigmoid", "softmax"]
    """With a softmax, the last class is "no object", and a query has only its top class. With a sigmoid,
    each pair of a query and a class is a box."""

    is_self_describing: ClassVar[bool] = True

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        tensors = find_query_tensors(graph)
        if not (tensors and (is_named or tensors.activation == self.activation)):
            return None
        class_count = tensors.logits.shape[-1] - (self.activation == "softmax")
        if not class_count:
            return None
        box_list = self._add_decoding(graph, tensors, class_count, size)
        if tensors.masks:
            coefficients, prototypes = tensors.masks.add_operands(graph)
            box_list = box_list._replace(coefficients=coefficients, prototypes=prototypes)
        return HeadMatch(self, box_list=box_list, class_ids=range(class_count), recipe=Recipe(iou=1))

    def _add_decoding(self, graph: Graph, tensors: QueryTensors, class_count: int, size: Size) -> BoxList:
        add, query_count = graph.make_adder("queries"), tensors.boxes.shape[-2]
        shape = np.array([query_count, -1])
        logits, centers = (add(ops.Reshape(), add(ops.Cast(FLOAT), x), shape) for x in tensors[:2])
        boxes = add(ops.MatMul(), centers, _CENTERS_TO_CORNERS * np.tile(size, 2).astype(FLOAT))
        if self.activation == "softmax":
            scores = add(ops.Gather(axis=1), add(ops.Softmax(), logits), np.arange(class_count))
            top = add(ops.TopK(), scores, np.array([1])).layer.outputs
            return BoxList(boxes, *(add(ops.Reshape(), x, np.array([-1])) for x in top))
        boxes = add(ops.Reshape(), add(ops.Tile(), boxes, np.array([1, class_count])), np.array([-1, 4]))
        scores = add(ops.Reshape(), add(ops.Sigmoid(), logits), np.array([-1]))
        return BoxList(boxes, scores, graph.add_constant(np.tile(np.arange(class_count), query_count)))


QUERY_HEADS = [QueryHead("detr", "softmax"), QueryHead("rt-detr", "sigmoid")]


def find_query_tensors(graph: Graph) -> QueryTensors | None:
    """Return the logits and boxes of a transformer decoder, if every output is computed from them."""
    if not (has_static_outputs(graph) and any(map(_is_attention, graph.get_required_layers()))):
        return None
    tail = _DecoderTail(graph)
    if find_nms_layers(tail.layers) or not (boxes := tail.find_boxes()):
        return None
    activations = {
        _skip_copies(layer.inputs[0]): layer.op
        for layer in tail.layers
        if isinstance(layer.op, ops.Sigmoid | ops.Softmax)
    }
    outputs = list(map(_skip_copies, graph.outputs.values()))
    logits = tail.select_logits(activations, boxes) or tail.select_logits(outputs, boxes)
    if len(logits) != 1:
        return None
    op = activations.get(logits[0])
    if isinstance(op, ops.Softmax) and op.axis not in (-1, len(logits[0].shape) - 1):
        return None
    is_softmax = isinstance(op, ops.Softmax) if op else not tail.has_reference_points(boxes)
    masks = _find_masks(graph, logits[0], boxes)
    return QueryTensors(logits[0], boxes, "softmax" if is_softmax else "sigmoid", masks)


def _find_masks(graph: Graph, logits: Pin, boxes: Pin) -> MaskFactors | None:
    """Return the masks, if an output has a branch of its own. Raise `Error` if it holds anything else."""
    shared_layers, masks = set(graph.get_required_layers([logits, boxes])), None
    for name, pin in graph.outputs.items():
        branch = set(graph.get_required_layers([pin])) - shared_layers
        if any(_has_weights(layer) or is_activation_product(layer) for layer in branch):
            # After a selection by score, the rows would not be those of `boxes`.
            is_candidate = not masks and logits.layer not in graph.get_required_layers([pin])
            masks = find_mask_factors(graph, pin, boxes.shape[-2]) if is_candidate else None
            require(
                masks,
                f"the output {name!r} {list(pin.shape)} holds neither boxes, nor logits, nor masks that are "
                "a product of query features and a feature map; export the model without it",
            )
    return masks


class _DecoderTail:
    """The layers on which no layer with weights depends."""

    def __init__(self, graph: Graph) -> None:
        layers = graph.get_required_layers()
        hidden_layers = graph.get_required_layers(x.inputs[0] for x in layers if _has_weights(x))
        self._graph, self.layers = graph, sorted(set(layers).difference(hidden_layers))
        self._linear_outputs = {x.outputs[0] for x in layers if _is_linear(x)}
        matrices = [x.outputs[0] for x in self.layers if _is_matrix(x.outputs[0])]
        self._sources = {pin: sources for pin in matrices if (sources := self._find_sources(pin))}

    def find_boxes(self) -> Pin | None:
        """Return the first complete boxes. Later ones are conversions, and a reference has fewer sources."""
        values = self._evaluate_randomly([pin for pin in self._sources if pin.shape[-1] == 4])
        centers = {pin: self._sources[pin] for pin, value in values.items() if _are_normalized_centers(value)}
        source_count = max(map(len, centers.values()), default=0)
        complete = [pin for pin, sources in centers.items() if len(sources) == source_count]
        # The probabilities of four classes can look like boxes.
        return complete[0] if len({frozenset(centers[pin]) for pin in complete}) == 1 else None

    def select_logits(self, pins: Iterable[Pin], boxes: Pin) -> list[Pin]:
        """Return the `pins` that hold all the logits of another branch, with a row for each of `boxes`."""

        def is_other_branch(pin: Pin) -> bool:
            sources = self._sources[pin]
            has_all_columns = pin.shape[-1] == max(source.shape[-1] for source in sources)
            return has_all_columns and pin.shape[-2] == boxes.shape[-2] and not sources & self._sources[boxes]

        values = self._evaluate_randomly([pin for pin in dict.fromkeys(pins) if pin in self._sources])
        return [
            pin for pin, value in values.items() if is_other_branch(pin) and value.min() < 0 < value.max()
        ]

    def has_reference_points(self, boxes: Pin) -> bool:
        """Return whether `boxes` are more than the sigmoid of a linear layer."""
        layers = self._graph.get_required_layers([boxes], self._linear_outputs)
        return not all(isinstance(x.op, ops.Sigmoid | ops.Movement | _COPY_OPS) for x in layers)

    def _evaluate_randomly(self, pins: list[Pin]) -> dict[Pin, Array]:
        rng, sources = np.random.default_rng(0), sorted({x for pin in pins for x in self._sources[pin]})
        feeds = {source: rng.standard_normal(source.shape, FLOAT) for source in sources}
        return dict(zip(pins, evaluate_unrounded(self._graph, feeds, pins), strict=True))

    def _find_sources(self, pin: Pin) -> set[Pin]:
        """Return the linear outputs that determine `pin`. After the final top-k, there are none."""
        layers = self._graph.get_required_layers([pin], self._linear_outputs)
        inputs = {pin, *(x for layer in layers for x in layer.inputs)}
        is_selected = any(isinstance(x.op, ops.TopK) and x in self.layers for x in layers)
        return set() if is_selected or any(x.layer.id == 0 for x in inputs) else inputs & self._linear_outputs


def _are_normalized_centers(boxes: Array) -> bool:
    """Return whether random boxes are spread around the center of the unit square, and are not corners.

    D-FINE's random distances invert a few boxes, so only most must comply.
    """
    centers, sizes = np.hsplit(boxes.reshape(-1, 4), 2)
    is_centered = abs(np.median(centers) - 0.5) < 0.25
    return bool(is_centered and (sizes >= 0).mean() > 0.9 and (sizes < centers).mean() > 0.2)


def _is_matrix(pin: Pin) -> bool:
    return bool(pin.layer.tensors) and len(pin.shape) > 1 and set(pin.shape[:-2]) <= {1} and pin.shape[-2] > 1


def _is_attention(layer: Layer) -> bool:
    is_product = isinstance(get_product(layer), ops.MatMul | ops.Attention)
    return is_product and all(pin.value is None for pin in layer.inputs[:2])


def _has_weights(layer: Layer) -> bool:
    """D-FINE's expectation over bins, and a conversion of boxes by a 4x4 matrix, belong to the decoding."""
    weights = layer.inputs[1].value if isinstance(get_product(layer), ops.MatMul | ops.Conv) else None
    return (
        weights is not None and weights.ndim > 1 and weights.shape != (4, 4) and not is_bin_expectation(layer)
    )


def is_bin_expectation(layer: Layer) -> bool:
    weights = layer.inputs[1].value if isinstance(get_product(layer), ops.MatMul) else None
    is_vector = weights is not None and weights.size == len(weights)
    return is_vector and isinstance(_skip_copies(layer.inputs[0]).op, ops.Softmax)


def _is_linear(layer: Layer) -> bool:
    """Return whether `layer` is a product with weights, or adds a bias to one, which may be quantized."""
    if isinstance(layer.op, ops.Add) and any(
        pin.value is not None and pin.shape[-1:] == (pin.value.size,) for pin in layer.inputs
    ):
        layer = _get_data_input(layer).layer
        while isinstance(layer.op, ops.Mul | _COPY_OPS):
            layer = _get_data_input(layer).layer
    return _has_weights(layer) and not is_convolution(layer)


def _get_data_input(layer: Layer) -> Pin:
    return next(pin for pin in layer.inputs if pin.value is None)


def _skip_copies(pin: Pin) -> Pin:
    """Return the earliest tensor of which `pin` is a reshape or a rounded copy, keeping its last two axes."""
    while isinstance(pin.op, _COPY_OPS) and (_is_matrix(pin.layer.inputs[0]) or not _is_matrix(pin)):
        pin = pin.layer.inputs[0]
    return pin
