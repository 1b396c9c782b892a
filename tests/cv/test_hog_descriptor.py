"""`besra.cv.HOGDescriptor`, compared with OpenCV 4's."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import besra
from besra import cv, hog
from besra.hog.scanner import get_scanner
from tests.support.engine import run_python


@pytest.fixture(autouse=True)
def one_opencv_thread():
    """With several threads, OpenCV can pair a rectangle with another rectangle's score."""
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(-1)


@pytest.fixture(scope="module")
def images(shared):
    video = cv2.VideoCapture(str(shared / "images/video/768x576.avi"))
    frames = [video.read()[1] for _ in range(61)]
    stills = [
        cv2.imread(str(shared / "images/photos" / name)) for name in ("street_pedestrians.png", "person.jpg")
    ]
    return [*stills, frames[0], frames[60]]


def create_descriptors(*arguments, weights=None):
    descriptors = cv.HOGDescriptor(*arguments), cv2.HOGDescriptor(*arguments)
    for descriptor in descriptors:
        descriptor.setSVMDetector(
            cv2.HOGDescriptor_getDefaultPeopleDetector() if weights is None else weights
        )
    return descriptors


def assert_results_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert type(a) is type(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4, strict=True)


def test_built_in_detectors_match_opencv():
    np.testing.assert_array_equal(
        cv.HOGDescriptor_getDefaultPeopleDetector(), cv2.HOGDescriptor_getDefaultPeopleDetector(), strict=True
    )
    np.testing.assert_array_equal(
        cv.HOGDescriptor.getDaimlerPeopleDetector(), cv2.HOGDescriptor.getDaimlerPeopleDetector(), strict=True
    )
    names = [
        "winSize",
        "blockSize",
        "blockStride",
        "cellSize",
        "nbins",
        "winSigma",
        "gammaCorrection",
        "nlevels",
        "svmDetector",
    ]
    assert [getattr(cv.HOGDescriptor(), name) for name in names] == [
        getattr(cv2.HOGDescriptor(), name) for name in names
    ]


GEOMETRIES = [
    (),
    ((48, 96), (16, 16), (8, 8), (8, 8), 9),
    ((20, 20), (10, 10), (5, 5), (10, 10), 9, 1, -1, 0, 0.2, True, 64, True),
    ((36, 28), (18, 12), (6, 4), (6, 3), 13, 1, 2.5),
    ((32, 32), (8, 16), (12, 16), (4, 8), 24, 1, -1, 0, 0.2, True, 64, True),
]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("is_gray", [False, True])
def test_descriptors(images, target, poisoned_memory, geometry, is_gray):
    get_scanner.cache_clear()
    image = images[0][100:260, 200:372]  # OpenCV breaks ties differently past a multiple of 4 columns
    image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if is_gray else image.copy()
    besra_hog, cv2_hog = cv.HOGDescriptor(*geometry), cv2.HOGDescriptor(*geometry)
    crop = image[: besra_hog.winSize[1], : besra_hog.winSize[0]].copy()
    stride, corners = tuple(2 * n for n in besra_hog.blockStride), [(3, 5), (-8, -7), (900, 0), (41, 17)]
    padding = (0, 0) if besra_hog.blockStride != (8, 8) else (8, 8)
    for arguments in [(crop,), (image, stride), (image, besra_hog.blockStride, padding, corners)]:
        assert_results_close([besra_hog.compute(*arguments)], [cv2_hog.compute(*arguments)])
    get_scanner.cache_clear()


def test_describe_matches_opencv_blocks(images):
    image = images[0][:100, :200].copy()
    blocks = cv2.HOGDescriptor((16, 16), (16, 16), (8, 8), (8, 8), 9).compute(image).reshape(11, 24, 36)
    assert_results_close([hog.describe(image, hog.Model(flavour="opencv", window_stride=4))], [blocks])


def test_l2hys_threshold_is_per_descriptor():
    script = """
        import cv2, numpy as np
        from besra import cv
        image = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
        sizes = (16, 16), (16, 16), (8, 8), (8, 8)
        cv.HOGDescriptor(*sizes, 9).compute(image)
        actual, expected = (x.HOGDescriptor(*sizes, 9, 1, -1, 0, 0.1).compute(image) for x in (cv, cv2))
        print(abs(actual - expected).max())
    """
    assert float(run_python(script)) < 1e-4


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (-1, (4, 8), (5, 16)),
        (-0.5, (16, 24), (8, 8)),
        (-99, (8, 8), (0, 0), [(1, 2), (-1, 0), (90, 33)]),
        (99,),
    ],
)
def test_detect(images, arguments):
    gray = cv2.cvtColor(images[0], cv2.COLOR_BGR2GRAY)
    assert_results_close(*(descriptor.detect(gray, *arguments) for descriptor in create_descriptors()))


OPTIONS = [
    {},
    {"winStride": (8, 8), "padding": (32, 32), "scale": 1.1, "hitThreshold": -0.3},
    {"winStride": (4, 4), "padding": (8, 8), "scale": 1.2, "groupThreshold": 1},
    {"winStride": (16, 8), "padding": (3, 17), "scale": 1.03, "groupThreshold": 0},
    {"winStride": (8, 8), "padding": (16, 16), "groupThreshold": 0.1, "useMeanshiftGrouping": True},
]


@pytest.mark.parametrize("is_gray", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.slow("options0-True", "options2-True", "options3-True")
def test_detect_multi_scale(images, options, is_gray):
    (besra_hog, cv2_hog), total = create_descriptors(), 0
    for color_image in images:
        image = cv2.cvtColor(color_image, cv2.COLOR_BGR2GRAY) if is_gray else color_image
        expected = cv2_hog.detectMultiScale(image, **options)
        assert_results_close(besra_hog.detectMultiScale(image, **options), expected)
        total += len(expected[0])
    assert total > 3


def test_the_daimler_detector(images):
    results = [
        descriptor.detectMultiScale(images[2], 1)
        for descriptor in create_descriptors(*GEOMETRIES[1], weights=hog.people("daimler").weights)
    ]
    assert len(results[0][0]) > 2
    assert_results_close(*results)


def test_inputs_that_crash_opencv_return_no_detections():
    besra_hog, _ = create_descriptors()
    assert besra_hog.detectMultiScale(np.zeros((32, 32), np.uint8)) == ((), ())
    assert besra_hog.detectMultiScale(
        np.zeros((100, 300, 3), np.uint8), winStride=(4, 4), padding=(8, 8)
    ) == (
        (),
        (),
    )
    assert besra_hog.compute(np.zeros((32, 32), np.uint8)) == ()
    assert cv.HOGDescriptor().detectMultiScale(np.zeros((300, 300), np.uint8)) == ((), ())


@given(st.integers(0, 999), st.integers(0, 150), st.integers(0, 3), st.sampled_from([0, 0.2, 0.5]))
def test_group_rectangles(seed, count, threshold, eps):
    rng = np.random.default_rng(seed)
    objects = rng.integers([-50, -50, 20, 20], [100, 100, 150, 150], (1 + count // 4, 4))
    rectangles = (rng.choice(objects, count) + rng.integers(-4, 5, (count, 4))).tolist()
    assert_results_close(
        cv.groupRectangles(rectangles, threshold, eps), cv2.groupRectangles(rectangles, threshold, eps)
    )


@pytest.mark.parametrize("name", ["hog.xml", "1 hog.yml", "hog.YAML"])
def test_files_are_interchangeable_with_opencv(tmp_path, images, name):
    descriptors = create_descriptors(
        *GEOMETRIES[2], weights=np.random.default_rng(0).normal(0, 0.01, 81).astype(np.float32)
    )
    image, path = cv2.cvtColor(images[0][:60, :80], cv2.COLOR_BGR2GRAY), str(tmp_path / name)
    for writer, reader in zip(descriptors, (cv2, cv), strict=True):
        writer.save(path)
        assert_results_close(reader.HOGDescriptor(path).detect(image, -9), writer.detect(image, -9))
    (tmp_path / name).write_text("\ufeff" + (tmp_path / name).read_text(), "utf-8", newline="\r\n")
    assert hog.Model.load(path).signed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<opencv_storage><a>", "truncated"),
        ("%YAML:1.0\nsvm: {kernel: 1}", "no saved HOGDescriptor"),
        ("", "no saved"),
    ],
)
def test_errors_name_the_invalid_file(tmp_path, text, message):
    (tmp_path / "hog").write_text(text)
    with pytest.raises(besra.Error, match=f"hog: .*{message}"):
        cv.HOGDescriptor().load(tmp_path / "hog")
