"""The graph IR that every format reader builds and every back end compiles."""

from besra.graph.graph import Graph, InputSpec, Layer, Pin
from besra.graph.operator import FLOAT, Array, Composite, Operator, Shape, TensorInfo

__all__ = [
    "FLOAT",
    "Array",
    "Composite",
    "Graph",
    "InputSpec",
    "Layer",
    "Operator",
    "Pin",
    "Shape",
    "TensorInfo",
]
