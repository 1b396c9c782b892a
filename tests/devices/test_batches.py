"""Batches on a GPU: each image gets the result that it gets alone, which is the CPU's."""

from functools import partial

import numpy as np
import pytest
from PIL import Image

import besra
from besra.compiler.pipeline import compile_plan
from besra.devices import open_device
from besra.graph import operators as ops
from besra.runtime import executor
from besra.runtime.context import ExecutionContext
from besra.runtime.executor import Executor
from tests.support.device import get_test_device
from tests.support.engine import GraphBuilder
from tests.support.small_detectors import write_files
from tests.support.small_queries import build_sigmoid_detr
from tests.support.small_tasks import build_task_model

pytestmark = [
    pytest.mark.any_device,
    pytest.mark.skipif(get_test_device() == "cpu", reason="needs --device opencl or --device cuda"),
    pytest.mark.filterwarnings("ignore::besra.TruncationWarning"),
]
needs_cuda = pytest.mark.skipif(not get_test_device().startswith("cuda"), reason="needs --device cuda")

RANDOM = np.random.default_rng(0)
FRAMES = [RANDOM.integers(0, 256, (*size, 3), np.uint8) for size in [(40, 60), (90, 70), (40, 60), (5, 2)]]
MODELS = {
    "yolox": ("onnx-yolox/yolox_nano.onnx", (128, 96)),
    "yolov8n": ("onnx-ultralytics/yolov8n.onnx", (128, 96)),
    "deimv2": ("trained/deimv2-atto/*.onnx", None),
    "detr": (None, None),
    "masks": ("trained/yolo11n-seg/yolo11n-seg.onnx", (128, 96)),
}


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that is submitted."""
    sizes, submit = [], ExecutionContext.submit
    monkeypatch.setattr(
        ExecutionContext,
        "submit",
        lambda self, batch, *x: sizes.append(len(batch)) or submit(self, batch, *x),
    )
    return sizes


@pytest.fixture
def open_segmenter(device, tmp_path_factory):
    (path,), _ = write_files(tmp_path_factory.mktemp("model"), build_task_model("segment"))
    return partial(besra.Detector, path, device=device, max_detections=9)


def assert_equal_results(actual, expected):
    assert [x.records() for x in actual] == [x.records() for x in expected] and all(map(len, expected))
    for actual_item, expected_item in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_item.mask, expected_item.mask)


@pytest.mark.parametrize("precision", ["fp32", "half"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_on_gpu("deimv2")
@pytest.mark.slow_on_opencl("yolo", "masks", "half")
def test_detectors_match_the_cpu_at_batch_1_and_3(shared, tmp_path, device, batch_sizes, name, precision):
    """The sizes are small enough for the emulator. DEIMv2's is fixed, so "detr" is a generated one."""
    pattern, size = MODELS[name]
    (path,) = (shared / "models").glob(pattern) if pattern else write_files(tmp_path, build_sigmoid_detr())[0]
    images = [shared / "images/photos" / x for x in ("dog.jpg", "eagle.jpg", "giraffe.jpg")]
    create_detector = partial(besra.Detector, path, size=size, confidence=0.45)
    expected, detector = create_detector()(images), create_detector(device=device, precision=precision)
    actual, first = detector(images), detector(images[0])
    assert batch_sizes[-2:] == [3, 1] and first.records() == actual[0].records()
    box_tolerance, score_tolerance, mask_tolerance = (
        (2, 0.01, 0.01) if precision == "half" else (0.01, 1e-4, 1e-4)
    )
    assert sum(map(len, expected)) >= 3
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert actual_item.class_id.tolist() == expected_item.class_id.tolist()
        np.testing.assert_allclose(actual_item.xyxy, expected_item.xyxy, atol=box_tolerance)
        np.testing.assert_allclose(actual_item.confidence, expected_item.confidence, atol=score_tolerance)
        if name == "masks":
            assert (actual_item.mask != expected_item.mask).sum() <= mask_tolerance * expected_item.mask.sum()


def test_a_list_fills_batches_with_frames_of_any_size(open_segmenter, batch_sizes, monkeypatch):
    monkeypatch.setattr(executor, "MAX_BATCH_SIZE", 3)
    detector = open_segmenter()
    expected = list(map(detector, FRAMES))
    assert_equal_results(detector(FRAMES * 2), expected * 2)
    assert_equal_results(detector(FRAMES[::-1]), expected[::-1])
    assert batch_sizes[len(FRAMES) :] == [3, 3, 2, 3, 1] and detector([]) == []


def test_a_batch_fits_its_memory_budget(open_segmenter, batch_sizes, monkeypatch, device):
    detector = open_segmenter()
    monkeypatch.setattr(
        type(open_device(device)), "max_batch_bytes", 40 * 2**20
    )  # a page of masks has 16 MiB
    assert len(detector(FRAMES[:3])) == 3 and batch_sizes == [2, 1]


def test_a_stream_fills_batches_and_reports_each_error_in_order(open_segmenter, batch_sizes, tmp_path):
    for index, frame in enumerate(FRAMES[:3]):
        Image.fromarray(frame[..., ::-1]).save(tmp_path / f"{2 * index}.png")
    detector, outcomes = open_segmenter(), []
    expected = list(detector.stream(tmp_path))
    assert batch_sizes == [3]
    assert_equal_results(expected, detector(FRAMES[:3]))
    (tmp_path / "1.png").write_bytes((tmp_path / "0.png").read_bytes()[:99])
    for result in detector.stream(tmp_path, on_error=outcomes.append):
        outcomes.append(result)
    assert "1.png" in str(outcomes.pop(1))
    assert_equal_results(outcomes, expected)


def test_tiles_fill_batches(open_segmenter, batch_sizes):
    assert len(open_segmenter(tile=48)(FRAMES[1])) and batch_sizes == [1, 6]


def test_error_flags_and_host_calls_are_per_image(device):
    net = GraphBuilder()
    pooled = net.add(ops.MaxPool((40, 1)), net.add_random_input(1, 1, 44, 2))  # runs in NumPy
    net.output("y", net.add(ops.Gather(2), pooled, net.add_array_input(np.array([0]))))
    plan = compile_plan(net.to_static_graph(), opened := open_device(device))
    calls = [{"x0": net.sample_normal(1, 1, 44, 2), "x1": np.array([i])} for i in range(3)]
    run = Executor(plan, opened).run_pipelined
    assert plan.host_calls and plan.error_flags
    with pytest.raises(besra.Error, match="77"):
        list(run([calls[0], calls[1] | {"x1": np.array([77])}]))
    for index, outputs in enumerate(run(calls)):
        np.testing.assert_array_equal(outputs["y"][0, 0, 0], calls[index]["x0"][0, 0, index:][:40].max(0))


def test_a_frame_needs_one_download(open_segmenter, monkeypatch, device):
    detector, frame, downloads = open_segmenter(), FRAMES[0].repeat(9, 0).repeat(9, 1), []
    expected = detector(frame)
    assert sum(x.nbytes for x in expected.cropped_masks.bitmaps) > 2**14  # so the download has grown
    queue_type = type(open_device(device).create_queue())
    download = queue_type.download
    monkeypatch.setattr(queue_type, "download", lambda *x: downloads.append(download(*x)))
    assert_equal_results([detector(frame)], [expected])
    assert len(downloads) == 1


@needs_cuda
@pytest.mark.parametrize("tile", [None, 64])
def test_frames_may_be_on_the_gpu(open_segmenter, tile):
    upload, detector = pytest.importorskip("cupy").asarray, open_segmenter(tile=tile)
    views = [
        lambda x: x,
        lambda x: x[::2, 3:, ::-1],
        lambda x: x[..., 0],
        lambda x: x.transpose(1, 0, 2)[:, :2],
    ]
    assert_equal_results(
        detector([f(upload(FRAMES[1])) for f in views]), detector([f(FRAMES[1]) for f in views])
    )
    assert_equal_results(detector(upload(np.stack(FRAMES[::2]))), detector(FRAMES[::2]))
    with pytest.raises(besra.Error, match="pass device='cuda:0'"):
        open_segmenter(device="cpu")(upload(FRAMES[0]))


@needs_cuda
@pytest.mark.slow_on_gpu
def test_hog_takes_a_frame_on_the_gpu(shared, device):
    frame = np.asarray(Image.open(shared / "images/photos/street_pedestrians.png"))[140:340, 270:370, :3]
    detector = besra.Detector(device=device)
    assert_equal_results([detector(pytest.importorskip("cupy").asarray(frame))], [detector(frame)])
