"""Export an end-to-end detector to ONNX: from a BGR image of any size to its detections."""

from typing import Any, NamedTuple

import numpy as np

from besra.detect.class_filter import list_table_ids
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.heads.protocol import CallerLimits, DecodedRows, Predictions
from besra.detect.options import PostprocessOptions
from besra.errors import require
from besra.export.boxes import write_nms, write_top_scores
from besra.export.distance_nms import write_distance_iou_nms
from besra.export.fast_nms import write_fast_nms
from besra.export.fields import OUTPUT_NAMES, write_fields
from besra.export.layers import write_layers
from besra.export.preprocessing import write_preprocessing
from besra.export.writer import OnnxWriter, ValueInfo
from besra.graph import FLOAT, Graph, Pin, TensorInfo
from besra.graph.reference.nms import NmsParameters


class _TracedCandidates(NamedTuple):
    nms_boxes: Any
    scores: Any
    """[groups, boxes]. Only boxes of one group suppress each other."""
    row_class_ids: str | None
    """The class id of each box, unless the groups are the classes."""


def write_detector(
    writer: OnnxWriter, builder: DetectorGraphBuilder, options: PostprocessOptions
) -> dict[str, ValueInfo]:
    """Write preprocessing, the network and postprocessing, and return the outputs."""
    recipe = builder.recipe
    require(
        not builder.head_match.function,
        "the model's head is a Python function, so only its network can be exported",
    )
    require(options.nms == "hard", f"ONNX has no Soft-NMS, so nms must be 'hard', not {options.nms!r}")
    pixels, transform = write_preprocessing(writer, recipe)
    network = Graph(builder.input_spec.graph.source)
    shape = 1, builder.input_spec.channel_count, *recipe.size[::-1]
    image = network.add_static_input("pixels", TensorInfo(shape))
    caller_limits = CallerLimits.add_constants(network, options.confidence, options.max_detections)
    head = builder.add_predictions(network, image) or builder.add_box_list(network, image, caller_limits)
    assert head
    names = write_layers(writer, network, {"pixels": pixels}, head.tensors)
    values = {pin: writer.trace(names[pin], pin.shape) for pin in head.tensors}
    rows, clip_keypoints = head.decode_all(values, recipe.size), False
    if isinstance(head, Predictions):
        candidates = _write_dense_candidates(writer, head, values, rows, builder, options)
        clip_keypoints = bool(head.keypoint_coder and head.keypoint_coder.clip)
    else:
        candidates = _write_list_candidates(writer, rows, builder, options)

    groups, kept, confidence = _write_selection(writer, candidates, transform, builder, options)
    row_class_ids = candidates.row_class_ids
    class_id = writer("Gather", *((row_class_ids, kept) if row_class_ids else (builder.class_ids, groups)))
    outputs = write_fields(writer, rows, kept, transform, recipe.size, clip_keypoints) | {
        "confidence": ValueInfo(confidence, FLOAT, ["boxes"]),
        "class_id": ValueInfo(class_id, np.int64, ["boxes"]),
    }
    return {name: outputs[name] for name in OUTPUT_NAMES if name in outputs}


def _write_dense_candidates(
    writer: OnnxWriter,
    predictions: Predictions,
    values: dict[Pin, Any],
    rows: DecodedRows,
    builder: DetectorGraphBuilder,
    options: PostprocessOptions,
) -> _TracedCandidates:
    class_ids, scores = np.array(builder.class_ids), rows.scores
    is_candidate: Any = options.get_class_mask(class_ids)[:, None]
    if predictions.score_transform.is_multi_label:
        tensors = [values[pin] for pin in predictions.box_tensors]
        decoder = predictions.create_decoder(builder.recipe.size)
        scores = decoder.compute_scores(len(class_ids), tensors).transpose(1, 0)
    else:
        is_top_class = writer("Equal", rows.class_indices, np.arange(len(class_ids))[:, None])
        is_candidate = writer("And", is_candidate, is_top_class)
    scores = writer.trace(writer("Where", is_candidate, scores, -1.0), (len(class_ids), *rows.scores.shape))
    return _TracedCandidates(rows.boxes, scores, None)


def _write_list_candidates(
    writer: OnnxWriter, rows: DecodedRows, builder: DetectorGraphBuilder, options: PostprocessOptions
) -> _TracedCandidates:
    boxes, scores, raw_ids = rows[:3]
    is_above = writer("Greater", scores, np.float32(options.confidence))
    class_ids = writer("Where", is_above, writer.cast(raw_ids, np.int64), np.int64(0))
    is_selected = writer("Gather", options.get_class_mask(list_table_ids(builder.class_ids)), class_ids)
    nms_scores = writer.trace(
        writer("Where", writer("And", is_above, is_selected), scores, -1.0), scores.shape
    )
    # The number of classes may be unknown, so each class is moved to a separate region instead.
    offsets = writer.trace(writer.cast(class_ids, FLOAT), scores.shape).reshape(-1, 1)
    nms_boxes = boxes if options.agnostic else boxes + offsets * (4.0 * max(builder.recipe.size))
    return _TracedCandidates(nms_boxes, nms_scores.reshape(1, -1), class_ids)


def _write_selection(
    writer: OnnxWriter,
    candidates: _TracedCandidates,
    transform: Any,
    builder: DetectorGraphBuilder,
    options: PostprocessOptions,
) -> tuple[str, str, str]:
    """Return the groups, rows and scores of the kept candidates, by descending score."""
    recipe, (boxes, scores, _) = builder.recipe, candidates
    if recipe.iou == 1:
        return write_top_scores(writer, scores, options.confidence, options.max_detections)
    nms_scores = scores.max(0, keepdims=True) if options.agnostic else scores
    limits = options.confidence, NmsParameters(recipe.iou or 0, options.max_detections)
    groups = None
    if boxes.shape[1] == 5:
        require(not recipe.get_distance_iou(), "nms_metric='diou' needs axis-aligned boxes; remove it")
        groups, kept, confidence = write_fast_nms(writer, boxes, nms_scores, *limits)
    elif distance_iou := recipe.get_distance_iou():
        # Darknet measures distances in fractions of the image's width and height.
        normalized = (boxes.reshape(-1, 2) * (transform[2:4] / transform[4:])).reshape(-1, 4)
        kept, confidence = write_distance_iou_nms(writer, normalized, nms_scores, *limits, distance_iou)
    else:
        convention = builder.head_match.iou_convention
        groups, kept, confidence = write_nms(writer, boxes.reshape(1, -1, 4), nms_scores, *limits, convention)
    if groups is None or options.agnostic:
        groups = writer("Gather", scores.argmax(0), kept)
    return groups, kept, confidence
