"""Resizes an image into normalized planes, like OpenCV's INTER_LINEAR.

The kernels run without a plan, so every size, mean and scale is a run-time argument.
"""

from functools import lru_cache

import numpy as np

from besra.devices import Cpu
from besra.errors import require
from besra.graph import Array
from besra.graph.graph import MAX_ELEMENTS
from besra.graph.sampling import FixedPointTaps, FrameLayout, ResizeAxis, SamplingTables, build_tables
from besra.jit import f32, u8
from besra.kernels.cpu import blobs
from besra.kernels.frame_sampling import FrameTables
from besra.media.frames import as_frame
from besra.ops.arrays import as_float32

_CACHE_SIZE = 64


def resize_image(
    image: Array, x_axis: ResizeAxis, y_axis: ResizeAxis, swap_rb: bool, normalization: Array, planes: Array
) -> None:
    """Write to the contiguous `planes`. `normalization` is float32 [(mean, scale), channel]."""
    channels, height, width = planes.shape
    cpu = Cpu(threads=1)
    lanes = cpu.target.lanes
    blob = blobs.BlobWriter(planes, normalization, height, width, channels)
    order = tuple(get_channel_order(channels, swap_rb))
    is_uint8 = image.dtype == np.uint8
    if (y_axis, x_axis) == tuple(ResizeAxis(scale=1, start=0, length=side) for side in image.shape[:2]):
        pixels = np.ascontiguousarray(image) if is_uint8 else as_float32(image, "image")
        cpu.run_once([blobs.split_channels(pixels, u8 if is_uint8 else f32, order, blob, lanes)])
    elif is_uint8 and channels == 4:  # a frame has at most three channels
        resize_image(image[..., :3], x_axis, y_axis, swap_rb, normalization[:, :3].copy(), planes[:3])
        resize_image(image[..., 3:], x_axis, y_axis, swap_rb, normalization[:, 3:].copy(), planes[3:])
    elif is_uint8:
        pixels, layout = as_frame(image, "bgr", "rgb" if swap_rb else "bgr")
        frame = FrameTables(pixels, *_build_sampling_tables(layout, x_axis, y_axis), height, width)
        cpu.run_once([blobs.resize_bytes(frame, blob, lanes)])
    else:
        require(image.size <= MAX_ELEMENTS, f"image has over {MAX_ELEMENTS} values; downscale it first")
        pixels = as_float32(image, "image")
        x_table = _build_resize_table(x_axis, image.shape[1], channels)
        y_table = _build_resize_table(y_axis, len(image), pixels[0].size)
        cpu.run_once([blobs.resize_floats(pixels, pixels.size, x_table, y_table, order, blob, lanes)])


def get_channel_order(channels: int, swap_rb: bool) -> list[int]:
    order = [2, 1, 0, 3] if swap_rb and channels > 1 else [0, 1, 2, 3]
    return order[:channels]


@lru_cache(_CACHE_SIZE)
def _build_sampling_tables(layout: FrameLayout, x_axis: ResizeAxis, y_axis: ResizeAxis) -> SamplingTables:
    columns = x_axis.compute_neighbors(layout.size[0] - 1)
    rows = y_axis.compute_neighbors(None)
    return build_tables(layout, FixedPointTaps.from_fraction(*columns), FixedPointTaps.from_fraction(*rows))


@lru_cache(_CACHE_SIZE)
def _build_resize_table(axis: ResizeAxis, size: int, stride: int) -> blobs.BlobResizeTable:
    first, weights = axis.compute_neighbors(size - 1)
    low, high = ((np.minimum(first + i, size - 1) * stride).astype(np.int32) for i in (0, 1))
    return blobs.BlobResizeTable(low, high, weights)
