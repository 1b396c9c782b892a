"""The accuracy of the kernels' exp, log and activations against float64, over the range of float32."""

import numpy as np
import pytest

from besra.graph import operators as ops
from tests.support.engine import GraphBuilder

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("target")]

MAGNITUDES = np.concatenate([np.geomspace(1.2e-38, 3.4e38, 4000), np.linspace(0, 110, 8001)]).astype(
    np.float32
)
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES])
ABSOLUTE_TOLERANCE = 1e-35
"""Denormals are flushed to zero, as are results that depend on a denormal intermediate."""


def run_kernel(op, *operands):
    net = GraphBuilder()
    net.add(op, *map(net.add_array_input, operands), name="y")
    assert not net.build_plan().host_calls
    return net.run()["y"]


def run_float64_reference(op, *operands):
    with np.errstate(over="ignore"):
        return op.evaluate(*(x.astype(np.float64) for x in operands))[0].astype(np.float32)


@pytest.mark.parametrize(
    "op",
    [
        *(ops.Exp(), ops.Log(), ops.Sqrt(), ops.Reciprocal(), ops.Neg(), ops.Abs(), ops.Floor(), ops.Ceil()),
        *(ops.Sigmoid(), ops.Swish(), ops.Tanh(), ops.Softplus(), ops.Elu(0.5)),
        *(ops.Relu(), ops.LeakyRelu(0.1), ops.LeakyRelu(-2.0), ops.Clip(-1, 6)),
    ],
    ids=str,
)
def test_relative_error_is_small_over_the_float32_range(op):
    x = np.append(VALUES, np.float32([np.inf, np.nan]))
    # The ulp of float32 near 88 is 8e-6, which exp converts into a relative error.
    np.testing.assert_allclose(
        run_kernel(op, x), run_float64_reference(op, x), rtol=1e-5, atol=ABSOLUTE_TOLERANCE
    )
    moderate = VALUES[abs(VALUES) < 8]
    np.testing.assert_allclose(
        run_kernel(op, moderate), run_float64_reference(op, moderate), rtol=2e-6, atol=ABSOLUTE_TOLERANCE
    )


def run_swish_in_epilogue(x, precision="fp32"):
    net = GraphBuilder()
    identity = net.add(
        ops.Conv(), net.add_array_input(x[None, None, None]), np.ones((1, 1, 1, 1), np.float32)
    )
    net.add(ops.Swish(), identity, name="y")
    assert net.build_plan().layers[-1].operator.endswith("+Swish")
    return net.run(precision=precision)["y"].ravel()


def test_swish_in_an_epilogue_is_accurate_over_the_float32_range():
    x = np.append(VALUES, np.float32([np.inf, np.nan]))
    actual, expected = run_swish_in_epilogue(x), run_float64_reference(ops.Swish(), x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=ABSOLUTE_TOLERANCE)
    np.testing.assert_allclose(actual[abs(x) < 8], expected[abs(x) < 8], rtol=2e-6, atol=ABSOLUTE_TOLERANCE)


def test_swish_in_half_precision_is_more_accurate_than_float16_on_a_cpu(target):
    if not target.native_16bit_type:
        pytest.skip("half precision is float16 storage on a GPU, or is unsupported")
    x = np.append(VALUES, np.float32([np.inf, np.nan]))
    expected = run_float64_reference(ops.Swish(), x)
    np.testing.assert_allclose(run_swish_in_epilogue(x, "half"), expected, 1.6e-4, ABSOLUTE_TOLERANCE)


@pytest.mark.parametrize("op", [ops.HardSigmoid(), ops.HardSwish()], ids=str)
def test_piecewise_linear_activations(op):
    np.testing.assert_allclose(
        run_kernel(op, VALUES), run_float64_reference(op, VALUES), rtol=1e-6, atol=2e-7
    )


def test_powers_follow_ieee():
    bases = np.float32([0, 1, -1, 0.3, -0.3, 2, -2, 1000, np.inf, np.nan])[:, None]
    exponents = np.float32([0, 1, -1, 2, 3, -3, 0.5, -0.75, 10, np.nan])
    np.testing.assert_allclose(
        run_kernel(ops.Pow(), bases, exponents), run_float64_reference(ops.Pow(), bases, exponents), rtol=1e-5
    )


def test_softmax_of_large_and_masked_logits():
    x = np.float32([[1e30, -1e30, 0], [-np.inf, 3, 4], [-200, -201, -300], [5000, 5001, 4999]])
    np.testing.assert_allclose(
        run_kernel(ops.Softmax(), x), run_float64_reference(ops.Softmax(), x), 2e-6, ABSOLUTE_TOLERANCE
    )
