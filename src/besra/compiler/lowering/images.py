"""The operand from which every device's preprocessing kernel samples a frame."""

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.graph import FLOAT, Layer
from besra.graph.operators.image import ImageInput
from besra.kernels.frame_sampling import FrameTables, NormalizedFrame


def create_frame_sampler(lowering: Lowering, layer: Layer, op: ImageInput) -> NormalizedFrame:
    height, width = (table.shape[1] for table in layer.inputs[1:3])
    pixels, rows, columns, pixel_format = map(lowering.get_address, layer.inputs)
    frame = FrameTables(pixels, rows, columns, pixel_format, height, width)
    return NormalizedFrame(frame, lowering.add_constant(np.array([op.scale, op.shift], FLOAT).T), op.fill)
