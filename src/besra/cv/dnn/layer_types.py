"""OpenCV's names for layer types."""

from collections.abc import Sequence

from besra.graph import Layer, Operator
from besra.graph import operators as ops
from besra.graph.custom import PythonLayer
from besra.graph.operators.darknet import MissingWeights

_TYPES_BY_OPERATOR = {
    "Abs": "AbsVal",
    "AveragePool": "Pooling",
    "BatchNormalization": "BatchNorm",
    "CenterCrop": "Slice",
    "Clip": "ReLU6",
    "Conv": "Convolution",
    "ConvTranspose": "Deconvolution",
    "ConvTransposeTo": "Deconvolution",
    "Elu": "ELU",
    "LeakyRelu": "ReLU",
    "MaxPool": "Pooling",
    "OpenCvResize": "Resize",
    "PRelu": "PReLU",
    "Pad": "Padding",
    "Relu": "ReLU",
    "ResizeTo": "Resize",
    "Shortcut": "Eltwise",
    "SizedConvTranspose": "Deconvolution",
    "SparsePool": "Pooling",
    "Tanh": "TanH",
    "Transpose": "Permute",
}
"""Where OpenCV's name differs from the operator's."""

_V1_TYPES = {name.upper(): name for name in ("AbsVal", "ArgMax", "BNLL", "ELU", "LRN", "MVN", "ReLU", "TanH")}
"""The Caffe types that are not the title case of their names in the V1 format."""


def get_layer_type(op: Operator, members: Sequence[Layer], format_name: str, caffe_type: str = "") -> str:
    """Return the type of the layer that consists of `members`, and ends in `op`."""
    op = op.op if isinstance(op, MissingWeights) else op
    if isinstance(op, PythonLayer):
        return op.type_name
    if isinstance(op, ops.DetectionOutput):
        return "DetectionOutput"
    if caffe_type.isidentifier() and not isinstance(op, ops.Conv):  # the forks have aliases of Convolution
        return (
            _V1_TYPES.get(caffe_type, caffe_type.title().replace("_", ""))
            if caffe_type.isupper()
            else caffe_type
        )
    has_product = isinstance(op, ops.MatMul) or any(isinstance(layer.op, ops.MatMul) for layer in members)
    if has_product:
        return "InnerProduct" if format_name != "onnx" else "MatMul" if len(members) == 1 else "Gemm"
    if format_name == "onnx" and isinstance(op, ops.Binary) and not isinstance(op, ops.PRelu):
        return "NaryEltwise"
    if members and isinstance(op, ops.Add | ops.Mul):
        return "Scale" if any(pin.value is not None for pin in members[-1].inputs) else "Eltwise"
    return _TYPES_BY_OPERATOR.get(type(op).__name__, type(op).__name__)
