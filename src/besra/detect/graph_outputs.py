"""The end of a detector's graph: from the candidates that NMS keeps to the arrays of `Detections`."""

from typing import Any, NamedTuple

import numpy as np

from besra.detect.heads.protocol import BoxList, Predictions
from besra.detect.recipe import Size
from besra.graph import FLOAT, Array, Graph, Layer, Pin, TensorInfo
from besra.graph import operators as ops
from besra.graph.operators.detections import (
    DecodeKeypoints,
    EncloseRotatedBoxes,
    GatherAttributes,
    GatherDetections,
    GatherRotatedDetections,
)
from besra.graph.operators.masks import DecodeMasks
from besra.graph.operators.nms import INT32


class Candidates(NamedTuple):
    """The first `row_count` rows hold the boxes above the threshold. Any other box there scores NaN."""

    boxes: Pin
    scores: Pin
    class_indices: Pin
    row_count: Pin
    class_ids: Pin | Array
    """The class id for each class index."""
    anchor_indices: Pin | None = None
    is_rotated: bool = False


class GraphOutputs:
    """Declares the boxes, scores and class ids that `selection` keeps. Its methods add the other fields."""

    def __init__(self, graph: Graph, candidates: Candidates, selection: Layer) -> None:
        self._graph, self._candidates = graph, candidates
        self._kept, scores, self._count = selection.outputs
        self._transform = add_input(graph, "inverse_transform", 6)
        gather = GatherRotatedDetections() if candidates.is_rotated else GatherDetections()
        boxes, class_id, _ = self._gather_points(gather, candidates.boxes)
        self._xyxy = graph.add(EncloseRotatedBoxes(), boxes, self._count) if candidates.is_rotated else boxes
        graph.output("xyxy", self._xyxy)
        graph.output("confidence", scores)
        graph.output("class_id", class_id)
        if candidates.is_rotated:
            graph.output("xywhr", boxes)

    def add_attributes(self, predictions: Predictions, input_size: Size) -> None:
        """Add a dense head's keypoints or masks, if it has any."""
        if not predictions.attributes:
            return
        assert self._candidates.anchor_indices
        values, anchor_indices, count = self._gather_attributes(
            self._candidates.anchor_indices, predictions.attribute_width, predictions.attributes
        )
        if predictions.prototypes:
            self._add_masks(values, predictions.prototypes, input_size)
        elif coder := predictions.keypoint_coder:
            operands = values, anchor_indices, count, predictions.anchors, self._transform
            *outputs, _ = self._graph.add(DecodeKeypoints(coder), *operands, name="keypoints").layer.outputs
            for name, pin in zip(("keypoints", "keypoint_confidence"), outputs, strict=False):
                self._graph.output(name, pin)

    def add_columns(self, box_list: BoxList, input_size: Size) -> None:
        """Add a box list's keypoints and masks, if it has any."""
        if box_list.keypoints:
            keypoints, *_ = self._gather_points(GatherDetections(clip=False), box_list.keypoints)
            self._graph.output("keypoints", keypoints)
        if box_list.coefficients and box_list.prototypes:
            add, (row_count, width) = self._graph.make_adder("coefficients"), box_list.coefficients.shape
            columns = add(ops.Transpose((1, 0)), box_list.coefficients)
            level = add(ops.Reshape(), columns, np.array([1, width, row_count, 1]))
            rows = np.arange(row_count, dtype=INT32).repeat(box_list.scores.shape[0] // row_count)
            values, *_ = self._gather_attributes(rows, width, [level])
            self._add_masks(values, box_list.prototypes, input_size)

    def _gather_points(self, op: GatherDetections, points: Pin) -> list[Pin]:
        operands = self._candidates.class_indices, self._kept, self._count, self._transform
        return self._graph.add(op, points, *operands, self._candidates.class_ids).layer.outputs

    def _gather_attributes(self, anchor_indices: Pin | Array, width: int, levels: list[Pin]) -> list[Pin]:
        operands = anchor_indices, self._kept, self._count, *levels
        return self._graph.add(GatherAttributes(width), *operands, name="attributes").layer.outputs

    def _add_masks(self, coefficients: Pin, prototypes: Pin, input_size: Size) -> None:
        first_tile = add_input(self._graph, "first_mask_tile", 1, dtype=np.int64)
        operands = self._xyxy, coefficients, self._count, prototypes, self._transform, first_tile
        self._graph.output("mask_tiles", self._graph.add(DecodeMasks(input_size), *operands, name="masks"))


def add_input(graph: Graph, name: str, *shape: int, dtype: Any = FLOAT) -> Pin:
    return graph.add_static_input(name, TensorInfo(shape, np.dtype(dtype)))
