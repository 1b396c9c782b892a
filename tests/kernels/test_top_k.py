"""TopK, CumSum and the reductions of integers against their NumPy references."""

import numpy as np
import pytest

from besra.graph import operators as ops
from besra.graph.operators.padding import HintLength
from tests.support.engine import GraphBuilder, load_network
from tests.support.exact import check_exact

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("poisoned_memory")]


def add_integers(net, dtype, *shape):
    """Add integers of the entire range, with ties and with pairs that differ only in the lowest bit."""
    limits = np.iinfo(dtype)
    pool = np.append(
        net.random.integers(limits.min, limits.max, 40, dtype), np.array([limits.min, limits.max], dtype)
    )
    return net.add_array_input(net.random.choice(np.append(pool, pool ^ 1), shape))


@pytest.mark.slow_on_gpu
def test_top_k_of_long_rows(target):
    net = GraphBuilder()
    for length, k in [(1, 1), (17, 17), (33, 9), (97, 96), (1500, 1000), (9001, 1), (40_001, 300)]:
        net.add(ops.TopK(), net.add_random_input(1, length), np.array([k]))
    periodic = net.sample_normal(2, 75, 80) + np.float32(9) * (np.arange(80) == 3)
    for x in (periodic.reshape(2, -1), np.zeros((2, 5000), np.float32), np.arange(5000, dtype=np.float32)):
        net.add(ops.TopK(), net.add_array_input(x), np.array([20]))
    check_exact(net)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.slow_on_gpu
def test_top_k_on_each_axis_with_ties_and_special_values(largest):
    net = GraphBuilder()
    values = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2])
    x = net.add_array_input(net.random.choice(values, (13, 21, 35)))
    for axis, length in enumerate(x.shape):
        for k in (1, 3, length - 1):
            net.add(ops.TopK(axis, largest), x, np.array([k]))
    check_exact(net)


@pytest.mark.parametrize(("dtype", "largest"), [("i8", True), ("i8", False), ("i4", False), ("u1", True)])
@pytest.mark.slow_on_gpu
def test_top_k_of_integers(dtype, largest):
    net = GraphBuilder()
    x = add_integers(net, np.dtype(dtype), 19, 130)
    net.add(ops.TopK(1, largest), x, np.array([100]))
    net.add(ops.ArgMax(1) if largest else ops.ArgMin(0), x)
    check_exact(net)


@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_top_k_stops_at_the_length_hint(dtype):
    net = GraphBuilder()
    length = net.add_array_input(np.array(0))
    cases = [((2, 9000), 300), ((2, 9000), 1), ((9, 40), 3)]
    for index, (shape, k) in enumerate(cases):
        x = net.add_array_input(net.random.integers(-999, 999, shape).astype(dtype))
        top = net.add(ops.TopK(), net.add(HintLength(1), x, length), np.array([k]))
        net.output(str(index), top.layer.outputs[1])
    network = load_network(net)
    for valid_count in (0, 2, 299, 2401, 9000):
        outputs = network.run(net.data | {"x0": np.array(valid_count)})
        for index, (_, k) in enumerate(cases):
            expected = np.argsort(-net.data[f"x{index + 1}"][:, :valid_count], kind="stable")[:, :k]
            np.testing.assert_array_equal(outputs[str(index)][:, :valid_count], expected)


@pytest.mark.slow_on_gpu
def test_cum_sum():
    net = GraphBuilder()
    for axis in (0, 1, -1):
        net.add(ops.CumSum(reverse=axis == 1), net.add_blocked_input(3, 9, 2, 5), np.array(axis))
        net.add(ops.CumSum(True, reverse=axis != 1), add_integers(net, np.int32, 3, 4, 5), np.array(axis))
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_reductions_of_integers():
    net = GraphBuilder()
    x = add_integers(net, np.int32, 9, 4, 5)
    for op in (ops.ReduceSum((0, 2)), ops.ReduceProd((1,), False), ops.ReduceMean((-1,)), ops.ReduceMax()):
        net.add(op, x)
    net.add(ops.ReduceMin((0,)), add_integers(net, np.int64, 2))
    check_exact(net)
