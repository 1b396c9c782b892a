"""Masks, keypoints and oriented boxes in COCO, YOLO and DOTA labels."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from besra import Error
from besra.datasets import read_dataset

pytestmark = pytest.mark.filterwarnings("error")

DOTA_ROW = "10 20 30 20 30 40 10 40 ship"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    return directory


def read_coco_object(directory, task, **fields):
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]} | fields],
    }
    write_files(directory, {"a.jpg": "", "a.json": json.dumps(content)})
    return read_dataset(directory / "a.json", task=task).images[0].objects[0]


def read_yolo(directory, text, settings="", task="pose"):
    files = {"a.jpg": "", "a.txt": text, "data.yaml": f"names: [cat]\n{settings}"}
    return read_dataset(write_files(directory, files), task=task)


@pytest.mark.parametrize(
    ("segmentation", "point_counts"),
    [
        ([[0, 0, 4, 0, 4, 4], [1, 1, 2, 2], [0] * 8], [3, 4]),
        ([0, 0, 4, 0, 4, 4], [3]),
        ([[]], []),
        (None, []),
    ],
)
def test_coco_polygons(tmp_path, segmentation, point_counts):
    polygons = read_coco_object(tmp_path, "segment", segmentation=segmentation).polygons
    assert [len(x) for x in polygons] == point_counts


def test_compressed_rle_from_pycocotools_is_accepted(tmp_path):
    mask = np.random.default_rng(0).random((300, 200)) < np.linspace(0, 0.1, 200) ** 2
    rle = coco_mask.encode(np.asfortranarray(mask))
    rle["counts"] = rle["counts"].decode()
    assert read_coco_object(tmp_path, "segment", segmentation=rle).rle == rle


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("segment", {"segmentation": [[0, 0, 4, 0, 4]]}, "list of polygons"),
        ("segment", {"segmentation": [[0, 0, 4, 0, 4, float("nan")]]}, "finite"),
        ("segment", {"segmentation": {"counts": [6]}}, "'size' is missing"),
        ("segment", {"segmentation": {"size": [2, 3], "counts": [1, 2]}}, "covers 3 pixels"),
        ("segment", {"segmentation": {"size": [2, 3], "counts": "12"}}, "covers 3 pixels"),
        ("segment", {"segmentation": {"size": [2, 3], "counts": [7, -1]}}, "negative"),
        ("segment", {"segmentation": {"size": [2, 3], "counts": "6X"}}, "truncated"),
        ("segment", {"segmentation": {"size": [2, 3], "counts": "b'6'"}}, "not a compressed"),
        ("pose", {"keypoints": [1, 2]}, "visibility"),
    ],
)
def test_a_malformed_coco_shape_affects_only_its_task(tmp_path, task, fields, message):
    with pytest.raises(Error, match=rf"a\.json: annotations\[0\]: .*{message}"):
        read_coco_object(tmp_path, task, **fields)
    assert read_coco_object(tmp_path, "detect", **fields).box == (1, 2, 4, 6)


@pytest.mark.parametrize(
    ("fields", "count", "area"),
    [({}, 2, None), ({"num_keypoints": 0, "area": 7}, 0, 7), ({"area": 0}, 2, None)],
)
def test_coco_keypoint_count_and_area(tmp_path, fields, count, area):
    labeled = read_coco_object(tmp_path, "pose", keypoints=[1, 2, 2, 0, 0, 0, 3, 4, 1], **fields)
    assert (labeled.keypoints.shape, labeled.keypoint_count, labeled.area) == ((3, 3), count, area)


@pytest.mark.parametrize(
    ("shape", "values"), [("[3, 2]", ".4 .3 0 0 -1 -1"), ("\n- 3\n- 3", ".4 .3 2.000 .1 .1 0 500 500 0")]
)
def test_yolo_keypoints(tmp_path, shape, values):
    dataset = read_yolo(
        tmp_path, f"0 .5 .5 .2 .4 {values}", f"kpt_shape: {shape}\nkpt_oks_sigmas: [.1, 2e-1, 1]"
    )
    (labeled,) = dataset.images[0].objects
    assert labeled.keypoints[labeled.keypoints[:, 2] > 0, :2].tolist() == [[0.4, 0.3]]
    assert (labeled.keypoint_count, dataset.keypoint_sigmas) == (1, [0.1, 0.2, 1])
    assert labeled.box == pytest.approx([0.4, 0.3, 0.6, 0.7])


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (".4 .3 .6 .7", "kpt_shape: [2, 3]", r"a\.txt, line 1: there are 4 numbers .* requires 6"),
        ("40 30 60 70", "kpt_shape: [2, 2]", r"a\.txt, line 1: .*fractions"),
        (".4 .3 .6 .7", "", r"a\.txt, line 1: .* read as a polygon.*kpt_shape"),
        (".4 .3 2", "", r"a\.txt, line 1: .*kpt_shape"),
        (".4 .3 .6 .7", "kpt_shape: [2, 4]", r"data\.yaml: kpt_shape: "),
        (
            ".4 .3 .6 .7",
            "kpt_shape: [2, 2]\nkpt_oks_sigmas: [1]",
            r"data\.yaml: kpt_oks_sigmas: .*2 positive",
        ),
    ],
)
def test_yolo_keypoint_errors(tmp_path, values, settings, message):
    with pytest.raises(Error, match=message):
        read_yolo(tmp_path, f"0 .5 .5 .2 .4 {values}", settings)


def test_a_polygon_with_a_missing_coordinate_is_not_read_as_one_with_a_confidence(tmp_path):
    with pytest.raises(Error, match=r"a\.txt, line 2: the polygon lacks a coordinate"):
        read_yolo(tmp_path, "0 .1 .1 .5 .1 .5 .4 .1 .4\n0 .1 .1 .5 .1 .5 .4 .1", task="detect")


def test_rows_of_one_length_are_ambiguous_without_a_yaml_file(tmp_path):
    row = "0 .5 .5 .2 .4 .4 .3 .6 .7"
    with pytest.warns(UserWarning, match=r"a\.txt, line 1: every row has 8 coordinates.*kpt_shape"):
        read_dataset(write_files(tmp_path, {"a.jpg": "", "a.txt": row}))
    read_dataset(write_files(tmp_path, {"a.txt": f"{row}\n{row} .1 .1"}))
    assert read_yolo(tmp_path, row, task="obb").images[0].objects[0].polygons[0].shape == (4, 2)


@pytest.mark.parametrize(
    ("image_name", "label_name", "source"),
    [
        ("images/a.png", "labelTxt/a.txt", "."),
        ("images/a.png", "labelTxt/a.txt", "labelTxt"),
        ("val/images/part1/a.png", "val/labelTxt-v1.0/a.txt", "."),
        ("valid/images/a.jpg", "valid/annfiles/a.txt", "."),
        ("images/a.png", "labelTxt-v1.5/DOTA-v1.5_val/a.txt", "labelTxt-v1.5/DOTA-v1.5_val"),
        ("images/val/a.png", "labels/val_original/a.txt", "labels/val_original"),
        ("images/a.png", "labels/a.txt", "."),
        ("a.1.png", "a.1.TXT", "."),
    ],
)
def test_dota_layouts_and_rows(tmp_path, image_name, label_name, source):
    rows = [f"{DOTA_ROW} 0", "", "1.5\t2 3e1 2 30 40 -1 40  small vehicle 1 ", DOTA_ROW, f"{DOTA_ROW} 2"]
    text = "\r\n".join(["\ufeffimagesource:GoogleEarth", "gsd:null", *rows])
    dataset = read_dataset(write_files(tmp_path, {image_name: "", label_name: text}) / source, split="val")
    (image,) = dataset.images
    assert [dataset.names[x.class_id] for x in image.objects] == ["ship", "small vehicle", "ship", "ship"]
    assert [x.is_difficult for x in image.objects] == [False, True, False, True]
    assert image.compute_xyxy((100, 50))[:2].tolist() == [[10, 20, 30, 40], [-1, 2, 30, 40]]
    assert image.path == tmp_path / image_name


@pytest.mark.parametrize("row", ["10 20 30 20 30 40 10 ship 0", "0 .1 .2 .3 .2 .3 .4 .1 .4", f"x {DOTA_ROW}"])
def test_a_dota_error_has_the_line_number(tmp_path, row):
    with pytest.raises(Error, match=r"a\.txt, line 2: expected `x1 y1"):
        read_dataset(write_files(tmp_path, {"images/a.png": "", "labelTxt/a.txt": f"gsd:1\n{row}"}))


def test_dota_images_are_paired_with_label_files(tmp_path):
    write_files(tmp_path, {"labelTxt/a.txt": DOTA_ROW, "other/a.png": "", "other/b.png": ""})
    with pytest.raises(Error, match=r"a\.txt: .* has no image with that name"):
        read_dataset(tmp_path)
    with pytest.warns(UserWarning, match="1 images have no label file"):
        assert len(read_dataset(tmp_path, tmp_path / "other").images) == 1
    with pytest.raises(Error, match="the image may be"):
        read_dataset(write_files(tmp_path, {"other/a.jpg": ""}), tmp_path / "other")
    with pytest.raises(Error, match=r"labelTxt and labelTxt-v1\.5; pass one"):
        read_dataset(write_files(tmp_path, {"labelTxt-v1.5/a.txt": DOTA_ROW}))


def test_a_converted_dota_dataset_is_read_as_yolo(tmp_path):
    files = {"images/a.png": "", "labelTxt/a.txt": DOTA_ROW, "labels/a.txt": "3 .5 .5 .2 .2"}
    assert read_dataset(write_files(tmp_path, files)).names == {3: "3"}


def test_a_last_value_with_five_decimals_is_no_confidence(tmp_path):
    """Labels that were written with %g have such rows by chance."""
    rows = [
        "0 0.716367 0.889813 0.100422 0.11425",
        "0 0.123456 0.123456 0.654321 0.123456 0.654321 0.654321 0.123456 0.65432",
        "0 .1 .1 .5 .1 .5 .4",
    ]
    (image,) = read_yolo(tmp_path, "\n".join(rows), task="detect").images
    assert [x.has_confidence for x in image.objects] == [False] * 3
