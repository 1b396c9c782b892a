"""Depthwise convolution and pooling as a sliding window along the rows of a channel block.

Each input column is loaded once, and added to the accumulators of all windows that cover it. After each
stride, the oldest accumulator is stored and the registers rotate. Padding columns are skipped, so borders
need no separate code.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from besra.jit import F32Ptr, Int, Value, Variable, in_bounds, kernel, loop, minimum, when, where
from besra.jit.control import interleave
from besra.jit.intrinsics import prefetch
from besra.kernels.feature_map import Epilogue, FeatureMap
from besra.kernels.windows import DepthwiseReduction, MaxReduction, MeanReduction, WindowAxis

_PREFETCH_DISTANCE = 6  # in pixels


@kernel
def slide_window(
    source: FeatureMap,
    block_count: Int,
    padding: F32Ptr,
    pad_top: Int,
    pad_left: Int,
    y_axis: WindowAxis,
    x_axis: WindowAxis,
    reduction: DepthwiseReduction | MaxReduction | MeanReduction,
    epilogue: Epilogue,
    target: FeatureMap,
    start_row: Int,
    stop_row: Int,
    scratch_row: F32Ptr,
    row_unroll: int,
    column_unroll: int,
) -> None:
    """Compute `row_unroll` rows at a time, to share loads. `padding` replaces an out-of-bounds row.

    A row past `stop_row` is stored in `scratch_row`, as another thread may be reading any row of `target`.
    With a `column_unroll` equal to the number of open windows, the rotation needs no register moves.
    """
    lanes = source.lanes
    window_count = math.ceil(x_axis.extent / x_axis.stride)
    taps = [[r * y_axis.stride + i * y_axis.dilation for i in range(y_axis.size)] for r in range(row_unroll)]
    for block in loop(block_count):
        initial, update = reduction.create_accumulator(block, y_axis.size, x_axis.size, lanes)
        for y in loop(start_row, stop_row, row_unroll):
            rows = {}
            for offset in sorted({offset for row in taps for offset in row}):
                image_y = y * y_axis.stride - pad_top + offset
                is_inside, row = in_bounds(image_y, source.height), source.get_row(block, image_y)
                rows[offset] = where(is_inside, row, source.wrap_pointer(padding))
            output_ys = [minimum(y + r, stop_row - 1) for r in range(row_unroll)]
            writers = [epilogue.create_writer(target, block, output_y) for output_y in output_ys]
            for r in range(1, row_unroll):
                destination = where(y + r < stop_row, writers[r].target, target.wrap_pointer(scratch_row))
                writers[r] = replace(writers[r], target=destination)
            totals = [[Variable(initial) for _ in range(window_count)] for _ in taps]  # oldest first

            for x in _loop_unrolled(1 - window_count, target.width, column_unroll):
                for row in list(rows.values())[-row_unroll:]:  # the previous pass loaded the others
                    prefetch(row + (x * x_axis.stride + _PREFETCH_DISTANCE) * lanes)
                for phase in range(min(x_axis.stride, x_axis.extent)):
                    image_x = (x + window_count - 1) * x_axis.stride + phase - pad_left
                    with when(in_bounds(image_x, source.width)):
                        column = {offset: row.load(image_x * lanes, lanes) for offset, row in rows.items()}
                        for offsets, windows in zip(taps, totals, strict=True):
                            for age, total in enumerate(reversed(windows)):
                                j, remainder = divmod(age * x_axis.stride + phase, x_axis.dilation)
                                if j < x_axis.size and not remainder:
                                    total.set(update(total, [column[offset] for offset in offsets], j))
                with when(in_bounds(x, target.width)):
                    for r in interleave(range(row_unroll)):
                        writers[r].write(x, reduction.finalize(totals[r][0], output_ys[r] * target.width + x))
                for windows in totals:
                    for older, newer in zip(windows, [*windows[1:], initial], strict=True):
                        older.set(newer)


def _loop_unrolled(start: int, stop: Value, factor: int) -> Iterator[Value]:
    """Emit a loop whose body is repeated `factor` times. It yields up to `factor` - 1 indices past `stop`."""
    for first in loop(start, stop, factor):
        yield from (first + offset for offset in range(factor))
