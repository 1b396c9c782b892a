"""Record which model and settings produced an output, so that a resumed job cannot mix results."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from besra.detect.detector import Detector, get_class_ids, get_constructor_arguments
from besra.errors import require
from besra.graph import Graph
from besra.support.files import LoadedFile, convert_write_errors, write_atomically
from besra.support.outputs import build_file_name

_SUFFIX = ".besra-settings"
_KEYWORDS = ("confidence", "max_detections", "nms", "tile", "tile_overlap", "precision")


class SettingsFile:
    """A hidden JSON file beside `output`, or in it if `is_directory`, with a digest of each setting."""

    def __init__(self, output: Path, is_directory: bool, detector: Detector, stride: int) -> None:
        self._output = output
        with convert_write_errors(output):
            target = output.resolve()
        name = build_file_name(f".{target.name}", _SUFFIX)
        self._path = target / _SUFFIX if is_directory else target.with_name(name)
        settings = {"stride": stride} | (_get_settings(detector) if isinstance(detector, Detector) else {})
        self._digests = {key: _compute_digest(value) for key, value in settings.items()}

    def check_unchanged(self) -> None:
        """Raise `Error` if a recorded setting differs. An output without a record passes."""
        try:
            recorded = dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return
        changed = [key for key, digest in self._digests.items() if recorded.get(key, digest) != digest]
        require(
            not changed,
            f"{self._output}: the results were produced with other settings ({', '.join(changed)}); "
            "resume with the first job's settings, or specify another output",
        )

    def write(self) -> None:
        if os.access(self._path.parent, os.W_OK):  # a writable output may be in a read-only directory
            write_atomically(self._path, json.dumps(self._digests).encode())


def _get_settings(detector: Detector) -> dict[str, Any]:
    """Return the settings that determine the boxes: not the device, thread count or model paths."""
    model, keywords = get_constructor_arguments(detector)
    settings = {field.name: getattr(detector.recipe, field.name) for field in fields(detector.recipe)}
    agnostic = settings["agnostic"] if keywords["agnostic"] is None else keywords["agnostic"]
    settings |= {key: keywords[key] for key in _KEYWORDS}
    settings |= {"agnostic": bool(agnostic), "classes": sorted(get_class_ids(detector, selected_only=True))}
    return {"model": sorted(map(_compute_digest, model or ()))} | settings


def _compute_digest(value: Any) -> str:
    text = json.dumps(value, default=_convert_to_json, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _convert_to_json(value: Any) -> Any:
    """Return a form of `value` that is equal in every process. A function is identified by its name."""
    if isinstance(value, LoadedFile):
        return [value.content, sorted(value.companions.items())]
    if isinstance(value, Graph):
        return [(layer.name, layer.op, layer.tensors) for layer in value.layers]
    if isinstance(value, bytes | memoryview):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.ndarray):
        return [value.shape, value.tobytes()]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return list(value.items())
    if is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, *(getattr(value, field.name) for field in fields(value))]
    return getattr(value, "__qualname__", type(value).__qualname__)
