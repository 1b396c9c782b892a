"""Model files, whose content is held in the disk cache instead of in each process's memory.

A detector keeps its model's content, to be pickled, and a network to compile for other shapes. The file
cannot be mapped, since its owner may overwrite it. So the cache stores a snapshot with its digest. A warm
start compares the file with the snapshot, which is several times as fast as hashing it, and leaves the
snapshot's pages unmapped until they are read.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from besra.support import disk_cache
from besra.support.files import LoadedFile

MIN_SNAPSHOT_BYTES = 2**24
_MAX_SNAPSHOT_BYTES = disk_cache.MAX_BYTES // 4  # plans need the rest
_CHUNK_BYTES = 2**16
_DIGEST_LENGTH = 64


class ModelFile(LoadedFile):
    @classmethod
    def _read_path(cls, path: Path) -> LoadedFile:
        has_snapshot_size = MIN_SNAPSHOT_BYTES <= path.stat().st_size <= _MAX_SNAPSHOT_BYTES
        if not (has_snapshot_size and disk_cache.is_mappable()):
            return super()._read_path(path)
        name = disk_cache.compute_key("snapshot", path.resolve())
        if snapshot := cls._map_snapshot(path, name):
            return snapshot
        content = path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        disk_cache.write_entry(name, content, _encode_trailer(digest))
        return cls._map_snapshot(path, name) or cls(path, content, sha256=digest)

    @classmethod
    def _map_snapshot(cls, path: Path, name: str) -> LoadedFile | None:
        """Return None unless the entry `name` has exactly the content that `path` has now."""
        with suppress(OSError), path.open("rb") as file, disk_cache.open_entry(name) as entry:
            chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
            if all(chunk == entry.read(len(chunk)) for chunk in chunks):
                size, trailer = entry.tell(), entry.read(_CHUNK_BYTES)[: -disk_cache.CHECKSUM_BYTES]
                digest = trailer[:_DIGEST_LENGTH].decode("latin-1")
                if trailer == _encode_trailer(digest):
                    return cls(path, disk_cache.map_entry(entry)[:size], sha256=digest)
        return None


def _encode_trailer(digest: str) -> bytes:
    """The digest selects the plans, so it has its own checksum. The entry's would need a pass over it all."""
    return (digest + disk_cache.compute_key(digest)).encode()
