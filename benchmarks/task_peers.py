"""Masks, keypoints and oriented boxes round a peer engine, as a careful user writes them.

Each decoder thresholds first, and computes a mask only inside its box.
"""

import os
from functools import partial

import cv2
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
CONFIDENCE, IOU, MAX_DETECTIONS = 0.25, 0.7, 300


def open_onnx_runtime(path, side):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for name, length in {"batch": 1, "height": side, "width": side}.items():
        options.add_free_dimension_override_by_name(name, length)
    session = onnxruntime.InferenceSession(path, options)
    return lambda blob: session.run(None, {"images": blob})


def open_openvino(path, side):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape([1, 3, side, side])
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda blob: request.infer([blob], share_inputs=True, share_outputs=True).to_tuple()


def predict(forward, frame, side, task, class_count):
    """Return the fields of `Detections` by name. The masks are a list of crops."""
    frame_size = np.array(frame.shape[1::-1])
    resized = np.rint(frame_size * min(side / frame_size)).astype(int)
    origin, scale = (side - resized) // 2, frame_size / resized
    (left, top), (right, bottom) = origin, side - resized - origin
    image = cv2.resize(frame, tuple(resized))
    image = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(114,) * 3)
    table, *prototypes = forward(cv2.dnn.blobFromImage(image, 1 / 255, swapRB=True))

    boxes, scores, class_ids, extras = select_rows(table[0], class_count, task)
    result = {"confidence": scores, "class_id": class_ids}
    if task == "obb":
        return result | {"xywhr": np.hstack([(boxes[:, :2] - origin) * scale, boxes[:, 2:] * scale, extras])}
    result["xyxy"] = ((boxes.reshape(-1, 2, 2) - origin) * scale).clip(0, frame_size).reshape(-1, 4)
    if task == "pose":
        points = extras.reshape(-1, 17, 3)
        keypoints = ((points[..., :2] - origin) * scale).clip(0, frame_size)
        return result | {"keypoints": keypoints, "keypoint_confidence": points[..., 2]}
    stride = side / prototypes[0].shape[3]
    decode = partial(decode_mask, prototypes[0][0], 1 / (scale * stride), origin / stride)
    return result | {"masks": list(map(decode, result["xyxy"], extras))}


def select_rows(table, class_count, task):
    """Return the boxes, scores, class ids and extra columns that pass the threshold and NMS."""
    if len(table) == MAX_DETECTIONS:  # YOLO26 outputs final rows
        rows = table[table[:, 4] > CONFIDENCE]
        return rows[:, :4], rows[:, 4], rows[:, 5].astype(int), rows[:, 6:]
    rows = table[:, table[4 : 4 + class_count].max(0) > CONFIDENCE].T
    boxes, class_scores, extras = np.split(rows, [4, 4 + class_count], axis=1)
    scores, class_ids = class_scores.max(1), class_scores.argmax(1)
    if task == "obb":
        kept = suppress_rotated(boxes, extras[:, 0], scores, class_ids)
    else:
        boxes[:, :2] -= boxes[:, 2:] / 2
        kept = np.array(cv2.dnn.NMSBoxesBatched(boxes, scores, class_ids, 0, IOU), int)
        boxes[:, 2:] += boxes[:, :2]
    return (x[kept[:MAX_DETECTIONS]] for x in (boxes, scores, class_ids, extras))


def suppress_rotated(boxes, angles, scores, class_ids):
    """Fast NMS by ProbIoU, on only the pairs of one class whose centers are near."""
    order = np.argsort(-scores)
    (x, y, width, height), angles, class_ids = boxes[order].T, angles[order], class_ids[order]
    radii = np.hypot(width, height) / 2
    is_near = (
        (abs(x[:, None] - x) < radii) & (abs(y[:, None] - y) < radii) & (class_ids[:, None] == class_ids)
    )
    i, j = np.nonzero(np.triu(is_near, 1))
    u, v, cos, sin = width**2 / 12, height**2 / 12, np.cos(angles), np.sin(angles)
    covariances = np.array([u * cos**2 + v * sin**2, u * sin**2 + v * cos**2, (u - v) * cos * sin])
    (a, b, c), dx, dy = covariances[:, i] + covariances[:, j], x[i] - x[j], y[i] - y[j]
    determinants = a * b - c * c
    distances = (a * dy**2 + b * dx**2 - 2 * c * dx * dy) / (4 * determinants)
    distances += np.log(determinants / (4 * np.sqrt(u[i] * v[i] * u[j] * v[j]))) / 2
    return np.delete(order, j[1 - np.sqrt(1 - np.exp(-distances.clip(0))) > IOU])


def decode_mask(prototypes, slope, origin, box, coefficients):
    start, stop = np.ceil(box.reshape(2, 2) - 0.5).astype(int)
    if (stop <= start).any():
        return np.zeros((stop - start)[::-1].clip(0), bool)
    first, last = ((x + 0.5) * slope + origin - 0.5 for x in (start, stop - 1))
    low, high = first.clip(0).astype(int), last.astype(int) + 2
    logits = np.tensordot(coefficients, prototypes[:, low[1] : high[1], low[0] : high[0]], 1)
    matrix, flags = np.column_stack([np.diag(slope), first - low]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return (
        cv2.warpAffine(logits, matrix, tuple(stop - start), flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0
    )
