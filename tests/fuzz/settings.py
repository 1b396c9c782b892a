"""Invalid values for each argument of detectors, networks and jobs, generated as in `tests.fuzz.values`.

python -m tests.fuzz.settings [PATTERN] [EVERY]
"""

import io
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

import besra
from tests.fuzz.values import BOXES, CLASSES, IMAGE, SCORES, bind, bind_method, generate_cases, main
from tests.support.small_detectors import INPUT_SIZE, build_yolox, write_files

MODEL, IMAGE_PATH, DATA = "model.onnx", "data/a.png", Path("data")
BLOB = np.resize(IMAGE, (1, 3, INPUT_SIZE, INPUT_SIZE))
RECIPE = {"recipe": None, "labels": ("a", "b"), "size": (INPUT_SIZE, INPUT_SIZE), "iou": 0.5}
POSTPROCESS = {"confidence": 0.1, "classes": (0,), "max_detections": 9, "nms": "hard", "agnostic": False}
EXECUTION = {"device": "cpu", "precision": "fp32", "threads": 1}


@cache
def get_detector():
    return besra.Detector(MODEL, threads=1)


@cache
def get_network():
    return besra.load(MODEL, threads=1)


def save_quietly(**arguments):
    with redirect_stdout(io.StringIO()):
        return besra.save(source=IMAGE_PATH, **{"detector": get_detector()} | arguments)


# The source is never mutated, since a number would open a camera.
# fmt: off
CALLS = {
    "Detector": bind(
        lambda **x: besra.Detector(**x)(IMAGE), model=Path(MODEL), config=None, **RECIPE, **POSTPROCESS,
        **EXECUTION, tile=40, tile_overlap=0.2,
    ),
    "Recipe": bind(
        lambda **x: besra.Detector(MODEL, recipe=besra.Recipe(**x), threads=1)(IMAGE), family="yolox",
        head="yolox", fit="corner", fill=114, color="bgr", mean=(0.0, 0.0, 0.0), scale=1.0,
    ),
    "detector": bind(bind_method(get_detector, "__call__"), image=IMAGE, color="bgr"),
    "detector.stream": bind(
        lambda **x: len([*get_detector().stream([IMAGE_PATH, "absent.png"], **x)]), stride=1, start=None,
        on_error=id,
    ),
    "detector.profile": bind(lambda **x: len(get_detector().profile(**x, runs=2)), image=IMAGE),
    "annotate": bind(
        besra.annotate, image=IMAGE, found=besra.Detections(BOXES, SCORES, CLASSES, (48, 40)), color="bgr"
    ),
    "load": bind(lambda **x: besra.load(**x).outputs, model=MODEL, config=None, **EXECUTION),
    "net.run": bind(
        lambda **x: tuple(get_network().run(**x).values()), inputs=BLOB, outputs=None, mean=(1.0, 2.0, 3.0),
        scale=0.5,
    ),
    "net.profile": bind(lambda **x: len(get_network().profile(BLOB, 2, **x)), outputs=None),
    "save": bind(
        save_quietly, output="out.csv", format="csv", annotated="drawn", crops="crops", stride=1,
        resume=False, inputs=(MODEL,),
    ),
    "save with": bind(save_quietly, detector=None),
    "evaluate": bind(
        lambda **x: besra.evaluate(**x, threads=1).map, model=MODEL, data=DATA, images=None, threshold=0.3
    ),
    "quantize": bind(
        lambda **x: besra.quantize(**x).images, model=MODEL, images=DATA, output="int8.onnx", tolerance=0.1,
        threads=1,
    ),
    "to_onnx": bind(
        lambda **x: besra.export.to_onnx(**x).ByteSize(), model=MODEL, detector=True, **RECIPE, **POSTPROCESS
    ),
}
# fmt: on

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        write_files(Path(), build_yolox())
        DATA.mkdir()
        Image.fromarray(IMAGE).save(IMAGE_PATH)
        Path("data/a.txt").write_text("0 .5 .5 .4 .4")
        main(generate_cases(CALLS), *sys.argv[1:])
