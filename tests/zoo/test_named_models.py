"""The download and the default confidence of a named model, from a mock host on loopback."""

import hashlib
import http.server
import os
import pickle
import threading
from functools import partial

import numpy as np
import pytest
from PIL import Image

import besra
from besra import zoo
from besra.detect.detector import get_constructor_arguments
from besra.support import disk_cache
from tests.support.hub_models import LABELS, build_repository, write_directory
from tests.support.onnx_cases import run_onnx_runtime
from tests.support.small_detectors import build_yolox

CONTENT = build_yolox()["model.onnx"]
FRAME = np.random.default_rng(0).integers(0, 3, (64, 64, 3), np.uint8)
CONFIDENCE = 0.4


@pytest.fixture
def statuses(monkeypatch):
    """Serve the model "tiny". The first requests fail with the HTTP statuses that a test appends."""
    statuses = []

    class ModelHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0) if statuses else 200)
            self.end_headers()
            self.wfile.write(CONTENT)

    with http.server.HTTPServer(("127.0.0.1", 0), ModelHandler) as server:
        url, sha256 = f"http://127.0.0.1:{server.server_port}/tiny.onnx", hashlib.sha256(CONTENT).hexdigest()
        entry = zoo.MODELS["yolox-nano"]._replace(confidence=CONFIDENCE, sha256=sha256, url=url)
        monkeypatch.setitem(zoo.MODELS, "tiny", entry)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
        threading.Thread(target=partial(server.serve_forever, poll_interval=0.01), daemon=True).start()
        yield statuses
        server.shutdown()


def test_a_download_retries_and_reports_the_last_status(statuses, tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    statuses += [503, 502, 429]
    with pytest.raises(besra.Error, match=r"tiny: cannot download the model \(HTTP 429 Too Many Requests\)"):
        zoo.read_model_file("tiny")
    statuses += [503, 502]
    assert zoo.read_model_file("tiny").content == CONTENT


@pytest.mark.linux
def test_other_users_can_read_a_download_but_no_compiled_code(statuses, tmp_path, monkeypatch, request):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path / "cache"))
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    disk_cache.write_entry("plan", b"code")
    path = zoo.read_model_file("tiny").path
    paths = path, *path.parents[:2], tmp_path / "cache/plan.besra"
    assert [x.stat().st_mode & 0o777 for x in paths] == [0o644, 0o755, 0o755, 0o600]


def test_the_default_confidence_applies_only_to_the_name(statuses):
    detector = besra.Detector("tiny", threads=1)
    detectors = (
        detector,
        pickle.loads(pickle.dumps(detector)),
        besra.Detector("tiny", confidence=0, threads=1),
    )
    detectors += (besra.Detector(zoo.MODELS["tiny"].path, threads=1),)
    assert [get_constructor_arguments(x)[1]["confidence"] for x in detectors] == [0.4, 0.4, 0, 0.25]
    scores = detectors[2](FRAME).confidence
    assert 0 < len(detector(FRAME)) == (scores > CONFIDENCE).sum() < (scores > 0.25).sum()
    exported = run_onnx_runtime(besra.export.to_onnx("tiny", detector=True), {"image": FRAME})
    assert len(exported["confidence"]) == len(detector(FRAME))


def test_evaluation_scores_boxes_below_the_default_confidence(statuses, tmp_path):
    detections = besra.Detector("tiny", confidence=0.25, threads=1)(FRAME)
    detections = detections[(detections.confidence < CONFIDENCE) & (detections.xyxy % 64 > 0).all(1)][:1]
    box = besra.ops.box_convert(detections.xyxy / 64, "xyxy", "cxcywh")[0]
    Image.fromarray(FRAME[..., ::-1]).save(tmp_path / "frame.png")
    (tmp_path / "frame.txt").write_text(" ".join(map(str, [detections.class_id[0], *box])))
    evaluation = besra.evaluate("tiny", tmp_path, threads=1)
    assert evaluation.threshold == CONFIDENCE and evaluation.map > 0


def test_only_a_model_directory_takes_precedence_over_a_name(statuses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    assert zoo.read_model_file("tiny").content == CONTENT
    write_directory(tmp_path / "tiny", build_repository())
    assert besra.Detector("tiny", threads=1).recipe.labels == LABELS


def test_the_listing_gives_accuracy_confidence_and_size(run_command):
    row = next(line for line in run_command("models")[1].splitlines() if line.startswith("yolox-nano "))
    assert "25.8 mAP on COCO val2017 0.30 Apache-2.0 3.7 MB" in " ".join(row.split())
