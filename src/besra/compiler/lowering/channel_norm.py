"""Layer or RMS normalization over the channels of a feature map, as a row step."""

from collections.abc import Iterator

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import BlockedView, ChannelSegment
from besra.graph import Layer
from besra.graph.operators.fused import ChannelNormalization
from besra.jit import Call
from besra.kernels.channel_norm import normalize_channels


def lower_channel_norm(lowering: Lowering, layer: Layer, op: ChannelNormalization) -> RuleResult:
    x = lowering.get_float_blocked(layer.inputs[0])
    channels = np.arange(x.shape[1])
    layout = ChannelSegment(x.first_storage, 0, channels, channels)
    storage, first_block, *_ = lowering.match_layout(x, layout, layout.block_count)
    scale, bias = (lowering.add_constant(layout.pack_by_slot(np.asarray(p.value))) for p in layer.inputs[1:])
    output = lowering.allocate_blocked(layout.block_count, x.shape)

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        maps = memory.get_feature_map(storage, first_block, image), memory.get_feature_map(output, 0, image)
        yield normalize_channels(
            *maps, scale, bias, op.epsilon, len(channels), rows.start, rows.stop, op.subtracts_mean
        )

    lowering.add_row_step(output, [StepInput(storage)], emit, cycles_per_vector=10)
    return BlockedView.from_slots(output, channels)
