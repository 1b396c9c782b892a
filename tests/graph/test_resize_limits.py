"""A resize to a huge size is rejected before its interpolation tables are built."""

import tracemalloc

import numpy as np
import pytest

import besra
from besra.graph import Graph, TensorInfo
from besra.graph import operators as ops
from besra.graph.operators.resampling import CubicResize


@pytest.mark.parametrize(
    ("op", "width"), [(ops.Resize("linear"), 2**25), (CubicResize(), 2**25), (CubicResize(), 2**22)]
)
def test_huge_output_axis_is_rejected_without_allocating(op, width):
    graph = Graph()
    x = graph.add_static_input("x", TensorInfo((1, 1, 1, 4)))
    tracemalloc.start()
    try:
        with pytest.raises(besra.Error, match="is too large; the maximum for each axis"):
            graph.add(op, x, None, np.array([1, width]))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
