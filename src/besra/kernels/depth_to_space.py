"""DepthToSpace on blocked feature maps, where it only moves whole vectors."""

from besra.jit import Int, kernel, loop, minimum
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.kernels.feature_map import FeatureMap


@kernel
def interleave_phases(
    source: FeatureMap,
    target: FeatureMap,
    block_count: Int,
    start_row: Int,
    stop_row: Int,
    span: Int,
    size: int,
) -> None:
    """`source` has `block_count` channel blocks for each of the `size` by `size` phases of a pixel.

    A work item copies `span` source pixels of one row.
    """
    lanes, span_count = source.lanes, (source.width + span - 1) // span
    for block, row, index in grid_stride_ndrange(block_count, stop_row - start_row, span_count):
        y = start_row + row
        phases = [source.get_row((y % size * size + i) * block_count + block, y // size) for i in range(size)]
        result = target.get_row(block, y)
        for x in loop(index * span, minimum((index + 1) * span, source.width)):
            for i, phase in enumerate(phases):
                result[(x * size + i) * lanes] = phase.load(x * lanes, lanes)
