"""Queries about a pin that several modules of rewrite rules share."""

from besra.graph import Layer, Operator, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv, FusedMatMul

TO_NHWC, TO_NCHW = ops.Transpose((0, 2, 3, 1)), ops.Transpose((0, 3, 1, 2))


def get_scalar(pin: Pin) -> float | None:
    """Return the value of `pin` if it is a constant with one element."""
    return float(pin.value.item()) if pin.value is not None and pin.value.size == 1 else None


def get_last_operator(layer: Layer) -> Operator:
    """Return the fused activation that computes the output of `layer`, or else its operator."""
    op, has_residual = layer.op, len(layer.inputs) > 3
    if isinstance(op, FusedConv):
        return (op, *(() if has_residual else op.before_residual), *op.after_residual)[-1]
    return (op, *op.activations)[-1] if isinstance(op, FusedMatMul) and not has_residual else op


def skip_reshapes(y: Pin, kept_axes: slice) -> Pin:
    """Return the start of the chain of reshapes that ends at `y`, and preserves `kept_axes`."""
    while isinstance(y.op, ops.Reshaping) and y.layer.inputs[0].shape[kept_axes] == y.shape[kept_axes]:
        y = y.layer.inputs[0]
    return y
