"""Parse the rows of a YOLO label file: boxes, polygons, oriented boxes and keypoints."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from besra.datasets.dataset import LabeledObject, compute_enclosing_box, convert_parse_errors, parse_floats
from besra.detections import MIN_KEYPOINT_CONFIDENCE
from besra.errors import Error, require
from besra.graph import Array
from besra.support.files import LoadedFile

BOX_COLUMN_COUNT = 5
"""The class id, center and size."""

_RESULT_ROW = re.compile(r"\d+( -?\d+\.\d{6}){6,} -?\d+\.\d{5}")
_MAX_OVERHANG = 0.5  # labeling tools let a box extend past the image, but larger values are pixels
_LINE_FORMAT = "`class x y width height`, a class and a polygon, or keypoints with `kpt_shape` in data.yaml"


def is_result_row(line: str) -> bool:
    """Return whether `line` appears to end in a confidence, which a ground-truth label lacks.

    Beyond boxes, the number of columns is ambiguous, but besra writes only the confidence with five decimals.
    A label can have that form by chance, so callers test many rows.
    """
    return len(line.split()) == BOX_COLUMN_COUNT + 1 or bool(_RESULT_ROW.fullmatch(line))


@dataclass(frozen=True)
class YoloRowParser:
    class_ids: Collection[int] | None
    keypoint_shape: tuple[int, int] | None
    """If set, the values after a box are keypoints, and no row is a polygon."""
    needs_keypoints: bool

    def parse_file(self, path: Path) -> list[LabeledObject]:
        """A duplicate line counts once, as in Ultralytics."""
        objects = {}
        for line_number, line in enumerate(LoadedFile.read(path).text.split("\n"), 1):
            if tokens := line.partition("#")[0].split():
                with convert_parse_errors(location := f"{path}, line {line_number}", _LINE_FORMAT):
                    skips_keypoints = self.keypoint_shape and not self.needs_keypoints
                    tokens = tokens[:BOX_COLUMN_COUNT] if skips_keypoints else tokens
                    numbers, has_confidence = parse_floats(tokens), self._has_confidence(tokens)
                    row = numbers[:-1] if has_confidence else numbers
                    objects[tuple(numbers)] = self._parse_row(row, location, has_confidence)
        return list(objects.values())

    def _has_confidence(self, tokens: list[str]) -> bool:
        if self.keypoint_shape:
            return len(tokens) == BOX_COLUMN_COUNT + math.prod(self.keypoint_shape) + 1
        return len(tokens) % 2 == 0

    def _parse_row(self, numbers: list[float], location: str, has_confidence: bool) -> LabeledObject:
        class_id, values = self._parse_class_id(numbers[0]), numbers[1:]
        create_object = partial(LabeledObject, location, class_id, has_confidence=has_confidence)
        if self.keypoint_shape and self.needs_keypoints:
            keypoints = _parse_keypoints(values[4:], *self.keypoint_shape)
            if has_confidence:  # the visibilities are then probabilities, none of which is 0
                keypoints[:, 2] = keypoints[:, 2] >= MIN_KEYPOINT_CONFIDENCE
            count = int((keypoints[:, 2] > 0).sum())
            return create_object(_parse_box(values), keypoints=keypoints, keypoint_count=count)
        if len(values) == 4:
            return create_object(_parse_box(values))
        if len(values) < 6 or len(values) % 2:
            raise ValueError(f"there are {len(numbers) + has_confidence} numbers")
        if min(values) < -_MAX_OVERHANG or max(values) > 1 + _MAX_OVERHANG:  # pixels, or visibilities of 2
            raise ValueError("a polygon's coordinates must be fractions of the image's size, from 0 to 1")
        polygon = np.reshape(values, (-1, 2))
        return create_object(compute_enclosing_box(polygon), polygons=[polygon])

    def _parse_class_id(self, number: float) -> int:
        require(number >= 0 and number.is_integer(), f"a class id must be an integer >= 0, not {number:g}")
        if self.class_ids and int(number) not in self.class_ids:
            raise Error(f"class {number:g} is not among the {len(self.class_ids)} classes")
        return int(number)


def _parse_box(values: list[float]) -> list[float]:
    x, y, width, height = values[:4]
    require(min(width, height) >= 0, f"the box has a negative size, {width:g} by {height:g}")
    _check_normalized(box := [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    return box


def _parse_keypoints(values: list[float], count: int, value_count: int) -> Array:
    """Without a visibility, a keypoint is unlabeled if it is (0, 0) or negative, as in Ultralytics."""
    if len(values) != count * value_count:
        expected = f"kpt_shape [{count}, {value_count}] requires {count * value_count}"
        raise Error(f"there are {len(values)} numbers after the box, but {expected}; correct one of them")
    keypoints = np.reshape(values, (count, value_count))
    if value_count == 2:
        keypoints = np.column_stack([keypoints, (keypoints >= 0).all(1) & keypoints.any(1)])
    _check_normalized(keypoints[keypoints[:, 2] > 0, :2].ravel().tolist())
    return keypoints


def _check_normalized(coordinates: list[float]) -> None:
    if min(coordinates, default=0) < -_MAX_OVERHANG or max(coordinates, default=0) > 1 + _MAX_OVERHANG:
        raise Error("coordinates must be fractions of the image's width and height, from 0 to 1")
