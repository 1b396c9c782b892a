"""Keypoints and their confidences from a head that is a function."""

import numpy as np
import pytest

import besra


def create_detector(keypoints):
    boxes = [[0, 0, 8, 8], [0, 0, 8, 9], [20, 20, 30, 30]]
    graph = besra.Graph()
    graph.add(besra.graph.operators.Relu(), graph.input("x", (1, 3, 32, 32)))
    recipe = besra.Recipe(head=lambda *_: (boxes, [0.5, 0.6, 0.9], [0, 0, 0], keypoints), mean=0, scale=1)
    return besra.Detector(graph, recipe=recipe, threads=1)


def test_confidences_follow_their_boxes_and_are_not_rescaled():
    keypoints = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    detections = create_detector(keypoints)(np.zeros((64, 64, 3), np.uint8))
    assert detections.keypoints.tolist() == (2 * keypoints[[2, 1], :, :2]).tolist()
    assert detections.keypoint_confidence.tolist() == keypoints[[2, 1], :, 2].tolist()


def test_a_fourth_keypoint_column_is_rejected():
    with pytest.raises(besra.Error, match=r"\[N, K, 3\] with confidences; it returned"):
        create_detector(np.zeros((3, 2, 4)))(np.zeros((64, 64, 3), np.uint8))
