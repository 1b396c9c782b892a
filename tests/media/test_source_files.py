"""Every file of a directory, and every page of an image file, is processed or reported."""

import io
import json
import os
import shutil
import struct
import sys
from contextlib import nullcontext

import av
import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import besra
from besra.media.images import read_image
from besra.media.sources import expand_sources, list_images
from tests.support.videos import draw_number, read_number, write_numbered_video


@pytest.fixture(scope="module")
def detector():
    return besra.Detector()


def encode_image(pixels, format="JPEG", mode="RGB", **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_pages(path, format, count=4):
    first, *others = (Image.fromarray(draw_number(number)) for number in range(count))
    first.save(path, format, save_all=True, append_images=others)


def test_a_directory_is_read_by_content(detector, tmp_path):
    formats = ["AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]
    for format in formats:
        (tmp_path / format).write_bytes(encode_image(draw_number(0), format))
    (tmp_path / "image.mp4").write_bytes(encode_image(draw_number(0)))
    muxers = {"avi": "mpeg4", "flv": "h264", "h264": "h264", "m4v": "mpeg4", "matroska": "h264"}
    muxers |= {"mjpeg": "mjpeg", "mp4": "h264", "mpeg": "mpeg2video", "mpegts": "h264", "mpjpeg": "mjpeg"}
    for muxer, codec in muxers.items():
        write_numbered_video(tmp_path / f"video_{muxer}.png", range(3), codec, format=muxer)
        write_numbered_video(tmp_path / f"video_{muxer}", range(3), codec, format=muxer)
    for name, text in {"labels.txt": "0 0.5 0.5 0.1 0.1\n" * 99, "notes": "G" * 999, "empty": ""}.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "depth.npy", draw_number(0))
    actual = [(x.media_source.relative_path.name, read_number(x.image)) for x in detector.stream(tmp_path)]
    videos = [f"video_{muxer}{suffix}" for muxer in muxers for suffix in ("", ".png")]
    expected = [(name, 0) for name in (*formats, "image.mp4")] + [(x, n) for x in videos for n in range(3)]
    assert actual == sorted(expected)


def test_jfif_and_heic_are_read_or_the_missing_extra_is_reported(detector, shared, tmp_path, monkeypatch):
    for name in ("photo.heic", "photo.jfif"):
        shutil.copy(shared / "regressions" / name, tmp_path)
    heic, _ = detector.stream(tmp_path)
    with av.open(str(tmp_path / "photo.heic")) as container:
        expected = next(container.decode(video=0)).to_ndarray(format="bgr24")
    assert abs(heic.image.astype(int) - expected[:567]).mean() < 3  # FFmpeg does not crop the padding row
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    errors = []
    assert len(list(detector.stream(tmp_path, on_error=errors.append))) == 1
    assert "photo.heic: besra's heif extra is required" in str(*errors)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_every_page_is_read(detector, tmp_path, format):
    write_pages(path := tmp_path / "pages.jpg", format)
    assert [(x.frame, read_number(x.image)) for x in detector.stream(path)] == [(n, n) for n in range(4)]
    assert [x.frame for x in detector.stream(path, stride=2, start={str(path): 1})] == [2]
    with pytest.warns(UserWarning, match="several frames"):
        assert read_number(read_image(path)) == 0


def test_pages_match_opencv_and_have_separate_outputs(detector, tmp_path):
    pages = [draw_number(0), draw_number(1)[:30, :50], draw_number(2)[..., 0]]
    cv2.imwritemulti(str(path := tmp_path / "scan.tiff"), pages)
    for result, page in zip(detector.stream(path), pages, strict=True):
        np.testing.assert_array_equal(result.image.squeeze(), page)
    besra.save(detector, path, tmp_path / "labels", "yolo", annotated=tmp_path / "annotated")
    for directory in ("labels", "annotated"):
        assert sorted(int(x.stem) for x in (tmp_path / directory / "scan.frames").iterdir()) == [0, 1, 2]
    for _ in range(2):
        besra.save(detector, path, output := tmp_path / "results.jsonl", resume=True)
    assert [json.loads(line)["frame"] for line in output.read_text().splitlines()] == [0, 1, 2]


def test_a_tiffs_previews_are_not_pages(tmp_path):
    full, preview = Image.fromarray(draw_number(5)), Image.new("RGB", (8, 3))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    full.save(path := tmp_path / "pyramid.tif", save_all=True, append_images=[preview])
    assert expand_sources(path)[0].kind == "image" and read_number(read_image(path)) == 5
    preview.save(path, tiffinfo={254: 1})
    with pytest.raises(besra.Error, match="only a preview"):
        read_image(path)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG"])
def test_truncated_pages_are_reported(detector, tmp_path, recwarn, format):
    write_pages(path := tmp_path / "pages", format)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 5 // 8])
    errors = []
    assert [x.frame for x in detector.stream(path, on_error=errors.append)] == [0, 1] and errors


def test_an_mpo_file_is_not_a_video(tmp_path):
    write_pages(path := tmp_path / "stereo.jpg", "MPO", 2)
    assert expand_sources(path)[0].kind == "image"


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "L"}, {"mode": "CMYK"}, {"progressive": True}, {"restart_marker_rows": 1}],
    ids=str,
)
@pytest.mark.parametrize("corner_level", [0, 128])
def test_a_jpeg_is_rejected_exactly_if_data_is_missing(options, corner_level):
    pixels = np.vstack([draw_number(number) for number in range(3)])
    pixels[-32:, -32:] = corner_level  # libjpeg fills missing data with 128
    content = encode_image(pixels, **options)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    for complete in (content, content[:-2], content + b"trailer", content[:-2] + bytes(9) + content[-2:]):
        for source in (complete, Image.open(io.BytesIO(complete))):
            assert (read_image(source) == expected).all()
    third = len(content) // 3
    for part in (content[:third] + b"\xff\xd9", content[:third], content[:third] + content[2 * third :]):
        for source in (part, Image.open(io.BytesIO(part))):
            with pytest.raises(besra.Error, match="damaged"):
                read_image(source)


def test_a_jpeg_truncated_after_0xff_is_rejected():
    content = encode_image(draw_number(0), quality=95)
    truncated = content[: content.index(b"\xff\0", len(content) // 3) + 1]
    with pytest.raises(besra.Error, match="data is missing"):
        read_image(truncated + b"\xff\xd9")


def test_the_jpeg_without_an_end_marker_matches_opencv(shared):
    actual = read_image(shared / "regressions/no_end_marker.jpg")
    np.testing.assert_array_equal(actual[..., ::-1], cv2.imread(str(shared / "regressions/photo.jfif")))


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("has_dimensions", [False, True])
def test_a_pil_image_is_rotated_once(orientation, has_dimensions):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    if has_dimensions:  # as cameras write them
        dimensions = {ExifTags.Base.ExifImageWidth: 128, ExifTags.Base.ExifImageHeight: 48}
        exif.get_ifd(ExifTags.IFD.Exif).update(dimensions)
    image = Image.open(io.BytesIO(encode_image(draw_number(1), exif=exif)))
    oriented = ImageOps.exif_transpose(image)
    candidates = [image, oriented, image.rotate({3: 180, 6: -90}[orientation], expand=True)]
    if has_dimensions and orientation == 6:
        candidates.append(image.convert("RGB"))
    for index, candidate in enumerate(candidates):
        is_ambiguous = index == 2 and not (has_dimensions and orientation == 6)
        with pytest.warns(UserWarning, match="exif_transpose") if is_ambiguous else nullcontext():
            np.testing.assert_array_equal(read_image(candidate), oriented)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_exif_thumbnail_shows_whether_a_derived_image_was_rotated(shared, orientation):
    stored = Image.open(shared / "images/photos/faces_2.jpg").resize((128, 96))
    thumbnail = encode_image(np.asarray(stored.resize((64, 48))))
    first_ifd = struct.pack("<HHHIII", 1, ExifTags.Base.Orientation, 3, 1, orientation, 26)
    second_ifd = struct.pack("<HHHIII", 1, ExifTags.Base.JpegIFOffset, 4, 1, 44, 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + first_ifd + second_ifd + thumbnail
    image = Image.open(io.BytesIO(encode_image(np.asarray(stored), exif=exif)))
    expected = read_image(image)
    rotated = Image.fromarray(expected)
    rotated.info = image.info
    for candidate in (image.convert("RGB"), rotated):
        np.testing.assert_array_equal(read_image(candidate), expected)


@pytest.mark.linux
def test_pipes_and_symlink_loops_do_not_block(detector, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.jpg").write_bytes(encode_image(draw_number(0)))
    for name in ("pipe.jpg", "pipe.mp4", "pipe"):
        os.mkfifo(tmp_path / name)
    for name, target in {"inner/up": "..", "inner/up2": "..", "loop.jpg": "loop.jpg", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    for source in (tmp_path, f"{tmp_path}/**", f"{tmp_path}/**/*.*", f"{tmp_path}/**/**/*"):
        errors = []
        assert [
            x.media_source.relative_path.name for x in detector.stream(source, on_error=errors.append)
        ] == ["a.jpg"]
        assert [str(x).split(": ")[0][-8:] for x in errors] == ["loop.jpg", "pipe.jpg", "pipe.mp4"]
    assert [x.name for x in list_images(tmp_path)] == ["a.jpg", "loop.jpg"]
    errors, sources = [], [tmp_path, tmp_path / "loop"]
    for _ in range(2):  # the second job excludes the first one's output directory
        besra.save(detector, sources, tmp_path / "a.csv", annotated=tmp_path / "b", on_error=errors.append)
    assert len(errors) == 8


def test_a_directory_that_cannot_be_listed_is_reported(detector, tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    scan_directory = os.scandir

    def deny_access(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    for source in (tmp_path, f"{tmp_path}/**/*.jpg"):
        with pytest.raises(besra.Error, match="locked: cannot list the directory"):
            next(detector.stream(source))
