import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from besra import Detector, cv, hog
from besra.cli.options import DetectorOptions
from besra.cli.train import TrainingOptions
from tests import ROOT_DIRECTORY


@pytest.fixture
def dog(shared, tmp_path):
    return str(shutil.copyfile(shared / "images/photos/dog.jpg", tmp_path / "dog.jpg"))


def test_the_table_has_the_dog_the_bicycle_and_the_car(run_command, model, dog):
    status, output, _ = run_command("detect", dog, "--model", model, "--confidence", 0.5)
    lines = [line.split() for line in output.splitlines()]
    assert (status, lines[2]) == (0, ["dog", "0.86", "133", "207", "326", "543"])
    assert [line[0] for line in lines[3:]] == ["bicycle", "car"]


def test_jsonl_has_a_line_per_image_and_continues_after_an_error(run_command, model, dog, tmp_path):
    flags = ["--format", "jsonl", "--output", tmp_path / "out", "--classes", "dog,2", "--size", "416x320"]
    status, output, errors = run_command("detect", dog, "absent.jpg", dog, "--model", model, *flags)
    first, second = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (status, output, first) == (1, "", second)
    assert "absent.jpg: there is no such file" in errors
    assert first | {"detections": 0} == {
        "source": dog,
        "frame": 0,
        "width": 768,
        "height": 576,
        "detections": 0,
    }
    assert {(x["label"], x["class_id"]) for x in first["detections"]} == {("dog", 16), ("car", 2)}


def test_annotated_copies_replace_neither_inputs_nor_each_other(run_command, model, dog, tmp_path):
    (tmp_path / "other").mkdir()
    duplicate, original = shutil.copy(dog, tmp_path / "other"), np.asarray(Image.open(dog))
    assert (
        run_command("detect", dog, duplicate, "--model", model, "--save-annotated", tmp_path / "new")[0] == 0
    )
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [".besra", "dog-2.jpg", "dog.jpg"]
    difference = abs(np.asarray(Image.open(tmp_path / "new/dog.jpg")) - original.astype(int))
    assert difference[300:500, 133:135].mean() > 40 > 4 > difference[300:500, 150:300].mean()
    for flag, target in [("--save-annotated", tmp_path), ("--output", dog)]:
        status, _, errors = run_command("detect", dog, "--model", model, flag, target)
        assert (status, "is an input" in errors) == (1, True)
    np.testing.assert_array_equal(Image.open(dog), original)


def test_control_characters_in_labels_are_escaped(run_command, model, dog, tmp_path):
    (tmp_path / "names").write_text("[red]\x1b[2J\t{0}\n" * 80)
    _, output, _ = run_command("detect", dog, "--model", model, "--labels", tmp_path / "names")
    assert r"[red]\x1b[2J\t{0}  " in output


def test_a_label_that_stdout_cannot_encode_is_escaped(model, dog, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (labels := tmp_path / "labels.txt").write_text("caf\xe9\n" * 80, "utf-8")
    command = [sys.executable, "-m", "besra", "detect", dog, "--model", model, "--labels", labels]
    assert rb"caf\xe9" in subprocess.run(command, capture_output=True, check=True).stdout


@pytest.mark.parametrize(("flags", "function"), [(DetectorOptions, Detector), (TrainingOptions, hog.train)])
def test_the_flags_have_the_defaults_of_the_keywords(flags, function):
    expected = inspect.signature(function).parameters
    for name, flag in inspect.signature(flags).parameters.items():
        assert flag.default is flag.empty or str(flag.default) == str(expected[name].default), name


def test_unsupported_formats_and_export_flags_are_rejected(run_command, model, dog, tmp_path):
    status, _, error = run_command("detect", dog, "--model", model, "--output", tmp_path / "results.parquet")
    assert status == 1 and "cannot write this format" in error
    status, _, error = run_command("export", model, tmp_path / "a.onnx", "--detector", "--tile", 416)
    assert status == 2 and "--tile" in error


def test_help_lists_only_the_flags_that_a_command_accepts(run_command):
    for command, expected_flag, unexpected_flag in [
        ("quantize", "--iou", "--confidence"),
        ("export", "--agnostic", "--device"),
        ("detect", "--device", "--tolerance"),
    ]:
        _, text, _ = run_command(command, "--help")
        assert "second file, such" in text and expected_flag in text and unexpected_flag not in text


def test_info_shows_the_recipe_and_its_origins(run_command, model):
    status, output, _ = run_command("info", model, "--iou", 0.6)
    lines = [line.split() for line in output.splitlines()]
    assert status == 0 and ["size", "416x416", "graph"] in lines and ["iou", "0.6", "caller"] in lines
    assert "threads" in run_command("info")[1]


def test_profile_shows_each_layers_time_and_utilization(run_command, model, shared):
    status, output, _ = run_command("profile", model, "--runs", 2)
    lines = [line.split() for line in output.splitlines()]
    assert status == 0 and sum("Conv" in line and line[-1].endswith("%") for line in lines) > 50
    layer = shared / "peer-tests/caffe-layers/layer_softmax.prototxt"
    assert "Only the network is timed" in run_command("profile", layer, "--runs", 2)[1]


def test_an_error_is_one_message_and_a_failing_status(dog, tmp_path):
    (tmp_path / "best.pt").write_bytes(b"weights")
    command = [sys.executable, "-m", "besra", "detect", dog, "--model", tmp_path / "best.pt"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert "yolo export" in process.stderr


@pytest.mark.parametrize("flag", ["--output", "--save-annotated"])
def test_an_input_is_recognized_through_a_hard_link(run_command, model, dog, tmp_path, flag):
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/dog.jpg").hardlink_to(dog)
    original = link.read_bytes()
    status, _, errors = run_command(
        "detect", dog, "--model", model, flag, link if flag == "--output" else link.parent
    )
    assert (status, "is an input" in errors, link.read_bytes()) == (1, True, original)


def test_a_glob_after_output_does_not_overwrite_the_first_image(run_command, model, dog, tmp_path):
    first = shutil.copyfile(dog, tmp_path / "a.jpg")
    status, _, errors = run_command("detect", "--model", model, "--output", first, dog)
    assert (status, "use --save-annotated" in errors, Image.open(first).size) == (1, True, (768, 576))


def test_profile_rejects_an_invalid_setting(run_command, model):
    status, output, errors = run_command("profile", model, "--classes", "dgo")
    assert (status, output, "no class 'dgo'" in errors) == (1, "", True)


def test_the_default_model_detects_people_and_prints_a_notice(run_command):
    status, output, errors = run_command("detect", ROOT_DIRECTORY / "examples/pedestrians.jpg")
    assert (status, errors.count("\n"), "--model" in errors) == (0, 1, True)
    assert [line.split()[0] for line in output.splitlines()[2:]] == ["person"] * 3


def test_several_hog_files_run_together(run_command, shared, tmp_path):
    replace(hog.people(), label="walker").save(tmp_path / "a")
    descriptor = cv.HOGDescriptor()
    descriptor.setSVMDetector(hog.people().weights)
    descriptor.save(tmp_path / "b.xml")
    image, flags = (
        shared / "images/photos/street_pedestrians.png",
        ["--model", tmp_path / "a", "--model", tmp_path / "b.xml"],
    )
    status, output, errors = run_command("detect", image, *flags, "--format", "jsonl")
    assert (status, errors) == (0, "")
    assert {(x["class_id"], x["label"]) for x in json.loads(output)["detections"]} == {
        (0, "walker"),
        (1, "1"),
    }
    assert "walker" in run_command("info", tmp_path / "a")[1]
    assert "HOG" in run_command("profile", tmp_path / "a", "--runs", 1)[1]


def test_detect_adds_no_cache_entry_after_compile(model, dog, tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(cache := tmp_path / "cache"))
    subprocess.run([sys.executable, "-m", "besra", "compile", model], check=True)
    entries = set(cache.iterdir())
    subprocess.run([sys.executable, "-m", "besra", "detect", dog, "--model", model], check=True)
    assert entries and set(cache.iterdir()) == entries


def test_compile_reports_an_unwritable_cache(run_command, model, dog, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", f"{dog}/cache")
    status, _, error = run_command("compile", model)
    assert status == 1 and "set BESRA_CACHE_DIR" in error
