"""Peak resident memory from process start to the first boxes: python benchmarks/memory.py MODEL.onnx ...

The targets for models over 40 MB are 2.5 times ONNX Runtime's with an empty cache, and 1.5 times with a warm
one. ONNX Runtime runs the network once on zeros. The last column is the memory that each further process
adds, since processes share the pages of mapped files. It needs Linux.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import IMAGE_DIRECTORY

PEER = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
(spec,) = session.get_inputs()
session.run(None, {spec.name: numpy.zeros([n if isinstance(n, int) else 1 for n in spec.shape], "f4")})
"""
BESRA = """
import sys, besra
detector = besra.Detector(sys.argv[1], threads=1)
detector(sys.argv[2])
"""
REPORT = "print(open('/proc/self/status').read())"


def measure_megabytes(script, model, cache_directory):
    """Return the peak resident memory of `script`, and its private memory at the end."""
    environment = os.environ | {"BESRA_CACHE_DIR": cache_directory, "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-W", "ignore", "-c", script + REPORT, model, IMAGE_DIRECTORY / "dog.jpg"]
    lines = subprocess.check_output(command, env=environment, text=True).strip().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return [int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmHWM", "RssAnon")]


print(f"{'MB':32}{'file':>6}{'ONNX Runtime':>14}{'cold':>14}{'warm':>14}{'private':>9}")
for model in map(Path, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as cache_directory:
        (peer, _), (cold, _), (warm, private) = (
            measure_megabytes(script, model, cache_directory) for script in (PEER, BESRA, BESRA)
        )
    columns = "".join(f"{peak:7.0f} {peak / peer:5.2f}x" for peak in (cold, warm))
    print(f"{model.name:32}{model.stat().st_size / 1e6:6.0f}{peer:14.0f}{columns}{private:9.0f}", flush=True)
