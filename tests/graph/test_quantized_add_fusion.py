"""A quantized add becomes a depthwise convolution only if its operands are valid feature maps."""

import numpy as np
import pytest

from besra.graph import operators as ops
from tests.support.engine import GraphBuilder

SELECTIONS = {
    "three_axes": (ops.Gather(), np.array(0)),
    "five_axes": (ops.Expand(), np.array([2, 1, 8, 6, 6])),
    "one_channel": (ops.Gather(axis=1), np.array([3])),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_quantized_add_accepts_any_selection_from_a_convolution(name):
    net, (op, operand) = GraphBuilder(), SELECTIONS[name]
    x = net.add_blocked_input(1, 8, 6, 6)
    first, second = (net.add(op, net.add_conv(x, 8), operand) for _ in range(2))
    net.add_fake_quantize(net.add(ops.Add(), first, second))
    net.check_outputs(threads=[1])
