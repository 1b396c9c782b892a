"""The non-maximum suppression operators. `graph.reference.nms` defines their semantics."""

import math
from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators.checks import require_choice, require_float32, require_shape
from besra.graph.reference.iou import COLUMN_COUNTS, BoxConvention, BoxType
from besra.graph.reference.nms import NMS_METHODS, NmsAlgorithm, NmsMethod, NmsParameters, run_nms

INT32 = np.dtype(np.int32)
COUNT_TENSOR = TensorInfo((1,), INT32)
MAX_CANDIDATES = 2**26


@dataclass(frozen=True)
class Nms(Operator):
    """Per-class NMS of the first `count` boxes. The outputs are the kept indices, scores and count.

    Boxes are float32 or float64, with the columns of `box_type`.
    """

    method: NmsAlgorithm = "hard"
    convention: BoxConvention = "continuous"
    class_count: int | None = None
    """If set, class IDs are below it, `max_detections` applies to each class, and the order is by class."""
    box_type: BoxType = "axis_aligned"

    output_count = 3

    def infer_shapes(
        self,
        boxes: TensorInfo,
        scores: TensorInfo,
        count: TensorInfo,
        parameters: TensorInfo,
        class_ids: TensorInfo | None = None,
    ) -> tuple[TensorInfo, ...]:
        require_choice("method", self.method, (*NMS_METHODS, "fast"))
        require_choice("box_type", self.box_type, tuple(COLUMN_COUNTS))
        require(
            self.box_type == "axis_aligned" or self.convention == "continuous",
            f"convention {self.convention} needs axis-aligned boxes, but box_type is {self.box_type!r}",
        )
        require(self.method != "fast" or not self.class_count, "method 'fast' does not support class_count")
        require_float32(scores)
        column_count = COLUMN_COUNTS[self.box_type]
        require(
            boxes.dtype in (FLOAT, np.float64) and boxes.shape[1:] == (column_count,),
            f"{self.box_type} boxes must be floats of shape [N, {column_count}], "
            f"not {boxes.dtype} of shape {list(boxes.shape)}",
        )
        require_shape(scores, boxes.shape[:1], "scores")
        require(parameters.shape == (4,) and parameters.dtype == np.float64, "parameters must be 4 float64")
        require((count.size, count.dtype) == (1, INT32), "count must be one int32")
        require(
            not class_ids or (class_ids.shape, class_ids.dtype) == (scores.shape, INT32),
            "class_ids must be one int32 for each box",
        )
        indices = TensorInfo(scores.shape, np.dtype(np.int64), dynamic_axis=0)
        return indices, TensorInfo(scores.shape, dynamic_axis=0), COUNT_TENSOR

    def run_reference(
        self, boxes: Array, scores: Array, count: Array, parameters: Array, class_ids: Array | None = None
    ) -> tuple[Array, ...]:
        scores = scores[: max(0, count.item())]
        class_ids = np.zeros(len(scores)) if class_ids is None else class_ids
        nms = NmsParameters(*parameters)
        subsets = [scores]
        if self.class_count:
            subsets = [
                np.where(class_ids[: len(scores)] == i, scores, np.nan) for i in range(self.class_count)
            ]
        options = nms, self.method, self.convention, self.box_type
        results = [run_nms(boxes, subset, class_ids, *options) for subset in subsets]
        indices, kept = map(np.concatenate, zip(*results, strict=True))
        return indices, kept, np.array([len(indices)], INT32)


@dataclass(frozen=True, kw_only=True)
class BoxWithNMSLimit(Operator):
    """Caffe2's operator: NMS within each class except the first, and then the top detections of each image.

    The inputs are scores [R, C], boxes [R, 4C] in pixels and, optionally, each image's row count. The
    outputs are scores, boxes, classes, batch_splits, keeps, keeps_size and the number of detections.
    """

    score_thresh: float = 0.05
    nms: float = 0.3
    detections_per_im: int = 100
    soft_nms_enabled: bool = False
    soft_nms_method: str = "linear"
    soft_nms_sigma: float = 0.5
    soft_nms_min_score_thres: float = 0.001
    suppress_size: bool = False
    min_size: float = 1.0
    im_width: float = 1.0
    im_height: float = 1.0

    output_count = 7

    @property
    def method(self) -> NmsMethod:
        require_choice("soft_nms_method", self.soft_nms_method, NMS_METHODS[1:])
        return NMS_METHODS[NMS_METHODS.index(self.soft_nms_method)] if self.soft_nms_enabled else "hard"

    @property
    def nms_parameters(self) -> NmsParameters:
        limit = self.detections_per_im if 0 < self.detections_per_im <= MAX_CANDIDATES else math.inf
        return NmsParameters(self.nms, limit, self.soft_nms_sigma, self.soft_nms_min_score_thres)

    def infer_shapes(
        self, scores: TensorInfo, boxes: TensorInfo, batch_splits: TensorInfo | None = None
    ) -> tuple[TensorInfo, ...]:
        require_float32(scores, boxes)
        self.check_arguments(scores.shape, boxes.shape)
        splits = batch_splits or COUNT_TENSOR
        require(splits.dtype == INT32 and len(splits.shape) == 1, "batch_splits must be a list of int32")
        max_detections = self.nms_parameters.max_detections
        capacity = int(min(scores.size, splits.size * max_detections)) if splits.size else 0
        out_scores, ints = (TensorInfo((capacity,), dtype, dynamic_axis=0) for dtype in (FLOAT, INT32))
        corners = TensorInfo((capacity, 4), dynamic_axis=0)
        keeps_size = TensorInfo((splits.size, scores.shape[1]), INT32)
        return out_scores, corners, ints, TensorInfo(splits.shape, INT32), ints, keeps_size, COUNT_TENSOR

    def check_arguments(self, scores: tuple[int, ...], boxes: tuple[int, ...]) -> None:
        require(
            len(scores) == 2 and scores[1] and boxes == (scores[0], 4 * scores[1]),
            f"scores must be [R, C] and boxes [R, 4C], not {list(scores)} and {list(boxes)}",
        )
        require(self.nms >= 0, f"nms must be 0 or more, not {self.nms}")
        require(self.soft_nms_sigma > 0, f"soft_nms_sigma must be positive, not {self.soft_nms_sigma}")
        for name in ("score_thresh", "soft_nms_min_score_thres", "min_size", "im_width", "im_height"):
            require(not math.isnan(getattr(self, name)), f"{name} must be a number, not nan")
        require(
            self.method == "hard" or self.score_thresh >= 0 or self.soft_nms_min_score_thres > 0,
            "Soft-NMS would increase negative scores; use a score_thresh of 0 or more",
        )

    def run_reference(
        self, scores: Array, boxes: Array, batch_splits: Array | None = None
    ) -> tuple[Array, ...]:
        class_count = scores.shape[1]
        boxes = boxes.reshape(-1, class_count, 4)
        is_candidate = scores > np.float32(self.score_thresh)
        is_candidate[:, 0] &= class_count == 1
        if self.suppress_size:
            box_sizes = boxes[..., 2:] - boxes[..., :2] + 1
            image = np.array([self.im_width, self.im_height], FLOAT)
            centers = boxes[..., :2] + box_sizes / 2
            is_candidate &= ((box_sizes >= np.float32(self.min_size)) & (centers < image)).all(-1)
        ends = np.cumsum([0, *([len(scores)] if batch_splits is None else batch_splits.clip(0))])
        detections, counts = [], np.zeros((len(ends) - 1, class_count), INT32)
        for image_index, start in enumerate(ends[:-1]):
            class_ids, rows = np.nonzero(is_candidate[start : ends[image_index + 1]].T)
            candidates = boxes[start + rows, class_ids], scores[start + rows, class_ids], class_ids
            indices, final_scores = run_nms(*candidates, self.nms_parameters, self.method, "legacy")
            pairs = zip(indices, final_scores, strict=True)
            for index, score in sorted(pairs, key=lambda pair: class_ids[pair[0]]):
                detections.append((score, *candidates[0][index], class_ids[index], rows[index]))
                counts[image_index, class_ids[index]] += 1
        table = np.reshape(detections, (-1, 7))
        floats = table[:, :5].astype(FLOAT)
        class_ids, keeps = table[:, 5:].T.astype(INT32)
        count = np.array([len(table)], INT32)
        return floats[:, 0], floats[:, 1:], class_ids, counts.sum(1, INT32), keeps, counts, count
