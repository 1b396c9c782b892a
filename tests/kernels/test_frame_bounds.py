"""The frame sampler reads only the memory of its frame, whatever the frame's size and strides."""

import math
import os
from itertools import product

import numpy as np
import pytest

from besra.compiler.pipeline import compile_plan
from besra.devices import Cpu
from besra.graph.operators.image import ImageInput
from besra.graph.sampling import FETCH_BYTES, ImageRect, build_input_tables
from besra.jit.target import get_supported_targets
from besra.media.frames import as_frame
from besra.runtime.executor import Executor
from tests.support.engine import GraphBuilder
from tests.support.guards import allocate_guarded

INPUT_SIZE = 37, 6
SIZES = list(product((1, 2, 7), (1, 2, 7, 8, 9, 16, 37, 111, 300)))
VIEWS = [np.s_[:], np.s_[::-1], np.s_[::2, :, :1], np.s_[:, :, ::-1], np.s_[:, ::2]]


@pytest.mark.skipif(os.name == "nt", reason="needs mprotect")
@pytest.mark.parametrize("isa", get_supported_targets())
def test_a_frame_between_guard_pages(isa, monkeypatch):
    monkeypatch.setenv("BESRA_ISA", isa)
    net, op = GraphBuilder(), ImageInput((1.0,) * 3, (0.0,) * 3, fill=114)
    frame = as_frame(np.zeros((8, 8, 3), np.uint8), "bgr", "bgr")
    tables = build_input_tables(frame.layout, INPUT_SIZE, ImageRect(0, 0, *INPUT_SIZE))
    net.add(op, *map(net.add_array_input, (frame.pixels.ravel(), *tables)), name="y")
    executor = Executor(compile_plan(net.to_static_graph(), device := Cpu(1)), device)
    for size, channel_count, view, position in product(SIZES, (1, 3, 4), VIEWS, ("start", "end")):
        image = allocate_guarded(math.prod(size) * channel_count, position).reshape(*size, channel_count)
        image[...] = net.random.integers(0, 256, image.shape)
        rect = ImageRect(0, 0, *INPUT_SIZE) if position == "end" else ImageRect(2, 1, 33, 4)
        results = []
        for pixels, layout in (as_frame(x, "bgr", "bgr") for x in (image[view], image[view].copy())):
            arrays = pixels, *build_input_tables(layout, INPUT_SIZE, rect)
            results.append(executor.run(dict(zip(net.data, arrays, strict=True)))["y"])
        np.testing.assert_array_equal(*results)


def test_a_word_that_ends_with_a_tiny_frame_starts_in_its_allocation():
    pixels, _ = as_frame(np.zeros((1, 1), np.uint8), "bgr", "bgr")
    assert pixels.ctypes.data + 1 - FETCH_BYTES >= pixels.base.ctypes.data
