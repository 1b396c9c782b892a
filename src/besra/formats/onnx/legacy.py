"""Nodes from before opset 7, and those that old exporters wrote against the schema.

Most are upgraded in place, to the attributes and inputs that `translations` expects.
"""

import numpy as np

from besra.errors import require
from besra.formats.onnx.messages import DATA_TYPES, AttributeType
from besra.formats.onnx.node import OnnxNode
from besra.formats.onnx.translations import OnnxTranslator
from besra.graph import Pin
from besra.graph import operators as ops
from besra.graph.operators.legacy import AlignAxes, TileAxis

_FIRST_NUMPY_BROADCAST_OPSET = 7


def repair_node(node: OnnxNode) -> None:
    """Correct the violations of the schema that have only one meaning."""
    axes = node.pending_attrs.get("axes")
    if axes and axes.type == AttributeType.i:
        axes.CopyFrom(type(axes)(name="axes", type=AttributeType.ints, ints=[axes.i]))
    if node.type == "Upsample" and "scales" in node.pending_attrs:  # PyTorch 1.0 labels this form opset 9
        node.opset = min(node.opset, 8)


def upgrade_node(node: OnnxNode) -> None:
    """Convert a node that conforms to an opset before 7 to its equivalent in that opset."""
    if node.opset >= _FIRST_NUMPY_BROADCAST_OPSET or node.proto.domain:
        return
    # consumed_inputs is a hint for in-place execution. Training would also need more outputs than one.
    node.ignore_attrs("consumed_inputs", "is_test")
    if "broadcast" in node.pending_attrs:
        axis = node.pop_attr("axis")
        if node.pop_attr("broadcast") and axis is not None:
            _align_second_input(node, axis)
    match node.type:
        case "Cast" if isinstance(name := node.peek_attr("to"), str):
            require(name in DATA_TYPES, f"data type {name!r} is unknown")
            node.pending_attrs["to"] = DATA_TYPES.index(name)
        case "Concat":
            node.pending_attrs.setdefault("axis", 1)
        case "Pad" if "paddings" in node.pending_attrs:
            node.pending_attrs["pads"] = node.pending_attrs.pop("paddings")
        case "PRelu" if (slope := node.get_input(1)) and slope.value is not None and slope.value.ndim == 1:
            _align_second_input(node, 1)
        case "Reshape" if len(node.inputs) == 1:
            node.inputs.append(node.graph.add_constant(np.array(node.pop_attr("shape", ()), np.int64)))
        case "Upsample":
            node.pending_attrs["scales"] = 1.0, 1.0, *map(node.pop_attr, ["height_scale", "width_scale"])
            node.pending_attrs["mode"] = node.peek_attr("mode", "nearest").removeprefix("bi")


def _align_second_input(node: OnnxNode, axis: int) -> None:
    node.inputs[1] = node.add(AlignAxes(axis), node.inputs[1], node.inputs[0], suffix="aligned")


def _add_tile(node: OnnxNode) -> Pin:
    """Before opset 6, the inputs are a count and an axis."""
    return node.add(TileAxis() if len(node.inputs) == 3 else ops.Tile(), *node.inputs)


def _add_image_scaler(node: OnnxNode) -> Pin:
    """Add scale * x + bias. Models from Core ML, such as Tiny YOLOv2, start with this withdrawn operator."""
    scale, bias = node.pop_attr("scale", 1.0), node.pop_attr("bias", (0.0,))
    scaled = node.add(ops.Mul(), *node.inputs, np.float32(scale), suffix="scaled")
    return node.add(ops.Add(), scaled, np.array(bias, np.float32)[:, None, None])


LEGACY_TRANSLATIONS: dict[str, OnnxTranslator] = {"ImageScaler": _add_image_scaler, "Tile": _add_tile}
