"""`besra.ops` on one thread, beside OpenCV 4 where it has the same operator: python benchmarks/boxes.py"""

import sys

import cv2
import numpy as np
from onnx import TensorProto, helper
from timing import print_times, time_interleaved

from besra import ops

cv2.setNumThreads(1)
random = np.random.default_rng(0)


def generate_clustered(count):
    """Ten candidates for each object, at the density of a crowded image."""
    shape, side = (count // 10, 2), max(640, 25 * count**0.5)
    sizes = random.uniform(20, 120, shape).repeat(10, 0)
    corners = random.uniform(0, side, shape).repeat(10, 0) + random.normal(0, 0.1, sizes.shape) * sizes
    return random.permutation(
        np.float32(np.hstack([corners, corners + sizes * random.lognormal(0, 0.1, sizes.shape)]))
    )


def generate_scattered(count):
    corners = random.uniform(0, 100 * count**0.5, (count, 2))
    return np.float32(np.hstack([corners, corners + random.uniform(20, 120, (count, 2))]))


def time_box_lists():
    for count in (100, 1000, 10_000):
        boxes, scores = generate_clustered(count), random.uniform(0.01, 1, count).astype(np.float32)
        xywh, classes = ops.box_convert(boxes, "xyxy", "xywh"), random.integers(0, 20, count, np.int32)
        float64_xywh, integer_xywh = xywh.astype(float), xywh.astype(np.int32)
        rotated = np.float32(
            np.column_stack([ops.box_convert(boxes, "xyxy", "cxcywh"), random.normal(30, 10, count)])
        )
        rectangles = [((x, y), (w, h), -angle) for x, y, w, h, angle in rotated.tolist()]
        cases = {
            "batched_nms": (
                lambda: cv2.dnn.NMSBoxesBatched(float64_xywh, scores, classes, 0, 0.5),
                lambda: ops.batched_nms(boxes, scores, classes, 0.5, threads=1),
            ),
            "soft_nms": (
                lambda: cv2.dnn.softNMSBoxes(integer_xywh, scores, 0.001, 0.3),
                lambda: ops.soft_nms(boxes, scores),
            ),
            "nms_rotated": (
                lambda: cv2.dnn.NMSBoxesRotated(rectangles, scores, 0, 0.5),
                lambda: ops.nms_rotated(rotated, scores, 0.5),
            ),
        }
        for name, (peer_engine, besra_engine) in cases.items():
            print_times(
                f"{name}, {count} boxes",
                time_interleaved({"opencv": peer_engine, "besra": besra_engine}, round_count=3),
            )
        print_times(
            f"box_iou, {count} by 100",
            time_interleaved(
                {
                    "numpy": lambda: iou(boxes, boxes[:100]),
                    "besra": lambda: ops.box_iou(boxes, boxes[:100], threads=1),
                }
            ),
        )


def iou(a, b):
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.T[..., None], b.T.copy()
    width, height = np.minimum(ax2, bx2) - np.maximum(ax1, bx1), np.minimum(ay2, by2) - np.maximum(ay1, by1)
    intersection = np.maximum(width, 0) * np.maximum(height, 0)
    return intersection / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection)


def generate_scores(rows, classes, is_dense):
    """Softmax outputs. Sparse ones are background except in one row of fifty; dense ones are uniform."""
    logits = random.normal(0, 0.5 if is_dense else 1, (rows, classes))
    if not is_dense:
        logits[:, 0] += np.where(random.random(rows) < 0.02, 2, 10)
    return np.float32(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))


def build_opencv_layer(inputs, options):
    value_infos = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()
    ]
    node = helper.make_node("DetectionOutput", list(inputs), ["rows"], **options)
    model = helper.make_model(
        helper.make_graph(
            [node], "ssd", value_infos, [helper.make_tensor_value_info("rows", TensorProto.FLOAT, [])]
        )
    )
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    for name, x in inputs.items():
        net.setInput(cv2.Mat(x, wrap_channels=False), name)
    return net.forward


def time_detection_output():
    levels = zip(
        (38, 19, 10, 5, 3, 1), (30, 60, 111, 162, 213, 264), ([2], *[[2, 3]] * 3, [2], [2]), strict=True
    )
    variance = (0.1, 0.1, 0.2, 0.2)
    priors = np.dstack(
        [
            ops.prior_boxes(
                (n, n), (300, 300), min_size=m, max_size=m + 50, aspect_ratio=r, variance=variance
            )
            for n, m, r in levels
        ]
    )
    for classes in (21, 81):
        for is_dense in (False, True):
            loc, conf = (
                random.normal(0, 1, (1, 8732 * 4)).astype(np.float32),
                generate_scores(8732, classes, is_dense).reshape(1, -1),
            )
            options = {
                "num_classes": classes,
                "share_location": 1,
                "background_label_id": 0,
                "code_type": "CENTER_SIZE",
            }
            options |= {"nms_threshold": 0.45, "top_k": 400, "keep_top_k": 200, "confidence_threshold": 0.01}
            peer_engine = build_opencv_layer({"loc": loc, "conf": conf, "priors": priors}, options)
            np.testing.assert_array_equal(
                peer_engine()[..., 2], ops.detection_output(loc, conf, priors, **options)[..., 2]
            )
            times = time_interleaved(
                {
                    "opencv": peer_engine,
                    "besra": lambda: ops.detection_output(loc, conf, priors, threads=1, **options),
                }
            )
            print_times(f"DetectionOutput, {classes} classes, {'dense' if is_dense else 'sparse'}", times)


def time_box_nms_limit():
    """The baseline is what a user would write: OpenCV's NMS of each class, then NumPy for the limit."""
    boxes = np.float32(generate_clustered(1000)[:, None] + random.normal(0, 3, (1000, 81, 4)))

    def run_baseline(scores, threshold):
        rows, classes = np.nonzero(scores[:, 1:] > threshold)
        candidates, candidate_scores = boxes[rows, classes + 1], scores[rows, classes + 1]
        xywh = np.hstack([candidates[:, :2], candidates[:, 2:] - candidates[:, :2] + 1]).astype(float)
        kept = [np.flatnonzero(classes == c) for c in np.unique(classes)]
        kept = np.concatenate([i[cv2.dnn.NMSBoxes(xywh[i], candidate_scores[i], 0, 0.3)] for i in kept])
        return kept[np.argsort(-candidate_scores[kept])[:100]]

    for name, is_dense, threshold in [("sparse", False, 0.05), ("dense", True, 0.001)]:
        scores, flat = generate_scores(1000, 81, is_dense), boxes.reshape(1000, -1)
        engines = {
            "baseline": lambda: run_baseline(scores, threshold),
            "besra": lambda: ops.box_nms_limit(scores, flat, score_thresh=threshold, threads=1),
            "besra, soft": lambda: ops.box_nms_limit(
                scores, flat, score_thresh=threshold, soft_nms_enabled=True, threads=1
            ),
        }
        print_times(f"box_nms_limit, 1000 by 81, {name}", time_interleaved(engines))


def time_scaling():
    def generate_overlapping(count):
        return np.float32(random.normal([0, 0, 100, 100], 10, (count, 4)))

    def add_outlier(boxes):
        boxes[0] += 1e7
        return boxes

    def generate_mixed(count):
        boxes = generate_scattered(count)
        boxes[::20, 2:] += random.uniform(0, 100 * count**0.5, (len(boxes[::20]), 2))
        return boxes

    layouts = {
        "scattered": generate_scattered,
        "all overlapping": generate_overlapping,
        "overlapping, one outlier": lambda count: add_outlier(generate_overlapping(count)),
        "scattered, one outlier": lambda count: add_outlier(generate_scattered(count)),
        "tiny and huge": generate_mixed,
    }
    for name, generate in layouts.items():
        inputs = {f"besra at {n}": (generate(n), random.random(n, np.float32)) for n in (100_000, 1_000_000)}
        print_times(
            f"nms, {name}",
            time_interleaved({k: lambda v=v: ops.nms(*v, 0.5) for k, v in inputs.items()}, round_count=3),
        )


SECTIONS = {
    "lists": time_box_lists,
    "ssd": time_detection_output,
    "rcnn": time_box_nms_limit,
    "scaling": time_scaling,
}
for name in sys.argv[1:] or SECTIONS:
    SECTIONS[name]()
