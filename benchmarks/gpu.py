"""Checks a GPU against the CPU, and times it against PyTorch with cuDNN, a CUDA graph and torchvision.

The targets: twice PyTorch from frame to boxes, twice torchvision's NMS, and HOG on 1080p in 3 ms on an H100.
Those are against eager PyTorch; half precision also has a column for `torch.compile`.
`python benchmarks/gpu.py opencl` tries another device, against PyTorch on the CPU.
"""

import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
import torch
import torchvision
from PIL import Image
from timing import IMAGE_DIRECTORY, SHARED, print_times, time_interleaved
from torch_detector import TorchDetector

import besra
from besra import hog, ops

DEVICE = sys.argv[1] if sys.argv[1:] else "cuda"
TORCH = "cuda" if DEVICE.startswith("cuda") else "cpu"
BATCH_SIZE = 32
MODELS = ["onnx-yolox/yolox_nano.onnx", "onnx-ultralytics/yolov8n.onnx"]
PRECISIONS = {"fp32": (torch.float32, 0.01), "half": (torch.float16, 2)}
"""PyTorch's type for each, and the pixels that a box may move."""


def load_frame(name, size):
    return np.ascontiguousarray(
        np.asarray(Image.open(IMAGE_DIRECTORY / name).convert("RGB").resize(size))[..., ::-1]
    )


def compare_arrays(actual, expected, tolerance):
    return (
        "same"
        if actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance)
        else "DIFFERS"
    )


def get_confident_boxes(actual):
    """Boxes near the threshold come and go in half precision."""
    return actual.xyxy[actual.confidence > 0.5]


def generate_detector_cases():
    frame = load_frame("dog.jpg", (1280, 720))
    for path in (SHARED / "models" / name for name in MODELS):
        expected = besra.Detector(path)(frame)
        for precision, (dtype, tolerance) in PRECISIONS.items():
            start = time.perf_counter()
            (besra_engine := besra.Detector(path, device=DEVICE, precision=precision))(frame)
            print(f"{path.stem} {precision}: first result after {time.perf_counter() - start:.1f} s")
            for frames in ([frame], [frame.copy() for _ in range(BATCH_SIZE)]):
                torch_type = dtype if TORCH == "cuda" else torch.float32
                create_peer = partial(TorchDetector, path, frame.shape, TORCH, torch_type, len(frames))
                peer_engine = create_peer()
                run = partial(besra_engine, frames if frames[1:] else frame)
                # PyTorch does not round the resized image, so only its best box is compared.
                checks = (
                    compare_arrays(
                        get_confident_boxes(besra_engine(frames)[-1]),
                        get_confident_boxes(expected),
                        tolerance,
                    ),
                    compare_arrays(peer_engine(frames)[0][0], expected.xyxy[0], 3),
                )
                name = f"{path.stem} {precision} x{len(frames)}"
                engines = {"besra": run, "torch": partial(peer_engine, frames)}
                if torch_type == torch.float16:  # compiling both precisions would double the run time
                    engines["torch.compile"] = partial(create_peer(is_compiled=True), frames)
                yield name, checks, engines
                if TORCH == "cuda":
                    tensors = [torch.from_numpy(x).cuda() for x in frames]
                    boxes = get_confident_boxes(besra_engine(tensors)[-1])
                    check = compare_arrays(boxes, get_confident_boxes(expected), tolerance)
                    yield f"{name} tensors", [check], {"besra": partial(besra_engine, tensors)}


def generate_nms_cases():
    """From and to the host's memory, and then the device's."""
    random = np.random.default_rng(0)

    def peer_engine(*arrays):
        return torchvision.ops.nms(*(torch.from_numpy(x).to(TORCH) for x in arrays), 0.5).cpu()

    for count in (1000, 10_000):
        corners = random.uniform(0, 2000, (count // 10, 2)).repeat(10, 0) + random.normal(0, 5, (count, 2))
        host_arrays = np.hstack([corners, corners + 60]).astype(np.float32), random.random(count, np.float32)
        besra_engine = partial(ops.nms, *host_arrays, 0.5, device=DEVICE)
        yield (
            f"nms of {count}",
            [compare_arrays(besra_engine(), ops.nms(*host_arrays, 0.5), 0)],
            {"besra": besra_engine, "torch": partial(peer_engine, *host_arrays)},
        )
        device_tensors = [torch.from_numpy(x).to(TORCH) for x in host_arrays]
        resident, native = (
            partial(ops.nms, *device_tensors, 0.5, device=DEVICE),
            partial(torchvision.ops.nms, *device_tensors, 0.5),
        )
        checks = [compare_arrays(torch.from_dlpack(resident()).cpu().numpy(), besra_engine(), 0)]
        yield f"nms of {count} tensors", checks, {"besra": resident, "torch": native}


def generate_hog_cases():
    detect = partial(hog.detect, load_frame("street_pedestrians.png", (1920, 1080)), hog.people(), scale=1.05)
    besra_engine = partial(detect, device=DEVICE)
    yield "HOG on 1080p", [compare_arrays(besra_engine().xyxy, detect().xyxy, 0)], {"besra": besra_engine}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    cache_directory = tempfile.TemporaryDirectory()  # so that the first results are cold starts
    os.environ["BESRA_CACHE_DIR"] = cache_directory.name
    verdicts = []
    for cases in (generate_detector_cases, generate_nms_cases, generate_hog_cases):
        for name, checks, engines in cases():
            print_times(f"{name}: {', '.join(checks)}", time_interleaved(engines, round_count=3))
            verdicts += checks
    sys.exit("DIFFERS" in verdicts)
