"""Distinguish a finite video at a URL from a live stream, before reading it."""

from contextlib import suppress

from besra.errors import Error
from besra.media.sources import SOCKET_SCHEMES, Source
from besra.media.urls import get_scheme


def probe_streams(sources: list[Source]) -> list[Source]:
    """Connect to each URL that may be live, and mark it as a video if it is finite.

    Reading a source decides this too. A job that must know earlier, as for resuming, calls this.
    """
    return [source._replace(kind="video") if _is_finite_url(source) else source for source in sources]


def _is_finite_url(source: Source) -> bool:
    if source.kind != "stream" or get_scheme(source.location) in SOCKET_SCHEMES:
        return False
    with suppress(Error):  # the error is reported when the source is read
        from besra.media.containers import open_video

        with open_video(source) as video:
            return not video.is_live
    return False
