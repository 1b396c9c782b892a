"""The operators after NMS: rotated boxes, keypoints and masks."""

import cv2
import numpy as np
import pytest

from besra.detect.mask_tiles import read_masks
from besra.graph.operators.detections import (
    DecodeKeypoints,
    EncloseRotatedBoxes,
    GatherAttributes,
    GatherRotatedDetections,
    KeypointCoder,
)
from besra.graph.operators.masks import DecodeMasks
from tests.support.single_operator import run_kernel_and_reference

pytestmark = pytest.mark.any_device

TRANSFORM = np.float32([0, 8, 2.5, 2.5, 160, 80])  # a frame of 160x80, letterboxed into 64x48
KEPT = np.int64([7, 2, 8, 0, 2, 5, 5, 5, 5])


def assert_outputs_close(actual, expected):
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("count", [0, 5])
def test_rotated_boxes_are_mapped_to_the_frame_and_enclosed(count):
    boxes = np.float32(np.random.default_rng(0).uniform([0, 0, 1, 1, -4], [64, 48, 30, 30, 4], (9, 5)))
    operands = np.zeros(9, np.int32), KEPT, np.int32([count]), TRANSFORM, np.int64([3])
    actual, expected = run_kernel_and_reference(GatherRotatedDetections(), boxes, *operands)
    assert_outputs_close(actual, expected)
    assert_outputs_close(actual[:1], [(boxes[KEPT[:count]] - [0, 8, 0, 0, 0]) * [2.5, 2.5, 2.5, 2.5, 1]])

    actual, expected = run_kernel_and_reference(EncloseRotatedBoxes(), boxes, np.int32([count]))
    assert_outputs_close(actual, expected)
    corners = np.array([cv2.boxPoints((x[:2], x[2:4], np.degrees(x[4]))) for x in boxes.tolist()])
    assert_outputs_close(actual[:1], [np.hstack([corners.min(1), corners.max(1)])[:count]])


@pytest.mark.parametrize("count", [0, 5])
def test_attributes_come_from_the_anchor_of_each_kept_candidate(count):
    anchor_ids = np.split(np.arange(2 * 3 * 4 + 2 * 2), [24])
    grids = [ids.reshape(*grid, -1, 1) for ids, grid in zip(anchor_ids, [(3, 4), (2, 2)], strict=True)]
    levels = [np.float32(x + np.array([0, 0.25, 0.5])).reshape(1, *x.shape[:2], -1) for x in grids]
    anchor_indices = np.int32([27, 3, 23, 4, 5, 6, 7, 24, 0])
    actual, expected = run_kernel_and_reference(
        GatherAttributes(3),
        anchor_indices,
        KEPT,
        np.int32([count]),
        *(x.transpose(0, 3, 1, 2).copy() for x in levels),
    )
    kept_anchors = np.array([24, 23, 0, 27, 23])[:count]
    assert_outputs_close(actual, expected)
    assert_outputs_close(actual, [kept_anchors[:, None] + [0, 0.25, 0.5], kept_anchors, [count]])


@pytest.mark.parametrize("coder", [KeypointCoder(5, 0.1), KeypointCoder(17, 2, -0.5, "sigmoid", clip=True)])
def test_keypoints_match_the_reference(coder):
    random = np.random.default_rng(0)
    values, anchors = random.normal(0, 2, (9, coder.width)), random.uniform(1, 40, (9, 6))
    operands = np.float32(values), np.int32(KEPT), np.int32([5]), np.float32(anchors), TRANSFORM
    actual, expected = run_kernel_and_reference(DecodeKeypoints(coder), *operands)
    assert_outputs_close(actual, expected)
    assert actual[0].shape == (5, coder.count, 2)
    assert (actual[0].min() == 0) == coder.clip


def decode_masks(boxes, coefficients, prototypes, transform, page_size):
    """Return the dense masks of the kernel and of the reference."""
    op, count = DecodeMasks((64, 48), page_size), np.int32([len(boxes)])
    padded = [np.float32(np.vstack([x, np.full((1, x.shape[1]), 9)])) for x in (boxes, coefficients)]
    operands = *padded, count, np.float32(prototypes), transform

    def build_masks(index):
        def compute_page(first_tile):
            return run_kernel_and_reference(op, *operands, np.int64([first_tile]))[index][0]

        masks = read_masks(padded[0][:-1], compute_page(0), compute_page)
        dense = masks.to_dense(transform[4:].astype(int))
        assert masks.area.tolist() == dense.sum((1, 2)).tolist()
        return dense

    return build_masks(0), build_masks(1)


@pytest.mark.parametrize(
    ("frame_size", "channel_count", "page_size"),
    [((160, 80), 32, 99), ((160, 80), 19, 13), ((12, 6), 19, 13)],
)
def test_masks_match_opencv_resize_inside_their_boxes(frame_size, channel_count, page_size):
    random, (width, height) = np.random.default_rng(0), frame_size
    fractions = [
        [0, 0, 1, 1],
        [0.5, 0.5, 0.5, 0.9],
        [0.101, 0.21, 0.73, 0.97],
        [np.nan] * 4,
        [0.8, 0, 1, 0.3],
    ]
    boxes = np.array(fractions) * np.tile(frame_size, 2)
    coefficients = random.normal(size=(len(boxes), channel_count))
    prototypes = random.normal(size=(1, channel_count, 12, 16))
    transform = np.float32([0, 8, width / 64, height / 32, width, height])

    logits = np.tensordot(coefficients, prototypes[0, :, 2:10], 1)
    resized = np.array([cv2.resize(x, frame_size) for x in logits])
    centers = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))[:, :, None] + 0.5
    is_inside = ((centers >= boxes[:, :2]) & (centers < boxes[:, 2:])).all(3).transpose(2, 0, 1)
    is_certain = ~is_inside | (abs(resized) > 1e-3)
    for masks in decode_masks(boxes, coefficients, prototypes, transform, page_size):
        np.testing.assert_array_equal(masks[is_certain], (is_inside & (resized > 0))[is_certain])


def test_no_boxes_give_no_masks():
    for masks in decode_masks(np.zeros((0, 4)), np.zeros((0, 19)), np.ones((1, 19, 12, 16)), TRANSFORM, 13):
        assert masks.shape == (0, 80, 160)
