"""Builds a plan on a cache miss: bounds the dynamic axes of a graph, and compiles it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from besra.compiler.options import CompileOptions
from besra.compiler.pipeline import compile_plan
from besra.devices import Device
from besra.errors import Error
from besra.graph import Graph, Pin, Shape, TensorInfo
from besra.graph.operators import Cast
from besra.graph.operators.fused import ScaleShift
from besra.graph.operators.padding import ForgetShape
from besra.graph.padding import pad_dynamic_shapes
from besra.network.fixed_sizes import require_matching_size
from besra.network.inputs import SCALE_SUFFIX, SHIFT_SUFFIX, InputSignature, format_shape, get_channel_shape
from besra.runtime.dynamic_subgraph import DynamicSubgraph
from besra.runtime.plan import LayerInfo, Plan
from besra.support.memory import pause_garbage_collection


@pause_garbage_collection()
def build_plan(graph: Graph, device: Device, options: CompileOptions | None = None) -> Plan:
    graph = pad_dynamic_shapes(graph)
    if all(layer.tensors for layer in graph.get_required_layers()):
        return compile_plan(graph, device, options)
    subgraph = DynamicSubgraph(graph)
    plan = compile_plan(subgraph.build_static_prefix(), device, options)
    first = next(x for x in graph.get_required_layers() if not (x.tensors or isinstance(x.op, ForgetShape)))
    summary = LayerInfo(first.name, f"{type(first.op).__name__} and later layers in NumPy", (), 0)
    return replace(plan, layers=[*plan.layers, summary], dynamic_subgraph=subgraph)


def prepare_graph(graph: Graph, inputs: Sequence[InputSignature], outputs: Sequence[str] | None) -> Graph:
    """Specialize `graph` for `inputs`, and prepend each input's dtype conversion and normalization."""
    model, network = _specialize_graph(graph, {x.name: x.shape for x in inputs}, outputs), Graph(graph.source)
    replacements: dict[Pin, Pin] = {}
    for name, shape, dtype, is_normalized in inputs:
        x = network.add_static_input(name, TensorInfo(shape, np.dtype(dtype)))
        x = network.add(Cast(graph.inputs[name].dtype), x, name=name)
        if is_normalized:
            scale = network.add_static_input(name + SCALE_SUFFIX, TensorInfo(()))
            shift = network.add_static_input(name + SHIFT_SUFFIX, TensorInfo(get_channel_shape(shape)))
            x = network.add(ScaleShift(), x, scale, shift, name=name)
        replacements[model.get_input_pin(name)] = x
    pins = network.copy_subgraph(model, list(model.outputs.values()), replacements)
    for name, pin in zip(model.outputs, pins, strict=True):
        network.output(name, pin)
    return network


def _specialize_graph(graph: Graph, shapes: Mapping[str, Shape], outputs: Sequence[str] | None) -> Graph:
    """Add the declared shapes to any error: they are the usual remedy, unknown to the failing layer."""
    try:
        static_graph = graph.specialise(shapes, outputs)
        require_matching_size(graph, shapes, outputs)
        return static_graph
    except Error as error:
        hints = [
            f"input {name!r} has shape {list(shape)}, but the model declares {format_shape(declared)}"
            for name, shape in shapes.items()
            if (declared := graph.inputs[name].shape)
            and any(expected not in (None, actual) for expected, actual in zip(declared, shape, strict=True))
        ]
        raise Error("; ".join([str(error), *hints])) from None
