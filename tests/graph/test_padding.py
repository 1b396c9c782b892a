"""Graphs with data-dependent shapes compile to one plan, and give ONNX Runtime's outputs."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import besra
from besra import formats
from besra.graph import Graph, TensorInfo
from besra.graph import operators as ops
from besra.graph.operators.padding import PadToShape
from besra.graph.padding import infer_capacities, pad_dynamic_shapes
from besra.network import planning
from tests.support.device import get_test_device
from tests.support.dynamic_graphs import ROW_COUNT, DynamicModelBuilder, make_random_model, make_row_inputs
from tests.support.onnx_cases import INT64_MAX, assert_matches, make_ints, run_onnx_runtime, save_model

pytestmark = pytest.mark.usefixtures("poisoned_memory")

THRESHOLDS = (0.5, -1, 1, 0.85)
"""Some rows pass, then all, none and few, so that each call finds the padding of another in the arena."""


def make_builder(**inputs):
    return DynamicModelBuilder(**make_row_inputs(np.random.default_rng(0), 0), **inputs)


def iterate_row_inputs(seed=0, **inputs):
    return (make_row_inputs(np.random.default_rng(seed), threshold) | inputs for threshold in THRESHOLDS)


def load_network(model, directory):
    return besra.load(save_model(model, directory), device=get_test_device(), threads=2)


def read_static_graph(model, directory):
    graph = formats.read_model(save_model(model, directory))
    return graph.specialise({name: spec.shape for name, spec in graph.inputs.items()})


def check_model(model, directory, calls=None):
    """Compare each call with ONNX Runtime, and return the profile's operators that run in NumPy."""
    network = load_network(model, directory)
    for inputs in calls or iterate_row_inputs():
        assert_matches(network.run(inputs), run_onnx_runtime(model, inputs))
    return [layer.operator for layer, _ in network.profile(inputs, runs=1) if "NumPy" in layer.operator]


@pytest.mark.parametrize("seed", range(20, 50))
def test_pass_preserves_the_outputs_of_a_random_graph(seed, tmp_path):
    model = make_random_model(seed)
    graph = pad_dynamic_shapes(read_static_graph(model, tmp_path))
    assert all(layer.tensors for layer in graph.get_required_layers())
    for inputs in iterate_row_inputs(seed):
        feeds = {graph.get_input_pin(name): value for name, value in inputs.items()}
        outputs = dict(zip(graph.outputs, graph.evaluate(feeds, list(graph.outputs.values())), strict=True))
        assert_matches(outputs, run_onnx_runtime(model, inputs))


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(x, marks=pytest.mark.slow) for x in range(20, 50))])
def test_random_graph_runs_natively(seed, tmp_path):
    assert check_model(make_random_model(seed), tmp_path, iterate_row_inputs(seed)) == []


def add_batched_nms(net, boxes, scores, labels):
    """Add torchvision's `batched_nms`, as its exporter writes it."""

    def add_nms():
        step = net("Add", net("ReduceMax", boxes, keepdims=0), np.float32(1))
        offsets = net("Unsqueeze", net("Mul", net("Cast", labels, to=TensorProto.FLOAT), step), make_ints(1))
        shifted = net("Unsqueeze", net("Add", boxes, offsets), make_ints(0))
        limits = make_ints(INT64_MAX), np.float32([0.3])
        rows = net("NonMaxSuppression", shifted, net("Unsqueeze", scores, make_ints(0, 1)), *limits)
        return net("Squeeze", net("Gather", rows, make_ints(2), axis=1), make_ints(1))

    is_empty = net("Equal", net("ReduceProd", net("Shape", boxes), keepdims=0), np.int64(0))
    return net.add_if(is_empty, make_ints, add_nms)


def make_one_stage_model():
    """The tail of torchvision's SSD: the top 4 of each of 3 classes, then the top 5 after NMS."""
    net, parts = make_builder(), []
    for label in range(3):
        scores = net("Gather", "rows", np.int64(label), axis=1)
        indices = net("Transpose", net("NonZero", net("Greater", scores, "threshold")))
        k = net("ReduceMin", net("Concat", make_ints(4), net.get_length(indices), axis=0))
        scores, order = net("TopK", net("GatherND", scores, indices), k, outputs=2)
        boxes = net("Gather", net("GatherND", "rows", indices), order)
        parts.append((boxes, scores, net("Expand", np.int64(label), net("Shape", scores))))
    candidates = [net("Concat", *tensors, axis=0) for tensors in zip(*parts, strict=True)]
    kept = net("Slice", add_batched_nms(net, *candidates), make_ints(0), make_ints(5))
    return net.build_model(*(net("Gather", x, kept) for x in candidates))


@pytest.mark.any_device
def test_one_stage_detector_starts_warm(tmp_path, monkeypatch):
    model = make_one_stage_model()
    assert check_model(model, tmp_path) == []
    monkeypatch.delattr(planning, "compile_plan")
    assert check_model(model, tmp_path) == []


def test_top_k_and_slice_bound_the_capacity(tmp_path):
    graph = read_static_graph(make_one_stage_model(), tmp_path)
    tensors = infer_capacities(graph, list(graph.outputs.values()))
    assert [(x.shape, x.dynamic_axis) for x in tensors] == [((5, 4), 0), ((5,), 0), ((5,), 0)]


@pytest.mark.parametrize(("comparison", "capacity"), [("Less", 5), ("GreaterOrEqual", ROW_COUNT)])
def test_where_of_a_comparison_bounds_the_capacity(comparison, capacity, tmp_path):
    """MMDeploy writes min(5, n) as where(5 < n, 5, n). The opposite comparison gives the maximum."""
    net = make_builder()
    length = net.get_length(net.filter_rows("rows"))
    shape = net("Where", net(comparison, make_ints(5), length), make_ints(5), length)
    model = net.build_model(net("Expand", "threshold", shape))
    assert check_model(model, tmp_path) == []
    graph = read_static_graph(model, tmp_path)
    assert [x.shape for x in infer_capacities(graph, list(graph.outputs.values()))] == [(capacity,)]


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_second_stage_runs_natively(tmp_path):
    rng = np.random.default_rng(1)
    features = rng.random((1, 5, 6, 6), np.float32)
    net = make_builder(features=features)
    regions = net("Mul", net.filter_rows("rows"), np.float32([3, 3, 9, 9]))
    shape = net("Concat", net.get_length(regions), make_ints(5, 2, 2), axis=0)
    pooled = net("ConstantOfShape", shape)
    for op_type, scale in [("Less", 1.0), ("GreaterOrEqual", 0.5)]:  # the levels of a feature pyramid
        rows = net.find_rows(net(op_type, net("Gather", regions, np.int64(2), axis=1), np.float32(4)))
        operands = net("Gather", regions, rows), net("Mul", rows, np.int64(0))
        level = net("RoiAlign", "features", *operands, output_height=2, output_width=2, spatial_scale=scale)
        indices = net("Expand", net("Unsqueeze", rows, make_ints(1, 2, 3)), net("Shape", level))
        pooled = net("ScatterElements", pooled, indices, level)
    hidden = net("Flatten", net("Conv", pooled, rng.random((3, 5, 1, 1), np.float32)))
    model = net.build_model(net("Relu", net("Gemm", hidden, rng.random((12, 7), np.float32))))
    assert check_model(model, tmp_path, iterate_row_inputs(features=features)) == []


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_nms_of_several_images_and_classes_takes_run_time_limits(tmp_path):
    rng = np.random.default_rng(2)
    inputs = {"boxes": rng.random((2, 70, 4), np.float32), "scores": rng.random((2, 3, 70), np.float32)}
    calls = [
        inputs | {"limit": make_ints(limit), "iou": np.float32([iou]), "min_score": np.float32([min_score])}
        for limit, iou, min_score in [(4, 0.3, 0.5), (INT64_MAX, 0.1, -1), (0, 0.5, 0), (9, 0, 2), (70, 1, 0)]
    ]
    net = DynamicModelBuilder(**calls[0])
    assert check_model(net.build_model(net("NonMaxSuppression", *calls[0])), tmp_path, calls) == []


@pytest.mark.any_device
def test_nonzero_spans_several_chunks(tmp_path):
    values = np.random.default_rng(3).random((3, 50, 47), np.float32)
    net = DynamicModelBuilder(x=values)
    calls = [{"x": values * (values > threshold)} for threshold in (0.5, -1, 1, 0.999)]
    assert check_model(net.build_model(net("NonZero", "x")), tmp_path, calls) == []


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_padding_to_a_fixed_row_count_gives_a_static_shape(tmp_path):
    net = make_builder()
    rows = net("Slice", net.filter_rows("rows"), make_ints(0), make_ints(5))
    pads = net(
        "Concat", make_ints(0, 0), net("Sub", make_ints(5), net.get_length(rows)), make_ints(0), axis=0
    )
    model = net.build_model(net("Pad", rows, pads))
    assert check_model(model, tmp_path) == []
    (output,) = pad_dynamic_shapes(read_static_graph(model, tmp_path)).outputs.values()
    assert (output.shape, output.tensor.dynamic_axis) == ((5, 4), None)


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_inputs_may_give_k_and_slice_bounds(tmp_path):
    net = make_builder(k=make_ints(0))
    values, _ = net("TopK", "rows", "k", axis=0, outputs=2)
    model = net.build_model(values, net("Slice", "rows", net("Neg", "k"), make_ints(-1)))
    calls = [next(iterate_row_inputs(k=make_ints(k))) for k in (3, ROW_COUNT, 0)]
    assert check_model(model, tmp_path, calls) == []
    with pytest.raises(besra.Error, match="k is 13, which is negative or exceeds"):
        load_network(model, tmp_path).run(calls[0] | {"k": make_ints(13)})


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
@pytest.mark.parametrize(
    ("op_type", "operand", "threshold", "message"),
    [
        ("Gather", make_ints(ROW_COUNT - 1), 0.5, r"indices \[11\] are out of bounds"),
        ("Gather", make_ints(0), 1, "axis 0 is empty"),
        ("GatherND", np.array([[-ROW_COUNT, 0]]), 0.5, "out of bounds"),
        ("TopK", make_ints(ROW_COUNT), 0.5, "k is 12"),
    ],
)
def test_padding_is_out_of_bounds(op_type, operand, threshold, message, tmp_path):
    net, rng = make_builder(), np.random.default_rng(0)
    attributes = {"axis": 0, "outputs": 2} if op_type == "TopK" else {}
    net(op_type, net.filter_rows("rows"), operand, **attributes)
    model = net.build_model(net.nodes[-1].output[0])
    network, inputs = load_network(model, tmp_path), make_row_inputs(rng, -1)
    with pytest.raises(besra.Error, match=message):
        network.run(make_row_inputs(rng, threshold))
    assert_matches(network.run(inputs), run_onnx_runtime(model, inputs))


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_constant_index_in_a_branch_that_is_not_taken_may_be_out_of_bounds(op_type, tmp_path):
    net = make_builder()
    condition, indices = net("Greater", "threshold", np.float32(1)), np.full((1, 1), ROW_COUNT)
    result = net.add_if(condition, lambda: net(op_type, "rows", indices), lambda: net("Neg", "rows"))
    check_model(net.build_model(result), tmp_path)


def test_padding_of_constant_indices_may_be_out_of_bounds(tmp_path):
    net = make_builder()
    length = net("Squeeze", net.get_length(net.filter_rows("rows")), make_ints(0))
    indices = net("Unsqueeze", net("Range", np.int64(0), length, np.int64(1)), make_ints(1))
    model = net.build_model(
        net("ScatterND", np.zeros(11, np.int64), indices, net("Reshape", indices, make_ints(-1)))
    )
    assert check_model(model, tmp_path, [make_row_inputs(np.random.default_rng(0), 0.5)]) == []


def test_nms_with_a_negative_iou_threshold_keeps_one_box_per_class():
    """ONNX Runtime refuses such a threshold, so the reference is the oracle."""
    rng, graph = np.random.default_rng(4), Graph()
    boxes, scores = rng.random((1, 9, 4), np.float32), rng.random((1, 2, 9), np.float32)
    limits = make_ints(5), np.float32([-0.1])
    graph.output("y", graph.add(ops.NonMaxSuppression(), boxes, graph.input("scores", scores.shape), *limits))
    expected = ops.NonMaxSuppression().run_reference(boxes, scores, *limits)
    assert len(expected) == 2
    np.testing.assert_array_equal(besra.load(graph).run(scores)["y"], expected)


def make_unbounded_model():
    """The rank of the result depends on whether exactly one row passes."""
    net = make_builder()
    return net.build_model(net("Neg", net("Squeeze", net.filter_rows("rows"))))


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_unbounded_shape_runs_in_numpy_and_is_profiled(tmp_path):
    assert check_model(make_unbounded_model(), tmp_path) == ["Squeeze and later layers in NumPy"]


def test_unbounded_shape_has_no_capacity(tmp_path):
    graph = read_static_graph(make_unbounded_model(), tmp_path)
    with pytest.raises(besra.Error, match=r"Squeeze .* no static bound"):
        infer_capacities(graph, list(graph.outputs.values()))


def test_output_may_have_two_dynamic_axes(tmp_path):
    net = make_builder()
    a, b = (net.filter_rows("rows", column=column) for column in (0, 1))
    check_model(net.build_model(net("MatMul", a, net("Transpose", b))), tmp_path)


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_static_layers_follow_pad_to_shape():
    graph = Graph()
    x = graph.add_static_input("x", TensorInfo((4,)))
    values = graph.add(ops.Gather(), x, graph.add(ops.NonZero(), x))
    (tensor,) = infer_capacities(graph, [values])
    padded = graph.add(PadToShape(tensor.shape, tensor.dtype, math.nan), values)
    graph.output("y", graph.add(ops.Reshape(), padded, make_ints(2, 2)))
    data, expected = np.float32([0, 5, 0, 7]), [[5, 7], [math.nan, math.nan]]
    np.testing.assert_array_equal(besra.load(graph, device=get_test_device()).run(data)["y"], expected)
    np.testing.assert_array_equal(*graph.evaluate({x: data}, [graph.outputs["y"]]), expected)


@pytest.mark.parametrize("op", [ops.ArgMax(0, keepdims=False), ops.ArgMin(0, keepdims=False)])
def test_arg_extreme_of_nan_is_not_in_the_padding(op):
    graph = Graph()
    rows = graph.add(ops.Transpose((1, 0)), graph.add(ops.NonZero(), graph.input("mask", [4])))
    graph.output("y", graph.add(op, graph.add(ops.GatherND(), graph.input("x", [4]), rows)))
    inputs = {"mask": np.float32([0, 1, 1, 0]), "x": np.full(4, np.nan, np.float32)}
    assert besra.load(graph).run(inputs)["y"] == 0
