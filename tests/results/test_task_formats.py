"""Masks, keypoints and oriented boxes in result files, read back by other libraries."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import besra
from besra.datasets import read_dataset
from besra.media.frames import as_frame
from besra.results.polygons import trace_polygon
from tests.support.task_detections import IMAGE_SIZE, TASKS, build_detections, build_masks

OUTPUTS = {"jsonl": "out.jsonl", "csv": "out.csv", "coco": "out.json", "yolo": "labels"}


class FixedDetector:
    """Returns `detections` for every image but 0.png, which has none."""

    def __init__(self, detections):
        self._detections = detections

    def stream(self, sources, start, **_):
        for source in (x for x in sources if x.location not in start):
            fields = vars(self._detections[: 0 if str(source) == "0.png" else None])
            frame = as_frame(source.location, "bgr", "bgr")
            yield besra.Result(**fields, media_source=source, frame=0, decoded_frame=frame, frame_rate=None)


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(4):
        Image.new("RGB", IMAGE_SIZE).save(f"{index}.png")


def save(detections, format, indices=(0, 1), output=None, **keywords):
    """Return the text of the output. `detections` may be the name of a task."""
    detector = FixedDetector(build_detections(detections) if isinstance(detections, str) else detections)
    besra.save(
        detector, [f"{x}.png" for x in indices], path := Path(output or OUTPUTS[format]), format, **keywords
    )
    return "".join(x.read_text() for x in (sorted(path.glob("*.txt")) if path.is_dir() else [path]))


def read_yolo_rows(detections):
    return [np.array(line.split(), float) for line in save(detections, "yolo").splitlines()]


def fill_polygon(polygon, shape):
    """Truncate the vertices, as Ultralytics does."""
    return cv2.fillPoly(np.zeros(shape, np.uint8), [polygon.astype(np.int32)], 1).astype(bool)


def test_jsonl_has_each_field():
    def read_column(task, key):
        return [x[key] for x in json.loads(save(task, "jsonl", [1]))["detections"]]

    assert (coco_mask.decode(read_column("segment", "mask")).transpose(2, 0, 1) == build_masks()).all()
    for task, key in [("obb", "xywhr"), ("pose", "keypoint_confidence")]:
        np.testing.assert_allclose(read_column(task, key), getattr(build_detections(task), key), atol=1e-5)


@pytest.mark.parametrize(("task", "iou_type"), [("segment", "segm"), ("pose", "keypoints"), ("obb", "segm")])
def test_pycocotools_gives_coco_results_a_perfect_score(task, iou_type):
    detections, category_id = build_detections(task), int(task == "pose")
    annotations = [{"bbox": [0, 0, 9, 9], "area": 20, "iscrowd": 0, "num_keypoints": 17} for _ in range(3)]
    for index, annotation in enumerate(annotations):
        annotation |= {"id": index + 1, "image_id": 1, "category_id": category_id}
        if task == "pose":
            annotation["keypoints"] = np.insert(detections.keypoints[index], 2, 2, axis=1).ravel().tolist()
        elif task == "obb":
            x, y, width, height, angle = detections.xywhr[index].tolist()
            corners = cv2.boxPoints(((x, y), (width, height), np.degrees(angle)))
            annotation["segmentation"] = [corners.ravel().tolist()]
        else:
            annotation["segmentation"] = coco_mask.encode(np.asfortranarray(build_masks()[index], np.uint8))
    truth, image = COCO(), {"id": 1, "width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1]}
    truth.dataset = {
        "info": {},
        "images": [image],
        "categories": [{"id": category_id}],
        "annotations": annotations,
    }
    truth.createIndex()
    save(task, "coco")
    evaluation = COCOeval(truth, truth.loadRes(OUTPUTS["coco"]), iou_type)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_a_non_finite_keypoint_is_missing_in_every_format():
    detections = build_detections("landmarks")[0]
    detections.keypoints[0, :2] = [(np.nan, 5), (-3, 80)]
    assert json.loads(save(detections, "coco"))[0]["keypoints"][:6] == [0, 0, 0, -3, 80, 1]
    assert save(detections, "csv").splitlines()[1].split(",")[9:13] == ["", "5.0", "-3.0", "80.0"]
    assert read_yolo_rows(detections)[0][5:9].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("task", "count"), [*zip(TASKS, [9, 10, 60, 19, 14], strict=True)], ids=TASKS)
def test_csv_has_the_columns_of_the_task_in_files_and_on_standard_output(task, count, capsys):
    text, detections = save(task, "csv"), build_detections(task)
    besra.save(FixedDetector(detections), ["0.png", "1.png"], format="csv")
    row = list(csv.DictReader(text.splitlines()))[1]
    assert capsys.readouterr().out == text and len(row) == count and None not in (*row, *row.values())
    if task == "segment":
        assert (coco_mask.decode(json.loads(row["mask"])) == build_masks()[1]).all()
    if task == "pose":
        actual = [float(row[f"keypoint_3_{x}"]) for x in ("x", "y", "confidence")]
        expected = [*detections.keypoints[1, 3], detections.keypoint_confidence[1, 3]]
        assert actual == pytest.approx(expected, abs=0.01)
    if task == "obb":
        assert [float(row[x]) for x in ("center_x", "width", "angle")] == [58, 30, 2]


def test_yolo_polygons_restore_holes_and_parts_and_omit_empty_masks():
    masks = build_masks()
    masks[2] = False
    detections = replace(build_detections("detect"), cropped_masks=besra.CroppedMasks.from_dense(masks))
    with pytest.warns(UserWarning, match=r"1\.png: a detection with an empty mask has no YOLO row"):
        rows = read_yolo_rows(detections)
    disk, ring = (fill_polygon(row[1:-1].reshape(-1, 2) * IMAGE_SIZE, masks.shape[1:]) for row in rows)
    assert (disk == masks[0]).all() and ring[masks[1]].all()
    assert (ring & ~masks[1]).sum() < 20  # the edges that join its parts


@pytest.mark.parametrize("length", [1, 5])
def test_a_pixel_or_a_line_has_a_yolo_polygon(length):
    masks = besra.CroppedMasks.from_crops([np.eye(length)], [(7, 9)])
    (row,) = read_yolo_rows(replace(build_detections("detect")[0], cropped_masks=masks))
    polygon = row[1:-1].reshape(3, 2) * IMAGE_SIZE
    assert (fill_polygon(polygon, IMAGE_SIZE[::-1]) == masks.to_dense(IMAGE_SIZE)).all()


@pytest.mark.parametrize(
    ("task", "shape"), [("segment", ""), ("obb", ""), ("pose", [17, 3]), ("landmarks", [5, 2])]
)
def test_yolo_results_are_read_as_labels(task, shape):
    detections, config = build_detections(task), Path("data.yaml")
    save(task, "yolo", [1])
    Path("labels/1.txt").rename("1.txt")
    config.write_text("names: [person]")
    if shape:
        with pytest.raises(besra.Error, match=r"1\.txt, line 1: .*kpt_shape"):
            read_dataset(config)
        config.write_text(f"names: [person]\nkpt_shape: {shape}")
    for dataset_task in ("detect", "pose" if shape else task):
        image = read_dataset(config, task=dataset_task).images[1]
        np.testing.assert_allclose(image.compute_xyxy(IMAGE_SIZE), detections.xyxy, atol=1.001)
    if shape:
        keypoints = np.array([x.keypoints for x in image.objects])
        np.testing.assert_allclose(keypoints[..., :2] * IMAGE_SIZE, detections.keypoints, atol=1e-3)
        assert (keypoints[..., 2] == detections.is_keypoint_visible).all()


@pytest.mark.parametrize("seed", range(5))
def test_polygons_have_the_vertices_of_opencv_contours(seed):
    mask = np.random.default_rng(seed).random((12, 15)) < 0.2 + 0.15 * seed
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    expected = {tuple(point) for contour in contours for point in contour[:, 0].tolist()}
    assert set(map(tuple, trace_polygon(mask).tolist())) == expected


def test_yolo_pose_and_obb_rows_have_the_layout_of_ultralytics():
    pose = build_detections("pose")[0]
    keypoints = np.dstack([pose.keypoints / IMAGE_SIZE, pose.keypoint_confidence]).ravel()
    expected = [0, 20.5 / 96, 40.5 / 64, 25 / 96, 25 / 64, *keypoints, 0.9]
    np.testing.assert_allclose(read_yolo_rows(pose)[0], expected, atol=1e-6)
    row = np.array(save(build_detections("obb")[2], "yolo", output="obb").split(), float)
    np.testing.assert_allclose(
        row[1:-1] * np.tile(IMAGE_SIZE, 4), [90, 24, 90, 16, 78, 16, 78, 24], atol=1e-3
    )


@pytest.mark.parametrize("format", OUTPUTS)
@pytest.mark.parametrize("task", TASKS[1:])
def test_a_resumed_job_matches_an_uninterrupted_one(task, format):
    expected = save(task, format, range(4), "expected")
    for count in (1, 2, 3):
        save(task, format, range(count), resume=True)
    assert save(task, format, range(4), resume=True) == expected


def test_a_csv_file_with_more_columns_resumes_after_truncation_at_any_byte():
    detections = build_detections("obb")[:2]
    expected = save(detections, "csv", [1, 2])
    for length in range(len(expected)):
        Path("out.csv").write_text(expected[:length])
        assert save(detections, "csv", [1, 2], resume=True) == expected


def test_a_mask_longer_than_the_csv_field_limit_resumes():
    masks = besra.CroppedMasks.from_dense([np.indices((501, 500)).sum(0) % 2])
    detections = replace(build_detections("detect")[0], image_size=(500, 501), cropped_masks=masks)
    expected = save(detections, "csv", [1, 2])
    assert (
        len(expected) > 2 * csv.field_size_limit()
        and save(detections, "csv", [1, 2], resume=True) == expected
    )


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("format", ["csv", "yolo"])
def test_an_output_without_keypoints_resumes_in_its_layout(format, count):
    """Commit 432bef8 wrote only the boxes of a face detector."""
    expected = save("detect", format, range(4), "expected")
    save("detect", format, range(count))
    with pytest.warns(UserWarning, match="keypoints are omitted"):
        assert save("landmarks", format, range(4), resume=True) == expected


def test_a_csv_file_with_other_columns_is_refused_without_loss():
    expected = save("obb", "csv")
    with pytest.raises(besra.Error, match="other columns"):
        save("segment", "csv", range(3), resume=True)
    assert Path("out.csv").read_text() == expected
    Path("out.csv").write_text(expected.replace("angle\n", "angle,notes\n"))
    with pytest.raises(besra.Error, match=r"out\.csv"):
        save("obb", "csv")


@pytest.mark.parametrize("task", TASKS)
def test_ground_truth_labels_are_not_resumed(task):
    rows = [line.rsplit(" ", 1)[0] for line in save(task, "yolo").splitlines()]
    Path("labels/1.txt").write_text("\n".join(rows))
    with pytest.raises(besra.Error, match="these labels are not results"):
        save(task, "yolo", resume=True)
