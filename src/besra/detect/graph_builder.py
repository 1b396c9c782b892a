"""Build the graph from a frame to detections: preprocessing, the model, thresholding, NMS and rescaling.

Thresholds, the class selection and the frame's geometry are graph inputs, so changing them needs no new plan.
"""

from collections.abc import Sequence

import numpy as np

from besra.detect.class_filter import list_table_ids
from besra.detect.graph_outputs import Candidates, GraphOutputs, add_input
from besra.detect.heads.final_boxes import add_model_outputs
from besra.detect.heads.protocol import BoxList, CallerLimits, Predictions
from besra.detect.identification.model_info import identify_model
from besra.detect.label_files import NamesFile
from besra.detect.recipe import Recipe
from besra.errors import require
from besra.graph import Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.image import ImageInput
from besra.graph.operators.nms import INT32, Nms
from besra.graph.operators.selection import TakeValidPrefix
from besra.graph.reference.iou import BoxConvention, DistanceIou
from besra.graph.reference.nms import NmsMethod, choose_oriented_algorithm
from besra.graph.sampling import SamplingTables


class DetectorGraphBuilder:
    def __init__(self, graph: Graph, overrides: Recipe, names_files: Sequence[NamesFile] = ()) -> None:
        info = identify_model(graph, overrides, names_files)
        self.input_spec, self.head_match, self.recipe, self.origins, self.class_ids = info

    def build_graph(self, method: NmsMethod, agnostic: bool, top_k: int | None = None) -> Graph:
        """Return a graph that outputs the arrays of `Detections`.

        With `top_k`, no box suppresses another, so a box list needs only that many top scores, and no NMS.
        If a function decodes the model, return its outputs; `build_postprocess_graph` continues from there.
        """
        graph = Graph(self.input_spec.graph.source)
        image = self._add_preprocessing(graph)
        convention = self.recipe.get_distance_iou() or self.head_match.iou_convention
        limits = CallerLimits(
            add_input(graph, "confidence", 1), add_input(graph, "box_limit", 1, dtype=np.int64)
        )
        if predictions := self.add_predictions(graph, image):
            candidates = self._add_decoder(graph, predictions, limits.confidence)
            outputs = GraphOutputs(
                graph, candidates, _add_nms(graph, candidates, method, convention, agnostic)
            )
            outputs.add_attributes(predictions, self.recipe.size)
        elif box_list := self.add_box_list(graph, image, limits):
            candidates = self._add_filter(graph, box_list, limits.confidence)
            if top_k:
                kept = _add_top_k(graph, candidates, top_k, limits.box_limit)
            else:
                kept = _add_nms(graph, candidates, method, convention, agnostic)
            GraphOutputs(graph, candidates, kept).add_columns(box_list, self.recipe.size)
        else:
            for name, pin in self.add_model_outputs(graph, image, limits).items():
                graph.output(name, pin)
        return graph

    def add_predictions(self, graph: Graph, image: Pin) -> Predictions | None:
        """Add the model to `graph` up to its predictions. Return None if it has none."""
        return self.head_match.add_predictions(graph, image, self.input_spec)

    def add_box_list(self, graph: Graph, image: Pin, limits: CallerLimits) -> BoxList | None:
        """Add the model to `graph` up to its box list. Return None if it has none."""
        return self.head_match.add_box_list(graph, image, self.input_spec, limits)

    def add_model_outputs(self, graph: Graph, image: Pin, limits: CallerLimits) -> dict[str, Pin]:
        return add_model_outputs(graph, image, self.input_spec, limits)

    def _add_preprocessing(self, graph: Graph) -> Pin:
        recipe = self.recipe
        width, height = recipe.size
        scale, mean = (np.broadcast_to(x, self.input_spec.channel_count) for x in (recipe.scale, recipe.mean))
        normalization = tuple(scale.tolist()), tuple((-mean * scale).tolist())
        rows, columns, pixel = SamplingTables._fields
        return graph.add(
            ImageInput(*normalization, recipe.fill or 0, letterbox=recipe.fit != "stretch"),
            add_input(graph, "frame", 1, dtype=np.uint8),
            add_input(graph, rows, 4, height, dtype=np.int64),
            add_input(graph, columns, 3, width, dtype=np.int32),
            add_input(graph, pixel, 6, dtype=np.int64),
            name="image",
        )

    def _add_decoder(self, graph: Graph, predictions: Predictions, confidence: Pin) -> Candidates:
        class_mask = add_input(graph, "class_mask", len(self.class_ids), dtype=np.uint8)
        decoder = predictions.create_decoder(self.recipe.size)
        layer = graph.add(
            decoder, confidence, class_mask, predictions.anchors, *predictions.box_tensors
        ).layer
        boxes, scores, class_indices, anchor_indices, count = layer.outputs
        class_ids, is_rotated = np.array(self.class_ids, np.int64), bool(predictions.box_coder.angle)
        return Candidates(boxes, scores, class_indices, count, class_ids, anchor_indices, is_rotated)

    def _add_filter(self, graph: Graph, box_list: BoxList, confidence: Pin) -> Candidates:
        """Replace the scores of boxes below the threshold, or of an unselected class, with NaN."""
        add, (boxes, scores, raw_ids) = graph.make_adder("threshold"), box_list[:3]
        class_ids = list_table_ids(self.class_ids)
        is_above = add(ops.Greater(), scores, confidence)
        if raw_ids.value is None:  # an unused row may hold any id
            raw_ids = add(ops.Where(), is_above, raw_ids, np.zeros((), raw_ids.tensor.dtype))
        # This lookup checks the ids, which later kernels use as indices.
        indices = add(ops.Cast(INT32), raw_ids)
        class_indices = graph.add(ops.Gather(), class_ids.astype(INT32), indices, name="class id")
        if self.head_match.fixed_limits:
            rows = add(ops.Squeeze(), add(ops.NonZero(), is_above), np.array([0]))
            graph.output("passing_ids", add(ops.Gather(), class_indices, rows))
        factors = add_input(graph, "class_factors", len(class_ids))
        selected = add(ops.Mul(), scores, add(ops.Gather(), factors, class_indices))
        scores = add(ops.Where(), is_above, selected, np.float32(np.nan))
        count = graph.add_constant(np.array(scores.shape, np.int32))
        return Candidates(boxes, scores, class_indices, count, class_ids)


def build_postprocess_graph(
    capacity: int, method: NmsMethod, convention: BoxConvention, agnostic: bool
) -> Graph:
    """Return a graph from up to `capacity` boxes of a head function to the kept boxes and their `indices`."""
    graph = Graph()
    scores, confidence = add_input(graph, "scores", capacity), add_input(graph, "confidence", 1)
    candidates = Candidates(
        add_input(graph, "boxes", capacity, 4),
        graph.add(ops.Where(), graph.add(ops.Greater(), scores, confidence), scores, np.float32(np.nan)),
        add_input(graph, "class_indices", capacity, dtype=np.int32),
        add_input(graph, "box_count", 1, dtype=np.int32),
        add_input(graph, "class_ids", capacity, dtype=np.int64),
    )
    selection = _add_nms(graph, candidates, method, convention, agnostic)
    GraphOutputs(graph, candidates, selection)
    graph.output("indices", selection.outputs[0])
    return graph


def _add_nms(
    graph: Graph, candidates: Candidates, method: NmsMethod, convention: BoxConvention, agnostic: bool
) -> Layer:
    parameters = add_input(graph, "nms_parameters", 4, dtype=np.float64)
    boxes, groups = candidates.boxes, None if agnostic else candidates.class_indices
    nms = Nms(method, convention)
    if candidates.is_rotated:
        message = "nms_metric='diou' needs axis-aligned boxes, but the model's are oriented; remove it"
        require(not isinstance(convention, DistanceIou), message)
        nms = Nms(choose_oriented_algorithm(method), box_type="gaussian")
    elif isinstance(convention, DistanceIou):
        boxes = graph.add(ops.Mul(), boxes, add_input(graph, "diou_scale", 4), name="nms_boxes")
    return graph.add(
        nms, boxes, candidates.scores, candidates.row_count, parameters, groups, name="nms"
    ).layer


def _add_top_k(graph: Graph, candidates: Candidates, top_k: int, box_limit: Pin) -> Layer:
    add, scores = graph.make_adder("top_k"), candidates.scores
    top = add(ops.TopK(), scores, np.array([min(top_k, *scores.shape)])).layer.outputs
    return add(TakeValidPrefix(), *top, box_limit).layer
