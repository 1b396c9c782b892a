"""Tiny two-stage detectors and detectors with their own NMS, with random weights."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.caffe_cases import FASTER_RCNN_POSTPROCESSING
from tests.support.caffe_models import format_layer, format_param_layer, write_caffemodel
from tests.support.onnx_cases import INT64_MAX, GraphInput, make_floats, make_ints
from tests.support.reference import sample_normal
from tests.support.small_detectors import INPUT_SIZE, OnnxDetectorBuilder, get_cells, read_files

CLASS_COUNT = 3
"""Including any background."""
SCORE_THRESHOLD = np.float32(0.2)
BOX_LIMIT = 12
IMAGENET_MEAN = make_floats(0.485, 0.456, 0.406)
_RESIZED_SIZE = 2 * INPUT_SIZE
_STRIDE = 32
_TOP_K = 20


class TorchvisionBuilder(OnnxDetectorBuilder):
    """Writes the layers that PyTorch's exporter writes for torchvision's detectors."""

    def __init__(self, mean=IMAGENET_MEAN, is_batched=True):
        super().__init__("torchvision-ssd")
        image = "image"
        self.nodes.clear()
        self.operands = {image: GraphInput(sample_normal(*[1] * is_batched, 3, INPUT_SIZE, INPUT_SIZE))}
        if not is_batched:
            image = self("Unsqueeze", image, make_ints(0))
        normalized = self("Div", self("Sub", image, mean.reshape(3, 1, 1)), np.float32(0.25))
        sizes = make_ints(1, 3, _RESIZED_SIZE, _RESIZED_SIZE)
        resized = self("Resize", normalized, "", "", sizes, mode="linear")
        self.features = self("Conv", resized, sample_normal(4, 3, 3, 3) / 2, pads=[1] * 4)

    def add_matrix(self, width):
        return self("Squeeze", self.add_rows(width, _STRIDE), make_ints(0))

    def add_boxes(self):
        cells = np.stack(np.meshgrid(*[np.arange(0, _RESIZED_SIZE, _STRIDE)] * 2), -1).reshape(-1, 2)
        anchors = np.hstack([cells - 30, cells + 62]).astype(np.float32)
        boxes = self("Add", self("Mul", self.add_matrix(4), np.float32(3)), anchors)
        return self("Min", self("Relu", boxes), np.float32(_RESIZED_SIZE))

    def add_top_indices(self, scores, k=_TOP_K):
        """Return the top `k` scores above the threshold, and their indices."""
        passing = self("Transpose", self("NonZero", self("Greater", scores, SCORE_THRESHOLD)), perm=[1, 0])
        scores = self("GatherND", scores, passing)
        count = self("ReduceMin", self("Concat", make_ints(k), self("Shape", scores), axis=0))
        scores, order = self("TopK", scores, count, outputs=2)
        return scores, self("Gather", self("Squeeze", passing, make_ints(1)), order)

    def add_ssd_candidates(self):
        boxes, probabilities, rows = self.add_boxes(), self("Softmax", self.add_matrix(CLASS_COUNT)), []
        for class_id in range(1, CLASS_COUNT):
            scores, indices = self.add_top_indices(self("Gather", probabilities, np.int64(class_id), axis=1))
            fill = numpy_helper.from_array(make_ints(class_id))
            labels = self("ConstantOfShape", self("Shape", scores), value=fill)
            rows.append((self("Gather", boxes, indices), scores, labels))
        return [self("Concat", *column, axis=0) for column in zip(*rows, strict=True)]

    def add_dense_candidates(self, has_centerness):
        scores = self("Sigmoid", self.add_matrix(CLASS_COUNT))
        if has_centerness:
            scores = self("Sqrt", self("Mul", scores, self("Sigmoid", self.add_matrix(1))))
        scores, indices = self.add_top_indices(self("Reshape", scores, make_ints(-1)))
        boxes = self("Gather", self.add_boxes(), self("Div", indices, np.int64(CLASS_COUNT)))
        return boxes, scores, self("Mod", indices, np.int64(CLASS_COUNT))

    def add_region_candidates(self, objectness_factor):
        objectness = self("Mul", self("Sigmoid", self.add_matrix(1)), np.float32(objectness_factor))
        objectness = self("Reshape", objectness, make_ints(-1))
        objectness, indices = self.add_top_indices(objectness)
        regions, zeros = self("Gather", self.add_boxes(), indices), self("Mul", indices, np.int64(0))
        kept = self.add_batched_nms(regions, objectness, zeros, iou=0.7)
        regions = self("Gather", regions, kept)
        options = {"output_height": 2, "output_width": 2, "sampling_ratio": 2}
        pooled = self(
            "Flatten", self("RoiAlign", self.features, regions, self("Gather", zeros, kept), **options)
        )
        probabilities = self("Softmax", self("MatMul", pooled, sample_normal(16, CLASS_COUNT) / 4))
        foreground = self("Slice", probabilities, make_ints(1), make_ints(INT64_MAX), make_ints(1))
        scores, indices = self.add_top_indices(self("Reshape", foreground, make_ints(-1)), k=100)
        shape = self(
            "Concat", self("Shape", regions, end=1), make_ints(-1), axis=0
        )  # invalid without regions
        offsets = self("Reshape", self("MatMul", pooled, sample_normal(16, 4) / 4), shape)
        boxes = self("Add", regions, offsets)
        rows, columns = (self(kind, indices, np.int64(CLASS_COUNT - 1)) for kind in ("Div", "Mod"))
        return self("Gather", boxes, rows), scores, self("Add", columns, np.int64(1))

    def add_batched_nms(self, boxes, scores, labels, iou, is_agnostic=False):
        is_empty = self("Equal", self("ReduceProd", self("Shape", boxes), keepdims=0), np.int64(0))
        start = len(self.nodes)
        spacing = self("Add", self("ReduceMax", boxes, keepdims=0), np.float32(1))
        offsets = self("Unsqueeze", self("Mul", self("Cast", labels, to=1), spacing), make_ints(1))
        shifted = self("Unsqueeze", boxes if is_agnostic else self("Add", boxes, offsets), make_ints(0))
        operands = shifted, self("Unsqueeze", scores, make_ints(0, 1)), make_ints(INT64_MAX), make_floats(iou)
        kept = self("Gather", self("NonMaxSuppression", *operands), np.int64(2), axis=1)
        nms_nodes = self.nodes[start:]
        empty = self("Identity", make_ints())
        branches = {
            key: helper.make_graph(
                nodes, key, [], [helper.make_tensor_value_info(x, TensorProto.INT64, None)]
            )
            for key, nodes, x in [("then_branch", self.nodes[-1:], empty), ("else_branch", nms_nodes, kept)]
        }
        # The entries remain as placeholders, since the number of nodes determines the next name.
        self.nodes[start:] = [None] * (len(self.nodes) - start)
        return self("If", is_empty, **branches)

    def to_files(self, *outputs):
        self.nodes = list(filter(None, self.nodes))
        return super().to_files(*outputs)


def build_torchvision(
    kind, is_agnostic=False, box_order=(0, 1, 2, 3), label_offset=0, objectness_factor=1, **options
):
    """Build "ssd", "retinanet", "fcos" or "faster-rcnn". The keywords make near misses."""
    net = TorchvisionBuilder(**options)
    if kind in ("retinanet", "fcos"):
        candidates = net.add_dense_candidates(has_centerness=kind == "fcos")
    else:
        candidates = (
            net.add_ssd_candidates() if kind == "ssd" else net.add_region_candidates(objectness_factor)
        )
    kept = net(
        "Slice", net.add_batched_nms(*candidates, 0.55, is_agnostic), make_ints(0), make_ints(BOX_LIMIT)
    )
    boxes, scores, labels = (net("Gather", x, kept) for x in candidates)
    boxes = net("Gather", net("Mul", boxes, np.float32(0.5)), make_ints(*box_order), axis=1, name="boxes")
    scores = net("Identity", scores, name="scores")
    labels = net("Add", labels, np.int64(label_offset)) if label_offset else labels
    labels = net("Identity", labels, name="labels")
    return net.to_files(boxes, *((labels, scores) if kind == "faster-rcnn" else (scores, labels)))


def add_mmdeploy_nms(net, boxes, scores, score_column=4):
    """Add MMDeploy's NMS of boxes [1, anchors, 4] and scores [1, anchors, classes]."""
    _, top = net("TopK", net("ReduceMax", scores, axes=[2], keepdims=0), make_ints(80), outputs=2)
    boxes, scores = (net("Gather", x, net("Squeeze", top, make_ints(0)), axis=1) for x in (boxes, scores))
    by_class = net("Transpose", scores, perm=[0, 2, 1])
    kept = net("NonMaxSuppression", boxes, by_class, make_ints(200), make_floats(0.65), make_floats(0.05))
    labels, rows = (net("Gather", kept, np.int64(column), axis=1) for column in (1, 2))
    columns = [net("Gather", boxes, rows, axis=1)]
    columns.insert(score_column, net("Reshape", net("GatherND", by_class, kept), make_ints(1, -1, 1)))
    dets = net("Concat", net("Concat", *columns, axis=2), np.zeros((1, 1, 5), np.float32), axis=1)
    labels = net("Concat", net("Unsqueeze", labels, make_ints(0)), np.zeros((1, 1), np.int64), axis=1)
    final_scores = net("Gather", dets, np.int64(score_column), axis=2)
    count = net("Min", make_ints(BOX_LIMIT), net("Gather", net("Shape", final_scores), make_ints(1)))
    order = net("Squeeze", net("TopK", final_scores, count, outputs=2)[1], make_ints(0))
    return net("Gather", dets, order, axis=1, name="dets"), net(
        "Gather", labels, order, axis=1, name="labels"
    )


def build_mmdeploy(is_cspnext=True, **options):
    """Build RTMDet's head, on its own backbone or on another."""
    net, (cells, strides) = OnnxDetectorBuilder("rtmdet"), get_cells()
    if is_cspnext:
        for shape in [(4, 4, 3, 3), (8, 4, 3, 3)]:
            net.features = net("Conv", net.features, sample_normal(*shape) / 6, pads=[1] * 4)
        attention = net("Sigmoid", net("GlobalAveragePool", net.features))
        net.features, net.channels = net("Mul", net.features, attention), 8
    levels = []
    for stride in (8, 16, 32):
        distances = net("Mul", net("Exp", net.add_feature_map(4, stride)), np.float32(stride))
        levels.append(net("Reshape", net("Transpose", distances, perm=[0, 2, 3, 1]), make_ints(1, -1, 4)))
    low, high = net.add_split(net("Concat", *levels, axis=1), 2, 2)
    boxes = net("Concat", net("Sub", cells * strides, low), net("Add", cells * strides, high), axis=2)
    scores = net("Sigmoid", net.add_all_rows(CLASS_COUNT))
    return net.to_files(*add_mmdeploy_nms(net, boxes, scores, **options))


def build_caffe_faster_rcnn(
    directory, proposal="Proposal", has_detection_output=False, box_width=4 * CLASS_COUNT, size=INPUT_SIZE
):
    """With a `box_width` of 8, build an R-FCN."""
    text = f'input: "data" input_shape {{ dim: [1, 3, {size}, {size}] }}\n'
    text += 'input: "im_info" input_shape { dim: [1, 3] }\n'
    weights = {}

    def add_layer(layer_type, stem, fields, bottoms, top):
        nonlocal text
        text += format_param_layer(layer_type, stem, fields, bottoms=bottoms, tops=top, name=top)

    def add_weights(layer_type, stem, fields, bottom, top, shape, deviation):
        filters = sample_normal(*shape, seed=len(weights)) * deviation / np.prod(shape[1:]) ** 0.5
        weights[top] = [filters, np.zeros(shape[0])]
        add_layer(layer_type, stem, f"num_output: {shape[0]} {fields}", bottom, top)

    def add_pointwise(top, channel_count, deviation):
        add_weights(
            "Convolution", "convolution", "kernel_size: 1", "x", top, (channel_count, 8, 1, 1), deviation
        )

    add_weights("Convolution", "convolution", "kernel_size: 3 stride: 8", "data", "x", (8, 3, 3, 3), 1 / 70)
    add_pointwise("objectness", 6, 1)
    add_pointwise("offsets", 12, 0.2)
    text += format_layer("Sigmoid", bottoms="objectness", tops="scores", name="scores")
    if proposal == "Proposal":
        fields = "feat_stride: 8 ratio: [0.5, 1, 2] scale: 2 post_nms_topn: 20"
        add_layer("Proposal", "proposal", fields, "scores offsets im_info", "rois")
    else:
        fields = "layer: 'ProposalLayer' param_str: \"{'feat_stride': 8, 'scales': [2]}\""
        add_layer("Python", "python", fields, "scores offsets im_info", "rois")

    is_position_sensitive = box_width == 8
    if not is_position_sensitive:
        add_layer(
            "ROIPooling", "roi_pooling", "pooled_h: 2 pooled_w: 2 spatial_scale: 0.125", "x rois", "pool"
        )
    for top, width, deviation in [("cls_score", CLASS_COUNT, 1), ("bbox_pred", box_width, 0.1)]:
        if is_position_sensitive:
            add_pointwise(f"{top}_maps", 4 * width, 4 * deviation)
            fields = f"output_dim: {width} group_size: 2 spatial_scale: 0.125"
            add_layer("PSROIPooling", "psroi_pooling", fields, f"{top}_maps rois", f"{top}_bins")
            add_layer("Pooling", "pooling", "pool: AVE kernel_size: 2", f"{top}_bins", top)
        else:
            add_weights("InnerProduct", "inner_product", "", "pool", top, (width, 32), deviation)
    text += format_layer("Softmax", bottoms="cls_score", tops="cls_prob", name="cls_prob")
    if has_detection_output:
        text += FASTER_RCNN_POSTPROCESSING.replace("num_classes: 21", f"num_classes: {CLASS_COUNT}")
    return {"net.prototxt": text.encode()} | read_files(
        write_caffemodel(directory / "net.caffemodel", weights)
    )


def build_small_rcnn_detectors(directory):
    """Return each detector's files, keyed by the name of its head and an optional variant."""
    return {
        **{f"torchvision {x}": build_torchvision(x) for x in ("ssd", "retinanet", "fcos", "faster-rcnn")},
        "rtmdet mmdeploy": build_mmdeploy(),
        "mmdeploy": build_mmdeploy(is_cspnext=False) | {"recipe.toml": b"mean = 128\nscale = 0.02\n"},
        "faster-rcnn": build_caffe_faster_rcnn(directory, "Python"),
        "faster-rcnn opencv": build_caffe_faster_rcnn(directory, has_detection_output=True),
        "faster-rcnn r-fcn": build_caffe_faster_rcnn(directory, box_width=8),
    }
