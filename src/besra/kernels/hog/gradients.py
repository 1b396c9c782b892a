"""Samples a pyramid level, and computes each pixel's gradient magnitude and orientation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from besra.jit import Int, Value, f32, f64, i32, literal, loop, when
from besra.jit.intrinsics import floor, maximum, minimum, sqrt, where
from besra.kernels.arithmetic import polynomial
from besra.kernels.frame_sampling import FrameTables, rgb_to_gray
from besra.kernels.hog.resampling import RowResampler
from besra.kernels.hog.stage import HogStage, PyramidRegion, RowRing

Orientation: TypeAlias = Literal["radians", "degrees", "bytes"]
"""OpenCV's approximate angle; or ACL's integer degrees in [0, 180), or integer 256ths of a circle."""

_OPENCV_ATAN_SERIES = (0.9997878412794807, -0.3258083974640975, 0.1555786518463281, -0.04432655554792128)
_EPSILON = 1e-7  # keeps multiples of 45 degrees exact; no other uint8 gradient is so near an integer degree


@dataclass(frozen=True)
class GradientStage:
    blends: RowRing
    """One line of scratch memory for `RowResampler`."""
    pixels: RowRing
    result: RowRing
    """Its channels are the magnitude, and then each orientation."""
    fill: Int | None
    """The value of a constant border."""
    consumers: tuple[HogStage, ...]
    orientations: tuple[Orientation, ...]
    is_color: bool
    gamma: bool

    @property
    def _is_opencv(self) -> bool:
        return self.orientations == ("radians",)

    @property
    def _source_channel_count(self) -> int:
        return 3 if self.is_color else 1

    @property
    def _channels(self) -> range:
        return range(3 if self.is_color and self._is_opencv else 1)

    def process_region(self, frame: FrameTables, region: PyramidRegion) -> None:
        """Run the pipeline on `region`. The tables of `frame` include a one-pixel halo around it."""
        left, top, width, height = (region.record[index] for index in range(4))
        resampler = RowResampler(frame, self.blends.get_line(0), left, width + 2, region.lanes)
        for y in loop(height + 2):
            sample = resampler.create_sampler(top + y, self._source_channel_count, self.fill)
            self._differentiate_row(sample, y, width, region.lanes)
            with when(y >= 2):
                for consumer in self.consumers:
                    consumer.consume_row(region, self.result, y - 2, width)

    def create_sampler(
        self, frame: FrameTables, y: Value, lanes: int, byte_loads: bool = False
    ) -> Callable[[Value], list[Value]]:
        """Return a function from x to the channels to differentiate, after gamma correction."""
        fill, count = literal(0, i32) if self.fill is None else self.fill.to(i32), self._source_channel_count
        sample = frame.create_sampler(y, count, fill, lanes, is_exact=True, byte_loads=byte_loads)
        return lambda x: self._convert_pixels(sample(x))

    def convert_to_polar(self, gradients: list[tuple[Value, Value]]) -> list[Value]:
        """Return the channels of `result` for the (gx, gy) in `gradients` with the largest magnitude."""
        gx, gy, square = _select_largest(gradients)
        if self._is_opencv:
            return [sqrt(square), _compute_angle(gx, gy, _fast_atan)]
        degrees = _compute_angle(gx, gy, _precise_atan) * (180 / math.pi)
        magnitude = floor(sqrt(square) + 0.5)
        return [magnitude, *(_quantize_angle(degrees, gy, unit) for unit in self.orientations)]

    def _convert_pixels(self, values: list[Value]) -> list[Value]:
        values = values if len(values) == len(self._channels) else [rgb_to_gray(values)]
        return [sqrt(value.to(f32)) if self.gamma else value.to(f32) for value in values]

    def _differentiate_row(
        self, sample: Callable[[Value], list[Value]], y: Value, width: Value, lanes: int
    ) -> None:
        """Sample row `y`, which replaces row y - 2 in `pixels`, and differentiate the row between them.

        `y` counts the halo, whose own gradients are arbitrary and are never used.
        """
        sources = [[self.pixels.get_line(y + row, channel) for row in (0, 1)] for channel in self._channels]
        lines = [self.result.get_line(y - 2, channel) for channel in range(1 + len(self.orientations))]
        for x in loop(0, width + 2, lanes):
            values = self._convert_pixels(sample(x))
            gradients = []
            for (above, center), below in zip(sources, values, strict=True):
                gx = center.load(x + 1, lanes) - center.load(x - 1, lanes)
                gradients.append((gx, below - above.load(x, lanes)))
                above[x] = below
            lines[0][x], lines[1][x], _ = _select_largest(gradients)
        # In a single loop, the dependency chain would exceed the CPU's out-of-order window.
        for x in loop(0, width, lanes):
            gradient = lines[0].load(x + 1, lanes), lines[1].load(x + 1, lanes)
            for line, value in zip(lines, self.convert_to_polar([gradient]), strict=True):
                line[x] = value


def _select_largest(gradients: list[tuple[Value, Value]]) -> list[Value]:
    """Return gx, gy and the squared magnitude of the first of `gradients` with the largest magnitude."""
    largest, *others = ([gx, gy, gx * gx + gy * gy] for gx, gy in gradients)
    for other in others:
        is_larger = other[2] > largest[2]
        largest = [where(is_larger, *pair) for pair in zip(other, largest, strict=True)]
    return largest


def _compute_angle(gx: Value, gy: Value, atan: Callable[[Value, Value], Value]) -> Value:
    """Return atan2(gy, gx) in [0, 2 pi]."""
    angle = atan(minimum(abs(gx), abs(gy)), maximum(maximum(abs(gx), abs(gy)), 1e-30))
    angle = where(abs(gy) > abs(gx), math.pi / 2 - angle, angle)
    angle = where(gx < 0, math.pi - angle, angle)
    return where(gy < 0, 2 * math.pi - angle, angle)


def _fast_atan(y: Value, x: Value) -> Value:
    ratio = y / x
    return ratio * polynomial(ratio * ratio, _OPENCV_ATAN_SERIES)


def _precise_atan(y: Value, x: Value) -> Value:
    """Return atan(y / x) for y <= x in float64, by a Taylor series around the nearer of 0 and 45 degrees."""
    is_steep = y > x * math.tan(math.pi / 8)
    ratio = where(is_steep, y - x, y).to(f64) / where(is_steep, y + x, x).to(f64)
    angle = ratio * polynomial(ratio * ratio, [(-1) ** n / (2 * n + 1) for n in range(11)])
    return where(is_steep, angle + math.pi / 4, angle)


def _quantize_angle(degrees: Value, gy: Value, orientation: Orientation) -> Value:
    if orientation == "degrees":
        return floor(where(gy < 0, degrees - 180, degrees) + _EPSILON).to(f32)
    phase = floor(degrees * (256 / 360) + 0.5).to(f32)
    return where(phase > 255, 0, phase)
