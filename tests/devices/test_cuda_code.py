"""The code that NVRTC generates for entire detectors, for each GPU architecture. No kernel is run."""

import copy
import json
import math
import re
from functools import cache
from typing import NamedTuple

import pytest

from besra import devices, formats
from besra.compiler.options import CompileOptions
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.recipe import Recipe
from besra.graph import operators as ops
from besra.jit.codegen_c import KernelSource
from besra.network.planning import build_plan
from tests.support.device import get_test_device
from tests.support.engine import GraphBuilder
from tests.support.tensor_cores import get_function_name, list_launches

pytestmark = [
    pytest.mark.any_device,
    pytest.mark.skipif(not get_test_device().startswith("cuda"), reason="needs --device cuda"),
]

MODELS = {
    "yolov8n": "onnx-ultralytics/yolov8n.onnx",
    "yolox": "onnx-yolox/yolox_nano.onnx",
    "deimv2": "trained/deimv2-atto/deimv2_hgnetv2_atto_coco.onnx",
    "yolo11n-seg": "trained/yolo11n-seg/yolo11n-seg.onnx",
}
TENSOR_CORE_KERNELS = {"convolve_mma", "multiply_mma", "attend_mma"}
VECTOR_KERNELS = {*TENSOR_CORE_KERNELS, "reduce_windows", "resize_pixels"}


class CompiledKernel(NamedTuple):
    ptx: str
    spill_bytes: int


@cache
def compile_kernel(text, capability):
    module = pytest.importorskip("besra.devices.gpu.nvrtc")
    nvrtc = module.nvrtc
    with module.compile_program(text, [f"-arch=sm_{capability}", "--ptxas-options=-v"]) as program:
        log = module.read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        ptx = module.read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    return CompiledKernel(ptx.decode(), int(re.search(rb"(\d+) bytes spill stores", log)[1]))


def compile_graph(graph, capability, precision="half", alternative_index=0):
    gpu = copy.copy(devices.open_device(get_test_device(), precision))
    gpu.target = gpu.target._replace(compute_capability=capability, multiprocessor_count=132)
    return build_plan(graph, gpu, CompileOptions(autotune=False, alternative_index=alternative_index))


def build_detector_plan(shared, model, *options):
    builder = DetectorGraphBuilder(formats.read_model(shared / "models" / MODELS[model]), Recipe())
    return compile_graph(builder.build_graph("hard", agnostic=False), *options)


def check_code(plan, capability):
    for launch in list_launches(plan):
        function = get_function_name(launch)
        if function in VECTOR_KERNELS:
            source = KernelSource(*json.loads(plan.program.code[launch.kernel].tobytes()))
            ptx, spill_bytes = compile_kernel(source.text, capability)
            assert ("mma.sync" in ptx) == (function in TENSOR_CORE_KERNELS), launch.kernel
            assert re.search(r"ld\.global(\.nc)?\.v4\.[ufb]32", ptx), launch.kernel
            assert spill_bytes == 0, launch.kernel


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow_on_gpu(
    "yolov8n-75", "yolov8n-80", "yolox-80", "yolox-90", "deimv2-75", "deimv2-90", "seg-75", "seg-80"
)
def test_dense_layers_use_tensor_cores_and_vector_loads_without_spills(shared, model, capability):
    """Turing lacks TF32, so its products of under 16 columns or depth use the portable kernel."""
    plan = build_detector_plan(shared, model, capability)
    assert not plan.host_calls
    for launch, layer_index in zip(list_launches(plan), plan.call_layer_indices, strict=True):
        if get_function_name(launch) in ("convolve_tiles", "multiply_tiles"):
            layer = plan.layers[layer_index]
            column_count, depth = layer.shape[-1], layer.flops // 2 // math.prod(layer.shape)
            is_narrow = len(layer.shape) == 1 or min(column_count, depth) < 16
            assert capability == 75 and "MatMul" in layer.operator and is_narrow, layer
    check_code(plan, capability)


@pytest.mark.parametrize("index", [1, 2])
@pytest.mark.parametrize("model", ["yolox", "deimv2"])
@pytest.mark.slow_on_gpu
def test_other_candidates_do_not_spill(shared, model, index):
    check_code(build_detector_plan(shared, model, 90, "half", index), 90)


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("channel_count", [64, 128])
@pytest.mark.slow_on_gpu
def test_attention_with_wide_heads_does_not_spill(capability, channel_count):
    net = GraphBuilder()
    net.add(ops.Attention(2, 2), *(net.add_random_input(1, 40, 2 * channel_count) for _ in range(3)))
    plan = compile_graph(net.to_static_graph(), capability)
    assert "attend_mma" in map(get_function_name, list_launches(plan))
    check_code(plan, capability)


def test_yolov8n_takes_under_80_launches(shared):
    functions = list(map(get_function_name, list_launches(build_detector_plan(shared, "yolov8n", 90))))
    assert len(functions) < 80 and "convolve_tiles" not in functions


@pytest.mark.parametrize(("capability", "precision"), [(75, "half"), (80, "fp32"), (90, "half")])
def test_one_convolution_for_each_architecture(capability, precision):
    net = GraphBuilder()
    net.add(ops.Swish(), net.add_conv(net.add_random_input(1, 24, 6, 7), 10, 3))
    plan = compile_graph(net.to_static_graph(), capability, precision)
    assert "convolve_mma" in map(get_function_name, list_launches(plan))
    check_code(plan, capability)
