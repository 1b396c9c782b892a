"""Result writers. Each keeps its output valid after every result, so that a later job can resume."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from besra.datasets.yolo_rows import BOX_COLUMN_COUNT, is_result_row
from besra.detect.streaming import Result
from besra.errors import Error, require
from besra.media.sources import Source
from besra.results.names import build_frame_name, build_frames_directory_name
from besra.results.text_formats import TEXT_FORMATS, ResultId, TableFormat, TextFormat
from besra.results.yolo_labels import format_yolo_labels
from besra.support.files import LoadedFile, convert_write_errors, write_atomically
from besra.support.outputs import build_file_name, check_replaceable

_PARSE_ERRORS = ValueError, LookupError, TypeError, RecursionError
_MAX_LINE_BYTES = 2**27


class StreamWriter:
    """Writes to standard output or a pipe, which cannot be read back or truncated."""

    def __init__(self, format: TextFormat, path: Path | None, names: Mapping[Source, str]) -> None:
        self._format, self._path, self._names = format, path, names
        self._is_first, self._has_header = True, False
        self.start_frames: dict[Source, int] = {}
        with convert_write_errors(path):
            self._pipe = path.open("w", encoding="utf-8", newline="") if path else None

    def add(self, result: Result) -> None:
        text = self._format.serialize(result, self._names[result.media_source], self._is_first)
        self._print(text if self._has_header else self._format.get_header(result) + text)
        self._has_header = True
        self._is_first &= not text

    def close(self) -> None:
        self._print(("" if self._has_header else self._format.header) + self._format.footer)
        if self._pipe:
            self._pipe.close()

    def _print(self, text: str) -> None:
        with convert_write_errors(self._path):
            print(text, end="", file=self._pipe, flush=True)


class ResumableWriter:
    """Writes to a file. Each result overwrites the format's footer, and is followed by a new one."""

    def __init__(self, format: TextFormat, path: Path, names: Mapping[Source, str], resume: bool) -> None:
        self._format, self._path, self._names = format, path, names
        self._header, self._end_offset = format.header, 0
        self._removed_lines: list[tuple[ResultId, bytes]] = []
        """The last result of a file that may be complete. It is restored unless the job recomputes it."""
        self.start_frames: dict[Source, int] = {}
        """The frame number at which each source resumes."""
        with convert_write_errors(path):
            if resume and path.exists():
                self._recover(path.read_bytes())
            else:
                check_replaceable(path, _is_results_file, "a results file")
            self._file = path.open("r+b" if self._end_offset else "wb", buffering=0)
            self._file.truncate(self._end_offset)
        self._append("" if self._end_offset else self._header)

    def add(self, result: Result) -> None:
        is_first = self._end_offset == len(self._header)
        header = self._format.get_header(result)
        if header != self._header and is_first and not self._removed_lines:
            self._header, self._end_offset = header, 0
            self._append(header)
        elif header != self._header:
            result = _drop_keypoints(result, self._path)
            require(
                self._format.get_header(result) == self._header,
                f"{self._path}: the file has other columns than this model's results; specify another output",
            )
        self._append(self._format.serialize(result, self._names[result.media_source], is_first))
        if self._removed_lines and self._removed_lines[0][0].key == self._get_key(result.media_source):
            self._removed_lines = []

    def close(self) -> None:
        with self._file:
            if self._removed_lines:
                self._append(b"".join(line for _, line in self._removed_lines).decode())

    def _get_key(self, source: Source) -> str:
        return self._format.get_key(str(source), self._names[source])

    def _recover(self, content: bytes) -> None:
        keys = {source: self._get_key(source) for source in self._names}
        rereadable = {key for source, key in keys.items() if not source.is_live and not source.is_missing}
        try:
            header, lines, is_closed = _parse_lines(self._format, content)
        except _PARSE_ERRORS:
            message = "the file has no results in this format, so there is nothing to resume"
            raise Error(f"{self._path}: {message}") from None
        # Without a footer, truncation between two lines of one result is undetectable.
        may_be_truncated = self._format.has_line_per_box and not (is_closed and self._format.footer)
        if may_be_truncated and lines and (last := lines[-1][0]).key in rereadable:
            last_lines = list(takewhile(lambda line: line[0] == last, reversed(lines)))[::-1]
            del lines[-len(last_lines) :]
            self._removed_lines = last_lines if is_closed else []
        next_frames = {result_id.key: result_id.frame + 1 for result_id, _ in lines}
        self.start_frames = {source: next_frames[key] for source, key in keys.items() if key in next_frames}
        if lines or self._removed_lines:
            self._header, self._end_offset = header, len(header) + sum(len(line) for _, line in lines)

    def _append(self, text: str) -> None:
        data = text.encode()
        try:
            self._write_tail(data)
        except BaseException:  # Ctrl-C, or a full disk
            self._write_tail(b"")
            raise
        self._end_offset += len(data)

    def _write_tail(self, data: bytes) -> None:
        remaining = data + self._format.footer.encode()
        with convert_write_errors(self._path):
            self._file.seek(self._end_offset)
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
            self._file.truncate()


def _drop_keypoints(result: Result, output: Path) -> Result:
    """Match a resumed output that has only boxes. Earlier versions wrote no keypoints to CSV and YOLO."""
    if result.keypoints is not None:
        message = f"{output}: keypoints are omitted, as in its earlier results; for them, use another output"
        warnings.warn(message, stacklevel=1)
    return replace(result, keypoints=None, keypoint_confidence=None)


def _parse_lines(text_format: TextFormat, content: bytes) -> tuple[str, list[tuple[ResultId, bytes]], bool]:
    """Return the header and complete lines of a file that may be truncated, and whether it ends properly."""
    signature, footer = text_format.signature.encode(), text_format.footer.encode()
    if not signature.startswith(content[: len(signature)]):
        raise ValueError("the file lacks the format's signature")
    header = text_format.parse_header(content)
    *lines, partial_line = content[len(header) :].split(b"\n")
    is_closed = not partial_line and content.endswith(footer)
    if lines and len(lines[-1]) < len(footer):  # the footer, or a remnant of it
        lines.pop()
    # Truncation leaves valid JSON only at the end of a record, so any other JSON is a foreign file.
    if not lines and partial_line.strip(footer) and _is_json(content):
        text_format.parse_id(partial_line.decode())
    return header, [(text_format.parse_id(line.decode()), line + b"\n") for line in lines], is_closed


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except ValueError:
        return False
    return True


def _is_results_file(path: Path) -> bool:
    """Return whether the first two lines, which may be truncated, match any text format."""
    with path.open("rb") as file:
        head = file.readline(_MAX_LINE_BYTES) + file.readline(_MAX_LINE_BYTES)
    if len(head) >= _MAX_LINE_BYTES:
        return False
    for text_format in TEXT_FORMATS.values():
        if text_format.signature:
            with suppress(*_PARSE_ERRORS):
                _parse_lines(text_format, head)
                return True
    return bool(TableFormat.HEADING.match(head))


class YoloLabelWriter:
    """Writes a YOLO label file for each image or frame."""

    def __init__(self, directory: Path, names: Mapping[Source, str], resume: bool) -> None:
        self._directory, self._names = directory, names
        self._has_box_rows = False
        self.start_frames: dict[Source, int] = {}
        for source, name in names.items():
            if files := self._find_files(source, name):  # they may be a user's annotations
                if not resume:
                    raise Error(f"{directory}: {source} has labels already; use another output, or --resume")
                self._read_last_labels(files)
                self.start_frames[source] = max(files) + 1

    def add(self, result: Result) -> None:
        if self._has_box_rows:
            result = _drop_keypoints(result, self._directory)
        if result.cropped_masks is not None and not result.cropped_masks.area.all():
            message = "a detection with an empty mask has no YOLO row; the other formats include it"
            warnings.warn(f"{result.source}: {message}", stacklevel=1)
        path = self._directory / build_frame_name(self._names[result.media_source], result, ".txt")
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, format_yolo_labels(result).encode())

    def close(self) -> None:
        """Do nothing, as each file is written atomically."""

    def _read_last_labels(self, files: Mapping[int, Path]) -> None:
        """Check that the last of `files` that is not empty holds results, and record their layout."""
        for frame in sorted(files, reverse=True):
            if lines := LoadedFile.read(files[frame]).text.splitlines():
                require(
                    all(map(is_result_row, lines)),
                    f"{files[frame]}: these labels are not results, so there is nothing to resume; "
                    "specify another output directory",
                )
                self._has_box_rows |= len(lines[0].split()) == BOX_COLUMN_COUNT + 1
                return

    def _find_files(self, source: Source, name: str) -> dict[int, Path]:
        """Return the existing label files of `source`, by frame number."""
        if source.kind == "image":
            path = self._directory / build_file_name(name, ".txt")
            return {0: path} if path.exists() else {}
        paths = (self._directory / build_frames_directory_name(name)).glob("*.txt")
        return {int(path.stem): path for path in paths if path.stem.isdecimal()}
