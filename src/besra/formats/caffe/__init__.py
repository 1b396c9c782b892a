"""Caffe: a prototxt that lists the layers, and a caffemodel that holds their weights."""

from besra.formats.caffe.reader import read_graph

__all__ = ["read_graph"]
