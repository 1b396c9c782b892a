"""OpenCV 4 programs in the style of OpenCV's tutorials.

Each takes the cv2 module and the directories of its files, loads its model, and returns its per-frame
function. Detections are rows of (class id, score, four integer pixel coordinates).

As a script, this runs all of them after `cv.install()`: cv_programs.py SHARED_DIRECTORY WEIGHTS_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

EDGES_PROTOTXT = """
input: "data" input_shape { dim: 1 dim: 3 dim: 500 dim: 500 }
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
        convolution_param { num_output: 32 kernel_size: 3 pad: 9 } }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "conv1" }
layer { name: "pool" type: "Pooling" bottom: "conv1" top: "pool"
        pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
layer { name: "conv2" type: "Convolution" bottom: "pool" top: "conv2"
        convolution_param { num_output: 32 kernel_size: 3 pad: 1 } }
layer { name: "relu2" type: "ReLU" bottom: "conv2" top: "conv2" }
layer { name: "score" type: "Convolution" bottom: "conv2" top: "score"
        convolution_param { num_output: 1 kernel_size: 1 } }
layer { name: "up" type: "Deconvolution" bottom: "score" top: "up"
        convolution_param { num_output: 1 kernel_size: 4 stride: 2 } }
layer { name: "crop" type: "Crop" bottom: "up" bottom: "data" top: "crop" }
layer { name: "edges" type: "Sigmoid" bottom: "crop" top: "edges" }
"""
"""One branch of an edge detector like HED, which needs a center crop."""


def write_weights(shared: Path, directory: Path) -> None:
    """Write random weights for the programs that have no trained model."""
    from tests.support.caffe_models import write_caffemodel, write_random_caffemodel
    from tests.support.reference import sample_normal

    prototxt = shared / "architectures/caffe/MobileNetSSD_deploy.prototxt"
    write_random_caffemodel(prototxt, directory / "mobilenet.caffemodel")
    shapes = {"conv1": (32, 3, 3, 3), "conv2": (32, 32, 3, 3), "score": (1, 32, 1, 1), "up": (1, 1, 4, 4)}
    weights = {name: [sample_normal(*shape) / 16, sample_normal(shape[0])] for name, shape in shapes.items()}
    write_caffemodel(directory / "edges.caffemodel", weights)
    (directory / "edges.prototxt").write_text(EDGES_PROTOTXT)


def _decode_ssd_output(detections, image, threshold):
    (h, w), rows = image.shape[:2], []
    for i in range(0, detections.shape[2]):
        confidence = detections[0, 0, i, 2]
        if confidence > threshold:
            box = detections[0, 0, i, 3:7] * np.array([w, h, w, h])
            rows.append([int(detections[0, 0, i, 1]), confidence, *box.astype("int")])
    return rows


def face_ssd(cv2, shared, _):
    model = f"{shared}/models/caffe-res10-face"
    weights = f"{model}/res10_300x300_ssd_iter_140000.caffemodel"
    net = cv2.dnn.readNetFromCaffe(f"{model}/deploy.prototxt", weights)

    def detect(image):
        blob = cv2.dnn.blobFromImage(cv2.resize(image, (300, 300)), 1.0, (300, 300), (104.0, 177.0, 123.0))
        net.setInput(blob)
        return _decode_ssd_output(net.forward(), image, 0.5)

    return detect


def mobilenet_ssd(cv2, shared, directory):
    prototxt = f"{shared}/architectures/caffe/MobileNetSSD_deploy.prototxt"
    net = cv2.dnn.readNetFromCaffe(prototxt, f"{directory}/mobilenet.caffemodel")

    def detect(image):
        net.setInput(cv2.dnn.blobFromImage(cv2.resize(image, (300, 300)), 0.007843, (300, 300), 127.5))
        return _decode_ssd_output(net.forward(), image, 0.2)

    return detect


def _load_yolo(cv2, stem, side):
    net = cv2.dnn.readNetFromDarknet(f"{stem}.cfg", f"{stem}.weights")
    net.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
    net.setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
    names = net.getLayerNames()
    output_layers = [names[i - 1] for i in net.getUnconnectedOutLayers()]

    def detect(image):
        (height, width), boxes, confidences, class_ids = image.shape[:2], [], [], []
        net.setInput(cv2.dnn.blobFromImage(image, 1 / 255.0, (side, side), swapRB=True, crop=False))
        for output in net.forward(output_layers):
            for detection in output[output[:, 4] > 0.3]:
                class_id = np.argmax(detection[5:])
                if (confidence := detection[5 + class_id]) > 0.3:
                    x, y, w, h = (detection[0:4] * np.array([width, height, width, height])).astype("int")
                    boxes.append([int(x - w / 2), int(y - h / 2), int(w), int(h)])
                    confidences.append(float(confidence))
                    class_ids.append(class_id)
        ticks, _ = net.getPerfProfile()
        assert ticks / cv2.getTickFrequency() > 0
        kept = cv2.dnn.NMSBoxes(boxes, confidences, 0.3, 0.4)
        return [[class_ids[i], confidences[i], *boxes[i]] for i in kept.flatten()] if len(kept) else []

    return detect


def yolov3_tiny(cv2, shared, _):
    return _load_yolo(cv2, f"{shared}/models/darknet-yolov3-tiny/yolov3-tiny", 416)


def yolo_fastest(cv2, shared, _):
    return _load_yolo(cv2, f"{shared}/models/darknet-yolo-fastest/yolo-fastest-1.1", 320)


def tensorflow_ssd(cv2, shared, _):
    directory = f"{shared}/models/tf-ssdlite-person"
    model = cv2.dnn_DetectionModel(
        f"{directory}/frozen_inference_graph.pb", f"{directory}/graph.generated.pbtxt"
    )
    model.setInputSize(300, 300)
    model.setInputScale(1.0)
    model.setInputMean((0, 0, 0))
    model.setInputSwapRB(True)

    def detect(image):
        class_ids, confidences, boxes = model.detect(image, confThreshold=0.5)
        return [
            [class_id, score, *box]
            for class_id, score, box in zip(class_ids, confidences, boxes, strict=True)
        ]

    return detect


def hog_people(cv2, *_):
    hog = cv2.HOGDescriptor()
    hog.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())

    def detect(image):
        rects, weights = hog.detectMultiScale(image, winStride=(8, 8), padding=(8, 8), scale=1.05)
        return sorted([0, weight, *rect] for rect, weight in zip(rects, weights, strict=True))

    return detect


class CropLayer:
    def __init__(self, params, blobs):
        self.top = self.left = self.bottom = self.right = 0

    def getMemoryShapes(self, inputs):
        (batch, channels, height, width), target = inputs
        self.top, self.left = (height - target[2]) // 2, (width - target[3]) // 2
        self.bottom, self.right = self.top + target[2], self.left + target[3]
        return [[batch, channels, target[2], target[3]]]

    def forward(self, inputs):
        return [inputs[0][:, :, self.top : self.bottom, self.left : self.right]]


def custom_crop(cv2, _, directory):
    net = cv2.dnn.readNet(f"{directory}/edges.caffemodel", f"{directory}/edges.prototxt")

    def detect_edges(image):
        net.setInput(cv2.dnn.blobFromImage(image, 1 / 64, image.shape[1::-1], (104.007, 116.669, 122.679)))
        return net.forward()[0, 0]

    cv2.dnn_registerLayer("Crop", CropLayer)
    detect_edges(np.zeros((32, 48, 3), np.uint8))
    cv2.dnn_unregisterLayer("Crop")
    return detect_edges


PROGRAMS = {
    face_ssd: "faces_2.jpg",
    mobilenet_ssd: "dog.jpg",
    yolov3_tiny: "dog.jpg",
    yolo_fastest: "dog.jpg",
    tensorflow_ssd: "person.jpg",
    hog_people: "street_pedestrians.png",
    custom_crop: "person.jpg",
}
"""The input image of each program."""


def run_program(program, cv2, shared, directory):
    return np.array(
        program(cv2, shared, directory)(cv2.imread(f"{shared}/images/photos/{PROGRAMS[program]}"))
    )


if __name__ == "__main__":
    import cv2

    from besra import cv

    cv.install()
    cv2.setNumThreads(1)
    results = {program.__name__: run_program(program, cv2, *sys.argv[1:]) for program in PROGRAMS}
    np.savez(Path(sys.argv[2]) / f"opencv{cv2.__version__[0]}.npz", **results)
