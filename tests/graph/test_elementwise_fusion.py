"""Trees of elementwise layers become one kernel."""

import numpy as np
import pytest

from besra.graph import operators as ops
from besra.graph.passes import elementwise
from tests.support.engine import GraphBuilder

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture
def net(monkeypatch):
    monkeypatch.setattr(elementwise, "_MIN_SIZE", 1)
    return GraphBuilder()


def list_operators(net):
    net.check_outputs(threads=[2])
    return [layer.operator for layer in net.build_plan().layers]


@pytest.mark.any_device
def test_tree_with_broadcast_and_repeated_inputs(net):
    x, y = net.add_random_input(5, 19), net.add(ops.Transpose(), net.add_random_input(19, 5))
    left = net.add(ops.Abs(), net.add(ops.Sub(), net.sample_normal(19), x))
    right = net.add(ops.Add(), net.add(ops.Mul(), y, x), net.add_random_input(5, 1))
    net.add(ops.Sub(), right, left)
    assert list_operators(net) == ["FusedElementwise"]


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_feature_maps_stay_blocked(net):
    x, y = (net.add_blocked_input(1, 20, 5, 7) for _ in range(2))
    gated = net.add(ops.Mul(), net.add_shuffle(x), net.add_random_input(1, 20, 1, 1))
    net.add(ops.Relu(), net.add(ops.Sub(), net.add(ops.Mul(), y, np.float32(3)), gated))
    assert set(list_operators(net)) == {"MaxPool", "FusedElementwise"}


def test_shared_and_broadcast_results_are_computed_once(net):
    shared = net.add(ops.Abs(), net.add_random_input(5, 19))
    net.add(ops.Neg(), shared)
    net.add(ops.Add(), shared, net.add(ops.Abs(), net.add_random_input(19)))
    assert "FusedElementwise" not in list_operators(net)


def test_long_chain_is_split(net):
    x = net.add_random_input(19)
    for _ in range(10):
        x = net.add(ops.Sub(), net.sample_normal(19), x)
    assert list_operators(net) == ["FusedElementwise"] * 2


def test_scale_before_a_transpose_joins_attention(net):
    queries, keys, values = (net.add_random_input(2, 8, 13) for _ in range(3))
    queries = net.add(ops.Transpose((0, 2, 1)), net.add(ops.Mul(), queries, np.float32(0.3)))
    weights = net.add(ops.Softmax(), net.add(ops.MatMul(), queries, keys))
    net.add(ops.MatMul(), weights, net.add(ops.Transpose((0, 2, 1)), values))
    assert set(list_operators(net)) <= {"FusedAttention", "Reshape"}
