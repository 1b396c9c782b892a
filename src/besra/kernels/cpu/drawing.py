"""Kernels for annotated images and crops."""

from besra.graph.sampling import FETCH_BYTES
from besra.jit import (
    F32Ptr,
    Float,
    I32Ptr,
    I64Ptr,
    Int,
    U8Ptr,
    Value,
    f32,
    i32,
    i64,
    kernel,
    loop,
    u8,
    u16,
    u64,
)
from besra.jit.intrinsics import build_vector, iota, maximum, minimum, prefix_mask, shuffle, where


@kernel
def warp_quadrilateral(
    pixels: U8Ptr, layout: I64Ptr, corners: F32Ptr, result: I32Ptr, width: Int, height: Int, lanes: int
) -> None:
    """Resample a quadrilateral of a frame bilinearly into RGBX pixels, which are zero outside the frame.

    `layout` is the frame's width, height, pixel stride, row stride, end offset and RGB offsets.
    `corners` is [corner, (x, y)], clockwise from the result's top left.
    """
    *size, pixel_stride, row_stride, end = (layout[i] for i in range(5))
    shifts = [8 * layout[5 + channel].to(i32) for channel in range(3)]

    def blend_pair(offsets: Value, weight: Value) -> Value:
        clamped = minimum(offsets, end - FETCH_BYTES)
        words = build_vector([(pixels + clamped[lane]).view(u64)[0] for lane in range(lanes)])
        words >>= ((offsets - clamped) * 8).to(u64)
        return _blend_bytes(words.to(i32), (words >> (8 * pixel_stride).to(u64)).to(i32), weight)

    for row in loop(height):
        v = (row.to(f32) + 0.5) / height.to(f32)
        lefts = [corners[i] + (corners[6 + i] - corners[i]) * v for i in (0, 1)]
        rights = [corners[2 + i] + (corners[4 + i] - corners[2 + i]) * v for i in (0, 1)]
        steps = [(right - left) / width.to(f32) for left, right in zip(lefts, rights, strict=True)]
        for column in loop(0, width, lanes):
            u = iota(lanes, f32) + (column.to(f32) + 0.5)
            (x, x_weight, has_x), (y, y_weight, has_y) = (
                _find_neighbors(lefts[i] + steps[i] * u, size[i].to(i32)) for i in (0, 1)
            )
            offsets = (x * pixel_stride.to(i32)).to(i64) + y.to(i64) * row_stride
            lower_offsets = offsets + where(y_weight > 0, row_stride, 0)
            blend = _blend_bytes(blend_pair(offsets, x_weight), blend_pair(lower_offsets, x_weight), y_weight)
            red, green, blue = (blend >> shift & 0xFF for shift in shifts)
            color = where(has_x & has_y, red | green << 8 | blue << 16, 0)
            result.store(row * width + column, color, prefix_mask(width - column, lanes))


def _find_neighbors(coordinate: Value, length: Value) -> tuple[Value, Value, Value]:
    """Return the first of two pixels, the second's weight in 256ths, and whether `coordinate` is inside."""
    position = minimum(maximum(coordinate - 0.5, 0), (length - 1).to(f32))
    first = position.to(i32)
    weight = ((position - first.to(f32)) * 256 + 0.5).to(i32)
    return first, weight, (coordinate >= 0) & (coordinate < length.to(f32))


def _blend_bytes(first: Value, second: Value, weight: Value) -> Value:
    """Interpolate each of the four bytes of int32 lanes, by `weight` in 256ths."""
    weights = (weight | weight << 16).view(u16)
    halves = []
    for shift in (0, 8):
        a, b = (x.view(u16) >> shift & 0xFF for x in (first, second))
        halves.append((a * (256 - weights) + b * weights + 128) >> 8 << shift)
    return (halves[0] | halves[1]).view(i32)


@kernel
def tint_pixels(
    pixels: U8Ptr,
    row_stride: Int,
    mask: U8Ptr,
    width: Int,
    height: Int,
    color: F32Ptr,
    opacity: Float,
    lanes: int,
) -> None:
    """Blend `color` into the packed three-channel `pixels` where the contiguous `mask` is nonzero."""
    tail_start = width - width % lanes
    for y in loop(height):
        for start, stop, count in [(0, tail_start, lanes), (tail_start, width, 1)]:
            colors = build_vector([color[i % 3] for i in range(3 * count)])
            for x in loop(start, stop, count):
                flags = mask.load(y * width + x, count).splat(max(count, 2))
                is_inside = shuffle([i // 3 for i in range(3 * count)], flags) != 0
                values = pixels.load(y * row_stride + 3 * x, 3 * count).to(f32)
                blend = values + where(is_inside, opacity * (colors - values), 0)
                pixels[y * row_stride + 3 * x] = (blend + 0.5).to(i32).to(u8)
