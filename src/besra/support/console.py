"""Terminal output. File names, labels and layer names are untrusted, so they are escaped."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO, TypeVar

from rich.cells import cell_len

Item = TypeVar("Item")


def escape_unprintable(text: object) -> str:
    """Escape control characters, so that they cannot control a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_error(error: Exception | str) -> None:
    print("besra:", "\n".join(map(escape_unprintable, str(error).split("\n"))), file=sys.stderr)


def is_stderr_tty() -> bool:
    """Return whether standard error is a terminal, where progress bars may be shown."""
    return bool(sys.stderr and sys.stderr.isatty())


def track_progress(items: Sequence[Item], title: str) -> Iterable[Item]:
    from tqdm import tqdm

    return tqdm(items, title, leave=False) if is_stderr_tty() else items


def print_table(rows: Iterable[Sequence[object]], align: str, file: TextIO | None = None) -> None:
    """Print cells without wrapping or truncation. `align` has "<" or ">" for each column."""
    cells = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for cell, width, alignment in zip(row, widths, align, strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(cell + padding if alignment == "<" else padding + cell)
        print("  ".join(padded).rstrip(), file=file)
