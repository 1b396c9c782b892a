"""The parts of convolution that all devices share: merging small groups, and the fused epilogue."""

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import ChannelSegment
from besra.graph import FLOAT, Array, Layer
from besra.graph import operators as ops
from besra.graph.operators.fused import FakeQuantize, FusedConv
from besra.kernels.arithmetic import parameterize_epilogue
from besra.kernels.feature_map import Epilogue


def merge_groups(weights: Array, group_count: int, lanes: int) -> Array:
    """Return [group, output, input, row, column], with small groups merged block-diagonally up to `lanes`."""
    output_count, (input_count, *kernel) = len(weights) // group_count, weights.shape[1:]
    divisors = (n for n in range(1, group_count + 1) if group_count % n == 0)
    factor = max(n for n in divisors if n == 1 or n * output_count <= lanes)
    merged = np.zeros((group_count // factor, factor, output_count, factor, input_count, *kernel), FLOAT)
    for index in range(factor):
        merged[:, index, :, index] = weights.reshape(-1, factor, output_count, input_count, *kernel)[:, index]
    return merged.reshape(-1, factor * output_count, factor * input_count, *kernel)


class EpilogueBuilder:
    """Lowers the activations and the residual addition of a fused convolution, for one output segment."""

    def __init__(self, lowering: Lowering, layer: Layer, output: ChannelSegment) -> None:
        op = layer.op if isinstance(layer.op, FusedConv) else FusedConv(ops.Conv())
        target, activations = lowering.target, op.before_residual + op.after_residual
        if activations and isinstance(last := activations[-1], FakeQuantize) and last.is_8bit:
            target = target._replace(is_half_precision=True)  # whose error is far below one step
        if output.storage.quant_params:  # the store performs the final quantization
            op = op.drop_last_activation()
        self._before, self._after = (
            parameterize_epilogue(x, target) for x in (op.before_residual, op.after_residual)
        )
        self._residual = None
        if layer.inputs[3:]:
            residual = lowering.get_blocked(layer.inputs[3])
            self._residual = lowering.match_layout(residual, output, output.storage.block_count)
        self.inputs = [StepInput.pointwise(self._residual.storage)] if self._residual else []
        self.cycles = sum(5 if isinstance(x, ops.Swish | ops.Sigmoid) else 1 for x in activations)

    def build(self, memory: TaskMemory, image: int = 0, first_block: int = 0) -> Epilogue:
        if not (segment := self._residual):
            return Epilogue(self._before, None, self._after)
        residual = memory.get_feature_map(segment.storage, segment.first_block + first_block, image)
        return Epilogue(self._before, residual, self._after)
