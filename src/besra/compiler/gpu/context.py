"""The GPU's lowering context, in which a channel block is the 16 bytes that a thread can load at once."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.loops import LoopNest
from besra.compiler.memory_planner import Address, OffsetTable
from besra.compiler.steps import Step, TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView
from besra.graph import FLOAT
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.feature_map import Epilogue
from besra.kernels.gpu.depthwise_pool import WindowInput
from besra.kernels.gpu.elementwise import gather_channels, map_elements

VECTOR_BYTES = 16


class DepthwiseStep(NamedTuple):
    step: Step
    window: WindowInput
    epilogue: Epilogue


class GpuLowering(Lowering):
    @cached_property
    def depthwise_steps(self) -> dict[BlockedBuffer, DepthwiseStep]:
        """The steps that a pointwise convolution may inline, by their output."""
        return {}

    def get_block_format(self) -> tuple[np.dtype[Any], int]:
        dtype = np.dtype(np.float16) if self.target.is_half_precision else FLOAT
        return dtype, VECTOR_BYTES // dtype.itemsize

    def emit_loop_nest(self, nest: LoopNest) -> Call:
        op, sources, output, sizes = nest
        return limit_grid(map_elements(op, sources, output, *sizes), math.prod(sizes))

    def copy_channels(self, source: BlockedView, destination: BlockedView) -> None:
        """Gather any arrangement of channels in one launch. Unused lanes repeat the first channel."""
        output = destination.first_storage
        locations = [source.locations[0]] * (output.block_count * self.lanes)
        for location, (_, slot) in zip(source.locations, destination.locations, strict=True):
            locations[slot] = location
        bases = [Address(storage.buffer) for storage, _ in locations]
        offsets = np.array([storage.get_channel_offset(slot) for storage, slot in locations])
        table = OffsetTable.from_entries(bases[0], bases, offsets, self.dtype.itemsize)
        result = TaskMemory().get_feature_map(output)
        call = gather_channels(bases[0], table, result, output.block_count, output.pixel_count)
        self.add_unpartitioned_step(limit_grid(call, output.block_count * output.pixel_count))
