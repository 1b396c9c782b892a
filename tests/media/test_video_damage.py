"""Every frame of a video is either processed with its original number, or reported."""

import io
import re
import signal
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

import besra
from besra.cli import main
from besra.media.sources import expand_sources
from besra.media.video import read_frames
from tests.support.videos import (
    draw_number,
    get_packet_spans,
    overwrite_bytes,
    read_number,
    write_numbered_video,
)

VARIABLE_TIMESTAMPS = [*range(15), *range(22, 60, 2), *range(110, 126)]


def read_video(path):
    """Return the number drawn in each frame, by the decoder's frame number, and the error message."""
    numbers = {}
    try:
        for decoded in read_frames(*expand_sources(path)):
            numbers[decoded.number] = read_number(decoded.pixels)
    except besra.Error as error:
        return numbers, str(error)
    return numbers, None


def parse_lost_frames(message):
    (text,) = re.findall(r"frames? ([\d, -]+) (?:is|are) lost", message)
    bounds = [list(map(int, part.split("-"))) for part in text.split(",")]
    return [number for bound in bounds for number in range(bound[0], bound[-1] + 1)]


@pytest.mark.parametrize(
    ("name", "expected_frames", "expected_error"),
    [  # the counts are those of `ffprobe -count_frames`
        ("damaged_frame.mp4", [*range(9), *range(10, 30)], "frame 9 is lost"),
        ("truncated_with_audio.mkv", range(49), "the video ends at 2.0 of 4.0 seconds"),
        ("longer_audio.wmv", range(30), None),
        ("variable_rate.mov", range(80), None),
        ("camera.mjpeg", range(30), None),
        ("raw.h264", range(30), None),
    ],
)
def test_regression_videos_match_ffmpeg(shared, tmp_path, name, expected_frames, expected_error):
    for copy_name in (name, "no_suffix", "wrong_suffix.jpg"):
        (path := tmp_path / copy_name).write_bytes((shared / "regressions" / name).read_bytes())
        numbers, error = read_video(path)
        assert list(numbers) == list(expected_frames)
        assert expected_error in error if expected_error else error is None


def test_damage_raises_after_the_last_frame_and_sets_the_exit_status(shared, capsys):
    path, frames = shared / "regressions/damaged_frame.mp4", []
    with pytest.raises(besra.Error, match="frame 9 is lost"):
        frames.extend(x.frame for x in besra.Detector().stream(path, stride=3))
    assert frames == [0, 3, 6, 12, 15, 18, 21, 24, 27]
    with pytest.raises(SystemExit, match="1"):
        main(["detect", str(path), "--format", "jsonl"])
    output = capsys.readouterr()
    assert len(output.out.splitlines()) == 29 and "damaged_frame.mp4: frame 9 is lost" in output.err


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((x, "h264") for x in ("mkv", "mp4", "ts", "flv")),
        ("avi", "mpeg4"),
        ("avi", "mjpeg"),
        ("wmv", "wmv2"),
    ],
)
@pytest.mark.parametrize("first_packet", [0, 23])
def test_a_hole_is_reported_and_shifts_no_frame_number(tmp_path, suffix, codec, first_packet):
    if not first_packet and suffix not in ("mkv", "avi"):
        first_packet = 31  # only those formats declare the position of their first frame
    path = write_numbered_video(tmp_path / f"a.{suffix}", codec=codec)
    spans = get_packet_spans(path)
    overwrite_bytes(path, spans[first_packet].start + 100, spans[first_packet + 12].start + 100)
    numbers, error = read_video(path)
    assert [numbers[number] for number in range(50, 60)] == list(range(50, 60))
    assert sorted([*numbers, *parse_lost_frames(error)]) == list(range(60))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("packet_index", [17, 48, 49])
def test_a_bad_packet_loses_only_its_frame_at_a_variable_rate(tmp_path, suffix, packet_index):
    """In the last packets, the error occurs while the decoder's threads are drained."""
    path = write_numbered_video(tmp_path / f"a.{suffix}", VARIABLE_TIMESTAMPS)
    start = get_packet_spans(path)[packet_index].start + (4 if suffix == "mkv" else 0)
    overwrite_bytes(path, start, start + 4, 0xFF)
    with av.open(str(path)) as container:
        container.streams.video[0].cctx.thread_count = 1
        expected_count = 0
        for packet in container.demux():
            try:
                expected_count += len(packet.decode())
            except av.FFmpegError:
                continue
    numbers, error = read_video(path)
    assert len(numbers) == expected_count < 50
    assert sorted([*numbers, *parse_lost_frames(error)]) == list(range(50))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv", "nut", "wmv"])
def test_a_variable_rate_is_not_damage(tmp_path, suffix):
    codec, audio_seconds = "wmv2" if suffix == "wmv" else "h264", 0 if suffix == "flv" else 8
    path = write_numbered_video(tmp_path / f"a.{suffix}", VARIABLE_TIMESTAMPS, codec, audio_seconds)
    assert read_video(path) == ({number: number for number in range(50)}, None)


@pytest.mark.parametrize(("first_start", "second_start"), [(0, 0), (0, 23), (0, 100), (0, 9000), (500, 0)])
def test_concatenated_transport_streams_are_not_damage(tmp_path, first_start, second_start):
    parts = [
        write_numbered_video(io.BytesIO(), range(start, start + 23), format="mpegts").getvalue()
        for start in (first_start, second_start)
    ]
    (path := tmp_path / "concatenated.ts").write_bytes(b"".join(parts))
    assert read_video(path) == ({number: number % 23 for number in range(46)}, None)


def test_a_concatenated_part_with_another_stream_id_is_reported(tmp_path):
    parts = [
        write_numbered_video(io.BytesIO(), range(9), format="mpegts", container_options=options).getvalue()
        for options in ({}, {"mpegts_start_pid": "512"})
    ]
    (path := tmp_path / "concatenated.ts").write_bytes(b"".join(parts))
    assert "was not read" in read_video(path)[1]


def test_null_packets_and_a_start_within_a_gop_are_not_damage(tmp_path):
    options = {"muxrate": "3000000"}
    path = write_numbered_video(tmp_path / "a.ts", VARIABLE_TIMESTAMPS, container_options=options)
    path.write_bytes(path.read_bytes()[get_packet_spans(path)[4].start :])
    assert read_video(path) == ({number: number + 10 for number in range(40)}, None)


@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [
        ("mkv", "h264", {}),
        ("mp4", "h264", {"movflags": "faststart"}),
        ("mp4", "h264", {"movflags": "frag_keyframe+empty_moov"}),
        ("avi", "mpeg4", {}),
        ("wmv", "wmv2", {}),
        ("mjpeg", "mjpeg", {}),
    ],
)
def test_the_loss_of_the_last_two_frames_is_reported(tmp_path, suffix, codec, options):
    path = write_numbered_video(tmp_path / f"a.{suffix}", range(30), codec, container_options=options)
    span = get_packet_spans(path)[-2]
    path.write_bytes(path.read_bytes()[: (span.start + span.stop) // 2])
    numbers, error = read_video(path)
    assert 26 <= len(numbers) < 30 and error


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_all_eight_display_matrices(tmp_path, degrees, is_mirrored):
    """FFmpeg documents the matrix as a counterclockwise rotation, followed by the flip."""
    with av.open(str(path := tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", 25)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *draw_number(1).shape[:2], "rgb24"
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_number(1), "rgb24")) + stream.encode())
    expected = np.rot90(draw_number(1), degrees // 90)
    (decoded,) = read_frames(*expand_sources(path))
    np.testing.assert_array_equal(decoded.pixels[..., ::-1], expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.linux
def test_an_annotated_video_is_playable_after_sigkill(tmp_path):
    script = """if True:
        import os, sys, fractions, PIL.Image
        from besra.media.video_writer import VideoWriter
        writer = VideoWriter(sys.argv[1], fractions.Fraction(25))
        for number in (*range(10), *range(15, 25)):
            writer.add_frame(PIL.Image.new("RGB", (64, 48), (number, 0, 0)), number)
        os.kill(os.getpid(), 9)
    """
    process = subprocess.run([sys.executable, "-c", script, path := tmp_path / "a.mp4"])
    assert process.returncode == -signal.SIGKILL
    with av.open(str(path)) as container:
        times = [frame.pts * Fraction(frame.time_base) * 25 for frame in container.decode()]
    assert times[:19] == [*range(10), *range(15, 24)]


@pytest.mark.parametrize(
    ("suffix", "codec", "expected_error"),
    [("mxf", "mpeg2video", "59 of the 60 frames"), ("flv", "h264", "shorter than its header declares")],
)
def test_one_removed_packet_is_reported(tmp_path, suffix, codec, expected_error):
    path = write_numbered_video(tmp_path / f"a.{suffix}", codec=codec)
    assert read_video(path)[1] is None
    spans, content = get_packet_spans(path), path.read_bytes()
    path.write_bytes(content[: spans[29].start] + content[spans[30].start :])
    assert expected_error in read_video(path)[1]


@pytest.mark.parametrize("suffix", ["mxf", "mkv"])
def test_an_mpeg2_packet_without_a_frame_is_reported(tmp_path, suffix):
    path = write_numbered_video(tmp_path / f"a.{suffix}", codec="mpeg2video")
    start = path.read_bytes().index(b"\0\0\1\0", get_packet_spans(path)[25].start + 4)
    overwrite_bytes(path, start, start + 300)
    numbers, error = read_video(path)
    assert sorted([*numbers, *parse_lost_frames(error)]) == list(range(60))
