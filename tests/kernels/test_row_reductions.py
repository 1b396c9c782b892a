"""Softmax, layer normalization and reductions, at the row lengths where a GPU changes its thread count."""

import pytest

from besra.graph import operators as ops
from tests.support.engine import GraphBuilder

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("poisoned_memory")]


@pytest.mark.parametrize("length", [8, 9, 65, 257, 2100])
@pytest.mark.slow_on_gpu("8", "9", "65", "2100")
def test_rows_that_do_not_fill_the_last_block(length):
    net = GraphBuilder()
    x = net.add_array_input(net.sample_normal(35, length) - 5)
    net.add(ops.Softmax(), x)
    net.add(ops.LayerNormalization(), x, net.sample_normal(length), net.sample_normal(length))
    net.add(ops.ReduceMax((1,)), x)
    net.check_outputs(threads=[1])
