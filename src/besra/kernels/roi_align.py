"""RoiAlign on a blocked feature map. Several channel blocks share the coordinate arithmetic of a sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from besra.graph.operators.warping import MAX_ROI_SAMPLES
from besra.jit import (
    F32Ptr,
    Float,
    I64Ptr,
    Int,
    Pointer,
    Value,
    Variable,
    f32,
    i64,
    kernel,
    literal,
    loop,
    when,
)
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.jit.intrinsics import ceil, fma, maximum, minimum, where
from besra.kernels.feature_map import FeatureMap
from besra.kernels.gather_scatter import IndexedAxis
from besra.kernels.indexing import limit_length


@dataclass(frozen=True)
class RoiSampling:
    row_count: Int
    column_count: Int
    sampling_ratio: Int
    spatial_scale: Float
    error_flag: I64Ptr
    is_half_pixel: bool
    is_max: bool


class _BinAxis:
    """The samples of bin `index` of `bin_count`, between `roi[0]` and `roi[2]`, on an axis of `length`."""

    def __init__(
        self, sampling: RoiSampling, roi: Pointer, index: Value, bin_count: Value, length: Value
    ) -> None:
        start, end = roi[0] * sampling.spatial_scale, roi[2] * sampling.spatial_scale
        self._origin, self._index, self._length = start - 0.5 * sampling.is_half_pixel, index.to(f32), length
        self._bin_size = (end - start if sampling.is_half_pixel else maximum(1, end - start)) / bin_count.to(
            f32
        )
        ratio = where(sampling.sampling_ratio > 0, sampling.sampling_ratio.to(f32), self._bin_size)
        is_valid = abs(ratio) * bin_count.to(f32) <= MAX_ROI_SAMPLES
        with when(~is_valid):
            sampling.error_flag[0] = MAX_ROI_SAMPLES
        self.sample_count = where(is_valid, maximum(ceil(ratio), 0), 0)

    def iterate_taps(self) -> Iterator[list[tuple[Value, Value]]]:
        """Yield two pairs of (pixel, weight) for each sample. The pixels are in bounds for any `roi`."""
        last = self._length - 1
        for sample in loop(self.sample_count):
            position = self._origin + (self._index + (sample + 0.5) / self.sample_count) * self._bin_size
            is_inside = (position >= -1) & (position <= self._length.to(f32))
            clamped = minimum(maximum(position, 0), last.to(f32))  # never NaN
            low = clamped.to(i64)
            fraction = clamped - low.to(f32)
            yield [
                (low, where(is_inside, 1 - fraction, 0)),
                (minimum(low + 1, last), where(is_inside, fraction, 0)),
            ]


@kernel
def align_rois(
    source: FeatureMap,
    block_count: Int,
    images: IndexedAxis,
    image_indices: I64Ptr,
    rois: F32Ptr,
    sampling: RoiSampling,
    target: F32Ptr,
    start: Int,
    stop: Int,
    length_hint: I64Ptr | None,
    group_size: int,
) -> None:
    """Pool the regions [start, stop) into `target`, which is [roi, bin row, bin column, channel block, lane].

    The stride of `images` is in rows, and `group_size` is at most `block_count`.
    """
    lanes, row_count, column_count = source.lanes, sampling.row_count, sampling.column_count
    roi_count = maximum(limit_length(stop, length_hint) - start, 0)
    group_count = (block_count + group_size - 1) // group_size
    for offset, group, row, column in grid_stride_ndrange(roi_count, group_count, row_count, column_count):
        roi, first_block = start + offset, minimum(group * group_size, block_count - group_size)
        y_axis = _BinAxis(sampling, rois + (4 * roi + 1), row, row_count, source.height)
        x_axis = _BinAxis(sampling, rois + 4 * roi, column, column_count, source.width)
        image = source.get_row(first_block, images.compute_offset(image_indices[roi]))
        totals = [
            Variable(literal(-math.inf if sampling.is_max else 0, f32.vector(lanes)))
            for _ in range(group_size)
        ]
        for y_taps in y_axis.iterate_taps():
            for x_taps in x_axis.iterate_taps():
                for (y, y_weight), (x, x_weight) in product(y_taps, x_taps):
                    pixel, weight = image + (y * source.width + x) * lanes, y_weight * x_weight
                    for block, total in enumerate(totals):
                        vector = pixel.load(block * source.block_stride, lanes)
                        total.set(
                            maximum(vector * weight, total) if sampling.is_max else fma(vector, weight, total)
                        )
        sample_count = y_axis.sample_count * x_axis.sample_count
        scale = 1 if sampling.is_max else 1 / sample_count
        result = (
            target.assume_aligned()
            + (((roi * row_count + row) * column_count + column) * block_count + first_block) * lanes
        )
        for block, total in enumerate(totals):
            result[block * lanes] = where(sample_count > 0, total * scale, 0)
