"""ONNX files, in any opset."""

from besra.formats.onnx.reader import OPERATORS, read_graph

__all__ = ["OPERATORS", "read_graph"]
