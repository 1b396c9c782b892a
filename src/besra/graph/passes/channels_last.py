"""A rule that keeps a feature map in NCHW where a model transposes it for layers on the last axis.

PyTorch normalizes and projects only the last axis, so ConvNeXt's blocks transpose twice. In NCHW, their
layers need no copies, join fusion groups and can skip rows.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from besra.graph import FLOAT, Layer, Pin
from besra.graph import operators as ops
from besra.graph.graph import Adder
from besra.graph.operators.fused import ChannelNormalization
from besra.graph.passes.patterns import TO_NCHW, TO_NHWC
from besra.graph.rewrite import Replacement, Rewriter, decline_unless

_Translation: TypeAlias = Callable[[Adder, Pin], Pin]


def cancel_transposes(graph: Rewriter, layer: Layer) -> Replacement:
    """to_nchw(f(to_nhwc(x))) = g(x), where f is a chain of layers on the last axis, and g on the channels."""
    if layer.op != TO_NCHW or layer.tensors[0].dtype != FLOAT or not layer.tensors[0].size:
        return None
    pin, chain = layer.inputs[0], list[tuple[Layer, _Translation]]()
    while pin.op != TO_NHWC:
        variables = [x for x in pin.layer.inputs if x.value is None]
        if len(variables) != 1 or not (translation := _translate_layer(pin.layer, variables[0])):
            return None
        decline_unless(graph.has_single_use(pin), "a tensor between the transposes has a second consumer")
        chain.append((pin.layer, translation))
        (pin,) = variables
    x = pin.layer.inputs[0]
    for member, translation in reversed(chain):
        x = translation(graph.make_adder(member.name), x)
    return x


def _translate_layer(layer: Layer, source: Pin) -> _Translation | None:
    """Return a function that adds the NCHW form of `layer`, whose other inputs are constants."""
    if len(source.shape) != 4 or source.tensor.dtype != FLOAT:
        return None
    op, constants = layer.op, [pin.value for pin in layer.inputs if pin.value is not None]
    if type(op) is ops.MatMul and source == layer.inputs[0] and constants[0].ndim == 2:
        return lambda add, x: add(ops.Conv(), x, constants[0].T[..., None, None])
    if any(c.shape not in ((), (1,), source.shape[3:]) or c.dtype != FLOAT for c in constants):
        return None
    if isinstance(op, ops.Unary) and not constants:
        return lambda add, x: add(op, x)
    if isinstance(op, ops.Add | ops.Mul) and len(constants) == 1:
        return lambda add, x: add(op, x, constants[0].reshape(-1, 1, 1))
    if type(op) is ops.LayerNormalization and op.axis in (-1, 3) and source == layer.inputs[0]:
        scale, bias, *_ = (np.broadcast_to(c, source.shape[3]) for c in [*constants, np.zeros(1, FLOAT)])
        return lambda add, x: add(ChannelNormalization(op.epsilon), x, scale, bias)
    return None
