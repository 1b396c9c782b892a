"""Translates Darknet's sections to graph operators, with Darknet's defaults and OpenCV's layer names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.darknet.builder import DarknetBuilder, DarknetTensor
from besra.formats.darknet.cfg import Section
from besra.formats.darknet.weights import EPSILON
from besra.graph import Array, Operator
from besra.graph import operators as ops
from besra.graph.operators.darknet import COMPOSITE_ACTIVATIONS, CompositeActivation, Region, Reorg, Shortcut
from besra.graph.operators.legacy import CenterCrop

ACTIVATIONS: dict[str, Operator] = {
    "logistic": ops.Sigmoid(),
    "relu": ops.Relu(),
    "relu6": ops.Clip(0.0, 6.0),
    "leaky": ops.LeakyRelu(0.1),
    "revleaky": ops.LeakyRelu(0.1),
    "relie": ops.LeakyRelu(0.01),
    "elu": ops.Elu(),
    "tanh": ops.Tanh(),
    "hardtan": ops.Clip(-1.0, 1.0),
    "swish": ops.Swish(),
    "mish": ops.Mish(),
} | {name: CompositeActivation(name) for name in COMPOSITE_ACTIVATIONS}
"""All except "linear", which needs no layer."""


def get_activation(section: Section) -> str:
    default = "logistic" if section.type in ("convolutional", "connected") else "linear"
    return section.options.get("activation", default)


def add_convolutional(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    filters, size, groups = (section.get_int(key, 1) for key in ("filters", "size", "groups"))
    dilation = section.get_int("dilation", 1) if size > 1 else 1
    padding = dilation * (size // 2 if section.get_flag("pad") else section.get_int("padding", 0, minimum=0))
    require(
        x.channels % groups == filters % groups == 0,
        f"groups={groups} must divide both filters={filters} and the {x.channels} input channels",
    )
    label = _format_label(net, "conv", section)
    has_batch_norm = _has_batch_norm(section)
    bias = net.weights.take(label, (filters,))
    statistics = net.weights.take_statistics(label, filters) if has_batch_norm else []
    weights = net.weights.take(label, (filters, x.channels // groups, size, size))
    op = ops.Conv(groups, strides=_get_strides(section), dilations=(dilation,) * 2, pads=(padding,) * 4)
    if weights and not has_batch_norm:  # a batch norm adds the bias itself
        weights += bias
    y = net.add_weighted(net.to_4d(x), "conv", op, weights)
    y = replace(_infer_output_size(y, op, size), channels=filters)
    return _add_batch_norm(net, y, bias, statistics) if has_batch_norm else y


def add_connected(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    inputs = x.channels * max(0, x.height) * max(0, x.width)
    outputs = section.get_int("output", 1)
    stem = "fullyConnected"
    transposed = net.weights.transposed
    label = _format_label(net, stem, section)
    bias = net.weights.take(label, (outputs,))
    weights = net.weights.take(label, (inputs, outputs) if transposed else (outputs, inputs))
    matrix = [array if transposed else array.T for array in weights]
    rows = DarknetTensor(net.add_aux(x, stem, ops.Flatten()).pin, outputs, 1, 1, is_flat=True)
    if _has_batch_norm(section):
        y = net.add_weighted(rows, stem, ops.MatMul(), matrix)
        return _add_batch_norm(net, y, bias, net.weights.take_statistics(label, outputs))
    if not matrix:
        return net.add_weighted(rows, stem, ops.MatMul(), [])
    return net.add_layer(net.add_aux(rows, stem, ops.MatMul(), *matrix), stem, ops.Add(), *bias)


def _format_label(net: DarknetBuilder, stem: str, section: Section) -> str:
    return f"layer {net.make_name(stem)!r} (line {section.line})"


def _has_batch_norm(section: Section) -> bool:
    return section.get_flag("batch_normalize") or section.get_flag("cbn")


def _add_batch_norm(
    net: DarknetBuilder, x: DarknetTensor, bias: list[Array], statistics: list[Array]
) -> DarknetTensor:
    weights = []
    if statistics:
        scales, means, variances = statistics
        weights = [scales, *bias, means, variances]
    return net.add_weighted(x, "bn", ops.BatchNormalization(EPSILON), weights)


def _get_strides(section: Section) -> tuple[int, int]:
    stride = section.get_int("stride", 1)
    return section.get_int("stride_y", stride), section.get_int("stride_x", stride)


def _infer_output_size(x: DarknetTensor, window: ops.Window, size: int) -> DarknetTensor:
    """Return `x` with the height and width that `window` outputs."""
    delta = window.pads[0] + window.pads[2] - (size - 1) * window.dilations[0] - 1
    stride_y, stride_x = window.strides
    return replace(x, height=(x.height + delta) // stride_y + 1, width=(x.width + delta) // stride_x + 1)


def add_pool(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    size = section.get_int("size", section.get_int("stride", 1))
    padding = section.get_int("padding", size - 1, minimum=0)
    before, after = padding // 2, padding - padding // 2
    op_class = ops.MaxPool if section.type == "maxpool" else ops.AveragePool
    op = op_class((size, size), strides=_get_strides(section), pads=(before, before, after, after))
    return _infer_output_size(net.add_layer(x, "pool", op), op, size)


def add_avgpool(net: DarknetBuilder, _: Section, x: DarknetTensor) -> DarknetTensor:
    return net.add_layer(x, "avgpool", ops.ReduceMean((2, 3), rank=4), height=1, width=1)


def add_route(net: DarknetBuilder, section: Section, _: DarknetTensor) -> DarknetTensor:
    tensors = net.get_sources(section, "layers")
    groups = section.get_int("groups", 1)
    if groups > 1:
        index = section.get_int("group_id", 0, minimum=0)
        require(index < groups, f"group_id must be less than groups={groups}, got {index}")
        for position, x in enumerate(tensors):
            require(x.channels % groups == 0, f"groups={groups} must divide the {x.channels} input channels")
            group_size = x.channels // groups
            bounds = np.array([[index * group_size], [(index + 1) * group_size], [1]])
            tensors[position] = net.add_layer(x, "slice", ops.Slice(), *bounds, channels=group_size)
            if len(tensors) > 1:
                net.name_index += 1
    first, *rest = tensors
    if not rest:
        return first if groups > 1 else net.add_layer(first, "identity", ops.Identity())
    channels = sum(x.channels for x in tensors)
    return net.add_layer(first, "concat", ops.Concat(1), *(x.pin for x in rest), channels=channels)


def add_shortcut(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    op = Shortcut(section.get_float("alpha", 1), section.get_float("beta", 1))
    x, others = net.to_4d(x), net.get_sources(section, "from")
    return net.add_layer(x, "shortcut", op, *(other.pin for other in others))


def add_gate(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    """Add [sam] or [scale_channels]: the previous layer's output multiplies an earlier feature map."""
    gated, *rest = net.get_sources(section, "from")
    require(not rest, f"from must name one layer, got {1 + len(rest)}")
    channels = 1 if section.get_flag("scale_wh") else gated.channels
    require(x.channels == channels, f"the previous layer must have {channels} channels, got {x.channels}")
    return net.add_layer(gated, section.type, ops.Mul(), net.to_4d(x).pin)


def add_upsample(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    stride, scale = section.get_int("stride", 2), section.get_float("scale", 1)
    x = net.to_4d(x)
    if scale != 1:
        x = net.add_aux(x, "upsample", ops.Mul(), np.float32(scale))
    op = ops.Resize("nearest", "asymmetric", "floor")
    factors = np.array([1, 1, stride, stride], np.float32)
    return net.add_layer(x, "upsample", op, factors, height=x.height * stride, width=x.width * stride)


def add_reorg(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    stride = section.get_int("stride", 1)
    y = net.add_layer(x, "reorg", Reorg(stride) if section.type == "reorg" else ops.SpaceToDepth(stride))
    return DarknetTensor(y.pin, x.channels * stride**2, x.height // stride, x.width // stride)


def add_crop(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    """Crop the center, and unless `noadjust` is set, map values from [0, 1] to [-1, 1]."""
    height, width = section.get_int("crop_height", 1), section.get_int("crop_width", 1)
    y = net.add_layer(x, "crop", CenterCrop((height, width)), height=height, width=width)
    if section.get_flag("noadjust"):
        return y
    net.name_index += 1
    doubled = net.add_aux(y, "adjust_crop", ops.Mul(), np.float32(2))
    return net.add_layer(doubled, "adjust_crop", ops.Add(), np.float32(-1))


def add_softmax(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    temperature = section.get_float("temperature", 1)
    require(temperature > 0, f"temperature must be positive, got {temperature:g}")
    if temperature != 1:
        x = net.add_aux(x, "softmax", ops.Div(), np.float32(temperature))
    return net.add_layer(x, "softmax", ops.Softmax(1, flatten=not section.get_flag("spatial")))


def add_identity(net: DarknetBuilder, _: Section, x: DarknetTensor) -> DarknetTensor:
    return net.add_layer(x, "identity", ops.Identity())


def add_yolo(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    defaults = {"scale_x_y": 1.0, "thresh": 0.2, "nms_threshold": 0.0}
    options = {key: section.get_float(key, default) for key, default in defaults.items()}
    name = net.make_name("yolo")
    return _add_head(net, section, x, name, new_coords=section.get_flag("new_coords"), **options)


def add_region(net: DarknetBuilder, section: Section, x: DarknetTensor) -> DarknetTensor:
    options = {"softmax": section.get_flag("softmax"), "thresh": section.get_float("thresh", 0.001)}
    return _add_head(net, section, x, "detection_out", anchors_in_cells=True, nms_threshold=0.4, **options)


def _add_head(
    net: DarknetBuilder, section: Section, x: DarknetTensor, name: str, **options: Any
) -> DarknetTensor:
    classes, anchors = section.get_int("classes", 20), _get_anchors(section)
    expected = len(anchors) * (5 + classes)
    require(
        x.channels == expected,
        f"with {len(anchors)} anchors and classes={classes}, "
        f"the previous layer must have filters={expected}, got {x.channels}",
    )
    # This layer is unused, but programs written for OpenCV index its list of layers by position.
    net.add_layer(x, "permute", ops.Transpose((0, 2, 3, 1)))
    op = Region(classes=classes, anchors=anchors, **options)
    rows = net.graph.add(op, x.pin, net.image.pin, name=name)
    net.graph.output(rows.layer.name, rows)
    return replace(x, pin=rows, is_head=True)


def _get_anchors(section: Section) -> tuple[tuple[float, float], ...]:
    sizes, count = section.get_floats("anchors"), section.get_int("num", 1)
    require(min(sizes) >= 0 and len(sizes) % 2 == 0, "anchors must be non-negative (width, height) pairs")
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True))
    require("mask" in section.options or count <= len(pairs), f"num={count} exceeds the {len(pairs)} anchors")
    mask = section.get_ints("mask") if "mask" in section.options else range(count)
    require(all(0 <= i < len(pairs) for i in mask), f"mask {mask} must be indices below {len(pairs)}")
    return tuple(pairs[index] for index in mask)


TRANSLATIONS: dict[str, Callable[[DarknetBuilder, Section, DarknetTensor], DarknetTensor]] = {
    "convolutional": add_convolutional,
    "connected": add_connected,
    "maxpool": add_pool,
    "local_avgpool": add_pool,
    "avgpool": add_avgpool,
    "route": add_route,
    "shortcut": add_shortcut,
    "sam": add_gate,
    "scale_channels": add_gate,
    "upsample": add_upsample,
    "reorg": add_reorg,
    "reorg3d": add_reorg,
    "crop": add_crop,
    "softmax": add_softmax,
    **dict.fromkeys(("dropout", "cost", "empty", "silence"), add_identity),
    "yolo": add_yolo,
    "region": add_region,
}


def _allow_only_zero(keys: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(keys.split(), ("0",))


_LOAD_OPTIONS = _allow_only_zero("dontload dontloadscales numload")
_CONV_VARIANTS = _allow_only_zero("binary xnor bin_output flipped antialiasing coordconv")

RESTRICTED_OPTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "convolutional": _LOAD_OPTIONS | _CONV_VARIANTS | {"share_index": ()},
    "connected": _LOAD_OPTIONS,
    "maxpool": _allow_only_zero("maxpool_depth antialiasing maxpool_zero_nonmax"),
    "shortcut": {"weights_type": ("none",)},
    "reorg": _allow_only_zero("reverse flatten extra"),
    "reorg3d": _allow_only_zero("reverse"),
    "softmax": {"groups": ("1",), "tree": ()},
    "region": _allow_only_zero("background") | {"coords": ("4",), "classfix": ("0", "1", "2"), "tree": ()},
}
"""Darknet's other options that change results, each with the values at which it has no effect."""
