"""`DecodeBoxes` with every (anchor, class) pair as a candidate, and its anchor indices."""

import numpy as np
import pytest

import besra
from besra.graph import TensorInfo
from besra.graph.operators.heads import CELLS_PER_TILE, BoxCoder, DecodeBoxes, ScoreTransform
from tests.support.single_operator import run_kernel_and_reference

pytestmark = pytest.mark.any_device

CLASS_COUNT = 19
GRIDS = [(1, 50, 45), (2, 9, 7), (1, 2, 3)]  # (anchors per cell, rows, columns): three tiles, one and one
ANCHOR_COUNT = sum(map(np.prod, GRIDS))
SIGMOID = ScoreTransform("sigmoid", is_multi_label=True)
SOFTMAX = ScoreTransform("softmax", "sigmoid", (0.5, 0.5), has_background=True, is_multi_label=True)


def create_heads(transform, step=0.25):
    """The logits are multiples of `step`, as an int8 model's are, so that many scores tie."""
    random = np.random.default_rng(0)
    widths = [4, CLASS_COUNT + transform.has_background, *[1] * bool(transform.objectness), 1]
    shapes = [(1, count * width, rows, columns) for count, rows, columns in GRIDS for width in widths]
    return [np.float32(np.round(random.normal(-4, 2, shape) / step) * step) for shape in shapes]


def decode(transform, heads, threshold, class_mask):
    """Return the kernel's and the reference's boxes, scores, classes and anchor indices."""
    op = DecodeBoxes(BoxCoder("offsets", (0.1, 0.2), angle="radians"), transform, (64, 48))
    anchors = np.random.default_rng(1).uniform(1, 9, (ANCHOR_COUNT, 6)).astype(np.float32)
    results = run_kernel_and_reference(op, np.float32([threshold]), np.uint8(class_mask), anchors, *heads)
    return [
        [x[: count[0]][~np.isnan(columns[1][: count[0]])] for x in columns] for *columns, count in results
    ]


def get_sigmoid_scores(heads):
    logits = np.vstack([x.transpose(0, 2, 3, 1).reshape(-1, CLASS_COUNT) for x in heads[1::3]])
    return 1 / (1 + np.exp(-logits.astype(float)))


@pytest.mark.parametrize(
    ("transform", "threshold"),
    [(SIGMOID, 0.9999), (SIGMOID, 0.6), (SIGMOID, 0.001), (SIGMOID, 0), (SOFTMAX, 0.2), (SOFTMAX, 0)],
)
def test_kernel_matches_the_reference(transform, threshold):
    heads = create_heads(transform, step=0.25 if transform == SIGMOID else 1e-3)
    actual, expected = decode(transform, heads, threshold, np.arange(CLASS_COUNT) != 3)
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-4, atol=1e-4)


def test_every_pair_above_the_threshold_is_a_candidate():
    heads, class_mask = create_heads(SIGMOID), np.arange(CLASS_COUNT) % 2
    (_, _, classes, anchor_indices), _ = decode(SIGMOID, heads, 0.4, class_mask)
    expected = np.nonzero((get_sigmoid_scores(heads) > 0.4) & (class_mask == 1))
    np.testing.assert_array_equal([anchor_indices, classes], expected)
    assert len(set(anchor_indices)) < len(anchor_indices)


@pytest.mark.parametrize("first_cells", ["random", "highest", "nan"])
def test_the_top_scores_are_exact_at_threshold_0(first_cells):
    heads = create_heads(SIGMOID)
    heads[1][:, :, :2] += {"random": 0, "highest": 8, "nan": np.nan}[first_cells]
    (_, _, classes, anchor_indices), _ = decode(SIGMOID, heads, 0, np.ones(CLASS_COUNT))
    expected = np.argsort(-get_sigmoid_scores(heads), axis=None, kind="stable")[:CELLS_PER_TILE]
    assert set(expected) <= set(anchor_indices * CLASS_COUNT + classes)
    assert len(classes) == 3 * CELLS_PER_TILE + 2 * CELLS_PER_TILE + 6 * CLASS_COUNT


def test_equal_scores_keep_the_lowest_indices():
    heads = [np.zeros_like(x) for x in create_heads(SIGMOID)]
    (_, _, classes, anchor_indices), _ = decode(SIGMOID, heads, 0.25, np.ones(CLASS_COUNT))
    pair_indices = anchor_indices * CLASS_COUNT + classes
    np.testing.assert_array_equal(pair_indices[:CELLS_PER_TILE], np.arange(CELLS_PER_TILE))


def test_a_single_label_head_outputs_anchor_indices():
    heads = create_heads(SIGMOID)
    (*_, anchor_indices), _ = decode(ScoreTransform("sigmoid"), heads, 0.6, np.ones(CLASS_COUNT))
    np.testing.assert_array_equal(anchor_indices, np.flatnonzero(get_sigmoid_scores(heads).max(1) > 0.6))


def test_a_box_for_each_class_is_refused():
    op = DecodeBoxes(BoxCoder("offsets", box_sets=2), SIGMOID, (8, 8))
    operands = TensorInfo((1,)), TensorInfo((2,), np.dtype(np.uint8)), TensorInfo((1, 6))
    with pytest.raises(besra.Error, match="box_sets 1, not 2"):
        op.infer_shapes(*operands, TensorInfo((1, 8, 1, 1)), TensorInfo((1, 2, 1, 1)))
