"""cv.dnn's functions, compared with OpenCV 4's."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import besra
from besra.cv import dnn

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


def make_random_image(size, channels=3, dtype=np.uint8):
    shape = (*size[::-1], channels)[: 3 if channels else 2]
    return np.random.default_rng(0).integers(0, 256, shape).astype(dtype)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_constants_match_opencv():
    names = [name for name in dir(cv2.dnn) if isinstance(getattr(cv2.dnn, name), int)]
    assert {name: getattr(dnn, name) for name in names} == {name: getattr(cv2.dnn, name) for name in names}


@pytest.mark.parametrize("channels", [0, 1, 3, 4])
@given(
    SIZES, SIZES | st.none(), st.sampled_from([None, 127.5, (104.3, 7, 123, 9)]), st.booleans(), st.booleans()
)
def test_blob_is_bit_identical_to_opencv(channels, image_size, size, mean, swap, crop):
    arguments = make_random_image(image_size, channels), 1 / 127.5, size, mean, swap, crop
    assert_identical(dnn.blobFromImage(*arguments), cv2.dnn.blobFromImage(*arguments))


@pytest.mark.parametrize("size", [(300, 300), (384, 288), (768, 576), (1000, 700)])
@pytest.mark.parametrize("crop", [False, True])
def test_blob_from_contiguous_and_strided_frames(size, crop, target):
    frame = make_random_image((768, 576))
    for image in (frame, frame[:300, :300], frame[9:400, 30:500], frame[::-1, ::2, ::-1]):
        assert_identical(
            *(module.blobFromImage(image, 0.00392, size, swapRB=True, crop=crop) for module in (dnn, cv2.dnn))
        )


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.float32, 3), (np.float64, 3), (np.float32, 0), (np.float32, 4)]
)
@pytest.mark.parametrize("size", [None, (31, 77)])
@pytest.mark.parametrize("crop", [False, True])
def test_blob_from_float_image(dtype, channels, size, crop, target):
    arguments = make_random_image((50, 40), channels, dtype) / 255, 2.0, size, (0.1, 0.2, 0.3), True, crop
    actual, expected = dnn.blobFromImage(*arguments), cv2.dnn.blobFromImage(*arguments)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, strict=True)


def test_batches_uint8_blobs_and_images_from_blob():
    images = [make_random_image((50, 40)), make_random_image((33, 61))]
    for options in ({}, {"size": (20, 30), "ddepth": cv2.CV_8U, "swapRB": True}):
        assert_identical(dnn.blobFromImages(images, **options), cv2.dnn.blobFromImages(images, **options))
    blob = dnn.blobFromImages(images)
    for planes in (blob, blob[:, :1].copy()):
        assert_identical(dnn.imagesFromBlob(planes), cv2.dnn.imagesFromBlob(planes))


@pytest.mark.parametrize("mode", [dnn.DNN_PMODE_NULL, dnn.DNN_PMODE_CROP_CENTER, dnn.DNN_PMODE_LETTERBOX])
@pytest.mark.parametrize("layout", [dnn.DNN_LAYOUT_NCHW, dnn.DNN_LAYOUT_NHWC])
@pytest.mark.parametrize("size", [(101, 57), (40, 133)])
def test_blob_with_params(mode, layout, size):
    results = []
    for module in (dnn, cv2.dnn):
        param = module.Image2BlobParams(
            (0.1, 0.2, 0.3), (64, 48), (10, 20, 30), swapRB=True, datalayout=layout
        )
        param.paddingmode, param.borderValue = mode, (114, 5, 200)
        rects = param.blobRectsToImageRects([(3, 4, 10, 11), (30, 20, 25, 9)], size)
        assert param.blobRectToImageRect((3, 4, 10, 11), size) == tuple(rects[0])
        results.append((module.blobFromImageWithParams(make_random_image(size), param), rects))
    assert_identical(*results)


def test_a_thin_image_is_letterboxed():
    param = dnn.Image2BlobParams(size=(8, 8), mode=dnn.DNN_PMODE_LETTERBOX)
    blob = dnn.blobFromImageWithParams(np.full((1, 1000, 3), 9, np.uint8), param)
    assert blob[0, 0, :, 0].tolist() == [0, 0, 0, 9, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "image is None"),
        ((np.zeros((0, 4, 3), np.uint8),), "has shape"),
        ((make_random_image((4, 4), 2),), "1, 3 or 4 channels"),
        ((make_random_image((4, 4)), 1, (0, 3)), "size must be positive"),
        ((make_random_image((4, 4)), 1, 300), "two integers"),
        ((make_random_image((4, 4)), 1, None, [1] * 5), "at most 4"),
        ((make_random_image((4, 4)), 2, None, None, False, False, cv2.CV_8U), "no scale or mean"),
    ],
)
def test_blob_errors_name_the_cause(arguments, message):
    with pytest.raises(besra.Error, match=message):
        dnn.blobFromImage(*arguments)


def make_overlapping_boxes(count=150):
    """Return heavily overlapping boxes, scores with ties, and class ids."""
    rng = np.random.default_rng(1)
    boxes = np.hstack([rng.integers(0, 40, (count, 2)), rng.integers(31, 60, (count, 2))])
    return boxes, rng.integers(0, 50, count) / 50, rng.integers(0, 3, count)


@pytest.mark.parametrize("options", [(0.3, 0.45), (0, 0.7, 1, 20), (0.1, 0.9, 0.93), (1, 0.5)])
def test_nms_matches_opencv(options):
    boxes, scores, class_ids = make_overlapping_boxes()
    rotated = [((x, y), (w, 110 - w), 7.0 * h) for x, y, w, h in boxes.tolist()]
    for name, arguments in [
        ("NMSBoxes", (boxes.tolist(), scores.tolist())),
        ("NMSBoxes", (boxes.astype(np.float32) / 7, scores.astype(np.float32))),
        ("NMSBoxes", ([], [])),
        ("NMSBoxesBatched", (boxes.tolist(), scores.tolist(), class_ids.tolist())),
        ("NMSBoxesRotated", (rotated, scores.tolist())),
    ]:
        assert_identical(*(getattr(module, name)(*arguments, *options) for module in (dnn, cv2.dnn)))


@pytest.mark.parametrize("options", [(0.1, 0.3), (0.2, 0.4, 5, 0.8), (0.05, 0.45, 0, 0.5, 1)])
def test_soft_nms_matches_opencv(options):
    boxes, scores, _ = make_overlapping_boxes()
    actual, expected = (
        module.softNMSBoxes(boxes.tolist(), scores.tolist(), *options) for module in (dnn, cv2.dnn)
    )
    assert_identical(actual[1], expected[1])
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5, strict=True)
    assert dnn.softNMSBoxes([], [], *options) == ((), ())


def test_nms_at_its_thresholds():
    assert dnn.NMSBoxes([[0, 0, 10, 10], [0, 0, 10, 3]], [0.9, 0.8], 0.5, 0.3).tolist() == [0, 1]
    assert dnn.NMSBoxes([[0, 0, 10, 10]], [0.3], 0.3, 0.5) == ()
    with pytest.raises(besra.Error, match="1 boxes but 2 scores"):
        dnn.NMSBoxes([[0, 0, 10, 10]], [0.3, 0.4], 0, 0.5)


def test_nms_does_not_reproduce_opencv_bugs():
    arguments = [0.9, 0.8], 0.1, 0.4
    for kept in (
        dnn.NMSBoxesBatched([[0, 0, 10, 10], [-11, -11, 10, 10]], arguments[0], [0, 1], *arguments[1:]),
        dnn.NMSBoxesRotated([((50, 50), (100, 100), 0), ((50, 50), (10, 10), 0)], *arguments),
        dnn.NMSBoxes([[0, 0, 0, 0], [90, 90, 0, 0]], *arguments),
        dnn.NMSBoxes([[np.nan] * 4, [0, 0, 10, 10]], *arguments),
    ):
        assert kept.tolist() == [0, 1]
