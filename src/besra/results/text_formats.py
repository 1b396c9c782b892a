"""The text formats. Each serializes a result, and parses a line to find where a job must resume."""

import csv
import io
import json
import os
import re
from abc import ABC, abstractmethod
from itertools import repeat
from typing import Any, NamedTuple

from besra.datasets.labels import get_coco_category_ids
from besra.detect.streaming import Result
from besra.detections import Detections, has_coco_keypoints
from besra.graph import Array
from besra.media.urls import redact_secrets
from besra.support.console import escape_unprintable, print_table

_BOX_COLUMNS = ["source", "frame", "label", "class_id", "confidence", "x1", "y1", "x2", "y2"]
_ORIENTED_BOX_COLUMNS = ["center_x", "center_y", "width", "height", "angle"]


class ResultId(NamedTuple):
    key: str
    """Identifies the source; see `TextFormat.get_key`."""
    frame: int


class TextFormat(ABC):
    header = footer = ""
    """`header` is that of a file without results; see `get_header`."""
    signature = ""
    """The prefix of every file in this format."""
    has_line_per_box = False

    @abstractmethod
    def serialize(self, result: Result, name: str, is_first: bool) -> str: ...

    def get_header(self, result: Result) -> str:
        """Return the header of a file whose results have the fields of `result`."""
        return self.header

    def parse_header(self, content: bytes) -> str:
        """Return the header of a file that starts with `signature`, and may be truncated anywhere."""
        return self.header

    def get_key(self, source: str, name: str) -> str:
        """Return the key of a source, which is independent of how its path was spelled."""
        return os.path.realpath(source)

    def parse_id(self, line: str) -> ResultId:
        """Return the id of the result that `line` belongs to."""
        raise ValueError("the format cannot be parsed")


class JsonlFormat(TextFormat):
    signature = '{"source"'

    def serialize(self, result: Result, name: str, is_first: bool) -> str:
        width, height = result.image_size
        record = {"source": result.source, "frame": result.frame, "width": width, "height": height}
        flags = {"is_truncated": True} if result.is_truncated else {}
        return json.dumps(record | flags | {"detections": result.records()}) + "\n"

    def parse_id(self, line: str) -> ResultId:
        record = _parse_record(line, "width", "height", "detections")
        return ResultId(os.path.realpath(redact_secrets(record["source"])), int(record["frame"]))


class TableFormat(TextFormat):
    HEADING = re.compile(rb".* \(\d+x\d+\): (no|\d+) objects?\b")

    def serialize(self, result: Result, name: str, is_first: bool) -> str:
        summary = {0: "no objects", 1: "1 object"}.get(len(result), f"{len(result)} objects")
        if result.is_truncated:
            summary += ", and more beyond --max-detections"
        frame = "" if result.media_source.kind == "image" else f", frame {result.frame}"
        width, height = result.image_size
        file = io.StringIO()
        print(f"{escape_unprintable(result.source)}{frame} ({width}x{height}): {summary}", file=file)
        if len(result):
            rows = result.table()
            print_table(rows, "<".ljust(len(rows[0]), ">"), file)
        return file.getvalue()


class CsvFormat(TextFormat):
    """The columns of any keypoints, oriented boxes and masks follow those that every file has."""

    signature = ",".join(_BOX_COLUMNS)
    header = signature + "\n"
    has_line_per_box = True
    _HEADER = re.compile(
        rf"{signature}(,keypoint_\d+_(x|y|confidence))*(,{','.join(_ORIENTED_BOX_COLUMNS)})?(,mask)?\n"
    )

    def get_header(self, result: Result) -> str:
        return ",".join(_get_csv_columns(result)) + "\n"

    def parse_header(self, content: bytes) -> str:
        header = io.BytesIO(content).readline().decode()
        if header.endswith("\n") and not self._HEADER.fullmatch(header):
            raise ValueError("the file has other columns")
        return header

    def serialize(self, result: Result, name: str, is_first: bool) -> str:
        source = _escape_cell(result.source)
        rows = ([source, result.frame, *_get_csv_cells(record)] for record in result.records())
        file = io.StringIO()
        csv.writer(file, lineterminator="\n").writerows(rows)
        return file.getvalue()

    def get_key(self, source: str, name: str) -> str:
        return os.path.realpath(_escape_cell(source))

    def parse_id(self, line: str) -> ResultId:
        try:
            source, frame, *_ = next(csv.reader([line[: csv.field_size_limit()]]))  # a mask may exceed it
        except csv.Error as error:
            raise ValueError(error) from None
        return ResultId(os.path.realpath(redact_secrets(source)), int(frame))


class CocoFormat(TextFormat):
    """The COCO results format. An image's id is its name, as an integer if the name is numeric."""

    header = signature = "[\n"
    footer = "]\n"
    has_line_per_box = True

    def serialize(self, result: Result, name: str, is_first: bool) -> str:
        key = self.get_key(result.source, name)
        image_id: int | str = f"{key}#{result.frame}"
        if result.media_source.kind == "image":
            image_id = int(key) if key.isdecimal() else key
        category_ids = _get_category_ids(result)
        lines: list[str] = []
        for record, corners in zip(result.records(), result.corners.astype(float).round(2), strict=True):
            x1, y1, x2, y2 = record["xyxy"]
            entry = {
                "image_id": image_id,
                "category_id": category_ids[record["class_id"]] if category_ids else record["class_id"],
                "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                "score": record["confidence"],
                **_get_coco_geometry(record, corners),
            }
            separator = " " if is_first and not lines else ","
            lines.append(f"{separator}{json.dumps(entry)}\n")
        return "".join(lines)

    def get_key(self, source: str, name: str) -> str:
        return str(int(name)) if name.isdecimal() else name.replace("#", "%23")

    def parse_id(self, line: str) -> ResultId:
        key, _, frame = str(_parse_record(line[1:], "bbox", "score")["image_id"]).partition("#")
        return ResultId(key, int(frame or 0))


TEXT_FORMATS = {"table": TableFormat(), "jsonl": JsonlFormat(), "csv": CsvFormat(), "coco": CocoFormat()}


def _parse_record(text: str, *required_keys: str) -> Any:
    record = json.loads(text)
    if not all(key in record for key in required_keys):
        raise ValueError(f"expected the keys {required_keys}")
    return record


def _get_csv_columns(detections: Detections) -> list[str]:
    columns = _BOX_COLUMNS.copy()
    if detections.keypoints is not None:
        suffixes = ["x", "y"] if detections.keypoint_confidence is None else ["x", "y", "confidence"]
        columns += [f"keypoint_{i}_{x}" for i in range(detections.keypoints.shape[1]) for x in suffixes]
    if detections.xywhr is not None:
        columns += _ORIENTED_BOX_COLUMNS
    if detections.cropped_masks is not None:
        columns.append("mask")
    return columns


def _get_csv_cells(record: dict[str, Any]) -> list[Any]:
    cells = [_escape_cell(record["label"]), record["class_id"], record["confidence"], *record["xyxy"]]
    for index, point in enumerate(record.get("keypoints", ())):
        cells += point + record.get("keypoint_confidence", [])[index : index + 1]
    cells += record.get("xywhr", ())
    if "mask" in record:  # as JSON, since RLE alone may start like a formula
        cells.append(json.dumps(record["mask"]))
    return cells


def _get_category_ids(detections: Detections) -> list[int] | None:
    """Return COCO's id for each class id, if the model has the classes of its box or keypoint task."""
    if has_coco_keypoints(detections) and list(detections.labels) == ["person"]:
        return [1]
    return get_coco_category_ids(detections.labels)


def _get_coco_geometry(record: dict[str, Any], corners: Array) -> dict[str, Any]:
    """Return the keys of a COCO result that describe more than its axis-aligned box."""
    entry: dict[str, Any] = {}
    if "xywhr" in record:
        entry |= {"rbox": record["xywhr"], "segmentation": [corners.ravel().tolist()]}
    if "mask" in record:
        entry["segmentation"] = record["mask"]
    if "keypoints" in record:
        confidences = record.get("keypoint_confidence", repeat(1))
        triples = ([*point, x] for point, x in zip(record["keypoints"], confidences, strict=False))
        entry["keypoints"] = [x for triple in triples for x in ([0, 0, 0] if None in triple else triple)]
    return entry


def _escape_cell(text: str) -> str:
    """Escape control characters, and prevent formula injection in spreadsheets."""
    could_be_formula = text.lstrip().startswith(("=", "+", "-", "@", "'"))
    return f"'{escape_unprintable(text)}" if could_be_formula else escape_unprintable(text)
