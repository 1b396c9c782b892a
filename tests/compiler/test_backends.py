"""The back ends' rule tables, and the GPU scheduler's launch list."""

from dataclasses import dataclass

import pytest

from besra import devices
from besra.compiler.cpu.backend import CpuBackend
from besra.compiler.gpu.backend import GpuBackend
from besra.compiler.gpu.scheduler import PlannedLaunch, schedule_launches
from besra.compiler.memory_planner import Buffer
from besra.compiler.pipeline import create_backend
from besra.graph import operators as ops
from besra.graph.operator import Composite
from besra.jit import Call
from tests.support.engine import GraphBuilder


@dataclass(frozen=True)
class NegatedRelu(Composite):
    def expand(self, add, x, **_):
        return add(ops.Neg(), add(ops.Relu(), x))


def lower_negated_relu(lowering, layer, op):
    (result,) = lowering.allocate_outputs()
    lowering.add_elementwise_step(ops.Relu(), [lowering.get_strided(layer.inputs[0])], result)
    lowering.add_elementwise_step(ops.Neg(), [result], result)
    return result


def test_every_operator_with_a_cpu_rule_has_a_gpu_rule():
    assert CpuBackend.rules.keys() <= GpuBackend.rules.keys()


@pytest.mark.any_device
def test_a_composite_operator_stays_unexpanded_if_it_has_a_rule(device, monkeypatch):
    net = GraphBuilder()
    net.add(NegatedRelu(), net.add_random_input(3, 20))
    assert [layer.operator for layer in net.build_plan().layers] == ["Relu", "Neg"]
    backend = create_backend(devices.open_device(device), net.options)
    monkeypatch.setitem(backend.rules, NegatedRelu, lower_negated_relu)
    assert [layer.operator for layer in net.build_plan().layers] == ["NegatedRelu"]
    net.check_outputs()


@pytest.mark.any_device
def test_the_fallback_guard_plans_for_the_device_under_test(device, monkeypatch):
    net = GraphBuilder()
    net.add(ops.Softmax(1), net.add_random_input(3, 20))
    assert not net.build_plan().host_calls
    monkeypatch.delitem((CpuBackend if device == "cpu" else GpuBackend).rules, ops.Softmax)
    assert net.build_plan().host_calls


def test_a_launch_waits_only_for_conflicting_accesses():
    x, y, z = (Buffer(4) for _ in range(3))
    accesses = [(set(), {x}), ({x}, {y}), ({x}, {z}), (set(), {x})]
    schedule = schedule_launches([PlannedLaunch(None, Call(None, []), *sets) for sets in accesses])
    assert [sorted(call.dependencies) for (((_, call),),) in schedule.stages] == [[], [0], [0], [1, 2]]
    assert schedule.release_indices == [1, 3, 3, 4]
