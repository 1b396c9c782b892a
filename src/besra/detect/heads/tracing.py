"""Trace a model's outputs back to the feature maps that the head's last convolutions write.

Reading those feature maps avoids nearly all activations, decoding and copying, and frees the model from the
input size that its reshapes were exported for. No exporter's pattern is matched: element indices are
propagated from the feature maps to the outputs, and the result is verified on random values.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from besra.detect.heads.protocol import Predictions
from besra.detect.recipe import Size
from besra.formats.tf_operators.movement import StridedSlice
from besra.graph import FLOAT, Array, Graph, Layer, Operator, Pin
from besra.graph import operators as ops
from besra.graph.operators.heads import HeadLevel, flatten_anchors
from besra.graph.operators.quantization import IntegerProduct

MAX_BINS = 64
_UNKNOWN = -1
_MOVEMENT_OPS = ops.Movement | ops.ScatterND | StridedSlice
_ARITHMETIC_OPS = ops.Add | ops.Sub | ops.Mul | ops.Div
_ELEMENTWISE_OPS = ops.Unary | ops.Binary | ops.Where
ROUNDING_OPS = ops.Identity | ops.Cast | ops.QuantizeLinear | ops.DequantizeLinear


class ChannelSlice(NamedTuple):
    feature_map: Pin
    channels: Array


class HeadTensors(NamedTuple):
    levels: list[HeadLevel[ChannelSlice]]
    anchor_order: Array
    """For each anchor of `levels`, its index in the model's outputs."""

    @property
    def grids(self) -> list[Size]:
        return [(x.boxes.feature_map.shape[3], x.boxes.feature_map.shape[2]) for x in self.levels]

    def add_slices(self, graph: Graph, copies: dict[Pin, Pin] | None = None) -> list[HeadLevel[Pin]]:
        """Return the levels as tensors of `graph`. `copies` maps the feature maps into another graph."""

        def add_slice(x: ChannelSlice) -> Pin:
            source = copies[x.feature_map] if copies else x.feature_map
            return graph.add(ops.Gather(axis=1), source, x.channels, name=x.feature_map.layer.name)

        return [level.map_items(add_slice) for level in self.levels]


class _SourceTracer:
    """A source index identifies one element in the concatenation of all flattened `roots`.

    `get_inputs` returns the inputs from which a layer's outputs take their source indices, if any.
    """

    def __init__(self, graph: Graph, roots: Sequence[Pin], get_inputs: Callable[[Layer], list[Pin]]) -> None:
        self._graph, self._roots, self._get_inputs = graph, roots, get_inputs
        self.offsets = np.cumsum([0, *(pin.tensor.size for pin in roots)])

    def trace_sources(self, pins: Sequence[Pin]) -> Array:
        """Return the source index of each element of `pins`, as [anchors, values]."""
        sources = {
            pin: np.arange(offset, offset + pin.tensor.size).reshape(pin.shape)
            for pin, offset in zip(self._roots, self.offsets, strict=False)
        }

        def get_sources(pin: Pin) -> Array:
            return sources[pin] if pin in sources else np.full(pin.shape, _UNKNOWN)

        for layer in self._graph.get_required_layers(pins, sources):
            data = self._get_inputs(layer)
            if any(pin in sources for pin in data):
                results = list(map(get_sources, data))
                if isinstance(layer.op, _MOVEMENT_OPS):
                    results = self._graph.evaluate(dict(zip(data, results, strict=True)), layer.outputs)
                sources.update(zip(layer.outputs, results, strict=True))
        return np.vstack([flatten_anchors(get_sources(pin), pin.shape[1]) for pin in pins])

    def get_root_indices(self, sources: Array) -> Array:
        """Return the root of each source index. `_UNKNOWN` maps to itself."""
        return np.searchsorted(self.offsets, sources, "right") - 1


def count_class_columns(graph: Graph, columns: Pin) -> int:
    """Return how many of `columns` precede the values of another branch, such as keypoints or an angle.

    An anchor's class scores are distinct elements of one feature map, and pass through one activation.
    """
    root_lists = (_find_roots([columns], is_root) for is_root in (_is_feature_map, _is_activation_or_origin))
    tracers = [_SourceTracer(graph, pins, _get_branch_inputs) for pins in root_lists]
    is_class = np.ones(columns.shape[1], bool)
    for tracer in tracers:
        roots = tracer.get_root_indices(sources := tracer.trace_sources([columns])[0])
        is_repeated = np.isin(np.arange(len(sources)), np.unique(sources, return_index=True)[1], invert=True)
        is_class &= (roots == roots[0]) & ~(is_repeated & (sources != _UNKNOWN))
    return int(np.cumprod(is_class).sum())


def find_prototypes(graph: Graph, output: Pin) -> Pin | None:
    """Return the NCHW feature map that `output` holds, in any order of axes and any number format."""
    feature_map, *others = _find_roots([output], _is_feature_map) or [output]
    conversions = graph.get_required_layers([output], [feature_map])
    is_unchanged = all(isinstance(x.op, ops.Transpose | ROUNDING_OPS) for x in conversions)
    is_nchw = not any(isinstance(x.op, ops.Transpose) for x in get_final_layers(graph, [feature_map]))
    return feature_map if is_unchanged and is_nchw and feature_map.layer.id and not others else None


class DecodeSubgraph:
    """The layers between the feature maps and `levels`."""

    def __init__(self, graph: Graph, levels: Sequence[HeadLevel[Pin]]) -> None:
        self._graph = graph
        self._box_pins = [level.boxes for level in levels]
        self._feature_maps = _find_roots([pin for level in levels for pin in level.present], _is_feature_map)
        self._tracer = _SourceTracer(graph, self._feature_maps, _get_decoding_inputs)
        branches: list[Any] = [pins if pins[0] else None for pins in zip(*levels, strict=True)]
        self._sources = HeadLevel(*branches).map_items(self._tracer.trace_sources)
        if levels[0].objectness and np.all(self._sources.objectness == _UNKNOWN):
            # It may be a constant 1, which `is_equivalent` verifies.
            self._sources = self._sources._replace(objectness=None)

    @property
    def is_quantized(self) -> bool:
        """Whether the graph decodes boxes in integer arithmetic, so that even its anchors are rounded."""
        layers = self._graph.get_required_layers(self._box_pins, self._feature_maps)
        return any(isinstance(layer.op, ops.QuantizeLinear) for layer in layers)

    @property
    def has_rounded_constants(self) -> bool:
        """Whether the decoding has constants, such as normalized anchors, that were rounded to float16."""
        layers = self._graph.get_required_layers(self._box_pins, self._feature_maps)
        values = [pin.value for x in layers for pin in x.inputs if pin.value is not None]
        bits = np.hstack([[0], *(x.view(np.int32).ravel() for x in values if x.dtype == FLOAT)])
        # Float16 has the upper 10 of these 23 bits. Exact anchors in pixels leave its last ones zero too.
        return not (bits & 0x1FFF).any() and bool((bits & 0x6000).any())

    @property
    def bins(self) -> tuple[float, ...]:
        """The distance of each bin in the graph's own decoding, if it has bins."""
        layers = self._graph.get_required_layers(self._box_pins, self._feature_maps)
        weights = [layer.inputs[1].value for layer in layers if _is_expectation(layer.outputs[0])]
        return tuple(np.ravel(np.asarray(weights[:1])).tolist())

    def decode_zeros(self) -> Array:
        """Return the boxes that the graph computes from feature maps of zeros."""
        zeros = {pin: np.zeros(pin.shape, FLOAT) for pin in self._feature_maps}
        boxes = evaluate_unrounded(self._graph, zeros, self._box_pins)
        return np.vstack([flatten_anchors(x, 4) for x in boxes])

    @cached_property
    def head_tensors(self) -> HeadTensors | None:
        """The slices of the feature maps that the levels are computed from, if they can be traced."""
        if any((sources == _UNKNOWN).any() for sources in self._sources.present[1:]):
            return None
        score_sources = self._sources.classes[:, 0]
        map_indices = self._tracer.get_root_indices(score_sources)
        levels, anchor_order = [], []
        for map_index in dict.fromkeys(map_indices.tolist()):
            grid = self._feature_maps[map_index].shape[2:]
            cell_count = grid[0] * grid[1]
            anchors = np.flatnonzero(map_indices == map_index)
            if len(anchors) % cell_count:
                return None
            channel, cell = np.divmod(score_sources[anchors] - self._tracer.offsets[map_index], cell_count)
            anchors = anchors[np.lexsort((channel, cell))]
            first_cell = anchors[: len(anchors) // cell_count]
            level = self._sources.map_items(lambda sources: self._get_slice(sources[first_cell]))
            if not level.boxes.channels.size:  # decoded boxes cannot be traced to their channels
                level = level._replace(boxes=self._find_box_slice(level.present[1:]))
            if not all(x.channels.size and x.feature_map.shape[2:] == grid for x in level.present):
                return None
            levels.append(level)
            anchor_order.append(anchors)
        return HeadTensors(levels, np.concatenate(anchor_order))

    def is_equivalent(
        self,
        exported: Predictions,
        traced: Predictions,
        order: Array,
        size: Size,
        score_tolerance: float = 1e-4,
        pixel_tolerance: float = 0.1,
    ) -> bool:
        """Return whether both decode random feature maps to the same values.

        `pixel_tolerance` applies to coordinates, and `score_tolerance` to all other values.
        """
        if not (exported.is_consistent and traced.is_consistent):
            return False
        with np.errstate(all="ignore"):
            expected, actual = (self._decode_random(x, size) for x in (exported, traced))
            differences = [abs(x[order] - y).max() for x, y in zip(expected, actual, strict=True)]
        return bool(differences[0] < score_tolerance and differences[1] < pixel_tolerance)

    @cached_property
    def _random_values(self) -> dict[Pin, Array]:
        """Random feature maps, and the tensors that have been computed from them so far."""
        rng = np.random.default_rng(0)
        return {pin: rng.standard_normal(pin.shape, FLOAT) for pin in self._feature_maps}

    def _decode_random(self, predictions: Predictions, size: Size) -> list[Array]:
        """Return each anchor's unitless values, and its coordinates."""
        values, pins = self._random_values, [*predictions.box_tensors, *predictions.attributes]
        values.update(zip(pins, evaluate_unrounded(self._graph, values, pins), strict=True))
        rows = predictions.decode_all(values, size)
        # Only the direction of the coefficients determines a mask, and TensorFlow exports scale them.
        directions = None if rows.coefficients is None else rows.coefficients / rows.coefficients.std()
        unitless = rows.scores, rows.boxes[:, 4:], rows.keypoint_confidence, directions
        groups = unitless, (rows.boxes[:, :4], rows.keypoints)
        return [np.hstack([x.reshape(len(x), -1) for x in group if x is not None]) for group in groups]

    def _get_slice(self, sources: Array) -> ChannelSlice:
        """The slice is empty unless all `sources` are in one feature map."""
        index, *others = np.unique(self._tracer.get_root_indices(sources))
        feature_map = self._feature_maps[index]
        channels = (sources.ravel() - self._tracer.offsets[index]) // np.prod(feature_map.shape[2:])
        return ChannelSlice(feature_map, channels[:0] if others or index == _UNKNOWN else channels)

    def _find_box_slice(self, other_slices: Sequence[ChannelSlice]) -> ChannelSlice:
        """Return the channels of a level that the boxes depend on, except those in `other_slices`."""
        for pin in _find_roots(self._box_pins, _is_feature_map):
            used = [channel for x in other_slices if x.feature_map == pin for channel in x.channels]
            unused = np.setdiff1d(np.arange(pin.shape[1]), used)
            if pin.shape[2:] == other_slices[0].feature_map.shape[2:] and len(unused):
                return ChannelSlice(pin, unused)
        return other_slices[0]._replace(channels=np.arange(0))


def evaluate_unrounded(graph: Graph, known_values: dict[Pin, Array], pins: Sequence[Pin]) -> list[Array]:
    """Evaluate `pins` without any quantization, or rounding to a narrower type."""
    values = dict(known_values)
    for layer in graph.get_required_layers(pins, known_values):
        is_rounding = isinstance(layer.op, ROUNDING_OPS)
        results = [values[layer.inputs[0]]] if is_rounding else graph.evaluate(values, layer.outputs)
        if _is_integer_rounding(layer):
            results = [np.rint(results[0])]
        values.update(zip(layer.outputs, results, strict=True))
    return graph.evaluate(values, pins)


def get_final_layers(graph: Graph, pins: Sequence[Pin]) -> list[Layer]:
    """Return the layers that compute `pins` from the outputs of the last convolutions."""
    return graph.get_required_layers(pins, {x.outputs[0] for x in graph.layers if is_convolution(x)})


def is_convolution(layer: Layer) -> bool:
    return isinstance(get_product(layer), ops.Conv)


def is_linear_layer(layer: Layer) -> bool:
    """Smaller matrices than a linear layer's convert a box's format, or hold distance bins."""
    if not isinstance(get_product(layer), ops.MatMul):
        return False
    return not any(pin.value is not None and pin.value.size <= MAX_BINS for pin in layer.inputs[:2])


def get_product(layer: Layer) -> Operator:
    """Return the operator of `layer` or, for an integer product, the corresponding float operator."""
    return layer.op.product if isinstance(layer.op, IntegerProduct) else layer.op


def _is_integer_rounding(layer: Layer) -> bool:
    """Ultralytics' LiteRT export wraps angles with a quantization of scale 1, since some NPUs lack ROUND."""
    return isinstance(layer.op, ops.QuantizeLinear) and bool(np.all(np.asarray(layer.inputs[1].value) == 1))


def _is_traceable(layer: Layer) -> bool:
    """Return whether each output element corresponds to one input element."""
    if isinstance(layer.op, ops.Div):  # TensorFlow divides logits by a temperature, which is usually 1
        return np.array_equal(np.asarray(layer.inputs[1].value), 1)
    if isinstance(layer.op, ops.DepthToSpace | ops.SpaceToDepth):  # the anchors are on the output's grid
        return False
    if isinstance(layer.op, ops.ScatterND) and layer.op.reduction != "none":
        return False
    if isinstance(layer.op, _MOVEMENT_OPS):
        return all(pin.value is not None for pin in {*layer.inputs}.difference(_get_data_inputs(layer)))
    return isinstance(layer.op, ops.Sigmoid | ops.Softmax | ROUNDING_OPS)


def _get_decoding_inputs(layer: Layer) -> list[Pin]:
    """Return the data inputs if `layer` is traceable, or scales or shifts one tensor without broadcasting."""
    data = _get_data_inputs(layer)
    is_affine = isinstance(layer.op, _ARITHMETIC_OPS) and [x.shape for x in data] == [layer.tensors[0].shape]
    return data if is_affine or _is_traceable(layer) else []


def _get_branch_inputs(layer: Layer) -> list[Pin]:
    """As `_get_decoding_inputs`, but any elementwise layer keeps each element in its branch."""
    if not isinstance(layer.op, _ELEMENTWISE_OPS):
        return _get_decoding_inputs(layer)
    return [pin for pin in layer.inputs if pin.value is None and pin.shape == layer.tensors[0].shape][-1:]


def _get_data_inputs(layer: Layer) -> list[Pin]:
    """Return the inputs whose elements a traceable layer outputs."""
    if isinstance(layer.op, ops.ScatterND):  # an in-place assignment in PyTorch
        return layer.inputs[::2]
    if isinstance(layer.op, _ARITHMETIC_OPS):
        return [pin for pin in layer.inputs if pin.value is None]
    return layer.inputs if isinstance(layer.op, ops.Concat) else layer.inputs[:1]


def _find_roots(pins: Sequence[Pin], is_root: Callable[[Pin], bool]) -> list[Pin]:
    """Return the last tensors that satisfy `is_root` on each path to `pins`."""
    pending, visited, roots = list(pins), set(), []
    while pending:
        if (pin := pending.pop()) not in visited and pin.value is None:
            visited.add(pin)
            if is_root(pin):
                roots.append(pin)
            else:
                pending += pin.layer.inputs
    return sorted(roots)


def _is_activation_or_origin(pin: Pin) -> bool:
    return isinstance(pin.op, ops.Sigmoid | ops.Softmax) or not _get_branch_inputs(pin.layer)


def _is_feature_map(pin: Pin) -> bool:
    if isinstance(pin.op, ops.DequantizeLinear):  # a convolution's output quantization belongs to it
        quantized = pin.layer.inputs[0]
        return (
            isinstance(quantized.op, ops.QuantizeLinear)
            and isinstance(quantized.layer.inputs[0].op, ops.Conv)
            and _is_feature_map(quantized.layer.inputs[0])
        )
    is_input = pin.layer.id == 0
    return is_input or (len(pin.shape) == 4 and not _is_traceable(pin.layer) and _is_on_grid(pin))


def _is_on_grid(pin: Pin) -> bool:
    """Return whether `pin` has the axes of the last convolution before it, and those are rows and columns."""
    while not is_convolution(pin.layer) and (inputs := [x for x in pin.layer.inputs if x.value is None]):
        if isinstance(pin.op, ops.Reshape):
            return False
        pin = inputs[0]
    return not _is_expectation(pin)


def _is_expectation(pin: Pin) -> bool:
    """Return whether `pin` is a DFL projection: a convolution with weights near 0, 1, 2 and so on."""
    weights = pin.layer.inputs[1].value if isinstance(pin.op, ops.Conv) else None
    if weights is None or not 1 < weights.size <= MAX_BINS:
        return False
    return np.allclose(weights.ravel(), range(weights.size), atol=0.25)  # allows for quantization
