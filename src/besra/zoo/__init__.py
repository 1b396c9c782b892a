"""Find a model's file from its name, its directory or its `hf://` address, and download it if needed."""

import os
import re
from dataclasses import replace
from pathlib import Path

from besra.errors import Error, error_context, require
from besra.support.files import LoadedFile, PathName, as_path
from besra.support.model_file import ModelFile
from besra.zoo import huggingface
from besra.zoo.directories import find_model_file, read_configs
from besra.zoo.named import MODELS, fetch_named_model, find_named_model, get_default_confidence

__all__ = ["MODELS", "get_default_confidence", "read_model_file"]

_REPOSITORY_NAME = re.compile(r"(https?:/+(huggingface|hf)\.co/)?(?P<repository>[\w-]+/[\w-]+)")


def read_model_file(model: PathName | LoadedFile) -> LoadedFile:
    """Read the file that `model` denotes, with the transformers configuration files that describe it."""
    if isinstance(model, LoadedFile):
        return model
    file = ModelFile.read(_resolve_path(model))
    configs = read_configs(file.path)
    remedy = "pass only the model's directory or its ONNX file"
    require(file.path.name not in configs, f"{file}: this file is read along with the model; {remedy}")
    return replace(file, configs=configs)


def _resolve_path(model: PathName) -> Path:
    path = as_path(model)
    if name := find_named_model(model):
        return fetch_named_model(name)
    if address := huggingface.parse_address(path.as_posix()):
        return huggingface.fetch_model(address)
    with error_context(path):
        if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a long name)
            return find_model_file(path)
        if os.path.lexists(path):
            return path
        if re.fullmatch(r"\s*[\w-]+\s*", os.fspath(model)):
            raise Error("there is no such file, and no model of that name; see `besra models`")
        if match := _REPOSITORY_NAME.fullmatch(path.as_posix()):
            raise Error(f"there is no such file; for Hugging Face, write hf://{match['repository']}")
    return path
