"""Convert any supported image type to pixels that kernels can read in place."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from besra.devices.dlpack import import_array
from besra.errors import Error
from besra.graph import Array
from besra.graph.sampling import FETCH_BYTES, FrameLayout
from besra.support.files import PathName

if TYPE_CHECKING:
    from PIL.Image import Image

ImageLike: TypeAlias = "PathName | bytes | Image | Array"

MAX_IMAGE_DIMENSION = 2**24
"""Pixel coordinates are float32, which is exact up to this value."""


class Frame(NamedTuple):
    pixels: Array
    layout: FrameLayout

    def to_contiguous(self) -> "Frame":
        """Return a frame without row or pixel padding, for copying to a device."""
        return Frame(make_contiguous(self.pixels[:, : self.layout.size[0]]), self.layout.to_contiguous())

    def crop(self, box: Sequence[int]) -> "Frame":
        left, top, right, bottom = box
        return Frame(self.pixels[top:bottom, left:], self.layout._replace(size=(right - left, bottom - top)))

    def with_output_color(self, color: str) -> "Frame":
        """Return a view whose output channel order is `color`. This frame's must be BGR."""
        if color == "bgr":
            return self
        return Frame(self.pixels, self.layout._replace(channel_offsets=self.layout.channel_offsets[::-1]))

    def as_bgr(self) -> Array:
        """Return a BGR view. The frame's output channel order must be BGR."""
        return self.pixels[:, : self.layout.size[0], :: -1 if self.layout.channel_offsets[0] else 1]


def as_frame(source: ImageLike, color: str, output_color: str, device: str = "cpu") -> Frame:
    """`color` is an array's channel order. `output_color` is "bgr", "rgb" or "gray" (computed from RGB).

    An array of another library enters through DLPack. If it is on a GPU, that must be `device`.
    """
    if color not in ("bgr", "rgb"):
        raise Error(f"color must be 'bgr' or 'rgb', not {color!r}")
    if isinstance(source, np.ndarray):
        pixels = source
    elif hasattr(source, "__dlpack__"):
        pixels = import_array(source, device)
    else:
        from besra.media.images import read_image

        pixels, color = read_image(source), "rgb"
    if pixels.dtype != np.uint8:
        remedy = "scale it to 0..255 and use .astype(np.uint8)"
        raise Error(f"the image is {pixels.dtype}, but must be uint8; {remedy}")
    check_image_shape(pixels)
    if pixels.shape[2:] != (3,):
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels[..., :3]
    if pixels.shape[2] == 3 and pixels.strides[2] == -1:  # a view such as `image[..., ::-1]`
        pixels, color = pixels[..., ::-1], color[::-1]
    height, width, channels = pixels.shape
    row_stride, pixel_stride, channel_stride = pixels.strides
    is_packed = channels <= pixel_stride <= 4 and (channel_stride == 1 or channels == 1)
    if not is_packed or width < FETCH_BYTES:
        # A word that ends with a tiny frame's last pixel starts before its first, in the spare row.
        packed = np.empty((1 + height, max(width, FETCH_BYTES), channels), np.uint8, like=pixels)[1:]
        _copy_by_channel(pixels, packed[:, :width])
        pixels = packed
        row_stride, pixel_stride = pixels[0].nbytes, channels
    return Frame(
        pixels, _get_layout((width, height), (pixel_stride, row_stride), channels, color, output_color)
    )


@lru_cache
def _get_layout(
    size: tuple[int, int], strides: tuple[int, int], channel_count: int, color: str, output_color: str
) -> FrameLayout:
    offsets = (color.index(c) % channel_count for c in output_color.replace("gray", "rgb"))
    return FrameLayout(size, strides, tuple(offsets))


def make_contiguous(pixels: Array) -> Array:
    """Like `np.ascontiguousarray`, but faster where that would copy one pixel at a time."""
    if pixels.strides[1:] == (pixels.shape[2], 1):
        return pixels if pixels.flags.c_contiguous else pixels.copy()
    copy = np.empty(pixels.shape, np.uint8, like=pixels)
    _copy_by_channel(pixels, copy)
    return copy


def _copy_by_channel(source: Array, target: Array) -> None:
    """NumPy's inner loop would otherwise run over the few channels of one pixel."""
    for channel in range(source.shape[2]):
        target[..., channel] = source[..., channel]


def check_image_shape(array: Array) -> None:
    shape = list(array.shape)
    if not array.size or array.ndim not in (2, 3) or shape[2:] not in ([], [1], [3], [4]):
        raise Error(f"the image has shape {shape}; expected [height, width] with 1, 3 or 4 channels last")
    if max(shape) > MAX_IMAGE_DIMENSION:
        raise Error(f"the image's width and height may be at most {MAX_IMAGE_DIMENSION}, not {shape[1::-1]}")
