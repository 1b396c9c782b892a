"""Winograd convolution with each scheme, also where the default cost model would not choose it."""

from unittest.mock import Mock

import numpy as np
import pytest

from besra.compiler.cpu import conv, winograd
from besra.graph import operators as ops
from besra.kernels.cpu.winograd_transforms import WinogradScheme, build_transforms
from tests.support.engine import GraphBuilder

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SCHEMES = [
    x
    for x in map(WinogradScheme._make, np.ndindex(9, 8, 4, 4))
    if x.tile_size > 1 and x.kernel_size and x.stride and x.dilation and x.is_supported
]


def uses_winograd(net: GraphBuilder):
    return any(name.startswith("multiply_points") for name in net.build_plan().program.code)


@pytest.fixture
def tilings(monkeypatch):
    """The tilings of the layers that are lowered during the test."""
    recorded = []

    def lower_winograd(lowering, geometry, tiling):
        recorded.append(tiling)
        return winograd.lower_winograd(lowering, geometry, tiling)

    monkeypatch.setattr(conv, "lower_winograd", lower_winograd)
    return recorded


def test_the_transform_matrices_compute_a_convolution():
    random = np.random.default_rng(0)
    for scheme in SCHEMES:
        transforms = build_transforms(scheme)
        pixels, taps = random.normal(size=scheme.point_count), random.normal(size=scheme.kernel_size)
        products = (transforms.weights @ taps) * (transforms.inputs @ pixels)
        actual = transforms.outputs.T @ np.bincount(transforms.sum_indices, products)
        dilated = np.kron(taps, np.eye(scheme.dilation)[0])[: 1 + scheme.dilation * (len(taps) - 1)]
        expected = np.correlate(pixels, dilated)[:: scheme.stride]
        np.testing.assert_allclose(actual, expected, atol=1e-9, err_msg=str(scheme))


@pytest.mark.parametrize(
    ("tile_size", "kernel", "stride"),
    [(4, 3, 1), (5, 3, 1), (4, 3, 2), (2, 5, 1), (4, (1, 3), 1), (2, (7, 2), (2, 1))],
)
def test_each_scheme_at_the_edges_of_its_tiles(target, tile_size, kernel, stride):
    net = GraphBuilder()
    net.override_costs(winograd_tile_sizes=(tile_size,), im2col_cycles=1e9)
    for shape, pads in [
        ((1, 5, 1, 1), (3, 1, 3, 3)),
        ((2, 19, 9, 14), None),
        ((1, 7, 15, 131), (0, 5, 2, 0)),
    ]:
        net.add_conv(net.add_blocked_input(*shape), 21, kernel, stride, pads=pads)
    assert uses_winograd(net)
    net.check_outputs()


def test_dilated_convolution():
    net = GraphBuilder()
    net.override_costs(im2col_cycles=1e9)
    net.add_conv(net.add_blocked_input(1, 19, 9, 14), 21, 3, dilation=(2, 2), pads=(2, 0, 1, 3))
    assert uses_winograd(net)
    net.check_outputs()


@pytest.mark.parametrize(("stride", "channel_count", "size"), [(1, 16, 48), (1, 256, 24), (2, 64, 42)])
def test_the_largest_tiles_stay_within_the_tolerance(tilings, stride, channel_count, size):
    net = GraphBuilder()
    net.override_costs(winograd_tile_sizes=(6,), im2col_cycles=1e9)
    net.add_conv(net.add(ops.Relu(), net.add_blocked_input(1, channel_count, size, size)), 64, 3, stride)
    net.check_outputs(threads=[1])
    assert tilings


@pytest.mark.parametrize(("kernel", "dilation"), [(3, 1), ((2, 5), 1), (3, 2)])
def test_weights_that_the_gemm_transforms_along_x(tilings, kernel, dilation):
    net = GraphBuilder()
    net.override_costs(winograd_tile_sizes=(4,), size_penalty_cycles=1e6, im2col_cycles=1e9)
    net.add_conv(net.add_blocked_input(1, 70, 9, 27), 60, kernel, dilation=dilation)
    net.check_outputs()
    assert {tiling.is_lazy for tiling in tilings} == {True}


def test_a_small_map_with_many_channels_has_small_weights():
    net = GraphBuilder()
    net.add_conv(net.add_blocked_input(1, 128, 13, 13), 128, 3)
    assert uses_winograd(net)
    assert net.build_plan().constants.nbytes < 3 * (4 * 128 * 128 * 9)


@pytest.mark.parametrize("output_count", [3, 8, 24])
def test_few_outputs_with_several_lanes_each(output_count):
    net = GraphBuilder()
    net.override_costs(winograd_tile_sizes=(4,), im2col_cycles=1e9)
    net.add_conv(net.add_blocked_input(1, 272, 18, 23), output_count, 3)
    net.check_outputs(threads=[2])


def test_several_input_segments_with_a_residual_in_a_fusion_group(target):
    net = GraphBuilder()
    net.override_costs(spill_cycles_per_byte=1e6)
    bypass, branch = net.add_split(x := net.add_conv(net.add_random_input(1, 3, 75, 70), 20, 3))
    y = net.add_conv(net.add_shuffle(net.add(ops.Concat(1), net.add_conv(branch, 10, 3), bypass)), 20, 3)
    net.add_conv(net.add(ops.Relu(), net.add(ops.Add(), x, net.add(ops.Swish(), y))), 4)
    assert uses_winograd(net)
    net.check_outputs()


def test_threads_partition_the_rows_of_a_large_map_before_its_channels():
    net = GraphBuilder()
    net.add_conv(net.add_blocked_input(1, 96, 40, 40), 128, 3, name="y")
    call_counts = [len(net.build_plan(threads).call_layer_indices) for threads in (1, 2)]
    assert call_counts[1] <= call_counts[0] + 3  # each of the layers around the convolution gains a call
    np.testing.assert_array_equal(net.run(4)["y"], net.run(1)["y"])


def test_partitioning_the_channels_among_threads_is_bit_exact(target):
    net = GraphBuilder()
    net.add_conv(net.add_blocked_input(1, 150, 14, 13), 200, 3, name="y")
    assert uses_winograd(net)
    net.check_outputs(threads=[1])
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(net.run(threads)["y"], net.run(1)["y"])


def test_integer_valued_weights_have_exact_sums():
    net = GraphBuilder()
    x = net.add(ops.MaxPool((1, 1)), net.add_array_input(np.rint(40 * net.sample_normal(1, 32, 40, 40))))
    net.add(ops.Conv(), x, np.rint(40 * net.sample_normal(32, 32, 3, 3)))
    net.check_outputs(tolerance=0)


def test_layers_with_the_same_weights_store_them_once(monkeypatch):
    net, transform_weights = GraphBuilder(), Mock(wraps=winograd.transform_weights)
    monkeypatch.setattr(winograd, "transform_weights", transform_weights)
    net.override_costs(
        winograd_tile_sizes=(2,), im2col_cycles=1e9, memory_cycles_per_byte=0, size_penalty_cycles=0
    )
    weights = {size: net.sample_normal(32, 32, size, size) / 16 for size in (1, 3)}
    for size in (12, 8, 6):
        x = net.add_blocked_input(1, 32, size, size)
        for shared in weights.values():  # PyTorch's exporter shares an initializer through Identity
            x = net.add(ops.Conv(), x, net.add(ops.Identity(), shared))
    constant_bytes = net.build_plan().constants.nbytes
    assert transform_weights.call_count == 1
    assert constant_bytes < 2 * (4 * 4 + 1) * weights[1].nbytes
    net.check_outputs()


def test_pyramid_levels_choose_one_format_for_equal_weights(tilings):
    net = GraphBuilder()
    weights = net.sample_normal(64, 64, 3, 3)
    for size in (40, 24, 16):
        net.add(ops.Conv(pads=(1, 1, 1, 1)), net.add_blocked_input(1, 64, size, size), weights.copy())
    net.build_plan()
    assert len(tilings) == 3
    assert len({tiling.weight_format for tiling in tilings}) == 1


def test_constants_that_differ_in_one_element_are_not_merged():
    net = GraphBuilder()
    x, addend = net.add_random_input(1000), net.sample_normal(1000)
    for index in (1, 2):
        net.add(ops.Add(), x, addend + np.eye(1000, dtype=np.float32)[index])
    net.check_outputs()
