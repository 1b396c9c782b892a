"""`Detector`, with the identification, graph construction and prediction behind it."""

from besra.detect.detector import Detector
from besra.detect.recipe import Recipe

__all__ = ["Detector", "Recipe"]
