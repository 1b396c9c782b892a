"""Transposition with shuffles that stay within four lanes, which is cheaper than a gather."""

from collections.abc import Sequence

from besra.jit import Pointer, Value, shuffle
from besra.jit.intrinsics import concatenate_vectors


def load_transposed(rows: Sequence[Pointer]) -> list[Value]:
    """Load four elements at each of `rows`, and return the four columns as vectors."""
    return transpose_rows(load_rows(rows))


def load_rows(rows: Sequence[Pointer]) -> list[Value]:
    """Load four elements at each of `rows`. Vector i of the result has the rows i, i + 4, i + 8 and so on."""
    return [concatenate_vectors([row.load(0, 4) for row in rows[i::4]]) for i in range(4)]


def transpose_rows(vectors: Sequence[Value]) -> list[Value]:
    """Return the four columns of `vectors`, which have the layout of `load_rows`."""
    a, b, c, d = vectors
    lanes = a.lanes

    def select(pattern: Sequence[int], first: Value, second: Value) -> Value:
        return shuffle([start + i for start in range(0, lanes, 4) for i in pattern], first, second)

    columns = []
    for i in (0, 2):
        upper, lower = (select([i, lanes + i, i + 1, lanes + i + 1], *pair) for pair in [(a, b), (c, d)])
        columns += [select([j, j + 1, lanes + j, lanes + j + 1], upper, lower) for j in (0, 2)]
    return columns
