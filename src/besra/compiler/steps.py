"""Steps: the work of a layer, in a form that a scheduler can partition among threads and into row tiles."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from besra.compiler.memory_planner import Address, Buffer, add_constant
from besra.compiler.views import BlockedBuffer, StridedView
from besra.graph import Array, Layer
from besra.jit import Call
from besra.kernels.feature_map import FeatureMap
from besra.kernels.row_skipping import ActiveRows, BlankMap, PixelRuns

ALL_PIXELS = PixelRuns(add_constant(np.array([1, 0, 2**31 - 1], np.int32)))


class TaskMemory:
    """Memory as one task sees it, with private ring buffers and scratch space."""

    def __init__(self, rings: Mapping[BlockedBuffer, int] = {}, partition: tuple[int, int] = (0, 1)) -> None:
        """`rings` has sizes in rows. `partition` is the (index, count) of the task's part of the channels."""
        self._partition = partition
        self._rings = {storage: (size, storage.allocate_rows(size)) for storage, size in rings.items()}
        self._scratch = Buffer(0)

    def get_ring_size(self, storage: BlockedBuffer) -> int:
        return self._rings[storage][0] if storage in self._rings else storage.row_count

    def get_block_range(self, block_count: int) -> range:
        """Return the blocks of output channels that this task computes."""
        return partition_range(range(block_count), *self._partition)

    def allocate_scratch(self, size: int) -> Address:
        """Return `size` bytes that all steps of the task reuse."""
        self._scratch.size = max(self._scratch.size, size)
        return Address(self._scratch)

    def get_feature_map(self, storage: BlockedBuffer, first_block: int = 0, image: int = 0) -> FeatureMap:
        """Return the kernel operand for `storage`, or for the task's ring buffer that replaces it."""
        row_count, buffer = self._rings.get(storage, (storage.row_count, storage.buffer))
        stride = storage.get_block_stride(row_count)
        mask = row_count - 1 if storage in self._rings else -1
        offset = first_block * stride + image * storage.height * storage.row_size
        base, is_half = Address(buffer, offset * storage.dtype.itemsize), storage.dtype == np.float16
        size = storage.height, storage.width
        return FeatureMap(base, stride, *size, mask, storage.lanes, is_half, storage.quant_params)

    def get_word_map(self, storage: BlockedBuffer, first_block: int = 0, image: int = 0) -> FeatureMap:
        """Return the feature map reinterpreted as 32-bit words."""
        feature_map = self.get_feature_map(storage, first_block, image)
        stride = feature_map.block_stride * storage.dtype.itemsize // 4
        return replace(feature_map, block_stride=stride, lanes=storage.words_per_pixel, quant_params=None)

    def split_at_wraparound(self, rows: range, *storages: BlockedBuffer) -> Iterator[range]:
        """Split `rows` into ranges that are contiguous in the ring buffers of all `storages`."""
        period = min((self._rings[x][0] for x in storages if x in self._rings), default=rows.stop)
        return split_range(rows, period)


def partition_range(indices: range, index: int, count: int) -> range:
    """Return part `index` of `count` nearly equal parts."""
    return indices[len(indices) * index // count : len(indices) * (index + 1) // count]


def split_range(rows: range, period: int) -> Iterator[range]:
    """Split `rows` at each multiple of `period`."""
    for start in range(rows.start - rows.start % period, rows.stop, period):
        yield range(max(start, rows.start), min(start + period, rows.stop))


def get_row_address(feature_map: FeatureMap, y: int) -> Address:
    base, offset = feature_map.base, (y & feature_map.ring_mask) * feature_map.width * feature_map.lanes
    return Address(base.buffer, base.offset + offset * (2 if feature_map.is_half else 4))


EmitCalls: TypeAlias = Callable[[TaskMemory, range], Iterable[Call]]
"""Returns the kernel calls for a range of a step's work items."""


class StepInput(NamedTuple):
    storage: BlockedBuffer
    receptive_rows: Callable[[range], range] = lambda rows: rows
    """Maps output rows to the input rows that they depend on, including any padding."""
    row_alignment: int = 1
    """The step reads the receptive rows of entire groups of this many output rows."""
    receptive_columns: Callable[[range], range] | None = None
    """Like `receptive_rows`. With None, each output pixel may depend on entire rows."""

    @classmethod
    def pointwise(cls, storage: BlockedBuffer) -> "StepInput":
        return cls(storage, receptive_columns=lambda columns: columns)

    def get_required_columns(self, output_columns: range) -> range:
        width = self.storage.width
        columns = self.receptive_columns(output_columns) if self.receptive_columns else range(width)
        return range(max(0, columns.start), min(width, columns.stop))

    def get_required_rows(self, output_rows: range) -> range:
        start, stop, alignment = output_rows.start, output_rows.stop, self.row_alignment
        return self._clip(self.receptive_rows(range(start - start % alignment, stop + -stop % alignment)))

    def get_window(self, y: int) -> range:
        """Return the rows that output row `y` depends on, apart from rounding."""
        return self._clip(self.receptive_rows(range(y, y + 1)))

    def _clip(self, rows: range) -> range:
        return range(max(0, rows.start), min(self.storage.row_count, rows.stop))


@dataclass(frozen=True)
class SkipCondition:
    """Output row y may be skipped if no row in [low[y], high[y]) of a mask of `height` rows is active."""

    active_row_prefix_sum: Address
    height: int
    low: Array
    high: Array

    @classmethod
    def never(cls, row_count: int) -> "SkipCondition":
        return cls(add_constant(np.arange(2, dtype=np.int32)), 1, np.zeros(row_count), np.ones(row_count))

    @cached_property
    def operand(self) -> ActiveRows:
        low, high = (add_constant(x.astype(np.int32)) for x in (self.low, self.high))
        return ActiveRows(self.active_row_prefix_sum, low, high)

    def with_bounds(self, low: Array, high: Array) -> "SkipCondition":
        return replace(self, low=low, high=high)

    def get_bounds(self, rows: range) -> tuple[int, int]:
        low, high = (x[rows.start : rows.stop].tolist() for x in (self.low, self.high))  # faster than NumPy
        return int(min(low)), int(max(high))

    def get_entries(self, rows: range) -> tuple[Address, Address]:
        """Return two entries of the prefix sum that are equal if all of `rows` may be skipped."""
        first, last = map(self.active_row_prefix_sum.advance_words, self.get_bounds(rows))
        return first, last


class LetterboxPadding(NamedTuple):
    """How a step that samples the frame finds its rows of padding, and computes an input of only those."""

    condition: SkipCondition
    emit: EmitCalls


class BlankRows(NamedTuple):
    """The values of a step's skipped rows, and which of them a later step reads. See `cpu.blank_rows`."""

    values: BlankMap
    required: SkipCondition


class OutputLocations(NamedTuple):
    """A step writes the elements `row * row_stride + column_offsets` of `buffer`, for each row."""

    buffer: Buffer
    dtype: np.dtype[Any]
    row_count: int
    row_stride: int
    column_offsets: Array

    @classmethod
    def from_rows(cls, x: StridedView) -> "OutputLocations":
        """`x` must fill its buffer, with a contiguous last axis."""
        return cls(x.address.buffer, x.dtype, x.size // x.shape[-1], x.shape[-1], np.arange(x.shape[-1]))


class Alternatives(NamedTuple):
    """Implementations of a step that may be faster than its default. See `gpu.tuning`."""

    key: object
    """Steps with equal keys get the same choice."""
    emitters: Sequence[Callable[[], list[Call]]]
    output: OutputLocations
    length_hint: Address | None = None
    """An int64 that limits the rows that the step computes."""
    producer: "Step | None" = None
    """A step that some implementations inline. Its time counts against the others."""


@dataclass(eq=False)
class Step:
    layer: Layer
    row_count: int
    """The number of independent work items."""
    emit: EmitCalls
    cycles: float
    """A rough cost. Only the CPU scheduler reads this field and the following ones, up to `alternatives`."""
    output: BlockedBuffer | None = None
    """Set if the work items are its rows. The step can then join a fusion group."""
    inputs: Sequence[StepInput] = ()
    weight_bytes: int = 0
    scratch_bytes: int = 0
    row_alignment: int = 1
    """Rows are computed in groups of this size, so a partial group costs as much as a full one."""
    row_tile_size: int = 0
    """The preferred number of rows per call, or 0 to let the scheduler choose."""
    channel_block_count: int = 1
    """Above 1, threads partition this many blocks of output channels, so that each reads fewer weights."""
    channel_block_size: int = 0
    """The number of the output's channel blocks in each of those, or 0 for all."""
    skip_condition: SkipCondition | None = None
    pixel_runs: PixelRuns | None = None
    """Set if `emit` computes only these pixels. It starts as `ALL_PIXELS`, which `row_skipping` replaces."""
    blank_rows: BlankRows | None = None
    letterbox_padding: LetterboxPadding | None = None
    active_rows: tuple[Address, int] | None = None
    """A prefix sum of active rows, and the number of rows. The step reads only those rows of its inputs."""
    active_cells: tuple[Address, int] | None = None
    """A prefix sum of active cells for each column, and the number of columns, if it reads only those."""
    alternatives: Alternatives | None = None

    @property
    def can_use_ring(self) -> bool:
        return self.output is not None and not self.output.is_materialized

    def get_output_blocks(self, memory: TaskMemory) -> range:
        """Return the channel blocks of the output that the task of `memory` writes."""
        assert self.output
        blocks, parts = range(self.output.block_count), memory.get_block_range(self.channel_block_count)
        size = self.channel_block_size or len(blocks)
        return blocks[parts.start * size : parts.stop * size]

    def partition_rows(self, index: int, count: int) -> range:
        starts = partition_range(range(0, self.row_count, self.row_alignment), index, count)
        return range(self.row_count)[starts.start : starts.stop]

    def emit_all_rows(self) -> list[Call]:
        return list(self.emit(TaskMemory(), range(self.row_count)))


class Consumer(NamedTuple):
    step: Step
    input: StepInput


ConsumerTable: TypeAlias = dict[BlockedBuffer | None, list[Consumer]]


def find_consumers(steps: Iterable[Step]) -> ConsumerTable:
    consumers: ConsumerTable = defaultdict(list)
    for step in steps:
        for step_input in step.inputs:
            consumers[step_input.storage].append(Consumer(step, step_input))
    return consumers


@dataclass(eq=False)
class HostStep:
    """A layer without a kernel. Its NumPy reference runs between two native calls."""

    layer: Layer
    operands: list[StridedView | Array | None]
    results: list[StridedView]


ScheduledTask: TypeAlias = list[tuple[Step, Call]]
ScheduledStage: TypeAlias = list[ScheduledTask] | HostStep


class Schedule(NamedTuple):
    stages: Sequence[ScheduledStage]
    release_indices: Sequence[int]
    """For each stage, the first stage that may reuse its memory."""
    is_long_running: bool = False
    """Whether control must return to Python between stages, so that it can handle Ctrl-C."""
