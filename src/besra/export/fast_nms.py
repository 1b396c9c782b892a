"""Fast NMS of rotated boxes by ProbIoU in standard ONNX.

A box is kept unless a better one overlaps it, so each is decided independently. A Loop takes the candidates
in chunks by descending score, which bounds the matrix of overlaps, and stops when it has enough boxes.
"""

from typing import Any

import numpy as np

from besra.export.boxes import MAX_BOX_COUNT
from besra.export.writer import OnnxWriter
from besra.graph import FLOAT
from besra.graph.reference.iou import compute_prob_iou
from besra.graph.reference.nms import NmsParameters

_CHUNK_SIZE = 64


def write_fast_nms(
    writer: OnnxWriter, boxes: Any, scores: Any, threshold: float, nms: NmsParameters
) -> tuple[str, str, str]:
    """Return the kept groups, rows and scores, for xywhr boxes [N, 5] and scores [groups, N]."""
    flat_scores, limit = scores.reshape(-1), [int(min(nms.max_detections, MAX_BOX_COUNT))]
    indices = writer("Reshape", writer("NonZero", writer("Greater", flat_scores, threshold)), [-1])
    count = writer("Shape", indices)
    sorted_scores, order = writer.add_node("TopK", 2, writer("Gather", flat_scores, indices), count)
    indices = writer("Gather", indices, order)
    groups, rows = (writer(op_type, indices, boxes.shape[0]) for op_type in ("Div", "Mod"))
    ranks = writer("Range", 0, writer("Squeeze", count), 1)
    columns = writer("Gather", boxes, rows), groups, ranks

    def filter_chunk(index: str, kept: str) -> list[Any]:
        start = writer("Mul", index, [_CHUNK_SIZE])
        stop = writer("Add", start, _CHUNK_SIZE)
        chunk_boxes, chunk_groups, chunk_ranks = (writer("Slice", x, start, stop) for x in columns)
        prefix_boxes, prefix_groups, prefix_ranks = (writer("Slice", x, [0], stop) for x in columns)
        ious = compute_prob_iou(
            writer.trace(prefix_boxes, (0, 5)), writer.trace(chunk_boxes, (0, 5))[:, None]
        )
        is_better = writer("Less", prefix_ranks, writer("Unsqueeze", chunk_ranks, [1]))
        is_same_group = writer("Equal", prefix_groups, writer("Unsqueeze", chunk_groups, [1]))
        overlaps = writer("Greater", writer("Squeeze", ious, [2]), float(nms.iou_threshold))
        suppresses = writer.cast(writer("And", writer("And", is_better, is_same_group), overlaps), FLOAT)
        is_kept = writer("Equal", writer("ReduceMax", suppresses, [1], keepdims=0), 0.0)
        kept = writer("Concat", kept, writer("Compress", chunk_ranks, is_kept, axis=0), axis=0)
        return [writer("Squeeze", writer("Less", writer("Shape", kept), limit)), kept]

    chunk_count = writer("Div", writer("Add", writer("Squeeze", count), _CHUNK_SIZE - 1), _CHUNK_SIZE)
    (kept,) = writer.add_loop(chunk_count, True, [np.empty(0, np.int64)], filter_chunk)
    kept = writer("Slice", kept, [0], limit)
    return writer("Gather", groups, kept), writer("Gather", rows, kept), writer("Gather", sorted_scores, kept)
