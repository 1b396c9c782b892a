"""Elementwise operators and channel gathers, as grid-stride loops with one thread for each output vector."""

from besra.graph import Operator
from besra.jit import F32Ptr, I32Ptr, Int, kernel
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.kernels.elementwise import StridedOperand, compute_vector
from besra.kernels.feature_map import FeatureMap


@kernel
def map_elements(
    op: Operator,
    sources: tuple[StridedOperand, ...],
    target: StridedOperand,
    size0: Int,
    size1: Int,
    size2: Int,
    inner_size: Int,
) -> None:
    for i, j, k, x in grid_stride_ndrange(size0, size1, size2, inner_size):
        compute_vector(op, sources, target, (i, j, k), x, 1, None)


@kernel
def gather_channels(
    source: F32Ptr, offsets: I32Ptr, target: FeatureMap, channel_block_count: Int, pixel_count: Int
) -> None:
    """`offsets` has, for each channel of `target`, the element offset of its first pixel from `source`."""
    for channel_block, pixel in grid_stride_ndrange(channel_block_count, pixel_count):
        channel_offsets = offsets.assume_aligned().load(channel_block * target.lanes, target.lanes)
        vector = (target.wrap_pointer(source) + pixel * target.lanes).gather(channel_offsets)
        target.get_row(channel_block, 0)[pixel * target.lanes] = vector
