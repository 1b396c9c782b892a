"""Models, sizes and settings beyond the suite. None may be slower than its fastest peer.

The yardstick times all but LiteRT. Arguments such as `--threads 2` or `--only yolo` are forwarded to it.
It compares answers too, and some differ for reasons of their own: untrained YOLO26 ranks ties; at 0.001,
OpenCV's layers keep their files' thresholds, and no peer stops at 300 boxes; the peers round NanoDet's scale.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from timing import SHARED, print_times, time_interleaved

import besra

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.caffe_models import replace_depthwise, write_random_caffemodel
from tests.support.darknet_models import write_random_weights

MODELS, ARCHITECTURES = SHARED / "models", SHARED / "architectures"
CAFFE = {"MobileNetSSD_deploy": 300, "vgg16_ssd300_deploy": 300, "shufflenet_ssd_deploy": 300}
DARKNET = {"yolov4": 416, "yolov4-tiny": 416}
SUITE = [
    case | {"files": [MODELS / x for x in case["files"]]}
    for case in json.loads((MODELS / "suite.json").read_text())
]
OTHER_MODELS = [
    ("yolo11n", ["onnx-ultralytics/yolo11n.untrained.onnx"], None),
    ("yolo26n", ["onnx-ultralytics/yolo26n.untrained.onnx"], None),
    ("yunet", ["onnx-yunet/yunet_n_dynamic.onnx"], (160, 128)),
    ("yunet", ["onnx-yunet/yunet_n_dynamic.onnx"], (1280, 736)),
    (
        "yolov3-tiny",
        ["darknet-yolov3-tiny/yolov3-tiny.weights", "darknet-yolov3-tiny/yolov3-tiny.cfg"],
        (608, 352),
    ),
    (
        "libfacedetection",
        [f"caffe-libfacedetection/yufacedetectnet-open-v1.{x}" for x in ("caffemodel", "prototxt")],
        (640, 480),
    ),
]


def prepare_networks(directory):
    for name, side in CAFFE.items():
        prototxt, source = directory / f"{name}.prototxt", ARCHITECTURES / f"caffe/{name}.prototxt"
        prototxt.write_text(replace_depthwise(source.read_text()))
        yield (
            name,
            [write_random_caffemodel(source, directory / f"{name}.caffemodel"), prototxt],
            (side, side),
        )
    for name, side in DARKNET.items():
        (directory / name).mkdir()
        yield (
            name,
            write_random_weights(ARCHITECTURES / f"darknet/{name}.cfg", directory / name),
            (side, side),
        )
    for name, files, size in OTHER_MODELS:
        paths = [MODELS / file for file in files]
        yield name, paths, size or next(iter(besra.load(*paths).inputs.values())).shape[:1:-1]


def run_yardstick(task, cases, directory):
    (suite := directory / "suite.json").write_text(json.dumps(cases, default=str))
    subprocess.run(
        [
            SHARED / "yardstick/run",
            task,
            "--python",
            sys.executable,
            "--suite",
            suite,
            "--turns",
            "3",
            *sys.argv[1:],
        ]
    )


def time_litert():
    path = MODELS / "tflite-blazeface/face_detection_short_range.tflite"
    interpreter, network = Interpreter(str(path), num_threads=1), besra.load(path, threads=1)
    interpreter.allocate_tensors()
    (source,) = interpreter.get_input_details()
    x = np.random.default_rng(0).random(source["shape"], np.float32)

    def run_litert():
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    print_times("blazeface", time_interleaved({"litert": run_litert, "besra": lambda: network.run(x)}))


with tempfile.TemporaryDirectory() as temporary_directory:
    directory = Path(temporary_directory)
    cases = [
        {"name": "{} {}x{}".format(name.removesuffix("_deploy"), *size), "files": files, "size": size}
        for name, files, size in prepare_networks(directory)
    ]
    run_yardstick("forward", cases, directory)
    changes = {
        "at 0.001": {"confidence": 0.001},
        "of 4K": {"frame": [3840, 2160]},
        "upright": {"frame": [720, 1280]},
    }
    run_yardstick(
        "detect",
        [
            case | change | {"name": f"{case['name']} {suffix}"}
            for suffix, change in changes.items()
            for case in SUITE
        ],
        directory,
    )
time_litert()
