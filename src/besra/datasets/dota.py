"""Read DOTA datasets: for each image, a text file with each object's four corners in pixels and its class."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

from besra.datasets.dataset import (
    Dataset,
    LabeledImage,
    LabeledObject,
    SplitName,
    compute_enclosing_box,
    convert_parse_errors,
    parse_floats,
)
from besra.errors import Error, require
from besra.media.sources import list_images
from besra.support.files import LoadedFile, PathName

_LABEL_DIRECTORIES = ("labelTxt*", "annfiles")  # DOTA's and MMRotate's
_SPLIT_DIRECTORIES = {"train": ("train",), "val": ("val", "valid"), None: ()}
_SAMPLED_FILE_COUNT = 20
_HEADER = re.compile(r"\s*[A-Za-z][\w ]*:")  # such as "imagesource:GoogleEarth" and "gsd:0.146"
_ROW = re.compile(r"^[ \t]*(?:[-+.\d]\S*[ \t]+){8}[^\W\d]", re.MULTILINE)
_NAME_AND_DIFFICULTY = re.compile(r"(?=\S*[^\W\d_])(.+?)(?: (-?\d+(?:\.0*)?))?")
_LINE_FORMAT = "`x1 y1 x2 y2 x3 y3 x4 y4 class_name difficulty`"


def find_label_directory(source: Path, split: SplitName | None) -> Path | None:
    """Return the directory of DOTA label files that `source` is or contains, if there is one.

    A converted dataset has YOLO's labels/ beside DOTA's, and is read as YOLO.
    """
    if _has_dota_rows(source):
        return source
    for root in (*(source / name for name in _SPLIT_DIRECTORIES[split]), source):
        if (root / "labels").is_dir():
            return root / "labels" if _has_dota_rows(root / "labels") else None
        paths = [
            path for pattern in _LABEL_DIRECTORIES for path in sorted(root.glob(pattern)) if path.is_dir()
        ]
        require(len(paths) < 2, f"{root}: there are {' and '.join(x.name for x in paths)}; pass one of them")
        if paths:
            return paths[0]
    return None


def read_dota(directory: Path, image_directory: PathName | None) -> Dataset:
    label_files = _list_label_files(directory)
    require(label_files, f"{directory}: there are no .txt files; pass the directory that holds them")
    root = _find_image_directory(directory) if image_directory is None else Path(image_directory)
    class_ids: dict[str, int] = {}
    images = [
        LabeledImage(path, index, _read_label_file(label_files[index], class_ids), None)
        for index, path in enumerate(_find_images(label_files, root))
    ]
    return Dataset(images, dict(enumerate(class_ids)), label_files, has_ids=False)


def _list_label_files(directory: Path) -> list[Path]:
    return sorted(x for x in directory.glob("[!.]*.[tT][xX][tT]") if x.is_file() and x.name != "classes.txt")


def _has_dota_rows(directory: Path) -> bool:
    return any(
        _ROW.search(LoadedFile.read(x).text) for x in _list_label_files(directory)[:_SAMPLED_FILE_COUNT]
    )


def _find_image_directory(directory: Path) -> Path:
    """Search the conventional locations. Ultralytics' labels/val_original refers to images/val."""
    parent, split = directory.parent, directory.name.removesuffix("_original")
    candidates = (parent / "images", parent.parent / "images" / split, parent.parent / "images")
    return directory if list_images(directory) else next(filter(Path.is_dir, candidates), directory)


def _find_images(label_files: list[Path], root: Path) -> list[Path]:
    """Return the image of each label file, which has the same stem."""
    images = defaultdict(list)
    for path in list_images(root):
        images[path.stem].append(path)
    for file in label_files:
        paths = images[file.stem]
        require(paths, f"{file}: {root} has no image with that name; specify --images DIRECTORY")
        if len(paths) > 1:
            raise Error(f"{file}: the image may be {paths[0]} or {paths[1]}; specify --images DIRECTORY")
    if skipped_count := len(images) - len(label_files):
        message = f"{root}: {skipped_count} images have no label file and are skipped"
        warnings.warn(f"{message}; give a background image an empty one", stacklevel=2)
    return [images[file.stem][0] for file in label_files]


def _read_label_file(path: Path, class_ids: dict[str, int]) -> list[LabeledObject]:
    """Add each new class name to `class_ids`."""
    objects = []
    for line_number, line in enumerate(LoadedFile.read(path).text.split("\n"), 1):
        if (tokens := line.partition("#")[0].split()) and not _HEADER.match(line):
            with convert_parse_errors(location := f"{path}, line {line_number}", _LINE_FORMAT):
                if not (match := _NAME_AND_DIFFICULTY.fullmatch(" ".join(tokens[8:]))):
                    raise ValueError(f"there are {len(tokens)} values, and the ninth is not a class name")
                corners = np.reshape(parse_floats(tokens[:8]), (4, 2))
            class_id, box = class_ids.setdefault(match[1], len(class_ids)), compute_enclosing_box(corners)
            is_difficult = float(match[2] or 0) != 0
            objects.append(
                LabeledObject(location, class_id, box, is_difficult=is_difficult, polygons=[corners])
            )
    return objects
