"""Expand a user's `source` argument into a classified list of images, videos and live streams."""

import os
import stat
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from besra.errors import Error, require
from besra.media import jpeg, signatures
from besra.media.directories import has_wildcard, match_files, walk_files
from besra.media.signatures import FileKind, get_kind_by_suffix
from besra.media.urls import get_scheme, redact_secrets

SOCKET_SCHEMES = ("rtp", "udp", "tcp", "srt")
"""These protocols cannot signal that a stream is finite."""
_STREAMING_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", *SOCKET_SCHEMES)
_SMALL_FILE_BYTES = 65536


class Source(NamedTuple):
    location: str
    """A path, a URL or a camera index."""
    kind: Literal["image", "pages", "video", "stream", "camera"]
    """An image file with several pages or frames is "pages". A URL that may be live is a "stream"."""
    relative_path: Path
    """Output names derive from it. For a file under a directory or glob, it is relative to that."""
    error: str | None = None
    """Why the source must not be opened. It is reported when the stream reaches the source."""

    @property
    def is_live(self) -> bool:
        return self.kind in ("stream", "camera")

    @property
    def is_file(self) -> bool:
        return self.kind != "camera" and not get_scheme(self.location)

    @property
    def is_regular_file(self) -> bool:
        return self.is_file and not _is_special(_get_mode(self.location) or 0)

    @property
    def is_missing(self) -> bool:
        return self.is_file and not os.path.exists(self.location)  # noqa: PTH110 (pathlib raises on a long name)

    def __str__(self) -> str:
        """Return the location without passwords or tokens, for results and messages."""
        return redact_secrets(self.location)

    def __repr__(self) -> str:
        return f"Source({str(self)!r}, {self.kind!r})"


def expand_sources(source: Any, excluded_directories: Iterable[Path] = ()) -> list[Source]:
    """Expand one or more files, directories, globs, URLs and camera indices.

    Under a directory or a glob, hidden files, non-media files and `excluded_directories` are skipped.
    """
    is_single = isinstance(source, str | PathLike | Source) or hasattr(source, "shape")
    items = source if isinstance(source, Iterable) and not is_single else [source]
    excluded = [_resolve_path(path) for path in excluded_directories]
    return [x for item in items for x in _expand_item(item, excluded)]


def requires_streaming(location: str) -> bool:
    """Return whether `location` is a directory, a glob, a video or a URL, rather than one image file."""
    is_glob = has_wildcard(location) and not os.path.lexists(location)
    is_directory = os.path.isdir(location)  # noqa: PTH112 (pathlib raises on a long name)
    is_url = bool(get_scheme(location.strip()))
    return is_glob or is_directory or is_url or _classify_file(location).kind == "video"


def list_images(directory: Path) -> list[Path]:
    """Return the sorted image files under `directory`, recursively."""
    require(directory.is_dir(), f"{directory}: there is no such directory")
    return sorted(file for file in walk_visible_files(directory) if _detect_kind(file) in ("image", "pages"))


def walk_visible_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, except hidden ones, and pipes and devices, whose reads may block."""

    def raise_error(error: OSError) -> None:
        raise Error(f"{error.filename}: {_describe_directory_error(error)}")

    return (file for file in walk_files(directory, raise_error) if not _is_special(_get_mode(file)))


def _expand_item(item: Any, excluded: list[Path]) -> list[Source]:
    if isinstance(item, Source):
        return [item]
    if not isinstance(item, str | PathLike | int):
        raise Error(f"a source must be a path, a URL or a camera index, not {type(item).__name__}")
    text = str(item if isinstance(item, int) else os.fspath(item))
    require(text, "a source is empty; for the current directory, use '.'")  # as from an unset shell variable
    if scheme := get_scheme(url := text.strip()):
        has_video_suffix = url.split("?")[0].lower().endswith(signatures.CONTAINER_SUFFIXES)
        is_video = has_video_suffix and scheme not in _STREAMING_SCHEMES
        return [Source(url, "video" if is_video else "stream", Path("stream"))]
    path, mode = Path(text), _get_mode(text)
    if isinstance(item, int) or text.startswith("/dev/video") or (text.isdigit() and mode is None):
        return [Source(text, "camera", Path("camera"))]
    errors: list[OSError] = []
    files = None
    if mode is not None and stat.S_ISDIR(mode):
        root, files = path, sorted(walk_files(path, errors.append))
    elif mode is None and has_wildcard(text):
        root = next((parent for parent in path.parents if not has_wildcard(str(parent))), Path())
        files = sorted(match_files(path, errors.append))
    if not files and redact_secrets(text) != text:
        error = "there is no such file, and it is not a valid URL; start a URL with its scheme, as in rtsp://"
        return [Source(text, "video", Path("stream"), error)]
    if files is None:
        return [_classify_file(text)]
    # An exclusion does not apply if the source is that directory, or is inside it.
    if applicable := [x for x in excluded if not _resolve_path(path).is_relative_to(x)]:
        files = [file for file in files if not any(map(_resolve_path(file).is_relative_to, applicable))]
    sources = [source for file in files if (source := _classify_entry(file, root))]
    for directory, reason in {str(x.filename): _describe_directory_error(x) for x in errors}.items():
        sources.append(Source(directory, "image", Path(Path(directory).name or "directory"), reason))
    require(sources, f"{text}: no images or videos match this source")
    return sources


def _classify_file(location: str) -> Source:
    """Classify an explicitly specified file. A pipe can be read only once, so its suffix decides."""
    path, mode = Path(location), _get_mode(location)
    kind = get_kind_by_suffix(path) if mode is None or _is_special(mode) else _detect_kind(path)
    if not kind and path.suffix.lower() == ".m3u8":
        kind = "video"
    return Source(str(path), kind or "image", Path(path.name))


def _classify_entry(file: Path, root: Path) -> Source | None:
    """Classify a file under `root`. Return None if it is neither an image nor a video."""
    is_special = _is_special(_get_mode(file))
    if not (kind := get_kind_by_suffix(file) if is_special else _detect_kind(file)):
        return None
    relative_path = Path(*(part for part in file.parts[len(root.parts) :] if part != ".."))
    error = "the file is a pipe, socket or device; to read it, pass it as a source" if is_special else None
    return Source(str(file), kind, relative_path, error)


def _detect_kind(path: Path) -> FileKind | None:
    """Classify a regular file by its magic number, or by its suffix if that is unknown or unreadable."""
    try:
        with path.open("rb") as file:
            header = file.read(signatures.HEADER_BYTES)
            if header.startswith(jpeg.SIGNATURE):
                return "video" if _is_motion_jpeg(file, path.suffix.lower()) else "image"
            if signatures.SINGLE_IMAGE_SIGNATURE.match(header):
                return "image"
            if signatures.PAGED_IMAGE_SIGNATURE.match(header):
                return "pages" if _has_pages(file) else "image"
    except OSError:
        return get_kind_by_suffix(path)
    if signatures.VIDEO_SIGNATURE.match(header) and path.suffix.lower() not in signatures.AUDIO_SUFFIXES:
        return "video"
    return get_kind_by_suffix(path)


def _is_motion_jpeg(file: BinaryIO, suffix: str) -> bool:
    if suffix in (".mjpeg", ".mjpg"):
        return True
    if not (header := jpeg.read_header(file)):
        return suffix in signatures.VIDEO_SUFFIXES
    pixel_count = header.width * header.height
    # Avoid reading a typical image twice. If it has more frames after all, decoding reports that.
    if suffix in signatures.JPEG_SUFFIXES and _SMALL_FILE_BYTES < file.seek(0, os.SEEK_END) < pixel_count:
        return False
    file.seek(0)
    max_frame_bytes = header.scan_offset + 4 * (pixel_count + _SMALL_FILE_BYTES)
    return jpeg.has_second_frame(file.read(max_frame_bytes), header)


def _has_pages(file: BinaryIO) -> bool:
    from besra.media.images import has_several_pages, open_image

    try:
        return has_several_pages(open_image(file))
    except Error:  # it is reported when the file is decoded
        return False


def _resolve_path(path: Path) -> Path:
    """Like `Path.resolve`, but do not raise on a symbolic-link loop."""
    return Path(os.path.realpath(path))


def _get_mode(path: str | Path) -> int | None:
    try:
        return os.stat(path).st_mode  # noqa: PTH116
    except (OSError, ValueError):
        return None


def _is_special(mode: int | None) -> bool:
    return mode is not None and not stat.S_ISREG(mode)


def _describe_directory_error(error: OSError) -> str:
    return f"cannot list the directory: {error.strerror}; check its permissions"
