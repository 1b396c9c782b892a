"""Box operators on plain arrays, without a model.

They accept lists, NumPy arrays and CPU tensors, do not modify them, and return NumPy arrays.

>>> nms([[0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]], [0.8, 0.9, 0.3], 0.5).tolist()
[1, 2]
"""

from besra.ops.geometry import box_convert, box_iou
from besra.ops.layers import Kept, Quantised, box_nms_limit, channel_shuffle, detection_output, prior_boxes
from besra.ops.suppression import batched_nms, nms, nms_rotated, soft_nms

__all__ = [
    "Kept", "Quantised", "batched_nms", "box_convert", "box_iou", "box_nms_limit", "channel_shuffle",
    "detection_output", "nms", "nms_rotated", "prior_boxes", "soft_nms",
]  # fmt: skip
