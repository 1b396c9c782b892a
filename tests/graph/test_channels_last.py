"""Layers between a transpose to NHWC and its inverse run on the blocked feature map."""

import numpy as np
import pytest

from besra.graph import operators as ops
from tests.support.engine import GraphBuilder

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def add_block(net, x, edit=lambda y: y):
    """Add a ConvNeXt block, with `edit` after its normalization."""
    width = x.shape[1]
    y = net.add(ops.Transpose((0, 2, 3, 1)), x)
    y = edit(net.add(ops.LayerNormalization(), y, net.sample_normal(width), net.sample_normal(width)))
    y = net.add(ops.MatMul(), y, net.sample_normal(width, width) / width**0.5)
    y = net.add(ops.Gelu(), net.add(ops.Add(), net.sample_normal(width), y))
    y = net.add(ops.Mul(), y, net.sample_normal(width))
    return net.add(ops.Add(), net.add(ops.Transpose((0, 3, 1, 2)), y), x)


def list_operators(net):
    return [layer.operator for layer in net.build_plan().layers]


@pytest.mark.any_device
@pytest.mark.parametrize("shape", [(1, 32, 9, 7), (2, 22, 5, 3), (1, 2, 4, 4)])
def test_block_runs_without_transposes(shape):
    net = GraphBuilder()
    x = net.add_shuffle(net.add_blocked_input(*shape))
    net.output("y", add_block(net, add_block(net, x)))
    net.check_outputs(threads=[2], tolerance=1e-4)
    operators = list_operators(net)
    assert operators.count("ChannelNormalization") == 2 and "Transpose" not in operators


@pytest.mark.parametrize("kind", ["column bias", "wide normalization", "second consumer", "left operand"])
def test_block_with_another_layer_keeps_its_transposes(kind):
    net = GraphBuilder()
    edits = {
        "column bias": lambda y: net.add(ops.Add(), y, net.sample_normal(8, 1)),
        "wide normalization": lambda y: net.add(ops.LayerNormalization(2), y, np.ones(8, np.float32)),
        "second consumer": lambda y: net.output("normalized", y) or y,
        "left operand": lambda y: net.add(ops.MatMul(), net.sample_normal(8, 8), y),
    }
    net.output("y", add_block(net, net.add_blocked_input(1, 8, 8, 8), edits[kind]))
    net.check_outputs(threads=[1])
    assert "ChannelNormalization" not in list_operators(net)
