"""List the files under a directory or a glob pattern, without duplicates from symbolic links."""

# ruff: noqa: PTH112  (pathlib raises on a long name or a denied permission)

import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

ErrorHandler: TypeAlias = Callable[[OSError], None]


def has_wildcard(text: str) -> bool:
    return any(character in text for character in "*?[")


def walk_files(directory: Path, on_error: ErrorHandler) -> Iterator[Path]:
    """Yield every entry under `directory` that is neither hidden nor a directory."""
    for parent, names in _walk_directories(directory, on_error, set()):
        yield from (parent / name for name in names)


def match_files(pattern: Path, on_error: ErrorHandler) -> Iterator[Path]:
    """Yield the files that `pattern` matches, and those under the directories that it matches."""
    paths = [Path(pattern.anchor)]
    for part in pattern.relative_to(pattern.anchor).parts:
        if part == "**":  # glob's own recursion follows symbolic-link loops
            visited: set[str] = set()
            paths = [parent for path in paths for parent, _ in _walk_directories(path, on_error, visited)]
        else:
            paths = [path / name for path in paths for name in _match_names(path, part, on_error)]
    visited = set()
    files: dict[tuple[str, str], Path] = {}
    for path in paths:
        listing = _walk_directories(path, on_error, visited) if os.path.isdir(path) else None
        for parent, names in listing or [(path.parent, [path.name])]:
            real_parent = os.path.realpath(parent)
            for name in names:
                files.setdefault((real_parent, name), parent / name)
    return iter(files.values())


def _match_names(directory: Path, pattern: str, on_error: ErrorHandler) -> list[str]:
    if os.path.isdir(directory) and not os.access(directory, os.R_OK if has_wildcard(pattern) else os.X_OK):
        on_error(PermissionError(13, "Permission denied", str(directory)))
    return sorted(glob.glob(pattern, root_dir=directory))  # noqa: PTH207 (pathlib matches hidden files)


def _walk_directories(
    root: Path, on_error: ErrorHandler, visited: set[str]
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory whose real path is not in `visited`, with the names of its visible files."""
    if not os.path.isdir(root):
        return
    for parent, directories, names in os.walk(root, onerror=on_error, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            directories.clear()
            continue
        visited.add(real_parent)
        directories[:] = sorted(name for name in directories if not name.startswith("."))
        yield Path(parent), [name for name in names if not name.startswith(".")]
