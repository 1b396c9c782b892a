"""`DecodeMasks` in standard ONNX. A Loop computes each mask only inside its box, as `CroppedMasks` has it."""

from typing import Any

import numpy as np

from besra.export.writer import OnnxWriter, ValueInfo
from besra.graph import FLOAT
from besra.graph.operators.masks import DecodeMasks, compute_mask_bounds


def write_masks(
    writer: OnnxWriter, op: DecodeMasks, boxes: Any, coefficients: Any, prototypes: Any, transform: Any
) -> dict[str, ValueInfo]:
    """Return the bounds of each crop, and all crops, flattened and concatenated."""
    _, channel_count, height, width = prototypes.shape

    def write_resize_matrix(axis: int, length: int) -> Any:
        pixels = writer.trace(writer("Range", 0.0, transform[4 + axis], 1.0), [0])
        return op.build_resize_matrix(pixels, axis, length, transform)

    matrices = write_resize_matrix(0, width), write_resize_matrix(1, height)
    bounds, flat_prototypes = compute_mask_bounds(boxes), prototypes.reshape(channel_count, -1)

    def append_crop(index: str, crops: str) -> list[Any]:
        box = writer.add_node("Split", 4, writer("Gather", bounds, index), num_outputs=4)
        columns, rows = (writer("Slice", x, *box[axis::2]) for axis, x in enumerate(matrices))
        logits = writer("MatMul", writer("Gather", coefficients, index), flat_prototypes)
        logits = writer("MatMul", rows, writer("Reshape", logits, [height, width]))
        crop = writer("Greater", writer("MatMul", logits, writer("Transpose", columns)), FLOAT.type(0))
        return [True, writer("SequenceInsert", crops, writer("Reshape", crop, [-1]))]

    box_count = writer("Gather", writer("Shape", boxes), 0)
    empty_crops = writer("SequenceConstruct", np.empty(0, bool))  # an empty sequence cannot be concatenated
    (crops,) = writer.add_loop(box_count, True, [empty_crops], append_crop)
    return {
        "mask_bounds": ValueInfo(writer.get_operand_name(bounds), np.int64, ["boxes", 4]),
        "mask_pixels": ValueInfo(writer("ConcatFromSequence", crops, axis=0), bool, ["pixels"]),
    }
