"""Parse JPEG markers, to detect damage that libjpeg tolerates and Pillow therefore does not report."""

import io
import math
import struct
from itertools import pairwise
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

SIGNATURE = b"\xff\xd8\xff"
END_MARKER = b"\xff\xd9"

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_MARKERS = (0xC2, 0xC6, 0xCA, 0xCE)
_FIRST_RESTART, _LAST_RESTART, _END_OF_IMAGE, _START_OF_SCAN, _RESTART_INTERVAL = 0xD0, 0xD7, 0xD9, 0xDA, 0xDD
_HUFFMAN_TABLE, _APP1, _APP2 = 0xC4, 0xE1, 0xE2
_MAX_FRAME_SPACING = 65536  # bytes of padding or multipart headers between two frames of Motion JPEG


class JpegHeader(NamedTuple):
    width: int
    height: int
    component_count: int
    has_several_scans: bool
    restart_marker_count: int
    """The expected count, for a file with one scan."""
    may_embed_images: bool
    """Whether MPF or XMP metadata may explain appended JPEGs, such as a preview or a depth map."""
    scan_offset: int
    """The offset of the first scan's marker."""


def read_header(file: BinaryIO, offset: int = 0) -> JpegHeader | None:
    """Parse the segments of the JPEG at `offset`, up to its first scan. Return None if they are malformed."""
    frame, is_progressive, restart_interval, may_embed_images = b"", False, 0, False
    offset += 2
    try:
        while True:
            file.seek(offset)
            segment = file.read(32)
            prefix, marker, length = struct.unpack_from(">BBH", segment)
            if prefix != 0xFF or marker in (0, 0xFF):  # padding, which libjpeg skips
                offset += max(1, segment.find(b"\xff", 1) % (len(segment) + 1))
                continue
            if marker == _START_OF_SCAN:
                break
            if marker in _FRAME_MARKERS:
                frame, is_progressive = segment, marker in _PROGRESSIVE_MARKERS
            elif marker == _RESTART_INTERVAL:
                (restart_interval,) = struct.unpack_from(">H", segment, 4)
            elif marker in (_APP1, _APP2):
                may_embed_images |= segment.startswith((b"MPF\0", b"http://ns.adobe.com/x"), 4)
            offset += 2 + length
        height, width, component_count = struct.unpack_from(">HHB", frame, 5)
        has_several_scans = is_progressive or segment[4] < component_count
        restart_marker_count = 0
        if restart_interval:
            sampling = frame[11 : 10 + 3 * component_count : 3] if component_count > 1 else b"\x11"
            mcu_width, mcu_height = 8 * max(x >> 4 for x in sampling), 8 * max(x & 15 for x in sampling)
            mcu_count = math.ceil(width / mcu_width) * math.ceil(height / mcu_height)
            restart_marker_count = (mcu_count - 1) // restart_interval
    except (struct.error, IndexError, ValueError, ZeroDivisionError):
        return None
    return JpegHeader(
        width, height, component_count, has_several_scans, restart_marker_count, may_embed_images, offset
    )


def has_second_frame(content: bytes, header: JpegHeader, search_offset: int = 0) -> bool:
    """Return whether another JPEG of the same size follows the first, as in Motion JPEG.

    The caller guarantees that the first one's end marker is at or after `search_offset`.
    """
    if header.may_embed_images:
        return False
    end = content.find(END_MARKER, max(header.scan_offset, search_offset))
    start = content.find(SIGNATURE, end, end + _MAX_FRAME_SPACING) if end >= 0 else -1
    second = read_header(io.BytesIO(content), start) if start >= 0 else None
    return second is not None and (second.width, second.height) == (header.width, header.height)


def lacks_restart_markers(content: bytes, header: JpegHeader) -> bool:
    """Return whether a single-scan file lacks entire restart intervals, which libjpeg fills with gray."""
    if header.has_several_scans or not header.restart_marker_count:
        return False
    _, markers = _find_markers(content, header)
    restart_marker_count = np.count_nonzero((markers >= _FIRST_RESTART) & (markers <= _LAST_RESTART))
    return bool(restart_marker_count < header.restart_marker_count)


def check_scans(content: bytes, header: JpegHeader) -> Literal["complete", "unfinished", "inconsistent"]:
    """Compare the coefficient bits that the scans encode with those that a complete file requires."""
    if not header.has_several_scans:
        return "complete"
    offsets, markers = _find_markers(content, header)
    started_count = finished_count = outstanding_bit_count = 0
    for offset in offsets[markers == _START_OF_SCAN].tolist():
        component_count = int.from_bytes(content[offset + 4 : offset + 5])
        start = offset + 5 + 2 * component_count
        parameters = content[start : start + 3]  # first and last coefficient, and bit positions
        first, last, bit_positions = parameters.ljust(3, b"\0")
        count = component_count * (last - first + 1)
        is_refinement, low_bit = divmod(bit_positions, 16)
        started_count += 0 if is_refinement else count
        finished_count += 0 if low_bit else count
        outstanding_bit_count += -count if is_refinement else count * low_bit
    if outstanding_bit_count < started_count - finished_count:  # a scan refines bits that none encoded
        return "inconsistent"
    if finished_count < 64 * header.component_count:
        return "unfinished"
    return "inconsistent" if outstanding_bit_count else "complete"


def pad_scans(content: bytes, header: JpegHeader) -> bytes:
    """Insert arbitrary bytes after each scan. They change the pixels only if a scan is too short."""
    offsets, markers = _find_markers(content, header)
    bounds = offsets[np.isin(markers, (_HUFFMAN_TABLE, _START_OF_SCAN))].tolist()[1:]
    end = content.find(END_MARKER, header.scan_offset)
    parts = [content[start:stop] for start, stop in pairwise([0, *bounds, end if end >= 0 else None])]
    # A trailing 0xFF would form a marker with the padding.
    return bytes(range(1, 255)).join([*(part.rstrip(b"\xff") for part in parts), END_MARKER])


def _find_markers(content: bytes, header: JpegHeader) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of each 0xFF from the first scan to the end marker, and the byte after it."""
    data = np.frombuffer(content, np.uint8)
    offsets = np.flatnonzero(data[header.scan_offset : -1] == 0xFF) + header.scan_offset
    markers = data[offsets + 1]
    count = next(iter(np.flatnonzero(markers == _END_OF_IMAGE)), None)
    return offsets[:count], markers[:count]
