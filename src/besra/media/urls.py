"""Recognize URLs, and remove their secrets before they are displayed or stored."""

import hashlib
import os
import re
from functools import lru_cache

_SCHEME = re.compile(r"([a-z][a-z0-9+]+):/", re.IGNORECASE)
_HOST = re.compile(r"(?:[\w.-]*|\[[\w:.%]+\])(?::\d{1,5})?")
_EMBEDDED_URL = re.compile(r"\w\w:[/\\]{2}|:[^/\\].*@")

# A path segment is a possible password or stream key unless it consists of these words and short numbers.
_PUBLIC_WORDS = (
    "api|app|axis|cam|camera|cgi|bin|ch|channel|clip|feed|file|hls|index|live|main|master|media|mjpe?g|"
    "playlist|preview|profile|realmonitor|stream|streaming|sub|track|video|vod|h26[45]"
)
_PUBLIC_SEGMENT = re.compile(
    rf"(?:(?:{_PUBLIC_WORDS})s?[_-]?){{0,3}}\d{{0,3}}(?:\.(?:amp|cgi|flv|m3u8|mjpe?g|sdp|ts))?", re.IGNORECASE
)
# FLV, HLS and MPEG-TS are absent, since streaming servers name those files after the stream key.
_PUBLIC_FILE_NAME = re.compile(r"[\w%. ()+-]*\.(?:3gp|avi|m4v|mkv|mov|mp4|mpe?g|webm|wmv)", re.IGNORECASE)
_DIGEST_SEGMENT = re.compile(r"\.\.\.[0-9a-f]{8}")
_DIGEST_ITERATIONS = 20_000  # slows a dictionary attack on a redacted password


def get_scheme(text: str) -> str | None:
    """Return the scheme in lower case, or None if `text` is not a URL."""
    match = _SCHEME.match(text)
    return match[1].lower() if match else None


def redact_secrets(location: str) -> str:
    """Return a path unchanged, and a URL without its user, password, query and unknown path segments.

    Those segments become one digest, so that different streams have different names. This is idempotent.
    """
    if get_scheme(location.strip()):
        return _redact_url(location.strip())
    if ":" in location and _EMBEDDED_URL.search(location) and not os.path.lexists(location):
        # A malformed URL, such as one in quotes or without its scheme.
        match = _SCHEME.search(location)
        return _redact_url(location[match.start() :]) if match else _compute_digest(location)
    return location


def _redact_url(url: str) -> str:
    scheme, _, remainder = url.partition(":")
    scheme = scheme.lower()
    remainder, _, query = remainder.lstrip("/").partition("?")
    user_info, _, remainder = remainder.rpartition("@")
    if "@" in query:  # a password may contain "?", and a query may contain "@"
        return f"{scheme}://..."
    host, *segments = re.sub(r"=[^/]*", "=...", remainder).split("/")
    if scheme != "file" and ("/" in user_info or not _HOST.fullmatch(host)):  # the host's start is ambiguous
        return f"{scheme}://{_compute_digest('/'.join([host, *segments]))}"
    private = [index for index in range(len(segments)) if not _is_public(scheme, segments, index)]
    if private:
        span = slice(private[0], private[-1] + 1)
        segments[span] = [_compute_digest("/".join(segments[span]))]
    return "/".join([f"{scheme}://{host}", *segments])


def _is_public(scheme: str, segments: list[str], index: int) -> bool:
    segment = segments[index]
    if scheme == "file" or _DIGEST_SEGMENT.fullmatch(segment):
        return True
    if scheme.startswith("rtmp") and index > 0:  # the stream key follows the application's name
        return not segment
    is_file_name = index == len(segments) - 1 and _PUBLIC_FILE_NAME.fullmatch(segment)
    return bool(is_file_name or _PUBLIC_SEGMENT.fullmatch(segment))


@lru_cache(maxsize=4096)
def _compute_digest(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return "..." + hashlib.pbkdf2_hmac("sha256", data, b"besra", _DIGEST_ITERATIONS, dklen=4).hex()
