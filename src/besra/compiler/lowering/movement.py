"""Data movement operators. Most become a new view of the same memory, and need no step."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.loops import ELEMENT_TYPES
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import NHWC, BlockedView, ChannelSegment, StridedView
from besra.graph import FLOAT, Array, Layer
from besra.graph import operators as ops
from besra.jit import Call
from besra.kernels.depth_to_space import interleave_phases

_MAX_GATHER_RUNS = 256  # each run of consecutive indices is a separate call
_MAX_PHASES_PER_AXIS = 8  # the kernel unrolls them


def lower_movement(lowering: Lowering, layer: Layer, op: ops.Movement) -> RuleResult:
    if layer.tensors[0].dtype not in ELEMENT_TYPES:
        return None
    if any(pin.value is None for pin in layer.inputs[1:]):
        return None
    constants = [pin and pin.value for pin in layer.slots[1:]]
    return _lower_channel_selection(lowering, layer, constants) or _lower_strided(lowering, layer, constants)


def lower_depth_to_space(lowering: Lowering, layer: Layer, op: ops.DepthToSpace, span: int = 1) -> RuleResult:
    """Keep a feature map blocked, so that the layers around it can be fused and skip rows."""
    shape, size, lanes = layer.tensors[0].shape, op.blocksize, lowering.lanes
    if not lowering.is_blocked(layer.inputs[0]) or shape[1] < lanes or size > _MAX_PHASES_PER_AXIS:
        return lower_movement(lowering, layer, op)
    x, block_count = lowering.get_float_blocked(layer.inputs[0]), math.ceil(shape[1] / lanes)
    channels = op.run_reference(np.arange(x.shape[1]).reshape(1, -1, 1, 1)).reshape(shape[1], -1).T
    slots = np.add.outer(np.arange(len(channels)) * block_count * lanes, np.arange(shape[1]))
    layout = ChannelSegment(x.first_storage, 0, channels.ravel(), slots.ravel())
    storage, first_block, *_ = lowering.match_layout(x, layout, len(channels) * block_count)
    output = lowering.allocate_blocked(block_count, shape)

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        maps = memory.get_feature_map(storage, first_block, image), memory.get_feature_map(output, 0, image)
        yield interleave_phases(*maps, block_count, rows.start, rows.stop, span, size)

    source = StepInput(storage, lambda rows: range(rows.start // size, rows[-1] // size + 1))
    lowering.add_row_step(output, [source], emit, cycles_per_vector=2)
    return BlockedView.from_slots(output, np.arange(shape[1]))


def lower_concat(lowering: Lowering, layer: Layer, op: ops.Concat, moves_inputs: bool = False) -> RuleResult:
    """With `moves_inputs`, an input that has the layout of its slice of the result is computed there."""
    shape, dtype = layer.tensors[0].shape, layer.tensors[0].dtype
    axis, sources = op.axis % len(shape), list(map(lowering.get_view, layer.inputs))
    if dtype not in ELEMENT_TYPES:
        return None
    if axis == 1 and any(map(lowering.is_blocked, layer.inputs)):
        return BlockedView(tuple(x for pin in layer.inputs for x in lowering.get_blocked(pin).locations))
    largest = max(sources, key=lambda x: math.prod(x.shape))
    axis_order = largest.axis_order if isinstance(largest, StridedView) else NHWC
    result = StridedView.allocate(shape, dtype, () if layer.outputs[0] in lowering.outputs else axis_order)
    boundaries = accumulate((x.shape[axis] for x in sources), initial=0)
    for x, (start, stop) in zip(sources, pairwise(boundaries), strict=True):
        part = result.slice_axis(axis, start, stop)
        if moves_inputs and isinstance(x, StridedView) and x.is_relocatable and _have_same_strides(x, part):
            x.address.buffer.location = part.address
        else:
            lowering.emit_copy(x, part)
    return result


def _have_same_strides(a: StridedView, b: StridedView) -> bool:
    return all(size == 1 or i == j for size, i, j in zip(a.shape, a.strides, b.strides, strict=True))


def _lower_channel_selection(lowering: Lowering, layer: Layer, constants: list[Any]) -> RuleResult:
    """Evaluate the operator on channel indices, if it moves nothing but entire channels."""
    x = layer.inputs[0]
    match layer.op:
        case ops.Split(axis) | ops.Gather(axis):
            is_selection = axis in (1, -3) and len(layer.tensors[0].shape) == 4
        case ops.Slice() as op:
            slices = enumerate(op.get_slices(x.shape, *constants))
            is_selection = all(axis == 1 or part == slice(0, x.shape[axis], 1) for axis, part in slices)
        case op:
            is_selection = isinstance(op, ops.ChannelShuffle) and x.tensor.dtype == FLOAT
    if not is_selection or not (lowering.is_blocked(x) or isinstance(layer.op, ops.ChannelShuffle)):
        return None
    selections = layer.op.evaluate(np.arange(x.shape[1]).reshape(1, -1, 1, 1), *constants)
    return [lowering.get_blocked(x).select_channels(channels.ravel()) for channels in selections]


def _lower_strided(lowering: Lowering, layer: Layer, constants: list[Any]) -> RuleResult:
    x, shape = lowering.get_strided(layer.inputs[0]), layer.tensors[0].shape
    match layer.op:
        case ops.Reshaping():
            return lowering.reshape(x, shape)
        case ops.Expand():
            return x.broadcast_to(shape)
        case ops.Transpose(perm):
            return x.transpose(perm or range(len(shape))[::-1])
        case ops.Slice() as op:
            for axis, part in enumerate(op.get_slices(x.shape, *constants)):
                x = x.slice_axis(axis, part.start, part.stop, part.step)
            return x
        case ops.Split(axis):
            boundaries = accumulate((tensor.shape[axis] for tensor in layer.tensors), initial=0)
            return [x.slice_axis(axis, start, stop) for start, stop in pairwise(boundaries)]
        case ops.Gather(axis):
            gathered = _gather_runs(lowering, x, axis % len(x.shape), np.ravel(constants) % x.shape[axis])
            return gathered and lowering.reshape(gathered, shape)
        case ops.SpaceToDepth(size):
            x = x.split_axis(3, size).split_axis(2, size).transpose((0, 3, 5, 1, 2, 4))
        case ops.DepthToSpace(size, "CRD"):
            x = x.split_axis(1, size).split_axis(1, size).transpose((0, 1, 4, 2, 5, 3))
        case ops.DepthToSpace(size, "DCR"):
            x = x.split_axis(1, shape[1]).split_axis(1, size).transpose((0, 3, 4, 1, 5, 2))
        case _:
            return None
    return lowering.reshape(x, shape)


def _gather_runs(lowering: Lowering, x: StridedView, axis: int, indices: Array) -> StridedView | None:
    boundaries = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    if len(boundaries) > _MAX_GATHER_RUNS:
        return None
    runs = [x.slice_axis(axis, int(indices[i]), int(indices[j - 1]) + 1) for i, j in pairwise(boundaries)]
    if len(runs) == 1:
        return runs[0]
    shape = *x.shape[:axis], len(indices), *x.shape[axis + 1 :]
    result = StridedView.allocate(shape, x.dtype, x.axis_order)
    for run, (start, stop) in zip(runs, pairwise(boundaries), strict=True):
        lowering.emit_copy(run, result.slice_axis(axis, start, stop))
    return result


def lower_pad(lowering: Lowering, layer: Layer, op: ops.Pad) -> RuleResult:
    has_dynamic_operands = any(pin.value is None for pin in layer.inputs[1:])
    if op.mode != "constant" or has_dynamic_operands or layer.tensors[0].dtype not in ELEMENT_TYPES:
        return None
    x = lowering.get_strided(layer.inputs[0])
    pads, value, axes = [pin and pin.value for pin in [*layer.slots[1:], None, None][:3]]
    fill_value = np.array(0 if value is None else value.item(), x.dtype)
    widths = op.get_pad_widths(len(x.shape), np.asarray(pads), axes)
    for axis, (before, after) in enumerate(widths):  # negative padding crops
        x = x.slice_axis(axis, max(0, -before), x.shape[axis] + min(0, after))
    result = interior = StridedView.allocate(layer.tensors[0].shape, x.dtype, x.axis_order)
    for axis, (before, after) in enumerate(widths):
        start, stop = max(0, before), result.shape[axis] - max(0, after)
        for border in (interior.slice_axis(axis, 0, start), interior.slice_axis(axis, stop)):
            lowering.emit_copy(lowering.add_constant_tensor(fill_value), border)
        interior = interior.slice_axis(axis, start, stop)
    lowering.emit_copy(x, interior)
    return result
