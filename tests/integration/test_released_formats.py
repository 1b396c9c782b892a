"""Files that commit 432bef8 wrote or read open unchanged. Never regenerate them with a later version.

The models have random weights. `detections.json` has that commit's results for `images/a.png`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import besra
from besra import hog

RELEASED_FILES = Path(__file__).with_name("released") / "432bef8"
EXPECTED_DETECTIONS = json.loads((RELEASED_FILES / "detections.json").read_text())


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED_FILES, tmp_path / "files"))


def read_output(path):
    files = sorted(path.glob("*.txt")) if path.is_dir() else [path]
    return [file.read_text() for file in files]


@pytest.mark.parametrize("name", EXPECTED_DETECTIONS)
def test_models_and_recipes_give_the_released_detections(name):
    model, recipe = ("yolox.onnx", name) if name.endswith(".toml") else (name, None)
    actual = besra.Detector(model, recipe=recipe)("images/a.png").records()[:3]
    expected = EXPECTED_DETECTIONS[name]
    assert [(x["class_id"], x["label"]) for x in actual] == [(x["class_id"], x["label"]) for x in expected]
    for key, last_digit in {"xyxy": 0.01, "confidence": 1e-5}.items():
        np.testing.assert_allclose(
            [x[key] for x in actual], [x[key] for x in expected], atol=1.5 * last_digit
        )


def test_an_exported_ssd_is_read_through_its_detection_output_metadata():
    assert besra.Detector("ssd.onnx").recipe.head == "ssd"


def test_a_hog_model_is_saved_as_it_was_loaded():
    hog.Model.load("hog.json").save("copy.json")
    assert json.loads(Path("copy.json").read_text()) == json.loads(Path("hog.json").read_text())


@pytest.mark.filterwarnings("ignore::besra.TruncationWarning")
@pytest.mark.parametrize(
    ("name", "format"),
    [("results.jsonl", "jsonl"), ("results.csv", "csv"), ("results.json", "coco"), ("yolo_results", "yolo")],
)
def test_results_resume_without_loss(name, format):
    """The released job stopped after a.png and b.png. A CSV file's last result is always computed again."""
    released = read_output(output := Path(name))
    Path("images/a.png").write_bytes(Path("images/c.png").read_bytes())  # so that a repeated result differs
    detector = besra.Detector("ssd.onnx", max_detections=3)
    besra.save(
        detector, [f"images/{x}.png" for x in "abc"], output, format, resume=True, annotated="annotated"
    )
    resumed = "".join(read_output(output))
    retained = "".join(released).split("images/b.png")[0] if format == "csv" else "".join(released)
    assert resumed.startswith(retained.rstrip("]\n")) and len(resumed) > 1.3 * len("".join(released))
    assert Path("annotated/c.png").exists()


def test_parquet_results_count_as_finished():
    pytest.importorskip("pyarrow")
    from besra.ray import _read_progress

    assert _read_progress([Path("parquet_results/000000.parquet")]) == ({"images/a.png"}, set())
