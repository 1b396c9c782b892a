"""The end of an end-to-end detector: from the rows that NMS keeps to the fields of `Detections`."""

from typing import Any

from besra.detect.heads.protocol import DecodedRows
from besra.detect.recipe import Size
from besra.export.masks import write_masks
from besra.export.writer import OnnxWriter, ValueInfo
from besra.graph.operators.detections import GatherRotatedDetections, enclose_rotated_boxes, map_to_frame
from besra.graph.operators.masks import DecodeMasks

OUTPUT_NAMES = (
    "xyxy",
    "confidence",
    "class_id",
    "xywhr",
    "keypoints",
    "keypoint_confidence",
    "mask_bounds",
    "mask_pixels",
)
"""In the order of the model's outputs."""


def write_fields(
    writer: OnnxWriter, rows: DecodedRows, kept: str, transform: Any, input_size: Size, clip_keypoints: bool
) -> dict[str, ValueInfo]:
    """Return the boxes of the `kept` rows in the frame, and any keypoints and masks."""
    boxes, arrays = writer.gather_rows(rows.boxes, kept), dict[str, Any]()
    if boxes.shape[1] == 5:
        arrays["xywhr"] = GatherRotatedDetections().map_rows(boxes, transform)
        arrays["xyxy"] = enclose_rotated_boxes(arrays["xywhr"])
    else:
        arrays["xyxy"] = map_to_frame(boxes, transform, clip=True)
    if rows.keypoints is not None:
        keypoints = writer.gather_rows(rows.keypoints, kept)
        arrays["keypoints"] = map_to_frame(keypoints, transform, clip_keypoints)
    if rows.keypoint_confidence is not None:
        arrays["keypoint_confidence"] = writer.gather_rows(rows.keypoint_confidence, kept)
    fields = {name: ValueInfo(x.name, x.dtype, ["boxes", *x.shape[1:]]) for name, x in arrays.items()}
    if rows.coefficients is None:
        return fields
    indices = writer("Div", kept, rows.boxes.shape[0] // rows.coefficients.shape[0])
    operands = arrays["xyxy"], writer.gather_rows(rows.coefficients, indices), rows.prototypes, transform
    return fields | write_masks(writer, DecodeMasks(input_size), *operands)
