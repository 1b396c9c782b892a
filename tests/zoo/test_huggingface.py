"""`hf://` addresses, against a mock of the Hub on loopback."""

import sys
import threading
from functools import partial

import pytest
from huggingface_hub import constants

import besra
from besra.zoo import read_model_file
from tests.support.hub_models import (
    LABELS,
    MockHub,
    build_repository,
    compute_commit_hash,
    move_weights_to_file,
)

ADDRESS = "hf://owner/name"
CONFIG_NAMES = {"config.json", "preprocessor_config.json"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
        threading.Thread(target=partial(server.serve_forever, poll_interval=0.01), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_required_files_are_downloaded_and_only_once(hub, tmp_path, run_command):
    files = move_weights_to_file(build_repository(), "weights[0].bin", tmp_path)
    unused = ["README.md", "model.safetensors", "onnx/model_fp16.onnx", "onnx/model_fp16.onnx_data"]
    hub.revisions["main"] = files | dict.fromkeys(unused, b"unused")
    assert besra.Detector(ADDRESS, threads=1).recipe.labels == LABELS
    assert besra.load(ADDRESS).outputs == ["logits", "pred_boxes"]
    status, output, errors = run_command("info", ADDRESS, "--threads", 1)
    assert (status, "cat, dog, bird" in output, errors) == (0, True, "")
    assert sorted(hub.downloads) == sorted(files)


def test_no_telemetry_is_sent(hub):
    read_model_file(ADDRESS)
    for path, user_agent in hub.requests:
        assert "/owner/name" in path
        assert [x.partition("/")[0] for x in user_agent.split("; ")] == ["unknown", "hf_hub", "python"]


@pytest.mark.parametrize(
    ("suffix", "content", "config_names"),
    [
        ("/onnx/model_int8.onnx", b"int8", CONFIG_NAMES),
        ("/small", b"small", {"preprocessor_config.json"}),
        ("@v1", b"tagged", set()),
        ("@refs/pr/2/model.onnx", b"proposed", set()),
        ("@refs%2Fpr%2F2/", b"proposed", set()),
    ],
)
def test_an_address_selects_a_file_a_directory_or_a_revision(hub, suffix, content, config_names):
    hub.revisions["main"] |= {"onnx/model_int8.onnx": b"int8", "small/onnx/model.onnx": b"small"}
    hub.revisions["main"] |= {"small/preprocessor_config.json": b"{}"}
    hub.revisions |= {"v1": {"exports/best.onnx": b"tagged"}, "refs/pr/2": {"model.onnx": b"proposed"}}
    file = read_model_file(ADDRESS + suffix)
    assert (file.content, set(file.configs)) == (content, config_names)


def test_a_branch_is_updated_but_a_cached_commit_needs_no_request(hub):
    pinned = f"{ADDRESS}@{compute_commit_hash(hub.revisions['main'])}"
    original = read_model_file(ADDRESS).content
    hub.revisions["main"] = {"model.onnx": b"retrained"}
    assert read_model_file(ADDRESS).content == b"retrained"
    hub.requests.clear()
    assert (read_model_file(pinned).content, hub.requests) == (original, [])


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "HTTP 503", "ConnectionRefusedError"])
def test_without_the_hub_only_a_cached_model_opens(hub, monkeypatch, outage):
    hub.revisions["main"]["onnx/model_int8.onnx"] = b"int8"
    expected = read_model_file(ADDRESS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "HF_HUB_OFFLINE")
    hub.failures[""] = 503, ""
    if outage == "ConnectionRefusedError":
        hub.shutdown()
        hub.server_close()
    actual = read_model_file(ADDRESS)
    assert (actual.content, actual.configs) == (expected.content, expected.configs)
    for suffix in ("@v1", "/onnx/model_int8.onnx"):
        with pytest.raises(besra.Error, match=outage):
            read_model_file(ADDRESS + suffix)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner/other", r"^hf://owner/other: there is no such repository \(HTTP 401\).*HF_TOKEN"),
        ("hf://owner/name@v9", r"^hf://owner/name@v9: the repository has no such revision \(HTTP 404\)"),
        ("hf://owner/name/model.onnx", "no such file; its ONNX files are: onnx/model.onnx"),
        ("hf://owner/name/../../model.onnx", "no such file"),
        ("hf://owner/name@variants", "2 ONNX files; append one to the path, such as a.onnx, onnx/b.onnx"),
        ("hf://owner/name@weights", "only the PyTorch checkpoint model.safetensors.*optimum-cli export onnx"),
        ("hf://name", "must be hf://OWNER/NAME"),
        ("hf://owner/a..b", "the address is invalid"),
        ("owner/name", "write hf://owner/name"),
        ("https://huggingface.co/owner/name", "write hf://owner/name"),
    ],
)
def test_an_invalid_address_downloads_nothing(hub, address, message):
    hub.revisions["variants"] = {"a.onnx": b"a", "onnx/b.onnx": b"b"}
    hub.revisions["weights"] = {"config.json": b"{}", "model.safetensors": b"weights"}
    with pytest.raises(besra.Error, match=message):
        besra.Detector(address)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("failure", "message"),
    [((401, "GatedRepo"), r"gated \(HTTP 401\); accept its terms"), ((403, ""), "HTTP 403: Forbidden")],
)
def test_a_refused_download_reports_its_status(hub, failure, message):
    hub.failures["/resolve/"] = failure
    with pytest.raises(besra.Error, match=message):
        besra.load(ADDRESS)


def test_a_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(besra.Error, match="hub extra is required"):
        besra.load(ADDRESS)
