"""Mask, keypoint and rotated AP. The labels are synthetic: a small model's own detections, displaced."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import besra
from besra.datasets import Dataset, LabeledObject
from besra.evaluation.class_matching import match_classes
from besra.evaluation.similarity import KeypointMetric
from tests.support.small_tasks import KEYPOINT_SHAPE, TaskBuilder, create_metadata
from tests.support.small_yolo import CLASS_COUNT

pytestmark = [pytest.mark.filterwarnings("error::UserWarning", "ignore::besra.TruncationWarning")]

IMAGE_SIZE = WIDTH, HEIGHT = 120, 90
IMAGE_IDS = (3, 1, 2)
NAMES = [f"class {class_id}" for class_id in range(CLASS_COUNT)]
KEYPOINT_COUNT = KEYPOINT_SHAPE[0]


class UnbiasedBuilder(TaskBuilder):
    """Without biases, the best class depends on the image."""

    def add_feature_map(self, channels, stride):
        feature_map = super().add_feature_map(channels, stride)
        self.operands[self.nodes[-1].input[2]][:] = 0
        return feature_map


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = {task: tmp_path_factory.mktemp(task) / "model.onnx" for task in ("segment", "pose", "obb")}
    for task, path in paths.items():
        net = UnbiasedBuilder()
        path.write_bytes(net.to_files(*net.add_yolov8_outputs(task), **create_metadata(task))[path.name])
    return paths


@pytest.fixture(scope="module")
def detectors(models):
    return {task: besra.Detector(path, confidence=0.001, threads=1) for task, path in models.items()}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "images").mkdir()
    for image_id in IMAGE_IDS:
        pixels = np.random.default_rng(image_id).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).resize(IMAGE_SIZE).save(tmp_path / f"images/{image_id}.png")
    return tmp_path


def derive_annotations(detector, directory, build_fields):
    """Label some of each image's detections. `build_fields` gives an annotation's shape."""
    rng, annotations = np.random.default_rng(0), []
    for image_id in IMAGE_IDS:
        detections = detector(directory / f"images/{image_id}.png")
        is_near = (abs(detections.xyxy.reshape(-1, 2, 2) / IMAGE_SIZE - 0.5) < 0.8).all((1, 2))
        for row in rng.permutation(np.flatnonzero(is_near))[:16].tolist():
            detection, index = detections[row], len(annotations)
            x1, y1, x2, y2 = (detection.xyxy[0] + rng.uniform(-1, 0, 4) * [1, 1, -1, -1]).tolist()
            annotation = {"id": index + 1, "image_id": image_id, "category_id": int(detection.class_id[0])}
            annotation |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append(annotation | build_fields(detection, index, rng))
    return annotations


def build_polygon(detection, index, rng):
    contours, _ = cv2.findContours(np.uint8(detection.mask[0]), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    points = max(contours, key=len, default=np.zeros((0, 2))).reshape(-1, 2) + 0.5
    return {"segmentation": [(points if len(points) > 2 else detection.corners[0, :3]).ravel().tolist()]}


def build_segmentation(detection, index, rng):
    """Cycle through compressed RLE, polygons of two parts, and uncompressed RLE with some crowds."""
    mask = detection.mask[0] & (rng.random((HEIGHT, WIDTH)) > rng.uniform(0, 0.5))
    if index % 3 == 0:
        rle = coco_mask.encode(np.asfortranarray(mask))
        return {"segmentation": rle | {"counts": rle["counts"].decode()}}
    if index % 3 == 1:
        return {"segmentation": [*build_polygon(detection, index, rng)["segmentation"], [0, 0, 3, 0, 0, 3]]}
    starts = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    counts = np.diff([0, *starts, mask.size]).tolist()
    return {"segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}, "iscrowd": int(index % 4 == 0)}


def build_keypoints(detection, index, rng):
    points = (detection.keypoints[0] + rng.normal(0, rng.uniform(0, 4), (KEYPOINT_COUNT, 2))).clip(
        1, IMAGE_SIZE
    )
    visibility = rng.integers(0, 3, (KEYPOINT_COUNT, 1)) * (index % 7 > 0)
    keypoints = np.hstack([points * (visibility > 0), visibility])
    return {"keypoints": keypoints.ravel().tolist(), "num_keypoints": int(np.count_nonzero(visibility))}


def build_quadrilateral(detection, index, rng):
    corners = detection.corners[0] + rng.uniform(-0.1, 0.1, (4, 2)) * detection.xywhr[0, 2:4].min()
    (x, y), (width, height) = corners.min(0).tolist(), np.ptp(corners, axis=0).tolist()
    return {"segmentation": [corners.ravel().tolist()], "bbox": [x, y, width, height]}


def write_coco(directory, annotations):
    images = [{"id": x, "file_name": f"{x}.png", "width": WIDTH, "height": HEIGHT} for x in IMAGE_IDS]
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (path := directory / "labels.json").write_text(json.dumps(content))
    return path


def write_text_labels(directory, annotations, format_row):
    directory.mkdir(exist_ok=True)
    for image_id in IMAGE_IDS:
        rows = (format_row(x) for x in annotations if x["image_id"] == image_id)
        (directory / f"{image_id}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def write_yolo(directory, annotations, get_values, settings=""):
    write_text_labels(directory / "labels", annotations, lambda x: [x["category_id"], *get_values(x)])
    (directory / "data.yaml").write_text(f"names: {NAMES}\n{settings}")
    return directory


def normalize_polygon(annotation):
    return (np.reshape(annotation["segmentation"], (-1, 2)) / IMAGE_SIZE).ravel()


def normalize_box(annotation):
    corner, size = np.reshape(annotation["bbox"], (2, 2)) / IMAGE_SIZE
    return [*(corner + size / 2), *size]


def create_reference(detector, labels, iou_type, **parameters):
    """Return pycocotools' evaluator for `labels` and the results file that besra writes."""
    if not (results := labels.with_name("results.json")).exists():
        besra.save(detector, labels.with_name("images"), results)
    reference = COCOeval(ground_truth := COCO(labels), ground_truth.loadRes(str(results)), iou_type)
    vars(reference.params).update(parameters)
    return reference


def assert_equals_reference(scores, reference):
    reference.evaluate()
    reference.accumulate()
    precision = reference.eval["precision"][:, :, :, 0, -1]
    category_ids = np.flatnonzero(precision[0, 0] >= 0).tolist()
    assert [x.category_id for x in scores.classes] == category_ids and len(category_ids) > 1
    assert 0.001 < scores.map < scores.map50 < 1
    precision = precision[:, :, category_ids]
    expected = [precision.mean(), precision[0].mean(), precision[5].mean(), *precision.mean((0, 1))]
    actual = [scores.map, scores.map50, scores.map75, *(x.ap for x in scores.classes)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_mask_ap_equals_pycocotools(detectors, directory):
    detector = detectors["segment"]
    labels = write_coco(directory, derive_annotations(detector, directory, build_segmentation))
    threshold = float(detector(directory / "images/1.png").confidence[40]) + 2e-5
    scores = besra.evaluate(detector, labels, threshold=threshold)
    assert (scores.metric, scores.box.metric, scores.box.box) == ("mask", "box", scores.box)
    assert_equals_reference(scores.box, create_reference(detector, labels, "bbox"))
    assert_equals_reference(scores, reference := create_reference(detector, labels, "segm"))
    for score in scores.classes:
        images = [x for x in reference.evalImgs if x and x["category_id"] == score.category_id]
        is_match = np.concatenate(
            [
                x["dtMatches"][0][(np.array(x["dtScores"]) > threshold) & (x["dtIgnore"][0] == 0)] > 0
                for x in images
                if x["aRng"] == [0, 1e10]
            ]
        )
        assert score.precision == is_match.sum() / max(1, len(is_match))
        assert score.recall == is_match.sum() / score.objects


def test_yolo_polygons_equal_coco_polygons(detectors, directory):
    annotations = derive_annotations(detector := detectors["segment"], directory, build_polygon)
    for annotation in annotations:  # away from the rounding boundaries of the rasterizer
        annotation["segmentation"] = (np.array(annotation["segmentation"]) + 0.01).tolist()
    scores = besra.evaluate(detector, write_yolo(directory, annotations, normalize_polygon))
    assert_equals_reference(scores, create_reference(detector, write_coco(directory, annotations), "segm"))


def test_keypoint_ap_equals_pycocotools(detectors, directory):
    annotations = derive_annotations(detector := detectors["pose"], directory, build_keypoints)
    annotations[7]["iscrowd"] = 1
    labels, sigmas = write_coco(directory, annotations), np.full(KEYPOINT_COUNT, 1 / KEYPOINT_COUNT)
    scores = besra.evaluate(detector, labels)
    assert scores.metric == "keypoint"
    assert_equals_reference(scores, create_reference(detector, labels, "keypoints", kpt_oks_sigmas=sigmas))
    assert_equals_reference(scores.box, create_reference(detector, labels, "bbox"))


@pytest.mark.parametrize("value_count", [2, 3])
def test_yolo_keypoints_use_the_sigmas_of_the_yaml_file(detectors, directory, value_count):
    def normalize_row(annotation):
        keypoints = np.reshape(annotation["keypoints"], (-1, 3)) / [*IMAGE_SIZE, 1]
        return [*normalize_box(annotation), *keypoints[:, :value_count].ravel()]

    annotations = derive_annotations(detector := detectors["pose"], directory, build_keypoints)
    sigmas = np.linspace(0.1, 0.4, KEYPOINT_COUNT)
    settings = f"kpt_shape: [{KEYPOINT_COUNT}, {value_count}]\nkpt_oks_sigmas: {sigmas.tolist()}"
    scores = besra.evaluate(detector, write_yolo(directory, annotations, normalize_row, settings))
    labels = write_coco(directory, [x | {"area": 0.53 * x["area"]} for x in annotations])
    assert_equals_reference(scores, create_reference(detector, labels, "keypoints", kpt_oks_sigmas=sigmas))


def test_17_keypoints_have_cocos_sigmas():
    keypoints = np.ones((17, 3))
    detections = besra.Detections(
        [[0, 0, 9, 9]], [1], [0], (9, 9), keypoints=[np.add(keypoints[:, :2], [3, 4])]
    )
    labeled = LabeledObject("", 0, (0, 0, 9, 9), keypoints=keypoints, keypoint_count=17, area=100)
    sigmas = COCOeval(iouType="keypoints").params.kpt_oks_sigmas
    actual = KeypointMetric(()).compute_similarities(detections, [labeled], np.ones(2))
    assert actual.item() == pytest.approx(np.exp(-25 / (2 * 100 * (2 * sigmas) ** 2)).mean())
    detections.keypoints[0, 0, 1] = np.nan
    assert 0 < KeypointMetric(()).compute_similarities(detections, [labeled], np.ones(2)).item() < 1


def create_rotated_reference(detector, labels):
    """Return pycocotools' matcher with OpenCV's polygon IoU. A crowd stands for a difficult object."""

    def compute_iou(*annotations):
        first, second = (np.float32(x["segmentation"]).reshape(4, 2) for x in annotations)
        intersection, _ = cv2.intersectConvexConvex(first, second)
        return intersection / (cv2.contourArea(first) + cv2.contourArea(second) - intersection)

    def compute_ious(*key):
        detected = sorted(reference._dts[key], key=lambda x: -x["score"])
        return np.array([[compute_iou(x, y) for y in reference._gts[key]] for x in detected])

    reference = create_reference(detector, labels, "bbox", maxDets=[300])
    reference.computeIoU = compute_ious
    return reference


def test_rotated_ap_equals_pycocotools_with_opencvs_iou(detectors, directory):
    annotations = derive_annotations(detector := detectors["obb"], directory, build_quadrilateral)
    reference = create_rotated_reference(detector, labels := write_coco(directory, annotations))
    for data in (labels, write_yolo(directory, annotations, normalize_polygon)):
        assert_equals_reference(scores := besra.evaluate(detector, data), reference)
        assert_equals_reference(scores.box, create_reference(detector, labels, "bbox"))
    annotations = [x | {"iscrowd": int(x["id"] % 4 == 0)} for x in annotations]
    write_text_labels(
        directory / "labelTxt",
        annotations,
        lambda x: [*x["segmentation"][0], f"class-{x['category_id']}", x["iscrowd"]],
    )
    scores = besra.evaluate(detector, directory / "labelTxt")
    classes = [x._replace(category_id=int(x.label[-1])) for x in sorted(scores.classes)]
    reference = create_rotated_reference(detector, write_coco(directory, annotations))
    assert_equals_reference(replace(scores, classes=classes), reference)


def test_dota_needs_the_models_class_names():
    with pytest.raises(besra.Error, match="only by name"):
        match_classes(None, [0, 1], Dataset([], {0: "ship", 1: "plane"}, [], has_ids=False))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("segment", r"not mask AP: 48 of 48 objects have no mask .*1\.txt, line 1"),
        ("pose", "not keypoint AP: no object has labeled keypoints"),
        ("obb", "not rotated AP: 48 of 48 objects have no polygon of four points"),
    ],
)
def test_box_labels_give_box_ap_and_a_warning(detectors, directory, task, message):
    annotations = derive_annotations(detectors[task], directory, lambda *_: {})
    with pytest.warns(UserWarning, match=message):
        scores = besra.evaluate(detectors[task], write_yolo(directory, annotations, normalize_box))
    assert scores.metric == "box" and scores.box is scores and scores.map > 0


def test_oriented_boxes_as_masks_cause_a_warning(detectors, directory):
    annotations = derive_annotations(detectors["obb"], directory, build_quadrilateral)
    with pytest.warns(UserWarning, match="every polygon has four points"):
        assert besra.evaluate(detectors["segment"], write_coco(directory, annotations)).metric == "mask"


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        (
            "segment",
            {"segmentation": {"size": [2, 3], "counts": [6]}},
            r"size is \[2, 3\], but .* \[90, 120\]",
        ),
        ("segment", {"segmentation": [[0, 0, 1e9, 0, 0, 9]]}, "far outside"),
        ("pose", {"keypoints": [1, 1, 2]}, "has 1 keypoints, but the model predicts 5"),
    ],
)
def test_labels_that_do_not_fit_are_rejected(detectors, directory, task, fields, message):
    labels = write_coco(directory, derive_annotations(detectors[task], directory, lambda *_: fields))
    with pytest.raises(besra.Error, match=rf"labels\.json: annotations\[\d+\]: .*{message}"):
        besra.evaluate(detectors[task], labels)


def test_exact_keypoints_of_over_20_objects_have_map_1(detectors, directory):
    detections = detectors["pose"](directory / "images/1.png")
    for image_id in (2, 3):
        (directory / f"images/{image_id}.png").unlink()
    detections = detections[detections.class_id == np.bincount(detections.class_id).argmax()][:30]
    points = np.insert(detections.keypoints / IMAGE_SIZE, 2, 2, axis=2).reshape(30, -1)
    annotations = [{"image_id": 1, "category_id": detections.class_id[0], "row": row} for row in points]
    data = write_yolo(directory, annotations, lambda x: [0.5, 0.5, 0.2, 0.2, *x["row"]], "kpt_shape: [5, 3]")
    assert besra.evaluate(detectors["pose"], data).map == pytest.approx(1)


@pytest.mark.parametrize(
    ("task", "build_fields"),
    [("segment", build_segmentation), ("pose", build_keypoints), ("obb", build_quadrilateral)],
)
def test_no_detections_score_0(detectors, directory, task, build_fields):
    labels = write_coco(directory, derive_annotations(detectors[task], directory, build_fields))
    scores = besra.evaluate(detectors[task], labels, confidence=1)
    assert scores.metric != "box" and (scores.map, scores.box.map, scores.classes[0].recall) == (0, 0, 0)


def test_the_command_prints_both_metrics(run_command, models, detectors, directory):
    labels = write_coco(directory, derive_annotations(detectors["segment"], directory, build_segmentation))
    scores, plot = besra.evaluate(detectors["segment"], labels), directory / "curves.svg"
    status, output, _ = run_command(
        "eval", labels, "--model", models["segment"], "--threads", 1, "--plot", plot
    )
    header, row, *_, mask_means, box_means = (" ".join(line.split()) for line in output.splitlines())
    assert (status, header) == (0, "class objects precision recall mask AP50 mask AP box AP50 box AP")
    assert row.endswith(
        " ".join(f"{x.classes[0].ap50:.3f} {x.classes[0].ap:.3f}" for x in (scores, scores.box))
    )
    assert mask_means.startswith(f"mask mAP {scores.map:.3f}") and "Mask AP at IoU 0.5" in plot.read_text()
    assert box_means.startswith(f"box mAP {scores.box.map:.3f}")
