"""Agreement with Ultralytics' `predict(rect=False, retina_masks=True)` on coco128, with the same ONNX files.

    python benchmarks/agreement.py record DIRECTORY    # with a Python that has Ultralytics and ONNX Runtime
    python benchmarks/agreement.py compare DIRECTORY [--device cuda] [--precision half]

The targets are a mean mask IoU of 0.98, keypoints within a pixel, and a rotated IoU of 0.98.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
from timing import SHARED

TASKS = {"yolo11n-seg": "segment", "yolo26n-seg": "segment", "yolo11n-pose": "pose", "yolo11n-obb": "obb"}
IOU = 0.7  # the default of besra for these models, but not of Ultralytics


def get_model_path(name):
    return SHARED / "models/trained" / name / f"{name}.onnx"


def list_images(name):
    return sorted(
        [*(SHARED / "images/coco128/images").glob("*.jpg"), *get_model_path(name).parent.glob("*.jpg")]
    )


def record_results(name, directory):
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
    from ultralytics import YOLO

    model, arrays = YOLO(get_model_path(name), task=TASKS[name]), {}
    for path in list_images(name):
        (result,) = model.predict(path, iou=IOU, rect=False, retina_masks=True, verbose=False)
        boxes = result.boxes if result.obb is None else result.obb
        fields = {"xyxy": boxes.xyxy, "confidence": boxes.conf, "class_id": boxes.cls}
        if result.obb is not None:
            fields["xywhr"] = result.obb.xywhr
        if result.masks is not None:
            fields["mask"] = result.masks.data.bool()
        if result.keypoints is not None:
            fields |= {"keypoints": result.keypoints.xy, "keypoint_confidence": result.keypoints.conf}
        arrays |= {f"{path.stem}/{key}": value.numpy() for key, value in fields.items()}
    np.savez_compressed(directory / name, **arrays)


def measure_pair(actual, expected):
    """Return the metrics of one detection, whose reference is a dict of its fields."""
    import besra

    metrics = {
        "box error": abs(actual.xyxy[0] - expected["xyxy"]).max(),
        "score error": abs(actual.confidence[0] - expected["confidence"]),
    }
    if "mask" in expected:
        (mask,) = actual.mask
        metrics["mask IoU"] = (mask & expected["mask"]).sum() / (mask | expected["mask"]).sum()
    if "keypoints" in expected:
        metrics["keypoint distance"] = np.linalg.norm(
            actual.keypoints[0] - expected["keypoints"], axis=1
        ).max()
        errors = abs(actual.keypoint_confidence[0] - expected["keypoint_confidence"])
        metrics["keypoint confidence error"] = errors.max()
    if "xywhr" in expected:
        boxes = np.array([actual.xywhr, [expected["xywhr"]]]) * (1, 1, 1, 1, -180 / np.pi)
        metrics["rotated IoU"] = besra.ops.box_iou(*boxes, "cxcywhr").item()
        metrics["angle error"] = abs(actual.xywhr[0, 4] - expected["xywhr"][4])
    return metrics


def compare_results(name, directory, **options):
    import besra
    from besra.ops.matching import match_greedily

    detector = besra.Detector(get_model_path(name), threads=1, **options)
    arrays, samples, unmatched = np.load(directory / f"{name}.npz"), defaultdict(list), []
    for path in list_images(name):
        actual = detector(path)
        expected = {Path(key).name: arrays[key] for key in arrays if key.startswith(f"{path.stem}/")}
        is_same_class = actual.class_id[:, None] == expected["class_id"]
        rows, columns = match_greedily(besra.ops.box_iou(actual.xyxy, expected["xyxy"]) * is_same_class)
        for row, column in zip(rows, columns, strict=True):
            for metric, value in measure_pair(
                actual[row], {k: x[column] for k, x in expected.items()}
            ).items():
                samples[metric].append((value, path.name))
        for engine, fields, matched in (("besra", vars(actual), rows), ("Ultralytics", expected, columns)):
            scores = np.delete(fields["confidence"], matched)
            unmatched += [f"only {engine}: score {score:.4f} in {path.name}" for score in scores]
    print(f"{name}: {len(samples['box error'])} matched, {len(unmatched)} unmatched", *unmatched, sep="\n  ")
    for metric, pairs in samples.items():
        worst, image = min(pairs) if "IoU" in metric else max(pairs)
        print(f"  {metric}: mean {np.mean([x for x, _ in pairs]):.4f}, worst {worst:.4f} in {image}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        if arguments.step == "record":
            record_results(name, arguments.directory)
        else:
            compare_results(name, arguments.directory, device=arguments.device, precision=arguments.precision)
