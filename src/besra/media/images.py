"""Decode image files with Pillow, and apply their EXIF orientation."""

import io
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from os import PathLike, fsdecode
from os.path import lexists
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from besra.errors import Error, error_context, import_optional, require
from besra.graph import Array
from besra.media import jpeg
from besra.media.signatures import HEIF_SIGNATURE
from besra.media.urls import redact_secrets
from besra.support.files import LoadedFile

_STRIP_WIDTH = 64  # columns, which stay in cache during a transposing copy
_ORIENTATION_TRANSFORMS: dict[int, Callable[[Array], Array]] = {
    2: np.fliplr,
    3: np.flip,
    4: np.flipud,
    5: np.transpose,
    6: lambda x: np.fliplr(x.T),
    7: lambda x: np.flip(x.T),
    8: lambda x: np.flipud(x.T),
}
"""By EXIF orientation. Pillow's `exif_transpose` is slower, and fails if another tag is malformed."""
_PAGED_FORMATS = ("AVIF", "GIF", "HEIF", "PNG", "TIFF", "WEBP")
"""In other formats, such as MPO and PSD, further frames are previews or layers."""
_SUBFILE_TYPE_TAG, _PREVIEW_OR_MASK = 254, 0b101  # TIFF's NewSubfileType, and two of its bits
_GRAY_LEVELS = {127, 128}  # what libjpeg outputs for missing data; CMYK is inverted


def read_image(source: Any) -> Array:
    """Decode a path, encoded bytes or a PIL image to oriented uint8 [height, width, RGB or gray]."""
    if isinstance(source, str | PathLike):
        location = fsdecode(source)
        is_url = redact_secrets(location) != location and not lexists(location)
        require(not is_url, "expected an image file, not a URL; pass a URL to detector.stream(source)")
        file = LoadedFile.read(source)
        with error_context(file):
            return _decode_file(bytes(file.content), str(file))
    hint = "; cv2.imread returns None if it cannot read a file" if source is None else ""
    require(
        isinstance(source, bytes | bytearray | memoryview | Image.Image),
        f"an image must be a path, bytes, a PIL image or a NumPy array, not {type(source).__name__}{hint}",
    )
    if isinstance(source, Image.Image):
        return _decode_pil_image(source)
    return _decode_file(bytes(source), "the image")


def read_pages(path: str, stride: int, start: int) -> Generator[tuple[int, Array | Error], None, None]:
    """Yield the number of each selected page or animation frame, with its pixels or its error."""
    with error_context(path), _convert_errors(), Path(path).open("rb") as file:
        image, page_count = open_image(file), 0
        try:
            for number, _ in enumerate(_seek_pages(image)):
                page_count += 1
                if number % stride == 0 and number >= start:
                    try:
                        yield number, _decode_pixels(image)
                    except Error as error:
                        yield number, Error(f"{path}: frame {number}: {error}")
        except Error as error:
            raise Error(f"frames from {page_count} on are lost: {error}") from None


def open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """Read the header of an image file."""
    file.seek(0)
    is_heif = HEIF_SIGNATURE.match(header := file.read(64)) and b"avif" not in header
    if is_heif:
        import_optional("pillow_heif", "heif").register_heif_opener()
    with _convert_errors():
        return Image.open(file)


def has_several_pages(image: Image.Image) -> bool:
    """Return whether a newly opened image has more than one page or frame, even a damaged one."""
    if image.format not in _PAGED_FORMATS:
        return False
    try:
        with _convert_errors():
            if not getattr(image, "is_animated", False):
                return False
        return len(list(islice(_seek_pages(image), 2))) == 2
    except Error:
        return True


def _seek_pages(image: Image.Image) -> Iterator[None]:
    """Seek to each page in order, skipping a TIFF's reduced-resolution copies and masks."""
    for index in count():
        with _convert_errors():
            try:
                image.seek(index)
            except EOFError:
                return
        if not _is_preview(image):
            yield


def _is_preview(image: Image.Image) -> bool:
    subfile_type = getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE_TAG)
    return isinstance(subfile_type, int) and bool(subfile_type & _PREVIEW_OR_MASK)


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except UnidentifiedImageError:
        raise Error("the data is not an image of a known format; use JPEG, PNG, WebP, TIFF or BMP") from None
    except (Image.DecompressionBombError, MemoryError) as error:
        raise Error(f"the image is too large: {str(error) or 'there is not enough memory'}") from None
    except Exception as error:  # Pillow's decoders raise arbitrary exception types
        raise Error(f"the image is damaged ({error}); fetch or save it again") from None


def _decode_file(content: bytes, name: str) -> Array:
    """Decode the first page, and warn if there are others."""
    if content.startswith(jpeg.SIGNATURE):
        pixels, has_more_frames = _decode_jpeg(content)
    else:
        image = open_image(io.BytesIO(content))
        with _convert_errors():
            has_more_frames = image.format in _PAGED_FORMATS and getattr(image, "is_animated", False)
        is_decodable = not _is_preview(image) or any(True for _ in _seek_pages(image))
        require(is_decodable, "only a preview can be decoded, as in a camera raw file; convert it to JPEG")
        pixels = _decode_pixels(image)
        has_more_frames = has_more_frames and has_several_pages(open_image(io.BytesIO(content)))
    if has_more_frames:
        warnings.warn(
            f"{name} has several frames, and only the first was read; pass the file to detector.stream, "
            "with the suffix .mjpeg if it is Motion JPEG",
            stacklevel=2,
        )
    return pixels


def _decode_jpeg(content: bytes) -> tuple[Array, bool]:
    """Return the pixels, and whether another frame follows."""
    # Some cameras omit the end marker. Whether any data is missing is checked after decoding.
    file = io.BytesIO(content if content.endswith(jpeg.END_MARKER) else content + jpeg.END_MARKER)
    with _convert_errors():
        image = Image.open(file)
    pixels = _decode_pixels(image, in_place=image.mode in ("L", "RGB"))
    last_block_offset = file.tell() - ImageFile.MAXBLOCK - len(jpeg.END_MARKER)
    header = _check_jpeg_is_complete(content, image)
    return pixels, header is not None and jpeg.has_second_frame(content, header, last_block_offset)


def _check_jpeg_is_complete(content: bytes, image: Image.Image) -> jpeg.JpegHeader | None:
    """Raise `Error` if libjpeg padded part of `image`, which is the decoded `content`."""
    if not (header := jpeg.read_header(io.BytesIO(content))):
        return None
    scans = jpeg.check_scans(content, header)
    is_complete = scans != "inconsistent" and not jpeg.lacks_restart_markers(content, header)
    last_pixel = image.im.getpixel((image.width - 1, image.height - 1))
    ends_in_gray = _GRAY_LEVELS.issuperset(last_pixel[:3] if isinstance(last_pixel, tuple) else [last_pixel])
    is_suspect = ends_in_gray or scans == "unfinished"
    if is_complete and (is_suspect or (header.has_several_scans and not content.endswith(jpeg.END_MARKER))):
        with _convert_errors():
            padded = Image.open(io.BytesIO(jpeg.pad_scans(content, header)))
            is_complete = padded.tobytes() == image.tobytes()
    require(is_complete, "the image is damaged (part of its JPEG data is missing); fetch or save it again")
    return header


def _decode_pil_image(image: Image.Image) -> Array:
    """Decode the caller's image, at its current frame."""
    content = None
    # Pillow closes the file when it has decoded it.
    if image.format == "JPEG" and getattr(image, "fp", None) and not getattr(image, "decoderconfig", ()):
        with _convert_errors():
            image.fp.seek(0)  # type: ignore[attr-defined]
            content = image.fp.read()  # type: ignore[attr-defined]
        if not content.endswith(jpeg.END_MARKER):
            return _decode_jpeg(content)[0]
    pixels = _decode_pixels(image)
    if content:
        _check_jpeg_is_complete(content, image)
    return pixels


def _decode_pixels(image: Image.Image, in_place: bool = False) -> Array:
    """Return the oriented pixels. Decoding a JPEG `in_place` avoids a copy, and most page faults."""
    memory = None
    with _convert_errors():
        if in_place:
            pixels, memory = _allocate_pixels(image)
            image.im = memory
        image.load()
        transform = _ORIENTATION_TRANSFORMS.get(_get_pending_orientation(image))
    require(image.width and image.height, "the image has no pixels")
    if image.im is not memory:  # Pillow allocated its own buffer
        image = _convert_to_8_bit(image)
        pixels, memory = _allocate_pixels(image)
        memory.paste(image.im, (0, 0, *image.size))
    pixels = _copy_in_strips(transform(pixels)) if transform else pixels
    return pixels[..., None].view(np.uint8)[..., :3]


def _get_pending_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the caller may have applied it.

    Pillow copies the tag to every derived image, rotated or not. There, EXIF's thumbnail and dimensions
    show whether the pixels still have their stored orientation.
    """
    exif = image.getexif()
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    if isinstance(image, ImageFile.ImageFile) or orientation not in _ORIENTATION_TRANSFORMS:
        return orientation
    is_pending = _compare_aspect_ratio(image, exif) if orientation >= 5 else None
    if is_pending is None:
        is_pending = _compare_thumbnail(image, exif, _ORIENTATION_TRANSFORMS[orientation])
    if is_pending is None:
        warnings.warn(
            f"the PIL image was derived from one with EXIF orientation {orientation}, and nothing shows "
            "whether that was applied, so it is not rotated; pass the file, or call "
            "ImageOps.exif_transpose before other operations",
            stacklevel=2,
        )
    return orientation if is_pending else 1


def _compare_aspect_ratio(image: Image.Image, exif: Image.Exif) -> bool | None:
    """Return True if `image` has the stored aspect ratio, False if it has the inverse, and otherwise None."""
    tags = exif.get_ifd(ExifTags.IFD.Exif)
    width, height = tags.get(ExifTags.Base.ExifImageWidth), tags.get(ExifTags.Base.ExifImageHeight)
    if not (isinstance(width, int) and isinstance(height, int)) or width == height:
        return None
    for is_stored, (x, y) in ((True, image.size), (False, image.size[::-1])):
        if abs(x * height - y * width) <= max(width, height):
            return is_stored
    return None


def _compare_thumbnail(image: Image.Image, exif: Image.Exif, rotate: Callable[[Array], Array]) -> bool | None:
    """Return True if `image` matches EXIF's thumbnail, False if it matches the rotated one, or else None."""
    with suppress(Error), _convert_errors():  # the thumbnail may be absent or damaged
        tags = exif.get_ifd(ExifTags.IFD.IFD1)
        content = image.info["exif"].removeprefix(b"Exif\0\0")[tags[ExifTags.Base.JpegIFOffset] :]
        actual, stored = (
            np.asarray(x.resize((16, 16), Image.Resampling.BOX).convert("L"), np.float32)
            for x in (image, Image.open(io.BytesIO(content), formats=["JPEG"]))
        )
        stored_error, rotated_error = (np.abs(actual - x).mean() for x in (stored, rotate(stored)))
        if 2 * min(stored_error, rotated_error) < max(stored_error, rotated_error):
            return bool(stored_error < rotated_error)
    return None


def _allocate_pixels(template: Image.Image) -> tuple[Array, Any]:
    """Return a [height, width] array, and its memory as a Pillow `im`, where a color pixel has 4 bytes."""
    mode, dtype = ("L", np.uint8) if template.mode == "L" else ("RGBX", np.uint32)
    pixels = np.zeros(template.size[::-1], dtype)  # zeros, as Pillow may be set to accept truncated files
    return pixels, Image.frombuffer(mode, template.size, pixels, "raw", mode, 0, 1).im


def _copy_in_strips(view: Array) -> Array:
    copy = np.empty(view.shape, view.dtype)
    for left in range(0, view.shape[1], _STRIP_WIDTH):
        copy[:, left : left + _STRIP_WIDTH] = view[:, left : left + _STRIP_WIDTH]
    return copy


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    # Pillow opens a 16-bit PGM in its 32-bit mode.
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise Error("the pixels have 32 bits and no known range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip these
        return image.convert("I").point(lambda level: level / 256).convert("L")
    try:
        if image.mode == "P":
            image = image.convert("RGBA")
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    except (ValueError, TypeError) as error:
        raise Error(f"cannot convert mode {image.mode} to RGB ({error}); save the image in RGB") from None
