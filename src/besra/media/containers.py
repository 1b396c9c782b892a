"""Open a video file, a URL or a camera with FFmpeg."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from besra.errors import Error, error_context, import_optional, require
from besra.media import jpeg
from besra.media.container_headers import DeclaredLayout, parse_layout
from besra.media.signatures import HEADER_BYTES, IMAGE_SUFFIXES
from besra.media.sources import SOCKET_SCHEMES, Source
from besra.media.urls import get_scheme
from besra.support.files import read_prefix

av = import_optional("av", "video")

_TIMEOUT_SECONDS = 10
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_DEFAULT_RATE = Fraction(25)
_INDIRECT_FORMATS = {"concat", "dash", "hls", "image2", "imf", "lavfi", "sdp", "vobsub"}
"""These demuxers open other files or sockets that the content references."""
_TEXT_FORMATS = {"adf", "bin", "idf", "tty", "xbin"}
"""These render any text as a video."""


class VideoInput(NamedTuple):
    source: Source
    container: Any
    stream: Any
    rate: Fraction
    """Frames per second."""
    is_live: bool
    layout: DeclaredLayout

    @property
    def can_reopen(self) -> bool:
        return self.source.is_regular_file if self.source.is_file else not self.is_live

    @property
    def format_name(self) -> str:
        return self.container.format.name.partition(",")[0]

    @property
    def declared_seconds(self) -> float | None:
        """The duration of the longest stream, unless FFmpeg only estimated it."""
        is_declared = self.container.duration_estimation_method == "stream" or self.format_name == "hls"
        return self.container.duration / av.time_base if is_declared and self.container.duration else None


@contextmanager
def open_video(source: Source) -> Iterator[VideoInput]:
    """Open the source's best video stream. Errors in the block are prefixed with the redacted source."""
    with error_context(f"camera {source}" if source.kind == "camera" else source):
        require(not source.error, source.error or "")
        try:
            header = read_prefix(Path(source.location), HEADER_BYTES) if source.is_regular_file else b""
            url, demuxer, options = _get_open_arguments(source, header)
            open_container = partial(av.open, format=demuxer, container_options=options)
            opener: AbstractContextManager[Any] = nullcontext(url)
            if header and source.location.lower().endswith(IMAGE_SUFFIXES):
                # FFmpeg prefers an image suffix to the content, but a file descriptor has no suffix.
                opener = os.fdopen(os.open(source.location, _READ_FLAGS), "rb")
            with opener as file, open_container(file, timeout=_TIMEOUT_SECONDS) as container:
                require(container.streams.video, "the source has no video stream")
                stream = container.streams.best("video")
                require(stream is not None and stream.cctx, "there is no decoder for the video codec")
                is_live = source.is_live and not _is_finite(source, container)
                # An elementary stream's average_rate is the demuxer's default.
                is_elementary = container.format.flags & av.format.Flags.no_timestamps.value
                rate = (not is_elementary and stream.average_rate) or stream.guessed_rate or _DEFAULT_RATE
                yield VideoInput(source, container, stream, Fraction(rate), is_live, parse_layout(header))
        except (av.FFmpegError, OSError) as error:
            raise Error(f"cannot read the source: {error.strerror}") from None
        except UnicodeError:
            raise Error("cannot read the source: its name or metadata is not valid UTF-8") from None


def _get_open_arguments(source: Source, header: bytes) -> tuple[str, str | None, dict[str, str]]:
    """Return the URL for FFmpeg, the demuxer if FFmpeg must not probe for it, and the options."""
    location = source.location
    if source.kind == "camera":
        require(sys.platform != "win32", "camera indices are not supported on Windows; pass a stream URL")
        if sys.platform == "darwin":
            return location, "avfoundation", {}
        return f"/dev/video{location}" if location.isdigit() else location, "v4l2", {}
    if scheme := get_scheme(location):
        options = {"format_whitelist": _list_allowed_formats(allow_hls=True)}
        if scheme.startswith("rtsp"):
            options["rtsp_transport"] = "tcp"  # over UDP, lost packets corrupt frames
        return location, None, options
    is_playlist = location.lower().endswith(".m3u8")
    require(
        is_playlist or not header.startswith((b"#EXTM3U", b"ffconcat", b"v=0")),
        "the file is a playlist, which references other files or hosts; pass those as sources instead",
    )
    options = {"format_whitelist": _list_allowed_formats(is_playlist), "protocol_whitelist": "file,crypto"}
    # Without the prefix, FFmpeg would parse the text before a colon as a protocol.
    return f"file:{location}", "jpeg_pipe" if header.startswith(jpeg.SIGNATURE) else None, options


@cache
def _list_allowed_formats(allow_hls: bool) -> str:
    names = av.formats_available - _INDIRECT_FORMATS - _TEXT_FORMATS
    return ",".join(sorted(names | {"hls"} if allow_hls else names))


def _is_finite(source: Source, container: Any) -> bool:
    if source.kind == "camera" or get_scheme(source.location) in SOCKET_SCHEMES:
        return False
    has_size = container.format.name not in ("hls", "rtsp") and (container.size or 0) > 0
    return has_size or (container.duration or 0) > 0
