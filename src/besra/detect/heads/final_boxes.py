"""The heads of models that output final boxes. They run the entire model, with any NMS that it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from besra.detect.heads import nms_tail
from besra.detect.heads.protocol import BoxList, CallerLimits, Head, HeadMatch
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Size
from besra.errors import Error, require
from besra.graph import FLOAT, Array, Graph, Pin
from besra.graph import operators as ops
from besra.graph.graph import Adder
from besra.graph.padding import infer_capacities

_INVALID_CLASS_ID = 2**30

Outputs: TypeAlias = Mapping[str, Pin]
Decoder: TypeAlias = Callable[[Adder, Outputs, Size], BoxList]
"""Adds the layers that decode the model's outputs, which are float32 and padded with NaN."""


@dataclass(frozen=True, kw_only=True)
class _FinalBoxesMatch(HeadMatch):
    decode: Decoder

    def add_box_list(
        self, graph: Graph, image: Pin, input_spec: ImageInputSpec, limits: CallerLimits
    ) -> BoxList:
        outputs = add_model_outputs(graph, image, input_spec, limits)
        padded = dict(zip(outputs, nms_tail.pad_to_capacity(graph, list(outputs.values())), strict=True))
        add = graph.make_adder("rows")
        box_list = self.decode(add, padded, (image.shape[3], image.shape[2]))
        return box_list._replace(class_ids=_replace_invalid_ids(add, box_list.class_ids))


@dataclass
class FinalBoxesHead(Head):
    """The graph cannot show what the columns mean, so the head matches if and only if it is named."""

    name: str
    decode: Decoder

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        if not is_named:
            return None
        limits = nms_tail.find_fixed_limits(graph)
        try:
            infer_capacities(graph, list(graph.outputs.values()))
        except Error:  # the end of the model runs in NumPy, so no compiled layer can follow it
            return HeadMatch(self, function=self._decode_arrays, fixed_limits=limits)
        return _FinalBoxesMatch(self, fixed_limits=limits, decode=self.decode)

    def _decode_arrays(self, outputs: Mapping[str, Array], size: Size) -> tuple[Array | None, ...]:
        """Decode on the host, by constant folding."""
        graph = Graph()
        constants = {name: graph.add_constant(np.asarray(x, FLOAT)) for name, x in outputs.items()}
        return tuple(pin.value for pin in self.decode(graph.add, constants, size).tensors)


def add_model_outputs(
    graph: Graph, image: Pin, input_spec: ImageInputSpec, limits: CallerLimits
) -> dict[str, Pin]:
    """Add the entire model to `graph`, with the thresholds and limits of its NMS relaxed to `limits`."""
    source = input_spec.graph
    input_spec.require_matching_size(image)
    overrides = nms_tail.relax_nms(graph, source, limits)
    copies = input_spec.copy_layers(graph, image, source, list(source.outputs.values()), overrides)
    return {name: copies[pin] for name, pin in source.outputs.items()}


def _replace_invalid_ids(add: Adder, raw_ids: Pin) -> Pin:
    """Replace each id that is no natural number with one for which the lookup of its class fails."""
    class_ids = add(ops.Cast(FLOAT), raw_ids)
    rounded = add(ops.Floor(), add(ops.Clip(0, _INVALID_CLASS_ID), class_ids))
    return add(ops.Where(), add(ops.Equal(), rounded, class_ids), class_ids, np.float32(_INVALID_CLASS_ID))


def _format_shapes(outputs: Outputs) -> str:
    return f"shapes {[list(pin.shape) for pin in outputs.values()]}"


def _reshape(add: Adder, x: Pin, *shape: int) -> Pin:
    return add(ops.Reshape(), x, np.array(shape))


def _take_columns(add: Adder, rows: Pin, *groups: int | range) -> list[Pin]:
    return [add(ops.Gather(1), rows, np.array(group)) for group in groups]


def _stack_rows(add: Adder, outputs: Outputs, column_count: int) -> Pin:
    if any(pin.shape[-1:] != (column_count,) for pin in outputs.values()):
        raise Error(f"the head takes rows of {column_count} values, not {_format_shapes(outputs)}")
    return add(ops.Concat(0), *(_reshape(add, pin, -1, column_count) for pin in outputs.values()))


def _scale_to_pixels(add: Adder, boxes: Pin, size: Size) -> Pin:
    return add(ops.Mul(), boxes, np.array(size * 2, FLOAT))


def _decode_rows(add: Adder, outputs: Outputs, size: Size) -> BoxList:
    """Decode rows of (x1, y1, x2, y2, score, class) in pixels."""
    return BoxList(*_take_columns(add, _stack_rows(add, outputs, 6), range(4), 4, 5))


def _decode_ssd_rows(add: Adder, outputs: Outputs, size: Size) -> BoxList:
    """Decode rows of (image, class, score, x1, y1, x2, y2) in normalized coordinates."""
    boxes, scores, class_ids = _take_columns(add, _stack_rows(add, outputs, 7), range(3, 7), 2, 1)
    return BoxList(_scale_to_pixels(add, boxes, size), scores, class_ids)


def _decode_darknet_rows(add: Adder, outputs: Outputs, size: Size) -> BoxList:
    """Decode rows of (cx, cy, width, height, objectness, class scores...) in normalized coordinates."""
    column_count = max([6, *(length for pin in outputs.values() for length in pin.shape[-1:])])
    rows = _stack_rows(add, outputs, column_count)
    centers, extents, scores = _take_columns(add, rows, range(2), range(2, 4), range(5, column_count))
    radii = add(ops.Mul(), extents, np.float32(0.5))
    boxes = add(ops.Concat(1), add(ops.Sub(), centers, radii), add(ops.Add(), centers, radii))
    best = add(ops.TopK(), scores, np.array([1])).layer.outputs
    return BoxList(_scale_to_pixels(add, boxes, size), *(_reshape(add, pin, -1) for pin in best))


def _decode_tensorflow_lists(add: Adder, outputs: Outputs, size: Size) -> BoxList:
    """Decode normalized (y1, x1, y2, x2) boxes, classes, scores and a count, by name or in that order."""
    expected = "the head takes boxes, classes, scores and their count"
    require(len(outputs) == 4, f"{expected}, not {list(outputs)}")
    by_name = [outputs[x] for key in ("boxes", "classes", "scores", "num") for x in outputs if key in x]
    pins = by_name if len(by_name) == 4 else outputs.values()
    boxes, class_ids, scores, count = (_reshape(add, pin, -1) for pin in pins)
    if not (boxes.shape[0] == 4 * class_ids.shape[0] == 4 * scores.shape[0] and count.shape == (1,)):
        raise Error(f"{expected}, not {_format_shapes(outputs)}")
    corners = add(ops.Gather(1), _reshape(add, boxes, -1, 4), np.array([1, 0, 3, 2]))
    is_valid = add(ops.Less(), np.arange(scores.shape[0], dtype=FLOAT), count)
    scores = add(ops.Where(), is_valid, scores, np.float32(np.nan))
    return BoxList(_scale_to_pixels(add, corners, size), scores, class_ids)


def decode_labeled_rows(add: Adder, outputs: Outputs, size: Size) -> BoxList:
    """Decode rows of (x1, y1, x2, y2, score) in pixels, and a second output with their classes."""
    shapes = [pin.shape for pin in outputs.values()]
    if len(shapes) != 2 or shapes[0] != (*shapes[1], 5):
        raise Error(f"the head takes rows of 5 values and their labels, not {_format_shapes(outputs)}")
    rows, labels = outputs.values()
    boxes, scores = _take_columns(add, _reshape(add, rows, -1, 5), range(4), 4)
    return BoxList(boxes, scores, _reshape(add, labels, -1))


FINAL_BOXES_HEADS: list[Head] = [
    FinalBoxesHead("rows", _decode_rows),
    FinalBoxesHead("ssd-rows", _decode_ssd_rows),
    FinalBoxesHead("darknet-rows", _decode_darknet_rows),
    FinalBoxesHead("tensorflow-lists", _decode_tensorflow_lists),
]
