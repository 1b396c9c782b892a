"""Coalesces the axes of strided tensors into a few long loops, for the elementwise kernels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from besra.compiler.memory_planner import Address
from besra.compiler.views import StridedView
from besra.errors import require
from besra.graph import FLOAT, Operator
from besra.jit import Type, f32, i32, i64, u8, u16
from besra.kernels.arithmetic import parameterize_quantization
from besra.kernels.elementwise import OUTER_AXIS_COUNT, StridedOperand

ELEMENT_TYPES = {
    FLOAT: f32,
    np.dtype(np.float16): u16,
    np.dtype(bool): u8,
    np.dtype(np.uint8): u8,
    np.dtype(np.int8): Type("int", 8),
    np.dtype(np.int16): Type("int", 16),
    np.dtype(np.int32): i32,
    np.dtype(np.int64): i64,
}
"""The types that kernels can read and write."""

_MAX_MEMORY_ORDER_CALLS = 256  # above this, the kernel gets the longest loops, regardless of memory order
_MAX_CALL_COUNT = 2**14


class LoopNest(NamedTuple):
    """The operands of one call of an elementwise kernel."""

    op: Operator
    sources: tuple[StridedOperand, ...]
    output: StridedOperand
    sizes: tuple[int, int, int, int]
    """The trip counts, from the outermost loop to the innermost."""


class _Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """Of the output, then of each source."""


def build_loop_nests(op: Operator, sources: Sequence[StridedView], output: StridedView) -> Iterator[LoopNest]:
    """Yield one nest for each iteration of the outer loops that exceed the kernel's four."""
    tensors = [output, *(source.broadcast_to(output.shape) for source in sources)]
    *outer, inner = _coalesce_axes(tensors)
    outer = [_Loop(1, (0,) * len(tensors))] * (OUTER_AXIS_COUNT - len(outer)) + outer
    if math.prod(loop.size for loop in outer[:-OUTER_AXIS_COUNT]) > _MAX_MEMORY_ORDER_CALLS:
        outer.sort(key=lambda loop: loop.size)
    unrolled, outer = outer[:-OUTER_AXIS_COUNT], outer[-OUTER_AXIS_COUNT:]
    call_count = math.prod(loop.size for loop in unrolled)
    require(call_count <= _MAX_CALL_COUNT, f"a tensor of shape {list(output.shape)} has too many axes")
    sizes = outer[0].size, outer[1].size, outer[2].size, inner.size
    for position in itertools.product(*(range(loop.size) for loop in unrolled)):
        operands = []
        for index, tensor in enumerate(tensors):
            offset = sum(i * loop.strides[index] for i, loop in zip(position, unrolled, strict=True))
            base = Address(tensor.address.buffer, tensor.address.offset + offset * tensor.dtype.itemsize)
            s0, s1, s2, s3 = (loop.strides[index] for loop in (*outer, inner))
            element = ELEMENT_TYPES[tensor.dtype]
            operands.append(StridedOperand(base, s0, s1, s2, s3, _classify_stride(s3), element))
        yield LoopNest(parameterize_quantization(op), tuple(operands[1:]), operands[0], sizes)


def _coalesce_axes(tensors: Sequence[StridedView]) -> list[_Loop]:
    """Return the loops from the outermost to the innermost, in which the output has unit stride."""
    output, loops = tensors[0], list[_Loop]()
    for axis in output.axis_order:
        size = output.shape[axis]
        strides = tuple(tensor.strides[axis] for tensor in tensors)
        if loops and loops[-1].strides == tuple(stride * size for stride in strides):
            size *= loops.pop().size
        if size > 1:
            loops.append(_Loop(size, strides))
    if not loops or loops[-1].strides[0] != 1:
        loops.append(_Loop(1, (1,) * len(tensors)))
    return loops


def _classify_stride(stride: int) -> Literal["contiguous", "broadcast", "strided"]:
    return "contiguous" if stride == 1 else "strided" if stride else "broadcast"
