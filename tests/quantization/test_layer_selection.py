"""Which layers `besra quantize` selects, and how it rounds their weights."""

import numpy as np
import onnxruntime
import pytest

from besra import export
from besra.compiler.cpu.weight_packing import count_int8_words
from besra.graph import operators as ops
from besra.jit.target import Target
from besra.quantization.qdq import ActivationRange, find_quantizable_layers, fold_weights, insert_qdq
from besra.quantization.selection import estimate_savings, select_layers
from tests.support.engine import GraphBuilder, load_network


@pytest.mark.parametrize(
    ("sensitive", "budget", "dropped", "max_trials"),
    [
        ({}, 1, [], 1),
        ({"5": 2, "40": 3}, 1, ["5", "40"], 20),
        ({"5": 0.6, "40": 0.5}, 1, ["5"], 20),
        ({}, 1e-9, list(map(str, range(64))), 127),
    ],
)
def test_group_testing_finds_the_sensitive_layers_in_few_trials(sensitive, budget, dropped, max_trials):
    savings, trials = dict.fromkeys(map(str, range(64)), 1.0), []

    def measure_error(names):
        trials.append(names)
        return sum(sensitive.get(name, 0.001) for name in names)

    selected = select_layers(savings, measure_error, budget)
    assert [x for x in savings if x not in selected] == dropped and len(trials) <= max_trials


def test_only_layers_with_enough_arithmetic_for_their_conversion_save_time():
    net = GraphBuilder()
    net.add_depthwise(net.add_conv(net.add_conv(net.add_random_input(1, 16, 40, 40), 16), 64, 3))
    narrow, wide = map(estimate_savings, find_quantizable_layers(fold_weights(net.to_static_graph())))
    assert narrow < 0 < wide


def test_a_linear_layer_gets_weights_that_cannot_saturate():
    net = GraphBuilder()
    net.add(ops.MatMul(), net.add_random_input(1, 40, 96), net.sample_normal(96, 48), name="y")
    graph = fold_weights(net.to_static_graph())
    (layer,) = find_quantizable_layers(graph)
    model = export.to_onnx(quantized := insert_qdq(graph, {layer.name: ActivationRange(-5, 5, np.zeros(()))}))
    (exact,), (actual,) = (load_network(x, threads=1).run(net.data).values() for x in (graph, quantized))
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, net.data)
    assert (
        np.linalg.norm(actual - expected)
        < 0.1 * np.linalg.norm(actual - exact)
        < 0.003 * np.linalg.norm(exact)
    )

    integers = quantized.outputs["y"].layer.inputs[1].layer.inputs[0].value.T.astype(int)
    shuffled = net.random.permutation(integers, axis=1)[..., None, None]
    assert count_int8_words(shuffled, Target("avx2", "x86", 8, 16, 0)) == 96 / 4
