"""Depth-first fusion on the CPU, and random graphs."""

import pytest

from besra.graph import operators as ops
from tests.fuzz.random_graphs import RandomGraph
from tests.support.engine import EAGER_FUSION, GraphBuilder

pytestmark = pytest.mark.usefixtures("target", "poisoned_memory")


def add_separable_convs(net: GraphBuilder, x):
    for stride in (1, 2, 1):
        x = net.add(ops.Relu(), net.add_conv(net.add_depthwise(x, stride=stride), 24))
    return x


def add_residual_blocks(net: GraphBuilder, x):
    for _ in range(2):
        x = net.add(ops.Add(), x, net.add_conv(net.add(ops.Relu(), net.add_conv(x, 8)), x.shape[1], 3))
    return net.add_conv(x, 4)


def add_shuffle_units(net: GraphBuilder, x):
    for _ in range(2):
        bypass, branch = net.add_split(x)
        x = net.add_shuffle(
            net.add(ops.Concat(1), bypass, net.add_conv(net.add_depthwise(net.add_conv(branch, 10)), 10))
        )
    return net.add_conv(x, 4)


def add_feature_pyramid(net: GraphBuilder, x):
    small = net.add_conv(net.add(ops.MaxPool((3, 3), strides=(2, 2), pads=(1, 1, 1, 1)), x), 12)
    large = [net.add_resize(small, *x.shape[2:], mode) for mode in ("nearest", "linear")]
    return net.add_conv(net.add(ops.Concat(1), x, net.add(ops.Mul(), *large)), 4)


def add_two_heads(net: GraphBuilder, x):
    net.add_conv(net.add_depthwise(x, 5), 4, stride=3)
    return net.add_conv(x, 6, 3, dilation=3)


def add_intermediate_output(net: GraphBuilder, x):
    """An intermediate feature map of the fusion group is also an output."""
    net.output("inner", inner := net.add_conv(net.add_depthwise(x), 8))
    net.output("outer", net.add_conv(net.add_depthwise(inner), 4))


SUBGRAPHS = [
    add_separable_convs,
    add_residual_blocks,
    add_shuffle_units,
    add_feature_pyramid,
    add_two_heads,
    add_intermediate_output,
]


def build_network(body, height, width) -> GraphBuilder:
    net = GraphBuilder()
    body(net, net.add_conv(net.add_random_input(1, 3, height, width), 20, 3))
    return net


@pytest.mark.parametrize("body", SUBGRAPHS)
@pytest.mark.slow("baseline")
def test_large_feature_maps_become_ring_buffers(body):
    net = build_network(body, 203, 61)
    net.check_outputs()
    fused = net.build_plan()
    net.override_costs(max_fusion_group_size=1)
    assert fused.stage_count < net.build_plan().stage_count
    assert fused.arena_bytes < net.build_plan().arena_bytes


@pytest.mark.parametrize("height", [1, 2, 5, 23])
@pytest.mark.parametrize("body", SUBGRAPHS)
@pytest.mark.slow("baseline")
def test_fusion_groups_with_few_rows(body, height):
    net = build_network(body, height, 9)
    net.override_costs(**EAGER_FUSION)
    net.check_outputs()


@pytest.mark.parametrize("body", SUBGRAPHS)
def test_long_tasks_are_split_into_stages(body):
    net = build_network(body, 45, 20)
    stage_count = net.build_plan().stage_count
    net.override_costs(max_task_cycles=5000)
    assert net.build_plan().stage_count > stage_count
    net.check_outputs()


@pytest.mark.any_device
@pytest.mark.parametrize("seed", range(12))
def test_random_graph(target, seed):
    net = RandomGraph(1000 * target.lanes + seed)
    net.override_costs(**EAGER_FUSION)
    net.check_outputs(tolerance=1e-4)
