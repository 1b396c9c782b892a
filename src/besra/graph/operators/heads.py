"""Box decoding for dense detection heads: from the head tensors to a list of candidate boxes.

For each anchor in each cell of a few feature maps, a head predicts class scores and box regression
values. An anchor is three (x, y) pairs: its center, the step that scales predicted offsets, and its size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators.checks import require_float32, require_nchw, require_shape
from besra.graph.operators.elementwise import Sigmoid
from besra.graph.operators.nms import COUNT_TENSOR, INT32
from besra.graph.operators.reductions import Softmax

ANCHOR_WIDTH = 6
CELLS_PER_TILE = 1024
"""A multi-label head keeps the top-k candidates of each tile of this many consecutive cells of a level."""

Activation: TypeAlias = Literal["none", "sigmoid", "softmax"]
Item = TypeVar("Item")
Mapped = TypeVar("Mapped")


class HeadLevel(NamedTuple, Generic[Item]):
    """The head tensors of one pyramid level. Channels are anchor-major: [anchor, value]."""

    boxes: Item
    classes: Item
    objectness: Item | None = None
    angles: Item | None = None
    attributes: Item | None = None
    """Keypoints or mask coefficients, which are read only after NMS."""

    @property
    def present(self) -> list[Item]:
        return [item for item in self if item is not None]

    def map_items(self, function: Callable[[Item], Mapped]) -> "HeadLevel[Mapped]":
        return HeadLevel._make(None if x is None else function(x) for x in self)


@dataclass(frozen=True)
class BoxCoder:
    """How a prediction t and an anchor decode to a box.

    kind            box center = center + step *    box size
    centers         t[:2]                           size * t[2:]
    offsets         t[:2] * variances[0]            size * exp(t[2:] * variances[1])
    darknet         sigmoid(t[:2]) - 1/2            size * exp(t[2:])
    yolov5          sigmoid(t[:2]) - 1/2            size * (2 * sigmoid(t[2:])) ** 2
    tanh_sigmoid    tanh(t[:2])                     input_size * sigmoid(t[2:])

    With "corners", the corners are center + t * step. With "distances", each edge is t steps from the
    center. With several `bins`, t is their expectation under a softmax (distribution focal loss).
    A rotated box is (x, y, width, height, radians clockwise). Its distances are along its own axes.
    """

    kind: Literal["corners", "centers", "offsets", "darknet", "yolov5", "tanh_sigmoid", "distances"]
    variances: tuple[float, float] = (1.0, 1.0)
    bins: tuple[float, ...] = (1.0,)
    box_sets: int = 1
    """1 for class-agnostic regression, or else the number of classes, each with a separate t."""
    clip_size: tuple[int, int] | None = None
    """The maximum x and y to which boxes are clipped, if any."""
    angle: Literal["radians", "sigmoid"] | None = None
    """Set for rotated boxes. The angle is the prediction a, or else (sigmoid(a) - 1/4) * pi."""

    @property
    def width(self) -> int:
        return 4 * len(self.bins) * self.box_sets

    def decode(self, t: Array, anchors: Array, input_size: tuple[int, int]) -> Array:
        """Decode one set of regression values per anchor to unclipped corners, [anchor, 4]."""
        center, step, size = anchors[:, :2], anchors[:, 2:4], anchors[:, 4:]
        if len(self.bins) > 1:
            t = apply_activation("softmax", t.reshape(-1, 4, len(self.bins))) @ np.array(self.bins, FLOAT)
        shift, size_values = t[:, :2], t[:, 2:]
        match self.kind:
            case "corners":
                return np.hstack([center + shift * step, center + size_values * step])
            case "distances":
                return np.hstack([center - shift * step, center + size_values * step])
            case "centers":
                box_size = size_values * size
            case "offsets":
                shift = shift * self.variances[0]
                box_size = np.exp(size_values * self.variances[1]) * size
            case "darknet":
                shift = apply_activation("sigmoid", shift) - 0.5
                box_size = np.exp(size_values) * size
            case "yolov5":
                shift = apply_activation("sigmoid", shift) - 0.5
                box_size = (apply_activation("sigmoid", size_values) * 2) ** 2 * size
            case "tanh_sigmoid":
                shift = np.tanh(shift)
                box_size = apply_activation("sigmoid", size_values) * np.array(input_size, FLOAT)
        box_center = center + shift * step
        return np.hstack([box_center - box_size / 2, box_center + box_size / 2])

    def rotate(self, corners: Array, angles: Array, anchors: Array) -> Array:
        """Return the rotated boxes, [anchor, 5], for the result of `decode` and `angles` of [anchor, 1]."""
        if self.angle == "sigmoid":
            angles = (apply_activation("sigmoid", angles) - 0.25) * math.pi
        center, size = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
        if self.kind == "distances":
            shift, cos, sin = center - anchors[:, :2], np.cos(angles), np.sin(angles)
            x, y = shift[:, :1], shift[:, 1:]
            center = np.hstack([x * cos - y * sin, x * sin + y * cos]) + anchors[:, :2]
        return np.hstack([center, size, angles])


@dataclass(frozen=True)
class ScoreTransform:
    """score = objectness ** exponents[0] * class score ** exponents[1], after their activations."""

    classes: Activation = "none"
    objectness: Activation | None = None
    exponents: tuple[float, float] = (1.0, 1.0)
    has_background: bool = False
    """Whether class 0 is the background. The other classes are then numbered from 0."""
    is_multi_label: bool = False
    """Whether each class of an anchor is a candidate, and not only its top class."""


def apply_activation(activation: Activation, x: Array) -> Array:
    """Apply `activation`; a softmax normalizes the last axis."""
    op = Sigmoid() if activation == "sigmoid" else Softmax()
    return x if activation == "none" else op.run_reference(x)


def flatten_anchors(tensor: Array, width: int) -> Array:
    """Rearrange [1, anchors * width, rows, columns] to [rows * columns * anchors, width]."""
    return tensor.transpose(0, 2, 3, 1).reshape(-1, width)


@dataclass(frozen=True)
class DecodeBoxes(Operator):
    """Decodes, in anchor order, the candidates whose class is in `class_mask` and scores above `threshold`.

    A candidate is an anchor with its top class or, in a multi-label head, with any class. To bound the
    output of the latter, a tile keeps only as many of its highest scores as a full tile has anchors. So the
    output always includes the image's top `CELLS_PER_TILE` candidates.

    `heads` are the tensors of each `HeadLevel` in order, without its attributes. The outputs are boxes,
    scores, class indices, anchor indices and the count. A GPU does not compact them: it sets the scores of
    unused rows to NaN, which `Nms` ignores.
    """

    coder: BoxCoder
    score_transform: ScoreTransform
    input_size: tuple[int, int]

    output_count = 5

    def group_levels(self, heads: Sequence[Item]) -> list[HeadLevel[Item]]:
        names = [name for name, width in self._get_widths(1)._asdict().items() if width]
        is_complete = heads and len(heads) % len(names) == 0
        require(is_complete, f"expected a multiple of {len(names)} head tensors, got {len(heads)}")
        groups = zip(*[iter(heads)] * len(names), strict=True)
        return [HeadLevel(**dict(zip(names, tensors, strict=True))) for tensors in groups]

    def _get_widths(self, class_count: int) -> HeadLevel[int]:
        """Return the number of channels per anchor in each head tensor."""
        scores = class_count + self.score_transform.has_background
        objectness = 1 if self.score_transform.objectness else None
        return HeadLevel(self.coder.width, scores, objectness, 1 if self.coder.angle else None)

    def count_classes_and_anchors(self, heads: Sequence[TensorInfo]) -> tuple[int, int]:
        """Return the number of classes, excluding the background, and the total number of anchors."""
        require(self.coder.width > 0, "the box coder has no regression values; check its bins and box_sets")
        for tensor in heads:
            require_nchw(tensor.shape)
        levels, anchor_count = self.group_levels(heads), 0
        score_count = heads[1].shape[1] * self.coder.width // heads[0].shape[1]
        class_count = score_count - self.score_transform.has_background
        is_consistent = class_count > 0 and self.coder.box_sets in (1, class_count)
        require(is_consistent, f"box tensor {heads[0].shape} does not match score tensor {heads[1].shape}")
        for level in levels:
            count = level.boxes.shape[1] // self.coder.width
            rows, columns = level.boxes.shape[2:]
            for tensor, width in zip(level.present, self._get_widths(class_count).present, strict=True):
                require_shape(tensor, (1, count * width, rows, columns), "a head tensor")
            anchor_count += count * rows * columns
        return class_count, anchor_count

    def get_capacity(self, box_shape: tuple[int, ...], class_count: int) -> int:
        """Return the maximum number of candidates in the level whose box tensor has `box_shape`."""
        anchors_per_cell, cell_count = self._measure_level(box_shape)
        if not self.score_transform.is_multi_label:
            return anchors_per_cell * cell_count
        full_tile_count, remainder = divmod(cell_count, CELLS_PER_TILE)
        last_tile_capacity = min(remainder * class_count, CELLS_PER_TILE)
        return anchors_per_cell * (full_tile_count * CELLS_PER_TILE + last_tile_capacity)

    def _measure_level(self, box_shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the number of anchors per cell, and of cells."""
        return box_shape[1] // self.coder.width, box_shape[2] * box_shape[3]

    def infer_shapes(
        self, threshold: TensorInfo, class_mask: TensorInfo, anchors: TensorInfo, *heads: TensorInfo
    ) -> tuple[TensorInfo, ...]:
        require_float32(threshold, anchors, *heads)
        class_count, anchor_count = self.count_classes_and_anchors(heads)
        is_mask_valid = class_mask.dtype == np.uint8 and class_mask.size == class_count
        require(is_mask_valid, f"class_mask must be {class_count} uint8 flags")
        require_shape(anchors, (anchor_count, ANCHOR_WIDTH), "anchors")
        is_supported = self.coder.box_sets == 1 or not self.score_transform.is_multi_label
        require(is_supported, f"a multi-label head must have box_sets 1, not {self.coder.box_sets}")
        capacity = sum(self.get_capacity(x.boxes.shape, class_count) for x in self.group_levels(heads))
        scores, indices = TensorInfo((capacity,)), TensorInfo((capacity,), INT32)
        return TensorInfo((capacity, 5 if self.coder.angle else 4)), scores, indices, indices, COUNT_TENSOR

    def compute_scores(self, class_count: int, heads: Sequence[Array]) -> Array:
        """Return the score of each class, as [anchors, classes]. The exporter traces this."""
        transform, (_, logits, objectness, *_) = self.score_transform, self._stack_levels(class_count, heads)
        probabilities = apply_activation(transform.classes, logits)[:, int(transform.has_background) :]
        return self._combine_scores(probabilities, objectness)

    def decode_all(self, class_count: int, anchors: Array, heads: Sequence[Array]) -> list[Array]:
        """Return every anchor's box, top score and top class. The exporter traces this."""
        coder, transform = self.coder, self.score_transform
        first_class = int(transform.has_background)
        t, logits, objectness, angles, _ = self._stack_levels(class_count, heads)
        best = logits[:, first_class:].argmax(1)
        probabilities = apply_activation(transform.classes, logits)[:, first_class:].max(1, keepdims=True)
        scores = self._combine_scores(probabilities, objectness).reshape(-1)
        if coder.box_sets > 1:
            set_indices = best + np.arange(len(anchors)) * coder.box_sets
            t = np.take(t.reshape(len(anchors) * coder.box_sets, -1), set_indices, 0)
        boxes = coder.decode(t, anchors, self.input_size)
        if coder.clip_size:
            boxes = np.minimum(np.maximum(boxes, 0), np.array(coder.clip_size * 2, FLOAT))
        return [coder.rotate(boxes, angles, anchors) if coder.angle else boxes, scores, best]

    def _stack_levels(self, class_count: int, heads: Sequence[Array]) -> list[Array]:
        """Return each field of `HeadLevel` as [anchors, values]. An absent one is empty."""
        fields = zip(zip(*self.group_levels(heads), strict=True), self._get_widths(class_count), strict=True)
        return [
            np.vstack([flatten_anchors(x, n) for x in field]) if n else np.empty(0) for field, n in fields
        ]

    def _combine_scores(self, probabilities: Array, objectness: Array) -> Array:
        transform = self.score_transform
        scores = probabilities ** transform.exponents[1]
        if not transform.objectness:
            return scores
        return scores * apply_activation(transform.objectness, objectness) ** transform.exponents[0]

    def run_reference(
        self, threshold: Array, class_mask: Array, anchors: Array, *heads: Array
    ) -> tuple[Array, ...]:
        boxes, scores, classes = self.decode_all(class_mask.size, anchors, heads)
        if self.score_transform.is_multi_label:
            all_scores = self.compute_scores(class_mask.size, heads)
            is_candidate = (all_scores > threshold) & (class_mask != 0)
            rows, classes = np.nonzero(is_candidate & self._mark_top_scores(all_scores, is_candidate, heads))
            scores = all_scores[rows, classes]
        else:
            rows = np.flatnonzero((scores > threshold) & (class_mask[classes] != 0))
            scores, classes = scores[rows], classes[rows]
        capacity = sum(self.get_capacity(x.boxes.shape, class_mask.size) for x in self.group_levels(heads))
        columns = [boxes[rows], scores, classes.astype(INT32), rows.astype(INT32)]
        return *(np.resize(x, (capacity, *x.shape[1:])) for x in columns), np.array([len(rows)], INT32)

    def _mark_top_scores(self, scores: Array, is_candidate: Array, heads: Sequence[Array]) -> Array:
        """Return which of `scores` are within their tile's capacity. Ties go to the lower index."""
        keys, masks, start = np.where(is_candidate, -scores, np.inf), [], 0
        for level in self.group_levels(heads):
            anchors_per_cell, cell_count = self._measure_level(level.boxes.shape)
            stop, capacity = start + anchors_per_cell * cell_count, anchors_per_cell * CELLS_PER_TILE
            for first in range(start, stop, capacity):
                order = np.argsort(keys[first : min(first + capacity, stop)], axis=None, kind="stable")
                masks.append(np.argsort(order) < capacity)
            start = stop
        return np.concatenate(masks).reshape(scores.shape)
