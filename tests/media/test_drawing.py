"""Drawing and cropping masks, keypoints and oriented boxes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import besra
from besra.media.drawing import crop_detections
from tests.support.task_detections import IMAGE_SIZE, TASKS, build_detections, build_masks

GRAY = np.full((*IMAGE_SIZE[::-1], 3), 40, np.uint8)


def draw(detections, image=GRAY):
    return np.asarray(besra.annotate(image, detections)).astype(int)


def test_masks_are_translucent_and_change_only_their_pixels():
    segment, boxes = build_detections("segment"), draw(build_detections("detect"))
    is_uncovered = (boxes == GRAY).all(2)
    is_tinted = (draw(segment) != boxes).any(2)
    assert is_tinted.any() and (is_tinted == (build_masks().any(0) & is_uncovered)).all()
    assert np.isin((draw(segment, GRAY + 100) - draw(segment))[is_tinted], (54, 55, 56)).all()


@pytest.mark.parametrize(
    ("count", "confidence", "has_limb"), [(17, 0.9, True), (17, 0.4, False), (16, 0.9, False)]
)
def test_a_limb_joins_two_visible_keypoints_of_a_coco_person(count, confidence, has_limb):
    keypoints, confidences = np.zeros((1, count, 2)), np.zeros((1, count))
    keypoints[0, [5, 7]], confidences[0, [5, 7]] = (
        [(20, 40), (60, 40)],
        [0.9, confidence],
    )  # the left upper arm
    fields = {"keypoints": keypoints, "keypoint_confidence": confidences}
    is_drawn = (draw(besra.Detections([[0, 0, 95, 63]], [0.9], [0], IMAGE_SIZE, **fields)) != GRAY).any(2)
    assert is_drawn[40, [20, 40, 60]].tolist() == [True, has_limb, confidence > 0.5]


def test_an_oriented_box_is_drawn_instead_of_its_enclosing_box():
    box = build_detections("obb")[1]
    is_drawn = (draw(box) != GRAY).any(2)
    (x, y), (left, top, _, bottom) = box.corners[0].astype(int).T, box.xyxy[0].astype(int)
    assert is_drawn[y, x].all() and not is_drawn[bottom - 1, left + 18] and is_drawn[top - 5].sum() > 40


def test_a_label_does_not_hide_a_small_box():
    xyxy = [[10, 26, 40, 36], [10, 14, 40, 24]]
    image = draw(besra.Detections(xyxy, [0.9, 0.8], [0, 0], IMAGE_SIZE))
    assert (image[[19, 31], 25] == GRAY[0, 0]).all() and (image[38:48, 10] != GRAY[0, 0]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30, 0])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("task", TASKS)
def test_degenerate_geometry_is_drawn_and_cropped(task, value):
    detections = build_detections(task)
    for array in (detections.xyxy, detections.xywhr, detections.keypoints):
        if array is not None:
            array[0, :3] = value
    if task == "segment":
        detections = replace(detections, cropped_masks=besra.CroppedMasks.from_dense(build_masks() & False))
    assert draw(detections).shape == GRAY.shape and (draw(detections[:0]) == GRAY).all()
    assert all(1 <= min(x.size) <= max(x.size) < 500 for x in crop_detections(GRAY, detections))


@pytest.mark.parametrize("xywhr", [(48, 32, 40, 20, 0.5), (48, 32, 21, 30, 2.5), (4, 60, 40, 20, -0.3)])
def test_an_oriented_crop_is_upright_and_black_outside_the_image(xywhr):
    x, y, width, height, angle = xywhr
    rows, columns = np.indices(GRAY.shape[:2])
    image = np.dstack([2 * columns + 9, 3 * rows + 9, rows + columns + 9]).astype(np.uint8)
    corners = cv2.boxPoints(((x, y), (width, height), np.degrees(angle)))
    detections = besra.Detections([[*corners.min(0), *corners.max(0)]], [1], [0], IMAGE_SIZE, xywhr=[xywhr])
    matrix = cv2.getRotationMatrix2D((x - 0.5, y - 0.5), np.degrees(angle), 1)
    matrix[:, 2] += (width / 2 - x, height / 2 - y)
    expected, coverage = (cv2.warpAffine(a, matrix, (width, height)) for a in (image, np.ones(rows.shape)))
    actual = np.asarray(crop_detections(image, detections)[0])[..., ::-1].astype(int)
    assert abs(actual - expected)[coverage % 1 == 0].max() <= 2
