"""Masks, keypoints and oriented boxes follow their boxes through every operation on `Detections`."""

import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

import besra
from tests.support.task_detections import IMAGE_SIZE, TASKS, build_detections, build_masks


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"xyxy": None}, "xyxy must be an array of numbers, not None"),
        ({"xyxy": [[0, 0, 1, 1], [0], [0]]}, "xyxy must be an array of numbers"),
        ({"class_id": ["cat"] * 3}, "class_id must be an array of numbers"),
        ({"class_id": [0.5, 1, np.nan]}, "class_id must be an array of integers"),
        ({"image_size": (64, 96, 3)}, r"image_size must be \(width, height\)"),
        ({"image_size": (64, 96)}, r"mask 1 has bounds \[39, 24, 78, 57\], which exceed"),
        ({"labels": "person"}, "labels must be a sequence"),
        ({"cropped_masks": build_masks()}, "besra.CroppedMasks.from_dense"),
        ({"cropped_masks": besra.CroppedMasks.from_dense(build_masks()[:2])}, "2 masks for 3 scores"),
        ({"keypoint_confidence": np.ones((3, 5))}, "one value for each of the keypoints"),
    ],
)
def test_invalid_fields_are_refused(fields, message):
    with pytest.raises(besra.Error, match=message):
        replace(build_detections("segment"), **fields)


def test_probabilities_are_not_masks():
    assert besra.CroppedMasks.from_dense(np.ones((1, 2, 3))).area.tolist() == [6]
    with pytest.raises(besra.Error, match="apply a threshold"):
        besra.CroppedMasks.from_dense(np.full((1, 2, 3), 0.1))


def test_lists_are_converted_to_the_declared_types():
    detections = besra.Detections([[0, 0, 4, 4]], [1], [2.0], np.array([9, 8]), ["cat"])
    assert (detections.xyxy.dtype, detections.confidence.dtype) == (np.float32, np.float32)
    assert (detections.class_id.dtype, detections.image_size, detections.label) == (np.int64, (9, 8), ["2"])
    assert besra.Detections([], [], [], (9, 8), xywhr=[]).xywhr.shape == (0, 5)


@pytest.mark.parametrize("task", TASKS)
def test_empty_detections_keep_their_row_shapes(task):
    detections = build_detections(task)
    empty = detections[detections.confidence > 1]
    for name in ("xyxy", "mask", "keypoints", "keypoint_confidence", "xywhr", "corners"):
        if (array := getattr(detections, name)) is not None:
            assert getattr(empty, name).shape == (0, *array.shape[1:])
    assert (empty.records(), empty.table(), len(empty.to_supervision())) == ([], detections.table()[:1], 0)


@pytest.mark.parametrize("task", TASKS)
def test_concatenation_reverses_indexing(task):
    detections = build_detections(task)
    parts = detections[0], detections[:0], replace(detections[1:], is_truncated=True)
    joined = besra.Detections.concatenate(iter(parts))
    assert joined.records() == detections.records() and joined.is_truncated


def test_incompatible_parts_cannot_be_concatenated():
    pose = build_detections("pose")
    for parts, message in [
        ([], "one or more Detections"),
        ([pose, build_detections("landmarks")], "differ in keypoints, keypoint_confidence"),
        ([pose, replace(pose, image_size=(9, 9), labels=["cat"])], "differ in image_size, labels"),
    ]:
        with pytest.raises(besra.Error, match=message):
            besra.Detections.concatenate(parts)


@pytest.mark.parametrize("task", TASKS)
def test_translation_moves_only_coordinates(task):
    detections = build_detections(task)
    moved = detections.translate(10, 3, (110, 70))
    np.testing.assert_allclose(moved.corners, detections.corners + np.array([10, 3]), atol=1e-4)
    np.testing.assert_equal(moved.keypoint_confidence, detections.keypoint_confidence)
    if detections.keypoints is not None:
        np.testing.assert_allclose(moved.keypoints, detections.keypoints + np.array([10, 3]), atol=1e-4)
    if task == "segment":
        np.testing.assert_equal(moved.mask, np.pad(build_masks(), [(0, 0), (3, 3), (10, 4)]))


def test_a_translated_result_does_not_keep_its_image():
    fields = vars(build_detections("detect")) | {"is_truncated": True}
    result = besra.Result(**fields, media_source=None, frame=0, decoded_frame=None, frame_rate=None)
    moved = result.translate(10, 3, (110, 70))
    assert type(moved) is besra.Detections and moved.is_truncated and moved.label == result.label


def test_corners_match_opencv():
    detections = build_detections("obb")
    for corners, (x, y, width, height, angle) in zip(
        detections.corners, detections.xywhr.tolist(), strict=True
    ):
        expected = cv2.boxPoints(((x, y), (width, height), np.degrees(angle)))  # from the bottom left
        np.testing.assert_allclose(corners, np.roll(expected, -1, 0), atol=1e-4)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_holds_only_the_selected_masks(protocol):
    words = np.random.default_rng(0).integers(0, 2**32, (100, 3, 64), np.uint32)  # as the kernel stores them
    masks = besra.CroppedMasks(np.tile([0, 0, *IMAGE_SIZE], (100, 1)), [x.T for x in words])
    selected = besra.Detections(masks.bounds, np.ones(100), np.zeros(100), IMAGE_SIZE, cropped_masks=masks)[7]
    content = pickle.dumps(selected, protocol)
    assert len(content) < 3 * words[7].nbytes and pickle.loads(content).records() == selected.records()
    assert (coco_mask.decode(selected.records()[0]["mask"]) == selected.mask[0]).all()


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.98, 1])
def test_rle_equals_that_of_the_dense_mask(density):
    masks = np.random.default_rng(0).random((20, 7, 19)) < density
    expected = coco_mask.encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))
    actual = besra.CroppedMasks.from_dense(masks).to_rle((19, 7))
    assert actual == [x | {"counts": x["counts"].decode()} for x in expected]


def test_the_table_summarizes_each_field():
    rows = {task: dict(zip(*build_detections(task)[0].table(), strict=True)) for task in TASKS}
    assert rows["segment"]["mask_area"] == build_masks()[0].sum()
    assert rows["landmarks"]["visible_keypoints"] == 5 < rows["pose"]["visible_keypoints"] < 17
    assert [rows["obb"][key] for key in ("width", "height", "degrees")] == [24, 10, 29]


def test_supervision_annotators_draw_each_field():
    import supervision

    def draw(annotator, converted):
        return annotator.annotate(np.zeros((*IMAGE_SIZE[::-1], 3), np.uint8), converted).any(2)

    segment, pose, obb = map(build_detections, ("segment", "pose", "obb"))
    assert (draw(supervision.MaskAnnotator(), segment.to_supervision()) == build_masks().any(0)).all()
    x, y = obb.corners.astype(int).T
    assert draw(supervision.OrientedBoxAnnotator(), obb.to_supervision())[y, x].all()
    points = supervision.KeyPoints.from_detections(pose.to_supervision())
    np.testing.assert_equal(points.keypoint_confidence, pose.keypoint_confidence)
    x, y = pose.keypoints[pose.is_keypoint_visible].astype(int).T
    assert draw(supervision.VertexAnnotator(radius=2), points)[y, x].all()
