"""Packs the first bytes of several buffers into one, so that a single download suffices."""

from dataclasses import dataclass

from besra.jit import I32Ptr, Int, kernel
from besra.jit.gpu_intrinsics import grid_stride_range

VECTOR_BYTES = 16


@dataclass(frozen=True)
class BufferPrefix:
    source: I32Ptr
    vector_count: Int


@kernel
def pack_prefixes(prefixes: tuple[BufferPrefix, ...], packed: I32Ptr) -> None:
    lanes, target = VECTOR_BYTES // 4, packed
    for prefix in prefixes:
        for index in grid_stride_range(prefix.vector_count):
            target.assume_aligned()[index * lanes] = prefix.source.assume_aligned().load(index * lanes, lanes)
        target = target + prefix.vector_count * lanes
