"""Frame preprocessing on a GPU, with one thread per output pixel."""

import math

from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.images import create_frame_sampler
from besra.compiler.steps import TaskMemory
from besra.compiler.views import BlockedView
from besra.graph import Layer
from besra.graph.operators.image import ImageInput
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.gpu.preprocess import preprocess_pixels


def lower_image_input(lowering: Lowering, layer: Layer, op: ImageInput) -> BlockedView:
    shape, sampler = layer.tensors[0].shape, create_frame_sampler(lowering, layer, op)
    output = lowering.allocate_blocked(math.ceil(shape[1] / lowering.lanes), shape)
    call = preprocess_pixels(sampler, TaskMemory().get_feature_map(output), *op.margin[:2], shape[1])
    lowering.add_unpartitioned_step(limit_grid(call, output.pixel_count))
    return BlockedView.from_slots(output, range(shape[1]))
