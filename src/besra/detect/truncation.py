"""Apply `max_detections` to a prediction, and report the boxes that it drops."""

import warnings
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from besra.detections import Detections
from besra.errors import TruncationWarning
from besra.graph import Array


def truncate_detections(detections: Detections, max_detections: int) -> Detections:
    """Keep the top `max_detections` boxes of a prediction that was limited to one more."""
    if len(detections) <= max_detections:
        return detections
    return replace(detections[:max_detections], is_truncated=True)


def reaches_fixed_limit(class_ids: Array, fixed_limits: Collection[int]) -> bool:
    """Return whether the number of boxes, in total or of one class, equals a limit in the model."""
    if not fixed_limits or len(class_ids) < min(fixed_limits):
        return False
    return any(n in fixed_limits for n in [len(class_ids), *np.unique(class_ids, return_counts=True)[1]])


def warn_truncated(source: str, max_detections: int) -> None:
    message = (
        f"{source} has more than {max_detections} objects or filled the model's own limit, and those with "
        "the lowest scores were dropped; raise max_detections (--max-detections) or that limit to keep them"
    )
    warnings.warn(message, TruncationWarning, stacklevel=3)
