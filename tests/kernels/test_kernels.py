"""Each kernel against its NumPy reference, at sizes around its tile boundaries, on every instruction set."""

from itertools import product

import numpy as np
import pytest

from besra.compiler.cpu.register_tiling import choose_tile
from besra.graph import operators as ops
from besra.kernels.gpu.gemm import BLOCK_WIDTH
from tests.support.engine import GraphBuilder

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("target", "poisoned_memory")]


def get_boundary_sizes(*boundaries):
    return sorted({boundary + step for boundary in boundaries for step in (-1, 0, 1)} - {0})


@pytest.fixture
def lanes(target):
    """A CPU's vector width, or the threads along one axis of a GPU's block."""
    return BLOCK_WIDTH if target.multiprocessor_count else target.lanes


@pytest.fixture
def net():
    """Every layer without a consumer is an output, so one graph holds many cases."""
    return GraphBuilder()


def check_native(net):
    assert not net.build_plan().host_calls, "a NumPy fallback would be compared with its own reference"
    net.check_outputs()


def test_pointwise_convolution_with_each_register_tile(net, target, lanes):
    for output_count in [1, *get_boundary_sizes(*(lanes * count for count in (1, 2, 3, 4, 5, 8)))]:
        for pixels in get_boundary_sizes(choose_tile(target, output_count).pixels):
            net.add_conv(net.add_blocked_input(1, lanes + 1, 3, pixels), output_count)
    check_native(net)


def test_pointwise_convolution_of_any_depth_and_of_several_chunks(net, lanes):
    for channels in [1, *get_boundary_sizes(lanes, 3 * lanes)]:
        net.add_conv(net.add_blocked_input(2, channels, 3, 5), 20)
    net.add_conv(net.add_blocked_input(1, 300, 19, 23), 20)
    check_native(net)


@pytest.mark.slow_on_gpu
def test_narrow_convolution_with_several_lanes_per_channel(net, lanes):
    x = net.add_blocked_input(1, 6 * lanes, 3, 19)
    shifted = net.add(ops.Gather(axis=1), x, np.arange(2, 4 * lanes))  # adjacent in pairs only
    for source, kernel in [(x, 1), (shifted, 1), (x, (1, 2))]:
        for output_count in sorted({1, lanes // 4 + 1, lanes // 2, lanes, 3 * lanes // 2}):
            net.add_conv(source, output_count, kernel=kernel, stride=1 if kernel == 1 else 3)
    check_native(net)


WINDOWS = [
    {"kernel": 3},
    {"kernel": 3, "stride": 2},
    {"kernel": 1, "stride": 2},
    {"kernel": 5, "stride": (1, 3)},
    {"kernel": (1, 4), "stride": (2, 1)},
    {"kernel": 3, "dilation": (2, 3)},
    {"kernel": 2, "stride": 3, "pads": (0, 3, 4, 1)},
]


@pytest.mark.parametrize("is_planar", [True, False], ids=["planar input", "blocked input"])
def test_spatial_convolution(net, target, lanes, is_planar):
    channels = (1, 3, 4) if is_planar else (3, lanes, lanes + 1)
    create_input = net.add_random_input if is_planar else net.add_blocked_input
    widths = [1, *get_boundary_sizes(choose_tile(target, 20).pixels), 37]
    for index, (window, width) in enumerate(product(WINDOWS, widths)):
        x = create_input(1 + index % 2, channels[index % 3], 1 + index % 7, width)
        net.add_conv(x, 20, **window)
    check_native(net)


def test_grouped_convolution(net, lanes):
    for (group, input_count, output_count), kernel in product(
        [(2, 3, 2), (6, 2, 3), (3, 5, lanes), (2, lanes + 1, lanes + 1)], (1, 3)
    ):
        net.add_conv(
            net.add_blocked_input(2, group * input_count, 4, 7), group * output_count, kernel, group=group
        )
    net.add_conv(net.add_random_input(1, 4, 5, 5), 4, 3, group=2)
    check_native(net)


def test_depthwise_convolution(net, lanes):
    for window, (height, width) in product(WINDOWS, [(1, 1), (2, 3), (5, 4), (8, 13)]):
        net.add_depthwise(
            net.add_blocked_input(1 + height % 2, lanes + width % 3 - 1, height, width), **window
        )
    net.add_conv(net.add_blocked_input(1, 5, 6, 7), 15, 3, group=5)
    net.add_depthwise(net.add_blocked_input(1, 3, 4, 40), (1, 33))  # too wide for the sliding-window kernel
    check_native(net)


@pytest.mark.parametrize("kind", ["pointwise", "window", "depthwise", "grouped"])
def test_convolution_epilogue_with_activations_and_residuals(net, lanes, kind):
    for channels in (2 * lanes - 2, 2 * lanes):
        x = net.add_blocked_input(2, channels, 5, 7)
        group = {"depthwise": channels, "grouped": 2}.get(kind, 1)
        for residual in (x, net.add_shuffle(x), net.add_random_input(*x.shape), net.sample_normal(*x.shape)):
            y = net.add(
                ops.LeakyRelu(0.1), net.add_conv(x, channels, 1 if kind == "pointwise" else 3, group=group)
            )
            net.add(ops.Relu(), net.add(ops.Add(), y, residual))
    check_native(net)


@pytest.mark.parametrize("pool", [ops.MaxPool, ops.AveragePool])
def test_pooling(net, lanes, pool):
    pools = [
        pool((2, 2), strides=(2, 2)),
        pool((3, 3), ceil_mode=True, strides=(2, 2), pads=(1, 0, 0, 1)),
        pool((5, 5), pads=(2, 2, 2, 2)),
        pool((2, 3), strides=(3, 1), dilations=(1, 2), pads=(1, 2, 0, 2)),
    ]
    for op, channels, size in product(pools, get_boundary_sizes(lanes), [(3, 3), (4, 7), (9, 6)]):
        net.add(op, net.add_random_input(2, channels, *size))
    check_native(net)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize(net, lanes, mode):
    for channels, size in product(get_boundary_sizes(lanes), [(1, 1), (2, 3), (10, 14), (11, 4)]):
        net.add_resize(net.add_random_input(2, channels, 5, 7), *size, mode)
    check_native(net)


def test_elementwise_on_strided_tensors(net, lanes):
    for length in [1, *get_boundary_sizes(lanes, 2 * lanes, 128)]:
        x = net.add_random_input(9, length)
        for other in (net.add_random_input(9, length), net.add_random_input(9, 1), net.sample_normal(length)):
            net.add(ops.Sub(), x, other)
        net.add(ops.Sub(), x, net.add(ops.Transpose(), net.add_random_input(length, 9)))
        net.add(ops.Sub(), x, net.add_slice(x, 1, -1, -1000, -1))
    net.add(
        ops.Transpose((5, 3, 1, 4, 2, 0)), net.add_random_input(2, 3, 2, 3, 2, 3)
    )  # more axes than the kernel has
    check_native(net)


def test_elementwise_on_feature_maps(net, lanes):
    for channels in (lanes - 2, lanes, 2 * lanes + 2):
        x = net.add_blocked_input(2, channels, 3, 5)
        maps = (
            net.add_blocked_input(*x.shape),
            net.add_shuffle(x),
            net.add_random_input(*x.shape),
            net.sample_normal(*x.shape),
        )
        by_channel = (
            net.add_random_input(2, channels, 1, 1),
            net.sample_normal(channels, 1, 1),
            net.sample_normal(2, 1, 1, 1),
        )
        for other in (
            x,
            *maps,
            *by_channel,
            net.sample_normal(2, channels, 1, 1),
            net.add_random_input(1),
            net.add_random_input(3, 5),
        ):
            net.add(ops.Max(), other, x)
    check_native(net)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_every_uint8_and_float16_value_converts_exactly(net, dtype):
    values = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    net.add(ops.Cast(np.dtype(np.float32)), net.add_array_input(values[1:]), name="y")
    np.testing.assert_array_equal(net.run()["y"], values[1:].astype(np.float32), strict=True)


@pytest.mark.parametrize("op", [ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.Softmax])
def test_reductions(net, lanes, op):
    for length in [1, *get_boundary_sizes(lanes, 3 * lanes)]:
        negative = net.add_array_input(
            -1 - abs(net.sample_normal(7, length))
        )  # so that a masked lane's zero would be the maximum
        net.add(op(1 if op is ops.Softmax else (1,)), negative)
        for axis in range(4):
            net.add(op(axis if op is ops.Softmax else (axis,)), net.add_blocked_input(2, length, 3, 2))
    check_native(net)


@pytest.mark.slow_on_gpu
def test_softmax_of_many_short_rows(net, lanes):
    for length in (3, lanes):
        rows = net.add_array_input(-200 + 3 * net.sample_normal(1025, length + 1))
        net.add(ops.Softmax(1), net.add(ops.Gather(axis=1), rows, np.arange(1, length + 1)))
    check_native(net)


def test_concat_of_inputs_that_are_computed_in_its_result(net):
    a, b = (net.add(ops.Exp(), net.add_random_input(1, rows, 5)) for rows in (3, 4))
    inner = net.add(ops.Concat(1), a, b, a)
    net.add(ops.Concat(1), net.add(ops.Neg(), b), inner, a, name="outer")
    net.add(ops.Concat(2), inner, inner, name="interleaved")
    net.add(ops.Identity(), b, name="part")
    check_native(net)


def test_matmul(net, target, lanes):
    for columns in [1, *get_boundary_sizes(lanes, 4 * lanes)]:
        for rows, depth in zip(
            get_boundary_sizes(choose_tile(target, columns).pixels), (1, 16, 35), strict=True
        ):
            net.add(ops.MatMul(), net.add_random_input(2, rows, depth), net.sample_normal(depth, columns))
            net.add(
                ops.MatMul(), net.add_random_input(2, rows, depth), net.add_random_input(2, depth, columns)
            )
            net.add(ops.MatMul(), net.sample_normal(rows, depth), net.add_random_input(3, depth, columns))
    check_native(net)
