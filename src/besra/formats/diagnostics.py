"""Checks and error reports that several readers share."""

from collections.abc import Iterable, Mapping, Sequence

from besra.errors import Error, require

_MAX_LISTED = 3


class UnsupportedError(Error):
    """The file is valid but uses unsupported features. Registering custom layers may make it readable."""


def reject_unsupported(users: Mapping[str, list[str]], remedy: str) -> None:
    """Raise one error that lists each unsupported feature, if any, with the first layers that use it."""
    if users:
        lines = [f"{key} in {format_list(names)}" if names else key for key, names in users.items()]
        text = "".join(f"\n  {line}" for line in lines)
        raise UnsupportedError(f"unsupported features:{text}\n{remedy}")


def format_list(items: Sequence[str | int]) -> str:
    """Format the first items, and count the rest.

    >>> format_list([2, 3, 5, 7, 11])
    '2, 3, 5 and 2 more'
    """
    text = ", ".join(map(repr, items[:_MAX_LISTED]))
    return f"{text} and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else text


def require_text(text: str, file_type: str) -> None:
    require("\0" not in text, f"the file is binary or UTF-16 text; pass the {file_type}, saved as UTF-8")


def require_utf8(strings: Iterable[object]) -> None:
    """Reject invalid UTF-8, which protobuf returns as bytes instead of str."""
    require(all(isinstance(x, str) for x in strings), "a string is not valid UTF-8; export the model again")
