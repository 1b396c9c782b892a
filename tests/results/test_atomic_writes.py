"""Atomic writes of output files and cache entries."""

import os
import stat
from pathlib import Path

import pytest

import besra
from besra.support import disk_cache
from besra.support.files import write_atomically

pytestmark = pytest.mark.linux


@pytest.fixture
def link(tmp_path):
    """A symbolic link to the group-writable file "target"."""
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o660)
    (link := tmp_path / "link").symlink_to(target)
    return link


def test_a_write_follows_a_link_and_preserves_permissions(link):
    write_atomically(link, b"n", b"ew")
    assert (link.is_symlink(), link.read_bytes(), stat.S_IMODE(link.stat().st_mode)) == (True, b"new", 0o660)


def test_a_private_write_replaces_a_link(link, tmp_path):
    write_atomically(link, b"new", is_private=True)
    assert (link.is_symlink(), link.read_bytes(), stat.S_IMODE(link.stat().st_mode)) == (False, b"new", 0o600)
    assert (tmp_path / "target").read_bytes() == b"old"


def test_a_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


def test_a_failed_write_changes_nothing(link, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write a read-only file
    with pytest.raises(besra.Error, match="read-only"):
        write_atomically(link, b"new")
    assert link.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2


def test_the_cache_evicts_a_leftover_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 1500)
    with monkeypatch.context() as patch:  # simulate a kill before the rename
        patch.setattr(Path, "replace", lambda *_: None)
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        disk_cache.write_entry("first", bytes(1000))
    assert len(list(tmp_path.iterdir())) == 1
    disk_cache.write_entry("second", bytes(1000))
    assert [path.name for path in tmp_path.iterdir()] == ["second.besra"]
