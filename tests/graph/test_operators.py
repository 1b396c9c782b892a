"""What ONNX Runtime cannot verify: non-ONNX operators, the methods that the compiler uses, and errors."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import besra
from besra.graph import Graph, TensorInfo
from besra.graph import operators as ops
from tests.support.onnx_cases import make_floats, make_ints


def make_info(*shape, dtype=np.float32):
    return TensorInfo(shape, np.dtype(dtype))


def add_layer(op, *operands):
    """Add a layer to a new graph. `TensorInfo` operands become network inputs."""
    graph = Graph()
    pins = [
        graph.add_static_input(str(i), x) if isinstance(x, TensorInfo) else x for i, x in enumerate(operands)
    ]
    return graph.add(op, *pins, name="layer")


@pytest.mark.parametrize("group", [1, 2, 3, 4, 12])
def test_channel_shuffle(group):
    x, size = np.arange(2 * 12 * 3 * 2).reshape(2, 12, 3, 2), 12 // group
    y = add_layer(ops.ChannelShuffle(group), x).value
    for i, j in itertools.product(range(group), range(size)):
        np.testing.assert_array_equal(y[:, j * group + i], x[:, i * size + j])
    np.testing.assert_array_equal(add_layer(ops.ChannelShuffle(size), y).value, x)


def test_lrn_window_of_even_size_extends_toward_higher_channels():
    x = make_floats(1, 2, 3).reshape(1, 3, 1, 1)
    y = add_layer(ops.LRN(size=2, alpha=2, beta=1, bias=0), x).value
    np.testing.assert_allclose(y.ravel(), [1 / (1 + 4), 2 / (4 + 9), 3 / 9], rtol=1e-6)


def test_same_padding_accounts_for_dilation_and_is_never_negative():
    dilated = ops.Conv(dilations=(2, 3), auto_pad="SAME_LOWER").resolve_geometry((1, 1, 5, 5), (3, 2))
    assert (dilated.pads, dilated.output) == ((2, 2, 2, 1), (5, 5))
    sparse = ops.Conv(strides=(4, 4), auto_pad="SAME_UPPER").resolve_geometry((1, 1, 8, 9), (1, 1))
    assert (sparse.pads, sparse.output) == ((0, 0, 0, 0), (2, 3))


@pytest.mark.parametrize(("count_include_pad", "expected"), [(False, [2, 3, 1]), (True, [3, 3, 2])])
def test_average_pool_never_counts_positions_beyond_the_padding(count_include_pad, expected):
    pool = ops.AveragePool((1, 3), True, count_include_pad, strides=(1, 2), pads=(0, 1, 0, 1))
    divisors = pool.compute_divisors((1, 1, 1, 4))
    assert (divisors.dtype, divisors.tolist()) == (np.float32, [expected])


@given(
    size=st.integers(1, 40),
    length=st.integers(1, 90),
    mode=st.sampled_from(ops.resampling.RESIZE_MODES),
    coordinates=st.sampled_from(ops.resampling.COORDINATE_MODES),
    rounding=st.sampled_from(ops.resampling.NEAREST_MODES),
)
def test_resize_taps_are_in_bounds(size, length, mode, coordinates, rounding):
    _, (low, high, weight) = ops.Resize(mode, coordinates, rounding).compute_taps(
        (1, 1, 1, size), None, make_ints(1, length)
    )
    assert (len(low), len(high), len(weight), weight.dtype) == (length, length, length, np.float32)
    assert np.all((low >= 0) & (low <= high) & (high < size) & (weight >= 0) & (weight < 1))


def test_slices_are_clamped_per_the_onnx_specification():
    length, bounds = 4, [-(2**63), *range(-6, 7), 2**63 - 1]
    for start, end, step in itertools.product(bounds, bounds, [-(2**63), -2, -1, 1, 3]):
        first, last = (bound + length if bound < 0 else bound for bound in (start, end))
        lower, upper = (0, length) if step > 0 else (-1, length - 1)
        expected = range(min(max(first, 0), upper), min(max(last, lower), upper), step)
        (actual,) = ops.Slice().get_slices((length,), make_ints(start), make_ints(end), None, make_ints(step))
        assert range(length)[actual] == expected
        assert 0 <= actual.start < length and abs(actual.step) < length


def test_pad_widths_cover_every_axis():
    assert ops.Pad().get_pad_widths(3, make_ints(1, -2, 3, 4), make_ints(-1, 0)) == [(-2, 4), (0, 0), (1, 3)]


def test_reduced_axes_are_non_negative():
    assert ops.Softmax(-3, flatten=True).get_reduced_axes(4) == (1, 2, 3)
    assert ops.Softmax(-3).get_reduced_axes(4) == (1,)
    assert ops.ReduceMax((-1, 0)).get_reduced_axes(3) == (0, 2)


def test_gather_checks_computed_indices_at_run_time():
    with pytest.raises(besra.Error, match=r"indices \[3\] are out of bounds for axis 0"):
        ops.Gather().evaluate(make_floats(1, 2, 3), make_ints(0, 3))


def test_operators_are_equal_by_type_and_attributes():
    assert len({ops.Relu(), ops.Relu(), ops.Tanh(), ops.MaxPool((2, 2)), ops.MaxPool((3, 3))}) == 4


IMAGE, WEIGHTS, CHANNELS = make_info(1, 4, 6, 6), make_info(8, 4, 3, 3), make_info(4)
INDICES = make_info(2, dtype=np.int64)
INVALID_LAYERS = [
    (ops.Sigmoid(), [INDICES], "cannot take int64"),
    (ops.Cast(np.dtype(complex)), [IMAGE], "cannot cast float32 to complex128"),
    (ops.Add(), [make_info(2), INDICES], "one type, not ['float32', 'int64']"),
    (ops.Mul(), [IMAGE, CHANNELS], "[1, 4, 6, 6] and [4] cannot be broadcast"),
    (ops.PRelu(), [make_info(1, 4), make_info(3, 4)], "does not broadcast"),
    (ops.Where(), [IMAGE, IMAGE, IMAGE], "must be bool"),
    (ops.Conv(), [make_info(1, 4, 6, 6, dtype=np.uint8), WEIGHTS], "takes float32, not uint8"),
    (ops.Conv(), [make_info(4, 6, 6), WEIGHTS], "[batch, channels, height, width]"),
    (ops.Conv(), [make_info(0, 4, 6, 6), WEIGHTS], "none of them 0"),
    (ops.Conv(), [make_info(1, 6, 6, 4), WEIGHTS], "take 4 channels"),
    (ops.Conv(), [make_info(1, 4, 2, 6), WEIGHTS], "too small for the 3x3 window"),
    (ops.Conv(), [IMAGE, make_info(8, 4, 3)], "only 2-D"),
    (ops.Conv(), [IMAGE, WEIGHTS, CHANNELS], "bias must have shape [8]"),
    (ops.Conv(0), [IMAGE, WEIGHTS], "into 0 groups"),
    (ops.Conv(2), [IMAGE, make_info(3, 2, 1, 1)], "into 2 groups"),
    (ops.Conv(strides=(1, 0)), [IMAGE, WEIGHTS], "strides must be 2 numbers from 1"),
    (ops.Conv(strides=(1, 2**32)), [IMAGE, WEIGHTS], "strides must be"),
    (ops.Conv(dilations=(1,)), [IMAGE, WEIGHTS], "dilations must be"),
    (ops.Conv(pads=(0, 0, -1, 0)), [IMAGE, WEIGHTS], "pads must be"),
    (ops.Conv(pads=(1, 1, 1, 1), auto_pad="VALID"), [IMAGE, WEIGHTS], "both pads and auto_pad"),
    (ops.ConvTranspose(), [IMAGE, WEIGHTS], "take 8 channels"),
    (ops.ConvTranspose(output_padding=(-1, 0)), [IMAGE, make_info(4, 1, 2, 2)], "output_padding must be"),
    (
        ops.ConvTranspose(strides=(3, 3), auto_pad="SAME_UPPER"),
        [IMAGE, make_info(4, 1, 2, 2)],
        "explicit pads",
    ),
    (ops.MaxPool((0, 2)), [IMAGE], "kernel must be"),
    (ops.MaxPool((2, 2), pads=(0, 0, 2, 0)), [IMAGE], "contain only padding"),
    (ops.AveragePool((2, 2), dilations=(7, 1), pads=(1, 0, 1, 0)), [IMAGE], "contain only padding"),
    (
        ops.BatchNormalization(),
        [IMAGE, CHANNELS, CHANNELS, make_info(1), CHANNELS],
        "mean must have shape [4]",
    ),
    (ops.LRN(0), [IMAGE], "size must be positive"),
    (ops.Softmax(4), [IMAGE], "no axis 4"),
    (ops.ReduceSum((1, -3)), [IMAGE], "listed twice"),
    (ops.ReduceMax(), [make_info(2, 0)], "empty axis"),
    (ops.ReduceMean((2, 3), rank=4), [make_info(1, 2, 3, 4, 5)], "4 axes, not 5"),
    (ops.MatMul(), [make_info(2, 3), make_info(2, 3)], "cannot be multiplied"),
    (ops.MatMul(), [make_info(), make_info(1)], "cannot be multiplied"),
    (ops.Resize("cubic"), [IMAGE, make_floats(2, 2)], "use nearest or linear"),
    (ops.Resize(), [IMAGE], "exactly one of scales and sizes"),
    (ops.Resize(), [IMAGE, make_floats(2, 2), make_ints(9, 9)], "exactly one of scales and sizes"),
    (ops.Resize(), [IMAGE, CHANNELS], "'scales' depends on the data"),
    (ops.Resize(), [IMAGE, make_floats(1, 2, 2)], "one number for each axis"),
    (ops.Resize(), [IMAGE, make_floats(1, 2, 2, 1)], "resize the batch or channels"),
    (ops.Resize(), [IMAGE, make_floats(0.1, 1)], "are invalid for input"),
    (ops.Resize(), [IMAGE, make_floats(np.nan, 1)], "are invalid for input"),
    (ops.Pad(), [CHANNELS, make_ints(1, 1, 1)], "two numbers for each of 1 axes"),
    (ops.Pad(), [CHANNELS, make_ints(-5, 9)], "crop too many elements"),
    (ops.Pad("edge"), [CHANNELS, make_ints(-4, 1)], "crop too many elements"),
    (ops.Pad(), [CHANNELS, make_ints(1, 1), make_floats(1, 2)], "one value"),
    (ops.Reshape(), [IMAGE, INDICES], "'shape' depends on the data"),
    (ops.Reshape(), [IMAGE, make_floats(144)], "list of integers"),
    (ops.Reshape(), [IMAGE, make_ints(5, -1)], "cannot be reshaped to [5, -1]"),
    (ops.Reshape(), [IMAGE, make_ints(-1, -1, 144)], "cannot have shape"),
    (ops.Reshape(), [CHANNELS, make_ints(4, 0)], "cannot be reshaped"),
    (ops.Reshape(), [CHANNELS, make_ints(4, *[1] * 70)], "71 axes"),
    (ops.Flatten(5), [IMAGE], "no axis 5"),
    (ops.Squeeze(), [IMAGE, make_ints(1)], "must have length 1"),
    (ops.Unsqueeze(), [CHANNELS, make_ints(2)], "no axis 2"),
    (ops.Transpose((0, 1, 1, 2)), [IMAGE], "not a permutation"),
    (ops.Concat(1), [IMAGE, WEIGHTS], "may differ only along axis 1"),
    (ops.Concat(1), [make_info(4, 1), CHANNELS], "may differ only along axis 1"),
    (ops.Split(1, 2), [IMAGE, make_ints(1, 2)], "cannot be split"),
    (ops.Split(1, 2), [IMAGE, make_ints(5, -1)], "cannot be split"),
    (ops.Slice(), [IMAGE, make_ints(0), make_ints(1, 1)], "differ in length"),
    (ops.Slice(), [IMAGE, make_ints(0), make_ints(1), None, make_ints(0)], "steps cannot be 0"),
    (ops.Gather(1), [IMAGE, make_ints(-5, 3, 4)], "indices [-5, 4] are out of bounds"),
    (ops.Gather(), [IMAGE, CHANNELS], "must be integers"),
    (ops.Expand(), [CHANNELS, make_ints(-1)], "cannot have shape"),
    (ops.Tile(), [IMAGE, make_ints(2)], "one count for each axis"),
    (ops.ChannelShuffle(0), [IMAGE], "into 0 groups"),
    (ops.ChannelShuffle(3), [IMAGE], "4 channels do not divide into 3 groups"),
    (ops.DepthToSpace(3), [IMAGE], "blocks of 3x3"),
    (ops.SpaceToDepth(4), [IMAGE], "blocks of 4x4"),
    (ops.ConstantOfShape(), [make_ints(2, -1)], "cannot have shape"),
    (ops.Range(), [np.int64(0), np.int64(4), np.int64(0)], "range from 0 to 4 by 0 is invalid"),
]


@pytest.mark.parametrize(
    ("op", "operands", "message"), INVALID_LAYERS, ids=[type(op).__name__ for op, *_ in INVALID_LAYERS]
)
def test_invalid_layer_is_rejected_with_its_name(op, operands, message):
    with pytest.raises(besra.Error, match=f"^{type(op).__name__} 'layer': .*{re.escape(message)}"):
        add_layer(op, *operands)
