"""A head's box branch computes only the pixels that the cells above the threshold depend on."""

import numpy as np
import pytest

from besra.graph import FLOAT
from besra.graph import operators as ops
from besra.graph.operators.heads import ANCHOR_WIDTH, BoxCoder, DecodeBoxes, ScoreTransform
from tests.fuzz.random_graphs import HeadGraph
from tests.support.engine import EAGER_FUSION, GraphBuilder
from tests.support.reference import compute_reference_outputs

pytestmark = pytest.mark.usefixtures("poisoned_memory")

HEIGHT, WIDTH = 11, 23


def add_separable_branch(net, x):
    for kernel, dilation in [(5, 1), (3, 2)]:
        x = net.add_conv(net.add_depthwise(x, kernel, dilation=dilation), 20)
    return x


def add_strided_branch(net, x):
    enlarged = net.add_conv(net.add_resize(x, 2 * HEIGHT, 2 * WIDTH), 20)
    return net.add_conv(net.add_depthwise(enlarged, stride=2, pads=(0, 0, 1, 1)), 20)


def add_residual_branch(net, x):
    y = net.add(ops.Relu(), net.add_conv(x, 20))
    return net.add(ops.Add(), net.add_conv(y, 20, (1, 3), dilation=3), y)


def add_padded_branch(net, x):
    """The last columns depend only on padding."""
    narrow = net.add_conv(x, 20, (1, 9), pads=(0, 0, 0, 0))
    return net.add_depthwise(net.add_conv(narrow, 20), 1, pads=(0, 0, 0, 8))


@pytest.mark.parametrize(
    "add_branch", [add_separable_branch, add_strided_branch, add_residual_branch, add_padded_branch]
)
@pytest.mark.parametrize("costs", [{}, EAGER_FUSION])
def test_skipped_pixels_change_no_box(add_branch, costs):
    net = GraphBuilder()
    net.override_costs(**costs)
    boxes = net.add_conv(add_branch(net, net.add_blocked_input(1, 20, HEIGHT, WIDTH)), 4)
    logits = np.where(net.random.random((1, 1, HEIGHT, WIDTH)) < 0.04, 1, -1).astype(FLOAT)
    logits[..., 0, 0] = logits[..., -1, -1] = logits[..., 4, -1] = logits[..., 5, 0] = 1
    decoder = DecodeBoxes(BoxCoder("corners"), ScoreTransform("sigmoid"), (WIDTH, HEIGHT))
    constants = np.array([0.5], FLOAT), np.ones(1, np.uint8), np.ones((HEIGHT * WIDTH, ANCHOR_WIDTH), FLOAT)
    outputs = net.add(decoder, *constants, boxes, net.add_array_input(logits)).layer.outputs
    net.output("boxes", outputs[0])
    net.output("count", outputs[-1])
    count, expected = (logits > 0).sum(), compute_reference_outputs(net, net.data)
    actual = net.run(threads=2)
    assert actual["count"] == count
    np.testing.assert_allclose(actual["boxes"][:count], expected["boxes"][:count], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_box_branches(seed):
    net = HeadGraph(seed)
    net.override_costs(**EAGER_FUSION if seed % 2 else {})
    net.check_outputs(threads=[1 + seed % 3], tolerance=1e-4)
