"""SSD graphs from TensorFlow's Object Detection API.

Their preprocessor and post-processor are loops over the images of a batch, with thousands of nodes.
The API always puts them in the same name scopes, so their settings are read from there, and each is
replaced by one node. The backbone, the heads and the anchors are unchanged.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from besra.errors import Error, require
from besra.formats.tensorflow.nodes import NodeMap, TensorId, TfNode, find_ancestors
from besra.formats.tf_operators import ssd
from besra.formats.tf_operators.translation import TfBuilder, TfTensor, translates
from besra.graph import Array
from besra.graph import operators as ops

OUTPUTS = ["detection_boxes", "detection_classes", "detection_scores", "num_detections"]

_POSTPROCESSOR = "Postprocessor/detections"
_NMS_SCOPE = r"Postprocessor/.*/MultiClassNonMaxSuppression"
_REMEDY = "export the model with the API's export_inference_graph.py, or pass a pbtxt for it"


def is_api_graph(nodes: NodeMap) -> bool:
    return all(name in nodes for name in ["image_tensor", *OUTPUTS])


def replace_loops(nodes: NodeMap) -> NodeMap:
    is_ssd = not any(name.startswith("SecondStage") for name in nodes)
    require(is_ssd, "the model is a Faster or Mask R-CNN, but only the API's SSDs load; convert it to ONNX")
    images = _get_input(_find_node(nodes, r"Preprocessor/map/TensorArrayUnstack/TensorArrayScatter/.*V3"), 2)
    resized = _find_node(nodes, r"Preprocessor/map/TensorArrayStack/TensorArrayGatherV3")
    require(get_input_size(nodes), "the resizer keeps the aspect ratio; export with fixed_shape_resizer")
    resize = _find_resizers(nodes)[0]
    replacements = [
        replace(resize, name=resized.name, inputs=(images, resize.inputs[1])),
        _make_postprocessor(nodes),
        *(TfNode(name, "Identity", (TensorId(_POSTPROCESSOR, index),)) for index, name in enumerate(OUTPUTS)),
    ]
    return nodes | {node.name: node for node in replacements}


def get_input_size(nodes: NodeMap) -> list[int] | None:
    """Return the [width, height] to which the preprocessor resizes images, if it is constant."""
    sizes = [_get_constant(nodes, _get_input(node, 1)) for node in _find_resizers(nodes)]
    if len(sizes) != 1 or sizes[0] is None:
        return None
    require(sizes[0].size == 2, f"the image resizer's size has {sizes[0].size} values, not 2; {_REMEDY}")
    height, width = sizes[0].ravel().tolist()
    return [width, height]


def get_interpolation(nodes: NodeMap) -> str:
    """Return the mode of the preprocessor's resizer, as a recipe names it."""
    resizer = _find_resizers(nodes)[0]
    options = resizer.decode_attributes()
    mode = "nearest" if resizer.op == "ResizeNearestNeighbor" else "linear"
    if options.get("align_corners") is True:
        return f"{mode}-align-corners"
    return f"{mode}-half-pixel" if options.get("half_pixel_centers") is True else f"{mode}-asymmetric"


def _find_resizers(nodes: NodeMap) -> list[TfNode]:
    return _find_nodes(nodes, r"Preprocessor/.*/Resize(Bilinear|NearestNeighbor)")


def _make_postprocessor(nodes: NodeMap) -> TfNode:
    """Return the node that replaces the post-processor. Its inputs are box offsets, scores and anchors."""
    consumers = [_find_node(nodes, f"Postprocessor/{name}") for name in ("Reshape_1", "Slice", "ExpandDims")]
    inputs = tuple(_get_input(node, 0) for node in consumers)
    divisions = _find_nodes(nodes, r"Postprocessor/Decode/(true)?div(_[1-3])?")
    divisors = {_get_input(node, 0).output: _get_input(node, 1) for node in divisions}
    require(sorted(divisors) == [0, 1, 2, 3], f"box_coder is not faster_rcnn_box_coder; {_REMEDY}")
    scales = [_get_scalar(nodes, divisors[index]) for index in range(4)]
    return TfNode(_POSTPROCESSOR, "SsdPostprocessor", inputs, {"scales": scales} | _read_nms_options(nodes))


def _read_nms_options(nodes: NodeMap) -> dict[str, Any]:
    pattern = rf"{_NMS_SCOPE}/non_max_suppression\w*/NonMaxSuppression(V\d)?"
    first = _find_node(nodes, pattern)
    class_count = len(_find_nodes(nodes, pattern))
    # Later versions of the operator take the IoU and score thresholds and Soft-NMS's sigma as inputs.
    numbers: list[Any] = [_get_scalar(nodes, source) for source in first.inputs[3:]]
    numbers = numbers or [first.decode_attributes().get("iou_threshold")]
    iou, thresholds, sigma = numbers[0], numbers[1:2], numbers[2:]
    require(isinstance(iou, float), f"{first} has no IoU threshold; {_REMEDY}")
    require(not any(sigma), f"Soft-NMS (sigma {sigma}) is unsupported; export with soft_nms_sigma 0")
    filters = _find_nodes(nodes, rf"{_NMS_SCOPE}/FilterGreaterThan/Greater")
    thresholds += [_get_scalar(nodes, _get_input(node, 1)) for node in filters]
    # One limit for each class, then the total limit.
    minimums = _find_nodes(nodes, rf"{_NMS_SCOPE}/Minimum(_\d+)?")
    limits = [_get_scalar(nodes, _get_input(node, 0)) for node in minimums]
    is_valid = len(limits) > class_count and 0 < limits[-1] < 2**31
    require(is_valid, f"the limits on detections are not recognized; {_REMEDY}")
    is_uncapped = limits[0] >= limits[-1]
    require(is_uncapped, "max_detections_per_class is below max_total_detections; export with them equal")
    options = {
        "num_classes": class_count + 1,
        "background_label_id": 0,
        "nms_threshold": iou,
        "confidence_threshold": max(thresholds, default=0.0),
        # Early versions of the API clip the boxes before NMS.
        "clip": any("/ClipToWindow" in x.name for x in _find_loop_body(nodes, first)),
    }
    return {"max_detections": int(limits[-1]), "options": options}


def _find_loop_body(nodes: NodeMap, end: TfNode) -> list[TfNode]:
    """Return the ancestors of `end`, back to the start of the per-image loop body."""
    starts = {name: replace(x, inputs=()) for name, x in nodes.items() if x.op in ("Merge", "Enter")}
    return find_ancestors(nodes | starts, [end.name])


@translates("SsdPostprocessor")
def add_postprocessor(
    builder: TfBuilder, *inputs: TfTensor, scales: list[float], max_detections: int, options: dict[str, Any]
) -> list[TfTensor]:
    outputs = ssd.UnpackDetections(max_detections, clip=True, first_class=1)
    return ssd.add_detections(builder, ops.DetectionOutput, inputs, scales, outputs, **options)


def _find_nodes(nodes: NodeMap, pattern: str) -> list[TfNode]:
    return [nodes[name] for name in filter(re.compile(pattern).fullmatch, nodes)]


def _find_node(nodes: NodeMap, pattern: str) -> TfNode:
    if matches := _find_nodes(nodes, pattern):
        return matches[0]
    raise Error(f"the Object Detection API graph has no node that matches {pattern}; {_REMEDY}")


def _get_input(node: TfNode, index: int) -> TensorId:
    require(index < len(node.inputs), f"{node} has too few inputs; {_REMEDY}")
    return node.inputs[index]


def _get_constant(nodes: NodeMap, source: TensorId) -> Array | None:
    node = nodes.get(source.node)
    value = node.decode_attributes().get("value") if node and node.op == "Const" else None
    return value if isinstance(value, np.ndarray) else None


def _get_scalar(nodes: NodeMap, source: TensorId) -> float:
    value = _get_constant(nodes, source)
    if value is None or value.size != 1 or np.isnan(value).any():
        raise Error(f"node {source.node!r} must be a constant scalar; {_REMEDY}")
    return float(value.item())
