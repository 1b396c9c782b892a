"""The rules that serve every device. Each back end's table extends and overrides them."""

from besra.compiler.lowering import (
    channel_norm,
    detections,
    gather_scatter,
    heads,
    indexing,
    movement,
    reductions,
    regions,
    scans,
    selection,
)
from besra.compiler.lowering.context import LoweringRules
from besra.compiler.lowering.elementwise import lower_elementwise
from besra.compiler.lowering.padding import PADDING_RULES
from besra.graph import operators as ops
from besra.graph.operators.detections import (
    DecodeKeypoints,
    EncloseRotatedBoxes,
    GatherAttributes,
    GatherDetections,
    GatherRotatedDetections,
)
from besra.graph.operators.fused import (
    ChannelNormalization,
    DynamicFakeQuantize,
    FakeQuantize,
    FusedElementwise,
    ScaleShift,
)
from besra.graph.operators.heads import DecodeBoxes
from besra.graph.operators.masks import DecodeMasks
from besra.graph.operators.regions import RoiPool
from besra.graph.operators.selection import TakeValidPrefix

COMMON_RULES: LoweringRules = {
    **PADDING_RULES,
    ops.Movement: movement.lower_movement,
    ops.Concat: movement.lower_concat,
    ops.DepthToSpace: movement.lower_depth_to_space,
    ops.Pad: movement.lower_pad,
    ops.Unary: lower_elementwise,
    ops.Binary: lower_elementwise,
    ops.Predicate: lower_elementwise,
    ops.Where: lower_elementwise,
    ops.Cast: lower_elementwise,
    ScaleShift: lower_elementwise,
    FusedElementwise: lower_elementwise,
    FakeQuantize: lower_elementwise,
    DynamicFakeQuantize: lower_elementwise,
    ops.Reduce: scans.lower_any_reduction,
    ops.CumSum: scans.lower_cum_sum,
    ops.Softmax: reductions.lower_softmax,
    ops.LayerNormalization: reductions.lower_layer_norm,
    ChannelNormalization: channel_norm.lower_channel_norm,
    ops.Gather: gather_scatter.lower_gather,
    ops.GatherElements: gather_scatter.lower_gather,
    ops.GatherND: gather_scatter.lower_gather,
    ops.ScatterElements: gather_scatter.lower_scatter,
    ops.ScatterND: gather_scatter.lower_scatter,
    ops.GridSample: indexing.lower_grid_sample,
    ops.RoiAlign: regions.lower_roi_align,
    RoiPool: regions.lower_roi_pool,
    DecodeBoxes: heads.lower_decode_boxes,
    TakeValidPrefix: selection.lower_take_valid_prefix,
    GatherDetections: detections.lower_gather_detections,
    GatherRotatedDetections: detections.lower_gather_detections,
    EncloseRotatedBoxes: detections.lower_enclose_rotated_boxes,
    GatherAttributes: detections.lower_gather_attributes,
    DecodeKeypoints: detections.lower_decode_keypoints,
    DecodeMasks: detections.lower_decode_masks,
}
