"""Result files, and resuming after an interruption."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import besra
from besra.datasets import read_dataset
from besra.media.sources import Source
from tests.support.detectors import REFERENCE_DETECTIONS

OUTPUTS = {"jsonl": "out.jsonl", "csv": "out.csv", "coco": "out.json", "yolo": "labels"}


@pytest.fixture(scope="module")
def detector(shared):
    return REFERENCE_DETECTIONS["yolox"].open_detector(shared, confidence=0.5)


@pytest.fixture
def sources(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("one/dog.jpg", "one/deep/dog.jpg", "two/dog.jpg", "two/000042.jpg", "=1+1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shared / "images/photos/dog.jpg", name)
    return ["=1+1.jpg", "one", shared / "images/video/768x576.avi", "two"]


def read_output(path):
    if path.is_dir():
        return {str(x.relative_to(path)): x.read_text() for x in path.rglob("*.txt")}
    return path.read_text()


@pytest.mark.parametrize("stop_index", [0, 2, 5])
@pytest.mark.parametrize("format", OUTPUTS)
def test_resuming_after_ctrl_c_matches_an_uninterrupted_run(detector, sources, tmp_path, format, stop_index):
    def interrupt(results, _):
        for index, result in enumerate(results):
            if index == stop_index:
                raise KeyboardInterrupt
            yield result

    besra.save(detector, sources, expected := tmp_path / "expected", format, stride=30)
    with pytest.raises(KeyboardInterrupt):
        besra.save(
            detector, sources, output := tmp_path / OUTPUTS[format], format, stride=30, progress=interrupt
        )
    if format == "coco":
        assert len({x["image_id"] for x in json.loads(output.read_text())}) == stop_index
    processed = []
    besra.save(
        detector,
        sources,
        output,
        format,
        stride=30,
        resume=True,
        progress=lambda x, _: processed.extend(x) or processed,
    )
    repeated_count = format == "csv" and stop_index > 0  # its last result may have been truncated
    assert read_output(output) == read_output(expected) and len(processed) == 9 - stop_index + repeated_count


@pytest.mark.parametrize("format", ["jsonl", "csv", "coco"])
def test_resuming_after_truncation_at_any_byte_loses_no_box(detector, sources, tmp_path, format):
    results = list(detector.stream("one"))

    class ReplayDetector:
        def stream(self, sources, start, **_):
            return (x for x in results if x.source not in start)

    besra.save(ReplayDetector(), "one", path := tmp_path / OUTPUTS[format])
    expected = path.read_bytes()
    assert min(map(len, results)) > 1
    truncations = [expected[:length] for length in range(len(expected))]
    if format == "coco":  # one byte of the second result has replaced the closing bracket
        truncations.append(b"".join(expected.splitlines(keepends=True)[: 1 + len(results[0])]) + b",\n")
    for truncated in truncations:
        path.write_bytes(truncated)
        besra.save(ReplayDetector(), "one", path, resume=True)
        assert path.read_bytes() == expected


def test_resuming_preserves_the_last_rows_if_their_image_is_missing(detector, sources, tmp_path):
    besra.save(detector, "one", path := tmp_path / "out.csv")
    first = path.read_text()
    besra.save(detector, "two", path, resume=True)
    combined = path.read_text()
    (tmp_path / "two/dog.jpg").unlink()
    besra.save(detector, ["one", "two/dog.jpg"], path, resume=True)
    assert combined.startswith(first) and len(combined) > len(first) and path.read_text() == combined


def test_resuming_preserves_the_last_rows_if_their_image_is_damaged(detector, sources, tmp_path):
    besra.save(detector, "two", path := tmp_path / "out.csv")
    expected, errors = path.read_text(), []
    (tmp_path / "two/dog.jpg").write_bytes(b"not an image")
    besra.save(detector, "two", path, resume=True, on_error=errors.append)
    assert len(errors) == 1 and path.read_text() == expected


def test_resuming_with_other_sources_preserves_complete_rows(detector, sources, tmp_path):
    besra.save(detector, "one", path := tmp_path / "out.csv")
    expected = path.read_bytes()
    path.write_bytes(expected + b"two/dog.j")
    besra.save(detector, "two", path, resume=True)
    assert path.read_bytes().startswith(expected)


def test_a_resumed_stream_replaces_nothing(detector, sources, tmp_path):
    camera = Source("0", "camera", Path("camera"))
    frames = [replace(x, media_source=camera) for x in detector.stream(sources[2], stride=50)]

    class CameraDetector:
        def stream(self, sources, **_):
            yield from frames

    for _ in range(2):
        besra.save(CameraDetector(), camera, "labels", "yolo", annotated="annotated", resume=True)
    assert sorted(int(x.stem) for x in tmp_path.glob("labels/camera.frames/*")) == [0, 50, 51, 101]
    assert sorted(x.name for x in tmp_path.glob("annotated/*.mp4")) == ["camera.2.mp4", "camera.mp4"]


@pytest.mark.linux
@pytest.mark.parametrize("format", ["jsonl", "coco"])
def test_a_full_disk_leaves_a_valid_file(shared, detector, sources, tmp_path, format):
    def limit_file_size():
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))

    command = [
        "detect",
        "one",
        "two",
        "--model",
        shared / REFERENCE_DETECTIONS["yolox"].files[0],
        "--output",
        OUTPUTS[format],
    ]
    # Without -B, Python would cache bytecode that the limit has truncated.
    process = subprocess.run(
        [sys.executable, "-B", "-m", "besra", *command],
        capture_output=True,
        text=True,
        preexec_fn=limit_file_size,
    )
    text = (tmp_path / OUTPUTS[format]).read_text()
    assert process.returncode == 1 and process.stderr.count("\n") == 1
    assert json.loads(text) if format == "coco" else list(map(json.loads, text.splitlines()))


def test_resuming_rejects_another_format(detector, sources, tmp_path):
    besra.save(detector, "one", path := tmp_path / "out.jsonl")
    expected = path.read_text()
    for format in ("csv", "coco"):
        with pytest.raises(besra.Error, match="nothing to resume"):
            besra.save(detector, "one", path, format, resume=True)
    assert path.read_text() == expected


def test_coco_results_have_category_ids_and_unique_image_ids(detector, sources, tmp_path):
    besra.save(detector, sources, "out.json", stride=99)
    entries = json.loads((tmp_path / "out.json").read_text())
    assert list({x["image_id"]: 0 for x in entries}) == [
        "=1+1",
        "deep/dog",
        "one/dog.jpg",
        "768x576#0",
        "768x576#99",
        42,
        "two/dog.jpg",
    ]
    assert entries[0]["category_id"] == 18 and np.allclose(entries[0]["bbox"], [133, 207, 193, 336], atol=1)


def test_yolo_labels_round_trip_and_are_never_replaced(detector, sources):
    besra.save(detector, "two", "two", "yolo")
    image, detections = read_dataset("two").images[0], detector("two/dog.jpg")
    np.testing.assert_allclose(image.compute_xyxy(detections.image_size), detections.xyxy, atol=0.01)
    with pytest.raises(besra.Error, match=r"has labels already"):
        besra.save(detector, "two", "two", "yolo")


def test_file_names_and_labels_are_escaped(shared, sources, tmp_path):
    detector = REFERENCE_DETECTIONS["yolox"].open_detector(shared, labels=['@../a,"b"\x1b'] * 80)
    besra.save(detector, "=1+1.jpg", "out.csv", crops="crops")
    row = next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert (row["source"], row["label"]) == ("'=1+1.jpg", '\'@../a,"b"\\x1b')
    assert [x.name for x in (tmp_path / "crops").glob("[!.]*")] == ["____a__b__"]


def test_annotated_copies_inside_the_source_directory_are_excluded(detector, sources, tmp_path):
    shutil.copy(sources[2], "one/clip.avi")
    for _ in range(2):
        besra.save(detector, "one", "out.jsonl", annotated="one/annotated", stride=10)
    annotated = tmp_path / "one/annotated"
    assert sorted(x.relative_to(annotated).as_posix() for x in annotated.rglob("[!.]*.*")) == [
        "clip.mp4",
        "deep/dog.jpg",
        "dog.jpg",
    ]
    with av.open(annotated / "clip.mp4") as video, av.open("one/clip.avi") as original:
        frames = list(video.decode())
        assert len(frames) == 10 and frames[0].to_image().size == Image.open("one/dog.jpg").size
        assert frames[1].time - frames[0].time == pytest.approx(10 / original.streams.video[0].average_rate)


def test_an_invalid_job_replaces_no_file(detector, sources, tmp_path):
    (existing := tmp_path / "old.csv").write_text("results")
    for source, keywords, message in [
        ("one", {"annotated": "one/deep"}, "is an input"),
        ("one", {"annotated": "two"}, "may be yours"),
        ("typo.jpg", {}, "no such file"),
        ("one", {"stride": 0}, "stride"),
        ("one", {"crops": "=1+1.jpg"}, "the output is a file"),
        ("", {}, "a source is empty"),
        ([f"http://127.0.0.1/a.mp4?id={n}" for n in (1, 2)], {"resume": True}, "all recorded as"),
    ]:
        with pytest.raises(besra.Error, match=message):
            besra.save(detector, source, existing, **keywords)
    assert existing.read_text() == "results" and len({x.read_bytes() for x in tmp_path.rglob("dog.jpg")}) == 1


def test_a_new_file_with_a_duplicate_stem_does_not_inherit_boxes(detector, sources, tmp_path):
    besra.save(detector, "two", "labels", "yolo")
    Image.new("RGB", (64, 64)).save("two/dog.bmp")
    besra.save(detector, tmp_path / "two", "labels", "yolo", resume=True)
    labels = read_output(tmp_path / "labels")
    assert labels["dog.bmp.txt"] == "" != labels["dog.jpg.txt"]
