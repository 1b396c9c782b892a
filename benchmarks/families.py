"""Times each model from a frame to boxes on one thread, beside ONNX Runtime or LiteRT.

    python benchmarks/families.py [MODEL ...]

The default is every model in the shared directory's `trained`. The peer's time omits its decoding and NMS,
unless those are in the graph, so each ratio is a lower bound.
"""

import os
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from timing import IMAGE_DIRECTORY, SHARED, time_interleaved

import besra

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def open_onnx_runtime(path, size):
    """Return a function of the image tensor, and that tensor's shape and type."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    image, *others = session.get_inputs()
    constants = {
        x.name: np.ones([1, *x.shape[1:]], _DTYPES[x.type]) * (size if x.name == "orig_target_sizes" else 1)
        for x in others
    }
    return lambda x: session.run(None, constants | {image.name: x}), image.shape, _DTYPES[image.type]


def open_litert(path, size):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (image,) = interpreter.get_input_details()

    def run(x):
        interpreter.set_tensor(image["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]

    return run, image["shape"], image["dtype"]


def create_peer(path, recipe):
    run, shape, dtype = (open_litert if path.suffix == ".tflite" else open_onnx_runtime)(path, recipe.size)
    parameters = cv2.dnn.Image2BlobParams()
    parameters.size, parameters.swapRB = recipe.size, recipe.color == "rgb"
    parameters.mean, parameters.scalefactor = (
        np.broadcast_to(x, 3).tolist() for x in (recipe.mean, recipe.scale)
    )
    parameters.datalayout = cv2.dnn.DNN_LAYOUT_NHWC if shape[-1] == 3 else cv2.dnn.DNN_LAYOUT_NCHW
    if recipe.fit != "stretch":
        parameters.paddingmode = cv2.dnn.DNN_PMODE_LETTERBOX
    return lambda frame: run(cv2.dnn.blobFromImageWithParams(frame, parameters).astype(dtype, copy=False))


def benchmark_model(path, frame):
    start = time.perf_counter()
    try:
        besra.Detector(path, threads=1)
    except besra.Error as error:
        return print(error)
    first_start = time.perf_counter()
    detector = besra.Detector(path, threads=1)
    second_start, peer = time.perf_counter(), create_peer(path, detector.recipe)
    seconds = time_interleaved({"besra": lambda: detector(frame), "peer": lambda: peer(frame)}, round_count=3)
    numpy_layers = [layer for layer, _ in detector.profile(frame, runs=1) if "NumPy" in layer.operator]
    return print(
        f"{path.stem:36} {detector.recipe.family:20} peer {seconds['peer'] * 1e3:7.1f} ms"
        f"  besra {seconds['besra'] * 1e3:7.1f} ms  {seconds['peer'] / seconds['besra']:.2f}x"
        f"  opened in {first_start - start:.1f} s, then {second_start - first_start:.2f} s"
        f"  {len(numpy_layers)} layers in NumPy",
        flush=True,
    )


if __name__ == "__main__":
    cv2.setNumThreads(1)
    trained = [x for x in sorted(SHARED.glob("models/trained/*/*")) if x.suffix in (".onnx", ".tflite")]
    frame = cv2.resize(cv2.imread(IMAGE_DIRECTORY / "dog.jpg"), (1280, 720))
    for path in map(Path, sys.argv[1:] or trained):
        benchmark_model(path, frame)
