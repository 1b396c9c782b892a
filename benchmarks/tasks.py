"""Times masks, keypoints and oriented boxes from a frame to finished results, on one thread.

    python benchmarks/tasks.py [MODEL_NAME ...]

The peers are ONNX Runtime and, if it is installed, OpenVINO, each inside the script of `task_peers.py`.
"""

import sys
from functools import partial
from importlib.util import find_spec

import cv2
import numpy as np
from task_peers import open_onnx_runtime, open_openvino, predict
from timing import IMAGE_DIRECTORY, SHARED, print_times, time_interleaved

import besra

TRAINED = SHARED / "models/trained"
MODEL_NAMES = ["yolo11n-seg", "yolo26n-seg", "yolo11n-pose", "yolo11n-obb"]
FRAME_SIZE, UHD_SIZE = (1280, 720), (3840, 2160)


def create_frames(task):
    """The crowd has objects in every row. The empty frame is blurred beyond recognition."""
    if task == "obb":
        crowd = cv2.imread(TRAINED / "yolo11n-obb/aerial.jpg")
        photo = crowd[:360, :640]
    else:
        photo = cv2.imread(IMAGE_DIRECTORY / ("dog.jpg" if task == "segment" else "person.jpg"))
        crowd = np.tile(cv2.imread(IMAGE_DIRECTORY / "street_pedestrians.png")[140:335, 210:370], (3, 6, 1))
    frames = {"photo": photo, "crowd": crowd, "empty": cv2.resize(photo, (2, 2))}
    return {name: cv2.resize(x, FRAME_SIZE) for name, x in frames.items()} | {
        "4K": cv2.resize(photo, UHD_SIZE)
    }


def assert_same_results(actual, expected):
    """Require the same detections, within a pixel, and nearly equal masks."""
    box_field = "xyxy" if actual.xywhr is None else "xywhr"
    assert len(actual) == len(expected["confidence"]), (len(actual), len(expected["confidence"]))
    if not len(actual):
        return
    distances = abs(getattr(actual, box_field)[:, None] - expected[box_field]).max(2)
    rows = (distances + abs(actual.class_id[:, None] - expected["class_id"])).argmin(1)
    for name in expected.keys() - {"masks"}:
        np.testing.assert_allclose(getattr(actual, name), expected[name][rows], atol=1, err_msg=name)
    if "masks" in expected:
        areas = [expected["masks"][row].sum() for row in rows]
        np.testing.assert_allclose(actual.cropped_masks.area, areas, rtol=0.05, atol=20)


def benchmark_model(name):
    path = TRAINED / name / f"{name}.onnx"
    detector = besra.Detector(path, threads=1)
    side, task, class_count = detector.recipe.size[0], detector.recipe.task, len(detector.recipe.labels)
    openers = {"onnxruntime": open_onnx_runtime} | (
        {"openvino": open_openvino} if find_spec("openvino") else {}
    )
    peers = {peer: open_peer(path, side) for peer, open_peer in openers.items()}
    for scene, frame in create_frames(task).items():
        engines = {peer: partial(predict, x, frame, side, task, class_count) for peer, x in peers.items()}
        assert_same_results(detections := detector(frame), engines["onnxruntime"]())
        times = time_interleaved(engines | {"besra": partial(detector, frame)}, round_count=7, seconds=0.4)
        print_times(f"{name}, {scene}, {len(detections)} objects", times)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    for model_name in sys.argv[1:] or MODEL_NAMES:
        benchmark_model(model_name)
