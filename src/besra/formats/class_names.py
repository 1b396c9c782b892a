"""Read text files of class names, for both models and datasets."""

import re
from collections.abc import Mapping, Sequence

from besra.errors import error_context, require
from besra.support.files import LoadedFile

MAX_CLASS_ID = 2**20

_COMMENT = re.compile(r"#(?!\d)")  # "#1" is a name
_NUMBERED_LINE = re.compile(r"(?P<id>\d{1,9})(?P<separator>\s*[:,;]\s*|\s+)(?P<name>\S.*)")


def split_class_names(text: str) -> list[str]:
    """Return each line as a name, so that an empty line or "???" keeps its class id, as TFLite requires."""
    return [line.strip() for line in text.rstrip().split("\n")]


def read_class_names(file: LoadedFile, has_comments: bool = True) -> list[str]:
    """Return the names by class id. Each line is a name, or each is an id and a name.

    >>> from pathlib import Path
    >>> read_class_names(LoadedFile(Path("coral.txt"), b"0  person\\n2  hot dog"))
    ['person', '1', 'hot dog']
    >>> read_class_names(LoadedFile(Path("coins.txt"), b"1 euro\\n2 euros"))
    ['1 euro', '2 euros']
    """
    with error_context(file):
        require(not {"\0", "\ufffd"} & set(file.text), "the file is not UTF-8 text; save it as UTF-8")
        lines = list(filter(None, split_class_names(file.text)))
        if has_comments and any(len(line) > 1 for line in lines):  # in an alphabet, "#" is a class
            lines = [line for line in lines if not _COMMENT.match(line)]
        require(lines, "the file has no labels; write one on each line")
        matches = list(filter(None, map(_NUMBERED_LINE.fullmatch, lines)))
        if len(matches) < len(lines) or _are_names_with_numbers(matches):
            return lines
        names = {int(match["id"]): match["name"] for match in matches}
        require(len(names) == len(lines), "two lines have the same class id; use one line for each class")
        return fill_label_gaps(names)


def _are_names_with_numbers(matches: Sequence[re.Match[str]]) -> bool:
    """Distinguish "20 km/h" or "2:1" from an id and a name. Ids start at 0, or have a wider separator."""
    if len({match["name"] for match in matches}) == 1 < len(matches):
        return True
    has_wide_separator = all(len(match["separator"].expandtabs(8)) > 1 for match in matches)
    return not has_wide_separator and min(int(match["id"]) for match in matches) > 0


def fill_label_gaps(names: Mapping[int, str]) -> list[str]:
    """Return the names by class id, with the id as the name of a class that has none."""
    last_id = max(names, default=-1)
    require(last_id <= MAX_CLASS_ID, f"class ids in labels must be at most {MAX_CLASS_ID}")
    return [names.get(class_id, str(class_id)) for class_id in range(last_id + 1)]
