"""Tiled detection, evaluation, the model zoo, and the manual's examples."""

import http.server
import json
import re
import shlex
import shutil
import threading
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import besra
from besra import zoo
from besra.cli import app, main
from besra.datasets import read_dataset
from besra.datasets.labels import COCO as COCO_NAMES
from besra.datasets.labels import COCO_IDS
from besra.detect.identification.model_info import identify_model
from besra.network.model_source import ModelSource
from tests import ROOT_DIRECTORY
from tests.support.detectors import REFERENCE_DETECTIONS
from tests.support.engine import run_python

DOCS = ROOT_DIRECTORY / "docs"


def test_tiles_find_small_objects_once_each(shared, coco_images):
    side, mosaic, expected = 500, Image.new("RGB", (3000, 3000)), []
    untiled, tiled = (
        REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, confidence=0.5, **x)
        for x in ({}, {"tile": 640, "tile_overlap": 0.3})
    )
    for index, path in enumerate(coco_images[:36]):
        detections, corner = (
            untiled(image := Image.open(path).resize((side, side))),
            np.array(divmod(index, 6)) * side,
        )
        mosaic.paste(image, tuple(corner))
        expected += [
            (box + np.tile(corner, 2), class_id)
            for box, class_id, score in zip(
                detections.xyxy, detections.class_id, detections.confidence, strict=True
            )
            if score > 0.7
        ]
    boxes, class_ids = map(np.array, zip(*expected, strict=True))

    def compute_recall(detections):
        return (
            ((besra.ops.box_iou(boxes, detections.xyxy) > 0.5) & (class_ids[:, None] == detections.class_id))
            .any(1)
            .mean()
        )

    detections = tiled(mosaic)
    assert compute_recall(detections) > 0.8 > 0.4 > compute_recall(untiled(mosaic))
    ious = np.triu(besra.ops.box_iou(detections.xyxy, detections.xyxy), 1) * (
        detections.class_id[:, None] == detections.class_id
    )
    assert ious.max() <= 0.5 and (np.diff(detections.confidence) <= 0).all()


def test_fragments_of_an_object_across_tiles_are_merged():
    def find_bright_box(outputs, size):
        ys, xs = np.nonzero(next(iter(outputs.values()))[0, 0] > 200)
        return (
            ([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]], [0.9], [0])
            if len(xs) > 200
            else ([], [], [])
        )

    graph, image = besra.Graph(), np.zeros((600, 600, 3), np.uint8)
    graph.add(besra.graph.operators.Relu(), graph.input("x", (1, 3, 100, 100)))
    image[110:130, 30:290] = 255
    detector = besra.Detector(graph, recipe=besra.Recipe(head=find_bright_box, mean=0, scale=1), tile=100)
    assert detector(image).xyxy.tolist() == [[30, 110, 290, 130]]


def test_eval_equals_pycocotools_for_coco_and_yolo_labels(shared, model, tmp_path):
    dataset, detector = read_dataset(shared / "images/coco128"), besra.Detector(model, confidence=0.001)
    images, annotations = [], []
    for image in dataset.images:
        width, height = Image.open(image.path).size
        images.append(
            {
                "id": (image_id := int(image.path.stem)),
                "file_name": image.path.name,
                "width": width,
                "height": height,
            }
        )
        for (x, y, right, bottom), class_id in zip(
            image.compute_xyxy((width, height)).tolist(), image.class_id, strict=True
        ):
            entry = {
                "image_id": image_id,
                "category_id": COCO_IDS[class_id],
                "bbox": [x, y, right - x, bottom - y],
            }
            annotations.append(
                entry | {"id": len(annotations) + 1, "area": 1e4, "iscrowd": int(len(annotations) % 40 == 7)}
            )
    categories = [{"id": n, "name": name} for n, name in zip(COCO_IDS, COCO_NAMES, strict=True)]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (path := tmp_path / "labels.json").write_text(json.dumps(labels))
    besra.save(detector, directory := shared / "images/coco128/images", tmp_path / "results.json")
    reference = COCOeval(coco := COCO(path), coco.loadRes(str(tmp_path / "results.json")), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()

    scores = besra.evaluate(model, path, images=directory)
    np.testing.assert_allclose([scores.map, scores.map50, scores.map75], reference.stats[:3], atol=0.001)
    people = [x for x in reference.evalImgs if x and x["category_id"] == 1 and x["aRng"] == [0, 1e10]]
    is_true_positive = (
        np.concatenate(
            [
                x["dtMatches"][0][(np.array(x["dtScores"]) > 0.25) & ~x["dtIgnore"][0].astype(bool)]
                for x in people
            ]
        )
        > 0
    )
    person = scores.classes[0]
    assert (person.precision, person.recall) == pytest.approx(
        (is_true_positive.mean(), is_true_positive.sum() / person.objects)
    )
    assert besra.evaluate(model, shared / "images/coco128").map == pytest.approx(scores.map, abs=0.02)
    with pytest.raises(besra.Error, match="no class of the model"):
        besra.evaluate(shared / REFERENCE_DETECTIONS["yunet"].files[0], path, images=directory)


def test_eval_of_a_detector_keeps_its_options_but_lowers_its_threshold(model, coco_images, tmp_path):
    for image_path in coco_images[:12]:
        shutil.copy(image_path, tmp_path)
        shutil.copy(image_path.parents[1] / "labels" / f"{image_path.stem}.txt", tmp_path)
    settings = {"iou": 0.3, "size": 320, "agnostic": True}
    detector = besra.Detector(
        copy := shutil.copyfile(model, tmp_path / "copy.onnx"), confidence=0.6, **settings
    )
    Path(copy).unlink()

    def get_metrics(evaluation):
        return evaluation.threshold, evaluation.map, [(x.precision, x.recall) for x in evaluation.classes]

    scores = besra.evaluate(detector, tmp_path)
    assert get_metrics(scores) == get_metrics(besra.evaluate(model, tmp_path, threshold=0.6, **settings))
    truncated = besra.evaluate(detector, tmp_path, threshold=0.7, confidence=0.6)
    assert truncated.threshold == 0.7 and truncated.map < scores.map
    assert (detector(coco_images[1]).confidence > 0.6).all()


@pytest.fixture
def server(shared, tmp_path, monkeypatch):
    """A local HTTP server that replaces the models' hosts, and serves the shared copies."""
    (directory := tmp_path / "served").mkdir()
    httpd = http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    )
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    paths_by_size = {path.stat().st_size: path for path in (shared / "models").rglob("*")}
    for name, entry in zoo.MODELS.items():
        shutil.copyfile(paths_by_size[entry.size], directory / entry.path.name)
        monkeypatch.setitem(
            zoo.MODELS, name, entry._replace(url=f"http://127.0.0.1:{httpd.server_port}/{entry.path.name}")
        )
    threading.Thread(target=httpd.serve_forever, daemon=True).start()
    yield directory
    httpd.shutdown()
    httpd.server_close()


def test_each_named_model_is_fetched_once_and_checked(server):
    for name, entry in zoo.MODELS.items():
        assert identify_model(ModelSource(name).graph, besra.Recipe()).recipe.labels
        assert entry.path.stat().st_size == entry.size
    (server / "yolox_nano.onnx").write_bytes(b"a proxy's page")
    assert besra.load("YOLOX_nano").outputs
    (entry := zoo.MODELS["yolox-nano"]).path.write_bytes(b"damaged")
    with pytest.raises(besra.Error, match="wrong SHA-256"):
        besra.Detector("yolox-nano")
    (server / "yolox_nano.onnx").unlink()
    with pytest.raises(besra.Error, match=re.escape(f"Fetch {entry.url} and save it as {entry.path}")):
        besra.Detector("yolox-nano")


@pytest.mark.parametrize("guide", ["videos", "results", "huge-images", "evaluating"])
def test_the_guides_examples_run(server, shared, coco_images, tmp_path, monkeypatch, guide):
    monkeypatch.chdir(tmp_path)
    for directory in ("photos", "dataset/images", "dataset/labels"):
        Path(directory).mkdir(parents=True)
    shutil.copy(shared / "images/photos/dog.jpg", "photos")
    shutil.copy(shared / "images/video/768x576.avi", "street.avi")
    shutil.copy(coco_images[0], "dataset/images")
    shutil.copy(coco_images[0].parents[1] / f"labels/{coco_images[0].stem}.txt", "dataset/labels")
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (DOCS / f"{guide}.md").read_text(), re.S)
    assert len(blocks) == 2
    for kind, code in blocks:
        if kind == "python":
            exec(code, {})
        else:
            with pytest.raises(SystemExit, match="0"):
                main(shlex.split(code)[1:])


def test_lazily_imported_names_are_listed_before_their_import():
    script = """
        import sys, besra
        assert {*besra.__all__, *besra._LAZY, "hog", "ops"} <= set(dir(besra))
        assert "besra.evaluation" not in sys.modules
    """
    run_python(script)
    assert set(besra._LAZY) <= set(besra.__all__)


def test_the_reference_has_every_public_name_and_no_other():
    text = (DOCS / "reference.md").read_text()
    listed = set(re.findall(r"`besra\.([\w.]+)", text))
    submodule_names = {
        f"{module}.{name}" for module in ("ops", "hog", "export") for name in getattr(besra, module).__all__
    }
    assert {*besra.__all__, *besra._LAZY, *submodule_names} <= listed and all(
        attrgetter(name)(besra) for name in listed
    )
    assert set(re.findall(r"`besra ([\w-]+)`", text)) == {name for name in app if name[0] != "-"}
