"""The engine's guarantees for real models, beyond the outputs that the format tests compare."""

import re

import cv2
import numpy as np
import onnx
import pytest

import besra
from besra.devices import Cpu
from besra.formats import read_model
from besra.graph.passes import optimize_graph
from besra.network.planning import build_plan
from tests.support.caffe_models import MODELS
from tests.support.onnx_cases import assert_matches, run_onnx_runtime
from tests.support.reference import assert_close

pytestmark = [pytest.mark.any_device, pytest.mark.slow_on_gpu]

ONNX_FILES = {
    "ultraface": "onnx-ultraface/version-RFB-320.onnx",
    "fastestdet": "onnx-fastestdet/FastestDet.onnx",
    "nanodet": "onnx-nanodet/nanodet_m_320.onnx",
    "yunet": "onnx-yunet/face_detection_yunet_2023mar.onnx",
    "yolox": "onnx-yolox/yolox_nano.onnx",
    "yolov8n": "onnx-ultralytics/yolov8n.onnx",
    "yolo11n": "onnx-ultralytics/yolo11n.untrained.onnx",
}
FILES = {name: [f"models/{file}"] for name, file in ONNX_FILES.items()} | {
    f"caffe-{name}": files for name, files in MODELS.items()
}
UNSCALED_INPUT_MODELS = ("yunet", "yolox", "caffe-res10", "caffe-libfacedetection")


@pytest.fixture
def paths(shared, name):
    return [shared / file for file in FILES[name]]


@pytest.fixture
def create_batch(shared, name):
    """A function that returns a batch of three different images at a height and width."""
    image = cv2.imread(str(shared / "images/photos/faces_1.jpg"))
    views, scale = [image, image[:, ::-1], image[50:, 50:]], 1 if name in UNSCALED_INPUT_MODELS else 1 / 255
    return lambda height, width: cv2.dnn.blobFromImages(views, scale, (width, height))


def compute_peak_live_bytes(graph):
    """Return the peak bytes of live tensors when the layers run in order, excluding the inputs."""
    layers = graph.get_required_layers()
    last_read = {pin: layer.id for layer in layers for pin in layer.inputs}
    lifetimes = [
        (layer.id, last_read.get(pin, layer.id), pin.tensor.size * pin.tensor.dtype.itemsize)
        for layer in layers
        for pin in layer.outputs
    ]
    return max(sum(size for first, last, size in lifetimes if first <= layer.id <= last) for layer in layers)


@pytest.mark.parametrize("name", FILES)
def test_a_plan_has_no_host_calls_and_a_small_arena(paths):
    graph = read_model(*paths)
    static_graph = graph.specialise({name: spec.shape for name, spec in graph.inputs.items()})
    plan = build_plan(static_graph, Cpu(threads=2))
    assert [plan.layers[call.layer_index] for call in plan.host_calls] == []
    assert plan.arena_bytes <= 1.25 * max(
        map(compute_peak_live_bytes, (static_graph, optimize_graph(static_graph)))
    )


@pytest.mark.parametrize("name", FILES)
def test_a_batch_matches_single_images(device, paths, create_batch, poisoned_memory):
    net = besra.load(*paths, device=device)
    (spec,) = net.inputs.values()
    batch = create_batch(*spec.shape[2:])
    single_results = [net.run(image[None]) for image in batch]
    for output, batched in net.run(batch).items():
        parts = [single[output] for single in single_results]
        if output == "detection_out":  # Each row holds its image index, and padding comes last.
            parts = [rows[rows[..., 2] > 0] + [index, *[0] * 6] for index, rows in enumerate(parts)]
            batched = batched[batched[..., 2] > 0]
        assert_close(batched, np.concatenate(parts))


@pytest.mark.parametrize("name", ["yunet", "yolox"])
def test_a_size_that_the_file_does_not_declare(device, paths, create_batch, poisoned_memory):
    model = onnx.load(paths[0])
    del model.graph.value_info[:]
    for value in (model.graph.input[0], *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    inputs = {model.graph.input[0].name: create_batch(416, 544)[:1]}
    assert_matches(
        besra.load(*paths, device=device).run(inputs), run_onnx_runtime(model, inputs), tolerance=1e-4
    )


@pytest.mark.parametrize("name", ["ultraface", "fastestdet", "nanodet", "yolov8n", "yolo11n"])
def test_a_hard_coded_size_is_named_in_the_error(device, paths, create_batch):
    net = besra.load(*paths, device=device)
    (spec,) = net.inputs.values()
    with pytest.raises(besra.Error, match=re.escape(f"the model declares {list(spec.shape)}")):
        net.run(create_batch(416, 544))


@pytest.mark.parametrize("name", ["nanodet"])
def test_every_instruction_set_runs_a_real_model(device, paths, create_batch, target):
    net = besra.load(*paths, threads=3, device=device)
    inputs = dict.fromkeys(net.inputs, create_batch(320, 320)[:1])
    assert_matches(net.run(inputs), run_onnx_runtime(paths[0], inputs), tolerance=1e-4)
