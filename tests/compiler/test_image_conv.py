"""The convolution of a planar image, direct and by Winograd's algorithm along y."""

from dataclasses import replace

import numpy as np
import pytest

from besra.compiler.cpu import image_conv
from besra.graph import operators as ops
from besra.graph.operators.image import ImageInput
from besra.graph.sampling import FrameLayout, ImageRect, build_input_tables
from tests.fuzz.random_graphs import assert_mean_error_is_small
from tests.support.engine import EAGER_FUSION, GraphBuilder

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(params=[1, 4], ids=["direct", "winograd"])
def kernel_name(request, monkeypatch):
    """Force a tile size, whatever its cost on this CPU, and return the name of its kernel."""
    monkeypatch.setattr(image_conv, "_TILE_SIZES", [request.param])
    return "convolve_image" if request.param == 1 else "convolve_image_winograd"


def get_kernel_names(net: GraphBuilder):
    return {name.rpartition("_")[0] for name in net.build_plan().program.code}


def test_padding_and_partial_tiles(target, kernel_name):
    net = GraphBuilder()
    net.add_conv(net.add_random_input(2, 3, 21, 101), 7, 7, 2, pads=(1, 4, 8, 2))
    assert kernel_name in get_kernel_names(net)
    net.check_outputs()


@pytest.mark.parametrize(
    ("channel_count", "output_count", "kernel", "stride", "group"),
    [(1, 130, (3, 4), (1, 3), 1), (4, 4, (2, 1), (2, 1), 2)],
    ids=["several panels", "merged groups"],
)
def test_other_shapes_with_a_residual(kernel_name, channel_count, output_count, kernel, stride, group):
    net = GraphBuilder()
    y = net.add_conv(net.add_random_input(1, channel_count, 13, 150), output_count, kernel, stride, group)
    net.add(ops.Relu(), net.add(ops.Add(), y, net.add_blocked_input(*y.shape)))
    assert kernel_name in get_kernel_names(net)
    net.check_outputs()


def test_integer_valued_weights_have_exact_sums():
    net = GraphBuilder()
    x = net.add_array_input(np.rint(40 * net.sample_normal(1, 3, 21, 60)))
    net.add(ops.Conv(), x, np.rint(40 * net.sample_normal(16, 3, 4, 4)))
    net.check_outputs(tolerance=0)


def test_a_letterboxed_frame_is_independent_of_the_thread_count_and_of_row_skipping(kernel_name):
    net = GraphBuilder()
    net.override_costs(**EAGER_FUSION)
    frame = net.random.integers(0, 256, (5, 7, 3), np.uint8)
    tables = build_input_tables(FrameLayout((7, 5), (3, 21), (0, 1, 2)), (100, 70), ImageRect(0, 21, 100, 23))
    op = ImageInput((0.01,) * 3, (-1.0, 0.0, -2.0), fill=114, letterbox=True)
    image = net.add(op, *map(net.add_array_input, (frame.ravel(), *tables)))
    net.add(ops.MaxPool((3, 3)), net.add(ops.Swish(), net.add_conv(image, 16, 6, 2)), name="y")
    assert kernel_name in get_kernel_names(net)
    net.check_outputs(threads=[1])
    results = [net.run(threads)["y"] for threads in (1, 2, 5)]
    net.options = replace(net.options, skip_rows=False)
    np.testing.assert_array_equal(results, [net.run(1)["y"]] * len(results))


def test_a_float_convolution_stores_bytes_for_an_int8_one(kernel_name):
    net = GraphBuilder()
    net.options = replace(net.options, force_int8=True)
    y = net.add_conv(net.add_random_input(1, 3, 11, 50), 16, 3)
    net.add_quantized_conv(net.add_fake_quantize(y), 16)
    assert kernel_name in get_kernel_names(net)
    assert_mean_error_is_small(net, threads=2)
