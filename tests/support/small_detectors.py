"""A tiny detector with random weights for each head and each format."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

from besra.detect.identification.families import FAMILIES
from besra.export import to_onnx
from tests.support import darknet_models as darknet
from tests.support import tensorflow_models as tensorflow
from tests.support.caffe_models import format_layer, format_param_layer, write_caffemodel
from tests.support.onnx_cases import GraphInput, make_case, make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.tflite_models import TfliteModelBuilder

INPUT_SIZE = 64
STRIDES = (8, 16, 32)
ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": "{0: 'a', 1: 'b'}", "imgsz": "[64, 64]"}


class OnnxDetectorBuilder:
    """Builds an ONNX model that starts with a family's stem."""

    def __init__(self, family):
        self.nodes, self.operands = [], {"image": GraphInput(sample_normal(1, 3, INPUT_SIZE, INPUT_SIZE))}
        self.family, self.features, self.channels = family, "image", 3
        for outputs, inputs, kernel_size in FAMILIES[family].stem or [(4, 3, 3)]:
            weights = sample_normal(outputs or 8, inputs, kernel_size, kernel_size) / np.float32(
                kernel_size * inputs**0.5
            )
            group, self.channels = self.channels // inputs, len(weights)
            self.features = self("Conv", self.features, weights, group=group, pads=[kernel_size // 2] * 4)

    def __call__(self, kind, *inputs, outputs=1, name=None, **attributes):
        """Add a node. Arrays among its inputs become constants."""
        node_name = f"n{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{node_name}.{index}" for index, x in enumerate(inputs)]
        self.operands |= {key: x for key, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        results = [name or f"{node_name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results if outputs > 1 else results[0]

    def add_feature_map(self, channels, stride):
        weights = sample_normal(channels, self.channels, 1, 1, seed=len(self.nodes)) / np.float32(
            self.channels
        )
        return self("Conv", self.features, weights, sample_normal(channels), strides=[stride] * 2)

    def add_rows(self, width, stride, anchors=1):
        """Add a tensor of [1, anchors, width]."""
        cells = self("Transpose", self.add_feature_map(width * anchors, stride), perm=[0, 2, 3, 1])
        return self("Reshape", cells, make_ints(1, -1, width))

    def add_all_rows(self, width, strides=STRIDES, anchors=(1, 1, 1, 1)):
        return self("Concat", *map(self.add_rows, [width] * len(strides), strides, anchors), axis=1)

    def add_split(self, x, *widths):
        return self("Split", x, make_ints(*widths), axis=2, outputs=len(widths))

    def to_files(self, *outputs, **metadata):
        model = make_case(self.family, self.nodes, self.operands, outputs).model
        helper.set_model_props(model, metadata)
        return {"model.onnx": model.SerializeToString()}


def get_cells():
    """Return the (column, row) and the stride of each anchor."""
    table = np.float32(
        [(x, y, n) for n in STRIDES for y in range(INPUT_SIZE // n) for x in range(INPUT_SIZE // n)]
    )
    return table[:, :2], table[:, 2:]


def build_yolov5():
    net, (cells, strides) = OnnxDetectorBuilder("yolov5"), get_cells()
    xy, wh, scores = net.add_split(net("Sigmoid", net.add_all_rows(7)), 2, 2, 3)
    centers = net("Mul", net("Add", net("Mul", xy, make_floats(2)), cells - 0.5), strides)
    extents = net(
        "Mul", net("Pow", net("Mul", wh, make_floats(2)), make_floats(2)), strides * make_floats(1, 2)
    )
    return net.to_files(net("Concat", centers, extents, scores, axis=2))


def add_corners(net, distances):
    (cells, strides), (start_distances, end_distances) = get_cells(), net.add_split(distances, 2, 2)
    return [
        net("Mul", net(kind, cells + 0.5, x), strides)
        for kind, x in [("Sub", start_distances), ("Add", end_distances)]
    ]


def build_yolov8():
    net = OnnxDetectorBuilder("yolov8")
    bins = net("Transpose", net("Reshape", net.add_all_rows(16), make_ints(1, -1, 4, 4)), perm=[0, 3, 1, 2])
    distances = net("Conv", net("Softmax", bins, axis=1), make_floats(0, 1, 2, 3).reshape(1, 4, 1, 1))
    low, high = add_corners(net, net("Reshape", distances, make_ints(1, -1, 4)))
    centers, scores = net("Div", net("Add", low, high), make_floats(2)), net("Sigmoid", net.add_all_rows(2))
    rows = net("Concat", centers, net("Sub", high, low), scores, axis=2)
    return net.to_files(net("Transpose", rows, perm=[0, 2, 1]), **ULTRALYTICS)


def build_yolo26():
    net = OnnxDetectorBuilder("yolo26")
    boxes, scores = (
        net("Concat", *add_corners(net, net.add_all_rows(4)), axis=2),
        net("Sigmoid", net.add_all_rows(2)),
    )
    _, top_indices = net("TopK", net("ReduceMax", scores, axes=[2]), make_ints(9), axis=1, outputs=2)
    scores = net("GatherElements", scores, net("Tile", top_indices, make_ints(1, 1, 2)), axis=1)
    boxes = net("GatherElements", boxes, net("Tile", top_indices, make_ints(1, 1, 4)), axis=1)
    classes = net("Cast", net("ArgMax", scores, axis=2), to=1)
    return net.to_files(net("Concat", boxes, net("ReduceMax", scores, axes=[2]), classes, axis=2))


def build_embedded_nms():
    net = OnnxDetectorBuilder("yolo26")
    boxes, scores = (
        net("Concat", *add_corners(net, net.add_all_rows(4)), axis=2),
        net("Sigmoid", net.add_all_rows(1)),
    )
    kept = net(
        "NonMaxSuppression", boxes, net("Transpose", scores, perm=[0, 2, 1]), make_ints(9), make_floats(0.5)
    )
    rows = net("Concat", boxes, scores, net("Round", scores), axis=2)
    rows = net("Gather", rows, net("Gather", kept, np.int64(2), axis=1), axis=1)
    return net.to_files(rows, **ULTRALYTICS) | {"recipe.toml": b'family = "yolo26"\nhead = "rows"\n'}


def build_yolox():
    net = OnnxDetectorBuilder("yolox")
    boxes, scores = net.add_split(net.add_all_rows(7), 4, 3)
    return net.to_files(net("Concat", boxes, net("Sigmoid", scores), axis=2))


def build_yunet():
    net = OnnxDetectorBuilder("yunet")
    branches = [
        ("cls", "Sigmoid", 1),
        ("obj", "Sigmoid", 1),
        ("bbox", "Identity", 4),
        ("kps", "Identity", 10),
    ]
    return net.to_files(
        *(
            net(op, net.add_rows(width, n), name=f"{kind}_{n}")
            for kind, op, width in branches
            for n in STRIDES
        )
    )


def build_nanodet():
    net = OnnxDetectorBuilder("nanodet")
    return net.to_files(
        *(net("Sigmoid", net.add_rows(2, n)) for n in STRIDES), *(net.add_rows(32, n) for n in STRIDES)
    )


def build_nanodet_plus():
    net = OnnxDetectorBuilder("nanodet-plus")
    scores, boxes = net.add_split(net.add_all_rows(34, (*STRIDES, 64)), 2, 32)
    return net.to_files(net("Concat", net("Sigmoid", scores), boxes, axis=2))


def build_fastestdet():
    net = OnnxDetectorBuilder("fastestdet")
    parts = (
        net("Sigmoid", net.add_feature_map(1, 16)),
        net.add_feature_map(4, 16),
        net("Softmax", net.add_feature_map(2, 16), axis=1),
    )
    return net.to_files(net("Concat", *parts, axis=1))


def build_ultraface():
    net, levels = OnnxDetectorBuilder("ultraface"), ((*STRIDES, 64), (3, 2, 2, 3))
    return net.to_files(net("Softmax", net.add_all_rows(2, *levels), axis=2), net.add_all_rows(4, *levels))


def build_blazeface():
    net, levels = OnnxDetectorBuilder("blazeface"), ((8, 16), (2, 6))
    return net.to_files(net.add_all_rows(16, *levels), net.add_all_rows(1, *levels))


def build_darknet_yolo(directory, kind):
    text = f"[net] width={INPUT_SIZE} height={INPUT_SIZE} channels=3 letter_box=1 "
    text += "[convolutional] filters=14 size=3 stride=8 pad=1 "
    heads = {
        "yolo": "activation=linear [yolo] num=3 mask=0,2 anchors=9,12,13,14,25,16 scale_x_y=1.1",
        "diou": "activation=linear [yolo] num=2 anchors=19,22,25,16 nms_kind=diounms beta_nms=0.9",
        "new_coords": "activation=logistic [yolo] num=2 anchors=9,12,25,16 new_coords=1",
        "region": "activation=linear [region] num=2 anchors=1,2,3,4 softmax=1 coords=4",
    }
    cfg = darknet.write_cfg(directory, f"{text}{heads[kind]} classes=2")
    return read_files(*darknet.write_random_weights(cfg, directory))


def build_caffe_ssd(directory):
    text, weights = f'input: "x" input_shape {{ dim: 1 dim: 3 dim: {INPUT_SIZE} dim: {INPUT_SIZE} }}\n', {}
    for name, outputs in [("loc", 8), ("conf", 6)]:
        weights[name] = [sample_normal(outputs, 3, 3, 3) / 4, sample_normal(outputs)]
        fields = f"num_output: {outputs} kernel_size: 3 stride: 16"
        text += format_param_layer("Convolution", "convolution", fields, name=name, tops=name)
        text += format_param_layer(
            "Permute", "permute", "order: [0, 2, 3, 1]", bottoms=name, tops=f"{name}_cells"
        )
    text += format_layer("Flatten", bottoms="loc_cells", tops="offsets")
    text += format_param_layer(
        "Reshape", "reshape", "shape { dim: [0, -1, 3] }", bottoms="conf_cells", tops="logits"
    )
    text += format_param_layer("Softmax", "softmax", "axis: 2", bottoms="logits", tops="scores")
    fields = "min_size: 16 max_size: 24 clip: false variance: [0.1, 0.1, 0.2, 0.2] step: 16 offset: 0.5"
    text += format_param_layer("PriorBox", "prior_box", fields, bottoms="loc x", tops="priors")
    fields = (
        "num_classes: 3 share_location: true background_label_id: 0 code_type: CENTER_SIZE "
        "nms_param { nms_threshold: 0.4 top_k: 20 } keep_top_k: 9 confidence_threshold: 0.1"
    )
    text += format_param_layer("DetectionOutput", "detection_output", fields, bottoms="offsets scores priors")
    files = read_files(write_caffemodel(directory / "net.caffemodel", weights))
    return {"net.prototxt": text.encode(), "recipe.toml": b"mean = 128\nscale = 0.02\n"} | files


def get_anchors():
    """Return (y, x, height, width) for a 4x4 grid."""
    return np.float32([(y / 4 + 1 / 8, x / 4 + 1 / 8, 0.3, 0.4) for y in range(4) for x in range(4)])


def build_tflite_ssd(directory, is_regular):
    model = TfliteModelBuilder()
    image = model.add_operator(
        "DEQUANTIZE", [model.add_input((1, INPUT_SIZE, INPUT_SIZE, 3), "uint8", 1 / 128, 128)]
    )
    model.graph.tensors[image].shape = [1, INPUT_SIZE, INPUT_SIZE, 3]

    def add_rows(width):
        operands = [image, sample_normal(width, 3, 3, 3), sample_normal(width)]
        cells = model.add_operator("CONV_2D", operands, options=schema.Conv2DOptionsT(0, 16, 16))
        return model.add_operator("RESHAPE", [cells, [1, 16, width]])

    inputs = [
        add_rows(4),
        model.add_operator("LOGISTIC", [add_rows(3)], [model.add_tensor((1, 16, 3))]),
        get_anchors(),
    ]
    options = {f"{axis}_scale": 5.0 for axis in "yxhw"} | {"num_classes": 2, "use_regular_nms": is_regular}
    options |= {"max_detections": 9, "max_classes_per_detection": 1}
    options |= {"nms_iou_threshold": 0.3, "nms_score_threshold": 0.1}
    model.add_operator(
        "TFLite_Detection_PostProcess", inputs, [model.add_tensor() for _ in range(4)], custom=options
    )
    model.add_metadata([127.5], [127.5])
    return read_files(model.save(directory, "cat\ndog"))


def build_tensorflow_ssd(directory):
    """Build only the nodes that the reader uses, with the Object Detection API's names."""
    node, nms = tensorflow.format_node, "Postprocessor/map/while/MultiClassNonMaxSuppression"
    dims = " ".join(f"dim {{ size: {n} }}" for n in (-1, -1, -1, 3))
    stack = "Preprocessor/map/TensorArrayStack/TensorArrayGatherV3"
    resize = "Preprocessor/map/while/ResizeBilinear"
    nodes = [
        node("image_tensor", "Placeholder", dtype="type: DT_UINT8", shape=f"shape {{ {dims} }}"),
        node("ToFloat", "Cast", "image_tensor", DstT="type: DT_FLOAT"),
        node("Preprocessor/map/TensorArrayUnstack/TensorArrayScatter/V3", "Scatter", "a", "b", "ToFloat"),
        node(resize, "ResizeBilinear", "one_image", "size", align_corners=False),
        node(stack, "TensorArrayGatherV3", resize),
        node("Preprocessor/mul", "Mul", "step", stack),
        node("Preprocessor/sub", "Sub", "Preprocessor/mul", "one"),
    ]
    centers, radii = get_anchors()[:, :2], get_anchors()[:, 2:] / 2
    constants = {
        "size": [INPUT_SIZE, INPUT_SIZE],
        "step": 2 / 255,
        "one": 1.0,
        "max_boxes": 9,
        "iou": 0.5,
        "min_score": 0.1,
    }
    constants["anchors"] = np.hstack([centers - radii, centers + radii])
    for name, width in [("offsets", 4), ("logits", 3)]:
        constants |= {f"{name}/w": sample_normal(3, 3, 3, width), f"{name}/shape": [1, -1, width]}
        window = {"strides": [1, 16, 16, 1], "padding": "SAME"}
        nodes.append(node(f"{name}/conv", "Conv2D", "Preprocessor/sub", f"{name}/w", **window))
        nodes.append(node(name, "Reshape", f"{name}/conv", f"{name}/shape"))
    for index, suffix in enumerate(["", "_1", "_2", "_3"]):
        constants[f"scale{suffix}"] = 10 / math.ceil((index + 1) / 2)
        nodes.append(node(f"Postprocessor/Decode/div{suffix}", "RealDiv", f"parts:{index}", f"scale{suffix}"))
    nodes += [
        node("scores", "Sigmoid", "logits"),
        node("Postprocessor/Reshape_1", "Reshape", "offsets"),
        node("Postprocessor/Slice", "Slice", "scores"),
        node("Postprocessor/ExpandDims", "ExpandDims", "anchors"),
        node("boxes", "Enter"),
        node(f"{nms}/ClipToWindow", "Minimum", "boxes"),
        node(f"{nms}/FilterGreaterThan/Greater", "Greater", "scores", "min_score"),
        *(node(f"{nms}/Minimum{suffix}", "Minimum", "max_boxes") for suffix in ("", "_1", "_2")),
    ]
    for scope in (f"{nms}/non_max_suppression", f"{nms}/non_max_suppression_1"):
        inputs = f"{nms}/ClipToWindow", "boxes", "max_boxes", "iou", "min_score"
        nodes.append(node(f"{scope}/NonMaxSuppressionV3", "NonMaxSuppressionV3", *inputs))
    outputs = ["detection_boxes", "detection_classes", "detection_scores", "num_detections"]
    nodes += [node(name, "Identity", "boxes") for name in outputs]
    return read_files(tensorflow.write_frozen_graph(directory, "".join(nodes), **constants))


def read_files(*paths):
    return {path.name: path.read_bytes() for path in paths}


def write_files(directory, files):
    """Write `files`, and return the model's paths and the `Detector` keywords for the other files."""
    for name, content in files.items():
        (directory / name).write_bytes(content)
    keywords = {"recipe": directory / "recipe.toml"} if "recipe.toml" in files else {}
    return [directory / name for name in files if name not in ("recipe.toml", "labels.txt")], keywords


def build_small_detectors(directory):
    """Return each detector's files, keyed by the name of its head and an optional variant."""
    detectors = {
        "yolov5": build_yolov5(),
        "yolov8": build_yolov8(),
        "yolo26": build_yolo26(),
        "rows": build_embedded_nms(),
        "yolox": build_yolox(),
        "yunet": build_yunet(),
        "nanodet": build_nanodet(),
        "nanodet-plus": build_nanodet_plus(),
        "fastestdet": build_fastestdet(),
        "ultraface": build_ultraface(),
        "blazeface": build_blazeface(),
        **{
            f"darknet {kind}": build_darknet_yolo(directory, kind)
            for kind in ("yolo", "diou", "new_coords", "region")
        },
        "ssd caffe": build_caffe_ssd(directory),
        "ssd tflite": build_tflite_ssd(directory, is_regular=True),
        "ssd fast": build_tflite_ssd(directory, is_regular=False),
        "ssd tensorflow": build_tensorflow_ssd(directory),
    }
    as_rows = {"darknet-rows": "darknet yolo", "ssd-rows": "ssd caffe", "tensorflow-lists": "ssd tflite"}
    round_tripped = {f"{x} exported": x for x in ("yolox", "ssd caffe", "ssd fast", "ssd tensorflow")}
    for name, source in (as_rows | round_tripped).items():
        paths, keywords = write_files(directory, detectors[source])
        model = to_onnx(*paths, **keywords)
        if name in as_rows:
            del model.metadata_props[1:]  # the detection_output entry
        detectors[name] = {"model.onnx": model.SerializeToString()}
    return detectors
