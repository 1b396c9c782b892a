"""One level of deformable attention: a weighted sum of bilinear samples for each query."""

from itertools import product

from besra.graph.operators import GridSample
from besra.jit import F32Ptr, I64Ptr, Int, Variable, f32, fma, i64, iota, kernel, literal, loop, minimum
from besra.kernels.cpu.attention import HeadMatrices
from besra.kernels.elementwise import iterate_vectors
from besra.kernels.indexing import GridSampleAxis

TAP_BYTES = 4 * (8 + 4)
"""The scratch memory for one point of one query: the offset and the weight of four pixels."""


@kernel
def sum_grid_samples(
    op: GridSample,
    images: F32Ptr,
    image_stride: Int,
    y_axis: GridSampleAxis,
    x_axis: GridSampleAxis,
    grid: HeadMatrices,
    weights: HeadMatrices,
    addend: HeadMatrices | None,
    target: HeadMatrices,
    tap_offsets: I64Ptr,
    start: Int,
    stop: Int,
    lanes: int,
) -> None:
    """Compute the vectors of queries [start, stop), numbered across the images, which are channels-last.

    The matrices have a row for each query. The taps are computed with one query in each lane, and are then
    applied with one channel in each lane.
    """
    vectors_per_image, tap_count = (target.row_count + lanes - 1) // lanes, 4 * weights.column_count
    tap_weights = (tap_offsets + tap_count * lanes).view(f32)
    for index in loop(start, stop):
        image, first_query = index // vectors_per_image, index % vectors_per_image * lanes
        query_count = minimum(lanes, target.row_count - first_query)
        queries = minimum(iota(lanes, i64), query_count - 1)
        coordinates, point_weights = (x.select_head(0, image)(first_query) for x in (grid, weights))
        for point in loop(weights.column_count):
            x, y = ((coordinates + (2 * point + axis))[queries * grid.row_stride] for axis in (0, 1))
            weight = (point_weights + point)[queries * weights.row_stride]
            corners = product(y_axis.compute_taps(y, op), x_axis.compute_taps(x, op))
            for corner, ((row, y_weight), (column, x_weight)) in enumerate(corners):
                tap_offsets[(4 * point + corner) * lanes] = row + column
                tap_weights[(4 * point + corner) * lanes] = y_weight * x_weight * weight

        for lane in loop(query_count):
            for channel, mask in iterate_vectors(0, target.column_count, lanes):
                pixels = images + (image * image_stride + channel)
                totals = [Variable(literal(0, f32.vector(lanes))) for _ in range(4)]
                if addend:
                    totals[0].set(addend.select_head(0, image)(first_query + lane).load(channel, lanes, mask))
                for first_tap in loop(lane, tap_count * lanes, 4 * lanes):
                    for corner, total in enumerate(totals):
                        tap = first_tap + corner * lanes
                        total.set(fma(pixels.load(tap_offsets[tap], lanes, mask), tap_weights[tap], total))
                result = (totals[0] + totals[1]) + (totals[2] + totals[3])
                target.select_head(0, image)(first_query + lane).store(channel, result, mask)
