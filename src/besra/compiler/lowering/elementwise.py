"""Elementwise operators."""

from collections.abc import Iterator

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.loops import ELEMENT_TYPES, build_loop_nests
from besra.compiler.steps import StepInput, TaskMemory, get_row_address
from besra.compiler.views import BlockedBuffer, BlockedView, ChannelSegment, StridedView
from besra.graph import FLOAT, Layer, Operator, Pin
from besra.graph import operators as ops
from besra.jit import Call
from besra.kernels.arithmetic import FORMULAS, INTEGER_FORMULAS

_Operand = ChannelSegment | StridedView


def lower_elementwise(lowering: Lowering, layer: Layer, op: Operator) -> RuleResult:
    dtypes = [pin.tensor.dtype for pin in layer.inputs + layer.outputs]
    formulas = FORMULAS if any(dtype.kind == "f" for dtype in dtypes) else INTEGER_FORMULAS
    # An integer raised to a float power would lose digits.
    is_inexact = isinstance(op, ops.Pow) and dtypes[0].kind != "f"
    if type(op) not in formulas or not ELEMENT_TYPES.keys() >= set(dtypes) or is_inexact:
        return None
    shape, dtype = layer.tensors[0].shape, dtypes[-1]
    full_inputs = [pin for pin in layer.inputs if pin.shape == shape and pin.value is None]
    is_channelwise = all(pin in full_inputs or _is_per_channel(pin) for pin in layer.inputs)
    if dtype == FLOAT and is_channelwise and any(map(lowering.is_blocked, full_inputs)):
        return _lower_blocked(lowering, layer, full_inputs)
    sources = list(map(lowering.get_strided, layer.inputs))
    axis_order = lowering.get_strided(full_inputs[0]).axis_order if full_inputs else ()
    lowering.add_elementwise_step(op, sources, result := StridedView.allocate(shape, dtype, axis_order))
    return result


def _is_per_channel(pin: Pin) -> bool:
    return pin.shape[-2:] in ((), (1,), (1, 1)) and pin.tensor.dtype == FLOAT


def _lower_blocked(lowering: Lowering, layer: Layer, full_inputs: list[Pin]) -> BlockedView:
    """Compute block by block, so that the channels keep the slots that they have in `full_inputs[0]`."""
    shape, lanes = layer.tensors[0].shape, lowering.lanes
    x = lowering.get_float_blocked(full_inputs[0])
    if len(set(layer.inputs)) > 1:
        x = lowering.unalias_channels(x)

    def get_operand(pin: Pin, segment: ChannelSegment) -> _Operand:
        if pin == full_inputs[0]:
            return segment
        if pin.value is not None and pin.value.size in (1, pin.shape[-3:][0] if pin.shape else 1):
            values = segment.pack_by_slot(np.broadcast_to(pin.value.ravel(), shape[1]))
            return lowering.add_constant_tensor(values.reshape(1, -1, lanes, 1, 1))
        if pin in full_inputs:
            return lowering.match_layout(lowering.get_float_blocked(pin), segment, segment.block_count)
        per_channel = lowering.emit_reorder(lowering.get_strided(pin).broadcast_to((*shape[:2], 1, 1)))
        storage, first_block, _, _ = lowering.match_layout(per_channel, segment, segment.block_count)
        return storage.materialize().slice_axis(1, first_block, first_block + segment.block_count)

    def lower_segment(segment: ChannelSegment, output: BlockedBuffer) -> None:
        operands = [get_operand(pin, segment) for pin in layer.inputs]
        storages = [operand.storage for operand in operands if isinstance(operand, ChannelSegment)]
        tensors = [segment._replace(storage=output, first_block=0), *operands]

        def get_tile(memory: TaskMemory, x: _Operand, image: int, rows: range) -> StridedView:
            if isinstance(x, StridedView):
                return x.slice_axis(0, image, image + 1) if x.shape[0] > 1 else x
            feature_map = memory.get_feature_map(x.storage, x.first_block, image)
            tile_shape = (1, segment.block_count, lanes, 1, len(rows) * shape[3])
            strides = (0, feature_map.block_stride, 1, 0, lanes)
            return StridedView(get_row_address(feature_map, rows.start), tile_shape, strides, lowering.dtype)

        def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
            for tile_rows in memory.split_at_wraparound(rows, output, *storages):
                result, *sources = (get_tile(memory, tensor, image, tile_rows) for tensor in tensors)
                yield from map(lowering.emit_loop_nest, build_loop_nests(layer.op, sources, result))

        lowering.add_row_step(output, list(map(StepInput, storages)), emit, cycles_per_vector=3)

    return lowering.map_segments(x, lower_segment)
