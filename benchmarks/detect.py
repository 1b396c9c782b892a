"""YOLOX-Nano with each input type of `Detector`, on small and large images, on one thread."""

import cv2
import numpy as np
from PIL import Image
from timing import IMAGE_DIRECTORY, SHARED, print_times, time_interleaved
from yolox_peer import detect, open_session

import besra

MODEL = SHARED / "models/onnx-yolox/yolox_nano.onnx"
cv2.setNumThreads(1)
session, original = open_session(MODEL, threads=1), cv2.imread(str(IMAGE_DIRECTORY / "dog.jpg"))
detector = besra.Detector(MODEL, threads=1)

for size in [(160, 120), (1280, 720), (4032, 3024)]:
    frame = cv2.resize(original, size)
    jpeg, image = cv2.imencode(".jpg", frame)[1], Image.fromarray(frame[..., ::-1])
    input_types = {
        "array": (frame, lambda: frame),
        "PIL image": (image, lambda: cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)),
        "JPEG": (jpeg.tobytes(), lambda: cv2.imdecode(jpeg, cv2.IMREAD_COLOR)),
    }
    for name, (source, to_array) in input_types.items():
        times = time_interleaved(
            {"onnxruntime": lambda: detect(session, to_array()), "besra": lambda: detector(source)}
        )
        print_times(f"{size[0]}x{size[1]} {name}", times)

low_threshold_detector = besra.Detector(MODEL, confidence=0.001, threads=1)
print_times(
    "confidence 0.001",
    time_interleaved(
        {
            "onnxruntime": lambda: detect(session, original, 0.001),
            "besra": lambda: low_threshold_detector(original),
        }
    ),
)

network = besra.load(MODEL, threads=1)
for batch in (1, 8):
    blob = cv2.dnn.blobFromImages([original] * batch, size=(416, 416))
    peer = {"onnxruntime": lambda: [session.run(None, {"images": one[None]}) for one in blob]}
    print_times(
        f"Network.run, batch of {batch}", time_interleaved(peer | {"besra": lambda: network.run(blob)})
    )
