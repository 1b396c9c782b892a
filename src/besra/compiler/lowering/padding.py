"""The operators on padded tensors."""

import math
from itertools import pairwise

import numpy as np

from besra.compiler.lowering.context import Lowering, LoweringRules, RuleResult
from besra.compiler.memory_planner import Address, allocate_buffer
from besra.compiler.views import StridedView
from besra.graph import Layer, Pin
from besra.graph.operators import padding as ops
from besra.jit import Type
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels import padding as kernels
from besra.kernels.padding import MaskChunks, PaddedArray
from besra.support.integers import next_power_of_two

_MIN_CHUNK_SIZE = 64


def get_length_hint(lowering: Lowering, pin: Pin, axis: int = 0) -> Address | None:
    """Return the address of an int64 if only that many entries of `axis` of `pin` need to be processed."""
    is_hinted = pin.op == ops.HintLength(axis % len(pin.shape)) and pin.value is None
    return lowering.get_address(pin.layer.inputs[1]) if is_hinted else None


def _describe_array(x: StridedView, axis: int) -> PaddedArray:
    """Copying needs only the size of an element, so one kernel serves all types of that size."""
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return PaddedArray(x.address, *sizes, Type("int", 8 * x.dtype.itemsize))


def _get_array(lowering: Lowering, pin: Pin, axis: int) -> PaddedArray:
    return _describe_array(lowering.make_contiguous(lowering.get_view(pin)), axis)


def _concatenate(lowering: Lowering, parts: list[Pin], stops: list[Pin], axis: int) -> StridedView:
    (result,), lanes = lowering.allocate_outputs(), lowering.target.lanes
    bounds = pairwise([lowering.add_constant(np.zeros(1, np.int64)), *map(lowering.get_address, stops)])
    calls = [
        limit_grid(
            kernels.copy_entries(
                _get_array(lowering, pin, axis), _describe_array(result, axis), *span, lanes
            ),
            pin.tensor.size,
        )
        for pin, span in zip(parts, bounds, strict=True)
    ]
    lowering.add_unpartitioned_step(*calls)
    return result


def _lower_pad_axis(lowering: Lowering, layer: Layer, op: ops.PadAxis) -> RuleResult:
    x, length, *fill = layer.inputs
    if not fill and op.capacity <= x.shape[op.axis]:
        return lowering.get_strided(x).slice_axis(op.axis, 0, op.capacity)
    result = _concatenate(lowering, [x], [length], op.axis)
    if fill:
        start, value = map(lowering.get_address, (length, *fill))
        call = kernels.fill_entries(_describe_array(result, op.axis), start, value, lowering.target.lanes)
        lowering.add_unpartitioned_step(limit_grid(call, result.size))
    return result


def _lower_unpad_axis(lowering: Lowering, layer: Layer, op: ops.UnpadAxis) -> RuleResult:
    return list(map(lowering.get_view, layer.inputs))


def _lower_hint(lowering: Lowering, layer: Layer, op: ops.HintLength) -> RuleResult:
    return lowering.get_view(layer.inputs[0])


def _lower_concat(lowering: Lowering, layer: Layer, op: ops.ConcatPadded) -> RuleResult:
    count = len(layer.inputs) // 2
    return _concatenate(lowering, layer.inputs[:count], layer.inputs[count:], op.axis)


def _lower_gather(lowering: Lowering, layer: Layer, op: ops.GatherPadded) -> RuleResult:
    (result,), source = lowering.allocate_outputs(), _get_array(lowering, layer.inputs[0], op.axis)
    length, indices, count = map(lowering.get_address, layer.inputs[1:])
    index_flag = lowering.add_error_flag(f"indices [{{}}] are out of bounds for axis {op.axis}")
    empty_flag = lowering.add_error_flag(f"{{}} indices are out of bounds, as axis {op.axis} is empty")
    lanes = min(lowering.target.lanes, next_power_of_two(source.inner_size))
    target = _describe_array(result, op.axis)
    call = kernels.gather_entries(source, length, indices, count, target, index_flag, empty_flag, lanes)
    lowering.add_unpartitioned_step(limit_grid(call, result.size))
    return result


def _lower_find_nonzero(lowering: Lowering, layer: Layer, op: ops.FindNonZero) -> RuleResult:
    (mask,), (indices, count) = layer.inputs, lowering.allocate_outputs()
    # The prefix sum is serial, so this balances its length against that of a chunk.
    chunk_size = max(_MIN_CHUNK_SIZE, next_power_of_two(math.isqrt(indices.size)))
    chunk_count = math.ceil(indices.size / chunk_size)
    starts = allocate_buffer(4 * (chunk_count + 1))
    chunks = MaskChunks(lowering.get_address(mask), indices.size, chunk_size, chunk_count, starts)
    lowering.add_unpartitioned_step(
        limit_grid(kernels.count_true_elements(chunks, lowering.target.lanes), chunk_count),
        kernels.sum_chunk_counts(chunks, count.address),
        limit_grid(kernels.write_true_indices(chunks, indices.address), chunk_count),
    )
    return [indices, count]


def _lower_unravel(lowering: Lowering, layer: Layer, op: ops.UnravelIndices) -> RuleResult:
    (indices, count), (result,) = map(lowering.get_address, layer.inputs), lowering.allocate_outputs()
    (rank, capacity), shape = result.shape, lowering.add_constant(np.array(op.shape, np.int32))
    call = kernels.unravel_flat_indices(indices, count, capacity, shape, result.address, rank)
    lowering.add_unpartitioned_step(limit_grid(call, capacity))
    return result


def _lower_check_length(lowering: Lowering, layer: Layer, op: ops.CheckLength) -> RuleResult:
    (length, limit), (result,) = map(lowering.get_address, layer.inputs), lowering.allocate_outputs()
    error_flag = lowering.add_error_flag(op.message)
    lowering.add_unpartitioned_step(kernels.check_length(length, limit, result.address, error_flag))
    return result


def _lower_widen_floats(lowering: Lowering, layer: Layer, op: ops.WidenFloats) -> RuleResult:
    (result,), source = lowering.allocate_outputs(), lowering.get_address(*layer.inputs)
    call = kernels.widen_floats(source, result.address, result.size)
    lowering.add_unpartitioned_step(limit_grid(call, result.size))
    return result


PADDING_RULES: LoweringRules = {
    ops.PadAxis: _lower_pad_axis,
    ops.UnpadAxis: _lower_unpad_axis,
    ops.HintLength: _lower_hint,
    ops.ConcatPadded: _lower_concat,
    ops.GatherPadded: _lower_gather,
    ops.FindNonZero: _lower_find_nonzero,
    ops.UnravelIndices: _lower_unravel,
    ops.CheckLength: _lower_check_length,
    ops.WidenFloats: _lower_widen_floats,
}
