"""Quantizes and dequantizes feature maps, and encodes their quantization parameters."""

import numpy as np

from besra.graph import FLOAT, Array
from besra.graph.operators import Unary
from besra.graph.operators.fused import FakeQuantize
from besra.jit import F32Ptr, Int, f32, i32, kernel, literal, loop, maximum
from besra.jit.intrinsics import prefix_mask
from besra.kernels.arithmetic import apply_activations
from besra.kernels.feature_map import (
    QUANT_INVERSE_SCALE,
    QUANT_MAX,
    QUANT_MIN,
    QUANT_PARAMS_LENGTH,
    QUANT_SCALE,
    QUANT_ZERO_BYTES,
    FeatureMap,
)


@kernel
def convert_rows(
    source: FeatureMap,
    block_count: Int,
    activations: tuple[Unary, ...],
    target: FeatureMap,
    start_row: Int,
    stop_row: Int,
    lanes: int,
) -> None:
    """Copy rows through `activations`. The typed pointers of `source` and `target` convert their storage."""
    row_size = source.width * source.lanes
    for block in loop(block_count):
        for y in loop(start_row, stop_row):
            source_row, target_row = source.get_row(block, y), target.get_row(block, y)
            for x in loop(0, row_size, lanes):
                mask = None if source.lanes == lanes else prefix_mask(row_size - x, lanes)
                target_row.store(x, apply_activations(activations, source_row.load(x, lanes, mask)), mask)


def encode_quant_params(op: FakeQuantize) -> Array:
    params = np.zeros(QUANT_PARAMS_LENGTH, FLOAT)
    params[[QUANT_SCALE, QUANT_INVERSE_SCALE, QUANT_MIN, QUANT_MAX]] = op.scale, 1 / op.scale, op.low, op.high
    params[QUANT_ZERO_BYTES:].view(np.uint8)[:] = -op.low
    return params


@kernel
def write_quant_params(scale: F32Ptr, zero_point: F32Ptr, store_params: F32Ptr, load_params: F32Ptr) -> None:
    """Encode the parameters of a `DynamicFakeQuantize`, whose output is stored by `scale` and loaded by 1."""
    for params, step in ((store_params, maximum(2.0**-126, scale[0])), (load_params, literal(1, f32))):
        params[QUANT_SCALE] = step
        params[QUANT_INVERSE_SCALE] = 1 / step
        params[QUANT_MIN] = -zero_point[0]
        params[QUANT_MAX] = 255 - zero_point[0]
        for index in range(QUANT_ZERO_BYTES, QUANT_PARAMS_LENGTH):
            params[index] = (zero_point[0].to(i32) * 0x01010101).view(f32)
