"""The head of a graph that ends in `DetectionOutput`, which holds all decoding parameters."""

from dataclasses import replace
from typing import Any

import numpy as np

from besra.detect.heads.anchors import create_identity_anchors
from besra.detect.heads.output_layouts import split_columns
from besra.detect.heads.protocol import Head, HeadMatch, Predictions, has_static_outputs
from besra.detect.heads.tracing import DecodeSubgraph
from besra.detect.recipe import Recipe, Size
from besra.errors import require
from besra.formats.tf_operators.ssd import BestClassOutput
from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.heads import BoxCoder, HeadLevel, ScoreTransform


class SsdHead(Head):
    name = "ssd"
    is_self_describing = True

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        layer = find_detection_output(graph)
        if not (layer and isinstance(op := layer.op, ops.DetectionOutput) and has_static_outputs(graph)):
            return None
        class_ids = [class_id for class_id in range(op.num_classes) if class_id != op.background_label_id]
        predictions = _trace_logits(graph, _read_inputs(graph, layer, op, class_ids, size), size)
        recipe = Recipe(iou=min(1, op.nms_threshold), agnostic=isinstance(op, BestClassOutput) or None)
        return HeadMatch(self, predictions, class_ids=class_ids, iou_convention=op.convention, recipe=recipe)


def find_detection_output(graph: Graph) -> Layer | None:
    """Return the graph's `DetectionOutput` layer, if it has exactly one."""
    layers = [layer for layer in graph.get_required_layers() if isinstance(layer.op, ops.DetectionOutput)]
    return layers.pop() if len(layers) == 1 else None


def _trace_logits(graph: Graph, activated: Predictions, size: Size) -> Predictions:
    """Return equivalent predictions that read the feature maps, or `activated` if there are none."""
    subgraph = DecodeSubgraph(graph, activated.levels)
    if tensors := subgraph.head_tensors:
        anchors = activated.anchors[tensors.anchor_order]
        for activation in ("softmax", "sigmoid"):
            transform = replace(activated.score_transform, classes=activation)
            traced = Predictions(tensors.add_slices(graph), activated.box_coder, transform, anchors)
            if subgraph.is_equivalent(activated, traced, tensors.anchor_order, size):
                return traced
    return activated


def _read_inputs(
    graph: Graph, layer: Layer, op: ops.DetectionOutput, class_ids: list[int], size: Size
) -> Predictions:
    add, (loc, conf, priors) = graph.make_adder(layer.name), layer.inputs[:3]
    require(priors.value is not None, f"{layer}: the priors depend on the image; use besra.load to run it")
    prior_table = np.reshape(np.asarray(priors.value), (priors.shape[1], -1, 4))
    corners = prior_table[0]
    variances = np.ones_like(corners) if op.variance_encoded_in_target else prior_table[1]
    unit = np.tile(size if op.normalized_bbox else (1, 1), 3)
    has_background = len(class_ids) < op.num_classes
    loc_sets = np.array([0] if op.share_location else class_ids)

    def gather_columns(x: Pin, columns: Any) -> Pin:
        rows = add(ops.Reshape(), x, np.array([1, len(corners), -1]))
        return add(ops.Gather(axis=1), *split_columns(graph, rows, 2), np.ravel(columns))

    def to_feature_map(rows: Array) -> Array:
        return np.tile(rows, len(loc_sets)).T[None, :, :, None]

    coordinate_order = [1, 0, 3, 2] if op.loc_pred_transposed else [0, 1, 2, 3]
    boxes = gather_columns(loc, 4 * loc_sets[:, None] + coordinate_order)
    scores = gather_columns(conf, [op.background_label_id, *class_ids] if has_background else class_ids)
    xy_variance, size_variance = variances[0, [0, 2]].tolist()
    if not op.is_center_size or (variances != np.repeat([xy_variance, size_variance], 2)).any():
        boxes = add(ops.Mul(), boxes, to_feature_map(variances))
        xy_variance = size_variance = 1
    if op.is_center_size:
        extent = corners[:, 2:] - corners[:, :2] + op.size_offset
        anchors = np.hstack([corners[:, :2] + extent / 2, extent, extent])
    else:
        boxes = add(ops.Add(), boxes, to_feature_map(corners))
        anchors = create_identity_anchors(len(corners))
    limit = (size[0] - op.size_offset, size[1] - op.size_offset) if op.clip else None
    kind: Any = "offsets" if op.is_center_size else "corners"
    box_coder = BoxCoder(kind, (xy_variance, size_variance), box_sets=len(loc_sets), clip_size=limit)
    transform = ScoreTransform(has_background=has_background)
    return Predictions([HeadLevel(boxes, scores)], box_coder, transform, (anchors * unit).astype(FLOAT))
