"""The IoU of rotated AP, against OpenCV."""

import cv2
import numpy as np

from besra.evaluation.polygon_iou import compute_polygon_ious

SQUARE = np.array([[[0.0, 0], [4, 0], [4, 4], [0, 4]]])


def build_boxes(rng, count):
    parameters = rng.uniform([0, 0, 2, 2, -180], [60, 60, 50, 50, 180], (count, 5))
    return np.array([cv2.boxPoints((x[:2], x[2:4], x[4])) for x in parameters.tolist()])


def test_iou_with_quadrilaterals_equals_opencv():
    rng = np.random.default_rng(0)
    boxes = build_boxes(rng, 30)
    angles = np.sort(rng.uniform(0, 2 * np.pi, (20, 4)))
    convex = np.float32(30 + 25 * np.stack([np.cos(angles), np.sin(angles)], 2))
    intersections = np.array([[cv2.intersectConvexConvex(a, b)[0] for b in convex] for a in boxes])
    box_areas, areas = (np.array([cv2.contourArea(x) for x in polygons]) for polygons in (boxes, convex))
    is_crowd = np.arange(len(convex)) % 5 == 0
    expected = intersections / (box_areas[:, None] + np.where(is_crowd, 0, areas - intersections))
    assert (expected > 0).sum() > 300
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [0, 1, 3, 2], [0, 2, 1, 3]):  # the last two have crossed edges
        actual = compute_polygon_ious(boxes.astype(float), convex[:, order].astype(float), is_crowd)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_concave_identical_and_degenerate_polygons():
    concave, point, line = [[0, 0], [4, 0], [1, 1], [0, 4]], [[1, 1]] * 4, [[0, 0], [4, 4]] * 2
    boxes = np.array([SQUARE[0], point, np.full((4, 2), np.nan)])
    actual = compute_polygon_ious(boxes, np.array([concave, SQUARE[0], point, line]), np.zeros(4, bool))
    assert actual.tolist() == [[0.25, 1, 0, 0], [0] * 4, [0] * 4]
