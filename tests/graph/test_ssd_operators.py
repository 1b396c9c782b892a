"""PriorBox and DetectionOutput, against OpenCV where it is correct, and otherwise against literal values."""

import dataclasses

import cv2
import numpy as np
import pytest
from onnx import TensorProto, helper

import besra
from besra.errors import Error
from besra.graph.graph import Graph
from besra.graph.operators.boxes import DetectionOutput, PriorBox
from tests.support.device import get_test_device

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("poisoned_memory")]


def build_graph(op, inputs):
    """Return a static graph of one layer, and its output."""
    graph = Graph()
    pins = [graph.input(f"x{index}") for index in range(len(inputs))]
    graph.output("y", graph.add(op, *pins, name="head"))
    static_graph = graph.specialise({f"x{index}": x.shape for index, x in enumerate(inputs)})
    return static_graph, static_graph.outputs["y"]


def run_operator(op, *inputs):
    """Return the reference's outputs, after checking that the compiled network matches them."""
    graph, result = build_graph(op, inputs)
    feeds = {graph.names[f"x{index}"]: x for index, x in enumerate(inputs)}
    values = graph.evaluate(feeds, result.layer.outputs)
    for value, tensor in zip(values, result.layer.tensors, strict=True):
        assert value.dtype == tensor.dtype
        assert value.shape == tensor.shape or tensor.dynamic_axis == 2
    compiled = besra.load(graph, device=get_test_device()).run(dict(zip(graph.inputs, inputs, strict=True)))
    np.testing.assert_allclose(compiled["y"], values[0], rtol=1e-5, atol=1e-5, strict=True)
    return values


def run_opencv(op, *inputs, omit=()):
    """Run `op` as an ONNX node, since OpenCV misparses some attributes in a prototxt."""
    attributes = {
        name: int(value) if isinstance(value, bool) else value
        for name, value in dataclasses.asdict(op).items()
        if value not in (None, ()) and name not in omit
    }
    named = {f"x{index}": x for index, x in enumerate(inputs)}
    graph = helper.make_graph(
        [helper.make_node(type(op).__name__, list(named), ["y"], **attributes)],
        "one layer",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in named.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [])],
    )
    net = cv2.dnn.readNetFromONNX(np.frombuffer(helper.make_model(graph).SerializeToString(), np.uint8))
    for name, x in named.items():
        # Without the wrapper, OpenCV would interpret the last of three axes as color channels.
        net.setInput(cv2.Mat(x, wrap_channels=False), name)
    return net.forward()


def make_image(height, width):
    return np.zeros((1, 3, height, width), np.float32)


def make_detection_output(**options):
    defaults = {"num_classes": 1, "share_location": True, "background_label_id": -1, "code_type": "CORNER"}
    return DetectionOutput(**defaults | {"nms_threshold": 0.5, "keep_top_k": -1} | options)


def detect_boxes(boxes, scores, **options):
    """Return the valid output rows for already decoded `boxes`. `scores` is [priors, classes]."""
    priors, conf = np.float32(boxes).reshape(1, 1, -1), np.float32([scores])
    op = make_detection_output(num_classes=conf.shape[2], variance_encoded_in_target=True, **options)
    rows, count = run_operator(op, np.zeros_like(priors), conf, priors)
    assert not rows[0, 0, count[0] :].any()
    return rows[0, 0, : count[0]]


@pytest.mark.parametrize("seed", range(60))
def test_priors_match_opencv(seed):
    random = np.random.default_rng(seed)

    def draw_floats(low, high, count):
        return tuple(random.uniform(low, high, count).tolist())

    def draw_bool():
        return bool(random.integers(2))

    count = random.integers(1, 4)
    options = {"variance": draw_floats(0.1, 0.3, random.choice([1, 4])), "normalized_bbox": draw_bool()}
    # OpenCV clamps priors in pixels to [0, 1], and miscounts more than two offsets.
    options["clip"] = options["normalized_bbox"] and draw_bool()
    if draw_bool():
        options |= {"offset_w": draw_floats(0, 1, 2), "offset_h": draw_floats(0, 1, 2)}
    if draw_bool():
        options |= {"step_w": random.uniform(4, 20), "step_h": random.uniform(4, 20)}
    if seed % 4:
        ratios = tuple(random.choice([1, 2, 0.5, 3, 1 / 3], random.integers(5)).tolist())
        options |= {
            "min_size": draw_floats(5, 40, count),
            "max_size": draw_floats(41, 90, count * draw_bool()),
        }
        options |= {"aspect_ratio": ratios, "flip": draw_bool()}
    else:
        options |= {"width": draw_floats(5, 60, count), "height": draw_floats(5, 60, count)}
    op = PriorBox(offset=random.uniform(), **options)
    inputs = make_image(*random.integers(1, 8, 2)), make_image(*random.integers(40, 120, 2))

    expected = run_opencv(op, *inputs, omit=["offset"] if op.offset_w else [])
    np.testing.assert_allclose(run_operator(op, *inputs)[0], expected, rtol=1e-5, atol=1e-5)


def test_priors_are_a_constant_whose_step_depends_on_the_feature_size():
    for cells in (2, 4):
        _, priors = build_graph(PriorBox(min_size=(10,)), [make_image(1, cells), make_image(10, 100)])
        corners = priors.value[0, 0].reshape(-1, 4)
        np.testing.assert_allclose(corners[:, [0, 2]].mean(1), (np.arange(cells) + 0.5) / cells, rtol=1e-6)


def test_priors_in_pixels_are_clamped_to_the_image():
    (priors,) = run_operator(
        PriorBox(min_size=(30,), normalized_bbox=False), make_image(1, 1), make_image(20, 40)
    )
    assert priors[0, 0].tolist() == [5, 0, 34, 19]


def test_each_offset_generates_one_prior():
    op = PriorBox(min_size=(4,), offset_w=(0.25, 0.5, 0.75), offset_h=(0.5,) * 3, normalized_bbox=False)
    (priors,) = run_operator(op, make_image(1, 1), make_image(8, 8))
    assert priors[0, 0].reshape(-1, 4).tolist() == [[0, 2, 3, 5], [2, 2, 5, 5], [4, 2, 7, 5]]


def test_img_w_and_img_h_override_the_image_size():
    overridden = run_operator(
        PriorBox(min_size=(8,), img_w=64, img_h=32), make_image(2, 3), make_image(100, 100)
    )
    np.testing.assert_array_equal(
        overridden, run_operator(PriorBox(min_size=(8,)), make_image(2, 3), make_image(32, 64))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": ()}, "the priors have no sizes"),
        ({"min_size": (0,)}, "min_size must be positive"),
        ({"max_size": (8,)}, "max_size 8 must exceed its min_size 8"),
        ({"max_size": (9, 10)}, "one max_size for each min_size"),
        ({"aspect_ratio": (-2,)}, "aspect_ratio must be positive"),
        ({"width": (4,)}, "one height for each width"),
        ({"width": (4,), "height": (4,)}, "one set or the other"),
        ({"offset_w": (0.5,)}, "one offset_h for each offset_w"),
        ({"offset": np.nan}, "offsets must be finite"),
        ({"variance": (0.1, 0.2)}, "1 or 4 variances"),
        ({"step_h": 0}, "step_h must be positive"),
    ],
)
def test_invalid_prior_attributes_are_rejected(options, message):
    with pytest.raises(Error, match=f"PriorBox 'head': .*{message}"):
        run_operator(PriorBox(**{"min_size": (8,)} | options), make_image(2, 2), make_image(8, 8))


@pytest.mark.parametrize("seed", range(120))
def test_detections_match_opencv(seed):
    random = np.random.default_rng(seed)
    batch, count, classes = random.integers([1, 1, 2], [4, 80, 6]).tolist()
    flags = [field.name for field in dataclasses.fields(DetectionOutput) if field.type is bool]
    op = DetectionOutput(
        num_classes=classes,
        background_label_id=int(random.integers(classes + 1)),
        code_type=str(random.choice(["CORNER", "CENTER_SIZE", "center_size"])),
        nms_threshold=random.uniform(0.1, 0.7),
        keep_top_k=int(random.integers(1, 100)),
        top_k=int(random.choice([-1, 0, 1, 5, 40])),
        confidence_threshold=random.uniform(0, 0.8),
        **{name: bool(random.integers(2)) for name in flags},
    )
    # Clipping in pixels needs the image input, which OpenCV accepts only in a prototxt.
    op = dataclasses.replace(op, clip=op.clip and op.normalized_bbox)
    extent = 1 if op.normalized_bbox else 50
    low = random.uniform(-0.1, 0.8, (count, 2))
    corners = np.hstack([low, low + random.uniform(0.1, 0.5, (count, 2))]) * extent
    prior_rows = (
        [corners] if op.variance_encoded_in_target else [corners, random.uniform(0.1, 0.3, (count, 4))]
    )
    priors = np.float32(prior_rows).reshape(1, len(prior_rows), -1)
    loc = np.float32(random.normal(0, 0.3, (batch, count * 4 * (1 if op.share_location else classes))))
    # Distinct scores, since OpenCV's order of ties is unspecified.
    conf = np.float32(random.permutation(np.linspace(0, 1, batch * count * classes)).reshape(batch, -1))

    rows, valid_count = run_operator(op, loc, conf, priors)
    expected = run_opencv(op, loc, conf, priors)
    np.testing.assert_allclose(rows, expected, rtol=1e-5, atol=1e-5)
    assert valid_count.tolist() == [np.count_nonzero(expected[..., 2])]


@pytest.mark.parametrize("count", [15, 16, 17, 33, 300, 2500])
@pytest.mark.parametrize(("top_k", "keep_top_k"), [(-1, -1), (16, 17), (400, 200)])
def test_the_kernel_ranks_many_tied_boxes_on_every_instruction_set(target, count, top_k, keep_top_k):
    random = np.random.default_rng(count)
    # Integer coordinates make every IoU exact, and few distinct scores cause many ties.
    low = random.integers(60, size=(count, 2))
    boxes, scores = (
        np.hstack([low, low + random.integers(1, 20, (count, 2))]),
        random.integers(-4, 9, (count, 3)),
    )
    assert (
        len(detect_boxes(boxes, scores / 8, top_k=top_k, keep_top_k=keep_top_k, confidence_threshold=-0.4))
        > 10
    )


DISJOINT_BOXES = [[0, 0, 1, 1], [2, 0, 3, 1], [4, 0, 5, 1]]


def test_ties_go_to_the_lower_class_then_the_lower_prior():
    rows = detect_boxes(DISJOINT_BOXES, [[0.5, 0.5], [0.5, 0.75], [0.5, 0.5]], top_k=2, keep_top_k=3)
    assert rows[:, 1:4].tolist() == [[1, 0.75, 2], [0, 0.5, 0], [0, 0.5, 2]]


def test_a_score_must_exceed_the_threshold_in_float32():
    rows = detect_boxes(DISJOINT_BOXES, [[0.1], [np.nan], [0.25]], confidence_threshold=0.1)
    assert rows[:, 2].tolist() == [0.25]


def test_iou_equal_to_the_threshold_does_not_suppress():
    boxes = [[0, 0, 2, 1], [0, 0, 1, 1]]
    assert len(detect_boxes(boxes, [[0.9], [0.8]], nms_threshold=0.5)) == 2
    assert len(detect_boxes(boxes, [[0.9], [0.8]], nms_threshold=0.499)) == 1


@pytest.mark.parametrize(
    ("boxes", "normalized"),
    [
        ([[1, 1, 1, 1], [1, 1, 1, 1]], True),
        ([[0, 0, 1, 1], [1.5, 0, 2, 1]], False),
        ([[np.nan] * 4, [0, 0, 1, 1]], True),
    ],
    ids=["no area", "half a pixel apart", "not a number"],
)
def test_degenerate_boxes_suppress_nothing(boxes, normalized):
    assert len(detect_boxes(boxes, [[0.9], [0.8]], nms_threshold=0.01, normalized_bbox=normalized)) == 2


@pytest.mark.parametrize(
    ("options", "capacity"), [({}, 2 * 3 * 3), ({"background_label_id": 0, "top_k": 2}, 2 * 2 * 2)]
)
def test_unlimited_output_has_capacity_for_every_candidate(options, capacity):
    op = make_detection_output(num_classes=3, variance_encoded_in_target=True, **options)
    loc, conf = np.zeros((2, 12), np.float32), np.ones((2, 9), np.float32)
    priors = np.float32(DISJOINT_BOXES).reshape(1, 1, -1)
    _, rows = build_graph(op, [loc, conf, priors])
    assert (rows.shape, rows.tensor.dynamic_axis) == ((1, 1, capacity, 7), 2)
    assert run_operator(op, loc, conf, priors)[0].shape == rows.shape
    assert run_operator(op, loc, -conf, priors)[0].shape == (1, 1, 0, 7)


def test_boxes_in_pixels_are_clipped_to_the_image():
    op = make_detection_output(normalized_bbox=False, clip=True, variance_encoded_in_target=True)
    priors = np.float32([[[-5, -5, 99, 99]]])
    rows, _ = run_operator(op, np.zeros_like(priors), np.float32([[1]]), priors, make_image(20, 40))
    assert rows[0, 0, :, 3:].tolist() == [[0, 0, 39, 19]]


def test_the_count_is_not_a_network_output():
    graph = Graph()
    graph.add(make_detection_output(), *map(graph.input, ["loc", "conf", "priors"]), name="detections")
    assert list(graph.outputs) == ["detections"]


@pytest.mark.parametrize(
    ("options", "shapes", "message"),
    [
        ({"num_classes": 0}, {}, "num_classes must be positive"),
        ({"code_type": "CORNER_SIZE"}, {}, "use CORNER or CENTER_SIZE"),
        ({"nms_threshold": 0}, {}, "nms_threshold must be positive"),
        ({"confidence_threshold": np.nan}, {}, "must be a number"),
        ({"keep_top_k": 0}, {}, "keep_top_k must be positive, or -1"),
        ({"keep_top_k": -2}, {}, "keep_top_k must be positive, or -1"),
        ({"clip": True, "normalized_bbox": False}, {}, "needs the image"),
        ({"num_classes": 2}, {}, r"conf is \[2, 3\], but 3 priors of 2 values need \[2, 6\]"),
        ({"num_classes": 2, "share_location": False}, {"conf": (2, 6)}, r"loc is \[2, 12\]"),
        ({}, {"conf": (1, 6)}, r"conf is \[1, 6\]"),
        ({}, {"loc": (0, 12)}, "has no boxes"),
        ({}, {"priors": (1, 1, 12)}, r"priors must be \[1, 2, 4 \* count\]"),
        ({}, {"priors": (1, 2, 13)}, "priors must be"),
        ({}, {"image": (3, 8, 8)}, "the image must be"),
    ],
)
def test_invalid_detection_attributes_and_shapes_are_rejected(options, shapes, message):
    shapes = {"loc": (2, 12), "conf": (2, 3), "priors": (1, 2, 12)} | shapes
    with pytest.raises(Error, match=f"DetectionOutput 'head': .*{message}"):
        run_operator(
            make_detection_output(**options), *(np.zeros(shape, np.float32) for shape in shapes.values())
        )
