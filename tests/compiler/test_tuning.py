"""Autotuning: the selection among a step's implementations, and its cache."""

import numpy as np
import pytest

from besra import devices
from besra.compiler.gpu import conv_mma, tuning
from besra.compiler.gpu.tuning import tune_steps
from besra.compiler.options import CompileOptions
from besra.graph import operators as ops
from besra.graph.operators.padding import HintLength
from tests.support.engine import GraphBuilder
from tests.support.tensor_cores import list_kernels

pytestmark = pytest.mark.any_device


@pytest.fixture
def net(device, monkeypatch, tmp_path):
    if devices.open_device(device).target.compute_capability < 80:
        pytest.skip("needs --device cuda, with TF32")
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "tune_steps", tune_steps)  # the emulator disables it
    monkeypatch.setattr(tuning, "_measure_seconds", lambda _, stage: -stage)  # the last one is the fastest
    net = GraphBuilder()
    net.options = CompileOptions(warp_tile_index=0)
    net.add_conv(net.add_random_input(1, 8, 5, 6), 12, 3)
    return net


def uses_tensor_cores(net: GraphBuilder):
    return any(name.startswith("convolve_mma") for name in net.build_plan().program.code)


def test_a_correct_candidate_is_chosen_and_cached(net: GraphBuilder, monkeypatch):
    assert uses_tensor_cores(net)
    monkeypatch.delattr(tuning, "_run_trial")
    assert uses_tensor_cores(net)
    net.check_outputs(threads=[1])


def test_the_portable_kernel_is_chosen_if_it_is_faster(net: GraphBuilder, monkeypatch):
    monkeypatch.setattr(tuning, "_measure_seconds", lambda _, stage: stage)
    assert not uses_tensor_cores(net)


@pytest.mark.slow_on_gpu
def test_products_and_attention_pass_their_trials(net: GraphBuilder):
    """Their operands may be the caller's arrays, and a length hint is not noise."""
    x = net.add(HintLength(), net.add_random_input(20, 24), net.add_array_input(np.array(20)))
    net.add(ops.MatMul(), x, net.sample_normal(24, 24))
    net.add(ops.Attention(3, 3), *(net.add_random_input(2, 9, 24) for _ in range(3)))
    assert {"multiply_mma", "attend_mma"} <= set(list_kernels(net))
    net.check_outputs(threads=[1])


@pytest.mark.slow_on_gpu
def test_the_candidate_with_the_fewest_launches_inlines_the_depthwise_layer(net: GraphBuilder, monkeypatch):
    monkeypatch.setattr(tuning, "_measure_seconds", lambda launcher, stage: len(launcher._stages[stage]))
    net.add_conv(net.add_depthwise(net.add_random_input(1, 8, 5, 6)), 12)
    assert "reduce_windows" not in list_kernels(net)
    net.check_outputs(threads=[1])


def test_a_candidate_with_wrong_results_is_rejected(net: GraphBuilder, monkeypatch):
    pack_weights = conv_mma.pack_mma_weights

    def pack_in_reverse_order(lowering, weights, *rest):
        return pack_weights(lowering, weights[..., ::-1], *rest)

    monkeypatch.setattr(conv_mma, "pack_mma_weights", pack_in_reverse_order)
    assert not uses_tensor_cores(net)
    net.check_outputs(threads=[1])


def test_a_candidate_that_skips_outputs_is_rejected(net: GraphBuilder, monkeypatch):
    convolve = conv_mma.convolve_mma

    def skip_last_channels(*arguments):
        *operands, _channel_count, grid, shape = arguments
        return convolve(*operands, 8, grid, shape)

    monkeypatch.setattr(conv_mma, "convolve_mma", skip_last_channels)
    assert not uses_tensor_cores(net)


def test_lane_masks_are_part_of_the_cache_key(net: GraphBuilder, monkeypatch):
    """Both inputs have the same shape and vector count, but the second leaves lanes unused."""
    trials = []
    monkeypatch.setattr(tuning, "_run_trial", lambda trial, _: trials.append(trial) or 0)
    x = net.add_blocked_input(1, 12, 5, 6)
    net.add_conv(net.add_slice(x, 1, 0, 8), 4)
    net.add_conv(net.add(ops.Gather(1), x, np.array([0, 1, 2, 3, 4, 5, 6, 6])), 4)
    net.build_plan()
    assert len(trials) == 3  # including the fixture's layer
