"""Operators that rank elements, or that gather and scatter them at data-dependent indices."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from besra.errors import require
from besra.graph.operator import Array, Operator, Shape, TensorInfo
from besra.graph.operators import checks
from besra.graph.reference.nms import NmsParameters, run_nms

INT64 = np.dtype(np.int64)
REDUCTIONS: dict[str, Any] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class TopK(Operator):
    """The `k` largest or smallest values along an axis, sorted, and their indices. The sort is stable."""

    axis: int = -1
    largest: bool = True

    output_count = 2

    def infer_shapes(self, x: TensorInfo, k: TensorInfo) -> tuple[TensorInfo, ...]:
        axis = checks.normalize_axis(self.axis, len(x.shape))
        if k.value is None:
            return ()
        counts = checks.get_int_list(k, "k")
        if len(counts) != 1 or not 0 <= counts[0] <= x.shape[axis]:
            raise checks.make_mismatch_error(f"k is {counts}, but axis {axis} has {x.shape[axis]} elements")
        shape = checks.replace_length(x.shape, axis, counts[0])
        return TensorInfo(shape, x.dtype), TensorInfo(shape, INT64)

    def run_reference(self, x: Array, k: Array) -> tuple[Array, ...]:
        descending = -x if x.dtype.kind == "f" else ~x
        order = np.argsort(descending if self.largest else x, self.axis, kind="stable")
        indices = order.take(np.arange(k.item()), self.axis).astype(INT64)
        return np.take_along_axis(x, indices, self.axis), indices


@dataclass(frozen=True)
class ArgExtreme(Operator):
    arg_function: ClassVar[Any]
    axis: int = 0
    keepdims: bool = True
    select_last_index: bool = False

    def infer_shapes(self, x: TensorInfo) -> TensorInfo:
        axis = checks.normalize_axis(self.axis, len(x.shape))
        require(x.shape[axis], f"cannot reduce an empty axis of {list(x.shape)}")
        return TensorInfo((*x.shape[:axis], *[1] * self.keepdims, *x.shape[axis + 1 :]), INT64)

    def run_reference(self, x: Array) -> Array:
        searched = np.flip(x, self.axis) if self.select_last_index else x
        indices = self.arg_function(searched, self.axis, keepdims=self.keepdims).astype(INT64)
        return x.shape[self.axis] - 1 - indices if self.select_last_index else indices


class ArgMax(ArgExtreme):
    arg_function = staticmethod(np.argmax)


class ArgMin(ArgExtreme):
    arg_function = staticmethod(np.argmin)


@dataclass(frozen=True)
class GatherElements(Operator):
    """y[i, j] = x[indices[i, j], j], for axis 0. A negative index counts from the end."""

    axis: int = 0

    def infer_shapes(self, x: TensorInfo, indices: TensorInfo) -> TensorInfo:
        _check_element_indices(x, indices, self.axis)
        return TensorInfo(indices.shape, x.dtype)

    def run_reference(self, x: Array, indices: Array) -> Array:
        return x[_get_element_coordinates(x.shape, indices, self.axis)]


@dataclass(frozen=True)
class ScatterElements(Operator):
    """A copy of `x`, with `updates` where `GatherElements` would read."""

    axis: int = 0
    reduction: str = "none"

    def infer_shapes(self, x: TensorInfo, indices: TensorInfo, updates: TensorInfo) -> TensorInfo:
        _check_element_indices(x, indices, self.axis)
        return _check_updates(x, updates, indices.shape, self.reduction)

    def run_reference(self, x: Array, indices: Array, updates: Array) -> Array:
        coordinates = _get_element_coordinates(x.shape, indices, self.axis)
        return _scatter_updates(x, coordinates, updates, self.reduction)


@dataclass(frozen=True)
class GatherND(Operator):
    """The last axis of `indices` holds coordinates along the axes of `x` that follow its batch axes."""

    batch_dims: int = 0

    def infer_shapes(self, x: TensorInfo, indices: TensorInfo) -> TensorInfo:
        return TensorInfo(_infer_gather_nd_shape(x, indices, self.batch_dims), x.dtype)

    def run_reference(self, x: Array, indices: Array) -> Array:
        return x[_get_nd_coordinates(x.shape, indices, self.batch_dims)]


@dataclass(frozen=True)
class ScatterND(Operator):
    """A copy of `x`, with `updates` where `GatherND` would read."""

    reduction: str = "none"

    def infer_shapes(self, x: TensorInfo, indices: TensorInfo, updates: TensorInfo) -> TensorInfo:
        return _check_updates(x, updates, _infer_gather_nd_shape(x, indices, 0), self.reduction)

    def run_reference(self, x: Array, indices: Array, updates: Array) -> Array:
        return _scatter_updates(x, _get_nd_coordinates(x.shape, indices, 0), updates, self.reduction)


class NonZero(Operator):
    """The indices of the elements that are not zero, as [axis, element]."""

    def infer_shapes(self, x: TensorInfo) -> tuple[()]:
        return ()

    def run_reference(self, x: Array) -> Array:
        return np.argwhere(x).T.astype(INT64)


@dataclass(frozen=True)
class NonMaxSuppression(Operator):
    """Takes boxes [image, box, 4] and scores [image, class, box]. Returns rows of (image, class, box)."""

    center_point_box: bool = False
    """Whether boxes are a center and a size, instead of two opposite corners."""

    def infer_shapes(
        self,
        boxes: TensorInfo,
        scores: TensorInfo,
        max_boxes: TensorInfo | None = None,
        iou_threshold: TensorInfo | None = None,
        min_score: TensorInfo | None = None,
    ) -> tuple[()]:
        checks.require_float32(boxes, scores, iou_threshold, min_score)
        require(len(scores.shape) == 3, f"scores must be [image, class, box], not {list(scores.shape)}")
        checks.require_shape(boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
        are_scalars = all(x.size == 1 for x in (max_boxes, iou_threshold, min_score) if x)
        require(are_scalars, "max_output_boxes_per_class, iou_threshold and score_threshold must be scalars")
        return ()

    def run_reference(
        self,
        boxes: Array,
        scores: Array,
        max_boxes: Array | None = None,
        iou_threshold: Array | None = None,
        min_score: Array | None = None,
    ) -> Array:
        a, b = boxes[..., :2], boxes[..., 2:]
        a, b = (a - b / 2, a + b / 2) if self.center_point_box else (a, b)
        corners = np.concatenate([np.minimum(a, b), np.maximum(a, b)], -1)
        parameters = NmsParameters(*(0 if x is None else x.item() for x in (iou_threshold, max_boxes)))
        is_candidate = np.ones(scores.shape, bool) if min_score is None else scores > min_score.item()
        rows = []
        for image, class_id in np.argwhere(is_candidate.any(-1)):
            indices = np.flatnonzero(is_candidate[image, class_id])
            kept = self.select_boxes(corners[image, indices], scores[image, class_id, indices], parameters)
            rows += [(image, class_id, box) for box in indices[kept].tolist()]
        return np.array(rows, INT64).reshape(-1, 3)

    def select_boxes(self, boxes: Array, scores: Array, parameters: NmsParameters) -> Array:
        return run_nms(boxes, scores, np.zeros(len(scores)), parameters, "hard", "continuous")[0]


@dataclass(frozen=True)
class Trilu(Operator):
    """Zeroes each matrix below its diagonal `k` if `upper`, and otherwise above it."""

    upper: bool = True

    def infer_shapes(self, x: TensorInfo, k: TensorInfo | None = None) -> TensorInfo:
        require(len(x.shape) >= 2, f"the input must have at least 2 axes, not shape {list(x.shape)}")
        require(not k or (k.size == 1 and k.dtype.kind == "i"), "k must be one integer")
        return TensorInfo(x.shape, x.dtype)

    def run_reference(self, x: Array, k: Array | None = None) -> Array:
        diagonal = 0 if k is None else k.item()
        return np.triu(x, diagonal) if self.upper else np.tril(x, diagonal)


def _check_element_indices(x: TensorInfo, indices: TensorInfo, axis: int) -> None:
    axis = checks.normalize_axis(axis, len(x.shape))
    is_compatible = len(indices.shape) == len(x.shape) and all(
        n <= x.shape[other] for other, n in enumerate(indices.shape) if other != axis
    )
    _check_indices(x, indices, is_compatible)
    if indices.value is not None:
        require_in_bounds(indices.value, x.shape, axis)


def _infer_gather_nd_shape(x: TensorInfo, indices: TensorInfo, batch: int) -> Shape:
    is_compatible = 0 <= batch < len(indices.shape) and 0 < indices.shape[-1] <= len(x.shape) - batch
    _check_indices(x, indices, is_compatible and indices.shape[:batch] == x.shape[:batch])
    if indices.value is not None:
        _get_nd_coordinates(x.shape, indices.value, batch)  # checks the bounds
    return (*indices.shape[:-1], *x.shape[batch + indices.shape[-1] :])


def _check_indices(x: TensorInfo, indices: TensorInfo, is_compatible: bool) -> None:
    require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
    require(is_compatible, f"indices of shape {list(indices.shape)} do not match input {list(x.shape)}")


def _check_updates(x: TensorInfo, updates: TensorInfo, shape: Shape, reduction: str) -> TensorInfo:
    checks.require_choice("reduction", reduction, ["none", *REDUCTIONS])
    checks.require_same_dtype(x, updates)
    checks.require_shape(updates, shape, "updates")
    return TensorInfo(x.shape, x.dtype)


def _get_element_coordinates(shape: Shape, indices: Array, axis: int) -> tuple[Array, ...]:
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = require_in_bounds(indices, shape, axis)
    return tuple(coordinates)


def _get_nd_coordinates(shape: Shape, indices: Array, batch_dims: int) -> tuple[Array, ...]:
    leading = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = enumerate(np.moveaxis(indices, -1, 0), start=batch_dims)
    return (*leading, *(require_in_bounds(np.asarray(column), shape, axis) for axis, column in columns))


def require_in_bounds(indices: Array, shape: Shape, axis: int) -> Array:
    invalid = checks.to_ints(indices[(indices < -shape[axis]) | (indices >= shape[axis])][:5])
    require(not invalid, f"indices {invalid} are out of bounds for axis {axis} of {list(shape)}")
    return indices


def _scatter_updates(x: Array, coordinates: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[coordinates] = updates
    else:
        REDUCTIONS[reduction].at(y, coordinates, updates)
    return y
