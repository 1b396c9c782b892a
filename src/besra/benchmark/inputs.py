"""The inputs of a benchmark. Calls cycle through several, so that no engine is timed on a repeated one."""

import math
from collections.abc import Mapping

import numpy as np

from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.letterbox import compute_letterbox
from besra.detect.model_inputs import AUXILIARY_INPUTS
from besra.errors import require
from besra.graph import FLOAT, Array, Graph, Shape
from besra.graph.operators.image import ImageInput
from besra.media.frames import as_frame

_INPUT_COUNT = 4
_SHIFT_PIXELS = 7
_MAX_ELEMENTS = 2**28


def create_frames(image: Array | None) -> list[Array]:
    """Return shifted copies of the BGR `image`, or by default of a 1280x720 pattern of random rectangles."""
    if image is None:
        random = np.random.default_rng(0)
        scales = [
            random.integers(0, 86, (720 // n, 1280 // n, 3), np.uint8).repeat(n, 0).repeat(n, 1)
            for n in (1, 16, 80)
        ]
        image = np.asarray(sum(scales))
    return [np.roll(image, index * _SHIFT_PIXELS, 1) for index in range(_INPUT_COUNT)]


def create_inputs(
    graph: Graph, shapes: Mapping[str, Shape], builder: DetectorGraphBuilder | None, frames: list[Array]
) -> list[dict[str, Array]]:
    """Return the network's inputs for each frame. Those of a model that is no detector are random."""
    is_bounded = sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS
    require(is_bounded, f"the inputs {dict(shapes)} are too large; use a smaller --size or --shape")
    random = np.random.default_rng(0)

    def create_values(name: str, frame: Array) -> Array:
        spec = graph.inputs[name]
        if builder and name == builder.input_spec.name:
            return _preprocess_frame(builder, frame)
        if builder:
            constants = Graph()
            height_width = constants.add_constant(np.array(builder.recipe.size[::-1]))
            return np.asarray(AUXILIARY_INPUTS[name](constants.make_adder(name), height_width, spec).value)
        if spec.dtype.kind == "f":
            return random.random(shapes[name], FLOAT)
        is_byte = spec.dtype.kind in "iu" and spec.dtype.itemsize == 1
        # Wider integers are usually indices, lengths or masks, for which 1 is valid.
        return random.integers(0, 256, shapes[name], np.uint8) if is_byte else np.ones((), spec.dtype)

    def create_input(name: str, frame: Array) -> Array:
        values = create_values(name, frame)
        is_image = builder and name == builder.input_spec.name
        require(
            not is_image or values.shape[-3:] == shapes[name][-3:], f"set the size of {name!r} with --size"
        )
        return np.broadcast_to(values, shapes[name]).astype(graph.inputs[name].dtype, order="C")

    return [{name: create_input(name, frame) for name in shapes} for frame in frames]


def _preprocess_frame(builder: DetectorGraphBuilder, pixels: Array) -> Array:
    """Return the image as the recipe resizes and normalizes it, in the model's layout but unbatched."""
    recipe, spec = builder.recipe, builder.input_spec
    frame = as_frame(pixels, "bgr", recipe.color or "bgr").to_contiguous()
    scale, mean = (np.broadcast_to(x, spec.channel_count) for x in (recipe.scale, recipe.mean))
    preprocess = ImageInput(tuple(scale), tuple(-mean * scale), recipe.fill or 0)
    image = preprocess.run_reference(frame.pixels, *compute_letterbox(recipe, frame.layout)[0])[0]
    return np.moveaxis(image, 0, -1) if spec.channels_last else image
