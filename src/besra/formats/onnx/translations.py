"""Translates ONNX operators, in any supported opset, to graph operators.

A translator pops the attributes that it implements from its node. Any that remain are rejected, so
none is silently ignored, not even one that a later opset adds.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from besra.errors import Error, require
from besra.formats.onnx.node import OnnxNode, to_dtype
from besra.graph import FLOAT, Operator, Pin
from besra.graph import operators as ops
from besra.graph.graph import Operand
from besra.graph.operators.checks import require_choice
from besra.graph.operators.legacy import SizedConvTranspose
from besra.graph.operators.regions import MaxRoiPool
from besra.graph.operators.resampling import COORDINATE_MODES, NEAREST_MODES, PAD_MODES, RESIZE_MODES
from besra.graph.operators.warping import GRID_MODES, GRID_PADDING_MODES
from besra.graph.operators.windows import AUTO_PADS

OnnxTranslator: TypeAlias = Callable[[OnnxNode], Pin | list[Pin]]
"""Adds a node's layers. Returning a single pin means all the outputs of its layer."""

_Op = TypeVar("_Op", bound=Operator)
_FLOAT8_ATTRIBUTES = ("saturate", "round_mode")


def _make_op(op_class: type[_Op], node: OnnxNode, **fields: Any) -> _Op:
    """Construct an operator whose fields have the names and defaults of the ONNX attributes."""
    for field in dataclasses.fields(op_class):
        if field.name in node.pending_attrs:
            value = node.pop_attr(field.name)
            fields[field.name] = bool(value) if isinstance(field.default, bool) else value
    return op_class(**fields)


def add_direct(op_class: type[Operator], node: OnnxNode, **fields: Any) -> Pin:
    """Add an operator that has the same attributes and inputs as the ONNX node."""
    return node.add(_make_op(op_class, node, **fields), *node.inputs)


def _add_restricted(
    op_class: type[Operator], node: OnnxNode, ignored: Sequence[str] = (), **supported: Any
) -> Pin:
    """Add an operator directly, if each attribute in `supported` has that value. Discard those `ignored`."""
    for name, value in supported.items():
        node.require_attr(name, value)
    node.ignore_attrs(*ignored)
    return add_direct(op_class, node)


def _pop_choice(node: OnnxNode, name: str, choices: tuple[str, ...]) -> str:
    """Return a string attribute that must be one of `choices`. The first is the default."""
    value = node.pop_attr(name) or choices[0]
    require_choice(name, value, choices)
    return value


def _add_constant(node: OnnxNode) -> Pin:
    floats, ints = ["value_float", "value_floats"], ["value_int", "value_ints"]
    dtypes = {"value": None, **dict.fromkeys(floats, np.float32), **dict.fromkeys(ints, np.int64)}
    for name, dtype in dtypes.items():
        if name in node.pending_attrs:
            return node.graph.add_constant(np.asarray(node.pop_attr(name), dtype), node.name)
    raise Error("only dense, numeric constants are supported; export the model without this node")


def _add_constant_of_shape(node: OnnxNode) -> Pin:
    value = node.pop_attr("value", np.float32(0))
    require(value.size == 1, f"attribute 'value' must have one element, got {value.size}")
    dtype = FLOAT if value.dtype == np.float16 else value.dtype
    return node.add(ops.ConstantOfShape(value.item(), dtype), *node.inputs)


def _add_cast(node: OnnxNode) -> Pin:
    node.ignore_attrs(*_FLOAT8_ATTRIBUTES)
    return node.add(ops.Cast(to_dtype(node.pop_attr("to"))), *node.inputs)


def _add_clip(node: OnnxNode) -> Pin:
    if node.has_runtime_input(1, 2):
        x, low, high = node.inputs[0], node.get_input(1), node.get_input(2)
        clamped = node.add(ops.Max(), x, low, suffix="min") if low else x
        return node.add(ops.Min(), clamped, high) if high else node.add(ops.Identity(), clamped)
    bounds = {"min": -math.inf, "max": math.inf}
    for index, name in enumerate(bounds, start=1):
        if (bound := node.get_constant(index, name)) is not None:
            require(np.size(bound) == 1, f"{name} must be one number, got {np.size(bound)}")
            bounds[name] = np.array(bound).item()
    return node.add(ops.Clip(**bounds), node.inputs[0])


def _add_dropout(node: OnnxNode) -> Pin:
    require(not np.any(node.get_constant(2, "training_mode")), "training_mode is set; export in eval mode")
    node.ignore_attrs("ratio", "seed")
    return node.add(ops.Identity(), node.inputs[0])


def _add_variadic(op_class: type[ops.Binary], node: OnnxNode) -> Pin:
    """Add a variadic operator as a left fold of binary ones."""
    total, *others = node.inputs
    if not others:
        return node.add(ops.Identity(), total)
    for index, other in enumerate(others[:-1]):
        total = node.add(op_class(), total, other, suffix=str(index))
    return node.add(op_class(), total, others[-1])


def _make_window(op_class: type[_Op], node: OnnxNode, kernel: tuple[int, ...], **fields: Any) -> _Op:
    remedy = "export the model with 2-D layers, or supply this one with besra.register_layer"
    require(len(kernel) == 2, f"the kernel is {len(kernel)}-D, but only 2-D is supported; {remedy}")
    return _make_op(op_class, node, auto_pad=_pop_choice(node, "auto_pad", AUTO_PADS), **fields)


def _add_conv(node: OnnxNode) -> Pin:
    return node.add(make_conv(ops.Conv, node), *node.inputs)


def _add_conv_transpose(node: OnnxNode) -> Pin:
    conv, shape = make_conv(ops.ConvTranspose, node), node.pop_attr("output_shape")
    require(shape is None or len(shape) in (2, 4), f"output_shape {shape} must have 2 or 4 values")
    return node.add(SizedConvTranspose(conv, shape[-2:]) if shape else conv, *node.inputs)


def make_conv(op_class: type[_Op], node: OnnxNode) -> _Op:
    kernel, weights = node.pop_attr("kernel_shape"), node.get_input(1)
    if weights and weights.value is not None:
        require(kernel in (None, weights.shape[2:]), f"kernel_shape {kernel} does not match the weights")
        kernel = weights.shape[2:]
    # The shape of non-constant weights is checked later, by shape inference.
    return _make_window(op_class, node, (1, 1) if kernel is None else kernel)


def _add_pool(op_class: type[ops.Pool], node: OnnxNode) -> Pin:
    node.ignore_attrs("storage_order")  # Applies only to the indices output, which is unsupported.
    kernel = node.pop_attr("kernel_shape", ())
    return node.add(_make_window(op_class, node, kernel, kernel_shape=kernel), *node.inputs)


def _add_global_pool(op_class: type[ops.Reduce], node: OnnxNode) -> Pin:
    return node.add(op_class((2, 3), keepdims=True, rank=4), *node.inputs)


def _add_reduce(op_class: type[ops.Reduce], node: OnnxNode) -> Pin:
    x, keepdims = node.inputs[0], bool(node.pop_attr("keepdims", True))
    allow_noop = bool(node.pop_attr("noop_with_empty_axes"))
    if node.has_runtime_input(1):
        return node.add(ops.ReduceAlong(op_class(keepdims=keepdims), allow_noop), x, node.get_input(1))
    axes = node.get_constant(1, "axes")
    axes = () if axes is None else tuple(map(int, np.ravel(axes)))
    return node.add(ops.Identity() if allow_noop and not axes else op_class(axes or None, keepdims), x)


def _add_reduce_l1(node: OnnxNode) -> Pin:
    node.inputs[0] = node.add(ops.Abs(), node.inputs[0], suffix="sizes")
    return _add_reduce(ops.ReduceSum, node)


def _add_reduce_sum_square(node: OnnxNode) -> Pin:
    node.inputs[0] = node.add(ops.Mul(), node.inputs[0], node.inputs[0], suffix="squares")
    return _add_reduce(ops.ReduceSum, node)


def _add_reduce_l2(node: OnnxNode) -> Pin:
    return node.add(ops.Sqrt(), _add_reduce_sum_square(node), suffix="root")


def _add_size(node: OnnxNode) -> Pin:
    return node.add(ops.ReduceProd(keepdims=False), node.add(ops.ShapeOf(), *node.inputs, suffix="shape"))


def _add_layer_norm(node: OnnxNode) -> list[Pin]:
    node.require_attr("stash_type", 1)
    op = _make_op(ops.LayerNormalization, node)
    y = node.add(op, *node.inputs)
    if not any(node.proto.output[1:]):
        return [y]
    return [y, *node.add(ops.LayerStatistics(op), node.inputs[0], suffix="statistics").layer.outputs]


def _add_softmax(node: OnnxNode) -> Pin:
    flattens = node.opset < 13
    axis = node.pop_attr("axis", 1 if flattens else -1)
    return node.add(ops.Softmax(axis, flatten=flattens and axis != -1), *node.inputs)


def _add_log_softmax(node: OnnxNode) -> Pin:
    if node.opset >= 13:
        return add_direct(ops.LogSoftmax, node)
    rows = node.add(ops.Flatten(node.pop_attr("axis", 1)), *node.inputs, suffix="rows")
    shape = node.add(ops.ShapeOf(), *node.inputs, suffix="shape")
    return node.add(ops.Reshape(), node.add(ops.LogSoftmax(), rows, suffix="logarithms"), shape)


def _add_gelu(node: OnnxNode) -> Pin:
    return add_direct(ops.Gelu, node, approximate=_pop_choice(node, "approximate", ("none", "tanh")))


def _add_attention(node: OnnxNode) -> Pin:
    require(not any(node.inputs[4:]), "a key-value cache is unsupported; export the model without one")
    node.ignore_attrs("qk_matmul_output_mode")  # Applies only to an unsupported output.
    node.require_attr("softmax_precision", 1)
    return node.add(_make_op(ops.Attention, node), *node.inputs[:4])


def _add_top_k(node: OnnxNode) -> Pin:
    node.ignore_attrs("sorted")  # Sorted output is valid for either value.
    return node.add(_make_op(ops.TopK, node), node.inputs[0], node.get_operand(1, "k"))


def _add_grid_sample(node: OnnxNode) -> Pin:
    mode = _pop_choice(node, "mode", (*GRID_MODES, "bilinear")).removeprefix("bi")
    padding_mode = _pop_choice(node, "padding_mode", GRID_PADDING_MODES)
    return add_direct(ops.GridSample, node, mode=mode, padding_mode=padding_mode)


def _add_roi_align(node: OnnxNode) -> Pin:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    return add_direct(ops.RoiAlign, node, coordinate_transformation_mode=default)


def _add_nms(node: OnnxNode) -> Pin:
    return node.add(_make_op(ops.NonMaxSuppression, node), *node.inputs[:2], *map(node.get_input, (2, 3, 4)))


def _add_gemm(node: OnnxNode) -> Pin:
    """Add alpha * A @ B + beta * C."""

    def apply_transpose(x: Operand, attribute: str) -> Operand:
        return node.add(ops.Transpose((1, 0)), x, suffix=attribute) if node.pop_attr(attribute) else x

    def apply_scale(term: Operand, attribute: str) -> Operand:
        factor = np.float32(node.pop_attr(attribute, 1))
        return term if term is None or factor == 1 else node.add(ops.Mul(), term, factor, suffix=attribute)

    a = apply_transpose(node.inputs[0], "transA")
    b = apply_scale(apply_transpose(node.inputs[1], "transB"), "alpha")
    c = apply_scale(node.get_input(2), "beta")
    if c is None:
        return node.add(ops.MatMul(), a, b)
    return node.add(ops.Add(), node.add(ops.MatMul(), a, b, suffix="product"), c)


def _add_resize(node: OnnxNode) -> Pin:
    x, mode = node.inputs[0], _pop_choice(node, "mode", RESIZE_MODES + ("cubic",) * (node.opset >= 11))
    if node.opset < 11:
        scales = node.get_operand(1, "scales", np.float32)
        return node.add(ops.Resize(mode, "asymmetric", "opset_10"), x, scales)
    node.require_attr("antialias", 0)
    node.require_attr("keep_aspect_ratio_policy", "stretch")
    require_choice("axes", node.pop_attr("axes", (2, 3)), [(2, 3), (-2, -1), (0, 1, 2, 3)])
    node.ignore_attrs("extrapolation_value")  # like input 1 (roi), it applies only to the cropping mode
    coordinates = _pop_choice(node, "coordinate_transformation_mode", COORDINATE_MODES)
    resize = ops.Resize(mode, coordinates, _pop_choice(node, "nearest_mode", NEAREST_MODES))
    cubic_attrs = node.pop_attr("cubic_coeff_a", -0.75), bool(node.pop_attr("exclude_outside"))
    op = ops.CubicResize(coordinates, *cubic_attrs) if mode == "cubic" else resize
    return node.add(op, x, node.get_input(2), node.get_input(3))


def _add_pad(node: OnnxNode) -> Pin:
    pads = node.get_operand(1, "pads")
    value = node.get_operand(2, "value", np.float32)
    mode = _pop_choice(node, "mode", PAD_MODES)
    return node.add(ops.Pad(mode), node.inputs[0], pads, value, node.get_input(3))


def _add_with_axes(op_class: type[ops.Reshaping], node: OnnxNode) -> Pin:
    return node.add(op_class(), node.inputs[0], node.get_operand(1, "axes"))


def _add_slice(node: OnnxNode) -> Pin:
    bounds = [node.get_operand(index, name) for index, name in enumerate(("starts", "ends", "axes"), start=1)]
    return node.add(ops.Slice(), node.inputs[0], *bounds, node.get_input(4))


def _add_split(node: OnnxNode) -> Pin:
    count = len(node.proto.output)
    node.require_attr("num_outputs", count)
    return node.add(ops.Split(node.pop_attr("axis", 0), count), node.inputs[0], node.get_operand(1, "split"))


_SAME_AS_ONNX = """
    Abs Add And ArgMax ArgMin Ceil Concat Cos CumSum DepthToSpace Div Einsum Elu Equal Erf Exp Expand
    Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual HardSigmoid HardSwish Identity IsNaN
    LRN LeakyRelu Less LessOrEqual Log MatMul Mish Mod Mul Neg NonZero Not Or PRelu Pow Range Reciprocal
    Relu Reshape Round ScatterElements ScatterND Sigmoid Sign Sin Softplus SpaceToDepth Sqrt Sub Tanh
    Transpose Trilu Where Xor
"""

TRANSLATIONS: dict[str, OnnxTranslator] = {
    **{name: partial(add_direct, getattr(ops, name)) for name in _SAME_AS_ONNX.split()},
    "Attention": _add_attention,
    "AveragePool": partial(_add_pool, ops.AveragePool),
    "BatchNormalization": partial(
        _add_restricted, ops.BatchNormalization, ignored=["momentum"], spatial=1, training_mode=0
    ),
    "Cast": _add_cast,
    "CastLike": partial(_add_restricted, ops.CastLike, ignored=_FLOAT8_ATTRIBUTES),
    "Clip": _add_clip,
    "Constant": _add_constant,
    "ConstantOfShape": _add_constant_of_shape,
    "Conv": _add_conv,
    "ConvTranspose": _add_conv_transpose,
    "Dropout": _add_dropout,
    "Gelu": _add_gelu,
    "Gemm": _add_gemm,
    "GlobalAveragePool": partial(_add_global_pool, ops.ReduceMean),
    "GlobalMaxPool": partial(_add_global_pool, ops.ReduceMax),
    "GridSample": _add_grid_sample,
    "GroupNormalization": partial(_add_restricted, ops.GroupNormalization, stash_type=1),
    "InstanceNormalization": partial(_add_restricted, ops.GroupNormalization, stash_type=1),
    "LayerNormalization": _add_layer_norm,
    "LogSoftmax": _add_log_softmax,
    "Max": partial(_add_variadic, ops.Max),
    "MaxPool": partial(_add_pool, ops.MaxPool),
    "MaxRoiPool": partial(add_direct, MaxRoiPool),
    "Min": partial(_add_variadic, ops.Min),
    "NonMaxSuppression": _add_nms,
    "Pad": _add_pad,
    "ReduceL1": _add_reduce_l1,
    "ReduceL2": _add_reduce_l2,
    "ReduceMax": partial(_add_reduce, ops.ReduceMax),
    "ReduceMean": partial(_add_reduce, ops.ReduceMean),
    "ReduceMin": partial(_add_reduce, ops.ReduceMin),
    "ReduceProd": partial(_add_reduce, ops.ReduceProd),
    "ReduceSum": partial(_add_reduce, ops.ReduceSum),
    "ReduceSumSquare": _add_reduce_sum_square,
    "Resize": _add_resize,
    "RoiAlign": _add_roi_align,
    "Shape": partial(add_direct, ops.ShapeOf),
    "Size": _add_size,
    "Slice": _add_slice,
    "Softmax": _add_softmax,
    "Split": _add_split,
    "Squeeze": partial(_add_with_axes, ops.Squeeze),
    "Sum": partial(_add_variadic, ops.Add),
    "Swish": partial(_add_restricted, ops.Swish, alpha=1.0),
    "TopK": _add_top_k,
    "Unsqueeze": partial(_add_with_axes, ops.Unsqueeze),
    "Upsample": _add_resize,
}
