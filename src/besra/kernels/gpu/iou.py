"""The pairwise IoU matrix of `box_iou`, with one thread for each pair."""

from besra.jit import Int, U8Ptr, kernel
from besra.jit.gpu_intrinsics import grid_stride_ndrange
from besra.kernels.boxes.geometry import AxisAlignedBoxes, RotatedBoxes, bind_iou


@kernel
def compute_iou_matrix(
    boxes: AxisAlignedBoxes | RotatedBoxes, row_count: Int, column_count: Int, matrix: U8Ptr
) -> None:
    """Write the IoU of the first `row_count` boxes with the next `column_count` boxes."""
    for i, j in grid_stride_ndrange(row_count, column_count):
        matrix.view(boxes.element)[i * column_count + j] = bind_iou(boxes, row_count + j, j < column_count)(i)
