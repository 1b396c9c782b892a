"""The operators of two-stage detectors: region proposal and region-of-interest (RoI) pooling.

A region is a row of (image, x1, y1, x2, y2) in pixels, which includes its last row and column.

>>> image, region = np.arange(16, dtype=FLOAT).reshape(1, 1, 4, 4), np.float32([[0, 0, 0, 3, 1]])
>>> MaxRoiPool((1, 2)).run_reference(image, region).tolist()
[[[[5.0, 7.0]]]]
"""

import math
from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph import operators as ops
from besra.graph.graph import Adder, Pin, check_constant_size
from besra.graph.operator import FLOAT, Array, Composite, Operator, TensorInfo
from besra.graph.operators.checks import normalize_axis, require_float32, require_nchw, validate_shape


@dataclass(frozen=True, kw_only=True)
class Proposal(Composite):
    """Faster R-CNN's region proposal: decodes offsets against anchors, clips the boxes, and runs NMS.

    For A anchors, `scores` has A background channels and then A object channels, and `offsets` has 4A.
    `info` is each image's (height, width, scale). The results are regions and their scores, with
    `post_nms_topn` rows for each image. Unused rows are zero, and come last.
    """

    feat_stride: int = 16
    base_size: int = 16
    ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    scales: tuple[float, ...] = (8.0, 16.0, 32.0)
    min_size: float = 0.0
    """The minimum width and height of a region, in pixels of the unscaled image."""
    pre_nms_topn: int = 6000
    post_nms_topn: int = 300
    nms_thresh: float = 0.7

    output_count = 2

    def expand(self, add: Adder, scores: Pin, offsets: Pin, info: Pin) -> tuple[Pin, Pin]:
        self._check_inputs(scores, offsets, info)
        batch, channels, height, width = scores.shape

        def flatten_anchors(x: Pin, length: int) -> Pin:
            return add(ops.Reshape(), add(ops.Transpose((0, 2, 3, 1)), x), np.array([batch, -1, length]))

        def gather_columns(x: Pin, *indices: int) -> Pin:
            return add(ops.Gather(-1), x, np.array(indices))

        info = add(ops.Reshape(), info, np.array([batch, 1, -1]))
        max_xy = add(ops.Sub(), gather_columns(info, 1, 0), np.float32(1))
        shifts, log_scales = add(ops.Split(2, 2), flatten_anchors(offsets, 4)).layer.outputs
        corners = self._decode_corners(add, shifts, log_scales, height, width)
        low, high = (add(ops.Relu(), add(ops.Min(), corner, max_xy)) for corner in corners)
        objectness = flatten_anchors(add(ops.Gather(1), scores, np.arange(channels // 2, channels)), 1)
        if self.min_size:
            min_size = add(ops.Mul(), gather_columns(info, 2), np.float32(self.min_size))
            min_extent = add(ops.Sub(), min_size, np.float32(1))
            extents = add(ops.Split(2, 2), add(ops.Sub(), high, low)).layer.outputs
            slack = add(ops.Sub(), add(ops.Min(), *extents), min_extent)
            # 1 where slack >= 0, and otherwise 0.
            mask = add(ops.Add(), add(ops.Floor(), add(ops.Clip(-1.0, 0.0), slack)), np.float32(1))
            objectness = add(ops.Mul(), objectness, mask)
        rows = self._add_nms(add, add(ops.Concat(2), low, high), objectness)
        return gather_columns(rows, 0, 3, 4, 5, 6), gather_columns(rows, 2)

    def _decode_corners(
        self, add: Adder, shifts: Pin, log_scales: Pin, height: int, width: int
    ) -> tuple[Pin, Pin]:
        shapes = []
        for ratio in self.ratios:
            base_width = math.floor(self.base_size / math.sqrt(ratio) + 0.5)
            base_height = math.floor(base_width * ratio + 0.5)
            shapes += [(scale * base_width, scale * base_height) for scale in self.scales]
        check_constant_size((height, width, len(shapes), 4), source_size=0)
        row, column, anchor = np.indices((height, width, len(shapes))).reshape(3, -1)
        origins = (np.column_stack([column, row]) * self.feat_stride + self.base_size / 2).astype(FLOAT)
        sizes = np.array(shapes, FLOAT)[anchor]
        centers = add(ops.Add(), add(ops.Mul(), shifts, sizes), origins)
        half_sizes = add(ops.Mul(), add(ops.Exp(), log_scales), sizes / 2)
        return add(ops.Sub(), centers, half_sizes), add(ops.Add(), centers, half_sizes)

    def _add_nms(self, add: Adder, boxes: Pin, scores: Pin) -> Pin:
        """Run NMS with `DetectionOutput`. The boxes are already decoded, so the priors are zero."""
        op = ops.DetectionOutput(
            num_classes=1,
            share_location=True,
            background_label_id=-1,
            code_type="CORNER",
            nms_threshold=self.nms_thresh,
            top_k=self.pre_nms_topn,
            keep_top_k=self.post_nms_topn,
            normalized_bbox=False,
            variance_encoded_in_target=True,
        )
        rows = add(op, boxes, scores, np.zeros((1, 1, 4 * boxes.shape[1]), FLOAT))
        return add(ops.Reshape(), rows, np.array([-1, 7]))

    def _check_inputs(self, scores: Pin, offsets: Pin, info: Pin) -> None:
        attributes = [self.feat_stride, self.base_size, self.post_nms_topn, *self.ratios, *self.scales]
        require(
            all(0 < x < math.inf for x in attributes),
            "feat_stride, base_size, post_nms_topn, ratios and scales must be positive",
        )
        require_nchw(scores.shape)
        batch, _, *cells = scores.shape
        count = len(self.ratios) * len(self.scales)
        require(
            scores.shape[1] == 2 * count and offsets.shape == (batch, 4 * count, *cells),
            f"{count} anchors need scores of {2 * count} channels and offsets of {4 * count}, "
            f"not {list(scores.shape)} and {list(offsets.shape)}; check ratios and scales",
        )
        info_size, remainder = divmod(info.tensor.size, batch)
        require(
            not remainder and info_size >= (3 if self.min_size else 2),
            f"im_info must be (height, width, scale) for each of {batch} images, not {list(info.shape)}",
        )


@dataclass(frozen=True)
class RoiPool(Operator):
    """Divides each region into bins, and pools each. A bin outside the map, or of an invalid image, is 0."""

    pooled_shape: tuple[int, int]
    spatial_scale: float = 1.0
    """The feature map's size divided by the image's."""

    def count_channels(self, input_channels: int) -> int:
        return input_channels

    def compute_edges(self, first: Array, last: Array, bins: int) -> tuple[Array, Array]:
        """Return the start and stop of each bin along one axis, in feature map coordinates."""
        raise NotImplementedError

    def pool_bin(self, pixels: Array, row: int, column: int) -> Array:
        """Pool the [channels, height, width] of the bin at (`row`, `column`)."""
        raise NotImplementedError

    def infer_shapes(self, x: TensorInfo, rois: TensorInfo) -> TensorInfo:
        require_float32(x, rois)
        require_nchw(x.shape)
        require(min(self.pooled_shape) > 0, f"pooled_shape must be positive, not {list(self.pooled_shape)}")
        require(
            rois.shape and rois.size == 5 * rois.shape[0],
            f"rois must be rows of (image, x1, y1, x2, y2), not {list(rois.shape)}",
        )
        shape = rois.shape[0], self.count_channels(x.shape[1]), *self.pooled_shape
        return TensorInfo(validate_shape(shape))

    def run_reference(self, x: Array, rois: Array) -> Array:
        y = np.zeros((len(rois), self.count_channels(x.shape[1]), *self.pooled_shape), FLOAT)
        for result, (image, *corners) in zip(y, rois.reshape(-1, 5), strict=True):
            rows = self._get_bin_slices(corners[1::2], self.pooled_shape[0], x.shape[2])
            columns = self._get_bin_slices(corners[::2], self.pooled_shape[1], x.shape[3])
            for i, j in np.ndindex(self.pooled_shape) if 0 <= image < len(x) else ():
                if (pixels := x[int(image), :, rows[i], columns[j]]).size:
                    result[:, i, j] = self.pool_bin(pixels, i, j)
        return y

    def _get_bin_slices(self, span: list[Array], bins: int, size: int) -> list[slice]:
        starts, stops = np.nan_to_num(self.compute_edges(span[0], span[1], bins)).clip(0, size).astype(int)
        return list(map(slice, starts, stops))


class MaxRoiPool(RoiPool):
    """Fast R-CNN's ROIPooling."""

    def compute_edges(self, first: Array, last: Array, bins: int) -> tuple[Array, Array]:
        start, end = (_round_away(x * np.float32(self.spatial_scale)) for x in (first, last))
        boundaries = np.arange(bins + 1, dtype=FLOAT) * (np.fmax(end - start + 1, 1) / bins)
        return start + np.floor(boundaries[:-1]), start + np.ceil(boundaries[1:])

    def pool_bin(self, pixels: Array, row: int, column: int) -> Array:
        return pixels.max((1, 2))


class PSRoiPool(RoiPool):
    """R-FCN's position-sensitive pooling: each bin averages a separate group of channels."""

    def count_channels(self, input_channels: int) -> int:
        bins = math.prod(self.pooled_shape)
        require(input_channels % bins == 0, f"{input_channels} channels do not divide among {bins} bins")
        return input_channels // bins

    def compute_edges(self, first: Array, last: Array, bins: int) -> tuple[Array, Array]:
        start, end = (x * np.float32(self.spatial_scale) for x in (_round_away(first), _round_away(last + 1)))
        boundaries = start + np.arange(bins + 1, dtype=FLOAT) * (np.fmax(end - start, np.float32(0.1)) / bins)
        return np.floor(boundaries[:-1]), np.ceil(boundaries[1:])

    def pool_bin(self, pixels: Array, row: int, column: int) -> Array:
        return pixels.reshape(-1, *self.pooled_shape, pixels[0].size)[:, row, column].mean(1)


def _round_away(x: Array) -> Array:
    """Round half away from zero, as in C."""
    return np.trunc(x + np.copysign(np.float32(0.5), x))


@dataclass(frozen=True)
class Crop(Composite):
    """Crops `x` to the shape of `like`, along `axis` and the axes after it."""

    axis: int = 2
    offsets: tuple[int, ...] = (0,)
    """The start of the crop: one for all of those axes, or one for each."""

    def expand(self, add: Adder, x: Pin, like: Pin) -> Pin:
        axes = np.arange(normalize_axis(self.axis, len(x.shape)), len(x.shape))
        require(len(self.offsets) in (1, len(axes)), f"expected 1 or {len(axes)} offsets, not {self.offsets}")
        message = f"cannot crop {list(like.shape)} from {list(x.shape)} at offsets {list(self.offsets)}"
        require(len(like.shape) == len(x.shape), message)
        starts = np.broadcast_to(self.offsets, axes.shape)
        ends = starts + np.take(like.shape, axes)
        require((starts >= 0).all() and (ends <= np.take(x.shape, axes)).all(), message)
        return add(ops.Slice(), x, starts, ends, axes)
