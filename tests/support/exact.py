"""The check for kernels that only select or move elements, and so must equal their references."""

import numpy as np

from tests.support.reference import compute_reference_outputs


def check_exact(net):
    assert not net.build_plan().host_calls
    expected = compute_reference_outputs(net, net.data)
    for threads in (1, 3):
        for name, actual in net.run(threads).items():
            np.testing.assert_array_equal(actual, expected[name], name, strict=True)
