"""The error that selects the layers to quantize, and the report's figures, on known changes."""

import math
from dataclasses import replace

import numpy as np
import pytest

from besra import Detections
from besra.detect.heads.protocol import DecodedRows
from besra.masks import CroppedMasks
from besra.quantization.prediction_error import compute_dense_error, compute_list_error
from besra.quantization.report import build_report

BOXES = np.float32([[0, 0, 32, 16], [32, 32, 64, 64]])
ROWS = DecodedRows(BOXES, np.float32([1, 0]), np.array([0, 1]))
with_both_heads = pytest.mark.parametrize("compute_error", [compute_dense_error, compute_list_error])


def measure_change(compute_error, rows, **changes):
    error, norm = compute_error(rows, rows._replace(**changes), (64, 64))
    return error / norm


@with_both_heads
def test_a_box_has_the_same_error_in_corner_and_rotated_form(compute_error):
    assert measure_change(compute_error, ROWS, boxes=np.add(BOXES, [3.2, 0, 3.2, 0])) == pytest.approx(
        2 * 0.1**2
    )
    for box in [16, 8, 32, 16, 0], [16, 8, 16, 32, math.pi / 2]:
        rows = ROWS._replace(boxes=np.array([box, [48, 48, 9, 9, 1]]))
        error = measure_change(compute_error, rows, boxes=np.add(rows.boxes, [3.2, 0, 0, 0, 0]))
        assert error == pytest.approx(2 * 0.1**2)


def test_an_angle_matters_more_for_a_thin_box():
    def measure_rotation(width, height):
        rows = ROWS._replace(boxes=np.array([[9, 9, width, height, 0.5]] * 2))
        return measure_change(compute_dense_error, rows, boxes=np.add(rows.boxes, [0, 0, 0, 0, 0.01]))

    assert measure_rotation(10, 10) == pytest.approx(0.01**2, rel=0.01)
    assert measure_rotation(100, 10) == pytest.approx(0.01**2 * 50, rel=0.01)


@with_both_heads
def test_keypoints_count_relative_to_their_box_and_by_confidence(compute_error):
    points, confidence = np.zeros((2, 2, 2)), np.array([[1.0, 0], [1, 1]])
    rows = ROWS._replace(keypoints=points, keypoint_confidence=confidence)
    assert measure_change(compute_error, rows, keypoints=np.add(points, [0, 1.6])) == pytest.approx(0.1**2)
    assert measure_change(compute_error, rows, keypoints=np.add(points, [[0, 0], [9, 9]])) == 0
    assert measure_change(compute_error, rows, keypoint_confidence=confidence * 0.9) == pytest.approx(0.005)


@with_both_heads
def test_masks_count_only_inside_boxes_with_a_score(compute_error):
    prototypes = np.full((1, 1, 16, 16), 20, np.float32)
    rows = ROWS._replace(coefficients=np.ones((2, 1), np.float32), prototypes=prototypes)
    inside, outside = prototypes.copy(), prototypes.copy()
    inside[..., :2, :4], outside[..., 4:, :], outside[..., 8:] = -20, -20, -20
    assert measure_change(compute_error, rows, prototypes=inside) == pytest.approx(0.25)
    assert measure_change(compute_error, rows, prototypes=outside) == 0
    assert measure_change(compute_error, rows, coefficients=np.float32([[-1], [1]])) == pytest.approx(1)


def test_a_reordered_box_list_with_shared_coefficients_has_no_error():
    prototypes = np.random.default_rng(0).normal(size=(1, 2, 16, 16))
    fields = BOXES.repeat(2, 0), np.float32([0.9, 0.2, np.nan, 0.7]), np.array([0, 1, 0, 1])
    rows = DecodedRows(*fields, coefficients=np.eye(2), prototypes=prototypes)
    reordered = DecodedRows(*(np.roll(x, 2, 0) for x in fields), None, None, np.eye(2)[::-1], prototypes)
    assert compute_list_error(rows, reordered, (64, 64))[0] == 0
    assert compute_list_error(rows, reordered._replace(coefficients=np.eye(2)), (64, 64))[0] > 0.1


def compare_detections(before, **changes):
    return build_report([(before, replace(before, **changes)), (before[:0], before[:0])], [], [])


def test_the_report_compares_the_fields_of_each_task():
    plain = Detections(np.float32([[0, 0, 30, 40]]), np.float32([0.9]), np.array([0]), (64, 64))
    assert compare_detections(plain)[-5:-1] == (1, 0, None, None)

    masks = CroppedMasks.from_crops([np.ones((40, 30))], [0, 0])
    report = compare_detections(replace(plain, cropped_masks=masks), cropped_masks=masks.translate(10, 0))
    assert report.mask_iou == 0.5

    pose = replace(plain, keypoints=np.zeros((1, 2, 2)), keypoint_confidence=np.float32([[1, 0]]))
    report = compare_detections(pose, keypoints=np.float32([[[3, 4], [30, 30]]]))
    assert report.keypoint_error == pytest.approx(0.1, rel=1e-4)
    assert compare_detections(replace(pose, keypoint_confidence=None)).keypoint_error == 0

    angle = math.atan2(3, 4)  # the long axis is (4, 3), so the box moves by a quarter of its length
    oriented = replace(plain, xywhr=np.float32([[20, 20, 20, 2, angle]]))
    report = compare_detections(oriented, xywhr=np.float32([[24, 23, 20, 2, angle]]))
    assert report.overlap == pytest.approx(0.6, rel=1e-4)


def test_an_empty_box_is_neither_lost_nor_new():
    boxes = np.float32([[0, 0, 30, 40], [5, 64, 9, 64]])
    found = Detections(boxes, np.float32([0.9, 0.8]), np.array([0, 0]), (64, 64))
    report = build_report([(found, found)], [], [])
    assert (report.boxes, report.found_again, report.new_boxes) == (1, 1, 0)
