"""YOLOX from an image to boxes with ONNX Runtime and OpenCV: python yolox_peer.py MODEL IMAGE"""

import os
import sys

import cv2
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported
import onnxruntime

SIDE = 416
CELLS = np.float32([(x, y, s) for s in (8, 16, 32) for y in range(SIDE // s) for x in range(SIDE // s)])


def open_session(model, threads=0):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def detect(session, frame, confidence=0.25):
    scale = SIDE / max(frame.shape[:2])
    resized = cv2.resize(frame, (round(frame.shape[1] * scale), round(frame.shape[0] * scale)))
    bottom_pad, right_pad = SIDE - resized.shape[0], SIDE - resized.shape[1]
    padded = cv2.copyMakeBorder(resized, 0, bottom_pad, 0, right_pad, cv2.BORDER_CONSTANT, value=(114,) * 3)
    rows = session.run(None, {"images": cv2.dnn.blobFromImage(padded)})[0][0]
    passes = rows[:, 4] > confidence
    rows, cells = rows[passes], CELLS[passes]
    sizes = np.exp(rows[:, 2:4]) * cells[:, 2:]
    xywh = np.hstack([(rows[:, :2] + cells[:, :2]) * cells[:, 2:] - sizes / 2, sizes]) / scale
    scores, classes = rows[:, 4] * rows[:, 5:].max(1), rows[:, 5:].argmax(1)
    kept = list(cv2.dnn.NMSBoxesBatched(xywh, scores, classes, confidence, 0.45))
    return xywh[kept], scores[kept], classes[kept]


if __name__ == "__main__":
    print(detect(open_session(sys.argv[1]), cv2.imread(sys.argv[2])))
