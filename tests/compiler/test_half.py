"""16-bit products on the CPU."""

import llvmlite.binding as llvm
import numpy as np
import pytest

import besra
from besra.compiler.cpu.weight_packing import prefers_16bit
from besra.compiler.pipeline import compile_plan
from besra.devices import cpu
from besra.graph import operators as ops
from besra.jit import target as targets
from besra.kernels.cpu.conv_gemm import convolve_gemm
from tests.fuzz.random_graphs import RandomGraph
from tests.support.detectors import REFERENCE_DETECTIONS
from tests.support.engine import GraphBuilder

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(params=["int16", "float16"])
def tolerance(request, target, monkeypatch):
    """Select each 16-bit type, and return its tolerance. x86 can run Arm's float16 arithmetic, slowly."""
    if request.param != target.native_16bit_type:
        if target.name != "avx2":
            pytest.skip("one instruction set is enough for the other arithmetic")
        other = target._replace(native_16bit_type=request.param, features=target.features + ",+f16c")
        monkeypatch.setattr(cpu, "select_target", lambda: other)
    return {"int16": 2e-3, "float16": 2e-2}[request.param]


def run_both_precisions(net: GraphBuilder, threads=1):
    return [net.run(threads, precision) for precision in ("fp32", "half")]


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_products_differ_slightly_from_float32(tolerance, kernel, stride):
    net = GraphBuilder()
    x = net.add(
        ops.Concat(1),
        net.add_split(net.add_blocked_input(2, 70, 27, 22))[1],
        net.add_blocked_input(2, 30, 27, 22),
    )
    net.add_conv(net.add_shuffle(x, 5), 70, kernel, stride, name="y")
    expected, actual = (x["y"] for x in run_both_precisions(net))
    assert 0 < abs(actual - expected).max() < tolerance * abs(expected).max()
    np.testing.assert_array_equal(run_both_precisions(net, threads=3)[1]["y"], actual)


def test_no_sum_overflows_and_each_pixel_has_a_separate_exponent(tolerance):
    net, magnitudes = GraphBuilder(), np.float32([1e-20, 1e-3, 1.9999999, 7e4, -1e30, 0, np.nan, 1])
    x = net.add(ops.MaxPool((1, 1)), net.add_array_input(np.ones((1, 2000, 1, 1), np.float32) * magnitudes))
    net.add(ops.Conv(), x, np.full((64, 2000, 1, 1), 0.37, np.float32), name="y")
    expected, actual = (x["y"] for x in run_both_precisions(net))
    np.testing.assert_allclose(actual, expected, rtol=10 * tolerance)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow("baseline", "-4", "-5")
def test_random_graphs(target, seed):
    expected, actual = run_both_precisions(RandomGraph(seed))
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=0.002 * abs(array).max(), strict=True)


@pytest.mark.parametrize("name", ["yolox", "yolov8n", "nanodet", "res10"])
@pytest.mark.slow("res10", "yolov8n", "yolox")
def test_real_detectors_return_the_same_boxes(shared, name):
    image_path = shared / "images/photos" / REFERENCE_DETECTIONS[name].image_name
    expected, actual = (
        REFERENCE_DETECTIONS[name].open_detector(shared, confidence=0.5, precision=x)(image_path)
        for x in ("fp32", "half")
    )
    assert len(expected) and actual.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.005)


def test_16_bits_are_chosen_only_where_the_core_or_the_traffic_of_weights_gains():
    skylake = targets._TARGETS[0]._replace(is_half_precision=True)
    vnni, zen = skylake._replace(int8_dot="vnni"), skylake._replace(has_add_pipes=True)

    def get_choices(channel_count, pixel_count):
        return [
            prefers_16bit(x, np.arange(channel_count), channel_count, pixel_count)
            for x in (skylake, vnni, zen)
        ]

    assert get_choices(32, 10_000) == [False, False, True]
    assert get_choices(256, 10_000) == [False, True, True]
    assert get_choices(512, 50) == [True, True, True]


def test_a_cpu_without_fast_16bit_arithmetic_warns(target, monkeypatch):
    monkeypatch.setattr(cpu, "select_target", lambda: target._replace(native_16bit_type=""))
    with pytest.warns(UserWarning, match="no 16-bit arithmetic that is faster"):
        besra.load(RandomGraph(0), precision="half")


@pytest.mark.parametrize(
    ("name", "features", "instructions"),
    [("neon", ["dotprod", "fullfp16"], ["sdot", "fmla"]), ("avx2", ["avxvnni"], ["vpdpbusd", "vpdpwssd"])],
)
def test_cpu_extensions_select_their_dot_product_instructions(name, features, instructions, monkeypatch):
    base_target = next(x for x in targets._TARGETS if x.name == name)._replace(
        native_16bit_type="int16", is_half_precision=True, has_add_pipes=True
    )
    device, specializations, net = cpu.Cpu(1), set(), GraphBuilder()
    device.target = targets.enable_extensions(base_target, dict.fromkeys(features, True))
    monkeypatch.setattr(cpu, "compile_kernel", lambda x, _: specializations.add(x) or ("", b""))
    net.add_quantized_conv(net.add_fake_quantize(net.add_conv(net.add_blocked_input(1, 64, 4, 4), 64)), 32)
    compile_plan(net.to_static_graph(), device)
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    triple = {"arm": "aarch64-linux-gnu", "x86": "x86_64-linux-gnu"}[base_target.architecture]
    machine = llvm.Target.from_triple(triple).create_target_machine(features=device.target.features)
    monkeypatch.setattr(cpu.compiler, "_get_target_machine", lambda _: machine)
    gemms = [x for x in specializations if x.function is convolve_gemm.__wrapped__]
    sources = (cpu.compiler.generate_source(x, device.target) for x in gemms)
    assembly = "".join(machine.emit_assembly(cpu.compiler.optimize_module(x, device.target)) for x in sources)
    assert all(instruction in assembly for instruction in instructions)


def test_a_huge_input_with_tiny_weights_does_not_reduce_precision(tolerance):
    net, magnitudes = GraphBuilder(), np.float32([1e5, 1e9, *[1] * 62])[:, None, None]
    weights = net.sample_normal(64, 64, 1, 1) / magnitudes * (magnitudes < 1e9)
    net.add(
        ops.Conv(),
        net.add(ops.MaxPool((1, 1)), net.add_array_input(net.sample_normal(1, 64, 3, 5) * magnitudes)),
        weights,
        name="y",
    )
    expected, actual = (x["y"] for x in run_both_precisions(net))
    assert 0 < abs(actual - expected).max() < tolerance * abs(expected).max()
