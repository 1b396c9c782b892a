"""The layout in which transformers, Optimum and the Hugging Face Hub keep a model."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from besra.errors import Error
from besra.support.files import LoadedFile

MODEL_CONFIG, PREPROCESSOR_CONFIG = CONFIG_NAMES = "config.json", "preprocessor_config.json"

_ONNX_DIRECTORY = "onnx"
_DEFAULT_NAMES = ("model.onnx", f"{_ONNX_DIRECTORY}/model.onnx")
_CHECKPOINT_SUFFIXES = (".safetensors", "pytorch_model.bin", ".pt", ".pth")
_TRANSFORMERS_KEY = re.compile(r'"(id2label|transformers_version)"')
_MAX_LISTED_NAMES = 12


def find_model_file(directory: Path) -> Path:
    paths = [*directory.glob("*"), *directory.glob(f"{_ONNX_DIRECTORY}/*")]
    return directory / select_model_name([path.relative_to(directory).as_posix() for path in paths])


def select_model_name(names: Collection[str]) -> str:
    """Return the model among a directory's relative file `names`: model.onnx, or else the only ONNX file.

    >>> select_model_name(["config.json", "onnx/model_fp16.onnx", "onnx/model.onnx"])
    'onnx/model.onnx'
    """
    visible = sorted(name for name in names if not PurePosixPath(name).name.startswith("."))
    onnx_names = [name for name in visible if name.lower().endswith(".onnx")]
    candidates = [name for name in _DEFAULT_NAMES if name in names][:1] or onnx_names
    if len(candidates) > 1:
        listing = ", ".join(candidates[:_MAX_LISTED_NAMES])
        raise Error(f"there are {len(candidates)} ONNX files; append one to the path, such as {listing}")
    if candidates:
        return candidates[0]
    if checkpoints := [name for name in visible if name.endswith(_CHECKPOINT_SUFFIXES)]:
        raise Error(
            f"there is no ONNX file, only the PyTorch checkpoint {checkpoints[0]}; export it to ONNX first. "
            "For a transformers model, run `optimum-cli export onnx --model MODEL DIRECTORY`, "
            "and pass that directory"
        )
    raise Error("the path is a directory with no ONNX file; specify a model file in it")


def read_configs(model_path: Path) -> dict[str, str]:
    """Return the text of the configuration files beside the model, or else above its `onnx` directory.

    Many programs have a config.json, so one without a preprocessor_config.json needs a key of transformers.
    """
    directory = Path(os.path.abspath(model_path)).parent  # noqa: PTH100 (a download cache has symbolic links)
    configs: dict[str, str] = {}
    for root in [directory.parent, directory] if directory.name == _ONNX_DIRECTORY else [directory]:
        paths = [root / name for name in CONFIG_NAMES]
        texts = {path.name: _read_json_text(path) for path in paths if _is_readable_file(path)}
        if PREPROCESSOR_CONFIG in texts or _TRANSFORMERS_KEY.search(texts.get(MODEL_CONFIG, "")):
            configs |= texts
    return configs


def _is_readable_file(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def _read_json_text(path: Path) -> str:
    content = bytes(LoadedFile.read(path).content)
    return content.decode(json.detect_encoding(content), "replace")
