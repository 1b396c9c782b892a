"""Winograd convolution: an input transform, a batched GEMM and an output transform per chunk of tiles."""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.weight_packing import Scaled16BitLayout
from besra.compiler.cpu.windows import create_window_input
from besra.compiler.cpu.winograd_costs import WinogradTiling
from besra.compiler.cpu.winograd_schedule import schedule_points
from besra.compiler.cpu.winograd_weights import transform_weights
from besra.compiler.lowering.conv import EpilogueBuilder
from besra.compiler.lowering.windows import add_padding_row
from besra.compiler.memory_planner import Address
from besra.compiler.steps import SkipCondition, TaskMemory, partition_range
from besra.compiler.views import BlockedView, ChannelSegment, concatenate_segments
from besra.graph import Array
from besra.graph.operators.windows import Geometry
from besra.jit import Call
from besra.kernels.cpu import winograd
from besra.kernels.cpu.mac import Scaled16BitMac
from besra.kernels.cpu.winograd import UnbiasedMac
from besra.kernels.gemm_operands import GemmWeights


def lower_winograd(lowering: CpuLowering, geometry: Geometry, tiling: WinogradTiling) -> BlockedView:
    layer = lowering.layer
    x, weights, bias = layer.inputs[:3]
    _, output_count, height, width = shape = layer.tensors[0].shape
    y_scheme, x_scheme = schemes = tiling.y_scheme, tiling.x_scheme
    schedule = schedule_points(*schemes, tiling.is_lazy, has_groups=not tiling.is_16bit)
    tile, lanes = tiling.register_tile, lowering.lanes
    tiles_per_row = math.ceil(width / x_scheme.tile_size)

    def add_table(values: Array) -> Address:
        return lowering.add_constant(values.astype(np.int32))

    # In the panel, the channel blocks of all input segments are consecutive.
    segments = lowering.unalias_channels(lowering.get_float_blocked(x)).get_segments()
    *first_blocks, input_block_count = accumulate((segment.block_count for segment in segments), initial=0)
    channels, input_slots = concatenate_segments(segments)
    capacity = tiling.chunk_size + winograd.get_tile_heights(tile)[0] | 1
    block_stride = capacity * lanes
    offsets = add_table(input_slots // lanes * block_stride + input_slots % lanes)
    block_offsets = add_table(np.arange(input_block_count) * block_stride)
    padding = add_padding_row(lowering, segments[0].storage)

    # Each Winograd point has a GEMM. The output transform adds the bias.
    filters = np.asarray(weights.value).take(channels, 1)
    layout = Scaled16BitLayout(lowering, input_slots, filters, capacity) if tiling.is_16bit else None
    key = id(weights.value), channels.tobytes(), input_slots.tobytes(), tiling.weight_format
    if (packed := lowering.winograd_weights.get(key)) is None:
        packed = transform_weights(filters, schedule.weight_transform, tile, layout)
        lowering.winograd_weights[key] = packed
    weight_address = lowering.add_constant(packed)
    matrix_count, tap_count, _ = schedule.weight_transform.shape
    row_size, panel_count = tile.vectors * lanes, math.ceil(output_count / lanes / tile.block_count)
    panel_rows = (len(packed) - 1) // (matrix_count * panel_count)
    depth, panel_size = panel_rows - (Scaled16BitMac.header_rows if layout else 0), packed[:panel_rows].size

    # Odd strides distribute the slots over the cache sets.
    slot_stride = (max(input_block_count, panel_count * tile.block_count) | 1) * block_stride
    point_offsets = add_table(schedule.point_slots * slot_stride)
    sum_offsets = add_table(schedule.sum_slots * slot_stride)
    strides = winograd.PointGemm(slot_stride, slot_stride, 1, panel_count * panel_size, row_size, row_size, 1)
    table = add_table(np.array([*schedule.gemms, schedule.gemms[0]]) * strides)
    block_depth = depth if layout else tiling.block_depth  # a 16-bit panel has one header for all its rows
    gemms = winograd.PointGemms(table, len(schedule.gemms), schedule.group_size, block_depth, tap_count)
    panel_words = schedule.slot_count * slot_stride
    word_count = panel_words + len(schedule.gemms) * lanes

    quant_params = lowering.get_quant_params(layer.outputs[0])
    output = lowering.allocate_blocked(math.ceil(output_count / lanes), shape, quant_params)
    result = ChannelSegment(output, 0, np.arange(output_count), np.arange(output_count))
    biases = lowering.add_constant(result.pack_by_slot(np.asarray(bias.value)))
    builder, never_skipped = EpilogueBuilder(lowering, layer, result), SkipCondition.never(height)

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        panels, blocks = memory.get_block_range(panel_count), step.get_output_blocks(memory)
        base = memory.allocate_scratch(4 * word_count + (layout.panel_bytes if layout else 0))
        mac = layout.create_mac(block_offsets, base.advance_words(word_count)) if layout else UnbiasedMac()
        task_weights = weight_address.advance_words(panels.start * panel_size)
        gemm = GemmWeights(task_weights, len(panels), layout.offsets if layout else offsets, depth, mac)
        task_biases = biases.advance_words(blocks.start * lanes)
        epilogue = builder.build(memory, image, blocks.start)
        destination = memory.get_feature_map(output, blocks.start, image)

        def get_panel(slot_offsets: Address, first_block: int, count: int) -> winograd.WinogradPanel:
            start, scratch = map(base.advance_words, (first_block * block_stride, panel_words))
            return winograd.WinogradPanel(start, slot_offsets, block_stride, count, scratch, *schemes)

        first_row, stop_row = rows.start // y_scheme.tile_size, math.ceil(rows.stop / y_scheme.tile_size)
        tiles = range(first_row * tiles_per_row, stop_row * tiles_per_row)
        chunk_count = math.ceil(len(tiles) / tiling.chunk_size)
        active_rows = (step.skip_condition or never_skipped).operand
        for part in (partition_range(tiles, index, chunk_count) for index in range(chunk_count)):
            grid = tiles_per_row, y_scheme.tile_size, active_rows
            chunk = winograd.TileChunk(part.start, part.stop, *grid, rows.start, rows.stop)
            for first_block, segment in zip(first_blocks, segments, strict=True):
                source = memory.get_feature_map(segment.storage, segment.first_block, image)
                panel = get_panel(point_offsets, first_block, segment.block_count)
                yield winograd.transform_inputs(source, padding, *geometry.pads[:2], panel, chunk)
            yield winograd.multiply_points(base, block_stride, chunk, gemm, gemms, tile)
            panel = get_panel(sum_offsets, 0, len(blocks))
            yield winograd.transform_outputs(panel, task_biases, epilogue, destination, chunk)

    inputs = [create_window_input(segment.storage, geometry, y_scheme.tile_size) for segment in segments]
    cycles_per_vector = tiling.cycles / (output.block_count * height * width) + builder.cycles
    step = lowering.add_row_step(output, inputs + builder.inputs, emit, cycles_per_vector)
    step.row_alignment, step.row_tile_size = y_scheme.tile_size, y_scheme.tile_size * tiling.tile_row_count
    step.weight_bytes, step.scratch_bytes = tiling.weight_bytes, tiling.panel_bytes
    if tiling.weight_bytes > lowering.target.l2_cache_bytes:
        step.channel_block_count, step.channel_block_size = panel_count, tile.block_count
    return BlockedView.from_slots(output, result.slots)
