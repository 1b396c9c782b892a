"""The GEMM operands of a matrix product: A's rows act as a convolution's pixels, B's columns as filters."""

import math

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.compiler.views import StridedView
from besra.graph import Layer


def get_batched_matrices(lowering: Lowering, layer: Layer) -> tuple[StridedView, StridedView]:
    """Return A and B as [batch, row, column]. If B is a single matrix, A's batch is folded into its rows."""
    a, b = map(lowering.get_strided, layer.inputs[:2])
    a = lowering.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = lowering.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    depth, column_count = b.shape[-2:]
    if math.prod(b.shape[:-2]) > 1:
        a, b = (x.broadcast_to((*batch_shape, *x.shape[-2:])) for x in (a, b))
    b = lowering.reshape(b, (b.size // depth // column_count, depth, column_count))
    return lowering.reshape(a, (b.shape[0], a.size // depth // b.shape[0], depth)), b


def make_rows_contiguous(lowering: Lowering, x: StridedView) -> StridedView:
    """Return `x` with unit stride along its last axis."""
    return x if x.strides[-1] == 1 else lowering.make_contiguous(x)
