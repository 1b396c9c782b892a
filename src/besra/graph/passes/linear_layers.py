"""Rules that turn linear layers into pointwise convolutions, which have kernels for each precision.

The rows of a matrix become the pixels of a feature map. The row-wise layers that follow are translated too,
so a transformer changes its layout only around attention. The rules are not in `PASSES`: a back end applies
them last, to the products that it selects.
"""

import math
from collections.abc import Callable

import numpy as np

from besra.graph import FLOAT, Graph, Layer, Pin
from besra.graph import operators as ops
from besra.graph.operators.fused import (
    ChannelNormalization,
    DynamicFakeQuantize,
    FakeQuantize,
    FusedConv,
    FusedMatMul,
)
from besra.graph.passes.patterns import TO_NCHW, TO_NHWC, skip_reshapes
from besra.graph.rewrite import Replacement, Rewriter, rewrite_graph

_LAST_AXIS = slice(-1, None)
_MAX_WIDTH = 32  # threads and fusion groups partition the rows of the feature map


def convert_linear_layers(graph: Graph, predicate: Callable[[Layer], bool]) -> Graph:
    """Convert each `FusedMatMul` with constant weights and bias for which `predicate` is true."""

    def is_selected(layer: Layer) -> bool:
        if not isinstance(layer.op, FusedMatMul) or not all(pin.tensor.size for pin in layer.inputs):
            return False
        return all(pin.value is not None for pin in layer.inputs[1:3]) and predicate(layer)

    def convert_product(graph: Rewriter, layer: Layer) -> Replacement:
        """a @ weights = conv(a), with a pixel for each row."""
        if not isinstance(layer.op, FusedMatMul) or not is_selected(layer):
            return None
        a, weights, bias, *residual = layer.inputs
        x, *residual = (_add_feature_map(graph, pin, layer.name) for pin in (a, *residual))
        op = FusedConv(ops.Conv(), layer.op.activations, has_unrelated_pixels=True)
        filters = np.asarray(weights.value).T
        y = graph.add(op, x, filters[..., None, None], bias, *residual, name=layer.name)
        return _add_matrix(graph, y, layer)

    can_match = any(map(is_selected, graph.layers))  # each pass copies the graph
    return rewrite_graph(graph, convert_product, _convert_row_wise_layer) if can_match else graph


def _convert_row_wise_layer(graph: Rewriter, layer: Layer) -> Replacement:
    """f(to_matrix(x)) = to_matrix(g(x)), where f works on the last axis, and g on the channels."""
    op, is_float = layer.op, all(pin.tensor.dtype == FLOAT for pin in layer.inputs + layer.outputs)
    if not isinstance(op, ops.Unary | ops.Binary | ops.LayerNormalization) or not is_float:
        return None
    shape, add = layer.tensors[0].shape, graph.make_adder(layer.name)
    maps = {pin: x for pin in layer.inputs if pin.shape == shape and (x := _find_feature_map(pin))}
    parameters = [pin for pin in layer.inputs if pin not in maps]
    if not maps or any(pin.shape not in ((), (1,), shape[-1:]) for pin in parameters):
        return None
    if not isinstance(op, ops.LayerNormalization):
        maps |= {pin: ops.add_reshape(add, pin, (pin.tensor.size, 1, 1)) for pin in parameters}
        return _add_matrix(graph, add(op, *map(maps.__getitem__, layer.inputs)), layer)
    x, *constants = (maps.get(layer.inputs[0]), *(pin.value for pin in layer.inputs[1:]), np.zeros(1, FLOAT))
    is_standard = type(op) is ops.LayerNormalization and op.axis in (-1, len(shape) - 1)
    if x is None or not is_standard or any(value is None for value in constants):
        return None
    scale, bias, *_ = (np.broadcast_to(np.asarray(value), shape[-1]) for value in constants)
    return _add_matrix(graph, add(ChannelNormalization(op.epsilon), x, scale, bias), layer)


def _get_nhwc_shape(matrix: Pin) -> tuple[int, ...]:
    row_count = math.prod(matrix.shape[:-1])
    width = max(n for n in range(1, _MAX_WIDTH + 1) if row_count % n == 0)
    return 1, row_count // width, width, *matrix.shape[-1:]


def _find_feature_map(matrix: Pin) -> Pin | None:
    """Return the feature map of which `matrix` is a view, if there is one."""
    nhwc = skip_reshapes(matrix, _LAST_AXIS)
    return nhwc.layer.inputs[0] if nhwc.op == TO_NHWC and nhwc.shape == _get_nhwc_shape(matrix) else None


def _add_feature_map(graph: Rewriter, matrix: Pin, name: str) -> Pin:
    """Return `matrix` as a feature map. Quantization stays last, where a convolution looks for it."""
    if matrix not in graph.merged:
        add = graph.make_adder(name)
        if not (x := _find_feature_map(matrix)):
            producer = skip_reshapes(matrix, _LAST_AXIS).layer
            if isinstance(producer.op, FakeQuantize | DynamicFakeQuantize):
                source, *parameters = producer.inputs
                x = add(producer.op, _add_feature_map(graph, source, name), *parameters)
            else:
                x = add(TO_NCHW, ops.add_reshape(add, matrix, _get_nhwc_shape(matrix)))
        graph.merged[matrix] = x
    return graph.merged[matrix]


def _add_matrix(graph: Rewriter, x: Pin, layer: Layer) -> Pin:
    """Return the feature map `x` in the shape of the output of `layer`."""
    add = graph.make_adder(layer.name)
    return ops.add_reshape(add, add(TO_NHWC, x), layer.tensors[0].shape)
