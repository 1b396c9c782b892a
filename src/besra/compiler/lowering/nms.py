"""The NMS operators. Each back end supplies the steps for an `NmsProblem` and for a `ScoreSelection`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from besra.compiler.lowering.context import Lowering, RuleResult
from besra.compiler.memory_planner import Address, allocate_buffer
from besra.compiler.views import StridedView
from besra.errors import Error
from besra.graph import FLOAT, Layer, Shape
from besra.graph.operators import BoxWithNMSLimit, DetectionOutput
from besra.graph.operators.nms import MAX_CANDIDATES, Nms
from besra.graph.reference.iou import BoxConvention, BoxType
from besra.graph.reference.nms import NmsAlgorithm, NmsMethod, to_float32
from besra.jit import Call, f32, f64
from besra.jit.gpu_intrinsics import limit_grid
from besra.kernels.boxes import score_matrix
from besra.kernels.boxes.geometry import AxisAlignedBoxes, BoxArray, CenterPoints, RotatedBoxes
from besra.kernels.boxes.prob_iou import GaussianBoxes, encode_radians
from besra.kernels.boxes.ranking import RADIX, KeySorter
from besra.kernels.boxes.score_matrix import PerClassBoxes, PriorEncodedBoxes, ScoreMatrix, SizeFilter

_BOX_ARRAYS: dict[BoxType, type[BoxArray]] = {
    "axis_aligned": AxisAlignedBoxes,
    "rotated": RotatedBoxes,
    "gaussian": GaussianBoxes,
    "point": CenterPoints,
}


@dataclass(frozen=True)
class NmsProblem:
    """NMS of one list of at most `capacity` candidates."""

    boxes: BoxArray
    scores: Address
    class_ids: Address | None
    count: Address
    capacity: int
    parameters: Address
    outputs: Sequence[Address]
    """The kept indices, their scores and their count."""
    method: NmsAlgorithm
    top_k: int | None = None
    class_count: int | None = None
    """None if the class IDs may be any integers."""
    is_per_class: bool = False
    """Whether the maximum count applies to each class, and the results are in order of class."""

    def __post_init__(self) -> None:
        if self.capacity > MAX_CANDIDATES:
            raise Error(f"NMS got {self.capacity} scores for one image, but the maximum is {MAX_CANDIDATES}")


class ScoreSelection(NamedTuple):
    """Thresholding and per-class NMS of each image in a [box, class] score matrix."""

    matrix: ScoreMatrix
    image_count: int
    max_rows_per_image: int
    background_id: int
    method: NmsMethod
    threshold: float
    parameters: Address
    max_detections: float
    convention: BoxConvention
    top_k: int | None = None
    size_filter: SizeFilter | None = None

    def get_filter_arguments(self, image: int) -> tuple[ScoreMatrix, int, int, float, SizeFilter | None]:
        """Return the leading arguments of the kernel that lists the candidates of `image`."""
        return self.matrix, image, self.background_id, to_float32(self.threshold), self.size_filter


class SelectionWorkspace:
    """The buffers in which one task runs a `ScoreSelection`, one image at a time."""

    def __init__(self, selection: ScoreSelection, capacity: int) -> None:
        self._matrix, self._max_kept = selection.matrix, int(min(selection.max_detections, capacity))
        sizes = 8 * (capacity + 1), 16 * capacity, 4 * capacity, 4 * capacity, 4
        self._keys, boxes, scores, class_ids, count = buffers = list(map(allocate_buffer, sizes))
        self.candidates = score_matrix.TopKCandidates(*buffers)
        operands = AxisAlignedBoxes(boxes, f32, selection.convention), scores, class_ids, count, capacity
        outputs = list(map(allocate_buffer, (8 * self._max_kept, 4 * self._max_kept, 4)))
        options = selection.method, selection.top_k, selection.matrix.class_count
        self.problem = NmsProblem(*operands, selection.parameters, outputs, *options)

    def emit_commit(self, image: int) -> Call:
        """Return the call that stores the kept boxes in the matrix, if more candidates cannot change them."""
        (indices, scores, count), matrix = self.problem.outputs, self._matrix
        return score_matrix.commit_if_exact(matrix, image, self._keys, indices, scores, count, self._max_kept)


AddNmsSteps: TypeAlias = Callable[[Lowering, NmsProblem], None]
AddSelectionSteps: TypeAlias = Callable[[Lowering, ScoreSelection], None]


def allocate_sorter(capacity: int, partition_count: int = 1) -> KeySorter:
    return KeySorter(allocate_buffer(8 * capacity), allocate_buffer(4 * RADIX * partition_count))


def lower_nms(add_steps: AddNmsSteps, lowering: Lowering, layer: Layer, op: Nms) -> RuleResult:
    coordinates, scores, count, parameters = map(lowering.get_address, layer.inputs[:4])
    class_ids = lowering.get_address(layer.inputs[4]) if layer.inputs[4:] else None
    capacity = layer.inputs[0].shape[0]
    float_type = f32 if layer.inputs[0].tensor.dtype == FLOAT else f64
    boxes = _BOX_ARRAYS[op.box_type](coordinates, float_type, op.convention)
    if isinstance(boxes, GaussianBoxes):
        boxes = replace(boxes, base=allocate_buffer(capacity * boxes.column_count * float_type.bits // 8))
        encode = encode_radians(coordinates, count, capacity, boxes)
        lowering.add_unpartitioned_step(limit_grid(encode, capacity))
    results = lowering.allocate_outputs()
    outputs = [x.address for x in results]
    operands = boxes, scores, class_ids, count, capacity, parameters, outputs
    add_steps(lowering, NmsProblem(*operands, op.method, None, op.class_count, bool(op.class_count)))
    return results


def lower_detection_output(
    add_steps: AddSelectionSteps, lowering: Lowering, layer: Layer, op: DetectionOutput
) -> RuleResult:
    loc, conf, priors = map(lowering.get_address, layer.inputs[:3])
    image_count, prior_count = layer.inputs[0].shape[0], layer.inputs[2].shape[-1] // 4
    max_y, max_x = (1, 1) if op.normalized_bbox else (size - 1 for size in layer.inputs[-1].shape[-2:])
    boxes = PriorEncodedBoxes(
        loc,
        prior_stride=4 if op.share_location else 4 * op.num_classes,
        class_stride=0 if op.share_location else 4,
        priors=priors,
        variances=None if op.variance_encoded_in_target else priors.advance_words(4 * prior_count),
        max_x=max_x if op.clip else None,
        max_y=max_y if op.clip else None,
        size_offset=op.size_offset,
        center_size=op.is_center_size,
        transposed=op.loc_pred_transposed,
    )
    splits = lowering.add_constant_tensor(np.full(image_count, prior_count, np.int32))
    matrix = _prepare_matrix(lowering, conf, boxes, splits, (image_count * prior_count, op.num_classes))
    background_id = op.background_label_id if 0 <= op.background_label_id < op.num_classes else -1
    top_k = op.top_k if 0 < op.top_k < prior_count else None
    parameters = lowering.add_constant(np.array(op.nms_parameters, np.float64))
    options = op.confidence_threshold, parameters, op.nms_parameters.max_detections, op.convention, top_k
    add_steps(lowering, ScoreSelection(matrix, image_count, prior_count, background_id, "hard", *options))
    rows, count = results = lowering.allocate_outputs()
    sorter = allocate_sorter(2 * math.ceil(rows.shape[2] / image_count)) if op.group_by_classes else None
    padded_count = rows.shape[2] if op.keep_top_k > 0 else 0
    outputs = rows.address, padded_count, count.address
    lowering.add_unpartitioned_step(
        score_matrix.write_detection_output(matrix, image_count, sorter, *outputs)
    )
    return results


def lower_box_nms_limit(
    add_steps: AddSelectionSteps, lowering: Lowering, layer: Layer, op: BoxWithNMSLimit
) -> RuleResult:
    (row_count, class_count), results = layer.inputs[0].shape, lowering.allocate_outputs()
    scores, boxes = map(lowering.get_address, layer.inputs[:2])
    splits = lowering.add_constant_tensor(np.array([row_count], np.int32))
    if layer.inputs[2:]:
        splits = lowering.make_contiguous(lowering.get_view(layer.inputs[2]))
    image_count, background_id = splits.size, 0 if class_count > 1 else -1
    class_boxes = PerClassBoxes(boxes, class_count)
    matrix = _prepare_matrix(lowering, scores, class_boxes, splits, (row_count, class_count))
    limits = map(to_float32, (op.min_size, op.im_width, op.im_height))
    size_filter = SizeFilter(*limits) if op.suppress_size else None
    parameters = lowering.add_constant(np.array(op.nms_parameters, np.float64))
    options = background_id, op.method, op.score_thresh, parameters, op.nms_parameters.max_detections
    add_steps(lowering, ScoreSelection(matrix, image_count, row_count, *options, "legacy", None, size_filter))
    sorter, outputs = allocate_sorter(2 * results[0].size), (x.address for x in results)
    lowering.add_unpartitioned_step(
        score_matrix.write_nms_limit_outputs(matrix, image_count, sorter, *outputs)
    )
    return results


def _prepare_matrix(
    lowering: Lowering,
    scores: Address,
    boxes: PriorEncodedBoxes | PerClassBoxes,
    splits: StridedView,
    shape: Shape,
) -> ScoreMatrix:
    """`shape` is (rows of all images, classes), and `splits` holds the number of rows of each image."""
    image_count = splits.size
    row_starts, keys = allocate_buffer(4 * (image_count + 1)), allocate_buffer(8 * math.prod(shape))
    counts = allocate_buffer(4 * image_count)
    call = score_matrix.initialize_batch(splits.address, image_count, shape[0], row_starts, counts)
    lowering.add_unpartitioned_step(call)
    return ScoreMatrix(scores, shape[1], boxes, row_starts, keys, counts)
