"""Border following in a binary image, with 8-connectivity, as in OpenCV's `findContours`."""

from besra.jit import I64Ptr, Int, Pointer, U8Ptr, Value, Variable, i64, kernel, loop, when, where, while_
from besra.jit.control import break_
from besra.jit.intrinsics import iterate_active_lanes
from besra.jit.values import as_value

SCAN_LANES = 32
_UNVISITED, _VISITED = 1, 2  # a true pixel is visited once a contour has passed its left edge


@kernel
def trace_contours(pixels: U8Ptr, size: Int, pitch: Int, vertices: I64Ptr, ranges: I64Ptr) -> None:
    """Write the offsets of the pixels at which each outer or inner contour changes direction.

    `pixels` are 0 or 1, with a border of zeros and `SCAN_LANES` more after `size`; they are overwritten.
    `ranges` gets the number of contours, and then the start and stop index of each in `vertices`.
    """
    contour_count, vertex_count = Variable(0), Variable(0)
    for offset in loop(1, size, SCAN_LANES):
        left, current = (pixels.load(offset + i, SCAN_LANES) for i in (-1, 0))
        for lane in iterate_active_lanes((current == _UNVISITED) & (left == 0)):
            with when(pixels[offset + lane] == _UNVISITED):
                ranges[1 + 2 * contour_count] = _follow_border(
                    pixels, offset + lane, pitch, vertices, vertex_count
                )
                ranges[2 + 2 * contour_count] = vertex_count
                contour_count += 1
    ranges[0] = contour_count


def _follow_border(pixels: Pointer, start: Value, pitch: Value, vertices: Pointer, count: Variable) -> Value:
    """Walk the pixel edges from the left edge of `start`, and return the index of the first vertex."""
    first_index, position = count.get(), Variable(start)
    forward, outward = Variable(pitch), Variable(-1)  # offsets along the current edge, and across it
    first_step, last_step = Variable(0), Variable(0)
    with while_(lambda: as_value(True)):
        with when(outward == -1):
            pixels[position] = _VISITED
        turns_outward = pixels[position + forward + outward] != 0
        is_straight = ~turns_outward & (pixels[position + forward] != 0)
        step = where(turns_outward, forward + outward, where(is_straight, forward, 0))
        with when((step != 0) & (step != last_step)):
            vertices[count] = position
            count += 1
            first_step.set(where(last_step == 0, step, first_step))
            last_step.set(step)
        position += step
        with when(~is_straight):
            sign, previous_forward = where(turns_outward, 1, -1), forward.get()
            forward.set(sign * outward)
            outward.set(-sign * previous_forward)
        with when((position == start) & (outward == -1)):
            break_()
    is_single_pixel = last_step == 0
    vertices[count] = start
    count += is_single_pixel.to(i64)
    return first_index + (~is_single_pixel & (first_step == last_step)).to(i64)
