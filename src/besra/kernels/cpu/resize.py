"""Resizes a range of a feature map's rows. The arithmetic is in `kernels.interpolation`."""

from besra.jit import Int, kernel, loop
from besra.kernels.feature_map import FeatureMap
from besra.kernels.interpolation import InterpolationTable, create_row_sampler


@kernel
def resize_rows(
    source: FeatureMap,
    block_count: Int,
    rows: InterpolationTable,
    columns: InterpolationTable,
    target: FeatureMap,
    start_row: Int,
    stop_row: Int,
    linear: bool,
) -> None:
    for block in loop(block_count):
        for y in loop(start_row, stop_row):
            sample = create_row_sampler(source, block, y, rows, columns, linear)
            result = target.get_row(block, y)
            for x in loop(target.width):
                result[x * source.lanes] = sample(x)
