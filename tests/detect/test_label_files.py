"""Label files, the `.names` file in a model's directory, and COCO's category ids."""

import json
import pickle

import pytest
from PIL import Image

import besra
from besra import Recipe
from besra.cli import main
from besra.datasets.labels import COCO, COCO_WITH_GAPS, VOC, get_coco_category_ids
from besra.datasets.yolo import read_yolo
from besra.export import to_onnx
from tests.support import darknet_models as darknet
from tests.support.detectors import REFERENCE_DETECTIONS

CUSTOM_LABELS = tuple(f"part {index}" for index in range(20))


@pytest.fixture
def model_paths(tmp_path):
    """A Darknet model with 20 classes, as VOC has."""
    text = "[net] width=32 height=32 [convolutional] filters=25 size=1 stride=8 activation=linear "
    cfg = darknet.write_cfg(tmp_path, text + "[yolo] num=1 anchors=9,12 classes=20")
    return darknet.write_random_weights(cfg, tmp_path)


def get_labels(model_paths, **keywords):
    return besra.Detector(*model_paths, threads=1, **keywords).recipe.labels


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0  person\n1  bicycle\n", ("person", "bicycle")),
        ("0 Class 1\r\n1 Class 2\r\n", ("Class 1", "Class 2")),
        ("2: hot dog\n1: cat\n", ("0", "cat", "hot dog")),
        ("1\tcat\n3\tdog", ("0", "cat", "2", "dog")),
        ("20 km/h\n30 km/h limit", ("20 km/h", "30 km/h limit")),
        ("0 stars\n2 stars", ("0 stars", "2 stars")),
        ("0 star\nnone", ("0 star", "none")),
        ("# sizes\n#\n#1\n#10 screw\n#unused\nnut", ("#1", "#10 screw", "nut")),
        ("a\n#\nb", ("a", "#", "b")),
        ("0\n1\n10", ("0", "1", "10")),
    ],
)
def test_class_id_prefixes_are_distinguished_from_names_with_numbers(tmp_path, text, expected):
    (tmp_path / "labels.txt").write_text(text, newline="")
    assert Recipe(labels=tmp_path / "labels.txt").labels == expected


@pytest.mark.parametrize(
    ("text", "message"), [("0  a\n0  b", "same class id"), ("0  a\n99999999  b", "at most")]
)
def test_invalid_class_ids_are_rejected(tmp_path, text, message):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(besra.Error, match=f"labels.txt: .*{message}"):
        Recipe(labels=tmp_path / "labels.txt")


def test_coral_labels_equal_those_in_the_model(shared):
    labels = (
        REFERENCE_DETECTIONS["tflite-ssd"]
        .open_detector(shared, labels=shared / "regressions/numbered_labels.txt")
        .recipe.labels
    )
    embedded = REFERENCE_DETECTIONS["tflite-ssd"].open_detector(shared).recipe.labels
    assert labels == tuple(str(index) if name == "???" else name for index, name in enumerate(embedded))


def test_twenty_classes_are_numbered_until_a_names_file_appears(model_paths, tmp_path):
    assert get_labels(model_paths) is None
    (tmp_path / "coco.names").write_text("\n".join(COCO))
    (tmp_path / "other.names").write_text("\n".join(VOC))
    (tmp_path / "other.cfg").touch()
    assert get_labels(model_paths) is None
    (tmp_path / "obj.names").write_text("\n".join(CUSTOM_LABELS))
    assert get_labels(model_paths) == CUSTOM_LABELS
    assert get_labels(model_paths, labels=VOC) == VOC
    (tmp_path / "obj.names").write_text("\n".join(CUSTOM_LABELS[::-1]))
    assert get_labels(model_paths) == CUSTOM_LABELS[::-1]


def test_model_stem_selects_the_names_file(model_paths, tmp_path):
    (tmp_path / "obj.names").write_text("\n".join(CUSTOM_LABELS))
    (tmp_path / "voc.names").write_text("\n".join(VOC))
    with pytest.raises(besra.Error, match=r"obj\.names or .*voc\.names; give one as labels"):
        get_labels(model_paths)
    stem_path = model_paths[0].with_suffix(".names")
    stem_path.write_text("\n".join(CUSTOM_LABELS))
    assert get_labels(model_paths) == CUSTOM_LABELS
    stem_path.write_text("\n".join(CUSTOM_LABELS[1:]))
    with pytest.raises(besra.Error, match=r"20 classes, but .*\.names has 19 labels"):
        get_labels(model_paths)


def test_exports_and_copies_keep_the_names(model_paths, tmp_path):
    (tmp_path / "obj.names").write_text("\n".join(CUSTOM_LABELS))
    detector, exported = besra.Detector(*model_paths, threads=1), to_onnx(*model_paths)
    (tmp_path / "obj.names").unlink()
    assert pickle.loads(pickle.dumps(detector)).recipe.labels == CUSTOM_LABELS
    assert tuple(json.loads(exported.metadata_props[0].value)["labels"]) == CUSTOM_LABELS


def test_darknets_coco_names_keep_cocos_spelling(shared):
    assert REFERENCE_DETECTIONS["yolo-fastest"].open_detector(shared).recipe.labels == COCO


@pytest.mark.parametrize("labels", [COCO, ("background", *COCO), COCO_WITH_GAPS, ("???", *COCO_WITH_GAPS)])
def test_every_numbering_of_coco_gives_its_category_ids(labels):
    category_ids = get_coco_category_ids(labels)
    assert [category_ids[labels.index(name)] for name in ("person", "dog", "toothbrush")] == [1, 18, 90]
    assert get_coco_category_ids(labels[::-1]) is None


def test_coco_results_of_a_tflite_ssd_have_cocos_category_ids(shared, tmp_path):
    image_path, model = shared / "images/photos/dog.jpg", shared / REFERENCE_DETECTIONS["tflite-ssd"].files[0]
    arguments = [
        "detect",
        image_path,
        "--model",
        model,
        "--format",
        "coco",
        "--output",
        tmp_path / "boxes.json",
    ]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, arguments), "--confidence", "0.7"])
    records = json.loads((tmp_path / "boxes.json").read_text())
    assert [record["category_id"] for record in records] == [2]  # bicycle


def test_a_names_file_with_a_line_for_each_class_has_no_comments(model_paths, tmp_path):
    labels = ("#tag", *CUSTOM_LABELS[1:])
    (tmp_path / "obj.names").write_text("\n".join(labels))
    assert get_labels(model_paths) == labels


def test_every_line_of_a_dataset_class_file_is_a_class(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("2 0.5 0.5 0.5 0.5")
    (tmp_path / "classes.txt").write_text("#tag\n#\nnut")
    assert read_yolo(tmp_path, None, "detect").names == {0: "#tag", 1: "#", 2: "nut"}


def test_an_invalid_names_file_is_an_error_only_if_it_may_be_the_models(model_paths, tmp_path):
    (tmp_path / "empty.names").touch()
    (tmp_path / "obj.names").write_bytes(b"caf\xe9\n" * 3)
    assert get_labels(model_paths) is None
    (tmp_path / "obj.names").write_bytes(b"caf\xe9\n" * 20)
    with pytest.raises(besra.Error, match=r"obj\.names: the file is not UTF-8"):
        get_labels(model_paths)
