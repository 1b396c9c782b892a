"""`box_nms_limit`, `detection_output` and the other layers as functions."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import besra
from besra.graph.operators import BoxWithNMSLimit, DetectionOutput
from besra.ops.layers import _get_executor
from tests.support.device_ops import ops

pytestmark = pytest.mark.any_device


@pytest.fixture
def fresh_executors(target, poisoned_memory):
    _get_executor.cache_clear()
    yield
    _get_executor.cache_clear()


def assert_kept(actual, expected, score_tolerance=0):
    for name, actual_array, expected_array in zip(ops.Kept._fields, actual, expected, strict=False):
        tolerance = {"rtol": 1e-5, "atol": score_tolerance} if name == "scores" else {"rtol": 0}
        np.testing.assert_allclose(actual_array, expected_array, strict=True, err_msg=name, **tolerance)


@pytest.mark.parametrize("case_number", range(1, 15))
def test_golden_vectors(shared, fresh_executors, case_number):
    (path,) = (shared / "golden").glob(f"boxnms_{case_number:02}_*.npz")
    case = np.load(path)
    options, scores = json.loads(str(case["params"])), case["scores"]
    if "score_scale" in options:
        scores = ops.Quantised(scores, options.pop("score_scale"), options.pop("score_zero_point"))
    kept = ops.box_nms_limit(scores, case["boxes"], **options)
    is_inexact = isinstance(scores, ops.Quantised) and options.get("soft_nms_enabled", False)
    assert_kept(kept, [case[f"out_{name}"] for name in kept._fields], score_tolerance=int(is_inexact))


def generate_proposals(seed, rows, classes, spread=60, has_ties=True):
    random = np.random.default_rng(seed)
    corners = random.integers(0, spread, (rows, classes, 2))
    boxes = np.dstack([corners, corners + random.integers(0, 40, corners.shape) / 2]).reshape(
        rows, 4 * classes
    )
    scores = random.integers(0, 50, (rows, classes)) / 50 if has_ties else random.random((rows, classes))
    return np.float32(scores), np.float32(boxes)


@given(
    st.integers(0, 99),
    st.lists(st.sampled_from([0, 1, 17, 150]), min_size=1, max_size=3),
    st.sampled_from([1, 2, 7]),
    st.sampled_from([0, 1, 5, 60]),
    st.sampled_from(["hard", "linear", "gaussian", "original"]),
    st.booleans(),
    st.sampled_from([4, 60]),
)
def test_box_nms_limit_matches_its_reference_and_single_images(
    seed, splits, classes, limit, method, suppress_size, spread
):
    options = {"detections_per_im": limit, "soft_nms_min_score_thres": 0.2, "suppress_size": suppress_size}
    options |= {"min_size": 3, "im_width": 50, "im_height": 55}
    options |= {} if method == "hard" else {"soft_nms_enabled": True, "soft_nms_method": method}
    scores, boxes = generate_proposals(seed, sum(splits), classes, spread, has_ties=method != "gaussian")
    kept = ops.box_nms_limit(scores, boxes, splits, **options)
    assert_kept(kept, BoxWithNMSLimit(**options).evaluate(scores, boxes, np.int32(splits)))
    boundaries = np.cumsum(splits)[:-1]
    single_results = [
        ops.box_nms_limit(*image, **options)
        for image in zip(np.split(scores, boundaries), np.split(boxes, boundaries), strict=True)
    ]
    assert_kept(kept, [np.concatenate(parts) for parts in zip(*single_results, strict=True)])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("splits", [[400], [100, 0, 250, 50]])
@pytest.mark.parametrize("limit", [0, 30, 200])
def test_threads_and_top_k_retries_do_not_change_the_result(fresh_executors, threads, splits, limit):
    """The boxes overlap heavily, so NMS keeps too few of the first top-k candidates."""
    scores, boxes = generate_proposals(0, 400, 21, spread=3)
    options = {"detections_per_im": limit, "nms": 0.05}
    expected = BoxWithNMSLimit(**options).evaluate(scores, boxes, np.int32(splits))
    assert_kept(ops.box_nms_limit(scores, boxes, splits, threads=threads, **options), expected)


DISJOINT = np.float32([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]])


def test_upstream_bugs_are_not_reproduced():
    def get_kept_rows(scores, boxes, **options):
        return ops.box_nms_limit(np.asarray(scores, boxes.dtype)[:, None], boxes, **options).keeps.tolist()

    assert get_kept_rows([0.5, 0.5, 0.9], DISJOINT, detections_per_im=2) == [2, 0]
    assert get_kept_rows([0.9, 0.8, 0.7], DISJOINT, suppress_size=True, im_width=40, im_height=40) == [0, 1]
    assert get_kept_rows([0.9, 0.8], np.float32([[5, 5, 4, 4], [50, 50, 49, 49]])) == [0, 1]
    assert get_kept_rows([0.9, 0.8], np.float16([[0, 0, 500, 500], [0, 0, 500, 490]])) == [0]
    assert get_kept_rows([math.nan, 0.8, 0.9], np.float32([DISJOINT[0], DISJOINT[0], [math.nan] * 4])) == [
        2,
        1,
    ]


def test_quantized_scores_can_be_requantized():
    scores, boxes = ops.Quantised(np.int8([[127], [-5], [-128]]), 0.5, -10), np.uint16(DISJOINT * 8)
    kept = ops.box_nms_limit(scores, ops.Quantised(boxes, 0.125), output_scale=1, output_zero_point=100)
    assert (kept.scores.tolist(), kept.scores.dtype) == ([127, 103], np.int8)
    np.testing.assert_array_equal(kept.boxes, boxes[:2], strict=True)


def test_box_nms_limit_runs_as_a_layer(device):
    graph, (scores, boxes) = besra.Graph(), generate_proposals(1, 50, 4)
    pins = graph.input("scores"), graph.input("boxes"), graph.input("splits", dtype=np.int32)
    for name, pin in zip(ops.Kept._fields, graph.add(BoxWithNMSLimit(), *pins).layer.outputs, strict=False):
        graph.output(name, pin)
    net = besra.load(graph, device=device)
    expected = ops.box_nms_limit(scores, boxes, [20, 30])
    assert_kept(net.run({"scores": scores, "boxes": boxes, "splits": np.int32([20, 30])}).values(), expected)
    assert_kept(
        net.run({"scores": scores, "boxes": boxes, "splits": np.int32([20, 2**31 - 1])}).values(), expected
    )


def generate_ssd_inputs(seed, batch, classes):
    random = np.random.default_rng(seed)
    options = {"min_size": [20, 50], "aspect_ratio": 2, "variance": [0.1, 0.1, 0.2, 0.2]}
    priors = ops.prior_boxes((12, 16), (96, 128), **options)
    count = priors.shape[2] // 4
    return (
        random.normal(0, 1, (batch, count, 4)),
        random.integers(0, 500, (batch, count, classes)) / 500,
        priors,
    )


@pytest.mark.parametrize("keep_top_k", [-1, 10, 150])
@pytest.mark.parametrize("top_k", [-1, 3, 60])
def test_detection_output_matches_its_reference_and_single_images(fresh_executors, top_k, keep_top_k):
    loc, conf, priors = generate_ssd_inputs(0, 3, 4)
    options = {
        "top_k": top_k,
        "keep_top_k": keep_top_k,
        "nms_threshold": 0.1,
        "group_by_classes": top_k == 60,
    }
    rows, count = ops.detection_output(loc, conf, priors, return_count=True, threads=2, **options)
    op = DetectionOutput(
        num_classes=4, share_location=True, background_label_id=0, code_type="CENTER_SIZE", **options
    )
    expected, (expected_count,) = op.evaluate(np.float32(loc), np.float32(conf), priors)
    assert count == expected_count
    np.testing.assert_allclose(rows, expected, atol=1e-6, strict=True)
    last, last_count = ops.detection_output(loc[2:], conf[2:], priors, return_count=True, **options)
    np.testing.assert_array_equal(rows[0, 0, count - last_count : count, 1:], last[0, 0, :last_count, 1:])


def test_boxes_in_pixels_are_clipped_to_the_image_shape():
    priors = np.float32([[[-5, -5, 50, 50], [1, 1, 1, 1]]])
    rows = ops.detection_output([[0, 0, 0, 0]], [[0, 1]], priors, (30, 40), normalized_bbox=False, clip=True)
    assert rows.tolist() == [[[[0, 1, 1, 0, 0, 39, 29]]]]


def test_channel_shuffle_keeps_the_dtype_and_is_inverted_by_the_other_factor():
    x = np.arange(2 * 6 * 2, dtype=np.uint8).reshape(2, 6, 1, 2)
    np.testing.assert_array_equal(ops.channel_shuffle(x, 2), x[:, [0, 3, 1, 4, 2, 5]], strict=True)
    np.testing.assert_array_equal(ops.channel_shuffle(ops.channel_shuffle(x, 2), 3), x)


def test_empty_input_yields_empty_results():
    kept = ops.box_nms_limit(np.zeros((0, 3), np.float32), np.zeros((0, 12), np.float32))
    assert [x.shape for x in kept] == [(0,), (0, 4), (0,), (1,), (0,), (1, 3)]
    assert ops.detection_output(np.zeros((1, 0)), np.zeros((1, 0)), np.zeros((1, 2, 0))).shape == (1, 1, 0, 7)
    assert ops.detection_output(*generate_ssd_inputs(0, 2, 3), confidence_threshold=1).shape == (1, 1, 0, 7)
    assert ops.channel_shuffle(np.zeros((0, 4, 2, 2)), 2).shape == (0, 4, 2, 2)


def test_a_large_batch_matches_single_images_and_needs_few_plans():
    splits = np.random.default_rng(0).integers(0, 6, 300)
    splits[32:64] = 0
    scores, boxes = (x.astype(np.float16) for x in generate_proposals(0, splits.sum(), 3))
    images = zip(*(np.split(x, np.cumsum(splits)[:-1]) for x in (scores, boxes)), strict=True)
    single_results = [ops.box_nms_limit(*image) for image in images]
    _get_executor.cache_clear()
    for count in (300, 268, 44):
        rows, expected = splits[:count].sum(), map(np.concatenate, zip(*single_results[:count], strict=True))
        assert_kept(ops.box_nms_limit(scores[:rows], boxes[:rows], splits[:count]), expected)
    assert _get_executor.cache_info().misses == 2


SCORES, BOXES = generate_proposals(0, 5, 3)
QUANTIZED = ops.Quantised(np.uint8(SCORES), 1), np.zeros(BOXES.shape, np.uint16)


def test_options_beyond_float32_are_infinite():
    assert not ops.box_nms_limit(SCORES, BOXES, score_thresh=1e300).keeps.size
    assert not ops.detection_output(*generate_ssd_inputs(0, 1, 2), confidence_threshold=1e300).size
    wide = {"suppress_size": True, "min_size": -1e300, "im_width": 1e300, "im_height": 1e300}
    kept = ops.box_nms_limit(SCORES, BOXES, detections_per_im=10**400, **wide)
    assert_kept(kept, ops.box_nms_limit(SCORES, BOXES))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.box_nms_limit(SCORES, BOXES[:, :8]), r"not \[5, 3\] and \[5, 8\]"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, [2, 2]), r"add up to the 5 rows, not \[2, 2\]"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, [6, -1]), "batch_splits"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, nms_thresh=0.3), "no option 'nms_thresh'; the options are"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, nms="0.3"), "nms cannot be '0.3'"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, soft_nms_method="cubic"), "'cubic' is unsupported"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, nms=10**400), "nms cannot be 1000"),
        (lambda: ops.box_nms_limit(SCORES, BOXES, min_size=math.nan), "min_size cannot be nan"),
        (lambda: ops.box_nms_limit(QUANTIZED[0]._replace(zero_point=None), BOXES), "point cannot be None"),
        (lambda: ops.box_nms_limit(*QUANTIZED, output_scale=1e-60), "output scale must be a positive"),
        (lambda: ops.box_nms_limit(*QUANTIZED, output_zero_point=0.5), "must be a 32-bit integer"),
        (lambda: ops.box_nms_limit(np.uint8(SCORES), BOXES), "need a scale"),
        (
            lambda: ops.box_nms_limit(ops.Quantised(np.uint8(SCORES), 1), BOXES),
            "must be uint16 with scale 0.125",
        ),
        (
            lambda: ops.detection_output(np.zeros((1, 8)), *generate_ssd_inputs(0, 1, 2)[1:]),
            r"loc is \[1, 8\], but .* \[1, 4608\]",
        ),
        (
            lambda: ops.detection_output(*generate_ssd_inputs(0, 1, 2), keep_top_k=0),
            "keep_top_k must be positive",
        ),
        (lambda: ops.prior_boxes((3,), (9, 9), min_size=2), r"feature_shape must be \(height, width\)"),
        (lambda: ops.channel_shuffle(np.zeros((1, 6, 1, 1)), 0), "do not divide into 0 groups"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(besra.Error, match=message):
        call()
