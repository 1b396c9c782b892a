"""Runs OpenCV's own test networks through besra.cv and through cv2 4.x, and compares the outputs.

    python scripts/compare_with_opencv.py opencv_extra/testdata/dnn [NAME_PATTERN ...]

It prints each network that is not equal, and then the counts. The exit status is 1 if any is wrong.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import cv2
import numpy as np
import onnx

from besra import cv

TOLERANCE = 1e-4
"""OpenCV's default limit on the absolute error. Here it is relative where the values exceed 1."""

STORED_TOLERANCES = {"onnx/quantized_resize_bilinear_align": 3e-3}
"""OpenCV's own limits against the stored outputs, where the default is too strict: one quantization level."""

VERDICTS = ("equal", "equals stored", "refused", "wrong")

IRREGULAR_CASES = {
    "caffe/axpy": ("axpy.prototxt", [(1, 2, 1, 1), (1, 2, 3, 4), (1, 2, 3, 4)], []),
    "caffe/net_faster_rcnn_proposal": (
        "layers/net_faster_rcnn_proposal.prototxt",
        ["layers/net_faster*.scores.npy", "layers/net_faster*.deltas.npy", [[600, 800, 1.6]]],
        ["layers/net_faster*.out_rois.npy"],
    ),
    "caffe/net_input": ("layers/net_input.prototxt", [(1, c, 10, 11) for c in (2, 1, 1, 2)], []),
    "caffe/net_roi_pooling": (
        "layers/net_roi_pooling.prototxt",
        ["layers/net_roi_pooling.input.npy", "layers/net_roi_pooling.rois.npy"],
        ["layers/net_roi_pooling.npy"],
    ),
    "caffe/prior_box": ("layers/prior_box.prototxt", [(1, 3, 10, 10), (1, 2, 3, 4)], ["layers/priorbox*"]),
    "caffe/reshape_and_slice_routines": ("layers/reshape_and_slice_routines.prototxt", [(4, 5)], []),
    "caffe/shared_weights": ("layers/shared_weights.*", [(1, 1, 2, 2)] * 2, []),
    **{
        f"onnx/{name}": (
            f"onnx/models/{name}.onnx",
            [f"onnx/data/input_{name}_0_*"],
            [f"onnx/data/output_{name}_0.npy"],
        )
        for name in ("conv_variable_w", "conv_variable_wb")
    },
    "tensorflow/elu": (
        "layers/layer_elu_model.pb",
        ["layers/layer_elu_in.npy"],
        ["layers/layer_elu_out.npy"],
    ),
}
"""The models, inputs and outputs of the tests that do not follow the naming conventions.

A string is a file pattern, a tuple is the shape of a random tensor, and a list holds a tensor's values.
"""


@dataclass(frozen=True)
class Case:
    name: str
    model_paths: list[Path]
    inputs: list[np.ndarray]
    stored_outputs: list[np.ndarray]


def find_files(directory: Path, *patterns: str) -> list[Path]:
    """Return the matches of the first pattern that has any."""
    return next(filter(None, (sorted(directory.glob(pattern)) for pattern in patterns)), [])


def read_tensors(directory: Path, *patterns: str) -> list[np.ndarray]:
    arrays = [
        np.load(path) if path.suffix == ".npy" else onnx.numpy_helper.to_array(onnx.load_tensor(path))
        for path in find_files(directory, *patterns)
    ]
    return [array.astype(np.float32, order="C") for array in arrays]


def find_regular_cases(root: Path) -> Iterator[Case]:
    """Pair each model with its stored tensors, by the naming conventions of OpenCV's tests."""
    for model in find_files(root, "layers/*.prototxt"):
        name, directory = model.stem, model.parent
        yield Case(
            f"caffe/{name}",
            [model, *find_files(directory, f"{name}.caffemodel")],
            read_tensors(directory, f"{name}.input*.npy", "blob.npy"),
            read_tensors(directory, f"{name}.npy"),
        )
    for model in find_files(root, "darknet/*.cfg"):
        name, directory = model.stem, model.parent
        yield Case(
            f"darknet/{name}",
            [model, *find_files(directory, f"{name}.weights")],
            read_tensors(directory, f"{name}_in.npy"),
            read_tensors(directory, f"{name}_out.npy"),
        )
    for model in find_files(root, "onnx/models/*.onnx"):
        name, directory = model.stem, root / "onnx/data"
        yield Case(
            f"onnx/{name}",
            [model],
            read_tensors(directory, f"input_{name}.[np][pb]*", f"input_{name}_[0-9].*"),
            read_tensors(directory, f"output_{name}.[np][pb]*", f"output_{name}_[0-9].*"),
        )
    for model in find_files(root, "tensorflow/*_net.pb"):
        name, directory = model.stem.removesuffix("_net"), model.parent
        base_name = name.removesuffix("_keep_dims").removesuffix("_align_corners").removesuffix("_half_pixel")
        yield Case(
            f"tensorflow/{name}",
            [model, *find_files(directory, f"{name}_net.pbtxt")],
            read_tensors(directory, f"{name}_in.npy", f"{base_name}_in.npy"),
            read_tensors(directory, f"{name}_out.npy"),
        )
    for model in find_files(root, "tflite/*.tflite"):
        name, directory = model.stem, model.parent
        yield Case(
            f"tflite/{name}",
            [model],
            read_tensors(directory, f"{name}_inp*.npy"),
            read_tensors(directory, f"{name}_out*.npy"),
        )


def make_tensors(root: Path, sources: list) -> list[np.ndarray]:
    """Return the tensors for the inputs or outputs of an entry of `IRREGULAR_CASES`."""
    tensors, rng = [], np.random.default_rng(0)
    for source in sources:
        if isinstance(source, str):
            tensors += read_tensors(root, source)
        else:
            tensors.append(np.float32(rng.standard_normal(source) if isinstance(source, tuple) else source))
    return tensors


def find_cases(root: Path) -> list[Case]:
    cases = {case.name: case for case in find_regular_cases(root) if case.inputs and case.stored_outputs}
    for name, (pattern, inputs, outputs) in IRREGULAR_CASES.items():
        if paths := find_files(root, pattern):
            cases[name] = Case(name, paths, make_tensors(root, inputs), make_tensors(root, outputs))
    return [cases[name] for name in sorted(cases)]


def run_case(module, case: Case) -> list[np.ndarray]:
    """Run `case` with `module`, which is cv2 or besra.cv."""
    net = module.dnn.readNet(*map(str, case.model_paths))
    names = [str(index) for index in range(len(case.inputs))]
    net.setInputsNames(names)
    for name, blob in zip(names, case.inputs, strict=True):
        net.setInput(blob, name)
    if len(case.stored_outputs) <= 1:
        return [net.forward()]
    return list(net.forward(net.getUnconnectedOutLayersNames()))


def are_close(actual: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> bool:
    """Compare the values in order, as OpenCV's tests do, whose stored tensors lack some unit axes."""
    return len(actual) == len(expected) and all(
        a.squeeze().shape == b.squeeze().shape
        and np.allclose(a.squeeze(), b.squeeze(), tolerance, tolerance, equal_nan=True)
        for a, b in zip(actual, expected, strict=True)
    )


def compare_case(case: Case) -> tuple[str, str]:
    """Return one of `VERDICTS`, and an explanation."""
    try:
        actual = run_case(cv, case)
    except cv.error as error:
        return "refused", " ".join(str(error).replace(f"{case.model_paths[0].parent}/", "").split())
    try:
        expected = run_case(cv2, case)
    except cv2.error:
        explanation = "cv2 raises an error"
    else:
        shapes = [[x.shape for x in outputs] for outputs in (actual, expected)]
        if shapes[0] == shapes[1] and are_close(actual, expected, TOLERANCE):
            return "equal", ""
        difference = "other values" if shapes[0] == shapes[1] else f"shapes {shapes[1]}, not {shapes[0]}"
        explanation = f"cv2 gives {difference}"
    tolerance = STORED_TOLERANCES.get(case.name, TOLERANCE)
    return "equals stored" if are_close(actual, case.stored_outputs, tolerance) else "wrong", explanation


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="testdata/dnn of opencv_extra, branch 4.x")
    parser.add_argument("patterns", nargs="*", default=["*"], help="names to run, such as 'onnx/gemm*'")
    arguments = parser.parse_args()
    if not cv2.__version__.startswith("4."):
        parser.error(f"the comparison needs OpenCV 4, not {cv2.__version__}")
    cases = find_cases(arguments.directory)
    cases = [x for x in cases if any(fnmatch(x.name, pattern) for pattern in arguments.patterns)]
    if not cases:
        parser.error(f"{arguments.directory} has no test network that matches {arguments.patterns}")
    cv.setNumThreads(1)
    cv2.setNumThreads(1)
    counts = Counter()
    for case in cases:
        verdict, explanation = compare_case(case)
        counts[case.name.partition("/")[0], verdict] += 1
        counts["total", verdict] += 1
        if explanation:
            print(f"{verdict}: {case.name}: {explanation}", flush=True)
    for row in sorted({row for row, _ in counts}, key=lambda row: (row == "total", row)):
        print(f"{row}: {', '.join(f'{counts[row, verdict]} {verdict}' for verdict in VERDICTS)}")
    return 1 if counts["total", "wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
