"""The user's head functions, which decode on the host."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from besra.detect.recipe import Size
from besra.errors import Error
from besra.graph import FLOAT, Array

HeadFunction: TypeAlias = Callable[[Mapping[str, Array], Size], tuple[Any, ...]]
"""Maps the outputs and the input size to boxes in input pixels, scores, class ids and optional keypoints."""


def validate_head_result(result: Any) -> tuple[Array, Array, Array, Array | None]:
    """Return the boxes, scores, class ids and keypoints that a `HeadFunction` returned, as arrays."""
    expected = "a head must return boxes [N, 4], scores [N], integer class ids [N]"
    expected += " and optional keypoints [N, K, 2], or [N, K, 3] with confidences"
    try:
        boxes, scores, class_ids, *keypoints = arrays = [np.asarray(x, FLOAT) for x in result]
    except (TypeError, ValueError):
        raise Error(expected) from None
    count = scores.size
    if not (
        scores.shape == class_ids.shape == (count,)
        and (boxes.shape == (count, 4) or boxes.size == count == 0)
        and (abs(class_ids) < 2**31).all()
        and (class_ids % 1 == 0).all()
        and len(keypoints) <= 1
        and all(x.ndim == 3 and x.shape[::2] in ((count, 2), (count, 3)) for x in keypoints)
    ):
        raise Error(f"{expected}; it returned arrays of shapes {[list(x.shape) for x in arrays]}")
    return boxes.reshape(-1, 4), scores, class_ids.astype(np.int64), keypoints[0] if keypoints else None
