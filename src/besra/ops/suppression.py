"""NMS on arrays of boxes, with torchvision's conventions.

Overhead dominates a small call. So each call takes an `IoBinding` from a pool, copies its boxes in, which
also converts them, and launches: it allocates no array and looks up no address.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from besra.devices import open_device
from besra.devices.dlpack import find_device_array, move_to_common_device
from besra.errors import Error, require
from besra.graph import FLOAT, Array, TensorInfo
from besra.graph.operators.nms import INT32, Nms
from besra.graph.reference.iou import COLUMN_COUNTS, BoxType, encode_angles
from besra.graph.reference.nms import (
    NMS_METHODS,
    NmsAlgorithm,
    NmsMethod,
    choose_oriented_algorithm,
    to_float32,
)
from besra.network.single_operator import compile_nms, round_up_capacity
from besra.ops.arrays import as_array, as_boxes, as_float32, as_number, choose_float_dtype
from besra.ops.interruption import run_interruptibly
from besra.runtime.executor import IoBinding
from besra.support.object_pool import ObjectPool

_DEFAULT_SIGMA = 0.5
_MAX_POOLED_COUNT = 2**17  # boxes; a larger binding would retain tens of megabytes
# Up to this many boxes, the worst case blocks Ctrl-C for under a second.
# Above it, starting a thread costs a few percent of the best case.
_MAX_UNINTERRUPTED_COUNT = {"axis_aligned": 2**15, "rotated": 2**13, "gaussian": 2**13, "point": 2**14}

binding_pools: dict[tuple[Any, ...], ObjectPool[IoBinding]] = {}


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    max_detections: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Array:
    """Return the indices of the (x1, y1, x2, y2) boxes that greedy non-maximum suppression keeps.

    A kept box suppresses those whose IoU with it exceeds `iou_threshold`. The order is by descending
    score, then ascending index.
    """
    boxes = as_boxes(boxes, "boxes", 4)
    return _run_nms(boxes, scores, None, "hard", iou_threshold, max_detections, device, threads)[0]


def batched_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    class_ids: ArrayLike,
    iou_threshold: float,
    *,
    max_detections: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Array:
    """Run `nms` within each class."""
    boxes = as_boxes(boxes, "boxes", 4)
    class_ids = as_array(class_ids, "class_ids")
    return _run_nms(boxes, scores, class_ids, "hard", iou_threshold, max_detections, device, threads)[0]


def nms_rotated(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    class_ids: ArrayLike | None = None,
    max_detections: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Array:
    """Run `nms` on boxes of (center x, center y, width, height, counterclockwise degrees)."""
    rotated = as_boxes(boxes, "boxes", 5)
    scores = _as_per_box_array(scores, "scores", rotated)  # before the boxes gain a column
    class_ids = None if class_ids is None else _as_per_box_array(class_ids, "class_ids", rotated)
    rotated = encode_angles(rotated.astype(choose_float_dtype(rotated), copy=False))
    options = iou_threshold, max_detections, device, threads
    return _run_nms(rotated, scores, class_ids, "hard", *options, box_type="rotated")[0]


def soft_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float = 0.3,
    *,
    method: NmsMethod = "gaussian",
    sigma: float = _DEFAULT_SIGMA,
    min_score: float = 0.001,
    class_ids: ArrayLike | None = None,
    max_detections: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> tuple[Array, Array]:
    """Return indices and decayed scores, by descending score. A box below `min_score` is dropped.

    Each kept box multiplies the score of a box with which it has IoU u: by exp(-u * u / sigma) for
    "gaussian"; and, if u exceeds `iou_threshold`, by 1 - u for "linear" or by 0 for "original".
    """
    require(method in NMS_METHODS[1:], f"method must be one of {', '.join(NMS_METHODS[1:])}, not {method!r}")
    sigma = as_number(sigma, "sigma")
    min_score = as_number(min_score, "min_score")
    require(sigma > 0, f"sigma must be positive, not {sigma}")
    require(min_score >= 0, f"min_score must be 0 or more, not {min_score}: decay increases negative scores")
    boxes = as_boxes(boxes, "boxes", 4)
    scores = as_float32(_as_per_box_array(scores, "scores", boxes), "scores").copy()
    scores[scores < to_float32(min_score)] = np.nan  # a NaN score is never a candidate
    decay = sigma, min_score
    return _run_nms(boxes, scores, class_ids, method, iou_threshold, max_detections, device, threads, decay)


def suppress_boxes(
    boxes: Array,
    scores: Array,
    class_ids: Array,
    method: NmsMethod,
    iou: float,
    min_score: float,
    max_count: int | None,
    device: str,
    threads: int | None,
    is_oriented: bool = False,
) -> tuple[Array, Array]:
    """Return the indices and final scores of a detector's hard NMS or Soft-NMS.

    `boxes` are like `Detections.xyxy`, or with `is_oriented` like `Detections.xywhr`, which use ProbIoU.
    """
    decay = None if method == "hard" else (_DEFAULT_SIGMA, min_score)
    algorithm = choose_oriented_algorithm(method) if is_oriented else method
    box_type: BoxType = "gaussian" if is_oriented else "axis_aligned"
    options = iou, max_count, device, threads, decay, box_type
    kept, final_scores = _run_nms(boxes, scores, class_ids, algorithm, *options)
    return kept, final_scores if decay else scores[kept]


def suppress_by_distance(
    centers: Array, scores: Array, class_ids: Array, distance: float, device: str, threads: int | None
) -> Array:
    """Run `batched_nms` in which a box suppresses those whose centers are closer than `distance`."""
    distance = as_number(distance, "min_distance")
    require(distance >= 0, f"min_distance must be 0 or more, not {distance}")
    points = np.column_stack([centers, np.full(len(centers), min(distance, 2.0**40))])
    return _run_nms(points, scores, class_ids, "hard", 0.0, None, device, threads, box_type="point")[0]


def _run_nms(
    boxes: Array,
    scores: ArrayLike,
    class_ids: ArrayLike | None,
    method: NmsAlgorithm,
    threshold: float,
    max_count: float | None,
    device: str,
    threads: int | None,
    decay: tuple[float, float] | None = None,
    box_type: BoxType = "axis_aligned",
) -> tuple[Array, Array]:
    """Return the kept indices and, for Soft-NMS, their scores. `decay` is its sigma and minimum score.

    The checks avoid `require`, which would format a message on every call.
    """
    scores = _as_per_box_array(scores, "scores", boxes)
    count = len(boxes)
    if type(threshold) is not float:
        threshold = as_number(threshold, "iou_threshold")
    if not threshold >= 0:
        raise Error(f"iou_threshold must be 0 or more, not {threshold}")
    limit = math.inf if max_count is None else _as_limit(max_count, count)
    ids = None if class_ids is None else _as_per_box_array(class_ids, "class_ids", boxes)
    like = None
    if not (type(boxes) is type(scores) is np.ndarray and (ids is None or type(ids) is np.ndarray)):
        boxes, scores, ids = move_to_common_device(device, boxes, scores, ids)
        like = find_device_array([boxes])
    capacity = round_up_capacity(count)
    key = capacity, box_type, ids is not None, method, device, threads, boxes.dtype, like is None
    if (pool := binding_pools.get(key)) is None:
        # An empty array replaces `like`, which the pool would keep alive.
        create = partial(_create_binding, *key[:-2], np.empty(0, choose_float_dtype(boxes), like=like))
        pool = binding_pools[key] = ObjectPool(create)
    binding = pool.acquire()
    arrays = binding.arrays
    arrays["boxes"][:count] = boxes
    arrays["scores"][:count] = scores if scores.dtype is FLOAT else _rank_scores(scores)
    if ids is not None:
        arrays["class_ids"][:count] = _narrow_class_ids(ids)
    arrays["count"][0] = count
    parameters = arrays["parameters"]  # the fields of `NmsParameters`
    parameters[0] = threshold
    parameters[1] = limit
    if decay:
        parameters[2:] = decay
    if count > _MAX_UNINTERRUPTED_COUNT[box_type] and device.startswith("cpu"):
        _launch_interruptibly(binding)
    else:
        binding.launch()
    kept_count = arrays["count 0"].item()
    indices = arrays["indices"][:kept_count].copy()
    final_scores = arrays["decayed_scores"][:kept_count].copy() if decay else scores
    if count <= _MAX_POOLED_COUNT:
        pool.release(binding)
    return indices, final_scores


def _as_limit(max_count: Any, box_count: int) -> float:
    """Validate `max_detections`. Return infinity if it exceeds `box_count`, as it may not fit a float."""
    number = max_count if type(max_count) is int else as_number(max_count, "max_detections")
    if not (number >= 0 and number % 1 == 0):
        raise Error(f"max_detections must be a non-negative integer, or None for no limit, not {number}")
    return math.inf if number > box_count else number


def _launch_interruptibly(binding: IoBinding) -> None:
    # The lambda keeps the binding's memory alive. Kernels poll max_detections, and stop at 0.
    run_interruptibly(lambda: binding.launch(), cancel=lambda: binding.arrays["parameters"].put(1, 0))


def _create_binding(
    capacity: int,
    box_type: BoxType,
    has_class_ids: bool,
    method: NmsAlgorithm,
    device: str,
    threads: int | None,
    like: Array,
) -> IoBinding:
    """Bind a new NMS plan for boxes with the dtype of `like`, with its per-box arrays on the same device."""
    opened = open_device(device, threads=threads)
    boxes = TensorInfo((capacity, COLUMN_COUNTS[box_type]), like.dtype)
    plan = compile_nms(Nms(method, box_type=box_type), boxes, has_class_ids, opened)
    ports = {name: port for name, port in plan.inputs.items() if name not in ("count", "parameters")}
    return IoBinding(plan, opened, {name: np.zeros(x.shape, x.dtype, like=like) for name, x in ports.items()})


def _as_per_box_array(value: ArrayLike, name: str, boxes: Array) -> Array:
    array = as_array(value, name)
    if array.ndim != 1 or len(array) != len(boxes):
        shape = list(boxes.shape)
        raise Error(f"boxes are {shape}, so {name} must have shape {shape[:1]}, not {list(array.shape)}")
    return array


def _rank_scores(scores: Array) -> Array:
    """Return values that keep the order of `scores` when converted to float32.

    Rounding could create ties, so ranks replace the scores. Positive floats are ordered like their bit
    patterns, so a rank is used as a bit pattern, offset by that of the smallest normal number.
    """
    if scores.itemsize < 4:
        return scores
    order = scores.argsort()
    ordered = scores[order]
    ranks = np.full_like(scores, 2**23, INT32)
    ranks[order[1:]] += np.cumsum(ordered[1:] != ordered[:-1], dtype=INT32)
    return np.where(np.isnan(scores), np.nan, ranks.view(FLOAT))


def _narrow_class_ids(class_ids: Array) -> Array:
    """Return values that keep the equality relation of `class_ids` when converted to int32."""
    if class_ids.dtype.kind != "f" and class_ids.itemsize <= 4:
        return class_ids
    with np.errstate(invalid="ignore"):
        narrow = class_ids.astype(INT32)
    is_lossy = np.count_nonzero(narrow != class_ids)
    return np.unique(class_ids, return_inverse=True)[1] if is_lossy else narrow
