"""besra info and besra models"""

import os
from pathlib import Path
from typing import Any

from besra import __version__, load
from besra.cli.options import DetectorOptions
from besra.devices import list_gpus, open_device
from besra.formats import is_hog_model
from besra.support import disk_cache
from besra.support.console import print_table
from besra.zoo import MODELS, read_model_file

_MAX_LISTED_LABELS = 6


def show_info(model: Path | None = None, *, options: DetectorOptions | None = None) -> None:
    """Describe this machine and, optionally, a model and its recipe.

    Parameters
    ----------
    model
        A model name, file, directory or hf:// address, with any second file as --config.
    """
    options = options or DetectorOptions()
    cpu = open_device("cpu", options.precision, options.threads)
    devices = [["cpu", f"{cpu.target.name}, {cpu.threads} threads"], *map(list, list_gpus().items())]
    print_table([["besra", __version__], *devices, ["cache", disk_cache.get_directory()]], "<<")
    if not model:
        return
    if not is_hog_model(file := read_model_file(model)):
        network = load(file, options.config)
        inputs = network.inputs.items()
        rows = [["input", name, f"{x.dtype} {[n or 'any' for n in x.shape or ()]}"] for name, x in inputs]
        print()
        print_table([*rows, *(["output", name, ""] for name in network.outputs)], "<<<")
    detector = options.create_detector(file)
    recipe = detector.recipe.to_dict()
    rows = [[key, _format_value(key, value), detector.origins[key]] for key, value in recipe.items()]
    print()
    print_table([["recipe", "value", "origin"], *rows], "<<<")
    if detector.workspace_bytes:
        print(f"\nworkspace {detector.workspace_bytes / 2**20:.1f} MiB")


def list_models() -> None:
    """List the models that --model accepts by name. Each is downloaded on first use.

    The accuracy is the publisher's figure, and the confidence is the model's default for --confidence.
    """
    rows = [["name", "detects", "accuracy", "confidence", "license", "size", "cached"]]
    for name, x in MODELS.items():
        size, cached = f"{x.size / 1e6:.1f} MB", "yes" if os.access(x.path, os.R_OK) else ""
        rows.append([name, x.description, x.accuracy, f"{x.confidence:.2f}", x.license, size, cached])
    print_table(rows, "<<<><><")


def _format_value(key: str, value: Any) -> str:
    if key == "labels":
        ellipsis = f", ... ({len(value)})" if len(value) > _MAX_LISTED_LABELS else ""
        return ", ".join(value[:_MAX_LISTED_LABELS]) + ellipsis
    if isinstance(value, tuple):
        return ("x" if key == "size" else " ").join(f"{number:g}" for number in value)
    return f"{value:g}" if isinstance(value, float) else str(value)
