"""Helpers for the tests of the tensor-core kernels."""

import json

import numpy as np
import pytest

from besra import devices
from besra.compiler.options import CompileOptions
from besra.compiler.pipeline import compile_plan
from besra.devices.gpu.driver import Launch
from tests.support.device import get_test_device
from tests.support.engine import GraphBuilder
from tests.support.reference import compute_reference_outputs

TOLERANCES = {"fp32": 2e-6, "half": 2e-3}
"""Relative to the largest output."""


def create_untuned_graph():
    """Return an empty graph. It skips tuning, which would replace a wrong kernel with the portable one."""
    if not devices.open_device(get_test_device()).target.compute_capability:
        pytest.skip("needs --device cuda")
    net = GraphBuilder()
    net.options = CompileOptions(autotune=False)
    return net


def assert_matches_reference(net: GraphBuilder, precision):
    actual = net.run(precision=precision)
    for name, expected in compute_reference_outputs(net, net.data).items():
        tolerance = TOLERANCES[precision] * abs(expected).max()
        np.testing.assert_allclose(
            actual[name], expected, rtol=0, atol=tolerance, equal_nan=False, strict=True
        )


def list_launches(plan):
    return [Launch(*launch) for stage in json.loads(plan.program.commands.tobytes()) for launch in stage]


def get_function_name(launch):
    return launch.kernel.rpartition("_")[0]


def list_kernels(net: GraphBuilder, precision="fp32"):
    """Return the name of each launch's kernel function."""
    plan = compile_plan(net.to_static_graph(), devices.open_device(get_test_device(), precision), net.options)
    return list(map(get_function_name, list_launches(plan)))
