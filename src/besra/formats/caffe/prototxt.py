"""Parses a prototxt into its inputs and inference layers.

Protobuf parses the fields that the translators declare and skips the rest. A fork's field can change
results, so all skipped fields are then rejected in one error, unless they are in `IGNORED_FIELDS`.
"""

from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from besra.errors import require
from besra.formats.caffe.layers import TRANSLATIONS, normalize_type
from besra.formats.caffe.raw_fields import RawField, get_custom_params, scan_fields
from besra.formats.diagnostics import reject_unsupported, require_text
from besra.formats.protobuf_schema import (
    EnumField,
    FieldValues,
    RestrictedField,
    Schema,
    parse_text,
    read_fields,
)
from besra.graph.custom import is_registered

IGNORED_FIELDS = frozenset(
    """
    filler weight_filler bias_filler scale_filler param blobs_lr weight_decay blob_share_mode
    loss_weight propagate_down force_backward moving_average_fraction stable_prod_grad
    engine force_nd_im2col cudnn_convolution_algo_seeker debug_info
    transform_param save_output_param visualize visualize_threshold save_file
    """.split()  # noqa: SIM905
)
"""Fields for training, for choosing an implementation, and for drawing or saving results."""

V1_LAYER_TYPES = EnumField(
    """
    NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA HDF5_OUTPUT
    IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS POOLING RELU SIGMOID
    SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS
    MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA SLICE MVN ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION
    """,
    "NONE",
)
PHASE = EnumField("TRAIN TEST")
NET_STATE_RULE: Schema = {
    "phase": PHASE,
    "min_level": int,
    "max_level": int,
    "stage": [str],
    "not_stage": [str],
}
BLOB_SHAPE: Schema = {"dim": [int]}
NET: Schema = {
    "name": "",
    "input": [str],
    "input_shape": [BLOB_SHAPE],
    "input_dim": [int],
    "state": {"phase": PHASE, "level": 0, "stage": [str]},
}
LAYER: Schema = {
    "name": "",
    "type": "",
    "bottom": [str],
    "top": [str],
    "include": [NET_STATE_RULE],
    "exclude": [NET_STATE_RULE],
    "phase": RestrictedField(PHASE, allowed=("TEST",)),
}
LAYER_SCHEMAS = {"layer": LAYER, "layers": LAYER | {"type": V1_LAYER_TYPES}}
"""The schema of a layer, by the name of the repeated field: "layers" is the legacy V1 format."""

PARAM_SCHEMAS: dict[str, Schema] = {"input": {"input_param": {"shape": [BLOB_SHAPE]}}}
"""The schema of the `*_param` message of each supported layer type."""
PARAM_SCHEMAS |= {name: translator.param_schema for name, translator in TRANSLATIONS.items()}


@dataclass(frozen=True)
class LayerSpec:
    """One layer of the prototxt."""

    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    param: FieldValues
    is_custom: bool = False
    """Whether the type is a registered custom layer. If so, `param` holds every field in the file."""

    def __str__(self) -> str:
        return f"{self.type} {self.name!r}"


@dataclass(frozen=True)
class Prototxt:
    name: str
    inputs: list[tuple[str, tuple[int, ...]]]
    """Names and shapes, from the top-level fields and from Input layers. A shape may be empty."""
    layers: list[LayerSpec]
    """The other layers that run at inference."""


def read_prototxt(text: str) -> Prototxt:
    require_text(text, "prototxt")
    params = {name: schema for entry in PARAM_SCHEMAS.values() for name, schema in entry.items()}
    message = parse_text(text, NET | {name: [schema | params] for name, schema in LAYER_SCHEMAS.items()})
    require(message.layer or message.layers, "the file has no layers; pass the network's deploy prototxt")
    require(not (message.layer and message.layers), "the file mixes 'layer' with V1 'layers'; use one format")
    list_name = "layer" if message.layer else "layers"
    net = read_fields(message, NET)
    net_fields, *layer_fields = scan_fields(text, list_name)
    unsupported: dict[str, list[str]] = defaultdict(list)
    unsupported |= {feature: [] for feature in _find_unsupported(net_fields, net, NET)}
    inputs = _read_net_inputs(net)
    layers = []

    for layer_message, raw_fields in zip(getattr(message, list_name), layer_fields, strict=True):
        layer = read_fields(layer_message, LAYER_SCHEMAS[list_name])
        if not _is_included(layer, net.state):
            continue
        python_class = layer_message.python_param.layer if layer.type == "Python" else ""
        if custom_type := next(filter(is_registered, [python_class, layer.type]), None):
            param = FieldValues(**get_custom_params(raw_fields))
            layers.append(LayerSpec(layer.name, custom_type, layer.bottom, layer.top, param, is_custom=True))
            continue
        type_name = f"Python:{python_class}" if python_class else layer.type
        if (param_schema := PARAM_SCHEMAS.get(normalize_type(type_name))) is None:
            feature = f"Python layer {python_class!r}" if python_class else f"layer type {type_name!r}"
            unsupported[feature].append(layer.name)
            continue
        schema = LAYER_SCHEMAS[list_name] | param_schema
        layer = read_fields(layer_message, schema)
        for field in _find_unsupported(raw_fields, layer, schema):
            unsupported[field].append(layer.name)
        if normalize_type(layer.type) == "input":
            inputs += _read_layer_inputs(layer)
        else:
            param = getattr(layer, *param_schema) if param_schema else FieldValues()
            layers.append(LayerSpec(layer.name, type_name, layer.bottom, layer.top, param))

    reject_unsupported(
        unsupported,
        "If this prototxt is for training, use the deploy one. Otherwise remove or replace them, "
        "or implement the layers in Python and pass them to besra.register_layer.",
    )
    return Prototxt(net.name, inputs, layers)


def _find_unsupported(raw_fields: list[RawField], values: FieldValues, schema: Schema) -> list[str]:
    """Describe the fields that are set in the file, but are neither supported nor ignored."""
    features = (_describe_unsupported(field.path, values, schema) for field in raw_fields)
    return list(dict.fromkeys(filter(None, features)))


def _describe_unsupported(path: tuple[str, ...], values: FieldValues, schema: Any) -> str | None:
    for depth, name in enumerate(path, start=1):
        if name in IGNORED_FIELDS:
            return None
        if name not in schema:
            return f"field {'.'.join(path[:depth])}"
        schema = schema[name][0] if isinstance(schema[name], list) else schema[name]
    dotted = ".".join(path)
    if isinstance(schema, RestrictedField) and (value := attrgetter(dotted)(values)) not in schema.allowed:
        return f"{dotted} {value} (only {' or '.join(map(str, schema.allowed))})"
    return None


def _is_included(layer: FieldValues, state: FieldValues) -> bool:
    """Return whether the layer's include and exclude rules admit it to the TEST phase."""

    def is_satisfied(rule: FieldValues) -> bool:
        return (
            rule.phase != "TRAIN"
            and (rule.min_level is None or state.level >= rule.min_level)
            and (rule.max_level is None or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    is_excluded = any(map(is_satisfied, layer.exclude))
    return not is_excluded and (not layer.include or any(map(is_satisfied, layer.include)))


def _read_net_inputs(net: FieldValues) -> list[tuple[str, tuple[int, ...]]]:
    count, dims = len(net.input), net.input_dim
    require(not dims or len(dims) == 4 * count, f"expected 4 input_dim per input, got {len(dims)} in total")
    shapes = [shape.dim for shape in net.input_shape] + [dims[i : i + 4] for i in range(0, len(dims), 4)]
    require(len(shapes) in (0, count), f"got {len(shapes)} shapes for {count} inputs; set one for each")
    return list(zip(net.input, shapes or [()] * count, strict=True))


def _read_layer_inputs(layer: FieldValues) -> list[tuple[str, tuple[int, ...]]]:
    count = len(layer.top)
    shapes = [shape.dim for shape in layer.input_param.shape] or [()]
    require(len(shapes) in (1, count), f"Input {layer.name!r}: set 1 or {count} shapes, not {len(shapes)}")
    return list(zip(layer.top, shapes * count if len(shapes) == 1 else shapes, strict=True))
