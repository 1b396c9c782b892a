"""Converts between the XML or YAML files of OpenCV's HOGDescriptor and the fields of `Model`."""

import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from besra.errors import Error, require
from besra.ops.arrays import as_integer

_TYPE_ID = "opencv-object-detector-hog"
_SIZE_FIELDS = {"winSize": "window", "blockSize": "block", "blockStride": "block_stride", "cellSize": "cell"}


def parse_descriptor(text: str, name: str = "") -> tuple[dict[str, Any], int]:
    """Return the model fields and `nlevels` of the descriptor `name`, by default the first in `text`."""
    try:
        objects = _parse_xml(text) if text.lstrip().startswith("<") else _parse_yaml(text)
    except (ElementTree.ParseError, yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise Error(f"the file is truncated, or not OpenCV's XML or YAML: {reason}") from None
    require(not name or name in objects, f"the file has no object named {name!r}, only {list(objects)}")
    entries = objects.get(name or next(iter(objects), ""))
    if not isinstance(entries, dict) or not {*_SIZE_FIELDS, "nbins"} <= entries.keys():
        raise Error("the file has no saved HOGDescriptor; copy an SVM's or cascade's weights into one")
    norm_type = _get_number(entries, "histogramNormType", 0)
    require(norm_type == 0, f"histogramNormType must be 0 (L2-Hys), not {norm_type}")
    sigma = _get_number(entries, "winSigma", -1)
    fields: dict[str, Any] = {field: _get_numbers(entries, key) for key, field in _SIZE_FIELDS.items()}
    fields.update(
        flavour="opencv",
        bins=_get_number(entries, "nbins", 0),
        sigma=sigma if sigma > 0 else None,
        l2hys_threshold=_get_number(entries, "L2HysThreshold", 0.2),
        gamma=bool(_get_number(entries, "gammaCorrection", 0)),
        signed=bool(_get_number(entries, "signedGradient", 0)),
        weights=_get_numbers(entries, "SVMDetector"),
    )
    return fields, as_integer(_get_number(entries, "nlevels", 64), "nlevels")


def _get_numbers(entries: dict[str, Any], key: str) -> list[Any]:
    """Return the numbers under `key`, with integer values as ints."""
    try:
        values = np.array(entries.get(key, ()), float).ravel()
    except (TypeError, ValueError):
        raise Error(f"{key} must be numbers") from None
    require(not np.isnan(values).any(), f"{key} must be numbers, not NaN")
    return [int(x) if x.is_integer() and abs(x) < 2**53 else x for x in values.tolist()]


def _get_number(entries: dict[str, Any], key: str, default: float) -> Any:
    values = _get_numbers(entries, key) or [default]
    require(len(values) == 1, f"{key} must be one number, not {len(values)}")
    return values[0]


def format_descriptor(fields: Mapping[str, Any], levels: int, name: str, as_xml: bool) -> str:
    is_identifier = re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII)
    require(is_identifier, f"the object name {name!r} must consist of letters, digits, _ and -")
    entries = {key: list(fields[field]) for key, field in _SIZE_FIELDS.items()} | {
        "nbins": fields["bins"],
        "derivAperture": 1,
        "winSigma": fields["sigma"],
        "histogramNormType": 0,
        "L2HysThreshold": fields["l2hys_threshold"],
        "gammaCorrection": int(fields["gamma"]),
        "nlevels": int(levels),
        "signedGradient": int(fields["signed"]),
        **({} if fields["weights"] is None else {"SVMDetector": fields["weights"].tolist()}),
    }
    return _format_xml(name, entries) if as_xml else _format_yaml(name, entries)


def _format_yaml(name: str, entries: dict[str, Any]) -> str:
    lines = (f"   {key}: {value}\n".replace(",", ",\n      ") for key, value in entries.items())
    return f"%YAML:1.0\n---\n{name}: !!{_TYPE_ID}\n{''.join(lines)}"


def _format_xml(name: str, entries: dict[str, Any]) -> str:
    root = ElementTree.Element("opencv_storage")
    parent = ElementTree.SubElement(root, name, type_id=_TYPE_ID)
    for key, value in entries.items():
        ElementTree.SubElement(parent, key).text = "\n    ".join(map(str, np.ravel(value).tolist()))
    ElementTree.indent(root)
    return f'<?xml version="1.0"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _parse_xml(text: str) -> dict[str, Any]:
    root = ElementTree.fromstring(text.strip())
    return {child.tag: {entry.tag: (entry.text or "").split() for entry in child} for child in root}


def _parse_yaml(text: str) -> dict[str, Any]:
    # OpenCV's first line is not valid YAML. BaseLoader ignores tags, and returns every scalar as a string.
    objects = yaml.load(re.sub(r"(?m)^%YAML.*", "", text), yaml.BaseLoader)
    require("*" not in re.sub("#.*", "", text), "the file has YAML aliases, which OpenCV does not read")
    return objects if isinstance(objects, dict) else {}
