"""The layouts in which exporters concatenate, activate and decode a dense head's feature maps.

A head's `find_layouts` returns its layouts that are compatible with a graph's output shapes.
"""

from collections.abc import Sequence
from itertools import permutations, product
from typing import Literal, NamedTuple

import numpy as np

from besra.detect.recipe import Size
from besra.graph import FLOAT, Graph, Pin
from besra.graph import operators as ops
from besra.graph.operators.detections import KeypointCoder
from besra.graph.operators.heads import BoxCoder, HeadLevel, ScoreTransform


class OutputLayout(NamedTuple):
    levels: list[HeadLevel[Pin]]
    """Slices of the outputs, as tensors of [1, values, anchors, 1]."""
    decoded_format: BoxCoder | None = None
    """Set if the graph decodes the boxes."""
    unit: Size = (1, 1)
    """The unit of decoded boxes, in pixels."""
    is_activated: bool = True
    must_trace: bool = False
    """Whether the layout is too unusual to assume without verification, even if the head is named."""
    score_transform: ScoreTransform | None = None
    """Set if it differs from the head's."""
    angle: Literal["radians", "sigmoid"] | None = None
    """The `BoxCoder.angle` of the feature maps, if the levels have angles. The graph outputs radians."""
    keypoint_coder: KeypointCoder | None = None
    """The coder of a pose model's feature maps."""
    decoded_keypoints: KeypointCoder | None = None
    """The format in which the graph outputs a pose, in units of `unit`."""
    prototypes: Pin | None = None

    @property
    def task(self) -> str:
        tasks = {"segment": self.prototypes, "pose": self.keypoint_coder, "obb": self.angle}
        return next((task for task, value in tasks.items() if value), "detect")

    @property
    def is_regular(self) -> bool:
        """Whether a level's tensors agree in anchor count, and all levels in their values per anchor."""
        anchor_counts = [{x.shape[2] for x in level.present} for level in self.levels]
        widths = {tuple(x.shape[1] for x in level.present) for level in self.levels}
        is_nonempty = all(x.tensor.size for level in self.levels for x in level.present)
        return is_nonempty and len(widths) == 1 and all(len(counts) == 1 for counts in anchor_counts)


def split_columns(graph: Graph, x: Pin, axis: int, *boundaries: int) -> list[Pin]:
    """Split each anchor's values, which are along `axis`, into tensors of [1, values, anchors, 1]."""
    width, add = x.shape[axis], graph.make_adder(x.layer.name)
    source = x  # an integer output has the scale and zero point of the last quantization before it
    while isinstance(source.op, ops.Identity | ops.Movement):
        source = source.layer.inputs[0]
    if isinstance(source.op, ops.QuantizeLinear):
        x = add(ops.DequantizeLinear(axis=source.op.axis), x, *source.layer.inputs[1:])
    if x.tensor.dtype != FLOAT:
        x = add(ops.Cast(FLOAT), x)
    if axis != 1:
        x = add(ops.Transpose((0, 2, 1)), add(ops.Reshape(), x, np.array([1, -1, width])))
    x = add(ops.Reshape(), x, np.array([1, width, -1, 1]))
    return add(ops.Split(1, len(boundaries) + 1), x, np.diff([0, *boundaries, width])).layer.outputs


def pair_boxes_and_scores(graph: Graph, tensors: Sequence[Pin]) -> list[OutputLayout]:
    """Two tensors in either order, each with its anchors along either axis."""
    if [len(x.shape) for x in tensors] != [3, 3]:
        return []
    levels = [
        HeadLevel(*split_columns(graph, boxes, box_axis), *split_columns(graph, scores, score_axis))
        for (boxes, scores), box_axis, score_axis in product(permutations(tensors), (1, 2), (1, 2))
        if boxes.shape[box_axis] == 4 and boxes.shape[3 - box_axis] == scores.shape[3 - score_axis]
    ]
    return [OutputLayout([level], must_trace=True) for level in levels]


def find_single_output(graph: Graph, rank: int, axis: int, min_length: int) -> list[Pin]:
    """Return the graph's outputs if there is only one and its shape fits, or else an empty list."""
    outputs = list(graph.outputs.values())
    return [x for x in outputs if len(outputs) == 1 and len(x.shape) == rank and x.shape[axis] >= min_length]
