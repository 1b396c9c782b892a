"""The table with which a plan applies the caller's `classes` to a box list."""

from collections.abc import Iterable

import numpy as np

from besra.detect.options import PostprocessOptions
from besra.graph import Array

_MAX_CLASS_ID = 2**16 - 1  # for a model whose classes are unknown


def list_table_ids(class_ids: Iterable[int]) -> Array:
    """Return every id from 0 to the highest of `class_ids`."""
    return np.arange(max(class_ids, default=_MAX_CLASS_ID) + 1, dtype=np.int64)


def create_class_factors(options: PostprocessOptions, class_ids: Iterable[int]) -> Array:
    """Return the factor on the scores of each class id: 1 if the class is selected, or else NaN."""
    return np.where(options.get_class_mask(list_table_ids(class_ids)), np.float32(1), np.float32(np.nan))
