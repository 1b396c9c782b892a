"""Channelwise window operators: depthwise convolution, pooling and resizing."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.conv import EpilogueBuilder
from besra.compiler.memory_planner import Address
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView, ChannelSegment
from besra.graph import Layer
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv
from besra.graph.operators.windows import Geometry
from besra.kernels.feature_map import QUANT_MIN, Epilogue, FeatureMap
from besra.kernels.interpolation import InterpolationTable
from besra.kernels.windows import DepthwiseReduction, MaxReduction, MeanReduction, WindowAxis

_MAX_WINDOW_EXTENT = 32  # the code of a sliding window grows with its area
_MAX_CHANNEL_MULTIPLIER = 8  # each input is copied that often; more outputs fill the vectors of a GEMM

_Pool: TypeAlias = ops.MaxPool | ops.AveragePool
_Reduction: TypeAlias = DepthwiseReduction | MaxReduction | MeanReduction
_WindowArguments: TypeAlias = tuple[
    FeatureMap, int, Address, int, int, WindowAxis, WindowAxis, _Reduction, Epilogue, FeatureMap
]
_ResizeArguments: TypeAlias = tuple[FeatureMap, int, InterpolationTable, InterpolationTable, FeatureMap]


class WindowOperands(NamedTuple):
    """One segment of a depthwise convolution or a pooling layer."""

    input: BlockedBuffer
    output: BlockedBuffer
    geometry: Geometry
    epilogue: EpilogueBuilder
    get_arguments: Callable[[TaskMemory, int], _WindowArguments]
    """Returns, for an image index, the leading arguments that every device's kernel takes."""


class ResizeOperands(NamedTuple):
    """One segment of a resize. `get_arguments` is as in `WindowOperands`."""

    input: StepInput
    output: BlockedBuffer
    is_linear: bool
    get_arguments: Callable[[TaskMemory, int], _ResizeArguments]


AddWindowStep: TypeAlias = Callable[[Lowering, WindowOperands], None]
AddResizeStep: TypeAlias = Callable[[Lowering, ResizeOperands], None]


def get_window_axes(geometry: Geometry) -> tuple[WindowAxis, WindowAxis]:
    y_axis, x_axis = map(WindowAxis, geometry.kernel, geometry.strides, geometry.dilations)
    return y_axis, x_axis


def fits_extent(geometry: Geometry, max_extent: int = _MAX_WINDOW_EXTENT) -> bool:
    return all(axis.extent <= max_extent for axis in get_window_axes(geometry))


def add_padding_row(lowering: Lowering, storage: BlockedBuffer, is_lowest: bool = False) -> Address:
    """Add a constant row of zeros, or of the lowest value, in the encoding of `storage`."""
    value: Any = np.float32(-np.inf if is_lowest else 0)
    if storage.quant_params:
        value = np.uint8(0 if is_lowest else -np.asarray(storage.quant_params.buffer.constant)[QUANT_MIN])
    return lowering.add_constant(np.full(storage.row_size, value))


def lower_depthwise(add_step: AddWindowStep, lowering: Lowering, layer: Layer, op: FusedConv) -> RuleResult:
    """Return None for a convolution that needs a GEMM."""
    x, weights, bias = layer.inputs[:3]
    geometry = op.conv.resolve_geometry(x.shape, weights.shape[2:])
    multiplier = weights.shape[0] // op.conv.group
    max_multiplier = _MAX_CHANNEL_MULTIPLIER if op.conv.group > 1 else 1
    if weights.shape[1] != 1 or multiplier > max_multiplier or not fits_extent(geometry):
        return None
    source = lowering.get_blocked(x).select_channels(np.arange(x.shape[1]).repeat(multiplier))
    taps = np.column_stack([np.asarray(bias.value), np.asarray(weights.value).reshape(weights.shape[0], -1)])

    def create_reduction(segment: ChannelSegment) -> DepthwiseReduction:
        return DepthwiseReduction(lowering.add_constant(segment.pack_by_slot(taps)))

    return _lower_window(add_step, lowering, lowering.unalias_channels(source), geometry, create_reduction)


def lower_pool(add_step: AddWindowStep, lowering: Lowering, layer: Layer, op: _Pool) -> RuleResult:
    (x,) = layer.inputs
    geometry = op.resolve_geometry(x.shape, op.kernel_shape)
    if not fits_extent(geometry):
        return None
    reduction: _Reduction = MaxReduction()
    if isinstance(op, ops.AveragePool):
        reduction = MeanReduction(lowering.add_constant(1 / op.compute_divisors(x.shape)))
    return _lower_window(add_step, lowering, lowering.get_blocked(x), geometry, lambda _: reduction)


def _lower_window(
    add_step: AddWindowStep,
    lowering: Lowering,
    x: BlockedView,
    geometry: Geometry,
    create_reduction: Callable[[ChannelSegment], _Reduction],
) -> BlockedView:
    is_max_pool = isinstance(lowering.layer.op, ops.MaxPool)
    if any(params and params.buffer.is_in_arena for params in x.quant_params):
        x = lowering.dequantize(x)  # a dynamic zero point rules out a constant padding row

    def lower_segment(segment: ChannelSegment, output: BlockedBuffer) -> None:
        padding = add_padding_row(lowering, segment.storage, is_max_pool)
        window = padding, *geometry.pads[:2], *get_window_axes(geometry), create_reduction(segment)
        epilogue = EpilogueBuilder(lowering, lowering.layer, segment._replace(storage=output))

        def get_arguments(memory: TaskMemory, image: int) -> _WindowArguments:
            source = memory.get_feature_map(segment.storage, segment.first_block, image)
            result = memory.get_feature_map(output, 0, image)
            return source, output.block_count, *window, epilogue.build(memory, image), result

        add_step(lowering, WindowOperands(segment.storage, output, geometry, epilogue, get_arguments))

    return lowering.map_segments(x, lower_segment, keeps_values=is_max_pool)


def lower_resize(add_step: AddResizeStep, lowering: Lowering, layer: Layer, op: ops.Resize) -> RuleResult:
    scales, sizes = [pin and pin.value for pin in [*layer.slots[1:], None][:2]]
    y_taps, x_taps = op.compute_taps(layer.inputs[0].shape, scales, sizes)
    y_table, x_table = (
        InterpolationTable(*map(lowering.add_constant, (low.astype(np.int32), high.astype(np.int32), weight)))
        for low, high, weight in (y_taps, x_taps)
    )

    def get_receptive_rows(rows: range) -> range:
        return range(int(y_taps.low[rows.start]), int(y_taps.high[rows[-1]]) + 1)

    def lower_segment(segment: ChannelSegment, output: BlockedBuffer) -> None:
        def get_arguments(memory: TaskMemory, image: int) -> _ResizeArguments:
            source = memory.get_feature_map(segment.storage, segment.first_block, image)
            return source, output.block_count, y_table, x_table, memory.get_feature_map(output, 0, image)

        step_input = StepInput(segment.storage, get_receptive_rows)
        add_step(lowering, ResizeOperands(step_input, output, op.mode == "linear", get_arguments))

    return lowering.map_segments(lowering.get_blocked(layer.inputs[0]), lower_segment, op.mode == "nearest")
