"""Derive unique output names from sources."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from besra.detect.streaming import Result
from besra.media.sources import Source
from besra.support.outputs import build_file_name


def assign_media_names(sources: list[Source]) -> dict[Source, str]:
    """Return a relative path without a suffix for each source. Duplicates are numbered."""
    return _deduplicate(_get_stems(sources))


def assign_result_names(sources: list[Source]) -> dict[Source, str]:
    """Like `assign_media_names`, but duplicates get their suffix and the differing part of their path.

    A number could move to another file when a directory changes, and a resumed job would confuse the two.
    """
    names = _get_stems(sources)
    duplicates = defaultdict(list)
    for source, name in names.items():
        if source.is_file:
            duplicates[_normalize_name(name)].append(source)
    for group in (group for group in duplicates.values() if len(group) > 1):
        paths = [Path(os.path.abspath(x.location)) for x in group]  # noqa: PTH100  (links keep their names)
        common_parent = os.path.commonpath([path.parent for path in paths])
        names |= {x: path.relative_to(common_parent).as_posix() for x, path in zip(group, paths, strict=True)}
    return _deduplicate(names)


def build_frames_directory_name(name: str) -> str:
    return build_file_name(name, ".frames")


def build_frame_name(name: str, result: Result, suffix: str) -> str:
    """Return the relative path of a file that belongs to one image, or to one frame of a video."""
    if result.media_source.kind == "image":
        return build_file_name(name, suffix)
    return f"{build_frames_directory_name(name)}/{result.frame:06}{suffix}"


def _get_stems(sources: list[Source]) -> dict[Source, str]:
    return {source: source.relative_path.with_suffix("").as_posix() for source in sources}


def _deduplicate(names: Mapping[Source, str]) -> dict[Source, str]:
    unique: dict[Source, str] = {}
    used: set[str] = set()
    counters: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
    for source, name in names.items():
        candidates = (name if n == 1 else f"{name}-{n}" for n in counters[_normalize_name(name)])
        unique[source] = next(x for x in candidates if _normalize_name(x) not in used)
        used.add(_normalize_name(unique[source]))
    return unique


def _normalize_name(name: str) -> str:
    """Some file systems ignore case, and COCO's ids ignore leading zeros."""
    return str(int(name)) if name.isdecimal() else name.casefold()
