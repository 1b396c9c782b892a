"""SSD post-processing for TensorFlow and TFLite: a `DetectionOutput`, unpacked into four outputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from besra.errors import require
from besra.formats.tf_operators.translation import TfBuilder, TfTensor
from besra.graph import FLOAT, Composite, Pin
from besra.graph import operators as ops

_INT64 = np.dtype(np.int64)


def _take_columns(add: Any, x: Pin, columns: int | list[int]) -> Pin:
    return add(ops.Gather(axis=-1), x, np.array(columns))


def _add_reshape(add: Any, x: Pin, *shape: int) -> Pin:
    return add(ops.Reshape(), x, np.array(shape))


def _mask_positive(add: Any, x: Pin) -> Pin:
    """Return a float mask of `x` > 0."""
    return add(ops.Ceil(), add(ops.Clip(0, 1), x))


@dataclass(frozen=True)
class AnchorsToPriors(Composite):
    """Converts (y1, x1, y2, x2) anchors to the priors that `DetectionOutput` takes."""

    variances: tuple[float, ...]

    def expand(self, add: Any, anchors: Pin) -> Pin:
        corners = _add_reshape(add, _take_columns(add, anchors, [1, 0, 3, 2]), 1, 1, -1)
        variances = np.resize(np.array(self.variances, FLOAT), corners.shape)
        return add(ops.Concat(1), corners, variances)


@dataclass(frozen=True, kw_only=True)
class BestClassOutput(Composite, ops.DetectionOutput):
    """Class-agnostic NMS over the best class of each prior.

    That is a `DetectionOutput` with one class. Its rows do not identify their priors, so it gets each
    prior's rank instead of its score, and the rank is then used to look up the class and score.
    """

    def expand(self, add: Any, loc: Pin, conf: Pin, priors: Pin) -> list[Pin]:
        batch, count = loc.shape[0], priors.shape[-1] // 4
        per_prior = _add_reshape(add, conf, batch * count, self.num_classes)
        best, class_ids = (_add_reshape(add, x, -1) for x in _add_top_k(add, per_prior, 1))
        scores, order = _add_top_k(add, best, batch * count)
        # Sorting the permutation inverts it, which yields each prior's position in the order.
        _, indices = _add_top_k(add, add(ops.Neg(), add(ops.Cast(FLOAT), order)), batch * count)
        ranks = add(ops.Sub(), np.float32(batch * count), add(ops.Cast(FLOAT), indices))
        passing = _mask_positive(add, add(ops.Sub(), best, np.float32(self.confidence_threshold)))
        ranks = _add_reshape(add, add(ops.Mul(), ranks, passing), batch, count)

        per_class = ops.DetectionOutput(**asdict(self))
        op = replace(per_class, num_classes=1, confidence_threshold=0.0)
        rows, row_count = add(op, loc, ranks, priors).layer.outputs

        # The table is indexed by rank, from 1. Unfilled rows have rank 0, which selects the zeros.
        class_ids = add(ops.Cast(FLOAT), add(ops.Gather(), class_ids, order))
        table = add(ops.Concat(1), _add_reshape(add, class_ids, -1, 1), _add_reshape(add, scores, -1, 1))
        table = add(ops.Concat(0), np.zeros((1, 2), FLOAT), table)
        matched = add(ops.Gather(), table, add(ops.Cast(_INT64), add(ops.Neg(), _take_columns(add, rows, 2))))
        parts = _take_columns(add, rows, [0]), matched, _take_columns(add, rows, [3, 4, 5, 6])
        return [add(ops.Concat(-1), *parts), row_count]


@dataclass(frozen=True)
class UnpackDetections(Composite):
    """Splits `DetectionOutput` rows into per-image boxes (y1, x1, y2, x2), classes, scores and counts."""

    max_detections: int
    clip: bool = False
    """Whether boxes are clipped to the image, and dropped if they become empty."""
    first_class: int = 0
    """Also the class of the padding rows."""

    @property
    def output_count(self) -> int:
        return 4

    def expand(self, add: Any, rows: Pin, row_count: Pin) -> list[Pin]:
        rows = _add_reshape(add, rows, -1, 7)
        row_ids = np.arange(rows.shape[0], dtype=FLOAT)
        boxes = _take_columns(add, rows, [4, 3, 6, 5])
        is_valid = _mask_positive(add, add(ops.Sub(), add(ops.Cast(FLOAT), row_count), row_ids))
        if self.clip:
            boxes = add(ops.Clip(0, 1), boxes)
            sizes = add(ops.Sub(), _take_columns(add, boxes, [2, 3]), _take_columns(add, boxes, [0, 1]))
            area = add(ops.Mul(), _take_columns(add, sizes, 0), _take_columns(add, sizes, 1))
            is_valid = add(ops.Mul(), is_valid, _mask_positive(add, area))
        images = row_ids[: len(row_ids) // self.max_detections, None]
        in_image = add(ops.Cast(FLOAT), add(ops.Equal(), _take_columns(add, rows, 0), images))
        # TopK is stable, so an image's rows keep their order.
        kept, indices = _add_top_k(add, add(ops.Mul(), in_image, is_valid), self.max_detections)
        table = add(ops.Gather(), add(ops.Concat(1), boxes, _take_columns(add, rows, [1, 2])), indices)
        table = add(ops.Mul(), table, _add_reshape(add, kept, -1, self.max_detections, 1))
        classes = add(ops.Clip(self.first_class), _take_columns(add, table, 4))
        counts = add(ops.ReduceSum((1,), keepdims=False), kept)
        return [_take_columns(add, table, [0, 1, 2, 3]), classes, _take_columns(add, table, 5), counts]


def _add_top_k(add: Any, x: Pin, count: int) -> list[Pin]:
    """Return the `count` largest values along the last axis, and their indices."""
    return add(ops.TopK(), x, np.array([count])).layer.outputs


def add_detections(
    builder: TfBuilder,
    op_class: type[ops.DetectionOutput],
    inputs: Sequence[TfTensor],
    scales: list[float],
    outputs: UnpackDetections,
    **options: Any,
) -> list[TfTensor]:
    """Add the post-processing. Box offsets are (y, x, height, width), each to be divided by its scale."""
    offsets, scores, anchors = inputs
    require(min(scales) > 0, f"the box scales must be positive, got {scales}")
    y, x, height, width = (1 / scale for scale in scales)
    priors = builder.add_aux(AnchorsToPriors((x, y, width, height)), builder.to_nhwc(anchors))
    op = op_class(
        share_location=True,
        code_type="CENTER_SIZE",
        loc_pred_transposed=True,
        keep_top_k=outputs.max_detections,
        **options,
    )
    rows = builder.add(op, builder.to_nhwc(offsets), builder.to_nhwc(scores), priors)
    return list(map(TfTensor, builder.add_aux(outputs, *rows.layer.outputs).layer.outputs))
