"""A layer's learned parameters, which OpenCV calls its blobs, in OpenCV's order and layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from besra.cv.binding import to_mat
from besra.graph import FLOAT, Array, Graph, Layer
from besra.graph import operators as ops

BlobsByLayer = Mapping[str, Sequence[Array]]

_WEIGHT_SLOTS = {
    ops.Conv: (1, 2),
    ops.ConvTranspose: (1, 2),
    ops.BatchNormalization: (3, 4, 1, 2),  # mean, variance, scale, bias
    ops.MatMul: (1,),
    ops.PRelu: (1,),
}
_AFFINE_OPS = (ops.Add, ops.Mul)


@dataclass(frozen=True)
class WeightSlot:
    """A constant input of a graph layer that OpenCV holds as a blob."""

    layer: Layer
    index: int
    value: Array
    is_transposed: bool
    is_row: bool
    """Whether OpenCV holds a vector as [1, N] rather than [N, 1]."""

    def get_blob(self) -> Array:
        if self.index == 1 and isinstance(self.layer.op, ops.Window | ops.MatMul):
            return self.value.T if self.is_transposed else self.value
        return to_mat(self.value.squeeze(), self.is_row)

    def set_blob(self, graph: Graph, blob: Array) -> None:
        value = np.ascontiguousarray(blob.T if self.is_transposed else blob).reshape(self.value.shape)
        slots = self.layer.slots
        self.layer.slots = (*slots[: self.index], graph.add_constant(value), *slots[self.index + 1 :])


def find_weight_slots(layers: Sequence[Layer], format_name: str) -> list[WeightSlot]:
    """Return the weights of `layers`, which together compute one of OpenCV's layers."""
    slots = []
    for layer in layers:
        is_affine = layer is layers[-1] and isinstance(layer.op, _AFFINE_OPS)
        for index in (0, 1) if is_affine else _WEIGHT_SLOTS.get(type(layer.op), ()):
            pin = layer.slots[index] if index < len(layer.slots) else None
            if pin and pin.value is not None and pin.value.dtype == FLOAT:
                # An ONNX matrix is as the file stores it. Any other is [outputs, inputs].
                is_matrix = isinstance(layer.op, ops.MatMul) and pin.value.ndim == 2
                is_transposed = is_matrix and (format_name != "onnx" or isinstance(pin.op, ops.Transpose))
                is_row = is_affine or format_name == "darknet"
                slots.append(WeightSlot(layer, index, pin.value, is_transposed, is_row))
    return slots
