"""Shortcuts of NMS on the CPU, compared with the NumPy references."""

import numpy as np
import pytest

from besra import ops
from besra.graph.operators import DetectionOutput
from besra.graph.reference.nms import NmsParameters, run_nms


@pytest.mark.parametrize(("top_k", "keep_top_k"), [(40, 30), (200, 20), (200, -1)])
def test_a_single_class_is_selected_only_up_to_top_k(top_k, keep_top_k):
    random = np.random.default_rng(0)
    priors = ops.prior_boxes((24, 32), (96, 128), min_size=30, variance=[0.1, 0.1, 0.2, 0.2])
    loc, conf = random.normal(0, 1, (1, 24 * 32, 4)), random.integers(0, 500, (1, 24 * 32, 2)) / 500
    options = {"top_k": top_k, "keep_top_k": keep_top_k, "nms_threshold": 0.02}
    op = DetectionOutput(
        num_classes=2, share_location=True, background_label_id=0, code_type="CENTER_SIZE", **options
    )
    expected, _ = op.evaluate(np.float32(loc), np.float32(conf), priors)
    np.testing.assert_allclose(ops.detection_output(loc, conf, priors, **options), expected, atol=1e-6)


@pytest.mark.parametrize("threshold", [0.01, 0.25, 0.5, 0.9])
def test_pairs_just_above_the_threshold_are_found_in_different_leaves(threshold):
    """A shift along one axis, and a box at the edge of a larger one, are the extremes for shrunken bounds."""
    shift, width = (1 - threshold) / (1 + threshold) * 0.9999, threshold * 1.0001
    others = np.array([[shift, 0, 1 + shift, 1], [0, -shift, 1, 1 - shift], [0, 0, width, 1]])
    units = np.tile([0.0, 0, 1, 1], (len(others), 1))
    origins = 4.0 * np.arange(len(others))[:, None]
    boxes = np.float32(np.vstack([units + origins, others + origins]).repeat(16, axis=0))
    scores = np.float32(np.linspace(1, 0.1, len(boxes)))
    expected, _ = run_nms(boxes, scores, np.zeros(len(boxes)), NmsParameters(threshold), "hard")
    assert len(expected) == len(others)
    np.testing.assert_array_equal(ops.nms(boxes, scores, threshold), expected)
