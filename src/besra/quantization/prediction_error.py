"""The squared error between a float model's predictions for an image and a quantized model's, and its norm.

Each row's error is that of its score, plus its squared score times the relative errors of its box, keypoints
and mask. So an edge that moves by 1% of its box counts as much as a score that changes by 1%. All terms are
quadratic in small changes, which makes the errors of different layers roughly additive.
"""

from collections.abc import Sequence

import numpy as np

from besra.corners import compute_xywhr_corners
from besra.detect.heads.protocol import DecodedRows
from besra.detect.recipe import Size
from besra.graph import Array
from besra.graph.operators.heads import apply_activation

COMPARED_BOX_COUNT = 100
"""The number of top rows of a box list that are compared, and of masks for any head."""


def compute_dense_error(expected: DecodedRows, actual: DecodedRows, input_size: Size) -> tuple[float, float]:
    """Compare the rows that have equal indices."""
    weights = expected.scores**2
    errors = _compute_point_errors(expected.boxes, *(_compute_corners(x.boxes) for x in (expected, actual)))
    errors = errors.mean(1)
    if expected.keypoints is not None:
        errors += _compute_keypoint_errors(expected, actual)
    if expected.coefficients is not None:
        errors += _estimate_mask_error(expected, actual, input_size)
    return float(((actual.scores - expected.scores) ** 2).sum() + weights @ errors), float(weights.sum())


def compute_list_error(expected: DecodedRows, actual: DecodedRows, input_size: Size) -> tuple[float, float]:
    """Compare each top box with the nearest of its class, since a small change reorders a box list."""
    expected, actual = (DecodedRows._make([*map(np.nan_to_num, x[:3]), *x[3:]]) for x in (expected, actual))
    top = _take_rows(expected, _find_top_rows(expected))
    distances = abs(top.boxes[:, None] - actual.boxes).sum(2)
    is_same_class = top.class_indices[:, None] == actual.class_indices
    nearest = _take_rows(actual, np.where(is_same_class, distances, np.inf).argmin(1))
    nearest = nearest._replace(scores=nearest.scores * is_same_class.any(1))
    return compute_dense_error(top, nearest, input_size)


def compute_tensor_error(expected: Sequence[Array], actual: Sequence[Array]) -> tuple[float, float]:
    """Compare the raw outputs, for a model whose head is a Python function."""
    pairs = [(a.astype(float), b) for a, b in zip(expected, actual, strict=True)]
    errors = [
        min(1, ((a - b) ** 2).mean() / a.var()) if a.shape == b.shape else 1
        for a, b in pairs
        if a.size and a.var()
    ]
    return float(sum(errors)), len(errors)


def _find_top_rows(rows: DecodedRows) -> Array:
    return np.argsort(-rows.scores)[:COMPARED_BOX_COUNT]


def _take_rows(rows: DecodedRows, indices: Array) -> DecodedRows:
    """Consecutive rows may share an entry of a field, as a DETR's classes share mask coefficients."""
    fields = rows._replace(prototypes=None)
    taken = DecodedRows._make(x if x is None else x[indices * len(x) // len(rows.scores)] for x in fields)
    return taken._replace(prototypes=rows.prototypes)


def _compute_corners(boxes: Array) -> Array:
    """Return [N, corner, (x, y)]: two corners of an axis-aligned box, or four of a rotated one."""
    return boxes.reshape(-1, 2, 2) if boxes.shape[1] == 4 else compute_xywhr_corners(boxes)


def _compute_point_errors(boxes: Array, expected: Array, actual: Array) -> Array:
    """Return [N, points]: the squared shifts along the axes of `boxes`, as fractions of their sides.

    They are doubled, so that their mean over a box's corners is the sum over its four edges.
    """
    x, y = np.moveaxis(actual - expected, 2, 0)
    if boxes.shape[1] == 4:
        sides = boxes[:, 2:] - boxes[:, :2]
    else:
        sides, cos, sin = boxes[:, 2:4], np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
        x, y = x * cos + y * sin, y * cos - x * sin
    return 2 * (np.fmin((x / sides[:, :1]) ** 2, 1) + np.fmin((y / sides[:, 1:]) ** 2, 1))


def _compute_keypoint_errors(expected: DecodedRows, actual: DecodedRows) -> Array:
    """A keypoint's confidence, if it has one, has the role of a box's score."""
    assert expected.keypoints is not None and actual.keypoints is not None
    errors = _compute_point_errors(expected.boxes, expected.keypoints, actual.keypoints)
    confidence, new_confidence = expected.keypoint_confidence, actual.keypoint_confidence
    if confidence is not None and new_confidence is not None:
        errors = np.fmin((new_confidence - confidence) ** 2, 1) + confidence**2 * errors
    return errors.mean(1)


def _estimate_mask_error(expected: DecodedRows, actual: DecodedRows, input_size: Size) -> float:
    """Return the relative error of the top masks' probabilities in their boxes, averaged by squared score."""
    indices = _find_top_rows(expected)
    expected, actual = _take_rows(expected, indices), _take_rows(actual, indices)
    logits = [_compute_mask_logits(x) for x in (expected, actual)]
    _, height, width = logits[0].shape
    corners = (np.nan_to_num(expected.boxes).reshape(-1, 2, 2) / input_size).clip(0, 1) * (width, height)
    bounds = np.hstack([np.floor(corners[:, 0]), np.ceil(corners[:, 1])]).astype(int)
    errors = []
    for index, (left, top, right, bottom) in enumerate(bounds):
        mask, new_mask = (apply_activation("sigmoid", x[index, top:bottom, left:right]) for x in logits)
        errors.append(np.fmin(((new_mask - mask) ** 2).sum() / max((mask**2).sum(), 1), 1))
    weights = expected.scores**2
    return float(weights @ errors / (weights.sum() + 1e-30))


def _compute_mask_logits(rows: DecodedRows) -> Array:
    assert rows.coefficients is not None and rows.prototypes is not None
    return np.tensordot(rows.coefficients, rows.prototypes[0], 1)
