"""Orientation histograms of patches, as a separable filter: a vertical pass, then a horizontal pass.

A patch is an OpenCV block, with its Gaussian and bilinear weights; or one ACL cell, with weights of 1.

A pixel votes for two adjacent bins, of which one is even and one is odd. So on the CPU, one comparison
selects a bin's votes. To keep that true where the bins wrap around, an extra bin stands in for bin 0.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from besra.jit import F32Ptr, Float, Int, Pointer, Value, Variable, f32, i32, literal, loop, u32, when
from besra.jit.intrinsics import floor, fma, minimum, shuffle, where
from besra.jit.values import as_value
from besra.kernels.hog.stage import HogStage, PyramidRegion, RowRing
from besra.kernels.transposition import load_transposed

MAX_BAND_HEIGHT = 8


class PatchAxis(NamedTuple):
    """A patch along one axis. `size` and `stride` are in pixels."""

    size: int
    cell_count: int
    stride: int

    @property
    def overlap_count(self) -> int:
        """The maximum number of patches that contain one pixel."""
        return math.ceil(self.size / self.stride)

    @property
    def band_height(self) -> int:
        """The number of rows that are accumulated together. No patch starts or ends inside such a band."""
        return max(n for n in range(1, MAX_BAND_HEIGHT + 1) if self.size % n == self.stride % n == 0)

    def get_support(self, cell: int) -> range:
        """Return the pixels with a nonzero weight: those within one cell's length of the cell's center."""
        length = self.size // self.cell_count
        return range(max(0, cell * length - length // 2), min(self.size, (cell + 1) * length + length // 2))


class _Vote(NamedTuple):
    bin: Value
    weight: Value


@dataclass(frozen=True)
class HistogramStage:
    orientation_channel: Int
    bin_scale: Float
    bin_offset: Float
    """A pixel's fractional bin index is its orientation * bin_scale + bin_offset."""
    bin_count: Int
    y_weights: F32Ptr
    """[pixel, cell], padded with zeros to a multiple of the stride."""
    x_weights: F32Ptr
    sums: RowRing
    """The column sums of the unfinished rows of patches. Its channels are [cell row, bin_count + 1]."""
    result: RowRing
    """Its channels are [cell column, cell row, bin]."""
    consumers: tuple[HogStage, ...]
    x_axis: PatchAxis
    y_axis: PatchAxis
    bin_unroll: int = 1
    """The number of bins that `sum_column` returns."""

    def consume_row(self, region: PyramidRegion, source: RowRing, row: Value, width: Value) -> None:
        band_height, top = self.y_axis.band_height, row + 1 - self.y_axis.size
        with when(((row + 1) % band_height == 0) & (width >= self.x_axis.size)):
            self._accumulate_band(source, row + 1 - band_height, width, region.lanes)
            with when((top >= 0) & (top % self.y_axis.stride == 0)):
                output_row = top // self.y_axis.stride
                output_width = (width - self.x_axis.size) // self.x_axis.stride + 1
                self._sum_horizontally(output_row, width, region.lanes)
                for consumer in self.consumers:
                    consumer.consume_row(region, self.result, output_row, output_width)

    def sum_column(
        self, source: RowRing, top: Value, x: Value, first_bin: Value, lanes: int
    ) -> list[list[Variable]]:
        """Sum a patch's votes in column `x` as [bin, cell row], for `bin_unroll` bins from `first_bin`."""
        zero = literal(0, f32.vector(lanes))
        sums = [[Variable(zero) for _ in range(self.y_axis.cell_count)] for _ in range(self.bin_unroll)]
        for y in loop(self.y_axis.size):
            lower, upper = self._compute_votes(source, top + y, x, lanes)
            upper_bin = where(upper.bin == self.bin_count.to(i32), 0, upper.bin)
            for i, cells in enumerate(sums):
                bin = first_bin.to(i32) + i
                vote = where(lower.bin == bin, lower.weight, 0) + where(upper_bin == bin, upper.weight, 0)
                for cell, total in enumerate(cells):
                    total.set(fma(vote, self.y_weights[y * self.y_axis.cell_count + cell], total))
        return sums

    def _compute_votes(self, source: RowRing, y: Value, x: Value, lanes: int) -> tuple[_Vote, _Vote]:
        """Return a pixel's votes for its lower bin and for the next, which may be `bin_count`."""
        magnitude, angle = (source.get_line(y, i).load(x, lanes) for i in (0, self.orientation_channel))
        position = fma(angle, self.bin_scale, self.bin_offset)
        upper_weight = magnitude * (position - floor(position))
        # The index is in [-1, 2 * bin_count), so two unsigned minima reduce it modulo bin_count.
        index, bin_count = floor(position).to(i32).view(u32), self.bin_count.to(u32)
        lower = minimum(minimum(index, index - bin_count), bin_count - 1).view(i32)
        return _Vote(lower, magnitude - upper_weight), _Vote(lower + 1, upper_weight)

    def _accumulate_band(self, source: RowRing, top: Value, width: Value, lanes: int) -> None:
        """Add the votes of the band that starts at row `top` to `sums`, for each patch that contains it."""
        axis, rows = self.y_axis, range(self.y_axis.band_height)
        band_offsets = range(0, axis.stride, len(rows))
        band_offset = top % axis.stride if len(band_offsets) > 1 else as_value(0)
        targets = []
        for age in range(axis.overlap_count):
            for cell in range(axis.cell_count):
                support, offset = axis.get_support(cell), age * axis.stride + band_offset
                weights = {
                    row: self.y_weights[(offset + row) * axis.cell_count + cell].splat(lanes)
                    for row in rows
                    if any(age * axis.stride + start + row in support for start in band_offsets)
                }
                if weights:
                    line = self.sums.get_line(top // axis.stride - age, cell * (self.bin_count + 1))
                    targets.append((line, offset > support.start, weights))
        for x in loop(0, width, lanes):
            pairs = [_sort_by_parity(*self._compute_votes(source, top + row, x, lanes)) for row in rows]
            for parity, votes in enumerate(zip(*pairs, strict=True)):
                for bin in loop(parity, self.bin_count + 1, 2):
                    selected = [where(vote.bin == bin.to(i32), vote.weight, 0) for vote in votes]
                    for line, is_started, weights in targets:
                        total = where(is_started, line.load(bin * self.sums.pitch + x, lanes), 0)
                        for row, weight in weights.items():
                            total = fma(selected[row], weight, total)
                        line[bin * self.sums.pitch + x] = total

    def _sum_horizontally(self, row: Value, width: Value, lanes: int) -> None:
        axis = self.x_axis
        weights = [
            {i: self.x_weights[i * axis.cell_count + cell].splat(lanes) for i in axis.get_support(cell)}
            for cell in range(axis.cell_count)
        ]
        for cell_row in loop(self.y_axis.cell_count):
            sums = self.sums.get_line(row, cell_row * (self.bin_count + 1))
            for x in loop(0, width, lanes):
                sums[x] = sums.load(x, lanes) + sums.load(self.bin_count * self.sums.pitch + x, lanes)
            for bin in loop(self.bin_count):
                channels = [
                    (i * self.y_axis.cell_count + cell_row) * self.bin_count + bin
                    for i in range(len(weights))
                ]
                outputs = [self.result.get_line(row, channel) for channel in channels]
                _filter_line(sums + bin * self.sums.pitch, width, axis.stride, weights, outputs, lanes)


def _sort_by_parity(lower: _Vote, upper: _Vote) -> tuple[_Vote, _Vote]:
    """Return the vote for the even bin, and that for the odd bin."""
    is_odd = lower.bin << 31 < 0
    even = _Vote(upper.bin & -2, where(is_odd, upper.weight, lower.weight))
    return even, _Vote(lower.bin | 1, where(is_odd, lower.weight, upper.weight))


def _filter_line(
    line: Pointer,
    width: Value,
    stride: int,
    filters: list[dict[int, Value]],
    outputs: list[Pointer],
    lanes: int,
) -> None:
    """Correlate `line` at `stride` with each of `filters`, which map a pixel offset to its weight.

    These are polyphase FIR filters in transposed form. A delay of one output shifts the partial sums by one
    lane, and takes the last lane from the vector to the right, so the loop runs from right to left.
    """
    zero = literal(0, f32.vector(lanes))
    delays = [[Variable(zero) for _ in range(max(weights) // stride)] for weights in filters]
    vector_count = (width - 1) // (stride * lanes) + 1
    for i in loop(vector_count):
        x = (vector_count - 1 - i) * lanes
        phases = _deinterleave(line + x * stride, stride, lanes)
        for weights, carries, output in zip(filters, delays, outputs, strict=True):
            taps = [zero] * (len(carries) + 1)
            for offset, weight in weights.items():
                taps[offset // stride] = fma(phases[offset % stride], weight, taps[offset // stride])
            total = taps.pop()
            for carry in carries:
                shifted = shuffle(range(1, lanes + 1), total, carry)
                carry.set(total)
                total = shifted + taps.pop()
            output[x] = total


def _deinterleave(line: Pointer, stride: int, lanes: int) -> list[Value]:
    """Return `stride` vectors, of which vector i holds line[i::stride]."""
    if stride < 4:
        pixels = line.load(0, stride * lanes)
        return [shuffle(range(phase, pixels.lanes, stride), pixels) for phase in range(stride)]
    groups = ([line + (lane * stride + phase) for lane in range(lanes)] for phase in range(0, stride, 4))
    return [vector for rows in groups for vector in load_transposed(rows)][:stride]
