"""Compares the outputs of an end-to-end export with `Detections`."""

import numpy as np

from besra import Detections
from besra.masks import CroppedMasks
from tests.support.onnx_cases import run_onnx_runtime

FLOAT_FIELDS = {
    "xyxy": 0.05,
    "confidence": 1e-4,
    "xywhr": 0.05,
    "keypoints": 0.05,
    "keypoint_confidence": 1e-4,
}
"""With their absolute tolerances."""


def run_exported_detector(model, image):
    outputs = run_onnx_runtime(model, {"image": image})
    if "mask_bounds" in outputs:
        bounds, pixels = outputs.pop("mask_bounds"), outputs.pop("mask_pixels")
        shapes = (bounds[:, 2:] - bounds[:, :2])[:, ::-1]
        *crops, remainder = np.split(pixels, shapes.prod(1).cumsum())
        assert pixels.dtype == bool and not remainder.size
        outputs["cropped_masks"] = CroppedMasks.from_crops(map(np.reshape, crops, shapes), bounds[:, :2])
    return Detections(**outputs, image_size=image.shape[1::-1])


def assert_same_fields(actual, expected):
    """Assert the same fields and order. A mask may differ where its logit is 0 to within rounding."""
    np.testing.assert_array_equal(actual.class_id, expected.class_id, strict=True)
    for name in [*FLOAT_FIELDS, "cropped_masks"]:
        assert (getattr(actual, name) is None) == (getattr(expected, name) is None), name
    for name, tolerance in FLOAT_FIELDS.items():
        if (array := getattr(expected, name)) is not None:
            np.testing.assert_allclose(
                getattr(actual, name), array, atol=tolerance, err_msg=name, strict=True
            )
    if (masks := expected.cropped_masks) is not None:
        np.testing.assert_array_equal(actual.cropped_masks.bounds, masks.bounds, strict=True)
        mismatch_count = sum((a != b).sum() for a, b in zip(actual.cropped_masks, masks, strict=True))
        assert mismatch_count <= 1e-4 * masks.area.sum()
