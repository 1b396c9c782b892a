"""GPU-specific behavior. `pytest --device opencl` runs the other tests on one."""

import gc
import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

import besra
from besra import cv, devices, hog, ops
from besra.compiler.gpu import nms as gpu_nms
from besra.compiler.pipeline import compile_plan
from besra.devices.gpu.driver import Launch
from besra.graph import operators
from besra.jit.codegen_c import generate_c_source, walk_nodes
from besra.jit.ir import Op
from besra.ops import suppression
from besra.runtime.context import ExecutionContext
from besra.runtime.plan import CONSTANTS
from tests.fuzz.random_graphs import RandomGraph
from tests.support.device import get_test_device
from tests.support.engine import GraphBuilder, run_python

pytestmark = [
    pytest.mark.any_device,
    pytest.mark.skipif(get_test_device() == "cpu", reason="needs --device opencl or --device cuda"),
]

DETECTORS = [
    ["onnx-yolox/yolox_nano.onnx"],
    ["onnx-ultralytics/yolov8n.onnx"],
    ["caffe-res10-face/res10_300x300_ssd_iter_140000.caffemodel", "caffe-res10-face/deploy.prototxt"],
]


@pytest.mark.parametrize("files", DETECTORS, ids=lambda files: files[0])
@pytest.mark.slow_on_gpu("yolov8n", "res10")
def test_detections_match_the_cpu_in_order(shared, device, files):
    model, config = [*(shared / "models" / file for file in files), None][:2]
    frame = np.asarray(Image.open(shared / "images/photos/dog.jpg"))[:, 3:]
    expected, actual = (
        besra.Detector(model, config, confidence=0.1, device=x)(frame) for x in ("cpu", device)
    )
    assert len(expected) and actual.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)


@pytest.mark.parametrize("files", DETECTORS, ids=lambda files: files[0])
@pytest.mark.slow_on_gpu
def test_half_precision_finds_the_same_objects_in_less_memory(shared, device, files):
    """Detections near the threshold can appear or disappear, as with PyTorch's float16."""
    model, config = [*(shared / "models" / file for file in files), None][:2]
    full, half = (
        besra.Detector(model, config=config, confidence=0.5, device=device, precision=x)
        for x in ("fp32", "half")
    )
    image = shared / "images/photos" / ("faces_2.jpg" if config else "dog.jpg")
    expected, actual = full(image), half(image)
    assert len(expected) and actual.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=2)  # PyTorch's float16 moves an edge by 1.1
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=0.01)
    assert half.workspace_bytes < full.workspace_bytes


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_on_gpu("4", "5", "2", "3")
def test_random_graphs_in_half_precision(device, seed):
    net = RandomGraph(seed)
    expected, actual = (besra.load(net, device=device, precision=x).run(net.data) for x in ("fp32", "half"))
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=0.01 * abs(array).max(), strict=True)


def test_hog_pyramid_windows_match_the_cpu(device):
    random = np.random.default_rng(0)
    frame = random.integers(0, 256, (260, 190, 3), np.uint8)[:, ::2]
    detect = partial(hog.detect, frame, hog.people(), -4, scale=1.1, padding=(8, 8))
    expected, actual = detect(device="cpu"), detect(device=device)
    assert len(expected) > 20
    np.testing.assert_array_equal(actual.xyxy, expected.xyxy)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)


@pytest.mark.parametrize("class_count", [1, 5, 80, 1000])
@pytest.mark.parametrize("max_detections", [None, 70])
def test_both_nms_schedules_match_the_cpu(device, monkeypatch, class_count, max_detections):
    monkeypatch.setattr(gpu_nms, "_MAX_BITMASK_ONLY_CAPACITY", 0)
    suppression.binding_pools.clear()
    random = np.random.default_rng(class_count)
    corners = random.uniform(0, 300, (9000, 2)).astype(np.float32)
    arrays = (
        np.hstack([corners, corners + 40]),
        random.random(9000, np.float32),
        random.integers(0, class_count, 9000),
    )
    expected, actual = (
        ops.batched_nms(*arrays, 0.4, max_detections=max_detections, device=x) for x in ("cpu", device)
    )
    assert actual.tolist() == expected.tolist()


@pytest.mark.slow_on_opencl
def test_a_list_of_frames_matches_single_calls(shared, device):
    detector = besra.Detector(shared / "models" / DETECTORS[0][0], device=device)
    image = np.asarray(Image.open(shared / "images/photos/dog.jpg"))
    frames = [image, image[100:, :400], image[:, ::-1]]
    assert [x.xyxy.tolist() for x in detector(frames)] == [detector(x).xyxy.tolist() for x in frames]
    assert detector([]) == []


def test_an_oversized_buffer_raises_an_error_with_a_remedy(device, monkeypatch):
    opened, net = devices.open_device(device), GraphBuilder()
    monkeypatch.setattr(opened, "limits", opened.limits._replace(buffer_bytes=2**20))
    net.add_conv(net.add_random_input(1, 3, 200, 200), 16)
    with pytest.raises(besra.Error, match="allows 1; use a smaller input"):
        net.run()


def test_channel_scales_can_differ_between_images(device):
    net = GraphBuilder()
    net.add(
        operators.Mul(),
        net.add_resize(net.add_depthwise(net.add_blocked_input(3, 5, 6, 7)), 9, 4),
        net.add_random_input(3, 5, 1, 1),
    )
    net.check_outputs(threads=[1])


def test_a_host_call_runs_between_kernels(device):
    net = GraphBuilder()
    net.add_conv(net.add(operators.MaxPool((40, 1)), net.add_conv(net.add_random_input(1, 3, 44, 5), 4)), 6)
    assert net.build_plan().host_calls
    net.check_outputs(threads=[1])


def test_opencv_lists_the_device_as_a_target(device):
    kind = device.partition(":")[0].upper()
    backend = cv.dnn.DNN_BACKEND_CUDA if kind == "CUDA" else cv.dnn.DNN_BACKEND_OPENCV
    assert getattr(cv.dnn, f"DNN_TARGET_{kind}") in cv.dnn.getAvailableTargets(backend)


def test_independent_branches_do_not_wait_for_each_other(device):
    net = GraphBuilder()
    x = net.add_blocked_input(1, 16, 6, 6)
    left, right = (net.add_depthwise(net.add_depthwise(x, kernel)) for kernel in (3, 5))
    net.add_conv(net.add(operators.Concat(1), left, right), 4)
    stages = json.loads(
        compile_plan(net.to_static_graph(), devices.open_device(device)).program.commands.tobytes()
    )
    # The copy of the input, `x`, each branch's two layers, the convolution, and the copy of the output.
    assert [sorted(Launch(*launch).dependencies) for (launch,) in stages] == [
        [],
        [0],
        [1],
        [2],
        [1],
        [4],
        [3, 5],
        [6],
    ]
    net.check_outputs(threads=[1])


def test_concurrent_calls_share_one_copy_of_the_weights(device):
    net, opened = GraphBuilder(), devices.open_device(device)
    net.add_conv(net.add_random_input(1, 3, 8, 8), 4)
    plan = compile_plan(net.to_static_graph(), opened)
    first, second = (ExecutionContext(plan, opened).launcher for _ in range(2))
    assert first._buffers[CONSTANTS] is second._buffers[CONSTANTS]
    key = id(plan.constants)
    del plan, first, second
    gc.collect()
    assert key not in opened.constants


@pytest.mark.linux
def test_a_forked_child_gets_an_error_instead_of_hanging(device, request):
    if request.config.getoption("emulate"):
        pytest.skip("needs a real driver")
    script = """
        import os, signal, sys, numpy, besra
        boxes = numpy.float32([[0, 0, 1, 1]])
        detector, image = besra.Detector(device=sys.argv[1]), numpy.zeros((128, 64, 3), numpy.uint8)
        calls = [
            lambda: detector(image),
            lambda: besra.ops.nms(boxes, boxes[:, 2], 0.5, device=sys.argv[1]),
            lambda: besra.ops.box_iou(boxes, boxes, device=sys.argv[1]),
        ]
        for call in calls[:2]:
            call()
        if os.fork() == 0:
            signal.alarm(20)
            for call in calls:
                try:
                    call()
                except besra.Error as error:
                    print(error)
            sys.exit()
        assert os.wait()[1] == 0
        calls[1]()
    """
    assert run_python(script, device).count("'spawn' method") == 3


@pytest.mark.runs_last
@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.slow_on_gpu("75")
def test_nvrtc_compiles_the_kernels_that_ran(device, gpu_specializations, capability):
    """Skip a specialization that has no operation or type that is new for its kernel."""
    nvrtc = pytest.importorskip("besra.devices.gpu.nvrtc")
    net = GraphBuilder()
    net.add_conv(net.add_random_input(1, 3, 8, 8), 4)
    net.run()
    covered = set()
    for specialization in gpu_specializations:
        body = specialization.trace()
        shapes = {x.attribute for x in walk_nodes(body) if x.op is Op.MMA}
        features = {
            (specialization.function, *shapes, x.op, x.type and x.type.element) for x in walk_nodes(body)
        }
        if not features <= covered and all(shape.min_capability <= capability for shape in shapes):
            covered |= features
            assert nvrtc.compile_cuda(generate_c_source("k", body, "cuda").text, capability).startswith(
                b"\x7fELF"
            )
    assert covered
