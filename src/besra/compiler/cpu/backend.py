"""The CPU back end. To add a CPU kernel, write its rule in this package and list it in `CpuBackend.rules`."""

from collections.abc import Callable
from functools import partial

from besra.compiler.backend import Backend
from besra.compiler.cpu import (
    attention,
    conv,
    images,
    matmul,
    nms,
    quantization,
    row_skipping,
    softmax,
    top_k,
    windows,
)
from besra.compiler.cpu.blank_rows import fold_blank_rows
from besra.compiler.cpu.context import CpuLowering
from besra.compiler.cpu.int8_costs import select_byte_storage
from besra.compiler.cpu.scheduler import CpuScheduler
from besra.compiler.lowering.detections import lower_decode_masks, lower_gather_attributes
from besra.compiler.lowering.heads import lower_decode_boxes
from besra.compiler.lowering.movement import lower_concat, lower_depth_to_space
from besra.compiler.lowering.nms import lower_box_nms_limit, lower_detection_output, lower_nms
from besra.compiler.lowering.rules import COMMON_RULES
from besra.compiler.lowering.top_k import lower_top_k
from besra.compiler.lowering.windows import lower_pool, lower_resize
from besra.compiler.steps import HostStep, Schedule, Step
from besra.graph import Graph
from besra.graph import operators as ops
from besra.graph.operators.detections import GatherAttributes
from besra.graph.operators.fused import (
    DynamicFakeQuantize,
    FakeQuantize,
    FusedAttention,
    FusedConv,
    WeightedGridSample,
)
from besra.graph.operators.heads import DecodeBoxes
from besra.graph.operators.image import ImageInput
from besra.graph.operators.masks import DecodeMasks
from besra.graph.operators.nms import Nms
from besra.graph.passes.attention import fuse_attention_layers
from besra.graph.passes.channel_order import group_channels_by_reader
from besra.graph.passes.elementwise import fuse_elementwise_layers
from besra.graph.passes.linear_layers import convert_linear_layers
from besra.kernels.arithmetic import FORMULAS
from besra.kernels.boxes.decode_boxes import count_active_cells


class CpuBackend(Backend):
    lowering_class = CpuLowering
    rules = COMMON_RULES | {
        FusedConv: conv.lower_conv,
        ops.MatMul: matmul.lower_matmul,
        FusedAttention: attention.lower_attention,
        WeightedGridSample: attention.lower_weighted_grid_sample,
        ops.MaxPool: partial(lower_pool, windows.add_window_step),
        ops.AveragePool: partial(lower_pool, windows.add_window_step),
        ops.Resize: partial(lower_resize, windows.add_resize_step),
        ops.Concat: partial(lower_concat, moves_inputs=True),
        ops.Softmax: softmax.lower_softmax,
        ops.DepthToSpace: partial(lower_depth_to_space, span=1024),
        ImageInput: images.lower_image_input,
        FakeQuantize: quantization.lower_fake_quantize,
        DynamicFakeQuantize: quantization.lower_dynamic_fake_quantize,
        ops.TopK: partial(lower_top_k, top_k.add_top_k_step),
        DecodeBoxes: partial(lower_decode_boxes, prefix_sum_kernel=count_active_cells),
        GatherAttributes: partial(lower_gather_attributes, skips_rows=True),
        DecodeMasks: partial(lower_decode_masks, skips_rows=True),
        Nms: partial(lower_nms, nms.add_nms_steps),
        ops.DetectionOutput: partial(lower_detection_output, nms.add_selection_steps),
        ops.BoxWithNMSLimit: partial(lower_box_nms_limit, nms.add_selection_steps),
    }

    def run_passes(self, graph: Graph) -> Graph:
        graph = fuse_attention_layers(group_channels_by_reader(super().run_passes(graph)))
        graph = convert_linear_layers(graph, partial(matmul.prefers_convolution, self.device.target))
        graph = fuse_elementwise_layers(graph, FORMULAS)
        return select_byte_storage(graph, self.device.target, self.options.force_int8)

    def schedule_steps(self, steps: list[Step | HostStep], check_memory: Callable[[int], None]) -> Schedule:
        if self.options.skip_rows:
            steps = row_skipping.defer_head_branches(steps)
            steps = fold_blank_rows(steps, self.device, self.options)
        return CpuScheduler(steps, self.device, self.options.cost_model).build_schedule(check_memory)
