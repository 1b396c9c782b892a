"""Resolves the buffers and offset tables in kernel arguments to offsets in the arena or the constant pool."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from besra.compiler.memory_planner import Address, Buffer, OffsetTable, align_size, get_buffers, plan_arena
from besra.compiler.steps import HostStep, ScheduledStage
from besra.compiler.views import StridedView
from besra.devices import Device, Symbol
from besra.graph import Array
from besra.jit import Call
from besra.runtime.plan import ARENA, CONSTANTS, BufferView
from besra.support.memory import release_memory

_TRIM_INTERVAL_BYTES = 2**23
_SAMPLE_SIZE = 61  # elements of a constant that are hashed; only a match is compared in full


class Linker:
    def __init__(self, stages: Sequence[ScheduledStage], release_indices: Sequence[int]) -> None:
        """Plan the arena. For `release_indices`, see `Schedule`."""
        lifetimes: dict[Buffer, range] = {}
        for index, (stage, release_index) in enumerate(zip(stages, release_indices, strict=True)):
            for buffer in _get_stage_buffers(stage):
                if buffer.is_in_arena:
                    lifetime = lifetimes.get(buffer, range(index, index))
                    lifetimes[buffer] = range(lifetime.start, max(lifetime.stop, release_index))
        self._arena_offsets, self.arena_bytes = plan_arena(lifetimes)
        self._constant_offsets: dict[Buffer | OffsetTable, int] = {}
        self._offsets_by_sample: dict[tuple[int, bytes], int] = {}
        self._constants: dict[int, Array] = {}
        """By offset in the constant pool."""
        self._constant_bytes = 0

    def link_call(self, call: Call) -> Call:
        first, last = map(self.link_argument, call.skip_if_equal)
        arguments = list(map(self.link_argument, call.arguments))
        return call._replace(arguments=arguments, skip_if_equal=(first, last))

    def link_argument(self, argument: Any) -> Symbol | int:
        if isinstance(argument, OffsetTable):
            return Symbol(CONSTANTS, self._intern_constant(argument))
        return self.link_address(argument) if isinstance(argument, Address) else argument

    def link_address(self, address: Address) -> Symbol:
        buffer, offset = address.resolve()
        if buffer.is_in_arena:
            return Symbol(ARENA, self._arena_offsets[buffer] + offset)
        if buffer.symbol:
            return Symbol(buffer.symbol, offset)
        return Symbol(CONSTANTS, self._intern_constant(buffer) + offset)

    def link_view(self, x: StridedView) -> BufferView:
        return BufferView(self.link_address(x.address), x.shape, x.dtype.str)

    def pack_constants(self, device: Device) -> Array:
        """Return the constant pool, and end linking. Arrays without other owners are freed as it fills."""
        self._constant_offsets.clear()
        memory = device.allocate(self._constant_bytes)
        while self._constants:
            offset, array = self._constants.popitem()
            np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
            if offset // _TRIM_INTERVAL_BYTES < (offset + array.nbytes) // _TRIM_INTERVAL_BYTES:
                del array
                release_memory()
        return memory

    def _intern_constant(self, x: Buffer | OffsetTable) -> int:
        """Return the offset of `x` in the constant pool, to which its first use appends it."""
        if x not in self._constant_offsets:
            array = x.resolve(self._arena_offsets) if isinstance(x, OffsetTable) else np.asarray(x.constant)
            self._constant_offsets[x] = self._intern_array(array)
        return self._constant_offsets[x]

    def _intern_array(self, array: Array) -> int:
        """Equal arrays, such as the weights that several layers share, get one offset."""
        key = array.nbytes, array.flat[:: 1 + array.size // _SAMPLE_SIZE].tobytes()
        offset = self._offsets_by_sample.get(key)
        if offset is None or not _have_equal_bytes(array, self._constants[offset]):
            offset = self._offsets_by_sample[key] = self._constant_bytes
            self._constants[offset] = array
            self._constant_bytes += align_size(array.nbytes)
        return offset


def _have_equal_bytes(a: Array, b: Array) -> bool:
    return a is b or a.tobytes() == b.tobytes()


def _get_stage_buffers(stage: ScheduledStage) -> Iterable[Buffer]:
    if isinstance(stage, HostStep):
        views = (x for x in (*stage.operands, *stage.results) if isinstance(x, StridedView))
        return (x.address.resolve().buffer for x in views)
    arguments = (x for task in stage for _, call in task for x in (*call.arguments, *call.skip_if_equal))
    return (buffer for argument in arguments for buffer in get_buffers(argument))
