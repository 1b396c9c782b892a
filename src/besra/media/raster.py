"""Pixel operations of drawing and cropping that run as kernels, since Pillow's take ten times as long."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from besra.devices import Cpu
from besra.graph import FLOAT, Array
from besra.kernels.cpu.drawing import tint_pixels, warp_quadrilateral
from besra.masks import CroppedMasks
from besra.media.frames import Frame, make_contiguous


def warp_upright(frame: Frame, corners: Array) -> Image.Image:
    """Return the region of the BGR `frame` with `corners`, which are clockwise from the result's top left."""
    top_left, top_right, _, bottom_left = corners.tolist()
    size = [max(1, round(math.dist(top_left, x))) for x in (top_right, bottom_left)]
    pixels, (frame_size, (pixel_stride, row_stride), offsets) = frame
    end = max(0, (len(pixels) - 1) * row_stride) + (pixels.shape[1] - 1) * pixel_stride + max(offsets) + 1
    layout = np.array([*frame_size, pixel_stride, row_stride, end, *offsets[::-1]], np.int64)
    cpu, points, result = (
        Cpu(threads=1),
        corners.astype(FLOAT, order="C"),
        np.empty(math.prod(size), np.int32),
    )
    cpu.run_once([warp_quadrilateral(pixels, layout, points, result, size[0], size[1], cpu.target.lanes)])
    return Image.frombytes("RGB", (size[0], size[1]), result.data.cast("B"), "raw", "RGBX")


def tint_masks(pixels: Array, masks: CroppedMasks, colors: Sequence[Sequence[int]], opacity: float) -> Array:
    """Return a BGR copy of the BGR or gray `pixels`, with each mask blended in with its RGB color."""
    height, width, _ = pixels.shape
    canvas = make_contiguous(np.broadcast_to(pixels, (height, width, 3)))
    canvas = canvas.copy() if np.may_share_memory(canvas, pixels) else canvas
    cpu, bgr_colors = Cpu(threads=1), np.array(colors, FLOAT)[:, ::-1].copy()
    clipped_bounds = masks.bounds.clip(0, (width, height) * 2)
    windows = (clipped_bounds - np.tile(masks.bounds[:, :2], 2)).tolist()
    for mask, (x1, y1, x2, y2), (left, top, _, _), color in zip(
        masks, windows, clipped_bounds.tolist(), bgr_colors, strict=True
    ):
        if x1 < x2 and y1 < y2:
            visible, target = np.ascontiguousarray(mask[y1:y2, x1:x2]), canvas[top:, left:]
            size = x2 - x1, y2 - y1
            cpu.run_once([tint_pixels(target, 3 * width, visible, *size, color, opacity, cpu.target.lanes)])
    return canvas
