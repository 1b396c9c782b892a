"""Limits apply before the memory that they limit is allocated."""

import tracemalloc

import numpy as np
import pytest

import besra
from besra import ops
from besra.graph import operators
from tests.support.engine import GraphBuilder

BOX_COUNT = 2**26 + 1


def broadcast(*shape):
    """Return an array that occupies no memory until it is copied."""
    return np.broadcast_to(np.float32(1), shape)


def run_relu(declared_shape, shape, **options):
    graph = besra.Graph()
    graph.add(operators.Relu(), graph.input("x", declared_shape))
    besra.load(graph).run(broadcast(*shape), **options)


def run_space_to_depth(side):
    """A pass traces this pattern with an array of indices."""
    graph = GraphBuilder()
    x = graph.add_array_input(broadcast(1, 3, side, side))
    parts = [
        graph.add_slice(graph.add_slice(x, 2, i, side, 2), 3, j, side, 2) for i in (0, 1) for j in (0, 1)
    ]
    stacked = graph.add(operators.Concat(1), *parts)
    graph.add_conv(stacked, 16), graph.add_conv(stacked, 16)
    graph.run()


def run_wide_maps(side):
    """Each map is within the limit, but a global mean keeps both alive."""
    graph = GraphBuilder()
    x = graph.add_array_input(broadcast(1, 1, side, side))
    first, second = (graph.add_conv(x, 32, kernel) for kernel in (3, 5))
    means = graph.add(operators.ReduceMean(), graph.add(operators.Max(), first, second))
    graph.add_conv(graph.add(operators.Mul(), graph.add(operators.Add(), first, second), means), 1)
    graph.run()


CALLS = {
    "nms": (lambda: ops.nms(broadcast(BOX_COUNT, 4), broadcast(BOX_COUNT), 0.5), "over 67108864 boxes"),
    "nms_rotated": (
        lambda: ops.nms_rotated(broadcast(BOX_COUNT, 5), broadcast(BOX_COUNT), 0.5),
        "over 67108864 boxes",
    ),
    "soft_nms": (lambda: ops.soft_nms(broadcast(1, 4), broadcast(BOX_COUNT)), "scores must have shape"),
    "box_iou": (lambda: ops.box_iou(broadcast(1, 4), broadcast(BOX_COUNT, 4)), "over 67108864 boxes"),
    "detection_output": (
        lambda: ops.detection_output(
            broadcast(1, 4 * BOX_COUNT), broadcast(1, 2 * BOX_COUNT), broadcast(1, 2, 4 * BOX_COUNT)
        ),
        "scores for one image",
    ),
    "box_nms_limit": (
        lambda: ops.box_nms_limit(broadcast(BOX_COUNT, 2), broadcast(BOX_COUNT, 8)),
        "scores for one image",
    ),
    "input": (lambda: run_relu(None, (1, 3, 30000, 30000)), "over 2147483647 elements"),
    "mean": (lambda: run_relu(None, (2, 2**30), mean=1), "over 2147483647 elements"),
    "batch": (lambda: run_relu((1, 1000), (2**22, 1000)), "need over 8 GiB"),
    "feature maps": (lambda: run_wide_maps(7000), "needs over 8 GiB"),
    "passes": (lambda: run_space_to_depth(20000), "needs over 8 GiB"),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_oversized_call_is_refused_before_it_allocates(name):
    call, message = CALLS[name]
    tracemalloc.start()
    try:
        with pytest.raises(besra.Error, match=message):
            call()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**26


def test_box_iou_refuses_an_oversized_result_before_it_converts_the_boxes(monkeypatch):
    """tracemalloc would count the failed allocation."""
    monkeypatch.delattr(np, "concatenate")
    with pytest.raises(besra.Error, match="not enough memory for a result"):
        ops.box_iou(broadcast(2**26, 5), broadcast(2**26, 5), "xywhr")
