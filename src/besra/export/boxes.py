"""NMS and DetectionOutput in standard ONNX, built on its NonMaxSuppression."""

from typing import Any

import numpy as np

from besra.errors import require
from besra.export.writer import OnnxWriter
from besra.graph import FLOAT, Layer
from besra.graph.operators import DetectionOutput
from besra.graph.reference.iou import BoxConvention
from besra.graph.reference.nms import NmsParameters

MAX_BOX_COUNT = 2**31 - 1


def write_nms(
    writer: OnnxWriter, boxes: Any, scores: Any, threshold: float, nms: NmsParameters, metric: BoxConvention
) -> tuple[str, str, str]:
    """Return the kept class IDs, rows and scores, for boxes [1 or classes, N, 4] and scores [classes, N]."""
    class_count, count = scores.shape
    limit, iou = [int(min(nms.max_detections, MAX_BOX_COUNT))], np.float32(min(nms.iou_threshold, 1))
    if metric != "continuous":  # a box includes its last row and column
        boxes = boxes + np.array([0, 0, 1, 1])
    by_image = scores.reshape(boxes.shape[0], -1, count)  # classes with separate boxes act as the batch
    kept = writer("NonMaxSuppression", boxes, by_image, limit, iou, np.float32(threshold))
    # Each row is (image, class, box), which becomes an index into the flattened scores.
    indices = writer("ReduceSum", writer("Mul", kept, [by_image.shape[1] * count, count, 1]), [1], keepdims=0)
    kept_scores = writer("Gather", scores.reshape(class_count * count), indices)
    kept_count = writer("Min", writer("Shape", kept_scores), limit)
    best_scores, order = writer.add_node("TopK", 2, kept_scores, kept_count)
    indices = writer("Gather", indices, order)
    return writer("Div", indices, count), writer("Mod", indices, count), best_scores


def write_top_scores(writer: OnnxWriter, scores: Any, threshold: float, limit: int) -> tuple[str, str, str]:
    """Return what `write_nms` does if no box suppresses another."""
    class_count, count = scores.shape
    values, indices = writer.add_node("TopK", 2, scores.reshape(-1), [min(limit, class_count * count)])
    is_above = writer("Greater", values, np.float32(threshold))
    indices, values = (writer("Compress", x, is_above) for x in (indices, values))
    return writer("Div", indices, count), writer("Mod", indices, count), values


def write_detection_output(
    writer: OnnxWriter, layer: Layer, op: DetectionOutput, names: list[Any]
) -> list[str]:
    batch_size = layer.inputs[0].shape[0]
    require(batch_size == 1, f"DetectionOutput can be exported only for a batch of 1, not {batch_size}")
    count = layer.inputs[2].shape[-1] // 4
    # Constant priors are traced too, so that `Detector` finds them in the exported file.
    loc, conf, priors = map(writer.trace, names[:3], [pin.shape for pin in layer.inputs])
    boxes = op.decode(loc, priors, layer.inputs[-1].shape).reshape(count, -1, 4).transpose(1, 0, 2)
    background_mask = np.where(np.arange(op.num_classes) == op.background_label_id, -np.inf, 0)
    scores = conf.reshape(count, -1).transpose(1, 0) + background_mask[:, None]
    if 0 < op.top_k < count:
        values, indices = writer.add_node("TopK", 2, scores, [op.top_k])
        masked = writer("ScatterElements", writer("Expand", -np.inf, scores.shape), indices, values, axis=1)
        scores = writer.trace(masked, scores.shape)
    threshold, nms = op.confidence_threshold, op.nms_parameters
    class_ids, rows, kept_scores = write_nms(writer, boxes, scores, threshold, nms, op.convention)
    indices = rows if op.share_location else writer("Add", writer("Mul", class_ids, count), rows)
    image_ids = writer("Mul", kept_scores, 0.0)
    columns = [writer("Unsqueeze", x, [1]) for x in (image_ids, writer.cast(class_ids, FLOAT), kept_scores)]
    table = writer("Concat", *columns, writer("Gather", boxes.reshape(-1, 4), indices), axis=1)
    kept_count = writer("Shape", kept_scores)
    if op.group_by_classes:
        table = writer("Gather", table, writer.add_node("TopK", 2, class_ids, kept_count, largest=0)[1])
    if op.keep_top_k > 0:
        padding = writer("Sub", [op.keep_top_k], kept_count)
        table = writer("Pad", table, writer("Concat", [0, 0], padding, [0], axis=0))
    return [writer("Unsqueeze", table, [0, 1]), writer.cast(kept_count, np.int32)]
