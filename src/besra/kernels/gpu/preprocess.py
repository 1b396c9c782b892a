"""Samples a frame into the first feature map, with one thread for each pixel."""

from besra.jit import Int, Variable, f32, kernel, literal, when
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.jit.intrinsics import build_vector, in_bounds
from besra.kernels.feature_map import FeatureMap
from besra.kernels.frame_sampling import NormalizedFrame


@kernel
def preprocess_pixels(
    source: NormalizedFrame, target: FeatureMap, pad_top: Int, pad_left: Int, channel_count: int
) -> None:
    for y, x in grid_stride_ndrange(target.height, target.width):
        values = [Variable(literal(0, f32)) for _ in range(channel_count)]
        with when(in_bounds(y - pad_top, source.frame.height) & in_bounds(x - pad_left, source.frame.width)):
            sample = source.create_sampler(y - pad_top, channel_count, 1, byte_loads=True)
            for variable, value in zip(values, sample(x - pad_left), strict=True):
                variable.set(value)
        zeros = [literal(0, f32)] * (target.lanes - channel_count)
        target.get_row(0, y)[x * target.lanes] = build_vector([*values, *zeros])
