"""The suffixes and magic numbers of image and video files."""

import re
from pathlib import Path
from typing import Literal, TypeAlias

FileKind: TypeAlias = Literal["image", "pages", "video"]

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
IMAGE_SUFFIXES = (
    *JPEG_SUFFIXES, ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".gif",
    ".avif", ".heic", ".heif", ".jp2", ".jxl", ".mpo", ".pcx", ".sgi", ".tga",
)  # fmt: skip
CONTAINER_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".3gp", ".ts",
    ".m2ts",
)  # fmt: skip
"""At the end of a URL, these indicate a finite video."""
VIDEO_SUFFIXES = (
    *CONTAINER_SUFFIXES, ".asf", ".dav", ".dv", ".h264", ".264", ".h265", ".265", ".hevc", ".ivf", ".m2v",
    ".mjpeg", ".mjpg", ".mxf", ".nut", ".obu", ".ogv", ".vob", ".y4m",
)  # fmt: skip
AUDIO_SUFFIXES = (".m4a", ".m4b", ".m4r", ".mka", ".ra", ".weba", ".wma")
"""Audio in video containers, which only a demuxer could distinguish from video."""

HEADER_BYTES = 1024
MEDIA_SIGNATURE = "Annotated or cropped by besra"
"""In the metadata of each image and video that a job writes, so that a later job may replace the file."""
ASF_SIGNATURE = b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"


def _compile_alternatives(*patterns: bytes) -> re.Pattern[bytes]:
    return re.compile(b"|".join(patterns), re.DOTALL)


HEIF_SIGNATURE = _compile_alternatives(rb"....ftyp(?:hei[cxms]|hev[cxms]|mif[12]|msf1)")
SINGLE_IMAGE_SIGNATURE = _compile_alternatives(
    rb"RIFF....WEBPVP8[ L]",
    rb"....ftyp(?:avif|crx )",  # the second is Canon's raw format
    rb"BM....\0\0\0\0....[\x0c-\x7c]\0\0\0",
    rb"P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s",
    rb"\0\0\0\x0c(?:jP  |JXL )|\xff\x4f\xff\x51",  # JPEG 2000 and JPEG XL
    rb"8BPS\0|qoif|DDS \x7c|\x76\x2f\x31\x01",  # Photoshop, QOI, DirectDraw and OpenEXR
    rb"FUJIFILMCCD-RAW|IIRO|IIU\0",  # raw formats, which are reported as unsupported
)
PAGED_IMAGE_SIGNATURE = _compile_alternatives(
    rb"\x89PNG\r\n|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBPVP8X|....ftypavis", HEIF_SIGNATURE.pattern
)
VIDEO_SIGNATURE = _compile_alternatives(
    rb"\0...(?:ftyp|styp|moov|moof|wide|free|skip)|....mdat",  # MP4 and QuickTime
    re.escape(MATROSKA_SIGNATURE),
    re.escape(ASF_SIGNATURE),
    rb"RIFF....AVI |FLV\x01|DKIF|DHAV|IMKH|YUV4MPEG2 |nut/multimedia|\.RMF|OggS.{24}(?:\x80theora|fishead)",
    rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",  # MXF
    rb"(?=.*\xff)(?:.{4})?(?:G.{187}(?:.{4})?){4}G",  # MPEG-TS, in packets of 188 or 192 bytes
    rb"\0\0\x01[\xb0\xb3\xba]",  # MPEG program and elementary streams
    rb"\0?\0\0\x01(?:[\x27\x47\x67]|[\x06\x09].*\0\0\x01[\x27\x47\x67])",  # H.264, by its parameter set
    rb"\0?\0\0\x01(?:\x46\x01.*\0\0\x01)?\x40\x01",  # HEVC
    rb"\s*--[^\n]*\n.{0,200}?(?i:content-type: ?image/jpeg).*\xff\xd8\xff",  # a recording of multipart JPEG
)


def get_kind_by_suffix(path: Path) -> FileKind | None:
    suffix = path.suffix.lower()
    return "image" if suffix in IMAGE_SUFFIXES else "video" if suffix in VIDEO_SUFFIXES else None
