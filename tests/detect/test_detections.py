"""The fields of `Detections`."""

import numpy as np
import pytest

import besra

FIELDS = {
    "xyxy": np.float32([[0, 0, 4, 4], [5, 5, 9, 9]]),
    "confidence": np.float32([0.9, 0.4]),
    "class_id": np.array([1, 0]),
    "keypoints": np.arange(12, dtype=np.float32).reshape(2, 3, 2),
    "image_size": (9, 9),
}


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("confidence", [3], r"xyxy must have shape \[3, 4\] for 3 scores, not \[2, 4\]"),
        ("confidence", [2, 1], r"confidence must have shape \[2\]"),
        ("xyxy", [2, 5], r"xyxy must have shape \[2, 4\]"),
        ("class_id", [1], r"class_id must have shape \[2\]"),
        ("keypoints", [2, 3, 3], r"keypoints must have shape \[2, K, 2\]"),
    ],
)
def test_arrays_with_mismatched_shapes_are_refused(name, shape, message):
    with pytest.raises(besra.Error, match=message):
        besra.Detections(**FIELDS | {name: np.zeros(shape)})


def test_indexing_selects_rows_but_not_labels():
    selected = besra.Detections(**FIELDS, labels=np.array(["cat", "dog"]))[1]
    assert selected.keypoints.tolist() == FIELDS["keypoints"][1:].tolist()
    assert list(selected.labels) == ["cat", "dog"]


def test_keypoints_follow_their_boxes_in_supervision():
    converted = besra.Detections(**FIELDS).to_supervision()
    assert (
        converted[converted.confidence < 0.5].data["keypoints"].tolist() == FIELDS["keypoints"][1:].tolist()
    )
