"""Run a detector on every source, and write the results."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from besra.detect import Detector
from besra.detect.streaming import Result
from besra.errors import Error, require
from besra.media.probing import probe_streams
from besra.media.signatures import get_kind_by_suffix
from besra.media.sources import Source, expand_sources
from besra.results.media_outputs import AnnotatedWriter, CropWriter, has_marker
from besra.results.names import assign_result_names
from besra.results.settings import SettingsFile
from besra.results.text_formats import TEXT_FORMATS
from besra.results.writers import ResumableWriter, StreamWriter, YoloLabelWriter
from besra.support.files import PathName, as_path, convert_write_errors
from besra.support.locking import lock_output
from besra.support.outputs import check_output, get_file_id
from besra.support.signals import unwind_on_termination
from besra.support.validation import as_list, require_error_handler, require_positive_int

Format: TypeAlias = Literal["table", "jsonl", "csv", "coco", "yolo"]
FORMATS: tuple[Format, ...] = get_args(Format)

_FORMAT_BY_SUFFIX: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".json": "coco"}
_UNSUPPORTED_SUFFIXES = (".parquet", ".xml", ".xls", ".xlsx", ".tsv", ".yaml", ".yml", ".npy", ".npz", ".pkl")


def save(
    detector: Detector,
    source: Any,
    output: PathName | None = None,
    format: Format | None = None,
    *,
    annotated: PathName | None = None,
    crops: PathName | None = None,
    stride: int = 1,
    resume: bool = False,
    on_error: Callable[[Error], None] | None = None,
    progress: Callable[[Iterable[Result], list[Source]], Iterable[Result]] = lambda results, _: results,
    inputs: PathName | Iterable[PathName] = (),
) -> None:
    """Run `detector` on `source`, as `Detector.stream` does, and write each result as it arrives.

    `output` is a file, or a directory for "yolo"; if None, the text is printed. `format` defaults to that of
    its suffix. `annotated` and `crops` are directories. With `resume`, results that `output` already has are
    not recomputed. Only besra's own outputs are replaced, and never a source or any of `inputs`.
    """
    require(hasattr(detector, "stream"), f"detector must be a Detector, not {type(detector).__name__}")
    output, annotated, crops = (as_path(x) if x else None for x in (output, annotated, crops))
    format = _select_format(format, output, resume)
    require_positive_int("stride", stride)
    require_error_handler(on_error)
    sources = _list_sources(source, [x for x in (annotated, crops) if x and has_marker(x)], format)
    sources = probe_streams(sources) if resume else sources
    inputs = [*map(as_path, as_list(inputs)), *(x.location for x in sources)]
    if output:
        _check_output(output, format, sources, inputs)
    if resume and format in ("jsonl", "csv"):
        _check_urls_differ(sources)
    names = assign_result_names(sources)
    input_ids = {get_file_id(Path(path)) for path in inputs}
    annotator = AnnotatedWriter(annotated, input_ids, resume, sources, stride) if annotated else None
    cropper = CropWriter(crops, input_ids) if crops else None

    with unwind_on_termination(), ExitStack() as cleanup:
        settings = None
        if output and not _is_stream(output):
            cleanup.enter_context(lock_output(output, is_directory=format == "yolo"))
            settings = SettingsFile(output, format == "yolo", detector, stride)
            if resume and _has_results(output, format):
                settings.check_unchanged()
        writer = cleanup.enter_context(closing(_open_writer(format, output, names, resume)))
        if settings:
            settings.write()
        if annotator:
            cleanup.callback(annotator.close)
        # An annotated video cannot be appended to, so it is regenerated from its first frame.
        starts = {x.location: n for x, n in writer.start_frames.items() if x.kind != "video" or not annotator}
        results = detector.stream(sources, stride=stride, start=starts, on_error=on_error)
        cleanup.callback(results.close)
        for result in progress(results, sources):
            if annotator:
                annotator.add(result)
            start = writer.start_frames.get(result.media_source, 0)
            if result.media_source.is_live:
                # Its frame numbers restart at 0, which would overwrite the files of earlier frames.
                result = replace(result, frame=start + result.frame)
            if result.frame >= start:
                if cropper:
                    cropper.add(result, names[result.media_source])
                writer.add(result)  # last, so that a record implies that the other outputs exist


def _select_format(requested: Format | None, output: Path | None, resume: bool) -> Format:
    suffix = output.suffix.lower() if output else ""
    require(
        requested or suffix not in _UNSUPPORTED_SUFFIXES,
        f"{output}: besra cannot write this format; use .jsonl, .csv or .json, or specify --format",
    )
    format = requested or _FORMAT_BY_SUFFIX.get(suffix, "table")
    require(format in FORMATS, f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    require(output or not resume, "resuming needs an output")
    require(output or format != "yolo", "the yolo format needs an output")
    require(not resume or format != "table", "a table cannot be resumed; choose another format")
    return format


def _open_writer(
    format: Format, output: Path | None, names: Mapping[Source, str], resume: bool
) -> YoloLabelWriter | ResumableWriter | StreamWriter:
    if output and format == "yolo":
        return YoloLabelWriter(output, names, resume)
    if output and not _is_stream(output):
        return ResumableWriter(TEXT_FORMATS[format], output, names, resume)
    return StreamWriter(TEXT_FORMATS[format], output, names)


def _has_results(output: Path, format: Format) -> bool:
    with convert_write_errors(output):
        if format == "yolo":
            return any(output.rglob("*.txt"))
        text_format = TEXT_FORMATS[format]
        return output.exists() and output.stat().st_size > len(text_format.header + text_format.footer)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _list_sources(source: Any, excluded_directories: list[Path], format: Format) -> list[Source]:
    """Expand `source`, and deduplicate videos, or all sources if `format` is keyed by name."""
    sources: dict[str, Source] = {}
    for index, item in enumerate(expand_sources(source, excluded_directories)):
        is_unique = item.kind in ("video", "pages") or format in ("coco", "yolo")
        sources.setdefault(os.path.realpath(item.location) if is_unique else str(index), item)
    return list(sources.values())


def _check_output(output: Path, format: Format, sources: list[Source], inputs: Sequence[PathName]) -> None:
    if format == "yolo":
        with convert_write_errors(output):
            require(not output.is_file(), f"{output}: the output is a file, but yolo needs a directory")
    else:
        check_output(output, inputs)
    if get_kind_by_suffix(output):  # a mistake such as `--output *.jpg` would overwrite the first image
        raise Error(f"{output}: --output writes text; for images, use --save-annotated DIRECTORY")
    if sources and all(x.is_missing for x in sources):  # a typo must not truncate the output
        raise Error(f"{sources[0]}: there is no such file; check the path")


def _check_urls_differ(sources: list[Source]) -> None:
    """Results contain redacted URLs, which may be equal for different videos."""
    for url, count in Counter(str(x) for x in set(sources) if x.kind == "video").items():
        require(count == 1, f"{count} videos are all recorded as {url}; resume each with its own output")
