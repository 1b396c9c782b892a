"""Darknet: a cfg that lists the layers, and a file of their weights in the same order."""

from besra.formats.darknet.reader import read_graph

__all__ = ["read_graph"]
