"""Block normalization, and the linear SVM score of each detection window."""

import math
from dataclasses import dataclass

from besra.jit import F32Ptr, Float, I64Ptr, Int, Value, Variable, f32, literal, loop, when
from besra.jit.intrinsics import fma, minimum, prefix_mask, sqrt
from besra.kernels.hog.stage import HogStage, PyramidRegion, RowRing


@dataclass(frozen=True)
class BlockStage:
    source_coordinates: I64Ptr
    """[feature, (row, channel, column)]: where each of a block's features is in the source."""
    height: Int
    """In patches."""
    width: Int
    row_stride: Int
    """In patches. The horizontal stride is one patch."""
    clip_threshold: Float | None
    """For L2-Hys."""
    result: RowRing
    consumers: tuple[HogStage, ...]
    is_l1: bool

    def consume_row(self, region: PyramidRegion, source: RowRing, row: Value, width: Value) -> None:
        top, output_width = row + 1 - self.height, width + 1 - self.width
        with when((top >= 0) & (top % self.row_stride == 0)):
            output_row = top // self.row_stride
            for x in loop(0, output_width, region.lanes):
                self.normalize_block(source, top, output_row, x, region.lanes)
            for consumer in self.consumers:
                consumer.consume_row(region, self.result, output_row, output_width)

    def normalize_block(self, source: RowRing, top: Value, row: Value, x: Value, lanes: int) -> None:
        block = self.result.get_line(row) + x
        count = self.result.channel_count
        pitch = self.result.pitch
        total = Variable(literal(0, f32.vector(lanes)))
        for i in loop(count):
            dy, channel, dx = (self.source_coordinates[3 * i + field] for field in range(3))
            block[i * pitch] = value = source.get_line(top + dy, channel).load(dx + x, lanes)
            total += abs(value) if self.is_l1 else value * value
        scale = 1 / (sqrt(total) + count.to(f32) * 0.1)
        if self.clip_threshold is not None:
            total.set(0)
            for i in loop(count):
                block[i * pitch] = value = minimum(block.load(i * pitch, lanes) * scale, self.clip_threshold)
                total += value * value
            scale = 1 / (sqrt(total) + 0.001)
        for i in loop(count):
            block[i * pitch] = block.load(i * pitch, lanes) * scale


@dataclass(frozen=True)
class ScoreStage:
    """A dilated convolution of the blocks. `row_unroll` windows in a column share their block loads."""

    output_index: Int
    weights: F32Ptr
    """[feature, block column, block row]"""
    bias: Float
    block_columns: Int
    column_dilation: Int
    """The source columns from one block of a window to the next."""
    block_rows: int
    row_dilation: int
    row_stride: int
    """The source rows from one window to the next."""
    row_unroll: int

    @property
    def period(self) -> int:
        """The distance, in source rows, between windows that share blocks."""
        return math.lcm(self.row_stride, self.row_dilation)

    @property
    def required_row_count(self) -> int:
        return self.row_unroll * self.period + (self.block_rows - 1) * self.row_dilation

    def consume_row(self, region: PyramidRegion, source: RowRing, row: Value, width: Value) -> None:
        top = row - (self.block_rows - 1) * self.row_dilation
        height = region.get_extent(self.output_index).height
        ready_count, phase_count = top // self.row_stride + 1, self.period // self.row_stride
        is_flush = (ready_count % (self.row_unroll * phase_count) == 0) | (ready_count == height)
        with when((top >= 0) & (top % self.row_stride == 0) & (ready_count <= height) & is_flush):
            first = ready_count - 1 - (ready_count - 1) % (self.row_unroll * phase_count)
            for window_row in loop(first, minimum(first + phase_count, ready_count)):
                for x in loop(0, region.get_extent(self.output_index).width, region.lanes):
                    self.write_output(region, source, window_row, x)

    def write_output(self, region: PyramidRegion, source: RowRing, first_row: Value, x: Value) -> None:
        offset, height, width = region.get_extent(self.output_index)
        lanes = region.lanes
        uses: dict[int, list[tuple[int, int]]] = {}
        for window in range(self.row_unroll):
            for j in range(self.block_rows):
                uses.setdefault(window * self.period + j * self.row_dilation, []).append((window, j))
        lines = {row: source.get_line(first_row * self.row_stride + row) for row in sorted(uses)}
        sums = [Variable(self.bias.splat(lanes)) for _ in range(self.row_unroll)]
        for feature in loop(source.channel_count):
            for i in loop(self.block_columns):  # adjacent columns share cache lines
                weights = self.weights + (feature * self.block_columns + i) * self.block_rows
                for row, line in lines.items():
                    blocks = line.load(feature * source.pitch + i * self.column_dilation + x, lanes)
                    for window, j in uses[row]:
                        sums[window].set(fma(blocks, weights[j], sums[window]))
        for window, total in enumerate(sums):
            with when((y := first_row + window * (self.period // self.row_stride)) < height):
                region.results.store(offset + y * width + x, total, prefix_mask(width - x, lanes))
