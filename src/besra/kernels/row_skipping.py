"""Row skipping: which rows and pixels a frame needs, and the constant rows in its letterbox padding."""

from collections.abc import Iterator
from dataclasses import dataclass

from besra.graph.sampling import PADDING_WEIGHT
from besra.jit import I32Ptr, Int, Value, Variable, i32, i64, kernel, loop, when
from besra.jit.intrinsics import in_bounds, maximum, minimum, where
from besra.kernels.feature_map import FeatureMap
from besra.kernels.frame_sampling import FrameTables

_MAX_RUN_GAP = 4  # pixels; a new run wastes half a register tile on average


@dataclass(frozen=True)
class ActiveRows:
    """A `SkipCondition` as a kernel operand."""

    prefix_sum: I32Ptr
    low: I32Ptr
    high: I32Ptr

    def contains(self, y: Value) -> Value:
        return self.prefix_sum[self.low[y]] != self.prefix_sum[self.high[y]]

    def trim(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """Return [start, stop) without its leading and trailing inactive rows."""
        first, last = Variable(stop), Variable(start)
        for y in loop(start, stop):
            with when(self.contains(y)):
                first.set(minimum(first, y))
                last.set(y)
        return first.get(), last + 1


@dataclass(frozen=True)
class PixelRuns:
    """The pixels to compute, as ascending ranges of their row-major indices."""

    table: I32Ptr
    """The number of runs, and then the start and stop of each."""

    def intersect(self, origin: Value, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Yield the start and the length of each part of [start, stop) in a run, relative to `origin`."""
        for index in loop(self.table[0].to(i64)):
            run_start, run_stop = (self.table[2 * index + i].to(i64) - origin for i in (1, 2))
            first = maximum(start, run_start)
            count = minimum(stop, run_stop) - first
            with when(count > 0):
                yield first, count


@dataclass(frozen=True)
class ActiveColumns:
    """An active cell in column i of a mask needs the pixels [starts[i], stops[i]) of a row of a step."""

    prefix_sums: I32Ptr
    """[1 + mask row, column]: the running count of the active cells of each column."""
    count: Int
    starts: I32Ptr
    stops: I32Ptr


@kernel
def find_pixel_runs(rows: ActiveRows, columns: ActiveColumns, height: Int, width: Int, table: I32Ptr) -> None:
    """Write the `PixelRuns` of a feature map. `table` must hold `height * columns.count` runs."""
    run_count, stop = Variable(0), Variable(-_MAX_RUN_GAP - 1)
    max_gap = minimum(_MAX_RUN_GAP, width - 1)  # no run includes an inactive row
    for y in loop(height):
        with when(rows.contains(y)):
            low, high = (columns.prefix_sums + x[y].to(i64) * columns.count for x in (rows.low, rows.high))
            for i in loop(columns.count):
                with when(low[i] != high[i]):
                    start = y * width + columns.starts[i].to(i64)
                    with when(start > stop + max_gap):
                        table[2 * run_count + 1] = start.to(i32)
                        run_count += 1
                    stop.set(maximum(stop, y * width + columns.stops[i].to(i64)))
                    table[2 * run_count] = stop.to(i32)
    table[0] = run_count.to(i32)


@kernel
def count_image_rows(frame: FrameTables, pad_top: Int, height: Int, prefix_sum: I32Ptr) -> None:
    """Write the prefix sum of the rows that sample the frame."""
    prefix_sum[0] = 0
    for y in loop(height):
        is_input = in_bounds(y - pad_top, frame.height)
        weight = frame.rows[3 * frame.height + where(is_input, y - pad_top, 0)]
        prefix_sum[y + 1] = prefix_sum[y] + (is_input & (weight != PADDING_WEIGHT)).to(i32)


@dataclass(frozen=True)
class BlankMap:
    """A feature map of 32-bit words, stored as its distinct rows and columns."""

    words: I32Ptr
    """[channel block, distinct row, distinct column, word]"""
    block_stride: Int
    row_offsets: I32Ptr
    column_offsets: I32Ptr


@kernel
def fill_blank_rows(
    blank: BlankMap,
    computed: ActiveRows,
    required: ActiveRows,
    target: FeatureMap,
    start_block: Int,
    stop_block: Int,
    start_row: Int,
    stop_row: Int,
) -> None:
    lanes = target.lanes
    for y in loop(start_row, stop_row):
        with when(required.contains(y) & ~computed.contains(y)):
            for block in loop(start_block, stop_block):
                source = blank.words + (block * blank.block_stride + blank.row_offsets[y].to(i64))
                row = target.get_row(block, y).view(i32)
                for x in loop(target.width):
                    row[x * lanes] = source.load(blank.column_offsets[x], lanes)
