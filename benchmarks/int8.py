"""Quantized models from frame to boxes on one thread, and what reduced precision does to mAP.

The targets are geometric means: 1.5 times the faster of ONNX Runtime and OpenVINO on the same files,
and 1.5 times LiteRT. Half may lose 0.3 points of mAP, and int8 1.5.
It needs `pip install --no-deps openvino`. An argument names a directory that keeps the quantized models.
"""

import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import cv2

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported
import onnxruntime
import openvino
from ai_edge_litert.interpreter import Interpreter
from coco import IMAGES, compute_map
from timing import IMAGE_DIRECTORY, SHARED, print_times, time_interleaved

import besra

sys.path.append(str(SHARED / "yardstick"))
import pipelines

MODELS = SHARED / "models"
SUITE = {case["name"]: case for case in json.loads((MODELS / "suite.json").read_text())}
THIRD_PARTY_FILES = {
    "fastestdet": "onnx-fastestdet/FastestDet.qdq.onnx",
    "yunet": "onnx-yunet/face_detection_yunet_2023mar_int8.onnx",
    "yolov8n": "onnx-ultralytics/yolov8n.dynamic-int8.onnx",
}
CALIBRATION_IMAGES, EVALUATION_IMAGES = IMAGES[::2], IMAGES[1::2]


def get_float_files(name):
    return [MODELS / file for file in SUITE[name]["files"]]


def load_peers(files):
    """Return each peer's function from a blob to the outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(files[0], options)
    source, names = session.get_inputs()[0].name, [x.name for x in session.get_outputs()]
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(files[0], "CPU", settings).create_infer_request()
    infer = partial(request.infer, share_inputs=True, share_outputs=True)
    return {
        "onnxruntime": lambda blob: dict(zip(names, session.run(None, {source: blob}), strict=True)),
        "openvino": lambda blob: dict(zip(names, infer([blob]).values(), strict=True)),
    }


def measure_speedup(title, name, quantized, peer_engine):
    case = SUITE[name]
    frame = cv2.resize(cv2.imread(str(IMAGE_DIRECTORY / case["photo"])), (1280, 720))
    detector = besra.Detector(quantized, confidence=case["confidence"], iou=case["iou"], threads=1)
    peers = {
        peer: partial(pipelines.detect, run, frame, case) for peer, run in load_peers(peer_engine).items()
    }
    print_times(title, times := time_interleaved(peers | {"besra": partial(detector, frame)}))
    return min(times[peer] for peer in peers) / times["besra"]


def compare_precisions(name, quantized):
    case, files = SUITE[name], get_float_files(name)
    frame = cv2.resize(cv2.imread(str(IMAGE_DIRECTORY / case["photo"])), (1280, 720))
    create = partial(besra.Detector, confidence=case["confidence"], iou=case["iou"], threads=1)
    detectors = {"fp32": create(*files), "half": create(*files, precision="half"), "int8": create(quantized)}
    runs = {precision: partial(x, frame) for precision, x in detectors.items()}
    times = time_interleaved(runs, round_count=20)  # these ratios are near 1, where noise matters most
    print(f"{name}, over our fp32:", *(f"{x} {times['fp32'] / times[x]:.2f}x" for x in ("half", "int8")))


def time_litert():
    path = MODELS / "tflite-ssd-mobilenet/coco_ssd_mobilenet_v1_1.0_quant_2018_06_29.tflite"
    interpreter, detector = Interpreter(str(path), num_threads=1), besra.Detector(path, threads=1)
    interpreter.allocate_tensors()
    frame = cv2.resize(cv2.imread(str(IMAGE_DIRECTORY / "dog.jpg")), (1280, 720))

    def run_litert():
        interpreter.set_tensor(
            interpreter.get_input_details()[0]["index"], cv2.resize(frame, (300, 300))[None, ..., ::-1]
        )
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    print_times("TFLite SSD", time_interleaved({"litert": run_litert, "besra": partial(detector, frame)}))


cv2.setNumThreads(1)
with tempfile.TemporaryDirectory() as temporary_directory:
    besra_engine = {name: Path(*sys.argv[1:] or [temporary_directory], f"{name}.int8.onnx") for name in SUITE}
    for name, path in besra_engine.items():
        if not path.exists():
            print(
                name,
                besra.quantize(*get_float_files(name), images=CALIBRATION_IMAGES, output=path)[3:],
                flush=True,
            )
    ratios = {
        "our files": [
            measure_speedup(f"{name}, our file", name, path, [path]) for name, path in besra_engine.items()
        ],
        "others' files": [
            measure_speedup(file[-40:], name, MODELS / file, [MODELS / file])
            for name, file in THIRD_PARTY_FILES.items()
        ],
    }
    for title, each in ratios.items():
        print(f"{title}: {statistics.geometric_mean(each):.2f}x, minimum {min(each):.2f}x")
    time_litert()
    for name, path in besra_engine.items():
        compare_precisions(name, path)
    for name in ("yolox", "nanodet", "yolov8n"):
        variants = {
            "fp32": (get_float_files(name), "fp32"),
            "half": (get_float_files(name), "half"),
            "int8": ([besra_engine[name]], "fp32"),
        }
        detectors = {
            variant: besra.Detector(*files, confidence=0.001, precision=x)
            for variant, (files, x) in variants.items()
        }
        print(
            f"{name} mAP:",
            *(f"{variant} {compute_map(x, EVALUATION_IMAGES):.2f}" for variant, x in detectors.items()),
        )
