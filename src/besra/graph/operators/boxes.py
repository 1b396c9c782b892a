"""The two operators of an SSD head: prior box generation, and box decoding with NMS.

Boxes are (x1, y1, x2, y2), as fractions of the image or, without `normalized_bbox`, in pixels.
A box in pixels includes its last row and column, so its width is x2 - x1 + 1.

>>> cells, image = np.zeros((1, 8, 1, 2)), np.zeros((1, 3, 100, 200))
>>> priors = PriorBox(min_size=(50,)).run_reference(cells, image)
>>> head = DetectionOutput(
...     num_classes=2, share_location=True, background_label_id=0,
...     code_type="CENTER_SIZE", nms_threshold=0.45, keep_top_k=-1,
... )
>>> rows, count = head.run_reference(np.zeros((1, 8), FLOAT), np.float32([[1, 0, 0.25, 0.75]]), priors)
>>> rows[0, 0].tolist()
[[0.0, 1.0, 0.75, 0.625, 0.25, 0.875, 0.75]]
"""

import math
from dataclasses import dataclass

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, TensorInfo
from besra.graph.operators.checks import make_mismatch_error
from besra.graph.reference.iou import BoxConvention
from besra.graph.reference.nms import NmsParameters, run_nms


@dataclass(frozen=True, kw_only=True)
class PriorBox(Operator):
    """Boxes of fixed sizes around each cell of a feature map, ordered by row, column, size and offset.

    The result is [1, 2, 4P]: the corners of P priors, then their variances.
    """

    min_size: tuple[float, ...] = ()
    max_size: tuple[float, ...] = ()
    aspect_ratio: tuple[float, ...] = ()
    flip: bool = True
    width: tuple[float, ...] = ()
    """With `height`, explicit sizes that replace the fields above."""
    height: tuple[float, ...] = ()
    offset: float = 0.5
    offset_w: tuple[float, ...] = ()
    """With `offset_h`, several centers in each cell, which replace `offset`."""
    offset_h: tuple[float, ...] = ()
    step_w: float | None = None
    """The stride between cells, in pixels. By default the cells span the image."""
    step_h: float | None = None
    img_w: int | None = None
    """Overrides the size of the image input."""
    img_h: int | None = None
    variance: tuple[float, ...] = (0.1,)
    clip: bool = True
    normalized_bbox: bool = True

    reads_values = False

    @property
    def sizes(self) -> list[tuple[float, float]]:
        """The (width, height) of each prior around one center."""
        sizes = list(zip(self.width, self.height, strict=True))
        for index, length in enumerate(self.min_size):
            sizes.append((length, length))
            if self.max_size:
                mean = math.sqrt(length * self.max_size[index])
                sizes.append((mean, mean))
            sizes += [(length * math.sqrt(ratio), length / math.sqrt(ratio)) for ratio in self._ratios]
        return sizes

    @property
    def offsets(self) -> list[tuple[float, float]]:
        """The (x, y) of each center within a cell."""
        return list(zip(self.offset_w, self.offset_h, strict=True)) or [(self.offset, self.offset)]

    @property
    def _ratios(self) -> list[float]:
        ratios: list[float] = []
        for ratio in self.aspect_ratio:
            if all(abs(ratio - existing) >= 1e-6 for existing in (1, *ratios)):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        return ratios

    def infer_shapes(self, feature: TensorInfo, image: TensorInfo) -> TensorInfo:
        self._check_attributes()
        _require_spatial_axes("feature map", feature)
        _require_spatial_axes("image", image)
        count = math.prod(feature.shape[2:]) * len(self.sizes) * len(self.offsets)
        return TensorInfo((1, 2, 4 * count))

    def run_reference(self, feature: Array, image: Array) -> Array:
        rows, columns = feature.shape[2:]
        width, height = self.img_w or image.shape[3], self.img_h or image.shape[2]
        step = np.array([self.step_w or width / columns, self.step_h or height / rows], FLOAT)
        cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1).astype(FLOAT)
        centers = (cells.reshape(-1, 1, 1, 2) + np.array(self.offsets, FLOAT)) * step
        half_sizes = np.array(self.sizes, FLOAT)[:, None] / 2
        corners = np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)
        extent = np.array([width, height, width, height], FLOAT)
        if self.normalized_bbox:
            corners /= extent
        else:
            corners[..., 2:] -= 1
        if self.clip:
            corners = corners.clip(0, 1 if self.normalized_bbox else extent - 1)
        variances = np.broadcast_to(np.array(self.variance, FLOAT), corners.shape)
        return np.stack([corners, variances]).reshape(1, 2, -1)

    def _check_attributes(self) -> None:
        for name in ("min_size", "max_size", "aspect_ratio", "width", "height", "variance"):
            values = list(getattr(self, name))
            require(all(0 < x < math.inf for x in values), f"{name} must be positive, not {values}")
        for name in ("step_w", "step_h", "img_w", "img_h"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} must be positive, not {value}")
        require(len(self.width) == len(self.height), "set one height for each width")
        require(len(self.offset_w) == len(self.offset_h), "set one offset_h for each offset_w")
        require(np.isfinite(self.offsets).all(), f"offsets must be finite, not {self.offsets}")
        require(len(self.variance) in (1, 4), f"expected 1 or 4 variances, not {len(self.variance)}")
        require(self.min_size or self.width, "the priors have no sizes; set min_size, or width and height")
        require(
            not (self.width and (self.min_size or self.max_size or self.aspect_ratio)),
            "width and height replace min_size, max_size and aspect_ratio; use one set or the other",
        )
        if self.max_size:
            require(len(self.max_size) == len(self.min_size), "set one max_size for each min_size, or none")
            for low, high in zip(self.min_size, self.max_size, strict=True):
                require(high > low, f"max_size {high:g} must exceed its min_size {low:g}")


@dataclass(frozen=True, kw_only=True)
class DetectionOutput(Operator):
    """Decodes predicted offsets against the priors, runs per-class NMS, and keeps the top detections.

    For N images, P priors and C classes, `loc` is read as [N, P, 1 or C, 4] and `conf` as [N, P, C].
    The results are [1, 1, N * keep_top_k, 7], in rows of (image, class, score, x1, y1, x2, y2), and
    the number of valid rows. The valid rows come first, and the rest are zero.
    """

    num_classes: int
    share_location: bool
    background_label_id: int
    """The class to skip. With a value outside the class range, no class is skipped."""
    code_type: str
    """CORNER or CENTER_SIZE, in any letter case."""
    nms_threshold: float
    keep_top_k: int
    """The maximum number of detections per image. With -1 there is no limit, and no padding rows."""
    top_k: int = -1
    """If positive, the maximum number of candidates per class before NMS."""
    confidence_threshold: float = 0.0
    normalized_bbox: bool = True
    variance_encoded_in_target: bool = False
    loc_pred_transposed: bool = False
    """Whether `loc` has y before x."""
    clip: bool = False
    group_by_classes: bool = False

    exposes_all_outputs = False
    output_count = 2

    @property
    def is_center_size(self) -> bool:
        """Whether offsets translate a prior's center and scale its size, instead of moving its corners."""
        return self.code_type.upper() == "CENTER_SIZE"

    @property
    def size_offset(self) -> int:
        """The constant in `width = x2 - x1 + size_offset`."""
        return 0 if self.normalized_bbox else 1

    @property
    def convention(self) -> BoxConvention:
        return "continuous" if self.normalized_bbox else "inclusive"

    @property
    def nms_parameters(self) -> NmsParameters:
        return NmsParameters(self.nms_threshold, self.keep_top_k if self.keep_top_k > 0 else math.inf)

    def infer_shapes(
        self, loc: TensorInfo, conf: TensorInfo, priors: TensorInfo, image: TensorInfo | None = None
    ) -> tuple[TensorInfo, TensorInfo]:
        self._check_attributes()
        for name, tensor in {"loc": loc, "conf": conf, "priors": priors}.items():
            require(tensor.dtype == FLOAT, f"{name} must be float32, not {tensor.dtype}")
            require(tensor.shape and tensor.size, f"{name} of shape {list(tensor.shape)} has no boxes")
        leading_shapes = [(1, 1), (1, 2)] if self.variance_encoded_in_target else [(1, 2)]
        require(
            priors.shape[:-1] in leading_shapes and priors.shape[-1] % 4 == 0,
            f"priors must be [1, {leading_shapes[0][1]}, 4 * count], not {list(priors.shape)}",
        )
        batch, count = loc.shape[0], priors.shape[-1] // 4
        offsets = 4 if self.share_location else 4 * self.num_classes
        for name, tensor, width in [("loc", loc, offsets), ("conf", conf, self.num_classes)]:
            if tensor.shape[0] != batch or tensor.size != batch * count * width:
                raise make_mismatch_error(
                    f"{name} is {list(tensor.shape)}, but {count} priors of {width} values need "
                    f"{[batch, count * width]}; check num_classes, share_location and the priors' sizes"
                )
        if image:
            _require_spatial_axes("image", image)

        require(image or self.normalized_bbox or not self.clip, "clipping in pixels needs the image input")

        valid_count = TensorInfo((1,), np.dtype(np.int32))
        if self.keep_top_k > 0:
            return TensorInfo((1, 1, batch * self.keep_top_k, 7)), valid_count
        classes = self.num_classes - (0 <= self.background_label_id < self.num_classes)
        candidates = min(count, self.top_k) if self.top_k > 0 else count
        return TensorInfo((1, 1, batch * classes * candidates, 7), dynamic_axis=2), valid_count

    def run_reference(
        self, loc: Array, conf: Array, priors: Array, image: Array | None = None
    ) -> tuple[Array, Array]:
        batch, count = len(loc), priors.shape[-1] // 4
        boxes = self.decode(loc, priors, () if image is None else image.shape)
        boxes = np.broadcast_to(boxes, (batch, count, self.num_classes, 4))
        scores = conf.reshape(batch, count, self.num_classes)
        detections = [
            (index, class_id, scores[index, prior, class_id], *boxes[index, prior, class_id])
            for index in range(batch)
            for class_id, prior in self._select_detections(boxes[index], scores[index])
        ]
        rows = np.zeros((1, 1, batch * self.keep_top_k if self.keep_top_k > 0 else len(detections), 7), FLOAT)
        rows[0, 0, : len(detections)] = np.reshape(detections, (-1, 7))
        return rows, np.array([len(detections)], np.int32)

    def decode(self, loc: Array, priors: Array, image_shape: tuple[int, ...]) -> Array:
        """Return the boxes as [image, prior, 1 or class, 4]. The exporter traces this."""
        count = priors.shape[-1] // 4
        boxes = self._apply_offsets(loc.reshape(loc.shape[0], count, -1, 4), priors.reshape(-1, count, 1, 4))
        if not self.clip:
            return boxes
        return boxes.clip(0, 1 if self.normalized_bbox else np.array(image_shape[:1:-1] * 2, FLOAT) - 1)

    def _apply_offsets(self, offsets: Array, priors: Array) -> Array:
        if self.loc_pred_transposed:
            offsets = offsets[..., [1, 0, 3, 2]]
        if not self.variance_encoded_in_target:
            offsets = offsets * priors[1]
        if not self.is_center_size:
            return priors[0] + offsets
        low, high = priors[0, ..., :2], priors[0, ..., 2:]
        size = high - low + self.size_offset
        center = offsets[..., :2] * size + (low + size / 2)
        half_size = np.exp(offsets[..., 2:]) * size / 2
        return np.concatenate([center - half_size, center + half_size], axis=-1)

    def _select_detections(self, boxes: Array, scores: Array) -> list[tuple[int, int]]:
        """Return the (class ID, prior index) of one image's detections, in output order."""
        is_candidate = scores > np.float32(self.confidence_threshold)
        if self.top_k > 0:
            is_candidate &= np.argsort(-scores, axis=0, kind="stable").argsort(axis=0) < self.top_k
        is_candidate &= np.arange(self.num_classes) != self.background_label_id
        class_ids, priors = np.nonzero(is_candidate.T)
        candidates = boxes[priors, class_ids], scores[priors, class_ids], class_ids
        indices, _ = run_nms(*candidates, self.nms_parameters, "hard", self.convention)
        kept = list(zip(class_ids[indices], priors[indices], strict=True))
        return sorted(kept, key=lambda pair: pair[0]) if self.group_by_classes else kept

    def _check_attributes(self) -> None:
        require(self.num_classes > 0, f"num_classes must be positive, not {self.num_classes}")
        require(
            self.code_type.upper() in ("CORNER", "CENTER_SIZE"),
            f"code_type {self.code_type} is unsupported; use CORNER or CENTER_SIZE",
        )
        require(self.nms_threshold > 0, f"nms_threshold must be positive, not {self.nms_threshold}")
        require(not math.isnan(self.confidence_threshold), "confidence_threshold must be a number, not nan")
        require(
            self.keep_top_k > 0 or self.keep_top_k == -1,
            f"keep_top_k must be positive, or -1 for no limit, not {self.keep_top_k}",
        )


def _require_spatial_axes(name: str, tensor: TensorInfo) -> None:
    require(
        len(tensor.shape) == 4 and all(tensor.shape[2:]),
        f"the {name} must be [batch, channels, height, width], not {list(tensor.shape)}",
    )
