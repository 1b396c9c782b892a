"""The pairwise IoU matrix of `box_iou`, with a vector of columns in registers."""

from besra.jit import Int, U8Ptr, i64, iota, kernel, loop, prefix_mask
from besra.kernels.boxes.geometry import AxisAlignedBoxes, RotatedBoxes, bind_iou


@kernel
def compute_iou_rows(
    boxes: AxisAlignedBoxes | RotatedBoxes,
    start: Int,
    stop: Int,
    first_column: Int,
    column_count: Int,
    matrix: U8Ptr,
    lanes: int,
) -> None:
    """Write the IoU of the boxes [start, stop) with the `column_count` boxes from `first_column` on."""
    for column in loop(0, column_count, lanes):
        mask = prefix_mask(column_count - column, lanes)
        indices = iota(lanes, i64) + (first_column + column)
        compute_iou = bind_iou(boxes, indices, mask)
        for row in loop(start, stop):
            matrix.view(boxes.element).store(row * column_count + column, compute_iou(row), mask)
