"""Transforms and packs the weights of a Winograd convolution."""

from itertools import chain

import numpy as np

from besra.compiler.cpu.weight_packing import Scaled16BitLayout
from besra.graph import FLOAT, Array
from besra.kernels.gemm_operands import RegisterTile, pack_weight_panels


def transform_weights(
    filters: Array, transform: Array, tile: RegisterTile, layout: Scaled16BitLayout | None
) -> Array:
    """Multiply OIHW `filters` by `transform`, which is [matrix, stored tap, tap of the window].

    Return rows of [stored tap, nr]: those of each matrix's panels, and one for the micro-kernel's overread.
    """
    matrix_count, tap_count, window_size = transform.shape
    transform, row_size = transform.reshape(-1, window_size), tile.vectors * tile.lanes
    if layout:
        zeros, by_tap = np.zeros(len(filters), FLOAT), filters.reshape(*filters.shape[:2], window_size)
        matrices = [pack_weight_panels(layout.pack_weights(zeros, by_tap @ row), tile) for row in transform]
        return np.concatenate([*chain(*matrices), np.zeros((1, row_size), np.int32)])
    # Packing comes first, as the filters are several times smaller than the result.
    by_lane = filters.reshape(len(filters), -1, tile.depth_lanes, window_size).swapaxes(1, 2)
    panels = pack_weight_panels(by_lane.reshape(len(filters) * tile.depth_lanes, -1), tile)
    rows = np.zeros((matrix_count * len(panels) * by_lane.shape[2] + 1, tap_count, row_size), FLOAT)
    by_panel = rows[:-1].reshape(matrix_count, len(panels), -1, tap_count, row_size)
    for index, panel in enumerate(panels):
        by_tap = panel.reshape(-1, window_size, row_size).swapaxes(0, 1).astype(float, order="C")
        products = transform @ by_tap.reshape(window_size, -1)
        by_panel[:, index] = products.reshape(matrix_count, tap_count, -1, row_size).swapaxes(1, 2)
    return rows
