"""Masks, keypoints and oriented boxes on every path from a source to `Detections`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image

import besra
import besra.cv
from tests.support.small_tasks import build_task_model

IMAGE = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8).repeat(10, 0).repeat(10, 1)
RECORD_KEYS = {"segment": "mask", "pose": "keypoint_confidence", "obb": "xywhr"}


@pytest.fixture(scope="module", params=RECORD_KEYS)
def model_path(request, tmp_path_factory):
    (content,) = build_task_model(request.param).values()
    (path := tmp_path_factory.mktemp("models") / f"{request.param}.onnx").write_bytes(content)
    return path


@pytest.fixture(scope="module")
def detector(model_path):
    return besra.Detector(model_path, threads=1)


@pytest.fixture(scope="module")
def expected(detector, model_path):
    records = detector(IMAGE).records()
    assert RECORD_KEYS[model_path.stem] in records[1]
    return records


def save_image(path, image=IMAGE, **options):
    Image.fromarray(image[..., ::-1]).save(path, **options)
    return path


def test_lists_threads_and_copies_equal_a_single_call(detector, expected):
    images = [IMAGE, IMAGE[:50], IMAGE] * 2
    with ThreadPoolExecutor(3) as pool:
        for results in (detector(images), list(pool.map(detector, images))):
            assert [x.records() for x in results] == [expected, detector(IMAGE[:50]).records(), expected] * 2
    assert pickle.loads(pickle.dumps(detector))(IMAGE).records() == expected


def test_a_stream_applies_exif_orientation(detector, expected, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paths = save_image(tmp_path / "a.png"), save_image(tmp_path / "b.png", np.rot90(IMAGE), exif=exif)
    results = list(detector.stream(paths))
    assert [x.records() for x in results] == [expected] * 2
    assert pickle.loads(pickle.dumps(results[1][:1])).records() == expected[:1]


def test_strided_and_gray_frames_equal_packed_ones(detector, expected):
    padded = np.pad(IMAGE, [(3, 3), (5, 5), (0, 1)])[3:-3, 5:-5]
    for view in (padded, np.asfortranarray(IMAGE), IMAGE[::-1].copy()[::-1]):
        assert detector(view).records() == expected
    assert detector(IMAGE[..., 0]).records() == detector(IMAGE[..., [0, 0, 0]]).records()


@pytest.mark.parametrize("confidence", [0.25, 1])
def test_tiles_keep_every_field(model_path, expected, confidence):
    detector = besra.Detector(model_path, confidence=confidence, tile=64, max_detections=1000, threads=1)
    detections = detector(IMAGE)
    assert getattr(detections, RECORD_KEYS[model_path.stem]) is not None
    assert [x.keys() for x in detections.records()[:1]] == [expected[0].keys()] * (confidence < 1)
    corners = detections.corners
    np.testing.assert_allclose(detections.xyxy, np.hstack([corners.min(1), corners.max(1)]), atol=1e-3)
    assert detector.profile(IMAGE, runs=1)[-1][0].name == "merge tiles"


@pytest.mark.parametrize("confidence", [0.25, 1])
def test_parquet_rows_equal_the_records(model_path, expected, confidence, tmp_path):
    table = besra.ray.Detect(besra.Detector(model_path, confidence=confidence, threads=1))(
        {"image": [IMAGE[..., ::-1]]}
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (rows,) = pyarrow.parquet.read_table(tmp_path / "a.parquet")["detections"].to_pylist()
    for row, record in zip(rows, expected if confidence < 1 else [], strict=True):
        assert {key for key, value in row.items() if value is not None} == record.keys()
        for key, value in record.items():
            assert row[key] == (value if key in ("label", "mask") else np.float32(value).tolist())


def test_opencv_detection_model_rejects_these_models(model_path):
    with pytest.raises(besra.Error, match=r"use besra\.Detector"):
        besra.cv.dnn.DetectionModel(str(model_path)).detect(IMAGE)
