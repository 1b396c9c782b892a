"""Writes any model that besra reads as standard ONNX, with or without its pre- and postprocessing."""

from besra.export.models import to_onnx

__all__ = ["to_onnx"]
