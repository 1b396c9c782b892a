import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

import besra
from besra import hog
from besra.cli import main
from besra.hog.objects import detect_objects
from besra.hog.training import fitting, trainer
from besra.hog.training.samples import TrainingImage, compute_descriptors, flip_horizontally
from besra.ops.matching import match_detections

pytest.importorskip("sklearn")


def draw_sample(rng):
    """Return an image of a ring (class 0), a square and random lines, with its YOLO labels."""
    image = Image.fromarray(rng.integers(90, 140, (96, 160, 3), np.uint8))
    canvas, lines = ImageDraw.Draw(image), []
    for endpoints in rng.integers(0, 160, (6, 4)).tolist():
        canvas.line(endpoints, "white", 2)
    for class_id, (draw_shape, left) in enumerate(
        zip((canvas.ellipse, canvas.rectangle), rng.permutation([0, 80]), strict=True)
    ):
        side, x, y = rng.integers([28, left, 0], [48, left + 32, 48]).tolist()
        draw_shape([x, y, x + side, y + side], outline="black", width=4)
        lines.append(f"{class_id} {(x + side / 2) / 160} {(y + side / 2) / 96} {side / 160} {side / 96}\n")
    return image, "".join(lines)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    (directory / "classes.txt").write_text("ring\nsquare\n")
    (directory / "notes.json").write_text('{"images": []}')
    for index in range(30):
        image, labels = draw_sample(rng)
        image.save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text(labels)
    return directory


@pytest.mark.parametrize("flavour", ["opencv", "acl"])
def test_trains_a_model_that_detector_loads(dataset_directory, tmp_path, flavour):
    result = hog.train(dataset_directory, tmp_path / "ring.json", label="Ring", flavour=flavour, rounds=1)
    assert (result.images, result.positives, result.held_out.image_count) == (24, 48, 6)
    assert min(result.held_out.precision, result.held_out.recall) > 0.8
    assert trainer._is_model_file(tmp_path / "ring.json")
    image, labels = draw_sample(np.random.default_rng(1))
    detections = besra.Detector(tmp_path / "ring.json")(image)
    expected = besra.ops.box_convert(np.float32(labels.split()[1:5]) * [160, 96, 160, 96], "cxcywh", "xyxy")
    assert detections.label == ["ring"]
    assert besra.ops.box_iou(detections.xyxy, [expected]) > 0.5


def test_held_out_images_do_not_reach_the_model(dataset_directory, monkeypatch):
    read_paths, read_pixels, scored = set(), TrainingImage.read_pixels, []
    monkeypatch.setattr(TrainingImage, "read_pixels", lambda x: read_paths.add(x.path) or read_pixels(x))
    monkeypatch.setattr(trainer, "evaluate_model", lambda model, images, threads: scored.extend(images))
    monkeypatch.setattr(fitting, "_MAX_DESCRIPTOR_VALUES", 300 * 1296)
    first, second = (hog.train(dataset_directory, label=0, window=56, rounds=2) for _ in range(2))
    assert len(read_paths) == 24 and scored and read_paths.isdisjoint(image.path for image in scored)
    assert first.negatives <= 200
    np.testing.assert_array_equal(first.model.weights, second.model.weights)


def test_only_the_train_split_is_read(dataset_directory, tmp_path, monkeypatch):
    train_paths = [dataset_directory / f"{index}.png" for index in range(20)]
    (tmp_path / "train.txt").write_text("\n".join(map(str, train_paths)))
    (tmp_path / "data.yaml").write_text(f"train: train.txt\nval: {dataset_directory}\nnames: [ring, square]")
    read_paths, read_pixels = set(), TrainingImage.read_pixels
    monkeypatch.setattr(TrainingImage, "read_pixels", lambda x: read_paths.add(x.path) or read_pixels(x))
    assert hog.train(tmp_path, label="ring", window=56, rounds=0, held_out=0).images == 20
    assert read_paths == set(train_paths)


@pytest.mark.parametrize("flavour", ["opencv", "acl"])
def test_sample_descriptors_reproduce_detector_scores(flavour):
    rng = np.random.default_rng(0)
    pixels, weights = np.array(draw_sample(rng)[0]), rng.normal(0, 0.1, 1297)
    model = hog.Model(window=56, margin=8, flavour=flavour, weights=weights, calibration=(1, 0))
    detections = detect_objects(pixels, [model], 0)
    detections = detections[
        ((detections.xyxy > 0) & (detections.xyxy < [160, 96, 160, 96])).all(1)
    ]  # not clipped
    scores = compute_descriptors(pixels, detections.xyxy, model) @ weights[:-1] + weights[-1]
    assert len(detections) > 10
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), detections.confidence, atol=1e-4)


def test_flip_horizontally_mirrors_boxes():
    assert flip_horizontally(np.zeros((9, 10, 1)), np.array([[1, 2, 4, 5]]))[1].tolist() == [[6, 2, 9, 5]]


def test_an_object_matches_once_and_crowds_are_ignored():
    image = TrainingImage(None, (200, 100), np.array([[0.0, 0, 20, 20]]), np.array([[100.0, 0, 200, 100]]))
    boxes = np.array([[0.0, 0, 20, 20], [1, 1, 20, 20], [120, 10, 140, 30], [50, 50, 70, 70]])
    assert [x.tolist() for x in match_detections(boxes, image.objects, image.crowds)] == [
        [1, 0, 0, 0],
        [1, 1, 0, 1],
    ]
    assert image.select_false_positives(boxes).tolist() == [[50, 50, 70, 70]]
    negatives = image.sample_negatives(hog.Model(window=32), 20, np.random.default_rng(0))
    assert len(negatives) and (negatives[:, 2] <= 100).all() and (negatives[:, :2].max(1) >= 20).all()


def test_train_hog_command(dataset_directory, tmp_path, capsys):
    flags = ["--label", "1", "--window", "56x56", "--no-mirror", "--rounds", "0"]
    try:
        main(["train-hog", str(dataset_directory), "--output", str(tmp_path / "square.json"), *flags])
    except SystemExit as system_exit:
        assert not system_exit.code
    out, err = capsys.readouterr()
    assert "24 positive" in out and "precision" in out and "recall" in out and not err
    assert hog.Model.load(tmp_path / "square.json").label == "square"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, "0 ring, 1 square"),
        ({"label": "cat"}, "label 'cat' matches 0 classes"),
        ({"held_out": 0.9}, "3 of 30"),
        ({"held_out": 1}, "held_out"),
        ({"window": (32, 160)}, "only 0 of 24"),
        ({"window": 50}, "multiple"),
        ({"cost": 0}, "cost"),
        ({"rounds": -1}, "rounds"),
        ({"output": "3.txt"}, "an input"),
        ({"output": "classes.txt"}, "an input"),
        ({"output": "3.png"}, "an input"),
        ({"output": "notes.json"}, "may be yours"),
        ({"output": "no/ring.json"}, "no directory"),
        ({"output": "."}, "a directory"),
    ],
)
def test_invalid_options_are_rejected_before_fitting(dataset_directory, monkeypatch, options, message):
    monkeypatch.chdir(dataset_directory)
    monkeypatch.delattr(fitting.SvmFitter, "_fit_svm")
    with pytest.raises(besra.Error, match=message):
        hog.train(dataset_directory, **{"label": "ring"} | options)


def test_missing_sklearn_error_names_the_extra(dataset_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(besra.Error, match="train extra"):
        hog.train(dataset_directory)
