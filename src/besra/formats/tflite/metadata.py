"""Reads the recipe from a TFLite file's metadata.

The metadata is a separate FlatBuffer inside the model. Its label files, or Ultralytics' metadata, are in a
zip archive that is appended to the model.
"""

import ast
import io
import json
import zlib
from contextlib import suppress
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import numpy as np

from besra.errors import Error, require
from besra.formats.class_names import split_class_names
from besra.formats.tflite.flatbuffer import DAMAGED, FlatBufferTable
from besra.formats.tflite.tensors import TfliteTensor
from besra.support.files import LoadedFile

_MAX_MEMBER_BYTES = 2**24
_ZIP_ERRORS = (BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError, ValueError, OverflowError)
_ULTRALYTICS_KEYS = ("author", "description", "task", "head", "imgsz", "names", "kpt_shape")

_IMAGE_PROPERTIES = 2
_COLOR_SPACES = {1: "rgb", 2: "gray"}
_NORMALIZATION_OPTIONS = 1
_LABEL_FILES = (2, 3)
"""The associated file types TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS."""


def read_recipe(
    file: LoadedFile, metadata: dict[str, memoryview], image: TfliteTensor, nms_options: dict[str, Any] | None
) -> dict[str, Any]:
    """`nms_options` holds the options of the detection post-processor, if there is one."""
    recipe: dict[str, Any] = {}
    if len(image.shape) == 4 and image.shape[3] in (1, 3) and all(image.declared_shape[1:]):
        recipe["size"] = image.shape[2], image.shape[1]
    if nms_options:
        iou = nms_options.get("nms_iou_threshold", "")
        require(isinstance(iou, int | float), DAMAGED)
        recipe |= {"fit": "stretch", "color": "rgb", "iou": round(iou, 6)}
    if "TFLITE_METADATA" in metadata:
        for subgraph in FlatBufferTable(bytes(metadata["TFLITE_METADATA"])).get_tables(3)[:1]:
            for entry in subgraph.get_tables(2)[:1]:
                recipe |= _read_color(entry) | _read_normalization(entry, image)
            recipe |= _read_labels(file, subgraph.get_tables(3))
    if image.dtype == np.uint8 and (nms_options or "mean" in recipe):
        # As in TFLite's Task library, the input's quantization performs the normalization.
        recipe |= {"mean": 0, "scale": 1}
    return recipe


def _read_color(entry: FlatBufferTable) -> dict[str, Any]:
    content = entry.get_table(3)
    space = content.get_table(1).get_scalar(0, "b") if content.get_scalar(0, "B") == _IMAGE_PROPERTIES else 0
    return {"color": _COLOR_SPACES[space]} if space in _COLOR_SPACES else {}


def _read_normalization(entry: FlatBufferTable, image: TfliteTensor) -> dict[str, Any]:
    """Return the mean and scale that convert pixels to input values, whether quantized or not."""
    for unit in entry.get_tables(4):
        if unit.get_scalar(0, "B") == _NORMALIZATION_OPTIONS:
            mean, std = (unit.get_table(1).get_vector(field, "f").astype(float) for field in (0, 1))
            if quant_params := image.quantization:
                scale, zero_point = quant_params.get_operands(image.dtype)
                require(len({mean.size, std.size, scale.size} - {1}) <= 1, DAMAGED)
                mean = mean - zero_point * scale * std
                std = scale * std
            require(std.all(), DAMAGED)
            return {"mean": mean.tolist(), "scale": [1 / value for value in std.tolist()]}
    return {}


def _read_labels(file: LoadedFile, outputs: list[FlatBufferTable]) -> dict[str, Any]:
    """Read the first label file. Any others are localizations."""
    files = [entry for output in outputs for entry in output.get_tables(6)]
    names = [entry.get_string(0) for entry in files if entry.get_scalar(2, "b") in _LABEL_FILES]
    return {"labels": split_class_names(_read_member(file, names[0]))} if names else {}


def _read_member(file: LoadedFile, name: str) -> str:
    try:
        archive = ZipFile(io.BytesIO(file.content))
        # Python decompresses the other methods without a size limit.
        is_supported = archive.getinfo(name).compress_type in (ZIP_STORED, ZIP_DEFLATED)
        require(is_supported, f"label file {name!r} must be stored or deflated; repack the archive")
        content = archive.open(name).read(_MAX_MEMBER_BYTES + 1)
    except _ZIP_ERRORS:
        raise Error(f"label file {name!r} is missing or damaged; download the model again") from None
    require(len(content) <= _MAX_MEMBER_BYTES, f"label file {name!r} has over {_MAX_MEMBER_BYTES} bytes")
    return LoadedFile(file.path, content).text


def read_ultralytics_metadata(file: LoadedFile) -> dict[str, str]:
    """Return the keys as Ultralytics writes them into ONNX files, or none for any other model.

    They are in metadata.json or, in older exports, a Python literal in the archive's first member.
    """
    try:
        names = ZipFile(io.BytesIO(file.content)).namelist()
    except _ZIP_ERRORS:
        return {}
    for name in ["metadata.json"] if "metadata.json" in names else names[:1]:
        # The member may be any other file, so errors are reported only when it is read as a label file.
        with suppress(Error, ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            parse = json.loads if name == "metadata.json" else ast.literal_eval
            values = parse(_read_member(file, name))
            if isinstance(values, dict) and "names" in values:
                return {key: str(values[key]) for key in _ULTRALYTICS_KEYS if key in values}
    return {}
