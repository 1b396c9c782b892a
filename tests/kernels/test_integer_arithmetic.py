"""Elementwise operators whose kernels must equal their NumPy references exactly."""

import numpy as np
import pytest

from besra.graph import operators as ops
from tests.support.engine import GraphBuilder
from tests.support.exact import check_exact

pytestmark = [pytest.mark.any_device, pytest.mark.slow_on_gpu, pytest.mark.usefixtures("poisoned_memory")]


def test_unary_operators_on_integers():
    net = GraphBuilder()
    x = net.add_array_input(np.array([-(2**63), -(2**40) - 1, -3, 0, 5, 2**63 - 1]))
    for op in (ops.Abs(), ops.Sign(), ops.Relu(), ops.Clip(-2.0, 4.0), ops.Clip(min=1.0)):
        net.add(op, x)
    check_exact(net)


def test_mod_of_floats_of_any_magnitude():
    net = GraphBuilder()
    special = np.float32([0, 1, -1, 3, 80, np.inf, -np.inf, np.nan, 3.4e38, 1e-20])
    scales = np.float32(10) ** net.random.integers(-15, 38, 60).astype(np.float32)
    values = np.append(special, net.sample_normal(60) * scales)
    a, b = net.add_array_input(values), net.add_array_input(values[:, None].copy())
    for fmod in (False, True):
        net.add(ops.Mod(fmod), a, b)
    check_exact(net)


def test_arg_max_of_the_last_index():
    net = GraphBuilder()
    x = net.add_array_input(net.random.integers(3, size=(5, 20)).astype(np.float32))
    net.add(ops.ArgMax(1, select_last_index=True), x)
    net.add(ops.ArgMin(-2, keepdims=False, select_last_index=True), x)
    check_exact(net)
