"""The disk cache saves work, and never changes a result."""

import errno
import os

import numpy as np
import pytest

import besra
from besra.support import disk_cache
from tests.support.caffe_models import INPUT_HEADER, format_param_layer, write_model
from tests.support.engine import run_python
from tests.support.onnx_cases import GraphInput, assert_matches, make_op_case, run_onnx_runtime, save_model
from tests.support.reference import sample_normal

X = {"x0": sample_normal(1, 6, 8, 10)}

SCRIPT = """
    import sys, numpy, besra
    from besra.devices.cpu import compiler

    compiled, optimize = [], compiler.optimize_module
    compiler.optimize_module = lambda *arguments: compiled.append(arguments) or optimize(*arguments)
    result = besra.load(*sys.argv[2:]).run(numpy.ones((1, 6, int(sys.argv[1]), 10), "f4"))
    cold_modules = {"onnx", "google.protobuf", "besra.formats.caffe", "besra.compiler.pipeline"}
    print(bool(compiled), bool(cold_modules & set(sys.modules)), result["y"].sum())
"""


def run_process(*paths, height=40):
    """Run in a new process. Return whether it compiled, whether it parsed or planned, and the result."""
    compiled, planned, result = run_python(SCRIPT, height, *paths).split()
    return compiled == "True", planned == "True", result


def build_conv_model(seed=1):
    return make_op_case("Conv", GraphInput(X["x0"]), sample_normal(4, 6, 3, 3, seed=seed)).model


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("kind", ["onnx", "caffe"])
def test_a_warm_start_neither_parses_nor_compiles(tmp_path, kind):
    text = INPUT_HEADER + format_param_layer(
        "Convolution", "convolution", "num_output: 4 kernel_size: 3 bias_term: false"
    )
    paths = (
        [save_model(build_conv_model(), tmp_path)]
        if kind == "onnx"
        else write_model(tmp_path, text, sample_normal(4, 6, 3, 3))
    )
    compiled, planned, result = run_process(*paths)
    assert compiled and planned
    assert run_process(*paths) == (False, False, result)
    # Only a size that suits another algorithm would need other kernels.
    assert run_process(*paths, height=61)[:2] == (False, True), "a new size needs a plan, but no new code"


def test_corrupt_entries_are_rebuilt(tmp_path, cache_directory):
    path = save_model(build_conv_model(), tmp_path)
    *_, result = run_process(path)
    for corrupt in (lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:1] + bytes([b[1] ^ 1]) + b[2:]):
        for entry in cache_directory.iterdir():
            entry.write_bytes(corrupt(entry.read_bytes()))
        assert run_process(path) == (True, True, result)
    assert run_process(path) == (False, False, result)


def test_a_model_edited_in_place_is_a_new_model(tmp_path):
    path = save_model(build_conv_model(1), tmp_path)
    old_network, old_stat = besra.load(path), path.stat()
    besra.load(path).run(X)
    save_model(build_conv_model(2), tmp_path)
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    assert path.stat().st_size == old_stat.st_size
    assert_matches(besra.load(path).run(X), run_onnx_runtime(build_conv_model(2), X))
    assert_matches(old_network.run(X), run_onnx_runtime(build_conv_model(1), X))


def test_each_call_signature_has_a_separate_entry(tmp_path):
    path = save_model(make_op_case("Neg", GraphInput(X["x0"])).model, tmp_path)
    x = abs(10 * X["x0"]).astype(np.uint8)
    for _ in ("cold", "warm"):
        for dtype in (np.uint8, np.float16, np.float32):
            np.testing.assert_array_equal(besra.load(path).run(x.astype(dtype))["y"], -1.0 * x)
        np.testing.assert_array_equal(besra.load(path).run(x, scale=-2)["y"], 2.0 * x)
        np.testing.assert_array_equal(besra.load(path).run(x, "x0")["x0"], x)


def test_an_unwritable_cache_is_not_an_error(tmp_path, cache_directory):
    cache_directory.write_text("a file in place of the directory")
    assert_matches(
        besra.load(save_model(build_conv_model(), tmp_path)).run(X), run_onnx_runtime(build_conv_model(), X)
    )


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_an_entry_that_others_could_have_written_is_ignored(cache_directory):
    disk_cache.write_entry("entry", b"code")
    (entry,) = cache_directory.iterdir()
    assert disk_cache.read_entry("entry") == b"code"
    assert not (cache_directory.stat().st_mode & 0o022 or entry.stat().st_mode & 0o077)
    entry.chmod(0o666)
    assert disk_cache.read_entry("entry") is None


def test_a_full_read_only_cache_is_still_readable(cache_directory, monkeypatch):
    """Root can write anywhere, so the errors are mocked."""

    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    disk_cache.write_entry("old", b"code")
    for name in ("os.utime", "pathlib.Path.unlink", "os.open"):
        monkeypatch.setattr(name, raise_read_only)
    disk_cache.write_entry("new", b"code")
    assert (disk_cache.read_entry("old"), disk_cache.read_entry("new")) == (b"code", None)


def test_the_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    for age, name in enumerate("ab"):
        disk_cache.write_entry(name, bytes(1000))
        os.utime(next(cache_directory.glob(f"{name}.*")), (age, age))
    disk_cache.read_entry("a")
    disk_cache.write_entry("c", bytes(1000))
    assert [name for name in "abc" if disk_cache.read_entry(name)] == ["a", "c"]


def test_small_writes_rarely_scan_the_directory_but_keep_it_near_its_limit(cache_directory, monkeypatch):
    evictions, evict = [], disk_cache._evict_entries
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 64_000)
    monkeypatch.setattr(disk_cache, "_evict_entries", lambda size: evictions.append(evict(size)))
    for index in range(1000):
        disk_cache.write_entry(disk_cache.compute_key(index), bytes(100))
    assert len(evictions) < 150
    assert 60_000 < sum(entry.stat().st_size for entry in cache_directory.iterdir()) < 70_000
