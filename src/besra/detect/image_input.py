"""A model's image input, and the copying of the model into a graph that supplies the image."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from besra.detect.model_inputs import is_channels_last, reduce_to_image_input
from besra.detect.recipe import Size
from besra.errors import Error, ShapeMismatchError, require
from besra.graph import FLOAT, Array, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.network.fixed_sizes import require_matching_size

_TO_CHANNELS_FIRST = ops.Transpose((0, 3, 1, 2))
_TO_CHANNELS_LAST = ops.Transpose((0, 2, 3, 1))
_MAX_INPUT_CHAIN_LENGTH = 4

PinMap: TypeAlias = dict[Pin, Pin]


@dataclass(frozen=True)
class ImageInputSpec:
    graph: Graph
    name: str
    channel_count: int
    channels_last: bool
    declared_size: Size | None

    @classmethod
    def from_graph(cls, graph: Graph) -> "ImageInputSpec":
        graph = reduce_to_image_input(graph)
        (name,) = graph.get_required_inputs(list(graph.outputs.values()))
        shape = graph.inputs[name].shape or (None,) * 4
        channels_last = is_channels_last(graph, shape)
        channels, height, width = (shape[3], *shape[1:3]) if channels_last else shape[1:]
        require(channels in (None, 1, 3), f"input {name!r} has {channels} channels; an image has 1 or 3")
        return cls(graph, name, channels or 3, channels_last, (width, height) if width and height else None)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.graph.inputs[self.name].dtype

    @property
    def takes_raw_pixels(self) -> bool:
        """Whether the input is an integer, or is scaled by 2 / 255 as in TensorFlow's detection API."""
        convolutions = [layer for layer in self.graph.get_required_layers() if isinstance(layer.op, ops.Conv)]
        layers = self.graph.get_required_layers(convolutions[0].inputs[:1] if convolutions else [])
        factors = [pin.value for layer in layers if isinstance(layer.op, ops.Mul) for pin in layer.inputs]
        return self.dtype.kind in "iu" or any(x is not None and np.allclose(x, 2 / 255) for x in factors)

    def get_quantization(self) -> tuple[Array, Array] | None:
        """Return the scale and zero point of a quantized input."""
        chain = _find_input_chain(self.graph, self.graph.get_input_pin(self.name))
        layer = next((x for x in chain if not isinstance(x.op, ops.Transpose | ops.Identity)), None)
        return _get_quantization(layer) if layer else None

    def specialize_graph(self, size: Size) -> Graph:
        with _explain_size_errors(size):
            return self.graph.specialise({self.name: self._get_shape(*size)})

    def require_matching_size(self, image: Pin) -> None:
        """Raise `Error` if the model's decoding layers have priors for another size than that of `image`."""
        require_matching_size(self.graph, {self.name: self._get_shape(image.shape[3], image.shape[2])}, None)

    def copy_layers(
        self, graph: Graph, image: Pin, source: Graph, pins: list[Pin], overrides: PinMap | None = None
    ) -> PinMap:
        """Add the layers that compute `pins` to `graph`, and return the copy of each pin.

        `source` is the model's graph or a specialized copy. The float NCHW tensor `image` replaces its
        input, and `overrides` replaces some of its constants.
        """
        with _explain_size_errors((image.shape[3], image.shape[2])):
            bindings = self._bind_image(graph, image, source) | (overrides or {})
            copies = graph.copy_subgraph(source, pins, bindings)
        return dict(zip(pins, copies, strict=True))

    def _get_shape(self, width: int, height: int) -> tuple[int, ...]:
        channels = self.channel_count
        return (1, height, width, channels) if self.channels_last else (1, channels, height, width)

    def _bind_image(self, graph: Graph, image: Pin, source: Graph) -> PinMap:
        """Map the input of `source` to `image`, bypassing its initial layout and type conversions."""

        def convert_layout(nchw: Pin) -> Pin:
            return graph.add(_TO_CHANNELS_LAST, nchw, name="image") if channels_last else nchw

        input_pin = source.get_input_pin(self.name)
        channels_last, is_float = self.channels_last, self.dtype == FLOAT
        pins = {input_pin: graph.add(ops.Cast(self.dtype), convert_layout(image), name="image")}
        for layer in _find_input_chain(source, input_pin):
            if layer.op == _TO_CHANNELS_FIRST and channels_last:
                channels_last = False
            elif quantization := _get_quantization(layer):
                scale, zero_point = quantization
                image = graph.add(ops.Mul(), graph.add(ops.Sub(), image, zero_point), scale)
                is_float = True
            elif layer.op == ops.Cast(FLOAT):
                is_float = True
            elif layer.op != ops.Identity():
                break
            if is_float:
                pins[layer.outputs[0]] = convert_layout(image)
        return pins


@contextmanager
def _explain_size_errors(size: Size) -> Iterator[None]:
    try:
        yield
    except ShapeMismatchError as error:
        remedy = "most models take multiples of 32, and some only their declared size"
        raise Error(f"{error} (size is {size[0]}x{size[1]}; {remedy})") from None


def _get_quantization(layer: Layer) -> tuple[Array, Array] | None:
    """Return the scale and zero point of `layer`, if it is a per-tensor dequantization with constants."""
    is_per_tensor = all(pin.value is not None and pin.value.size == 1 for pin in layer.inputs[1:])
    if not (isinstance(layer.op, ops.DequantizeLinear) and is_per_tensor):
        return None
    scale, zero_point, *_ = *(pin.value for pin in layer.inputs[1:]), 0
    return np.asarray(scale, FLOAT).reshape(()), np.asarray(zero_point, FLOAT).reshape(())


def _find_input_chain(graph: Graph, pin: Pin) -> list[Layer]:
    """Return the layers after `pin`, while each is the only consumer of its predecessor's values."""
    layers = [layer for layer in graph.get_required_layers() if layer.op.reads_values]
    chain = []
    for _ in range(_MAX_INPUT_CHAIN_LENGTH):
        consumers = [layer for layer in layers if pin in layer.inputs[:1]]
        if len(consumers) != 1:
            break
        chain += consumers
        pin = consumers[0].outputs[0]
    return chain
