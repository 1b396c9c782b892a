"""The start of an end-to-end detector: from a BGR image of any size to the network's input."""

from typing import Any

import numpy as np

from besra.detect.recipe import Recipe
from besra.export.writer import OnnxWriter
from besra.graph import FLOAT
from besra.graph.operators import Resize
from besra.graph.sampling import INTERPOLATIONS, LUMA, LUMA_BITS

INPUT_NAME = "image"


def write_preprocessing(writer: OnnxWriter, recipe: Recipe) -> tuple[str, Any]:
    """Return the network's input, and the transform back to the frame, as `compute_letterbox` does."""
    size = np.array(recipe.size, float)
    frame_size = writer.cast(writer("Gather", writer("Shape", INPUT_NAME), [1, 0]), float)
    resized = writer.get_operand_name(size)
    if recipe.fit != "stretch":
        scaled = writer("Mul", frame_size, writer("ReduceMin", writer("Div", size, frame_size)))
        resized = writer("Max", writer("Round", scaled), np.ones(1))
    padding = writer("Sub", size, resized)
    leading_fraction = 0.5 if recipe.fit == "letterbox" else 0.0
    offset = writer("Floor", writer("Mul", padding, np.array(leading_fraction)))

    def to_height_width(pair: str) -> str:
        return writer("Gather", writer.cast(pair, np.int64), [1, 0])

    nchw = writer("Unsqueeze", writer.cast(writer("Transpose", INPUT_NAME, perm=[2, 0, 1]), FLOAT), [0])
    sizes = writer("Concat", [1, 3], to_height_width(resized), axis=0)
    interpolation = recipe.interpolation or "linear"
    x = writer("Resize", nchw, None, None, sizes, **vars(Resize(*INTERPOLATIONS[interpolation])))
    if interpolation == "linear":  # OpenCV rounds to uint8
        x = writer("Floor", writer("Add", x, 0.5))
    pads = [[0, 0], to_height_width(offset), [0, 0], to_height_width(writer("Sub", padding, offset))]
    x = writer("Pad", x, writer("Concat", *pads, axis=0), float(recipe.fill or 0))
    if recipe.color != "bgr":
        x = writer("Gather", x, [2, 1, 0], axis=1)
    if recipe.color == "gray":
        x = writer("Round", writer("Conv", x, np.array(LUMA, FLOAT).reshape(1, 3, 1, 1) / 2**LUMA_BITS))
    mean, scale = (np.array(values, FLOAT)[:, None, None] for values in (recipe.mean, recipe.scale))
    transform = writer("Concat", offset, writer("Div", frame_size, resized), frame_size, axis=0)
    return writer("Mul", writer("Sub", x, mean), scale), writer.trace(writer.cast(transform, FLOAT), [6])
