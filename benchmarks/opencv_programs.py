"""Programs written for OpenCV 4, frame to results: as they are, and after cv.install().

None may be slower, and those on depthwise networks must be twice as fast.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
from timing import IMAGE_DIRECTORY, SHARED, print_times, time_interleaved

from besra import cv

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.support.cv_programs import PROGRAMS, write_weights

DEPTHWISE = ("mobilenet_ssd", "yolo_fastest", "tensorflow_ssd")
BLOBS = {
    "300x300, mean": ((768, 576), (1.0, (300, 300), (104, 177, 123))),
    "300x300, mean, scale, no resize": ((300, 300), (0.007843, (300, 300), 127.5)),
    "416x416, scale, swap": ((768, 576), (1 / 255, (416, 416), None, True)),
    "640x640 of 1080p": ((1920, 1080), (1 / 255, (640, 640), None, True)),
    "300x300 of floats": ((768, 576), (1.0, (300, 300), (104, 177, 123))),
    "224x224, crop": ((768, 576), (1.0, (224, 224), (104, 117, 123), False, True)),
}

opencv = SimpleNamespace(**vars(cv2) | {"dnn": SimpleNamespace(**vars(cv2.dnn))})
cv.install()
ENGINES = {"OpenCV": opencv, "besra": cv2}

with tempfile.TemporaryDirectory() as directory:
    write_weights(SHARED, Path(directory))
    for threads in map(int, sys.argv[1:] or (1, 2)):
        print(f"{threads} thread(s)")
        cv2.setNumThreads(threads)
        for program, image_name in PROGRAMS.items():
            image = cv2.imread(str(IMAGE_DIRECTORY / image_name))
            runs = {name: partial(program(each, SHARED, directory), image) for name, each in ENGINES.items()}
            print_times(
                program.__name__ + " (depthwise)" * (program.__name__ in DEPTHWISE), time_interleaved(runs)
            )
        for case, (size, arguments) in BLOBS.items():
            image = cv2.resize(cv2.imread(str(IMAGE_DIRECTORY / "dog.jpg")), size)
            image = image.astype("float32") if "floats" in case else image
            runs = {name: partial(x.dnn.blobFromImage, image, *arguments) for name, x in ENGINES.items()}
            print_times(f"blob {case}", time_interleaved(runs))
