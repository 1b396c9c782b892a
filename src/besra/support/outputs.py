"""Validate output paths before a job starts, and build file names that the file system accepts."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from besra.errors import Error, require
from besra.support.files import convert_write_errors

_MAX_NAME_LENGTH = 255


def check_output(path: Path, inputs: Iterable[object] = ()) -> None:
    """Raise `Error` unless `path` is writable as a file, and differs from each path among `inputs`."""
    with convert_write_errors(path):
        require(not path.is_dir(), f"{path}: the output is a directory; specify a file in it")
        require(path.parent.is_dir(), f"{path}: there is no directory {path.parent}")
    input_ids = (get_file_id(Path(x)) for x in inputs if isinstance(x, str | os.PathLike))
    if path.exists() and get_file_id(path) in input_ids:
        raise Error(f"{path}: the output is an input of this job; specify another file")
    require(os.access(path if path.exists() else path.parent, os.W_OK), f"{path}: the output is not writable")


def check_replaceable(path: Path, is_own_output: Callable[[Path], bool], description: str) -> None:
    """Refuse to replace a non-empty file, unless `is_own_output` recognizes its content."""
    with convert_write_errors(path):
        require(
            not path.is_file() or not path.stat().st_size or is_own_output(path),
            f"{path}: the file exists and may be yours, as it is not {description} that besra wrote; "
            "move or delete it, or specify another output",
        )


def build_file_name(stem: str, suffix: str) -> str:
    """Return `stem + suffix`. If the last component is too long, a hash replaces the end of its stem.

    >>> name = build_file_name("a" * 251, ".0.jpg")
    >>> len(name), name[-26:]
    (255, 'aaa~772f911dd9d66928.0.jpg')
    """
    directory, separator, name = stem.rpartition("/")
    if _measure_name(name + suffix) > _MAX_NAME_LENGTH:
        suffix = f"~{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}{suffix}"
        while _measure_name(name + suffix) > _MAX_NAME_LENGTH:
            name = name[:-1]
    return directory + separator + name + suffix


def _measure_name(name: str) -> int:
    """Windows and macOS limit a file name's UTF-16 code units, and other systems its bytes."""
    if sys.platform in ("win32", "darwin"):
        return len(name.encode("utf-16-le", "surrogatepass")) // 2
    return len(os.fsencode(name))


def get_file_id(path: Path) -> object:
    """Return an id that is equal for all paths of one file, such as links and case variants."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return path.absolute()
    return status.st_dev, status.st_ino
