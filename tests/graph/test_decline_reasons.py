"""A rule whose pattern matches logs why it declines. A rule whose pattern does not match logs nothing."""

import logging
import math

import numpy as np
import pytest

from besra.graph import operators as ops
from besra.graph.operators.darknet import Reorg
from besra.graph.operators.heads import BoxCoder, DecodeBoxes, ScoreTransform
from besra.graph.operators.image import ImageInput
from besra.graph.passes import channels, optimize_graph
from tests.support.engine import GraphBuilder

INT32, FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


@pytest.fixture
def net():
    return GraphBuilder()


@pytest.fixture
def x(net):
    return net.add_random_input(1, 8, 6, 10)


@pytest.fixture
def collect_reasons(net, caplog):
    """A function that optimizes `net`, and returns the logged (rule name, reason) pairs."""

    def collect(**options):
        with caplog.at_level(logging.DEBUG, "besra.graph.passes"):
            optimize_graph(net.to_static_graph(), **options)
        return [(record.args[0], record.args[2]) for record in caplog.records]

    return collect


def add_pad(net, x, pads=(0, 0, 1, 1, 0, 0, 1, 1), mode="constant"):
    return net.add(ops.Pad(mode), x, np.array(pads))


def add_quantize(net, x, scale=0.5, zero_point=0):
    return net.add(ops.QuantizeLinear(), x, np.float32(scale), np.uint8(zero_point))


def add_dequantize(net, x, scale=0.5, zero_point=0):
    return net.add(ops.DequantizeLinear(), x, np.float32(scale), np.uint8(zero_point))


def add_second_consumer(net, x):
    net.add(ops.Softmax(), x)
    return x


def add_negations(net, x, count):
    for _ in range(count):
        x = net.add(ops.Neg(), x)
    return x


def add_matmul(net, x):
    return net.add(ops.MatMul(), x, net.sample_normal(x.shape[-1], 4))


def add_linear(net, x):
    return net.add(ops.Add(), add_matmul(net, x), net.sample_normal(4))


def add_gelu(net, x, divisor):
    erf = net.add(ops.Erf(), net.add(ops.Div(), x, np.float32(divisor)))
    half = net.add(ops.Mul(), x, np.float32(0.5))
    return net.add(ops.Mul(), half, net.add(ops.Add(), erf, np.float32(1)))


def add_upsampled_concat(net, x, channel_count):
    return net.add(ops.Concat(1), x, net.add_resize(net.add_random_input(1, channel_count, 3, 5), 6, 10))


def add_transposed_pixels(net, x):
    return net.add_reshape(
        net.add(ops.Transpose((0, 1, 3, 2, 4)), net.add_reshape(x, 1, 8, 6, 2, 5)), *x.shape
    )


def add_image_input(net):
    tables = [np.zeros(1, np.uint8), np.zeros((4, 6), np.int64), np.zeros((3, 6), INT32), np.zeros(6, int)]
    return net.add(ImageInput((1.0,) * 3, (0.0,) * 3), *map(net.add_array_input, tables))


def add_head(net, x):
    conv = net.add_conv(x, 6)
    boxes, scores = (net.add(ops.Gather(axis=1), conv, np.array(i)) for i in ([0, 1, 2, 3], [4, 5]))
    op = DecodeBoxes(BoxCoder("corners"), ScoreTransform(), (10, 6))
    return net.add(op, np.float32(0.5), np.ones(2, np.uint8), net.sample_normal(60, 6), boxes, scores)


def add_dynamically_quantized_conv(net, x, weights):
    quantized, _, zero_point = net.add(ops.DynamicQuantizeLinear(), x).layer.outputs
    sums = net.add(ops.Conv(), net.add(ops.DequantizeLinear(), quantized, np.float32(1), zero_point), weights)
    return net.add(ops.Cast(FLOAT32), net.add(ops.Cast(INT32), sums))


CASES = {
    "canonicalize_channel_gather": {"also permutes pixels": add_transposed_pixels},
    "fold_space_to_depth": {
        "grouped or dilated": lambda net, x: net.add_conv(net.add(ops.SpaceToDepth(2), x), 4, group=2),
        "not a 2x2 space-to-depth": lambda net, x: net.add_conv(net.add_reshape(x, 1, 32, 3, 5), 4),
    },
    "fuse_parallel_convs": {"as many vectors": lambda net, x: (net.add_conv(x, 10), net.add_conv(x, 10))},
    "split_score_conv": {"too few channels": add_head},
    "move_conv_before_resize": {
        "has groups": lambda net, x: net.add_conv(add_upsampled_concat(net, x, 32), 4, group=2),
        "not pointwise": lambda net, x: net.add_conv(add_upsampled_concat(net, x, 32), 4, 3),
        "too few channels": lambda net, x: net.add_conv(add_upsampled_concat(net, x, 8), 4),
    },
    "expand_lrn": {
        "too many channels": lambda net, x: net.add(ops.LRN(3), net.add_random_input(1, 4097, 1, 1))
    },
    "expand_conv_transpose": {
        "not constant": lambda net, x: net.add(ops.ConvTranspose(), x, net.add_random_input(8, 2, 1, 1)),
        "too sparse": lambda net, x: net.add(
            ops.ConvTranspose(strides=(9, 9)), x, net.sample_normal(8, 2, 1, 1)
        ),
    },
    "expand_tile": {"empty": lambda net, x: net.add(ops.Tile(), x, np.array([1, 0, 1, 1]))},
    "canonicalize_conv": {
        "not constant": lambda net, x: net.add(ops.Conv(), x, net.add_random_input(2, 8, 1, 1))
    },
    "fuse_swish": {"alpha and beta": lambda net, x: net.add(ops.Mul(), x, net.add(ops.HardSigmoid(), x))},
    "canonicalize_scale_shift": {
        "not constant": lambda net, x: net.add(ops.BatchNormalization(), x, *[net.add_random_input(8)] * 4),
        "close to zero": lambda net, x: net.add(ops.Div(), x, np.float32(0)),
        "not per channel": lambda net, x: net.add(ops.Mul(), x, net.sample_normal(10)),
    },
    "fold_scale_shift": {
        "second consumer": lambda net, x: net.add(
            ops.Mul(), add_second_consumer(net, net.add_conv(x, 4)), np.float32(2)
        ),
    },
    "fold_padding": {
        "not zeros": lambda net, x: net.add_conv(add_pad(net, x, mode="edge"), 4),
        "non-spatial axis": lambda net, x: net.add_conv(add_pad(net, x, [0, 1, 0, 0, 0, 0, 0, 0]), 4),
        "auto_pad": lambda net, x: net.add(ops.AveragePool((2, 2), auto_pad="VALID"), add_pad(net, x)),
        "ceil_mode": lambda net, x: net.add(ops.AveragePool((2, 2), ceil_mode=True), add_pad(net, x)),
        "only padding": lambda net, x: net.add(ops.AveragePool((1, 1)), add_pad(net, x)),
    },
    "fuse_activation": {
        "second consumer": lambda net, x: net.add(ops.Relu(), add_second_consumer(net, net.add_conv(x, 4))),
        "epilogue is full": lambda net, x: add_negations(net, net.add_conv(x, 4), 9),
    },
    "fuse_residual": {
        "broadcasts": lambda net, x: net.add(ops.Add(), net.add_conv(x, 1), x),
        "second consumer": lambda net, x: net.add(ops.Add(), add_second_consumer(net, net.add_conv(x, 8)), x),
        "has a residual": lambda net, x: net.add(ops.Add(), net.add(ops.Add(), net.add_conv(x, 8), x), x),
    },
    "move_padding_into_image": {
        "second consumer": lambda net, x: net.add_conv(add_second_consumer(net, add_image_input(net)), 4, 3)
    },
    "insert_fake_quantize": {
        "dynamic or per-axis": lambda net, x: net.add(ops.QuantizeLinear(), x, np.ones(8, np.float32)),
        "not positive": lambda net, x: add_quantize(net, x, scale=-1),
    },
    "sink_quantize": {
        "different": lambda net, x: net.add(ops.Concat(1), add_quantize(net, x), add_quantize(net, x, 2))
    },
    "cancel_quantize_dequantize": {"different": lambda net, x: add_dequantize(net, add_quantize(net, x), 2)},
    "fuse_dynamic_quantize": {"zero points": lambda net, x: add_dequantize(net, add_quantize(net, x), 1, 3)},
    "remove_int32_round_trip": {
        "not integer": lambda net, x: add_dynamically_quantized_conv(net, x, net.sample_normal(2, 8, 1, 1))
    },
    "fuse_gelu": {
        "values differ": lambda net, x: add_gelu(net, x, 2),
        "not a scalar": lambda net, x: add_gelu(net, x, [math.sqrt(2)] * 10),
    },
    "fuse_matmul_bias": {
        "not a bias vector": lambda net, x: net.add(ops.Add(), add_matmul(net, x), net.sample_normal(6, 4)),
        "second consumer": lambda net, x: net.add(
            ops.Add(), add_second_consumer(net, add_matmul(net, x)), net.sample_normal(4)
        ),
    },
    "fuse_matmul_activation": {
        "second consumer": lambda net, x: net.add(ops.Relu(), add_second_consumer(net, add_linear(net, x))),
        "epilogue is full": lambda net, x: add_negations(net, add_linear(net, x), 9),
        "has a residual": lambda net, x: net.add(
            ops.Relu(), net.add(ops.Add(), add_linear(net, x), add_linear(net, x))
        ),
    },
    "fold_matmul_scale": {
        "second consumer": lambda net, x: net.add(
            ops.Mul(), add_second_consumer(net, add_linear(net, x)), net.sample_normal(4)
        ),
    },
    "fuse_matmul_residual": {
        "broadcasts": lambda net, x: net.add(ops.Add(), add_linear(net, x), net.add_random_input(6, 4)),
    },
    "convert_pad_to_conv": {
        "mostly padding": lambda net, x: add_pad(net, net.add_conv(x, 4), (0, 0, 9, 9, 0, 0, 9, 9)),
    },
}


@pytest.mark.parametrize(("rule", "fragment"), [(rule, text) for rule in CASES for text in CASES[rule]])
def test_rule_logs_why_it_declines(net, x, collect_reasons, rule, fragment):
    CASES[rule][fragment](net, x)
    reasons = collect_reasons()
    assert any(name == rule and fragment in reason for name, reason in reasons), reasons


def test_large_tensor_is_not_traced(net, x, collect_reasons, monkeypatch):
    monkeypatch.setattr(channels, "_MAX_TRACED_ELEMENTS", 100)
    net.add_shuffle(x)
    assert collect_reasons() == [("canonicalize_channel_gather", "too many elements to trace")]


def test_kept_composite_is_logged(net, x, collect_reasons):
    net.add(Reorg(2), x)
    assert collect_reasons(keep=[Reorg]) == [("expand_layer", "the operator's type is in keep")]


def test_record_names_the_rule_the_layer_and_the_reason(net, x, collect_reasons, caplog):
    net.add(ops.Relu(), add_second_consumer(net, net.add_conv(x, 4)), name="act")
    collect_reasons()
    message = "fuse_activation declined Relu 'act': the convolution has a second consumer"
    assert caplog.record_tuples == [("besra.graph.passes", logging.DEBUG, message)]


def test_applied_and_unmatched_rules_log_nothing(net, x, collect_reasons):
    residual = net.add(ops.Add(), x, net.add(ops.Relu(), net.add_conv(add_pad(net, x), 8, 3, pads=(0,) * 4)))
    net.add(ops.Tanh(), net.add(ops.MaxPool((2, 2)), net.add_shuffle(residual)))
    assert collect_reasons() == []
