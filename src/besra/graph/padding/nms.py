"""ONNX's NonMaxSuppression as a compaction of the candidates, followed by `Nms`."""

import numpy as np

from besra.graph import operators as ops
from besra.graph.graph import Pin
from besra.graph.operator import FLOAT
from besra.graph.operators.nms import INT32, MAX_CANDIDATES, Nms
from besra.graph.operators.padding import WidenFloats
from besra.graph.padding.context import PaddedTensor, Padder, require_equal_lengths
from besra.graph.padding.indexing import find_nonzero, gather_along_axis, unravel_indices
from besra.graph.padding.lengths import Length, get_upper_bound
from besra.graph.rewrite import decline_unless


def pad_non_max_suppression(
    padder: Padder,
    op: ops.NonMaxSuppression,
    boxes: PaddedTensor,
    scores: PaddedTensor,
    max_boxes: PaddedTensor | None = None,
    iou_threshold: PaddedTensor | None = None,
    min_score: PaddedTensor | None = None,
) -> PaddedTensor:
    scalars = max_boxes, iou_threshold, min_score
    op.infer_shapes(boxes.pin.tensor, scores.pin.tensor, *(x and x.pin.tensor for x in scalars))
    require_equal_lengths([boxes.lengths, (scores.lengths[0], scores.lengths[2], 4)])
    decline_unless(not any(x and x.dynamic_axes for x in scalars), "a threshold has a dynamic axis")
    decline_unless(scores.pin.tensor.size <= MAX_CANDIDATES, "there may be too many candidates")
    image_count, class_count, box_count = scores.pin.shape
    limit = padder.get_elements(max_boxes).item() if max_boxes else 0
    limit, group_count = padder.minimum(padder.maximum(limit, 0), box_count), image_count * class_count
    if not (capacity := group_count * get_upper_bound(limit)):
        return padder.expand(np.int64(0), [0, 3])

    threshold = padder.reshape(min_score.pin, []).pin if min_score else scores.pin
    passes = padder.add(ops.Greater() if min_score else ops.Equal(), scores.pin, threshold)
    candidates = find_nonzero(padder, PaddedTensor(passes, scores.lengths))
    groups, rows = _split_indices(padder, candidates, group_count, box_count)
    if image_count > 1:
        images = padder.add(ops.Div(), groups.pin, np.int64(class_count))
        first_rows = padder.add(ops.Mul(), images, np.int64(box_count))
        rows = padder.add_padded(rows.lengths, ops.Add(), rows.pin, first_rows)
    corners = padder.reshape(_convert_to_corners(padder, op, boxes.pin), [image_count * box_count, 4])
    flat_scores = padder.reshape(scores.pin, [scores.pin.tensor.size])
    kept = padder.add(
        Nms(class_count=group_count if group_count > 1 else None),
        gather_along_axis(padder, corners, rows, 0).pin,
        gather_along_axis(padder, flat_scores, candidates, 0).pin,
        padder.add_count(*candidates.lengths),
        _add_parameters(padder, iou_threshold, limit),
        padder.add(ops.Cast(INT32), groups.pin) if group_count > 1 else None,
    )
    kept_indices = gather_along_axis(padder, candidates, padder.import_tensor(kept, capacity), 0)
    coordinates = unravel_indices(padder, kept_indices, scores.pin.shape)
    return padder.add_padded(coordinates.lengths[::-1], ops.Transpose(), coordinates.pin)


def _split_indices(padder: Padder, indices: PaddedTensor, *shape: int) -> list[PaddedTensor]:
    """Return the coordinates of flat `indices` along each axis of `shape`."""
    coordinates = unravel_indices(padder, indices, shape).pin
    return [
        padder.add_padded(indices.lengths, ops.Gather(), coordinates, np.int64(axis))
        for axis in range(len(shape))
    ]


def _convert_to_corners(padder: Padder, op: ops.NonMaxSuppression, boxes: Pin) -> Pin:
    a, b = padder.add(ops.Split(-1, 2), boxes).layer.outputs
    if op.center_point_box:
        half_size = padder.add(ops.Mul(), b, np.float32(0.5))
        a, b = padder.add(ops.Sub(), a, half_size), padder.add(ops.Add(), a, half_size)
    return padder.add(ops.Concat(-1), padder.add(ops.Min(), a, b), padder.add(ops.Max(), a, b))


def _add_parameters(padder: Padder, iou_threshold: PaddedTensor | None, limit: Length) -> Pin:
    """Return the `NmsParameters` of hard NMS."""
    threshold = iou_threshold.pin if iou_threshold else padder.add_constant(np.float32(0))
    # With a negative threshold even disjoint boxes suppress, which the kernels never test.
    is_negative = padder.import_boolean(padder.add(ops.Less(), threshold, np.float32(0)))
    limit = padder.select(is_negative, padder.minimum(limit, 1), limit)
    values = padder.reshape(threshold, [1]).pin, padder.add(ops.Cast(FLOAT), padder.add_lengths([limit]))
    return padder.add(WidenFloats(), padder.add(ops.Concat(0), *values, np.array([1, 0], FLOAT)))
