"""Distinguishes the ONNX files that besra wrote, which it may replace, from a user's models."""

from pathlib import Path

import onnx

from besra.support.files import read_prefix
from besra.support.outputs import check_replaceable

PRODUCER_NAME = "besra"


def check_replaceable_model(path: Path) -> None:
    check_replaceable(path, _has_producer_name, "an ONNX model")


def _has_producer_name(path: Path) -> bool:
    """Check for `producer_name`, which protobuf serializes directly after the two bytes of `ir_version`."""
    field = onnx.ModelProto(producer_name=PRODUCER_NAME).SerializeToString()
    return read_prefix(path, 2 + len(field))[2:] == field
