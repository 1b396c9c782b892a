"""Matches detections to ground-truth objects, by COCO's rules."""

import numpy as np

from besra.graph import Array
from besra.graph.reference.iou import iou

MATCH_IOU = 0.5
"""The minimum IoU of a detection and the object that it matches."""


def match_greedily(ious: Array) -> tuple[Array, Array]:
    """Return the matched rows and columns. Each row, in order, takes its best unmatched column."""
    unmatched = ious.copy()
    pairs = []
    for index, row in enumerate(unmatched):
        if row.max(initial=0) >= MATCH_IOU:
            pairs.append((index, best := row.argmax()))
            unmatched[:, best] = 0
    rows, columns = np.array(pairs, int).reshape(-1, 2).T
    return rows, columns


def match_detections(boxes: Array, objects: Array, crowds: Array) -> tuple[Array, Array]:
    """Return which `boxes`, sorted by score, are true positives, and which count: misses in crowds do not."""
    is_matched = np.zeros(len(boxes), bool)
    is_matched[match_greedily(compute_iou_matrix(boxes, objects))[0]] = True
    return is_matched, is_matched | ~is_in_crowd(boxes, crowds)


def is_in_crowd(boxes: Array, crowds: Array) -> Array:
    top_left = np.maximum(boxes[:, None, :2], crowds[:, :2])
    intersection = (np.minimum(boxes[:, None, 2:], crowds[:, 2:]) - top_left).clip(0).prod(2)
    return ((intersection > 0) & (intersection >= MATCH_IOU * get_box_sizes(boxes).prod(1)[:, None])).any(1)


def compute_iou_matrix(boxes: Array, others: Array) -> Array:
    with np.errstate(invalid="ignore"):  # 0 / 0 for two empty boxes
        return np.array([iou(other, boxes) for other in others]).reshape(len(others), len(boxes)).T


def get_box_sizes(boxes: Array) -> Array:
    return boxes[:, 2:] - boxes[:, :2]
