"""TensorFlow's frozen graphs, alone or with the pbtxt files that OpenCV uses."""

from besra.formats.tensorflow.reader import read_graph

__all__ = ["read_graph"]
