"""Find the `.names` file that belongs to a model."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from besra.errors import Error, require
from besra.formats.class_names import read_class_names
from besra.support.files import LoadedFile

_MODEL_SUFFIXES = (".onnx", ".tflite", ".pb", ".caffemodel", ".prototxt", ".weights", ".cfg")


class NamesFile(NamedTuple):
    path: Path
    content: bytes
    has_model_stem: bool
    """If so, it must match the model. Otherwise it may describe another model."""


def find_names_files(model_files: Iterable[object]) -> tuple[NamesFile, ...]:
    """Read the `.names` files with the stem of a model file, or else those with no other model's stem."""
    sources = [x.path if isinstance(x, LoadedFile) else x for x in model_files]
    model_paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    siblings = [x for directory in {path.parent for path in model_paths} for x in _list_files(directory)]
    names_paths = {path.with_suffix(""): path for path in sorted(siblings) if path.suffix.lower() == ".names"}
    model_stems = {path.with_suffix("") for path in model_paths}
    other_stems = {path.with_suffix("") for path in siblings if path.suffix.lower() != ".names"}
    stems = names_paths.keys() & model_stems or names_paths.keys() - other_stems
    return tuple(
        NamesFile(path, bytes(LoadedFile.read(path).content), stem in model_stems)
        for stem, path in names_paths.items()
        if stem in stems and (stem in model_stems or os.access(path, os.R_OK))
    )


def _list_files(directory: Path) -> list[Path]:
    """List the model files and `.names` files, without hidden ones such as macOS's `._obj.names`."""
    try:
        names = os.listdir(directory)  # noqa: PTH208 (a Path for each of a million images is slow)
    except OSError:
        return []
    suffixes = (".names", *_MODEL_SUFFIXES)
    paths = [directory / name for name in names if name.lower().endswith(suffixes) and name[0] != "."]
    return [path for path in paths if path.is_file()]


def select_labels(files: Sequence[NamesFile], label_counts: Sequence[int]) -> tuple[str, ...] | None:
    """Return the labels of the only file that has one of `label_counts`, if there is any."""
    from besra.datasets.labels import COCO, DARKNET_COCO  # not imported by a warm start

    candidates, class_count = {}, label_counts[0]
    for path, content, has_model_stem in files:
        file = LoadedFile(path, content)
        try:
            labels = tuple(read_class_names(file, has_comments=False))  # as Darknet reads it
            if len(labels) != class_count:
                labels = tuple(read_class_names(file))
        except Error:
            if has_model_stem or len(content.strip().splitlines()) in label_counts:
                raise
            continue  # an invalid file that does not describe this model
        if len(labels) in label_counts:
            # Darknet's own coco.names spells six classes differently, which must not change the results.
            candidates[COCO if labels == DARKNET_COCO else labels] = str(path)
        elif has_model_stem:
            raise Error(f"the model has {class_count} classes, but {path} has {len(labels)} labels; fix it")
    paths = " or ".join(candidates.values())
    require(len(candidates) <= 1, f"the labels may be those of {paths}; give one as labels= or --labels")
    return next(iter(candidates), None)
