"""Strassen's algorithm adds adjacent rows of a matrix, which may be unrelated tokens or images."""

import numpy as np
import pytest

from besra.compiler.cpu import matmul
from besra.graph import operators as ops
from tests.support.engine import GraphBuilder


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("is_convolution", [False, True])
def test_each_row_of_a_product_keeps_its_precision(monkeypatch, is_convolution):
    monkeypatch.setattr(matmul, "prefers_convolution", lambda *_: is_convolution)
    net = GraphBuilder()
    net.override_costs(strassen_sum_cost=-1)
    rows, weights = net.sample_normal(45, 70), net.sample_normal(70, 64) / 64
    rows[::3] *= np.logspace(-25, 37, 15, dtype=np.float32)[:, None]
    rows[1], rows[4, 69], rows[7, 0], rows[10, 5] = 0, np.nan, -np.inf, 3e38
    net.add(ops.MatMul(), net.add_array_input(rows.reshape(3, 15, 70)), weights, name="y")
    actual, is_finite = net.run(threads=2)["y"].reshape(45, 64), np.isfinite(rows).all(1)
    expected = rows[is_finite].astype(float) @ weights
    assert (abs(actual[is_finite] - expected) <= 1e-5 * abs(expected).max(1, keepdims=True)).all()
    assert not np.isfinite(actual[~is_finite]).any()
