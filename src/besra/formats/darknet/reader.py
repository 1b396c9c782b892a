"""Translates a cfg's sections in order."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from besra.errors import error_context, require
from besra.formats.darknet.builder import DarknetBuilder, DarknetTensor
from besra.formats.darknet.cfg import Section, read_cfg
from besra.formats.darknet.layers import ACTIVATIONS, RESTRICTED_OPTIONS, TRANSLATIONS, get_activation
from besra.formats.darknet.weights import DarknetWeights
from besra.formats.diagnostics import format_list
from besra.graph import Graph
from besra.graph.reference.iou import DistanceIou
from besra.support.files import LoadedFile

_BETA_NMS = DistanceIou().exponent


def read_graph(cfg: LoadedFile, weights: LoadedFile | None) -> Graph:
    """Read the network, for inputs of any size. Its outputs are its heads, or else its last layer.

    The heads are [yolo] or [region] sections. Without `weights`, the graph cannot be specialized to a size.
    """
    graph, stream = Graph(str(cfg)), DarknetWeights(weights)
    with error_context(cfg):
        header, *sections = read_cfg(cfg.text)
        _check_supported(sections)
        with error_context(header):
            x, recipe = _add_input(graph, header)
        graph.metadata["recipe"] = json.dumps(recipe | _read_nms_kind(sections))
        net = DarknetBuilder(graph, x, stream)
        for section in sections:
            with error_context(section):
                require(not x.is_head or section.type == "route", "only [route] can follow a detection head")
                x = TRANSLATIONS[section.type](net, section, x)
            net.name_index += 1
            if (activation := get_activation(section)) != "linear":
                x = net.add_layer(x, activation, ACTIVATIONS[activation])
            net.tensors.append(x)
    if not any(tensor.is_head for tensor in net.tensors):
        graph.output(x.pin.layer.name, x.pin)
    stream.verify_consumed(cfg)
    return graph


def _add_input(graph: Graph, header: Section) -> tuple[DarknetTensor, dict[str, Any]]:
    """Add the input. Return it, and the recipe that [net] specifies."""
    channels = header.get_int("channels", 3)
    height, width = header.get_int("height", 416), header.get_int("width", 416)
    recipe = {
        "size": [width, height],
        "fit": "letterbox" if header.get_flag("letter_box") else "stretch",
        "color": "gray" if channels == 1 else "rgb",
        "mean": 0,
        "scale": 1 / 255,
    }
    if header.get_flag("letter_box"):
        recipe["fill"] = 128  # Darknet pads with 0.5
    pin = graph.input("data", (None, channels, height, width))
    return DarknetTensor(pin, channels, height, width), recipe


def _read_nms_kind(sections: list[Section]) -> dict[str, Any]:
    """As in Darknet, the last [yolo] decides, greedynms ignores beta_nms, and other kinds mean IoU."""
    for section in [section for section in sections if section.type == "yolo"][-1:]:
        kind = section.options.get("nms_kind")
        if kind in ("greedynms", "diounms"):
            with error_context(section):
                exponent = section.get_float("beta_nms", _BETA_NMS) if kind == "diounms" else _BETA_NMS
            return {"nms_metric": "diou", "diou_exponent": exponent}
    return {}


def _check_supported(sections: list[Section]) -> None:
    lines: dict[str, list[int]] = defaultdict(list)
    for section in sections:
        for feature in _find_unsupported(section):
            lines[feature].append(section.line)
    report = "".join(f"\n  {feature}, from line {format_list(lines[feature])}" for feature in lines)
    require(not lines, f"unsupported features:{report}\nCorrect their spelling, or train without them.")


def _find_unsupported(section: Section) -> Iterator[str]:
    if section.type not in TRANSLATIONS:
        yield f"[{section.type}]"
    if (activation := get_activation(section)) not in ("linear", *ACTIVATIONS):
        yield f"activation={activation}"
    for key, allowed in RESTRICTED_OPTIONS.get(section.type, {}).items():
        if key in section.options and section.options[key] not in allowed:
            yield f"{key}={section.options[key]} in [{section.type}]"
