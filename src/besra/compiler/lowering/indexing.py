"""Grid sampling, and views of a tensor around one axis."""

import math

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.loops import ELEMENT_TYPES
from besra.compiler.views import NHWC, StridedView
from besra.graph import Layer
from besra.graph import operators as ops
from besra.jit import Call
from besra.kernels.indexing import AxisView, GridSampleAxis, sample_grid


def lower_grid_sample(lowering: Lowering, layer: Layer, op: ops.GridSample) -> RuleResult:
    x, grid = map(lowering.get_strided, layer.inputs)
    batch_size, channel_count, _, _ = x.shape
    point_count, lanes = math.prod(grid.shape[1:3]), lowering.target.lanes
    if x.strides[1] != 1:
        x = lowering.emit_copy(x, StridedView.allocate(x.shape, order=NHWC))
    points = get_axis_view(lowering.reshape(grid, (batch_size, point_count, 2)))
    y_axis, x_axis = (
        GridSampleAxis(x.shape[axis], x.strides[axis], *op.get_pixel_transform(x.shape[axis]))
        for axis in (2, 3)
    )
    source = x.address, x.strides[0], y_axis, x_axis, channel_count
    result = StridedView.allocate(layer.tensors[0].shape, order=NHWC)

    def emit(rows: range) -> Call:
        return sample_grid(op, *source, points, point_count, result.address, rows.start, rows.stop, lanes)

    vector_count = batch_size * math.ceil(point_count / lanes)
    lowering.add_parallel_step(vector_count, emit, vector_count * (15 * lanes + 4 * channel_count))
    return result


def flatten_around(lowering: Lowering, x: StridedView, axis: int) -> StridedView:
    """Reshape `x` to [outer, axis, inner]."""
    axis %= len(x.shape)
    return lowering.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def get_axis_view(x: StridedView) -> AxisView:
    outer_stride, axis_stride, inner_stride = x.strides
    return AxisView(x.address, outer_stride, axis_stride, inner_stride, ELEMENT_TYPES[x.dtype])
