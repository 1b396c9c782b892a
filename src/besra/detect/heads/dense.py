"""Dense heads, which predict a box and class scores for each anchor of a few feature maps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import numpy as np

from besra.detect.heads.anchors import AnchorGenerator, create_identity_anchors
from besra.detect.heads.dense_outputs import find_dense_outputs
from besra.detect.heads.output_layouts import OutputLayout
from besra.detect.heads.protocol import Head, HeadMatch, Predictions, has_static_outputs
from besra.detect.heads.tracing import (
    MAX_BINS,
    DecodeSubgraph,
    HeadTensors,
    count_class_columns,
    is_convolution,
)
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Recipe, Size, merge_recipes
from besra.errors import require
from besra.graph import Array, Graph, Pin
from besra.graph.operators.detections import KeypointCoder
from besra.graph.operators.heads import Activation, BoxCoder, ScoreTransform, flatten_anchors

_UNIFORM_VARIANCE = 1 / 12  # of a uniform distribution over [0, 1]
_FLOAT16_ERROR = 2**-9  # relative, after a few constants that were rounded to float16
_RANDOM_BOX_SIZE = 512  # in pixels, as random feature maps decode
_QUANTIZED_SCORE_TOLERANCE = 0.01
_QUANTIZED_CELL_TOLERANCE = 0.45
"""In cells of the coarsest level. The anchors of other heads are half a cell away."""


@dataclass(frozen=True, kw_only=True)
class _TracedMatch(HeadMatch):
    """Reads the head's feature maps and omits the model's decoding, so it runs at any input size."""

    tensors: HeadTensors
    anchor_generator: AnchorGenerator

    def add_predictions(self, graph: Graph, image: Pin, input_spec: ImageInputSpec) -> Predictions | None:
        assert self.predictions
        source, size = input_spec.graph, (image.shape[3], image.shape[2])
        prototypes = self.predictions.prototypes
        feature_maps = [x.feature_map for level in self.tensors.levels for x in level.present]
        feature_maps += filter(None, [prototypes])
        source_pins = {pin: Pin(source.layer(pin.layer.name), pin.output) for pin in feature_maps}
        source_copies = input_spec.copy_layers(graph, image, source, list(source_pins.values()))
        copies = {pin: source_copies[source_pin] for pin, source_pin in source_pins.items()}
        levels, prototypes = self.tensors.add_slices(graph, copies), prototypes and copies[prototypes]
        generator = self.anchor_generator.adapt_to_size(size, input_spec.declared_size)
        anchors = generator.generate_anchors([(x.boxes.shape[3], x.boxes.shape[2]) for x in levels], size)
        predictions = self.predictions._replace(levels=levels, anchors=anchors, prototypes=prototypes)
        return predictions.drop_attributes() if self.is_boxes_only else predictions


@dataclass
class DenseHead(Head):
    name: str
    box_coder: BoxCoder
    score_transform: ScoreTransform
    anchor_generator: AnchorGenerator
    find_layouts: Callable[[Graph, Size], list[OutputLayout]]
    """Returns the layouts that are compatible with the shapes of the graph's outputs."""
    anchor_sizes: Literal["generator", "pixel", "learned"] = "generator"
    """From `anchor_generator`; or one pixel; or the sizes that the graph decodes from zeros."""
    keypoint_coder: KeypointCoder | None = None

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        return self.match_layouts(graph, size, is_named) if has_static_outputs(graph) else None

    def match_layouts(self, graph: Graph, size: Size, is_named: bool) -> HeadMatch | None:
        candidates = [layout for layout in self.find_layouts(graph, size) if layout.is_regular]
        create_subgraph = cache(partial(DecodeSubgraph, graph))  # layouts often differ only in box format
        for layout in candidates:
            subgraph = create_subgraph(tuple(layout.levels))
            if match := self._match_feature_maps(graph, layout, subgraph, size, is_named):
                return match
        candidates = [layout for layout in candidates if is_named and not layout.must_trace]
        explained = [x for x in candidates if not _has_extra_columns(graph, x)]
        require(
            explained or not candidates,
            f"the output has extra columns after its class scores, which a {self.name} head does not decode "
            "as keypoints, as an angle or, with an output of prototypes, as masks. Export the model "
            "unmodified, or give a recipe with a function as its head",
        )
        return self._match_outputs(graph, explained, size)

    def _match_feature_maps(
        self, graph: Graph, layout: OutputLayout, subgraph: DecodeSubgraph, size: Size, is_named: bool
    ) -> HeadMatch | None:
        if not (tensors := subgraph.head_tensors):
            return None
        transform, order = layout.score_transform or self.score_transform, tensors.anchor_order
        if bool(tensors.levels[0].objectness) != bool(transform.objectness):
            return None
        # Undecoded boxes must be ordered by level, row and column, as the model's users assume.
        if not layout.decoded_format and (order != np.arange(len(order))).any():
            return None
        levels = tensors.add_slices(graph)
        anchors_per_cell = [level.classes.shape[1] // layout.levels[0].classes.shape[1] for level in levels]
        generator = self.anchor_generator
        if self.anchor_sizes == "pixel":
            generator = replace(generator, sizes=[[(1, 1)] * count for count in anchors_per_cell])
        elif self.anchor_sizes == "learned":
            sizes = (subgraph.decode_zeros()[order, 2:] * layout.unit).tolist()
            starts = np.cumsum([0, *(np.prod(tensors.grids, axis=1) * anchors_per_cell)])
            first_cells = zip(starts, anchors_per_cell, strict=False)
            generator = replace(generator, sizes=[sizes[start : start + n] for start, n in first_cells])
        anchors = generator.generate_anchors(tensors.grids, size)
        if len(anchors) != len(order):
            return None
        box_coder = self._get_box_coder(levels[0].boxes.shape[1] // anchors_per_cell[0], subgraph.bins)
        box_coder = replace(box_coder, angle=layout.angle)
        keypoint_coder = layout.keypoint_coder or self.keypoint_coder
        traced = Predictions(levels, box_coder, transform, anchors, keypoint_coder, layout.prototypes)
        exported = self._read_outputs(layout, anchors[np.argsort(order)])
        # Some exports omit even the activations.
        unactivated = exported._replace(score_transform=transform)
        variants = [exported, unactivated] if is_named else [exported]
        extent = max(*size, _RANDOM_BOX_SIZE)
        rounding = (_FLOAT16_ERROR, _FLOAT16_ERROR * extent) if subgraph.has_rounded_constants else ()
        if any(subgraph.is_equivalent(variant, traced, order, size, *rounding) for variant in variants):
            recipe = Recipe(task=layout.task)
            return _TracedMatch(self, traced, recipe=recipe, tensors=tensors, anchor_generator=generator)
        # Rounded anchors move boxes by pixels, so only the graph's own decoding gives the model's results.
        max_stride = size[0] / min(columns for columns, _ in tensors.grids)
        tolerances = _QUANTIZED_SCORE_TOLERANCE, _QUANTIZED_CELL_TOLERANCE * max_stride
        if subgraph.is_quantized and subgraph.is_equivalent(exported, traced, order, size, *tolerances):
            return self._match_outputs(graph, [layout], size)
        return None

    def _match_outputs(self, graph: Graph, candidates: list[OutputLayout], size: Size) -> HeadMatch | None:
        """Match outputs without reading the feature maps, if exactly one of the layouts applies."""
        decoded = [x for x in candidates if x.decoded_format and _has_box_format(graph, x, size)]
        candidates = decoded or [x for x in candidates if not x.decoded_format]
        if len(candidates) != 1:
            return None
        anchors = self.anchor_generator.generate_anchors(self.anchor_generator.get_default_grids(size), size)
        predictions = self._read_outputs(candidates[0], anchors)
        recipe = Recipe(task=candidates[0].task)
        return HeadMatch(self, predictions, recipe=recipe) if predictions.is_consistent else None

    def _read_outputs(self, layout: OutputLayout, anchors: Array) -> Predictions:
        """Return the graph's outputs as predictions, without the steps that the graph has applied."""
        transform = layout.score_transform or self.score_transform
        if layout.is_activated:
            objectness: Activation | None = "none" if layout.levels[0].objectness else None
            transform = replace(transform, classes="none", objectness=objectness)
        if layout.decoded_format:
            anchors = create_identity_anchors(sum(x.boxes.shape[2] for x in layout.levels), layout.unit)
        box_coder = layout.decoded_format or self._get_box_coder(layout.levels[0].boxes.shape[1])
        box_coder = replace(box_coder, angle=layout.angle and "radians")
        keypoint_coder = layout.decoded_keypoints or self.keypoint_coder
        return Predictions(layout.levels, box_coder, transform, anchors, keypoint_coder, layout.prototypes)

    def _get_box_coder(self, width: int, bins: tuple[float, ...] = ()) -> BoxCoder:
        """Return the coder for `width` values per box. Distance bins default to 0, 1, 2 and so on."""
        if self.box_coder.kind != "distances" or width == 4:
            return self.box_coder
        return replace(self.box_coder, bins=bins or tuple(range(min(width // 4, MAX_BINS))))


class SelectorBypassHead(DenseHead):
    """Reads the predictions before any NMS or TopK in the graph, and selects among them as that does."""

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        if not (outputs := find_dense_outputs(graph)).tensors:
            return None
        transform = replace(self.score_transform, is_multi_label=outputs.is_multi_label)
        match = replace(self, score_transform=transform).match_layouts(graph, size, is_named)
        nms_recipe = outputs.read_nms_recipe(graph)
        return match and replace(match, head=self, recipe=merge_recipes(match.recipe, nms_recipe))


def _has_extra_columns(graph: Graph, layout: OutputLayout) -> bool:
    classes = layout.levels[0].classes
    return count_class_columns(graph, classes) < classes.shape[1]


def _has_box_format(graph: Graph, layout: OutputLayout, size: Size) -> bool:
    """Check the unit and the format of boxes that the graph decodes, where they cannot be traced.

    When the last convolutions output constants, a few boxes repeat on a uniform grid over the input.
    """
    assert layout.decoded_format
    box_pins = [level.boxes for level in layout.levels]
    layers = [layer for layer in graph.get_required_layers(box_pins) if is_convolution(layer)]
    # A convolution with one output channel may be the expectation over distance bins.
    sources = [*(x.outputs[0] for x in layers if x.tensors[0].shape[1] > 1), *graph.layers[0].outputs]
    zeros = {pin: np.zeros(pin.shape, pin.tensor.dtype) for pin in sources}
    values = np.vstack([flatten_anchors(x, 4) for x in graph.evaluate(zeros, box_pins)])
    anchors = create_identity_anchors(len(values), layout.unit)
    with np.errstate(all="ignore"):
        boxes = layout.decoded_format.decode(values, anchors, size) / np.tile(size, 2)
        centers, extents = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        # On a grid, x and y are uniform, and independent of each other and of the extents.
        covariances = np.hstack([centers - 0.5, extents - extents.mean(0)]).T @ (centers - 0.5) / len(centers)
        return bool(np.allclose(covariances / _UNIFORM_VARIANCE, np.eye(4, 2), atol=0.4))
