"""Plans for a single operator, which are compiled like a network's."""

from collections.abc import Sequence

import numpy as np

from besra.devices import Device
from besra.graph import Graph, Operator, TensorInfo
from besra.graph.operators.nms import COUNT_TENSOR, INT32, Nms
from besra.graph.reference.nms import NmsParameters
from besra.runtime.plan import Plan
from besra.support.integers import next_power_of_two

_MIN_CAPACITY = 1024
_NMS_PARAMETERS = TensorInfo((len(NmsParameters._fields),), np.dtype(np.float64))


def compile_operator(
    op: Operator, inputs: dict[str, TensorInfo], outputs: Sequence[str], device: Device
) -> Plan:
    from besra.compiler.options import CompileOptions
    from besra.compiler.pipeline import compile_plan

    graph = Graph()
    layer = graph.add(op, *map(graph.add_static_input, inputs, inputs.values())).layer
    for name, pin in zip(outputs, layer.outputs, strict=False):
        graph.output(name, pin)
    return compile_plan(graph, device, CompileOptions(flush_denormals=False))


def round_up_capacity(count: int) -> int:
    """Round `count` up, so that one plan serves many sizes."""
    return _MIN_CAPACITY if count <= _MIN_CAPACITY else next_power_of_two(count)


def compile_nms(op: Nms, boxes: TensorInfo, has_class_ids: bool, device: Device) -> Plan:
    """Compile NMS of the first `count` rows of `boxes`. Only Soft-NMS outputs its scores."""
    scores = TensorInfo(boxes.shape[:1])
    inputs = {"boxes": boxes, "scores": scores, "count": COUNT_TENSOR, "parameters": _NMS_PARAMETERS}
    if has_class_ids:
        inputs["class_ids"] = TensorInfo(scores.shape, INT32)
    outputs = ["indices"] if op.method in ("hard", "fast") else ["indices", "decayed_scores"]
    return compile_operator(op, inputs, outputs, device)
