"""Tiny YOLOs with random weights, each with the output layers of one exporter."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.onnx_cases import make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, STRIDES, OnnxDetectorBuilder, read_files
from tests.support.tflite_models import TfliteModelBuilder

CLASS_COUNT = 3
NMS_IOU, NMS_CONFIDENCE = 0.2, 0.5
CENTERS_TO_CORNERS = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])


def get_grid(stride):
    """Return the (column, row) of each cell."""
    lengths = range(INPUT_SIZE // stride)
    return np.float32([(x, y) for y in lengths for x in lengths])


class YoloBuilder(OnnxDetectorBuilder):
    """Each method that adds predictions returns tensors of [1, anchors, values]."""

    def __init__(self, strides=STRIDES):
        super().__init__("yolov5")
        self.strides = strides
        self.cells = np.vstack([get_grid(n) for n in strides])
        self.cell_strides = np.float32([[n] for n in strides for _ in get_grid(n)])

    def add_backbone_conv(self, x, input_count, kernel_size):
        weights = sample_normal(self.channels, input_count, kernel_size, kernel_size, seed=len(self.nodes))
        scale = np.float32(kernel_size * input_count**0.5)
        return self("Conv", x, weights / scale, pads=[kernel_size // 2] * 4)

    def add_repvgg_blocks(self):
        for _ in range(4):
            self.features = self("Relu", self.add_backbone_conv(self.features, self.channels, 3))

    def add_elan_blocks(self):
        for _ in range(3):
            branches = [self.add_backbone_conv(self.features, self.channels, 1) for _ in range(4)]
            self.features = self.add_backbone_conv(self("Concat", *branches, axis=1), 4 * self.channels, 1)

    def add_smoothing(self):
        self.features = self("AveragePool", self.features, kernel_shape=[2, 2], pads=[0, 0, 1, 1])

    def transpose(self, x):
        return self("Transpose", x, perm=[0, 2, 1])

    def join(self, *parts):
        return self("Concat", *parts, axis=2)

    def add_scores(self, class_count=CLASS_COUNT):
        return self("Sigmoid", self.add_all_rows(class_count, self.strides))

    def add_distance_boxes(self, bin_count=16, offset=0.5):
        """Add centers and sizes, decoded from distributions over distances."""
        logits = self.add_all_rows(4 * bin_count, self.strides)
        for operand in self.operands.values():  # biases for short distances, so that few boxes are clipped
            if isinstance(operand, np.ndarray) and operand.shape == (4 * bin_count,):
                operand[:] = -np.tile(np.arange(bin_count), 4) / 2
        logits = self("Reshape", logits, make_ints(1, -1, 4, bin_count))
        probabilities = self("Softmax", self("Transpose", logits, perm=[0, 3, 1, 2]), axis=1)
        distances = self("Conv", probabilities, np.arange(bin_count, dtype=np.float32).reshape(1, -1, 1, 1))
        before, after = self.add_split(self("Reshape", distances, make_ints(1, -1, 4)), 2, 2)
        centers = self("Add", self("Mul", self("Sub", after, before), make_floats(0.5)), self.cells + offset)
        return self("Mul", self.join(centers, self("Add", before, after)), self.cell_strides)

    def add_anchor_table(self, class_count=CLASS_COUNT, is_in_place=False):
        """Add YOLOv5's and YOLOv7's decoded table. Assignments in place are exported as ScatterND."""
        values = self("Sigmoid", self.add_all_rows(5 + class_count, self.strides))
        xy, wh, scores = self.add_split(values, 2, 2, 1 + class_count)
        centers = self("Mul", self("Add", self("Add", xy, xy), self.cells - 0.5), self.cell_strides)
        sizes = self("Mul", self("Mul", wh, wh), self.cell_strides * make_floats(8, 12))
        if not is_in_place:
            return self.join(centers, sizes, scores)
        indices = np.moveaxis(np.indices((1, len(self.cells), 4)), 0, -1)
        return self("ScatterND", values, indices, self.join(centers, sizes))

    def add_offset_table(self):
        """Add the decoded table of YOLOX and of YOLOv6's first release."""
        xy, wh, logits = self.add_split(
            self.add_all_rows(5 + CLASS_COUNT, self.strides), 2, 2, 1 + CLASS_COUNT
        )
        boxes = self("Mul", self.join(self("Add", xy, self.cells), self("Exp", wh)), self.cell_strides)
        return self.join(boxes, self("Sigmoid", logits))

    def add_yolov6_table(self, objectness=1):
        column = np.full((1, len(self.cells), 1), objectness, np.float32)
        return self.join(self.add_distance_boxes(17), column, self.add_scores())

    def add_nms_rows(self, table, class_count=CLASS_COUNT, class_offset=None):
        """Add rows of (image, box, class, score). YOLOv7 has a `class_offset`; YOLOv6 runs per class."""
        centers, objectness, scores = self.add_split(table, 4, 1, class_count)
        boxes = self("MatMul", centers, CENTERS_TO_CORNERS)
        scores = self("Mul", scores, objectness) if class_count > 1 else objectness
        nms_boxes, classes = boxes, None
        if class_offset is not None:
            classes = self("Cast", self("ArgMax", scores, axis=2), to=1)
            scores = self("ReduceMax", scores, axes=[2])
            nms_boxes = self("Add", boxes, self("Mul", classes, make_floats(class_offset)))
        scores = self.transpose(scores)
        parameters = make_ints(999), make_floats(NMS_IOU), make_floats(NMS_CONFIDENCE)
        kept = self("NonMaxSuppression", nms_boxes, scores, *parameters)
        images, kept_classes = (
            self("Cast", self("Gather", kept, make_ints(n), axis=1), to=1) for n in (0, 1)
        )
        anchors = self("Gather", kept, make_ints(0, 2), axis=1)
        columns = images, self("GatherND", boxes, anchors)
        columns += (self("GatherND", classes, anchors) if classes else kept_classes,)
        return self(
            "Concat", *columns, self("Reshape", self("GatherND", scores, kept), make_ints(-1, 1)), axis=1
        )

    def add_top_k_rows(self, *extras, count=120):
        """Add YOLO26's rows of (box, score, class, extras), from the top pairs of an anchor and a class."""
        boxes = self("MatMul", self.add_distance_boxes(), CENTERS_TO_CORNERS)
        table = self.join(boxes, self.add_scores(), *extras)
        boxes, scores, *extras = self.add_split(table, 4, CLASS_COUNT, *[1] * len(extras))
        return self.add_top_k(boxes, scores, extras, count)

    def add_top_k(self, boxes, scores, extras, count):
        scores, indices = self("TopK", self("Flatten", scores), make_ints(count), outputs=2)
        anchors = self("Reshape", self("Div", indices, make_ints(CLASS_COUNT)), make_ints(-1))
        classes = self("Cast", self("Mod", indices, make_ints(CLASS_COUNT)), to=1)
        boxes, *extras = (self("Gather", x, anchors, axis=1) for x in (boxes, *extras))
        return self.join(
            boxes, *(self("Reshape", x, make_ints(1, -1, 1)) for x in (scores, classes)), *extras
        )


def build_tflite_yolov5(directory, dtype="float32", offset=-0.5):
    """As YOLOv5's export.py converts it: channels last, 4-D rows, normalized boxes and no metadata."""
    model, is_quantized, width = TfliteModelBuilder(), dtype != "float32", 5 + CLASS_COUNT

    def add(name, *inputs, shape=(1,), options=None, scale=1 / 256, zero_point=-128):
        output = model.add_tensor(shape, *(("int8", scale, zero_point) if is_quantized else ()))
        return model.add_operator(name, inputs, [output], options)

    def add_constant(values, scale=None, dtype=np.int8):
        if not is_quantized:
            return model.add_constant(np.float32(values))
        scale = scale or abs(values).max() / 127
        return model.add_constant(np.rint(values / scale).astype(dtype), scale=scale)

    shape, levels = (1, INPUT_SIZE, INPUT_SIZE, 3), []
    image = model.add_input(shape, dtype, 1 / 255 if is_quantized else None, -128 * (dtype == "int8"))
    if dtype == "uint8":
        image = model.add_operator("QUANTIZE", [image], [model.add_tensor(shape, "int8", 1 / 255, -128)])
    for stride in STRIDES:
        weights = add_constant(sample_normal(2 * width, 1, 1, 3, seed=stride).clip(-1, 1), 1 / 127)
        bias = add_constant(np.tile([0, 0, 2, 2, *[0] * (width - 4)], 2), 1 / 255 / 127, np.int32)
        logits = {"scale": 1 / 16, "zero_point": 0}
        x = add("CONV_2D", image, weights, bias, options=schema.Conv2DOptionsT(0, stride, stride), **logits)
        x = add("LOGISTIC", add("RESHAPE", x, [1, -1, 2, width], **logits))
        cell_count = (INPUT_SIZE // stride) ** 2
        shapes = {start: [1, cell_count, 2, length] for start, length in [(0, 2), (2, 2), (4, width - 4)]}
        xy, wh, scores = (
            add("SLICE", x, [0, 0, 0, i], lengths, shape=lengths) for i, lengths in shapes.items()
        )
        step = stride / INPUT_SIZE
        xy = add("MUL", xy, add_constant(np.full(2, 2 * step)))
        xy = add("ADD", xy, add_constant((get_grid(stride)[:, None] + offset) * step))
        wh = add("MUL", add("MUL", wh, wh), add_constant(np.array([[1, 2], [2, 1.5]]) * step))
        x = add("CONCATENATION", xy, wh, scores, options=schema.ConcatenationOptionsT(-1))
        levels.append(add("RESHAPE", x, [1, -1, width]))
    table = add("CONCATENATION", *levels, options=schema.ConcatenationOptionsT(1))
    if dtype == "uint8":
        model.add_operator("QUANTIZE", [table], [model.add_tensor((), "uint8", 1 / 256)])
    return read_files(model.save(directory))


def build_small_yolos(directory):
    """Return each detector's files, keyed by the name of its head and an optional variant."""
    v6, v7, v9, v26 = (YoloBuilder() for _ in range(4))
    v7.add_elan_blocks()
    v9.add_smoothing()
    return {
        "yolov5 tflite": build_tflite_yolov5(directory, "uint8"),
        "yolov6": v6.to_files(v6.add_yolov6_table()),
        "yolov7": v7.to_files(v7.add_nms_rows(v7.add_anchor_table(), class_offset=640)),
        "yolov9": v9.to_files(
            *(v9.transpose(v9.join(v9.add_distance_boxes(), v9.add_scores())) for _ in range(2))
        ),
        "yolo26 multi-label": v26.to_files(v26.add_top_k_rows()),
    }
