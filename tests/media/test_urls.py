"""URL sources: finite videos, live streams, playlists and secrets."""

import http.server
import io
import json
import socket
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import pytest

import besra
from besra.cli import main
from besra.media.sources import expand_sources
from besra.media.urls import redact_secrets
from tests.support.videos import get_packet_spans, overwrite_bytes, read_number, write_numbered_video


@pytest.fixture(scope="module")
def detector():
    return besra.Detector()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An HTTP server for `tmp_path` at `url`, which records the requested `paths`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            httpd.paths.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as httpd:
        httpd.url, httpd.paths = f"http://127.0.0.1:{httpd.server_port}", []
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield httpd
        httpd.shutdown()


def write_playlist(directory):
    options = {"hls_time": "0.8", "hls_playlist_type": "vod"}
    return write_numbered_video(directory / "index.m3u8", container_options=options)


def read_slowly(results):
    """Return each result's frame number and drawn number. A live source would drop frames."""
    first = next(results)
    time.sleep(0.2)
    return [(x.frame, read_number(x.image)) for x in (first, *results)]


@pytest.mark.parametrize("format", ["mp4", "mpegts", "h264", "hls"])
def test_a_finite_video_at_a_url_yields_every_frame(detector, server, tmp_path, format):
    options = {"movflags": "faststart"} if format == "mp4" else {}
    if format == "hls":
        path = write_playlist(tmp_path)
    else:
        path = write_numbered_video(tmp_path / "video", format=format, container_options=options)
    url = f"{server.url}/{path.name}?id=1"
    assert read_slowly(detector.stream(url)) == [(number, number) for number in range(60)]
    assert [x.frame for x in detector.stream(url, start={url: 58})] == [58, 59]


def test_a_missing_hls_segment_is_reported(detector, server, tmp_path):
    write_playlist(tmp_path)
    (tmp_path / "index1.ts").unlink()
    errors = []
    results = read_slowly(detector.stream(f"{server.url}/index.m3u8", on_error=errors.append))
    assert results == [(number, number) for number in (*range(20), *range(40, 60))]
    assert "frames 20-39 are lost" in str(*errors)


@pytest.mark.parametrize("name", ["SECRET/video", "SECRET/a.mkv"])
def test_a_url_resumes_from_results_with_an_unredacted_path(detector, server, tmp_path, name):
    (tmp_path / "SECRET").mkdir()
    write_numbered_video(tmp_path / name, range(5), format="matroska")
    url, output = f"{server.url}/{name}", tmp_path / "results.jsonl"
    record = {"source": url, "frame": 2, "width": 128, "height": 48, "detections": []}
    output.write_text(json.dumps(record) + "\n")
    for _ in range(2):
        besra.save(detector, url, output, resume=True)
    assert [json.loads(line)["frame"] for line in output.read_text().splitlines()] == [2, 3, 4]
    assert output.read_text().count("SECRET") == 1


@pytest.mark.parametrize("has_handler", [True, False])
def test_a_bad_packet_does_not_end_a_live_stream(detector, tmp_path, recwarn, has_handler):
    path = write_numbered_video(tmp_path / "a.flv")
    start = get_packet_spans(path)[25].start + 16  # after the tag's header
    overwrite_bytes(path, start, start + 4, 0xFF)
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            with listener.accept()[0] as connection:
                connection.sendall(path.read_bytes())

        threading.Thread(target=serve, daemon=True).start()
        errors, url = [], f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        results = read_slowly(detector.stream(url, on_error=errors.append if has_handler else None))
    assert results[-1] == (59, 59)
    assert " lost" in str(errors[0] if has_handler else recwarn.pop(UserWarning).message)


@pytest.mark.parametrize("suffix", ["mp4", "m3u8", "txt"])
def test_a_files_content_opens_no_url_and_no_other_file(detector, server, tmp_path, suffix):
    write_numbered_video(tmp_path / "other.ts", range(3))
    contents = [
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/other.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile other.ts\n",
    ]
    for content in contents:
        (path := tmp_path / f"playlist.{suffix}").write_text(content)
        with pytest.raises(besra.Error, match="playlist"):
            next(detector.stream(path))
    assert not server.paths


def test_a_local_playlist_is_read_only_as_an_explicit_source(detector, tmp_path):
    path = write_playlist(tmp_path)
    assert len(list(detector.stream(path))) == 60
    assert [x.relative_path.suffix for x in expand_sources(tmp_path)] == [".ts"] * 3


@pytest.mark.parametrize(
    "template",
    [
        "rtmp://{host}/live/SECRET",
        "rtmp://{host}/live/SECRET.mp4",
        "rtmp://{host}/SECRET",
        "rtmp://{host}/live/a@SECRET",
        "rtsp://{host}/admin/SECRET/1",
        "rtsp://{host}/admin:SECRET/stream1",
        "rtsp://{host}/user=a_password=SECRET_channel=1",
        "rtsp://{host}/live;token=SECRET",
        "rtsp://{host}/live#SECRET",
        "http://{host}/live/user/SECRET/123.ts",
        "http://{host}/hls/SECRET.m3u8",
        "http://{host}/SECRET/clip.mp4",
        " rtsp://admin:SECRET@{host}/live",
        "\thttp://admin:SECRET@{host}/a.mp4\n",
        "\ufeffrtsp://admin:SECRET@{host}/live?a",
        "'rtsp://admin:SECRET@{host}/live'",
        "rtsp//admin:SECRET@{host}/live",
        "admin:SECRET@{host}/live",
    ],
)
def test_no_error_shows_a_secret(detector, capsys, monkeypatch, template):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = template.format(host=f"127.0.0.1:{unused_socket.getsockname()[1]}")
        calls = [
            lambda: next(detector.stream(url)),
            lambda: detector(url),
            lambda: detector(Path(url)),
            lambda: besra.hog.detect(url, besra.hog.people()),
        ]
        text = io.StringIO()
        for call in calls:
            with pytest.raises(besra.Error) as caught:
                call()
            traceback.print_exception(caught.value, file=text)
        with pytest.raises(SystemExit, match="1"):
            main(["detect", url])
    assert "SECRET" not in text.getvalue() + "".join(capsys.readouterr()) + repr(expand_sources(url))
    assert redact_secrets(redact_secrets(url)) == redact_secrets(url)


def test_redacted_urls_stay_distinct_and_recognizable():
    for url in ("rtsp://host:554/Streaming/Channels/101", "http://[::1]/videos/My_day.mp4", "udp://:1234"):
        assert redact_secrets(url) == url
    first, second = (redact_secrets(f"rtmp://host/live/{key}") for key in ("stream1", "stream2"))
    assert first != second and first.startswith("rtmp://host/live/...")
