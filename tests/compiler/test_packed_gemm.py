"""Large products on the CPU: Strassen's algorithm, and skipping the zeros after a ReLU."""

import numpy as np
import pytest

from besra.compiler.cpu import packed_gemm
from besra.graph import operators as ops
from tests.support.dynamic_graphs import DynamicModelBuilder
from tests.support.engine import EAGER_FUSION, GraphBuilder, load_network
from tests.support.onnx_cases import make_ints, save_model
from tests.support.reference import compute_reference_outputs

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture
def net():
    net = GraphBuilder()
    net.override_costs(min_sparse_size=64, strassen_sum_cost=-1)
    return net


@pytest.fixture
def algorithms(monkeypatch):
    """The name of the algorithm of each product that was compiled. Blocks and chunks are small."""
    names, pack_filters = [], packed_gemm.pack_filters
    monkeypatch.setattr(
        packed_gemm, "pack_filters", lambda x, y: names.append(type(y).__name__) or pack_filters(x, y)
    )
    monkeypatch.setattr(packed_gemm, "MAX_BLOCK_DEPTH", 128)
    return names


def check_outputs(net):
    net.check_outputs(threads=[1])
    np.testing.assert_equal(net.run(threads=3), net.run(threads=1))


def test_matrices_with_partial_tiles_and_panels(net, target, algorithms):
    for op, row_count, depth, column_count in [(ops.Neg(), 1201, 150, 224), (ops.Relu(), 601, 170, 224)]:
        x = net.add(op, net.add_random_input(1, row_count, depth))
        y = net.add(ops.MatMul(), x, net.sample_normal(depth, column_count))
        net.add(
            ops.Add(), net.add(ops.Add(), y, net.sample_normal(column_count)), net.add_random_input(*y.shape)
        )
    check_outputs(net)
    assert algorithms[:2] == ["Strassen", "ZeroSkipping"]


@pytest.mark.parametrize("batch_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_convolutions_of_windows_and_concatenated_inputs(net, algorithms, batch_size):
    net.override_costs(**EAGER_FUSION)
    parts = [net.add_blocked_input(batch_size, count, 19, 13) for count in (32, 58)]
    x = net.add(ops.Relu(), net.add_conv(net.add_shuffle(net.add(ops.Concat(1), *parts)), 110))
    y = net.add(ops.Relu(), net.add_conv(x, 128, 3, stride=2, dilation=(1, 2)))
    net.add(ops.Relu(), net.add_conv(y, 120, pads=(1, 0, 0, 2)))
    check_outputs(net)
    assert algorithms[:3] == ["Strassen", "ZeroSkipping", "ZeroSkipping"]


def test_channels_of_different_magnitudes_keep_their_precision(net, algorithms):
    input_scales, output_scales = np.float32(10) ** net.random.integers(-6, 7, (2, 64)).astype(np.float32)
    weights = net.sample_normal(64, 64) / input_scales[:, None] * output_scales
    weights[:, 5] = 0
    net.add(ops.MatMul(), net.add_array_input(net.sample_normal(40, 64) * input_scales), weights, name="y")
    errors = net.run(threads=1)["y"] - compute_reference_outputs(net, net.data)["y"]
    assert algorithms == ["Strassen"] and abs(errors / output_scales).max() < 1e-4


def test_integer_products_stay_exact(net, algorithms):
    x, weights = (net.random.integers(-255, 256, (64, 64)).astype(np.float32) for _ in range(2))
    net.add(ops.MatMul(), net.add_array_input(x), weights)
    net.check_outputs(threads=[1], tolerance=0)
    assert not algorithms


def test_nan_is_not_skipped(net, algorithms):
    x = net.add_random_input(20, 64)
    net.data["x0"][7, 63] = np.nan
    net.add(ops.MatMul(), net.add(ops.Relu(), x), net.sample_normal(64, 128), name="y")
    assert np.flatnonzero(np.isnan(net.run(threads=1)["y"]).any(1)).tolist() == [7]
    assert algorithms == ["ZeroSkipping"]


def test_padding_of_a_dynamic_axis_does_not_reach_valid_rows(net, algorithms, tmp_path):
    inputs = {"rows": np.zeros((12, 64), np.float32), "threshold": np.float32(0.5)}
    inputs["rows"][3:8] = 1 + net.random.random((5, 64))
    builder, weights = DynamicModelBuilder(**inputs), net.sample_normal(64, 64)
    reciprocals = builder("Reciprocal", builder("Unsqueeze", builder.filter_rows("rows"), make_ints(0)))
    path = save_model(builder.build_model(builder("MatMul", reciprocals, weights)), tmp_path)
    (actual,) = load_network(path, options=net.options).run(inputs).values()
    np.testing.assert_allclose(actual[0], 1 / inputs["rows"][3:8] @ weights, atol=1e-4)
    assert algorithms == ["Strassen"]
