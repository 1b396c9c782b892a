"""Compiles a static graph into a plan: graph passes, lowering, scheduling, linking and code generation."""

import math
from functools import partial

import numpy as np

from besra.compiler.backend import Backend
from besra.compiler.linker import Linker
from besra.compiler.options import CompileOptions
from besra.compiler.steps import HostStep
from besra.compiler.views import StridedView
from besra.devices import Device
from besra.errors import error_context, require
from besra.graph import Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedAttention, FusedConv
from besra.jit import Call
from besra.runtime.plan import HostCall, LayerInfo, Plan, Port

DEFAULT_OPTIONS = CompileOptions()
MAX_ARENA_BYTES = 2**33
"""Offset tables hold int32 counts of floats."""


def create_backend(device: Device, options: CompileOptions) -> Backend:
    """Import and create the back end for `device`. No other compiler code tests the device's kind."""
    if device.target.is_gpu:
        from besra.compiler.gpu.backend import GpuBackend

        return GpuBackend(device, options)
    from besra.compiler.cpu.backend import CpuBackend

    return CpuBackend(device, options)


def compile_plan(graph: Graph, device: Device, options: CompileOptions | None = None) -> Plan:
    """Compile a graph whose shapes are all static."""
    # The steps are gone before the constants are packed, or the weights would be in memory twice.
    create_plan, linker = _compile_program(graph, device, options)
    return create_plan(constants=linker.pack_constants(device))


def _compile_program(
    graph: Graph, device: Device, options: CompileOptions | None
) -> tuple[partial[Plan], Linker]:
    backend = create_backend(device, options or DEFAULT_OPTIONS)
    graph = backend.run_passes(graph)
    _check_memory(graph, sum(pin.tensor.size * pin.tensor.dtype.itemsize for pin in graph.outputs.values()))
    inputs = {
        name: _create_port(f"input {i}", graph.get_input_pin(name)) for i, name in enumerate(graph.inputs)
    }
    outputs, count_ports, output_pins = _create_output_ports(graph)
    lowering = backend.lower_graph(graph, [port.symbol for port in inputs.values()], output_pins)
    steps = lowering.steps
    schedule = backend.schedule_steps(steps, partial(_check_memory, graph))
    linker = Linker(schedule.stages, schedule.release_indices)
    _check_memory(graph, linker.arena_bytes)

    host_layers = {step.layer for step in steps if isinstance(step, HostStep)}
    layer_indices = {layer: index for index, layer in enumerate(dict.fromkeys(step.layer for step in steps))}
    native_stages: list[list[list[Call]]] = []
    host_calls, call_layers = [], []
    for stage in schedule.stages:
        if isinstance(stage, HostStep):
            operands = [linker.link_view(x) if isinstance(x, StridedView) else x for x in stage.operands]
            layer, results = stage.layer, list(map(linker.link_view, stage.results))
            host_calls.append(HostCall(len(native_stages), layer_indices[layer], layer.op, operands, results))
        else:
            native_stages.append([[linker.link_call(call) for _, call in task] for task in stage])
            call_layers += [layer_indices[step.layer] for task in stage for step, _ in task]
    create_plan = partial(
        Plan,
        program=device.compile(native_stages, backend.options.flush_denormals),
        arena_bytes=linker.arena_bytes,
        stage_count=len(native_stages),
        is_long_running=schedule.is_long_running,
        inputs=inputs,
        outputs=outputs,
        count_ports=count_ports,
        layers=[_describe_layer(layer, layer in host_layers) for layer in layer_indices],
        call_layer_indices=np.array(call_layers, np.int32),
        error_flags=lowering.error_flags,
        host_calls=host_calls,
    )
    return create_plan, linker


def _check_memory(graph: Graph, byte_count: int) -> None:
    problem = f"the network needs over 8 GiB to run (at least {byte_count >> 20} MiB)"
    with error_context(graph.source):
        require(byte_count <= MAX_ARENA_BYTES, f"{problem}; use a smaller input or batch")


def _create_port(symbol: str, pin: Pin) -> Port:
    return Port(symbol, pin.shape, pin.tensor.dtype.str)


def _create_output_ports(graph: Graph) -> tuple[dict[str, Port], list[Port], dict[str, Pin]]:
    """Return the output ports, the extra ports that count their dynamic axes, and the pin of each symbol."""
    pins = {f"output {index}": pin for index, pin in enumerate(graph.outputs.values())}
    outputs = dict(zip(graph.outputs, map(_create_port, pins, pins.values()), strict=True))
    symbols = {pin: symbol for symbol, pin in pins.items()}
    count_ports: list[Port] = []
    for name, pin in graph.outputs.items():
        if (axis := pin.tensor.dynamic_axis) is None:
            continue
        count = pin.layer.outputs[-1]
        if count not in symbols:
            symbols[count] = symbol = f"count {len(count_ports)}"
            pins[symbol] = count
            count_ports.append(_create_port(symbol, count))
        outputs[name] = outputs[name]._replace(dynamic_axis=axis, count_symbol=symbols[count])
    return outputs, count_ports, pins


def _describe_layer(layer: Layer, is_on_host: bool) -> LayerInfo:
    operator, depth = type(layer.op).__name__, 0
    if isinstance(layer.op, FusedConv):
        operator, depth = _format_conv(layer, layer.op), math.prod(layer.inputs[1].shape[1:])
    elif isinstance(layer.op, ops.MatMul):
        depth = layer.inputs[0].shape[-1]
    elif isinstance(layer.op, FusedAttention):
        _, keys, values, *_ = layer.inputs
        depth = keys.shape[-2] * (keys.shape[-1] + values.shape[-1]) // values.shape[-1]
    operator += " in NumPy" * is_on_host
    return LayerInfo(layer.name, operator, layer.tensors[0].shape, 2 * depth * layer.tensors[0].size)


def _format_conv(layer: Layer, op: FusedConv) -> str:
    """Return a description such as "Conv 3x3/2+Add+Relu"."""
    _, input_count, height, width = layer.inputs[1].shape
    kind = "Depthwise" if input_count == 1 < op.conv.group else "Conv"
    stride = f"/{op.conv.strides[0]}" * (op.conv.strides[0] > 1)
    epilogue = [*op.before_residual, *(ops.Add() for _residual in layer.inputs[3:]), *op.after_residual]
    return "+".join([f"{kind} {height}x{width}{stride}", *(type(fused).__name__ for fused in epilogue)])
