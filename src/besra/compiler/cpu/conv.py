"""Convolution on the CPU: selects the algorithm, the multiply-accumulate strategy and the input packer."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from besra.compiler.cpu import weight_packing
from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.conv_inputs import (
    Im2ColPacker,
    ImagePacker,
    InputPacker,
    PointwisePacker,
    get_run_length,
)
from besra.compiler.cpu.image_conv import choose_image_tiling, lower_image_conv
from besra.compiler.cpu.images import convert_to_image, is_image
from besra.compiler.cpu.packed_gemm import lower_packed_conv
from besra.compiler.cpu.register_tiling import choose_tile
from besra.compiler.cpu.windows import add_window_step
from besra.compiler.cpu.winograd import lower_winograd
from besra.compiler.cpu.winograd_costs import choose_winograd
from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.conv import EpilogueBuilder, merge_groups
from besra.compiler.lowering.windows import lower_depthwise
from besra.compiler.memory_planner import Address, OffsetTable
from besra.compiler.steps import ALL_PIXELS, TaskMemory
from besra.compiler.views import BlockedView, ChannelSegment, concatenate_segments
from besra.graph import Array, Layer
from besra.graph.operators.fused import FusedConv
from besra.jit import Call
from besra.kernels.cpu.conv_gemm import convolve_gemm
from besra.kernels.cpu.mac import Int8Mac, Scaled16BitMac
from besra.kernels.gemm_operands import Fp32Mac, GemmWeights, RegisterTile, pack_weight_panels

_MAX_16BIT_CHUNK_TILES = 8  # converted at a time, so that their 16-bit copy stays in L1
_MAX_IMAGE_STRIDE = 16  # keeps the last tile's overread within OVERREAD_BYTES


class _Gemm(NamedTuple):
    """The GEMM of one convolution group."""

    packer: InputPacker
    weights: Array
    """int32 [output, header + depth]"""
    header_size: int
    create_mac: Callable[[TaskMemory, Address | OffsetTable], tuple[Fp32Mac, Address | OffsetTable]]
    """Maps the packer's offsets to the multiply-accumulate strategy and the offsets at which that reads."""


def lower_conv(lowering: CpuLowering, layer: Layer, op: FusedConv) -> RuleResult:
    if result := lower_depthwise(add_window_step, lowering, layer, op):
        return result
    conv, (x, weights, bias), target = op.conv, layer.inputs[:3], lowering.target
    geometry, filters = conv.resolve_geometry(x.shape, weights.shape[2:]), np.asarray(weights.value)
    groups = merge_groups(filters, conv.group, lowering.lanes)
    group_count, output_count, input_count = groups.shape[:3]
    quant_params = lowering.get_quant_params(x)
    int_groups = list(filter(None, map(weight_packing.recover_integers, groups))) if quant_params else []
    if len(int_groups) < group_count:  # int8 needs both operands to be quantized
        quant_params = None
    reads_image = is_image(lowering, x) and group_count == 1 and conv.strides[1] <= _MAX_IMAGE_STRIDE
    supports_winograd = conv.group == 1 and not quant_params and not reads_image
    if supports_winograd and (result := lower_packed_conv(lowering, layer, geometry)):
        return result
    if supports_winograd and (tiling := choose_winograd(lowering, geometry, filters)):
        return lower_winograd(lowering, geometry, tiling)
    if reads_image and not quant_params and (choice := choose_image_tiling(target, geometry, groups[0])):
        return lower_image_conv(lowering, geometry, groups[0], choice)

    if reads_image:
        source = convert_to_image(lowering, lowering.get_view(x), geometry.pads, quant_params, None)
    else:
        source = lowering.get_blocked(x)
        if not geometry.is_pointwise and (quant_params or group_count == 1):
            source = lowering.merge_segments(source)
        source = lowering.requantize(source, quant_params)
    group_inputs = [
        source.select_channels(range(start, start + input_count))
        for start in range(0, x.shape[1], input_count)
    ]
    _, slots = concatenate_segments(group_inputs[0].get_segments())
    is_16bit = geometry.is_pointwise and not reads_image and not weight_packing.is_integer_valued(filters)
    is_16bit = is_16bit and weight_packing.prefers_16bit(
        target, slots, output_count, math.prod(geometry.output)
    )
    int8_operands = [
        weight_packing.pack_int8_quads(x, grid[0], target)
        for x, grid in zip(group_inputs, int_groups, strict=False)
        if quant_params
    ]
    reads_runs = group_count == 1 and not (is_16bit or reads_image)
    run_length = get_run_length(int8_operands[0][0] if quant_params else source) if reads_runs else 1
    tile = choose_tile(target, output_count, bool(quant_params), groups[0, 0].size, run_length, is_16bit)

    def create_packer(inputs: BlockedView) -> InputPacker:
        if reads_image:
            return ImagePacker(lowering, inputs, geometry)
        if geometry.is_pointwise:
            return PointwisePacker(lowering, inputs, tile)
        return Im2ColPacker(lowering, lowering.merge_segments(inputs), geometry, tile, output_count)

    def build_gemm(index: int) -> _Gemm:
        inputs = group_inputs[index]
        biases = np.asarray(bias.value)[index * output_count : (index + 1) * output_count]
        if quant_params:
            (integers, scales), (words, quads) = int_groups[index], int8_operands[index]
            mac = Int8Mac(quant_params, weight_packing.select_int8_instruction(target))
            sums = integers.sum((1, 2, 3), np.int32)
            return _build_direct_gemm(create_packer(words), mac, quads, biases, scales, sums)
        if is_16bit:
            return _build_16bit_gemm(lowering, inputs, groups[index], biases, tile)
        gemm = _build_direct_gemm(create_packer(inputs), Fp32Mac(), groups[index], biases)
        return gemm._replace(weights=_spread_depth(gemm.weights, tile.depth_lanes))

    return _add_gemm_step(lowering, layer, list(map(build_gemm, range(group_count))), tile)


def _build_direct_gemm(packer: InputPacker, mac: Fp32Mac, filters: Array, *header: Array) -> _Gemm:
    """`mac` multiplies the words that the packer locates, without converting them."""
    weights = weight_packing.stack_words(*header, filters.reshape(len(filters), -1)[:, packer.weight_order])
    return _Gemm(packer, weights, mac.header_rows, lambda _, offsets: (mac, offsets))


def _spread_depth(weights: Array, lane_count: int) -> Array:
    """Split each row of [output, 1 + depth] into `lane_count` rows, in round-robin order of k."""
    padded = np.insert(weights, [1] * (lane_count - 1), 0, axis=1)  # only the first row has the bias
    return padded.reshape(len(weights), -1, lane_count).mT.reshape(len(weights) * lane_count, -1)


def _build_16bit_gemm(
    lowering: Lowering, x: BlockedView, filters: Array, biases: Array, tile: RegisterTile
) -> _Gemm:
    """The packer locates entire channel blocks, and the GEMM multiplies a 16-bit copy of them."""
    segments = lowering.unalias_channels(x).get_segments()
    blocks = [(s.storage, (s.first_block + i) * tile.lanes) for s in segments for i in range(s.block_count)]
    packer = PointwisePacker(lowering, BlockedView(tuple(blocks)), tile)
    packer.chunk_size = min(packer.chunk_size, _MAX_16BIT_CHUNK_TILES * tile.pixels)
    channels, slots = concatenate_segments(segments)
    layout = weight_packing.Scaled16BitLayout(lowering, slots, filters[:, channels], packer.chunk_size)

    def create_mac(memory: TaskMemory, table: Address | OffsetTable) -> tuple[Fp32Mac, Address]:
        return layout.create_mac(table, memory.allocate_scratch(layout.panel_bytes)), layout.offsets

    weights = layout.pack_weights(biases, filters[:, channels, 0, 0])
    return _Gemm(packer, weights, Scaled16BitMac.header_rows, create_mac)


def _add_gemm_step(
    lowering: Lowering, layer: Layer, gemms: Sequence[_Gemm], tile: RegisterTile
) -> BlockedView:
    shape, quant_params = layer.tensors[0].shape, lowering.get_quant_params(layer.outputs[0])
    weights = [lowering.add_constant_tensor(pack_weight_panels(gemm.weights, tile)) for gemm in gemms]
    panel_count = weights[0].shape[0]
    blocks_per_group = panel_count * tile.block_count
    output = lowering.allocate_blocked(len(gemms) * blocks_per_group, shape, quant_params)
    group_starts = np.arange(len(gemms)) * blocks_per_group * tile.lanes
    slots = np.add.outer(group_starts, np.arange(shape[1] // len(gemms))).ravel()
    builder = EpilogueBuilder(lowering, layer, ChannelSegment(output, 0, np.arange(shape[1]), slots))
    weight_bytes = sum(4 * packed.size for packed in weights)

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        for index, (gemm, packed) in enumerate(zip(gemms, weights, strict=True)):
            result = memory.get_feature_map(output, index * blocks_per_group, image)
            epilogue = builder.build(memory, image, index * blocks_per_group)
            depth = packed.shape[1] - gemm.header_size
            for tile_rows in memory.split_at_wraparound(rows, output, *(x.storage for x in builder.inputs)):
                for chunk_rows, source, table, chunk_size in gemm.packer.pack_rows(memory, image, tile_rows):
                    mac, offsets = gemm.create_mac(memory, table)
                    filters = GemmWeights(packed.address, panel_count, offsets, depth, mac)
                    pixels = chunk_rows.start, len(chunk_rows) * output.width, step.pixel_runs or ALL_PIXELS
                    yield convolve_gemm(source, filters, epilogue, result, *pixels, chunk_size, tile)

    inputs = [*(step_input for gemm in gemms for step_input in gemm.packer.inputs), *builder.inputs]
    step = lowering.add_row_step(output, inputs, emit, (weights[0].shape[1] - 1) / 2 + builder.cycles)
    step.weight_bytes, step.pixel_runs = weight_bytes, ALL_PIXELS
    return BlockedView.from_slots(output, slots)
