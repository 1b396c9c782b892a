"""Precision and recall of the built-in people detector, with its defaults and with nearby settings.

A box is correct at an IoU of 0.5. Only upright people at least 60 pixels tall count towards recall, and
others are ignored. The video is model-labelled, by YOLOv8n; coco128 has COCO's own labels.
"""

from dataclasses import replace

import cv2
import numpy as np
from timing import SHARED

import besra
from besra import hog, ops


def load_video():
    teacher = besra.Detector(
        SHARED / "models/onnx-ultralytics/yolov8n.onnx", classes=0, confidence=0.35, size=(1024, 768)
    )
    capture = cv2.VideoCapture(str(SHARED / "images/video/768x576.avi"))
    frames = [(frame, teacher(frame).xyxy) for frame in (capture.read()[1] for _ in range(100))]
    return frames[:50:3], frames[50::2]


def load_coco():
    images = []
    for path in sorted((SHARED / "images/coco128/images").glob("*.jpg")):
        image, labels = cv2.imread(str(path)), path.parents[1] / "labels" / f"{path.stem}.txt"
        rows = np.array(labels.read_text().split() if labels.exists() else [], float).reshape(-1, 5)
        images.append(
            (image, ops.box_convert(rows[rows[:, 0] == 0, 1:] * (image.shape[1::-1] * 2), "cxcywh", "xyxy"))
        )
    return images[::2], images[1::2]


def format_scores(detector, examples):
    true_positives = false_positives = expected = 0
    for image, people in examples:
        width, height = (people[:, 2:] - people[:, :2]).T
        is_required, ious = height >= np.maximum(60, 1.8 * width), ops.box_iou(detector(image).xyxy, people)
        matched = {row.argmax() for row in ious if row.max(initial=0) >= 0.5}
        true_positives, expected = (
            true_positives + is_required[list(matched)].sum(),
            expected + is_required.sum(),
        )
        false_positives += len(ious) - len(matched)
    precision = true_positives / max(1, true_positives + false_positives)
    return f"precision {precision:.2f} recall {true_positives / expected:.2f}"


SETTINGS = {
    "defaults": {},
    **{f"confidence {x}": {"confidence": x} for x in (0.05, 0.1, 0.5)},
    **{f"size {x}": {"size": x} for x in (768, 1280)},
    **{f"iou {x}": {"iou": x} for x in (0.15, 0.45)},
    "stride 8": {"model": hog.people()},
    "Daimler": {"model": replace(hog.people("daimler"), window_stride=4)},
}
for name, splits in {"video": load_video(), "coco128": load_coco()}.items():
    for setting, keywords in SETTINGS.items():
        tuning, held_out = (format_scores(besra.Detector(**keywords), split) for split in splits)
        print(f"{name:8} {setting:16} for tuning: {tuning}   held out: {held_out}", flush=True)
