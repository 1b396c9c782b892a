"""An RT-DETR's transformer and its main operators, on one thread, against ONNX Runtime."""

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported
import onnxruntime
from timing import print_times, time_interleaved

import besra

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.onnx_cases import make_input, make_ints, make_op_case, make_weights, save_model
from tests.support.transformer import make_transformer

CASES = {
    "encoder and three decoder layers": make_transformer(),
    "MatMul 400x256 by 256x1024": make_op_case("MatMul", make_input(400, 256), make_weights(256, 1024)),
    "MatMul 8 of 400x400 by 400x32": make_op_case("MatMul", make_input(8, 400, 400), make_input(8, 400, 32)),
    "Softmax 3200x400": make_op_case("Softmax", make_input(3200, 400)),
    "LayerNormalization 400x256": make_op_case(
        "LayerNormalization", make_input(400, 256), make_weights(256), make_weights(256)
    ),
    "Gelu 400x1024": make_op_case("Gelu", make_input(400, 1024), opset=20),
    "TopK 300 of 24000": make_op_case("TopK", make_input(24000), make_ints(300), outputs=2),
}


def time_case(name, case, directory):
    path, options = save_model(case.model, directory), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    besra_engine, peer_engine = besra.load(path, threads=1), onnxruntime.InferenceSession(path, options)
    print_times(
        name,
        time_interleaved(
            {
                "besra": lambda: besra_engine.run(case.inputs),
                "onnxruntime": lambda: peer_engine.run(None, case.inputs),
            }
        ),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for name, case in CASES.items():
            time_case(name, case, Path(directory))
