"""Tiny YOLOs with random weights, for masks, poses and oriented boxes."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.onnx_cases import make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, STRIDES, read_files
from tests.support.small_yolo import CENTERS_TO_CORNERS, CLASS_COUNT, YoloBuilder, get_grid
from tests.support.tflite_models import TfliteModelBuilder

COEFFICIENT_COUNT = 8
PROTOTYPE_STRIDE = 4
KEYPOINT_SHAPE = (5, 3)
TFLITE_SCALE = 1 / 60
"""The quantization step of an int8 table. It does not divide the anchors, so they are rounded."""


class TaskBuilder(YoloBuilder):
    """Each method that adds predictions returns tensors of [1, anchors, values]."""

    def add_prototypes(self, channel_count=COEFFICIENT_COUNT):
        """They are centered, so that a mask covers only a part of its box."""
        x = self.add_feature_map(channel_count, PROTOTYPE_STRIDE)
        self.operands[self.nodes[-1].input[2]][:] = 0
        return self("Mul", x, self("Sigmoid", x))

    def add_coefficients(self, width=COEFFICIENT_COUNT):
        return self.add_all_rows(width, self.strides)

    def add_keypoints(self, shape=KEYPOINT_SHAPE, scale=2, offset=0, activation="Sigmoid"):
        """The defaults are YOLOv8's. YOLO26 has a `scale` of 1 and an `offset` of 0.5."""
        count, width = shape
        values = self("Reshape", self.add_all_rows(count * width, self.strides), make_ints(1, -1, *shape))
        xy, logits = (self("Slice", values, *map(make_ints, bounds)) for bounds in [(0, 2, 3), (2, 3, 3)])
        xy = self("Add", self("Mul", xy, make_floats(scale)), self.cells[:, None] + offset)
        values = self("Mul", xy, self.cell_strides[:, None])
        if width == 3:
            values = self("Concat", values, self(activation, logits), axis=3)
        return self("Reshape", values, make_ints(1, -1, count * width))

    def add_angles(self, shift=0.25):
        """YOLOv8's. With a `shift` of None, they are YOLO26's, which have no activation."""
        angles = self.add_all_rows(1, self.strides)
        if shift is None:
            return angles
        return self("Mul", self("Sub", self("Sigmoid", angles), make_floats(shift)), make_floats(np.pi))

    def add_rotated_boxes(self, angles):
        """Add centers and sizes, decoded from distances along each box's own axes."""
        origins = (self.cells + 0.5) * self.cell_strides
        centers, sizes = self.add_split(self.add_distance_boxes(), 2, 2)
        x, y = self.add_split(self("Sub", centers, origins), 1, 1)
        cos, sin = self("Cos", angles), self("Sin", angles)
        rotated_x = self("Sub", self("Mul", x, cos), self("Mul", y, sin))
        rotated_y = self("Add", self("Mul", x, sin), self("Mul", y, cos))
        return self.join(self("Add", self.join(rotated_x, rotated_y), origins), sizes)

    def add_branches(self, task, is_yolo26=False):
        """Add boxes as centers and sizes, and the extra columns of `task`."""
        if task == "obb":
            angles = self.add_angles(None) if is_yolo26 else self.add_angles()
            return self.add_rotated_boxes(angles), angles
        if task == "pose":
            keypoints = self.add_keypoints(scale=1, offset=0.5) if is_yolo26 else self.add_keypoints()
            return self.add_distance_boxes(), keypoints
        return self.add_distance_boxes(), self.add_coefficients()

    def add_yolov8_outputs(self, task, class_count=CLASS_COUNT):
        """Add a table of [1, values, anchors], and any prototypes."""
        boxes, extras = self.add_branches(task)
        table = self.transpose(self.join(boxes, self.add_scores(class_count), extras))
        return [table, self.add_prototypes()] if task == "segment" else [table]

    def add_yolo26_outputs(self, task, row_count=120):
        """Add the top rows of (box, score, class, extras), and any prototypes."""
        boxes, extras = self.add_branches(task, is_yolo26=True)
        boxes = boxes if task == "obb" else self("MatMul", boxes, CENTERS_TO_CORNERS)
        width = {"segment": COEFFICIENT_COUNT, "pose": np.prod(KEYPOINT_SHAPE), "obb": 1}[task]
        table = self.join(boxes, self.add_scores(), extras)
        boxes, scores, extras = self.add_split(table, 4, CLASS_COUNT, width)
        rows = self.add_top_k(boxes, scores, [extras], row_count)
        return [rows, self.add_prototypes()] if task == "segment" else [rows]

    def add_yolov5_outputs(self, anchor_count=2):
        """Add YOLOv5's table, whose coefficients share the other values' convolution, and its prototypes."""
        width = 5 + CLASS_COUNT + COEFFICIENT_COUNT
        values = self.add_all_rows(width, self.strides, [anchor_count] * len(self.strides))
        *logits, coefficients = self.add_split(values, 2, 2, 1 + CLASS_COUNT, COEFFICIENT_COUNT)
        xy, wh, scores = (self("Sigmoid", x) for x in logits)
        cells, strides = (x.repeat(anchor_count, 0) for x in (self.cells, self.cell_strides))
        centers = self("Mul", self("Add", self("Mul", xy, make_floats(2)), cells - 0.5), strides)
        anchor_sizes = strides * np.resize(make_floats(8, 12, 14, 6)[: 2 * anchor_count], cells.shape)
        sizes = self("Mul", self("Pow", wh, make_floats(2)), anchor_sizes)
        return [self.join(centers, sizes, scores, coefficients), self.add_prototypes()]


class TfliteTaskBuilder(TfliteModelBuilder):
    """A YOLOv8 head without distance bins, with normalized coordinates and channels-last prototypes."""

    def __init__(self, is_quantized):
        super().__init__()
        self.is_quantized, self.cells = is_quantized, np.vstack([get_grid(n) for n in STRIDES])
        self.steps = np.float32([[n / INPUT_SIZE] for n in STRIDES for _ in get_grid(n)])
        self.image = self.add_input(shape := (1, INPUT_SIZE, INPUT_SIZE, 3))
        if is_quantized:
            self.image = self("QUANTIZE", self.image, shape=shape, scale=1 / 255, zero_point=-128)

    def __call__(self, name, *inputs, shape=(1,), options=None, scale=TFLITE_SCALE, zero_point=0):
        output = self.add_tensor(shape, *(("int8", scale, zero_point) if self.is_quantized else ()))
        inputs = [self.add_numbers(x) if isinstance(x, np.ndarray) else x for x in inputs]
        return self.add_operator(name, inputs, [output], options)

    def add_numbers(self, values, scale=None, dtype=np.int8):
        if not self.is_quantized:
            return self.add_constant(np.float32(values))
        scale = scale or abs(values).max() / 127
        return self.add_constant(np.rint(values / scale).astype(dtype), scale=scale)

    def add_feature_map(self, width, stride, bias=0):
        weights = sample_normal(width, 1, 1, 3, seed=len(self.graph.tensors)).clip(-2, 2) / 4
        operands = (
            self.add_numbers(weights, 1 / 254),
            self.add_numbers(np.full(width, bias), 1 / 255 / 254, np.int32),
        )
        return self("CONV_2D", self.image, *operands, options=schema.Conv2DOptionsT(0, stride, stride))

    def add_rows(self, *shape, bias=0):
        levels = (self.add_feature_map(np.prod(shape), stride, bias) for stride in STRIDES)
        return self.join(*(self("RESHAPE", x, [1, -1, *shape]) for x in levels), axis=1)

    def join(self, *parts, axis=-1):
        return self("CONCATENATION", *parts, options=schema.ConcatenationOptionsT(axis))

    def add_slice(self, x, start, *cell_shape):
        shape = [1, len(self.cells), *cell_shape]
        return self("SLICE", x, [*[0] * (len(shape) - 1), start], shape, shape=shape)

    def add_sigmoid(self, x):
        x = self("LOGISTIC", x, scale=1 / 256, zero_point=-128)
        return self("QUANTIZE", x) if self.is_quantized else x

    def add_boxes(self):
        distances = self("MUL", self.add_rows(4, bias=1), self.steps)
        before, after = (self.add_slice(distances, start, 2) for start in (0, 2))
        shifts = self("MUL", self("SUB", after, before), make_floats(0.5))
        return self.join(self("ADD", shifts, (self.cells + 0.5) * self.steps), self("ADD", before, after))

    def add_keypoints(self, unit):
        values, steps = self.add_rows(*KEYPOINT_SHAPE), self.steps[:, None] * unit
        xy, logits = (self.add_slice(values, i, KEYPOINT_SHAPE[0], n) for i, n in [(0, 2), (2, 1)])
        xy = self("ADD", self("MUL", xy, 2 * steps), self.cells[:, None] * steps)
        return self("RESHAPE", self.join(xy, self.add_sigmoid(logits)), [1, len(self.cells), -1])


def build_tflite_task_model(directory, task, is_quantized=False, keypoint_unit=1):
    """`task` is "segment" or "pose". Older exports have a `keypoint_unit` of `INPUT_SIZE`."""
    model = TfliteTaskBuilder(is_quantized)
    extras = model.add_rows(COEFFICIENT_COUNT) if task == "segment" else model.add_keypoints(keypoint_unit)
    logits = model.add_rows(CLASS_COUNT, bias=[-1, 0.5, -1])  # no class ties with the best
    table = model.join(model.add_boxes(), model.add_sigmoid(logits), extras)
    outputs = [model("TRANSPOSE", table, [0, 2, 1])]
    if task == "segment":
        outputs.append(model.add_feature_map(COEFFICIENT_COUNT, PROTOTYPE_STRIDE))
    model.graph.outputs = (
        [model.add_operator("DEQUANTIZE", [x]) for x in outputs] if is_quantized else outputs
    )
    return read_files(model.save(directory))


def build_tflite_tasks(directory):
    """Return each model's files, keyed like those of `build_small_tasks`."""
    variants = [("segment", True), ("pose", False)]
    return {f"yolov8 {task} tflite": build_tflite_task_model(directory, task, x) for task, x in variants}


def create_metadata(task, class_count=CLASS_COUNT, keypoint_shape=KEYPOINT_SHAPE):
    """Return the metadata that Ultralytics exports."""
    names = {class_id: f"class {class_id}" for class_id in range(class_count)}
    metadata = {"author": "Ultralytics", "task": task, "names": str(names), "imgsz": str([INPUT_SIZE] * 2)}
    return metadata | ({"kpt_shape": str(list(keypoint_shape))} if task == "pose" else {})


def build_task_model(task, head="yolov8"):
    """Return the files of a model for "segment", "pose" or "obb". The head "yolov5" has only the first."""
    net = TaskBuilder()
    if head == "yolov5":
        return net.to_files(*net.add_yolov5_outputs())
    outputs = net.add_yolo26_outputs(task) if head == "yolo26" else net.add_yolov8_outputs(task)
    return net.to_files(*outputs, **create_metadata(task))


def build_small_tasks():
    """Return each model's files, keyed by the name of its head and its task."""
    variants = [(head, task) for head in ("yolov8", "yolo26") for task in ("segment", "pose", "obb")]
    return {
        f"{head} {task}": build_task_model(task, head) for head, task in [("yolov5", "segment"), *variants]
    }
