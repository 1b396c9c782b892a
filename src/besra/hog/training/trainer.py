"""The training entry point: reads a dataset, splits it, fits a model and evaluates it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from besra.datasets import Dataset, read_dataset
from besra.errors import import_optional, require
from besra.hog.model import FORMAT, Model, as_size_pair
from besra.hog.objects import DEFAULT_SIZE
from besra.hog.training.fitting import MIN_OBJECTS, SvmFitter
from besra.hog.training.samples import TrainingImage
from besra.hog.training.scoring import HeldOutScore, count_objects, evaluate_model
from besra.media.signatures import get_kind_by_suffix
from besra.ops.arrays import as_integer, as_number
from besra.ops.matching import get_box_sizes
from besra.support.console import track_progress
from besra.support.files import PathName, read_prefix
from besra.support.outputs import check_output, check_replaceable

_CELL_SIZE = 8
_MIN_OBJECT_SIDE = 16
_MAX_OBJECT_AREA = 48 * 96  # a person in Dalal and Triggs's window


class TrainingResult(NamedTuple):
    model: Model
    images: int
    """The number of images that were not held out."""
    positives: int
    """The number of positive windows in the last fit."""
    negatives: int
    held_out: HeldOutScore | None


def train(
    data: PathName,
    output: PathName | None = None,
    *,
    label: str | int | None = None,
    images: PathName | None = None,
    window: Any = None,
    margin: Any = _CELL_SIZE,
    flavour: str = "opencv",
    mirror: bool = True,
    rounds: int = 3,
    cost: float = 0.01,
    held_out: float = 0.2,
    seed: int = 0,
    threads: int | None = None,
) -> TrainingResult:
    """Train a model for the class `label` on a COCO file or a YOLO train split, and save it to any `output`.

    `window` includes `margin`, and by default matches the median box. `rounds` counts the rounds of hard
    negative mining, `cost` is the SVM's C, and `held_out` is the fraction of images used only for evaluation.
    """
    import_optional("sklearn", "train")
    require(as_integer(rounds, "rounds") >= 0, f"rounds must be a non-negative integer, not {rounds}")
    require(as_integer(seed, "seed") >= 0, f"seed must be a non-negative integer, not {seed}")
    require(0 < as_number(cost, "cost") < math.inf, f"cost must be positive, not {cost}")
    require(0 <= as_number(held_out, "held_out") < 1, f"held_out must be in [0, 1), not {held_out}")
    margin = as_size_pair("margin", margin, low=0)
    model = Model(flavour=flavour, gamma=flavour == "opencv", calibration=(1, 0))
    if window is not None:
        model = replace(model, window=window, margin=margin)
    dataset = read_dataset(data, images, "train")
    if output is not None:
        _check_output(Path(output), dataset)
    class_id = _resolve_class_id(dataset, label)
    rng = np.random.default_rng(seed)
    all_images = [TrainingImage.from_labeled(x, class_id) for x in track_progress(dataset.images, "Reading")]
    train_images, test_images = _split_images(all_images, held_out, rng)
    if window is None:
        model = replace(model, window=_choose_window(train_images, margin), margin=margin)
    fitter = SvmFitter(replace(model, label=dataset.names[class_id]), train_images, cost, rng, threads)
    model, positives, negatives = fitter.fit_model(mirror, rounds)
    if output is not None:
        model.save(output)
    score = evaluate_model(model, test_images, threads) if test_images else None
    return TrainingResult(model, len(train_images), positives, negatives, score)


def _resolve_class_id(dataset: Dataset, label: str | int | None) -> int:
    class_ids = dataset.collect_class_ids()
    require(class_ids, "no image has a labeled object")
    names = {class_id: dataset.names[class_id] for class_id in sorted(class_ids)}
    choices = ", ".join(f"{class_id} {name}" for class_id, name in names.items())
    if label is None:
        require(len(names) == 1, f"a HOG model detects one class; choose it with --label from: {choices}")
        return class_ids.pop()
    # A string matches a name before an id, since class names may be digits.
    text = str(label).strip().casefold()
    name_matches = [i for i, name in names.items() if isinstance(label, str) and name.casefold() == text]
    matches = name_matches or [class_id for class_id in names if str(class_id) == text]
    require(len(matches) == 1, f"label {label!r} matches {len(matches)} classes; choose from: {choices}")
    return matches[0]


def _split_images(
    images: list[TrainingImage], fraction: float, rng: np.random.Generator
) -> tuple[list[TrainingImage], list[TrainingImage]]:
    """Return the training and held-out images, stratified by whether an image has objects."""
    foreground = [index for index, image in enumerate(images) if len(image.objects)]
    background = [index for index, image in enumerate(images) if not len(image.objects)]
    held_out = {*rng.permutation(foreground)[: math.ceil(len(foreground) * fraction)]}
    held_out |= {*rng.permutation(background)[: int(len(background) * fraction)]}
    train_images = [image for index, image in enumerate(images) if index not in held_out]
    require(
        count_objects(train_images) >= MIN_OBJECTS,
        f"training needs {MIN_OBJECTS} objects, but {count_objects(train_images)} of {count_objects(images)} "
        "are left after holding images out; label more images",
    )
    return train_images, [image for index, image in enumerate(images) if index in held_out]


def _choose_window(images: Sequence[TrainingImage], margin: tuple[int, int]) -> list[int]:
    """Return a window with the median box's aspect ratio, and its size after the detector's downscaling."""
    sizes = np.vstack([get_box_sizes(x.objects) / max(1, *np.divide(x.size, DEFAULT_SIZE)) for x in images])
    aspect = np.median(sizes[:, 0] / sizes[:, 1])
    area = min(np.median(sizes.prod(1)), _MAX_OBJECT_AREA)
    object_size = np.sqrt([area * aspect, area / aspect]).clip(_MIN_OBJECT_SIDE)
    return (np.rint((object_size + np.multiply(margin, 2)) / _CELL_SIZE).astype(int) * _CELL_SIZE).tolist()


def _check_output(path: Path, dataset: Dataset) -> None:
    check_output(path, [*dataset.files, *(image.path for image in dataset.images)])
    require(not get_kind_by_suffix(path), f"{path}: output is named like an image or video; use .json")
    check_replaceable(path, _is_model_file, "a HOG model")


def _is_model_file(path: Path) -> bool:
    return f'"format": "{FORMAT}"'.encode() in read_prefix(path, 64)
