"""From process start to the first boxes on YOLOX-Nano, with an empty cache and with a warm one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import IMAGE_DIRECTORY, SHARED, time_interleaved

MODEL, IMAGE = SHARED / "models/onnx-yolox/yolox_nano.onnx", IMAGE_DIRECTORY / "dog.jpg"
COMMANDS = {
    "library": ["-c", "import sys, besra; print(besra.Detector(sys.argv[1])(sys.argv[2]))", MODEL, IMAGE],
    "command": ["-m", "besra", "detect", IMAGE, "--model", MODEL],
}


def run_python(arguments, cache):
    environment = os.environ | {"BESRA_CACHE_DIR": cache}
    subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.DEVNULL)


with tempfile.TemporaryDirectory() as warm_cache:
    engines = {
        "onnxruntime": lambda: run_python(
            [Path(__file__).with_name("yolox_peer.py"), MODEL, IMAGE], warm_cache
        )
    }
    for name, arguments in COMMANDS.items():
        engines[f"{name}, cold"] = lambda arguments=arguments: run_python(
            arguments, tempfile.mkdtemp(dir=warm_cache)
        )
        engines[f"{name}, warm"] = lambda arguments=arguments: run_python(arguments, warm_cache)
    times = time_interleaved(engines, seconds=0.5)
for name, seconds in times.items():
    print(f"{name:16}{seconds:6.3f} s{seconds / times['onnxruntime']:6.2f} times ONNX Runtime's")
