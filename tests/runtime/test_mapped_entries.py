"""Large cache entries, plans and model snapshots alike, are mapped instead of copied."""

import errno
import hashlib
import mmap
import os
import pickle
import sys

import numpy as np
import pytest

import besra
from besra import formats
from besra.support import disk_cache, model_file
from besra.support.model_file import ModelFile
from tests.support.onnx_cases import GraphInput, assert_matches, make_op_case, run_onnx_runtime, save_model
from tests.support.reference import sample_normal

CONTENT = np.random.default_rng(0).bytes(200_001)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="entries are mapped only on Linux")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "MIN_MAPPED_BYTES", 1000)
    monkeypatch.setattr(model_file, "MIN_SNAPSHOT_BYTES", 1000)
    return tmp_path / "cache"


def is_mapped(content):
    return isinstance(getattr(content, "obj", None), mmap.mmap)


def flip_bit(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


def test_a_mapping_outlives_replacement_and_eviction(cache_directory):
    disk_cache.write_entry("entry", CONTENT, CONTENT[:5000])
    first = disk_cache.read_entry("entry")
    disk_cache.write_entry("entry", CONTENT[::-1])
    second = disk_cache.read_entry("entry")
    disk_cache._evict_entries(disk_cache.MAX_BYTES)
    assert is_mapped(first) and first.readonly and not list(cache_directory.iterdir())
    assert (first, second) == (CONTENT + CONTENT[:5000], CONTENT[::-1])


def test_corruption_of_any_block_is_detected(cache_directory):
    disk_cache.write_entry("entry", CONTENT)
    (path,) = cache_directory.iterdir()
    stored = path.read_bytes()
    swapped = stored[4096:8192] + stored[:4096] + stored[8192:]
    sectors = stored[512:1024] + stored[:512] + stored[1024:]
    zeroed = stored[:4096] + bytes(4096) + stored[8192:]
    flipped = [flip_bit(stored, index) for index in (0, 99_999, 200_000)]
    for corrupt in (swapped, sectors, zeroed, stored[:8192], *flipped):
        path.write_bytes(corrupt)
        assert disk_cache.read_entry("entry") is None


def test_an_entry_is_copied_if_the_file_system_cannot_map_it(monkeypatch):
    def raise_unsupported(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    disk_cache.write_entry("entry", CONTENT)
    monkeypatch.setattr(mmap, "mmap", raise_unsupported)
    entry = disk_cache.read_entry("entry")
    assert entry == CONTENT and np.frombuffer(entry, np.uint8).ctypes.data % 64 == 0


def test_nothing_is_mapped_from_nfs(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "_get_file_system_type", lambda _: 0x6969)
    (path := tmp_path / "model").write_bytes(CONTENT)
    assert ModelFile.read(path).content == CONTENT and not cache_directory.exists()
    disk_cache.write_entry("entry", CONTENT)
    entry = disk_cache.read_entry("entry")
    assert entry == CONTENT and not is_mapped(entry)


def test_eviction_skips_an_entry_that_is_in_use(cache_directory, monkeypatch):
    def unlink_unless_locked(path, missing_ok):
        if path.stem == "locked":
            raise PermissionError
        os.remove(path)  # noqa: PTH107

    for name in ("locked", "idle"):
        disk_cache.write_entry(name, CONTENT)
    monkeypatch.setattr("pathlib.Path.unlink", unlink_unless_locked)
    disk_cache._evict_entries(disk_cache.MAX_BYTES - 300_000)
    assert [path.stem for path in cache_directory.iterdir()] == ["locked"]


@pytest.mark.parametrize("edited", [flip_bit(CONTENT, 150_000), CONTENT[:-64], CONTENT + b"0"], ids=len)
def test_a_snapshot_keeps_the_content_that_was_read(tmp_path, monkeypatch, edited):
    (path := tmp_path / "model").write_bytes(CONTENT)
    ModelFile.read(path)
    with monkeypatch.context() as patch:
        patch.delattr("pathlib.Path.read_bytes")
        old = ModelFile.read(path)
    path.write_bytes(edited)
    for file, expected in ((ModelFile.read(path), edited), (old, CONTENT)):
        assert is_mapped(file.content)
        assert (file.content, file.sha256) == (expected, hashlib.sha256(expected).hexdigest())
    assert pickle.loads(pickle.dumps(old)).content == CONTENT


def test_a_snapshot_with_a_corrupt_digest_is_replaced(tmp_path, cache_directory):
    (path := tmp_path / "model").write_bytes(CONTENT)
    ModelFile.read(path)
    (entry_path,) = cache_directory.iterdir()
    stored = entry_path.read_bytes()
    for corrupt in (flip_bit(stored, len(CONTENT)), CONTENT.ljust(len(stored), b"\0"), CONTENT):
        entry_path.write_bytes(corrupt)
        assert ModelFile.read(path).sha256 == hashlib.sha256(CONTENT).hexdigest()
        assert entry_path.read_bytes() == stored


def test_a_model_is_read_into_memory_if_the_cache_is_unwritable(tmp_path, cache_directory):
    cache_directory.write_text("a file in place of the directory")
    (path := tmp_path / "model").write_bytes(CONTENT)
    assert ModelFile.read(path).content == CONTENT


def test_a_warm_network_runs_on_the_mapped_constants(tmp_path):
    inputs = {"x0": sample_normal(1, 6, 8, 10)}
    model = make_op_case("Conv", GraphInput(inputs["x0"]), sample_normal(16, 6, 3, 3)).model
    path = save_model(model, tmp_path)
    for _ in ("cold", "warm"):
        network = besra.load(path)
        assert_matches(network.run(inputs), run_onnx_runtime(model, inputs))
    assert is_mapped(network._last_executor.plan.constants.base)


@pytest.mark.parametrize(
    "pattern",
    ["caffe-ultraface/RFB*", "darknet-yolo-fastest/yolo*", "tf-face/opencv*", "tflite-ssd*/*.tflite"],
)
def test_each_reader_accepts_a_snapshot(shared, pattern):
    paths = list((shared / "models").glob(pattern))
    snapshots = list(map(ModelFile.read, paths))
    assert all(is_mapped(file.content) for file in snapshots)
    actual, expected = formats.read_model(*snapshots), formats.read_model(*paths)
    assert (str(actual), actual.metadata) == (str(expected), expected.metadata)
