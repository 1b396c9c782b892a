"""Box decoding for a dense head."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.memory_planner import Address, allocate_buffer
from besra.compiler.steps import StepInput, TaskMemory
from besra.graph import Array, Layer, Pin
from besra.graph.operators.heads import ANCHOR_WIDTH, CELLS_PER_TILE, DecodeBoxes
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.boxes import decode_boxes
from besra.kernels.boxes.decode_boxes import AnchorLevel, HeadOperand, LevelDecoder, PrefilterRuns
from besra.kernels.boxes.multi_label import decode_all_classes


class HeadLayout(NamedTuple):
    """Channel c of a grid cell is `offsets[c]` elements from the cell's address."""

    base: Address
    cell_stride: int
    offsets: Array
    inputs: Sequence[StepInput] = ()
    is_half: bool = False


def lower_decode_boxes(
    lowering: Lowering, layer: Layer, op: DecodeBoxes, prefix_sum_kernel: Callable[..., Call] | None = None
) -> RuleResult:
    """A back end that skips rows passes a kernel that counts the cells with a score above the threshold."""
    threshold, class_mask, anchors = map(lowering.get_address, layer.inputs[:3])
    results, lanes, first_anchor, first_slot = lowering.allocate_outputs(), lowering.lanes, 0, 0
    outputs = decode_boxes.CandidateBuffers(*(x.address for x in results))
    for level in op.group_levels(layer.inputs[3:]):
        anchors_per_cell = level.boxes.shape[1] // op.coder.width
        height, width = level.boxes.shape[2:]
        layouts = level.map_items(lambda pin: get_head_layout(lowering, pin))
        fields = layouts.map_items(lambda layout: create_head_operand(lowering, layout, anchors_per_cell))
        score_layout = layouts.objectness or layouts.classes
        first_class = int(op.score_transform.has_background and not layouts.objectness)
        runs = _split_into_runs(lowering, score_layout.offsets.reshape(anchors_per_cell, -1)[:, first_class:])
        prefix_sum, cell_prefix_sums = (
            allocate_buffer(4 * (height + 1) * count) if prefix_sum_kernel else None for count in (1, width)
        )
        grid_shape = height, width, anchors_per_cell
        level_anchors = anchors.advance_words(ANCHOR_WIDTH * first_anchor)
        slot_count = op.get_capacity(level.boxes.shape, class_count=layer.inputs[1].tensor.size)
        indices = first_anchor, first_slot, slot_count
        grid = AnchorLevel(level_anchors, *grid_shape, *indices, *op.input_size, prefix_sum, cell_prefix_sums)
        scan = runs, grid, threshold
        if prefix_sum_kernel:
            call = prefix_sum_kernel(fields.objectness or fields.classes, *scan, op.score_transform, lanes)
            lowering.add_unpartitioned_step(call, inputs=score_layout.inputs)
        decoder = LevelDecoder(*fields[:4], *scan, class_mask, outputs, op.coder, op.score_transform, lanes)
        if op.score_transform.is_multi_label:
            tile_count = math.ceil(height * width / CELLS_PER_TILE)
            call = decode_all_classes(decoder)._replace(block_count=tile_count)
        else:
            call = limit_grid(decode_boxes.decode_top_classes(decoder), height * width)
        inputs = [StepInput.pointwise(x.storage) for layout in layouts.present for x in layout.inputs]
        step = lowering.add_unpartitioned_step(call, inputs=inputs)
        step.active_rows = prefix_sum and (prefix_sum, height)
        step.active_cells = cell_prefix_sums and (cell_prefix_sums, width)
        first_anchor, first_slot = first_anchor + math.prod(grid_shape), first_slot + slot_count
    return results


def get_head_layout(lowering: Lowering, pin: Pin) -> HeadLayout:
    if lowering.is_blocked(pin):
        (segment,) = lowering.merge_segments(lowering.get_float_blocked(pin)).get_segments()
        storage, first_block, channels, slots = segment
        operand = TaskMemory().get_feature_map(storage, first_block)
        offsets = storage.get_channel_offset(slots[np.argsort(channels)]).astype(np.int32)
        return HeadLayout(operand.base, lowering.lanes, offsets, [StepInput(storage)], operand.is_half)
    x = lowering.reshape(lowering.get_strided(pin), (pin.shape[1], math.prod(pin.shape[2:])))
    offsets = np.arange(x.shape[0], dtype=np.int32) * np.int32(x.strides[0])
    return HeadLayout(x.address, x.strides[1], offsets)


def create_head_operand(lowering: Lowering, layout: HeadLayout, anchors_per_cell: int) -> HeadOperand:
    base, cell_stride, offsets, _, is_half = layout
    width = len(offsets) // anchors_per_cell
    return HeadOperand(base, cell_stride, lowering.add_constant(offsets), width, is_half)


def _split_into_runs(lowering: Lowering, offsets: Array) -> PrefilterRuns:
    """Split each anchor's row of `offsets` into runs of consecutive offsets, at most one vector long."""
    runs, lanes = [], lowering.lanes
    for row in offsets:
        spans = np.split(row, np.flatnonzero(np.diff(row) != 1) + 1)
        runs.append([(x[i], min(lanes, len(x) - i)) for x in spans for i in range(0, len(x), lanes)])
    run_count = max(map(len, runs))
    padded = [row + [(row[0][0], 0)] * (run_count - len(row)) for row in runs]
    starts, lengths = np.array(padded, np.int32).transpose(2, 0, 1)
    return PrefilterRuns(lowering.add_constant(starts), lowering.add_constant(lengths), run_count)
