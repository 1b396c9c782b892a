"""Detection on Ray. Every process that these tests start has a mock network."""

import os
import shutil
import subprocess
import sys

import pyarrow.parquet
import pycocotools.mask
import pytest
from PIL import Image

import besra
from besra.ray import _plan_workers
from besra.support.locking import lock_output
from tests import ROOT_DIRECTORY
from tests.support.engine import run_python

pytestmark = pytest.mark.linux


@pytest.fixture(autouse=True)
def network_log(tmp_path_factory, monkeypatch):
    """Block all but loopback traffic in Python subprocesses, and fail the test if there was an attempt."""
    directory = tmp_path_factory.mktemp("network")
    shutil.copyfile(ROOT_DIRECTORY / "tests/support/mock_network.py", directory / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "*")  # A proxy on the loopback interface would hide a request.
    (log := directory / "network.log").touch()
    yield log
    assert [line for line in log.read_text().splitlines() if line.startswith("blocked")] == []


def test_the_mock_network_blocks_and_logs_other_hosts(network_log):
    script = """
        import sys, pytest
        sys.audit("socket.connect", None, ("127.0.0.1", 80))  # Only the events: no socket exists.
        pytest.raises(OSError, sys.audit, "socket.connect", None, ("192.0.2.1", 80))
        pytest.raises(OSError, sys.audit, "socket.getaddrinfo", "host.invalid", 80, 0, 0, 0)
    """
    run_python(script)
    assert network_log.read_text().count("blocked") == 2
    network_log.write_text("")


def compute_local_rows(model, source):
    results = besra.Detector(model, threads=1).stream(source, stride=50)
    return {
        (x.source, x.frame): [(box["label"], pytest.approx(box["xyxy"], abs=0.01)) for box in x.records()]
        for x in results
    }


def read_parquet_rows(output_directory):
    rows = pyarrow.parquet.read_table(output_directory).to_pylist()
    boxes_by_frame = {
        (x["source"], x["frame"]): [(box["label"], box["xyxy"]) for box in x["detections"]] for x in rows
    }
    assert len(boxes_by_frame) == len(rows)
    return boxes_by_frame


def test_ray_matches_local_results_and_resumes(shared, model, coco_images, tmp_path, network_log):
    (invalid_image := tmp_path / "bad.jpg").write_bytes(b"not an image")
    sources = [*coco_images[:5], shared / "images/video/768x576.avi", invalid_image]
    command = [
        sys.executable,
        "-m",
        "besra",
        "detect",
        *sources,
        "--model",
        model,
        "--stride",
        "50",
        "--output",
        tmp_path / "out",
    ]
    process = subprocess.run([*command, "--ray"], capture_output=True, text=True)
    assert process.returncode == 1 and "bad.jpg: the data is not an image" in process.stderr
    assert "has results already" in subprocess.run([*command, "--ray"], capture_output=True, text=True).stderr
    with pytest.raises(besra.Error, match=r"other settings \(stride\)"):
        besra.ray.save(besra.Detector(model), sources, tmp_path / "out", resume=True)
    shutil.copyfile(coco_images[6], invalid_image)
    subprocess.run([*command, "--resume", "--ray"], check=True)
    assert read_parquet_rows(tmp_path / "out") == compute_local_rows(model, sources)
    assert "default_worker.py" in network_log.read_text() and "dashboard.py" not in network_log.read_text()


@pytest.mark.slow
def test_ray_recovers_from_a_killed_worker(model, coco_images, tmp_path):
    script = """
        import os, sys, ray, besra
        model, output_directory, *paths = sys.argv[1:]

        class CrashOnce(besra.ray.Detect):
            def __call__(self, batch):
                if paths[7] in batch["path"] and not os.path.exists(marker := f"{output_directory}/killed"):
                    open(marker, "w").close()
                    os.kill(os.getpid(), 9)
                return super().__call__(batch)

        with besra.ray.connect(num_cpus=3):
            files = ray.data.read_binary_files(paths, include_paths=True, override_num_blocks=4)
            detector = besra.Detector(model, threads=1)
            results = files.map_batches(CrashOnce, fn_constructor_args=[detector], batch_size=None)
            results.write_parquet(f"{output_directory}/out")
    """
    run_python(script, model, tmp_path, *coco_images[:12])
    assert (tmp_path / "killed").exists() and read_parquet_rows(tmp_path / "out") == compute_local_rows(
        model, coco_images[:12]
    )


@pytest.mark.slow
def test_ray_writes_all_of_a_video_to_one_file(shared, model, tmp_path):
    """A resumed job treats a source with any saved row as complete."""
    script = """
        import sys, ray.data, besra
        model, video, output_directory = sys.argv[1:]
        ray.data.DataContext.get_current().target_max_block_size = 1000
        besra.ray.save(besra.Detector(model, threads=1), video, output_directory, stride=5)
    """
    run_python(script, model, shared / "images/video/768x576.avi", tmp_path)
    assert len(read_parquet_rows(tmp_path)) == 20 and len(list(tmp_path.glob("*.parquet"))) == 1


@pytest.mark.slow
def test_ray_saves_masks_beside_an_image_without_detections(shared, tmp_path):
    script = """
        import sys, besra
        model, output_directory, *paths = sys.argv[1:]
        besra.ray.save(besra.Detector(model, threads=1), paths, output_directory)
    """
    model = shared / "models/trained/yolo11n-seg/yolo11n-seg.onnx"
    Image.new("RGB", (64, 48)).save(blank_image := tmp_path / "blank.png")
    run_python(script, model, tmp_path / "out", blank_image, image := shared / "images/photos/dog.jpg")
    empty, records = pyarrow.parquet.read_table(tmp_path / "out").sort_by("width")["detections"].to_pylist()
    masks = pycocotools.mask.decode([x["mask"] for x in records]).transpose(2, 0, 1)
    assert empty == [] and (masks == besra.Detector(model, threads=1)(image).mask).all()


@pytest.mark.slow
def test_ray_requests_no_metadata_on_a_tpu_machine():
    script = """
        import ray, besra
        from ray._private.accelerators import TPUAcceleratorManager

        TPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 4)
        with besra.ray.connect("local"):
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert not ray.is_initialized()
    """
    run_python(script)


@pytest.mark.slow
@pytest.mark.parametrize("gpu_count", [0, 1])
def test_ray_runs_a_gpu_detector_with_or_without_a_gpu_resource(model, coco_images, tmp_path, gpu_count):
    script = """
        import sys, besra
        gpu_count, model, output_directory, *paths = sys.argv[1:]
        with besra.ray.connect(num_cpus=1, num_gpus=int(gpu_count)):
            besra.ray.save(besra.Detector(model, device="opencl"), paths, output_directory)
    """
    run_python(script, gpu_count, model, tmp_path, *coco_images[:2])
    assert read_parquet_rows(tmp_path) == compute_local_rows(model, coco_images[:2])


@pytest.mark.slow
def test_a_worker_that_cannot_start_is_an_error(coco_images, tmp_path):
    script = """
        import sys, pytest, besra
        besra.Detector.__reduce__ = lambda _: (besra.Detector, ("missing.onnx",))
        with pytest.raises(besra.Error, match="a Ray worker failed.*missing.onnx"):
            besra.ray.save(besra.Detector(threads=1), *sys.argv[1:])
    """
    run_python(script, coco_images[0], tmp_path)


@pytest.fixture
def in_process_worker(monkeypatch):
    """Run the worker class in this process instead of on a cluster."""

    def run_worker(detector, rows, address, stride):
        yield from (besra.ray.Detect(detector, stride)({"path": [row["path"]]}) for row in rows)

    monkeypatch.setattr(besra.ray, "_run_workers", run_worker)


def test_a_damaged_file_is_partially_saved_and_retried(shared, tmp_path, in_process_worker):
    video = shutil.copyfile(shared / "regressions/damaged_frame.mp4", tmp_path / "video.mp4")
    for attempt in (1, 2):
        errors = []
        besra.ray.save(besra.Detector(), video, tmp_path / "out", resume=attempt > 1, on_error=errors.append)
        assert len(read_parquet_rows(tmp_path / "out")) == 29 and len(errors) == 1


def test_boxes_that_max_detections_drops_are_reported(shared, model, tmp_path, in_process_worker):
    with pytest.warns(besra.TruncationWarning) as caught:
        besra.ray.save(besra.Detector(model, max_detections=1), shared / "images/photos/dog.jpg", tmp_path)
    assert len(caught) == 2  # The worker's is not forwarded from a cluster.
    assert pyarrow.parquet.read_table(tmp_path)["is_truncated"].to_pylist() == [True]


def test_a_locked_or_damaged_output_is_rejected(coco_images, tmp_path, in_process_worker):
    with lock_output(tmp_path, is_directory=True), pytest.raises(besra.Error, match="another job is writing"):
        besra.ray.save(besra.Detector(), coco_images[0], tmp_path)
    (tmp_path / "000000.parquet").write_text("other data")
    with pytest.raises(besra.Error, match="damaged or not besra's"):
        besra.ray.save(besra.Detector(), coco_images[0], tmp_path, resume=True)


@pytest.mark.parametrize(
    ("nodes", "device", "thread_count", "expected"),
    [
        ([{"CPU": 8, "GPU": 1}], "cpu", 1, (8, 1, 0)),
        ([{"CPU": 6}, {"CPU": 6}], "cpu", 4, (2, 4, 0)),
        ([{"CPU": 4}, {"CPU": 4}], "cpu", 8, (2, 4, 0)),
        ([{}], "cpu", 2, (1, 1, 0)),
        ([{"CPU": 8}], "opencl", 1, (3, 1, 0)),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 8}], "cuda", 1, (2, 1, 1)),
        ([{"CPU": 8, "GPU": 2}], "cuda:1", 1, (3, 1, 0)),
    ],
)
def test_workers_request_only_resources_that_a_node_has(nodes, device, thread_count, expected):
    worker_count, options = _plan_workers(nodes, device, thread_count)
    assert (worker_count, options["num_cpus"], options.get("num_gpus", 0)) == expected
