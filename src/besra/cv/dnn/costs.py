"""The layers' shapes for given inputs, and OpenCV's estimates of their operations and memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from besra.cv.dnn.added_layers import PrototxtLayer
from besra.cv.dnn.view import LayerDescription, OpenCvView
from besra.errors import require
from besra.formats.caffe.layers.conv_pool import SparsePool
from besra.graph import FLOAT, Shape
from besra.graph import operators as ops

_FLOPS_PER_INPUT_ELEMENT = {
    **dict.fromkeys(
        ("ReLU", "PReLU", "TanH", "AbsVal", "HardSwish", "HardSigmoid", "Softplus", "Eltwise"), 1
    ),
    **dict.fromkeys(("Ceil", "Floor", "Log", "Sqrt", "Erf", "Sin", "Cos", "Sign", "Reciprocal"), 1),
    **dict.fromkeys(("ReLU6", "ELU", "Round", "Not", "Scale", "Power"), 2),
    **dict.fromkeys(("BatchNorm", "Sigmoid", "Swish", "Mish", "Exp"), 3),
    **{"Softmax": 4, "BNLL": 5, "MVN": 6, "Reorg": 21, "Region": 60, "Gelu": 100},
}


class LayerCost(NamedTuple):
    input_shapes: Sequence[Shape]
    output_shapes: Sequence[Shape]
    flops: int
    weight_bytes: int

    @property
    def output_bytes(self) -> int:
        return _count_elements(self.output_shapes) * FLOAT.itemsize


def compute_costs(view: OpenCvView, input_shapes: Sequence[Shape]) -> list[LayerCost]:
    """Return each layer's cost by its id, starting with the input layer."""
    input_names = list(view.graph.inputs)
    message = f"expected shapes for the {len(input_names)} inputs {input_names}, got {len(input_shapes)}"
    require(len(input_shapes) == len(input_names), message)
    shapes = dict(zip(input_names, input_shapes, strict=True))
    static_graph = view.graph.specialise(shapes, [x for layer in view.layers.values() for x in layer.outputs])
    for name, pin in static_graph.outputs.items():
        require(pin.layer.tensors, f"the shape of {name!r} depends on the data; call forward for it")
        shapes[name] = (*pin.shape, 1, 1)[: max(2, len(pin.shape))]  # a Mat has at least two axes
    # OpenCV computes shape arithmetic when it reads a file, so that is no layer's input.
    constants = {
        name
        for name, pin in static_graph.outputs.items()
        if pin.value is not None and pin.tensor.dtype != FLOAT
    }
    costs = [LayerCost(input_shapes, input_shapes, 0, 0)]
    for layer in view.layers.values():
        inputs = [shapes[name] for name in layer.inputs if name not in constants]
        outputs = [shapes[name] for name in layer.outputs]
        weight_bytes = sum(blob.nbytes for blob in layer.blobs)
        costs.append(LayerCost(inputs, outputs, _count_flops(layer, inputs, outputs), weight_bytes))
    return costs


def _count_elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _count_flops(layer: LayerDescription, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    """As in OpenCV, a convolution's groups save nothing, and layers of the other types count 0."""
    input_size, output_size = _count_elements(inputs), _count_elements(outputs)
    if not (input_size and output_size):
        return 0
    weights = layer.blobs[0].shape if layer.blobs else inputs[-1]
    op = layer.op.translate(inputs).layers[-1].op if isinstance(layer.op, PrototxtLayer) else layer.op
    op = op.pool if isinstance(op, SparsePool) else op
    match layer.type:
        case "Convolution":
            return output_size * (2 * math.prod(weights[2:]) * inputs[0][1] + 1)
        case "Deconvolution":
            return input_size * 2 * weights[0] * math.prod(weights[2:])
        case "InnerProduct":
            return output_size * 3 * math.prod(weights) // outputs[0][-1]
        case "Pooling":
            area = math.prod(op.kernel_shape) if isinstance(op, ops.Pool) else input_size // output_size
            return output_size * (area + isinstance(op, ops.AveragePool | ops.ReduceMean))
        case "NaryEltwise":
            return output_size * 2
        case "PriorBox":  # the output has two rows, and OpenCV counts the priors of a cell for each input
            return output_size // 2 // math.prod(inputs[0][2:]) * sum(math.prod(x[2:]) for x in inputs)
        case "LRN" if isinstance(op, ops.LRN):
            (batch, channels), half = inputs[0][:2], (op.size - 1) // 2
            sliding_sums = (2 * channels - op.size) * (half < channels)
            return (batch * (2 * min(half, channels) + 4 * channels) + sliding_sums) * math.prod(
                inputs[0][2:]
            )
    return input_size * _FLOPS_PER_INPUT_ELEMENT.get(layer.type, 0)
