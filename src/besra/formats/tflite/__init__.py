"""TensorFlow Lite (LiteRT) models."""

from besra.formats.tflite.reader import read_graph

__all__ = ["read_graph"]
