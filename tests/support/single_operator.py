"""Run one operator on arrays."""

import numpy as np

from besra.compiler.pipeline import compile_plan
from besra.devices import open_device
from besra.graph import Graph, TensorInfo
from besra.runtime.executor import Executor
from tests.support.device import get_test_device


def run_kernel_and_reference(op, *arrays):
    """Return the outputs of the compiled kernel, and those of the NumPy reference."""
    graph, inputs = Graph(), {str(index): np.asarray(x) for index, x in enumerate(arrays)}
    first = graph.add(
        op, *(graph.add_static_input(k, TensorInfo(x.shape, x.dtype)) for k, x in inputs.items())
    )
    for pin in first.layer.outputs:
        graph.output(str(pin.output), pin)
    plan = compile_plan(graph, device := open_device(get_test_device()))
    assert not plan.host_calls
    return list(Executor(plan, device).run(inputs).values()), op.evaluate(*inputs.values())
