"""cv2.dnn.Model and cv2.dnn.DetectionModel: a network with its preprocessing."""

from typing import Any, Self

import numpy as np

from besra.cv.binding import ArrayResult, apply_defaults, as_mat, as_names, as_scalar, to_result
from besra.cv.dnn.blobs import Image2BlobParams, blobFromImageWithParams
from besra.cv.dnn.boxes import NMSBoxes, NMSBoxesBatched
from besra.cv.dnn.constants import DNN_PMODE_CROP_CENTER, DNN_PMODE_NULL
from besra.cv.dnn.net import Net
from besra.cv.dnn.readers import readNet
from besra.errors import Error, require
from besra.graph import FLOAT, Array
from besra.graph.reference.nms import to_float32
from besra.ops.arrays import as_number

_IM_INFO_SCALE = 1.6
"""The scale factor that OpenCV passes to a Faster R-CNN in `im_info`, regardless of the actual one."""


class Model:
    def __init__(self, model: Any = None, config: Any = None, *, network: Net | None = None) -> None:
        source = model if network is None else network
        self._net = source if isinstance(source, Net) else readNet(source, config)
        self._outputs = self._net.getUnconnectedOutLayersNames()
        self._has_im_info = self._net.getLayer(0).outputNameToIndex("im_info") >= 0
        self._param = Image2BlobParams(size=self._net.get_declared_size())

    @apply_defaults
    def setInputParams(
        self, scale: float = 1.0, size: Any = None, mean: Any = None, swapRB: bool = False, crop: bool = False
    ) -> None:
        self.setInputScale(scale).setInputSize(size).setInputMean(mean)
        self.setInputSwapRB(swapRB).setInputCrop(crop)

    def setInputSize(self, size: Any = None, height: int | None = None, *, width: int | None = None) -> Self:
        """Accept (width, height) as one argument or as two."""
        self._param.size = size if height is None else (width or size, height)
        return self

    def setInputMean(self, mean: Any) -> Self:
        self._param.mean = mean
        return self

    def setInputScale(self, scale: Any) -> Self:
        """Unlike a single mean, a single scale applies to every channel."""
        first, *others = as_scalar(scale, "scale")
        self._param.scalefactor = scale if any(others) else [first] * 4
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._param.swapRB = swapRB
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._param.mode = DNN_PMODE_CROP_CENTER if crop else DNN_PMODE_NULL
        return self

    def setOutputNames(self, outNames: Any) -> Self:
        self._outputs = as_names(outNames, "outNames")
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        return self

    def predict(self, frame: Any, outs: Any = None) -> tuple[Array, ...]:
        width, height = self._param.size
        require(width, "the input size is unknown; call setInputSize")
        self._net.setInput(blobFromImageWithParams(frame, self._param))
        if self._has_im_info:
            self._net.setInput(np.array([[height, width, _IM_INFO_SCALE]], FLOAT), "im_info")
        return self._net.forward(self._outputs, outs)


class DetectionModel(Model):
    """A model for networks that end in a DetectionOutput or Region layer."""

    def __init__(self, model: Any = None, config: Any = None, *, network: Net | None = None) -> None:
        super().__init__(model, config, network=network)
        self._is_agnostic = False
        self._net.applies_region_nms = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._is_agnostic = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._is_agnostic

    @apply_defaults
    def detect(
        self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[ArrayResult, ArrayResult, ArrayResult]:
        """Return class ids, scores and (x, y, width, height) boxes. `nmsThreshold` applies only to Region."""
        layer_type = self._net.getLayer(self._net.getLayerNames()[-1]).type
        if layer_type not in ("DetectionOutput", "Region"):
            raise Error(f"the Net ends in {layer_type}, not DetectionOutput or Region; use besra.Detector")
        frame = as_mat(frame, "frame")
        confidence = to_float32(as_number(confThreshold, "confThreshold"))
        iou = as_number(nmsThreshold, "nmsThreshold")
        rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in self.predict(frame)])
        size = np.array(self._param.size if self._has_im_info else frame.shape[1::-1], FLOAT)
        decode = _decode_regions if layer_type == "Region" else _decode_detections
        with np.errstate(over="ignore", invalid="ignore"):
            class_ids, scores, corners, sizes = decode(rows, confidence, size)
            corners = corners.clip(0, size - 1)
            boxes = np.hstack([corners, np.minimum(sizes, size - corners).clip(1)])
        is_finite = np.isfinite(boxes).all(1)  # NaN would convert to a plausible integer coordinate
        class_ids, scores, boxes = class_ids[is_finite], scores[is_finite], boxes[is_finite]
        if layer_type == "Region" and iou:
            kept = self._run_nms(boxes, scores, class_ids, confidence, iou)
            class_ids, scores, boxes = class_ids[kept], scores[kept], boxes[kept]
        return to_result(class_ids, np.int32), to_result(scores, FLOAT), to_result(boxes, np.int32)

    def _run_nms(self, boxes: Array, scores: Array, class_ids: Array, confidence: float, iou: float) -> Array:
        if self._is_agnostic:
            return np.array(NMSBoxes(boxes, scores, confidence, iou), int)
        kept = np.array(NMSBoxesBatched(boxes, scores, class_ids, confidence, iou), int)
        return kept[class_ids[kept].argsort(kind="stable")]


def _decode_detections(rows: Array, confidence: float, size: Array) -> tuple[Array, ...]:
    """A box that would be tiny if its coordinates were pixels is treated as normalized to the frame."""
    rows = rows[rows[:, 2] >= confidence]
    pixels = np.trunc(rows[:, 3:])
    scaled = np.trunc(rows[:, 3:] * np.tile(size, 2))
    boxes = np.where((pixels[:, 2:] - pixels[:, :2] <= 1).any(1, keepdims=True), scaled, pixels)
    return rows[:, 1], rows[:, 2], boxes[:, :2], boxes[:, 2:] - boxes[:, :2] + 1


def _decode_regions(rows: Array, confidence: float, size: Array) -> tuple[Array, ...]:
    rows = rows[rows[:, 4] >= confidence]  # a class score never exceeds the objectness
    rows = rows[rows[:, 5:].max(1) >= confidence]
    centers = np.trunc(rows[:, :2] * size)
    sizes = np.trunc(rows[:, 2:4] * size)
    return rows[:, 5:].argmax(1), rows[:, 5:].max(1), centers - sizes // 2, sizes
