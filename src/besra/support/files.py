"""Read files into memory, and write them atomically."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os.path import isfile, realpath
from pathlib import Path
from typing import Any, TypeAlias

from besra.errors import Error, error_context, require

PathName: TypeAlias = str | os.PathLike[str]

_TEMPORARY_SUFFIX = ".tmp.besra"  # ends like a cache entry, so that the cache evicts what a crash leaves
_BLOB_STORE_MARKER = ".huggingface-shared-blobs"


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise Error(f"expected a file path, not {type(value).__name__}")
    return Path(value)


@dataclass(frozen=True)
class LoadedFile:
    """A file's content in memory. Later changes to the file, even its removal, do not affect it."""

    path: Path
    content: bytes | memoryview = field(repr=False)
    companions: dict[str, "LoadedFile"] = field(default_factory=dict, repr=False, compare=False)
    """The files that `read_companion` has read, by the name that this file uses for each."""
    configs: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """For a model, the text of the configuration files that describe it, by file name."""
    sha256: str | None = field(default=None, repr=False, compare=False)
    """The hexadecimal digest of `content`, if it is already known."""

    @classmethod
    def read(cls, source: "PathName | LoadedFile") -> "LoadedFile":
        if isinstance(source, LoadedFile):
            return source
        path = as_path(source)
        with error_context(path):
            try:
                require(not path.is_dir(), "the path is a directory; specify a file in it")
                return cls._read_path(path)
            except FileNotFoundError:
                raise Error("there is no such file; check the path") from None
            except ValueError:
                raise Error("the path is invalid; pass a file's content as bytes") from None
            except MemoryError as error:
                raise Error("there is not enough memory to read the file") from error
            except OSError as error:
                raise Error(f"cannot read the file: {error.strerror}") from None

    @classmethod
    def _read_path(cls, path: Path) -> "LoadedFile":
        return cls(path, path.read_bytes())

    def read_companion(self, name: str) -> "LoadedFile":
        """Read a file that this one references. It must be in the same directory tree, for security."""
        if name not in self.companions:
            require("\0" not in name, f"{name!r} is not a valid file name; export the model again")
            path = self.path.parent / name
            roots = self._get_companion_roots()
            # On Windows, merely resolving a network path would connect to its host.
            if Path(name).drive or not any(map(Path(realpath(path)).is_relative_to, roots)):
                raise Error(f"the data file {name!r} is outside the model's directory; move it there")
            if not isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
                raise Error(f"the model references {path}, which is missing; keep them together")
            self.companions[name] = self.read(path)
        return self.companions[name]

    def _get_companion_roots(self) -> list[Path]:
        """Download caches hold symbolic links, whose targets share another directory or a blob store."""
        directory = Path(realpath(self.path.parent))
        stores = [x / "blobs" for x in directory.parents if isfile(x / "blobs" / _BLOB_STORE_MARKER)]  # noqa: PTH113
        return [directory, Path(realpath(self.path)).parent, *stores]

    @property
    def text(self) -> str:
        return io.TextIOWrapper(io.BytesIO(self.content), "utf-8-sig", errors="replace").read()

    def __str__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"content": bytes(self.content)}  # a memoryview cannot be pickled


def read_prefix(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


@contextmanager
def convert_write_errors(path: PathName | None, *error_types: Any) -> Iterator[None]:
    """Convert `OSError` and `error_types` to an `Error` that names `path`, which is None for stdout."""
    try:
        yield
    except (OSError, *error_types) as error:
        if path is None:  # the CLI exits silently on a broken pipe
            raise
        raise Error(f"{path}: cannot write the output: {error.strerror}") from None


def write_atomically(path: PathName, *chunks: bytes | memoryview, is_private: bool = False) -> None:
    """Write `chunks` to a temporary file and rename it, so that `path` is either complete or unchanged.

    An existing file keeps its permissions, a symbolic link is followed, and a pipe or device is written
    directly. If `is_private`, whatever is at `path` is replaced by a file that only its owner can access.
    """
    target = Path(path)
    with convert_write_errors(path):
        is_update = not is_private and target.exists()
        if is_update and not target.is_file():
            target.write_bytes(b"".join(chunks))
            return
        target = target if is_private else target.resolve()
        temporary = target.with_name(f".{os.urandom(16).hex()}{_TEMPORARY_SUFFIX}")
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=0o600 if is_private else 0o666)) as file:
                if is_update:
                    temporary.chmod(target.stat().st_mode)
                    require(os.access(temporary, os.W_OK), f"{path}: the output is read-only")
                file.writelines(chunks)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
