"""Reads a Caffe model as OpenCV 4 does: weights may be missing, and two layers compute differently."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from besra.cv.dnn.caffe_weights import EditableCaffemodel
from besra.cv.dnn.weights import BlobsByLayer
from besra.errors import error_context
from besra.formats.caffe.layers.conv_pool import SparsePool
from besra.formats.caffe.prototxt import read_prototxt
from besra.formats.caffe.reader import build_graph
from besra.graph import Array, Graph
from besra.support.files import LoadedFile


class CaffeLayerInfo(NamedTuple):
    """The properties of a Caffe layer that the graph does not record."""

    type: str
    tops: Sequence[str]
    blobs: Sequence[Array]
    missing_weights_message: str | None


def read_caffe(
    prototxt: LoadedFile, caffemodel: LoadedFile | None, overrides: BlobsByLayer
) -> tuple[Graph, dict[str, CaffeLayerInfo]]:
    with error_context(prototxt):
        net = read_prototxt(prototxt.text)
    # OpenCV's Axpy scales the third bottom, and adds the second.
    specs = [
        replace(x, bottoms=x.bottoms[:1] + x.bottoms[:0:-1]) if x.type == "Axpy" and not x.is_custom else x
        for x in net.layers
    ]
    weights = EditableCaffemodel(caffemodel, overrides)
    graph = build_graph(replace(net, layers=specs), weights, str(prototxt))
    for layer in graph.layers:
        if isinstance(layer.op, SparsePool):
            layer.op = replace(layer.op, matches_opencv=True)
    return graph, {
        x.name: CaffeLayerInfo(x.type, x.tops, weights.blobs.get(x.name, ()), weights.missing.get(x.name))
        for x in reversed(net.layers)  # of layers that share a name, the first keeps it
    }
