"""Translates Caffe's layers, and those of its common forks, to graph operators.

Each translator declares the fields that it supports, with Caffe's defaults. To support another layer
type, add a translator: the parser's schema and the report of unsupported fields derive from them.
"""

from besra.formats.caffe.layers import (  # noqa: F401
    arithmetic,
    conv_pool,
    flow,
    movement,
    parametric,
    regions,
    resize,
    ssd,
)
from besra.formats.caffe.layers.translation import TRANSLATIONS, Blob, CaffeLayer, PendingOp, normalize_type

__all__ = ["TRANSLATIONS", "Blob", "CaffeLayer", "PendingOp", "normalize_type"]
