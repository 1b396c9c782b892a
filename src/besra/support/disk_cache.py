"""The disk cache for machine code and plans.

It is disposable: an entry that is missing, corrupt or unwritable only costs a compilation. Entries hold
executable code, so they are private, and only the user may write to the directory. Others may read the
models that are downloaded into it.
"""

import ctypes
import hashlib
import mmap
import os
import sys
import zlib
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

import numpy as np

from besra.errors import Error
from besra.support.files import write_atomically

MAX_BYTES = 2 * 1024**3
MIN_MAPPED_BYTES = 2**21
"""Smaller entries are copied, since each mapping holds a file descriptor."""
_SCAN_COUNT = 64
"""The expected number of eviction scans per `MAX_BYTES` written. Between scans, the cache may exceed it."""
_SUFFIX = ".besra"
CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4096
_WORD_FACTORS = np.arange(1, _BLOCK_BYTES // 4, 2, dtype=np.uint64)
"""For a block's 64-bit words. They are odd and distinct, so the sum depends on each word and its index."""
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994, 0x794C7630}
"""Linux's magic numbers of ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and OverlayFS."""


def get_directory() -> Path:
    if directory := os.environ.get("BESRA_CACHE_DIR"):
        return Path(directory)
    import platformdirs

    return Path(platformdirs.user_cache_dir("besra", appauthor=False))


def create_directory() -> None:
    get_directory().mkdir(mode=0o755, parents=True, exist_ok=True)


def compute_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def is_mappable() -> bool:
    """Return whether the cache is known to be on a file system where a mapping outlives `unlink`.

    On NFS, reading a mapped file that another machine has evicted raises SIGBUS.
    """
    return sys.platform == "linux" and _get_file_system_type(get_directory()) in _LOCAL_FILE_SYSTEMS


def _get_file_system_type(directory: Path) -> int | None:
    """Return `statfs.f_type` for `directory` or, until that is created, for its nearest ancestor."""
    statfs, fields = ctypes.CDLL(None).statfs, (ctypes.c_ulong * 32)()
    for path in (directory, *directory.parents):
        if statfs(os.fsencode(path), fields) == 0:
            return fields[0]
    return None


def open_entry(name: str) -> BufferedReader:
    """Open the entry's file, which ends in a checksum. Raise `OSError` if it is missing or not private."""
    path = get_directory() / (name + _SUFFIX)
    file = path.open("rb")
    if not _is_private(os.fstat(file.fileno())):
        file.close()
        raise PermissionError(f"another user could have written {path}")
    with suppress(OSError):
        os.utime(path)  # for LRU eviction
    return file


def map_entry(file: BufferedReader) -> memoryview:
    """Return the bytes of an open entry, page-aligned and read-only. Processes share those of a large one.

    The mapping outlives eviction and replacement, which unlink an entry's file and never modify it.
    """
    size = os.fstat(file.fileno()).st_size
    if size >= MIN_MAPPED_BYTES and is_mappable():
        with suppress(OSError):  # the process may be out of file descriptors
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    content = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size].data
    file.seek(0)
    return content[: file.readinto(content)].toreadonly()


def read_entry(name: str) -> memoryview | None:
    try:
        with open_entry(name) as file:
            entry = map_entry(file)
    except OSError:
        return None
    content = entry[:-CHECKSUM_BYTES]
    return content if entry[-CHECKSUM_BYTES:] == _compute_checksum(name, content) else None


def write_entry(name: str, content: bytes | memoryview, trailer: bytes = b"") -> None:
    """Store the concatenation of `content`, which is not copied, and `trailer`."""
    with suppress(OSError, Error):
        create_directory()
        split = len(content) - len(content) % _BLOCK_BYTES
        chunks = memoryview(content)[:split], bytes(content[split:]) + trailer
        checksum, size = _compute_checksum(name, *chunks), len(content) + len(trailer)
        # The checksum serves as a random number, so processes need no shared running total.
        if int.from_bytes(checksum) / 256**CHECKSUM_BYTES < _SCAN_COUNT * size / MAX_BYTES:
            _evict_entries(size)
        write_atomically(get_directory() / (name + _SUFFIX), *chunks, checksum, is_private=True)


def _compute_checksum(name: str, *chunks: bytes | memoryview) -> bytes:
    """Return a CRC of each whole block's weighted sum, which is faster than its CRC, and of the rest."""
    crc = zlib.crc32(name.encode())
    for chunk in chunks:
        words = np.frombuffer(chunk, np.uint64, len(chunk) // _BLOCK_BYTES * _BLOCK_BYTES // 8)
        crc = zlib.crc32(np.vecdot(words.reshape(-1, len(_WORD_FACTORS)), _WORD_FACTORS), crc)
        crc = zlib.crc32(chunk[words.nbytes :], crc)
    return crc.to_bytes(CHECKSUM_BYTES)


def _is_private(status: os.stat_result) -> bool:
    """Return whether no other user can have written the file. On Windows, the profile's ACLs ensure that."""
    return os.name == "nt" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def _evict_entries(required_bytes: int) -> None:
    """Delete the least recently used entries until `required_bytes` more fit."""
    entries = []
    for path in get_directory().glob("*" + _SUFFIX):
        with suppress(FileNotFoundError):  # another process may be evicting too
            entries.append((path.stat(), path))
    excess_bytes = sum(status.st_size for status, _ in entries) + required_bytes - MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess_bytes <= 0:
            break
        with suppress(PermissionError):  # the file is another user's, or is open on Windows
            path.unlink(missing_ok=True)
            excess_bytes -= status.st_size
