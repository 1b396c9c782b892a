"""`Network.run`: inputs, outputs and errors."""

import re

import numpy as np
import pytest

import besra
from besra.graph import Graph
from besra.graph import operators as ops
from besra.network import planning
from tests.support.onnx_cases import make_input, make_op_case, make_weights, save_model
from tests.support.reference import assert_close, sample_normal

pytestmark = pytest.mark.usefixtures("poisoned_memory")

PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 5, 7), dtype=np.uint8)


def as_per_channel(*values):
    return np.float32(values)[:, None, None]


def load_identity(shape=None, **spec):
    """Load a network whose output "y" is its normalized input."""
    graph = Graph()
    graph.output("y", graph.input("x", shape, **spec))
    return besra.load(graph)


@pytest.fixture
def two_input_net():
    graph = Graph("pair")
    a = graph.input("a", (None, 3, 5, 7), mean=(1, 2, 3), scale=0.5)
    b = graph.input("b", (None, 1, 1, 7), mean=10)
    graph.add(ops.Neg(), a, name="negated")
    graph.output("sum", graph.add(ops.Add(), graph.add(ops.Abs(), a, name="absolute"), b))
    return besra.load(graph)


@pytest.fixture
def plans(monkeypatch):
    """The plans that are compiled during the test."""
    compiled, compile_plan = [], planning.compile_plan

    def record_plan(*arguments):
        compiled.append(compile_plan(*arguments))
        return compiled[-1]

    monkeypatch.setattr(planning, "compile_plan", record_plan)
    return compiled


# Inputs


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_mean_scale_and_shape_are_per_input(two_input_net, dtype):
    a, b = PIXELS.astype(dtype), sample_normal(1, 1, 1, 7)
    result = two_input_net.run({"b": b, "a": a})["sum"]
    assert result.dtype == np.float32
    assert_close(result, abs((a - as_per_channel(1, 2, 3)) * 0.5) + (b - 10))
    result = two_input_net.run({"": a, "b": b}, mean={"a": 0}, scale={"b": 3})["sum"]
    assert_close(result, a * np.float32(0.5) + (b - 10) * 3)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [(5, (5, 5, 5)), ([5], (5, 5, 5)), ((1, 2), (1, 2, 0)), ((1, 2, 3, 0), (1, 2, 3))],
)
def test_a_single_mean_is_broadcast_and_missing_means_are_zero(mean, expected):
    assert_close(
        load_identity().run(PIXELS, mean=mean, scale=2)["y"], (PIXELS - as_per_channel(*expected)) * 2
    )


@pytest.mark.parametrize("shape", [(), (4,), (2, 6), (1, 6, 3), (2, 6, 2, 2, 3)])
def test_channels_are_on_the_second_axis_at_any_rank(shape):
    x, mean = sample_normal(*shape), sample_normal(*shape[1:2], seed=1)
    expected = x - mean.reshape(mean.shape + (1,) * (len(shape) - 2))
    assert_close(load_identity().run(x, mean=mean)["y"], expected)


def test_mean_and_scale_are_per_call_and_applied_once():
    net, x = load_identity(), PIXELS.astype(np.float32)
    for mean, scale in [(0, 1), (4, 2), (4, 2), (1, 8), (0, 1)]:
        np.testing.assert_array_equal(net.run(x, mean=mean, scale=scale)["y"], (x - mean) * scale)
        np.testing.assert_array_equal(x, PIXELS)


def test_any_memory_layout_is_accepted():
    x = sample_normal(2, 3, 5, 7)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (x[::-1, :, ::2], np.asfortranarray(x), np.broadcast_to(x[:1], x.shape), unaligned):
        np.testing.assert_array_equal(load_identity().run(view)["y"], view)


# Outputs


def test_an_intermediate_tensor_needs_only_its_ancestors(two_input_net, plans):
    normalized = (PIXELS - as_per_channel(1, 2, 3)) * 0.5
    assert_close(two_input_net.run({"a": PIXELS}, "absolute")["absolute"], abs(normalized))
    assert [layer.operator for layer in plans[0].layers] == ["Cast", "ScaleShift", "Abs"]
    results = two_input_net.run(PIXELS, ["negated", "a"])
    assert list(results) == ["negated", "a"]
    np.testing.assert_array_equal(list(results.values()), [-normalized, normalized])


def test_a_plan_is_compiled_only_for_a_new_shape_or_new_outputs(two_input_net, plans):
    for x, output, count in [
        (PIXELS, "absolute", 1),
        (PIXELS + 1, "absolute", 1),
        (PIXELS[:, :, :2], "absolute", 2),
        (PIXELS, "negated", 3),
        (PIXELS, "absolute", 3),
    ]:
        assert two_input_net.run(x, output)[output].shape == x.shape
        assert len(plans) == count


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_results_share_no_memory(dtype):
    graph = Graph()
    y = graph.add(ops.Add(), x := graph.input("x", dtype=dtype), x)
    pins = [x, y, y, graph.add(ops.Flatten(0), y), graph.add_constant(np.ones(4, dtype))]
    for index, pin in enumerate(pins):
        graph.output(f"y{index}", pin)
    net, x = besra.load(graph), np.full(4, 3, dtype)
    first = list(net.run(x).values())
    for result in net.run(x * 5).values():
        result[:] = -1
    assert [result.flat[0] for result in first] == [3, 6, 6, 6, 1]
    for index, result in enumerate(first):
        assert not any(np.shares_memory(result, other) for other in [x, *first[:index]])
    assert net.run(x)["y4"].tolist() == [1] * 4


def test_a_host_call_runs_between_kernels():
    graph, x = Graph(), sample_normal(1, 5, 4, 6)
    pooled = graph.add(ops.MaxPool((1, 1)), graph.input("x"))
    graph.add(ops.Neg(), graph.add(ops.Pad("reflect"), pooled, np.array([0, 0, 1, 2] * 2)), name="y")
    net = besra.load(graph)
    np.testing.assert_array_equal(net.run(x)["y"], -np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)], "reflect"))
    assert [layer.operator for layer, _ in net.profile(x, runs=1)] == ["MaxPool", "Pad in NumPy", "Neg"]


@pytest.fixture
def conv_path(tmp_path):
    return save_model(make_op_case("Conv", make_input(1, 3, 5, 7), make_weights(4, 3, 3, 3)).model, tmp_path)


def test_the_workspace_and_the_profile_describe_the_plan(conv_path):
    net = besra.load(conv_path)
    declared = net.workspace_bytes
    net.run(sample_normal(1, 3, 50, 70))
    assert 0 < declared < net.workspace_bytes
    ((layer, _),) = net.profile(net.example_inputs(), runs=2)
    assert layer == ("layer", "Conv 3x3", (1, 4, 3, 5), 2 * 27 * 60)


# Errors

X = sample_normal(1, 3, 5, 7)


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ({"inputs": X.astype(np.float64)}, ["'x0' is float64", "use .astype(np.float32)"]),
        ({"inputs": "image.jpg"}, ["'x0'", "must be float32"]),
        ({"inputs": [[1], [1, 2]]}, ["'x0'", "array"]),
        ({"inputs": X[0]}, ["'x0' has shape [3, 5, 7]", "takes [1, 3, 5, 7]"]),
        ({"inputs": X[:0]}, ["'x0'", "empty"]),
        ({"inputs": X.transpose(0, 2, 3, 1)}, ["Conv 'layer'", "take 3 channels", "[1, 3, 5, 7]"]),
        ({"inputs": X[:, :, :2]}, ["Conv 'layer'", "too small", "[1, 3, 5, 7]"]),
        ({"inputs": {"image": X}}, ["no input 'image'", "['x0']"]),
        ({"inputs": {}}, ["no data", "['x0']"]),
        ({"outputs": "layr"}, ["'layr'", "did you mean one of ['layer']"]),
        ({"outputs": []}, ["outputs is empty"]),
        ({"mean": [1, 2, 3, 4]}, ["'x0'", "3 channels, but the mean has 4"]),
        ({"mean": {"image": 1}}, ["mean: there is no input 'image'"]),
        ({"scale": [1, 2, 3]}, ["scale one number"]),
    ],
)
def test_an_invalid_call_reports_the_file_the_context_and_the_remedy(conv_path, arguments, fragments):
    net = besra.load(conv_path)
    with pytest.raises(besra.Error, match=f"^{re.escape(str(conv_path))}: ") as caught:
        net.run(**{"inputs": X} | arguments)
    assert [fragment for fragment in fragments if fragment not in str(caught.value)] == []
    assert net.run(X)["y"].shape == (1, 4, 3, 5)


def test_an_integer_input_takes_no_mean():
    with pytest.raises(besra.Error, match="int64, so it takes no mean"):
        load_identity(dtype=np.int64).run(np.arange(3), mean=1)


@pytest.mark.parametrize(
    ("options", "fragments"),
    [
        ({"device": "tpu"}, "use cpu, cuda or opencl"),
        ({"precision": "fp8"}, "use 'fp32'"),
        ({"threads": 0}, "an integer from 1"),
        ({"threads": 1.5}, "an integer from 1"),
    ],
)
def test_an_invalid_option_is_rejected_at_load(conv_path, options, fragments):
    with pytest.raises(besra.Error, match=fragments):
        besra.load(conv_path, **options)


def test_an_unknown_instruction_set_is_rejected(conv_path, monkeypatch):
    monkeypatch.setenv("BESRA_ISA", "mmx")
    with pytest.raises(besra.Error, match=r"BESRA_ISA is 'mmx'.*baseline"):
        besra.load(conv_path)
