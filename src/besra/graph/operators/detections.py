"""The operators after NMS, which compute the fields of `Detections` for the kept candidates only.

`transform` is three (x, y) pairs: the image's origin in the network input, the scale from input to frame, and
the frame's size. Each output has a dynamic axis, whose length is the last output.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from besra.errors import require
from besra.graph.operator import Array, Operator, TensorInfo
from besra.graph.operators.checks import require_float32, require_nchw
from besra.graph.operators.heads import Activation, apply_activation, flatten_anchors
from besra.graph.operators.nms import COUNT_TENSOR, INT32


def map_to_frame(points: Array, transform: Array, clip: bool) -> Array:
    origin, scale, size = transform.reshape(3, 2)
    mapped = (points.reshape(-1, 2) - origin) * scale
    return (mapped.clip(0, size) if clip else mapped).reshape(points.shape)


@dataclass(frozen=True)
class GatherDetections(Operator):
    """Gathers the candidates that `Nms` kept, maps their points to the frame, and looks up their classes."""

    clip: bool = True

    accepts_dynamic_axis = True
    output_count = 3

    def infer_shapes(
        self,
        points: TensorInfo,
        classes: TensorInfo,
        indices: TensorInfo,
        count: TensorInfo,
        transform: TensorInfo,
        class_id_table: TensorInfo,
    ) -> tuple[TensorInfo, ...]:
        class_ids = TensorInfo(indices.shape, class_id_table.dtype, dynamic_axis=0)
        return TensorInfo(points.shape, dynamic_axis=0), class_ids, COUNT_TENSOR

    def run_reference(
        self,
        points: Array,
        classes: Array,
        indices: Array,
        count: Array,
        transform: Array,
        class_id_table: Array,
    ) -> tuple[Array, ...]:
        kept = indices[: count.item()]
        return self.map_rows(points[kept], transform), class_id_table[classes[kept]], count

    def map_rows(self, points: Array, transform: Array) -> Array:
        return map_to_frame(points, transform, self.clip)


@dataclass(frozen=True)
class GatherRotatedDetections(GatherDetections):
    """For rows of (x, y, width, height, radians). The angle is kept, so the scale must be nearly uniform."""

    clip: bool = False

    def map_rows(self, points: Array, transform: Array) -> Array:
        centers, sizes, angles = np.split(points, [2, 4], axis=1)
        directions = np.hstack([np.cos(angles), np.sin(angles)])
        axes = np.stack([directions, directions[:, ::-1]], axis=1) * transform[2:4]
        lengths = sizes * np.sqrt((axes * axes).sum(2))
        return np.hstack([map_to_frame(centers, transform, self.clip), lengths, angles])


@dataclass(frozen=True)
class EncloseRotatedBoxes(Operator):
    """Outputs the corners of the axis-aligned box around each of the first `count` rotated boxes."""

    accepts_dynamic_axis = True
    output_count = 2

    def infer_shapes(self, boxes: TensorInfo, count: TensorInfo) -> tuple[TensorInfo, ...]:
        return TensorInfo((boxes.shape[0], 4), dynamic_axis=0), COUNT_TENSOR

    def run_reference(self, boxes: Array, count: Array) -> tuple[Array, ...]:
        return enclose_rotated_boxes(boxes[: count.item()]), count


def enclose_rotated_boxes(boxes: Any) -> Any:
    """Convert rows of (x, y, width, height, radians) to enclosing corners. The exporter traces this."""
    centers, sizes, angles = boxes[:, :2], boxes[:, 2:4], boxes[:, 4:]
    cos, sin = np.abs(np.cos(angles)), np.abs(np.sin(angles))
    extents = (sizes * cos + np.hstack([sizes[:, 1:], sizes[:, :1]]) * sin) / 2
    return np.hstack([centers - extents, centers + extents])


@dataclass(frozen=True)
class GatherAttributes(Operator):
    """Gathers `width` values for the anchor of each kept candidate, and outputs that anchor's index too.

    `levels` are the `HeadLevel.attributes`. On the CPU, the layers before them run only near those anchors.
    """

    width: int

    accepts_dynamic_axis = True
    output_count = 3

    def infer_shapes(
        self, anchor_indices: TensorInfo, indices: TensorInfo, count: TensorInfo, *levels: TensorInfo
    ) -> tuple[TensorInfo, ...]:
        require_float32(*levels)
        for level in levels:
            require_nchw(level.shape)
            is_valid = level.shape[0] == 1 and self.width > 0 and level.shape[1] % self.width == 0
            require(is_valid, f"a tensor of {list(level.shape)} does not have {self.width} values per anchor")
        values = TensorInfo((*indices.shape, self.width), dynamic_axis=0)
        return values, TensorInfo(indices.shape, INT32, dynamic_axis=0), COUNT_TENSOR

    def run_reference(
        self, anchor_indices: Array, indices: Array, count: Array, *levels: Array
    ) -> tuple[Array, ...]:
        kept = anchor_indices[indices[: count.item()]]
        return np.vstack([flatten_anchors(x, self.width) for x in levels])[kept], kept, count


@dataclass(frozen=True)
class KeypointCoder:
    """A keypoint is its anchor's center + step * (scale * t + shift), for a prediction t of (x, y)."""

    count: int
    scale: float = 1.0
    shift: float = 0.0
    confidence: Activation | None = None
    """Set if a confidence follows each t."""
    clip: bool = False
    """Whether keypoints are clipped to the frame."""

    @property
    def row_shape(self) -> tuple[int, int]:
        return self.count, 3 if self.confidence else 2

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    def decode(self, values: Array, anchors: Array) -> list[Array]:
        """Return [anchor, keypoint, 2] in input pixels, and any confidences. The exporter traces this."""
        t = values.reshape(-1, *self.row_shape)
        points = (t[:, :, :2] * self.scale + self.shift) * anchors[:, None, 2:4] + anchors[:, None, :2]
        if not self.confidence:
            return [points]
        return [points, apply_activation(self.confidence, t[:, :, 2:]).reshape(-1, self.count)]


@dataclass(frozen=True)
class DecodeKeypoints(Operator):
    """Decodes the outputs of `GatherAttributes` to keypoints in the frame, and any confidences."""

    coder: KeypointCoder

    accepts_dynamic_axis = True

    @property
    def output_count(self) -> int:
        return 3 if self.coder.confidence else 2

    def infer_shapes(self, values: TensorInfo, *_: TensorInfo) -> tuple[TensorInfo, ...]:
        shape = values.shape[0], self.coder.count
        shapes = [(*shape, 2), shape][: self.output_count - 1]
        return *(TensorInfo(x, dynamic_axis=0) for x in shapes), COUNT_TENSOR

    def run_reference(
        self, values: Array, anchor_indices: Array, count: Array, anchors: Array, transform: Array
    ) -> tuple[Array, ...]:
        rows = slice(count.item())
        points, *confidence = self.coder.decode(values[rows], anchors[anchor_indices[rows]])
        return map_to_frame(points, transform, self.coder.clip), *confidence, count
