"""Gathers and scatters with run-time indices against their NumPy references, and the error flags."""

import numpy as np
import pytest

import besra
from besra.devices import open_device
from besra.graph import operators as ops
from besra.graph.operators.padding import HintLength
from besra.runtime import plan_cache
from besra.runtime.executor import Executor
from tests.support.engine import GraphBuilder
from tests.support.exact import check_exact

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("poisoned_memory")]


def add_values(net, *shape, dtype=np.float32):
    return net.add_array_input(net.random.integers(0, 2 if dtype is bool else 9, shape).astype(dtype))


def add_indices(net, lengths, *shape, dtype=np.int64):
    return net.add_array_input(net.random.integers(-np.array(lengths), lengths, shape).astype(dtype))


@pytest.mark.slow_on_gpu
def test_gathers_on_each_axis():
    net, shape = GraphBuilder(), (2, 9, 3, 37)
    for x in (net.add_random_input(*shape), net.add_blocked_input(*shape)):
        for axis, length in enumerate(shape):
            net.add(ops.Gather(axis), x, add_indices(net, length, 2, 5))
            net.add(ops.Gather(axis - 4), x, add_indices(net, length))
            element_shape = (*shape[:axis], 11, *(n - 1 for n in shape[axis + 1 :]))
            net.add(ops.GatherElements(axis), x, add_indices(net, length, *element_shape))
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_gather_nd_with_each_depth_and_batch():
    net, shape = GraphBuilder(), (2, 9, 19)
    x = net.add_random_input(*shape)
    for batch, depth in [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (2, 1)]:
        for rows in [(), (10,)]:
            indices = add_indices(net, shape[batch : batch + depth], *shape[:batch], *rows, depth)
            net.add(ops.GatherND(batch), x, indices)
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_gathers_of_each_type():
    net = GraphBuilder()
    for dtype in (bool, np.float16, np.uint32, np.float64):
        x = add_values(net, 6, 21, dtype=dtype)
        net.add(ops.Gather(), x, add_indices(net, 6, 9, dtype=np.int32))
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_scatters_apply_duplicates_in_order():
    net, shape = GraphBuilder(), (3, 9, 4, 19)
    x = net.add_blocked_input(*shape)
    for axis, length in enumerate(shape):
        update_shape = (*shape[:axis], 23, *(n - 1 for n in shape[axis + 1 :]))
        indices = add_indices(net, length, *update_shape)
        net.add(ops.ScatterElements(axis), x, indices, net.add_random_input(*update_shape))
        indices = add_indices(net, shape[: axis + 1], 2, 40, axis + 1)
        net.add(ops.ScatterND(), x, indices, net.add_random_input(2, 40, *shape[axis + 1 :]))
    rows = net.add(ops.Expand(), add_indices(net, 3, 5, 1, 1, 1), np.array([5, *shape[1:]]))
    net.add(ops.ScatterElements(), x, rows, net.add_blocked_input(5, *shape[1:]))
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_scatters_with_reductions_and_other_types():
    net = GraphBuilder()
    cases = [("add", "f4"), ("mul", "i4"), ("max", "f4"), ("min", "i1"), ("none", bool), ("none", "f8")]
    for reduction, dtype in cases:
        x, updates = (add_values(net, rows, 21, dtype=dtype) for rows in (4, 9))
        net.add(ops.ScatterND(reduction), x, add_indices(net, 4, 9, 1), updates)
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_scatters_with_constant_indices():
    net = GraphBuilder()
    x, unique = net.add_random_input(30, 5), np.argwhere(np.ones((30, 2)))
    for indices in (unique, np.append(unique, [[-1, -4]], axis=0)):
        net.add(ops.ScatterND(), x, indices, net.add_random_input(len(indices)))
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_padding_of_integers_is_exact():
    net = GraphBuilder()
    net.add(ops.Pad(), add_indices(net, 2**60, 2, 3), np.array([1, 0, 0, 2]), np.array(2**60 + 1))
    check_exact(net)


@pytest.mark.slow_on_gpu
def test_scatter_ignores_the_updates_after_the_length_hint():
    net = GraphBuilder()
    indices, updates, length = map(
        net.add_array_input, (np.array([[2], [0], [2]]), np.float32([1, 2, 3]), np.array(2))
    )
    net.add(
        ops.ScatterND(), np.zeros(3, np.float32), indices, net.add(HintLength(), updates, length), name="y"
    )
    assert net.run()["y"].tolist() == [2, 0, 1]


def test_invalid_scatter_index_raises():
    net = GraphBuilder()
    indices = net.add_array_input(np.array([[1, 2], [0, 10**9]]))
    net.add(ops.ScatterND(), net.add_random_input(2, 3), indices, net.add_random_input(2), name="fill")
    with pytest.raises(besra.Error, match=r"ScatterND 'fill': indices \[1000000000\] .* axis 1 of \[2, 3\]"):
        net.run()


@pytest.mark.parametrize("index", [5, -6, 2**32, 2**63 - 1, -(2**63)])
def test_invalid_index_raises_and_the_next_call_succeeds(device, index):
    net = GraphBuilder()
    x = net.add_random_input(5, 40)
    net.add(ops.Gather(), x, add_indices(net, 5, 3), name="valid")
    net.add(ops.Gather(), x, add_indices(net, 5, 3), name="{rows}")
    opened = open_device(device)
    plan_cache.write_plan(key := plan_cache.build_key("error flags", device), net.build_plan())
    executor = Executor(plan_cache.read_plan(key), opened)
    invalid = net.data | {"x2": np.array([0, index, 1])}
    message = f"Gather '{{rows}}': indices [{index}] are out of bounds for axis 0 of [5, 40]"
    with pytest.raises(besra.Error) as error:
        executor.run(invalid)
    assert str(error.value) == message
    np.testing.assert_array_equal(executor.run(net.data)["{rows}"], net.data["x0"][net.data["x2"]])


def test_abandoned_call_leaves_no_error(device):
    net = GraphBuilder()
    net.add(ops.Gather(), net.add_random_input(5), add_indices(net, 5, 3))
    executor = Executor(net.build_plan(), open_device(device))
    results = executor.run_pipelined([net.data, net.data | {"x1": np.array([0, 9, 1])}])
    next(results)
    results.close()
    assert len(list(executor.run_pipelined([net.data] * 3))) == 3
