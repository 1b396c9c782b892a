"""The two memory layouts of a tensor.

`StridedView` is any tensor, as in NumPy, and makes transposes, slices and most reshapes free.
`BlockedView` is an NCHWc feature map with per-channel indirection, and makes concat, split and shuffle free.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from besra.compiler.memory_planner import Address, Buffer
from besra.graph import FLOAT, Array, Shape

NHWC = (0, 2, 3, 1)
"""The `axis_order` of a channels-last tensor."""


@dataclass(frozen=True)
class StridedView:
    address: Address
    shape: Shape
    strides: tuple[int, ...]
    """In elements."""
    dtype: np.dtype[Any] = FLOAT

    @classmethod
    def allocate(
        cls, shape: Shape, dtype: np.dtype[Any] = FLOAT, order: Sequence[int] = (), symbol: str | None = None
    ) -> "StridedView":
        """Return a view of a new buffer. `order` lists the axes from the outermost to the innermost."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], size = size, size * shape[axis]
        return cls(Address(Buffer(size * dtype.itemsize, symbol=symbol)), shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axis_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_contiguous(self) -> bool:
        return self._create_dummy_array().flags.c_contiguous

    @property
    def is_relocatable(self) -> bool:
        """Whether the view fills a buffer that may still move into an output array or a larger buffer."""
        buffer, is_dense = self.address.buffer, self.transpose(self.axis_order).is_contiguous
        fills_buffer = is_dense and buffer.size == self.size * self.dtype.itemsize
        return fills_buffer and buffer.is_in_arena and not buffer.allows_overread

    def transpose(self, axes: Sequence[int]) -> "StridedView":
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def slice_axis(self, axis: int, start: int, stop: int | None = None, step: int = 1) -> "StridedView":
        indices = range(self.shape[axis])[start:stop:step]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
        offset = self.address.offset + indices.start * self.strides[axis] * self.dtype.itemsize
        return StridedView(Address(self.address.buffer, offset), tuple(shape), tuple(strides), self.dtype)

    def broadcast_to(self, shape: Shape) -> "StridedView":
        strides = [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def try_reshape(self, shape: Shape) -> "StridedView | None":
        """Return the reshaped view, or None if that requires a copy."""
        try:
            view = self._create_dummy_array().reshape(shape, copy=False)
        except ValueError:
            return None
        return replace(self, shape=view.shape, strides=view.strides)

    def split_axis(self, axis: int, inner_size: int) -> "StridedView":
        """Split `axis` into two axes, of which the second has `inner_size` elements."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1] = shape[axis] // inner_size, inner_size
        strides.insert(axis, strides[axis] * inner_size)
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def _create_dummy_array(self) -> Array:
        """Return an array with this shape and these strides. Its elements must not be read."""
        return as_strided(np.empty(1, np.uint8), self.shape, self.strides, writeable=False)


@dataclass(eq=False)
class BlockedBuffer:
    """The storage that one step writes: [channel block, image, row, column, lane]."""

    block_count: int
    batch_size: int
    height: int
    width: int
    lanes: int
    dtype: np.dtype[Any] = FLOAT
    quant_params: Address | None = None
    """The record of scale and zero point, if the elements are quantized to uint8."""
    is_packed_image: bool = False
    """Whether `lanes` is 4 because a pixel is one word of bytes, and not because of the vector width."""
    is_materialized: bool = False
    """Set once a reader needs all rows in `buffer`. Until then, the scheduler may use a ring buffer."""
    buffer: Buffer = field(init=False)

    def __post_init__(self) -> None:
        self.buffer = self.allocate_rows(self.row_count)

    @property
    def row_count(self) -> int:
        return self.batch_size * self.height

    @property
    def pixel_count(self) -> int:
        return self.row_count * self.width

    @property
    def row_size(self) -> int:
        return self.width * self.lanes

    @property
    def words_per_pixel(self) -> int:
        """In one channel block."""
        return self.lanes * self.dtype.itemsize // 4

    def get_block_stride(self, row_count: int) -> int:
        """Return the distance in elements between channel blocks of `row_count` rows."""
        size = row_count * self.row_size
        # At a multiple of 1 KiB, the same pixel of many blocks would map to a few cache sets.
        has_cache_aliasing = size * self.dtype.itemsize % 1024 == 0 and self.block_count > 1
        return size + (320 // self.dtype.itemsize if has_cache_aliasing else 0)

    def get_channel_offset(self, slot: Any) -> Any:
        """Return the element offset of the first pixel of `slot`, which may be an array of slots."""
        return slot // self.lanes * self.get_block_stride(self.row_count) + slot % self.lanes

    def allocate_rows(self, row_count: int) -> Buffer:
        size = self.dtype.itemsize * self.block_count * self.get_block_stride(row_count)
        return Buffer(size, allows_overread=True)

    def materialize(self) -> StridedView:
        """Keep all rows in memory, and return them as [image, channel block, lane, row, column]."""
        assert not self.quant_params
        self.is_materialized = True
        shape = (self.batch_size, self.block_count, self.lanes, self.height, self.width)
        block_stride = self.get_block_stride(self.row_count)
        strides = (self.height * self.row_size, block_stride, 1, self.row_size, self.lanes)
        return StridedView(Address(self.buffer), shape, strides, self.dtype)


class ChannelSegment(NamedTuple):
    """The channels of a feature map that are stored in one `BlockedBuffer`."""

    storage: BlockedBuffer
    first_block: int
    channels: Array
    slots: Array
    """For each channel, block * lanes + lane, with blocks counted from `first_block`."""

    @property
    def block_count(self) -> int:
        return int(self.slots.max()) // self.storage.lanes + 1

    def to_word_slots(self) -> "ChannelSegment":
        return self._replace(slots=self.slots * self.storage.dtype.itemsize // 4)

    def pack_by_slot(self, values: Array) -> Array:
        """Reorder per-channel `values` from [channel, ...] to [channel block, ..., lane]."""
        packed = np.zeros((self.block_count * self.storage.lanes, *values.shape[1:]), np.float32)
        packed[self.slots] = values[self.channels]
        return np.moveaxis(packed.reshape(self.block_count, -1, *values.shape[1:]), 1, -1)


def concatenate_segments(segments: Sequence[ChannelSegment]) -> tuple[Array, Array]:
    """Return the channels, and their slots if the blocks of all `segments` were consecutive."""
    starts = np.cumsum([0, *(segment.block_count * segment.storage.lanes for segment in segments)])
    slots = [start + segment.slots for start, segment in zip(starts, segments, strict=False)]
    return np.concatenate([segment.channels for segment in segments]), np.concatenate(slots)


@dataclass(frozen=True)
class BlockedView:
    """An NCHW tensor as the (storage, slot) of each channel. Unused lanes hold arbitrary values."""

    locations: tuple[tuple[BlockedBuffer, int], ...]

    @classmethod
    def from_slots(cls, storage: BlockedBuffer, slots: Sequence[int] | Array) -> "BlockedView":
        return cls(tuple((storage, int(slot)) for slot in slots))

    @property
    def first_storage(self) -> BlockedBuffer:
        return self.locations[0][0]

    @property
    def shape(self) -> Shape:
        storage = self.first_storage
        return storage.batch_size, len(self.locations), storage.height, storage.width

    @property
    def quant_params(self) -> set[Address | None]:
        return {storage.quant_params for storage, _ in self.locations}

    def select_channels(self, channels: Sequence[int] | Array) -> "BlockedView":
        return BlockedView(tuple(self.locations[channel] for channel in channels))

    def get_segments(self) -> list[ChannelSegment]:
        """Group the channels by storage, and sort each group by slot."""
        groups: dict[BlockedBuffer, list[tuple[int, int]]] = {}
        for channel, (storage, slot) in enumerate(self.locations):
            groups.setdefault(storage, []).append((slot, channel))
        segments = []
        for storage, pairs in groups.items():
            slots, channels = np.array(sorted(pairs)).T
            block = int(slots[0]) // storage.lanes
            segments.append(ChannelSegment(storage, block, channels, slots - block * storage.lanes))
        return segments

    def replace_storage(self, create: Callable[[ChannelSegment], BlockedBuffer | None]) -> "BlockedView":
        """Move each segment to the start of the storage that `create` returns for it, if any."""
        locations = list(self.locations)
        for segment in self.get_segments():
            if storage := create(segment):
                for channel, slot in zip(segment.channels.tolist(), segment.slots.tolist(), strict=True):
                    locations[channel] = storage, slot
        return BlockedView(tuple(locations))

    def iterate_runs(self) -> Iterator[tuple[int, int, StridedView]]:
        """Yield (start, stop, view) for each run of channels in consecutive slots. See `materialize`."""
        start = 0
        while start < len(self.locations):
            (storage, slot), length = self.locations[start], 1
            while self.locations[start + length : start + length + 1] == ((storage, slot + length),):
                length += 1
            block, lane = divmod(slot, storage.lanes)
            lane_count = min(length, storage.lanes - lane)
            block_count = length // lane_count if lane_count == storage.lanes else 1
            blocks = storage.materialize().slice_axis(1, block, block + block_count)
            yield start, start + block_count * lane_count, blocks.slice_axis(2, lane, lane + lane_count)
            start += block_count * lane_count
