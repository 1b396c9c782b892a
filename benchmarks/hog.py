"""HOG on one thread: descriptors beside OpenCV 4's, and several models in one pass beside one at a time."""

from dataclasses import replace
from itertools import count

import cv2
import numpy as np
from timing import IMAGE_DIRECTORY, print_times, time_interleaved

from besra import cv, hog

cv2.setNumThreads(1)
cv.setNumThreads(1)
original = cv2.imread(str(IMAGE_DIRECTORY / "street_pedestrians.png"))
descriptors = {"opencv": cv2.HOGDescriptor(), "besra": cv.HOGDescriptor()}
for descriptor in descriptors.values():
    descriptor.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())


def time_case(case, call):
    print_times(
        case,
        time_interleaved(
            {
                name: lambda descriptor=descriptor: call(descriptor)
                for name, descriptor in descriptors.items()
            },
            round_count=3,
        ),
    )


for size in [(64, 128), (640, 480), (1280, 720)]:
    color = cv2.resize(original, size)
    for kind, image in {"color": color, "gray": cv2.cvtColor(color, cv2.COLOR_BGR2GRAY)}.items():
        time_case(f"compute, {size[0]}x{size[1]} {kind}", lambda descriptor: descriptor.compute(image))

frame, small, widths = cv2.resize(original, (640, 480)), cv2.resize(original, (160, 160)), count()
time_case("detect, 640x480", lambda descriptor: descriptor.detect(frame))
time_case("detectMultiScale, 160x160", lambda descriptor: descriptor.detectMultiScale(small))
time_case(
    "detectMultiScale, a new size each time",
    lambda descriptor: descriptor.detectMultiScale(frame[next(widths) % 23 :].copy()),
)
time_case(
    "detectMultiScale, mean shift",
    lambda descriptor: descriptor.detectMultiScale(frame, useMeanshiftGrouping=True),
)

random, gray = np.random.default_rng(0), cv2.cvtColor(cv2.resize(original, (1280, 720)), cv2.COLOR_BGR2GRAY)
windows = [(64, 128), (48, 96), (64, 64), (32, 32), (128, 64), (48, 48), (96, 48), (32, 64)]
models = [hog.Model(window=window) for window in windows]
models = [replace(model, weights=random.normal(0, 0.01, model.length + 1)) for model in models]
engines = {
    "one at a time": lambda: [hog.detect(gray, model, 1, threads=1) for model in models],
    "besra": lambda: hog.detect(gray, models, 1, threads=1),
}
print_times("eight models, 1280x720", time_interleaved(engines))
