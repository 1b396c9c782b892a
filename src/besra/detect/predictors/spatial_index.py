"""A uniform grid over boxes, to which boxes can be added between queries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from besra.graph import Array


class GridIndex:
    """A query costs time for the boxes in the cells that it touches, whatever their total number."""

    def __init__(self, cell_size: float) -> None:
        self._cell_size = cell_size
        self._cells: dict[tuple[int, int, int], set[int]] = defaultdict(set)

    def insert(self, index: int, box: Sequence[float], group: int = 0) -> None:
        """Add a finite box (x1, y1, x2, y2)."""
        for cell in self._get_cells(box, group):
            self._cells[cell].add(index)

    def query(self, box: Sequence[float], group: int = 0) -> Array:
        """Return sorted indices that include those of all boxes in `group` that intersect `box`."""
        indices = set[int]().union(*(self._cells.get(cell, ()) for cell in self._get_cells(box, group)))
        return np.sort(np.fromiter(indices, np.int64, len(indices)))

    def _get_cells(self, box: Sequence[float], group: int) -> Iterator[tuple[int, int, int]]:
        left, top, right, bottom = (int(coordinate // self._cell_size) for coordinate in box)
        return product([group], range(left, right + 1), range(top, bottom + 1))
