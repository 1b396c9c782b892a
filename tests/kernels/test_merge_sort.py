"""TopK of rows that take a GPU's merge sort three passes."""

import numpy as np
import pytest

from besra.graph import operators as ops
from besra.kernels.gpu.sorting import MERGE_FAN_IN
from tests.support.engine import GraphBuilder
from tests.support.exact import check_exact


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_top_k_of_long_int64_rows_with_ties():
    net = GraphBuilder()
    high, low = net.random.integers(-50, 50, (2, 2, MERGE_FAN_IN**2 + 3))
    net.add(ops.TopK(), net.add_array_input((high << 32) + low), np.array([9000]))
    check_exact(net)
