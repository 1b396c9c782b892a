"""Parse the fields of container headers that FFmpeg does not expose."""

import struct
from typing import NamedTuple

from besra.media.signatures import ASF_SIGNATURE, MATROSKA_SIGNATURE

_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_ASF_FILE_PROPERTIES_ID = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_ASF_DATA_HEADER_BYTES = 50
_ASF_PAGE_PREFIX = b"\x82\0\0"  # error correction data
_FLV_FILE_SIZE_KEY = b"\0\x08filesize\0"  # in onMetaData, before a double
_TS_PAGE_BYTES = 188


class DeclaredLayout(NamedTuple):
    size: int = 0
    """The file's size in bytes, or 0 if it is not declared."""
    page_offsets: range = range(0)
    """The offsets of the fixed-size data packets of ASF or MPEG-TS."""
    page_prefix: bytes = b""


def parse_layout(header: bytes) -> DeclaredLayout:
    """Parse the first bytes of a Matroska, ASF, AVI, FLV or MPEG-TS file."""
    header += bytes(128)  # so that a truncated field reads as zeros
    if header.startswith(MATROSKA_SIGNATURE) and (offset := header.find(_MATROSKA_SEGMENT_ID)) > 0:
        offset += len(_MATROSKA_SEGMENT_ID)
        length = 9 - header[offset].bit_length()  # of a variable-length integer, where all ones is "unknown"
        mask = (1 << 7 * length) - 1
        size = int.from_bytes(header[offset : offset + length]) & mask
        return DeclaredLayout(0 if size == mask else offset + length + size)
    if header.startswith(ASF_SIGNATURE) and (offset := header.find(_ASF_FILE_PROPERTIES_ID)) > 0:
        size, page_count, flags, page_size = struct.unpack_from("<Q8xQ24xII", header, offset + 40)
        start = struct.unpack_from("<Q", header, 16)[0] + _ASF_DATA_HEADER_BYTES
        is_broadcast, stop = flags & 1, start + page_count * page_size
        if not is_broadcast and page_size and stop <= size < 2**62:
            return DeclaredLayout(size, range(start, stop, page_size), _ASF_PAGE_PREFIX)
    if header.startswith(b"RIFF"):
        (size,) = struct.unpack_from("<I", header, 4)
        return DeclaredLayout(0 if size == 0xFFFFFFFF else size)
    if header.startswith(b"FLV") and (offset := header.find(_FLV_FILE_SIZE_KEY)) > 0:
        (size,) = struct.unpack_from(">d", header, offset + len(_FLV_FILE_SIZE_KEY))
        return DeclaredLayout(int(size) if 0 < size < 2**62 else 0)
    if header[::_TS_PAGE_BYTES].startswith(b"GGGG"):
        return DeclaredLayout(0, range(0, 2**62, _TS_PAGE_BYTES), b"G")
    return DeclaredLayout()
