"""The GPU back end. To add a GPU kernel, write its rule in this package and list it in `GpuBackend.rules`."""

from collections.abc import Callable
from functools import partial

from besra.compiler.backend import Backend
from besra.compiler.gpu import attention, conv, images, matmul, nms, scheduler, top_k, tuning, windows
from besra.compiler.gpu.context import GpuLowering
from besra.compiler.lowering.nms import lower_box_nms_limit, lower_detection_output, lower_nms
from besra.compiler.lowering.rules import COMMON_RULES
from besra.compiler.lowering.top_k import lower_top_k
from besra.compiler.lowering.windows import lower_pool, lower_resize
from besra.compiler.steps import HostStep, Schedule, Step
from besra.devices.gpu.base import Gpu
from besra.graph import Graph
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedAttention, FusedConv, WeightedGridSample
from besra.graph.operators.image import ImageInput
from besra.graph.operators.nms import Nms
from besra.graph.passes import convolutions
from besra.graph.passes.attention import fuse_attention_layers
from besra.graph.passes.elementwise import fuse_elementwise_layers
from besra.graph.rewrite import rewrite_graph
from besra.kernels.arithmetic import FORMULAS


class GpuBackend(Backend):
    device: Gpu
    lowering_class = GpuLowering
    rules = COMMON_RULES | {
        FusedConv: conv.lower_conv,
        ops.MatMul: matmul.lower_matmul,
        FusedAttention: attention.lower_attention,
        WeightedGridSample: attention.lower_weighted_grid_sample,
        ops.MaxPool: partial(lower_pool, windows.add_window_step),
        ops.AveragePool: partial(lower_pool, windows.add_window_step),
        ops.Resize: partial(lower_resize, windows.add_resize_step),
        ImageInput: images.lower_image_input,
        ops.TopK: partial(lower_top_k, top_k.add_top_k_step),
        Nms: partial(lower_nms, nms.add_nms_steps),
        ops.DetectionOutput: partial(lower_detection_output, nms.add_selection_steps),
        ops.BoxWithNMSLimit: partial(lower_box_nms_limit, nms.add_selection_steps),
    }
    skipped_rewrites = (
        convolutions.move_conv_before_resize,
        convolutions.split_score_conv,
        convolutions.split_attribute_conv,
        convolutions.factor_narrow_conv,
    )
    """These save multiplications but add launches, which cost a GPU more."""

    def run_passes(self, graph: Graph) -> Graph:
        graph = rewrite_graph(super().run_passes(graph), convolutions.fuse_wide_parallel_convs)
        return fuse_elementwise_layers(fuse_attention_layers(graph), FORMULAS)

    def schedule_steps(self, steps: list[Step | HostStep], check_memory: Callable[[int], None]) -> Schedule:
        if self.options.autotune:
            tuning.tune_steps(steps, self.device)
        else:
            tuning.select_alternatives(steps, self.options.alternative_index)
        return scheduler.schedule_launches(scheduler.list_launches(steps, self.device))
