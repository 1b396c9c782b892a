"""Writes a graph's layers as ONNX nodes. Most operators are ONNX's, with its attributes as their fields."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

from besra.errors import Error, error_context, require
from besra.export.boxes import write_detection_output
from besra.export.writer import OPSET, OnnxWriter
from besra.graph import Array, Composite, Graph, Layer, Operator, Pin
from besra.graph import operators as ops
from besra.graph.graph import add_operands, expand_composite
from besra.graph.operators.padding import PadToShape

Names = list[Any]
Rules = dict[type[Operator], Callable[[OnnxWriter, Layer, Any, Names], list[str]]]


def write_layers(
    writer: OnnxWriter, graph: Graph, inputs: Mapping[str, str], pins: list[Pin]
) -> dict[Pin, str]:
    """Write the layers that `pins` depend on, and return the ONNX tensor name of each pin."""
    input_names = {graph.get_input_pin(name): tensor for name, tensor in inputs.items()}
    return dict(zip(pins, _write_subgraph(writer, graph, pins, input_names), strict=True))


def _write_subgraph(
    writer: OnnxWriter, graph: Graph, pins: list[Pin], input_names: Mapping[Pin, str]
) -> list[str]:
    names = dict(input_names)

    def get_name(pin: Pin) -> str:
        if pin not in names and isinstance(pin.op, ops.DequantizeLinear):  # weights stay quantized
            inputs = [x and get_name(x) for x in pin.layer.slots]
            (names[pin],) = _write_dequantize(writer, pin.layer, pin.op, inputs)
        elif pin not in names:
            names[pin] = writer.get_operand_name(pin.value)
        return names[pin]

    for layer in graph.get_required_layers(pins):
        rules = _RULES | (_STATIC_RULES if layer.tensors else _DYNAMIC_RULES)
        rule = next((rules[op_type] for op_type in type(layer.op).__mro__ if op_type in rules), _write_direct)
        with error_context(layer):
            results = rule(writer, layer, layer.op, [pin and get_name(pin) for pin in layer.slots])
        names.update(zip(layer.outputs, results, strict=False))
    return list(map(get_name, pins))


def _write_composite(writer: OnnxWriter, layer: Layer, op: Composite, inputs: Names) -> list[str]:
    subgraph = Graph()
    slots = add_operands(subgraph, [pin and pin.tensor for pin in layer.slots])
    input_names = {pin: name for pin, name in zip(slots, inputs, strict=True) if pin}
    return _write_subgraph(writer, subgraph, expand_composite(subgraph, op, slots, layer.name), input_names)


def _reject_dynamic(writer: OnnxWriter, layer: Layer, op: Operator, inputs: Names) -> list[str]:
    raise Error("the input has a data-dependent shape, as after NMS, so the layer cannot be exported")


def _write_direct(
    writer: OnnxWriter, layer: Layer, op: Operator, inputs: Names, **overrides: Any
) -> list[str]:
    """Write the ONNX operator of the same name. An attribute that is overridden with None is omitted."""
    op_type = "Shape" if isinstance(op, ops.ShapeOf) else type(op).__name__
    is_standard = onnx.defs.has(op_type, OPSET)
    require(is_standard, f"standard ONNX has no {op_type}, so this model cannot be exported")
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)} | overrides
    attributes = {
        name: _convert_attribute(value) for name, value in fields.items() if value is not None and value != ()
    }
    unknown = attributes.keys() - onnx.defs.get_schema(op_type, OPSET).attributes.keys()
    require(not unknown, f"ONNX's {op_type} has no {sorted(unknown)}, so this model cannot be exported")
    outputs = [writer.reserve_name(layer.name) for _ in layer.outputs]
    writer.add_named_node(op_type, inputs, outputs, **attributes)
    return outputs


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return onnx.helper.np_dtype_to_tensor_dtype(value)
    return int(value) if isinstance(value, bool) else value


def _write_conv(writer: OnnxWriter, layer: Layer, op: ops.Window, inputs: Names) -> list[str]:
    kernel, _, _, pads, _ = op.resolve_geometry(layer.inputs[0].shape, layer.inputs[1].shape[2:])
    return _write_direct(writer, layer, op, inputs, pads=pads, auto_pad=None, kernel_shape=kernel)


def _write_pool(writer: OnnxWriter, layer: Layer, op: ops.Pool, inputs: Names) -> list[str]:
    """Write a pool in floor mode, with any overhang as padding, since runtimes disagree about ceil_mode."""
    shape = layer.inputs[0].shape
    kernel, strides, dilations, pads, output = map(np.array, op.resolve_geometry(shape, op.kernel_shape))
    end_pads = ((output - 1) * strides + (kernel - 1) * dilations + 1 - pads[:2] - shape[2:]).clip(0)
    floor_pads = (*pads[:2].tolist(), *end_pads.tolist())
    floor_op = dataclasses.replace(op, pads=floor_pads, auto_pad="NOTSET", ceil_mode=False)
    results = _write_direct(writer, layer, floor_op, inputs)
    if isinstance(op, ops.AveragePool) and isinstance(floor_op, ops.AveragePool):
        correction = floor_op.compute_divisors(shape) / op.compute_divisors(shape)
        return results if (correction == 1).all() else [writer("Mul", *results, correction)]
    return results


def _write_clip(writer: OnnxWriter, layer: Layer, op: ops.Clip, inputs: Names) -> list[str]:
    def cast_bound(bound: Array) -> Any:
        return bound.astype(layer.tensors[0].dtype) if layer.tensors else writer("CastLike", bound, *inputs)

    bounds = [cast_bound(np.array(x)) if np.isfinite(x) else None for x in (op.min, op.max)]
    return _write_direct(writer, layer, op, inputs + bounds, min=None, max=None)


def _write_reduce(writer: OnnxWriter, layer: Layer, op: ops.Reduce, inputs: Names) -> list[str]:
    axes = np.array(op.get_reduced_axes(len(layer.inputs[0].shape)), np.int64)
    return _write_direct(writer, layer, op, [inputs[0], axes], axes=None, rank=None)


def _write_softmax(writer: OnnxWriter, layer: Layer, op: ops.Softmax, inputs: Names) -> list[str]:
    if not op.flatten:
        return _write_direct(writer, layer, op, inputs, flatten=None)
    flattened = writer("Flatten", *inputs, axis=op.axis)
    (rows,) = _write_direct(writer, layer, op, [flattened], flatten=None, axis=1)
    return [writer("Reshape", rows, writer("Shape", *inputs))]


def _write_split(writer: OnnxWriter, layer: Layer, op: ops.Split, inputs: Names) -> list[str]:
    sizes = [x.shape[op.axis] for x in layer.tensors]
    return _write_direct(writer, layer, op, [inputs[0], sizes], parts=None)


def _write_resize(writer: OnnxWriter, layer: Layer, op: ops.Resize, inputs: Names) -> list[str]:
    scales, sizes = [pin and pin.value for pin in [*layer.slots[1:], None][:2]]
    is_upsampling = np.greater_equal(layer.tensors[0].shape, layer.inputs[0].shape).all()
    if op.nearest_mode == "opset_10" and (op.mode == "linear" or is_upsampling):
        op = dataclasses.replace(op, nearest_mode="floor")
    if op.nearest_mode != "opset_10" and op.coordinate_transformation_mode != "tf_half_pixel_for_nn":
        factors = None if scales is None else np.array([1, 1, *np.asarray(scales)[-2:]], np.float32)
        shape = None if sizes is None else layer.tensors[0].shape
        return _write_direct(writer, layer, op, [inputs[0], None, factors, shape])
    # The exported opset no longer has these two modes.
    require(op.mode == "nearest", f"opset {OPSET} has no {op.mode} tf_half_pixel_for_nn Resize to export to")
    rows, columns = op.compute_taps(layer.inputs[0].shape, scales, sizes)
    return [writer("Gather", writer("Gather", inputs[0], rows.low, axis=2), columns.low, axis=3)]


def _write_swish(writer: OnnxWriter, layer: Layer, op: ops.Swish, inputs: Names) -> list[str]:
    return [writer("Mul", *inputs, writer("Sigmoid", *inputs))]


def _write_shuffle(writer: OnnxWriter, layer: Layer, op: ops.ChannelShuffle, inputs: Names) -> list[str]:
    shape = layer.tensors[0].shape
    batch, _, *size = shape
    grouped = writer("Reshape", *inputs, [batch, op.group, -1, *size])
    return [writer("Reshape", writer("Transpose", grouped, perm=[0, 2, 1, 3, 4]), shape)]


def _write_dynamic_split(writer: OnnxWriter, layer: Layer, op: ops.Split, inputs: Names) -> list[str]:
    output_count = None if any(inputs[1:]) else op.parts
    return _write_direct(writer, layer, op, inputs, parts=None, num_outputs=output_count)


def _write_dynamic_reduce(writer: OnnxWriter, layer: Layer, op: ops.Reduce, inputs: Names) -> list[str]:
    rule = _reject_dynamic if op.rank else partial(_write_direct, axes=None, rank=None)
    return rule(writer, layer, op, [*inputs, np.array(op.axes, np.int64)] if op.axes else inputs)


def _write_if(writer: OnnxWriter, layer: Layer, op: ops.If, inputs: Names) -> list[str]:
    def write_branch(branch: Graph) -> onnx.GraphProto:
        nested, captures = writer.create_nested(), dict(zip(branch.inputs, inputs[1:], strict=True))
        pins = list(branch.outputs.values())
        names = write_layers(nested, branch, captures, pins)
        outputs = [onnx.helper.make_empty_tensor_value_info(nested("Identity", names[pin])) for pin in pins]
        return onnx.helper.make_graph(nested.nodes, layer.name, [], outputs, nested.initializers)

    branches = {name: write_branch(branch) for name, branch in vars(op).items()}
    return writer.add_node("If", op.output_count, inputs[0], **branches)


def _write_fill(writer: OnnxWriter, layer: Layer, op: ops.ConstantOfShape, inputs: Names) -> list[str]:
    return [writer("Expand", np.full((), op.value, op.dtype), *inputs)]


def _write_pad_to_shape(writer: OnnxWriter, layer: Layer, op: PadToShape, inputs: Names) -> list[str]:
    end_pads = writer("Sub", np.array(op.shape, np.int64), writer("Shape", *inputs))
    pads = writer("Concat", np.zeros(len(op.shape), np.int64), end_pads, axis=0)
    return [writer("Pad", *inputs, pads, np.array(op.fill, op.dtype))]


def _write_indexed(writer: OnnxWriter, layer: Layer, op: Operator, inputs: Names) -> list[str]:
    return _write_direct(writer, layer, op, [inputs[0], writer.cast(inputs[1], np.int64), *inputs[2:]])


def _write_dequantize(writer: OnnxWriter, layer: Layer, op: ops.DequantizeLinear, inputs: Names) -> list[str]:
    """Write the layer with the scale expanded to the zero point's shape, as ONNX requires."""
    x, scale, *zero_point = inputs
    if len({pin.tensor.size for pin in layer.inputs[1:] if pin.layer.tensors}) > 1:
        scale = writer("Expand", scale, writer("Shape", *zero_point))
    return _write_direct(writer, layer, op, [x, scale, *zero_point])


def _write_mod(writer: OnnxWriter, layer: Layer, op: ops.Mod, inputs: Names) -> list[str]:
    is_floored_float = layer.tensors and layer.tensors[0].dtype.kind == "f" and not op.fmod
    require(not is_floored_float, f"Mod with fmod=0 cannot be exported for floats in ONNX's opset {OPSET}")
    return _write_direct(writer, layer, op, inputs)


_RULES: Rules = {
    ops.Clip: _write_clip,
    ops.Softmax: _write_softmax,
    ops.Swish: _write_swish,
    ops.GatherND: _write_indexed,
    ops.ScatterND: _write_indexed,
    ops.Mod: _write_mod,
    PadToShape: _write_pad_to_shape,
    ops.DequantizeLinear: _write_dequantize,
}
_STATIC_RULES: Rules = {
    Composite: _write_composite,
    ops.Window: _write_conv,
    ops.Pool: _write_pool,
    ops.Reduce: _write_reduce,
    ops.Split: _write_split,
    ops.Resize: _write_resize,
    ops.ChannelShuffle: _write_shuffle,
    ops.DetectionOutput: write_detection_output,
}
_DYNAMIC_RULES: Rules = dict.fromkeys(_STATIC_RULES, _reject_dynamic) | {
    ops.Reduce: _write_dynamic_reduce,
    ops.Split: _write_dynamic_split,
    ops.ConstantOfShape: _write_fill,
    ops.If: _write_if,
    ops.CastLike: _write_direct,
}
"""The rules for layers after a tensor with a data-dependent shape."""
