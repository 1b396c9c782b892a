"""ProbIoU and Fast NMS of oriented boxes, compared with the textbook formula and with their reference."""

import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import besra
from besra.graph import TensorInfo
from besra.graph.operators.nms import Nms
from besra.graph.reference.iou import DistanceIou, compute_prob_iou
from besra.graph.reference.nms import NmsParameters, run_nms
from besra.kernels.gpu.nms_bitmask import CHUNK_SIZE
from besra.network.single_operator import compile_nms
from besra.ops.suppression import binding_pools, suppress_boxes
from tests.support.device import get_test_device

LAYOUTS = ["clusters", "one cluster", "thin", "tiny and huge"]


def generate_boxes(seed, count, layout="clusters"):
    """Return noisy copies of a few objects, scores with ties, and class ids."""
    random = np.random.default_rng(seed)
    object_count = 1 if layout == "one cluster" else 1 + count // 12
    extent = 40 * object_count**0.5
    objects = random.uniform([0, 0, 20, 8, -4], [extent, extent, 80, 30, 4], (object_count, 5))
    if layout == "thin":
        objects[:, 3] /= 100
    if layout == "tiny and huge":
        objects[:, 2:4] *= 4.0 ** random.integers(-4, 4, (object_count, 1))
    boxes = random.choice(objects, count)
    boxes[:, :2] += random.normal(0, 0.2, (count, 2)) * boxes[:, 3:4]
    boxes[:, 2:4] *= random.lognormal(0, 0.2, (count, 2))
    boxes[:, 4] += random.normal(0, 0.2, count) * boxes[:, 3] / boxes[:, 2]
    return np.float32(boxes), np.float32(random.integers(20, 200, count) / 200), random.integers(0, 2, count)


def compute_bhattacharyya_distances(boxes):
    """Return the distances of all pairs, from covariance matrices in float64."""
    centers, sizes, angles = np.split(np.float64(boxes), [2, 4], axis=1)
    rotations = np.hstack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)]).reshape(-1, 2, 2)
    covariances = rotations * (sizes[:, None] ** 2 / 12) @ rotations.transpose(0, 2, 1)
    means, offsets = (covariances[:, None] + covariances) / 2, centers[:, None] - centers
    mahalanobis = (offsets * np.linalg.solve(means, offsets[..., None])[..., 0]).sum(-1)
    roots = np.sqrt(np.linalg.det(covariances))
    return mahalanobis / 8 + np.log(np.linalg.det(means) / np.outer(roots, roots)) / 2


def suppress(boxes, scores, iou, class_ids=None, method="hard", max_count=None, threads=1):
    options = method, iou, 0.1, max_count, get_test_device(), threads
    return suppress_boxes(np.asarray(boxes), np.float32(scores), class_ids, *options, is_oriented=True)


def run_reference(boxes, scores, iou, class_ids, method="fast"):
    return run_nms(boxes, scores, class_ids, NmsParameters(iou, min_score=0.1), method, box_type="gaussian")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prob_iou_equals_the_textbook_formula(layout):
    boxes = np.float64(generate_boxes(0, 60, layout)[0])
    expected = 1 - np.sqrt(1 + 1e-7 - np.exp(-compute_bhattacharyya_distances(boxes)))
    np.testing.assert_allclose(compute_prob_iou(boxes[:, None], boxes)[..., 0], expected, atol=1e-6)


def test_prob_iou_of_thin_boxes_is_accurate_in_float32():
    boxes = generate_boxes(0, 60, "thin")[0]
    actual, expected = (compute_prob_iou(x[:, None], x) for x in (boxes, np.float64(boxes)))
    is_distinct = ~np.eye(len(boxes), dtype=bool)
    assert actual.dtype == np.float32 and expected[is_distinct].max() > 0.7
    np.testing.assert_allclose(actual[is_distinct], expected[is_distinct], atol=1e-4)


@pytest.mark.any_device
@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    count=st.sampled_from([1, 16, 17, 97, 257, 300]),
    layout=st.sampled_from(LAYOUTS),
    iou=st.sampled_from([0, 1e-4, 0.1, 0.45, 0.7, 0.9]),
    scale=st.sampled_from([1 / 1024, 1, 1024]),
)
def test_a_box_is_kept_unless_a_better_one_overlaps_it(seed, count, layout, iou, scale):
    boxes, scores, class_ids = generate_boxes(seed, count, layout)
    boxes[:, :4] *= scale
    order = np.argsort(-scores, kind="stable")
    is_candidate = np.triu(class_ids[order, None] == class_ids[order], 1)
    distances = np.where(is_candidate, compute_bhattacharyya_distances(boxes[order]), np.inf).min(0)
    ratios = distances / -math.log(1 + 1e-7 - (1 - iou) ** 2)
    kept = suppress(boxes, scores, iou, class_ids)[0]
    is_kept, is_decisive = np.isin(order, kept), abs(ratios - 1) > 1e-3  # float32 may round the others across
    np.testing.assert_array_equal(is_kept[is_decisive], ratios[is_decisive] > 1)
    np.testing.assert_array_equal(kept, order[is_kept])
    np.testing.assert_array_equal(suppress(boxes, scores, iou, class_ids, max_count=5)[0], kept[:5])


@pytest.mark.any_device
@pytest.mark.parametrize("method", ["hard", "linear", "gaussian", "original"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow("float64", "original")
def test_each_method_equals_its_reference(poisoned_memory, method, dtype):
    binding_pools.clear()
    for seed, (layout, iou) in enumerate(zip(LAYOUTS, [0, 0.7, 0.3, 0.1], strict=True)):
        boxes, scores, class_ids = generate_boxes(seed, 280, layout)
        boxes, class_ids = boxes.astype(dtype), class_ids * (seed % 2)
        expected = run_reference(boxes, scores, iou, class_ids, "fast" if method == "hard" else method)
        indices, final_scores = suppress(boxes, scores, iou, class_ids, method)
        np.testing.assert_array_equal(indices, expected[0])
        np.testing.assert_allclose(final_scores, expected[1], rtol=1e-4)
    binding_pools.clear()


@pytest.mark.any_device
def test_a_suppressed_box_suppresses_others():
    """Each box overlaps only its neighbors, so greedy NMS would keep every other one."""
    boxes = np.float32([[3 * i, 0, 10, 10, 0] for i in range(99)])
    assert suppress(boxes, -np.arange(99), 0.5, [0] * 99)[0].tolist() == [0]


@pytest.mark.any_device
@pytest.mark.slow
def test_boxes_suppress_those_of_later_chunks():
    boxes, scores, class_ids = generate_boxes(0, CHUNK_SIZE + 900)
    expected = run_reference(boxes, scores, 0.7, class_ids)[0]
    for max_count in (len(expected) - 1, 300):
        actual = suppress(boxes, scores, 0.7, class_ids, max_count=max_count)[0]
        np.testing.assert_array_equal(actual, expected[:max_count])


@pytest.mark.any_device
@pytest.mark.parametrize(("angle", "expected"), [(math.pi / 4, [0]), (-math.pi / 4, [0, 1])])
def test_angles_are_clockwise_in_the_image(angle, expected):
    boxes = np.float32([[0, 0, 100, 4, angle], [9, 9, 100, 4, angle]])
    assert suppress(boxes, [1, 0.5], 0.7, [0, 0])[0].tolist() == expected


@pytest.mark.any_device
def test_bounds_that_round_to_a_line_still_intersect():
    boxes = np.float32([[0, 4096, 100, 1e-6, 0]] * 20)
    assert suppress(boxes, [1] * 20, 0.9, [0] * 20)[0].tolist() == [0]


@pytest.mark.any_device
@pytest.mark.parametrize("iou", [1, 1.5, 3, math.inf])
def test_a_threshold_of_1_or_more_keeps_identical_boxes(iou):
    boxes = np.tile(generate_boxes(0, 20)[0], (2, 1))
    assert suppress(boxes, [1] * 40, iou, [0] * 40)[0].tolist() == list(range(40))


@pytest.mark.any_device
@pytest.mark.parametrize("score", [2, 0.1])
def test_degenerate_boxes_are_kept_and_suppress_nothing(score):
    boxes, scores, _ = generate_boxes(0, 280, "one cluster")
    columns = [(i, x) for i in range(5) for x in (math.nan, math.inf)] + [(2, 0), (3, -9), (slice(2, 4), -9)]
    degenerate = np.tile(boxes[0], (len(columns), 1))
    for box, (column, value) in zip(degenerate, columns, strict=True):
        box[column] = value
    boxes, scores = np.vstack([boxes, degenerate, degenerate]), [*scores, *[score] * 2 * len(columns)]
    class_ids = np.zeros(len(boxes), int)
    with np.errstate(all="ignore"):
        expected = run_reference(boxes, np.float32(scores), 0, class_ids)[0]
    assert len(expected) == 1 + 2 * len(columns)
    np.testing.assert_array_equal(suppress(boxes, scores, 0, class_ids)[0], expected)


@pytest.mark.any_device
def test_no_boxes_yield_empty_results():
    assert [x.shape for x in suppress(np.zeros((0, 5), np.float32), [], 0.7, [])] == [(0,), (0,)]


def test_threads_share_the_classes():
    boxes, scores, _ = generate_boxes(0, 20_000)
    class_ids = np.random.default_rng(0).geometric(0.2, len(boxes))
    members = [np.flatnonzero(class_ids == n) for n in set(class_ids)]
    kept = np.concatenate([x[suppress(boxes[x], scores[x], 0.3)[0]] for x in members])
    expected = sorted(kept, key=lambda i: (-scores[i], i))
    assert suppress(boxes, scores, 0.3, class_ids, threads=3)[0].tolist() == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_time_is_not_quadratic(layout):
    """Sixteen times as many boxes would take 256 times as long."""

    def measure_seconds(count, repeats):
        boxes, scores, _ = generate_boxes(0, count, layout)
        start = time.process_time()
        for _ in range(repeats):
            suppress(boxes, scores, 0.7)
        return (time.process_time() - start) / repeats

    small, large = (min(measure_seconds(n, 43_008 // n) for _ in range(3)) for n in (1344, 21_504))
    assert large < 80 * small


@pytest.mark.parametrize(
    ("op", "column_count", "message"),
    [
        (Nms(), 6, r"axis_aligned boxes must be floats of shape \[N, 4\], not float32 of shape \[8, 6\]"),
        (Nms(box_type="gaussian"), 4, r"gaussian boxes must be floats of shape \[N, 5\]"),
        (Nms(box_type="polygon"), 8, "box_type"),
        (Nms(convention=DistanceIou(), box_type="rotated"), 6, "needs axis-aligned boxes"),
        (Nms("fast", class_count=2), 4, "does not support class_count"),
    ],
)
def test_the_box_type_is_validated(op, column_count, message):
    with pytest.raises(besra.Error, match=message):
        compile_nms(op, TensorInfo((8, column_count)), True, besra.devices.open_device("cpu"))
