"""Contours of masks, compared with OpenCV's."""

import cv2
import numpy as np
import pytest

from besra.results.polygons import trace_polygon

MASKS = {
    "checkerboard": np.indices((9, 40)).sum(0) % 2 == 0,
    "full": np.ones((3, 70), bool),
    "sparse": np.random.default_rng(0).random((30, 45)) < 0.2,
    "dense": np.random.default_rng(1).random((30, 45)) < 0.7,
}


@pytest.mark.parametrize("name", MASKS)
def test_the_vertices_are_those_of_all_outer_and_inner_contours(name):
    contours, _ = cv2.findContours(MASKS[name].astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    expected = set(map(tuple, np.concatenate(contours)[:, 0].tolist()))
    assert set(map(tuple, trace_polygon(MASKS[name]).tolist())) == expected
