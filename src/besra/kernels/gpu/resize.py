"""Resizes feature maps, with one thread for each output pixel of a channel block."""

from dataclasses import replace

from besra.jit import Int, kernel
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.kernels.feature_map import FeatureMap
from besra.kernels.interpolation import InterpolationTable, create_row_sampler


@kernel
def resize_pixels(
    source: FeatureMap,
    channel_block_count: Int,
    rows: InterpolationTable,
    columns: InterpolationTable,
    target: FeatureMap,
    batch_size: Int,
    linear: bool,
) -> None:
    shape = channel_block_count, batch_size, target.height, target.width
    for channel_block, image, y, x in grid_stride_ndrange(*shape):
        source_image = replace(source, base=source.get_row(0, image * source.height))
        sample = create_row_sampler(source_image, channel_block, y, rows, columns, linear)
        target.get_row(channel_block, image * target.height + y)[x * target.lanes] = sample(x)
