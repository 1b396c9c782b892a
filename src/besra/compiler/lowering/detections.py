"""The operators after a detector's NMS: gathering its boxes, and decoding their keypoints and masks."""

import math

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.lowering.heads import create_head_operand, get_head_layout
from besra.compiler.memory_planner import allocate_buffer
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import BlockedView, ChannelSegment
from besra.graph import Layer
from besra.graph.operators.detections import (
    DecodeKeypoints,
    EncloseRotatedBoxes,
    GatherAttributes,
    GatherDetections,
    GatherRotatedDetections,
)
from besra.graph.operators.masks import DecodeMasks
from besra.jit import Call
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.boxes import masks, results

_MAX_PROTOTYPE_SEGMENTS = 4  # the kernel unrolls them
_MASK_PART_COUNT = 64
_TYPICAL_MASK_CYCLES = 500_000


def lower_gather_detections(lowering: Lowering, layer: Layer, op: GatherDetections) -> RuleResult:
    points, class_ids, count = outputs = lowering.allocate_outputs()
    kept = results.KeptCandidates(*map(lowering.get_address, layer.inputs))
    addresses = points.address, class_ids.address, count.address
    if isinstance(op, GatherRotatedDetections):
        call = results.gather_rotated_detections(kept, *addresses)
    else:
        call = results.gather_detections(kept, math.prod(points.shape[1:]) // 2, *addresses, op.clip)
    lowering.add_unpartitioned_step(limit_grid(call, class_ids.size))
    return outputs


def lower_enclose_rotated_boxes(lowering: Lowering, layer: Layer, op: EncloseRotatedBoxes) -> RuleResult:
    outputs = lowering.allocate_outputs()
    addresses = *map(lowering.get_address, layer.inputs), *(x.address for x in outputs)
    lowering.add_unpartitioned_step(
        limit_grid(results.enclose_rotated_boxes(*addresses), outputs[0].shape[0])
    )
    return outputs


def lower_gather_attributes(
    lowering: Lowering, layer: Layer, op: GatherAttributes, skips_rows: bool = False
) -> RuleResult:
    outputs, first_anchor = lowering.allocate_outputs(), 0
    anchor_indices, indices, count = map(lowering.get_address, layer.inputs[:3])
    for level in layer.inputs[3:]:
        _, channel_count, height, width = level.shape
        anchors_per_cell, layout = channel_count // op.width, get_head_layout(lowering, level)
        kept = results.KeptAnchors(
            anchor_indices, indices, count, first_anchor, height, width, anchors_per_cell
        )
        prefix_sum = allocate_buffer(4 * (height + 1)) if skips_rows and layout.inputs else None
        if prefix_sum:
            lowering.add_unpartitioned_step(results.count_anchor_rows(kept, prefix_sum))
        source = create_head_operand(lowering, layout, anchors_per_cell)
        call = results.gather_attributes(kept, source, *(x.address for x in outputs))
        step = lowering.add_unpartitioned_step(call, inputs=layout.inputs)
        step.active_rows = prefix_sum and (prefix_sum, height)
        first_anchor += height * width * anchors_per_cell
    return outputs


def lower_decode_keypoints(lowering: Lowering, layer: Layer, op: DecodeKeypoints) -> RuleResult:
    outputs = lowering.allocate_outputs()
    points, *confidence, count = (x.address for x in outputs)
    source = results.KeypointOperands(*map(lowering.get_address, layer.inputs))
    call = results.decode_keypoints(source, points, next(iter(confidence), None), count, op.coder)
    lowering.add_unpartitioned_step(call)
    return outputs


def lower_decode_masks(
    lowering: Lowering, layer: Layer, op: DecodeMasks, skips_rows: bool = False
) -> RuleResult:
    pins = [*layer.inputs[:3], *layer.inputs[4:]]
    boxes, coefficients, count, transform, first_tile = map(lowering.get_address, pins)
    segments = _get_ordered_segments(lowering, lowering.get_float_blocked(layer.inputs[3]))
    height, width = layer.inputs[3].shape[2:]

    words, tile_count = outputs = lowering.allocate_outputs()
    strides = op.input_size[0] / width, op.input_size[1] / height
    source = masks.MaskBoxes(boxes, count, transform, *strides, allocate_buffer(8 * (pins[0].shape[0] + 1)))
    call = masks.count_mask_tiles(source, first_tile, op.page_size, tile_count.address)
    lowering.add_unpartitioned_step(limit_grid(call, 1))
    if prefix_sum := allocate_buffer(4 * (height + 1)) if skips_rows else None:
        lowering.add_unpartitioned_step(masks.count_prototype_rows(source, height, prefix_sum))
    feature_maps = tuple(TaskMemory().get_feature_map(x.storage, x.first_block) for x in segments)
    basis = masks.MaskBasis(feature_maps, coefficients, tuple(len(x.channels) for x in segments))

    def emit(parts: range) -> Call:
        page = words.address, tile_count.address, first_tile, parts.start, parts.stop, _MASK_PART_COUNT
        return masks.decode_masks(source, basis, masks.TilePage(*page))

    step = lowering.add_parallel_step(_MASK_PART_COUNT, emit, _TYPICAL_MASK_CYCLES)
    step.inputs = [StepInput(x.storage) for x in segments]
    step.active_rows = prefix_sum and (prefix_sum, height)
    return outputs


def _get_ordered_segments(lowering: Lowering, x: BlockedView) -> list[ChannelSegment]:
    """Return `x` as consecutive ranges of channels, each from the first slot of a block."""
    segments = x.get_segments()
    is_ordered = np.array_equal(np.concatenate([part.channels for part in segments]), np.arange(x.shape[1]))
    is_packed = all(np.array_equal(part.slots, np.arange(len(part.slots))) for part in segments)
    is_usable = is_ordered and is_packed and len(segments) <= _MAX_PROTOTYPE_SEGMENTS
    return segments if is_usable else lowering.emit_reorder(x).get_segments()
