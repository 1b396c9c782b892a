"""OpenCV's two built-in people detectors. NOTICE credits their weights."""

from functools import cache
from pathlib import Path

from besra.errors import require
from besra.hog.model import Model


@cache
def people(kind: str = "default") -> Model:
    """Return Dalal and Triggs's model for a 64x128 window, or the "daimler" model for 48x96."""
    require(kind in ("default", "daimler"), f"kind must be default or daimler, not {kind!r}")
    return Model.load(Path(__file__).with_name(f"people_{kind}.json"))
