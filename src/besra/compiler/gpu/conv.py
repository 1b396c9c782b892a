"""Convolution on a GPU: the portable kernel, and the tensor-core tiles that may replace it."""

import math
from functools import partial

import numpy as np

from besra.compiler.gpu.context import GpuLowering
from besra.compiler.gpu.conv_mma import MmaConv
from besra.compiler.gpu.conv_portable import GpuConv, emit_portable_conv
from besra.compiler.gpu.mma_tiles import list_depthwise_tiles, list_warp_tiles
from besra.compiler.gpu.windows import add_window_step
from besra.compiler.lowering.context import RuleResult
from besra.compiler.lowering.conv import EpilogueBuilder, merge_groups
from besra.compiler.lowering.windows import fits_extent, lower_depthwise
from besra.compiler.steps import Alternatives, OutputLocations
from besra.compiler.views import BlockedView, ChannelSegment
from besra.graph import Layer
from besra.graph.operators.fused import FusedConv
from besra.jit.mma import MmaShape, select_mma_shape
from besra.kernels.gpu.conv_mma import MAX_WINDOW_EXTENT
from besra.kernels.gpu.gemm import BLOCK_WIDTH


def lower_conv(lowering: GpuLowering, layer: Layer, op: FusedConv) -> RuleResult:
    """In the output, each convolution group starts a new channel block."""
    if result := lower_depthwise(add_window_step, lowering, layer, op):
        return result
    x, shape = lowering.get_blocked(layer.inputs[0]), layer.tensors[0].shape
    weights, bias = layer.inputs[1:3]
    geometry = op.conv.resolve_geometry(x.shape, weights.shape[2:])
    filters = merge_groups(np.asarray(weights.value), op.conv.group, BLOCK_WIDTH)
    group_count, output_count = filters.shape[:2]
    blocks_per_group = math.ceil(output_count / lowering.lanes)
    output = lowering.allocate_blocked(group_count * blocks_per_group, shape)
    group_starts = np.arange(group_count) * blocks_per_group * lowering.lanes
    slots = np.add.outer(group_starts, np.arange(output_count)).ravel()
    segment = ChannelSegment(output, 0, np.arange(shape[1]), slots)
    biases = np.asarray(bias.value).reshape(group_count, -1)
    conv = GpuConv(x, filters, biases, geometry, EpilogueBuilder(lowering, layer, segment), output)

    step = lowering.add_step(1, lambda *_: emit_portable_conv(lowering, conv), cycles=0)
    mma_shape = select_mma_shape(lowering.target.compute_capability, lowering.target.is_half_precision)
    if mma_shape and fits_extent(geometry, MAX_WINDOW_EXTENT):
        offsets = output.get_channel_offset(slots)
        locations = OutputLocations(output.buffer, output.dtype, output.pixel_count, output.lanes, offsets)
        step.alternatives = _list_alternatives(lowering, layer, conv, mma_shape, locations)
    return BlockedView.from_slots(output, slots)


def _list_alternatives(
    lowering: GpuLowering, layer: Layer, conv: GpuConv, shape: MmaShape, output: OutputLocations
) -> Alternatives:
    mma_conv, x = MmaConv(lowering, conv, shape), conv.source
    tiles = list_warp_tiles(lowering, mma_conv.size)
    emitters = [partial(mma_conv.emit_calls, mma_conv.describe_input(), tile) for tile in tiles]
    has_lane_masks = mma_conv.axis.lane_masks is not None
    key = mma_conv.size, has_lane_masks, tiles, x.shape, conv.filters.shape, layer.op, len(layer.inputs)
    depthwise = lowering.depthwise_steps.get(x.first_storage)
    if not (depthwise and conv.geometry.is_pointwise and len(conv.filters) == len(x.get_segments()) == 1):
        return Alternatives(key, emitters, output)
    source, producer = mma_conv.describe_depthwise_input(depthwise), depthwise.step
    fused = [partial(mma_conv.emit_calls, source, tile) for tile in list_depthwise_tiles(mma_conv.size)]
    producer_key = producer.layer.op, [pin.shape for pin in producer.layer.inputs]
    return Alternatives((key, producer_key), fused + emitters, output, producer=producer)
