"""Layers of SSD, Faster R-CNN and ShuffleNet, as functions. Their options are the layers' attributes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache, partial
from itertools import pairwise
from numbers import Integral
from types import NoneType
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from besra.devices import open_device
from besra.devices.dlpack import move_to_common_device
from besra.errors import Error, require
from besra.graph import FLOAT, Array, Operator, Shape, TensorInfo
from besra.graph.operators import BoxWithNMSLimit, ChannelShuffle, DetectionOutput, PriorBox
from besra.graph.operators.nms import INT32
from besra.graph.reference.nms import to_float32
from besra.network.single_operator import compile_operator, round_up_capacity
from besra.ops.arrays import as_array, as_float32, as_integer, as_number
from besra.runtime.executor import Executor

OperatorT = TypeVar("OperatorT", bound=Operator)
_NamedShapes: TypeAlias = tuple[tuple[str, Shape], ...]
_ToFloat32: TypeAlias = Callable[[Array], Array]

_MAX_CACHED_PLANS = 16
_MAX_IMAGES_PER_PLAN = 32  # a plan has calls for every image, each with capacity for all the rows
_BOX_SCALE = 0.125
_MAX_PRIORS = 2**24
_SSD_DEFAULTS = {
    "share_location": True,
    "background_label_id": 0,
    "code_type": "CENTER_SIZE",
    "nms_threshold": 0.45,
    "keep_top_k": -1,
}


class Quantised(NamedTuple):
    """Quantized integers that represent (values - zero_point) * scale."""

    values: Array
    scale: float
    zero_point: int = 0


class Kept(NamedTuple):
    """The result of `box_nms_limit`, ordered by image, then class, then descending score."""

    scores: Array
    boxes: Array
    classes: Array
    batch_splits: Array
    """The number of detections in each image."""
    keeps: Array
    """Each detection's input row, relative to its image's first row."""
    keeps_size: Array
    """The number of detections, by [image, class]."""


def detection_output(
    loc: ArrayLike,
    conf: ArrayLike,
    priors: ArrayLike,
    image_shape: Sequence[int] | None = None,
    *,
    return_count: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    **options: Any,
) -> Any:
    """Run SSD's last layer, and return [1, 1, rows, 7] of (image, class, score, x1, y1, x2, y2).

    With `keep_top_k` there are that many rows per image; the unused ones come last and are zero.
    `return_count` also returns the number of used rows. `image_shape` ends in the height and width.
    """
    arrays = {name: as_array(x, name) for name, x in [("loc", loc), ("conf", conf), ("priors", priors)]}
    arrays = dict(zip(arrays, move_to_common_device(device, *arrays.values()), strict=True))
    shapes = {name: array.shape for name, array in arrays.items()}
    prior_count = arrays["priors"].shape[-1] // 4 if arrays["priors"].ndim else 0
    classes = np.prod(shapes["conf"][1:], dtype=int) // prior_count if prior_count else 1
    op = _create_operator(DetectionOutput, _SSD_DEFAULTS | {"num_classes": max(1, int(classes))} | options)
    if image_shape is not None:
        shapes["image"] = _as_image_shape(image_shape, "image_shape")
    if 0 in shapes["loc"] and 0 in shapes["conf"]:
        capacity = shapes["loc"][0] * max(0, op.keep_top_k)
        rows, row_count = np.zeros((1, 1, capacity, 7), FLOAT, like=arrays["loc"]), 0
    else:
        # Compilation checks the size limits, so it precedes any conversion.
        executor = _get_executor(op, tuple(shapes.items()), ("rows", "count"), device, threads)
        arrays = {name: as_float32(array, name) for name, array in arrays.items()}
        results = executor.run(arrays | {"image": arrays["loc"]})  # Only the shape of "image" is used.
        rows, row_count = results["rows"], results["count"].item()
    return (rows, row_count) if return_count else rows


def box_nms_limit(
    scores: ArrayLike | Quantised,
    boxes: ArrayLike | Quantised,
    batch_splits: ArrayLike | None = None,
    *,
    output_scale: float | None = None,
    output_zero_point: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    **options: Any,
) -> Kept:
    """Run Caffe2's BoxWithNMSLimit on scores [R, C] and boxes [R, 4C]. Class 0 is the background.

    Scores and boxes keep their dtypes. Quantized scores are 8-bit, and keep their scale and zero point
    unless `output_scale` or `output_zero_point` is set. Their boxes are uint16 with a scale of 1/8.
    """
    op = _create_operator(BoxWithNMSLimit, options)
    raw_scores, convert_scores = _prepare_scores(scores)
    raw_boxes, convert_boxes = _prepare_boxes(boxes, isinstance(scores, Quantised))
    raw_scores, raw_boxes = move_to_common_device(device, raw_scores, raw_boxes)
    op.check_arguments(raw_scores.shape, raw_boxes.shape)
    rows, classes = raw_scores.shape
    splits = _as_batch_splits([rows] if batch_splits is None else batch_splits, rows)
    starts = np.cumsum([0, *splits.tolist()])

    def run_batch(first: int, stop: int) -> Kept:
        batch_scores, batch_boxes = (x[starts[first] : starts[stop]] for x in (raw_scores, raw_boxes))
        batch_splits = splits[first:stop]
        if not len(batch_scores):
            empty = np.empty((0, classes), FLOAT)
            outputs = op.run_reference(empty, empty.reshape(0, 4 * classes), batch_splits)
            return Kept(*(np.asarray(x, like=batch_scores) for x in outputs[:-1]))
        capacity = round_up_capacity(len(batch_scores))  # kernels read only the rows that the splits cover
        shapes = {"scores": (capacity, classes), "boxes": (capacity, 4 * classes), "splits": (stop - first,)}
        executor = _get_executor(op, tuple(shapes.items()), Kept._fields, device, threads)  # checks limits
        inputs = {"scores": convert_scores(batch_scores), "boxes": convert_boxes(batch_boxes)}
        return Kept(**executor.run(inputs | {"splits": batch_splits}))

    bounds = [0, *range(_MAX_IMAGES_PER_PLAN, len(splits), _MAX_IMAGES_PER_PLAN), len(splits)]
    parts = [run_batch(*images) for images in pairwise(bounds)]
    kept = Kept(*map(np.concatenate, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]
    if raw_boxes.dtype != FLOAT:  # conversion to float32 may have rounded them, so gather the originals
        input_rows = np.asarray(starts[:-1].repeat(kept.batch_splits.tolist()), like=kept.keeps) + kept.keeps
        kept = kept._replace(boxes=raw_boxes.reshape(rows, classes, 4)[input_rows, kept.classes])
    if not isinstance(scores, Quantised):
        return kept._replace(scores=kept.scores.astype(raw_scores.dtype))
    scale = scores.scale if output_scale is None else output_scale
    zero_point = scores.zero_point if output_zero_point is None else output_zero_point
    quant_params = _validate_quant_params(scale, zero_point, "output")
    return kept._replace(scores=_quantize(kept.scores, *quant_params, raw_scores.dtype))


def prior_boxes(
    feature_shape: Sequence[int],
    image_shape: Sequence[int],
    *,
    device: str = "cpu",
    threads: int | None = None,
    **options: Any,
) -> Array:
    """Return SSD's priors, [1, 2, 4P]: corners, then variances. Both shapes end in a height and a width."""
    open_device(device, threads=threads)
    op = _create_operator(PriorBox, options)
    shapes = _as_image_shape(feature_shape, "feature_shape"), _as_image_shape(image_shape, "image_shape")
    count = op.infer_shapes(*map(TensorInfo, shapes)).shape[-1] // 4
    require(count <= _MAX_PRIORS, f"feature_shape yields {count} priors, but the limit is {_MAX_PRIORS}")
    with np.errstate(over="ignore", invalid="ignore"):
        priors = op.run_reference(*(np.broadcast_to(0, shape) for shape in shapes))
    require(np.isfinite(priors).all(), "the priors are too large for float32; check the sizes and steps")
    return priors


def channel_shuffle(
    x: ArrayLike, group: int = 1, *, device: str = "cpu", threads: int | None = None
) -> Array:
    """Interleave the `group` channel groups of `x`, which is [N, C, H, W]. The dtype is preserved."""
    open_device(device, threads=threads)
    array = as_array(x, "x")
    op = _create_operator(ChannelShuffle, {"group": group})
    op.infer_shapes(TensorInfo(tuple(length or 1 for length in array.shape), array.dtype))
    if not array.size:
        return array.copy()
    channels = np.arange(array.shape[1]).reshape(1, -1, 1, 1)
    return array.take(np.asarray(op.run_reference(channels).ravel(), like=array), axis=1)


@lru_cache(_MAX_CACHED_PLANS)
def _get_executor(
    op: Operator, shapes: _NamedShapes, outputs: Sequence[str], device: str, threads: int | None
) -> Executor:
    inputs = {name: TensorInfo(shape, INT32 if name == "splits" else FLOAT) for name, shape in shapes}
    opened = open_device(device, threads=threads)
    return Executor(compile_operator(op, inputs, outputs, opened), opened)


def _create_operator(operator_class: type[OperatorT], options: dict[str, Any]) -> OperatorT:
    types = {field.name: field.type for field in fields(operator_class)}
    for name in options:
        require(name in types, f"there is no option {name!r}; the options are {', '.join(types)}")
    return operator_class(**{name: _convert_option(x, name, types[name]) for name, x in options.items()})


def _convert_option(value: Any, name: str, annotation: Any) -> Any:
    """Convert `value` to its attribute's type, which may be optional. A scalar is a list of one."""
    if annotation == tuple[float, ...]:
        return tuple(as_array(value, name).ravel().tolist())
    allowed = get_args(annotation) or (annotation,)
    if value is None and NoneType in allowed:
        return None
    if float in allowed:
        return as_number(value, name)
    if int in allowed:
        return as_integer(value, name)
    if bool in allowed and isinstance(value, Integral | np.bool_):
        return bool(value)
    if bool not in allowed and isinstance(value, str):
        return str(value)
    raise Error(f"{name} must be {allowed[0].__name__}, not {value!r}")


def _as_image_shape(shape: Sequence[int], name: str) -> Shape:
    dims = as_array(shape, name)
    is_valid = dims.shape in ((2,), (4,)) and dims.dtype.kind in "iu" and ((dims > 0) & (dims < 2**31)).all()
    require(is_valid, f"{name} must be (height, width) or (N, C, height, width), not {shape}")
    return (1, 1, *dims[-2:].tolist())


def _as_batch_splits(batch_splits: ArrayLike, rows: int) -> Array:
    splits = as_array(batch_splits, "batch_splits")
    sizes = splits.tolist()
    is_valid = splits.ndim == 1 and all(n >= 0 and n % 1 == 0 for n in sizes) and sum(sizes) == rows
    require(is_valid, f"batch_splits must be row counts that add up to the {rows} rows, not {sizes}")
    return np.array(sizes, INT32)


def _validate_quant_params(scale: float, zero_point: float, role: str) -> tuple[float, float]:
    float32_scale = to_float32(as_number(scale, f"the {role} scale"))
    offset = as_number(zero_point, f"the {role} zero point")
    require(0 < float32_scale < np.inf, f"the {role} scale must be a positive float32, not {scale}")
    is_valid = abs(offset) < 2**31 and offset.is_integer()
    require(is_valid, f"the {role} zero point must be a 32-bit integer, not {zero_point}")
    return float32_scale, offset


def _quantize(scores: Array, scale: float, zero_point: float, dtype: np.dtype[Any]) -> Array:
    """Round halves away from zero, and saturate."""
    with np.errstate(over="ignore"):
        scaled = (scores / np.float32(scale)).astype(float)
    limits = np.iinfo(dtype)
    quantized: Array = np.trunc(scaled + np.copysign(0.5, scaled)) + zero_point
    return quantized.clip(limits.min, limits.max).astype(dtype)


def _prepare_scores(scores: ArrayLike | Quantised) -> tuple[Array, _ToFloat32]:
    """Return the unconverted scores, and a function that converts rows of them to float32."""
    if not isinstance(scores, Quantised):
        array = as_array(scores, "scores")
        require(array.dtype.kind == "f", f"{array.dtype} scores need a scale; wrap them in ops.Quantised")
        return array, partial(as_float32, name="scores")
    array = as_array(scores.values, "scores")
    require(array.dtype in (np.uint8, np.int8), f"quantized scores must be uint8 or int8, not {array.dtype}")
    scale, zero_point = _validate_quant_params(scores.scale, scores.zero_point, "input")
    return array, lambda rows: (as_float32(rows, "scores") - np.float32(zero_point)) * np.float32(scale)


def _prepare_boxes(boxes: ArrayLike | Quantised, is_quantized: bool) -> tuple[Array, _ToFloat32]:
    """Return the unconverted boxes, and a function that converts rows of them to float32."""
    if not is_quantized and not isinstance(boxes, Quantised):
        return as_array(boxes, "boxes"), partial(as_float32, name="boxes")
    values, scale, zero_point = boxes if isinstance(boxes, Quantised) else (boxes, _BOX_SCALE, 0)
    array = as_array(values, "boxes")
    require(
        array.dtype.type is np.uint16 and (scale, zero_point) == (_BOX_SCALE, 0),
        f"quantized boxes must be uint16 with scale {_BOX_SCALE} and zero point 0, "
        f"not {array.dtype} with {scale} and {zero_point}",
    )
    return array, lambda rows: as_float32(rows, "boxes") * np.float32(_BOX_SCALE)
