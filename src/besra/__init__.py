"""An object-detection engine that compiles the whole way from pixels to boxes."""

import importlib
from typing import TYPE_CHECKING, Any

from besra.detect import Detector, Recipe
from besra.detections import Detections
from besra.errors import Error, TruncationWarning
from besra.graph import Graph
from besra.graph.custom import register_layer, unregister_layer
from besra.masks import CroppedMasks
from besra.network.network import Network, load

if TYPE_CHECKING:
    from besra.detect.streaming import Result
    from besra.evaluation import evaluate
    from besra.media.drawing import annotate
    from besra.quantization.job import quantize
    from besra.results import save

__version__ = "0.1.0"
__all__ = [
    "CroppedMasks",
    "Detections",
    "Detector",
    "Error",
    "Graph",
    "Network",
    "Recipe",
    "Result",
    "TruncationWarning",
    "annotate",
    "evaluate",
    "load",
    "quantize",
    "register_layer",
    "save",
    "unregister_layer",
]


_LAZY = {
    "Result": "detect.streaming",
    "annotate": "media.drawing",
    "evaluate": "evaluation",
    "quantize": "quantization.job",
    "save": "results",
}
_MODULES = ("cv", "export", "hog", "ops")


def __getattr__(name: str) -> Any:
    """These are imported at their first use, so that a detector starts sooner."""
    if name in _LAZY:
        return getattr(importlib.import_module(f"besra.{_LAZY[name]}"), name)
    if name not in (*_MODULES, "ray"):
        raise AttributeError(f"module 'besra' has no attribute {name!r}")
    return importlib.import_module(f"besra.{name}")


def __dir__() -> list[str]:
    """Without `ray`, since `help` gets every name, and that one needs an extra."""
    return sorted({*globals(), *_LAZY, *_MODULES})
