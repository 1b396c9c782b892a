"""The selection of detections that need no NMS."""

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.graph import Layer
from besra.graph.operators.selection import TakeValidPrefix
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.boxes.selection import take_valid_prefix


def lower_take_valid_prefix(lowering: Lowering, layer: Layer, op: TakeValidPrefix) -> RuleResult:
    results, length = lowering.allocate_outputs(), layer.tensors[0].size
    scores, indices, limit = map(lowering.get_address, layer.inputs)
    call = take_valid_prefix(scores, indices, limit, length, *(x.address for x in results))
    lowering.add_unpartitioned_step(limit_grid(call, length + 1))
    return results
