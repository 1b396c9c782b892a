"""Region-of-interest pooling."""

import math

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.gather_scatter import create_indexed_axis
from besra.compiler.lowering.padding import get_length_hint
from besra.compiler.steps import TaskMemory
from besra.compiler.views import NHWC, ChannelSegment, StridedView
from besra.graph import Layer
from besra.graph.operators import RoiAlign
from besra.graph.operators.indexing import INT64
from besra.graph.operators.regions import PSRoiPool, RoiPool
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.regions import RoiBins, RoiFeatures, pool_rois
from besra.kernels.roi_align import RoiSampling, align_rois

_CYCLES_PER_VECTOR = 10  # a bin covers a few pixels
_MAX_ACCUMULATORS = 8


def lower_roi_pool(lowering: Lowering, layer: Layer, op: RoiPool) -> RuleResult:
    x, rois = layer.inputs
    roi_count, channel_count, bin_rows, bin_columns = shape = layer.tensors[0].shape
    batch_size, _, height, width = x.shape
    is_position_sensitive, lanes = isinstance(op, PSRoiPool), lowering.target.lanes
    by_bin = lowering.get_strided(x).split_axis(1, x.shape[1] // channel_count).transpose((0, 2, 3, 4, 1))
    source, regions = lowering.make_contiguous(by_bin), lowering.get_address(rois)
    bin_stride = height * width * channel_count * is_position_sensitive
    strides = math.prod(x.shape[1:]), bin_stride
    maps = RoiFeatures(source.address, batch_size, *strides, height, width, channel_count)
    bins = RoiBins(bin_rows, bin_columns, op.spatial_scale, is_position_sensitive)
    result, hint = StridedView.allocate(shape, order=NHWC), get_length_hint(lowering, rois)

    def emit(indices: range) -> Call:
        return pool_rois(maps, bins, regions, result.address, indices.start, indices.stop, hint, lanes)

    vector_count = roi_count * bin_rows * bin_columns * math.ceil(channel_count / lanes)
    lowering.add_parallel_step(roi_count, emit, vector_count * _CYCLES_PER_VECTOR)
    return result


def lower_roi_align(lowering: Lowering, layer: Layer, op: RoiAlign) -> RuleResult:
    x, rois, batch_indices = layer.inputs
    roi_count, channel_count, *bins = layer.tensors[0].shape
    blocked, channels = lowering.get_float_blocked(x), np.arange(channel_count)
    in_order = ChannelSegment(blocked.first_storage, 0, channels, channels)
    block_count = in_order.block_count
    storage, first_block, _, _ = lowering.match_layout(blocked, in_order, block_count)
    storage.materialize()
    feature_map = TaskMemory().get_feature_map(storage, first_block)
    images = create_indexed_axis(lowering, x.shape, axis=0, stride=storage.height)
    indices = lowering.emit_copy(lowering.get_view(batch_indices), StridedView.allocate((roi_count,), INT64))
    operands = feature_map, block_count, images, indices.address, lowering.get_address(rois)
    error_flag = lowering.add_error_flag("a region is NaN, or needs over {} samples along one axis")
    modes = op.coordinate_transformation_mode == "half_pixel", op.mode == "max"
    sampling = RoiSampling(bins[0], bins[1], op.sampling_ratio, op.spatial_scale, error_flag, *modes)
    result = StridedView.allocate((roi_count, block_count * lowering.lanes, *bins), order=NHWC)
    group_size = min(_MAX_ACCUMULATORS, 2 ** (block_count.bit_length() - 1))
    vector_count, hint = result.size // lowering.lanes, get_length_hint(lowering, rois)

    def emit(rows: range) -> Call:
        call = align_rois(*operands, sampling, result.address, rows.start, rows.stop, hint, group_size)
        return limit_grid(call, vector_count // group_size)

    lowering.add_parallel_step(roi_count, emit, vector_count * 3 * _CYCLES_PER_VECTOR)
    return result.slice_axis(1, 0, channel_count)
