"""The TFLite reader against LiteRT. This also covers the translations that it shares with TensorFlow."""

import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as s
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import besra
from besra.formats import read_model
from besra.formats.tflite.enums import OPERATOR_NAMES, TYPE_NAMES
from besra.formats.tflite.operators import BUILTINS, POST_PROCESS
from besra.graph import operators as ops
from tests.support.reference import compute_reference_outputs, sample_normal
from tests.support.tflite_cases import CASES, RELU, SAME, SHAPE, VALID, X, write_post_processor
from tests.support.tflite_models import TfliteModelBuilder, run_litert

BLAZEFACE = "models/tflite-blazeface/face_detection_short_range.tflite"
SSD = "models/tflite-ssd-mobilenet/coco_ssd_mobilenet_v1_1.0_quant_2018_06_29.tflite"
SSD_OUTPUTS = [POST_PROCESS, *(f"{POST_PROCESS}:{index}" for index in (1, 2, 3))]


def load_image(shared, name, size):
    return np.asarray(Image.open(shared / "images/photos" / name).resize((size, size)))[None]


def assert_equals_litert(path, *arrays, atol=1e-5, engine=True):
    inputs = dict(zip(read_model(path).inputs, arrays, strict=True))
    actual = (
        besra.load(path, threads=1).run(inputs)
        if engine
        else compute_reference_outputs(read_model(path), inputs)
    )
    expected = run_litert(path, *arrays)
    assert list(actual) == list(expected)
    for name, y in actual.items():
        assert (y.shape, y.dtype) == (expected[name].shape, expected[name].dtype)
        assert_allclose(y.astype(float), expected[name], rtol=1e-5, atol=atol, err_msg=name)


def test_enum_names_match_schema():
    for enum, names in [(s.BuiltinOperator, OPERATOR_NAMES), (s.TensorType, TYPE_NAMES)]:
        assert {getattr(enum, name): name for name in names.values()} == names
    assert BUILTINS.keys() <= set(OPERATOR_NAMES.values())


@pytest.mark.parametrize(("name", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_operator_equals_litert(tmp_path, name, inputs, options):
    model, x = TfliteModelBuilder(), sample_normal(*SHAPE, seed=1)
    model.add_input(SHAPE)
    count = getattr(options, "numSplits", getattr(options, "num", 1))
    model.add_operator(name, inputs, [model.add_tensor() for _ in range(count)], options)
    x = abs(x) if name in ("LOG", "SQRT", "RSQRT", "POW") else x
    assert_equals_litert(model.save(tmp_path), x, engine=False)


@pytest.mark.parametrize("engine", [False, True])
def test_top_k_with_integer_arithmetic_on_its_indices(tmp_path, engine):
    """The input has ties, of which the lower index wins."""
    model = TfliteModelBuilder()
    x = model.add_input(SHAPE)
    values, indices = model.add_tensor(), model.add_tensor(dtype="int32")
    model.add_operator("TOPK_V2", [x, np.int32(3)], [values, indices])
    remainders = model.add_operator("FLOOR_MOD", [indices, np.int32(-3)], [model.add_tensor(dtype="int32")])
    is_negative = model.add_operator("LESS", [remainders, np.int32(0)], [model.add_tensor(dtype="bool")])
    quotients = model.add_operator("FLOOR_DIV", [indices, np.int32(-2)], [model.add_tensor(dtype="int32")])
    has_negative = model.add_tensor(dtype="bool")
    model.add_operator("REDUCE_ANY", [is_negative, [1]], [has_negative], s.ReducerOptionsT())
    model.graph.outputs = [values, indices, remainders, is_negative, quotients, has_negative]
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE).round(), engine=engine)


@pytest.mark.parametrize("keep_dims", [False, True])
def test_fully_connected_of_two_activations(tmp_path, keep_dims):
    model = TfliteModelBuilder()
    inputs = [model.add_input(SHAPE), model.add_input((5, 4)), -1]
    model.add_operator("FULLY_CONNECTED", inputs, options=s.FullyConnectedOptionsT(keepNumDims=keep_dims))
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE), sample_normal(5, 4, seed=1))


@pytest.mark.parametrize("name", ["EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS_EQUAL"])
def test_comparison_and_selection(tmp_path, name):
    model = TfliteModelBuilder()
    x, row_mask = model.add_input((2, 7, 6, 4)), model.add_constant(np.array([True, False]))

    def add(operator, *inputs, dtype="bool"):
        return model.add_operator(operator, inputs, [model.add_tensor((2, 7, 6, 4), dtype)])

    mask, signs = add(name, x, np.float32([1, 0, -1, 0])), add("SIGN", x, dtype="float32")
    is_negative = add("LESS", signs, np.float32(0))
    model.graph.outputs = [
        add("SELECT", add("LOGICAL_AND", mask, add("LOGICAL_NOT", is_negative)), x, signs, dtype="float32"),
        add("SELECT", row_mask, x, signs, dtype="float32"),
        add("SELECT_V2", add("LOGICAL_OR", mask, is_negative), x, np.float32([5, 6, 7, 8]), dtype="float32"),
    ]
    assert_equals_litert(model.save(tmp_path), (sample_normal(2, 7, 6, 4) * 2).round(), engine=False)


@pytest.mark.parametrize("axis", [1, -1])
def test_arg_max(tmp_path, axis):
    model = TfliteModelBuilder()
    inputs, options = [model.add_input(SHAPE), [axis]], s.ArgMaxOptionsT(s.TensorType.INT32)
    model.add_operator("ARG_MAX", inputs, [model.add_tensor(dtype="int32")], options)
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE).round(), engine=False)


def test_shapes_computed_from_the_input(tmp_path):
    model = TfliteModelBuilder()
    shape = model.add_operator(
        "SHAPE", [model.add_input(SHAPE)], [model.add_tensor([4], "int32")], s.ShapeOptionsT(2)
    )
    model.add_operator(
        "ADD", [model.add_operator("FILL", [shape, np.float32(2)]), X], options=s.AddOptionsT()
    )
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE))


def test_space_to_batch_is_a_dilation(tmp_path):
    model = TfliteModelBuilder()
    x = model.add_operator(
        "SPACE_TO_BATCH_ND",
        [model.add_input(SHAPE), [2, 2], [[2, 3], [2, 2]]],
        [model.add_tensor((4, 6, 5, 4))],
    )
    x = model.add_operator(
        "CONV_2D", [x, sample_normal(5, 3, 3, 4), sample_normal(5)], options=s.Conv2DOptionsT(VALID, 1, 1)
    )
    model.add_operator("BATCH_TO_SPACE_ND", [x, [2, 2], [[0, 1], [0, 0]]])
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE))


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_per_channel_int8(tmp_path, name):
    rng, model, is_dense = np.random.default_rng(0), TfliteModelBuilder(), name == "CONV_2D"
    scales = np.float32([0.00113, 0.00397, 0.00071, 0.00209])  # irregular, to avoid rounding ties
    weights = rng.integers(-127, 128, (4 if is_dense else 1, 3, 3, 4), np.int8)
    inputs = [
        model.add_operator("QUANTIZE", [model.add_input(SHAPE)], [model.add_tensor(SHAPE, "int8", 0.03, -7)]),
        model.add_constant(weights, scale=scales, axis=0 if is_dense else 3),
        model.add_constant(rng.integers(-9999, 9999, 4, np.int32), scale=scales * np.float32(0.03)),
    ]
    options = s.Conv2DOptionsT(SAME, 1, 1, RELU) if is_dense else s.DepthwiseConv2DOptionsT(SAME, 1, 1, 1)
    y = model.add_operator(name, inputs, [model.add_tensor(SHAPE, "int8", 0.02, -20)], options)
    model.add_operator("DEQUANTIZE", [y])
    model.graph.outputs = [y, *model.graph.outputs]
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE))


def test_float16_activations_run_in_float32(tmp_path):
    x, *operands = (sample_normal(*shape).astype(np.float16) for shape in (SHAPE, (6, 1, 1, 4), (6,)))
    model = TfliteModelBuilder()
    inputs, outputs = [model.add_input(SHAPE, "float16"), *operands], [model.add_tensor(dtype="float16")]
    model.add_operator("CONV_2D", inputs, outputs, s.Conv2DOptionsT(SAME, 1, 1))
    (actual,) = besra.load(model.save(tmp_path)).run(x).values()
    weights, bias = map(np.float32, operands)
    np.testing.assert_allclose(actual, np.float32(x) @ weights[:, 0, 0].T + bias, atol=1e-5, strict=True)


@pytest.mark.parametrize("block", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sparse_weights(tmp_path, block, dtype):
    blocks = sample_normal(6, 4 // block, block).astype(dtype)
    rows, columns = np.nonzero(sample_normal(6, 4 // block, seed=1) > 0)
    starts = s.Int32VectorT(np.int32(np.searchsorted(rows, range(7))))
    levels = [s.DimensionMetadataT(0, length) for length in (6, 1, 1)]
    levels += [s.DimensionMetadataT(1, 0, 1, starts, 3, s.Uint8VectorT(np.uint8(columns)))]
    levels += [s.DimensionMetadataT(0, block)] * (block > 1)
    sparsity = s.SparsityParametersT(list(range(len(levels))), [3] * (block > 1), levels)
    model, shape = TfliteModelBuilder(), (6, 1, 1, 4)
    model.add_input(SHAPE)
    weights = model.add_constant(blocks[rows, columns], shape, sparsity=sparsity)
    weights = model.add_operator("DENSIFY", [weights], [model.add_tensor(shape, dtype)])
    if dtype == "float16":
        weights = model.add_operator("DEQUANTIZE", [weights], [model.add_tensor(shape)])
    model.add_operator("CONV_2D", [X, weights, sample_normal(6)], options=s.Conv2DOptionsT(SAME, 1, 1))
    assert_equals_litert(model.save(tmp_path), sample_normal(*SHAPE))


@pytest.mark.parametrize(
    ("regular", "background", "threshold"),
    [(False, 1, 0.1), (False, 0, 0.96), (True, 1, 0.1), (True, 0, 0.96)],
)
def test_post_processor(tmp_path, regular, background, threshold):
    path = write_post_processor(tmp_path, background, use_regular_nms=regular, nms_score_threshold=threshold)
    arrays = sample_normal(1, 60, 6), np.random.default_rng(1).random((1, 60, 3 + background), np.float32)
    *actual, count = besra.load(path, threads=1).run({"t0": arrays[0], "t1": arrays[1]}).values()
    *expected, expected_count = run_litert(path, *arrays).values()
    assert count == expected_count and (count < 12) == (threshold > 0.5)
    for y, expected_y in zip(actual, expected, strict=True):
        # LiteRT leaves the unfilled rows uninitialized.
        assert_allclose(y[:, : int(count[0])], expected_y[:, : int(count[0])], atol=1e-6)
        assert y.shape == expected_y.shape and not y[:, int(count[0]) :].any()


def add_nms(model, iou_threshold, *sigma, max_output_size=5):
    """Add version 5 if there is a `sigma`, and otherwise version 4. Return the outputs."""
    inputs = model.add_input((12, 4)), model.add_input((12,))
    parameters = np.int32(max_output_size), *np.float32([iou_threshold, 0.5, *sigma])
    outputs = [model.add_tensor(dtype=x) for x in ["int32", *["float32"] * len(sigma), "int32"]]
    model.add_operator(f"NON_MAX_SUPPRESSION_V{4 + len(sigma)}", [*inputs, *parameters], outputs)
    return outputs


def make_nms_inputs(max_score):
    """The first two boxes score highest, and their IoU is exactly 0.5."""
    boxes = np.random.default_rng(0).random((12, 4), np.float32)
    boxes[:2] = (0, 0, 1, 1), (0, 0, 1, 0.5)
    return boxes, np.linspace(max_score, 0, 12, dtype=np.float32)


@pytest.mark.parametrize("parameters", [(0.5,), (0.5, 0), (0, 0)])
def test_non_max_suppression(tmp_path, parameters):
    add_nms(model := TfliteModelBuilder(), *parameters)
    for max_score in (9, 0.7, 0.5):
        assert_equals_litert(model.save(tmp_path), *make_nms_inputs(max_score))


@pytest.mark.parametrize("slice_operator", ["SLICE", "STRIDED_SLICE"])
def test_kept_boxes_are_sliced_by_their_count(tmp_path, slice_operator):
    indices, count = add_nms(model := TfliteModelBuilder(), 0.5)
    end = model.add_operator("RESHAPE", [count, [1]], [model.add_tensor((1,), "int32")])
    is_strided = slice_operator == "STRIDED_SLICE"
    operands, options = [indices, [0], end, *[[1]] * is_strided], s.StridedSliceOptionsT()
    kept = model.add_tensor((1,), "int32", shapeSignature=[-1])
    model.add_operator(slice_operator, operands, [kept], options if is_strided else None)
    model.add_operator("GATHER", [model.graph.inputs[0], kept], options=s.GatherOptionsT())
    assert_equals_litert(model.save(tmp_path), *make_nms_inputs(0.7))


def test_soft_nms_is_rejected(tmp_path):
    add_nms(model := TfliteModelBuilder(), 0.5, 0.5)
    with pytest.raises(besra.Error, match="soft_nms_sigma of 0"):
        read_model(model.save(tmp_path))


def test_blazeface(shared):
    x = np.float32(load_image(shared, "faces_2.jpg", 128) / 127.5 - 1)
    assert_equals_litert(shared / BLAZEFACE, x, atol=2e-4)  # offsets reach 200 pixels


def test_each_layer_of_quantized_ssd(shared):
    """Integer kernels round twice, so a few values differ by 1. Each layer gets LiteRT's inputs."""
    x = load_image(shared, "dog.jpg", 300)
    expected = run_litert(shared / SSD, x, all_tensors=True)
    graph = read_model(shared / SSD)
    names = [name for name, pin in graph.names.items() if pin.value is None]
    graph = graph.specialise({names[0]: x.shape}, names)
    expected_by_pin = {pin: expected[name] for name, pin in graph.outputs.items()}
    feature_maps = [pin for pin in expected_by_pin if pin.op == ops.Transpose((0, 2, 3, 1))]
    expected_by_pin |= {
        pin.layer.inputs[0]: expected_by_pin[pin].transpose(0, 3, 1, 2) for pin in feature_maps
    }
    for name in names[1:]:
        op_name = name.partition(":")[0]
        feeds = {pin: y for pin, y in expected_by_pin.items() if pin.layer.name.partition(":")[0] != op_name}
        (y,) = graph.evaluate(feeds, [graph.outputs[name]])
        if name in SSD_OUTPUTS:
            assert_allclose(y, expected[name], atol=1e-6)
        else:
            difference = abs(y.astype(int) - expected[name])
            # A wrong rounding mode would change half of the values.
            assert y.dtype == np.uint8 and difference.max() <= 1 and difference.mean() < 0.25, name


def test_quantized_ssd(shared):
    """The off-by-one errors propagate. LiteRT's own kernels differ by 4/256 in these scores."""
    x, network = load_image(shared, "dog.jpg", 300), besra.load(shared / SSD, threads=1)
    actual, expected = network.run(x), run_litert(shared / SSD, x)
    assert list(actual) == SSD_OUTPUTS and actual[SSD_OUTPUTS[3]] == expected[SSD_OUTPUTS[3]]
    assert_allclose(actual[SSD_OUTPUTS[2]], expected[SSD_OUTPUTS[2]], atol=4 / 256)
    assert_array_equal(actual[SSD_OUTPUTS[1]][0, :4], expected[SSD_OUTPUTS[1]][0, :4])
    assert_allclose(actual[SSD_OUTPUTS[0]][0, :4], expected[SSD_OUTPUTS[0]][0, :4], atol=0.01)
    batched = network.run(np.concatenate([load_image(shared, "person.jpg", 300), x]))
    assert all(np.array_equal(batched[name][1:], actual[name]) for name in SSD_OUTPUTS)


def read_recipe(path):
    return besra.Recipe(**json.loads(read_model(path).metadata["recipe"]))


def test_recipes_of_the_real_models(shared):
    assert read_recipe(shared / BLAZEFACE) == besra.Recipe(size=128, color="rgb", mean=127.5, scale=1 / 127.5)
    labels = (shared / SSD).with_name("labelmap.txt")
    expected = besra.Recipe(size=300, fit="stretch", color="rgb", mean=0, scale=1, iou=0.6, labels=labels)
    assert read_recipe(shared / SSD) == expected


def test_metadata_of_an_int8_input(tmp_path):
    model = TfliteModelBuilder()
    model.add_operator("DEQUANTIZE", [model.add_input((1, 4, 6, 3), "int8", 0.25, -10)])
    model.add_metadata([10, 20, 30], [2, 4, 8])
    actual = read_recipe(path := model.save(tmp_path, labels="\ufeffcat\r\n\r\nhot dog\r\n"))
    assert (actual.size, actual.color, actual.labels) == ((6, 4), "rgb", ("cat", "", "hot dog"))
    pixels = np.broadcast_to([12, 28, 6], (1, 4, 6, 3))
    (real,) = run_litert(path, np.int8((pixels - actual.mean) * actual.scale)).values()
    assert_array_equal(real[0, 0, 0], [1, 2, -3])
    with pytest.raises(besra.Error, match=r"label file 'labels\.txt' is missing"):
        read_model(model.save(tmp_path))


@pytest.mark.parametrize(
    "labels",
    [("???", "cat", "???"), ("", "cat", "", "dog"), ("# cat", "dog"), ("0 cat", "2 dog"), ("a\x85b", "c")],
)
def test_each_line_of_an_embedded_label_file_is_one_class(tmp_path, labels):
    model = TfliteModelBuilder()
    model.add_operator("RELU", [model.add_input((1, 4, 6, 3))])
    model.add_metadata([0], [1])
    assert read_recipe(model.save(tmp_path, labels="\n".join(labels) + "\n\n")).labels == labels


def test_one_error_lists_all_unsupported_features(tmp_path):
    model = TfliteModelBuilder()
    model.add_operator(
        "edgetpu-custom-op",
        [model.add_operator("LSTM", [model.add_input(SHAPE, "complex64")])],
        custom={"a": 1},
    )
    with pytest.raises(besra.Error, match=r"(?s)model.tflite.*LSTM in 't1'.*edgetpu.*type COMPLEX64"):
        read_model(model.save(tmp_path))
    with pytest.raises(besra.Error, match="max_classes_per_detection"):
        read_model(write_post_processor(tmp_path, max_classes_per_detection=2, nms_score_threshold=0.0))


@pytest.mark.parametrize(("padding", "output"), [(-1, 1), (SAME, -1)])
def test_negative_indices_are_rejected(tmp_path, padding, output):
    model = TfliteModelBuilder()
    model.add_operator("MAX_POOL_2D", [model.add_input(SHAPE)], options=s.Pool2DOptionsT(padding, 1, 1, 2, 2))
    model.graph.outputs = [output]
    with pytest.raises(besra.Error, match="damaged"):
        read_model(model.save(tmp_path))


def test_reader_bug_is_not_reported_as_damaged_file(tmp_path, monkeypatch):
    model = TfliteModelBuilder()
    model.add_operator("MAX_POOL_2D", [model.add_input(SHAPE)], options=s.Pool2DOptionsT(SAME, 1, 1, 2, 2))
    monkeypatch.setattr("besra.formats.tf_operators.conv_pool.get_window_options", lambda *_: [][0])
    with pytest.raises(IndexError):
        read_model(model.save(tmp_path))


@pytest.mark.parametrize(
    ("option", "value"), [("max_detections", "many"), ("num_classes", 1.5), ("x_scale", [1, 2])]
)
def test_error_names_the_invalid_post_processor_option(tmp_path, option, value):
    with pytest.raises(besra.Error, match=f"option {option} must be"):
        read_model(write_post_processor(tmp_path, nms_score_threshold=0.0, **{option: value}))


@pytest.mark.parametrize("length", [10, 1000, 100_000, -100])
def test_truncated_file(shared, tmp_path, length):
    (path := tmp_path / "truncated.tflite").write_bytes((shared / SSD).read_bytes()[:length])
    with pytest.raises(besra.Error, match=r"truncated\.tflite: .*damaged"):
        read_model(path)
