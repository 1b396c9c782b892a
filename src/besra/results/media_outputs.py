"""Write annotated copies and crops, to directories that may also contain a user's images."""

import io
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from besra.detect.streaming import Result
from besra.errors import Error, require
from besra.media.signatures import MEDIA_SIGNATURE
from besra.media.sources import Source, walk_visible_files
from besra.results.names import assign_media_names, build_frame_name
from besra.support.files import convert_write_errors, write_atomically
from besra.support.locking import lock_output
from besra.support.outputs import build_file_name, check_replaceable, get_file_id

if TYPE_CHECKING:
    from PIL.Image import Image

    from besra.media.video_writer import VideoWriter

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".webp": "WEBP"}
_MARKER = ".besra"
_MARKER_CONTENT = b"besra created this directory, and does not read it as a source.\n"
_METADATA_BYTES = 4096  # at each end of a file; WebP stores its metadata last
_MAX_LABEL_LENGTH = 100


def has_marker(directory: Path) -> bool:
    """Return whether `directory` has the marker, as it was empty when a job first wrote to it."""
    return os.path.lexists(directory / _MARKER)


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_METADATA_BYTES)
        file.seek(max(0, path.stat().st_size - _METADATA_BYTES))
        return MEDIA_SIGNATURE.encode() in head + file.read()


class _ImageDirectory:
    def __init__(self, path: Path, input_ids: set[object]) -> None:
        self._path, self._input_ids = path, input_ids
        with convert_write_errors(path):
            require(not path.is_file(), f"{path}: the output is a file; specify a directory for the images")
            # Earlier versions wrote an empty marker, and no signature into their files.
            self._is_legacy = has_marker(path) and not (path / _MARKER).stat().st_size
        self._needs_marker = not any(walk_visible_files(path))

    def _check_not_input(self, path: Path) -> None:
        if get_file_id(path) in self._input_ids:
            raise Error(f"{path}: the output is an input of this job; specify another directory")

    def _check_replaceable(self, path: Path) -> None:
        self._check_not_input(path)
        if not self._is_legacy:
            check_replaceable(path, _has_signature, "an image or video")

    def _create_parents(self, path: Path) -> None:
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        if self._needs_marker:
            write_atomically(self._path / _MARKER, _MARKER_CONTENT)
            self._needs_marker = False

    def _save_image(self, path: Path, image: "Image") -> None:
        from PIL import ExifTags, Image

        self._check_replaceable(path)
        self._create_parents(path)
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = MEDIA_SIGNATURE
        file = io.BytesIO()
        image.save(file, _FORMATS[path.suffix.lower()], quality=92, exif=exif)
        write_atomically(path, file.getvalue())


class CropWriter(_ImageDirectory):
    def add(self, result: Result, name: str) -> None:
        directories = _assign_class_directories(tuple(result.labels))
        for index, (label, crop) in enumerate(zip(result.label, result.crops(), strict=True)):
            file_name = build_frame_name(name, result, f".{index}.jpg")
            self._save_image(self._path / directories.get(label, label) / file_name, crop)


@lru_cache(1)
def _assign_class_directories(labels: Sequence[str]) -> dict[str, str]:
    """Map each label to a directory name. Labels that sanitize to the same name get their class id too."""
    names = {label: re.sub(r"[^\w -]", "_", label).strip()[:_MAX_LABEL_LENGTH] or "_" for label in labels}
    name_counts = Counter(name.casefold() for name in names.values())
    return {
        label: build_file_name(name, f".{labels.index(label)}" if name_counts[name.casefold()] > 1 else "")
        for label, name in names.items()
    }


class AnnotatedWriter(_ImageDirectory):
    def __init__(
        self, path: Path, input_ids: set[object], resume: bool, sources: list[Source], stride: int
    ) -> None:
        super().__init__(path, input_ids)
        self._stride = stride
        self._video: tuple[Path, VideoWriter] | None = None
        self._video_cleanup = ExitStack()
        self._paths: dict[Source, Path] = {}
        for source, name in assign_media_names(sources).items():
            suffix = _select_suffix(source)
            if resume and source.is_live:  # the earlier video cannot be regenerated, so preserve it
                suffixes = (f".{number}{suffix}" if number > 1 else suffix for number in count(1))
                suffix = next(x for x in suffixes if not (path / build_file_name(name, x)).exists())
            self._paths[source] = file = path / build_file_name(name, suffix)
            # A resumed job does not write the files of finished sources, so their origin is irrelevant.
            (self._check_not_input if resume else self._check_replaceable)(file)

    def add(self, result: Result) -> None:
        path = self._paths[result.media_source]
        if result.media_source.kind == "pages":  # they may differ in size, so each is an image
            path = path.parent / build_frame_name(path.stem, result, path.suffix)
        if result.frame_rate is None:
            self._save_image(path, result.plot())
            return
        if not self._video or self._video[0] != path:
            from besra.media.video_writer import VideoWriter

            self.close()
            self._create_parents(path)
            self._video_cleanup.enter_context(lock_output(path))
            self._check_replaceable(path)
            writer = VideoWriter(path, result.frame_rate)
            self._video = path, self._video_cleanup.enter_context(closing(writer))
        self._video[1].add_frame(result.plot(), result.frame // self._stride)

    def close(self) -> None:
        self._video = None
        self._video_cleanup.close()


def _select_suffix(source: Source) -> str:
    if source.kind not in ("image", "pages"):
        return ".mp4"
    return suffix if (suffix := source.relative_path.suffix).lower() in _FORMATS else ".png"
