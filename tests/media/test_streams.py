"""Sources: directories, videos and live streams."""

import os
import pickle
import shutil
import socket
import threading
import time
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import besra
from besra.media.sources import expand_sources
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections, to_rows
from tests.support.engine import run_python


@pytest.fixture(scope="module")
def detector(shared):
    return REFERENCE_DETECTIONS["yolox"].open_detector(shared, confidence=0.5)


@pytest.fixture
def dog(shared):
    return Image.open(shared / "images/photos/dog.jpg")


def write_video(path, frames, rotation=0, **options):
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream("mpeg4", 25, options={"qmax": "2"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))
        container.mux(stream.encode())


def test_a_directory_yields_sorted_images_and_reports_unreadable_files(detector, dog, tmp_path):
    for name in ("b/\u72ac.JPG", "a.webp", "[1].png", ".hidden/c.jpg", "._a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        dog.save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "b/broken.jpg").write_bytes(b"not an image")
    (tmp_path / "b/broken.mp4").write_bytes(b"not a video")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    errors = []
    results = list(detector.stream(tmp_path, on_error=errors.append))
    assert [x.source for x in results] == [str(tmp_path / x) for x in ("[1].png", "a.webp", "b/\u72ac.JPG")]
    assert [str(x).split(": ")[0][-10:] for x in errors] == ["broken.jpg", "broken.mp4"]
    for result in results:
        np.testing.assert_array_equal(to_rows(result), to_rows(detector(result.source)))
    sources = expand_sources([f"{tmp_path}/*.webp", tmp_path / "[1].png"])
    assert [x.relative_path.name for x in sources] == ["a.webp", "[1].png"]
    with pytest.raises(besra.Error, match=r"broken\.jpg"):
        list(detector.stream(tmp_path))
    with pytest.raises(besra.Error, match="no images or videos"):
        detector.stream(f"{tmp_path}/*.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("L", "jpg"), ("RGB", "png")])
def test_every_exif_orientation_is_applied(detector, dog, tmp_path, mode, suffix, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    dog.convert(mode).save(path := tmp_path / f"a.{suffix}", exif=exif)
    (result,) = detector.stream(path)
    np.testing.assert_array_equal(result.image.squeeze(), cv2.imread(str(path), cv2.IMREAD_ANYCOLOR))
    assert result.plot().size == ImageOps.exif_transpose(Image.open(path)).size


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("P", "gif"), ("LA", "png"), ("CMYK", "jpg"), ("RGBA", "webp")]
)
def test_images_of_every_mode_are_decoded(detector, dog, tmp_path, mode, suffix):
    (dog.quantize() if mode == "P" else dog.convert(mode)).save(path := tmp_path / f"a.{suffix}")
    (result,) = detector.stream(path)
    assert "dog" in result.label and result._repr_jpeg_()[:2] == b"\xff\xd8"
    assert [x.size for x in result.crops()] == [tuple(np.ceil(x[2:]) - np.floor(x[:2])) for x in result.xyxy]


def test_video_frames_match_opencv(shared):
    detector, path = (
        REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, confidence=0.6),
        shared / "images/video/768x576.avi",
    )
    capture = cv2.VideoCapture(str(path))
    frames = [capture.read()[1] for _ in range(100)]
    results = list(detector.stream(path, stride=30))
    assert [x.frame for x in results] == [0, 30, 60, 90]
    for result in results:
        assert abs(result.image.astype(int) - frames[result.frame]).mean() < 1.5
        assert_same_detections(result, detector(result.image))


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_video_rotation_matches_opencv(detector, dog, tmp_path, rotation):
    path = tmp_path / ("a b.MOV" if os.name == "nt" else "a:b.MOV")  # FFmpeg could parse "a" as a protocol
    write_video(path, [np.rot90(np.asarray(dog), -rotation // 90)], rotation)
    (result,) = detector.stream(path)
    expected = cv2.VideoCapture(str(path)).read()[1]
    assert "dog" in result.label and abs(result.image.astype(int) - expected).mean() < 3


def test_a_live_stream_drops_frames_for_a_slow_consumer(detector):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection, connection.makefile("wb", buffering=0) as file:
                frames = [np.full((64, 64, 3), level, np.uint8) for level in range(250)]
                with av.open(file, "w", format="nut", options={"flush_packets": "1"}) as container:
                    stream = container.add_stream("mpeg4", 25)
                    for pixels in frames:
                        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                        time.sleep(0.004)

        threading.Thread(target=serve, daemon=True).start()
        numbers = []
        for result in detector.stream(f"tcp://127.0.0.1:{server.getsockname()[1]}"):
            numbers.append(result.frame)
            time.sleep(0.1)
    assert numbers == sorted(set(numbers)) and len(numbers) < 125 and numbers[-1] == 249


def test_an_error_shows_the_redacted_url(detector):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host_and_path = f"127.0.0.1:{unused.getsockname()[1]}/live"
        with pytest.raises(besra.Error) as caught:
            next(detector.stream(f"rtsp://admin:p@ss@{host_and_path}?token=secret"))
    assert str(caught.value).startswith(f"rtsp://{host_and_path}: cannot read the source")


def test_closing_a_stream_early_stops_its_threads(detector, shared):
    results = detector.stream(shared / "images/video/768x576.avi")
    assert [x.frame for x in islice(results, 2)] == [0, 1]
    results.close()
    assert not [x for x in threading.enumerate() if x.name.startswith("besra-stream")]


@pytest.mark.linux
@pytest.mark.slow
def test_memory_is_constant_over_ten_thousand_frames(shared, tmp_path):
    write_video(path := tmp_path / "long.mp4", [np.zeros((96, 128, 3), np.uint8)] * 10_000)
    script = """
        import besra, resource, sys
        for result in besra.Detector(sys.argv[1], size=(128, 96)).stream(sys.argv[2]):
            if result.frame in (1000, 9999):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    initial_rss, final_rss = map(
        int, run_python(script, shared / "models/onnx-yunet/yunet_n_dynamic.onnx", path).split()
    )
    assert final_rss < 1.02 * initial_rss


def test_a_detector_pickles_with_its_model_and_settings(shared, dog, tmp_path):
    path = shutil.copyfile(shared / REFERENCE_DETECTIONS["yolox"].files[0], tmp_path / "model.onnx")
    original = besra.Detector(path, classes=iter(["dog"]), size=320)
    path.unlink()
    assert_same_detections(pickle.loads(pickle.dumps(original))(dog), original(dog))
    assert pickle.loads(pickle.dumps(besra.Detector())).recipe == besra.Detector().recipe


def test_detections_convert_to_supervision_and_html(shared, dog):
    detections = REFERENCE_DETECTIONS["yolox"].open_detector(shared, labels=["<b>"] * 80)(dog)
    converted = detections.to_supervision()
    assert (
        converted.xyxy.tolist() == detections.xyxy.tolist()
        and list(converted["class_name"]) == detections.label
    )
    assert "&lt;b&gt;" in detections._repr_html_() and len(detections[:0].to_supervision()) == 0


@pytest.mark.parametrize("suffix", ["avi", "mkv", "ts"])
def test_a_truncated_video_is_an_error_after_its_frames(detector, tmp_path, suffix):
    write_video(
        path := tmp_path / f"a.{suffix}", np.random.default_rng(0).integers(0, 255, (20, 64, 64, 3), np.uint8)
    )
    assert len(list(detector.stream(path))) == 20
    if suffix != "ts":  # which declares no duration
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        errors = []
        assert 0 < len(list(detector.stream(path, on_error=errors.append))) < 20
        assert "the video ends at" in str(*errors)


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://a:SECRET/x@host/y",
        "http://host?u=a@b&t=SECRET",
        "rtsp://host/user=a&password=SECRET",
        "rtsp:/a:SECRET@host",
    ],
)
def test_passwords_are_redacted_from_unusual_urls(url):
    assert "SECRET" not in str(*expand_sources(url))


def test_a_glob_expands_matching_directories(tmp_path):
    for name in ("day1/a.jpg", "day1/.hidden.jpg", "day2.jpg/inner/b.png", "night/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = ["day1/a.jpg", "day2.jpg/inner/b.png"]
    assert [x.relative_path.as_posix() for x in expand_sources(f"{tmp_path}/day*")] == expected
    assert [x.relative_path.as_posix() for x in expand_sources(f"{tmp_path}/**")] == [
        *expected,
        "night/c.jpg",
    ]
