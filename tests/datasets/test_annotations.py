import json

import numpy as np
import pytest

from besra import Error
from besra.datasets import read_dataset
from tests.support.engine import run_python

BOX = "1 0.5 0.5 0.2 0.4\n"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    return directory


def write_coco(directory, **overrides):
    content = {
        "images": [
            {"id": 42, "file_name": "a.jpg", "width": 100, "height": 50},
            {"id": 7, "file_name": "b.jpg"},
        ],
        "categories": [{"id": 18, "name": "dog"}],
        "annotations": [{"image_id": 42, "category_id": 18, "bbox": [1, 2, 3, 4], "iscrowd": 1} | overrides],
    }
    name = "annotations/instances_val.json"
    return (
        write_files(directory, {name: "\ufeff" + json.dumps(content), "val/a.jpg": "", "val/b.jpg": ""})
        / name
    )


@pytest.mark.parametrize(
    "text",
    [BOX, "\ufeff\r\n1.0\t.5 .5 2e-1 .4 \r\n\r\n", "1 .4 .3 .6 .3 .5 .7", "1 .5 .5 .2 .4 .9"],
    ids=["plain", "windows", "polygon", "confidence"],
)
@pytest.mark.parametrize(
    ("image_name", "labels", "names", "source"),
    [
        ("images/train/a.1.JPG", "labels/train/a.1.txt", {"data.yaml": "names: [cat, no]"}, "data.yaml"),
        (
            "train/images/a.png",
            "train/labels/a.txt",
            {"config.yaml": "names: {0: cat, 1: no}"},
            "train/images",
        ),
        ("a.bmp", "a.txt", {"obj.names": "0  cat\n1  no"}, "."),
        ("a.jpeg", "a.TXT", {"classes.txt": "\ufeffcat\r\nno \r\n\r\n"}, "."),
    ],
)
@pytest.mark.filterwarnings("ignore:.*every row has 6 coordinates")
def test_yolo_layouts_and_label_formats(tmp_path, text, image_name, labels, names, source):
    dataset = read_dataset(write_files(tmp_path, {image_name: "", labels: text} | names) / source)
    (image,) = dataset.images
    assert dataset.names == {0: "cat", 1: "no"} and image.class_id.tolist() == [1]
    np.testing.assert_allclose(image.compute_xyxy((100, 50)), [[40, 15, 60, 35]])


def test_yolo_includes_backgrounds_and_skips_unrelated_images(tmp_path):
    images = dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/._a.jpg", "runs/plot.png"], "")
    dataset = read_dataset(write_files(tmp_path, images | {"labels/a.txt": BOX}))
    assert [len(image.boxes) for image in dataset.images] == [1, 0] and dataset.names == {1: "1"}


@pytest.mark.parametrize(
    "line",
    ["1 .5 .5", "dog .5 .5 .2 .2", "1 50 50 20 20", "2 .5 .5 .2 .2", "1 nan .5 .2 .2", "1 .5 .5 -.2 .2"],
)
def test_a_yolo_error_has_the_line_number(tmp_path, line):
    with pytest.raises(Error, match=r"a\.txt, line 3: "):
        read_dataset(
            write_files(tmp_path, {"a.jpg": "", "a.txt": f"{BOX}\n{line}", "classes.txt": "cat\ndog"})
        )


def test_yolo_keypoints_are_not_parsed_as_a_polygon(tmp_path):
    files = {
        "a.jpg": "",
        "a.txt": "0 .5 .5 .2 .4 .45 .4 .55 .6",
        "data.yaml": "names: [cat]\nkpt_shape: [2, 2]",
    }
    (image,) = read_dataset(write_files(tmp_path, files)).images
    np.testing.assert_allclose(image.compute_xyxy((100, 50)), [[40, 15, 60, 35]])


def test_a_coco_size_of_one_pixel_is_ignored(tmp_path):
    path = write_coco(tmp_path)
    path.write_bytes(path.read_bytes().replace(b'100, "height": 50', b'1, "height": 1'))
    assert read_dataset(path).images[0].compute_xyxy((200, 100)).tolist() == [[1, 2, 4, 6]]


def test_coco_ids_crowds_and_scaling(tmp_path):
    dataset = read_dataset(write_coco(tmp_path))
    first, second = dataset.images
    assert dataset.names == {18: "dog"} and (first.id, second.id, len(second.boxes)) == (42, 7, 0)
    assert first.class_id.tolist() == [18] and first.is_crowd.tolist() == [True]
    assert first.compute_xyxy((200, 100)).tolist() == [[2, 4, 8, 12]]
    with pytest.raises(Error, match="rotated or cropped"):
        first.compute_xyxy((50, 100))
    with pytest.raises(Error, match="2 images are missing"):
        read_dataset(write_coco(tmp_path), images=tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [{"bbox": [1, 2]}, {"bbox": None}, {"image_id": 1}, {"category_id": 1}, {"category_id": 18.5}],
)
def test_a_coco_error_has_the_annotation_index(tmp_path, overrides):
    with pytest.raises(Error, match=r"val\.json: annotations\[0\]: "):
        read_dataset(write_coco(tmp_path, **overrides))


@pytest.mark.parametrize(
    ("source", "message"),
    [("a.json", "line 2"), ("b.json", "expected COCO"), ("c.json", "no such"), (".", "no image has")],
)
def test_files_that_are_not_datasets_are_rejected(tmp_path, source, message):
    with pytest.raises(Error, match=message):
        read_dataset(write_files(tmp_path, {"a.json": "{\n", "b.json": "[]", "a.jpg": ""}) / source)


def write_dataset(directory, config, images=("train/a", "val/b", "test/c")):
    files = {f"images/{name}.jpg": "" for name in images} | {f"labels/{name}.txt": BOX for name in images}
    return write_files(directory, files | ({"data.yaml": f"{config}\nnames: [cat, dog]"} if config else {}))


def read_stems(source, split):
    return "".join(image.path.stem for image in read_dataset(source, split=split).images)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "settings"))
    return tmp_path


@pytest.mark.parametrize(
    ("val", "expected"),
    [
        ("val: images/val", "b"),
        ("validation: images/val/", "b"),
        ("val: ../images/val", "b"),
        ("val: .\\images\\val", "b"),
        ("val: pets/images/val", "b"),
        ("val: [images/val, images/test/c.jpg]", "cb"),
        ("val: val.txt\ntest:\npath: null", "cb"),
        ("val: images/val\npath: ../moved/pets", "b"),
    ],
)
@pytest.mark.parametrize("source", ["pets", "pets/data.yaml"])
@pytest.mark.filterwarnings("error")
def test_yaml_selects_the_split(workspace, source, val, expected):
    write_dataset(workspace / "pets", f"train: images/train\n{val}")
    write_files(workspace, {"pets/val.txt": "\ufeff./images/val/b.jpg\r\n\r\npets/images/test/c.jpg \r\n"})
    assert (read_stems(source, "train"), read_stems(source, "val")) == ("a", expected)
    assert read_stems("pets/images/test", "val") == "c"


@pytest.mark.parametrize(
    ("path", "location"),
    [
        ("pets", "pets"),
        ("pets", "configs/pets"),
        ("pets", "datasets/pets"),
        ("pets", "storage/pets"),
        ("../pets", "pets"),
        ("{workspace}/elsewhere", "elsewhere"),
    ],
)
def test_yaml_path_excludes_neighboring_datasets(workspace, path, location):
    write_dataset(workspace / location, None)
    write_dataset(workspace / "configs/neighbor", None, ["val/x"])
    config = f"path: {path.format(workspace=workspace)}\nval: images/val\nnc: 2"
    settings = json.dumps({"datasets_dir": str(workspace / "storage")})
    write_files(workspace, {"configs/pets.yaml": config, "settings/Ultralytics/settings.json": settings})
    assert read_stems("configs/pets.yaml", "val") == "b"


def test_a_directory_source_overrides_the_yaml_path(workspace):
    write_dataset(workspace / "original", None, ["val/x"])
    write_dataset(workspace / "copy", f"path: {workspace}/original\nval: images/val")
    (workspace / "copy/data.yaml").rename("copy/pets.yml")
    assert (read_stems("copy", "val"), read_stems("copy/pets.yml", "val")) == ("b", "x")


def test_a_directorys_yaml_needs_no_names(workspace):
    write_dataset(workspace, None)
    write_files(workspace, {"pets.yaml": "nc: 2\nval: images/val", "yolov8n.yaml": "nc: 80\nhead: []"})
    assert read_stems(".", "val") == "b"


def test_stale_splits_are_not_mixed(workspace):
    write_dataset(workspace, "train: /content/images/train\nval: /content/images/val")
    with pytest.raises(Error, match="does not exist; fix it, or pass"):
        read_dataset(".", split="train")


def test_a_missing_path_is_reported(workspace):
    write_dataset(workspace / "pets", "path: /content/other\nval: images/val")
    with pytest.warns(UserWarning, match="/content/other does not exist"):
        assert read_stems("pets/data.yaml", "val") == "b"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("train: images/train", "no `val` split"),
        ("val: images/absent", "does not exist"),
        ("val: val.txt", r"val\.txt, line 2: there is no image"),
        ("val: images/val\npath: .", "make it absolute"),
        ("val: images/val\npath: labels", "does not exist"),
        ("val: images/val\nnc: 3", "nc is 3"),
        ("val: {a: b}", "expected YAML"),
    ],
)
def test_yaml_errors(workspace, config, message):
    write_dataset(workspace, None, ["val/x"])
    write_dataset(workspace / "pets", config)
    write_files(workspace, {"pets/val.txt": "./images/val/b.jpg\n./images/val/absent.jpg"})
    with pytest.raises(Error, match=message):
        read_dataset("pets/data.yaml", split="val")


def test_an_image_list_selects_its_images(shared):
    assert read_stems(shared / "regressions/image_list_dataset/data.yaml", "val") == "ab"


def test_a_duplicate_label_counts_once(tmp_path):
    (image,) = read_dataset(
        write_files(tmp_path, {"a.jpg": "", "a.txt": f"{BOX}1 .5 .5 .2 .4\n0{BOX[1:]}"})
    ).images
    assert image.class_id.tolist() == [1, 0]


def test_importing_the_package_imports_no_reader():
    modules = run_python("import sys, besra.datasets; print(*sys.modules)").split()
    assert not {"besra.datasets.coco", "besra.datasets.yolo", "yaml"} & set(modules)
