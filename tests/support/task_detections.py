"""Hand-built detections with masks, keypoints or oriented boxes."""

import cv2
import numpy as np

import besra

IMAGE_SIZE = (96, 64)
TASKS = ["detect", "segment", "pose", "landmarks", "obb"]


def build_masks():
    """Return a disk, a ring with an island and a separate part, and a bar of the image's full height."""
    masks = np.zeros((3, *IMAGE_SIZE[::-1]), np.uint8)
    cv2.circle(masks[0], (20, 40), 12, 1, cv2.FILLED)
    cv2.circle(masks[1], (55, 40), 14, 1, 3)
    masks[1, 38:43, 53:58] = masks[1, 30:40, 73:78] = masks[2, :, 85:] = 1
    return masks.astype(bool)


def build_detections(task):
    """Return three detections. "landmarks" has five keypoints without confidences, as face detectors do."""
    xyxy = np.float32([[8, 28, 33, 53], [39, 24, 78, 57], [85, 0, 96, 64]])
    fractions = np.random.default_rng(0).uniform(0.1, 0.9, (3, 17, 3))
    keypoints = xyxy[:, None, :2] + fractions[..., :2] * (xyxy[:, None, 2:] - xyxy[:, None, :2])
    xywhr = [(20, 40, 24, 10, 0.5), (58, 40, 30, 12, 2.0), (84, 20, 12, 8, 0)]
    if task == "obb":
        corners = np.array([cv2.boxPoints((x[:2], x[2:4], np.degrees(x[4]))) for x in xywhr])
        xyxy = np.hstack([corners.min(1), corners.max(1)])
    fields = {
        "detect": {},
        "segment": {"cropped_masks": besra.CroppedMasks.from_dense(build_masks())},
        "pose": {"keypoints": keypoints, "keypoint_confidence": fractions[..., 2]},
        "landmarks": {"keypoints": keypoints[:, :5]},
        "obb": {"xywhr": xywhr},
    }
    return besra.Detections(xyxy, [0.9, 0.7, 0.5], [0, 0, 0], IMAGE_SIZE, ["person"], **fields[task])
