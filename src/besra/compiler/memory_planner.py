"""Symbolic buffers and addresses, and the liveness-based planner that packs the buffers into one arena."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from besra.devices.cpu import ALIGNMENT
from besra.graph import Array

OVERREAD_BYTES = 4096
"""The padding at the end of the arena. A convolution's last tile may read this far past its input."""


@dataclass(eq=False)
class Buffer:
    """A region of the arena, a constant, or the input or output array that is bound to `symbol`."""

    size: int
    constant: Array | None = field(default=None, repr=False)
    symbol: str | None = None
    allows_overread: bool = False
    """Whether kernels may read past its end, which is safe only in the arena."""
    location: "Address | None" = None
    """Set if this buffer has become a part of a larger one."""

    @property
    def is_in_arena(self) -> bool:
        return self.constant is None and self.symbol is None and self.location is None


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0
    """In bytes."""

    def advance_words(self, count: int) -> "Address":
        """Return the address `count` 32-bit words further."""
        return Address(self.buffer, self.offset + 4 * count)

    def resolve(self) -> "Address":
        """Return the same address in the outermost buffer that contains it."""
        outer = self.buffer.location
        return Address(outer.buffer, outer.offset + self.offset).resolve() if outer else self


def allocate_buffer(size: int) -> Address:
    """Return the address of `size` new bytes in the arena."""
    return Address(Buffer(size))


def add_constant(array: Array) -> Address:
    """Return the address of `array` in the constant pool."""
    return Address(Buffer(array.nbytes, constant=array))


@dataclass(eq=False)
class OffsetTable:
    """An indirection table: a constant array of int32 offsets from `origin`, in units of `itemsize` bytes.

    Its entries may point into several buffers, so their values are known only after arena planning.
    """

    origin: Address
    parts: list[tuple[Address, Array]]
    """Each base address, with offsets from it."""
    itemsize: int = 4
    positions: Array | None = None
    """The table index of each offset in `parts`, if they are not in order."""

    @classmethod
    def from_entries(cls, origin: Address, bases: Sequence[Address], offsets: Array, itemsize: int) -> Self:
        """Return a table whose entry i points `offsets[i]` items past `bases[i]`."""
        positions: dict[Address, list[int]] = {}
        for index, base in enumerate(bases):
            positions.setdefault(base, []).append(index)
        parts = [(base, offsets[indices]) for base, indices in positions.items()]
        return cls(origin, parts, itemsize, np.concatenate(list(positions.values())))

    def resolve(self, arena_offsets: Mapping[Buffer, int]) -> Array:
        def get_index(address: Address) -> int:
            return (arena_offsets[address.buffer] + address.offset) // self.itemsize

        parts = [offsets + (get_index(base) - get_index(self.origin)) for base, offsets in self.parts]
        entries = np.concatenate(parts).astype(np.int32)
        return entries if self.positions is None else entries[self.positions.argsort()]


def get_buffers(argument: Any) -> Iterable[Buffer]:
    """Return the buffers that a kernel can access through one of its arguments."""
    if isinstance(argument, OffsetTable):
        return [base.buffer for base, _ in argument.parts]
    return [argument.resolve().buffer] if isinstance(argument, Address) else []


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_arena(lifetimes: Mapping[Buffer, range]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, by first fit in order of decreasing size."""
    buffers = sorted(lifetimes, key=lambda buffer: -buffer.size)
    sizes = np.array([align_size(buffer.size) for buffer in buffers], np.int64)
    starts = np.array([lifetimes[buffer].start for buffer in buffers], np.int32)
    stops = np.array([lifetimes[buffer].stop for buffer in buffers], np.int32)
    offsets = np.zeros_like(sizes)
    for index, size in enumerate(sizes):
        conflicts = np.flatnonzero((starts[:index] < stops[index]) & (starts[index] < stops[:index]))
        conflicts = conflicts[np.argsort(offsets[conflicts])]
        # There is a gap, possibly empty, below each conflicting buffer, and an unbounded one above them all.
        gaps = np.maximum.accumulate(np.append(0, offsets[conflicts] + sizes[conflicts]))
        fits = np.append(gaps[:-1] + size <= offsets[conflicts], True)
        offsets[index] = gaps[fits.argmax()]
    end = int((offsets + sizes).max(initial=0))
    return dict(zip(buffers, offsets.tolist(), strict=True)), end + OVERREAD_BYTES
