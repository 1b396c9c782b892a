"""The protocol of the pipeline's stages, their ring buffers, and the stage that outputs descriptors."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from besra.jit import F32Ptr, Int, Operand, Pointer, Value, loop


@dataclass(frozen=True)
class RowRing:
    """A ring buffer of a stage's latest rows, as [row, channel, x]. Lines are padded at both ends."""

    base: F32Ptr
    pitch: Int
    """The stride from one channel's line to the next."""
    channel_count: Int
    row_mask: Int

    def get_line(self, row: Operand, channel: Operand = 0) -> Pointer:
        return self.base + ((self.row_mask & row) * self.channel_count + channel) * self.pitch


class OutputExtent(NamedTuple):
    """The offset and size of an output stage's results for one region."""

    offset: Value
    height: Value
    width: Value


class PyramidRegion(NamedTuple):
    """A rectangle of one pyramid level, which is processed as an independent image."""

    record: Pointer
    """Its x and y in the sampling tables, its width and height, and then each `OutputExtent`."""
    results: Pointer
    lanes: int

    def get_extent(self, output_index: Value) -> OutputExtent:
        return OutputExtent(*(self.record[4 + 3 * output_index + field] for field in range(3)))


class HogStage(Protocol):
    def consume_row(self, region: PyramidRegion, source: RowRing, row: Value, width: Value) -> None:
        """Compute all outputs whose last input row is `row` of `source`."""


@dataclass(frozen=True)
class CopyStage:
    """An output stage that copies its source to a channels-last array."""

    output_index: Int
    channel_count: Int
    column_stride: Int
    is_column_major: bool
    """Whether the result is [column, row, channel]."""

    def consume_row(self, region: PyramidRegion, source: RowRing, row: Value, width: Value) -> None:
        _, height, width = region.get_extent(self.output_index)
        for column in loop(width * (row < height).to(width.type)):
            self.write_output(region, source, row, column)

    def write_output(self, region: PyramidRegion, source: RowRing, row: Value, column: Value) -> None:
        offset, height, width = region.get_extent(self.output_index)
        line = source.get_line(row)
        position = column * height + row if self.is_column_major else row * width + column
        output = region.results + (offset + position * self.channel_count)
        for channel in loop(self.channel_count):
            output[channel] = line[channel * source.pitch + column * self.column_stride]
