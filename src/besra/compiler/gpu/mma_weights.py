"""Packs constant weights into the order in which the tensor-core GEMM loads them."""

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.graph import FLOAT, Array
from besra.jit.mma import MmaShape
from besra.kernels.gpu.mma_gemm import VECTORS_PER_STEP, MmaWeights, WarpTile, count_vector_elements

_FLOAT16_WEIGHT_EXPONENT = 10
"""Each filter is scaled to a maximum just below 2 ** 10, as folded scales may exceed float16's range."""


def pack_mma_weights(lowering: Lowering, weights: Array, tile: WarpTile, shape: MmaShape) -> MmaWeights:
    """`weights` is [group, channel, depth]."""
    step_depth = VECTORS_PER_STEP * count_vector_elements(shape)
    padding = (0, 0), (0, -weights.shape[1] % tile.channel_count), (0, -weights.shape[2] % step_depth)
    weights = np.pad(weights, padding)
    exponents = np.zeros(weights.shape[:2], np.int32)
    if shape.element == "f16":
        exponents = np.frexp(abs(weights).max(2))[1] - _FLOAT16_WEIGHT_EXPONENT
        weights = np.ldexp(weights, -exponents[..., None]).astype(np.float16)
    # [tile, fragment, g, channel of the pair, step, c, half of the vector, word]
    axes = -1, tile.channel_fragments, 8, 2, weights.shape[2] // step_depth, VECTORS_PER_STEP, 2, 2
    vectors = np.ascontiguousarray(weights).view(np.int32).reshape(axes).transpose(0, 4, 1, 6, 2, 5, 7, 3)
    return MmaWeights(*map(lowering.add_constant, (vectors, np.ldexp(FLOAT.type(1), exponents))))
