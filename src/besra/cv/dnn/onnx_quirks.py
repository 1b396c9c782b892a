"""The ONNX operators that OpenCV 4 computes differently from the specification, or for more inputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from besra.formats.onnx.messages import parse_model
from besra.formats.onnx.reader import get_opset
from besra.graph import FLOAT, Array, Composite, Graph, Operator, Pin, TensorInfo
from besra.graph import operators as ops
from besra.graph.operators.checks import is_8bit
from besra.support.files import LoadedFile

_HALF_PIXEL_MODES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")


@dataclass(frozen=True)
class OpenCvResize(Composite):
    """Ignores `nearest_mode`, and scales by the ratio of the sizes even if the file specifies a scale."""

    original: ops.Resize
    coordinates: str
    """half_pixel, align_corners or asymmetric"""

    def expand(self, add: Any, x: Pin, scales: Pin | None = None, sizes: Pin | None = None) -> Pin:
        if sizes and sizes.value is not None:  # PyTorch 1.3 writes 1 for the batch and channels
            sizes = add(ops.Identity(), sizes.value.ravel()[-2:])
        tensors = (pin and pin.tensor for pin in (scales, sizes))
        output_size = self.original.infer_shapes(TensorInfo(x.shape), *tensors).shape[2:]
        if self.original.mode == "linear":
            return self._add_linear(add, x, np.array(output_size))
        rows, columns = map(self._get_nearest_indices, x.shape[2:], output_size)
        taps = self.original.compute_taps(x.shape, scales and scales.value, sizes and sizes.value)
        if np.array_equal(rows, taps[0].low) and np.array_equal(columns, taps[1].low):
            return add(self.original, x, scales, sizes)  # the usual case, which has the faster kernel
        return add(ops.Gather(3), add(ops.Gather(2), x, rows), columns)

    def _add_linear(self, add: Any, x: Pin, size: Array) -> Pin:
        resize = ops.Resize("linear", self.coordinates)
        if not is_8bit(x.tensor):
            return add(resize, x, None, size)
        # OpenCV holds uint8 as int8, and truncates. The factor keeps an exact integer from rounding down.
        zero = np.float32(128 if x.tensor.dtype == np.uint8 else 0)
        y = add(resize, add(ops.Sub(), add(ops.Cast(FLOAT), x), zero), None, size)
        truncated = add(ops.Cast(np.dtype(np.int32)), add(ops.Mul(), y, np.float32(1 + 1e-6)))
        return add(ops.Cast(x.tensor.dtype), add(ops.Add(), truncated, zero.astype(np.int32)))

    def _get_nearest_indices(self, input_length: int, output_length: int) -> Array:
        """Each mode rounds in the precision that OpenCV uses for it, which decides the ties."""
        indices = np.arange(output_length, dtype=FLOAT)
        if self.coordinates == "half_pixel":
            step = np.float32(input_length) / output_length
            positions = indices * step + step / 2
        elif self.coordinates == "align_corners":
            step = np.float32(input_length - 1) / max(output_length - 1, 1)
            positions = (indices * step).astype(np.float64) + 0.5
        else:
            positions = indices.astype(np.float64) * (1 / (output_length / input_length))
        return np.minimum(positions.astype(np.int64), input_length - 1)


@dataclass(frozen=True)
class MixedComparison(Composite):
    """A comparison that converts operands of different types to float32, which is OpenCV's only type."""

    original: ops.BinaryPredicate

    def expand(self, add: Any, a: Pin, b: Pin) -> Pin:
        is_mixed = a.tensor.dtype != b.tensor.dtype
        return add(self.original, *(add(ops.Cast(FLOAT), x) if is_mixed else x for x in (a, b)))


def apply_onnx_quirks(graph: Graph, file: LoadedFile) -> None:
    """Replace operators in `graph`, which was just read from `file`."""
    # The graph records neither the producer nor whether an attribute was absent.
    model, _ = parse_model(file.content)
    is_pytorch = model.producer_name == "pytorch"
    for node in model.graph.node:
        if not (node.output and node.output[0] in graph.names):
            continue
        layer = graph.names[node.output[0]].layer
        match layer.op:
            case ops.Resize() as op:
                names = [attribute.name for attribute in node.attribute]
                layer.op = _convert_resize(op, "coordinate_transformation_mode" in names, is_pytorch)
            case ops.AveragePool() as op if is_pytorch and get_opset(model) < 7:
                layer.op = replace(op, count_include_pad=True)  # PyTorch's default, which ONNX then lacked
            case ops.BinaryPredicate() as op:
                layer.op = MixedComparison(op)
    # tf2onnx declares an input of unknown rank as a scalar.
    graph.inputs |= {name: replace(spec, shape=None) for name, spec in graph.inputs.items() if not spec.shape}


def _convert_resize(op: ops.Resize, has_coordinate_mode: bool, is_pytorch: bool) -> Operator:
    if has_coordinate_mode:
        mode = op.coordinate_transformation_mode
    elif op.mode == "nearest":
        mode = "asymmetric"
    elif is_pytorch:
        mode = "half_pixel"
    else:  # OpenCV rejects this case, so ONNX's definition applies.
        return op
    if mode in _HALF_PIXEL_MODES:
        mode = "half_pixel"
    return OpenCvResize(op, mode if mode in ("half_pixel", "align_corners") else "asymmetric")
