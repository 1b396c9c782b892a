"""Parse a COCO annotation's mask or keypoints into fields of `LabeledObject`."""

from typing import Any

import numpy as np

from besra.datasets.dataset import Rle, convert_parse_errors, parse_floats
from besra.errors import require

_SEGMENTATION_FORMAT = "a list of polygons, each as [x1, y1, x2, y2, ...], or RLE with size and counts"
_KEYPOINTS_FORMAT = "[x1, y1, visibility1, x2, ...], with num_keypoints and area as numbers"


def parse_segmentation(annotation: dict[str, Any]) -> dict[str, Any]:
    """A polygon of fewer than three points, as COCO itself has, covers no pixel and is dropped."""
    segmentation = annotation.get("segmentation") or []
    with convert_parse_errors("segmentation", _SEGMENTATION_FORMAT):
        if isinstance(segmentation, dict):
            return {"rle": _parse_rle(segmentation)}
        is_single_polygon = all(isinstance(x, int | float) for x in segmentation)
        parts = [segmentation] if is_single_polygon else segmentation
        polygons = [np.reshape(parse_floats(part), (-1, 2)) for part in parts]
        return {"polygons": [x for x in polygons if len(x) >= 3]}


def parse_keypoints(annotation: dict[str, Any]) -> dict[str, Any]:
    with convert_parse_errors("keypoints", _KEYPOINTS_FORMAT):
        keypoints = np.reshape(parse_floats(annotation.get("keypoints") or []), (-1, 3))
        if not len(keypoints):
            return {}
        declared_count = annotation.get("num_keypoints")
        count = int((keypoints[:, 2] > 0).sum() if declared_count is None else declared_count)
        (area,) = parse_floats([annotation.get("area") or 0])  # some tools write 0 for an unknown area
        return {"keypoints": keypoints, "keypoint_count": count, "area": area if area > 0 else None}


def _parse_rle(segmentation: dict[str, Any]) -> Rle:
    """The evaluation library trusts the runs to cover the image, and may not terminate if they do not."""
    height, width = map(int, segmentation["size"])
    counts = segmentation["counts"]
    runs = _decompress_runs(counts) if isinstance(counts, str) else list(map(int, counts))
    require(min(runs, default=0) >= 0, "counts has a negative run length")
    require(sum(runs) == height * width, f"counts covers {sum(runs)} pixels, but size is [{height}, {width}]")
    return {"size": [height, width], "counts": counts if isinstance(counts, str) else runs}


def _decompress_runs(text: str) -> list[int]:
    """Decode signed LEB128 with 5 bits per character. From the fourth, a run is relative to that two before.

    >>> _decompress_runs("X123O")
    [40, 2, 3, 1]
    """
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        if not (0 <= code < 64 and shift < 60):
            raise ValueError("counts is not a compressed RLE string")
        value |= (code & 0x1F) << shift
        shift += 5
        if not code & 0x20:
            value -= bool(code & 0x10) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    if shift:
        raise ValueError("counts is truncated")
    return runs
