"""The in-memory form of a dataset, and the validation that the readers share."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from besra.errors import Error, error_context
from besra.graph import Array

NORMALIZED_SIZE = (1, 1)
"""The reference size of boxes whose coordinates are fractions of the image size."""

_PARSE_ERRORS = TypeError, ValueError, AttributeError, OverflowError, RecursionError

SplitName: TypeAlias = Literal["train", "val"]
Rle: TypeAlias = dict[str, Any]
"""COCO's run-length encoding: `size` as [height, width], and `counts` as a list or a compressed string."""


class LabeledObject(NamedTuple):
    """One annotation. Its coordinates are in an image of `LabeledImage.reference_size`."""

    location: str
    """The file and the line or index, for error messages."""
    class_id: int
    """A COCO category id, or a YOLO class id."""
    box: Sequence[float]
    """Left, top, right and bottom."""
    is_crowd: bool = False
    """A detection inside a crowd counts as neither a true nor a false positive."""
    is_difficult: bool = False
    """DOTA's flag. A difficult object need not be detected, and its detections do not count."""
    polygons: Sequence[Array] = ()
    """The parts of the outline, each [points, (x, y)]. An oriented box is one part with four points."""
    rle: Rle | None = None
    """The mask, if it is not given as polygons."""
    keypoints: Array | None = None
    """[K, (x, y, visibility)]. A keypoint is labeled if its visibility is positive."""
    keypoint_count: int = 0
    """The number of labeled keypoints, which COCO declares as `num_keypoints`."""
    area: float | None = None
    """COCO's `area`, which is the scale of keypoint distances."""
    has_confidence: bool = False
    """Whether the YOLO row ends in a detector's confidence, which is otherwise ignored."""

    @property
    def is_ignored(self) -> bool:
        return self.is_crowd or self.is_difficult


@dataclass(frozen=True, eq=False)
class LabeledImage:
    path: Path
    id: int | str
    """The COCO image id, or else the image's index."""
    objects: list[LabeledObject]
    reference_size: tuple[float, float] | None
    """`NORMALIZED_SIZE` for YOLO. Otherwise the size in pixels, if the labels declare it."""

    @property
    def boxes(self) -> Array:
        return np.array([x.box for x in self.objects], float).reshape(-1, 4)

    @property
    def class_id(self) -> Array:
        return np.array([x.class_id for x in self.objects], np.int64)

    @property
    def is_crowd(self) -> Array:
        return np.array([x.is_crowd for x in self.objects], bool)

    def compute_scales(self, size: tuple[int, int]) -> Array:
        """Return the (x, y) factors from labels to pixels. `size` is that of the oriented image."""
        reference = self.reference_size or size
        scales = np.divide(size, reference)
        if reference != NORMALIZED_SIZE and not math.isclose(*scales, rel_tol=0.02):
            raise Error(f"{self.path}: size {size} is labeled as {reference}; was it rotated or cropped?")
        return scales

    def compute_xyxy(self, size: tuple[int, int]) -> Array:
        """Return the boxes in pixels, for an image of (width, height)."""
        return self.boxes * np.tile(self.compute_scales(size), 2)


@dataclass(frozen=True)
class Dataset:
    images: list[LabeledImage]
    names: dict[int, str]
    """The name of each class, by its id."""
    files: list[Path]
    """The files that the labels and names were read from."""
    has_names: bool = True
    """If False, each name is the class id as text."""
    has_ids: bool = True
    """If False, the labels have only names, and the class ids are arbitrary."""
    keypoint_sigmas: Sequence[float] = ()
    """Each keypoint's standard deviation for OKS, if the dataset declares them."""

    def collect_class_ids(self) -> set[int]:
        """Return the ids of the classes that have an object which is not ignored."""
        return {x.class_id for image in self.images for x in image.objects if not x.is_ignored}


def compute_enclosing_box(points: Array) -> list[float]:
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def parse_floats(values: Iterable[Any]) -> list[float]:
    numbers = list(map(float, values))
    for number in numbers:
        if not abs(number) < 2**53:
            raise Error(f"numbers must be finite, but one is {number}")
    return numbers


@contextmanager
def convert_parse_errors(context: str, expected: str, *error_types: Any) -> Iterator[None]:
    """Convert the exceptions that malformed data causes to an `Error` that states the `expected` format."""
    with error_context(context):
        try:
            yield
        except KeyError as error:
            raise Error(f"the key {error} is missing; expected {expected}") from None
        except (*_PARSE_ERRORS, *error_types) as error:
            raise Error(f"expected {expected} ({error})") from None
