"""Pairwise IoU, and conversion between box formats."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from besra.corners import compute_corners
from besra.devices import open_device
from besra.devices.dlpack import find_device_array, move_to_common_device
from besra.errors import Error, require
from besra.graph import FLOAT, Array
from besra.graph.reference.iou import encode_angles
from besra.ops.arrays import allocate_result, as_array, as_boxes, choose_float_dtype

_COLUMN_COUNTS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
_ROTATED_FORMATS = ("xywhr", "cxcywhr", "xyxyxyxy")
_MIN_PAIRS_PER_TASK = 2**18


def box_iou(
    boxes1: ArrayLike,
    boxes2: ArrayLike,
    fmt: str = "xyxy",
    *,
    device: str = "cpu",
    threads: int | None = None,
) -> Array:
    """Return the [N, M] intersection over union of all pairs. `fmt` is a format of `box_convert`."""
    from besra.jit import f32, f64
    from besra.kernels.boxes.geometry import AxisAlignedBoxes, RotatedBoxes
    from besra.kernels.cpu.iou import compute_iou_rows

    columns = _get_column_count(fmt)
    opened = open_device(device, threads=threads)
    first, second = as_boxes(boxes1, "boxes1", columns), as_boxes(boxes2, "boxes2", columns)
    if opened.target.is_gpu and (pair_count := len(first) * len(second)) >= 2**32:
        raise Error(f"boxes1 and boxes2 form {pair_count} pairs, but a GPU allows under 2**32; split them")
    first, second = move_to_common_device(device, first, second)
    dtype = choose_float_dtype(np.empty(0, np.result_type(first.dtype, second.dtype)))
    # Allocate before the conversions, which copy the boxes several times.
    ious = allocate_result(counts := (len(first), len(second)), dtype, find_device_array([first]))
    is_rotated = fmt in _ROTATED_FORMATS
    boxes = box_convert(np.concatenate([first, second]), fmt, "cxcywhr" if is_rotated else "xyxy")
    boxes = (encode_angles(boxes) if is_rotated else boxes).copy("C")
    operand_class = RotatedBoxes if is_rotated else AxisAlignedBoxes
    operand = operand_class(boxes, f32 if boxes.dtype == FLOAT else f64, "continuous")
    if opened.target.is_gpu:
        from besra.kernels.gpu.iou import compute_iou_matrix

        calls = [compute_iou_matrix(operand, *counts, ious)]
    else:
        task_count = min(opened.threads, 1 + ious.size // _MIN_PAIRS_PER_TASK)
        ranges = pairwise(len(first) * index // task_count for index in range(task_count + 1))
        calls = [compute_iou_rows(operand, *rows, *counts, ious, opened.target.lanes) for rows in ranges]
    opened.run_once(calls, write_only=[ious])
    return ious


def box_convert(boxes: ArrayLike, in_fmt: str, out_fmt: str) -> Array:
    """Convert `boxes` between two axis-aligned formats, or between two rotated ones, along the last axis.

    Axis-aligned: "xyxy" is two corners; "xywh" the top-left corner and size; "cxcywh" the center and size.
    Rotated: "xywhr" and "cxcywhr" add counterclockwise degrees; "xyxyxyxy" is four corners, clockwise.

    >>> box_convert([10, 20, 4, 6], "cxcywh", "xyxy").tolist()
    [8.0, 17.0, 12.0, 23.0]
    """
    x = as_array(boxes, "boxes")
    columns, out_columns = _get_column_count(in_fmt), _get_column_count(out_fmt)
    is_rotated = in_fmt in _ROTATED_FORMATS
    is_same_kind = is_rotated == (out_fmt in _ROTATED_FORMATS)
    require(is_same_kind, f"{in_fmt} and {out_fmt} are not both axis-aligned or both rotated")
    x = x.reshape(0, columns) if x.shape == (0,) else x
    if x.shape[-1:] != (columns,):
        raise Error(f"{in_fmt} boxes must have shape [..., {columns}], not {list(x.shape)}")
    rows = x.reshape(-1, columns).astype(choose_float_dtype(x))
    if in_fmt != out_fmt:
        convert = _convert_rotated if is_rotated else _convert_axis_aligned
        with np.errstate(invalid="ignore", over="ignore"):
            rows = convert(rows, in_fmt, out_fmt).astype(rows.dtype)
    return rows.reshape(*x.shape[:-1], out_columns)


def _get_column_count(fmt: str) -> int:
    is_known = isinstance(fmt, str) and fmt in _COLUMN_COUNTS
    require(is_known, f"the box format must be one of {', '.join(_COLUMN_COUNTS)}, not {fmt!r}")
    return _COLUMN_COUNTS[fmt]


def _convert_axis_aligned(rows: Array, in_fmt: str, out_fmt: str) -> Array:
    size = rows[:, 2:] - rows[:, :2] if in_fmt == "xyxy" else rows[:, 2:]
    corner = rows[:, :2] - size / 2 if in_fmt == "cxcywh" else rows[:, :2]
    position = corner + size / 2 if out_fmt == "cxcywh" else corner
    return np.hstack([position, corner + size if out_fmt == "xyxy" else size])


def _convert_rotated(rows: Array, in_fmt: str, out_fmt: str) -> Array:
    if in_fmt == "xyxyxyxy":
        x_edge, y_edge = rows[:, 2:4] - rows[:, :2], rows[:, 4:6] - rows[:, 2:4]
        degrees = np.degrees(np.arctan2(-x_edge[:, 1], x_edge[:, 0]))
        rows = np.column_stack([rows[:, :2], np.hypot(*x_edge.T), np.hypot(*y_edge.T), degrees])
    points = compute_corners(encode_angles(rows))
    if in_fmt != "cxcywhr":  # (x, y) is the first corner, but was used as the center
        points += rows[:, None, :2] - points[:, :1]
    if out_fmt == "xyxyxyxy":
        return points.reshape(-1, 8)
    return np.hstack([points[:, 0] if out_fmt == "xywhr" else points.mean(1), rows[:, 2:]])
