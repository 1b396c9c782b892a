"""The *tail* of a model with its own NMS or top-k: the layers after the last with weights."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from besra.detect.heads.protocol import CallerLimits
from besra.detect.heads.tracing import get_product
from besra.detect.image_input import PinMap
from besra.errors import Error
from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.padding import PadToShape
from besra.graph.padding import infer_capacities
from besra.graph.reference.nms import NmsParameters, run_nms

_NMS_LIMIT_SLOT, _NMS_IOU_SLOT, _NMS_THRESHOLD_SLOT = 2, 3, 4
_NMS_COLUMN_COUNT = 3  # (image, class, box)
_PROBE_BOX_COUNT = 8


def get_tail(graph: Graph) -> list[Layer]:
    """Return the layers after the last with weights. An earlier TopK selects queries or proposals."""
    layers = graph.get_required_layers()
    outputs = [x.outputs[0] for x in layers if isinstance(get_product(x), ops.Conv | ops.MatMul)]
    return sorted(set(layers).difference(graph.get_required_layers(outputs)))


def find_nms_layers(layers: Iterable[Layer]) -> list[Layer]:
    """Return each NonMaxSuppression among `layers`, or directly in a branch of one."""
    layers = list(layers)
    branches = [x for op in (y.op for y in layers) if isinstance(op, ops.If) for x in vars(op).values()]
    layers += [layer for branch in branches for layer in branch.get_required_layers()]
    return [layer for layer in layers if isinstance(layer.op, ops.NonMaxSuppression)]


def read_iou_threshold(nms_layer: Layer) -> float | None:
    """Return the IoU threshold of a NonMaxSuppression, if it is a constant."""
    pin = nms_layer.slots[_NMS_IOU_SLOT] if len(nms_layer.slots) > _NMS_IOU_SLOT else None
    return round(pin.value.item(), 6) if pin and pin.value is not None and pin.value.size == 1 else None


def select_exclusive_constants(graph: Graph, pins: Iterable[Pin | None]) -> list[Pin]:
    """Return the constants of which `pins` lists every use, so that replacing them changes nothing else."""
    uses, all_uses = Counter(pin for pin in pins if pin and pin.value is not None), graph.count_uses()
    return [pin for pin, count in uses.items() if count == all_uses[pin]]


def relax_nms(graph: Graph, source: Graph, limits: CallerLimits) -> PinMap:
    """Return overrides, in `graph`, that relax the score thresholds and box limits of `source` to `limits`.

    A box suppresses only boxes with lower scores, so the NMS still keeps every box that it kept before.
    """
    thresholds = _find_nms_constants(source, source.get_required_layers(), _NMS_THRESHOLD_SLOT)
    overrides = {pin: graph.add(ops.Min(), limits.confidence, pin.value) for pin in thresholds}
    for pin in _find_adjustable_limits(source):
        overrides[pin] = graph.add(ops.Max(), limits.box_limit, np.asarray(pin.value, np.int64))
    return overrides


def find_fixed_limits(graph: Graph) -> list[int]:
    """Return the box counts, for an image or a class, at which the graph drops further boxes."""
    limits, limit_pins, nms_indices = set[int](), list[Pin | None](), set[Pin]()
    for layer in get_tail(graph):
        if isinstance(layer.op, ops.DetectionOutput):
            limits.add(layer.op.keep_top_k)
        elif isinstance(layer.op, ops.TopK):
            limit_pins += _find_upper_bounds(layer.inputs[1])
        elif isinstance(layer.op, ops.NonMaxSuppression):
            limit_pins += layer.slots[_NMS_LIMIT_SLOT : _NMS_LIMIT_SLOT + 1]
            nms_indices.update(layer.outputs)
        elif layer.inputs[0] in nms_indices or find_nms_layers([layer]):
            nms_indices.update(layer.outputs)
            if isinstance(layer.op, ops.Slice) and (ends := layer.inputs[2].value) is not None:
                limits.update(ends[ends > _NMS_COLUMN_COUNT].tolist())
    fixed_pins = set(limit_pins).difference(_find_adjustable_limits(graph))
    limits.update(int(pin.value.item()) for pin in fixed_pins if pin and pin.value is not None)
    return sorted(limit for limit in limits if limit > 0)


def pad_to_capacity(graph: Graph, pins: Sequence[Pin]) -> list[Pin]:
    """Return `pins` as float32 with static shapes. NaN follows the valid entries of a dynamic axis."""
    add = graph.make_adder("candidates")
    floats = [add(ops.Cast(FLOAT), pin) for pin in pins]
    return [
        pin if x.dynamic_axis is None and pin.layer.tensors else add(PadToShape(x.shape, FLOAT, np.nan), pin)
        for pin, x in zip(floats, infer_capacities(graph, floats), strict=True)
    ]


class NmsProbe:
    """Candidates with which to verify that a tail is per-class NMS, followed only by a limit on the boxes.

    They overlap to various degrees, and each box occurs in two classes, if there are two.
    """

    def __init__(self, class_ids: Sequence[int], iou: float) -> None:
        rng, probed_ids = np.random.default_rng(0), sorted({class_ids[0], class_ids[-1]})
        boxes = rng.uniform((0, 4, 16, 22), (6, 10, 22, 30), (_PROBE_BOX_COUNT, 4))
        self.boxes = np.tile(boxes, (len(probed_ids), 1)).astype(FLOAT)
        self.class_ids = np.repeat(probed_ids, _PROBE_BOX_COUNT)
        self.scores = rng.uniform(0.99, 1, len(self.boxes)).astype(FLOAT)
        self._kept, _ = run_nms(
            self.boxes, self.scores, self.class_ids, NmsParameters(iou), "hard", "continuous"
        )

    def is_reproduced(self, boxes: Array, scores: Array, class_ids: Array) -> bool:
        """Return whether the arguments are the best of the boxes that NMS keeps, in descending order."""
        kept = self._kept[: max(1, scores.size)]
        return (
            np.array_equal(class_ids, self.class_ids[kept])
            and np.array_equal(scores, self.scores[kept])
            and boxes.shape == (len(kept), 4)
            and np.allclose(boxes, self.boxes[kept], 1e-3)
        )


def evaluate_tail(graph: Graph, feeds: Mapping[Pin, Array], pins: Sequence[Pin]) -> list[Array] | None:
    """Return the values of `pins`, or None unless `feeds` are valid and determine them."""
    sources = {*pins, *(pin for layer in graph.get_required_layers(pins, feeds) for pin in layer.inputs)}
    if not sources.isdisjoint(graph.layers[0].outputs):
        return None
    folded = Graph()  # unlike `evaluate`, constant folding validates layers with data-dependent shapes
    try:
        bindings = {pin: folded.add_constant(value) for pin, value in feeds.items()}
        return [np.asarray(pin.value) for pin in folded.copy_subgraph(graph, pins, bindings)]
    except Error:
        return None


def _find_adjustable_limits(graph: Graph) -> list[Pin]:
    """Return the constants that are used only as the box limit of a NonMaxSuppression, and can be raised.

    A graph that reads the number of kept boxes may pad them to the limit, and fail with more.
    """
    layers = get_tail(graph)
    shape_inputs = [layer.inputs[0] for layer in layers if not layer.op.reads_values]
    if any(isinstance(layer.op, ops.NonMaxSuppression) for layer in graph.get_required_layers(shape_inputs)):
        return []
    return _find_nms_constants(graph, layers, _NMS_LIMIT_SLOT)


def _find_upper_bounds(count: Pin) -> list[Pin]:
    """Return `count` if it is a constant, or else the constants in a minimum with the number of boxes."""
    if count.value is not None:
        return [count] if count.value.size == 1 else []
    if isinstance(count.op, ops.Min | ops.Where):
        return [bound for pin in count.layer.inputs for bound in _find_upper_bounds(pin)]
    is_copy = isinstance(count.op, ops.Reshape | ops.Unsqueeze | ops.Cast | ops.Identity)
    return _find_upper_bounds(count.layer.inputs[0]) if is_copy else []


def _find_nms_constants(graph: Graph, layers: list[Layer], slot: int) -> list[Pin]:
    nms_layers = [layer for layer in layers if isinstance(layer.op, ops.NonMaxSuppression)]
    return select_exclusive_constants(graph, (pin for x in nms_layers for pin in x.slots[slot : slot + 1]))
