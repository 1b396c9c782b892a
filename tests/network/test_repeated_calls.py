"""A call that repeats the last one's layout skips validation and binding, and no other call does."""

import numpy as np
import pytest

import besra
from besra.graph.operators import Neg


def test_each_call_reads_its_own_array():
    graph = besra.Graph()
    graph.output("y", graph.add(Neg(), graph.input("x", (1, 2, 3, 3), mean=(1, 2))))
    network, mean = besra.load(graph, threads=1), np.float32([1, 2])[:, None, None]
    first, second = np.arange(36, dtype=np.float32).reshape(2, 1, 2, 3, 3)
    read_only = first + 7
    read_only.flags.writeable = False
    arrays = [first, second, read_only, first, read_only, read_only, first.swapaxes(2, 3), second]
    arrays += [first.view(np.uint8)[..., 2::4], np.concatenate([first, second]), first]
    results = [network.run(x)["y"] for x in arrays]
    for x, actual in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(actual, mean - x)
    np.testing.assert_array_equal(network.run(first, mean=0)["y"], -first)
    with pytest.raises(besra.Error, match="is int32"):
        network.run(first.view(np.int32))
