"""NMS on arrays of boxes, compared with a naive greedy loop, ONNX Runtime and OpenCV."""

import math
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import besra
from besra.graph.reference.iou import encode_angles, iou
from besra.graph.reference.nms import NmsParameters, run_nms
from besra.kernels.cpu.nms import LARGE_INPUT_THRESHOLD
from besra.ops.suppression import binding_pools
from tests.support.device_ops import ops
from tests.support.onnx_cases import GraphInput, make_floats, make_ints, make_op_case, run_onnx_runtime

pytestmark = pytest.mark.any_device

# Around the sizes at which a leaf fills, the tree gains a level, and sorting starts or changes algorithm.
COUNTS = [1, 2, 15, 16, 17, 96, 97, 256, 257, 273, 1025, 4200]


@pytest.fixture
def fresh_bindings(target, poisoned_memory):
    binding_pools.clear()
    yield
    binding_pools.clear()


def generate_boxes(seed, count, layout="clusters"):
    """Integer coordinates make some IoUs equal the threshold, and few distinct scores cause ties."""
    random = np.random.default_rng(seed)
    extent = {"one cluster": 6}.get(layout, 12 * count**0.5)
    corners, sizes = random.integers(-extent, extent, (count, 2)), random.integers(4, 40, (count, 2))
    if layout == "tiny and huge":
        sizes = sizes * 4.0 ** random.integers(-6, 6, (count, 1))
    boxes = np.float32(np.hstack([corners, corners + sizes]))
    boxes[0] += 1e7 * (layout != "clusters")
    return boxes, np.float32(random.integers(-20, 200, count) / 200), random.integers(-1, 3, count)


def run_greedy_nms(boxes, scores, iou, class_ids=None):
    kept, areas = np.empty(0, int), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i in np.argsort(-scores, kind="stable"):
        neighbors = kept[class_ids[kept] == class_ids[i]] if class_ids is not None else kept
        box, others = boxes[i], boxes.take(neighbors, 0).T
        width, height = (
            np.minimum(box[n + 2], others[n + 2]) - np.maximum(box[n], others[n]) for n in (0, 1)
        )
        intersection = width.clip(0) * height.clip(0)
        with np.errstate(invalid="ignore"):
            if not (intersection / (areas[i] + areas[neighbors] - intersection) > iou).any():
                kept = np.append(kept, i)
    return kept.tolist()


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.slow("avx512-4200", "baseline-4200")
@pytest.mark.slow_on_gpu("4200")
def test_every_size_matches_greedy_nms(fresh_bindings, count):
    boxes, scores, class_ids = generate_boxes(count, count)
    assert ops.nms(boxes, scores, 0.25).tolist() == run_greedy_nms(boxes, scores, 0.25)
    expected = run_greedy_nms(boxes, scores, 0.25, class_ids)
    assert ops.batched_nms(boxes, scores, class_ids, 0.25).tolist() == expected


@given(
    st.integers(0, 999),
    st.sampled_from(COUNTS[:-1]),
    st.sampled_from(["clusters", "one cluster", "tiny and huge"]),
    st.sampled_from([0, 0.1, 0.5, 0.9, 1]),
    st.sampled_from([1e-9, 1 / 640, 1, 1e9]),
    st.sampled_from([np.float32, np.float64]),
)
def test_any_layout_and_scale_matches_greedy_nms(seed, count, layout, iou, scale, dtype):
    boxes, scores, _ = generate_boxes(seed, count, layout)
    boxes, expected = boxes.astype(dtype) * scale, run_greedy_nms(boxes.astype(dtype) * scale, scores, iou)
    assert ops.nms(boxes, scores, iou).tolist() == expected
    assert ops.nms(boxes, scores, iou, max_detections=7).tolist() == expected[:7]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_share_the_classes(fresh_bindings, threads):
    boxes, scores, _ = generate_boxes(0, 20_000)
    class_ids = np.random.default_rng(0).geometric(0.02, len(boxes))
    per_class = [
        np.flatnonzero(class_ids == n)[ops.nms(boxes[class_ids == n], scores[class_ids == n], 0.1)]
        for n in set(class_ids)
    ]
    expected = sorted(np.concatenate(per_class), key=lambda i: (-scores[i], i))
    assert ops.batched_nms(boxes, scores, class_ids, 0.1, threads=threads).tolist() == expected


def test_a_large_input_matches_onnx_runtime():
    boxes, _, _ = generate_boxes(1, 20_000)
    scores = np.float32(np.random.default_rng(0).permutation(len(boxes)))
    case = make_op_case(
        "NonMaxSuppression",
        GraphInput(boxes[None]),
        GraphInput(scores[None, None]),
        make_ints(10**6),
        make_floats(0.31),
    )
    assert (
        ops.nms(boxes, scores, 0.31).tolist() == run_onnx_runtime(case.model, case.inputs)["y"][:, 2].tolist()
    )


@pytest.mark.parametrize("count", [17, 257, 700])
@pytest.mark.parametrize("method", ["linear", "gaussian", "original"])
def test_soft_nms_equals_its_reference(fresh_bindings, method, count):
    boxes, _, class_ids = generate_boxes(count, count)
    scores = np.random.default_rng(1).uniform(0.05, 1, count).astype(np.float32)
    for ids in (None, class_ids):
        indices, decayed_scores = ops.soft_nms(
            boxes, scores, 0.2, method=method, sigma=0.3, min_score=0.05, class_ids=ids
        )
        expected = run_nms(
            boxes,
            scores,
            class_ids * (ids is not None),
            NmsParameters(0.2, math.inf, 0.3, 0.05),
            method,
            "continuous",
        )
        np.testing.assert_array_equal(indices, expected[0])
        np.testing.assert_allclose(decayed_scores, expected[1], rtol=1e-5)


@pytest.mark.parametrize(("method", "opencv_method"), [("linear", 1), ("gaussian", 2)])
def test_soft_nms_matches_opencv(method, opencv_method):
    boxes, scores = generate_boxes(2, 400)[0], np.random.default_rng(2).random(400, np.float32)
    xywh = ops.box_convert(boxes, "xyxy", "xywh").astype(np.int32)
    expected_scores, expected = cv2.dnn.softNMSBoxes(xywh, scores, 0.05, 0.31, 0, 0.5, opencv_method)
    indices, decayed_scores = ops.soft_nms(boxes, scores, 0.31, method=method, min_score=0.05)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_allclose(decayed_scores, expected_scores, rtol=1e-5)


def generate_rotated_boxes(seed, count):
    random = np.random.default_rng(seed)
    return np.float32(random.uniform([0, 0, 9, 9, -200], [8 * count**0.5] * 2 + [40, 40, 200], (count, 5)))


def test_rotated_iou_matches_opencv_polygon_intersection(fresh_bindings):
    boxes = generate_rotated_boxes(0, 40)
    polygons = [cv2.boxPoints(((x, y), (w, h), -angle)) for x, y, w, h, angle in boxes.tolist()]
    intersection = np.array(
        [[cv2.intersectConvexConvex(a, b)[0] for b in polygons[20:]] for a in polygons[:20]]
    )
    areas = boxes[:, 2] * boxes[:, 3]
    expected = intersection / (areas[:20, None] + areas[20:] - intersection)
    assert expected.max() > 0.5
    np.testing.assert_allclose(ops.box_iou(boxes[:20], boxes[20:], "cxcywhr"), expected, atol=1e-5)
    directed = encode_angles(boxes)
    np.testing.assert_allclose(
        [iou(box, directed[20:], box_type="rotated") for box in directed[:20]], expected, atol=1e-5
    )


@pytest.mark.parametrize("angle", [0, 30, 45, 90, 180])
def test_rotated_boxes_with_shared_edges(angle):
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    others = [
        [0, 0, 8, 4, angle],
        [0, 0, 4, 8, angle + 90],
        [4 * cos, -4 * sin, 8, 4, angle],
        [8 * cos, -8 * sin, 8, 4, angle],
    ]
    np.testing.assert_allclose(
        ops.box_iou(np.float32(others[:1]), np.float32(others), "cxcywhr"), [[1, 1, 1 / 3, 0]], atol=1e-6
    )


@pytest.mark.parametrize("count", [17, 280])
def test_rotated_nms_equals_its_reference(fresh_bindings, count):
    boxes, scores = generate_rotated_boxes(1, count), np.random.default_rng(1).random(count, np.float32)
    expected, _ = run_nms(
        encode_angles(boxes), scores, np.zeros(count), NmsParameters(0.2), "hard", box_type="rotated"
    )
    assert ops.nms_rotated(boxes, scores, 0.2).tolist() == expected.tolist()


def test_opencv_bugs_are_not_reproduced():
    assert ops.batched_nms([[0, 0, 10, 10], [-11, -11, -1, -1]], [0.9, 0.8], [0, 1], 0.5).tolist() == [0, 1]
    assert ops.nms_rotated([[0, 0, 100, 100, 0], [0, 0, 10, 10, 0]], [0.9, 0.8], 0.4).tolist() == [0, 1]
    assert ops.nms([[0, 0, 0, 0], [99, 99, 99, 99]], [0.9, 0.8], 0.5).tolist() == [0, 1]


NAN, INF = math.nan, math.inf
DEGENERATE = [
    [NAN, 0, 9, 9],
    [0, 0, 9, NAN],
    [0, 0, INF, INF],
    [-INF, -INF, INF, INF],
    [9, 9, 0, 0],
    [9, 0, 0, 9],
    [5, 0, 5, 9],
]


@pytest.mark.parametrize("count", [30, 900])
@pytest.mark.parametrize("score", [2, -2])
def test_degenerate_boxes_are_kept_and_suppress_nothing(fresh_bindings, count, score):
    boxes, scores, _ = generate_boxes(0, count)
    all_boxes = np.float32([*boxes, *DEGENERATE * 2])
    degenerate = list(range(count, len(all_boxes)))
    kept = ops.nms(all_boxes, np.float32([*scores, *[score] * len(degenerate)]), 0).tolist()
    expected = run_greedy_nms(boxes, scores, 0)
    assert kept == (degenerate + expected if score > 0 else expected + degenerate)
    soft = ops.soft_nms(all_boxes, [*scores, *[2] * len(degenerate)])
    assert soft[1].tolist() == [2] * len(degenerate) + ops.soft_nms(boxes, scores)[1].tolist()
    assert not ops.box_iou(all_boxes, np.float32(DEGENERATE)).any()
    degenerate_rotated = [
        [NAN, 0, 9, 9, 0],
        [0, 0, -9, -9, 0],
        [0, 0, 9, 9, INF],
        [0, 0, INF, 9, 0],
        [0, 0, 9, 9, 0],
        [0, 0, 9, 9, 1],
    ]
    assert ops.nms_rotated(degenerate_rotated, [score] * 4 + [1, 0], 0).tolist() == (
        [0, 1, 2, 3, 4] if score > 0 else [4, 0, 1, 2, 3]
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_nan_score_is_no_candidate_and_infinite_ones_are(dtype):
    disjoint = [[2 * i, 0, 2 * i + 1, 1] for i in range(6)]
    assert ops.nms(disjoint, np.array([-INF, NAN, 0, -0.0, INF, 0], dtype), 0.5).tolist() == [4, 2, 3, 5, 0]


def test_float64_keeps_its_precision():
    distant = 5e8 + np.array([[0, 0, 1, 1], [0.1, 0, 1.1, 1], [0.9, 0, 1.9, 1]])
    assert ops.nms(distant, [0.5, 0.5 + 1e-12, 0.4], 0.5).tolist() == [1, 2]
    assert ops.nms([[0, 0, 10, 1], [0, 0, 7, 1]], [1, 0], 0.7).tolist() == [0, 1]
    assert ops.batched_nms([[0, 0, 1, 1]] * 3, [3, 2, 1], [1, 2**32 + 1, 1], 0.5).tolist() == [0, 1]
    assert ops.batched_nms([[0, 0, 1, 1]] * 3, [3, 2, 1], [1.0, 1.5, 1.0], 0.5).tolist() == [0, 1]


@pytest.mark.filterwarnings("error")
def test_numbers_beyond_float32_are_infinite():
    assert ops.nms([[0, 0, 1, 1]], [1], 0.5, max_detections=10**400).tolist() == [0]
    assert ops.soft_nms([[0, 0, 1, 1]] * 2, [1, 1e300], min_score=1e300)[0].tolist() == [1]


class DlpackOnlyTensor:
    """A tensor of another library, which supports only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def copy_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.float16,
        np.longdouble,
        np.int32,
        np.asfortranarray,
        DlpackOnlyTensor,
        copy_read_only,
        lambda x: x.astype(">f4"),
        lambda x: x[::-1].copy()[::-1],
    ],
)
def test_any_array_type_yields_the_same_result_and_is_not_modified(convert):
    boxes, scores, _ = generate_boxes(3, 60)
    scores, before = np.rint(scores * 200), boxes.copy()
    assert ops.nms(convert(boxes), convert(scores), 0.31).tolist() == run_greedy_nms(boxes, scores, 0.31)
    assert (
        ops.soft_nms(convert(boxes), convert(scores))[0].tolist() == ops.soft_nms(boxes, scores)[0].tolist()
    )
    np.testing.assert_allclose(
        ops.box_iou(convert(boxes), convert(boxes)), [iou(box, boxes) for box in boxes], atol=1e-6
    )
    assert np.array_equal(boxes, before) and scores.min() < 0


def test_empty_input_yields_empty_results():
    for result in (
        ops.nms([], [], 0.5),
        ops.batched_nms([], [], [], 0.5),
        ops.nms_rotated([], [], 0.5),
        ops.soft_nms([], [])[0],
    ):
        assert (result.shape, result.dtype) == ((0,), np.int64)
    assert ops.box_iou([], [[0, 0, 1, 1]]).shape == (0, 1) and ops.box_iou([[0, 0, 1, 1]], []).shape == (1, 0)
    assert ops.box_convert([], "xywhr", "xyxyxyxy").shape == (0, 8)


def test_concurrent_calls_match_sequential_calls():
    cases = [generate_boxes(seed, 500)[:2] for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda case: ops.nms(*case, 0.3), cases))
    assert [x.tolist() for x in concurrent] == [ops.nms(*case, 0.3).tolist() for case in cases]


def test_a_large_iou_matrix_is_split_among_threads():
    boxes = generate_boxes(0, 900)[0]
    np.testing.assert_array_equal(
        ops.box_iou(boxes, boxes[1:], threads=3), [iou(box, boxes[1:]) for box in boxes]
    )


@pytest.mark.parametrize(
    "formats",
    [
        {"xyxy": [1, 2, 5, 8], "xywh": [1, 2, 4, 6], "cxcywh": [3, 5, 4, 6]},
        {
            "cxcywhr": [10, 20, 4, 6, 90],
            "xywhr": [7, 22, 4, 6, 90],
            "xyxyxyxy": [7, 22, 7, 18, 13, 18, 13, 22],
        },
    ],
)
def test_every_format_converts_to_every_other(formats):
    for source, box in formats.items():
        for target, expected in formats.items():
            converted = ops.box_convert(np.float32([[box]]), source, target)
            np.testing.assert_allclose(converted, np.float32([[expected]]), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.nms(np.zeros((3, 4)), np.zeros(2), 0.5),
            r"\[3, 4\], so scores must have shape \[3\], not \[2\]",
        ),
        (
            lambda: ops.batched_nms(np.zeros((3, 4)), np.zeros(3), [[1]], 0.5),
            r"\[3, 4\], so class_ids .* not \[1, 1\]",
        ),
        (
            lambda: ops.nms_rotated(np.zeros((3, 5)), np.zeros(3), 0.5, class_ids=[1]),
            r"\[3, 5\], so class_ids",
        ),
        (lambda: ops.nms(np.zeros((3, 5)), np.zeros(3), 0.5), r"\[N, 4\], not \[3, 5\]"),
        (lambda: ops.nms([[1, 2], [3]], [1, 2], 0.5), "boxes must be an array of numbers"),
        (lambda: ops.nms([], ["a"], 0.5), "scores must be real numbers"),
        (lambda: ops.nms([], [], NAN), "iou_threshold must be 0 or more"),
        (lambda: ops.nms([], [], 0.5, max_detections=-1), "max_detections"),
        (lambda: ops.nms([], [], 0.5, max_detections=INF), "max_detections must be a non-negative integer"),
        (lambda: ops.nms([], [], 0.5, max_detections="3"), "max_detections cannot be '3'"),
        (lambda: ops.nms([], [], None), "iou_threshold cannot be None"),
        (lambda: ops.nms([], [], np.zeros(2)), "iou_threshold cannot be"),
        (lambda: ops.batched_nms([], [], None, 0.5), "class_ids must be real numbers"),
        (lambda: ops.soft_nms([], [], sigma=None), "sigma cannot be None"),
        (lambda: ops.box_iou([], [], []), "must be one of xyxy"),
        (lambda: ops.nms([], [], 0.5, device="tpu"), "device 'tpu'"),
        (lambda: ops.soft_nms([], [], method="cubic"), "linear, gaussian"),
        (lambda: ops.soft_nms([], [], sigma=0), "sigma must be positive"),
        (lambda: ops.box_convert([], "xyxy", "cxcywhr"), "not both axis-aligned"),
        (lambda: ops.box_iou([], [], "ltrb"), "must be one of xyxy"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(besra.Error, match=message):
        call()


@pytest.mark.parametrize("layout", ["clusters", "tiny and huge", "chain"])
@pytest.mark.cpu_only  # PoCL would take minutes
def test_the_large_input_algorithm_matches_best_first_order(layout):
    boxes, scores, _ = generate_boxes(0, LARGE_INPUT_THRESHOLD + 99, layout)
    if layout == "chain":  # each box overlaps only its neighbors, and the next has a higher score
        scores = np.arange(len(boxes), dtype=np.float32)
        boxes = np.float32([0, 0, 3, 1]) + np.float32([1, 0, 1, 0]) * scores[:, None]
    np.testing.assert_array_equal(
        ops.nms(boxes, scores, 0.3)[:LARGE_INPUT_THRESHOLD],
        ops.nms(boxes, scores, 0.3, max_detections=LARGE_INPUT_THRESHOLD),
    )


# On both sides of: sorting by rank, ordering the tree, the smallest plan, threads sharing the classes
# (and a launch that Ctrl-C can cancel, if rotated), such a launch otherwise, and leaf-by-leaf processing.
THRESHOLD_COUNTS = [
    n + extra for n in (96, 256, 1024, 2**13, 2**15, LARGE_INPUT_THRESHOLD) for extra in (0, 1)
]


@pytest.mark.parametrize("count", THRESHOLD_COUNTS)
@pytest.mark.cpu_only  # PoCL would take minutes
@settings(max_examples=2)
@given(seed=st.integers(0, 999), iou=st.sampled_from([0, 0.3, 1, 1.5, INF]), is_float32=st.booleans())
@example(seed=0, iou=0.3, is_float32=True)
@example(seed=1, iou=1.5, is_float32=False)
def test_both_sides_of_each_size_threshold_match_greedy_nms(count, seed, iou, is_float32):
    """The boxes are disjoint copies of one cluster, so the naive loop on that cluster yields the result."""
    random, cluster_size = np.random.default_rng(seed), 64
    cluster, cluster_scores, cluster_class_ids = generate_boxes(seed, cluster_size)
    cluster[: len(DEGENERATE)] = DEGENERATE
    copy_index, cluster_index = np.divmod(random.permutation(count), cluster_size)
    offsets = np.tile(np.column_stack(np.divmod(copy_index, 64)), 2) * 400
    boxes = (cluster[cluster_index] + offsets).astype(np.float32 if is_float32 else np.float64)
    scores = np.float32(cluster_scores.argsort().argsort())  # no ties within a copy

    def get_expected(class_ids):
        is_kept = np.zeros(count, bool)
        for is_selected in (copy_index < count // cluster_size, copy_index == count // cluster_size):
            members = np.unique(cluster_index[is_selected])
            valid = members[members >= len(DEGENERATE)]
            kept = valid[run_greedy_nms(cluster[valid], scores[valid], iou, class_ids[valid])]
            is_kept |= is_selected & (np.isin(cluster_index, kept) | (cluster_index < len(DEGENERATE)))
        order = np.argsort(-scores[cluster_index], kind="stable")
        return order[is_kept[order]]

    expected, arguments = get_expected(0 * cluster_class_ids), (boxes, scores[cluster_index])
    np.testing.assert_array_equal(ops.nms(*arguments, iou), expected)
    np.testing.assert_array_equal(ops.nms(*arguments, iou, max_detections=count - 1), expected[: count - 1])
    np.testing.assert_array_equal(
        ops.batched_nms(*arguments, cluster_class_ids[cluster_index], iou), get_expected(cluster_class_ids)
    )
    if is_float32:
        rotated_boxes = np.pad(ops.box_convert(boxes, "xyxy", "cxcywh"), [(0, 0), (0, 1)])
        iou += 1e-4  # Rotated IoUs are rounded, so none may equal the threshold.
        actual = ops.nms_rotated(rotated_boxes, arguments[1], iou)
        np.testing.assert_array_equal(actual, get_expected(0 * cluster_class_ids))


@pytest.mark.linux
@pytest.mark.cpu_only
@pytest.mark.parametrize("method", ["nms", "soft_nms"])
def test_a_signal_handler_cancels_a_long_nms(method):
    """Every box is kept and intersects all the others, which would take minutes."""
    random = np.random.default_rng(0)
    boxes = np.tile(np.float32([0, 0, 9, 9]), (2**19, 1))
    options = {"method": "linear"} if method == "soft_nms" else {}
    suppress = partial(getattr(ops, method), boxes, random.random(len(boxes), np.float32), 1.0, **options)
    expected = suppress(max_detections=3)
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.4)
            suppress()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
    np.testing.assert_array_equal(suppress(max_detections=3), expected)
