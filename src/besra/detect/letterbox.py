"""The geometry of fitting a frame into a network's input, and of mapping boxes back to the frame."""

import numpy as np

from besra.detect.recipe import Recipe
from besra.graph import FLOAT, Array
from besra.graph.sampling import FrameLayout, ImageRect, SamplingTables, build_input_tables


def compute_letterbox(recipe: Recipe, layout: FrameLayout) -> tuple[SamplingTables, Array]:
    """Return the sampling tables for frames of `layout`, and the inverse transform of the detections."""
    frame_size, size = np.array(layout.size), np.array(recipe.size)
    resized = size
    if recipe.fit != "stretch":
        resized = np.rint(frame_size * min(size / frame_size)).astype(int).clip(1)
    offset = (size - resized) // 2 if recipe.fit == "letterbox" else np.zeros(2, int)
    placement = ImageRect(*offset.tolist(), *resized.tolist())
    tables = build_input_tables(layout, recipe.size, placement, recipe.interpolation or "linear")
    return tables, np.array([*offset, *frame_size / resized, *frame_size], FLOAT)
