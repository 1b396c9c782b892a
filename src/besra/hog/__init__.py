"""Histograms of oriented gradients (HOG), in the variants of Arm Compute Library (ACL) and of OpenCV.

>>> import numpy as np
>>> describe(np.zeros((48, 64), np.uint8), Model()).shape
(5, 7, 36)
"""

from typing import TYPE_CHECKING, Any

from besra.hog.detection import detect
from besra.hog.features import describe, windows
from besra.hog.grouping import group_rectangles
from besra.hog.model import Model
from besra.hog.people import people

if TYPE_CHECKING:
    from besra.hog.training.trainer import train

__all__ = ["Model", "describe", "detect", "group_rectangles", "people", "train", "windows"]


def __getattr__(name: str) -> Any:
    """Import `train` lazily, as its dependencies are slow to import."""
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from besra.hog.training.trainer import train

    return train
