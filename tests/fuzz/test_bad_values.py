"""Invalid arguments and damaged image, video, label and HOG files raise only `besra.Error`."""

import io
import os

import numpy as np
import pytest
from PIL import Image

import besra
from besra import cv, hog, ops
from besra.cv import dnn
from besra.media.images import read_image
from tests.fuzz import files as fuzz_files
from tests.fuzz import settings as fuzz_settings
from tests.fuzz import values as fuzz_values
from tests.fuzz.processes import run_python

DETECTIONS = besra.Detections(fuzz_values.BOXES, fuzz_values.SCORES, fuzz_values.CLASSES, (48, 40))


@pytest.mark.linux
@pytest.mark.parametrize(
    ("fuzzer", "every"),
    [(fuzz_values, 11), (fuzz_settings, 1), (fuzz_files, 29)],
    ids=["values", "settings", "files"],
)
def test_each_case_runs_or_is_refused(fuzzer, every):
    result = run_python("-m", fuzzer.__name__, "", every)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    assert [line for line in result.stdout.splitlines() if "\tFAILED" in line] == []
    assert result.stdout.count("\tran") > 200 and result.stdout.count("\trefused") > 200


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hog.group_rectangles([[0.1, 0.2, 0.5, 0.5]] * 3), "integer pixel coordinates"),
        (lambda: hog.group_rectangles([[0, 0, 5, 5]] * 3, eps=[]), "eps cannot be"),
        (lambda: hog.Model(window=16, weights=np.full(37, 1e39)), "weights must be finite"),
        (lambda: hog.Model(window=16, block_stride=512), "block_stride"),
        (lambda: cv.HOGDescriptor().compute(fuzz_values.IMAGE, locations=[[0.5, 0.5]]), "integer pixel"),
        (lambda: dnn.NMSBoxes([[0, 0, 5, 5]], [1], np.nan, 0.5), "score_threshold cannot be nan"),
        (lambda: dnn.blobFromImage(fuzz_values.IMAGE, mean=np.nan), "finite"),
        (
            lambda: dnn.blobFromImageWithParams(fuzz_values.IMAGE, dnn.Image2BlobParams(mode=7)),
            "padding mode",
        ),
        (lambda: dnn.blobFromImage(np.broadcast_to(np.uint8(0), (1, 2**24 + 1))), "width and height may be"),
        (lambda: DETECTIONS[DETECTIONS.label == "0"], "np.isin"),
        (lambda: besra.Detector("yolox-xxl"), "see `besra models`"),
        (lambda: besra.load("yolox-xxl"), "see `besra models`"),
        (lambda: besra.Detector("yolox-xxl.onnx"), "check the path"),
        (lambda: besra.Detector().profile(fuzz_values.IMAGE, runs=0), "runs must be a positive"),
        (lambda: besra.Detector().stream("a.jpg", on_error="skip"), "on_error must be a function"),
        (lambda: ops.prior_boxes((2**20, 2**20), (9, 9), min_size=4), "the limit is"),
    ],
)
def test_input_that_would_give_a_wrong_result_is_refused(call, message):
    with pytest.raises(besra.Error, match=message):
        call()


@pytest.mark.linux
def test_saving_keeps_a_files_permissions_and_writes_into_a_pipe(tmp_path):
    (path := tmp_path / "private.json").touch(0o600)
    (model := hog.Model()).save(path)
    read_fd, write_fd = os.pipe()
    model.save(f"/dev/fd/{write_fd}")
    assert path.stat().st_mode & 0o777 == 0o600 and os.read(read_fd, 2**16) == path.read_bytes()


def test_invalid_save_arguments_leave_the_output_intact(tmp_path):
    Image.fromarray(fuzz_values.IMAGE).save(image_path := tmp_path / "a.png")
    (path := tmp_path / "earlier.csv").write_text("results")
    for detector, invalid_options in [
        ("yolox-nano", {}),
        (besra.Detector(), {"on_error": True}),
        (besra.Detector(), {"inputs": str(path)}),
    ]:
        with pytest.raises(besra.Error):
            besra.save(detector, image_path, path, **invalid_options)
    assert path.read_text() == "results"


def test_annotate_takes_either_order_of_channels():
    bgr = fuzz_values.IMAGE
    assert besra.annotate(bgr[..., ::-1].copy(), DETECTIONS, color="rgb") == besra.annotate(bgr, DETECTIONS)


def test_exif_orientation_applies_despite_malformed_tags():
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker"})
    Image.fromarray(fuzz_values.IMAGE).save(file := io.BytesIO(), "JPEG", exif=exif)
    as_resolution = file.getvalue().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")  # which must be numeric
    assert as_resolution != file.getvalue() and read_image(as_resolution).shape == (48, 40, 3)


def test_a_detection_model_gives_no_box_for_an_overflow():
    model = dnn.DetectionModel(dnn.readNetFromDarknet(fuzz_values.REGION_CFG))
    assert len(model.detect(np.ones((8, 8, 3), np.float32), 0.1)[2]) == 64
    assert model.detect(np.full((8, 8, 3), 255, np.float32), 0.1) == ((), (), ())


def test_a_non_finite_keypoint_is_not_drawn():
    def draw_keypoints(*points):
        box = np.float32([[0, 0, 190, 190]]), np.float32([0.9]), np.array([0])
        detections = besra.Detections(*box, (200, 200), keypoints=np.float32([points]))
        return np.asarray(besra.annotate(np.zeros((200, 200, 3), np.uint8), detections))

    assert draw_keypoints((90, 90))[90, 90].any()
    np.testing.assert_array_equal(
        draw_keypoints((50, np.nan), (np.inf, 50), (90, 90)), draw_keypoints((90, 90))
    )
