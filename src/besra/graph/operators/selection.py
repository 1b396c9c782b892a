"""The selection of detections that need no NMS."""

from dataclasses import dataclass

import numpy as np

from besra.graph.operator import Array, Operator, TensorInfo
from besra.graph.operators.checks import require_float32, require_shape
from besra.graph.operators.nms import COUNT_TENSOR, INT32


@dataclass(frozen=True)
class TakeValidPrefix(Operator):
    """Takes up to `limit` entries of `TopK`'s outputs, where NaN is last. The outputs are those of `Nms`."""

    output_count = 3

    def infer_shapes(
        self, scores: TensorInfo, indices: TensorInfo, limit: TensorInfo
    ) -> tuple[TensorInfo, ...]:
        require_float32(scores)
        require_shape(indices, (scores.size,), "indices")
        kept = TensorInfo(indices.shape, indices.dtype, dynamic_axis=0)
        return kept, TensorInfo(indices.shape, dynamic_axis=0), COUNT_TENSOR

    def run_reference(self, scores: Array, indices: Array, limit: Array) -> tuple[Array, ...]:
        count = min(np.count_nonzero(~np.isnan(scores)), limit.item())
        return indices[:count], scores[:count], np.array([count], INT32)
