"""Measures activation ranges, and the prediction error that quantizing each layer causes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.heads.protocol import CallerLimits, Predictions
from besra.detect.letterbox import compute_letterbox
from besra.errors import require
from besra.graph import FLOAT, Array, Graph, Layer, TensorInfo
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv
from besra.graph.operators.image import ImageInput
from besra.media.frames import Frame
from besra.network.network import load
from besra.quantization.prediction_error import (
    COMPARED_BOX_COUNT,
    compute_dense_error,
    compute_list_error,
    compute_tensor_error,
)
from besra.quantization.qdq import ActivationRange, find_quantizable_layers, fold_weights, insert_qdq

_MAX_TRIAL_IMAGES = 16  # for each layer's sensitivity
_MIN_COMPARED_SCORE = 0.05


class Calibrator:
    """Runs the network from its uint8 input to the head tensors."""

    def __init__(self, builder: DetectorGraphBuilder, frames: Iterable[Frame], threads: int | None) -> None:
        recipe, channels = builder.recipe, builder.input_spec.channel_count
        self._size, self._threads = recipe.size, threads
        preprocess = ImageInput((1,) * channels, (0,) * channels, recipe.fill or 0)
        self._images: list[Array] = []
        for frame in map(Frame.to_contiguous, frames):
            tables = compute_letterbox(recipe, frame.layout)[0]
            self._images.append(preprocess.run_reference(frame.pixels, *tables).round().astype(np.uint8))

        graph = Graph(builder.input_spec.graph.source)
        pixels = graph.add_static_input("pixels", TensorInfo(self._images[0].shape, np.dtype(np.uint8)))
        mean, scale = (np.array(x, FLOAT).reshape(-1, 1, 1) for x in (recipe.mean, recipe.scale))
        centered = graph.add(ops.Sub(), graph.add(ops.Cast(FLOAT), pixels), mean)
        image = graph.add(ops.Mul(), centered, scale)
        limits = CallerLimits.add_constants(graph, _MIN_COMPARED_SCORE, COMPARED_BOX_COUNT)
        self._head = builder.add_predictions(graph, image) or builder.add_box_list(graph, image, limits)
        outputs = (
            self._head.tensors if self._head else builder.add_model_outputs(graph, image, limits).values()
        )
        for index, pin in enumerate(outputs):
            graph.output(str(index), pin)
        self.graph = fold_weights(graph)
        self._trial_images = self._images[:: math.ceil(len(self._images) / _MAX_TRIAL_IMAGES)]
        self._expected = list(self._predict(insert_qdq(self.graph, {})))

    def measure_ranges(self) -> dict[str, ActivationRange]:
        """Return the input range of each quantizable layer, by layer name."""
        layers = find_quantizable_layers(self.graph)
        require(layers, "the model has no convolution or linear layer that int8 would speed up")
        network = load(insert_qdq(self._build_input_graph(layers), {}), threads=self._threads)
        statistics, convs = defaultdict(list), {x.name for x in layers if isinstance(x.op, FusedConv)}
        for image in self._images:
            for name, x in network.run(image).items():
                statistics[name].append((x.min(), x.max(), x.mean((0, 2, 3)) if name in convs else x.mean()))
        ranges = {}
        for name, per_image in statistics.items():
            # The mean of the per-image extremes, as a single outlier would coarsen the scale for all.
            low, high, means = (np.mean(column, 0) for column in zip(*per_image, strict=True))
            if np.isfinite([low, high]).all():
                ranges[name] = ActivationRange(float(low), float(high), means)
        return ranges

    def _build_input_graph(self, layers: list[Layer]) -> Graph:
        """Return a graph that outputs each layer's input, under the layer's name."""
        graph = Graph()
        pixels = self.graph.get_input_pin("pixels")
        replacements = {pixels: graph.add_static_input("pixels", pixels.tensor)}
        pins = graph.copy_subgraph(self.graph, [layer.inputs[0] for layer in layers], replacements)
        for layer, pin in zip(layers, pins, strict=True):
            graph.output(layer.name, pin)
        return graph

    def measure_error(self, ranges: dict[str, ActivationRange]) -> float:
        """Return the relative squared error of the predictions with the layers in `ranges` quantized."""
        actual = self._predict(insert_qdq(self.graph, ranges))
        with np.errstate(all="ignore"):
            error, norm = np.sum(list(map(self._compute_error, self._expected, actual)), 0)
        return float(error / (norm + 1e-30))

    def _predict(self, graph: Graph) -> Iterator[Any]:
        """Yield the decoded rows of each trial image, or the raw outputs if the head is a function."""
        network, head = load(graph, threads=self._threads), self._head
        for image in self._trial_images:
            outputs = list(network.run(image).values())
            with np.errstate(all="ignore"):
                rows = head and head.decode_all(dict(zip(head.tensors, outputs, strict=True)), self._size)
            yield rows or outputs

    def _compute_error(self, expected: Any, actual: Any) -> tuple[float, float]:
        if not self._head:
            return compute_tensor_error(expected, actual)
        compute_error = compute_dense_error if isinstance(self._head, Predictions) else compute_list_error
        return compute_error(expected, actual, self._size)
