"""One level of deformable attention, with one thread for each channel of each query."""

from itertools import product

from besra.graph.operators import GridSample
from besra.jit import F32Ptr, Int, Variable, fma, kernel, loop
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.kernels.indexing import AxisView, GridSampleAxis


@kernel
def sum_point_samples(
    op: GridSample,
    images: F32Ptr,
    image_stride: Int,
    channel_stride: Int,
    y_axis: GridSampleAxis,
    x_axis: GridSampleAxis,
    grid_x: AxisView,
    grid_y: AxisView,
    weights: AxisView,
    addend: AxisView | None,
    target: AxisView,
    image_count: Int,
    query_count: Int,
    channel_count: Int,
    point_count: Int,
) -> None:
    """The grid and `weights` are [image, query, point]. `addend` and `target` are [image, query, channel]."""
    for image, query, channel in grid_stride_ndrange(image_count, query_count, channel_count):
        pixels = images + (image * image_stride + channel * channel_stride)
        total = Variable(addend.get_pointer(image, query, channel)[0] if addend else 0.0)
        for point in loop(point_count):
            x, y, weight = (view.get_pointer(image, query, point)[0] for view in (grid_x, grid_y, weights))
            corners = product(y_axis.compute_taps(y, op), x_axis.compute_taps(x, op))
            for (row, y_weight), (column, x_weight) in corners:
                total.set(fma(pixels[row + column], y_weight * x_weight * weight, total))
        target.get_pointer(image, query, channel)[0] = total
