"""Threads compute the same halo rows of a shared feature map, so a kernel may store only final values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from besra.devices import Cpu
from besra.graph import FLOAT
from besra.kernels.cpu.depthwise_pool import slide_window
from besra.kernels.feature_map import Epilogue, FeatureMap
from besra.kernels.windows import MaxReduction, WindowAxis

WIDTH, LANES = 8, 4


def test_an_unrolled_row_past_the_end_is_never_visible_in_the_output():
    source, target, padding, scratch_row = np.ones((4, 2, WIDTH, LANES), FLOAT)
    source[1] = 7
    # With a block stride of 0, each channel block stores row 0 again.
    source_map, target_map = (FeatureMap(x, 0, 2, WIDTH, -1, LANES) for x in (source, target))
    window = padding, 0, 0, WindowAxis(1, 1, 1), WindowAxis(1, 1, 1), MaxReduction(), Epilogue()
    call = slide_window(source_map, 1_000_000, *window, target_map, 0, 1, scratch_row, 2, 1)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(Cpu(threads=1).run_once, [call])
        while not future.done():
            assert target.max() == 1
        future.result()
