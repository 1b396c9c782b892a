"""No command replaces a user's file, shares an output with another job, or corrupts one when terminated."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import av
import onnx
import pytest
from PIL import Image

import besra
from besra.detect.detector import get_constructor_arguments
from besra.hog.model import Model as HogModel
from tests.support.detectors import REFERENCE_DETECTIONS

COCO_LABELS = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], "categories": []}
ANNOTATION = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}
USER_FILES = {
    "coco.json": json.dumps(COCO_LABELS),
    "indented.json": json.dumps([ANNOTATION], indent=1),
    "line_per_box.json": f"[\n {json.dumps(ANNOTATION)}\n]\n",
    "no_final_newline.json": f"[\n {json.dumps(ANNOTATION)}]",
    "manifest.jsonl": '{"source": "a.jpg", "frame": 0, "label": "dog"}\n',
    "no_final_newline.jsonl": '{"source": "a.jpg", "label": "dog"}',
    "labels.csv": "source,frame,label\na.jpg,0,dog\n",
    "notes.txt": "notes",
}


@pytest.fixture(scope="module")
def detector(shared):
    return REFERENCE_DETECTIONS["ultraface"].open_detector(shared)


@pytest.fixture(autouse=True)
def inputs(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(shared / "images/photos/faces_2.jpg", "a.jpg")
    shutil.copyfile(shared / "images/video/768x576.avi", "clip.avi")


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", USER_FILES)
def test_output_does_not_replace_a_users_file(detector, name, resume):
    Path(name).write_text(USER_FILES[name])
    format = "csv" if name == "notes.txt" else None
    with pytest.raises(besra.Error, match="nothing to resume" if resume else "may be yours"):
        besra.save(detector, "a.jpg", name, format, resume=resume)
    assert Path(name).read_text() == USER_FILES[name]


@pytest.mark.parametrize("format", ["table", "jsonl", "csv", "coco"])
@pytest.mark.parametrize("source", ["a.jpg", "blank.png"])
def test_output_replaces_earlier_results_of_any_format(detector, source, format):
    Image.new("RGB", (64, 64)).save("blank.png")
    Path("output").touch()
    besra.save(detector, source, "output", format)
    besra.save(detector, "a.jpg", "output", "jsonl")
    assert len(json.loads(Path("output").read_text())["detections"]) == 4


def test_resume_rejects_ground_truth_labels(detector):
    Path("a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(besra.Error, match="nothing to resume"):
        besra.save(detector, "a.jpg", ".", "yolo", resume=True)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize(
    ("keyword", "name"), [("annotated", "a.jpg"), ("annotated", "clip.mp4"), ("crops", "face/a.0.jpg")]
)
def test_a_users_images_are_never_replaced(detector, keyword, name, is_marked, resume):
    if is_marked:
        besra.save(detector, shutil.copy("a.jpg", "b.jpg"), "first.jsonl", **{keyword: "images"})
    (path := Path("images", name)).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy("a.jpg", path)
    with pytest.raises(besra.Error, match="may be yours"):
        besra.save(detector, ["a.jpg", "clip.avi"], "out.jsonl", resume=resume, **{keyword: "images"})
    assert path.read_bytes() == Path("a.jpg").read_bytes()


def test_generated_images_are_replaced_among_a_users_files(detector):
    for suffix in ("png", "webp"):
        Image.open("a.jpg").save(f"{suffix}.{suffix}")
    Path("images").mkdir()
    Path("images/notes.txt").touch()
    sources = ["a.jpg", "png.png", "webp.webp", "clip.avi"]
    for resume in (False, False, True):
        besra.save(detector, sources, "out.csv", annotated="images", crops="images", stride=50, resume=resume)
    expected = ["a.jpg", "clip.mp4", "face", "notes.txt", "png.png", "webp.webp"]
    assert sorted(x.name for x in Path("images").iterdir()) == expected


def test_a_directory_of_an_earlier_version_is_still_written(detector):
    Path("images").mkdir()
    Path("images/.besra").touch()
    Image.new("RGB", (8, 8)).save("images/a.jpg")
    besra.save(detector, "a.jpg", "out.jsonl", annotated="images", resume=True)
    assert Image.open("images/a.jpg").size == Image.open("a.jpg").size


def test_export_and_quantize_replace_only_generated_models(run_command, shared):
    model = shared / REFERENCE_DETECTIONS["ultraface"].files[0]
    user_model = shutil.copyfile(model, Path("user.onnx"))
    for arguments in (["export", model], ["quantize", model, "--images", ".", "--output"]):
        status, _, errors = run_command(*arguments, user_model)
        assert status == 1 and "may be yours" in errors and user_model.read_bytes() == model.read_bytes()
    for flags in ([], ["--detector"]):
        assert run_command("export", model, "new.onnx", *flags)[0] == 0
    assert onnx.load("new.onnx").graph.input[0].name == "image"


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("format", ["jsonl", "yolo", "video"])
def test_a_second_job_on_one_output_is_rejected(detector, format, resume):
    def run_job(name, **keywords):
        if format == "video":
            besra.save(detector, "clip.avi", f"{name}.jsonl", annotated="output", stride=40, **keywords)
        else:
            besra.save(detector, "clip.avi", "output", format, stride=40, **keywords)

    def start_second_job(results, _):
        for result in results:
            yield result
            with pytest.raises(besra.Error, match="another job is writing"):
                run_job("second", resume=resume)

    run_job("first", progress=start_second_job)
    run_job("second", resume=True)
    assert not list(Path().rglob("*lock"))
    if format == "jsonl":
        assert [json.loads(x)["frame"] for x in Path("output").read_text().splitlines()] == [0, 40, 80]


@pytest.mark.linux
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_valid_outputs_that_resume(detector, shared, signal_name):
    script = """if True:
        import os, signal, sys, besra

        def send_signal(results, _):
            for result in results:
                if result.frame == 30:
                    os.kill(os.getpid(), signal.Signals[sys.argv[2]])
                yield result

        detector = besra.Detector(sys.argv[1])
        besra.save(detector, "clip.avi", "out.jsonl", annotated="images", stride=10, progress=send_signal)
    """
    job = subprocess.Popen(
        [sys.executable, "-c", script, shared / REFERENCE_DETECTIONS["ultraface"].files[0], signal_name],
        stderr=subprocess.PIPE,
    )
    assert job.communicate()[1] == b"" and job.returncode == -signal.Signals[signal_name]
    assert len(Path("out.jsonl").read_text().splitlines()) == 3
    if signal_name != "SIGKILL":
        with av.open("images/clip.mp4") as video:
            assert len(list(video.decode())) == 3
    besra.save(detector, "clip.avi", "out.jsonl", annotated="images", stride=10, resume=True)
    assert len(Path("out.jsonl").read_text().splitlines()) == 10 and not list(Path().rglob("*lock"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.linux
def test_names_of_the_maximum_length_produce_distinct_files(shared):
    detector = REFERENCE_DETECTIONS["ultraface"].open_detector(
        shared, labels=["\N{CJK UNIFIED IDEOGRAPH-9854}" * 100]
    )
    sources = [shutil.copy("a.jpg", "\xe9" * 125 + f"{index}.jpg") for index in range(2)]
    sources.append(shutil.copy("clip.avi", "v" * 251 + ".avi"))
    for resume in (False, True):
        besra.save(
            detector, sources, "labels", "yolo", annotated="images", crops="crops", stride=50, resume=resume
        )
    assert len(list(Path("labels").rglob("*.txt"))) == 4 and len(list(Path("images").glob("[!.]*"))) == 3
    assert len(list(Path("crops").glob("*/\xe9*.jpg"))) == 8
    besra.save(detector, "a.jpg", "o" * 251 + ".csv")
    with pytest.raises(besra.Error, match="too long"):
        besra.save(detector, "a.jpg", "o" * 252 + ".csv")


def test_crops_of_similar_labels_get_separate_directories(shared):
    labels = [f"class {index}" for index in range(80)]
    labels[1], labels[16] = "C+", "C#"
    detector = REFERENCE_DETECTIONS["yolox"].open_detector(shared, labels=labels, confidence=0.5)
    besra.save(detector, shared / "images/photos/dog.jpg", "out.csv", crops="crops")
    assert sorted(x.name for x in Path("crops").glob("[!.]*")) == ["C_.1", "C_.16", "class 2"]


@pytest.mark.parametrize("format", ["jsonl", "csv", "coco", "yolo"])
def test_resume_rejects_other_settings(detector, format):
    besra.save(detector, "a.jpg", "output", format)
    model, keywords = get_constructor_arguments(detector)
    with pytest.raises(besra.Error, match=r"other settings \(confidence\)"):
        other = besra.Detector(model, **keywords | {"confidence": 0.9})
        besra.save(other, "a.jpg", "output", format, resume=True)
    with pytest.raises(besra.Error, match=r"other settings \(stride\)"):
        besra.save(detector, "a.jpg", "output", format, stride=2, resume=True)
    besra.save(besra.Detector(model, **keywords), "a.jpg", "output", format, resume=True)
    next(Path().rglob("*.besra-settings")).unlink()
    besra.save(other, "a.jpg", "output", format, resume=True)


def test_resume_rejects_other_weights():
    Image.new("RGB", (64, 128)).save("blank.png")
    first, second = (besra.Detector(HogModel(weights=[value] * 3781)) for value in (-1, -2))
    besra.save(first, "blank.png", "output.jsonl")
    with pytest.raises(besra.Error, match=r"other settings \(model\)"):
        besra.save(second, "blank.png", "output.jsonl", resume=True)
    Path("output.jsonl").unlink()
    besra.save(second, "blank.png", "output.jsonl", resume=True)
