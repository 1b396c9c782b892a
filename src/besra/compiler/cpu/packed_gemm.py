"""Large convolutions and linear layers, by Strassen's algorithm or by skipping the zeros of the input."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.gemm_algorithms import (
    MAX_BLOCK_DEPTH,
    choose_algorithm,
    equilibrate_filters,
    pack_filters,
)
from besra.compiler.cpu.windows import create_window_input
from besra.compiler.lowering.context import RuleResult
from besra.compiler.lowering.conv import EpilogueBuilder
from besra.compiler.memory_planner import Address, add_constant, allocate_buffer
from besra.compiler.steps import TaskMemory, partition_range
from besra.compiler.views import BlockedView, ChannelSegment, StridedView
from besra.graph import FLOAT, Array, Layer
from besra.graph.operators.fused import FusedMatMul
from besra.graph.operators.padding import HintLength
from besra.graph.operators.windows import Geometry
from besra.jit import Call
from besra.jit.target import Target
from besra.kernels.arithmetic import parameterize_epilogue
from besra.kernels.cpu.packed_gemm import (
    GemmAlgorithm,
    GemmOutput,
    InputPanel,
    PartialSums,
    PixelChunk,
    WindowTap,
    compute_row_scales,
    multiply_packed,
    pack_inputs,
)
from besra.kernels.feature_map import Epilogue, FeatureMap

_MIN_CHUNK_PIXELS = 128  # which share one pass over the weights


class _PackedGemm:
    """The constants of one product, and its blocking: a chunk's inputs and sums should fit half of L2."""

    def __init__(
        self, target: Target, algorithm: GemmAlgorithm, parts: Sequence[Array], biases: Array
    ) -> None:
        """`parts` has the [output, channel] weights of each tap. Each is padded to entire slabs."""
        self._algorithm, tile = algorithm, algorithm.tile
        biases = np.pad(biases, (0, -len(biases) % (algorithm.split_count * tile.lanes)))
        starts = np.cumsum([0, *(x.shape[1] + -x.shape[1] % algorithm.slab_depth for x in parts)]).tolist()
        self._tap_channels = [
            range(start, start + x.shape[1]) for start, x in zip(starts, parts, strict=False)
        ]
        filters = np.zeros((len(biases), depth := starts[-1]), FLOAT)
        for channels, part in zip(self._tap_channels, parts, strict=True):
            filters[: len(part), channels.start : channels.stop] = part
        self._gains, scales = None, np.ones_like(biases)
        if algorithm.split_count > 1:
            gains, scales = equilibrate_filters(filters)
            self._gains, filters = add_constant(gains), filters / scales[:, None] / gains
        self.block_count = len(biases) // tile.lanes
        self._scales_and_biases = add_constant(scales), add_constant(biases)
        packed, count = pack_filters(filters, algorithm), math.ceil(depth / MAX_BLOCK_DEPTH)
        blocks = [partition_range(range(packed.shape[2]), index, count) for index in range(count)]
        self._weights = {slabs: add_constant(packed[:, :, slabs.start : slabs.stop]) for slabs in blocks}

        # Between blocks of the depth, the sums of all panels are live.
        self._sum_words = algorithm.product_count * tile.vectors * tile.lanes
        self._live_panel_count = len(packed) if count > 1 else 1
        words = max(map(len, blocks)) * algorithm.slab_words + self._live_panel_count * self._sum_words
        cached_count = target.l2_cache_bytes // 2 // (4 * words)
        group_count = max(cached_count, _MIN_CHUNK_PIXELS // algorithm.split_count)
        self._max_tile_count = math.ceil(group_count / tile.pixels)
        self.weight_bytes, self.scratch_bytes = packed.nbytes, 4 * words * self._max_tile_count * tile.pixels

    def create_output(
        self, target: FeatureMap, epilogue: Epilogue, pixel_step: int = 1, row_scales: Address | None = None
    ) -> GemmOutput:
        return GemmOutput(
            target, epilogue, pixel_step, self.block_count, *self._scales_and_biases, row_scales
        )

    def emit_calls(
        self, memory: TaskMemory, taps: Sequence[WindowTap], groups: range, output: GemmOutput
    ) -> Iterator[Call]:
        """Yield the calls for `groups` of pixels, which are numbered across the rows of the output."""
        algorithm, height, width = self._algorithm, self._algorithm.tile.pixels, output.target.width
        scratch, tiles = memory.allocate_scratch(self.scratch_bytes), groups[::height]
        chunk_count = math.ceil(len(tiles) / self._max_tile_count)
        for part in (partition_range(tiles, index, chunk_count) for index in range(chunk_count)):
            y, group = divmod(part.start, math.ceil(width / algorithm.split_count))
            group_count, capacity = min(part.stop, groups.stop) - part.start, len(part) * height
            chunk = PixelChunk(y, group * algorithm.split_count, group_count, width)
            yield from self._emit_row_scales(taps[0], chunk)
            panel_base = scratch.advance_words(self._live_panel_count * capacity * self._sum_words)
            sums_stride = capacity * self._sum_words * (self._live_panel_count > 1)
            for index, (slabs, weights) in enumerate(self._weights.items(), 1):
                panel = InputPanel(panel_base, len(slabs), len(part))
                yield from self._emit_packing(taps, slabs, chunk, panel)
                sums, is_last = PartialSums(scratch, int(index == 1)), int(index == len(self._weights))
                yield multiply_packed(panel, chunk, weights, sums, sums_stride, is_last, output, algorithm)

    def _emit_row_scales(self, tap: WindowTap, chunk: PixelChunk) -> Iterator[Call]:
        if tap.row_scales and self._gains:
            rows = chunk.x, min(chunk.x + chunk.count * self._algorithm.split_count, chunk.width)
            matrix = tap.image.base, tap.pixel_stride
            yield compute_row_scales(*matrix, self._gains, *rows, tap.row_scales, tap.image.lanes)

    def _emit_packing(
        self, taps: Sequence[WindowTap], slabs: range, chunk: PixelChunk, panel: InputPanel
    ) -> Iterator[Call]:
        depth, lanes = self._algorithm.slab_depth, self._algorithm.tile.lanes
        for tap, channels in zip(taps, self._tap_channels, strict=True):
            start, stop = max(channels.start, slabs.start * depth), min(channels.stop, slabs.stop * depth)
            if start < stop:
                offset = (start - channels.start) // lanes * tap.image.block_stride
                source = replace(tap, image=replace(tap.image, base=tap.image.base.advance_words(offset)))
                gains = self._gains and self._gains.advance_words(start)
                part = start // depth - slabs.start, stop - start, stop % depth > 0
                is_row_major: bool = tap.pixel_stride > lanes
                yield pack_inputs(source, gains, chunk, panel, *part, is_row_major, self._algorithm)


def lower_packed_conv(lowering: CpuLowering, layer: Layer, geometry: Geometry) -> RuleResult:
    """Return None if another algorithm is faster. The convolution must have one group."""
    x, weights, bias = layer.inputs[:3]
    _, output_count, _, width = shape = layer.tensors[0].shape
    if geometry.kernel != (1, 1) and geometry.strides == (1, 1):  # Winograd saves more
        return None
    filters, lanes = np.asarray(weights.value), lowering.lanes
    if not (algorithm := choose_algorithm(lowering, layer, filters.reshape(output_count, -1), width)):
        return None
    segments = lowering.get_float_blocked(x).get_segments()
    if not all(np.array_equal(segment.slots, np.arange(len(segment.slots))) for segment in segments):
        return None
    positions = list(product(segments, range(geometry.kernel[0]), range(geometry.kernel[1])))
    parts = [filters[:, segment.channels, y, x] for segment, y, x in positions]
    gemm = _PackedGemm(lowering.target, algorithm, parts, np.asarray(bias.value))
    output = lowering.allocate_blocked(gemm.block_count, shape, lowering.get_quant_params(layer.outputs[0]))
    slots, row_size = np.arange(output_count), math.ceil(width / algorithm.split_count)
    builder = EpilogueBuilder(lowering, layer, ChannelSegment(output, 0, slots, slots))
    (top, left, _, _), (dilation_y, dilation_x) = geometry.pads, geometry.dilations

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        taps = []
        for segment, y, x in positions:
            source = memory.get_feature_map(segment.storage, segment.first_block, image)
            origin = y * dilation_y - top, x * dilation_x - left
            taps.append(WindowTap(source, lanes, lowering.get_zero_pixel(), *origin, *geometry.strides))
        result = gemm.create_output(memory.get_feature_map(output, 0, image), builder.build(memory, image))
        return gemm.emit_calls(memory, taps, range(rows.start * row_size, rows.stop * row_size), result)

    inputs = [create_window_input(segment.storage, geometry) for segment in segments]
    step = lowering.add_row_step(output, inputs + builder.inputs, emit, filters[0].size / 2 + builder.cycles)
    step.weight_bytes, step.scratch_bytes = gemm.weight_bytes, gemm.scratch_bytes
    return BlockedView.from_slots(output, slots)


def lower_packed_matmul(lowering: CpuLowering, layer: Layer, op: FusedMatMul) -> RuleResult:
    """Return None if the weights or the number of rows vary, or if an ordinary GEMM is faster."""
    a, weights, bias, *residual = layer.inputs
    if weights.value is None or bias.value is None or isinstance(a.op, HintLength):
        return None
    (depth, output_count), lanes = weights.shape, lowering.lanes
    row_count = a.tensor.size // depth
    if not (algorithm := choose_algorithm(lowering, layer, weights.value.T, row_count)):
        return None
    if output_count % (algorithm.split_count * lanes):  # the stores are not masked
        return None
    gemm = _PackedGemm(lowering.target, algorithm, [weights.value.T], bias.value)
    result = StridedView.allocate(layer.tensors[0].shape)
    addresses = result.address, *map(lowering.get_address, (a, *residual))
    target, inputs, *addends = (FeatureMap(address, lanes, 1, row_count, -1, lanes) for address in addresses)
    epilogue = Epilogue(parameterize_epilogue(op.activations, lowering.target), next(iter(addends), None))
    row_scales = allocate_buffer(4 * row_count) if algorithm.split_count > 1 else None
    tap = WindowTap(inputs, depth, lowering.get_zero_pixel(), row_scales=row_scales)
    output = gemm.create_output(target, epilogue, output_count // lanes, row_scales)

    def emit(memory: TaskMemory, groups: range) -> Iterator[Call]:
        return gemm.emit_calls(memory, [tap], groups, output)

    group_count, cycles = math.ceil(row_count / algorithm.split_count), result.size * depth / 2 / lanes
    lowering.add_step(group_count, emit, cycles).row_alignment = algorithm.tile.pixels
    return result
